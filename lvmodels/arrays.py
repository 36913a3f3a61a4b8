"""Array types, and sorting, grouping and dividing by integer codes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

# The names tell the reader what an array holds; NumPy's stubs cannot follow dtypes through
# arithmetic, so all three accept any.
Floats = NDArray[Any]
Ints = NDArray[Any]
Bools = NDArray[Any]

# Sparse products are the quicker from this many entries on, if at most this share is not zero.
_MANY_ENTRIES, _SPARSE_SHARE = 60_000, 0.02


def for_products(matrix: Floats) -> Any:
    """The matrix, as a sparse one if that is quicker to multiply by, as with many items."""
    if matrix.size < _MANY_ENTRIES:
        return matrix
    places = np.flatnonzero(matrix != 0)
    if len(places) > _SPARSE_SHARE * matrix.size:
        return matrix
    rows, columns = np.divmod(places, matrix.shape[1])
    return sparse.csr_array((matrix[rows, columns], (rows, columns)), matrix.shape)


def sandwiched(outer: Any, inner: Floats) -> Floats:
    """``outer @ inner @ outer.T`` for a symmetric ``inner``, as suits a sparse ``outer``."""
    found = outer @ (outer @ (for_products(inner) if sparse.issparse(outer) else inner)).T
    return np.asarray(found.toarray() if sparse.issparse(found) else found)


def stable_order(keys: Ints) -> Ints:
    """``argsort`` of non-negative integers, which is faster with places joined to the keys."""
    places = np.arange(len(keys))
    if (keys[1:] >= keys[:-1]).all():
        return places
    bits = len(keys).bit_length()
    return np.sort((keys.astype(np.int64) << bits) | places) & ((1 << bits) - 1)


def members_of(owner: Ints, wanted: Ints, size: int) -> tuple[Ints, Ints]:
    """The members of each wanted owner in turn, and the place in ``wanted`` that each serves."""
    counts = np.bincount(owner, minlength=size)
    place = np.repeat(np.arange(len(wanted)), counts[wanted])
    within = np.arange(len(place)) - np.searchsorted(place, place)
    starts = (np.cumsum(counts) - counts)[wanted]
    return stable_order(owner)[starts[place] + within], place


def even_parts(load: Floats, count: float) -> list[Ints]:
    """The places in ``load``, cut into at most ``count`` runs with about equal totals."""
    part = ((np.cumsum(load) - load / 2) * (count / load.sum())).astype(int)
    return np.split(np.arange(len(load)), np.flatnonzero(np.diff(part)) + 1)
