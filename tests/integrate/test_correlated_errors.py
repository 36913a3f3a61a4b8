"""The likelihood with correlated errors, against one dense normal density of all the rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lvmodels as lv
from lvmodels.core.parameterisation import printed_parameterisation
from lvmodels.core.prepare import prepare
from lvmodels.estimate.restricted import _mean_coefficients, free_effects
from lvmodels.integrate.choice import Integrators

STRUCTURES = ["us", "ar1", "ar1h", "cs", "csh", "toep", "toeph", "exp"]


def trial(subjects=32, seed=0, kept=0.8):
    rng = np.random.default_rng(seed)
    subject, visit = np.divmod(np.arange(4 * subjects), 4)
    frame = pd.DataFrame(
        {"id": subject, "visit": visit, "site": subject % 4, "region": subject % 2}
    )
    frame["x"], frame["y"] = rng.normal(size=(2, len(frame)))
    frame["base"] = rng.normal(size=subjects)[subject]
    frame["time"] = visit + rng.uniform(0, 0.8, len(frame))
    return frame[rng.random(len(frame)) < kept].sample(frac=1, random_state=0)


def generic(model):
    structure, rng = model._source.with_rows().problem.structure, np.random.default_rng(1)
    names = np.array(structure.names)[np.isnan(structure.restrictions.fixed)]
    spread = np.array([name.startswith(("sd", "sigma")) for name in names])
    return pd.Series(rng.uniform(0.1, 0.3, len(names)) + 0.7 * spread, names)


def same(frame, column):
    return np.equal.outer(*[frame[column].to_numpy()] * 2)


def errors(frame, structure, p):
    visit, time = frame.visit.to_numpy(), frame.time.to_numpy()
    lag = np.abs(np.subtract.outer(visit, visit))
    if structure == "us":
        table = [[p.get(f"corr[{min(a, b)},{max(a, b)}]", 1) for a in range(4)] for b in range(4)]
        correlation = np.array(table)[visit[:, None], visit]
    elif structure.startswith("toep"):
        correlation = np.array([1, p["rho[1]"], p["rho[2]"], p["rho[3]"]])[lag]
    else:
        powers = {"ar": lag, "cs": lag > 0, "ex": np.abs(np.subtract.outer(time, time))}
        correlation = p["rho"] ** powers[structure[:2]]
    sigma = np.array([p.get("sigma", p.get(f"sigma[{v}]")) for v in visit])
    sigma = sigma * np.exp(p.get("scale[x]", 0) * frame.x.to_numpy())
    return correlation * np.outer(sigma, sigma) * same(frame, "id")


def effects(frame, p):
    total, z = 0, np.column_stack([np.ones(len(frame)), frame.time])
    for g in "id", "site", "region":
        sds = np.array([p.get(f"sd[{g}:{term}]", 0) for term in ("Intercept", "time")])
        r = p.get(f"corr[{g}:Intercept,{g}:time]", 0)
        total = total + z @ (np.outer(sds, sds) * [[1, r], [r, 1]]) @ z.T * same(frame, g)
    return total


def build(structure, frame, terms="", **options):
    residual = f"{structure}({'time' if structure == 'exp' else 'visit'} | id)"
    return lv.GLLAMM.from_formula(f"y ~ base{terms}", frame, residual=residual, **options)


def slopes(function, x, step=1e-5):
    moves = step * np.eye(len(x))
    return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in moves])


DEEP = " + (time | id) + (time | site) + (1 | region)"
CASES = [(structure, "", None) for structure in STRUCTURES]
CASES += [("exp", DEEP, "x"), ("toeph", DEEP, "x"), ("us", " + (1 | site)", None)]


@pytest.mark.parametrize(("structure", "terms", "scale"), CASES)
def test_value_and_derivatives(structure, terms, scale):
    frame = trial()
    model = build(structure, frame, terms, scale=scale)
    p = generic(model)
    covariance = errors(frame, structure, p) + effects(frame, p)
    mean = p["Intercept"] + p["base"] * frame.base
    expected = stats.multivariate_normal(mean, covariance).logpdf(frame.y)
    assert model.loglike(p) == pytest.approx(expected, abs=1e-9)
    assert model.loglikeobs(p).sum() == pytest.approx(expected, abs=1e-9)
    x = p.to_numpy()
    assert model.score(x) == pytest.approx(slopes(model.loglike, x), abs=1e-5)
    assert model.hessian(x) == pytest.approx(slopes(model.score, x), abs=1e-5, rel=1e-6)
    assert model.score_obs(x) == pytest.approx(slopes(model.loglikeobs, x).T, abs=1e-5)


@pytest.mark.parametrize("terms", ["", " + (1 | site) + (1 | region)"])
def test_many_equal_patterns_and_weights_at_each_level(terms):
    frame = trial(240, kept=0.97).assign(w=lambda f: 1 + f.id % 3, v=lambda f: 1 + (f.site > 1))
    weighted = build("ar1h", frame, terms, freq_weights={"id": "w", "site": "v"})
    copies = [
        frame[(frame.w > a) & (frame.v > b)].assign(
            id=lambda f, a=a, b=b: 6 * f.id + 3 * b + a, site=lambda f, b=b: 2 * f.site + b
        )
        for a in range(3)
        for b in range(2)
    ]
    whole, x = build("ar1h", pd.concat(copies), terms), generic(weighted).to_numpy()
    assert weighted.loglike(x) == pytest.approx(whole.loglikeobs(x).sum(), abs=1e-8)
    assert weighted.score(x) == pytest.approx(whole.score_obs(x).sum(axis=0), abs=1e-8)
    assert weighted.hessian(x) == pytest.approx(slopes(whole.score, x), abs=1e-4, rel=1e-6)
    one, other = (model.fit(ddf="kenward-roger") for model in (weighted, whole))
    assert one.llf_restricted == pytest.approx(other.llf_restricted, abs=1e-5)
    assert one.bse["base"] == pytest.approx(other.bse["base"], rel=1e-4)


@pytest.mark.parametrize(("structure", "terms", "scale"), [CASES[0], *CASES[-3:]])
def test_the_information_on_fixed_effects(structure, terms, scale):
    frame = trial()
    model = build(structure, frame, terms, scale=scale)
    p, problem = generic(model), prepare(model._source.with_rows().problem).problem
    rule = Integrators(problem, remember=False).first()
    mapping = rule.coefficient_map(problem, printed_parameterisation(problem.structure))
    mapped = mapping.at(p.to_numpy(), 1)
    columns = _mean_coefficients(problem, free_effects(problem.structure))
    found, root = rule.fixed_information(mapped.value, columns), np.array([[1, 0.3], [-0.5, 2]])

    def covariance(x):
        values = dict(zip(p.index, x, strict=True))
        return errors(frame, structure, values) + effects(frame, values)

    design = np.column_stack([np.ones(len(frame)), frame.base])
    inverse, changes = np.linalg.inv(covariance(p)), slopes(covariance, p.to_numpy())
    solved, chain = inverse @ design, mapped.jacobian[found.varying]
    assert found.value == pytest.approx(design.T @ solved)
    expected = -solved.T @ changes @ solved
    assert np.tensordot(chain, found.slopes, (0, 0)) == pytest.approx(expected, abs=1e-6)
    moved = changes @ solved
    assert found.products(chain) == pytest.approx((moved.swapaxes(1, 2) @ inverse @ moved).sum(0))

    def gradient(coefficients):
        return np.trace(
            root.T @ rule.fixed_information(coefficients, columns).slopes @ root, 0, 1, 2
        )

    expected = slopes(gradient, mapped.value)[found.varying]
    assert found.curvature(root) == pytest.approx(expected, abs=1e-5, rel=1e-6)


def test_scores_are_the_best_linear_predictions():
    frame = trial(60, seed=3)
    frame["y"] += np.sin(frame.id) + frame.site
    res = build("ar1h", frame, " + (1 | id) + (1 | site)", constraints="rho = 0.4").fit()
    p = {**res.params, "rho": 0.4}
    shared, mean = effects(frame, p), p["Intercept"] + p["base"] * frame.base
    inverse = np.linalg.inv(errors(frame, "ar1h", p) + shared)
    expected = mean + shared @ inverse @ (frame.y - mean)
    assert res.fittedvalues.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-8)
    variance, z = p["sd[site:Intercept]"] ** 2, pd.get_dummies(frame.site).to_numpy(float)
    sd = np.sqrt(variance - variance**2 * np.diag(z.T @ inverse @ z))
    assert res.latent_scores("site").sd.iloc[:, 0].to_numpy() == pytest.approx(sd)
