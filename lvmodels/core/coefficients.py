"""The engine's coefficients as a function of a chart's coordinates.

Each coefficient is a sum of products of two *factors*. A factor is a slot, or an entry of one of a
few small nonlinear functions of the slots; most models need none of those.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.core.charts import Chart, printed_chart, printed_coding
from lvmodels.core.differentiation import Jet
from lvmodels.core.problem import Problem
from lvmodels.core.slots import ONE, ZERO, LatentTable, as_slots
from lvmodels.core.structure import Kind, Structure

# With more factors than this, sparse products repay their overhead.
_MOST_DENSE = 200


class LatentMap(NamedTuple):
    disturbances: Floats  # (variables, dimensions): zeta = this @ u
    total: Floats  # the same for eta
    covariates: Floats  # (variables, structural covariates): inverse(I - B) Gamma


def latent_map(structure: Structure, values: Floats) -> LatentMap:
    table = LatentTable(printed_coding(structure), on_factors=False)
    slots = Jet.constant(as_slots(structure, values))
    own, total = slots.value[table.direct], slots.value[table.direct]
    if len(table.derived):
        derived = np.ix_(table.derived, table.columns)
        own[derived], total[derived] = table.own_parts(slots).value, table.totals(slots).value
    dimensions = len(structure.dimension_levels)
    return LatentMap(own[:, :dimensions], total[:, :dimensions], total[:, dimensions:])


def coefficients_at(problem: Problem, values: Floats, on_factors: bool = False) -> Floats:
    """The coefficients at printed values. For many points, keep a `CoefficientMap`."""
    chart = printed_chart(problem.structure)
    return CoefficientMap(problem, chart, on_factors).at(values[chart.coordinates], 0).value


class _Piece(NamedTuple):
    """A nonlinear function of the slots, whose entries are factors."""

    function: Callable[[Jet], Jet]
    entries: Ints
    coordinates: Ints  # those it depends on
    seed: Floats  # the slots' slope by them


class CoefficientMap:
    """``on_factors`` is as in `Problem.live`."""

    def __init__(self, problem: Problem, chart: Chart, on_factors: bool = False) -> None:
        self.chart = chart
        self.pieces: list[_Piece] = []
        self.n_factors = len(chart.origin)
        structure, terms = problem.structure, problem.terms
        multipliers, sources = self._multipliers(), self._sources(on_factors)

        self.live = live = problem.all_live(on_factors)
        dimensions = live.shape[1] - 1
        used = np.zeros((len(terms.column), live.shape[1]), dtype=bool)
        used[:, 0] = (terms.variable < 0) | (terms.covariate >= 0)
        random = ~used[:, 0]
        used[random, 1:] = structure.dimension_pattern(on_factors)[terms.variable[random]]
        term, place = np.nonzero(used & live[terms.column])
        source = np.where(place > 0, place - 1, dimensions + terms.covariate[term])

        self.size = int(live.sum())
        self.target = (np.cumsum(live) - 1).reshape(live.shape)[terms.column[term], place]
        self.weight = terms.weight[term]
        self.first = multipliers[terms.parameter[term]]
        self.second = np.full(len(term), len(chart.origin) + ONE)
        latent = terms.variable[term] >= 0
        self.second[latent] = sources[terms.variable[term[latent]], source[latent]]
        if on_factors:
            self._append_correlations()
        self.dense = self.n_factors <= _MOST_DENSE
        self.slot_slope = chart.basis if self.dense else sparse.csr_array(chart.basis)

    def at(self, theta: Floats, order: int) -> "Coefficients":
        """The coefficients, which are NaN if ``theta`` is not feasible.

        Their derivatives are there if ``order`` is at least 1.
        """
        with np.errstate(all="ignore"):
            return Coefficients(self, self.chart.slots(theta), order)

    def matrix(self, entries: Floats, rows: Ints, columns: Ints, height: int) -> Any:
        """(height, factors), with entries at the same place summed."""
        shape = (height, self.n_factors)
        if self.dense:
            return np.bincount(rows * shape[1] + columns, entries, height * shape[1]).reshape(shape)
        return sparse.csr_array((entries, (rows, columns)), shape=shape)

    def _add(self, function: Callable[[Jet], Jet], size: int, inputs: Ints) -> Ints:
        entries = self.n_factors + np.arange(size)
        if size:
            coordinates = np.flatnonzero(self.chart.basis[np.unique(inputs)].any(0))
            self.pieces.append(
                _Piece(function, entries, coordinates, self.chart.basis.T[coordinates])
            )
            self.n_factors += size
        return entries

    def _multipliers(self) -> Ints:
        """The factor for each parameter, and last the constant's."""
        coding = self.chart.coding
        multipliers = np.append(np.arange(len(coding.logs)), len(self.chart.origin) + ONE)
        printed = np.flatnonzero(coding.structure.of_kind(Kind.DISPERSION) & ~coding.logs)
        multipliers[printed] = self._add(lambda slots: slots[printed].log(), len(printed), printed)
        if ladder := coding.ladder:
            inputs = np.append(ladder.cuts, ladder.lowest)
            multipliers[ladder.cuts] = self._add(ladder.apply, len(ladder.cuts), inputs)
        return multipliers

    def _sources(self, on_factors: bool) -> Ints:
        """The factor for each entry of the latent variables' table."""
        table = LatentTable(self.chart.coding, on_factors)
        sources = table.direct % len(self.chart.origin)
        shape = len(table.derived), len(table.columns)
        entries = self._add(lambda s: table.totals(s).ravel(), shape[0] * shape[1], table.inputs)
        sources[table.derived[:, None], table.columns] = entries.reshape(shape)
        return sources

    def _append_correlations(self) -> None:
        coding = self.chart.coding
        blocks, correlations = coding.blocks, coding.pairs[2]
        within = np.nonzero(blocks.lower != ZERO)
        inputs = np.append(blocks.lower, blocks.sds)
        factors = np.arange(len(coding.logs))
        factors[blocks.lower[within]] = self._add(
            lambda slots: blocks.moments(slots)[1][within], len(within[0]), inputs
        )
        count = len(correlations)
        self.target = np.append(self.target, self.size + np.arange(count))
        self.weight = np.append(self.weight, np.ones(count))
        self.first = np.append(self.first, factors[correlations])
        self.second = np.append(self.second, np.full(count, len(self.chart.origin) + ONE))
        self.size += count


class FactorCoefficientMap(CoefficientMap):
    """Coefficients on the standardised latent variables themselves, and then their correlations."""

    def __init__(self, problem: Problem, chart: Chart) -> None:
        super().__init__(problem, chart, on_factors=True)


class Coefficients:
    """The ``value`` at one point, and its derivatives."""

    def __init__(self, mapping: CoefficientMap, slots: Floats, order: int) -> None:
        self._map = mapping
        self._jets = [
            piece.function(Jet(slots, piece.seed if order else piece.seed[:0]))
            for piece in mapping.pieces
        ]
        factors = np.concatenate([slots, *(jet.value for jet in self._jets)])
        first, second = factors[mapping.first], factors[mapping.second]
        self.value = np.bincount(mapping.target, mapping.weight * first * second, mapping.size)
        if not np.isfinite(factors).all():
            self.value = np.full(mapping.size, np.nan)
        self._partners = np.concatenate([second, first])

    @cached_property
    def jacobian(self) -> Floats:
        """(coefficients, coordinates)"""
        with np.errstate(all="ignore"):
            return self._dense(self._by_factor @ self._slope)

    def curvature(self, score: Floats) -> Floats:
        """The sum of each coefficient's Hessian times its entry of ``score``."""
        mapping = self._map
        with np.errstate(all="ignore"):
            weights = mapping.weight * score[mapping.target]
            pairs = mapping.matrix(weights, mapping.first, mapping.second, mapping.n_factors)
            cross = self._slope.T @ (pairs @ self._slope)
            curvature = self._dense(cross + cross.T)
            by_factor = self._by_factor.T @ score
            for piece, jet in zip(mapping.pieces, self._jets, strict=True):
                own = piece.coordinates
                curvature[own[:, None], own] += jet.curvature(by_factor[piece.entries])
        return curvature

    @cached_property
    def _by_factor(self) -> Any:
        mapping = self._map
        return mapping.matrix(
            np.concatenate([mapping.weight, mapping.weight]) * self._partners,
            np.concatenate([mapping.target, mapping.target]),
            np.concatenate([mapping.first, mapping.second]),
            mapping.size,
        )

    @cached_property
    def _slope(self) -> Any:
        mapping = self._map
        if not mapping.pieces:
            return mapping.slot_slope
        slopes = [mapping.slot_slope]
        for piece, jet in zip(mapping.pieces, self._jets, strict=True):
            slope = np.zeros((len(piece.entries), mapping.chart.size))
            slope[:, piece.coordinates] = jet.slope.T
            slopes.append(slope if mapping.dense else sparse.csr_array(slope))
        return np.concatenate(slopes) if mapping.dense else sparse.vstack(slopes, format="csr")

    def _dense(self, matrix: Any) -> Floats:
        return matrix if self._map.dense else matrix.toarray()
