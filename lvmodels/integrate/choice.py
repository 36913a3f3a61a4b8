"""Choosing the integrator for a problem."""

from functools import cached_property
from typing import TYPE_CHECKING

from lvmodels.arrays import Bools, Floats
from lvmodels.core.problem import Problem
from lvmodels.integrate.gaussian.integrator import closed_form
from lvmodels.integrate.grid.classes import class_sums
from lvmodels.integrate.grid.integrator import shared_grid
from lvmodels.integrate.integrator import FREE_WORK, MODEST_WORK, Integrator

if TYPE_CHECKING:
    from lvmodels.integrate.quadrature.integrator import Quadrature
    from lvmodels.integrate.quadrature.plan import Plan
    from lvmodels.integrate.unique import Reduced

METHODS = ("auto", "adaptive", "hermite", "laplace", "qmc")
DEFAULT_POINTS = {"adaptive": 7, "hermite": 20, "laplace": 1, "qmc": 1024}
_FEWEST_DRAWS, _MOST_JOINT_DRAWS = 8, 4096


class Integrators:
    """The integrators of one prepared problem.

    With ``remember`` they start each search for modes from the last, as suits a fit.
    """

    def __init__(self, problem: Problem, remember: bool, live: list[Bools] | None = None) -> None:
        if not problem.nested:
            raise ValueError(
                "The groups are crossed, and only nested groups can be integrated out. "
                "Give the groups of one of them fixed effects instead."
            )
        self.problem, self._remember, self._live = problem, remember, live

    def first(self, convergent: bool = False) -> Integrator:
        """The automatic rule to start with: the fastest that the model's structure allows.

        If ``convergent``, it has no error that finer rules would share, however small.
        """
        if exact := closed_form(self.problem) or class_sums(self.problem):
            return exact
        grid = shared_grid(self.problem, self.general)
        return grid or (None if convergent else self._reduced()) or self.general()

    def starting(self, method: str, points: int | None) -> tuple[Integrator, Integrator]:
        """The rule to take the first steps with, and the one that was asked for."""
        wanted = self.first() if method == "auto" else self.named(method, points)
        if method not in ("auto", "laplace") and wanted.work > MODEST_WORK:
            automatic = self.first()
            if 5 * automatic.work < wanted.work:
                return automatic, wanted
        return wanted, wanted

    def finer(self, integrator: Integrator) -> Integrator | None:
        """The next automatic rule. A shared grid that can go no further hands over."""
        return integrator.finer()

    def general(self) -> "Quadrature":
        from lvmodels.integrate.quadrature.automatic import Automatic
        from lvmodels.integrate.quadrature.integrator import Quadrature
        from lvmodels.integrate.quadrature.schemes import MOST_PRODUCT_DIMENSIONS, POINTS

        plan = self._plan
        # With few clusters a product rule is affordable in more dimensions, and far more exact.
        seven_points = Quadrature.uniform(plan, "adaptive", 7)
        if plan.tree.dimensions > MOST_PRODUCT_DIMENSIONS and seven_points.work > MODEST_WORK:
            plan = self._joined_plan
        # Nodes that cannot follow the posterior need to be many.
        grade = 0 if plan.centred else POINTS.index(15)
        # A tabulated density has no third derivatives, which narrow posteriors would need.
        kind = Automatic if self._live is None else Quadrature
        rule = _checked(kind.uniform(plan, "auto", grade, self._remember))
        while (finer := rule.finer()) and grade < POINTS.index(15):
            # Three points are a poor guide, and worth it only where five cost far more.
            poor = grade == 0 and finer.work < max(MODEST_WORK / 2, 3 * rule.work)
            if finer.work > FREE_WORK and not poor:
                break
            rule, grade = finer, grade + 1
        return rule

    def named(self, method: str, points: int | None) -> Integrator:
        from lvmodels.integrate.quadrature.integrator import Quadrature
        from lvmodels.integrate.quadrature.moving_nodes import Laplace, MovingNodes

        size = points or DEFAULT_POINTS[method]
        if method == "qmc" and not points:
            size = self._default_draws()
        if method in ("adaptive", "laplace") and (exact := closed_form(self.problem)):
            return exact  # which these rules equal
        is_laplace = method in ("adaptive", "laplace") and size == 1
        plan = self._joined_plan if method == "qmc" or is_laplace else self._plan
        if method in ("adaptive", "laplace") and plan.tree.dimensions and not plan.adaptable:
            raise ValueError(
                f"integration={method!r} needs a joint posterior mode, and a model with both "
                "discrete and normal latent variables has none. Use 'auto' or 'hermite'."
            )
        kind = Quadrature
        if method in ("adaptive", "laplace") and plan.adaptable:
            kind = Laplace if is_laplace else MovingNodes
        return _checked(kind.uniform(plan, method, size, self._remember))

    def _default_draws(self) -> int:
        """Nested levels multiply their draws, so each gets fewer."""
        from lvmodels.integrate.quadrature.schemes import Scheme

        draws, tree = DEFAULT_POINTS["qmc"], self._joined_plan.tree
        while draws > _FEWEST_DRAWS and max(Scheme("qmc", draws).nodes(tree)) > _MOST_JOINT_DRAWS:
            draws //= 2
        return draws

    def _reduced(self) -> "Reduced | None":
        from lvmodels.integrate.unique import Reduced, reduction

        if not (found := reduction(self.problem)):
            return None
        return Reduced(found, Integrators(found.problem, self._remember, found.live).general())

    @cached_property
    def _plan(self) -> "Plan":
        from lvmodels.integrate.quadrature.plan import Plan

        return Plan(self.problem, self._live)

    @cached_property
    def _joined_plan(self) -> "Plan":
        """Quasi-random nodes take a level's dimensions together, not one within another."""
        from lvmodels.integrate.quadrature.plan import Plan

        return Plan(self.problem, self._live, "forks")


class posterior_of:  # noqa: N801
    """The posterior of a problem's dimensions at these values of the parameters."""

    def __init__(self, problem: Problem, values: Floats) -> None:
        self._at = problem, values

    def moments(self, unwanted=None):  # type: ignore
        from lvmodels.integrate.posterior import posterior_moments

        return posterior_moments(*self._at, unwanted)

    def modes(self):  # type: ignore
        from lvmodels.integrate.posterior import posterior_modes

        return posterior_modes(*self._at)

    def draws(self, level, count, rng):  # type: ignore
        from lvmodels.integrate.draws import posterior_draws

        return posterior_draws(*self._at, level, count, rng)

    def expectations(self, targets):  # type: ignore
        from lvmodels.predict.posterior import posterior_averages

        return posterior_averages(*self._at, targets)


def _checked(rule: "Quadrature") -> "Quadrature":
    from lvmodels.integrate.quadrature.integrator import MOST_NODES, MOST_WORK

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
