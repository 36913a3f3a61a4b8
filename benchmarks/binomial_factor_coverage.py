"""Bias and interval coverage of the binomial factor model, by seeded simulation.

python benchmarks/binomial_factor_coverage.py [--replicates 500] [--subjects 300 770] [--jobs 2]

Eleven seven-point items measure three factors. Each data set is fitted by Monte Carlo EM and by
quadrature, and the loadings are rotated by varimax and matched to the true ones.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special
from scipy.optimize import linear_sum_assignment
from statsmodels.multivariate.factor_rotation import rotate_factors

import lvmodels as lv

TRIALS = 6
ITEMS = [f"y{number}" for number in range(1, 12)]
INTERCEPTS = np.linspace(0.3, 1.3, 11)
UNIQUE_SDS = np.sqrt([0.2, 0.35, 0.5, 0.3, 0.45, 0.25, 0.4, 0.2, 0.35, 0.5, 0.3])
PATTERN = np.array([
    [1.1, 0.3, 0.2], [0.9, 0.2, 0.4], [1.0, 0.4, 0.1], [0.8, 0.1, 0.3],
    [0.3, 1.1, 0.2], [0.2, 0.9, 0.3], [0.4, 1.0, 0.1], [0.1, 0.8, 0.4],
    [0.3, 0.2, 1.1], [0.2, 0.4, 0.9], [0.4, 0.1, 1.0],
])  # fmt: skip


def true_loadings():
    """The pattern after varimax with Kaiser's normalisation, by statsmodels' own rotation."""
    rows = PATTERN / np.linalg.norm(PATTERN, axis=1, keepdims=True)
    return PATTERN @ rotate_factors(rows, "varimax", tol=1e-9)[1]


def simulate(subjects, rng):
    common = rng.normal(size=(subjects, 3)) @ PATTERN.T
    eta = INTERCEPTS + common + UNIQUE_SDS * rng.normal(size=common.shape)
    return pd.DataFrame(rng.binomial(TRIALS, special.expit(eta)), columns=ITEMS)


def against_truth(res):
    """A row for each quantity: its error, its standard error and whether its interval covers."""
    loadings = true_loadings()
    agreement = res.loadings.to_numpy().T @ loadings
    found, order = linear_sum_assignment(np.abs(agreement), maximize=True)
    loadings = loadings[:, order] * np.sign(agreement[found, order])
    limits, tables = res.conf_int(), {}
    for kind, names, truth in [
        ("intercepts", [f"{item}:Intercept" for item in ITEMS], INTERCEPTS),
        ("loadings", [f"loading[F{f},{item}]" for item in ITEMS for f in (1, 2, 3)], loadings),
        ("unique SDs", [f"sd[{item}]" for item in ITEMS], UNIQUE_SDS),
    ]:
        truth = truth.ravel()
        covered = (limits.loc[names, 0] <= truth) & (truth <= limits.loc[names, 1])
        tables[kind] = res.params[names] - truth, res.bse[names], covered
    standardised = loadings / np.sqrt((loadings**2).sum(axis=1) + UNIQUE_SDS**2)[:, None]
    error, se = res.std_loadings - standardised, res.std_loadings_se
    tables["standardised loadings"] = error, se, error.abs() <= special.ndtri(0.975) * se

    frames = []
    for kind, columns in tables.items():
        # Factors go back to the true order, so that a place means the same in every replicate.
        is_matrix = kind.endswith("loadings")
        error, se, covered = (
            np.reshape(np.asarray(c), (-1, 3))[:, np.argsort(order)] if is_matrix else c
            for c in columns
        )
        figures = {"error": np.ravel(error), "se": np.ravel(se), "covered": np.ravel(covered)}
        frames.append(pd.DataFrame(figures).rename_axis("place").reset_index().assign(kind=kind))
    return pd.concat(frames)


def replicate(subjects, number):
    rng = np.random.default_rng([subjects, number])
    model = lv.BinomialFactorModel.from_formula(
        " + ".join(ITEMS) + " ~ 1", simulate(subjects, rng), factors=3, trials=TRIALS
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fits = {"quadrature": model.fit(n_jobs=1), "MCEM": model.fit_mcem(rng=rng, n_jobs=1)}
    figures = [against_truth(res).assign(method=method) for method, res in fits.items()]
    run = {
        "below the maximum": fits["quadrature"].llf - model.loglike(fits["MCEM"].params),
        "converged": all(res.converged for res in fits.values()),
        "warned": bool(caught),
    }
    return pd.concat(figures), run


def summarise(figures):
    each = figures.groupby(["kind", "method", "place"]).agg(
        bias=("error", "mean"), sd=("error", "std"), se=("se", "median"),
        coverage=("covered", "mean"),
    )  # fmt: skip
    each = each.assign(size=each["bias"].abs(), ratio=each["se"] / each["sd"])
    return each.groupby(["kind", "method"]).agg(
        **{
            "mean bias": ("bias", "mean"),
            "largest bias": ("size", "max"),
            "SD": ("sd", "mean"),
            "median SE / SD": ("ratio", "mean"),
            "95% coverage": ("coverage", "mean"),
            "lowest": ("coverage", "min"),
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--subjects", type=int, nargs="+", default=[300, 770])
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    for subjects in options.subjects:
        jobs = (delayed(replicate)(subjects, number) for number in range(options.replicates))
        figures, runs = zip(*Parallel(options.jobs)(jobs), strict=True)
        runs = pd.DataFrame(runs)
        gap = runs["below the maximum"]
        print(f"\n{subjects} subjects, {options.replicates} replicates, all of them counted")
        print(summarise(pd.concat(figures)).to_string(float_format="{:.3f}".format))
        print(
            "A coverage has a simulation error of "
            f"{np.sqrt(0.95 * 0.05 / options.replicates):.3f} for one parameter.\n"
            f"Not converged: {(~runs['converged']).sum()}; with a warning: {runs['warned'].sum()}. "
            f"MCEM below quadrature's maximum: median {gap.median():.3f}, largest {gap.max():.3f}."
        )


if __name__ == "__main__":
    main()
