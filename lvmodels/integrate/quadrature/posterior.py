"""The posterior by adaptive quadrature, refined for each cluster until a finer rule agrees."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints, stable_order
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Predictor, Problem, Section, Terms
from lvmodels.families import family_named
from lvmodels.integrate.posterior import (
    Integrand,
    Moments,
    Posterior,
    Target,
    Tolerance,
    by_target,
    distinct,
    has_normal_posterior,
    make_integrands,
    prior_moments,
)
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.draws import posterior_draws
from lvmodels.integrate.quadrature.integrator import Quadrature
from lvmodels.integrate.quadrature.modes import NormalApproximation, highest_modes
from lvmodels.integrate.quadrature.schemes import MOST_PRODUCT_DIMENSIONS
from lvmodels.integrate.quadrature.selection import QuadratureRules
from lvmodels.integrate.quadrature.sweep import Sweep
from lvmodels.integrate.quadrature.tree import Branch
from lvmodels.integrate.refine import Measured, refine
from lvmodels.parallel import map_blocks

# Newton's method stops at a step this short, in SDs, which leaves an error of about its square.
_MODE_TOLERANCE = 1e-5
# Rules that are too coarse for many clusters agree for some by chance. So if more than this share
# fail a comparison, the rest must pass by this margin.
_MANY, _MARGIN = 0.05, 10
# In many dimensions rules converge slowly, so they get this much more room, and for expectations
# (which cost far more than moments) only so many refinements.
_SLOW_SLACK, _SLOW_REFINEMENTS = 10, 4
# A bound on the relative error that single precision leaves in a posterior mean.
_SINGLE_PRECISION_ERROR = 1e-4
# A share of the posterior that no node reaches moves its moments by about this many times itself.
_FAR_SDS = 30


class QuadraturePosterior(Posterior):
    """The general posterior of a prepared, nested problem."""

    def moments(self, unwanted: Bools | None = None) -> list[Moments]:
        if has_normal_posterior(self.problem) and self.problem.structure.variables:
            return self.modes()
        return integrate_moments(self.problem, None, self.coefficients, self.moment_tolerance)

    def modes(self) -> list[Moments]:
        arranged = ArrangedProblem(self.problem, split="levels")
        tree, matrices = arranged.tree, arranged.tree.matrices(self.coefficients)
        search = partial(highest_modes, tree, matrices=matrices, tolerance=_MODE_TOLERANCE)
        normals = list(map_blocks(search, arranged.blocks))
        return [
            _normal_moments(arranged, normals, level) for level in range(len(self.problem.levels))
        ]

    def expectations(self, targets: list[Target]) -> list[Floats]:
        problem = self.problem
        integrands = list(make_integrands(problem, self.values, targets))
        means = integrate_means(
            problem, problem.live(), self.coefficients, integrands, self.expectation_tolerance
        )
        return by_target(targets, means)

    def draws(self, level: int, count: int, rng: np.random.Generator) -> Floats:
        return posterior_draws(self.problem, self.coefficients, level, count, rng)

    @property
    def coefficients(self) -> Floats:
        return coefficients_at(self.problem, self.values)


def _refine_clusters(
    rule: Quadrature,
    update: Callable[[Quadrature], Floats],
    tolerance: Tolerance,
    most_refinements: float = np.inf,
) -> None:
    """Repeat ``update`` under finer rules, for the clusters that it still changes.

    It overwrites its results for the rule's clusters, and returns each cluster's largest change.
    """
    slow = rule.dimensions > MOST_PRODUCT_DIMENSIONS
    allowed = _SLOW_SLACK * tolerance.loose if slow else tolerance.at(rule)
    largest_size = rule.size + most_refinements

    def excess(_: Floats, change: Floats, finer: Quadrature) -> float:
        nonlocal allowed
        allowed = max(allowed, tolerance.at(finer))
        return float(np.fmax.reduce(change)) / allowed

    def unsettled(last: Measured[Quadrature, Floats]) -> Measured[Quadrature, Floats] | None:
        if last.rule.size >= largest_size:
            return None
        by_chance = not slow and np.mean(last.result > allowed) > _MANY
        moving = last.result > allowed / (_MARGIN if by_chance else 1)
        return replace(last, rule=last.rule.only(moving)) if moving.any() else None

    refine(rule, update, excess, onward=unsettled)


# ---- Moments


def integrate_moments(
    problem: Problem, live: list[Bools] | None, coefficients: Floats, tolerance: Tolerance
) -> list[Moments]:
    """The moments at each level; ``live`` is as for `QuadratureRules`."""
    moments, rule = prior_moments(problem), QuadratureRules(problem, True, live).automatic()
    _refine_clusters(rule, partial(_update_moments, moments, coefficients), tolerance)
    return moments


def _update_moments(moments: list[Moments], coefficients: Floats, rule: Quadrature) -> Floats:
    """Overwrite the moments of the rule's clusters; return each cluster's largest change."""
    problem = rule.problem

    def overwrite(sweep: Sweep) -> list[Floats]:
        changes = [np.stack(np.broadcast_arrays(sweep.block.clusters, _FAR_SDS * sweep.beyond))]
        for level, (mean, cov) in enumerate(moments):
            units = sweep.block.levels[level].units
            dimensions, own_mean, own_cov = _level_moments(sweep, level)
            rows, square = (units[:, None], dimensions), np.ix_(units, dimensions, dimensions)
            change = Moments(own_mean, own_cov).change(Moments(mean[rows], cov[square]))
            mean[rows], cov[square] = own_mean, own_cov
            changes.append(np.stack([problem.ancestors(units, level, 0), change]))
        return changes

    largest = np.zeros(problem.clusters.size)
    for changes in rule.map_sweeps(coefficients, 0, lambda s: list(map(overwrite, s.parts()))):
        for clusters, change in chain(*changes):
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
            array = block.broadcast_down(array, branch.level, level)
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


def _normal_moments(
    arranged: ArrangedProblem, normals: list[list[NormalApproximation]], level: int
) -> Moments:
    """A level's joint normal, from each branch's normal given the branches above it."""
    known = arranged.problem.structure.dimension_levels <= level
    size = arranged.problem.levels[level].size
    mode = np.zeros((size, len(known)))
    root = np.tile(np.diag(1.0 * known), (size, 1, 1))  # u = mode + root @ z
    for block, own_normals in zip(arranged.blocks, normals, strict=True):
        units = block.levels[level].units
        for branch, normal in zip(arranged.tree.branches, own_normals, strict=True):
            if branch.level > level:
                continue
            centre, slopes, factor = (
                np.moveaxis(block.broadcast_down(array, branch.level, level), -1, 0)
                for array in (normal.mode, normal.centre[:, 1:], normal.factor)
            )
            rows = slopes @ root[units[:, None], branch.path[: branch.outer - 1]]
            rows[:, :, branch.own] = factor
            mode[units[:, None], branch.own], root[units[:, None], branch.own] = centre, rows
    return Moments(mode, root @ root.swapaxes(1, 2))


# ---- Expectations


def integrate_means(
    problem: Problem,
    live: list[Bools],
    coefficients: Floats,
    integrands: list[Integrand],
    tolerance: Tolerance,
) -> list[tuple[Integrand, Floats]]:
    """Each integrand with its (outputs, observations) posterior means."""
    problem, live, coefficients = _covering(problem, list(live), coefficients, integrands)
    first = QuadratureRules(problem, True, live).automatic()
    # Rules of three and five points seldom pass, so in few dimensions they are not worth trying.
    while first.size < 3 - first.dimensions and (finer := first.finer()):
        first = finer
    first = first.rough() if tolerance.at(first) > _SINGLE_PRECISION_ERROR else first
    placed = [_PlacedIntegrand(integrand, first) for integrand in integrands]

    def average(change: Floats, sweep: Sweep) -> None:
        change[sweep.block.clusters] = _FAR_SDS * sweep.beyond
        for part in sweep.parts():
            posterior = part.posterior(np.ones(1))
            for each in placed:
                each.update(part, posterior)

    def update(rule: Quadrature) -> Floats:
        change = np.zeros(problem.clusters.size)
        before = [] if rule is first else [(each, each.mean.copy()) for each in placed]
        list(rule.map_sweeps(coefficients, 0, partial(average, change)))
        for each, old in before:
            np.fmax.at(change, each.cluster, each.integrand.target.change(old, each.mean))
        return change

    most = _SLOW_REFINEMENTS if first.dimensions > MOST_PRODUCT_DIMENSIONS else np.inf
    _refine_clusters(first, update, tolerance, most)
    return [(each.integrand, each.mean[:, each.pair]) for each in placed]


class _PlacedIntegrand:
    """An integrand at the first branch that holds its dimensions, as distinct pairs by unit."""

    def __init__(self, integrand: Integrand, rule: Quadrature) -> None:
        problem, dimensions = rule.problem, integrand.entries[1:] - 1
        self.integrand = integrand
        self.branch: Branch = next(
            branch
            for branch in rule.arranged.tree.branches
            if np.isin(dimensions, branch.path).all()
        )
        place = np.zeros(1 + len(problem.structure.dimension_levels), dtype=int)
        place[1 + self.branch.path] = 1 + np.arange(len(self.branch.path))
        self._entries, level = place[integrand.entries], self.branch.level
        unit = problem.ancestors(integrand.unit, len(problem.levels) - 1, level)
        self.pair: Ints | slice = slice(None)
        self._kind = integrand.kind
        if len(problem.levels) == 1 and problem.clusters.weight is not None:  # perhaps merged
            self.pair, example = distinct(unit * integrand.slopes.shape[2] + integrand.kind)
            unit, self._kind = unit[example], integrand.kind[example]
        self.cluster = problem.ancestors(unit, level, 0)
        self._order = stable_order(unit)
        self._counts = np.bincount(unit, minlength=problem.levels[level].size)
        self._ends = np.cumsum(self._counts)
        self.mean = np.zeros((integrand.target.outputs, len(unit)))

    def update(self, sweep: Sweep, posterior: list[Floats]) -> None:
        units = sweep.block.levels[self.branch.level].units
        counts = self._counts[units]
        place = np.repeat(np.arange(len(units)), counts)
        pairs = self._order[np.arange(len(place)) + (self._ends[units] - np.cumsum(counts))[place]]
        u, weights = sweep.nodes[self.branch.number].u[self._entries], posterior[self.branch.number]
        self.mean[:, pairs] = self.integrand.average(self._kind[pairs], u, weights, place)


def _covering(
    problem: Problem, live: list[Bools], coefficients: Floats, integrands: list[Integrand]
) -> tuple[Problem, list[Bools], Floats]:
    """The problem, live entries and coefficients, with each integrand's dimensions on a path.

    An item that nobody answered would be on none. It gets an observation that says nothing.
    """
    sections, uses = list(problem.sections), [mask.sum(axis=0) > 0 for mask in live]
    for integrand in integrands:
        if not any(own[integrand.entries[1:]].all() for own in uses):
            uses.append(np.isin(np.arange(len(uses[0])), integrand.entries))
            live.append(uses[-1][None])
            coefficients = np.append(coefficients, np.zeros(len(integrand.entries)))
            none, nothing = np.arange(0), (Predictor(0, np.ones((1, 1))),)
            terms, level = Terms(none, none, none, none, np.empty(0)), len(problem.levels) - 1
            family, unit = family_named("binomial"), integrand.unit[:1]
            sections.append(Section(family, nothing, terms, np.zeros(1), unit, level))
    return replace(problem, sections=tuple(sections)), live, coefficients
