"""Rankings of the alternatives of a set: the rank-ordered logit of Plackett and Luce."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.families.calculus import (
    Derivatives,
    Table,
    aligned,
    as_derivatives,
    exp_limit,
    keys,
    largest,
    smallest,
    wanted,
)
from lvmodels.families.categorical import Choice
from lvmodels.families.marking import Arranged, Fault, Marking


class Ranks(Marking):
    """The best row has the mark 1, the next 2, and so on; the unranked have 0."""

    binary, unanswered = False, "nothing ranked"

    def legend(self, event: str, name: str) -> str:
        return f"1 is the best in each {name}, and 0 is unranked"

    def fault(self, sets: Ints, marks: Floats, known: Bools) -> Fault | None:
        order = np.lexsort((marks, sets))
        sets, marks = sets[order], marks[order]
        tied = np.flatnonzero((np.diff(sets) == 0) & (np.diff(marks) == 0) & (marks[1:] > 0))
        if not len(tied):
            return None
        return Fault(
            np.unique(sets[tied]),
            "Ranks cannot tie",
            f"the rank {marks[tied[0]]:g} more than once",
            "Break the ties, or give 0 to alternatives that share the last place.",
        )

    def arrange(self, marks: Floats) -> Arranged:
        """The unranked come last, as they stand. A set without marks stands for a whole ranking."""
        order = np.argsort(np.where(marks > 0, marks, np.inf), kind="stable")
        ranked = np.count_nonzero(marks, axis=1).astype(float)
        return Arranged(order, np.zeros(len(marks)), np.where(ranked > 0, ranked, marks.shape[1]))

    def marks(self, y: Floats, trials: Floats | None, size: int) -> Floats:
        ranks = np.tile(1.0 + np.arange(size), (len(y), 1))
        return _first(ranks, trials)


@dataclass(frozen=True)
class RankOrdered(Choice):
    """A choice of the best, then of the best of the rest, and so on for ``trials`` places.

    The predictors are the utilities in the order of the ranks, the unranked last, so ``y`` is 0.
    Means, probabilities and residuals are those of the first place.
    """

    name, marking = "ranking", Ranks()

    @property
    def categorical(self) -> bool:
        return False  # the orders are too many to list

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        """At place k, alternative i has the chance ``p[k, i] = exp(eta[i]) / S[k]``.

        ``S[k]`` sums over those from k on. Derivatives are sums over places of products of such
        chances. With i the first in a product of n, that is ``sums[n][i]`` times the product at
        place i, where ``sums[n][i]`` adds ``(S[i] / S[k])**n`` over the places k up to i.
        """
        y, eta = aligned(y, trials, eta)
        log_first, first, others = _places(np.broadcast_arrays(*eta))
        places = np.minimum(1 if trials is None else trials, len(eta) - 1)
        counted = [np.asarray(places > k, dtype=y.dtype) for k in range(len(eta))]
        value = np.zeros_like(first[0])
        for weight, logs in zip(counted, log_first, strict=False):
            value += weight * logs
        table: Table = {(): value}
        # At each i, `first` times `sums` for each order from 1.
        scaled = []
        for power in range(1, order + 1):
            sums = [counted[0]]
            for weight, rest in zip(counted[1:], others, strict=True):
                sums.append(weight + sums[-1] * rest**power)
            scaled.append([own * total for own, total in zip(first, sums, strict=True)])
        variables, p = wanted(wrt, len(eta)), {}
        for i in variables if order > 1 else ():
            p[i, i] = first[i]
            for j, left in enumerate(accumulate(others[i : variables[-1]], np.multiply), i + 1):
                p[i, j] = first[j] * left
        for key in keys(variables, order):
            match key:
                case (i,):
                    table[key] = counted[i] - scaled[0][i]
                case (i, j):
                    table[key] = scaled[1][i] * p[i, j]
                    if i == j:
                        table[key] -= scaled[0][i]
                case (i, j, k):
                    table[key] = -2 * scaled[2][i] * p[i, j] * p[i, k]
                    if i == k:
                        table[key] += 3 * table[i, i] + 2 * scaled[0][i]
                    elif j in (i, k):
                        table[key] += table[i, k]
        return as_derivatives(table, y.dtype)

    def draw_answers(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        utilities = np.transpose(eta)
        order = np.argsort(-utilities - rng.gumbel(size=utilities.shape))
        return _first(1.0 + order.argsort(), trials)

    def information_along(
        self, eta: Sequence[Floats], slopes: Floats, trials: Floats | None
    ) -> Floats:
        """As in an adaptive test, that of the choices which the earlier ones left."""
        second = self.derivatives(np.zeros(1), trials, eta, 2).second.items()
        terms = [(1 + (i != j)) * own * slopes[i] * slopes[j] for (i, j), own in second]
        return -np.sum(terms, axis=0)

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        """Each ranked alternative stays above the next, and the last above all the unranked."""
        unit, places = np.eye(self.alternatives), np.ones(len(y)) if trials is None else trials
        contrasts = (
            (
                unit[above] - unit[below],
                places > above if below == above + 1 else places == above + 1,
            )
            for above, below in combinations(range(self.alternatives), 2)
        )
        return [(weights, bound) for weights, bound in contrasts if bound.any()]

    def _each_outcome(self, eta: Sequence[Floats], trials: Floats | None, order: int) -> Floats:
        return Choice(self.alternatives)._each_outcome(eta, None, order)


def _first(ranks: Floats, trials: Floats | None) -> Floats:
    """The (sets, alternatives) ranks, with 0 beyond the places that were filled."""
    return ranks * (ranks <= (1 if trials is None else trials[:, None]))


def _places(eta: Sequence[Floats]) -> tuple[list[Floats], list[Floats], list[Floats]]:
    """At each place: the log of its own alternative's chance, that chance, and all the others'.

    Only the second has an entry for the last place, where it is 1.
    """
    reach = max(max(largest(own), -smallest(own)) for own in eta)
    if reach < exp_limit(eta[0]) / 2:
        odds = [np.exp(own) for own in eta]
        totals = list(accumulate(odds[::-1]))[::-1]
        first = [own / total for own, total in zip(odds, totals, strict=True)]
        others = [rest / total for rest, total in zip(totals[1:], totals, strict=False)]
        return [np.log(own) for own in first[:-1]], first, others
    totals = list(accumulate(eta[::-1], np.logaddexp))[::-1]
    leads = [own - rest for own, rest in zip(eta, totals[1:], strict=False)]
    logs = [-np.logaddexp(0, -lead) for lead in leads]
    others = [np.exp(-np.logaddexp(0, lead)) for lead in leads]
    return logs, [*map(np.exp, logs), np.ones_like(eta[-1])], others
