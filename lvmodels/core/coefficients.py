"""The engine's coefficients as a function of a parameterisation's coordinates.

Each coefficient is a sum of products ``weight * first * second`` of two *operands*: what a
parameter puts into a term, and what its latent variable takes from a dimension or covariate. An
operand is a working parameter, or an entry of one of a few small nonlinear functions of those; most
models need none of these functions.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.core.differentiation import Jet, join
from lvmodels.core.parameterisation import Parameterisation, printed_parameterisation
from lvmodels.core.problem import Problem
from lvmodels.core.residual import Form, log_rate
from lvmodels.core.roles import least_dispersions
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.core.transforms import (
    LEAST_PROBABILITY,
    ONE,
    ZERO,
    CovarianceBlocks,
    Transform,
    as_working,
    no_transform,
)
from lvmodels.families.probability import predictor_at

# With more operands than this, sparse products repay their overhead.
_MOST_DENSE = 200


class LatentMap(NamedTuple):
    disturbances: Floats  # (variables, dimensions): zeta = this @ u
    total: Floats  # the same for eta
    covariates: Floats  # (variables, structural covariates): inverse(I - B) Gamma


def latent_map(structure: Structure, values: Floats) -> LatentMap:
    if structure.groups:
        each = map(latent_map, structure.of_groups, values[structure.groups.numbers])
        return LatentMap(*map(np.vstack, zip(*each, strict=True)))
    table = _LatentTable(no_transform(structure), on_factors=False)
    working = Jet.constant(as_working(structure, values))
    own, total = working.value[table.direct], working.value[table.direct]
    if len(table.derived):
        derived = np.ix_(table.derived, table.columns)
        own[derived], total[derived] = table.own_parts(working).value, table.totals(working).value
    dimensions = len(structure.dimension_levels)
    return LatentMap(own[:, :dimensions], total[:, :dimensions], total[:, dimensions:])


def coefficients_at(problem: Problem, values: Floats, on_factors: bool = False) -> Floats:
    """The coefficients at printed values. For many points, keep a `CoefficientMap`."""
    parameterisation = printed_parameterisation(problem.structure)
    return (
        CoefficientMap(problem, parameterisation, on_factors)
        .at(values[parameterisation.coordinates], 0)
        .value
    )


class _Piece(NamedTuple):
    """A nonlinear function of the working parameters, whose entries are operands."""

    function: Callable[[Jet], Jet]
    entries: Ints
    coordinates: Ints  # those it depends on
    seed: Floats  # its argument's slope by them
    places: Ints | slice  # of its argument, among the working parameters


class CoefficientMap:
    """``on_factors`` is as in `Problem.live`."""

    def __init__(
        self, problem: Problem, parameterisation: Parameterisation, on_factors: bool = False
    ) -> None:
        self.parameterisation, self.on_factors = parameterisation, on_factors
        self.pieces: list[_Piece] = []
        self.n_operands = len(parameterisation.origin)
        structure, terms = problem.structure, problem.terms
        multipliers, sources = self._multipliers(problem), self._sources()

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
        self.second = np.full(len(term), len(parameterisation.origin) + ONE)
        latent = terms.variable[term] >= 0
        self.second[latent] = sources[terms.variable[term[latent]], source[latent]]
        for part in parameterisation.parts if on_factors else ():
            self._append_correlations(*part)

    @cached_property
    def dense(self) -> bool:
        return self.n_operands <= _MOST_DENSE

    @cached_property
    def working_slope(self) -> Any:
        basis = self.parameterisation.basis
        return basis if self.dense else sparse.csr_array(basis)

    def at(self, theta: Floats, order: int) -> "Coefficients":
        """The coefficients, which are NaN if ``theta`` is not feasible.

        Their derivatives are there if ``order`` is at least 1.
        """
        with np.errstate(all="ignore"):
            return Coefficients(self, self.parameterisation.working(theta), order)

    def matrix(self, entries: Floats, rows: Ints, columns: Ints, height: int) -> Any:
        """(height, operands), with entries at the same place summed."""
        shape = (height, self.n_operands)
        if self.dense:
            return np.bincount(rows * shape[1] + columns, entries, height * shape[1]).reshape(shape)
        return sparse.csr_array((entries, (rows, columns)), shape=shape)

    def _add(
        self,
        function: Callable[[Jet], Jet],
        size: int,
        inputs: Ints,
        places: Ints | slice = slice(None),
    ) -> Ints:
        entries = self.n_operands + np.arange(size)
        if size:
            basis = self.parameterisation.basis[places]
            coordinates = np.flatnonzero(basis[np.unique(inputs)].any(0))
            self.pieces.append(_Piece(function, entries, coordinates, basis.T[coordinates], places))
            self.n_operands += size
        return entries

    def _multipliers(self, problem: Problem) -> Ints:
        """The operand for each parameter, and last the constant's."""
        transform = self.parameterisation.transform
        multipliers = np.append(
            np.arange(len(transform.logs)), len(self.parameterisation.origin) + ONE
        )
        printed = np.flatnonzero(transform.structure.of_kind(Kind.DISPERSION) & ~transform.logs)

        def logarithms(working: Jet) -> Jet:
            dispersions = working[printed]
            if (absent := dispersions.value == 0).any():
                dispersions = dispersions + absent * least_dispersions(problem)[printed]
            return dispersions.log()

        multipliers[printed] = self._add(logarithms, len(printed), printed)
        plain = transform.structure.of_kind(Kind.PROBABILITY)
        plain[transform.odds if transform.odds is not None else []] = False

        def roots(working: Jet) -> Jet:
            return predictor_at(working[np.flatnonzero(plain)] + LEAST_PROBABILITY)

        multipliers[:-1][plain] = self._add(roots, plain.sum(), np.flatnonzero(plain))
        if ordered_cuts := transform.ordered_cuts:
            inputs = np.append(ordered_cuts.cuts, ordered_cuts.lowest)
            multipliers[ordered_cuts.cuts] = self._add(
                ordered_cuts.apply, len(ordered_cuts.cuts), inputs
            )
        return multipliers

    def _sources(self) -> Ints:
        """The operand for each entry of the latent variables' table."""
        return np.vstack([self._own_sources(*part) for part in self.parameterisation.parts])

    def _own_sources(self, transform: Transform, places: Ints) -> Ints:
        table = _LatentTable(transform, self.on_factors)
        sources, shape = places[table.direct], (len(table.derived), len(table.columns))
        size = shape[0] * shape[1]
        entries = self._add(lambda s: table.totals(s).ravel(), size, table.inputs, places)
        sources[table.derived[:, None], table.columns] = entries.reshape(shape)
        return sources

    def _append_correlations(self, transform: Transform, places: Ints) -> None:
        blocks, correlations = transform.blocks, transform.pairs[2]
        within = np.nonzero(blocks.lower != ZERO)
        inputs = np.append(blocks.lower, blocks.sds)
        operands = places.copy()
        operands[blocks.lower[within]] = self._add(
            lambda working: blocks.moments(working)[1][within], len(within[0]), inputs, places
        )
        self._append(operands[correlations])

    def _append(self, operands: Ints) -> None:
        """Make these the last coefficients."""
        count = len(operands)
        self.target = np.append(self.target, self.size + np.arange(count))
        self.weight = np.append(self.weight, np.ones(count))
        self.first = np.append(self.first, operands)
        self.second = np.append(
            self.second, np.full(count, len(self.parameterisation.origin) + ONE)
        )
        self.size += count


class FactorCoefficientMap(CoefficientMap):
    """Coefficients on the standardised latent variables themselves, and then their correlations."""

    def __init__(self, problem: Problem, parameterisation: Parameterisation) -> None:
        super().__init__(problem, parameterisation, on_factors=True)


class ResidualCoefficientMap(CoefficientMap):
    """The usual coefficients, and then those of any `Structure.residual`."""

    def __init__(self, problem: Problem, parameterisation: Parameterisation) -> None:
        super().__init__(problem, parameterisation)
        if (residual := problem.structure.residual) is None:
            return
        operands = own = residual.parameters

        def rate(working: Jet) -> Jet:
            if working.value[own].all():
                return (working[own].log() * -1.0).log()
            return Jet.constant(log_rate(working.value[own]), len(working.slope))

        if residual.form is Form.DECAY and parameterisation.transform.rate is None:
            operands = self._add(rate, 1, own)
        self._append(operands)


class Coefficients:
    """The ``value`` at one point, and its derivatives."""

    def __init__(self, mapping: CoefficientMap, working: Floats, order: int) -> None:
        self._map = mapping
        self._jets = [
            piece.function(Jet(working[piece.places], piece.seed if order else piece.seed[:0]))
            for piece in mapping.pieces
        ]
        operands = np.concatenate([working, *(jet.value for jet in self._jets)])
        first, second = operands[mapping.first], operands[mapping.second]
        self.value = np.bincount(mapping.target, mapping.weight * first * second, mapping.size)
        if not np.isfinite(operands).all():
            self.value = np.full(mapping.size, np.nan)
        self._partners = np.concatenate([second, first])

    @cached_property
    def jacobian(self) -> Floats:
        """(coefficients, coordinates)"""
        return self._dense(self.compact_jacobian)

    @cached_property
    def compact_jacobian(self) -> Any:
        """The same, as a sparse matrix if it is large."""
        with np.errstate(all="ignore"):
            return self._by_operand @ self._slope

    def curvature(self, score: Floats) -> Floats:
        """The sum of each coefficient's Hessian times its entry of ``score``."""
        mapping = self._map
        with np.errstate(all="ignore"):
            weights = mapping.weight * score[mapping.target]
            pairs = mapping.matrix(weights, mapping.first, mapping.second, mapping.n_operands)
            cross = self._slope.T @ (pairs @ self._slope)
            curvature = self._dense(cross + cross.T)
            by_operand = self._by_operand.T @ score
            for piece, jet in zip(mapping.pieces, self._jets, strict=True):
                own = piece.coordinates
                curvature[own[:, None], own] += jet.curvature(by_operand[piece.entries])
        return curvature

    @cached_property
    def _by_operand(self) -> Any:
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
            return mapping.working_slope
        first, size = mapping.parameterisation.basis.shape
        slope = np.zeros((mapping.n_operands - first, size))
        for piece, jet in zip(mapping.pieces, self._jets, strict=True):
            slope[piece.entries[:, None] - first, piece.coordinates] = jet.slope.T
        if mapping.dense:
            return np.concatenate([mapping.working_slope, slope])
        return sparse.vstack([mapping.working_slope, sparse.csr_array(slope)], format="csr")

    def _dense(self, matrix: Any) -> Floats:
        return matrix if self._map.dense else matrix.toarray()


class _LatentTable:
    """Some latent variables in terms of the dimensions and then the structural covariates.

    `direct` gives the working parameter that is each entry for a variable that is not `derived`.
    The others' entries are a smooth function of `inputs`, in the `columns` where any can be other
    than zero.
    """

    def __init__(self, transform: Transform, on_factors: bool) -> None:
        structure = transform.structure
        self.transform, self.on_factors = transform, on_factors
        paths, regressions = arrow_table(structure.paths), arrow_table(structure.regressions)
        own, normal = structure.own_dimensions, transform.sds >= 0
        self.direct = np.full((len(own), own.shape[1] + regressions[1].max(initial=-1) + 1), ZERO)
        self.direct[regressions[0], own.shape[1] + regressions[1]] = regressions[2]
        if not on_factors:
            self.direct[:, : normal.sum()] = transform.lower[:, normal]
        centred = [centring.locations[0] for centring in transform.centrings]
        derived = np.zeros(len(own), dtype=bool)
        for number, variable in enumerate(structure.variables):
            entries = variable.sd if variable.sd >= 0 else variable.locations or ONE
            self.direct[number, np.flatnonzero(own[number])] = entries
            derived[number] = bool(variable.locations) and variable.locations[0] in centred
        derived |= (
            transform.sphere
            | transform.patterned
            | transform.squared
            | (transform.cholesky & on_factors)
        )
        derived[paths[:2].ravel()] = True
        self.derived = np.flatnonzero(structure.correlated @ derived)
        self.covariance = CovarianceBlocks(transform, self.derived[normal[self.derived]])

        rows = self.direct[self.derived]
        self.columns = np.flatnonzero((rows != ZERO).any(0))
        members = [centring.mixture.member for centring in transform.centrings]
        self.inputs = np.concatenate([rows, self.covariance.lower, paths[2], *members], axis=None)
        # Entries of the covariance's root go between the scales and the constants.
        size = len(self.covariance.variables)
        self._entries = rows[:, self.columns]
        root = len(structure.parameters) + len(own) + np.arange(size**2).reshape(size, size)
        self._entries[normal[self.derived], :size] = root
        self._paths = np.full((len(self.derived),) * 2, ZERO)
        self._paths[*np.searchsorted(self.derived, paths[:2])] = paths[2]
        self._depth, longer = 0, self._paths != ZERO
        while longer.any() and self._depth < len(longer):
            self._depth, longer = self._depth + 1, longer @ (self._paths != ZERO)

    def own_parts(self, working: Jet) -> Jet:
        """(derived, columns): the variables but for the paths between them."""
        if self.on_factors:
            root = self.covariance.moments(working)[0][:, None] * self.covariance.identity
        else:
            root = self.covariance.factor(working)
        for centring in self.transform.centrings:
            working = working.replace(centring.locations, centring.apply(working))
        return join([working[:ONE], root.ravel(), working[ONE:]])[self._entries]

    def totals(self, working: Jet) -> Jet:
        """(derived, columns). Paths have no cycle, so the series for ``inverse(I - B)`` ends."""
        own = total = self.own_parts(working)
        for _ in range(self._depth):
            total = own + working[self._paths] @ total
        return total
