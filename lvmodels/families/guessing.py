"""Successes that may be lucky guesses: the three-parameter model of item response theory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.families.base import Family
from lvmodels.families.binomial import Binomial, binomial_residuals, log_choices
from lvmodels.families.calculus import Derivatives, Table, aligned, as_derivatives, compose, wanted
from lvmodels.families.declarations import LinearPredictor, Role
from lvmodels.families.probability import odds_at, odds_slopes, predictor_at
from lvmodels.families.readouts import Readout
from lvmodels.families.wrapper import Wrapper, table_of

# Added to the odds of a lucky guess. Without it, the slopes by a guess of zero overflow where the
# right answer is all but impossible.
_LEAST_ODDS = 1e-20
# A guess starts a little under the chance among five options, and at no more than this share of
# the item's mean.
_USUAL_GUESS, _MOST_SHARE = 0.15, 0.5


@dataclass(frozen=True)
class Guessing(Wrapper):
    """Each trial succeeds with probability ``g + (1 - g) F``, where ``F`` is that of ``inner``.

    The last predictor gives the odds of ``g``. So a success has the probability
    ``(F + odds) / (1 + odds)``, and a failure ``(1 - F) / (1 + odds)``.
    """

    argument, adjective = "guessing", "guessing"
    adds = (LinearPredictor("guess", Role.PROBABILITY, "guessing"),)

    inner: Binomial
    known: float | None = None  # the guess, if the argument gives it

    def __str__(self) -> str:
        return f"{self.inner} (with guessing)"

    @classmethod
    def read(cls, value: Any) -> dict[str, Any]:
        if value is True or value is np.True_:
            return {"guess": True}
        if not (isinstance(value, Real) and 0 <= float(value) < 1):
            raise ValueError(
                f"guessing={value!r} must be True, or a probability below 1 at which to fix each "
                "guess, such as 0.25 for four options."
            )
        return {"guess": float(value)}

    @classmethod
    def takes(cls, family: Family) -> bool:
        return isinstance(family, Binomial)

    @classmethod
    def around(cls, inner: Family, sources: Mapping[str, Any]) -> Self:
        assert isinstance(inner, Binomial)
        return cls(inner, cls.adds, None if sources["guess"] is True else sources["guess"])

    @property
    def limit(self) -> Family:
        return self.inner

    def constant(self, y: Floats, trials: Floats | None) -> Floats | float:
        return 0.0 if trials is None else log_choices(y, trials)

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
        if trials is None or np.all(trials == 1):
            return as_derivatives(self._one_trial(y, eta, order, wrt), y.dtype)
        right, wrong = (self._one_trial(np.full(1, k, y.dtype), eta, order, wrt) for k in (1, 0))
        failures = (trials - y).astype(y.dtype)
        both = {key: y * right[key] + np.where(failures, failures * wrong[key], 0) for key in right}
        return as_derivatives(both, y.dtype)

    def _one_trial(
        self, y: Floats, eta: Sequence[Floats], order: int, wrt: Sequence[int] | None
    ) -> Table:
        """The table of ``log(exp(l) + y odds) - log(1 + odds)``, where ``l`` is ``inner``'s."""
        inner, last = table_of(self.inner, y, None, eta, order, wrt), len(eta) - 1
        odds = odds_at(eta[-1]) + y.dtype.type(_LEAST_ODDS)
        known = np.exp(np.where(y, inner[()], 0))
        total = known + y * odds
        series = [np.where(y, np.log(total), inner[()]) - np.log1p(odds)]
        if order == 0:
            return {(): series[0]}
        known /= total  # the chance that a success was no guess; 1 for a failure
        lucky = y / total
        series.append(known)
        if order > 1:
            series.append(known * (lucky * odds))
        if order > 2:
            series.append(series[2] * (1 - 2 * known))
        if not known.all():  # where F has vanished, the slopes of its logarithm may be infinite
            inner = {key: np.where(known, term, 0) for key, term in inner.items()}
        variables = [place for place in wanted(wrt, len(eta)) if place < last]
        table = compose(series, inner, variables)
        if last not in wanted(wrt, len(eta)):
            return table

        (first, second, third), plain = odds_slopes(eta[-1]), 1 / (1 + odds)
        rise, fall = lucky * first, plain * first
        table[last,] = rise - fall
        if order > 1:
            for key, term in list(table.items()):
                if len(key) == 1 and key[0] < last:
                    table[(*key, last)] = -term * rise
            bend = lucky * second - rise * rise
            table[last, last] = bend - (plain * second - fall * fall)
        if order > 2:
            for key in [key for key in table if len(key) == 2 and key[1] < last]:
                both = table[key[:1]] * table[key[1:]]
                table[(*key, last)] = rise * (both - table[key])
            for place in variables:
                table[place, last, last] = table[place,] * (rise * rise - bend)
            up, down = (
                share * (third - 3 * second * slope) + 2 * slope**3
                for share, slope in ((lucky, rise), (plain, fall))
            )
            table[last, last, last] = up - down
        return table

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        location, *others = self.inner.start(y, trials, weight)
        link = self.inner.link_function
        mean = float(link.inverse(location))
        guess = min(_USUAL_GUESS, _MOST_SHARE * mean) if self.known is None else self.known
        known = max(mean - guess, (1 - _MOST_SHARE) ** 3 * mean) / (1 - guess)
        return np.array([link(np.array(known)), *others, predictor_at(guess)])

    def _chances(self, eta: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Of success and of failure in one trial, each with all its digits."""
        failure, success = self.inner.probabilities(self.of_inner(np.broadcast_arrays(*eta)))
        odds = odds_at(eta[-1])
        return (success + odds) / (1 + odds), failure / (1 + odds)

    def _as_plain(self, eta: Sequence[Floats]) -> list[Floats]:
        """The predictor at which `_PLAIN` has the same distribution."""
        success, failure = self._chances(eta)
        with np.errstate(divide="ignore"):
            return [np.log(success) - np.log(failure)]

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return self._chances(eta)[0] * (1 if trials is None else trials)

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        *own, guess = np.broadcast_arrays(*eta)
        by_guess = odds_slopes(guess)[0] * self._chances(eta)[1] * (1 if trials is None else trials)
        return np.stack([*self.inner.mean_slopes(own, trials), by_guess]) / (1 + odds_at(guess))

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return np.multiply(*self._chances(eta)) * (1 if trials is None else trials)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return _PLAIN.draw(self._as_plain(eta), trials, rng)

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return _PLAIN.cdf(y, trials, self._as_plain(eta))

    def saturated(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        return self.inner.saturated(y, trials, self.of_inner(eta))

    def residuals(
        self, kind: str, eta: Sequence[Floats], y: Floats, trials: Floats | None
    ) -> Floats:
        count = 1.0 if trials is None else trials
        return binomial_residuals(kind, y, count, *self._chances(eta))[None]

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        eta = [np.zeros(len(y))] * self.inner.n_predictors
        return self.draw([*eta, np.array(self.start(y, trials, None)[-1])], trials, rng)

    def error_variance(self, eta: Sequence[Floats] | None = None) -> Floats | float | None:
        """That of the latent response which decides whether the answer is known."""
        return self.inner.error_variance(None if eta is None else self.of_inner(eta))

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        guess, every = np.eye(self.n_predictors)[-1], np.ones(len(y), dtype=bool)
        return [*super().monotone_contrasts(y, trials), (guess, every), (-guess, every)]

    def _mean_readout(self, scores: Floats | None) -> Readout:
        return _Guessed(self.inner.readout("mean"))

    def _probability_readout(self) -> Readout:
        return _Guessed(self.inner.readout("prob"))


_PLAIN = Binomial()


@dataclass(frozen=True)
class _Guessed(Readout):
    """``inner``'s last output is the chance of success, and any other that of failure."""

    inner: Readout

    @property
    def outputs(self) -> int:
        return self.inner.outputs

    def at(self, eta: Sequence[Floats]) -> Floats:
        return self._with_guesses(self.inner.at(eta[:-1]), odds_at(eta[-1]))

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        (value, slopes), odds = self.inner.averaged(eta[:-1], derivatives), odds_at(eta[-1, 0])
        value = self._with_guesses(value, odds)
        if slopes is None:
            return value, None
        by_odds = np.zeros_like(slopes[:, :1])
        by_odds[:, 0, 0] = -value
        by_odds[-1, 0, 0] += 1
        by_guess = by_odds * odds_slopes(eta[-1, 0])[0]
        return value, np.concatenate([slopes, by_guess], axis=1) / (1 + odds)

    def _with_guesses(self, value: Floats, odds: Floats) -> Floats:
        value[-1] += odds
        return value / (1 + odds)
