"""The joint posterior mode of each cluster, with the inverse of its curvature."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.parameters.coefficients import coefficients_at
from lvmodels.engine.prepare import prepare
from lvmodels.engine.problem import Problem
from lvmodels.engine.quadrature.plan import Plan
from lvmodels.engine.quadrature.posterior import Moments


def posterior_modes(problem: Problem, values: Floats, level: int) -> Moments:
    """The normal approximation for a level's units. Every dimension must be normal."""
    problem = prepare(problem, merge_clusters=False).problem
    plan = Plan(problem, split="levels")
    normals = plan.modes(plan.tree.matrices(coefficients_at(problem, values)), 1e-7)
    known, size = problem.structure.dimension_levels <= level, problem.levels[level].size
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
