"""What a formula's means, SDs and knots are learnt from."""

from typing import Any

import numpy as np
from patsy import stateful_transform
from patsy.state import Standardize

from lvmodels.arrays import Floats, Ints

_MOST_REPEATED = 10_000_000
_FRACTION_STEPS = 10_000  # to a row, on average


def repeats(frequencies: Floats) -> Ints:
    """How often to repeat each row. Fractional or huge frequencies are kept in proportion."""
    total, most = frequencies.sum(), max(_MOST_REPEATED, 4 * len(frequencies))
    if total <= most and (frequencies % 1 == 0).all():
        return frequencies.astype(int)
    size = min(most, _FRACTION_STEPS * len(frequencies))
    ends = np.rint(np.cumsum(frequencies) * (size / total)).astype(int)
    # Every row stays, so that a spline's range covers it.
    return np.maximum(np.diff(ends, prepend=0), 1)


class _Standardize(Standardize):
    """Patsy's, without its Python loop over rows. All rows come as one chunk."""

    def memorize_chunk(self, x: Any, *options: Any, **named: Any) -> None:
        values = np.asarray(x, dtype=float).reshape(len(x), -1)
        self.current_n, self.current_mean = len(values), values.mean(0)
        self.current_M2 = len(values) * values.var(0)


standardize = stateful_transform(_Standardize)
