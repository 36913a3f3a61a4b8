"""How every benchmark times a call."""

import statistics
import time

REPEATS = 5
PATIENCE = 3  # seconds, after which a slow call is not repeated


def median_seconds(function, repeats=REPEATS):
    """The median time of a call, with no warm-up, and its result."""
    seconds = []
    while len(seconds) < repeats and sum(seconds) < PATIENCE:
        result = None  # so that two results are never in memory together
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result
