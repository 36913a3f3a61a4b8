"""Tables of derivatives, and the chain rules that the families share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement

import numpy as np

from lvmodels.arrays import Floats

#: Derivatives under the sorted variables that they are taken by; ``()`` holds the value.
Table = dict[tuple[int, ...], Floats]

#: Counts and shapes multiply rounding errors. Beyond this they take a more careful path.
LARGE = 256.0
#: The `Density.information` of a response that single precision would spoil.
NEEDS_DOUBLE = 1e9


@dataclass
class Derivatives:
    """A log-density and its derivatives by predictor.

    Keys are sorted predictor numbers, and a missing key is zero. ``value`` has the full broadcast
    shape; a derivative may have any shape that broadcasts to it. No array shares memory with an
    input or with another, so the caller may overwrite them.
    """

    value: Floats
    first: dict[int, Floats] = field(default_factory=dict)
    second: Mapping[tuple[int, int], Floats] = field(default_factory=dict)
    third: dict[tuple[int, int, int], Floats] = field(default_factory=dict)


def aligned(y: Floats, trials: Floats | None, eta: Sequence[Floats]) -> tuple[Floats, list[Floats]]:
    """``y`` and the predictors in one dtype, the first predictor with the full shape.

    Whatever is computed from that predictor can then be updated in place.
    """
    dtype = np.result_type(*eta)
    eta = [predictor.astype(dtype, copy=False) for predictor in eta]
    shapes = {array.shape for array in (y, trials, *eta) if array is not None}
    if len(shapes) > 1 and (shape := np.broadcast_shapes(*shapes)) != eta[0].shape:
        eta[0] = np.broadcast_to(eta[0], shape)
    return y.astype(dtype, copy=False), eta


def doubled(*arrays: Floats) -> list[Floats]:
    return [array.astype(np.float64, copy=False) for array in arrays]


def largest(array: Floats) -> float:
    return float(array.max(initial=-np.inf))


def smallest(array: Floats) -> float:
    return float(array.min(initial=np.inf))


def exp_limit(array: Floats) -> float:
    """Up to this, a few exponentials can be summed or inverted in the array's dtype."""
    return 80.0 if array.dtype == np.float32 else 700.0


def collapsed(array: Floats) -> Floats:
    """One element, with the same number of axes, if all are equal; otherwise the array."""
    if array.size > 1 and array.min() == array.max():
        return array[(slice(1),) * array.ndim]
    return array


def by_count(
    function: Callable[[Floats, Floats], Sequence[Floats]], counts: Floats, other: Floats
) -> list[Floats]:
    """``function(counts, other)``, looked up if ``other`` is one number and counts recur."""
    most = largest(counts)
    if (
        other.size == 1
        and 0 <= most < counts.size / 2 - 1
        and np.array_equal(counts, whole := counts.astype(int))
    ):
        return [
            term[whole] for term in function(np.arange(most + 1, dtype=counts.dtype), other.ravel())
        ]
    return list(function(counts, other))


def keys(variables: Sequence[int], order: int) -> Iterator[tuple[int, ...]]:
    """Every derivative of order 1 to ``order``, the lowest first."""
    for size in range(1, order + 1):
        yield from combinations_with_replacement(variables, size)


def wanted(wrt: Sequence[int] | None, count: int) -> Sequence[int]:
    return range(count) if wrt is None else sorted(wrt)


def in_one_variable(series: Sequence[Floats], variable: int = 0) -> Table:
    """The table of a value and its successive derivatives."""
    return {(variable,) * order: term for order, term in enumerate(series)}


def as_derivatives(table: Table, dtype: np.dtype) -> Derivatives:
    second: dict[tuple[int, int], Floats] = {}
    found = Derivatives(table[()].astype(dtype, copy=False), second=second)
    for key, term in table.items():
        term = term.astype(dtype, copy=False)
        match key:
            case (i,):
                found.first[i] = term
            case (i, j):
                second[i, j] = term
            case (i, j, k):
                found.third[i, j, k] = term
    return found


def as_table(found: Derivatives) -> Table:
    table: Table = {(): found.value} | {(place,): term for place, term in found.first.items()}
    table.update([*found.second.items(), *found.third.items()])
    return table


def add_to(table: Table, other: Table) -> None:
    """Add in place where the entry exists, and otherwise take over the other's array."""
    for key, term in other.items():
        if key in table:
            table[key] += term
        else:
            table[key] = term


def compose(outer: Sequence[Floats], inner: Table, variables: Sequence[int]) -> Table:
    """The table of f(g), from f's value and successive derivatives and the table of g."""
    table: Table = {(): outer[0]}
    for key in keys(variables, len(outer) - 1):
        slopes = [inner[(variable,)] for variable in key]
        term = outer[len(key)] * slopes[0]
        for slope in slopes[1:]:
            term *= slope
        if len(key) > 1 and key in inner:
            term += outer[1] * inner[key]
        if len(key) == 3:
            pairs = [(key[:n] + key[n + 1 :], slope) for n, slope in enumerate(slopes)]
            # One factor at a time: two may overflow where the product does not.
            term += sum(outer[2] * slope * inner[pair] for pair, slope in pairs if pair in inner)
        table[key] = term
    return table


def add_scale(
    table: Table, z: Sequence[Floats], shrink: Floats, order: int, by_scale: bool
) -> None:
    """Turn the table of f(z) into that of f(x * shrink), with ``shrink = exp(-log scale)``.

    The log scale is the variable after the last of ``z``. Raising it shrinks every x alike, so
    derivatives by it follow from the others (Euler's relation), which must all be in the table.
    """
    scale = len(z)
    if by_scale:
        for key in keys(range(scale + 1), order):
            if key[-1] == scale:
                rest = key[:-1]
                degree = sum(variable < scale for variable in rest)
                term = -degree * table[rest] if degree and rest in table else 0.0
                for variable, values in enumerate(z):
                    if (higher := tuple(sorted((*rest, variable)))) in table:
                        term = term - values * table[higher]
                table[key] = np.asarray(term)
    for key, term in table.items():
        # One factor at a time: a power of `shrink` may overflow where the product does not.
        for variable in key:
            if variable < scale:
                term = term * shrink
        table[key] = term
