"""Spreading whole fits over joblib's workers."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from joblib import Parallel, delayed, effective_n_jobs, parallel_config

from lvmodels.engine.threads import threads

Item = TypeVar("Item")
Result = TypeVar("Result")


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
    own_threads = None if effective_n_jobs(n_jobs) == 1 else 1
    jobs = (delayed(_run)(function, item, own_threads) for item in items)
    results = []
    with threads():
        for result in Parallel(n_jobs, return_as="generator")(jobs):
            results.append(result)
            if done:
                done(result)
    return results


def _run(function: Callable[[Item], Result], item: Item, own_threads: int | None) -> Result:
    # Jobs within a job, such as a replicate's starts, stay with their worker.
    with threads(own_threads), parallel_config(n_jobs=1):
        return function(item)
