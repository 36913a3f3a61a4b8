"""Parameterisations of a model: as printed, or as suits Newton's method.

The coordinates ``theta`` give the working parameters linearly, which is where constraints are met,
and a `Transform` of those gives the printed values.

The optimiser's coordinates have no edge wherever the constraints allow, so that an SD of zero or a
correlation of one is an ordinary stationary point.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.differentiation import Jet, join
from lvmodels.core.groups import transforms_by_group
from lvmodels.core.problem import Problem
from lvmodels.core.residual import ResidualCorrelation
from lvmodels.core.roles import Roles, allows_negation, cut_gaps, paths_into
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.core.transforms import (
    ONE,
    TINY,
    ZERO,
    Centring,
    OrderedCuts,
    Transform,
    as_working,
    no_transform,
)
from lvmodels.families.declarations import Range
from lvmodels.families.probability import predictor_at

_TRIED = np.array([0.15, 0.5, 0.85])  # correlations at which a prior shows whether it is even


class Rescaling(NamedTuple):
    """A latent variable that is rescaled so that no single loading need carry its scale.

    Its working loadings satisfy ``normalisation @ loadings == 1``, or else its working SD is 1.
    """

    variable: int
    loadings: Ints
    normalisation: Floats | None


class Orientation(NamedTuple):
    """Exploratory factors are rotated until ``target.T @ loadings`` is symmetric."""

    target: Floats  # (items, factors)
    parameters: Ints  # (rows, factors): the loadings, then all else that rotates with them

    def apply(self, working: Floats) -> None:
        rows = working[self.parameters]
        left, _, right = np.linalg.svd(rows[: len(self.target)].T @ self.target)
        working[self.parameters] = rows @ left @ right


@dataclass(frozen=True, eq=False)
class Parameterisation:
    """``working = origin + basis @ theta``, where each coordinate is one of the working values."""

    transform: Transform
    origin: Floats
    basis: Floats
    coordinates: Ints
    positive: Ints  # positive parameters that are held as printed, and so could go below zero
    rescalings: tuple[Rescaling, ...] = ()
    orientation: Orientation | None = None

    @property
    def structure(self) -> Structure:
        return self.transform.structure

    @property
    def size(self) -> int:
        return len(self.coordinates)

    @cached_property
    def parts(self) -> list[tuple[Transform, Ints]]:
        return transforms_by_group(self.transform)

    def working(self, theta: Floats) -> Floats:
        working = self.origin + self.basis @ theta
        if self._residual and not self._residual.in_range(working):
            return working * np.nan
        return working * np.nan if (working[self.positive] < 0).any() else working

    def point(self, values: Floats) -> Floats:
        """The coordinates of the model that has these values."""
        working = as_working(self.structure, values)
        with np.errstate(all="ignore"):
            if self.rescalings:
                for variable, loadings, normalisation in self.rescalings:
                    sd = max(working[self.transform.sds[variable]], TINY)
                    scale = sd if normalisation is None else 1 / (normalisation @ working[loadings])
                    working[len(values) + variable] = scale
                    working[self.transform.sds[variable]] = sd
                times, over = self._scales
                working = self._with_positive_sds(
                    Jet.constant(working * working[over] / working[times])
                ).value
            if self.orientation is not None:
                self.orientation.apply(working)
            printed = working.copy()
            for transform, places in self.parts:
                working[places] = transform.to_working(printed[places])
            return working[self.coordinates]

    def values(self, theta: Floats) -> Floats:
        """Every parameter as printed; NaN if ``theta`` is not feasible."""
        return self._printed(theta, self.basis.T[:0]).value

    def jacobian(self, theta: Floats) -> Floats:
        """(parameters, size): of `values`."""
        return self.printed(theta).slope.T

    def printed(self, theta: Floats) -> Jet:
        """`values`, with their first and second derivatives."""
        return self._printed(theta, self.basis.T)

    def barrier(self, theta: Floats) -> tuple[float, Floats, Floats] | None:
        """A sum of logarithms that falls without limit at the edge, with gradient and Hessian.

        None if every ``theta`` is feasible.
        """
        every = [(transform.blocks, places) for transform, places in self.parts]
        patterned = [
            (blocks, places)
            for blocks, places in every
            if self.basis[places[blocks.lower[blocks.patterned[:, 0]].ravel()]].any()
        ]
        residual = self._residual
        if not (patterned or len(self.positive) or residual):
            return None
        with np.errstate(all="ignore"):
            working = Jet(self.working(theta), self.basis.T)
            total = working[self.positive].log().sum()
            for blocks, places in patterned:
                factor = blocks.patterned_factor(working[places])
                rows = np.flatnonzero(np.diag(factor.value) != 0)
                total = total + factor[rows, rows].log().sum() * 2
            hessian = np.zeros((self.size, self.size)) + total.curvature(np.ones(1))
            value, gradient = float(total.value[0]), total.slope[:, 0]
            if residual:
                own, chain = residual.barrier(working.value), self.basis[residual.parameters]
                value = value + own[0] if np.isfinite(working.value).all() else np.nan
                gradient, hessian = gradient + own[1] @ chain, hessian + chain.T @ own[2] @ chain
        return value, gradient, hessian

    @property
    def _residual(self) -> ResidualCorrelation | None:
        """The errors' correlation, if it is held as printed and so could leave its range."""
        return self.structure.residual if self.transform.rate is None else None

    def _printed(self, theta: Floats, slope: Floats) -> Jet:
        fixed = self.structure.restrictions.fixed
        with np.errstate(all="ignore"):
            printed = self._transformed(Jet(self.working(theta), slope))
            if self.rescalings:
                times, over = self._scales
                printed = printed * printed[times] * printed[over] ** -1
            printed = self._with_positive_sds(printed)[: len(fixed)]
            if np.isnan(printed.value).any():
                return printed * np.nan
        # Spare the user's own numbers any rounding.
        known = np.flatnonzero(~np.isnan(fixed))
        printed.value[known], printed.slope[:, known] = fixed[known], 0
        correlations = self.transform.pairs[2]
        printed.value[correlations] = printed.value[correlations].clip(-1, 1)
        return printed

    def _transformed(self, working: Jet) -> Jet:
        if self.structure.groups is None:
            return self.transform.to_printed(working)
        every = np.concatenate([places for _, places in self.parts])
        printed = join([working[places].through(own.to_printed) for own, places in self.parts])
        return printed[np.unique(every, return_index=True)[1]]

    def _with_positive_sds(self, printed: Jet) -> Jet:
        """The same covariances: a negative SD changes sign, along with its correlations."""
        sds, (later, earlier, correlations) = self.transform.sds, self.transform.pairs
        signs = np.ones(len(printed.value))
        signs[sds] = np.where(printed.value[sds] < 0, -1, 1)
        signs[correlations] = signs[sds[later]] * signs[sds[earlier]]
        return printed * signs

    @cached_property
    def _scales(self) -> tuple[Ints, Ints]:
        """The scales by which each working value is multiplied, and divided, to be printed."""
        structure = self.structure
        first = len(structure.parameters)
        times, over = np.full((2, len(self.origin)), ONE)
        for variable, loadings, _ in self.rescalings:
            times[self.transform.sds[variable]] = over[loadings] = first + variable
        target, _, parameter = arrow_table(structure.paths + structure.regressions)
        times[parameter] = first + target
        _, source, parameter = arrow_table(structure.paths)
        over[parameter] = first + source
        return times, over


def k_params(structure: Structure) -> int:
    """The number of free parameters."""
    factors = 0 if structure.exploratory is None else structure.exploratory.shape[1]
    rotations = factors * (factors - 1) // 2
    return len(structure.restrictions.free) - rotations - len(_centrings(structure))


def printed_parameterisation(structure: Structure) -> Parameterisation:
    """A coordinate for each parameter that is not fixed, equal to its printed value."""
    fixed = structure.restrictions.fixed
    moving = np.isnan(fixed)
    origin, coordinates = as_working(structure, np.nan_to_num(fixed)), np.flatnonzero(moving)
    basis = np.zeros((len(origin), len(coordinates)))
    basis[coordinates, np.arange(len(coordinates))] = 1
    from_zero = structure.of_range(Range.POSITIVE) | structure.of_kind(Kind.PROBABILITY)
    positive = np.flatnonzero(from_zero & moving)
    return Parameterisation(no_transform(structure), origin, basis, coordinates, positive)


def optimiser_parameterisation(problem: Problem, values: Floats) -> Parameterisation:
    """A coordinate for each free parameter, well conditioned near ``values``."""
    structure, roles = problem.structure, Roles(problem)
    space = _Space(structure)
    rescalings = _rescalings(roles, values, space.unconstrained)
    polar, one_sided = _under_correlation_priors(structure)
    cholesky, sphere = _covariance_rows(structure, space.unconstrained, rescalings, polar)
    # A positive parameter is held as its logarithm, but for a latent variable's SD, which may be 0.
    positive = structure.of_range(Range.POSITIVE)
    is_sd = np.zeros_like(positive)
    is_sd[[variable.sd for variable in structure.variables if variable.sd >= 0]] = True
    logs = _take_logarithms(structure, space, positive & ~is_sd)
    squares, signed = _unbound_sds(structure, space, is_sd, one_sided)
    ordered_cuts = _ordered_cuts(problem, space.unconstrained)
    decays = np.flatnonzero(structure.of_kind(Kind.DECAY) & space.unconstrained)
    rate = decays if len(decays) else None
    probabilities = structure.of_kind(Kind.PROBABILITY)
    roots = _take_predictors(structure, space, probabilities)
    odds = np.flatnonzero(roots) if roots.any() else None
    positive |= probabilities & ~roots
    transform = Transform(
        structure, logs, squares, cholesky, sphere, _centrings(structure), ordered_cuts, rate, odds
    )
    for centring in transform.centrings:
        space.hold(centring.locations[centring.pivot], 0)
    for variable, loadings, normalisation in rescalings:
        space.free_scale(len(values) + variable, loadings)
        if normalisation is None:
            space.hold(transform.sds[variable], 1)
        else:
            space.restrict(
                loadings, normalisation[None], 1, np.append(roles.sizes, np.ones(len(sphere)))
            )
    orientation = _orient(roles, values, space)
    bounded = np.flatnonzero(
        positive & ~(logs | squares | signed) & np.isnan(structure.restrictions.fixed)
    )
    return Parameterisation(
        transform, space.origin, space.basis, space.coordinates, bounded, rescalings, orientation
    )


class _Space:
    """A linear space of working parameters, which starts as the constraints leave it."""

    def __init__(self, structure: Structure) -> None:
        restrictions = structure.restrictions
        self.origin = as_working(structure, restrictions.origin)
        self.coordinates = restrictions.free
        self.basis = np.zeros((len(self.origin), len(self.coordinates)))
        self.basis[: len(structure.parameters)] = restrictions.basis
        self.unconstrained: Bools = ~(restrictions.matrix.any(axis=0) | structure.shared)

    def proportional_groups(self, among: Bools) -> list[tuple[int, Ints]]:
        """Coordinates that only move positive multiples of themselves, and those multiples."""
        groups = []
        for column in np.flatnonzero(among[self.coordinates]).tolist():
            if self.unconstrained[self.coordinates[column]]:
                groups.append((column, self.coordinates[[column]]))
                continue
            group = np.flatnonzero(self.basis[:, column])
            multiples = np.count_nonzero(self.basis[group]) == len(group)
            through_zero = multiples and not self.origin[group].any()
            if through_zero and among[group].all() and (self.basis[group, column] > 0).all():
                groups.append((column, group))
        return groups

    def hold(self, entry: int, value: float) -> None:
        """Keep a working parameter that some coordinate moves at this value."""
        column = np.flatnonzero(self.basis[entry])[0]
        step = self.basis[:, column] / self.basis[entry, column]
        self.origin = self.origin + step * (value - self.origin[entry])
        for other in np.flatnonzero(self.basis[entry])[1:]:
            self.basis[:, other] -= step * self.basis[entry, other]
        self.basis = np.delete(self.basis, column, axis=1)
        self.coordinates = np.delete(self.coordinates, column)

    def free_scale(self, scale: int, loadings: Ints) -> None:
        """Add a coordinate that multiplies the constants in these loadings' constraints."""
        column, moved = np.zeros(len(self.origin)), np.append(loadings, scale)
        column[moved], self.origin[moved] = self.origin[moved], 0
        self.basis = np.column_stack([self.basis, column])
        self.coordinates = np.append(self.coordinates, scale)

    def restrict(self, among: Ints, matrix: Floats, constant: float, sizes: Floats) -> None:
        """Impose ``matrix @ working[among] == constant``, giving up as many coordinates."""
        rows = matrix @ self.basis[among]
        order = qr(rows / sizes[self.coordinates], mode="r", pivoting=True)[1]
        lost, kept = order[: len(rows)], np.sort(order[len(rows) :])
        step = self.basis[:, lost] @ np.linalg.inv(rows[:, lost])
        self.origin = self.origin + step @ (constant - matrix @ self.origin[among])
        self.basis = self.basis[:, kept] - step @ rows[:, kept]
        self.coordinates = self.coordinates[kept]


def _take_logarithms(structure: Structure, space: _Space, among: Bools) -> Bools:
    """Logarithms are taken wherever the constraints stay linear in them."""
    logs = among & (structure.restrictions.fixed > 0)
    space.origin[np.flatnonzero(logs)] = np.log(structure.restrictions.fixed[logs])
    for column, group in space.proportional_groups(among):
        space.origin[group] = np.log(space.basis[group, column])
        space.basis[group, column], logs[group] = 1, True
    return logs


def _take_predictors(structure: Structure, space: _Space, among: Bools) -> Bools:
    """They are taken of the probabilities that are fixed, free, or tied only by being equal."""
    roots = among & ~np.isnan(structure.restrictions.fixed)
    space.origin[np.flatnonzero(roots)] = predictor_at(structure.restrictions.fixed[roots])
    for column, group in space.proportional_groups(among):
        roots[group] = (space.basis[group, column] == 1).all()
    return roots


def _under_correlation_priors(structure: Structure) -> tuple[Bools, Bools]:
    """The variables with a prior on a correlation, and those where it prefers one sign.

    As an SD vanishes, its row of a Cholesky factor turns the correlation ever faster. An SD that
    passes through zero negates the correlation, at which an uneven prior would jump.
    """
    priors = structure.priors.by_parameter if structure.priors else {}
    polar, one_sided = np.zeros((2, len(structure.variables)), dtype=bool)
    for *pair, parameter in structure.correlations:
        if prior := priors.get(parameter):
            polar[pair] = True
            one_sided[pair] |= not np.allclose(*(prior.smooth(s * _TRIED, 1)[0] for s in (1, -1)))
    return polar, one_sided


def _unbound_sds(
    structure: Structure, space: _Space, is_sd: Bools, one_sided: Bools
) -> tuple[Bools, Bools]:
    """The SDs that become squares, and those whose sign the correlations can absorb."""
    squares, signed, negated = np.zeros((3, len(structure.parameters)), dtype=bool)
    sds = np.array([variable.sd for variable in structure.variables], dtype=int)
    first, second, correlations = arrow_table(structure.correlations)
    for column, group in space.proportional_groups(is_sd):
        flipped = (sds[:, None] == group).any(1)
        negated[correlations] = wanted = flipped[first] != flipped[second]
        agreed = (negated[correlations] == wanted).all()  # by the groups that share a correlation
        agreed &= not one_sided[flipped].any()
        if agreed and allows_negation(structure.restrictions, negated):
            signed[group] = True
        else:
            space.basis[group, column], squares[group] = np.sqrt(space.basis[group, column]), True
    return squares, signed


def _covariance_rows(
    structure: Structure, unconstrained: Bools, rescalings: tuple[Rescaling, ...], polar: Bools
) -> tuple[Bools, Bools]:
    """The Cholesky rows and the sphere's rows, in blocks whose correlations are all free."""
    free = np.eye(len(structure.variables), dtype=bool)
    first, second, correlations = arrow_table(structure.correlations)
    free[first, second] = free[second, first] = unconstrained[correlations]
    correlated = structure.correlated
    rows = ~(correlated @ (correlated & ~free).any(1)) & np.tril(correlated, -1).any(1)
    free_sd = unconstrained[[variable.sd for variable in structure.variables]] & ~polar
    free_sd[[rescaling.variable for rescaling in rescalings if rescaling.normalisation is None]] = (
        False
    )
    return rows & free_sd, rows & ~free_sd


def _rescalings(roles: Roles, values: Floats, unconstrained: Bools) -> tuple[Rescaling, ...]:
    """The variables whose scale only their own loadings' constraints set."""
    structure, restrictions = roles.structure, roles.structure.restrictions
    regressed = {
        link.target
        for link in structure.paths + structure.regressions
        if restrictions.fixed[link.parameter] != 0
    }
    rescalings = []
    for number, variable in enumerate(structure.variables):
        if variable.sd < 0 or not (unconstrained[variable.sd] and roles.only_loaded[number]):
            continue
        own = roles.loading_of == number
        rows = restrictions.matrix[:, own].any(1)
        links = roles.signed[number] & ~own
        if (
            restrictions.constants[rows].any()
            and rows.sum() < own.sum()
            and not (roles.signed[number] & structure.shared).any()
            and not restrictions.matrix[rows][:, ~own].any()
            and (unconstrained | (restrictions.fixed == 0))[links].all()
        ):
            # A regressed variable's disturbance can vanish while its loadings stay, so its SD
            # cannot carry the scale.
            normalisation = None
            if number in regressed:
                normalisation = values[own] * roles.sizes[own] ** 2
                normalisation /= normalisation @ values[own]
            rescalings.append(Rescaling(number, np.flatnonzero(own), normalisation))
    return tuple(rescalings)


def _centrings(structure: Structure) -> tuple[Centring, ...]:
    """Locations that the constraints give no way to shift are taken as they are."""
    mixtures = {mixture.level: mixture for mixture in structure.mixtures}
    centrings = []
    for variable in structure.variables:
        if variable.locations:
            locations, basis = np.array(variable.locations), structure.restrictions.basis
            own = basis[np.ix_(locations, ~np.delete(basis, locations, axis=0).any(0))]
            direction = own[:, (own >= 0).all(0)].sum(1)
            if direction.any():
                centrings.append(Centring(locations, direction, mixtures[variable.level]))
    return tuple(centrings)


def _ordered_cuts(problem: Problem, unconstrained: Bools) -> OrderedCuts | None:
    """Within a class a category may have no probability, so the maximum has two cuts that meet."""
    if not any(variable.indicator >= 0 for variable in problem.structure.variables):
        return None
    below = {
        int(gap.argmax()): int(gap.argmin())
        for gap in cut_gaps(problem)
        if sorted(gap[gap != 0]) == [-1, 1] and unconstrained[gap != 0].all()
    }
    if not below:
        return None
    chains = [[cut] for cut in below]
    for chain in chains:
        while chain[-1] in below:
            chain.append(below[chain[-1]])
    most = max(map(len, chains))
    summed = [chain[:-1] + [ZERO] * (most - len(chain)) for chain in chains]
    cuts, under, lowest = np.array([(*chain[:2], chain[-1]) for chain in chains]).T
    return OrderedCuts(cuts, under, lowest, np.array(summed))


def _orient(roles: Roles, values: Floats, space: _Space) -> Orientation | None:
    structure, loadings = roles.structure, roles.structure.exploratory
    if loadings is None or loadings.shape[1] < 2:
        return None
    sizes = roles.sizes[loadings[:, :1]]
    # The orthonormal part of the loadings serves even if they are short of full rank.
    left, _, right = np.linalg.svd(values[loadings] * sizes, full_matrices=False)
    target = left @ right * sizes
    first, second = np.triu_indices(loadings.shape[1], 1)
    matrix, pairs = np.zeros((len(first), *loadings.shape)), np.arange(len(first))
    matrix[pairs, :, second], matrix[pairs, :, first] = target.T[first], -target.T[second]
    all_sizes = np.append(roles.sizes, np.ones(len(structure.variables)))
    space.restrict(loadings.ravel(), matrix.reshape(len(first), -1), 0, all_sizes)

    return Orientation(
        target, np.vstack([loadings, paths_into(structure, roles.owner[loadings[0]].tolist())])
    )
