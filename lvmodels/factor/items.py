"""What a factor model says about each item: its variance, and where that comes from.

An item's latent response is ``constant + loadings @ eta + error``, at the item's average
covariates. Its variance is taken level by level, with what covariates explain, and the error
belongs to the subjects' level. Functions of ``values`` take a stack and are analytic, as in
`inference.moments`.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Problem, Section
from lvmodels.core.weights import observation_weights
from lvmodels.data.records import Loading, Response
from lvmodels.data.regressors import INTERCEPT
from lvmodels.design.design import Design
from lvmodels.factor.covariates import DirectEffects, structural_moments
from lvmodels.families import Family, Support
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.inference.moments import (
    NEAR_ZERO,
    AveragePredictors,
    AverageTerms,
    LatentDistribution,
    places,
    sds_and_corr,
)
from lvmodels.predict.population import with_unseen


class NoItems(AttributeError, ValueError):
    """The model has nothing of the kind asked for; ``hasattr`` answers False."""


def _of_role(design: Design, *roles: str) -> Ints:
    return np.flatnonzero([role in roles for role in design.roles])


def _indicators(design: Design) -> list[Loading]:
    """The factors' loadings, without their paths to observed outcomes."""
    return [one for k in _of_role(design, "factor") for one in design.loadings[k] if not one.path]


def has_loadings(design: Design) -> bool:
    return bool(_indicators(design))


def factors_of(design: Design) -> Ints:
    """The latent variables that are factors."""
    if not has_loadings(design):
        raise NoItems(
            "This model has no loadings. They belong to the factors of a FactorModel and to "
            "lv.Latent. For random effects, see variances and cov_re; for latent classes, "
            "class_profiles and plot_class_profiles()."
        )
    return _of_role(design, "factor")


def factor_names(design: Design) -> list[str]:
    return [design.problem.structure.variables[factor].name for factor in factors_of(design)]


@cached
def items_of(estimate: Estimate) -> "Items":
    factors_of(estimate.design)
    return Items(estimate.design, _layout(estimate.unrotated))


def items_with_covariates(estimate: Estimate) -> "Items":
    """`items_of`, for a figure that counts what covariates explain."""
    if not (items := items_of(estimate)).knows_covariates:
        raise NoItems(
            "This needs the variances of the covariates, which lvmodels 0.1 did not keep "
            "when it removed the data. Fit the model again."
        )
    return items


@cached
def observed_of(estimate: Estimate) -> "Items | None":
    """As `items_of`, for the items that ``structural`` names, whether or not they load."""
    if not estimate.design.spec.observed:
        return None
    layout = _layout(estimate.unrotated)
    return Items(estimate.design, layout | layout["observed"])


def kept_items(estimate: Estimate) -> dict[str, Any] | None:
    """What `items_of` will need once the rows are removed."""
    try:
        return _layout(estimate.unrotated)
    except NoItems:
        return None


class Item(NamedTuple):
    response: Response
    predictors: slice
    trials: float
    rows: list[int]  # one, or one for each category of a multinomial item after the first

    @property
    def family(self) -> Family:
        return self.response.family


class ItemModel(NamedTuple):
    """The items at some values. Every array has a leading axis for the stack."""

    constants: Floats  # (predictors,) with the factors and random effects at their means
    loadings: Floats  # (rows, variables): on the factors, and then on any other variables
    pattern: Floats  # (rows, factors): those on the factors, and those of the item's stand-in
    given: Floats  # (variables, variables): their covariance given the covariates, over all levels
    covs: Floats  # (levels, variables, variables): with what covariates explain
    totals: Floats  # (levels, rows): the variance of the latent response
    steps: Floats  # (rows, factors): loadings on the factors, each scaled by its SD over all levels
    own: Floats  # (rows,): the variance of the item's unique factor
    unique: Floats  # (rows,): that, or else the variance of the latent response's error
    levels: Ints  # (factors,), with no stack: the level of each

    @property
    def slopes(self) -> Floats:
        """(rows, factors): loadings on the factors, each scaled by its SD at its own level."""
        factors = np.arange(len(self.levels))
        sds = sds_and_corr(self.covs)[0][:, self.levels, factors]
        return self.pattern * sds[:, None]

    @property
    def std_loadings(self) -> Floats:
        return self.slopes / np.sqrt(self.totals[:, self.levels]).swapaxes(1, 2)

    @property
    def shares(self) -> Floats:
        """(levels, rows): the part of each total that the factors give."""
        with_factors = self.loadings[:, None] @ self.covs[..., : len(self.levels)]
        return (self.pattern[:, None] * with_factors).sum(axis=-1) / self.totals

    def pooled(self) -> "ItemModel":
        """The model given the covariates, with all levels as one."""
        total = (self.loadings @ self.given * self.loadings).sum(axis=-1) + self.unique + NEAR_ZERO
        return self._replace(
            covs=self.given[:, None], totals=total[:, None], levels=np.zeros_like(self.levels)
        )


class Items:
    """The rows of the tables of standardised loadings, and the items that they belong to."""

    def __init__(self, design: Design, layout: dict[str, Any]) -> None:
        self._structure = structure = design.problem.structure
        factors = _of_role(design, "factor")
        self.factor_names = [structure.variables[factor].name for factor in factors]
        self.labels = [label for label, _, _ in layout["rows"]]
        self.row_predictors = np.array([predictor for _, _, predictor in layout["rows"]])
        self.items = []
        for response, start, count, trials in layout["items"]:
            predictors = slice(start, start + count)
            self.items.append(Item(design.responses[response], predictors, trials, []))
        for row, (_, item, _) in enumerate(layout["rows"]):
            self.items[item].rows.append(row)

        roles = np.array([*design.roles, ""])
        #: The factors, and then random effects and stand-ins, which add to an item's variance.
        self.variables = np.append(factors, _of_role(design, "effect", "observed"))
        self.levels = np.array([structure.variables[k].level for k in factors], dtype=int)
        self._n_levels = len(design.problem.levels)
        self.error_level: int = layout.get("error_level", self._n_levels - 1)
        predictor, variable, parameter = layout["entries"][:, :3].T.astype(int)
        no_covariate, count = np.full(len(predictor), -1), self.items[-1].predictors.stop
        terms = AverageTerms(predictor, parameter, variable, no_covariate, layout["entries"][:, 3])
        self._predictors = AveragePredictors(
            structure, terms, count, self.row_predictors, self.variables
        )

        none = np.zeros((1 + len(design.covariates), len(design.covariates)))
        self._covariates = layout.get("covariates", none)  # their means above their covariances
        #: (levels, covariates, covariates): the structural covariates' covariance.
        self.spreads = np.array(layout.get("spreads", [self._covariates[1:]] * self._n_levels))
        #: For some rows and levels: the formula's coefficients, and their covariates' moments.
        self.direct = layout.get("direct", [])
        #: Format 1 did not keep the covariates' moments when it removed the rows.
        self.knows_covariates = "direct" in layout or not (
            design.covariates or DirectEffects(design).parameters
        )

        row = places(self.row_predictors, count)[predictor]
        column = places(factors, len(roles))[variable]
        #: (rows, factors): where the model has a loading.
        self.loads = np.zeros((len(self.labels), len(self.levels)), dtype=bool)
        self.loads[row[(row >= 0) & (column >= 0)], column[(row >= 0) & (column >= 0)]] = True
        stand_ins, loaded = design.recipe.layout.stand_ins, []
        own_rows = [stand_ins.get(layout["items"][item][0], -1) for _, item, _ in layout["rows"]]
        #: The rows that equal a stand-in, and the SDs of their errors.
        self._exact = np.flatnonzero(np.array(own_rows) >= 0)
        self._exact_sds = [structure.variables[own_rows[number]].sd for number in self._exact]
        for target, source, number in structure.paths:
            if target in own_rows and source in factors:
                loaded.append((own_rows.index(target), factors.tolist().index(source), number))
        self._through_stand_ins = np.array(loaded, dtype=int).reshape(-1, 3).T
        self.loads[*self._through_stand_ins[:2]] = True
        own = (row >= 0) & (roles[variable] == "unique")
        self._own_sds = np.full(len(self.labels), -1)
        self._own_sds[row[own]] = [structure.variables[number].sd for number in variable[own]]
        self.with_own = self._own_sds >= 0
        #: The rows whose standardisation counts the error of a latent response.
        self.with_error = ~self.with_own
        for item in self.items:
            self.with_error[item.rows] &= item.family.error_variance() is not None

    def name(self, item: Item) -> str:
        by_category = item.family.support is Support.UNORDERED
        return item.response.label if by_category else self.labels[item.rows[0]]

    def given_covariates(self, values: Floats) -> ItemModel:
        """The `ItemModel.pooled` model where the structural covariates are zero."""
        fixed = copy(self)
        fixed._covariates = np.zeros_like(self._covariates)
        return fixed.at(values).pooled()

    def at(self, values: Floats) -> ItemModel:
        """A row's variance at a level is ``loadings @ Cov(eta) @ loadings``, what the formula's
        covariates add, and at the subjects' level ``unique``."""
        constants, loadings = self._predictors.at(values)
        latent = LatentDistribution(self._structure, values, self.variables)
        effects, count = latent.slopes, latent.slopes.shape[-1]
        means, spread = self._covariates[0, :count], self._covariates[1 : 1 + count, :count]
        constants[:, self.row_predictors] += loadings @ effects @ means
        overall = latent.cov + effects @ spread @ effects.swapaxes(1, 2)
        pattern, (rows, factors, paths) = (
            loadings[..., : len(self.levels)].copy(),
            self._through_stand_ins,
        )
        pattern[:, rows, factors] = values[:, paths]
        steps = pattern * sds_and_corr(overall)[0][:, None, : len(self.levels)]

        own = values[:, self._own_sds] ** 2 * self.with_own
        unique = own.copy()
        for item in self.items:
            if self.with_error[item.rows[0]]:
                eta = list(constants[:, item.predictors].T)
                unique[:, item.rows[0]] = item.family.error_variance(eta)

        levels = range(self._n_levels)
        slopes = np.stack([latent.level_slopes(level) for level in levels], axis=1)
        covs = np.stack([latent.level_cov(level) for level in levels], axis=1)
        covs = covs + slopes @ self.spreads[:, :count, :count] @ slopes.swapaxes(2, 3)
        totals = (loadings[:, None] @ covs * loadings[:, None]).sum(axis=-1) + NEAR_ZERO
        totals[:, self.error_level] += unique
        for row, level, parameters, moments in self.direct:
            direct, indirect = values[:, parameters], (loadings[:, [row]] @ slopes[:, level])[:, 0]
            both = np.hstack([direct, 2 * indirect])
            totals[:, level, row] += (direct @ moments[:, : both.shape[1]] * both).sum(axis=1)
        unique[:, self._exact] = values[:, self._exact_sds] ** 2
        return ItemModel(
            constants, loadings, pattern, latent.cov, covs, totals, steps, own, unique, self.levels
        )


class _ItemRows(NamedTuple):
    """The observations of one section that belong to one item."""

    section: Section
    summing: Any  # sparse (1, design rows): their weights
    weight: float
    trials: float  # the weighted sum
    rows: Ints  # each one's position in the frame
    weights: Floats


@cached
def _layout(estimate: Estimate) -> dict[str, Any]:
    """All that `Items` takes from the rows of the data, in the form in which it is saved.

    An item is the observations of one response that take the same loadings: in wide data, a
    column. The predictors of all items are numbered in one run. An entry is the predictor, latent
    variable, parameter and weight of one of the `AverageTerms`.
    """
    design = estimate.design
    problem, observed = design.problem, design.spec.observed
    factors = _of_role(design, "factor") if observed else factors_of(design)
    if design.spec.choice_set:
        raise NoItems("Choice sets have no items to standardise or plot. See loadings.")
    if estimate.kept and estimate.kept.items:
        return estimate.kept.items
    design = replace(design, problem=(problem := with_unseen(problem, estimate.values)))
    labels = {loading.parameter: loading.label for loading in _indicators(design)}
    loaded = {loading.response for loading in _indicators(design)}
    found, named = defaultdict(list), {}
    for section, (response, rows) in zip(problem.sections, design.sources, strict=True):
        terms, stands_in = section.terms, response in design.recipe.layout.stand_ins
        is_loading = np.isin(terms.parameter, list(labels)) & (terms.covariate < 0)
        for loadings, part in _split_by_loadings(problem, section, rows, is_loading):
            own = tuple((number, at, labels[number]) for number, at in loadings)
            found[response, own].append(part)
        if stands_in or (response >= 0 and design.responses[response].label in observed):
            means = design.recipe.layout.keys[response][: section.family.n_locations]
            key = response, tuple((-1, at, str(label)) for at, label in enumerate(means))
            named[key] = [_all_rows(problem, section, rows)]
            if stands_in and response in loaded:
                found[key] = named[key]

    # Crossed rows have a level of their own, which holds no latent variable.
    last = len(problem.levels) - 1
    innermost = max((problem.structure.variables[k].level for k in factors), default=last)
    error_level = last if design.spec.wide or problem.nested else innermost
    layout: dict[str, Any] = {"error_level": error_level}
    layout |= _rows(design, found, error_level) if found else {}
    if named:
        layout["observed"] = _rows(design, named, error_level)
    if design.covariates:
        moments = [structural_moments(design, level) for level in range(len(problem.levels))]
        whole = max(innermost, *(one.level for one in design.covariates)) if problem.nested else -1
        layout |= {"covariates": moments[whole], "spreads": [own[1:] for own in moments]}
    return layout


def _rows(design: Design, found: dict[Any, list[_ItemRows]], error_level: int) -> dict[str, Any]:
    """A key of ``found`` is a response, and each loading's parameter, predictor and label."""
    items: list[list[Any]] = []  # response, first predictor, number of predictors, trials
    rows: list[list[Any]] = []  # label, item, predictor: each predictor that has loadings
    effects, direct = DirectEffects(design), []
    averages, start = [], 0
    for (response, loadings), parts in sorted(found.items()):
        for predictor in sorted({at for _, at, _ in loadings}):
            own = dict.fromkeys(label for _, at, label in loadings if at == predictor)
            if design.spec.wide and len(own) > 1:
                own.pop(INTERCEPT.name, None)  # an effect on all items names none
            observed = [(part.section, part.rows, part.weights) for part in parts]
            direct += [[len(rows), *one] for one in effects.on(observed, predictor, error_level)]
            rows.append([" + ".join(own), len(items), start + predictor])
        weight, count = sum(part.weight for part in parts), len(parts[0].section.predictors)
        trials = max(1, round(sum(part.trials for part in parts) / weight))
        items.append([response, start, count, trials])
        numbers = start + np.arange(count)[None]
        averages += [AverageTerms.of(one.section, one.summing / weight, numbers) for one in parts]
        start += count
    if len({row[0] for row in rows}) < len(rows):
        for row in rows:
            row[0] = f"{design.responses[items[row[1]][0]].label}: {row[0]}"
    terms = AverageTerms.joined(averages)
    entries = np.column_stack([terms.predictor, terms.variable, terms.parameter, terms.weight])
    return {"items": items, "rows": rows, "entries": entries[terms.covariate < 0], "direct": direct}


def _all_rows(problem: Problem, section: Section, positions: Ints) -> _ItemRows:
    weights = observation_weights(problem, section)
    row = np.arange(len(weights)) if section.row is None else section.row
    summing = np.bincount(row, weights, len(section.predictors[0].design))[None]
    trials = weights.sum() if section.trials is None else float(weights @ section.trials)
    return _ItemRows(section, summing, weights.sum(), trials, positions, weights)


def _split_by_loadings(
    problem: Problem, section: Section, positions: Ints, is_loading: Bools
) -> Iterator[tuple[tuple[tuple[int, int], ...], _ItemRows]]:
    """Each set of loadings, as (parameter, predictor), and the observations that take it."""
    if not is_loading.any():
        return
    designs = [predictor.design for predictor in section.predictors]
    column, parameter = section.terms.column[is_loading], section.terms.parameter[is_loading]
    predictor = np.repeat(np.arange(len(designs)), [design.shape[1] for design in designs])[column]
    columns = [one for design in designs for one in design.T]
    present = np.column_stack([columns[number] != 0 for number in column])
    packed = np.ascontiguousarray(np.packbits(present, axis=1))  # far quicker to sort than rows
    patterns = packed.view(f"V{packed.shape[1]}").ravel()
    _, first, group = np.unique(patterns, return_index=True, return_inverse=True)

    row = np.arange(len(group)) if section.row is None else section.row
    weights = observation_weights(problem, section)
    summing = sparse.csr_array((weights, (group[row], row)), (len(first), len(group)))
    totals = np.bincount(group[row], weights, len(first))
    trials = totals if section.trials is None else np.bincount(group[row], weights * section.trials)
    for kept in np.flatnonzero(totals * present[first].any(axis=1)):
        taken = present[first[kept]]
        loadings = sorted(zip(parameter[taken].tolist(), predictor[taken].tolist(), strict=True))
        own = group[row] == kept
        sums = summing[kept : kept + 1], totals[kept], trials[kept]
        part = _ItemRows(section, *sums, positions[own], weights[own])
        yield tuple(loadings), part
