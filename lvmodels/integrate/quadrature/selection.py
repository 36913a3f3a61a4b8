"""The quadrature rule to start with, or the one that was named."""

from functools import cached_property

from lvmodels.arrays import Bools
from lvmodels.core.problem import Problem
from lvmodels.integrate.integrator import FREE_WORK, MODEST_WORK
from lvmodels.integrate.quadrature.adaptive import Laplace, MovingNodes
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.integrator import MOST_NODES, MOST_WORK, Quadrature
from lvmodels.integrate.quadrature.schemes import MOST_PRODUCT_DIMENSIONS, POINTS, Scheme

_DEFAULT_POINTS = {"adaptive": 7, "hermite": 20, "laplace": 1, "qmc": 1024}
# By default, for one level and for nested levels together
_FEWEST_DRAWS, _MOST_JOINT_DRAWS = 8, 4096


class QuadratureRules:
    """The rules for one problem, which share its arrangement.

    With ``remember`` they start each search for modes from the last, as suits a fit. ``live`` is
    for a problem whose coefficients are not those of `Problem.live`.
    """

    def __init__(self, problem: Problem, remember: bool, live: list[Bools] | None = None) -> None:
        self.problem, self._remember, self._live = problem, remember, live

    def automatic(self) -> Quadrature:
        """The coarsest automatic rule that is worth trying."""
        arranged = self._arranged
        # With few clusters a product rule is affordable in more dimensions, and far more exact.
        seven_points = Quadrature.uniform(arranged, "adaptive", 7)
        if arranged.tree.dimensions > MOST_PRODUCT_DIMENSIONS and seven_points.work > MODEST_WORK:
            arranged = self._joined
        # Nodes that cannot follow the posterior need to be many.
        grade = 0 if arranged.centred else POINTS.index(15)
        rule = _checked(Quadrature.uniform(arranged, "auto", grade, self._remember))
        while (finer := rule.finer()) and grade < POINTS.index(15):
            # Three points are a poor guide, and worth it only where five cost far more.
            poor = grade == 0 and finer.work < max(MODEST_WORK / 2, 3 * rule.work)
            if finer.work > FREE_WORK and not poor:
                break
            rule, grade = finer, grade + 1
        return rule

    def named(self, method: str, points: int | None) -> Quadrature:
        size = points or _DEFAULT_POINTS[method]
        if method == "qmc" and not points:
            size = self._default_draws()
        adaptive = method in ("adaptive", "laplace")
        is_laplace = adaptive and size == 1
        arranged = self._joined if method == "qmc" or is_laplace else self._arranged
        if adaptive and arranged.tree.dimensions and not arranged.adaptable:
            raise ValueError(
                f"integration={method!r} needs a joint posterior mode, and a model with both "
                "discrete and normal latent variables has none. Use 'auto' or 'hermite'."
            )
        kind = Quadrature
        if adaptive and arranged.adaptable:
            kind = Laplace if is_laplace else MovingNodes
        return _checked(kind.uniform(arranged, method, size, self._remember))

    def _default_draws(self) -> int:
        """Nested levels multiply their draws, so each gets fewer."""
        draws, tree = _DEFAULT_POINTS["qmc"], self._joined.tree
        while draws > _FEWEST_DRAWS and max(Scheme("qmc", draws).nodes(tree)) > _MOST_JOINT_DRAWS:
            draws //= 2
        return draws

    @cached_property
    def _arranged(self) -> ArrangedProblem:
        return ArrangedProblem(self.problem, self._live)

    @cached_property
    def _joined(self) -> ArrangedProblem:
        """Quasi-random nodes take a level's dimensions together, not one within another."""
        return ArrangedProblem(self.problem, self._live, "forks")


def _checked(rule: Quadrature) -> Quadrature:
    if rule.affordable:
        return rule
    if rule.most_nodes > MOST_NODES:
        need = f"{rule.most_nodes:.3g} nodes for each unit; the limit is {MOST_NODES:,}"
    else:
        need = f"{rule.work:.3g} evaluations for each step; the limit is {MOST_WORK:.3g}"
    remedy = "Use fewer points, or integration='auto'" + " or 'qmc'" * (rule.method != "qmc") + "."
    if rule.method == "auto":
        remedy = "Use fewer latent variables, or integration='laplace'."
    raise ValueError(
        f"integration={rule.method!r} ({rule.description}, in {rule.dimensions} dimensions) "
        f"needs {need}. {remedy}"
    )
