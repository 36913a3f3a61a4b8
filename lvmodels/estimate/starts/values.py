"""Starting values.

Each section is first fitted without its latent variables. The covariances of those residuals give
the latent part, and the fixed part is then corrected for what the latent variables hid.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import class_parameters
from lvmodels.core.clusters import subsample
from lvmodels.core.differentiation import semidefinite_cholesky
from lvmodels.core.linear_algebra import inverse_root, solve_scaled
from lvmodels.core.problem import Problem
from lvmodels.core.roles import Roles, cut_gaps
from lvmodels.core.structure import Kind, Mixture, Structure, arrow_table
from lvmodels.core.weights import unit_weights
from lvmodels.estimate.starts.guess import Guess, Variation, class_directions, plain_values
from lvmodels.estimate.starts.marginal import Changes, MarginalFit, like_sections
from lvmodels.estimate.starts.matching import Matcher
from lvmodels.estimate.starts.pairs import Pairs, residual_pairs
from lvmodels.estimate.starts.residual import with_error_correlations
from lvmodels.estimate.starts.within import VarianceProfile, variance_profiles

# Rounds of projection, by the end of which the margin from an edge has shrunk to 6e-5.
_ROUNDS = 400
# A held parameter's share in a correction: enough to meet constraints that no other can.
_HELD_MOBILITY = 1e-8
# The least scatter of classes on a predictor, so that classes which coincide come apart.
_LEAST_SPREAD = 0.3
# Design rows that suffice for a mean product.
_ROWS = 2000
# Random effects so large that slopes come from within units, and so small that they are pooled.
_OTHER_EFFECTS = (4.0, 0.1)
# With more random coefficients, a profile of their common size says too little of other maxima.
_MOST_PROFILED = 2


def nearest_feasible(
    roles: Roles, values: Floats, held: Bools | None = None, insist: bool = False
) -> Floats:
    """Project in turn on the constraints and on the inside of the parameters' range.

    ``held`` parameters move only as far as they must. If no values are feasible, neither is the
    result, or with ``insist`` the constraints are refused.
    """
    structure, restrictions = roles.structure, roles.structure.restrictions
    matrix, moving = restrictions.matrix, np.isnan(restrictions.fixed)
    positive = structure.of_kind(Kind.SD, Kind.DISPERSION, Kind.PROBABILITY) & moving
    first, second, correlations = arrow_table(structure.correlations)
    tied = matrix[np.count_nonzero(matrix, axis=1) > 1].any(0)
    freedom = np.where(positive & (values > 0), values, 1 / roles.sizes if tied.any() else 1)
    mobility = freedom**2 if held is None else np.where(held, _HELD_MOBILITY, 1) * freedom**2
    normal = (matrix * mobility) @ matrix.T

    # Cuts that are all free come in order from the marginal fit.
    gaps = np.zeros((0, len(values)))
    if held is not None or matrix[:, structure.of_kind(Kind.CUT)].any():
        gaps = cut_gaps(roles.problem)
    residual = structure.residual
    movable = moving if held is None else moving & ~held

    for number, margin in enumerate(0.2 * 0.98 ** np.arange(_ROUNDS)):
        if tied.any():
            misfit = restrictions.constants - matrix @ values
            values = values + mobility * (solve_scaled(normal, misfit) @ matrix)
        values = restrictions.origin + restrictions.basis @ values[restrictions.free]
        correlation = structure.correlation_matrix(values)
        narrow = gaps[gaps @ values <= (margin / 2 if number else 0)]
        in_range = (values[positive] > 0).all() and not len(narrow)
        errors_in_range = residual is None or residual.in_range(values)
        if in_range and errors_in_range and np.isfinite(semidefinite_cholesky(correlation)).all():
            break
        if insist and number == _ROUNDS - 1:
            outside = positive & (values <= 0) | narrow.any(axis=0)
            outside |= structure.of_kind(Kind.ERROR_CORR, Kind.DECAY) & (not errors_in_range)
            raise _refusal(structure, outside if outside.any() else structure.of_kind(Kind.CORR))
        inside = np.where(positive, np.maximum(values, margin * freedom), values)
        spectrum, axes = np.linalg.eigh(correlation)
        inside[correlations] = (axes * np.maximum(spectrum, margin) @ axes.T)[first, second]
        if residual and not errors_in_range:
            inside[residual.parameters] = residual.inside(values, margin)
        pushes = narrow * movable
        inside += solve_scaled(pushes @ pushes.T, margin - narrow @ values) @ pushes
        values = np.where(movable, inside, values)
    return values


def _refusal(structure: Structure, outside: Bools) -> ValueError:
    matrix = structure.restrictions.matrix
    involved = np.flatnonzero(matrix[matrix[:, outside].any(axis=1)].any(axis=0))
    return ValueError(
        f"The constraints on {', '.join(structure.names[p] for p in involved)} contradict each "
        "other: no values that meet them have positive SDs, cuts in order and a valid correlation "
        "matrix. Change or remove one."
    )


class Starts:
    """Starting values of several kinds, all of which satisfy the constraints."""

    @np.errstate(all="ignore")
    def __init__(self, problem: Problem) -> None:
        problem = subsample(problem)
        weights = [unit_weights(problem, level) for level in range(len(problem.levels))]
        if (sampling := problem.levels[0].sampling) is not None:
            weights = [weight / sampling.mean() for weight in weights]
        self._roles = roles = Roles(problem)
        terms, n_columns = roles.terms, sum(section.n_columns for section in problem.sections)
        # The last entry serves the constant.
        indicators = np.array([v.indicator >= 0 for v in problem.structure.variables] + [True])
        in_mean, latent = np.zeros((2, n_columns), dtype=bool)
        in_mean[terms.column[indicators[terms.variable] | (terms.covariate >= 0)]] = True
        latent[terms.column[(terms.variable >= 0) & (terms.covariate < 0)]] = True
        self._fits = [
            MarginalFit(sections, weights[sections.parts[0].level])
            for sections in like_sections(problem, in_mean, latent)
        ]
        self._pairs = pairs = residual_pairs(problem, self._fits, weights, n_columns)
        self._guess = None if pairs is None else Guess(roles, pairs)

    def best(self) -> Floats:
        """Values near the maximum."""
        return self._likeliest.copy()

    @cached_property
    def _likeliest(self) -> Floats:
        guess = plain_values(self._roles.structure) if self._guess is None else self._guess.values
        return self._matched(guess, self._pairs, {})

    @np.errstate(all="ignore")
    def doubt(self) -> float:
        """From 0 to about 1: how strongly the data suggest more than one maximum."""
        if any(profile.in_doubt for profile in self._profiles):
            return 1.0
        return 0.0 if self._guess is None else self._guess.rivalry()

    def has_one_peak(self) -> bool:
        """Whether profiles cover the whole latent part, and show no sign of a second peak."""
        structure = self._roles.structure
        levels = {variable.level for variable in structure.variables}
        is_plain = len(self._fits) == 1 and not structure.of_kind(Kind.LOADING).any()
        if not is_plain or structure.residual or len(structure.variables) > _MOST_PROFILED:
            return False
        return [profile.in_doubt for profile in self._profiles] == [False] * len(levels)

    def others(
        self, first: Floats, rng: np.random.Generator, near: bool = False
    ) -> Iterator[Floats]:
        """Without end, and the likeliest to find another maximum first.

        With ``near``, factors are first fitted roughly to the covariances. That spares two thirds
        of each climb, but leads more of them back to the best.
        """
        while self._pairs is None or self._roles.structure.mixtures:
            yield random_start(self._roles.problem, first, rng)
        for level, peaks, _ in self._profiles:
            for effect, changes in peaks:
                yield self._varied(Variation(rng, {level: effect}), changes)
        pairs = self._pairs if near and self._guess and len(self._guess.anchors) else None
        yield from (self._varied(variation, {}, pairs) for variation in self._variations(rng))

    @np.errstate(all="ignore")
    def _varied(self, variation: Variation, known: Changes, pairs: Pairs | None = None) -> Floats:
        assert self._pairs is not None
        guess = Guess(self._roles, self._pairs, variation).values
        return self._matched(guess, pairs, known, variation.rng)

    def _variations(self, rng: np.random.Generator) -> Iterator[Variation]:
        levels = [profile.level for profile in self._profiles]
        for effect in _OTHER_EFFECTS if levels else ():
            yield Variation(rng, dict.fromkeys(levels, effect))
        assert self._guess is not None
        while True:
            yield Variation(rng)
            for number, anchor in enumerate(rng.permutation(self._guess.anchors)):
                yield Variation(rng, anchor=anchor)
                if number % 2:
                    yield Variation(rng)

    @cached_property
    def _profiles(self) -> list[VarianceProfile]:
        with np.errstate(all="ignore"):
            return variance_profiles(self._roles.problem, self._fits)

    @np.errstate(all="ignore")
    def _matched(
        self,
        guess: Floats,
        pairs: Pairs | None,
        known: Changes,
        rng: np.random.Generator | None = None,
    ) -> Floats:
        matcher = Matcher(self._roles, nearest_feasible(self._roles, guess, insist=True))
        if pairs is not None:
            matcher.match_covariances(pairs)
        matcher.match_means(self._fits, known)
        values = matcher.parameterisation.values(matcher.theta)
        values = with_error_correlations(self._roles.problem, values, rng)
        return nearest_feasible(self._roles, values)


def starts_of(problem: Problem) -> Starts:
    if problem.structure.groups is None:
        return Starts(problem)
    from lvmodels.estimate.starts.groups import GroupStarts

    return GroupStarts(problem)


def start_values(problem: Problem) -> Floats:
    """Values near the maximum that satisfy the constraints."""
    return starts_of(problem).best()


def complete_start(problem: Problem, values: Floats) -> Floats:
    """These values with the automatic start for each NaN, and free SDs moved off zero."""
    structure = problem.structure
    fixed = structure.restrictions.fixed
    overruled = (np.abs(values - fixed) > 0).any()
    values = np.where(np.isnan(fixed), values, fixed)
    missing = np.isnan(values)
    stuck = structure.of_kind(Kind.SD, Kind.DISPERSION, Kind.DECAY, Kind.PROBABILITY)
    stuck &= (values == 0) & np.isnan(fixed)
    if missing.any() or stuck.any():
        automatic = start_values(problem)
        values = np.select([missing, stuck], [automatic, automatic / 4], values)
    elif not overruled:
        return values
    # Values from a model with fewer constraints may have to give way, as in a profile.
    return nearest_feasible(Roles(problem), values, None if overruled else ~(missing | stuck))


def random_start(problem: Problem, values: Floats, rng: np.random.Generator) -> Floats:
    """Feasible values that are scattered about these, most of all in classes and loadings."""
    roles, structure = Roles(problem), problem.structure
    values = values.copy()
    for mixture in structure.mixtures:
        _scatter_classes(roles, mixture, values, rng)
    if not structure.mixtures:
        for variable in np.unique(roles.loading_of[roles.loading_of >= 0]):
            own = roles.loading_of == variable
            typical = np.sqrt(np.mean((values * roles.sizes)[own] ** 2))
            values[own] += 0.7 * typical / roles.sizes[own] * rng.standard_normal(own.sum())
        sds = structure.of_kind(Kind.SD)
        values[sds] *= np.exp(0.5 * rng.standard_normal(sds.sum()))
    return nearest_feasible(roles, values)


def class_gram(roles: Roles, own: Ints, values: Floats) -> Floats:
    """Mean products of what each of a class's parameters adds to the predictors it reaches."""
    structure = roles.structure
    variable_of = {p: number for number, v in enumerate(structure.variables) for p in v.locations}
    reach = np.vstack([structure.reach, np.zeros(len(structure.variables), dtype=bool)])
    gram, sections = np.zeros((len(own), len(own))), np.zeros(len(own))
    for section in roles.problem.sections:
        terms = section.terms
        mixing = np.zeros((section.n_columns, len(own)))
        loadings = np.append(values, 1)[terms.parameter] * (terms.covariate < 0)
        for number, parameter in enumerate(own):
            if parameter in variable_of:
                follows = loadings * reach[terms.variable, variable_of[parameter]]
            else:
                follows = terms.parameter == parameter
            mixing[:, number] = np.bincount(terms.column, terms.weight * follows, len(mixing))
        units = section.family.predictor_units(section.y[: 10 * _ROWS])
        for predictor, unit in zip(section.predictors, units, strict=True):
            rows = predictor.design[:: 1 + len(predictor.design) // _ROWS]
            effects = rows @ mixing[predictor.columns] / unit
            gram += effects.T @ effects / len(rows)
            sections += effects.any(0)
    sections = np.sqrt(np.maximum(sections, 1))
    return gram / np.outer(sections, sections)


def _scatter_classes(
    roles: Roles, mixture: Mixture, values: Floats, rng: np.random.Generator
) -> None:
    own = class_parameters(roles, mixture)
    if not own.size:
        return
    gram, directions = class_gram(roles, own[0], values), class_directions(roles, own[0])
    centre = values[own].mean(0)
    deviations = (values[own] - centre) / np.sqrt(len(own))
    spread = np.sqrt(np.sum(deviations @ gram * deviations) / len(centre))
    noise = directions @ inverse_root(directions.T @ gram @ directions) * max(spread, _LEAST_SPREAD)
    # Partly along the directions in which the classes already differ, partly in any.
    along = rng.standard_normal((len(own), len(own))) @ deviations
    along = along @ directions / directions.sum(0) @ directions.T
    anywhere = rng.standard_normal((len(own), noise.shape[1])) @ noise.T
    angle = rng.uniform(0.2, np.pi / 2)
    values[own] = centre + 1.2 * (np.cos(angle) * along + np.sin(angle) * anywhere)
