"""How often the default test rejects a true null in trials of few clusters; a Markdown table.

    python benchmarks/level.py [--families ...] [--clusters ...] [--trials 1000]

Half the clusters get each arm. Clusters have 30 rows, or 5 to 55, and a random intercept of SD 0.4.
Rejection is of the arm's effect at 5%; coverage is that of the 95% intervals.
"""

import argparse
import warnings
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import ndtri
from simulate import responses

import lvmodels as lv

FAMILIES = "gaussian", "binomial", "poisson", "ordinal"
SD, SLOPE = 0.4, 0.3


def trial(family, sizes, rng):
    """Rejection by default and by z; coverage of a slope within clusters and of the SD; no test."""
    cluster = np.repeat(np.arange(len(sizes)), rng.permutation(sizes))
    x = rng.standard_normal(len(cluster))
    eta = SLOPE * x + SD * rng.standard_normal(len(sizes))[cluster] - 0.5
    data = pd.DataFrame({"g": cluster, "arm": cluster % 2, "x": x})
    data["y"] = responses(rng, eta, family, None)
    results = lv.GLLAMM.from_formula("y ~ arm + x + (1 | g)", data, family=family).fit(disp=False)
    limits, pvalue = results.conf_int(), results.pvalues["arm"]
    truth = {"x": SLOPE, "sd[g:Intercept]": SD}
    covered = [limits.loc[name, 0] <= value <= limits.loc[name, 1] for name, value in truth.items()]
    return pvalue < 0.05, abs(results.tvalues["arm"]) > ndtri(0.975), *covered, np.isnan(pvalue)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--clusters", nargs="+", type=int, default=[6, 10, 30])
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    header = ["Family", "Clusters", "Sizes", "Rejects", "By z", "Covers slope", "Covers SD", "NaN"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for family, count, equal in product(arguments.families, arguments.clusters, [True, False]):
        rng = np.random.default_rng([FAMILIES.index(family), count, equal])
        sizes = np.full(count, 30) if equal else np.linspace(5, 55, count).round().astype(int)
        rates = np.mean([trial(family, sizes, rng) for _ in range(arguments.trials)], axis=0)
        row = [family, str(count), "equal" if equal else "unequal", *(f"{r:.1%}" for r in rates)]
        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
