import copy
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.iolib.smpickle import load_pickle

import lvmodels as lv
from lvmodels import storage
from lvmodels.design.design import Design
from lvmodels.estimate.fit import FitOptions, Status

SAVED = sorted((Path(__file__).parents[1] / "reference" / "saved").glob("format-*/*.pkl"))


def fit(data, formula="passed ~ center(x) + arm + (1 | school)"):
    def halve(x):
        return x / 2

    return lv.GLLAMM.from_formula(formula, data, family="binomial").fit()


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_files_of_every_format_still_open(path):
    record = json.loads((path.parent / "expected.json").read_text())
    expected, new = record["files"][path.name], pd.DataFrame(record["new"])
    res = load_pickle(path)
    assert res.params.to_dict() == expected["params"]
    assert res.llf == expected["llf"]
    assert np.allclose(res.bse, expected["bse"], equal_nan=True)
    assert np.allclose(res.latent_scores(data=new).mean, expected["scores"], atol=2e-3)
    assert f"{res.llf:.3f}" in str(res.summary())


@pytest.mark.parametrize(
    "folder", sorted({path.parent for path in SAVED}), ids=lambda folder: folder.name
)
def test_files_of_every_format_fill_the_whole_record(folder):
    def opened(name):
        """Saved once more, so that what an earlier format gave must last in the current one."""
        return pickle.loads(pickle.dumps(load_pickle(folder / f"{name}.pkl")))

    stopped = opened("unconverged")._estimate.maximum
    assert stopped.status is Status.OUT_OF_STEPS
    assert (stopped.options.integration, stopped.options.points) == ("adaptive", 5)
    mixed, bare = opened("mixed"), opened("mixed-without-data")
    assert mixed._estimate.maximum.status is Status.CONVERGED
    assert mixed.cov_kwds == {"description": "robust (sandwich) over 15 clusters of g"}
    pd.testing.assert_frame_equal(bare.icc(), mixed.icc())
    pd.testing.assert_frame_equal(bare.exp_params(), mixed.exp_params())
    assert str(bare.identification().summary()) == str(mixed.identification().summary())
    rotated = opened("rotated")
    assert list(rotated.variances.index[:3]) == ["var[F1]", "var[F2]", "cov[F1,F2]"]
    assert np.allclose(rotated.rotate("varimax").rotate("oblimin").params, rotated.params, 0, 1e-5)
    assert len(opened("mcem").trace) == 20
    npml = opened("npml-without-data")
    assert npml._estimate.npml and npml.cov_re.shape == (1, 1)


def test_a_loaded_fit_keeps_its_options(logit):
    res = logit.model.fit(integration="adaptive", points=7, starts=2, maxiter=500)
    loaded = pickle.loads(pickle.dumps(res))
    assert loaded._estimate.maximum.options == FitOptions("adaptive", 7, 2, 500)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_estimates_and_the_summary_need_no_design(path, monkeypatch):
    monkeypatch.delattr(Design, "from_plain")
    res = load_pickle(path)
    assert res.conf_int().index.equals(res.pvalues.index)
    assert all(name in str(res.summary()) for name in res.params.index)


def test_there_are_files_of_the_current_format():
    assert f"format-{storage.FORMAT}" in {path.parent.name for path in SAVED}


def test_results_open_in_a_fresh_process(pupils, tmp_path):
    data = pupils.copy()
    res, local = fit(data), fit(data, "passed ~ halve(x) + (1 | school)")
    expected = [res.latent_scores(data=pupils[:20]).mean.sum().item()] * 2
    expected += [local.latent_scores().mean.abs().sum().item(), local.bse["halve(x)"]]
    data["x"] += 100
    res.save(tmp_path / "whole.pkl")
    res.save(tmp_path / "bare.pkl.gz", remove_data=True)
    local.save(tmp_path / "local.pkl")
    pupils[:20].to_csv(tmp_path / "new.csv")
    code = """
import pandas as pd
from statsmodels.iolib.smpickle import load_pickle
new = pd.read_csv("new.csv")
for name in ["whole.pkl", "bare.pkl.gz"]:
    res = load_pickle(name)
    res.summary()
    print(res.latent_scores(data=new).mean.sum().item())
res = load_pickle("local.pkl")
print(res.latent_scores().mean.abs().sum().item(), res.model.fit().bse["halve(x)"])
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert [float(word) for word in run.stdout.split()] == pytest.approx(expected), run.stderr


def test_a_file_names_one_function_and_no_class(logit):
    named = []

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.append((module, name))
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(logit))).load()
    assert named == [("lvmodels.storage", "restore")]


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_of_results_and_models_are_whole(frailty, twin):
    res = twin(twin(frailty))
    assert type(res) is type(frailty) and type(res.model) is lv.FactorModel
    assert str(res.summary()) == str(frailty.summary())
    assert res.cov_params().equals(frailty.cov_params())
    assert res.latent_scores().mean.equals(frailty.latent_scores().mean)
    assert twin(frailty.model).fit().params.equals(frailty.params)


def test_remove_data_leaves_no_row_and_spares_the_model(pupils):
    model = fit(pupils).model
    res = model.fit()
    summary, variances = str(res.summary()), res.variances
    res.latent_scores()
    res.remove_data()
    saved = pickle.dumps(res)
    assert pupils.x.iloc[0].tobytes() not in saved and b"s07" not in saved
    for bare in (res, pickle.loads(saved)):
        assert str(bare.summary()) == summary
        assert bare.variances.equals(variances)
        assert bare.nobs == len(pupils)
        for needs_rows in (bare.latent_scores, bare.model.fit):
            with pytest.raises(ValueError, match="remove_data"):
                needs_rows()
    assert model.fit().llf == res.llf


def test_a_failed_save_leaves_the_earlier_file_whole(logit, slopes, tmp_path, monkeypatch):
    def half_written(content, name):
        Path(name).write_bytes(b"half")
        raise OSError("disk full")

    path = tmp_path / "fit.pkl"
    logit.save(path)
    monkeypatch.setattr(storage, "save_pickle", half_written)
    with pytest.raises(OSError, match="disk full"):
        slopes.save(path)
    assert load_pickle(path).llf == logit.llf
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_files_permissions_and_takes_an_open_file(logit, tmp_path):
    path = tmp_path / "fit.pkl"
    path.touch(0o600)
    mode = path.stat().st_mode
    logit.save(path)
    assert path.stat().st_mode == mode
    logit.save(buffer := io.BytesIO())
    assert pickle.loads(buffer.getvalue()).llf == logit.llf


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        storage.restore(storage.FORMAT + 1, {})


def test_what_monte_carlo_em_and_classes_add_is_saved(pupils, frailty):
    mcem = frailty.model.fit_mcem(iterations=20, draws=50, rng=0)
    loaded = pickle.loads(pickle.dumps(mcem))
    assert type(loaded) is lv.MCEMResults
    assert loaded.trace.equals(mcem.trace) and loaded.mc_se.equals(mcem.mc_se)
    options = {"mass_points": {"school": 2}, "membership": {"school": "funds"}}
    classes = lv.GLLAMM.from_formula("score ~ x + (1 | school)", pupils, **options).fit(starts=2)
    bare = copy.copy(classes)
    bare.remove_data()
    bare = pickle.loads(pickle.dumps(bare))
    assert bare.cov_re.equals(classes.cov_re)
    assert str(bare.summary()) == str(classes.summary())


def test_in_format_1_scale_leaves_a_negative_binomial_alone():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.normal(size=50), "b": rng.poisson(3, 50), "z": rng.random(50)})
    long, families = data.melt("z", var_name="kind"), {"a": "gaussian", "b": "negbin"}
    plain = lv.GLLAMM.from_formula(
        "value ~ 1", long, item="kind", family=families, scale="z"
    )._to_plain()
    del plain["design"]["spec"]["unscaled"]
    old = pickle.loads(pickle.dumps(lv.GLLAMM._from_plain(plain, 1)))
    normal = stats.norm.logpdf(data["a"], 0, np.exp(0.7 * data["z"]))
    expected = normal.sum() + stats.nbinom.logpmf(data["b"], 2, 2 / 3).sum()
    params = {"Intercept": 0, "sigma[a]": 1, "alpha[b]": 0.5, "scale[z]": 0.7}
    assert old.loglike(params) == pytest.approx(expected)
