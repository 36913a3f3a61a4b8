import os

import pytest
from joblib import cpu_count

from lvmodels.parallel import ProcessLimits, map_many_jobs


@pytest.mark.parametrize("least_seconds, moves", [(0, True), (60, False)])
def test_only_a_long_series_moves_to_other_processes(least_seconds, moves):
    limits, arrived = ProcessLimits(1e-9, least_seconds, most_workers=2), []
    found = map_many_jobs(lambda n: (n, os.getpid()), range(5), None, arrived.append, limits)
    assert found == arrived and [number for number, _ in found] == [*range(5)]
    assert found[0][1] == os.getpid()
    assert (found[-1][1] != os.getpid()) == (moves and cpu_count() > 1)
