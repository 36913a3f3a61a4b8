"""The standardised solution, and the shares of variance that the model explains."""

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind
from lvmodels.factor.items import ItemModel, Items, NoItems, items_of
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
    items, paths = _items(estimate), Paths(estimate)
    structure = estimate.design.problem.structure
    factor, row = np.nonzero(items.loads.T)
    correlations = np.flatnonzero(structure.of_kind(Kind.CORR, Kind.ERROR_CORR))

    def solution(values: Floats) -> Floats:
        model = items.at(values)
        loadings = model.std_loadings[:, row, factor]
        return np.hstack([loadings, paths.standardised(model, values), values[:, correlations]])

    pairs = zip(factor, row, strict=True)
    names = [f"loading[{items.factor_names[f]},{items.labels[r]}]" for f, r in pairs] + paths.names
    reach = np.append(np.full(len(names), np.inf), np.ones(len(correlations)))
    names += [structure.names[number] for number in correlations]
    return wald_of(estimate, solution, (-reach, reach)).table(names, alpha)


def rsquared(estimate: Estimate) -> pd.Series:
    """The explained share of the variance of each item, and of each factor that has a path to it.

    An item's is that of its latent response, within any clusters; it is NaN if the item has
    neither an error nor a unique factor.
    """
    items, paths = _items(estimate), Paths(estimate)
    model = items.at(estimate.values[None])
    shares = 1 - model.unique[0] / model.totals[0, items.error_level]
    by_item = np.where(items.with_error | items.with_own, shares, np.nan)

    structure, explained = estimate.design.problem.structure, np.unique(paths.targets)
    latent = LatentDistribution(structure, estimate.values, items.variables)
    total = np.einsum("lvv->v", model.covs[0])
    left = np.diag(latent.disturbance_cov) / np.where(total > 0, total, np.nan)
    names = [structure.variables[number].name for number in items.variables[explained]]
    return _Shares([*by_item, *(1 - left[explained])], [*items.labels, *names])


class _Shares(pd.Series):
    """statsmodels' ``summary_col`` prints any ``rsquared`` as one number, and there is none."""

    def __float__(self) -> float:  # type: ignore[override]
        return np.nan


class Paths:
    """The structural paths among the factors and random effects, and from covariates to them."""

    def __init__(self, estimate: Estimate) -> None:
        structure, items = estimate.design.problem.structure, items_of(estimate)
        place = {variable: number for number, variable in enumerate(items.variables.tolist())}
        # Sources number the variables, and then the covariates.
        links = [
            (link.parameter, place[link.target], place[link.source])
            for link in structure.paths
            if link.target in place and link.source in place
        ]
        links += [
            (link.parameter, place[link.target], len(place) + link.source)
            for link in structure.regressions
            if link.target in place
        ]
        self._parameters, self.targets, self._sources = (
            np.array(sorted(links), int).reshape(-1, 3).T
        )
        self.names = [structure.names[number] for number in self._parameters]
        levels = [structure.variables[variable].level for variable in place]
        self._levels = np.array(levels)[self.targets]
        source_levels = np.array(levels + [-1] * items.spreads.shape[1])[self._sources]
        self._across = (source_levels >= 0) & (source_levels != self._levels)
        self._covariates = np.diagonal(items.spreads, axis1=1, axis2=2)

    def standardised(self, model: ItemModel, values: Floats) -> Floats:
        """(stack, paths). One from an outer level is scaled by the variances over all levels."""
        covariates = np.broadcast_to(self._covariates, (len(values), *self._covariates.shape))
        variances = np.concatenate([sds_and_corr(model.covs)[0] ** 2, covariates], axis=2)
        source, target = (
            np.where(self._across, variances.sum(axis=1)[:, end], variances[:, self._levels, end])
            for end in (self._sources, self.targets)
        )
        return values[:, self._parameters] * np.sqrt(source) / np.sqrt(target + NEAR_ZERO)


def _items(estimate: Estimate) -> Items:
    items = items_of(estimate)
    if not items.knows_covariates:
        raise NoItems(
            "This needs the variances of the covariates, which lvmodels 0.1 did not keep "
            "when it removed the data. Fit the model again."
        )
    return items
