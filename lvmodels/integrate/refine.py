"""Refining a rule until a finer one agrees with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from lvmodels.integrate.integrator import Integrator

Rule = TypeVar("Rule")
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Measured(Generic[Rule, Result]):
    """What a rule gave, and how that compares with the rule before it."""

    rule: Rule
    result: Result
    coarser: Result | None = None
    #: The difference from ``coarser`` as a multiple of what is allowed; 0 for an exact rule
    excess: float = np.inf

    @property
    def settled(self) -> bool:
        return self.excess <= 1


def refine(
    rule: Rule,
    measure: Callable[[Rule], Result | None],
    tolerance: Callable[[Result, Result, Rule], float],
    *,
    finer: Callable[[Any], Any] = lambda rule: rule.finer(),
    onward: Callable[[Measured[Rule, Result]], Measured[Rule, Result] | None] = lambda last: last,
) -> Measured[Rule, Result] | None:
    """Measure under ever finer rules until two in a row agree, or none is left.

    Parameters
    ----------
    rule
        The first rule: an `Integrator`, or anything else that ``finer`` takes.
    measure
        The result under a rule, or None if the rule cannot give one. That ends the refinement,
        unless the rule has a fallback, which its finer rules lead to.
    tolerance
        Of the coarse result, the fine result and the fine rule: their difference as a multiple of
        what is allowed. They agree if that is at most 1.
    finer
        The rule after a given one, or None. See `following` and `costing_at_most`.
    onward
        After a disagreement, what the next rule is to refine and be compared with; None ends the
        refinement. By default it is the finer of the two. A caller may narrow that to the clusters
        that have not settled, or move to another point first.

    Returns
    -------
    The last measurement, or None if no rule gave one.
    """
    last: Measured[Rule, Result] | None = None
    while rule is not None:
        if (result := measure(rule)) is None:
            if not (isinstance(rule, Integrator) and rule.has_fallback):
                break
        elif isinstance(rule, Integrator) and rule.exact:
            return Measured(rule, result, None, 0.0)
        elif last is None:
            last = Measured(rule, result)
        else:
            last = Measured(rule, result, last.result, tolerance(last.result, result, rule))
            if last.settled or (resumed := onward(last)) is None:
                break
            last, rule = resumed, resumed.rule
        rule = finer(rule)
    return last


def following(rules: Sequence[Rule]) -> Callable[[Rule], Rule | None]:
    """`refine`'s ``finer`` for a list of rules, such as numbers of points."""
    return dict(zip(rules, rules[1:], strict=False)).get


def costing_at_most(work: float) -> Callable[[Integrator], Integrator | None]:
    """`refine`'s ``finer`` for integrators, as far as this `Integrator.work`."""
    return lambda rule: finer if (finer := rule.finer()) and finer.work <= work else None
