"""The joint posterior mode of each cluster, with the inverse of its curvature."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.parameters.coefficients import coefficients_at
from lvmodels.engine.prepare import prepare
from lvmodels.engine.problem import Problem
from lvmodels.engine.quadrature.modes import Normal
from lvmodels.engine.quadrature.plan import Plan


class Moments(NamedTuple):
    """For a level's units, over the dimensions of that level and those above; the rest are 0."""

    mean: Floats  # (units, dimensions)
    cov: Floats  # (units, dimensions, dimensions)


def has_normal_posterior(problem: Problem) -> bool:
    """Whether the modes and curvatures are the whole posterior."""
    return all(section.family.name == "gaussian" for section in problem.sections)


def standard_moments(problem: Problem) -> list[Moments]:
    """The prior of normal dimensions, at each level."""
    dimension_levels = problem.structure.dimension_levels
    return [
        Moments(
            np.zeros((level.size, len(dimension_levels))),
            np.tile(np.diag(1.0 * (dimension_levels <= depth)), (level.size, 1, 1)),
        )
        for depth, level in enumerate(problem.levels)
    ]


def posterior_modes(problem: Problem, values: Floats) -> list[Moments]:
    """The normal approximation at each level. Every dimension must be normal."""
    if not problem.sections:
        return standard_moments(problem)
    merge = len(problem.levels) == 1 and not has_normal_posterior(problem)
    prepared = prepare(problem, merge_clusters=merge)
    plan = Plan(prepared.problem, split="levels")
    normals = plan.modes(plan.tree.matrices(coefficients_at(plan.problem, values)), 1e-5)
    top, *inner = (_at_level(plan, normals, level) for level in range(len(problem.levels)))
    return [Moments(top.mean[prepared.cluster], top.cov[prepared.cluster]), *inner]


def _at_level(plan: Plan, normals: list[list[Normal]], level: int) -> Moments:
    known = plan.problem.structure.dimension_levels <= level
    size = plan.problem.levels[level].size
    mode = np.zeros((size, len(known)))
    root = np.tile(np.diag(1.0 * known), (size, 1, 1))  # u = mode + root @ z
    for block, own_normals in zip(plan.blocks, normals, strict=True):
        units = block.tiers[level].units
        for branch, normal in zip(plan.tree.branches, own_normals, strict=True):
            if branch.level > level:
                continue
            centre, slopes, factor = (
                np.moveaxis(block.hand_down(array, branch.level, level), -1, 0)
                for array in (normal.mode, normal.centre[:, 1:], normal.factor)
            )
            rows = slopes @ root[units[:, None], branch.path[: branch.outer - 1]]
            rows[:, :, branch.own] = factor
            mode[units[:, None], branch.own], root[units[:, None], branch.own] = centre, rows
    return Moments(mode, root @ root.swapaxes(1, 2))
