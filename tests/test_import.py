"""Importing the package loads little beyond statsmodels' base model."""

import subprocess
import sys

DEFERRED = (
    "joblib",
    "matplotlib",
    "tqdm",
    "lvmodels.diagnostics.patterns",
    "lvmodels.estimate.mcem",
    "lvmodels.integrate.quadrature.integrator",
    "lvmodels.factor.rotation",
)
SCRIPT = """
import sys, statsmodels.base.model
before = set(sys.modules)
import lvmodels
print(*set(sys.modules) - before)
"""


def test_optional_parts_load_on_first_use():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert "lvmodels.api.model" in loaded
    assert [name for name in loaded if name.startswith(DEFERRED)] == []
