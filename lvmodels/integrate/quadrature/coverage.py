"""Posteriors that need not be log-concave, as under guessing or inflation.

Such a posterior can have a second mode, or a long shoulder, many of its first mode's SDs away. No
coarse rule reaches that far, so two of them may agree and both be wrong. A *probe* therefore takes
the density at nodes as far apart as the prior is wide. What it finds beyond a rule's reach counts
as that rule's error, so refinement goes on. Posterior draws take wider candidates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.integrate.quadrature.blocks import Block
from lvmodels.integrate.quadrature.modes import NormalApproximation
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.schemes import place_nodes
from lvmodels.integrate.quadrature.sweep import Sweep
from lvmodels.integrate.quadrature.tree import Branch, ItemSet, Tree
from lvmodels.normal_rules import Rule, classes

Normals = Sequence[NormalApproximation | None]

# In prior SDs from the mode. A second mode with a fifth of the prior's SD still shows.
_SPACING = 1.1
_OFFSETS = _SPACING * np.arange(-4, 5)
# With more nodes on a path than this, a branch is probed along its axes alone; or not at all.
_MOST_NODES = 1_000
# A tail as heavy as that of a normal this many times wider shows in the difference of two rules.
_SLACK = 1.5
# A wide proposal has within this many SDs all but the log-densities this far below the highest.
_COVERED_SDS, _NEGLIGIBLE_DROP = 2.0, 8.0


class _Probed(NamedTuple):
    branch: Branch
    normal: NormalApproximation
    distance: Floats  # (own, nodes, units): from the mode, in the normal's SDs
    drop: Floats  # (nodes, units): of the log-density, from the highest

    @property
    def unexplained(self) -> Bools:
        """Where the density is too high for a tail at that distance."""
        return self.distance > (_SLACK * np.sqrt(1 + 2 * self.drop))


def share_beyond(
    tree: Tree,
    block: Block,
    matrices: dict[ItemSet, Floats],
    normals: Normals,
    rules: Sequence[Rule],
    dtype: type = float,
) -> Floats:
    """For each cluster, about how much of its likelihood lies where these rules have no node."""
    shares = np.zeros(block.size(0))
    for found in _probe(tree, block, matrices, normals, dtype):
        reach = np.abs(rules[found.branch.number].z).max()
        missed = (found.unexplained & (found.distance > reach)).any(axis=0)
        cell = np.prod(_SPACING / np.sqrt(2 * np.pi) / np.diagonal(found.normal.factor), axis=1)
        share = np.fmin(cell * np.where(missed, np.exp(-found.drop), 0).sum(axis=0), 1)
        shares += block.sum_up(share, found.branch.level, 0)
    return shares


def widenings(
    tree: Tree, block: Block, matrices: dict[ItemSet, Floats], normals: Normals
) -> dict[Branch, Floats]:
    """(own, units): how much wider the normals must be to cover the posteriors, if any must."""
    scales = {}
    for found in () if tree.log_concave else _probe(tree, block, matrices, normals):
        if (far := found.unexplained & (found.drop < _NEGLIGIBLE_DROP)).any():
            scales[found.branch] = np.max(found.distance / _COVERED_SDS, 1, where=far, initial=1)
    return scales


def _probe(
    tree: Tree, block: Block, matrices: dict[ItemSet, Floats], normals: Normals, dtype: type = float
) -> Iterator[_Probed]:
    if (rules := _rules(tree)) is None:
        return
    unit = [one and replace(one, factor=np.eye(len(one.mode))[:, :, None]) for one in normals]
    arrays = NodeArrays(False, dtype)
    nodes = place_nodes(tree, block, rules, unit, [None] * len(unit), arrays)
    posteriors = Sweep(tree, block, matrices, nodes, arrays, 0).posterior(np.ones(1))
    for branch, normal, (z, _), own in zip(tree.branches, normals, rules, posteriors, strict=True):
        if normal is not None and z.any():
            density = own.reshape(-1, z.shape[1], own.shape[1]).sum(axis=0)
            standard: list[Floats] = []
            for row, offset in zip(normal.factor, z, strict=True):
                earlier = sum(entry * known for entry, known in zip(row, standard, strict=False))
                standard.append((offset[:, None] - earlier) / row[len(standard)])
            with np.errstate(divide="ignore", over="ignore"):
                drop = np.log(density.max(axis=0) / density)
            yield _Probed(branch, normal, np.abs(standard), drop)


def _rules(tree: Tree) -> list[Rule] | None:
    """A populous branch stays at its mode, since its posterior is nearly normal."""
    for on_axes in (False, True):
        rules, counts = list[Rule](), list[int]()
        for branch in tree.branches:
            size = len(branch.own)
            if branch.discrete:
                rules.append(classes(size))
            else:
                rules.append(_trapezoid(size, 0 if branch.populous else 1 if on_axes else size))
            above = counts[branch.parent.number] if branch.parent else 1
            counts.append(above * len(rules[-1].log_weight))
        if max(counts) <= _MOST_NODES:
            return rules
    return None


@cache
def _trapezoid(dimensions: int, most_moved: int) -> Rule:
    """The trapezoid rule's nodes that are off the mode in so many dimensions at most."""
    z = np.zeros((0, 1))
    for _ in range(dimensions):
        z = np.vstack([z.repeat(len(_OFFSETS), axis=1), np.tile(_OFFSETS, z.shape[1])])
        # No more is needed to show that a product rule is too large.
        z = z[:, np.count_nonzero(z, axis=0) <= most_moved][:, : _MOST_NODES + 1]
    return Rule(z, -0.5 * np.square(z).sum(axis=0))
