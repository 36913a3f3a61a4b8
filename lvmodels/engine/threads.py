"""Spreading blocks of array work over threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# Beyond this, threads mostly wait for each other's turn at the interpreter.
_MOST_THREADS = 8

# The pool is made on first use, so that small fits never pay for it.
_pool: ContextVar[Callable[[], ThreadPoolExecutor] | None] = ContextVar("pool", default=None)


@cache
def _blas() -> ThreadpoolController:
    # Freeing one large array makes glibc keep smaller ones for reuse. Without that, the page
    # faults of fresh temporaries double the time of a pass.
    np.empty(30 << 20, dtype=np.uint8)
    return ThreadpoolController().select(user_api="blas")


@cache
def _cores() -> int:
    from joblib import cpu_count

    return int(cpu_count())


@contextmanager
def threads(n_jobs: int | None = None) -> Iterator[None]:
    """Let `map_blocks` use this many threads (None: the cores), with BLAS held to one.

    Negative numbers count back from all cores, as in joblib. Within another such context, None
    keeps that one's threads.
    """
    if n_jobs is None and _pool.get() is not None:
        yield
        return
    with ExitStack() as cleanup:

        @cache
        def pool() -> ThreadPoolExecutor:
            count = min(_cores(), _MOST_THREADS) if n_jobs is None else n_jobs
            made = ThreadPoolExecutor(count if count > 0 else max(1, _cores() + 1 + count))
            cleanup.callback(made.shutdown, cancel_futures=True)
            return made

        cleanup.enter_context(_blas().limit(limits=1))
        cleanup.callback(_pool.reset, _pool.set(pool))
        yield


def map_blocks(function: Callable[[Item], Result], blocks: Sequence[Item]) -> Iterator[Result]:
    """``function`` of each block, in order, so that sums do not depend on the number of threads.

    Floating-point warnings are off: trial points may overflow, and callers test for finiteness.
    """

    def quietly(block: Item) -> Result:
        with np.errstate(all="ignore"):
            return function(block)

    pool = _pool.get()
    return map(quietly, blocks) if pool is None or len(blocks) < 2 else pool().map(quietly, blocks)
