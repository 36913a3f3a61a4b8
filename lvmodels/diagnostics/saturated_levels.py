"""The saturated and the independence model of Gaussian items in clusters.

Both are models of the library's own kind, with an effect of each item at each level, so clusters
may be of any size and answers may be missing.
"""

from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Kind
from lvmodels.design.design import Design
from lvmodels.estimate.fit import FitOptions
from lvmodels.estimate.fitting import maximise
from lvmodels.inference.estimate import Estimate, Findings
from lvmodels.parallel import threads

# Its covariance between clusters is often singular, which takes more steps than the usual limit.
_MOST_STEPS = 500


def saturated_and_independent(estimate: Estimate) -> tuple[Estimate, Estimate]:
    """Free covariances at each level and regressions on every covariate; and none of either.

    An item that the model gives no effect at some level has none there in these either.
    """
    design = estimate.model_design
    labels, seen = [response.label for response in design.responses], _answered(design)
    latent, correlated = [], []
    for grouping, reached in zip(design.groupings[:-1], _reached(design), strict=False):
        names = {k: f"{grouping.name}:{labels[k]}" for k in sorted(reached)}
        own: dict[str, Any] = {"groups": grouping.name, "identify": "first", "shares": []}
        latent += [own | {"name": name, "loadings": [labels[k]]} for k, name in names.items()]
        in_unit = np.zeros((len(grouping.labels), len(labels)))
        np.add.at(in_unit, grouping.units, seen)
        correlated += _pairs(names, in_unit)
    formulas = [design.spec.predictors, *(one.covariates for one in design.recipe.parsed.equations)]
    bare: dict[str, Any] = {
        name: [] for name in ("structural", "observed", "outcomes", "equal", "free")
    }
    bare |= {"constraints": [], "later_constraints": [], "exploratory": 0, "latent": latent}
    bare["predictors"] = " + ".join([*(f"({formula})" for formula in formulas), "1"])

    errors = _pairs(dict(enumerate(labels)), seen) or None
    saturated = design.respecify(**bare, correlated=correlated, residual=errors)
    independent = _without_slopes(design.respecify(**bare, correlated=False, residual=None))
    return _fitted(saturated, estimate), _fitted(independent, estimate)


def _answered(design: Design) -> Any:
    """(used rows, items)"""
    seen = np.zeros((len(design.index), len(design.responses)))
    for response, rows in design.sources:
        seen[rows, response] = 1
    return seen[design.used]


def _reached(design: Design) -> list[set[int]]:
    """For each level, the items on which its latent variables act, directly or through others."""
    layout = design.recipe.layout.plain or design.recipe.layout
    reached: list[set[int]] = [set() for _ in design.groupings]
    for variable, causes in zip(layout.declared, layout.unrestricted.reach, strict=True):
        items = {mean.responses[0] for effect in variable.effects for mean in effect.means}
        for cause in np.flatnonzero(causes):
            reached[layout.declared[cause].level] |= items
    return reached


def _pairs(names: dict[int, str], seen: Any) -> list[list[str]]:
    """Those that some unit has answered together."""
    together = seen.T @ seen
    return [[names[a], names[b]] for a, b in combinations(names, 2) if together[a, b]]


def _without_slopes(design: Design) -> Design:
    """The covariates stay in the formula, so that the same rows are used."""
    structure = design.problem.structure
    slopes = structure.of_kind(Kind.FIXED) & [not one.intercept for one in structure.parameters]
    matrix = np.vstack([structure.restrictions.matrix, np.eye(len(slopes))[slopes]])
    constants = np.append(structure.restrictions.constants, np.zeros(slopes.sum()))
    structure = replace(structure, restrictions=Restrictions.solve(matrix, constants))
    return replace(design, problem=replace(design.problem, structure=structure))


def _fitted(design: Design, like: Estimate) -> Estimate:
    options = FitOptions(starts=1, maxiter=_MOST_STEPS)
    with threads():
        fit = maximise(design.problem, options, by_cluster=like.request.by_cluster)
    if not fit.converged:
        raise ValueError(
            f"The saturated model has no maximum to test against: {fit.message}. The clusters may "
            "be too few for so many items. Use fewer items, or compare_lr_test."
        )
    findings = Findings(np.zeros((len(fit.information), 0)))
    return Estimate.of(design, like.model_name, fit, like.request, findings)
