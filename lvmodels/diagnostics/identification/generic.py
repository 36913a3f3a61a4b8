"""Parameter values that are in no way special, and a small design to try them on.

The user's responses play no part beyond their units. All effects are moderate, so that every
response is informative and the integrals are easy.

Rank depends on the kinds of cluster in a design, not on how many there are of each. So common
kinds are thinned, and rare ones (a rare dummy, the few clusters with a second row) are repeated.
"""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import class_parameters
from lvmodels.core.charts import optimiser_chart, printed_chart
from lvmodels.core.clusters import copy_clusters
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.linear_algebra import inverse_root, solve_scaled
from lvmodels.core.prepare import Prepared, prepare
from lvmodels.core.problem import Problem, Section
from lvmodels.core.roles import Roles, column_sizes
from lvmodels.core.simulation import with_responses
from lvmodels.core.structure import Kind, arrow_table
from lvmodels.diagnostics.identification.separation import bounded_parameters
from lvmodels.estimate.objective import Objective
from lvmodels.estimate.starts.values import class_gram, nearest_feasible, random_start, start_values

# Each direction in the space of a section's columns keeps about this many observations.
_PER_COLUMN = 8
# Larger units and more trials add work, and rarely rank.
_OBSERVATIONS_PER_UNIT, _UNITS_PER_UNIT, _MOST_TRIALS = 24, 8, 40


def moderated(problem: Problem) -> Problem:
    """The problem with extreme fixed log-odds drawn in, keeping their order.

    A probability that is fixed at almost 0 hides other parameters from arithmetic, not from theory.
    """
    structure, restrictions = problem.structure, problem.structure.restrictions
    roles, values = Roles(problem), np.nan_to_num(restrictions.fixed)
    log_odds = bounded_parameters(problem) & structure.of_kind(Kind.FIXED, Kind.LOCATION)
    log_odds |= structure.of_kind(Kind.MEMBER)
    shrunk = np.where(log_odds, np.arcsinh(2 * values * roles.sizes) / (2 * roles.sizes), values)
    constants = restrictions.constants + (shrunk - values)[restrictions.pivots]
    restrictions = replace(restrictions, constants=constants)
    return replace(problem, structure=replace(structure, restrictions=restrictions))


def with_plain_responses(problem: Problem, rng: np.random.Generator) -> Problem:
    """Responses without structure or extremes."""
    drawn = [one.family.typical_responses(one.y, one.trials, rng) for one in problem.sections]
    return with_responses(problem, drawn)


def generic_values(problem: Problem, rng: np.random.Generator, jitter: float) -> Floats:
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
    objective = Objective(prepared, optimiser_chart(problem, values), values)
    step = rng.choice([-1, 1], objective.chart.size) * rng.uniform(1, 2, objective.chart.size)
    moved = objective.values(jitter * step / np.linalg.norm(step))
    if np.isfinite(moved).all():
        sds = problem.structure.of_kind(Kind.SD)
        values = nearest_feasible(roles, np.where(sds, np.maximum(moved, 0.8 * values), moved))
    return _recentred(prepared, values, plain) if problem.structure.regressions else values


def _recentred(prepared: Prepared, values: Floats, plain: Floats) -> Floats:
    """Let the fixed effects undo what uncentred structural covariates add to the predictors."""
    problem, structure = prepared.problem, prepared.problem.structure
    live, chart = problem.live(), printed_chart(structure)
    mapping, basis = CoefficientMap(problem, chart), structure.restrictions.basis
    basis = basis[:, ~basis[~structure.of_kind(Kind.FIXED, Kind.CUT)].any(0)]
    found = mapping.at(values[chart.coordinates], 1)
    excess = found.value - mapping.at(plain[chart.coordinates], 0).value
    changes = np.column_stack([found.jacobian @ basis[chart.coordinates], excess])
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


def _natural_units(roles: Roles) -> Floats:
    """For each variable, a moderate SD, given what the constraints fix."""
    structure, terms = roles.structure, roles.terms
    fixed = structure.restrictions.fixed
    columns = np.concatenate([column_sizes(section) for section in roles.problem.sections])
    known = np.nan_to_num(np.append(fixed, 1)[terms.parameter]) * (terms.covariate < 0)
    effects = np.zeros(len(structure.variables) + 1)
    np.maximum.at(effects, terms.variable, np.abs(known * terms.weight * columns[terms.column]))
    units = 1 / np.where(effects > 0, effects, 1)[:-1]
    for target, source, parameter in structure.paths:
        if not effects[source] and abs(fixed[parameter]) > 0:
            units[source] = units[target] / abs(fixed[parameter])
    given = np.append(fixed, np.nan)[[variable.sd for variable in structure.variables]]
    return np.where(given > 0, given, units)


def probe_design(problem: Problem, clusters: int, rng: np.random.Generator) -> Problem:
    """At least about this many clusters like the problem's, without weights."""
    # A frequency within a cluster stands for further observations, so spell a few of them out.
    repeats = [_at_most(section.frequency, _OBSERVATIONS_PER_UNIT) for section in problem.sections]
    if any(times is not None for times in repeats):
        problem = copy_clusters(problem, [], repeats).problem
    rarities = [_leverages(section) for section in problem.sections]
    top_rarity, *inner_rarities = _unit_rarities(problem, rarities)
    expected = np.maximum(clusters / len(top_rarity), _PER_COLUMN * top_rarity)
    units = [(expected + rng.random(len(expected))).astype(int)]
    for level, rarity in zip(problem.levels[1:], inner_rarities, strict=True):
        kept = _thinned(level.parent, rarity, _UNITS_PER_UNIT, rng)
        units.append(kept if level.frequency is None else kept * (1 + (level.frequency > 1)))
    observations = [
        _thinned(section.unit, rarity, _OBSERVATIONS_PER_UNIT, rng)
        for section, rarity in zip(problem.sections, rarities, strict=True)
    ]
    probe = copy_clusters(problem, units, observations, weights=()).problem
    sections = [
        one if one.trials is None else replace(one, trials=np.minimum(one.trials, _MOST_TRIALS))
        for one in probe.sections
    ]
    return replace(probe, sections=tuple(sections))


def _at_most(frequency: Floats | None, most: int) -> Ints | None:
    return None if frequency is None else np.ceil(np.minimum(frequency, most)).astype(int)


def _leverages(section: Section) -> Floats:
    """Each observation's largest leverage: in any predictor's design, or by its trials."""
    rows = len(section.predictors[0].design)
    counts = np.ones(rows) if section.row is None else np.bincount(section.row, minlength=rows)
    leverage = np.zeros(rows)
    for predictor in section.predictors:
        if predictor.design.shape[1]:
            design = predictor.design
            whitened = design @ inverse_root((design.T * counts) @ design)
            leverage = np.maximum(leverage, np.einsum("ij,ij->i", whitened, whitened))
    leverage = leverage if section.row is None else leverage[section.row]
    return leverage if section.trials is None else np.maximum(leverage, _repeated(section.trials))


def _repeated(sizes: Floats) -> Floats:
    """The leverage of having more than one of something, or else of having more than two."""
    return np.maximum(*((sizes > few) / np.maximum(1, np.sum(sizes > few)) for few in (1, 2)))


def _unit_rarities(problem: Problem, rarities: list[Floats]) -> list[Floats]:
    """For each level, each unit's largest share of any section's leverage."""
    found = []
    for number, level in enumerate(problem.levels):
        rarity, sizes = np.zeros((2, level.size))
        for section, leverage in zip(problem.sections, rarities, strict=True):
            if section.level >= number:
                units = problem.units(section, number)
                rarity = np.maximum(rarity, np.bincount(units, leverage, level.size))
                sizes += np.bincount(units, minlength=level.size)
        rarity = np.maximum(rarity, _repeated(sizes))
        for inner in problem.levels[number + 1 : number + 2]:
            rarity = np.maximum(rarity, _repeated(np.bincount(inner.parent, minlength=level.size)))
        found.append(rarity)
    for number in range(len(found) - 1, 0, -1):
        parents = problem.levels[number].parent
        np.maximum.at(found[number - 1], parents, found[number])
    return found


def _thinned(holder: Ints, rarity: Floats, enough: int, rng: np.random.Generator) -> Bools:
    """The rare members, and enough of the others in each unit that holds them."""
    share = np.maximum(enough / np.bincount(holder)[holder], _PER_COLUMN * rarity)
    return rng.random(len(holder)) < share
