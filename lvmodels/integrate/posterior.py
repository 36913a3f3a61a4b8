"""The posterior of the latent variables: its modes and its moments."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Problem, Section
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.grid.integrator import shared_grid
from lvmodels.integrate.integrator import CHEAP_WORK, Integrator
from lvmodels.integrate.quadrature.integrator import Quadrature
from lvmodels.integrate.quadrature.modes import Normal
from lvmodels.integrate.quadrature.plan import Plan
from lvmodels.integrate.quadrature.sweep import Sweep
from lvmodels.integrate.quadrature.tree import Branch
from lvmodels.integrate.unique import reduction


class Moments(NamedTuple):
    """For a level's units, over the dimensions of that level and those above; the rest are 0."""

    mean: Floats  # (units, dimensions)
    cov: Floats  # (units, dimensions, dimensions)


Function = Callable[[Sequence[Floats], Floats, Floats | None], Floats]


class Target(NamedTuple):
    """Observations, in units of the innermost level, and a function of them to average."""

    section: Section
    function: Function  # of the predictors, y and trials; its first axis holds the outputs
    outputs: int
    floor: float  # below this size, the error allowed is absolute
    linear: bool = False  # in the dimensions, so that their means serve
    reads_response: bool = False
    canonical_mean: bool = False  # the function is the mean, under a count's canonical link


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


# In posterior SDs. The finer rule's results are kept, and their error is far smaller.
_TOLERANCE = 0.005
_STRICT = 1e-4  # while rules cost little
# If more than this share of clusters fail a comparison, the rest must pass by this margin.
_MANY, _MARGIN = 0.05, 10


def posterior_moments(
    problem: Problem, values: Floats, unwanted: Bools | None = None
) -> list[Moments]:
    """The moments at each level, refined for each cluster until a finer rule agrees.

    The entries of ``unwanted`` dimensions may be left at their prior, where that saves work.
    """
    if has_normal_posterior(problem) and len(problem.structure.variables):
        return posterior_modes(problem, values)
    prepared = prepare(problem, merge_clusters=len(problem.levels) == 1)
    problem = prepared.problem
    top, *inner = _on_grid(problem, values) or _adaptively(problem, values, unwanted)
    return [Moments(top.mean[prepared.cluster], top.cov[prepared.cluster]), *inner]


def still_moving(change: Floats, tolerance: float) -> Bools:
    """The clusters to refine. Rules that are too coarse for many agree for some by chance."""
    return change > tolerance / (_MARGIN if np.mean(change > tolerance) > _MANY else 1)


def _tolerance(rule: Integrator) -> float:
    return float(np.clip(_STRICT * rule.work / CHEAP_WORK, _STRICT, _TOLERANCE))


def _on_grid(problem: Problem, values: Floats) -> list[Moments] | None:
    """None if the shared grid does not suit the problem, or cannot be made fine enough."""
    rule, coarse = shared_grid(problem), None
    if rule is None:
        return None
    coefficients = coefficients_at(problem, values, on_factors=True)
    while rule:
        fine = rule.moments(coefficients)
        if coarse and fine:
            change = _change(Moments(*coarse), Moments(*fine))
            tolerance = _tolerance(rule)
            # One grid serves every cluster, and the few most extreme should not set its cost.
            if np.quantile(change, 0.99) <= tolerance and change.max() <= 4 * tolerance:
                return [Moments(*fine)]
        rule, coarse = rule.finer(), fine
    return None


def _change(old: Moments, new: Moments) -> Floats:
    """For each unit, the largest change in a mean and its SD, in SDs."""
    old_sd, sd = (np.sqrt(np.diagonal(each.cov, axis1=1, axis2=2)) for each in (old, new))
    change = np.abs(old.mean - new.mean) + np.abs(old_sd - sd)
    return (change / np.sqrt(sd**2 + 1e-4)).max(axis=1, initial=0)


def _adaptively(problem: Problem, values: Floats, unwanted: Bools | None = None) -> list[Moments]:
    coefficients, integrators = coefficients_at(problem, values), Integrators(problem, True)
    reduced = None if unwanted is None else reduction(problem)
    if reduced and unwanted is not None and all(unwanted[e.dimension] for e in reduced.effects):
        coefficients = reduced.apply(coefficients)[0]
        integrators = Integrators(reduced.problem, True, reduced.live)
    rule = integrators.general()
    moments = standard_moments(problem)
    _update(moments, rule, coefficients)
    tolerance = 10 * _TOLERANCE if rule.dimensions > 3 else _STRICT
    unsettled = np.full(problem.clusters.size, True)
    while unsettled.any() and (finer := rule.finer(unsettled)):
        rule, refined = finer, finer.only(unsettled)
        tolerance = max(tolerance, _tolerance(refined))
        change = _update(moments, refined, coefficients)
        unsettled = change > tolerance if rule.dimensions > 3 else still_moving(change, tolerance)
    return moments


def _update(moments: list[Moments], rule: Quadrature, coefficients: Floats) -> Floats:
    """Overwrite the moments of the rule's clusters; return each cluster's largest change."""
    problem = rule.problem

    def overwrite(sweep: Sweep) -> list[Floats]:
        changes = []
        for level, (mean, cov) in enumerate(moments):
            units = sweep.block.tiers[level].units
            dimensions, own_mean, own_cov = _level_moments(sweep, level)
            rows, square = (units[:, None], dimensions), np.ix_(units, dimensions, dimensions)
            change = _change(Moments(mean[rows], cov[square]), Moments(own_mean, own_cov))
            mean[rows], cov[square] = own_mean, own_cov
            changes.append(np.stack([problem.ancestors(units, level, 0), change]))
        return changes

    largest = np.zeros(problem.clusters.size)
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
