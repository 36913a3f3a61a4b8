"""Importing the package loads little beyond statsmodels' base model."""

import subprocess
import sys

DEFERRED = (
    "joblib",
    "matplotlib",
    "tqdm",
    "lvmodels.diagnostics.patterns",
    "lvmodels.engine.mcem",
    "lvmodels.engine.prediction",
    "lvmodels.engine.quadrature.quadrature",
    "lvmodels.engine.resampling.replicates",
    "lvmodels.results.rotation",
)
SCRIPT = """
import sys, statsmodels.base.model
before = set(sys.modules)
import lvmodels
print(*set(sys.modules) - before)
"""


def test_optional_parts_load_on_first_use():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert "lvmodels.api.gllamm" in loaded
    assert [name for name in loaded if name.startswith(DEFERRED)] == []
