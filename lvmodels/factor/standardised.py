"""The standardised solution, and the shares of variance that the model explains."""

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind
from lvmodels.factor.items import Items, has_loadings, items_of, items_with_covariates, observed_of
from lvmodels.factor.loadings import wald_of
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.moments import NEAR_ZERO, LatentDistribution, sds_and_corr


def standardized(estimate: Estimate, alpha: float = 0.05) -> pd.DataFrame:
    """Every loading, path and correlation, with all variables scaled to unit variance.

    This is lavaan's ``std.all``. Variances count what covariates explain, level by level. A
    covariate is scaled by its SD in the sample, which is taken as known. A correlation is that
    of disturbances or errors, as in `params`; `factor_corr` has those of the factors.

    Returns
    -------
    DataFrame
        ``estimate``, ``std err``, ``ci_lower`` and ``ci_upper``, under the parameters' names.
        Fixed parameters are included.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", freq_weights="count").fit()
    >>> list(res.standardized().index)
    ['loading[F1,y1]', 'loading[F1,y2]', 'loading[F1,y3]']
    """
    items, paths = _indicators(estimate), Paths(estimate)
    structure = estimate.design.problem.structure
    factor, row = np.nonzero(items.loads.T if items else np.zeros((0, 0)))
    pairs = (
        [(items.factor_names[f], items.labels[r]) for f, r in zip(factor, row, strict=True)]
        if items
        else []
    )
    own = [
        number for number, (f, item) in enumerate(pairs) if f"path[{item},{f}]" not in paths.names
    ]
    correlations = np.flatnonzero(structure.of_kind(Kind.CORR, Kind.ERROR_CORR))

    def solution(values: Floats) -> Floats:
        loadings = items.at(values).std_loadings[:, row, factor] if items else values
        return np.hstack([loadings[:, own], paths.standardised(values), values[:, correlations]])

    names = ["loading[{},{}]".format(*pairs[number]) for number in own] + paths.names
    reach = np.append(np.full(len(names), np.inf), np.ones(len(correlations)))
    names += [structure.names[number] for number in correlations]
    return wald_of(estimate, solution, (-reach, reach)).table(names, alpha)


def rsquared(estimate: Estimate) -> pd.Series:
    """The explained share of the variance of each item, and of each factor that has a path to it.

    An item's is that of its latent response, within any clusters; it is NaN if the item has
    neither an error nor a unique factor.
    """
    design = estimate.design
    shares: dict[str, float] = {}
    for items in filter(None, (_indicators(estimate), observed_of(estimate))):
        model = items.at(estimate.values[None])
        by_item = 1 - model.unique[0] / model.totals[0, items.error_level]
        by_item = np.where(items.with_error | items.with_own, by_item, np.nan)
        shares |= dict(zip(items.labels, by_item, strict=True))

    structure, total = design.problem.structure, np.einsum("lvv->v", model.covs[0])
    latent = LatentDistribution(structure, estimate.values, items.variables)
    left = np.diag(latent.disturbance_cov) / np.where(total > 0, total, np.nan)
    links = structure.paths + structure.regressions
    targets = {link.target for link in links if not structure.parameters[link.parameter].intercept}
    explained = [
        (structure.variables[variable].name, 1 - share)
        for variable, share in zip(items.variables, left, strict=True)
        if variable in targets and design.roles[variable] != "observed"
    ]
    names, figures = zip(*shares.items(), *explained, strict=True)
    return _Shares(list(figures), list(names))


class _Shares(pd.Series):
    """statsmodels' ``summary_col`` prints any ``rsquared`` as one number, and there is none."""

    def __float__(self) -> float:  # type: ignore[override]
        return np.nan


class Paths:
    """The structural paths, among variables and to observed outcomes, and from covariates."""

    def __init__(self, estimate: Estimate) -> None:
        structure = estimate.design.problem.structure
        self._items = items = observed_of(estimate) or items_of(estimate)
        # The ends of paths are numbered: variables, then items, then covariates.
        place = {variable: number for number, variable in enumerate(items.variables.tolist())}
        row = {label: number for number, label in enumerate(items.labels, len(place))}
        levels = [structure.variables[variable].level for variable in place]
        levels += [items.error_level] * len(row)
        variances = list(np.diagonal(items.spreads, axis1=1, axis2=2).T)  # by level
        for _, source, parameter in structure.regressions:
            if structure.parameters[parameter].intercept:  # a mean, in units of the SD
                variances[source] = np.ones(len(items.spreads))
        links = [
            (link.parameter, place[link.target], place[link.source])
            for link in structure.paths
            if link.target in place and link.source in place
        ]
        links += [
            (link.parameter, place[link.target], len(levels) + link.source)
            for link in structure.regressions
            if link.target in place
        ]
        links += [
            (number, row[parameter.item], place[parameter.variables[0]])
            for number, parameter in enumerate(structure.parameters)
            if (parameter.kind, parameter.printed) == (Kind.LOADING, Kind.PATH)
        ]
        own_levels = {}  # of the covariates that act on an item directly
        for item, level, parameters, moments in items.direct:
            for parameter, variance in zip(parameters, np.diag(moments), strict=True):
                links.append((parameter, len(place) + item, len(levels) + len(variances)))
                variances.append(np.full(len(items.spreads), variance))
                own_levels[parameter] = level
        links = [link for link in links if structure.parameters[link[0]].printed_kind is Kind.PATH]
        self._parameters, self._targets, self._sources = (
            np.array(sorted(links), int).reshape(-1, 3).T
        )
        self.names = [structure.names[number] for number in self._parameters]
        pairs = zip(self._parameters, self._targets, strict=True)
        self._levels = np.array([own_levels.get(k, levels[target]) for k, target in pairs], int)
        source_levels = np.array(levels + [-1] * len(variances))[self._sources]
        self._across = (source_levels >= 0) & (source_levels != self._levels)
        self._covariates = np.reshape(variances, (-1, len(items.spreads))).T

    def standardised(self, values: Floats) -> Floats:
        """(stack, paths). One from an outer level is scaled by the variances over all levels."""
        if not self.names:
            return values[:, :0]
        model = self._items.at(values)
        covariates = np.broadcast_to(self._covariates, (len(values), *self._covariates.shape))
        parts = [sds_and_corr(model.covs)[0] ** 2, model.totals, covariates]
        variances = np.concatenate(parts, axis=2)
        source, target = (
            np.where(self._across, variances.sum(axis=1)[:, end], variances[:, self._levels, end])
            for end in (self._sources, self._targets)
        )
        return values[:, self._parameters] * np.sqrt(source) / np.sqrt(target + NEAR_ZERO)


def _indicators(estimate: Estimate) -> Items | None:
    """The items that load on factors; None for a path model."""
    if estimate.design.spec.observed and not has_loadings(estimate.design):
        return None
    return items_with_covariates(estimate)
