"""False alarms and misses of the identification check, on simulated data.

    python benchmarks/identification_rates.py --first-seed 100 --seeds 10

A sample from a sound model can itself leave a parameter unbounded. So each alarm on such a sample
is put to the likelihood: it is false if the 95% likelihood interval of the parameter that it names
ends within five times the estimate.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from identification_cases import SOUND, UNDERIDENTIFIED, WITHOUT_ESTIMATE

import lvmodels as lv

CLUSTERS = (25, 100, 1000)
GROUPS = {
    "identified": SOUND,
    "underidentified": UNDERIDENTIFIED,
    "empirically underidentified": WITHOUT_ESTIMATE,
}
HALF_CHI_SQUARE = 1.92


def quiet_fit(model, **options):
    """The results, and whether they came with an IdentificationWarning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = model.fit(**options)
    return results, any(one.category is lv.IdentificationWarning for one in caught)


def is_unbounded(results, constraint):
    name, value = constraint.rsplit(" = ", 1)
    far, _ = quiet_fit(results.model.constrain(f"{name} = {5 * float(value)}"))
    return far.llf > results.llf - HALF_CHI_SQUARE


def trial(expected, case, clusters, seed):
    """What goes wrong, if anything, with one sample."""
    model = GROUPS[expected][case](np.random.default_rng([seed, clusters]), clusters)
    results, warned = quiet_fit(model)
    report, sound = results.identification(), expected == "identified"
    lacks_rank = model.identification().status == "underidentified"
    outcome = {
        "fits": 1,
        "wrong rank": lacks_rank != (expected == "underidentified"),
        "alarms": warned,
        "false alarms": sound and warned,
        "misses": not sound and report.status != expected,
        "remedies": bool(report.remedy),
        "failed remedies": False,
    }
    if report.remedy:
        cured, still_warned = quiet_fit(model.constrain(report.remedy))
        lost = results.converged and cured.llf < results.llf - 0.05
        outcome["failed remedies"] = still_warned or lost
        if sound and report.status != "underidentified":
            outcome["false alarms"] = not is_unbounded(results, report.remedy[0])
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--clusters", type=int, nargs="+", default=CLUSTERS)
    arguments = parser.parse_args()
    outcomes = {
        (expected, clusters, case, seed): trial(expected, case, clusters, seed)
        for expected, cases in GROUPS.items()
        for clusters in arguments.clusters
        for case in cases
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    }
    table = pd.DataFrame(outcomes).T.astype(int)
    table = table.rename_axis(["deserved", "clusters", "case", "seed"])
    print(table.groupby(["deserved", "clusters"], sort=False).sum().to_string())
    faults = table[["wrong rank", "false alarms", "misses", "failed remedies"]]
    print(faults[faults.any(axis=1)].to_string())


if __name__ == "__main__":
    main()
