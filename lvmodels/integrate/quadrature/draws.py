"""Independent draws from each cluster's posterior, from the outermost level inwards.

Given the draws above it, and with the levels below it integrated out, a branch has a density that
a sweep evaluates at many candidates at once. Each draw is the end of its own independence
Metropolis chain through such candidates. Their tails are heavier than the posterior's, so the
chain forgets its start at a geometric rate. Classes, and a posterior that is exactly normal, are
drawn directly. So are many draws of a lone dimension, from a table of its density.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Problem
from lvmodels.integrate.posterior import has_normal_posterior, prior_draws
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.blocks import Block
from lvmodels.integrate.quadrature.coverage import widenings
from lvmodels.integrate.quadrature.modes import NormalApproximation
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.placement import Placement, dimensions_to_shift
from lvmodels.integrate.quadrature.schemes import POINTS, Scheme
from lvmodels.integrate.quadrature.sweep import Nodes, Sweep
from lvmodels.integrate.quadrature.tree import Branch, ItemSet, Tree
from lvmodels.parallel import map_blocks

_TAIL_FREEDOM = 4  # of the t distribution that proposes
# In SDs. The chain corrects a proposal that is off centre, and one step finds a normal's mode.
_MODE_TOLERANCE = 1e-3
_CANDIDATES = 20
_CANDIDATES_PER_DIMENSION = 4
_WIDER_CHAINS = 3  # times as many, where they have to pass between modes
# Beside a discrete level there is no mode to centre on, and candidates come from the prior.
_BLIND_CANDIDATES = 500
# A table has cells of this width in t, where sinh(t) is the distance from the mode in SDs. They
# reach 45 SDs, and add under 0.1% to the variance. With fewer draws, chains are the quicker.
_CELL, _TABLE_REACH, _LEAST_TABLED = 0.03, 4.5, 16
_MOST_INNER_NODES = 50  # for each candidate
# A job's draws, and the numbers in its arrays: few enough for the cache.
_DRAWS_AT_ONCE = 64
_JOB_LOAD = 1_000_000
# A large cluster gets fewer draws at once, to stay under this.
_LARGEST_LOAD = 8_000_000


def posterior_draws(
    problem: Problem, coefficients: Floats, level: int, count: int, rng: np.random.Generator
) -> Floats:
    """`Posterior.draws`, for a prepared problem."""
    arranged = ArrangedProblem(problem, split="levels")
    tree, matrices = arranged.tree, arranged.tree.matrices(coefficients)
    normals = arranged.modes(matrices, _MODE_TOLERANCE) if arranged.adaptable else None
    exact = normals is not None and has_normal_posterior(problem)
    scheme = _inner_scheme(arranged)
    if normals and not exact:
        rules, unturned = list(map(scheme.rule, tree.branches)), [None] * len(tree.branches)
        for block, own, load in zip(arranged.blocks, normals, arranged.loads, strict=True):
            shifted = dimensions_to_shift(tree, own)
            parts = int(np.ceil((scheme.nodes(tree) @ load).sum() / _JOB_LOAD))
            placed = Placement(tree, block, matrices, rules, own, unturned, shifted)
            marginal = placed.at_marginal_modes(_MODE_TOLERANCE, False, parts, {}).normals
            own[:] = filter(None, marginal)
    arrays = NodeArrays(False, np.float32 if arranged.suits_single_precision else np.float64)
    loads = [_loads(arranged, n, None if exact else scheme) for n in range(len(arranged.blocks))]
    largest = max(load.max() for load in loads)
    at_once = int(np.clip(_LARGEST_LOAD // largest, 1, min(count, _DRAWS_AT_ONCE)))
    root, *inner = tree.branches
    lone = bool(normals) and not inner and len(root.own) == 1 and not root.discrete
    tabled = lone and at_once >= _LEAST_TABLED
    jobs = [
        (number, clusters, slice(first, min(first + at_once, count)))
        for number, first in product(range(len(arranged.blocks)), range(0, count, at_once))
        for clusters in _divide(at_once * loads[number])
    ]
    seeds = np.random.SeedSequence(rng.integers(2**63)).spawn(len(jobs))
    draws = prior_draws(problem, level, count, rng)

    def run(job: int) -> None:
        number, clusters, span = jobs[job]
        block, places = arranged.blocks[number].take(clusters)
        own_normals = [
            normals[number][b.number].select(places[b.level]) if normals else None
            for b in tree.branches
        ]
        wider = widenings(tree, block, matrices, own_normals) if normals else {}
        generators = list(map(np.random.default_rng, seeds[job].spawn(len(tree.branches))))
        sampler = _Sampler(tree, block, matrices, own_normals, wider, scheme, arrays, generators)
        units = block.levels[level].units
        draw = sampler.draw_normal if exact else sampler.draw_tabled if tabled else sampler.draw
        for branch, u in draw(level, span.stop - span.start).items():
            own = block.broadcast_down(u[branch.outer :], branch.level, level)
            draws[span, units[:, None], branch.own] = own.transpose(1, 2, 0)

    list(map_blocks(run, range(len(jobs))))
    return draws


@dataclass
class _Sampler:
    tree: Tree
    block: Block
    matrices: dict[ItemSet, Floats]
    normals: Sequence[NormalApproximation | None]
    wider: dict[Branch, Floats]  # see `widenings`; half of the candidates are so much wider
    scheme: Scheme  # for the levels below the one being drawn
    arrays: NodeArrays
    rngs: list[np.random.Generator]  # one for each branch, so that none disturbs another's

    def draw(self, innermost: int, count: int) -> dict[Branch, Floats]:
        """(1 + path, draws, units) for each branch down to a level."""
        drawn: dict[Branch, Floats] = {}
        waiting = self.tree.branches[:1]
        while waiting:
            nodes = self._nodes(drawn, waiting, count)
            sweep = Sweep(self.tree, self.block, self.matrices, nodes, self.arrays, 0)
            for branch in waiting:
                shape = (count, -1, self.block.size(branch.level))
                weights = sweep.conditional[branch.number].reshape(shape)
                chosen = (_choose if branch.discrete else _chain)(weights, self.rngs[branch.number])
                u = nodes[branch.number].u
                u = np.take_along_axis(u.reshape(len(u), *shape), chosen[None, :, None], axis=2)
                drawn[branch] = u[:, :, 0]
            waiting = [c for branch in waiting for c in branch.children if c.level <= innermost]
        return drawn

    def draw_normal(self, innermost: int, count: int) -> dict[Branch, Floats]:
        """`draw` for a posterior that is exactly normal."""
        drawn: dict[Branch, Floats] = {}
        for branch in self.tree.branches:
            if branch.level <= innermost:
                above = self._above(branch, drawn[branch.parent] if branch.parent else None, count)
                shape = (len(branch.own), count, 1, self.block.size(branch.level))
                z = self.rngs[branch.number].standard_normal(shape)
                drawn[branch] = self._place(branch, above, z, np.zeros(1)).u
        return drawn

    def draw_tabled(self, innermost: int, count: int) -> dict[Branch, Floats]:
        """`draw` for a lone dimension: all of a cluster's draws share one sweep of fine cells."""
        (branch,), (rng,) = self.tree.branches, self.rngs
        t = np.arange(-_TABLE_REACH, _TABLE_REACH, _CELL)[:, None]
        z, log_weight = np.sinh(t)[None, None], np.log(np.cosh(t)) - np.sinh(t) ** 2 / 2
        nodes = self._place(branch, self._above(branch, None, 1), z, log_weight)
        sweep = Sweep(self.tree, self.block, self.matrices, [nodes], self.arrays, 0)
        running = sweep.conditional[0].reshape(len(t), -1).cumsum(axis=0, dtype=float)
        # With its number added to each unit's distribution function, one search serves them all.
        units = np.arange(running.shape[1])
        ladder = (running / running[-1] + units).T.ravel()
        cell = ladder.searchsorted(units + rng.random((count, len(units)))) % len(t)
        z = np.sinh(t[cell, 0] + _CELL * rng.uniform(-0.5, 0.5, cell.shape))[None, :, None]
        return {branch: self._place(branch, self._above(branch, None, count), z, np.zeros(1)).u}

    def _above(self, branch: Branch, outer: Floats | None, count: int) -> Floats:
        if branch.parent is None or outer is None:
            return np.ones((1, count, 1))
        return self.block.broadcast_down(outer, branch.parent.level, branch.level)

    def _nodes(self, drawn: dict[Branch, Floats], waiting: list[Branch], count: int) -> list[Nodes]:
        nodes: list[Nodes] = []
        for branch in self.tree.branches:
            if branch in drawn:
                nodes.append(Nodes(drawn[branch], np.zeros((count, 1))))
                continue
            outer = nodes[branch.parent.number].u if branch.parent else None
            above = self._above(branch, outer, count)
            if branch in waiting and len(branch.own) and not branch.discrete:
                z, log_weight = self._candidates(branch, count)
            else:
                rule = self.scheme.rule(branch)
                z, log_weight = rule.z[:, None, :, None], rule.log_weight[:, None]
            nodes.append(self._place(branch, above, z, log_weight))
        return nodes

    def _candidates(self, branch: Branch, count: int) -> tuple[Floats, Floats]:
        """(own, draws, candidates, units), with log-weights against the standard normal."""
        own, rng = len(branch.own), self.rngs[branch.number]
        length = _chain_length(own, self.normals[branch.number] is not None)
        length *= _WIDER_CHAINS if branch in self.wider else 1
        z = rng.standard_normal((own, count, length, self.block.size(branch.level)))
        z *= np.sqrt(_TAIL_FREEDOM / rng.chisquare(_TAIL_FREEDOM, z.shape[1:]))

        def log_density(z: Floats) -> Floats:
            return -(_TAIL_FREEDOM + own) / 2 * np.log1p(np.square(z).sum(axis=0) / _TAIL_FREEDOM)

        if branch in self.wider:
            scale = self.wider[branch][:, None, None]
            z *= np.where(rng.random(z.shape[1:]) < 0.5, scale, 1)
            proposed = np.logaddexp(log_density(z), log_density(z / scale) - np.log(scale).sum(0))
        else:
            proposed = log_density(z)
        return z, -proposed - np.square(z).sum(axis=0) / 2

    def _place(self, branch: Branch, above: Floats, z: Floats, log_weight: Floats) -> Nodes:
        shape = (above.shape[1], z.shape[2], self.block.size(branch.level))
        u = np.empty((1 + len(branch.path), *shape), self.arrays.dtype)
        u[: branch.outer], u[branch.outer :] = above[:, :, None], z
        if normal := self.normals[branch.number]:
            own = u[branch.outer :]
            own[...] = np.einsum("deu,eoqu->doqu", normal.factor, own)
            own += np.einsum("dsu,sou->dou", normal.centre, above)[:, :, None]
            log_weight = log_weight + (np.square(z).sum(axis=0) - np.square(own).sum(axis=0)) / 2
        return Nodes(
            u.reshape(len(u), -1, shape[2]),
            np.broadcast_to(log_weight, shape).reshape(-1, shape[2]),
        )


def _choose(weights: Floats, rng: np.random.Generator) -> Ints:
    """One of each draw's (draws, choices, units) in proportion to its weight."""
    running = weights.cumsum(axis=1)
    return (running < rng.random(running[:, -1:].shape) * running[:, -1:]).sum(axis=1)


def _chain(weights: Floats, rng: np.random.Generator) -> Ints:
    """Where a Metropolis chain through each draw's candidates ends."""
    held, chosen = weights[:, 0], np.zeros(weights[:, 0].shape, dtype=int)
    for step in range(1, weights.shape[1]):
        moves = rng.random(held.shape) * held < weights[:, step]
        held, chosen[moves] = np.where(moves, weights[:, step], held), step
    return chosen


def _chain_length(dimensions: int, centred: bool) -> int:
    return _CANDIDATES + _CANDIDATES_PER_DIMENSION * dimensions if centred else _BLIND_CANDIDATES


def _inner_scheme(arranged: ArrangedProblem) -> Scheme:
    """A small rule serves, as its errors are much alike for all the candidates above it."""
    if not arranged.adaptable:
        return Scheme("auto", POINTS.index(31))
    for points in (7, 5, 3):
        scheme = Scheme("auto", POINTS.index(points))
        nodes = scheme.nodes(arranged.tree)
        if max(nodes) <= _MOST_INNER_NODES * nodes[0]:
            break
    return scheme


def _loads(arranged: ArrangedProblem, block: int, scheme: Scheme | None) -> Floats:
    """The numbers that one draw takes for each of a block's clusters; no scheme, no sweeps."""
    nodes = np.ones(len(arranged.tree.branches))
    if scheme is not None:
        root, nodes = arranged.tree.branches[0], np.array(scheme.nodes(arranged.tree), dtype=float)
        candidates = 1 if root.discrete else _chain_length(len(root.own), arranged.adaptable)
        nodes *= candidates / nodes[0]
    return nodes @ arranged.loads[block]


def _divide(load: Floats) -> list[Ints]:
    """Clusters in sets that are small enough for the cache."""
    job = np.cumsum(load) // _JOB_LOAD
    return np.split(np.arange(len(load)), np.flatnonzero(np.diff(job)) + 1)
