"""Rankings, against successive choices, R's survival package and a dense grid."""

import json
import pickle
from functools import cache
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from family_checks import assert_derivatives_match_differences, flat
from numpy.testing import assert_allclose
from scipy import special, stats

import lvmodels as lv
from lvmodels import families as fam
from lvmodels.exceptions import IdentificationWarning

COX = json.loads((Path(__file__).parents[1] / "reference" / "ranking.json").read_text())
RANDOM = "place ~ x + z + (0 + x | person)"


def successive_choices(eta, places):
    eta = np.array(np.broadcast_arrays(*eta))
    return sum((places > k) * special.log_softmax(eta[k:], axis=0)[0] for k in range(len(eta)))


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("spread", [1, 30, 800])
def test_density_and_derivatives_near_zero_and_far_out(size, spread):
    rng, family = np.random.default_rng(size), fam.RankOrdered(size)
    eta = list(spread * rng.uniform(-1, 1, (size, 12, 1)))
    eta[-1] = eta[0] + rng.uniform(-1, 1, (12, 3))
    y, places = np.zeros((12, 1)), rng.integers(1, size + 1, (12, 1)).astype(float)
    full = flat(family.derivatives(y, places, eta, 3))
    assert_allclose(full[()], successive_choices(eta, places), rtol=1e-12, atol=1e-12)
    assert_derivatives_match_differences(family, y, places, eta)
    single = [array.astype(np.float32) for array in (y, places, *eta)]
    for wrt in None, [1], [0, size - 1]:
        table = flat(family.derivatives(single[0], single[1], single[2:], 3, wrt))
        assert set(table) == {key for key in full if set(key) <= set(wrt or key)}
        for key, term in table.items():
            assert term.dtype == np.float32
            assert_allclose(term, full[key], rtol=1e-3, atol=1e-3)


def test_draws_have_the_probabilities_of_the_density():
    eta, count = np.array([0.8, -0.5, 0.0, 0.3]), 40_000
    utilities = list(np.repeat(eta[:, None], count, axis=1))
    ranks = fam.RankOrdered(4).draw_answers(
        utilities, np.full(count, 2.0), np.random.default_rng(0)
    )
    assert (np.sort(ranks) == [0, 0, 1, 2]).all()
    for first, second in permutations(range(4), 2):
        odds = np.exp(eta)
        chance = odds[first] / odds.sum() * odds[second] / (odds.sum() - odds[first])
        seen = np.mean((ranks[:, first] == 1) & (ranks[:, second] == 2))
        assert seen == pytest.approx(chance, abs=4 * np.sqrt(chance / count))


def ranking(formula, data, **options):
    return lv.GLLAMM.from_formula(formula, data, family="ranking", choice_set="set", **options)


def test_unequal_sets_ranked_in_part_match_coxph():
    model = ranking("place ~ x + z", pd.DataFrame(COX["data"]).sample(frac=1, random_state=0))
    res = model.fit()
    assert res.llf == pytest.approx(COX["llf"], abs=1e-7)
    assert_allclose([res.params, res.bse], [COX["params"], COX["bse"]], rtol=1e-5)
    # Our sandwich has the factor n / (n - 1).
    assert_allclose(model.fit(cov_type="robust").bse * np.sqrt(39 / 40), COX["robust"], rtol=1e-5)
    assert_allclose(model.endog[:, None], model._design.frame[["place"]])


@cache
def people():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"set": np.arange(960) // 4, "person": np.arange(960) // 16})
    data[["x", "z"]] = rng.normal(size=(960, 2))
    utility = (1 + rng.normal(size=60)[data.person]) * data.x - data.z / 2 + rng.gumbel(size=960)
    place = utility.groupby(data.set).rank(ascending=False)
    return data.assign(place=place.where(place <= 2 + data.set % 3, 0))


def by_person(data, slopes, z):
    """(people, slopes): the log-likelihood of each person's rankings."""
    ordered = data.assign(key=data.place.replace(0, 9)).sort_values(["set", "key"])
    eta = np.multiply.outer(ordered.x.to_numpy(), slopes) + z * ordered.z.to_numpy()[:, None]
    places = (ordered.place > 0).groupby(ordered.set).sum().to_numpy()[:, None]
    by_set = successive_choices(eta.reshape(240, 4, -1).swapaxes(0, 1), places)
    return by_set.reshape(60, 4, -1).sum(axis=1)


def test_a_random_coefficient_and_its_scores_match_a_dense_grid():
    res, grid = ranking(RANDOM, people()).fit(), np.linspace(-7, 7, 561)

    def joint(x, z, sd):
        return by_person(people(), x + sd * grid, z) + np.log(stats.norm.pdf(grid) / 40)

    def loglike(params):
        return special.logsumexp(joint(*params), axis=1).sum()

    assert res.llf == pytest.approx(loglike(res.params), abs=1e-3)
    for step in np.diag(res.bse / 100):
        assert abs(loglike(res.params + step) - loglike(res.params - step)) < 1e-4
    means = special.softmax(joint(*res.params), axis=1) @ grid * res.params.iloc[2]
    assert_allclose(res.latent_scores().mean.iloc[:, 0], means, atol=2e-3)
    assert_allclose(res.model.fit_mcem(rng=0).params, res.params, atol=0.03)

    # Warm's weight is the root of the information at the places that were reached.
    x, z, sd = res.params
    loglikes = by_person(people(), x + sd * grid, z)
    with np.errstate(invalid="ignore"):
        weighted = loglikes[:, 1:-1] + np.log(-np.diff(loglikes, 2)) / 2
    warm = sd * grid[1:-1][np.nanargmax(weighted, axis=1)]
    assert_allclose(res.latent_scores(method="wle").mean.iloc[:, 0], warm, atol=0.02)


def test_latent_classes_match_the_sum_over_them():
    res = ranking(RANDOM, people(), mass_points={"person": 2}).fit(starts=2)
    slopes, masses = res.mass_points("person").to_numpy().T
    loglikes = by_person(people(), res.params["x"] + slopes, res.params["z"])
    assert res.llf == pytest.approx(special.logsumexp(loglikes, axis=1, b=masses).sum())


def test_predictions_and_residuals_are_those_of_the_first_place():
    data = people().sample(frac=1, random_state=0)
    res = pickle.loads(pickle.dumps(ranking("place ~ x + z", data).fit()))
    odds = np.exp(data[["x", "z"]] @ res.params)
    chance = odds / odds.groupby(data.set).transform("sum")
    assert_allclose(res.resid, (data.place == 1) - chance, atol=1e-12)
    res.remove_data()
    assert_allclose(res.predict(data.drop(columns="place"), which="prob"), chance)


def test_simulations_keep_each_sets_number_of_places_and_recover_the_parameters():
    res = ranking(RANDOM, people()).fit()
    drawn = res.simulate(rng=0)
    assert_allclose(*(np.sort(one.place.to_numpy().reshape(-1, 4)) for one in (drawn, people())))
    again = ranking(RANDOM, drawn).fit()
    assert (np.abs(again.params - res.params) < 3 * res.bse).all()
    assert res.simulate(people().drop(columns="place"), rng=0).place.min() == 1
    with pytest.raises(ValueError, match="different data"):
        lv.compare({"real": res, "drawn": again})


def test_refits_to_simulated_rankings_have_the_right_null_distribution():
    data = pd.DataFrame(COX["data"]).eval("noise = x * x")
    larger, smaller = (ranking(f"place ~ {x}", data).fit() for x in ("x + z + noise", "x + z"))
    test = larger.bootstrap_lr_test(smaller, 40, rng=0, n_jobs=1)
    assert stats.kstest(test.replicates, "chi2", [1]).pvalue > 0.01


def test_missing_rows_leave_the_order_of_the_rest():
    data = people().copy()
    data.loc[(data.place == 1) & (data.set % 2 == 0), "x"] = np.nan
    data.loc[data.set == 7, "place"] = 0
    kept = data.dropna().query("set != 7")
    closed = kept.place.where(kept.place > 0).groupby(kept.set).rank().fillna(0)
    fits = (ranking("place ~ x", one).fit() for one in (data, kept.assign(place=closed)))
    assert_allclose(*(fit.llf for fit in fits))


def test_an_alternative_that_always_comes_last_is_separated():
    data = people().query("set % 3 == 2").eval("worst = place == 4 and person < 9")
    with pytest.warns(IdentificationWarning, match="separation.*worst"):
        ranking("place ~ x + worst", data).fit()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("place - (set == 17) * (place == 3)", "set 17 has the rank 2 more than once in 'place'"),
        ("place / 2", "'place' must hold whole numbers.*no two in a set"),
        ("place - 1", "'place' cannot be negative"),
    ],
)
def test_bad_ranks_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ranking("place ~ x", people().eval(f"place = {change}"))
