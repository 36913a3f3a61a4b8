import warnings
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2, kstest
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import lvmodels as lv
from lvmodels.estimate.fitting import maximise
from lvmodels.resample import refitting
from lvmodels.resample.bootstrap import resampled
from lvmodels.resample.influence import without_one
from lvmodels.resample.refitting import Refitter, replicate_params


def assert_like_the_hessian(boot, res, ratio=1.35):
    """An SD of 80 replicates is itself uncertain by 8%."""
    assert boot.n_failed == 0
    assert np.abs(np.log(boot.bse / res.bse)).max(skipna=False) < np.log(ratio)
    assert (boot.bias.abs() < 0.6 * res.bse).all()


@pytest.mark.parametrize("method", ["cluster", "parametric"])
def test_standard_errors_agree_with_the_hessian(linear, frailty_model, method):
    assert_like_the_hessian(linear.bootstrap(80, method, rng=0), linear)
    res = frailty_model(lv.datasets.load_influenza().eval("count = 10 * count")).fit()
    assert_like_the_hessian(res.bootstrap(80, method, rng=0), res)


def test_a_replicate_is_the_fit_to_the_resampled_frame(visits):
    def fit(data):
        weights = {"clinic": "copies"}
        return lv.GLLAMM.from_formula(
            "score ~ x + (1 | clinic)", data, sampling_weights=weights
        ).fit()

    estimate = fit(visits)._estimate
    drawn = resampled(estimate.design.problem, None, np.random.default_rng(0))
    counts = np.random.default_rng(0).multinomial(80, np.full(80, 1 / 80))
    clinics = [part for _, part in visits.groupby("clinic")]
    frame = pd.concat(
        clinics[k].assign(clinic=j) for j, k in enumerate(np.arange(80).repeat(counts))
    )
    assert np.allclose(
        Refitter.of(estimate).replicate(drawn).values, estimate.values_at(fit(frame).params), 1e-4
    )


def test_larger_clusters_are_resampled_whole(visits):
    shifted = visits.assign(score=visits.score + 2 * np.cos(visits.region))
    model = lv.GLLAMM.from_formula("score ~ x + (1 | clinic)", shifted)
    res = model.fit(cov_type="cluster", cov_kwds={"groups": "region"})
    boot = res.bootstrap(80, groups="region", rng=0)
    assert_like_the_hessian(boot, res)
    assert boot.bse["Intercept"] > 1.4 * model.fit().bse["Intercept"]
    assert "20 clusters of region" in str(boot.summary())
    with pytest.raises(ValueError, match="groups="):
        res.bootstrap()


def test_rotated_factors_keep_their_order(two_factors):
    assert_like_the_hessian(two_factors.bootstrap(80, rng=0), two_factors)


def test_a_factor_whose_loadings_cancel_keeps_its_sign():
    rng = np.random.default_rng(0)
    items = np.outer(rng.normal(size=500), [1, 1, -1, -1]) + rng.normal(size=(500, 4))
    data = pd.DataFrame(items, columns=[*"abcd"])
    res = lv.FactorModel.from_formula("a + b + c + d ~ 1", data, factors=1, family="gaussian").fit()
    assert_like_the_hessian(res.bootstrap(60, rng=0), res)


def test_classes_of_equal_size_keep_their_order(class_model):
    res = class_model(classes=2).fit()
    boot = res.bootstrap(80, rng=0)
    assert_like_the_hessian(boot, res)
    assert 0.1 < (boot.replicates["member[2]:Intercept"] > 0).mean() < 0.9


def test_an_sd_of_zero_can_move(visits):
    noise = visits.score - 0.8 * visits.score.groupby(visits.clinic).transform("mean")
    res = lv.GLLAMM.from_formula("noise ~ (1 | clinic)", visits.assign(noise=noise)).fit()
    assert res.on_boundary == ["sd[clinic:Intercept]"]
    sds = res.bootstrap(40, "parametric", rng=0).replicates["sd[clinic:Intercept]"]
    assert 0.3 < (sds == 0).mean() < 0.75 and sds.notna().all()


def test_a_dispersion_near_zero_stays_finite(visits):
    data = visits[:200].assign(count=np.random.default_rng(1).binomial(40, 0.1, 200))
    res = lv.GLLAMM.from_formula("count ~ x", data, family="negbin").fit()
    assert res.on_boundary == ["alpha"]
    alphas = res.bootstrap(30, "parametric", rng=0).replicates["alpha"]
    assert alphas.min() < 1e-3 and 0.02 < alphas.max(skipna=False) < 0.2


def test_estimates_without_data_or_without_bound_are_marked():
    data = pd.DataFrame({"y": np.arange(120) % 2, "arm": ["usual"] * 118 + ["rare"] * 2})
    res = lv.GLLAMM.from_formula("y ~ I(arm == 'rare')", data, family="binomial").fit()
    with pytest.warns(ConvergenceWarning, match="infinity|not determined") as caught:
        boot = res.bootstrap(100, rng=0)
    assert len(caught) == 2 and boot.n_failed == 0
    intercept, rare = boot.replicates.to_numpy().T
    assert np.isfinite(intercept).all()
    # Each rare row is absent from a sample with probability 1 / e.
    assert np.isnan(rare).mean() == pytest.approx(np.exp(-2), abs=0.08)
    assert np.isinf(rare).mean() == pytest.approx(2 * np.exp(-1) * (1 - np.exp(-1)), abs=0.12)
    assert boot.conf_int().iloc[1].tolist() == [-np.inf, np.inf]
    assert np.isinf(boot.bse).tolist() == [False, True]
    assert "ran off" in str(boot.summary())


def test_loadings_that_diverge_stay_in_the_upper_tail():
    res = lv.FactorModel.from_formula(
        "y1 + y2 + y3 + y4 ~ 1",
        lv.datasets.load_influenza(),
        factors=1,
        family="binomial",
        freq_weights="count",
    ).fit()
    with pytest.warns(ConvergenceWarning, match="ran off"):
        boot = res.bootstrap(20, rng=0)
    assert boot.n_failed == 0 and boot.conf_int().loc["loading[F1,y1]", 1] == np.inf


def test_the_cuts_beside_an_empty_category_meet(visits):
    def fit(data):
        return lv.GLLAMM.from_formula("grade ~ x", data, family="ordinal", scale="0 + region").fit()

    data = visits.assign(grade=np.digitize(visits.score, [-1, 0, 1]) * 3)
    data.iloc[:2, -1] = [4, 5]
    res = fit(data)
    estimate = res._estimate
    problem = without_one(without_one(estimate.design.problem, 0), 0)
    found = replicate_params(estimate, {0: Refitter.of(estimate).replicate(problem)}, 1)[0]
    expected = fit(data[2:]).params
    expected["cut[3|4]"] = expected["cut[4|5]"] = expected["cut[5|6]"] = expected["cut[3|6]"]
    assert np.allclose(found, expected[res.params.index], atol=1e-5)


def test_failed_refits_are_counted_and_reported(linear, monkeypatch):
    calls = iter(range(10))

    def impatient(fit, problem, *, start, starts, rng):
        maxiter = 0 if next(calls) in (2, 5) else None
        options = replace(fit.options, starts=starts, maxiter=maxiter)
        return maximise(problem, options, start=start, rng=rng)

    monkeypatch.setattr(refitting, "refit", impatient)
    with pytest.warns(ConvergenceWarning, match="2 of 10 refits failed.*limit on iterations"):
        boot = linear.bootstrap(10, rng=0, n_jobs=1)
    assert boot.n_failed == 2 and boot.replicates.index.tolist() == [0, 1, 3, 4, 6, 7, 8, 9]
    assert "of which 2 failed" in str(boot.summary())


def test_intervals_are_quantiles_of_the_replicates(linear):
    boot = linear.bootstrap(41, rng=0)
    mean, bse, draws = boot
    assert mean.equals(draws.mean()) and bse.equals(draws.std()) and boot[1].equals(bse)
    assert np.allclose(boot.conf_int(0.1), draws.quantile([0.05, 0.95]).T)
    assert np.allclose(np.diag(boot.cov_params()), bse**2)
    shifted = boot.conf_int(0.2, "bc").mean(axis=1) - boot.conf_int(0.2).mean(axis=1)
    assert np.array_equal(np.sign(shifted), np.sign(linear.params - draws.median()))
    assert boot.summary_frame().index.equals(linear.params.index)


def test_results_do_not_depend_on_the_workers(frailty):
    def run(**options):
        return frailty.bootstrap(8, "parametric", rng=5, **options).replicates

    expected = run(n_jobs=1)
    with joblib.parallel_config("threading", n_jobs=3):
        assert run().equals(expected)
    assert run(n_jobs=2).equals(expected)


def test_a_dask_cluster_serves(frailty, class_model):
    distributed = pytest.importorskip("distributed")
    mixture = class_model(classes=2)

    def run():
        return frailty.bootstrap(12, rng=0).replicates, mixture.fit(starts=4).params

    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(
            **options, dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False}
        ) as cluster,
        distributed.Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        found = run()
        assert client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1] > 2
    assert all(one.equals(other) for one, other in zip(found, run(), strict=True))


def test_progress_is_shown_on_request(linear, capsys):
    linear.bootstrap(3, disp=True)
    assert "Bootstrap" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [{"nrep": 1}, {"nrep": 2.5}, {"nrep": 10**9}, {"method": "nm"}, {"n_jobs": 0}, {"rng": "x"}],
)
def test_bad_options_are_named(linear, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        linear.bootstrap(**options)


# ---- The likelihood-ratio test


def test_the_null_distribution_of_a_regular_test_is_chi_squared(visits):
    def fit(formula):
        return lv.GLLAMM.from_formula(formula, visits, freq_weights={"clinic": "copies"}).fit()

    larger, smaller = fit("score ~ x + region + (1 | clinic)"), fit("score ~ x + (1 | clinic)")
    test = larger.bootstrap_lr_test(smaller, 80, rng=0)
    assert kstest(test.replicates, chi2(1).cdf).pvalue > 0.01
    assert test.pvalue == pytest.approx(chi2.sf(test.statistic, test.df), abs=3 * test.pvalue_se)


def test_the_statistic_for_a_variance_is_zero_half_the_time(linear, visits):
    test = linear.bootstrap_lr_test(lv.GLLAMM.from_formula("score ~ x", visits).fit(), 79, rng=0)
    positive = test.replicates[test.replicates > 1e-6]
    assert 0.3 < len(positive) / 79 < 0.65 and test.replicates.min() > -1e-6
    assert kstest(positive, chi2(1).cdf).pvalue > 0.01
    assert test.pvalue == 1 / 80 and "0.0125" in str(test.summary())


def test_the_number_of_classes(class_model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lv.IdentificationWarning)  # the third class is not there
        one, two, three = (class_model(classes=k).fit(starts=5) for k in (1, 2, 3))
    assert two.bootstrap_lr_test(one, 9, starts=2, rng=0).pvalue == 0.1
    test = three.bootstrap_lr_test(two, 9, starts=2, rng=0)
    assert test.pvalue > 0.1 and test.replicates.min() > -0.01


def test_the_test_is_refused_under_sampling_weights(visits):
    larger, smaller = (
        lv.GLLAMM.from_formula(formula, visits.assign(pw=2.0), sampling_weights="pw").fit()
        for formula in ("score ~ x", "score ~ 1")
    )
    with pytest.raises(ValueError, match="pseudo-likelihood"):
        larger.bootstrap_lr_test(smaller)


def test_fits_that_cannot_be_compared_are_refused(linear, visits):
    for formula, data in [
        ("score ~ x", visits[1:]),
        ("cured ~ x", visits),
        ("score ~ x", visits[::-1]),
    ]:
        with pytest.raises(ValueError, match="different data|same rows and layout"):
            linear.bootstrap_lr_test(lv.GLLAMM.from_formula(formula, data).fit())
    with pytest.raises(ValueError, match="on the larger model"):
        lv.GLLAMM.from_formula("score ~ x", visits).fit().bootstrap_lr_test(linear)
