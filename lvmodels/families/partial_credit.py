"""Ordered categories with a logit for each step from one to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, permutations
from typing import Self

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.families.calculus import Derivatives, Table, aligned, as_derivatives, keys, wanted
from lvmodels.families.categorical import Categorical, category_shares
from lvmodels.families.declarations import LOCATION, LinearPredictor, Support, cut_predictors


@dataclass(frozen=True)
class PartialCredit(Categorical):
    """``log P(k) / P(k - 1) = location - cut_k``. The cuts may come in any order."""

    name, support, links = "partial_credit", Support.ORDERED, ("logit",)
    cuts_note = "log P(k + 1) / P(k) = predictor - cut"
    log_concave = True

    categories: int = 2

    @property
    def predictors(self) -> tuple[LinearPredictor, ...]:
        return (LOCATION, *cut_predictors(self.categories))

    def with_categories(self, count: int) -> Self:
        return replace(self, categories=count)

    def information(self, y: Floats) -> Floats | float:
        return self.categories - 1.0

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, eta = aligned(y, trials, eta)
        utilities = _utilities(eta)
        p = [np.exp(utility) for utility in utilities]
        total = reduce(np.add, p)
        value = -np.log(total)
        for k, utility in enumerate(utilities):
            utility *= y == k
            value += utility
        table: Table = {(): value}
        if order:
            for odds in p:
                odds /= total
            table |= _cumulants(y, p, order, wanted(wrt, len(eta)))
        return as_derivatives(table, y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return self.predictors_for(category_shares(y, weight, self.categories))

    def predictors_for(self, probabilities: Floats) -> Floats:
        return np.insert(-np.diff(np.log(probabilities), axis=0), 0, 0.0, axis=0)

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.categories

    def probabilities(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        odds = np.exp(_utilities(np.broadcast_arrays(*eta)))
        return odds / odds.sum(axis=0)

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        """The observed category keeps its odds against each other one."""
        count = self.categories
        utilities = np.column_stack([np.arange(count), -np.tri(count, count - 1, -1)])
        pairs = permutations(range(count), 2)
        return [(utilities[seen] - utilities[other], y == seen) for seen, other in pairs]


def _utilities(eta: Sequence[Floats]) -> list[Floats]:
    """Each category's log-odds against the likeliest."""
    steps = (eta[0] - cut for cut in eta[1:])
    utilities = list(accumulate(steps, initial=np.zeros_like(eta[0])))
    most = reduce(np.maximum, utilities)
    return [utility - most for utility in utilities]


def _cumulants(y: Floats, p: list[Floats], order: int, variables: Sequence[int]) -> Table:
    """The derivatives: cumulants of the category's number and of the indicators ``y >= k``."""

    def from_each_up(terms: Sequence[Floats]) -> list[Floats]:
        return list(accumulate(terms[::-1]))[::-1]

    reach = from_each_up(p)
    mean = reduce(np.add, reach[1:])
    if order > 1:
        deviations = [(k - mean) * share for k, share in enumerate(p)]
        # The derivatives of `reach` by the location.
        slopes = from_each_up(deviations)
        variance = reduce(np.add, slopes[1:])
        short = [1 - share for share in reach] if any(variables) else []
    if order > 2:
        bends = from_each_up([(k - mean) * deviations[k] - variance * p[k] for k in range(len(p))])
    table: Table = {}
    for key in keys(variables, order):
        match key:
            case (0,):
                table[key] = y - mean
            case (k,):
                table[key] = reach[k] - (y >= k).astype(y.dtype)
            case (0, 0):
                table[key] = -variance
            case (0, k):
                table[key] = slopes[k].copy(order="K")
            case (j, k):
                table[key] = -reach[k] * short[j]
            case (0, 0, 0):
                table[key] = -reduce(np.add, bends[1:])
            case (0, 0, k):
                table[key] = bends[k]
            case (0, j, k):
                table[key] = reach[k] * slopes[j] - slopes[k] * short[j]
            case (i, j, k):
                table[key] = reach[k] * short[i] * (short[j] - reach[j])
    return table
