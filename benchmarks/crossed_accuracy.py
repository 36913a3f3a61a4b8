"""Default fits of crossed models against importance sampling: is the reported error honest?

    python benchmarks/crossed_accuracy.py [FIRST LAST] [--cache DIR] [--scores]

Each seed makes one design. A line gives the true and the reported error in the log-likelihood, in
the estimates (in standard errors) and in the standard errors (relative). With ``--cache`` the
sampler's results are kept, so that a long run can be made in pieces. With ``--scores`` it
gives the largest errors in the posterior instead.

The method and its error estimates were tuned on seeds under 200, so the default is the next 100.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from importance_sampling import ImportanceSampler, logit, poisson, probit
from scipy.special import expit, ndtr

import lvmodels as lv

KINDS = {
    "intercepts": "(1 | a) + (1 | b)",
    "rare": "(1 | a) + (1 | b)",
    "slopes": "(1 + x | a) + (1 | b)",
    "three": "(1 | a) + (1 | b) + (1 | c)",
    "nested": "(1 | c/a) + (1 | b)",
}
DENSITIES = {"logit": logit, "probit": probit, "log": poisson}
MEANS = {"logit": expit, "probit": ndtr, "log": np.exp}
PROMISE = np.array([0.1, 0.1, 0.05])
# Antithetic pairs of draws, for the log-likelihood and for its differences. Where the former's
# error passes NOISY, both get four times as many.
PAIRS, DIFFERENCE_PAIRS, NOISY = 256, 32, 0.015
STEP = 0.02  # in standard errors
# Newton's steps end with one that is this short, in standard errors and as a share of any SD.
MOST_STEPS, LAST_STEP, LAST_SHARE = 5, 0.1, 0.005


def design(seed):
    rng = np.random.default_rng(seed)
    kind, link = [*KINDS][seed % 5], ["logit", "log", "logit", "probit"][seed // 5 % 4]
    each = int(rng.choice([5, 8, 20] if kind == "slopes" else [2, 2, 3, 4, 7, 15, 50]))
    sd = rng.choice([0.5, 1, 2, 3, 4]) * {"logit": 1, "probit": 0.6, "log": 0.5}[link]
    units = max((300 if kind == "slopes" else 600) // each, 16)
    rows, items = units * each, int(rng.choice([10, 20, 40]))
    a, b, x = (
        np.repeat(np.arange(units), each),
        rng.integers(items, size=rows),
        rng.normal(size=rows),
    )
    c = a % 8 if kind == "nested" else rng.integers(8, size=rows)
    eta = 0.5 * x + rng.normal(0, sd, units)[a] + rng.normal(0, rng.choice([0.5, 1]), items)[b]
    if kind == "slopes":
        eta += x * rng.normal(0, 0.6 if link == "log" else 1, units)[a]
    if kind in ("three", "nested"):
        eta += rng.normal(0, 0.7, 8)[c]
    eta -= np.quantile(eta, 0.8) + (0.8 if link == "probit" else 1.5) if kind == "rare" else 0.3
    y = rng.poisson(np.exp(eta)) if link == "log" else rng.binomial(1, MEANS[link](eta))
    frame = pd.DataFrame({"y": y, "x": x, "a": a, "b": b, "c": c})
    return kind, link, frame, f"{kind:10} {link:6} {units:3} x {each:2} x {items:2} SD {sd:3.1f}"


def predictor(frame, names):
    x = frame.x.to_numpy()
    dummies = {g: pd.get_dummies(frame[g], dtype=float).to_numpy() for g in "bc"}

    def at(values):
        given = dict(zip(names, values, strict=True))
        own = [np.full(len(x), given.get("sd[a:Intercept]", given.get("sd[c:a:Intercept]")))]
        if "sd[a:x]" in given:
            slope, corr = given["sd[a:x]"] * x, given["corr[a:Intercept,a:x]"]
            own = [own[0] + corr * slope, np.sqrt(max(1 - corr**2, 0)) * slope]
        rest = [given[name] * dummies[g] for g in "bc" if (name := f"sd[{g}:Intercept]") in given]
        return given["Intercept"] + given["x"] * x, np.column_stack(own), np.hstack(rest)

    return at


def exact_maximum(results, density, frame):
    """Newton's steps from the fit. Parameters on a boundary stay there.

    The information must be the maximum's own: near an SD of zero it changes with the least shift.
    """
    names, values = list(results.params.index), np.nan_to_num(results.params.to_numpy())
    free = np.flatnonzero(np.isfinite(results.bse) & ~np.isin(names, results.on_boundary))
    y, at, bse = frame.y.to_numpy(float), predictor(frame, names), results.bse.fillna(0).to_numpy()
    sampler = ImportanceSampler(density, y, frame.a.to_numpy(), at, values)
    steps, is_sd = np.diag(STEP * bse)[free], results.params.index.str.startswith("sd")
    more = 4 if sampler.loglike(values, PAIRS)[1] > NOISY else 1
    for _ in range(MOST_STEPS):
        score, information = sampler.derivatives(values, steps, more * DIFFERENCE_PAIRS)
        cov = np.linalg.inv(information)
        step = score @ cov @ steps
        values = values + step
        share = np.where(is_sd, LAST_SHARE * np.maximum(np.abs(values), bse / 10), np.inf)
        if np.all(np.abs(step) <= np.minimum(LAST_STEP * bse, share)):
            break
    llf, noise = sampler.loglike(values, more * PAIRS)
    return {
        "llf": llf,
        "noise": noise,
        "params": {names[k]: values[k] for k in free},
        "bse": {names[k]: np.sqrt(np.diag(steps.T @ cov @ steps))[k] for k in free},
    }


def fitted(seed):
    kind, link, frame, label = design(seed)
    family = "poisson" if link == "log" else "binomial"
    model = lv.GLLAMM.from_formula(f"y ~ x + {KINDS[kind]}", frame, family=family, link=link)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(), link, frame, label


def posterior_errors(seed):
    """Of the scores and their SDs, in those SDs; of probabilities, or of counts in their SDs."""
    results, link, frame, label = fitted(seed)
    values, y = np.nan_to_num(results.params.to_numpy()), frame.y.to_numpy(float)
    at = predictor(frame, list(results.params.index))
    sampler = ImportanceSampler(DENSITIES[link], y, frame.a.to_numpy(), at, values)
    first, rest, means = sampler.posterior(values, 2 * PAIRS, MEANS[link])
    errors = np.zeros(2)
    for groups, (mean, sd) in [
        ("c:a" if "sd[c:a:Intercept]" in results.params else "a", [own[:, 0] for own in first]),
        ("b", [own[: frame.b.nunique()] for own in rest]),
    ]:
        name, scores = f"{groups}:Intercept", results.latent_scores(groups)
        if f"sd[{name}]" not in results.on_boundary:
            ours = np.array([scores.mean[name], scores.sd[name]]) / results.params[f"sd[{name}]"]
            ours = ours[:, np.argsort(scores.mean.index.get_level_values(-1))]
            errors = np.maximum(errors, np.abs((ours - [mean, sd]) / sd).max(axis=1))
    spread = np.sqrt(means if link == "log" else np.ones(len(y)))
    errors = [*errors, np.abs((results.predict(latent="posterior") - means) / spread).max()]
    print(f"{seed:3} {label}  ", *(f"{error:.3f}" for error in errors), flush=True)
    return errors


def measure(seed, cache):
    results, link, frame, label = fitted(seed)
    path = cache and cache / f"{seed}.json"
    if path and path.exists():
        exact = json.loads(path.read_text())
    else:
        exact = exact_maximum(results, DENSITIES[link], frame)
        if path:
            path.write_text(json.dumps(exact))
    params, bse, told = pd.Series(exact["params"]), pd.Series(exact["bse"]), results.integration
    params = params.where(~params.index.str.startswith("sd"), params.abs())
    # Near zero an SD's standard error changes greatly with the least shift, and means little.
    near_zero = params.index.str.startswith("sd") & (params.abs() < bse)
    true = [
        abs(results.llf - exact["llf"]),
        ((results.params - params) / bse).abs().max(),
        (results.bse / bse - 1)[bse.index[~near_zero]].abs().max(),
    ]
    reported = [told.llf_error, told.estimate_shift, told.se_change]
    pairs = "   ".join(f"{one:.3f} {other:.3f}" for one, other in zip(true, reported, strict=True))
    notes = " warned" * (not told.accurate) + " not converged" * (not results.converged)
    print(f"{seed:3} {label}   {pairs}   noise {exact['noise']:.3f}{notes}", flush=True)
    return true, reported, told.accurate and results.converged


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[200, 300])
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--scores", action="store_true")
    arguments = parser.parse_args()
    if arguments.scores:
        errors = [posterior_errors(seed) for seed in range(*arguments.seeds)]
        print("Median:", np.median(errors, axis=0).round(3))
        print("Largest:", np.max(errors, axis=0).round(3))
        return
    found = [measure(seed, arguments.cache) for seed in range(*arguments.seeds)]
    true, reported, silent = map(np.array, zip(*found, strict=True))
    kept = (true <= PROMISE).all(axis=1)
    print(f"{len(kept)} designs: {kept.sum()} keep the promise, {np.sum(~silent)} warn.")
    print(f"Missed without a warning: {np.sum(~kept & silent)}.")
    print(f"Kept, but with a warning: {np.sum(kept & ~silent)}.")
    print("Median true errors:", np.median(true, axis=0).round(3))
    print("Largest without a warning:", true[silent].max(axis=0, initial=0).round(3))
    print("Over the reported error by 0.02:", (true - reported > 0.02).sum(axis=0))
    print("Largest excess over the reported error:", (true - reported).max(axis=0).round(3))


if __name__ == "__main__":
    main()
