"""Models that no other program at hand fits, against their likelihoods written out with SciPy.

Each likelihood is a plain sum over a fine, fixed grid, and is differentiated numerically.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, log_expit, log_softmax, logsumexp
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.tools.numdiff import approx_fprime, approx_hess3
from validation.samples import sample

import lvmodels as lv

NODES = np.linspace(-7, 7, 141)


def log_prior(*nodes):
    return log_softmax(-sum(np.square(nodes)) / 2)


def integrated(log_density, clusters, log_weights=None):
    """Each cluster's log-likelihood, from a (rows, nodes) table."""
    totals = pd.DataFrame(log_density).groupby(np.asarray(clusters)).sum().to_numpy()
    return logsumexp(totals + (log_prior(NODES) if log_weights is None else log_weights), axis=1)


def columns(frame, *names):
    return (frame[[name]].to_numpy(dtype=float) for name in names)


def is_the_maximum(res, by_cluster, free=None, sandwich=False):
    """``by_cluster`` takes the parameters, or those in ``free``, in the order of ``res.params``."""
    names = res.params.index if free is None else free
    estimates, errors = res.params[names].to_numpy(), res.bse[names].to_numpy()

    def in_errors(steps):
        return by_cluster(*(estimates + errors * steps))

    origin = np.zeros(len(names))
    scores = approx_fprime(origin, in_errors, 1e-3, centered=True)
    inverse = np.linalg.inv(-approx_hess3(origin, lambda steps: in_errors(steps).sum(), 1e-3))
    covariance = inverse
    if sandwich:
        covariance = inverse @ scores.T @ scores @ inverse * len(scores) / (len(scores) - 1)
    assert res.converged
    assert len(names) == res.k_params
    assert res.llf == pytest.approx(in_errors(origin).sum(), abs=0.01)
    assert np.abs(inverse @ scores.sum(0)).max() < 0.02
    np.testing.assert_allclose(np.sqrt(covariance.diagonal()), 1, rtol=0.01)


def test_negative_binomial_with_an_exposure():
    data = sample("epil")
    y, age, base = columns(data, "y", "lage", "base")

    def by_cluster(intercept, slope, sd, alpha):
        mean = base * np.exp(intercept + slope * age + sd * NODES)
        return integrated(stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean)), data.subject)

    model = lv.GLLAMM.from_formula(
        "y ~ lage + (1 | subject)", data, family="negbin", exposure="base"
    )
    is_the_maximum(model.fit(), by_cluster)


def test_gamma_with_a_changing_coefficient_of_variation():
    data = sample("sleepstudy")
    y, days = columns(data, "Reaction", "Days")

    def by_cluster(intercept, slope, sd, shape, change):
        mean, own = (
            np.exp(intercept + slope * days + sd * NODES),
            shape / np.exp(change * days) ** 2,
        )
        return integrated(stats.gamma.logpdf(y, own, scale=mean / own), data.Subject)

    model = lv.GLLAMM.from_formula(
        "Reaction ~ Days + (1 | Subject)", data, family="gamma", scale="Days"
    )
    is_the_maximum(model.fit(), by_cluster)


def test_scaled_probit():
    data = sample("Contraception").query("district <= 25")
    data = data.assign(y=data.use.eq("Y") * 1, town=data.urban.eq("Y") * 1, kids=data.livch != "0")
    y, town, kids = columns(data, "y", "town", "kids")

    def by_cluster(intercept, of_kids, of_town, sd, scale):
        location = intercept + of_kids * kids + of_town * town + sd * NODES[::2]
        log_density = stats.norm.logcdf((2 * y - 1) * location / np.exp(scale * town))
        return integrated(log_density, data.district, log_prior(NODES[::2]))

    model = lv.GLLAMM.from_formula(
        "y ~ kids + town + (1 | district)", data, family="binomial", link="probit", scale="town"
    )
    is_the_maximum(model.fit(), by_cluster)


def test_multinomial_with_correlated_effects():
    data = sample("housing").dropna().query("id % 3 == 0")
    first, second = (grid.ravel() for grid in np.meshgrid(NODES[::4], NODES[::4]))
    counts = pd.crosstab(data.id, data.y).to_numpy()
    (voucher,) = columns(data.groupby("id").first(), "sec")

    def by_cluster(a1, b1, a2, b2, sd1, sd2, corr):
        other = corr * first + np.sqrt(1 - corr**2) * second
        logits = [a1 + b1 * voucher + sd1 * first, a2 + b2 * voucher + sd2 * other]
        log_shares = log_softmax([0 * logits[0], *logits], axis=0)
        totals = np.einsum("ik,kin->in", counts, log_shares)
        return logsumexp(totals + log_prior(first, second), axis=1)

    res = lv.GLLAMM.from_formula("y ~ sec + (1 | id)", data, family="multinomial").fit()
    is_the_maximum(res, by_cluster)


def test_multinomial_without_latent_variables_is_statsmodels_own():
    data = sample("housing").dropna()
    theirs = sm.MNLogit.from_formula("y ~ sec + time", data).fit(disp=0)
    res = lv.GLLAMM.from_formula("y ~ sec + time", data, family="multinomial").fit()
    assert res.llf == pytest.approx(theirs.llf)
    np.testing.assert_allclose(res.params, theirs.params.unstack(), atol=1e-5)
    np.testing.assert_allclose(res.bse, theirs.bse.unstack(), rtol=1e-4)


def test_choices_with_a_random_coefficient():
    data = sample("trains")
    gain = data.query("chosen == 1").set_index("choiceid")
    gain[["price", "hours"]] -= data.query("chosen == 0").set_index("choiceid")[["price", "hours"]]
    price, hours = columns(gain, "price", "hours")

    def by_cluster(of_price, of_hours, sd):
        return integrated(log_expit((of_price + sd * NODES) * price + of_hours * hours), gain.id)

    model = lv.GLLAMM.from_formula(
        "chosen ~ price + hours + (0 + price | id)", data, family="choice", choice_set="choiceid"
    )
    is_the_maximum(model.fit(), by_cluster)


def test_choice_sets_of_varying_size_are_a_conditional_logit():
    offers = sample("TravelMode").assign(chosen=lambda d: d.choice.eq("yes") * 1)
    offers = offers[(offers.chosen == 1) | (offers.index % 7 > 0)]
    theirs = ConditionalLogit(offers.chosen, offers[["wait", "gcost"]], groups=offers.individual)
    theirs = theirs.fit(method="newton", disp=0)
    res = lv.GLLAMM.from_formula(
        "chosen ~ wait + gcost", offers, family="choice", choice_set="individual"
    ).fit()
    assert res.llf == pytest.approx(theirs.llf)
    np.testing.assert_allclose(res.params, theirs.params, rtol=1e-4)
    np.testing.assert_allclose(res.bse, theirs.bse, rtol=1e-3)


def test_measurement_error_with_mixed_responses():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"age": rng.normal(size=250)})
    truth = 0.5 * data.age + rng.normal(size=250)
    data["diary"] = truth + 0.7 * rng.normal(size=250)
    data["visits"] = rng.poisson(np.exp(0.5 + 0.5 * truth))
    data["ill"] = rng.binomial(1, expit(truth - 0.5))
    age, diary, visits, ill = columns(data, "age", "diary", "visits", "ill")

    def by_cluster(a1, a2, a3, of_visits, of_ill, path, sd, sigma):
        eta = path * age + sd * NODES[::2]
        log_density = stats.norm.logpdf(diary, a1 + eta, sigma)
        log_density += stats.poisson.logpmf(visits, np.exp(a2 + of_visits * eta))
        log_density += log_expit((2 * ill - 1) * (a3 + of_ill * eta))
        return logsumexp(log_density + log_prior(NODES[::2]), axis=1)

    families = {"diary": "gaussian", "visits": "poisson", "ill": "binomial"}
    res = lv.FactorModel.from_formula(
        "diary + visits + ill ~ 1", data, factors={"true": list(families)}, family=families,
        identify="first", structural="true ~ age",
    ).fit()  # fmt: skip
    is_the_maximum(res, by_cluster)


def test_binary_items_with_a_factor_at_each_of_two_levels():
    rng = np.random.default_rng(1)
    school = np.arange(360) // 12
    ability = rng.normal(size=360) + 0.7 * rng.normal(size=30)[school]
    answers = rng.binomial(1, expit(ability[:, None] * [1.5, 1, 2] + [0, 1, -1]))
    patterns, of_pupil = np.unique(answers, axis=0, return_inverse=True)
    nodes = NODES[::2]

    def by_cluster(a1, a2, a3, b2, b3, within, between):
        eta = within * nodes + between * nodes[:, None]
        logits = np.array([a1, a2, a3]) + eta[..., None] * [1, b2, b3]
        log_density = log_expit((2 * patterns[:, None, None] - 1) * logits).sum(-1)
        return integrated(
            logsumexp(log_density + log_prior(nodes), axis=2)[of_pupil], school, log_prior(nodes)
        )

    res = lv.FactorModel.from_formula(
        "a + b + c ~ 1", pd.DataFrame(answers, columns=list("abc")).assign(school=school),
        family="binomial", factors={"ability": "a + b + c"}, identify="first",
        latent=[lv.Latent("mean", groups="school", loadings=None)],
        structural="ability ~ mean", constraints="path[ability,mean] = 1",
    ).fit()  # fmt: skip
    is_the_maximum(res, by_cluster)


@pytest.mark.parametrize("scaling", [None, "size", "effective"])
def test_sampling_weights_at_two_levels_with_their_sandwich(scaling):
    data = sample("Contraception").query("district <= 30")
    data = data.assign(y=data.use.eq("Y") * 1, own=1 + data.woman % 3, area=1 + data.district % 4)
    y, age = columns(data, "y", "age")
    total, squares, size = (
        data.own.pow(k).groupby(data.district).transform("sum") for k in (1, 2, 0)
    )
    own = data.own * {None: 1, "size": size / total, "effective": total / squares}[scaling]
    area = data.groupby("district").area.first().to_numpy()

    def by_cluster(intercept, slope, sd):
        log_density = log_expit((2 * y - 1) * (intercept + slope * age + sd * NODES))
        return area * integrated(own.to_numpy()[:, None] * log_density, data.district)

    res = lv.GLLAMM.from_formula(
        "y ~ age + (1 | district)", data, family="binomial",
        sampling_weights={None: "own", "district": "area"}, weight_scaling=scaling,
    ).fit()  # fmt: skip
    is_the_maximum(res, by_cluster, sandwich=True)


def test_centred_mass_points():
    data = sample("cbpp").assign(late=lambda d: (d.period > 1) * 1)
    y, size, late = columns(data, "incidence", "size", "late")

    def by_cluster(intercept, slope, location, log_odds):
        locations = np.array([location, -location * np.exp(-log_odds)])
        log_density = stats.binom.logpmf(y, size, expit(intercept + slope * late + locations))
        return integrated(log_density, data.herd, log_softmax([0, log_odds]))

    res = lv.GLLAMM.from_formula(
        "incidence ~ late + (1 | herd)", data, family="binomial", trials="size",
        mass_points={"herd": 2},
    ).fit()  # fmt: skip
    is_the_maximum(res, by_cluster, res.params.index.drop("location[herd:Intercept,2]"))


def test_latent_classes_with_membership_on_a_covariate():
    data, items = sample("personality"), ["high_N1", "high_N3", "high_N4", "high_N5"]
    signs = 2 * data[items].to_numpy()[:, None] - 1

    def by_cluster(*params):
        *log_odds, intercept, slope = params
        log_shares = log_softmax(np.outer(intercept + slope * data.female, [0, 1]), axis=1)
        return logsumexp(
            log_expit(signs * np.reshape(log_odds, (2, 4))).sum(2) + log_shares, axis=1
        )

    model = lv.LatentClassModel.from_formula(
        "~ 1", data, items=items, classes=2, family="binomial", membership="female"
    )
    is_the_maximum(model.fit(), by_cluster)
