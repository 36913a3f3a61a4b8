"""Which rule each branch gets, for a named method or at a grade of the automatic one."""

from dataclasses import dataclass

from lvmodels.engine.quadrature import rules
from lvmodels.engine.quadrature.tree import Branch, Tree

#: Points for each dimension at successive grades.
POINTS = (3, 5, 7, 9, 11, 15, 21, 31, 45, 67, 101, 151, 227, 341, 511)
# A unit that holds many inner units has a nearly normal posterior.
_CROWDED_POINTS = (3, 4, 5, 6, 7, 9, 11, 15, 21, 31, 45, 67, 101, 151, 227)
#: With more dimensions than this in one branch, quasi-random nodes replace the product rule.
MOST_PRODUCT_DIMENSIONS = 3
_FEWEST_DRAWS = 32


@dataclass(frozen=True)
class Scheme:
    """``size`` is the grade for ``"auto"``, draws for ``"qmc"``, else points for each dimension."""

    method: str
    size: int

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
        if self.method != "auto":
            return self.size
        return (_CROWDED_POINTS if branch.crowded else POINTS)[self.size]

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


def describe(tree: Tree, coarsest: Scheme, finest: Scheme, adaptive: bool) -> str:
    def span(low: int | None, high: int | None) -> str:
        return f"{low:,}" if low == high else f"{low:,} to {high:,}"

    normal = [branch for branch in tree.branches if len(branch.own) and not branch.discrete]
    parts = []
    if drawn := [branch for branch in normal if finest.draws(branch)]:
        draws = span(coarsest.draws(drawn[0]), finest.draws(drawn[0]))
        parts.append(f"{'adaptive ' * adaptive}quasi-Monte Carlo, {draws} draws")
    if len(drawn) < len(normal):
        kind = "adaptive quadrature" if adaptive else "quadrature"
        if finest.method != "auto":
            kind = kind.replace("quadrature", "Gauss-Hermite")
        points = [scheme.points(branch) for scheme in (coarsest, finest) for branch in normal]
        parts.append(f"{kind}, {span(min(points), max(points))} points")
    if any(branch.discrete for branch in tree.branches):
        parts.append("exact sum over classes")
    return "; ".join(parts) or "none needed"
