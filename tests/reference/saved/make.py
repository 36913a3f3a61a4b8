"""Save fits in the current format, beside what they gave before they were saved.

Run it once for each new format. The files of a released format are never made again: the tests
open them all, to show that old files still work.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import lvmodels as lv
from lvmodels.storage import FORMAT

HERE = Path(__file__).parent


def frame():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(15), 8)
    data = pd.DataFrame({"g": [f"g{k}" for k in group], "x": rng.uniform(0, 9, 120).round(2)})
    data["arm"] = rng.choice(["a", "b", "c"], 120)
    data["y"] = rng.poisson(np.exp(0.1 * data.x + rng.normal(0, 0.7, 15)[group]))
    factors = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], 120).repeat(3, axis=1)
    items = pd.DataFrame(1.3 * factors + rng.normal(size=(120, 6))).round(2).add_prefix("i")
    return data.join(items).assign(visit=np.tile(np.arange(8), 15), half=np.arange(120) % 2)


def fits(data):
    """Each name with its results, and whether to remove the data."""
    formula = "y ~ center(i0) + bs(x, df=3) + arm + (1 | g)"
    mixed = lv.GLLAMM.from_formula(formula, data, family="poisson").fit(cov_type="robust")
    items = "i0 + i1 + i2 + i3 + i4 + i5 ~ 1"
    factors = lv.FactorModel.from_formula(items, data, factors=2, family="gaussian")
    yield "mixed", mixed, False
    yield "mixed-without-data", mixed, True
    yield "rotated", factors.fit(rotation="oblimin"), False
    counts = lv.GLLAMM.from_formula("y ~ x + (1 | g)", data, family="poisson")
    yield "mcem", counts.fit_mcem(iterations=20, draws=100, rng=0), False
    yield "npml-without-data", counts.fit_npml(), True
    yield "unconverged", counts.fit({"x": 0.5}, integration="adaptive", points=5, maxiter=1), False
    serial = lv.GLLAMM.from_formula("i0 ~ arm + (1 | g)", data, residual="ar1(visit | g)")
    yield "serial-without-data", serial.fit(ddf="kenward-roger"), True

    scales = {"a": "i0 + i1 + i2", "b": "i3 + i4 + i5"}
    gaussian = partial(lv.FactorModel.from_formula, "~ 1", data, factors=scales, family="gaussian")
    groups = gaussian(by="half", equal=["loadings", "intercepts"], free=["i2:Intercept"])
    yield "groups-without-data", groups.fit(), True
    yield "mediator", gaussian(structural=["x ~ a", "b ~ a + x"]).fit(), False
    priors = {"sd[*]": stats.gamma(2, scale=10), "inflate[Intercept]": stats.norm(-2, 1)}
    mixed_model = partial(lv.GLLAMM.from_formula, data=data)
    inflated = mixed_model("y ~ x + (1 | g)", family="poisson", inflation="1", priors=priors)
    yield "inflated-with-priors", inflated.fit(), False
    yield "censored", mixed_model("i0 ~ i1 + (1 | g)", censored=(-1, "x")).fit(), False
    answers = " + ".join(f"I(i{k} > 0)" for k in range(6)) + " ~ 1"
    seen = data[(data.filter(like="i").iloc[:, :6] > 0).any(axis=1)]
    binary = partial(lv.FactorModel.from_formula, answers, factors=1, family="binomial")
    yield "guessing-without-data", binary(data, guessing=0.05).fit(), True
    yield "captures", binary(seen, truncated=True).fit(), False


if __name__ == "__main__":
    folder = HERE / f"format-{FORMAT}"
    folder.mkdir(exist_ok=True)
    data = frame()
    new = data[(data["i0"] > 0)][:12]
    expected = {"new": new.to_dict("list"), "files": {}}
    for name, res, remove_data in fits(data):
        res.save(folder / f"{name}.pkl", remove_data=remove_data)
        expected["files"][f"{name}.pkl"] = {
            "params": res.params.to_dict(),
            "bse": res.bse.tolist(),
            "llf": res.llf,
            "scores": res.latent_scores(data=new).mean.to_numpy().tolist(),
        }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
