"""Choosing the integrator for a problem, for its likelihood or its posterior.

Quadrature is imported on first use, since many models never need it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Problem
from lvmodels.core.truncation import untruncated, zero_rows
from lvmodels.integrate.gaussian.integrator import closed_form
from lvmodels.integrate.grid.classes import class_sums
from lvmodels.integrate.grid.cross_loadings import scores_at_simple_structure
from lvmodels.integrate.grid.integrator import shared_grid
from lvmodels.integrate.groups import GroupedProblem, PosteriorByGroup, SumOverGroups
from lvmodels.integrate.integrator import MODEST_WORK, Integrator
from lvmodels.integrate.posterior import (
    Moments,
    Posterior,
    Target,
    by_target,
    has_normal_posterior,
    make_integrands,
    prior_draws,
    prior_moments,
)
from lvmodels.integrate.truncated import TruncatedRows

if TYPE_CHECKING:
    from lvmodels.integrate.quadrature.selection import QuadratureRules

METHODS = ("auto", "adaptive", "hermite", "laplace", "qmc")
# The first steps towards a named rule's maximum are taken on an automatic one this much cheaper.
_WORTH_A_DETOUR = 5
_MOST_GRID_FACTORS = 3  # for the scores of cross-loadings; with more, quadrature is quicker


class Integrators:
    """The integrators of one prepared problem.

    With ``remember`` they start each search for modes from the last, as suits a fit.
    """

    def __init__(self, problem: Problem, remember: bool) -> None:
        self._given, self._remember = problem, remember
        truncated = problem.structure.truncated and not problem.structure.groups  # or each group is
        self._rows = zero_rows(problem, beside_seen=True) if truncated else None
        self.problem = self._rows.problem if self._rows else problem

    def first(self, convergent: bool = False) -> Integrator:
        """The automatic rule to start with: the fastest that the model's structure allows.

        If ``convergent``, it has no error that finer rules would share, however small.
        """
        if self.problem.structure.groups:
            return self._summed(lambda own: own.first(convergent))
        return self._served(self._specialised(convergent) or self._quadrature.automatic())

    def starting(self, method: str, points: int | None) -> tuple[Integrator, Integrator]:
        """The rule to take the first steps with, and the one that was asked for."""
        wanted = self.first() if method == "auto" else self.named(method, points)
        if method not in ("auto", "laplace") and wanted.work > MODEST_WORK:
            automatic = self.first()
            if _WORTH_A_DETOUR * automatic.work < wanted.work:
                return automatic, wanted
        return wanted, wanted

    def general(self) -> Integrator:
        """Automatic quadrature, which suits every nested problem."""
        if self.problem.structure.groups:
            return self._summed(Integrators.general)
        return self._served(self._quadrature.automatic())

    def named(self, method: str, points: int | None) -> Integrator:
        if self.problem.structure.groups:
            return self._summed(lambda own: own.named(method, points))
        if not self.problem.nested:
            return self._crossed(method)
        if method in ("adaptive", "laplace") and (exact := closed_form(self.problem)):
            return exact  # which these rules equal
        if self.problem.structure.joint_errors:
            raise ValueError(
                f"integration={method!r} needs independent errors with a variance above zero. "
                "Leave it out: this model's likelihood is exact."
            )
        return self._served(self._quadrature.named(method, points))

    def posterior(self, values: Floats) -> Posterior:
        """That of `first`, without making a general rule that it may not need."""
        from lvmodels.integrate.quadrature.posterior import QuadraturePosterior

        rule = self._specialised()
        return rule.posterior(values) if rule else QuadraturePosterior(self.problem, values)

    def _summed(self, choose: Callable[["Integrators"], Integrator]) -> Integrator:
        grouped, each = self._by_group
        return SumOverGroups(grouped, map(choose, each))

    @cached_property
    def _by_group(self) -> tuple[GroupedProblem, list["Integrators"]]:
        grouped = GroupedProblem(self.problem)
        return grouped, [Integrators(part.problem, self._remember) for part in grouped.parts]

    def _served(self, rule: Integrator) -> Integrator:
        """A rule for `problem` as one for the problem that was given."""
        return TruncatedRows(self._given, self._rows, rule) if self._rows else rule

    def _crossed(self, method: str = "auto") -> Integrator:
        from lvmodels.integrate.sparse.gaussian import exact_crossed
        from lvmodels.integrate.sparse.propagation import CrossedLaplace, Propagation

        if method not in ("auto", "laplace"):
            raise ValueError(
                f"integration={method!r} needs nested groups, and these are crossed. Leave it out."
            )
        if exact := exact_crossed(self.problem):
            return exact
        return (Propagation if method == "auto" else CrossedLaplace)(self.problem, self._remember)

    def _specialised(self, convergent: bool = False) -> Integrator | None:
        problem = self.problem
        if not problem.nested:
            return self._crossed()
        rule = closed_form(problem) or class_sums(problem)
        rule = rule or shared_grid(problem, lambda: self._quadrature.automatic())
        if rule or convergent:
            return rule
        from lvmodels.integrate.unique.integrator import reduced_quadrature

        return reduced_quadrature(problem, self._remember)

    @cached_property
    def _quadrature(self) -> "QuadratureRules":
        from lvmodels.integrate.quadrature.selection import QuadratureRules

        return QuadratureRules(self.problem, self._remember)


def scores_by_simpler_rule(
    problem: Problem, values: Floats, refined: bool
) -> tuple[Floats, Floats] | None:
    """Each cluster's log-likelihood and score, if loadings at zero allow a cheaper rule."""
    structure = problem.structure
    if structure.truncated or structure.joint_errors or structure.mixtures:
        return None
    if len(structure.dimension_levels) > _MOST_GRID_FACTORS or len(problem.levels) > 1:
        return None
    return scores_at_simple_structure(problem, values, refined)


def posterior_of(problem: Problem, values: Floats) -> Posterior:
    """The posterior at these printed values, for a problem that has not been prepared."""
    if problem.structure.groups:
        return PosteriorByGroup(problem, values, _UnpreparedPosterior)
    return _UnpreparedPosterior(problem, values)


class _UnpreparedPosterior(Posterior):
    """Asks the integrator of the prepared problem, in which equal clusters may be merged."""

    def moments(self, unwanted: Bools | None = None) -> list[Moments]:
        if not self.problem.sections:
            return prior_moments(self.problem)
        posterior, cluster = self._prepared()
        return _unmerged(posterior.moments(unwanted), cluster)

    def modes(self) -> list[Moments]:
        if not self.problem.sections:
            return prior_moments(self.problem)
        posterior, cluster = self._prepared()
        return _unmerged(posterior.modes(), cluster)

    def expectations(self, targets: list[Target]) -> list[Floats]:
        if not self.problem.structure.variables or all(target.linear for target in targets):
            return self._at_means(targets)
        posterior, cluster = self._prepared()
        if not isinstance(cluster, slice):
            targets = [
                target._replace(section=replace(target.section, unit=cluster[target.section.unit]))
                for target in targets
            ]
        return posterior.expectations(targets)

    def draws(self, level: int, count: int, rng: np.random.Generator) -> Floats:
        if not self.problem.sections:
            return prior_draws(self.problem, level, count, rng)
        return self._prepared(merge=False)[0].draws(level, count, rng)

    def _prepared(self, merge: bool = True) -> tuple[Posterior, Ints | slice]:
        """The posterior of the prepared clusters, and the one that stands for each of ours."""
        # Inner units are not matched up by merging, and normal posteriors cost less than it.
        merge = merge and len(self.problem.levels) == 1 and not has_normal_posterior(self.problem)
        # Responses that are not all zero leave nothing for truncation to add.
        prepared = prepare(untruncated(self.problem), merge_clusters=merge)
        posterior = replace(
            Integrators(prepared.problem, True).posterior(self.values),
            moment_tolerance=self.moment_tolerance,
            expectation_tolerance=self.expectation_tolerance,
        )
        return posterior, prepared.cluster

    def _at_means(self, targets: list[Target]) -> list[Floats]:
        means = np.ones((self.problem.levels[-1].size, 1))
        if self.problem.structure.variables:
            means = np.hstack([means, self.moments()[-1].mean])
        integrands = make_integrands(self.problem, self.values, targets)
        return by_target(targets, ((each, each.at(means)) for each in integrands))


def _unmerged(moments: list[Moments], cluster: Ints | slice) -> list[Moments]:
    top, *inner = moments
    return [Moments(top.mean[cluster], top.cov[cluster]), *inner]
