"""Which rule each branch gets, and where its nodes lie for each unit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lvmodels import normal_rules as rules
from lvmodels.arrays import Floats
from lvmodels.integrate.quadrature.blocks import Block
from lvmodels.integrate.quadrature.modes import NormalApproximation
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.sweep import Nodes
from lvmodels.integrate.quadrature.tree import Branch, Tree
from lvmodels.normal_rules import Rule

#: Points for each dimension at successive grades.
POINTS = (3, 5, 7, 9, 11, 15, 21, 31, 45, 67, 101, 151, 227, 341, 511)
#: Further grades for one dimension, which resolve the step that an SD of 100 makes of a response.
POINTS_ON_A_LINE = (*POINTS, 1023, 2047, 4095)
# A unit that holds many inner units has a nearly normal posterior.
_CROWDED_POINTS = (3, 4, 5, 6, 7, 9, 11, 15, 21, 31, 45, 67, 101, 151, 227)
# With very many, few points serve while the inner rules are refined. Neighbouring grades still
# differ, so that a comparison of two sees this rule's error too.
_POPULOUS_POINTS = (3, 4, 3, 5, 4, 5, 7, 9, 11, 15, 21, 31, 45, 67, 101)
#: With more dimensions than this in one branch, quasi-random nodes replace the product rule.
MOST_PRODUCT_DIMENSIONS = 3
# Fewer quasi-random nodes than this cannot even out their directions.
_FEWEST_DRAWS = 32


@dataclass(frozen=True)
class Scheme:
    """``size`` is the grade for ``"auto"``, draws for ``"qmc"``, else points for each dimension.

    If ``held``, populous branches get one node, which leaves the error of the inner rules to see.
    """

    method: str
    size: int
    held: bool = False

    def draws(self, branch: Branch) -> int | None:
        """The number of quasi-random nodes, if the branch takes those."""
        if branch.discrete or not len(branch.own):
            return None
        if self.method == "qmc":
            return self.size
        if self.method == "auto" and len(branch.own) > MOST_PRODUCT_DIMENSIONS:
            return max(_FEWEST_DRAWS, 1 << (4 * len(branch.own)).bit_length()) << self.size
        return None

    def points(self, branch: Branch) -> int:
        if self.held and branch.populous:
            return 1
        if self.method != "auto":
            return self.size
        if not branch.crowded:
            return POINTS_ON_A_LINE[self.size]
        return (_POPULOUS_POINTS if branch.populous else _CROWDED_POINTS)[self.size]

    def rule(self, branch: Branch) -> rules.Rule:
        if branch.discrete:
            return rules.classes(len(branch.own))
        if draws := self.draws(branch):
            return rules.quasi_random(len(branch.own), draws)
        product = rules.graded if self.method == "auto" else rules.gauss_hermite
        return product(len(branch.own), self.points(branch))

    def nodes(self, tree: Tree) -> list[float]:
        """At most how many nodes each branch has, counting those above it. It builds no rule."""
        counts: list[float] = []
        for branch in tree.branches:
            own = (
                len(branch.own)
                if branch.discrete
                else float(self.points(branch)) ** len(branch.own)
            )
            above = counts[branch.parent.number] if branch.parent else 1
            counts.append(above * (self.draws(branch) or own))
        return counts

    def description(self, tree: Tree, adaptive: bool) -> str:
        normal = [branch for branch in tree.branches if len(branch.own) and not branch.discrete]
        parts = []
        if drawn := [branch for branch in normal if self.draws(branch)]:
            draws = self.draws(drawn[0])
            parts.append(f"{'adaptive ' * adaptive}quasi-Monte Carlo, {draws:,} draws")
        if len(drawn) < len(normal):
            kind = "quadrature" if self.method == "auto" else "Gauss-Hermite"
            low, high = min(map(self.points, normal)), max(map(self.points, normal))
            points = f"{low:,}" if low == high else f"{low:,} to {high:,}"
            parts.append(f"{'adaptive ' * adaptive}{kind}, {points} points")
        if any(branch.discrete for branch in tree.branches):
            parts.append("exact sum over classes")
        return "; ".join(parts) or "none needed"


def place_nodes(
    tree: Tree,
    block: Block,
    rules: Sequence[Rule],
    normals: Sequence[NormalApproximation | None],
    rotations: Sequence[Floats | None],
    arrays: NodeArrays,
) -> list[Nodes]:
    """Each branch's rule, moved to its normal approximation, or as it stands where that is None.

    A node ``z`` goes to ``u = centre @ [1, *u[outer]] + factor @ z``, and its weight is multiplied
    by ``det(factor) * exp((z'z - u'u) / 2)``. A rotation, (own, own, units), turns the rule first.
    """
    placed: list[Nodes] = []
    for branch, rule, normal, turn in zip(tree.branches, rules, normals, rotations, strict=True):
        units, outer = block.size(branch.level), branch.outer
        above = np.ones((1, 1, 1), arrays.dtype)
        if parent := branch.parent:
            above = block.broadcast_down(placed[parent.number].u, parent.level, branch.level)
        shape = (above.shape[1], len(rule.log_weight), units)
        u = arrays.empty(1 + len(branch.path), shape[0] * shape[1], units)
        split = u.reshape(len(u), *shape)
        split[:outer] = above[:, :, None]
        if normal is None:
            split[outer:] = rule.z[:, None, :, None]
            placed.append(Nodes(u, np.tile(rule.log_weight, shape[0])[:, None]))
            continue
        factor = normal.factor if turn is None else np.einsum("abu,bcu->acu", normal.factor, turn)
        centre = np.einsum("dsu,squ->dqu", arrays.cast(normal.centre), above)
        spread = _spread(arrays.cast(factor), arrays.cast(rule.z), arrays)
        np.add(centre[:, :, None], spread[:, None], out=split[outer:])
        log_weight = arrays.empty(*u.shape[1:])
        np.einsum("dqu,dqu->qu", u[outer:], u[outer:], out=log_weight)
        log_weight *= -0.5
        log_weight += arrays.cast(np.log(np.diagonal(normal.factor)).sum(axis=1))
        own = rule.log_weight + 0.5 * np.square(rule.z).sum(axis=0)
        log_weight += arrays.cast(np.tile(own, shape[0])[:, None])
        placed.append(Nodes(u, log_weight))
    return placed


def _spread(factor: Floats, z: Floats, arrays: NodeArrays) -> Floats:
    if arrays.nodes_last:
        return (np.ascontiguousarray(factor.swapaxes(1, 2)) @ z).swapaxes(1, 2)
    return z.T @ np.ascontiguousarray(factor)
