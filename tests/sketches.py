"""Hand-built problems that cover each kind of parameterisation. Their data are a placeholder."""

import numpy as np

from lvmodels.core.problem import Level, Predictor, Problem, Section, Terms
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Arrow, Kind, Mixture, Parameter, Structure, Variable
from lvmodels.families.gaussian import Gaussian


def sketch(
    factors="", corr="", paths="", regressed="", constraints=(), items=4, classes=0, points="",
    exploratory=False,
):  # fmt: skip
    """Single letters name the variables; a constraint is ({parameter: multiple}, constant)."""
    parameters, variables = [], []

    def add(name, kind, *owners):
        parameters.append(Parameter(name, kind, variables=owners))
        return len(parameters) - 1

    for name in factors:
        variables.append(Variable(name, 1, sd=add(f"sd_{name}", Kind.SD, len(variables))))
    for name in points:
        locations = tuple(add(f"{name}@{k}", Kind.LOCATION, len(variables)) for k in range(classes))
        variables.append(Variable(name, 0, locations=locations))
    names = factors + points
    variables += [Variable(f"class{k}", 0, indicator=k) for k in range(classes)]

    def links(pairs, prefix, kind):
        ends = {a + b: (names.index(a), names.index(b)) for a, b in pairs.split()}
        return tuple(Arrow(*two, add(f"{prefix}_{ab}", kind, *two)) for ab, two in ends.items())

    correlations, arrows = links(corr, "r", Kind.CORR), links(paths, "b", Kind.PATH)
    targets = map(names.index, regressed)
    regressions = tuple(Arrow(k, 0, add(f"g_{names[k]}", Kind.PATH, k)) for k in targets)
    member = [[add(f"m{k}", Kind.MEMBER, len(names) + k)] for k in range(1, classes)]
    mixtures = (Mixture(0, np.array(member), np.array([1.0])),) if classes else ()

    sections, loadings = [], []
    for item in range(items):
        terms = [(0, add(f"mean{item}", Kind.FIXED), -1, -1, 1.0)]
        terms += [(2, add(f"sigma{item}", Kind.DISPERSION), -1, -1, 1.0)]
        loadings.append([add(f"{name}{item}", Kind.LOADING, k) for k, name in enumerate(factors)])
        for variable, loading in enumerate(loadings[-1] + [-1] * len(points)):
            terms.append((0, loading, variable, -1, 1.0 + item))
            terms += [(1, loading, variable, 0, 0.5)] * bool(regressed)
        for k in range(classes):
            indicator = len(names) + k
            terms.append((1, add(f"class{k}:{item}", Kind.FIXED, indicator), indicator, -1, 1.0))
        predictors = Predictor(0, np.array([[1.0, 2], [1, -1]])), Predictor(2, np.ones((2, 1)))
        terms = Terms(*map(np.array, zip(*terms, strict=True)))
        sections.append(Section(Gaussian(), predictors, terms, np.array([0.0, 2]), np.arange(2), 1))

    numbers = {parameter.name: number for number, parameter in enumerate(parameters)}
    matrix = np.zeros((len(constraints), len(parameters)))
    for row, (multiples, _) in zip(matrix, constraints, strict=True):
        row[[numbers[name] for name in multiples]] = list(multiples.values())
    structure = Structure(
        tuple(parameters),
        Restrictions.solve(matrix, np.array([constant for _, constant in constraints])),
        tuple(variables), correlations, arrows, regressions, mixtures,
        np.array(loadings) if exploratory else None,
    )  # fmt: skip
    return Problem(structure, (Level(1), Level(2, {0: np.zeros(2, dtype=int)})), tuple(sections))


def fix(**values):
    return [({name: 1}, value) for name, value in values.items()]


def tie(first, second, ratio=1):
    return [({first: 1, second: -ratio}, 0)]


ALL = "ab ac cb"
UNIT = fix(sd_a=1, sd_b=1, sd_c=1)
SKETCHES = {
    "no latent variable": sketch(),
    "cholesky": sketch("abc", ALL),
    "sphere": sketch("abc", ALL, constraints=UNIT),
    "mixed rows": sketch("abc", ALL, constraints=fix(sd_b=2)),
    "tied SDs": sketch("abc", ALL, constraints=tie("sd_a", "sd_c", 2)),
    "exchangeable": sketch(
        "abc", ALL,
        constraints=tie("sd_a", "sd_b") + tie("sd_a", "sd_c")
        + tie("r_ab", "r_ac") + tie("r_ab", "r_cb"),
    ),
    "squares": sketch("abcd", ALL, constraints=fix(r_ab=0.3) + tie("sd_a", "sd_d", 3)),
    "a zero correlation": sketch("abc", "ab ac"),
    "separate blocks": sketch("abcd", "ac bd ab", constraints=fix(r_ab=0)),
    "perfect correlation": sketch("ab", "ab", constraints=fix(r_ab=1)),
    "zero SD": sketch("abc", ALL, constraints=fix(sd_a=0)),
    "general": sketch(
        "ab", "ab",
        constraints=[({"sd_a": 1, "sd_b": 1}, 2), ({"sigma0": 1, "sigma1": -1}, 0.1)]
        + tie("sigma2", "sigma3", 2),
    ),
    "across kinds": sketch(
        "ab", "ab", constraints=tie("sd_a", "sigma0") + tie("a1", "r_ab") + fix(sigma2=3)
    ),
    "anchors": sketch("abc", ALL, constraints=fix(a0=1, b1=-1, b2=2) + tie("a2", "a3")),
    "effects coding": sketch("a", constraints=[({f"a{i}": 1 for i in range(4)}, 4)]),
    "paths": sketch("abcd", "cd", "ab bc ad", "ac", constraints=fix(a0=1, b0=-1, c0=1, d0=1)),
    "fixed path": sketch("ab", paths="ab", regressed="b", constraints=fix(a0=1, b_ab=1)),
    "invariant loadings": sketch(
        "ab", "ab", constraints=sum((tie(f"a{i}", f"b{i}") for i in range(4)), fix(sd_a=1))
    ),
    "exploratory": sketch("abc", regressed="abc", constraints=UNIT, items=6, exploratory=True),
    "mass points": sketch("a", paths="ap", classes=3, points="pq", constraints=fix(a0=1)),
    "constrained points": sketch(classes=3, points="p", constraints=fix(**{"p@0": -1})),
    "classes": sketch(classes=4),
    "many items": sketch("ab", "ab", "", "a", fix(sd_a=1, b0=1), items=52),
}  # fmt: skip


def feasible_values(structure, rng):
    restrictions = structure.restrictions
    values = rng.normal(size=len(structure.parameters))
    values = np.where(
        structure.of_kind(Kind.SD, Kind.DISPERSION), 0.5 + rng.random(len(values)), values
    )
    values = np.where(structure.of_kind(Kind.CORR), rng.uniform(-0.4, 0.4, len(values)), values)
    return restrictions.origin + restrictions.basis @ values[restrictions.free]
