"""The benchmark runs from end to end."""

import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[1] / "benchmarks" / "run.py"


@pytest.mark.skipif(sys.platform == "win32", reason="peak memory is read with os.wait4")
def test_tiny_workload_reaches_the_maximum():
    command = [sys.executable, RUN, "tiny", "--threads", "1", "--no-peers"]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    header, _, row = ([cell.strip() for cell in line.split("|")] for line in table.splitlines()[:3])
    cells = dict(zip(header, row, strict=True))
    assert cells["Workload"] == "tiny"
    assert abs(float(cells["Loss"])) < 0.01
