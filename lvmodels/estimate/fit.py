"""The record of a maximisation."""

from dataclasses import dataclass

from lvmodels.arrays import Floats

#: How `Fit.message` ends when an estimate runs away.
NO_MAXIMUM = "there may be no finite maximum"
OUT_OF_STEPS = "it reached the limit on iterations"

#: Starts that end this close in log-likelihood found the same maximum.
SAME_MAXIMUM = 0.01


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
    """A maximum, in plain arrays.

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
    converged: bool
    message: str  # why it stopped, if not converged
    iterations: int
    integration: Integration
    start_loglikes: tuple[float, ...] = ()  # the maximum reached from each start, if several

    @property
    def diverged(self) -> bool:
        return self.message.endswith(NO_MAXIMUM)
