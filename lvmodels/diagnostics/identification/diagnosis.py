"""What a design, or the responses at it, fail to determine.

A model is *underidentified* if its rank is below its number of parameters. It is *empirically
underidentified* if some responses are separated, or if the likelihood is flat in one of three ways.
Estimates and standard errors are in the units of `uncertainty`, and a *scale* is an SD or a loading
times its SD.

1. A scale has no upper limit. Its standard error is `WIDE`, and either exceeds the estimate or
   belongs to an estimate that has run away.
2. Another parameter of the latent variables lies on a ridge: its standard error is ten times that.
3. The design has next to no expected information on an SD, and its standard error exceeds the
   estimate or 1. Curvature alone would miss this at an SD of zero.

Where curvature leaves rule 1 in doubt, a refit further out decides it. A refit also decides whether
an extreme effect of ``scale`` diverges.

Each finding names *pivots*, whose fixing removes it. They are held before the next is sought, so
one fault is reported once. A fit whose information is clearly positive definite is spared all this.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.canonical import class_parameters
from lvmodels.core.problem import Problem, constrained
from lvmodels.core.recentring import recentre
from lvmodels.core.roles import Roles, rotating, spans
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.core.weights import weight_scale
from lvmodels.diagnostics.identification.rank import Rank, generic_rank, may_lack_rank
from lvmodels.diagnostics.identification.remedies import (
    customary_constraints,
    customary_fit,
    falls_by,
    preferences,
)
from lvmodels.diagnostics.identification.separation import (
    bounded_parameters,
    diverging_directions,
    may_separate,
)
from lvmodels.diagnostics.identification.uncertainty import (
    WIDE,
    StandardErrors,
    choose_pivots,
    first_largest,
    unit_rows,
)
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.origins import inner_fit
from lvmodels.estimate.vanishing import steepening, vanishing
from lvmodels.families import Range

# A scale of this many units makes the responses all but certain.
_RUNAWAY_SCALE = 10.0
# A rule can still integrate a scale of this many.
_STEEPEST_SCALE = 30.0
# Below this many, the likelihood is flat only because it is even in the scale.
_SMALL_SCALE = 0.3
# The standard error of rule 2, which a sound model does not reach even with a few clusters.
_RIDGE_ERROR = 10 * WIDE
# Keeps rule 3 from taking the rounding in a held SD of zero for a standard error.
_HELD_ERROR = 1e-3
# A class's predictor beyond this is on its way to a probability or a rate of zero.
_EXTREME_PREDICTOR = 4.0
# With a shorter score than this, curvature means as much as it does at a maximum.
_SMALL_SCORE = 0.1
# A smaller part in an orthonormal direction of separation is rounding error.
_NO_PART = 1e-7
# Flat directions that two searches found are the same if they differ by less than this.
_SAME_DIRECTION = 0.1

# The weight of a parameter on the boundary in the choice of pivots.
_ON_BOUNDARY = 1e-2
# At an accurate maximum, a scale whose error is under the first share of it has an upper limit, and
# one over the second has none. Between them, it has one if the 95% likelihood interval ends within
# so many times the estimate.
_DOUBTFUL_ERROR, _FAR, _HALF_CHI_SQUARE = (0.4, 2.0), 5, 1.92
# An effect that multiplies an error's scale by more than exp(this) may diverge. It does if one more
# factor of e costs the likelihood less than the second. So many of the largest are tried.
_EXTREME_LOG_SCALE, _NO_LOSS, _MOST_TRIED = 3.0, 1e-3, 3


class Cause(Enum):
    RANK = auto()  # no data at this design could tell these parameters apart
    SEPARATION = auto()
    NO_LIMIT = auto()  # the likelihood levels off as a scale grows
    DIVERGENCE = auto()  # it rises for ever as an effect of ``scale`` grows
    RIDGE = auto()  # it is flat in another way, for these data
    BOUNDARY = auto()  # a probability or a rate of zero in a class, or no inflation: no fault


class Flatness(NamedTuple):
    """One way in which parameters can move at little or no cost to the likelihood."""

    cause: Cause
    moving: Bools
    pivots: list[int]  # fixing these removes it
    overshoot: float = 1.0  # how many times too large the first is to be integrated


class Diagnosis(NamedTuple):
    deficiency: int  # the free parameters less the rank
    found: list[Flatness]
    remedy: dict[int, float]  # parameters, and the values at which to fix them


def diagnose_model(problem: Problem) -> Diagnosis:
    """What no responses at this design could determine."""
    rank, structure = generic_rank(problem), problem.structure
    if not rank.deficiency:
        return Diagnosis(0, [], {})
    moving = _with_rotation(structure, rank.moving)
    remedy = next(customary_constraints(problem, rank, rank.values), None)
    if remedy is None:
        pivots = choose_pivots(rank.directions, preferences(structure))
        remedy = {pivot: rank.values[pivot] for pivot in pivots}
    return Diagnosis(rank.deficiency, [Flatness(Cause.RANK, moving, list(remedy))], remedy)


def diagnose_fit(problem: Problem, fit: Fit) -> tuple[Diagnosis, Floats, Bools]:
    """What these responses fail to determine.

    Also the orthonormal directions that the covariance must hold fixed, and the parameters that
    get no standard error.
    """
    # Curvature is judged with covariates centred; constraints are on the parameters as printed.
    printed = (_with_priors_held(problem, fit), fit)
    recentred = recentre(printed[0])
    problem, fit = recentred.problem, inner_fit(recentred, fit)
    scale = weight_scale(problem)
    information, undetermined = fit.information / scale, _undefined(problem, fit)
    usable = len(information) and np.isfinite(information).all()
    check_rank = usable and may_lack_rank(problem, fit, information)
    check_separation = usable and may_separate(problem, fit, information)
    diverging = _diverging_scales(*printed) if usable else []
    if not (check_rank or check_separation or diverging):
        return Diagnosis(0, [], {}), information[:, :0], undetermined

    undetermined[list(fit.boundary)] = True
    search = _FlatnessSearch(problem, fit, information, undetermined.copy())
    at_maximum = fit.converged or bool(np.linalg.norm(fit.score) < _SMALL_SCORE * scale)
    errors = np.where(at_maximum, search.errors.in_units() * search.errors.units, np.inf)
    null, uninformed, rank = information[:, :0], np.zeros_like(undetermined), None
    if check_rank:
        rank = generic_rank(printed[0])
        uninformed = rank.uninformed(problem)
        if rank.deficiency:
            null = search.add_rank(rank)
    at_zero = vanishing(problem, fit.values)
    if check_separation:
        directions = diverging_directions(problem, fit.values, errors, at_zero)
        steps = _diverging_shares(problem, fit, at_zero | directions.any(axis=1))
        search.add_separation(np.column_stack([directions, *steps]))
    search.add_divergence(diverging)
    search.add_boundaries(at_zero)
    for flatness in search.found:
        undetermined |= flatness.moving
    # A likelihood that is only nearly flat keeps its large standard errors.
    without_curvature = search.errors.without_curvature()
    has_limit = partial(_has_limit, *printed)
    undetermined |= (
        search.add_flat_likelihood(at_maximum, uninformed, has_limit) & without_curvature
    )
    # A climb towards a share of zero stops while a little curvature is left.
    flat, limits = information[:, :0], [one for one in search.found if one.cause is Cause.BOUNDARY]
    if count := sum(int(at_zero[pivot]) for one in limits for pivot in one.pivots):
        flat = search.errors.flat_directions(at_zero, count)
    flat = np.hstack([null, flat, search.errors.flat_directions(undetermined)])
    axes, sizes, _ = np.linalg.svd(flat, full_matrices=False)
    diagnosis = Diagnosis(null.shape[1], search.found, _remedy(*printed, search.found, rank))
    return diagnosis, axes[:, sizes > _SAME_DIRECTION], undetermined


def _with_priors_held(problem: Problem, fit: Fit) -> Problem:
    """What a prior determines is no fault, so it counts as fixed. A flat one determines nothing."""
    structure = problem.structure
    if structure.priors is None or not fit.converged:
        return problem
    held = structure.priors.informative(fit.values) + [
        number for number in fit.boundary if number in structure.priors.by_parameter
    ]
    free = np.isnan(structure.restrictions.fixed) & ~rotating(structure)
    free[fit.vanished] &= ~structure.of_range(Range.POSITIVE)[fit.vanished]  # as without a prior
    return constrained(problem, {number: fit.values[number] for number in held if free[number]})


def _remedy(
    problem: Problem, fit: Fit, found: list[Flatness], rank: Rank | None
) -> dict[int, float]:
    """Customary constraints if they keep the likelihood, or else the pivots at their estimates."""
    if all(one.cause is Cause.BOUNDARY for one in found):
        return {}
    if rank and rank.deficiency and (cured := customary_fit(problem, fit, rank)):
        constraints, restricted, refitted = cured
        return constraints | diagnose_fit(restricted, refitted)[0].remedy
    # A boundary may be where a ridge ends, so it is fixed along with any fault.
    remedy = {pivot: fit.values[pivot] for one in found for pivot in one.pivots}
    return remedy | {
        one.pivots[0]: remedy[one.pivots[0]] / one.overshoot for one in found if one.overshoot > 1
    }


def _has_limit(problem: Problem, fit: Fit, pivots: list[int]) -> bool:
    """Whether the likelihood interval of a scale ends short of `_FAR` times its estimate."""
    if rotating(problem.structure)[pivots[0]]:
        return False
    far = {pivot: fit.values[pivot] for pivot in pivots}
    far[pivots[0]] *= _FAR
    return falls_by(_HALF_CHI_SQUARE, problem, fit, far)


def _diverging_scales(problem: Problem, fit: Fit) -> list[int]:
    """The effects of ``scale`` that lose nothing by going further.

    Other coefficients may have to grow exponentially with one, so curvature cannot tell.
    """
    structure = problem.structure
    effects = structure.of_kind(Kind.SCALE) & np.isnan(structure.restrictions.fixed)
    if not effects.any():
        return []
    sizes = np.abs(fit.values) * spans(problem) * effects
    return [
        effect
        for effect in np.argsort(-sizes)[:_MOST_TRIED].tolist()
        if sizes[effect] > _EXTREME_LOG_SCALE
        and not falls_by(
            _NO_LOSS, problem, fit, {effect: fit.values[effect] * (1 + 1 / sizes[effect])}
        )
    ]


def _diverging_shares(problem: Problem, fit: Fit, explained: Bools) -> Iterator[Floats]:
    """The changes by which shares become steps. The data alone cannot show these, since the zeros
    whose share falls lose a little."""
    for change in steepening(problem, fit.values):
        moved = np.flatnonzero(change)
        further = dict(zip(moved.tolist(), (fit.values + change)[moved], strict=True))
        if not (explained[moved].any() or falls_by(_NO_LOSS, problem, fit, further)):
            yield change


class _FlatnessSearch:
    """Each ``add_`` method extends `found`, and holds the pivots of what it finds."""

    def __init__(self, problem: Problem, fit: Fit, information: Floats, on_boundary: Bools) -> None:
        """Parameters ``on_boundary``, or undefined there, lack a standard error by no fault."""
        structure = self._structure = problem.structure
        self._roles, self._fit, self._on_boundary = Roles(problem), fit, on_boundary
        self._preferences = preferences(structure)
        self._values, jacobian = _rotation_free(structure, fit)
        self.errors = StandardErrors(information, jacobian)
        self._scale_gradients, self._scales = _scales(self._roles, self._values, jacobian)
        self.found: list[Flatness] = []

    def add_rank(self, rank: Rank) -> Floats:
        """Returns the directions at this fit that leave the distribution unchanged."""
        moving = _with_rotation(self._structure, rank.moving)
        null = self.errors.flat_directions(moving, rank.deficiency)
        # A boundary can block those directions, so that the fit does not show them.
        movements = self.errors.gradients @ null * moving[:, None]
        pivots = self._hold_pivots(rank.directions if self._fit.boundary else movements)
        self.found.append(Flatness(Cause.RANK, moving, pivots))
        return null

    def add_separation(self, directions: Floats) -> None:
        """The diverging coefficients, and the loadings that they leave with nothing to explain.

        If one is an anchor, its variable's SD takes its place, and the other loadings go with it.
        """
        if not directions.size:
            return
        structure, roles = self._structure, self._roles
        effects = np.linalg.qr(directions * roles.sizes[:, None])[0]
        pivots = self._hold_pivots(effects)
        idle = structure.of_kind(Kind.LOADING)
        for variable in roles.loading_of[idle & (np.abs(structure.restrictions.fixed) > 0)]:
            idle[structure.variables[variable].sd] |= structure.variables[variable].sd >= 0
        idle &= (self._scales < 1) & ~self._on_boundary & (self._preferences > 0)
        idle &= self.errors.of(self._scale_gradients) > WIDE
        moving = idle | (np.linalg.norm(effects, axis=1) > _NO_PART)
        for parameter in np.flatnonzero(idle).tolist():
            if self.errors.in_units()[parameter] > WIDE:
                moving |= self.errors.hold([parameter])
                pivots.append(parameter)
        self.found.append(Flatness(Cause.SEPARATION, moving, pivots))

    def add_divergence(self, effects: list[int]) -> None:
        for effect in effects:
            moving = self.errors.hold([effect])
            moving[effect] = True
            self.found.append(Flatness(Cause.DIVERGENCE, moving, [effect]))

    def add_boundaries(self, at_zero: Bools) -> None:
        """Those parameters, and classes' own, that have run off to a share or a rate of zero."""
        extreme = _extreme_in_a_class(self._roles, self._values) | at_zero
        moving, pivots = np.zeros_like(extreme), []
        while (errors := self.errors.in_units() * extreme).max() > WIDE:
            pivots.append(int(errors.argmax()))
            moving |= self.errors.hold(pivots[-1:])
        if pivots:
            self.found.append(Flatness(Cause.BOUNDARY, moving, pivots))

    def add_flat_likelihood(
        self, at_maximum: bool, uninformed: Bools, has_limit: Callable[[list[int]], bool]
    ) -> Bools:
        """Applies the three rules, and returns all that moves.

        Away from a maximum curvature says little, so only a scale that has run away counts.
        """
        structure, scales = self._structure, self._scales
        is_scale, least_on_ridge = structure.of_kind(Kind.SD, Kind.LOADING), self._ridge_errors()
        uninformed, every = uninformed & structure.of_kind(Kind.SD), np.zeros_like(is_scale)
        candidates, fit = self._preferences.copy(), self._fit
        accurate = fit.converged and fit.integration.accurate
        while True:
            errors = np.where(
                is_scale, self.errors.of(self._scale_gradients), self.errors.in_units()
            )
            exceeds_estimate = at_maximum & (errors > scales) & (scales > _SMALL_SCALE)
            no_limit = (errors > WIDE) & (exceeds_estimate | (scales > _RUNAWAY_SCALE))
            no_limit &= (errors > _DOUBTFUL_ERROR[0] * scales) | (not accurate)
            on_ridge = at_maximum & (errors > least_on_ridge)
            by_design = at_maximum & uninformed & (errors > np.minimum(scales, 1) + _HELD_ERROR)
            flat = (no_limit | on_ridge) & ~self._on_boundary | by_design
            if not candidates[flat].any():
                return every
            pivot = first_largest(errors * candidates * flat)
            cause = Cause.NO_LIMIT if no_limit[pivot] and scales[pivot] > 1 else Cause.RIDGE
            pivots = self._with_its_sd(pivot, candidates) if cause is Cause.NO_LIMIT else [pivot]
            candidates[pivot] = 0
            doubtful = accurate and errors[pivot] < _DOUBTFUL_ERROR[1] * scales[pivot]
            if doubtful and not (on_ridge | by_design)[pivot] and has_limit(pivots):
                continue
            candidates[pivots] = 0
            moving = self.errors.hold(pivots[:1]) & ~self._on_boundary
            self.errors.hold(pivots[1:])
            moving[pivot] = True
            every |= moving
            overshoot = 1 if fit.integration.accurate else max(scales[pivot] / _STEEPEST_SCALE, 1)
            self.found.append(Flatness(cause, moving, pivots, overshoot))

    def _with_its_sd(self, pivot: int, candidates: Floats) -> list[int]:
        """Holding a loading does not bound its product with a free SD, so both are held."""
        variable, structure = self._roles.loading_of[pivot], self._structure
        sd = structure.variables[variable].sd if variable >= 0 else -1
        is_free = sd >= 0 and candidates[sd] and not self._on_boundary[sd]
        return [pivot, sd] if is_free else [pivot]

    def _ridge_errors(self) -> Floats:
        """The standard error that puts each parameter on a ridge; infinite if none does.

        Near the edge of a range, the likelihood is flat in the optimiser's coordinates alone. So
        SDs and dispersions are exempt, as are the correlations of a variable that hardly varies,
        and other correlations are judged on their own scale too.
        """
        structure, units = self._structure, self.errors.units
        exempt = structure.of_range(Range.POSITIVE) | structure.of_kind(Kind.PROBABILITY)
        # Ordinary coefficients are undetermined on their own only through rank or separation.
        exempt |= structure.of_kind(Kind.FIXED, Kind.CUT) & (self._roles.owner < 0)
        small = np.append((self._scales <= _SMALL_SCALE) & (units > 0), False)
        small = small[[variable.sd for variable in structure.variables]]
        first, second, correlations = arrow_table(structure.correlations)
        exempt[correlations] = small[first] | small[second]
        with np.errstate(divide="ignore"):
            errors = _RIDGE_ERROR / np.where(structure.of_kind(Kind.CORR), units.clip(max=1), 1)
        return np.where(exempt, np.inf, errors)

    def _hold_pivots(self, movements: Floats) -> list[int]:
        weights = self._preferences * np.where(self._on_boundary, _ON_BOUNDARY, 1)
        pivots = choose_pivots(movements, weights)
        self.errors.hold(pivots)
        return pivots


def _with_rotation(structure: Structure, moving: Bools) -> Bools:
    mixed = rotating(structure)
    return moving | mixed & (moving & mixed).any()


def _undefined(problem: Problem, fit: Fit) -> Bools:
    """The correlations, loadings and paths of a variable that does not vary."""
    structure = problem.structure
    undefined = np.zeros(len(fit.values), dtype=bool)
    absent = np.array([v.sd in fit.vanished for v in structure.variables] + [False])
    if absent.any():
        first, second, correlations = arrow_table(structure.correlations)
        undefined[correlations] = absent[first] | absent[second]
        absent[_endogenous(structure)] = False
        _, source, paths = arrow_table(structure.paths)
        undefined[paths] = absent[source]
        undefined |= absent[Roles(problem).loading_of]
    return undefined & np.isnan(structure.restrictions.fixed)


def _endogenous(structure: Structure) -> list[int]:
    links = structure.paths + structure.regressions
    return [link.target for link in links if structure.restrictions.fixed[link.parameter] != 0]


def _rotation_free(structure: Structure, fit: Fit) -> tuple[Floats, Floats]:
    """The values and their Jacobian, with the length of its item's row for a rotating loading.

    One undetermined item would otherwise turn all loadings.
    """
    values, jacobian = fit.values.copy(), np.nan_to_num(fit.jacobian, posinf=0, neginf=0)
    if rotating(structure).any():
        loadings = structure.exploratory
        jacobian[loadings] = unit_rows(fit.values[loadings])[:, None] @ jacobian[loadings]
        values[loadings] = np.linalg.norm(fit.values[loadings], axis=1, keepdims=True)
    return values, jacobian


def _scales(roles: Roles, values: Floats, jacobian: Floats) -> tuple[Floats, Floats]:
    """The unit gradient and the size in units of each scale; zero for other parameters.

    For a loading, ``d(loading * sd) / sd = d loading + (loading / sd) d sd``.
    """
    structure = roles.structure
    sds = np.array([variable.sd for variable in structure.variables] + [-1])
    sds[_endogenous(structure)] = -1
    sd = sds[roles.loading_of]
    own = (sd >= 0) & (values[sd] > 0)
    gradients = jacobian.copy()
    gradients[own] += (values[own] / values[sd[own]])[:, None] * jacobian[sd[own]]
    units = np.linalg.norm(gradients, axis=1)
    units[(units == 0) | ~structure.of_kind(Kind.SD, Kind.LOADING)] = np.inf
    return gradients / units[:, None], np.abs(values) / units


def _extreme_in_a_class(roles: Roles, values: Floats) -> Bools:
    own = np.zeros(len(values), dtype=bool)
    for mixture in roles.structure.mixtures:
        own[class_parameters(roles, mixture)] = True
    large = np.abs(values) * roles.sizes > _EXTREME_PREDICTOR
    extreme = own & large & bounded_parameters(roles.problem)
    # An item's other parameters in that class then compare one vanishing chance with another.
    for section in roles.problem.sections:
        used = section.terms.parameter[section.terms.parameter >= 0]
        classes = roles.owner[used[extreme[used]]]
        extreme[used] |= own[used] & np.isin(roles.owner[used], classes)
    return extreme
