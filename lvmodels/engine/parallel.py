"""Spreading whole fits over joblib's workers."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from lvmodels.engine.threads import threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_TIMED_SECONDS = 0.25
# Less work does not repay starting processes.
_LEAST_SECONDS = 5.0
# A longer job spends its time in passes that threads share, and may be too large to copy.
_LONGEST_JOB = 2.0
_MOST_WORKERS = 8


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

    own_threads = None if effective_n_jobs(n_jobs) == 1 else 1
    jobs = (delayed(_run)(function, item, own_threads) for item in items)
    results = []
    with threads():
        for result in Parallel(n_jobs, return_as="generator")(jobs):
            results.append(result)
            if done:
                done(result)
    return results


def map_many_jobs(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    n_jobs: int | None,
    done: Callable[[Result], None],
) -> list[Result]:
    """`map_jobs`, except that by default a long series of short jobs uses a process per core."""
    from joblib import cpu_count, effective_n_jobs
    from joblib.parallel import get_active_backend

    backend, configured = get_active_backend()
    if n_jobs or configured or backend.nesting_level or effective_n_jobs(None) > 1:
        return map_jobs(function, items, n_jobs, done)
    results, began, spent = list[Result](), time.perf_counter(), 0.0
    while spent < _TIMED_SECONDS and len(results) < len(items):
        results.append(_run(function, items[len(results)], None))
        done(results[-1])
        spent = time.perf_counter() - began
    rest, each = items[len(results) :], spent / max(1, len(results))
    if each < _LONGEST_JOB and each * len(rest) > _LEAST_SECONDS:
        n_jobs = min(cpu_count(), _MOST_WORKERS)
    return results + map_jobs(function, rest, n_jobs, done)


def _run(function: Callable[[Item], Result], item: Item, own_threads: int | None) -> Result:
    from joblib import parallel_config

    # Jobs within a job, such as a replicate's starts, stay with their worker.
    with threads(own_threads), parallel_config("sequential", n_jobs=1):
        return function(item)
