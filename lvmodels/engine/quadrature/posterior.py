"""Posterior means and covariances of the dimensions."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.choice import Integrators
from lvmodels.engine.parameters.coefficients import coefficients_at
from lvmodels.engine.prepare import prepare
from lvmodels.engine.problem import Problem
from lvmodels.engine.quadrature.quadrature import Quadrature
from lvmodels.engine.quadrature.sweep import Sweep
from lvmodels.engine.quadrature.tree import Branch


class Moments(NamedTuple):
    """For a level's units, over the dimensions of that level and those above; the rest are 0."""

    mean: Floats  # (units, dimensions)
    cov: Floats  # (units, dimensions, dimensions)


def posterior_moments(problem: Problem, values: Floats) -> list[Moments]:
    """The moments at each level, refined for each cluster until a finer rule agrees."""
    prepared = prepare(problem, merge_clusters=len(problem.levels) == 1)
    problem = prepared.problem
    coefficients = coefficients_at(problem, values)
    rule = Integrators(problem, remember=True).general()
    dimension_levels = problem.structure.dimension_levels
    moments = [
        Moments(
            np.zeros((level.size, len(dimension_levels))),
            np.tile(np.diag(1.0 * (dimension_levels <= depth)), (level.size, 1, 1)),
        )
        for depth, level in enumerate(problem.levels)
    ]
    _update(moments, rule, coefficients)
    gaussian = all(section.family.name == "gaussian" for section in problem.sections)
    # In posterior SDs. The finer rule's results are kept, and their error is far smaller.
    tolerance = 0.05 if rule.dimensions > 3 else 0.005
    unsettled = np.full(problem.levels[0].size, not (gaussian and rule.adaptive))
    while unsettled.any() and (finer := rule.finer(unsettled)):
        rule = finer
        unsettled = _update(moments, rule.only(unsettled), coefficients) > tolerance
    top = moments[0]
    return [Moments(top.mean[prepared.cluster], top.cov[prepared.cluster]), *moments[1:]]


def _update(moments: list[Moments], rule: Quadrature, coefficients: Floats) -> Floats:
    """Overwrite the moments of the rule's clusters; return each cluster's largest change."""
    problem = rule.problem

    def overwrite(sweep: Sweep) -> list[Floats]:
        changes = []
        for level, (mean, cov) in enumerate(moments):
            units = sweep.block.tiers[level].units
            dimensions, own_mean, own_cov = _level_moments(sweep, level)
            rows, square = (units[:, None], dimensions), np.ix_(units, dimensions, dimensions)
            variance = np.diagonal(own_cov, axis1=1, axis2=2)
            old_variance = cov[units[:, None], dimensions, dimensions]
            change = np.abs(mean[rows] - own_mean) + np.abs(
                np.sqrt(old_variance) - np.sqrt(variance)
            )
            mean[rows], cov[square] = own_mean, own_cov
            change = (change / np.sqrt(variance + 1e-4)).max(axis=1, initial=0)
            changes.append(np.stack([problem.ancestors(units, level, 0), change]))
        return changes

    largest = np.zeros(problem.levels[0].size)
    for changes in rule.map_sweeps(coefficients, 0, overwrite):
        for clusters, change in changes:
            np.maximum.at(largest, clusters.astype(int), change)
    return largest


def _level_moments(sweep: Sweep, level: int) -> tuple[Floats, Floats, Floats]:
    """The dimensions in the tree down to a level, with their moments for that level's units.

    The covariance is the sum over branches of the covariance given the branches above.
    """
    block, units = sweep.block, sweep.block.size(level)
    posterior = sweep.posterior(np.ones(1))
    dimensions = np.concatenate([b.own for b in sweep.tree.branches if b.level <= level])
    cov = np.zeros((units, len(dimensions), len(dimensions)))

    def mean_given_outer(branch: Branch, start: int) -> Floats:
        def mine(array: Floats) -> Floats:
            array = block.hand_down(array, branch.level, level)
            return np.broadcast_to(array, (*array.shape[:-1], units))

        parts = [mine(sweep.nodes[branch.number].u[branch.outer :])]
        for child in branch.children:
            if child.level <= level:
                parts.append(mean_given_outer(child, start + sum(map(len, parts))))
        conditional = mine(sweep.conditional[branch.number])
        at_nodes = np.concatenate(parts).reshape(sum(map(len, parts)), *conditional.shape)
        mean = np.einsum("doqu,oqu->dou", at_nodes, conditional)
        weight = mine(posterior[branch.number])
        centred = (at_nodes - mean[:, :, None]).reshape(len(mean), *weight.shape)
        span = slice(start, start + len(mean))
        cov[:, span, span] += np.einsum("dqu,equ->ude", centred * weight, centred)
        return mean

    return dimensions, mean_given_outer(sweep.tree.branches[0], 0)[:, 0].T, cov
