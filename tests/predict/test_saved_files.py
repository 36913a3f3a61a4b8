"""Predictions from files of the first format, in a process that never saw the data."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "reference" / "saved" / "format-1"
CODE = """
import json
import pandas as pd
from statsmodels.iolib.smpickle import load_pickle
new = pd.DataFrame(json.load(open("expected.json"))["new"]).assign(arm="a")
for name in ["mixed.pkl", "mixed-without-data.pkl"]:
    res = load_pickle(name)
    zero = res.predict(new, latent="zero")
    print(*res.predict(new.assign(arm="b")) / zero, zero.sum())
    print(res.exp_params().estimate["arm[T.b]"])
"""


def test_old_files_predict_in_a_fresh_process():
    params = json.loads((FOLDER / "expected.json").read_text())["files"]["mixed.pkl"]["params"]
    run = subprocess.run([sys.executable, "-c", CODE], cwd=FOLDER, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    whole, bare = np.array(run.stdout.split(), dtype=float).reshape(2, -1)
    ratio = np.exp(params["arm[T.b]"])
    assert whole[:-2] == pytest.approx(ratio * np.exp(params["sd[g:Intercept]"] ** 2 / 2))
    assert whole[-1] == pytest.approx(ratio)
    assert bare == pytest.approx(whole)
