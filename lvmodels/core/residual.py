"""The correlation ``R`` of one subject's errors, as a function of the occasions of its responses.

Subjects are the units of the innermost level. Their errors have the covariance ``D R D``, where
``D`` holds each response's sigma.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from lvmodels.arrays import Floats, Ints

# It lets a continuous-time correlation of exactly 0 be in range.
_SLACK = 1e-300


class Form(Enum):
    TABLE = auto()  # each pair of occasions has its parameter, or none
    EQUAL = auto()  # rho for every pair
    POWER = auto()  # rho ** lag
    DECAY = auto()  # rho ** distance, whose coefficient is the log rate, ``log(-log(rho))``


@dataclass(frozen=True, eq=False)
class ResidualCorrelation:
    """Its coefficients are its parameters' values, except as `Form.DECAY` says."""

    form: Form
    parameters: Ints
    table: Ints | None = None  # (occasions, occasions): places in ``parameters``, or -1
    largest: int = 2  # the most responses of one subject

    @property
    def occasions(self) -> int:
        """Of the table."""
        assert self.table is not None
        return len(self.table)

    @np.errstate(all="ignore")
    def matrices(self, occasions: Floats, coefficients: Floats) -> Floats:
        """(..., n, n) from (..., n) occasions."""
        if self.form is Form.TABLE:
            matrices = np.append(coefficients, 0)[self._places(occasions)]
        elif self.form is Form.DECAY:
            matrices = np.exp(-np.exp(coefficients[0]) * _distances(occasions))
        else:
            matrices = _powers(coefficients[0], self._lags(occasions))
        return np.where(np.eye(occasions.shape[-1], dtype=bool), 1, matrices)

    @np.errstate(all="ignore")
    def derivatives(self, occasions: Floats, coefficients: Floats) -> tuple[Floats, Floats | float]:
        """The (coefficients, patterns, n, n) slopes, and the second derivative by a lone one."""
        if self.form is Form.TABLE:
            return self._places(occasions) == np.arange(len(coefficients))[:, None, None, None], 0.0
        if self.form is Form.DECAY:
            decay = np.exp(coefficients[0]) * _distances(occasions)
            slope = -decay * np.exp(-decay)
            return slope[None], slope * (1 - decay)
        rho, lags = coefficients[0], self._lags(occasions)
        return _powers(rho, lags, 1)[None], _powers(rho, lags, 2)

    def coefficients(self, values: Floats) -> Floats:
        own = values[self.parameters]
        return log_rate(own) if self.form is Form.DECAY else own

    def margins(self, values: Floats) -> Floats:
        """A matrix, linear in the parameters, that is positive definite where they are in range."""
        constant, slopes = self._margins
        return constant + np.tensordot(values[self.parameters], slopes, 1)

    def in_range(self, values: Floats) -> bool:
        margins = self.margins(values)
        return bool(np.isfinite(margins).all() and np.linalg.eigvalsh(margins)[0] > 0)

    def inside(self, values: Floats, margin: float) -> Floats:
        """Its parameters, moved towards where no eigenvalue of `margins` is under ``margin``."""
        (constant, slopes), (spectrum, axes) = self._margins, np.linalg.eigh(self.margins(values))
        wanted = axes * np.maximum(spectrum, margin) @ axes.T - constant
        return np.tensordot(slopes, wanted) / np.square(slopes).sum(axis=(1, 2))

    def barrier(self, values: Floats) -> tuple[float, Floats, Floats]:
        """The log determinant of `margins`, with its gradient and Hessian by the parameters."""
        spectrum, axes = np.linalg.eigh(np.nan_to_num(self.margins(values)))
        root = axes / np.sqrt(spectrum)
        whitened = root.T @ self._margins[1] @ root
        flat = whitened.reshape(len(whitened), -1)
        return float(np.log(spectrum).sum()), np.trace(whitened, axis1=1, axis2=2), -flat @ flat.T

    def shares_of_least_margin(self, values: Floats) -> tuple[float, Floats]:
        """The least eigenvalue of `margins`, and how far each parameter moves it."""
        spectrum, axes = np.linalg.eigh(self.margins(values))
        return float(spectrum[0]), np.abs(axes[:, 0] @ self._margins[1] @ axes[:, 0])

    @cached_property
    def _margins(self) -> tuple[Floats, Floats]:
        if self.table is not None:
            paired = (self.table >= 0).any(axis=0)
            slopes = self.table[paired][:, paired] == np.arange(len(self.parameters))[:, None, None]
            return np.eye(paired.sum()), 1.0 * slopes
        constant = np.diag([1, _SLACK if self.form is Form.DECAY else 1.0])
        return constant, np.diag([-1.0, self.largest - 1 if self.form is Form.EQUAL else 1])[None]

    def _places(self, occasions: Floats) -> Ints:
        assert self.table is not None
        numbers = occasions.astype(int)
        return self.table[numbers[..., None], numbers[..., None, :]]

    def _lags(self, occasions: Floats) -> Floats:
        distances = _distances(occasions)
        return np.sign(distances) if self.form is Form.EQUAL else distances


def _powers(rho: Floats, lags: Floats, order: int = 0) -> Floats:
    """That derivative of ``rho ** lags``. Lags are whole numbers, and recur in a long series."""
    most = lags.max(initial=0)
    each = np.arange(most + 1) if most < lags.size else lags
    found = rho ** np.maximum(each - order, 0)
    for step in range(order):
        found *= each - step
    return np.asarray(found if each is lags else found[lags.astype(int)])


def _distances(occasions: Floats) -> Floats:
    return np.abs(occasions[..., None] - occasions[..., None, :])


@np.errstate(all="ignore")
def log_rate(rho: Floats) -> Floats:
    """``log(-log(rho))``; at 0, a rate that leaves no correlation at any distance."""
    return np.where(rho == 0, 200.0, np.log(-np.log(rho)))
