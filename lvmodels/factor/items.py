"""What a factor model says about each item: its variance, and where that comes from.

The functions of ``values`` here take a stack of vectors and are analytic, so that one complex step
gives all their derivatives exactly.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Problem, Section
from lvmodels.core.structure import Kind, Structure
from lvmodels.core.weights import observation_weights
from lvmodels.data.records import Response
from lvmodels.design.design import Design
from lvmodels.design.sections import engine_family
from lvmodels.families.base import Family


class _Group(NamedTuple):
    """The observations of a section that take the same loadings, as weighted sums."""

    loadings: tuple[tuple[int, int], ...]  # the parameter and the predictor of each
    predictors: int
    weight: float
    trials: float
    entries: Floats


def item_layout(design: Design) -> dict[str, Any]:
    """All that `Items` takes from the rows of the data, as plain data.

    An item is the observations of one response that take the same loadings: in wide data, a
    column. The predictors of all items are numbered in one run. An entry is a predictor, and the
    latent variable, parameter and weight whose product is added to it; -1 stands for the number 1.
    """
    problem = design.problem
    is_factor = np.array([role == "factor" for role in (*design.roles, "")])
    found = defaultdict(list)
    for section, source in zip(problem.sections, design.sources, strict=True):
        is_loading = is_factor[section.terms.variable] & (section.terms.covariate < 0)
        for group in _groups(problem, section, is_loading):
            found[source.response, group.loadings].append(group)

    labels = {loading.parameter: loading.label for own in design.loadings for loading in own}
    items: list[list[Any]] = []  # response, first predictor, number of predictors, trials
    rows: list[list[Any]] = []  # label, item, predictor: each predictor that has loadings
    entries, start = [], 0
    for (response, loadings), groups in sorted(found.items()):
        for predictor in sorted({place for _, place in loadings}):
            own = dict.fromkeys(labels[number] for number, at in loadings if at == predictor)
            rows.append([" + ".join(own), len(items), start + predictor])
        weight, count = sum(group.weight for group in groups), groups[0].predictors
        trials = max(1, round(sum(group.trials for group in groups) / weight))
        items.append([response, start, count, trials])
        entries += [group.entries / [1, 1, 1, weight] + [start, 0, 0, 0] for group in groups]
        start += count
    if len({row[0] for row in rows}) < len(rows):
        for row in rows:
            row[0] = f"{design.responses[items[row[1]][0]].label}: {row[0]}"
    return {"items": items, "rows": rows, "entries": np.concatenate(entries)}


def _groups(problem: Problem, section: Section, is_loading: Bools) -> Iterator[_Group]:
    if not is_loading.any():
        return
    terms, designs = section.terms, [predictor.design for predictor in section.predictors]
    loadings, size = np.flatnonzero(is_loading), len(designs[0])
    columns = [column for design in designs for column in design.T]
    present = np.column_stack([columns[column] != 0 for column in terms.column[loadings]])
    packed = np.ascontiguousarray(np.packbits(present, axis=1))
    patterns = packed.view(f"V{packed.shape[1]}").ravel()
    _, first, group = np.unique(patterns, return_index=True, return_inverse=True)

    row = np.arange(size) if section.row is None else section.row
    weights = observation_weights(problem, section)
    row_weights = np.bincount(row, weights, size)
    totals = np.bincount(group, row_weights)
    trials = totals if section.trials is None else np.bincount(group[row], weights * section.trials)
    offsets = [np.zeros(size) if p.offset is None else p.offset for p in section.predictors]
    summing = sparse.csr_array((row_weights, (group, np.arange(size))))
    sums = np.hstack([summing @ design for design in designs])[:, terms.column]
    sums *= terms.weight * (terms.covariate < 0)
    sums = np.column_stack([sums, *(summing @ offset for offset in offsets)])

    place = np.repeat(np.arange(len(designs)), [design.shape[1] for design in designs])
    targets = np.column_stack([place[terms.column], terms.variable, terms.parameter])
    targets = np.vstack([targets, [[number, -1, -1] for number in range(len(designs))]])
    for kept in np.flatnonzero(totals * present[first].any(axis=1)):
        own = sorted(map(tuple, targets[loadings[present[first[kept]]]][:, [2, 0]].tolist()))
        entries = np.column_stack([targets, sums[kept]])[sums[kept] != 0]
        yield _Group(tuple(own), len(designs), float(totals[kept]), float(trials[kept]), entries)


# Added to what is divided by, so that an item or factor with no variance gives zero.
_TINY = 1e-200


class Item(NamedTuple):
    response: Response
    family: Family
    predictors: slice
    trials: float
    rows: list[int]  # one, or one for each category of a multinomial item after the first


class ItemModel(NamedTuple):
    """The items at some values. Every array has a leading axis for the stack."""

    constants: Floats  # (predictors,) with every latent variable at zero
    slopes: Floats  # (rows, factors): loadings on the factors scaled to unit variance
    factor_corr: Floats  # (factors, factors)
    common: Floats  # (rows,): the variance that the factors give
    own: Floats  # (rows,): the variance of the item's unique factor
    unique: Floats  # (rows,): that, or else the variance of the latent response's error
    total: Floats  # (rows,): the variance that standardises

    @property
    def std_loadings(self) -> Floats:
        return self.slopes / np.sqrt(self.total)[..., None]


class Items:
    """The rows of the tables of standardised loadings, and the items that they belong to."""

    def __init__(self, design: Design, layout: dict[str, Any]) -> None:
        self.structure = structure = design.problem.structure
        roles = np.array([*design.roles, ""])
        self.labels = [label for label, _, _ in layout["rows"]]
        self.row_predictors = np.array([predictor for _, _, predictor in layout["rows"]])
        self.items = []
        for response, start, count, trials in layout["items"]:
            record = design.responses[response]
            family, predictors = engine_family(record, count), slice(start, start + count)
            self.items.append(Item(record, family, predictors, trials, []))
        for row, (_, item, _) in enumerate(layout["rows"]):
            self.items[item].rows.append(row)

        # Factors come first, and then random effects, which add to an item's variance.
        self.factors = np.flatnonzero(roles == "factor")
        self._shared = np.append(self.factors, np.flatnonzero(roles == "effect"))
        predictor, variable, parameter = layout["entries"][:, :3].T.astype(int)
        weight, count = layout["entries"][:, 3], self.items[-1].predictors.stop
        row = _places(self.row_predictors, count)[predictor]
        column = _places(self._shared, len(roles))[variable]
        width = len(structure.parameters) + 1

        def matrix(chosen: Floats, rows: Ints, height: int) -> Any:
            at = (rows[chosen], parameter[chosen] % width)
            return sparse.csr_array((weight[chosen], at), shape=(height, width))

        self._constants = matrix(variable < 0, predictor, count)
        cells = len(self.labels) * len(self._shared)
        self._slopes = matrix((row >= 0) & (column >= 0), row * len(self._shared) + column, cells)
        self._dispersions = np.flatnonzero(structure.of_kind(Kind.DISPERSION))
        self._own_sds = np.full(len(self.labels), -1)
        own = (row >= 0) & (roles[variable] == "unique")
        self._own_sds[row[own]] = [structure.variables[number].sd for number in variable[own]]
        #: The rows whose standardisation counts the error of a latent response.
        self.with_error = self._own_sds < 0
        for item in self.items:
            self.with_error[item.rows] &= item.family.error_variance() is not None

    def at(self, values: Floats) -> ItemModel:
        multipliers = np.column_stack([values, np.ones(len(values))])
        multipliers[:, self._dispersions] = np.log(values[:, self._dispersions] + _TINY)
        constants = multipliers @ self._constants.T
        slopes = (multipliers @ self._slopes.T).reshape(len(values), len(self.labels), -1)
        covariance = latent_covariance(self.structure, self._shared, values)

        own = values[:, self._own_sds] ** 2 * (self._own_sds >= 0)
        unique = own.copy()
        for item in self.items:
            if self.with_error[item.rows[0]]:
                eta = list(constants[:, item.predictors].T)
                unique[:, item.rows[0]] = item.family.error_variance(eta)
        shares = slopes * (slopes @ covariance)
        first = slice(len(self.factors))
        sds, corr = sds_and_corr(covariance[:, first, first])
        common, total = shares[..., first].sum(axis=2), shares.sum(axis=2) + unique + _TINY
        scaled = slopes[..., first] * sds[:, None]
        return ItemModel(constants, scaled, corr, common, own, unique, total)


def latent_covariance(structure: Structure, variables: Ints, values: Floats) -> Floats:
    """The covariance of some latent variables given the covariates, paths among them included."""
    place = _places(variables, len(structure.variables))
    chosen, eye = [structure.variables[number] for number in variables], np.eye(len(variables))
    corr, paths = np.zeros((2, len(values), *eye.shape), dtype=values.dtype)
    for matrix, links in ((corr, structure.correlations), (paths, structure.paths)):
        for target, source, parameter in links:
            if min(place[target], place[source]) >= 0:
                matrix[:, place[target], place[source]] = values[:, parameter]
    sd = np.array([variable.sd for variable in chosen])
    sds = values[:, sd] * (sd >= 0)
    covariance = (eye + corr + corr.swapaxes(1, 2)) * sds[:, None] * sds[..., None]
    for mixture in structure.mixtures:
        odds = np.exp(np.insert(values[:, mixture.member] @ mixture.reference, 0, 0, axis=1))
        locations = np.zeros((len(values), len(eye), mixture.classes), dtype=values.dtype)
        for row, variable in enumerate(chosen):
            if variable.locations and variable.level == mixture.level:
                locations[:, row] = values[:, list(variable.locations)]
        shares = odds / odds.sum(axis=1, keepdims=True)
        covariance += (locations * shares[:, None]) @ locations.swapaxes(1, 2)
    if not structure.paths:
        return covariance
    total = np.linalg.inv(eye - paths)
    return total @ covariance @ total.swapaxes(1, 2)


def sds_and_corr(covariance: Floats) -> tuple[Floats, Floats]:
    variances = np.diagonal(covariance, axis1=1, axis2=2)
    sds = np.sqrt(np.where(variances.real > 0, variances, 0))
    corr = covariance / (sds[:, None] * sds[..., None] + _TINY)
    return sds, np.where(np.eye(sds.shape[1], dtype=bool), 1, corr)


def _places(chosen: Ints, size: int) -> Ints:
    """Where each of ``size`` numbers stands among the chosen, or -1."""
    places = np.full(size, -1)
    places[chosen] = np.arange(len(chosen))
    return places
