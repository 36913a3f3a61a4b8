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
#: From this length of every side, a product costs far more than finding its factors' zeros.
LONG_SIDE = 200


def for_products(matrix: Floats) -> Any:
    """The matrix, as a sparse one if that is quicker to multiply by, as with many items."""
    if matrix.size < _MANY_ENTRIES:
        return matrix
    if matrix.strides[0] < matrix.strides[1]:  # read it in the order of memory
        return for_products(matrix.T).T
    present = matrix != 0
    if np.count_nonzero(present) > _SPARSE_SHARE * matrix.size:
        return matrix
    rows, columns = np.divmod(np.flatnonzero(present), matrix.shape[1])
    return sparse.csr_array((matrix[rows, columns], (rows, columns)), matrix.shape)


def product(left: Floats, right: Floats, weight: Floats | None = None) -> Floats:
    """``left @ diag(weight) @ right``, of matrices or of two stacks. Many zeros cost little."""
    if min(*left.shape[-2:], right.shape[-1]) >= LONG_SIDE:
        if left.ndim == 3:
            weights = [None] * len(left) if weight is None else weight
            return np.array([product(*own) for own in zip(left, right, weights, strict=True)])
        left, right = for_products(left), for_products(right)
    if weight is not None and left.size < right.size:  # a sparse one's size is what it holds
        left = left * weight[..., None, :]
    elif weight is not None:
        right = right * weight[..., None]
    found: Any = left @ right
    return np.asarray(found if isinstance(found, np.ndarray) else found.toarray())


def sandwiched(outer: Floats, inner: Floats) -> Floats:
    """``outer @ inner @ outer.T``"""
    return product(product(outer, inner), outer.T)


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
