"""Small random problems for the engine, and a slow, obvious integrator to check it against."""

import itertools

import numpy as np
from scipy.special import logsumexp

from lvmodels import families
from lvmodels.core.problem import Level, Predictor, Problem, Section, Terms, coefficient_matrices
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Arrow, Kind, Parameter, Structure, Variable

FAMILIES = [
    families.Binomial("logit"),
    families.Binomial("probit"),
    families.Binomial("cloglog", scaled=True),
    families.Poisson(),
    families.Gaussian(),
    families.Gamma(),
    families.NegativeBinomial(),
    families.Ordinal("logit", 4),
    families.Multinomial(3),
]


def random_problem(seed, most_dimensions=3, family=None):
    """A problem of one to three levels with random families, loadings and weights, and values."""
    rng = np.random.default_rng(seed)
    parameters, values = [], []

    def new(kind, value, *variables):
        parameters.append(Parameter(f"p{len(values)}", kind, variables=variables))
        values.append(value)
        return len(values) - 1

    def weights(count):
        return rng.uniform(0.5, 2, count) if rng.random() < 0.3 else None

    levels = [Level(3, frequency=weights(3))]
    for _ in range(rng.integers(most_dimensions)):
        parent = rng.permutation(
            np.repeat(range(levels[-1].size), rng.integers(1, 3, levels[-1].size))
        )
        levels.append(Level(len(parent), {len(levels) - 1: parent}, weights(len(parent))))
    extra = rng.integers(len(levels), size=rng.integers(most_dimensions - len(levels) + 1))
    homes = sorted([*range(len(levels)), *extra])
    variables = [
        Variable(f"v{n}", h, new(Kind.SD, rng.uniform(0.3, 0.6), n)) for n, h in enumerate(homes)
    ]
    correlations = [
        Arrow(a, b, new(Kind.CORR, rng.uniform(-0.4, 0.4), a, b))
        for a, b in itertools.combinations(range(len(homes)), 2)
        if homes[a] == homes[b] and rng.random() < 0.5
    ]

    pool = [own for own in FAMILIES if family in (None, own.name)]
    sections, family = [], None
    for _ in range(rng.integers(1, 5)):
        if family is None or rng.random() < 0.5:
            family = pool[rng.integers(len(pool))]
        level = len(levels) - 1 if rng.random() < 0.8 else rng.integers(len(levels))
        size = levels[level].size
        unit = rng.permutation(
            np.repeat(range(size), rng.integers(0, 4, size) + np.eye(size, dtype=int)[0])
        )
        rows = [1, 2, len(unit)][rng.integers(3)]
        predictors, terms, start = [], [], 0
        for number in range(family.n_predictors):
            located = number == 0 or family.name == "multinomial"
            design = np.column_stack([np.ones(rows), rng.uniform(-1, 1, (rows, int(located)))])
            offset = rng.uniform(-0.2, 0.2, rows) if located and rng.random() < 0.2 else None
            predictors.append(Predictor(start, design, offset))
            is_cut = family.name == "ordinal" and number
            terms.append(
                (start, new(Kind.FIXED, number - 2.0 if is_cut else rng.uniform(0, 0.3)), -1)
            )
            if located:
                terms.append((start + 1, new(Kind.FIXED, rng.uniform(-0.5, 0.5)), -1))
                for variable, home in enumerate(homes):
                    if home <= level and rng.random() < 0.7:
                        loading = new(Kind.LOADING, rng.uniform(0.5, 1), variable)
                        terms.append((start + rng.integers(2), loading, variable))
            start += design.shape[1]
        column, parameter, variable = np.array(terms).T
        trials = rng.integers(1, 4, len(unit)).astype(float) if family.name == "binomial" else None
        y = rng.integers(0, 3, len(unit)).astype(float)
        y = {"gaussian": y / 2, "gamma": y / 2 + 0.5}.get(family.name, y)
        sections.append(
            Section(
                family,
                tuple(predictors),
                Terms(column, parameter, variable, np.full(len(column), -1), np.ones(len(column))),
                y if trials is None else np.minimum(y, trials),
                unit,
                int(level),
                None if rows == len(unit) else rng.integers(rows, size=len(unit)),
                trials,
                weights(len(unit)),
            )
        )
    unrestricted = Restrictions.solve(np.zeros((0, len(values))), np.zeros(0))
    structure = Structure(tuple(parameters), unrestricted, tuple(variables), tuple(correlations))
    return Problem(structure, tuple(levels), tuple(sections)), np.array(values)


def slow_cluster_loglikes(problem, coefficients, points=25):
    """Each cluster's log-likelihood, unit by unit on one fixed product grid of all dimensions."""
    dimension_levels = problem.structure.dimension_levels
    z, weight = np.polynomial.hermite_e.hermegauss(points)
    u = np.stack(
        [
            np.ones((points,) * len(dimension_levels)),
            *np.meshgrid(*[z] * len(dimension_levels), indexing="ij"),
        ]
    )
    matrices = coefficient_matrices(problem.live(), coefficients)

    def loglike(level, unit):
        total = np.zeros(u.shape[1:])
        for section, matrix in zip(problem.sections, matrices, strict=True):
            for number in np.flatnonzero((section.unit == unit) & (section.level == level)):
                own = 1 if section.weight is None else section.weight[number]
                total += own * _log_density(section, number, np.tensordot(matrix, u, 1))
        if level + 1 < len(problem.levels):
            inner = problem.levels[level + 1]
            for child in np.flatnonzero(inner.parent == unit):
                total += (1 if inner.weight is None else inner.weight[child]) * loglike(
                    level + 1, child
                )
        for axis in np.flatnonzero(dimension_levels == level):
            shape = [-1 if other == axis else 1 for other in range(total.ndim)]
            total = logsumexp(total, axis, (weight / weight.sum()).reshape(shape), keepdims=True)
        return total

    return np.array([loglike(0, unit).flat[0] for unit in range(problem.levels[0].size)])


def _log_density(section, number, by_column):
    row = number if section.row is None else section.row[number]
    eta = [
        np.tensordot(p.design[row], by_column[p.columns], 1)
        + (0 if p.offset is None else p.offset[row])
        for p in section.predictors
    ]
    y = section.y[number : number + 1]
    trials = None if section.trials is None else section.trials[number : number + 1]
    if (active := section.family.active(y.astype(int))) is not None:
        eta = [eta[place] if place >= 0 else 0 * eta[0] for place in active[:, 0]]
    return section.family.derivatives(y, trials, eta, 0).value + section.family.constant(y, trials)
