"""What the families of several categories share, and those of unordered ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations_with_replacement, permutations
from typing import Self

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.families.base import Family
from lvmodels.families.binomial import binomial_residuals
from lvmodels.families.calculus import (
    Derivatives,
    Table,
    add_to,
    aligned,
    as_derivatives,
    exp_limit,
    keys,
    largest,
    wanted,
)
from lvmodels.families.declarations import (
    LinearPredictor,
    Support,
)
from lvmodels.families.readouts import Numerical, Readout, Softmax
from lvmodels.families.special import normal_quantile_within


@dataclass(frozen=True)
class Categorical(Family):
    """Moments and draws of the category's number, from `probabilities`.

    The defaults suit ordered categories, with a location and cuts.
    """

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        probabilities = self.probabilities(eta)
        return np.tensordot(np.arange(len(probabilities)), probabilities, 1)

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        slopes = self.probability_slopes(eta)
        return np.tensordot(np.arange(slopes.shape[1]), slopes, (0, 1))

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        probabilities = self.probabilities(eta)
        deviations = np.subtract.outer(np.arange(len(probabilities)), self.mean(eta))
        return np.sum(probabilities * deviations**2, axis=0)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        cumulative = np.cumsum(self.probabilities(eta), axis=0)
        uniform = rng.random(cumulative.shape[1:]) * cumulative[-1]
        return np.sum(cumulative[:-1] <= uniform, axis=0, dtype=float)

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return np.zeros(np.shape(y))

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return rng.permutation(len(y)) % float(self.outcomes() or 1)

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        """The location stays between the cuts beside the observed category."""
        unit, contrasts = np.eye(self.n_predictors), []
        for below, cut in enumerate(unit[self.cuts]):
            contrasts += [(cut - unit[0], y == below), (unit[0] - cut, y == below + 1)]
        return contrasts

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        """Of the category's number. A deviance residual has no sign, which depends on scores."""
        if kind == "deviance":
            return np.sqrt(self.deviance(y, None, eta))[None]
        return super().residuals(kind, eta, y, trials)

    def _mean_readout(self, scores: Floats | None) -> Readout:
        values = np.arange(self.outcomes() or 0, dtype=float) if scores is None else scores
        return Numerical(
            lambda eta: np.tensordot(values, self.probabilities(eta), 1)[None],
            lambda eta: np.tensordot(values, self.probability_slopes(eta), (0, 1))[:, None],
            scores=values,
        )


@dataclass(frozen=True)
class Unordered(Categorical):
    """Probabilities are the softmax of utilities, and a mean is the probability of each category.

    If there is one predictor fewer than there are categories, the first has a utility of zero.
    """

    links = ("logit",)
    log_concave = True

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        count = self.outcomes() or 0
        utilities = np.eye(count)[:, count - self.n_predictors :]
        pairs = permutations(range(count), 2)
        return [(utilities[chosen] - utilities[other], y == chosen) for chosen, other in pairs]

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        """Each category is taken as a binary response of its own."""
        p = self._probability_readout().at(eta)
        chosen = np.arange(len(p)).reshape(-1, *[1] * (p.ndim - 1)) == y
        return binomial_residuals(kind, 1.0 * chosen, 1.0, p, 1 - p)

    def quantile_residuals(
        self, eta: Sequence[Floats], y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        p = self._probability_readout().at(eta)
        chosen = np.equal.outer(np.arange(len(p)), y)
        return normal_quantile_within(np.where(chosen, 1 - p, 0), np.where(chosen, 1, 1 - p), rng)

    def _probability_readout(self) -> Readout:
        count = self.outcomes() or 0
        return Softmax(count, baseline=count > self.n_predictors)

    def _mean_readout(self, scores: Floats | None) -> Readout:
        return self._probability_readout()


@dataclass(frozen=True)
class Multinomial(Unordered):
    """Predictors: the log-odds of each category after the first, against the first."""

    name, support = "multinomial", Support.UNORDERED

    categories: int = 2

    @property
    def predictors(self) -> tuple[LinearPredictor, ...]:
        return _utilities(self.categories - 1)

    def with_categories(self, count: int) -> Self:
        return replace(self, categories=count)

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
        return _softmax_derivatives(y - 1, eta, True, order, wanted(wrt, len(eta)))

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return self.predictors_for(category_shares(y, weight, self.categories))

    def predictors_for(self, probabilities: Floats) -> Floats:
        return np.log(probabilities[1:] / probabilities[0])

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.categories


@dataclass(frozen=True)
class Choice(Unordered):
    """Conditional logit. Predictors: the utility of each alternative.

    A smaller set is padded with alternatives whose utility is very low but finite, such as -1e4.
    """

    name, support = "choice", Support.ALTERNATIVES

    alternatives: int = 1

    @property
    def predictors(self) -> tuple[LinearPredictor, ...]:
        return _utilities(self.alternatives)

    def with_categories(self, count: int) -> Self:
        return replace(self, alternatives=count)

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return y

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
        return _softmax_derivatives(y, eta, False, order, wanted(wrt, len(eta)))

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return np.zeros(self.alternatives)

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.alternatives


@dataclass(frozen=True)
class Membership(Categorical):
    """Predictors: the log-odds of the unit's own class, then those of each class after the first.

    Probabilities, moments and draws are those of the class's number.
    """

    name, support, links = "membership", Support.LATENT_CLASS, ("logit",)
    log_concave = True

    classes: int

    @property
    def predictors(self) -> tuple[LinearPredictor, ...]:
        return _utilities(self.classes)

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return y

    @np.errstate(all="ignore")
    def derivatives(
        self,
        y: Floats,
        trials: Floats | None,
        eta: Sequence[Floats],
        order: int,
        wrt: Sequence[int] | None = None,
    ) -> Derivatives:
        y, (own, *others) = aligned(y, trials, eta)
        table: Table = {(): own.copy(order="K")}
        if order:
            table[0,] = np.ones((1,) * own.ndim, dtype=y.dtype)
        if others:
            _, others = aligned(np.zeros(()), None, others)
            variables = [number - 1 for number in wanted(wrt, self.classes) if number]
            total, _ = _log_softmax(None, others, True, order, variables)
            add_to(table, {tuple(n + 1 for n in key): term for key, term in total.items()})
        return as_derivatives(table, y.dtype)

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        return np.zeros(self.classes)

    def outcomes(self, trials: Floats | None = None) -> int:
        return self.classes

    def _each_outcome(self, eta: Sequence[Floats], trials: Floats | None, order: int) -> Floats:
        logs = Multinomial(self.classes)._each_outcome(eta[1:], None, order)
        return np.insert(logs, 1, 0.0, axis=0) if order else logs


def _utilities(count: int) -> tuple[LinearPredictor, ...]:
    return tuple(LinearPredictor(f"utility {number}") for number in range(count))


def category_shares(y: Floats, weight: Floats | None, categories: int) -> Floats:
    """Observed proportions, with half an observation added to each so that none is zero."""
    counts = np.bincount(y.astype(int), weight, minlength=categories)
    counts = counts + 0.5 * counts.sum() / len(y)
    return counts / counts.sum()


class _SoftmaxCurvature(Mapping[tuple[int, int], Floats]):
    """Second derivatives, each made when it is read: there is one for every two categories."""

    def __init__(self, probabilities: dict[int, Floats]) -> None:
        self._p = probabilities

    def __getitem__(self, key: tuple[int, int]) -> Floats:
        i, j = key
        return self._p[i] * (self._p[j] - 1 if i == j else self._p[j])

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return combinations_with_replacement(self._p, 2)

    def __len__(self) -> int:
        return len(self._p) * (len(self._p) + 1) // 2


def _softmax_derivatives(
    chosen: Floats, eta: Sequence[Floats], baseline: bool, order: int, variables: Sequence[int]
) -> Derivatives:
    table, p = _log_softmax(chosen, eta, baseline, 1 if order == 2 else order, variables)
    found = as_derivatives(table, chosen.dtype)
    return replace(found, second=_SoftmaxCurvature(p)) if order == 2 else found


def _log_softmax(
    chosen: Floats | None,
    eta: Sequence[Floats],
    baseline: bool,
    order: int,
    variables: Sequence[int],
) -> tuple[Table, dict[int, Floats]]:
    """The table of ``eta[chosen] - log(sum(exp(eta)))``. The first predictor has the full shape.

    A ``baseline`` category has a predictor of zero, and is the one that -1 or None chooses.
    With the table come the probabilities of the variables.
    """
    shift: Floats | float = 0.0
    if not baseline or max(map(largest, eta)) > exp_limit(eta[0]):
        shift = reduce(np.maximum, eta, np.array(0 if baseline else -np.inf, dtype=eta[0].dtype))
        eta = [predictor - shift for predictor in eta]
    odds = [np.exp(predictor) for predictor in eta]
    total = odds[0] + (np.exp(-shift).astype(eta[0].dtype) if baseline else 0)
    for term in odds[1:]:
        total += term
    value = np.log(total)
    np.negative(value, out=value)
    if baseline and np.ndim(shift):
        value -= shift if chosen is None else shift * (chosen < 0)
    picked = [] if chosen is None else [(chosen == n).astype(value.dtype) for n in range(len(eta))]
    for indicator, predictor in zip(picked, eta, strict=False):
        value += indicator * predictor
    table: Table = {(): value}
    if order == 0:
        return table, {}
    np.divide(1, total, out=total)
    p = {n: odds[n] * total for n in variables}
    for key in keys(variables, order):
        match key:
            case (i,):
                table[key] = picked[i] - p[i] if picked else -p[i]
            case (i, j):
                table[key] = _SoftmaxCurvature(p)[i, j]
            case (i, j, k) if i < j < k:
                table[key] = table[i, j] * (-2 * p[k])
            case (i, j, k):
                # The middle of three sorted numbers is the one that is repeated.
                table[key] = table[i, k] * (1 - 2 * p[j])
    return table, p
