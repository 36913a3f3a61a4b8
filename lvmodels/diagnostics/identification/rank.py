"""The rank of the map from parameters to the distribution of the data, at generic points.

A direction leaves the distribution unchanged exactly when the score of every possible cluster is
orthogonal to it. So the rank is that of the scores of many clusters drawn from the model. Unlike
the observed information, this needs no maximum, and its only error is that of the integration,
which two rules measure: a singular value is real if it stands well above that error.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.canonical import class_parameters
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.linear_algebra import solve_scaled
from lvmodels.core.parameterisation import (
    k_params,
    optimiser_parameterisation,
    printed_parameterisation,
)
from lvmodels.core.prepare import Prepared, prepare
from lvmodels.core.problem import Problem
from lvmodels.core.recentring import recentre
from lvmodels.core.roles import Roles, column_sizes
from lvmodels.core.simulation import Simulator, with_responses
from lvmodels.core.structure import Kind, arrow_table
from lvmodels.core.weights import unit_weights, weight_scale
from lvmodels.diagnostics.identification.probe import narrowed, probe_design, some_sections
from lvmodels.diagnostics.identification.separation import bounded_parameters
from lvmodels.diagnostics.identification.uncertainty import WIDE, eigenvalues_exceed, unit_rows
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.objective import Objective
from lvmodels.estimate.starts.values import class_gram, nearest_feasible, random_start, start_values
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import Integrator
from lvmodels.integrate.refine import refine

# Singular values, as shares of the largest, that count as zero with and without integration error.
_ZERO, _EXACT_ZERO = 1e-6, 1e-10
# A figure is real if it is this many times its error.
_ABOVE_ERROR = 3
# Directions within their error are null only if all real ones are this many times that error.
_GAP = 10
# A cluster with under this share of the usual information on a parameter says next to nothing,
# unless the sample adds up to so many ordinary clusters' worth.
_LEAST_SHARE, _LEAST_CLUSTERS = 2e-3, 3.0
# No rule is refined beyond this much work, so that the check stays cheap beside a fit.
_MOST_WORK = 3e7
# The most curvature that convergence and integration error lend to a flat direction: as a share of
# the usual curvature, and per unit of what is left of the score.
_SPURIOUS_SHARE, _PER_SCORE = 0.02, 3.0
# On the boundary the curvature is a score, whose noise is this times the root of the clusters.
_BOUNDARY_NOISE = 0.1
# A rule that misjudges standard errors by more than this can hide a flat direction altogether.
_POOR_RULE = 0.15
# A parameter's part in a null direction is rounding below the first, and real above the second.
_DOUBTFUL_PART = 1e-8, 0.03
# A fixed SD that moves a predictor by more than this makes integrals hard; it is kept under twice.
_STEEP = 1.5
# Draws of a crossed design beyond one for each parameter, so that no direction is weak by chance.
_SPARE_DRAWS = 12
# Smaller steps serve where a long one makes cuts cross.
_JITTERS = (1.0, 0.5, 0.2, 0.05, 0.0)


class Rank(NamedTuple):
    deficiency: int
    moving: Bools  # parameters that change while the distribution does not
    directions: Floats  # (parameters, deficiency): how they change, as shares of their gradients
    information: Floats  # on each parameter, as a share of the median over directions
    values: Floats  # the generic point

    def uninformed(self, problem: Problem) -> Bools:
        """The identified parameters on which the design has next to no expected information.

        Classes at a generic point may overlap far more than fitted ones, so mixtures have none.
        """
        least = min(_LEAST_SHARE, _LEAST_CLUSTERS / _clusters(problem))
        return ~self.moving & (self.information < least) & (not problem.structure.mixtures)


def may_lack_rank(problem: Problem, fit: Fit, information: Floats) -> bool:
    """False if every direction has more curvature than error could lend to a flat one."""
    if _may_block(problem, fit):
        return True
    clusters = _clusters(problem)
    usual = min(clusters, np.median(information.diagonal()))
    least = max(WIDE**-2, _SPURIOUS_SHARE * usual)
    least += _PER_SCORE * np.linalg.norm(fit.score) / weight_scale(problem)
    if fit.boundary:
        least += _BOUNDARY_NOISE * np.sqrt(clusters)
    return fit.integration.se_change > _POOR_RULE or not eigenvalues_exceed(information, least)


def _may_block(problem: Problem, fit: Fit) -> bool:
    """Whether the boundary could stop a flat direction at both ends, so that no curvature shows it.

    Variances that only add up can always move away from one zero among them.
    """
    structure = problem.structure
    curved = structure.of_kind(Kind.CORR, Kind.LOADING, Kind.PATH)
    return len(fit.boundary) > (not np.isnan(structure.restrictions.fixed[curved]).any())


def _clusters(problem: Problem) -> float:
    return float(unit_weights(problem, 0).sum()) / weight_scale(problem)


def generic_rank(problem: Problem) -> Rank:
    """The same every time."""
    if problem.nested and (part := some_sections(problem)):
        rank = _narrowed_rank(part)
        if not rank.deficiency and rank.information.min() > _LEAST_SHARE:
            return rank
    return _narrowed_rank(problem)


def _narrowed_rank(problem: Problem) -> Rank:
    narrow, stands_for = narrowed(recentre(problem).problem, np.random.default_rng(0))
    rank = _confirmed_rank(narrow)
    # A parameter moves with any that stands for it. Of those, the one that stands for fewest leads.
    breadth = np.where(stands_for & rank.moving, stands_for.sum(axis=0), np.inf)
    moving, leader = stands_for @ rank.moving, breadth.argmin(axis=1)
    return rank._replace(moving=moving, directions=rank.directions[leader] * moving[:, None])


def _confirmed_rank(problem: Problem) -> Rank:
    """A weakness must show again at another point, with more clusters."""
    count, fixed = k_params(problem.structure), problem.structure.restrictions.fixed
    if not count:
        return Rank(0, np.isnan(fixed), np.zeros((len(fixed), 0)), np.ones(len(fixed)), fixed)
    rng = np.random.default_rng(0)

    def attempt(clusters: int) -> Rank:
        probe = _moderated(probe_design(problem, clusters, rng))
        return _rank_somewhere(_with_plain_responses(probe, rng), rng)

    first = attempt(60 + 2 * count)
    if not first.deficiency and first.information.min() > _LEAST_SHARE:
        return first
    second = attempt(400 + 4 * count)
    best = second if second.deficiency <= first.deficiency else first
    if first.deficiency == second.deficiency:
        # A parameter that happens to be near zero at one point hardly moves with a scale there.
        best = best._replace(moving=first.moving | second.moving)
    return best._replace(information=np.maximum(first.information, second.information))


def _rank_somewhere(probe: Problem, rng: np.random.Generator) -> Rank:
    for jitter in _JITTERS:
        values = _generic_values(probe, rng, jitter)
        try:
            responses = Simulator(probe, values).draw(rng).responses
        except ValueError:
            continue
        if not probe.nested:
            if found := _rank_of_draws(probe, values, rng):
                return found
        elif found := _rank_at(with_responses(probe, responses), values):
            return found
    raise ValueError(
        "No values were found at which the likelihood is defined. Check that the constraints let "
        "cuts increase, SDs and dispersions be positive, and correlations be positive definite."
    )


def _rank_at(problem: Problem, values: Floats) -> Rank | None:
    prepared = prepare(problem)
    objective = Objective(prepared, optimiser_parameterisation(problem, values), values)
    origin = np.zeros(objective.parameterisation.size)

    def measure(rule: Integrator) -> Floats | None:
        scores = objective.at(rule, origin, 1, by_cluster=True).cluster_scores
        return scores if scores is not None and np.isfinite(scores).all() else None

    found = refine(
        Integrators(prepared.problem, True).first(convergent=True),
        measure,
        lambda coarse, fine, _: 0.0 if _Spectrum(fine, coarse, _ZERO).settled else np.inf,
        onward=lambda last: last if last.rule.work <= _MOST_WORK else None,
    )
    if found is None:
        return None
    coarser = found.result if found.coarser is None else found.coarser
    spectrum = _Spectrum(found.result, coarser, _EXACT_ZERO if found.rule.exact else _ZERO)
    return spectrum.rank(objective.jacobian(origin), values)


def _rank_of_draws(problem: Problem, values: Floats, rng: np.random.Generator) -> Rank | None:
    """Crossed groups make one cluster, so it is drawn many times.

    Laplace's rule depends only on the predictors' means and covariances, so it keeps their rank.
    """
    prepared = prepare(problem)
    objective = Objective(prepared, optimiser_parameterisation(problem, values), values)
    origin, simulator = (
        np.zeros(objective.parameterisation.size),
        Simulator(prepared.problem, values),
    )
    scores = []
    for _ in range(_SPARE_DRAWS + len(origin)):
        rule = Integrators(simulator.draw_problem(rng), False).named("laplace", None)
        if (score := objective.at(rule, origin, 1).score) is None:
            return None
        scores.append(score)
    spectrum = _Spectrum(np.array(scores), np.array(scores), _EXACT_ZERO if rule.exact else _ZERO)
    return spectrum.rank(objective.jacobian(origin), values)


class _Spectrum:
    """The singular values of the scores, and the error of each."""

    def __init__(self, scores: Floats, coarser: Floats, zero: float) -> None:
        lengths = np.linalg.norm(scores, axis=1, keepdims=True)
        lengths += np.median(lengths) + 1e-300
        size = scores.shape[1]
        padded = np.vstack([scores / lengths, np.zeros((size, size))])
        _, self.sizes, axes = np.linalg.svd(np.linalg.qr(padded, mode="r"))
        self.axes = axes.T
        self.errors = np.linalg.norm((scores - coarser) / lengths @ self.axes, axis=0)
        zero *= max(self.sizes[0], 1)
        self.real = self.sizes > np.maximum(zero, _ABOVE_ERROR * self.errors)
        doubtful = ~self.real & (self.sizes > 10 * zero)
        self.settled = not doubtful.any()
        # Where real directions fade into the error with no gap, the next are no sign of a defect.
        faintest = self.sizes[self.real].min(initial=np.inf)
        self.real |= doubtful & (faintest < _GAP * self.errors[doubtful].max(initial=0))

    def rank(self, jacobian: Floats, values: Floats) -> Rank:
        shares = unit_rows(jacobian) @ self.axes
        null = shares[:, ~self.real]
        # An error in the scores tilts the null directions towards the weakest real ones.
        error = np.maximum(self.errors, self.sizes)[~self.real].max(initial=0)
        spread = np.linalg.norm(shares[:, self.real] / self.sizes[self.real], axis=1)
        moving = np.linalg.norm(null, axis=1) > np.clip(
            _ABOVE_ERROR * error * spread, *_DOUBTFUL_PART
        )
        information = np.maximum(spread * np.median(self.sizes), 1e-100) ** -2
        information[moving] = 0
        return Rank(null.shape[1], moving, null * moving[:, None], information, values)


# ---- Generic values
# The user's responses play no part beyond their units. All effects are moderate, so that every
# response is informative and the integrals are easy.


def _moderated(problem: Problem) -> Problem:
    """The problem with extreme fixed log-odds and SDs drawn in, keeping their order.

    A probability that is fixed at almost 0 hides other parameters from arithmetic, not from theory.
    """
    structure, restrictions = problem.structure, problem.structure.restrictions
    roles, values = Roles(problem), np.nan_to_num(restrictions.fixed)
    log_odds = bounded_parameters(problem) & structure.of_kind(Kind.FIXED, Kind.LOCATION)
    log_odds |= structure.of_kind(Kind.MEMBER)
    shrunk = np.where(log_odds, np.arcsinh(2 * values * roles.sizes) / (2 * roles.sizes), values)
    for variable, effect in zip(structure.variables, _known_effects(roles), strict=True):
        if variable.sd >= 0 and (excess := values[variable.sd] * effect / _STEEP) > 1:
            shrunk[variable.sd] = _STEEP * (2 - 1 / excess) / effect
    constants = restrictions.constants + (shrunk - values)[restrictions.pivots]
    restrictions = replace(restrictions, constants=constants)
    return replace(problem, structure=replace(structure, restrictions=restrictions))


def _with_plain_responses(problem: Problem, rng: np.random.Generator) -> Problem:
    """Responses without structure or extremes."""
    drawn = [one.family.typical_responses(one.y, one.trials, rng) for one in problem.sections]
    return with_responses(problem, drawn)


def _generic_values(problem: Problem, rng: np.random.Generator, jitter: float) -> Floats:
    """Values that satisfy the constraints, for a problem with plain responses.

    ``jitter`` is how far, in root mean square, a last random step moves the predictors.
    """
    roles, values = Roles(problem), start_values(problem)
    plain = values.copy()
    if problem.structure.mixtures:
        values = random_start(problem, values, rng)
    for mixture in problem.structure.mixtures:
        values[mixture.member] = 0
        own = class_parameters(roles, mixture)
        deviations = values[own] - values[own].mean(0)
        spread = np.sqrt(np.sum(deviations @ class_gram(roles, own[0], values) * deviations))
        wanted = np.sqrt(own.size)  # classes differ by about 1 in each predictor
        values[own] += deviations * (wanted / spread - 1 if spread else 0)
    _set_latent_part(roles, values, rng)
    values = nearest_feasible(roles, values)
    prepared = prepare(problem, merge_clusters=False)
    objective = Objective(prepared, optimiser_parameterisation(problem, values), values)
    step = rng.choice([-1, 1], objective.parameterisation.size) * rng.uniform(
        1, 2, objective.parameterisation.size
    )
    moved = objective.values(jitter * step / np.linalg.norm(step))
    if np.isfinite(moved).all():
        sds = problem.structure.of_kind(Kind.SD)
        values = nearest_feasible(roles, np.where(sds, np.maximum(moved, 0.8 * values), moved))
    return _recentred(prepared, values, plain) if problem.structure.regressions else values


def _recentred(prepared: Prepared, values: Floats, plain: Floats) -> Floats:
    """Let the fixed effects undo what uncentred structural covariates add to the predictors."""
    problem, structure = prepared.problem, prepared.problem.structure
    live, parameterisation = problem.live(), printed_parameterisation(structure)
    mapping, basis = CoefficientMap(problem, parameterisation), structure.restrictions.basis
    basis = basis[:, ~basis[~structure.of_kind(Kind.FIXED, Kind.CUT)].any(0)]
    found = mapping.at(values[parameterisation.coordinates], 1)
    excess = found.value - mapping.at(plain[parameterisation.coordinates], 0).value
    changes = np.column_stack([found.jacobian @ basis[parameterisation.coordinates], excess])
    products, start = np.zeros((changes.shape[1],) * 2), 0
    for mask, gram in zip(live, prepared.grams, strict=True):
        column, dimension = np.nonzero(mask)
        means = changes[start + np.flatnonzero(dimension == 0)]
        products += means.T @ gram[np.ix_(column[dimension == 0], column[dimension == 0])] @ means
        start += len(column)
    return values - basis @ solve_scaled(products[:-1, :-1], products[:-1, -1])


def _set_latent_part(roles: Roles, values: Floats, rng: np.random.Generator) -> None:
    """Let each latent variable move each predictor that it reaches by about 1."""
    structure = roles.structure
    units = _natural_units(roles)
    for variable, unit in zip(structure.variables, units, strict=True):
        if variable.sd >= 0:
            values[variable.sd] = unit * rng.uniform(0.8, 1.2)
        elif count := len(variable.locations):
            steps = rng.permutation(count) - (count - 1) / 2 + rng.uniform(-0.2, 0.2, count)
            values[list(variable.locations)] = unit * steps * 2 / np.sqrt(count)
    loadings = np.flatnonzero(roles.loading_of >= 0)
    values[loadings] = rng.uniform(0.4, 1.2, len(loadings))
    values[loadings] /= roles.sizes[loadings] * units[roles.loading_of[loadings]]
    if structure.exploratory is not None:
        values[structure.exploratory] *= rng.choice([-0.8, 0.8], structure.exploratory.shape)
    target, source, paths = arrow_table(structure.paths)
    values[paths] = rng.uniform(0.4, 0.8, len(paths)) * units[target] / units[source]
    correlations = arrow_table(structure.correlations)[2]
    values[correlations] = rng.uniform(0.25, 0.45, len(correlations))


def _known_effects(roles: Roles) -> Floats:
    """The most that a unit of each variable moves a predictor through a fixed loading."""
    structure, terms = roles.structure, roles.terms
    fixed = structure.restrictions.fixed
    columns = np.concatenate([column_sizes(section) for section in roles.problem.sections])
    known = np.nan_to_num(np.append(fixed, 1)[terms.parameter]) * (terms.covariate < 0)
    effects = np.zeros(len(structure.variables) + 1)
    np.maximum.at(effects, terms.variable, np.abs(known * terms.weight * columns[terms.column]))
    return effects[:-1]


def _natural_units(roles: Roles) -> Floats:
    """For each variable, a moderate SD, given what the constraints fix."""
    structure, effects = roles.structure, _known_effects(roles)
    fixed = structure.restrictions.fixed
    units = 1 / np.where(effects > 0, effects, 1)
    for target, source, parameter in structure.paths:
        if not effects[source] and abs(fixed[parameter]) > 0:
            units[source] = units[target] / abs(fixed[parameter])
    given = np.append(fixed, np.nan)[[variable.sd for variable in structure.variables]]
    return np.where(given > 0, given, units)
