"""Aliased columns that the user's constraints identify, and that therefore stay in the model."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.design.restrict import parse_equalities
from lvmodels.design.screen import Direction
from lvmodels.engine.structure import Structure

_ROUNDING = 1e-8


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
