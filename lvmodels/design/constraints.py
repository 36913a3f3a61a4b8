"""The restrictions on a model's parameters: the user's constraints, and what sets each scale."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.restrictions import Contradiction, Restrictions
from lvmodels.core.structure import Kind, Structure
from lvmodels.design.aliasing import Direction
from lvmodels.design.parameters import ParameterTable
from lvmodels.design.priors import with_priors
from lvmodels.families import Role
from lvmodels.spec.constraints import Equality, equality_matrix, parse_constraints
from lvmodels.spec.spec import Spec
from lvmodels.text import listing

# Constraints' weights and the moves that they judge are of order 1, so this much is rounding.
_ROUNDING = 1e-8
_SQUARED_ROUNDING = 1e-13  # the same for the eigenvalues of their products
_ORIGIN = "the choice of an origin for the groups' means"


class Reason(NamedTuple):
    """Why a parameter is fixed or tied."""

    text: str  # empty if it is neither
    by_user: bool  # by the user's constraints alone, with no anchor from ``identify``


class _Row(NamedTuple):
    equality: Equality
    reason: str
    anchor: bool = False  # it comes from an argument, such as ``identify``, and is no constraint


def restrict(
    spec: Spec, layout: ParameterTable, structure: Structure, aliased: list[str]
) -> tuple[Structure, tuple[Reason, ...]]:
    """The structure with its restrictions, and why each parameter is fixed or tied."""
    first, later = (
        [_Row(one, f"constraint {one.text}") for one in parse_equalities(texts, structure, aliased)]
        for texts in (spec.constraints, spec.later_constraints)
    )
    _refuse_rotated(first + later, structure)
    rows = _absent_errors(structure) + _requested_anchors(layout, structure)
    rows += [*_given_probabilities(spec, layout), *first]
    # Scales are settled before later constraints, which then restrict this model and do not
    # merely rescale it. An automatic anchor gives way only to one that contradicts it.
    automatic = _automatic_anchors(spec, layout, structure, _solve(rows, structure))
    automatic += [
        _Row(Equality({mean: 1.0}, 0.0, f"{structure.names[mean]} = 0"), _ORIGIN, True)
        for mean in layout.origins
    ]
    rows += later
    while True:
        try:
            restrictions = _reduce(rows + automatic, structure)
            break
        except Contradiction as error:
            if error.row < len(rows):
                raise _contradiction(rows, error.row) from None
            del automatic[error.row - len(rows)]
    while implied := (
        _implied_by_zero_sd(structure, restrictions)
        or _implied_by_perfect_correlation(structure, restrictions)
    ):
        rows += implied
        restrictions = _solve(automatic + rows, structure)
    structure = replace(structure, restrictions=restrictions)
    reasons = _reasons(automatic + rows, restrictions)
    _check_ranges(structure, layout, tuple(reason.text for reason in reasons))
    return with_priors(spec, structure), reasons


def parse_equalities(
    constraints: list[str], structure: Structure, aliased: list[str]
) -> list[Equality]:
    """With several groups, a name without ``@`` stands for that parameter in each group."""
    if not constraints:
        return []

    def explain(name: str) -> str | None:
        if name in aliased:
            return (
                "Its column repeats others, so it was left out. Remove one from the formula, or "
                "give from_formula constraints that identify it."
            )
        return None

    if structure.groups is None:
        return parse_constraints(constraints, structure.aliases, explain)
    count, equalities = len(structure.parameters), []
    bare = {name: count + number for name, number in structure.groups.plain.aliases.items()}
    for one in parse_constraints(constraints, bare | structure.aliases, explain):
        for row in structure.groups.numbers[: None if max(one.weights, default=0) >= count else 1]:
            weights = defaultdict[int, float](float)
            for number, weight in one.weights.items():
                weights[number if number < count else int(row[number - count])] += weight
            equalities.append(one._replace(weights=dict(weights)))
    return equalities


def _implied_by_zero_sd(structure: Structure, restrictions: Restrictions) -> list[_Row]:
    """A variable whose SD is fixed at 0 has no correlations to estimate."""
    names, rows = structure.names, []
    for *pair, parameter in structure.correlations:
        sds = (structure.variables[variable].sd for variable in pair)
        absent = [names[sd] for sd in sds if restrictions.fixed[sd] == 0]
        if absent and not restrictions.matrix[:, parameter].any():
            equality = Equality({parameter: 1.0}, 0.0, f"{names[parameter]} = 0")
            rows.append(_Row(equality, f"constraint {absent[0]} = 0"))
    return rows


def _implied_by_perfect_correlation(structure: Structure, restrictions: Restrictions) -> list[_Row]:
    """Two variables whose correlation is fixed at 1 or -1 must correlate alike with any third."""
    names, between = structure.names, {}
    for a, b, parameter in structure.correlations:
        between[a, b] = between[b, a] = parameter
    for a, b, perfect in structure.correlations:
        if abs(sign := restrictions.fixed[perfect]) != 1:
            continue
        for third in sorted(set(range(len(structure.variables))) - {a, b}):
            pairs = ((a, third), 1.0), ((b, third), -sign)
            weights = {between[pair]: weight for pair, weight in pairs if pair in between}
            places, signs = list(weights), np.array(list(weights.values()))
            left = signs @ np.column_stack([restrictions.origin, restrictions.basis])[places]
            if np.abs(left).max() > _ROUNDING:
                cause = f"{names[perfect]} = {sign:g}"
                other = "-" * int(sign < 0) + names[places[1]] if places[1:] else "0"
                text = f"{names[places[0]]} = {other}, which follows from {cause}"
                return [_Row(Equality(weights, 0.0, text), f"constraint {cause}")]
    return []


def _refuse_rotated(rows: list[_Row], structure: Structure) -> None:
    if structure.exploratory is None:
        return
    factors = range(structure.exploratory.shape[1])
    rotated = {*structure.exploratory.flat, *(structure.variables[k].sd for k in factors)}
    links = structure.paths + structure.regressions
    rotated |= {link.parameter for link in links if link.target in factors}
    for equality, *_ in rows:
        for parameter in rotated.intersection(equality.weights):
            raise ValueError(
                f"The constraint {equality.text!r} names {structure.names[parameter]!r}, but "
                "exploratory factors are rotated and so take no constraints. Name the factors "
                "and their items with factors={...} instead."
            )


def _anchor(parameter: int, structure: Structure, reason: str) -> _Row:
    return _Row(Equality({parameter: 1.0}, 1.0, f"{structure.names[parameter]} = 1"), reason, True)


def _absent_errors(structure: Structure) -> list[_Row]:
    return [
        _Row(Equality({number: 1.0}, 0.0, f"{parameter.name} = 0"), "", True)
        for number, parameter in enumerate(structure.parameters)
        if parameter.printed is Kind.ABSENT
    ]


def _given_probabilities(spec: Spec, layout: ParameterTable) -> Iterator[_Row]:
    """Those that an argument fixes, as ``guessing=0.25`` does."""
    for number, parameter in enumerate(layout.parameters):
        if parameter.kind is Kind.PROBABILITY:
            response = layout.responses[parameter.responses[0]]
            predictor = response.family.predictors[response.family.places(Role.PROBABILITY)[0]]
            if (value := spec.source(response.label, predictor)) is not True:
                equality = Equality({number: 1.0}, value, f"{parameter.name} = {value:g}")
                yield _Row(equality, f"{predictor.formula}={value:g}", True)


def _requested_anchors(layout: ParameterTable, structure: Structure) -> list[_Row]:
    rows = []
    for declared, variable, loadings in zip(
        layout.declared, structure.variables, layout.loadings, strict=True
    ):
        reason = f"identify={declared.identify!r}"
        if declared.identify == "first" and loadings:
            rows.append(_anchor(loadings[0].parameter, structure, reason))
        elif declared.identify == "variance":
            if variable.sd < 0:
                raise ValueError(
                    f"{variable.name!r} has mass points and so no SD for identify='variance' to "
                    "fix. Use identify='first'."
                )
            rows.append(_anchor(variable.sd, structure, reason))
    return rows


def _automatic_anchors(
    spec: Spec, layout: ParameterTable, structure: Structure, restrictions: Restrictions
) -> list[_Row]:
    """An anchor for each factor that the restrictions still leave free to be rescaled."""
    factors = [k for k, declared in enumerate(layout.declared) if declared.role == "factor"]
    if all(layout.declared[k].identify not in ("auto", "path") for k in factors):
        return []
    # How the parameters move, from a generic point, as each factor is stretched.
    generic = np.random.default_rng(0).uniform(1, 2, len(restrictions.free))
    point = restrictions.origin.copy()
    point[restrictions.free] = generic
    point[restrictions.pivots] -= restrictions.matrix[:, restrictions.free] @ generic
    moves = _powers(layout, structure)[:, factors] * point[:, None]
    forbidden = restrictions.matrix @ moves
    sizes = np.abs(restrictions.matrix) @ np.abs(moves).sum(1)
    stretches = _null_space(forbidden[sizes > 0] / sizes[sizes > 0, None])
    # With a unit disturbance, a strong path would be a ratio to something small and uncertain.
    explained = {link.target for link in structure.paths if link.source in factors}
    if spec.exploratory > 1 or not spec.anchors_explained:
        explained = set()
    rows = []
    for place, number in enumerate(factors):
        identify = layout.declared[number].identify
        if identify not in ("auto", "path") or not (np.abs(stretches[place]) > _ROUNDING).any():
            continue
        variable = structure.variables[number]
        candidates = [loading.parameter for loading in layout.loadings[number]]
        candidates += [link.parameter for link in structure.paths if link.source == number]
        if identify == "auto" and variable.sd >= 0:
            candidates = [*candidates * (number in explained), variable.sd]
        for parameter in [one for one in candidates if np.isnan(restrictions.fixed[one])][:1]:
            word = "auto" if identify == "auto" else "first"
            rows.append(_anchor(parameter, structure, f"identify={word!r}"))
            move = moves[parameter] / np.abs(moves[parameter]).max()
            along = move @ stretches
            if (length := along @ along) >= _SQUARED_ROUNDING:
                stretches = stretches - np.outer(stretches @ along, along / length)
    return rows


def _powers(layout: ParameterTable, structure: Structure) -> Floats:
    """(parameters, variables): the power of a variable's scale in each parameter."""
    powers = np.zeros((len(structure.parameters), len(structure.variables)))
    for number, variable in enumerate(structure.variables):
        powers[
            [one.parameter for one in layout.loadings[number] if one.parameter >= 0], number
        ] = -1
        powers[[variable.sd] if variable.sd >= 0 else list(variable.locations), number] = 1
    for link in structure.paths + structure.regressions:
        powers[link.parameter, link.target] = 1
    for link in structure.paths:
        powers[link.parameter, link.source] = -1
    for number, declared in enumerate(layout.declared):
        if declared.scale_of is not None:
            own = np.flatnonzero(powers[:, number])
            powers[own, declared.scale_of], powers[own, number] = powers[own, number], 0
    return powers


def _null_space(matrix: Floats) -> Floats:
    """For a matrix whose entries are of order 1 unless they are rounding error."""
    eigenvalues, vectors = np.linalg.eigh(matrix.T @ matrix)
    return vectors[:, eigenvalues < _SQUARED_ROUNDING]


def _reduce(rows: list[_Row], structure: Structure) -> Restrictions:
    equalities = [row.equality for row in rows]
    return Restrictions.solve(*equality_matrix(equalities, len(structure.parameters)))


def _solve(rows: list[_Row], structure: Structure) -> Restrictions:
    try:
        return _reduce(rows, structure)
    except Contradiction as error:
        raise _contradiction(rows, error.row) from None


def _contradiction(rows: list[_Row], number: int) -> ValueError:
    last = rows[number].equality
    others = [row for row in rows[:number] if last.weights.keys() & row.equality.weights]
    texts = listing(dict.fromkeys(row.equality.text for row in others)) or "itself"
    advice = "Remove one of them."
    for row in others:
        if row.anchor:
            advice = (
                f"{row.equality.text} comes from {row.reason}; use identify=None to leave the "
                "scale to your constraints."
            )
    return ValueError(f"The constraint {last.text!r} contradicts {texts}. {advice}")


def _reasons(rows: list[_Row], restrictions: Restrictions) -> tuple[Reason, ...]:
    anchors: list[dict[str, bool]] = [{} for _ in range(restrictions.matrix.shape[1])]
    for equality, reason, anchor in rows:
        for parameter in equality.weights:
            anchors[parameter][reason] = anchor
    return tuple(Reason("; ".join(own), bool(own) and not any(own.values())) for own in anchors)


def _check_ranges(structure: Structure, layout: ParameterTable, reasons: tuple[str, ...]) -> None:
    restrictions = structure.restrictions
    for number in np.flatnonzero(~np.isnan(restrictions.fixed)):
        value, parameter = restrictions.fixed[number], structure.parameters[number]
        name, (low, high) = parameter.name, parameter.range.value
        allowed, advice = None, "Change that constraint."
        normal = all(layout.responses[k].family.normal for k in parameter.responses)
        if parameter.kind is Kind.DISPERSION and value <= 0 and not normal:
            allowed = "above zero"
        elif parameter.kind in (Kind.ERROR_CORR, Kind.DECAY) and abs(value) == 1:
            allowed = "short of a perfect correlation"
        elif parameter.kind is Kind.PROBABILITY and value == 1:
            allowed = "below 1"
        elif not low <= value <= high:
            allowed = f"between {low:g} and {high:g}" if np.isfinite(high) else "zero or more"
        if allowed:
            raise ValueError(
                f"{name} must be {allowed}, but is fixed at {value:g} by the {reasons[number]}. "
                + advice
            )
    _check_cut_order(structure, layout, reasons)


def _check_cut_order(
    structure: Structure, layout: ParameterTable, reasons: tuple[str, ...]
) -> None:
    restrictions = structure.restrictions
    for cuts in layout.cuts:
        for below, above in combinations([cut for cut in cuts if reasons[cut]], 2):
            origin, basis = restrictions.origin, restrictions.basis
            if origin[above] <= origin[below] and np.allclose(basis[above], basis[below]):
                raise ValueError(
                    f"The cuts cross: {structure.names[above]} must lie above "
                    f"{structure.names[below]}, which the {reasons[above]} forbids. Change it."
                )


def kept_by_constraints(
    constraints: list[str], whole: Structure, flat: dict[str, list[Direction]]
) -> set[str]:
    """The columns in ``flat`` that a constraint names, or whose directions the constraints block.

    ``whole`` has a parameter for every column.
    """
    equalities = parse_equalities(constraints, whole, [])
    rows = [{whole.names[k]: weight for k, weight in one.weights.items()} for one in equalities]
    named = {name for row in rows for name in row}
    wanted = {name: any(one.parameter in named for one in own) for name, own in flat.items()}
    kept, blocked = set(), np.empty((0, len(rows)))
    for name in sorted(flat, key=lambda name: not wanted[name]):
        trial = np.vstack([blocked, *(_violations(rows, one) for one in flat[name])])
        if np.linalg.matrix_rank(trial, tol=_ROUNDING) == len(trial):
            blocked = trial
            kept.add(name)
    return kept | {name for name in flat if wanted[name]}


def _violations(rows: list[dict[str, float]], direction: Direction) -> Floats:
    """How a move in this direction upsets each constraint, scaled to a largest entry of 1."""
    violations = np.zeros(len(rows))
    for number, row in enumerate(rows):
        parts = [weight * direction.moves.get(name, 0.0) for name, weight in row.items()]
        if abs(sum(parts)) > _ROUNDING * sum(map(abs, parts)):
            violations[number] = sum(parts)
    return violations / (np.abs(violations).max() or 1.0)
