"""Placing a rule's nodes for each unit."""

from collections.abc import Sequence

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.quadrature.blocks import Block
from lvmodels.engine.quadrature.layout import Layout
from lvmodels.engine.quadrature.modes import Normal
from lvmodels.engine.quadrature.rules import Rule
from lvmodels.engine.quadrature.sweep import Nodes
from lvmodels.engine.quadrature.tree import Tree


def place_nodes(
    tree: Tree,
    block: Block,
    rules: Sequence[Rule],
    normals: Sequence[Normal | None],
    rotations: Sequence[Floats | None],
    layout: Layout,
) -> list[Nodes]:
    """Each branch's rule, moved to its normal approximation, or as it stands where that is None.

    A rotation, (own, own, units), turns the rule before it is moved.
    """
    placed: list[Nodes] = []
    for branch, rule, normal, turn in zip(tree.branches, rules, normals, rotations, strict=True):
        units, outer = block.size(branch.level), branch.outer
        above = np.ones((1, 1, 1), layout.dtype)
        if parent := branch.parent:
            above = block.hand_down(placed[parent.number].u, parent.level, branch.level)
        shape = (above.shape[1], len(rule.log_weight), units)
        u = layout.empty(1 + len(branch.path), shape[0] * shape[1], units)
        split = u.reshape(len(u), *shape)
        split[:outer] = above[:, :, None]
        if normal is None:
            split[outer:] = rule.z[:, None, :, None]
            placed.append(Nodes(u, np.tile(rule.log_weight, shape[0])[:, None]))
            continue
        factor = normal.factor if turn is None else np.einsum("abu,bcu->acu", normal.factor, turn)
        centre = np.einsum("dsu,squ->dqu", layout.cast(normal.centre), above)
        spread = _spread(layout.cast(factor), layout.cast(rule.z), layout)
        np.add(centre[:, :, None], spread[:, None], out=split[outer:])
        log_weight = layout.empty(*u.shape[1:])
        np.einsum("dqu,dqu->qu", u[outer:], u[outer:], out=log_weight)
        log_weight *= -0.5
        log_weight += layout.cast(np.log(np.diagonal(normal.factor)).sum(axis=1))
        own = rule.log_weight + 0.5 * np.square(rule.z).sum(axis=0)
        log_weight += layout.cast(np.tile(own, shape[0])[:, None])
        placed.append(Nodes(u, log_weight))
    return placed


def _spread(factor: Floats, z: Floats, layout: Layout) -> Floats:
    if len(z) == 1:
        return np.multiply(factor, z[:, :, None], out=layout.empty(1, z.shape[1], factor.shape[2]))
    if layout.nodes_last:
        return (np.ascontiguousarray(factor.swapaxes(1, 2)) @ z).swapaxes(1, 2)
    return z.T @ np.ascontiguousarray(factor)
