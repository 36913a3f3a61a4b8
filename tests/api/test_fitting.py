import io
import itertools
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ConvergenceWarning
from threadpoolctl import threadpool_info
from tqdm import tqdm

import lvmodels as lv
from lvmodels.display import progress


def test_table_3_of_rabe_hesketh_and_skrondal(frailty):
    names = [f"y{r}:Intercept" for r in range(1, 5)] + ["loading[frailty,y4]"]
    assert list(frailty.params[names].round(2)) == [-1.95, -2.15, -2.29, -1.88, -0.54]
    assert list(frailty.bse[names].round(2)) == [0.24, 0.25, 0.26, 0.25, 0.32]
    assert list(frailty.variances.loc["var[frailty]"].round(2))[:2] == [1.71, 0.60]
    assert (frailty.k_params, frailty.nobs, frailty.df_resid) == (6, 263, 257)
    assert frailty.bic - frailty.aic == pytest.approx(6 * (np.log(263) - 2))


def test_the_parts_of_the_likelihood_add_up_with_their_weights(frailty):
    model, point = frailty.model, frailty.params.to_numpy() + 0.1
    assert model.loglikeobs(point).sum() == pytest.approx(model.loglike(point))
    assert model.score_obs(point).sum(axis=0) == pytest.approx(model.score(point))
    numerical = approx_fprime(point, model.loglike, 1e-4, centered=True)
    assert model.score(point) == pytest.approx(numerical, abs=1e-3)
    assert np.linalg.inv(model.information(frailty.params)) == pytest.approx(
        frailty.cov_params().to_numpy(), abs=1e-3
    )


def test_params_may_be_given_by_name_in_any_order(frailty):
    model = frailty.model
    expected = model.loglike(frailty.params.to_numpy())
    assert model.loglike(frailty.params[::-1]) == model.loglike(dict(frailty.params)) == expected
    with pytest.raises(ValueError, match=r"lacks sd\[frailty\]"):
        model.loglike(frailty.params.drop("sd[frailty]"))


@pytest.mark.parametrize("form", [np.asarray, list, pd.Series, dict])
def test_start_params_are_where_the_fit_begins(logit, form):
    start = logit.params + 0.2
    with pytest.warns(ConvergenceWarning):
        stayed = logit.model.fit(form(start), maxiter=0)
    assert stayed.params.to_numpy() == pytest.approx(start.to_numpy())


def test_a_partial_start_reaches_the_same_maximum(logit):
    assert logit.model.fit({"x": -1}).llf == pytest.approx(logit.llf, abs=1e-3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"integration": "gauss"}, "'gauss'.*'hermite'"),
        ({"points": 7}, "points=7.*'adaptive'"),
        ({"integration": "adaptive", "points": 2.5}, "points=2.5"),
        ({"starts": 0}, "starts=0"),
        ({"maxiter": -1}, "maxiter=-1"),
        ({"n_jobs": 0}, "n_jobs=0"),
        ({"rng": "seed"}, "rng='seed'"),
        ({"cov_type": "HC0"}, "'HC0'.*'robust'"),
        ({"cov_type": "cluster"}, "cov_kwds"),
        ({"cov_kwds": {"groups": "region"}}, "cov_type='cluster'"),
        ({"cov_type": "cluster", "cov_kwds": {"groups": "room"}}, "room split school"),
        ({"cov_type": "cluster", "cov_kwds": {"groups": "regoin"}}, "'region'"),
        ({"start_params": [0, 1]}, "5 parameters"),
        ({"start_params": {"sd[school]": 1}}, r"sd\[school:Intercept\]"),
        ({"start_params": {"sd[school:Intercept]": -1}}, "zero or more"),
    ],
)
def test_bad_options_name_their_cause(logit, options, message):
    with pytest.raises(ValueError, match=message):
        logit.model.fit(**options)


def test_a_fit_that_stops_early_says_so_twice(logit):
    with pytest.warns(ConvergenceWarning, match="did not converge") as caught:
        stopped = logit.model.fit(maxiter=1)
    assert caught[0].filename == __file__
    assert not stopped.converged
    assert "did not converge" in str(stopped.summary())


def test_a_named_rule_reports_its_error_without_a_warning(logit):
    laplace = logit.model.fit(integration="laplace")
    assert laplace.integration.llf_error > 0.01
    assert "less accurate" in str(laplace.summary())


def test_param_table_and_constrain(logit):
    model = logit.model.constrain("arm[T.b] = arm[T.c]").constrain("x = 0.5")
    table = model.param_table
    assert list(table.status) == ["free", "tied", "tied", "fixed", "free"]
    assert table.value["x"] == 0.5
    assert list(table.reason != "") == list(table.status != "free")
    assert (logit.model.param_table.status == "free").all()
    res = model.fit()
    assert (len(res.params), res.k_params) == (4, 3)


def test_a_model_with_every_parameter_fixed_is_still_evaluated(frailty):
    res = frailty.model.constrain([f"{k} = {v}" for k, v in frailty.params.items()]).fit()
    assert res.llf == pytest.approx(frailty.llf, abs=1e-3)
    assert (res.k_params, len(res.bse), len(res.conf_int())) == (0, 0, 0)
    assert "fixed" in str(res.summary())


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    "disp, step_seconds, stream, shown",
    [
        (None, 0, Terminal, False),
        (None, 10, Terminal, True),
        (None, 10, io.StringIO, False),
        (True, 0, io.StringIO, True),
        (False, 10, Terminal, False),
    ],
)
def test_when_progress_is_shown(frailty, monkeypatch, disp, step_seconds, stream, shown):
    clock = itertools.count(step=step_seconds)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    frailty.model.fit(disp=disp)
    assert ("log-likelihood" in sys.stderr.getvalue()) == shown


def test_progress_does_not_wait_for_a_long_step_to_end(monkeypatch):
    written = threading.Event()
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(sys.stderr, "flush", written.set)
    with progress.progress_bar(None, "Fitting"):
        assert written.wait(60)
    assert "Fitting" in sys.stderr.getvalue()


def test_an_interrupted_fit_leaves_the_model_and_the_process_as_they_were(logit, monkeypatch):
    class Interrupting(Terminal):
        def write(self, text):
            if "log-likelihood" in text:
                raise KeyboardInterrupt

    before = threadpool_info()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys, "stderr", Interrupting())
        logit.model.fit(disp=True)
    assert threadpool_info() == before
    other_thread = threading.Thread(target=tqdm.write, args=("",), daemon=True)
    other_thread.start()
    other_thread.join(5)
    assert not other_thread.is_alive()  # tqdm's lock was released
    assert logit.model.fit().params.equals(logit.params)


def test_the_data_sets_have_their_published_totals():
    flu, crowd = lv.datasets.load_influenza(), lv.datasets.load_leading_crowd()
    assert (flu["count"].sum(), crowd["count"].sum()) == (263, 3398)
    assert crowd.iloc[5].to_dict() == {"mem1": 0, "att1": 1, "mem2": 0, "att2": 1, "count": 531}
