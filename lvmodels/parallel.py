"""Spreading blocks of array work over threads, and whole fits over joblib's workers."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import NamedTuple, TypeVar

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


class _OneBlasThread:
    """BLAS's limit belongs to the process: the first thread in sets it, and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_blas().limit(limits=1))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


_one_blas_thread = _OneBlasThread()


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

        cleanup.enter_context(_one_blas_thread)
        cleanup.callback(_pool.reset, _pool.set(pool))
        yield


def map_blocks(
    function: Callable[[Item], Result], blocks: Sequence[Item], threaded: bool = True
) -> Iterator[Result]:
    """``function`` of each block, in order, so that sums do not depend on the number of threads.

    Floating-point warnings are off: trial points may overflow, and callers test for finiteness.
    """

    def quietly(block: Item) -> Result:
        with np.errstate(all="ignore"):
            return function(block)

    pool = _pool.get() if threaded else None
    return map(quietly, blocks) if pool is None or len(blocks) < 2 else pool().map(quietly, blocks)


class ProcessLimits(NamedTuple):
    """When a series of jobs moves to other processes."""

    timed_seconds: float = 0.25  # spent here first, to learn how long a job takes
    least_seconds: float = 5.0  # less work does not repay starting processes
    # A longer job spends its time in passes that threads share, and may be too large to copy.
    longest_job: float = 2.0
    most_workers: int = 8


def map_jobs(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    n_jobs: int | None = None,
    done: Callable[[Result], None] | None = None,
) -> list[Result]:
    """``function`` of each item, in order. ``done`` is called here as each result arrives.

    ``n_jobs=None`` follows `joblib.parallel_config`; without one, the jobs run here in turn, with
    the usual threads. ``function`` is sent to other processes, so it should hold only arrays and
    the engine's records, and take any randomness from its item.
    """
    from joblib import Parallel, delayed, effective_n_jobs
    from joblib.parallel import get_active_backend

    streams = get_active_backend()[0].supports_return_generator
    own_threads = None if effective_n_jobs(n_jobs) == 1 else 1
    jobs = (delayed(_run)(function, item, own_threads) for item in items)
    results = []
    with threads():
        for result in Parallel(n_jobs, return_as="generator" if streams else "list")(jobs):
            results.append(result)
            if done:
                done(result)
    return results


def map_many_jobs(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    n_jobs: int | None,
    done: Callable[[Result], None],
    limits: ProcessLimits = ProcessLimits(),  # noqa: B008
) -> list[Result]:
    """`map_jobs`, except that by default a long series of short jobs uses a process per core."""
    from joblib import cpu_count, effective_n_jobs
    from joblib.parallel import get_active_backend

    backend, configured = get_active_backend()
    if n_jobs or configured or backend.nesting_level or effective_n_jobs(None) > 1:
        return map_jobs(function, items, n_jobs, done)
    results, began, spent = list[Result](), time.perf_counter(), 0.0
    while spent < limits.timed_seconds and len(results) < len(items):
        results.append(_run(function, items[len(results)], None))
        done(results[-1])
        spent = time.perf_counter() - began
    rest, each = items[len(results) :], spent / max(1, len(results))
    if each < limits.longest_job and each * len(rest) > limits.least_seconds:
        n_jobs = min(cpu_count(), limits.most_workers)
    return results + map_jobs(function, rest, n_jobs, done)


def _run(function: Callable[[Item], Result], item: Item, own_threads: int | None) -> Result:
    from joblib import parallel_config

    # Jobs within a job, such as a replicate's starts, stay with their worker.
    with threads(own_threads), parallel_config("sequential", n_jobs=1):
        return function(item)
