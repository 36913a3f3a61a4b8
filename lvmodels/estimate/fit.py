"""The record of a maximisation: what was asked for, how it ended, and what it found."""

from dataclasses import dataclass
from enum import Enum, auto

from lvmodels.arrays import Floats
from lvmodels.estimate.criterion import Term

#: Starts that end this close in log-likelihood found the same maximum.
SAME_MAXIMUM = 0.01
#: The default limit on Newton's steps; most fits take under 20.
USUAL_STEPS = 200


@dataclass(frozen=True)
class FitOptions:
    """How to maximise. None leaves the choice to the fit."""

    integration: str = "auto"
    points: int | None = None
    starts: int | None = None
    maxiter: int | None = None
    terms: tuple[Term, ...] = ()  # added to the log-likelihood, to make the criterion

    @property
    def most_steps(self) -> int:
        return USUAL_STEPS if self.maxiter is None else self.maxiter


class Status(Enum):
    """How a climb, or a whole fit, ended."""

    CONVERGED = auto()
    OUT_OF_STEPS = auto()
    STALLED = auto()  # no step helps, though the derivatives say that one should
    AT_EDGE = auto()  # the step leaves the parameter space
    DIVERGED = auto()  # an estimate runs away, so there may be no finite maximum
    OUT_OF_POINTS = auto()  # more mass points than were allowed would raise the likelihood
    UNSETTLED = auto()  # Monte Carlo EM was still moving, or ended short of the maximum


@dataclass(frozen=True)
class Integration:
    """The rule that a fit used, and how far a finer rule moves its results.

    Attributes
    ----------
    method : str
        What was asked for: ``"auto"``, ``"adaptive"``, ``"hermite"``, ``"laplace"`` or ``"qmc"``.
    rule : str
        What was used, in words.
    points : int or None
        The points that were asked for.
    dimensions : int
        Dimensions integrated jointly by numerical means.
    llf_error : float
        The change in the log-likelihood.
    estimate_shift : float
        The largest change in an estimate, in standard errors.
    se_change : float
        The largest relative change in a standard error.
    accurate : bool
        Whether all three are within the limits that ``"auto"`` promises.
    """

    method: str
    rule: str
    points: int | None
    dimensions: int
    llf_error: float
    estimate_shift: float
    se_change: float
    accurate: bool

    def __str__(self) -> str:
        return self.rule


@dataclass(frozen=True, eq=False)
class Fit:
    """A maximum of the criterion, in plain arrays.

    ``loglike`` and ``cluster_scores`` are the likelihood's alone; ``score`` and ``information``
    include the terms. Under REML the information has no part between fixed effects and variances.

    ``information`` and ``jacobian`` are by the optimiser's coordinates, one for each free
    parameter. These do not depend on the units of the data: a step of length 1 changes the linear
    predictors by about 1 in root mean square. An SD of zero or a correlation of one is an
    ordinary stationary point in them.
    """

    values: Floats  # every parameter on the printed scale, fixed ones included
    loglike: float
    information: Floats  # (free, free): minus the Hessian
    jacobian: Floats  # (parameters, free): of `values`
    score: Floats  # (free,): what is left of it
    # (clusters, free), without top-level weights; only if the fit was asked for them
    cluster_scores: Floats | None
    boundary: tuple[int, ...]  # parameters at the edge of their range
    status: Status
    message: str  # the same for the user; empty if it converged
    iterations: int
    integration: Integration
    options: FitOptions
    start_loglikes: tuple[float, ...] = ()  # the criterion reached from each start, if several
    term_values: tuple[float, ...] = ()  # of `FitOptions.terms`, and then of any priors
    culprit: int | None = None  # the parameter that ran away, if it diverged
    correlation_root: Floats | None = None  # as in `Structure`

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    @property
    def vanished(self) -> list[int]:
        """The parameters on the boundary that are zero. A prior may put an edge elsewhere."""
        return [number for number in self.boundary if not self.values[number]]

    @property
    def criterion(self) -> float:
        """What was maximised."""
        return self.loglike + sum(self.term_values)
