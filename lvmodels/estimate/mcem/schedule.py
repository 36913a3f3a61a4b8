"""How many draws each iteration takes, and when the run ends."""

from typing import NamedTuple

from lvmodels.estimate.mcem.chain import Chain
from lvmodels.estimate.mcem.conclusion import Conclusion
from lvmodels.estimate.mcem.expectation import MOST_DRAWS

_MOST_ITERATIONS = 300
_FIRST_DRAWS = 32
_WINDOW = 4
_WINDOW_SHARE = 0.15  # of a fixed schedule: 30 of 200, as in Minozzo and Ferrari (2012)
_LONG_SCHEDULE = 50
_MOST_AT_ONE_SIZE = 10
_MOST_REJECTIONS = 3  # of a stop that seems near the top, but is noisy or at a saddle
_MOST_WORK = 3e8  # of an E-step whose draws were not given, in evaluations of a density
# In log-likelihood: the promise, the check that ends a run, and the Monte Carlo error to aim for.
PROMISE = 0.5
_LEAST_SHORTFALL = 0.02
_LOSS_EACH, _MOST_LOSS = 0.001, 0.1


class Schedule(NamedTuple):
    """What the user fixed; None leaves the choice to the run."""

    iterations: int | None = None
    draws: int | None = None
    average_last: int | None = None
    maxiter: int | None = None

    @property
    def most_iterations(self) -> int:
        return self.iterations or self.maxiter or _MOST_ITERATIONS


class Pace:
    """Chooses the draws and the end.

    The draws grow whenever a step is swamped by its Monte Carlo error, as in Levine and Casella
    (2001), until the error of an average of such steps is small enough to stop.
    """

    def __init__(self, chain: Chain, schedule: Schedule) -> None:
        self._chain, self._schedule = chain, schedule
        self._aim = min(_LOSS_EACH * max(len(chain.x), 1), _MOST_LOSS)
        affordable = int(max(_MOST_WORK / chain.surface.sampler.load, 4 * _FIRST_DRAWS))
        self._most_draws = schedule.draws or min(1 << affordable.bit_length() - 1, MOST_DRAWS)
        self.draws = schedule.draws or _FIRST_DRAWS
        self._least_window = schedule.average_last or _WINDOW
        self._at_this_size = self._settled = self._rejected = 0

    @property
    def is_precise(self) -> bool:
        noise = self._chain.curvature.noise
        return self._settled >= max(self._least_window, noise / (2 * self._aim))

    @property
    def is_over(self) -> bool:
        """Whether the run has had its iterations, or cannot settle with the most draws it gets."""
        schedule = self._schedule
        is_free = not (schedule.iterations or schedule.draws or schedule.maxiter or self._settled)
        is_stuck = self.draws == self._most_draws and self._at_this_size >= 2 * _MOST_AT_ONE_SIZE
        return len(self._chain.iterates) == schedule.most_iterations or (is_free and is_stuck)

    @property
    def is_calm(self) -> bool:
        """Near the top, a fixed schedule is calm if it has time to spare or too few draws."""
        if not (self._schedule.iterations and self._chain.iterates):
            return False
        noise = self._chain.curvature.noise
        is_long = self._schedule.iterations >= _LONG_SCHEDULE
        return (is_long or noise > PROMISE) and self._chain.gain < 5 * noise + 1

    @property
    def window(self) -> int:
        done, (iterations, _, average_last, _) = len(self._chain.iterates), self._schedule
        automatic = round(_WINDOW_SHARE * done) if iterations else self._settled
        return min(average_last or max(automatic, 1), done)

    def update(self) -> None:
        self._at_this_size += 1
        noise = self._chain.curvature.noise
        is_swamped = self._chain.gain < (6 if self._settled else 3) * (noise + self._aim / 3)
        excess = noise / (self._aim * self._least_window)
        if self.draws < self._most_draws and not self._settled:
            if is_swamped and excess > 1:
                return self._grow(4 if excess > 6 else 2)
            # Skewed weights can leave more error than the halves show.
            patience = 3 if self._chain.gain < 10 * noise else _MOST_AT_ONE_SIZE
            if not is_swamped and self._at_this_size > patience:
                return self._grow(2)
        self._settled = self._settled + 1 if is_swamped else 0
        return None

    def accepts(self, conclusion: Conclusion) -> bool:
        """Whether the last, larger E-step bears out the stop. If not, the run goes on."""
        allowed = max(2 * self._aim, _LEAST_SHORTFALL) * 2**self._rejected
        noise = conclusion.curvature.noise
        is_near = conclusion.shortfall < min(allowed + noise, PROMISE)
        is_firm = noise < 2 * allowed and not conclusion.is_saddle
        if is_near and (is_firm or self._rejected >= _MOST_REJECTIONS):
            return True
        self._rejected += 1
        self._grow(2)
        return False

    def _grow(self, factor: int) -> None:
        self.draws = min(factor * self.draws, self._most_draws)
        self._at_this_size = self._settled = 0
