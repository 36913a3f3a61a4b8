"""Counts that cannot be zero."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.families.base import Family
from lvmodels.families.calculus import Derivatives, Table, aligned, as_derivatives, compose, wanted
from lvmodels.families.counts import CountFamily
from lvmodels.families.links import CLogLog
from lvmodels.families.readouts import Numerical, Readout
from lvmodels.families.wrapper import Wrapper, table_of

_LINK = CLogLog()
# Where counts above zero are rarer than this, a difference of two cdfs has no digits left. They are
# then all but surely 1.
_RARE = 1e-10
_REDRAWS = 8  # each costs a small part of a search for a quantile
_MOST_DOUBLINGS = 62  # counts fit in 64 bits


@dataclass(frozen=True)
class Truncated(Wrapper):
    """A count given that it is above zero. ``P(y > 0)`` is a cloglog curve in the log hazard."""

    argument, adjective = "truncated", "zero-truncated"
    rough_start = True

    inner: CountFamily

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "log_concave", self.inner.canonical)

    @classmethod
    def takes(cls, family: Family) -> bool:
        return isinstance(family, CountFamily)

    def check(self, y: Floats | None, given: Sequence[Floats], subject: str, fitting: bool) -> None:
        if y is not None and not y.all():
            raise ValueError(
                f"{subject} is 0 in {np.count_nonzero(y == 0):,} rows, which truncated=True rules "
                "out. Leave out those rows, or model them with hurdle='1' instead."
            )
        if fitting and y is not None and y.max() == 1:
            raise ValueError(
                f"{subject} is never above 1, which says nothing of a truncated count's mean. For "
                "yes-or-no answers, use family='binomial'."
            )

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
        table = table_of(self.inner, y, trials, eta, order, wrt)
        seen = self._log_seen(eta, order, wanted(wrt, len(eta)))
        for key, term in seen.items():
            np.subtract(table[key], term, out=term)
        return as_derivatives(seen, y.dtype)

    @np.errstate(all="ignore")
    def _log_seen(self, eta: Sequence[Floats], order: int, variables: Sequence[int]) -> Table:
        """The table of ``log P(y > 0)``."""
        hazard = self.inner.log_hazard(eta, order, variables)
        return compose(_LINK.log_cdf(hazard[()], np.exp(hazard[()]), order), hazard, variables)

    def _seen(self, eta: Sequence[Floats], order: int = 0) -> Table:
        """`_log_seen` for predictors of any shape."""
        arrays = np.broadcast_arrays(*(np.asarray(one, dtype=float) for one in eta))
        table = self._log_seen([np.atleast_1d(one) for one in arrays], order, range(len(eta)))
        return {key: term.reshape(arrays[0].shape) for key, term in table.items()}

    def start(self, y: Floats, trials: Floats | None, weight: Floats | None) -> Floats:
        """That of the whole counts, with the zeros that one step of EM would add."""
        weight = np.ones(len(y)) if weight is None else weight
        first = self.inner.start(y, trials, weight)
        unseen = weight.sum() * np.expm1(-self._seen(list(first))[()])
        return self.inner.start(np.append(y, 0), trials, np.append(weight, unseen))

    def mean(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        return np.exp(eta[0] - self._seen(eta)[()])

    def mean_slopes(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        seen = self._seen(eta, 1)
        slopes = [(place == 0) - seen[place,] for place in range(len(eta))]
        return np.exp(eta[0] - seen[()]) * np.stack(slopes)

    def variance(self, eta: Sequence[Floats], trials: Floats | None = None) -> Floats:
        # The score by the log mean is (y - E y) mean / variance, in the whole counts' moments.
        spread = 1 + self.inner.excess(eta) * np.exp(eta[0])
        return np.maximum(self.mean_slopes(eta)[0] * spread, 0)

    def cdf(self, y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> Floats:
        seen = np.exp(self._seen(eta)[()])
        above = (1 - self.inner.cdf(y, trials, eta)) / np.maximum(seen, _RARE) * (seen > _RARE)
        return np.clip(1 - above, 0, 1) * (y >= 1)

    def draw(
        self, eta: Sequence[Floats], trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        """Zeros are drawn again. The last get a random quantile, by doubling and then halving."""
        eta = np.broadcast_arrays(*eta)
        y = np.array(self.inner.draw(eta, trials, rng))
        for _ in range(_REDRAWS):
            zero = y == 0
            y[zero] = self.inner.draw([one[zero] for one in eta], None, rng)
        zero = y == 0
        eta, share = [one[zero] for one in eta], rng.random(np.count_nonzero(zero))
        low, high = np.zeros(len(share)), np.full(len(share), 2.0**_MOST_DOUBLINGS)
        while len(rows := np.flatnonzero(high - low > 1 + high * np.finfo(float).eps)):
            trial = np.minimum(2 * low[rows] + 1, (low[rows] + high[rows]) // 2)
            enough = self.cdf(trial, None, [one[rows] for one in eta]) >= share[rows]
            high[rows[enough]], low[rows[~enough]] = trial[enough], trial[~enough]
        y[zero] = high
        return y

    def typical_responses(
        self, y: Floats, trials: Floats | None, rng: np.random.Generator
    ) -> Floats:
        return 1 + self.inner.typical_responses(y, trials, rng)

    def monotone_contrasts(self, y: Floats, trials: Floats | None) -> list[tuple[Floats, Bools]]:
        return self.inner.monotone_contrasts(y - 1, trials)

    def _mean_readout(self, scores: Floats | None) -> Readout:
        return Numerical(
            lambda eta: self.mean(eta)[None],
            lambda eta: self.mean_slopes(eta)[:, None],
            ends=(1, np.inf),
        )
