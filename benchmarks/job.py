"""One step of a benchmark, in a process of its own so that its memory can be measured.

Started by run.py as ``python job.py FOLDER STEP [OPTION...]``; prints one line of JSON.
"""

import json
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from timing import PATIENCE, REPEATS, median_seconds
from workloads import WORKLOADS

# Rules far finer than a default fit's, by its dimensions.
REFERENCE_POINTS = {0: 1, 1: 31, 2: 21, 3: 13}
REFERENCE_DRAWS = 4_096


def write(folder, workload):
    data, description = WORKLOADS[workload][0]()
    pd.to_pickle((data, description), folder / "workload.pkl")
    data.to_csv(folder / "data.csv", index=False)
    model = {"repeats": REPEATS, "patience": PATIENCE, **asdict(description)}
    model["formula"] = getattr(description, "formula", None)
    (folder / "model.json").write_text(json.dumps(model))
    return {"size": f"{len(data):,} x {data.shape[1]}"}


def _criterion(description):
    ddf = getattr(description, "ddf", None)
    return {"reml": bool(ddf), "ddf": ddf or "normal"}


def ours(data, description, threads):
    import lvmodels  # noqa: F401  (so that the import is not timed)

    def fit():
        model, mcem = description.model(data), getattr(description, "mcem", None)
        if mcem is None:
            results = model.fit(n_jobs=int(threads), **_criterion(description))
        else:
            results = model.fit_mcem(rng=1, n_jobs=int(threads), **mcem)
        return results, results.pvalues if results.use_t else results.bse

    seconds, (results, _) = median_seconds(fit)
    return {"seconds": seconds, "version": version("lvmodels"), "params": results.params.to_dict()}


def peer(data, description, name, *options):
    fit, estimates = getattr(peers, name)(data, description, *options)
    seconds, found = median_seconds(fit)
    package = {"MixedLM": "statsmodels"}.get(name, name)
    return {"seconds": seconds, "version": version(package), "estimates": estimates(found)}


def losses(data, description, reports):
    """How far below the maximum each contender's estimates lie, under a far finer rule."""
    from lvmodels.estimate.likelihood import Likelihood
    from lvmodels.parallel import threads

    model = description.model(data)
    results = model.fit(**_criterion(description))
    if results.reml:
        return restricted_losses(model, results, description, reports)
    names, dimensions = list(results.params.index), results.integration.dimensions
    rule = "adaptive", REFERENCE_POINTS.get(dimensions)
    rule = rule if rule[1] else ("qmc", REFERENCE_DRAWS)
    problem = model._design.problem
    likelihood = Likelihood(problem, *(rule if problem.nested else ()))  # crossed: none is finer
    with threads():
        top = likelihood.at(model._values(results.params), 1)
        cov = results.cov_params().fillna(0).to_numpy()
        maximum = top.loglike + top.score @ cov @ top.score / 2
        found = {}
        for name, report in reports.items():
            params = report.get("params") or description.params(report["estimates"], names)
            params = pd.Series(params)[names]
            same = np.allclose(params, results.params, rtol=1e-9)
            found[name] = (
                maximum - (top if same else likelihood.at(model._values(params), 0)).loglike
            )
    return {"maximum": maximum, "llf": results.llf, "losses": found}


def restricted_losses(model, results, description, reports):
    """The same in the restricted likelihood, at each contender's variances."""
    names, found = list(results.params.index), {}
    for name, report in reports.items():
        params = report.get("params") or description.params(report["estimates"], names)
        variances = pd.Series(params).drop(results.fe_params.index)
        held = model.constrain([f"{key} = {value:.12f}" for key, value in variances.items()])
        found[name] = results.llf_restricted - held.fit().llf_restricted
    return {"maximum": results.llf_restricted, "llf": results.llf_restricted, "losses": found}


def main(folder, step, *options):
    if step == "write":
        return write(folder, *options)
    data, description = pd.read_pickle(folder / "workload.pkl")
    if step == "losses":
        return losses(data, description, json.loads((folder / "reports.json").read_text()))
    return (
        ours(data, description, *options)
        if step == "ours"
        else peer(data, description, step, *options)
    )


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), *sys.argv[2:]), default=np.ndarray.tolist))
