"""The likelihood and posterior of several groups, from an ordinary problem for each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.coefficients import (
    CoefficientMap,
    FactorCoefficientMap,
    ResidualCoefficientMap,
)
from lvmodels.core.groups import GroupPart, split
from lvmodels.core.problem import Problem
from lvmodels.integrate.integrator import Evaluation, Integrator
from lvmodels.integrate.posterior import Moments, Posterior, Target, prior_draws, prior_moments


class GroupedProblem:
    """A problem's parts, and the places of their coefficients among its own."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.parts = problem, split(problem)
        self._places: dict[type[CoefficientMap], list[Ints]] = {}

    def places(self, kind: type[CoefficientMap]) -> list[Ints]:
        if kind not in self._places:
            counts = list(map(np.count_nonzero, self.problem.live(kind is FactorCoefficientMap)))
            of_section = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
            self._places[kind] = [
                np.concatenate(
                    [*(of_section[k] for k in part.sections), sum(counts) + self._last(kind, part)]
                )
                for part in self.parts
            ]
        return self._places[kind]

    def _last(self, kind: type[CoefficientMap], part: GroupPart) -> Ints:
        """A part's places among the coefficients that follow those of the sections."""
        whole, own = self.problem.structure, part.problem.structure
        if kind is FactorCoefficientMap:
            return part.group * len(own.correlations) + np.arange(len(own.correlations))
        if kind is ResidualCoefficientMap and whole.residual and own.residual:
            return whole.residual.parameters.searchsorted(part.parameters[own.residual.parameters])
        return np.arange(0)


class SumOverGroups(Integrator):
    """A rule for each group. The Hessian and the clusters' scores are sparse matrices."""

    def __init__(self, grouped: GroupedProblem, rules: Iterable[Integrator]) -> None:
        self.problem, self._grouped, self._rules = grouped.problem, grouped, list(rules)
        # The groups take one vector of coefficients, so all or none have them on the factors.
        on_factors = [rule.coefficient_map is FactorCoefficientMap for rule in self._rules]
        if not all(on_factors):
            pairs = zip(self._rules, on_factors, strict=True)
            self._rules = [(rule.fallback() or rule) if own else rule for rule, own in pairs]
        self.exact = all(rule.exact for rule in self._rules)
        self.has_fallback = any(rule.has_fallback for rule in self._rules)
        self.approximate_hessian = any(rule.approximate_hessian for rule in self._rules)

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        clusters = [part.units[0] for part in self._grouped.parts]
        places, size, count = self._places, len(coefficients), self.problem.levels[0].size
        found = [rule.evaluate(own, order, by_cluster) for rule, own in self._with(coefficients)]

        def summed(name: str, at: list[Ints], length: int) -> Floats | None:
            each = [getattr(one, name) for one in found]
            if any(own is None or len(own) != len(k) for own, k in zip(each, at, strict=True)):
                return None
            return np.bincount(np.concatenate(at), np.concatenate(each), length)

        def blocks(name: str, rows: list[Ints], height: int) -> Floats | None:
            each = [getattr(one, name) for one in found]
            if any(own is None for own in each):
                return None
            pairs = list(zip(rows, places, strict=True))
            row = np.concatenate([own.repeat(len(columns)) for own, columns in pairs])
            column = np.concatenate([np.tile(columns, len(own)) for own, columns in pairs])
            entries = np.concatenate(each, axis=None, dtype=float)
            return sparse.csr_array((entries, (row, column)), shape=(height, size))

        loglikes = summed("cluster_loglike", clusters, count)
        return Evaluation(
            sum(one.loglike for one in found),
            np.empty(0) if loglikes is None else loglikes,
            summed("score", places, size),
            blocks("hessian", places, size),
            blocks("cluster_scores", clusters, count),
            sum(one.remainder for one in found),
        )

    def finer(self) -> Integrator | None:
        rules = [rule if rule.exact else rule.finer() for rule in self._rules]
        return None if self.exact or None in rules else self._of(filter(None, rules))

    def fallback(self, excess: float = np.inf) -> Integrator | None:
        found = self._of(rule.fallback(excess) or rule for rule in self._rules)
        return None if found is self else found

    def suited(self, coefficients: Floats, tolerance: float) -> Integrator:
        share = tolerance / len(self._rules)
        return self._of(rule.suited(own, share) for rule, own in self._with(coefficients))

    def held_at(self, coefficients: Floats) -> Integrator:
        return self._of(rule.held_at(own) for rule, own in self._with(coefficients))

    def for_steps(self) -> Integrator:
        return self._for_steps

    def for_estimates(self) -> Integrator:
        return self._of(rule.for_estimates() for rule in self._rules)

    def likely_error(self, changes: Floats) -> float:
        return self._dearest.likely_error(changes)

    @cached_property
    def coefficient_map(self) -> type[CoefficientMap]:  # type: ignore[override]
        kinds = {rule.coefficient_map for rule in self._rules}
        special = kinds & {FactorCoefficientMap, ResidualCoefficientMap}
        return special.pop() if special else CoefficientMap

    @property
    def description(self) -> str:
        differ = len({rule.description for rule in self._rules}) > 1
        return self._dearest.description + ", or a cheaper rule in some groups" * differ

    @property
    def dimensions(self) -> int:
        return max(rule.dimensions for rule in self._rules)

    @property
    def work(self) -> float:
        return sum(rule.work for rule in self._rules)

    @cached_property
    def _for_steps(self) -> Integrator:
        return self._of(rule.for_steps() for rule in self._rules)

    @cached_property
    def _dearest(self) -> Integrator:
        return max(self._rules, key=lambda rule: rule.work)

    @property
    def _places(self) -> list[Ints]:
        return self._grouped.places(self.coefficient_map)

    def _with(self, coefficients: Floats) -> Iterator[tuple[Integrator, Floats]]:
        return zip(self._rules, (coefficients[own] for own in self._places), strict=True)

    def _of(self, rules: Iterable[Integrator]) -> "SumOverGroups":
        rules = list(rules)
        same = all(new is old for new, old in zip(rules, self._rules, strict=True))
        return self if same else SumOverGroups(self._grouped, rules)


@dataclass(frozen=True, eq=False)
class PosteriorByGroup(Posterior):
    """Units that have no response keep the prior."""

    of_part: Callable[[Problem, Floats], Posterior]

    def moments(self, unwanted: Bools | None = None) -> list[Moments]:
        return self._gathered(lambda posterior: posterior.moments(unwanted))

    def modes(self) -> list[Moments]:
        return self._gathered(lambda posterior: posterior.modes())

    def expectations(self, targets: list[Target]) -> list[Floats]:
        found = [np.empty((target.outputs, 0)) for target in targets]
        for part in split(self.problem, [target.section for target in targets]):
            own = {
                number: target._replace(section=part.localised(target.section))
                for number, target in enumerate(targets)
                if target.section.group == part.group and len(target.section.y)
            }
            means = self._posterior(part).expectations(list(own.values())) if own else []
            for number, mean in zip(own, means, strict=True):
                found[number] = mean
        return found

    def draws(self, level: int, count: int, rng: np.random.Generator) -> Floats:
        parts = split(self.problem)
        seeds = rng.spawn(len(parts))
        draws = prior_draws(self.problem, level, count, rng)
        for part, seed in zip(parts, seeds, strict=True):
            draws[:, part.units[level]] = self._posterior(part).draws(level, count, seed)
        return draws

    def _gathered(self, of: Callable[[Posterior], list[Moments]]) -> list[Moments]:
        whole = prior_moments(self.problem)
        for part in split(self.problem):
            for level, units, own in zip(whole, part.units, of(self._posterior(part)), strict=True):
                level.mean[units], level.cov[units] = own
        return whole

    def _posterior(self, part: GroupPart) -> Posterior:
        return replace(
            self.of_part(part.problem, self.values[part.parameters]),
            moment_tolerance=self.moment_tolerance,
            expectation_tolerance=self.expectation_tolerance,
        )
