"""Tests of what groups share: the table of measurement invariance, and each item's DIF."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.design.design import Design
from lvmodels.design.group_data import UNANSWERED, gaps
from lvmodels.design.groups import item_parameters
from lvmodels.diagnostics.comparison import compare, compare_lr_test
from lvmodels.diagnostics.identification.verdict import checked, identified_rank
from lvmodels.display.progress import progress_bar
from lvmodels.estimate.fit import USUAL_STEPS
from lvmodels.estimate.fitting import maximise
from lvmodels.exceptions import warn
from lvmodels.inference.estimate import Estimate, estimate_of
from lvmodels.parallel import threads
from lvmodels.spec.options import check_jobs
from lvmodels.text import suggestion

# Each step of invariance, and what the groups share from there on.
_STEPS = {"configural": None, "metric": "loadings", "scalar": "intercepts", "strict": "residuals"}


def invariance_table(design: Design, fit: Callable[[Design], Any]) -> pd.DataFrame:
    """See `LatentModel.invariance`. ``fit`` gives the results for a design."""
    _require_groups(design, "invariance()")
    words = [word for word in _STEPS.values() if word]
    count = len(_STEPS) - (not any(one.family.unwrapped.normal for one in design.responses))
    # Every step is checked before the first is fitted.
    designs = {}
    for k, name in enumerate([*_STEPS][:count]):
        try:
            designs[name] = design.respecify(equal=words[:k])
        except ValueError as error:
            raise ValueError(
                f"invariance() cannot set up the {name} model, which has equal={words[:k]}. "
                f"{error} Models that can be fitted may be tested with compare_lr_test."
            ) from None
    fits = {name: fit(own) for name, own in designs.items()}
    estimates = [estimate_of(results, name) for name, results in fits.items()]
    tests = [(np.nan,) * 3, *map(_likelihood_ratio, estimates, estimates[1:])]
    table = compare(fits)
    table[["lr", "df", "pvalue"]] = tests
    table[["cfi", "rmsea"]] = list(map(_fit_indices, fits.values()))
    return table


def _fit_indices(results: Any) -> tuple[float, float]:
    try:
        found = results.gof()
        return found.cfi, found.rmsea
    except ValueError:  # the likelihood ratios stand without a saturated model or M2
        return np.nan, np.nan


def dif(
    estimate: Estimate,
    items: str | Sequence[str] | None = None,
    *,
    n_jobs: int | None = None,
    disp: bool | None = None,
) -> pd.DataFrame:
    """Differential item functioning: whether what the groups share of each item differs.

    Each item in turn gets its own parameters in every group, while the others stay as they are
    and link the scales. The refit starts from this one. Under a sandwich the likelihood ratio is
    scaled, as in `compare_lr_test`. A parameter stays shared where a group has no answers on it.

    Parameters
    ----------
    items : str or list of str, optional
        By default, all.
    n_jobs, disp
        As for ``fit``.

    Returns
    -------
    DataFrame
        ``statistic``, ``df`` and ``pvalue`` by item, with no adjustment for their number. An item
        that shares nothing, or that alone links the scales, has no degrees of freedom and no test.
    """
    design = estimate.source.with_rows()
    _require_groups(design, "dif()")
    check_jobs(n_jobs)
    labels = [response.label for response in design.responses]
    asked = labels if items is None else list(map(str, np.atleast_1d(items)))
    for name in (name for name in asked if name not in labels):
        raise ValueError(
            f"items names {name!r}, which is no item. {suggestion(name, labels, 'items')}"
        )
    exempt = _shared_by_item(design)
    if not any(exempt):
        raise ValueError(
            "dif() tests what the groups share, and they share no item's parameters. Fit the "
            "model with equal=['loadings', 'intercepts']."
        )
    if not estimate.converged:
        raise ValueError(
            "This fit did not converge, so dif() has no maximum to compare with. Refit with a "
            "larger maxiter, other start_params or a simpler model."
        )
    _warn_of_gaps(design, asked)
    with progress_bar(disp, "Testing items", len(asked)) as advance, threads(n_jobs):
        # Monte Carlo EM ends a little short of the maximum, which would count as DIF.
        null = _refitted(estimate, design) if estimate.mcem else estimate
        rows = []
        for name in asked:
            rows.append(_test_of_freeing(null, exempt[labels.index(name)]))
            advance(name)
    return pd.DataFrame(rows, asked, ["statistic", "df", "pvalue"])


def _warn_of_gaps(design: Design, asked: list[str]) -> None:
    """An answer that a group never gives may be the very difference, yet cannot be freed."""
    groups, table = design.problem.structure.groups, design.recipe.layout.plain
    assert groups is not None and table is not None
    sentences = dict.fromkeys(
        f"In the group {groups.labels[gap.group]!r}, {gap.item!r} {gap.fault}. {gap.remedy}."
        for gap in gaps(table, design.problem, design.sources)
        if gap.item in asked and gap.fault != UNANSWERED
    )
    if sentences:
        warn(
            "dif() leaves shared what a group's answers cannot determine, so it may miss even a "
            f"large difference there. {' '.join(sentences)}",
            UserWarning,
        )


def _test_of_freeing(null: Estimate, names: list[str]) -> tuple[float, float, float]:
    design = null.model_design
    if not names:
        return np.nan, 0, np.nan
    larger = _refitted(null, design.respecify(free=[*design.spec.free, *names]))
    return _likelihood_ratio(larger, null)


def _likelihood_ratio(larger: Estimate, smaller: Estimate) -> tuple[float, float, float]:
    if identified_rank(larger) <= identified_rank(smaller):
        return np.nan, 0, np.nan
    statistic, pvalue, df = compare_lr_test(larger, smaller)
    return statistic, df, pvalue


def _refitted(estimate: Estimate, design: Design) -> Estimate:
    """The maximum of a design in which the same groups share less, from this one."""
    old, new = (own.problem.structure for own in (estimate.model_design, design))
    assert old.groups is not None and new.groups is not None
    fit, request, start = estimate.maximum, estimate.request, np.empty(len(new.parameters))
    # At an edge the likelihood is flat, and would hold the refit there.
    inside = np.where(np.isin(np.arange(len(fit.values)), fit.boundary), np.nan, fit.values)
    start[new.groups.numbers] = inside[old.groups.numbers]
    options = replace(fit.options, starts=None, maxiter=max(fit.options.most_steps, USUAL_STEPS))
    found = maximise(design.problem, options, start=start, by_cluster=request.by_cluster)
    found, findings = checked(design, found)
    return Estimate.of(design, estimate.model_name, found, request, findings, estimate.ddf)


def _shared_by_item(design: Design) -> list[list[str]]:
    """For each item, the entries of ``free`` that give the groups all that they can determine."""
    structure, table = design.problem.structure, design.recipe.layout.plain
    assert structure.groups is not None and table is not None
    labels, numbers, plain = structure.groups
    stays = ~structure.shared[numbers]
    for gap in gaps(table, design.problem, design.sources):
        stays[gap.group, gap.parameter] = True
    # A group that says nothing of a parameter goes on sharing it with the first that does.
    waiting = np.flatnonzero((stays & structure.shared[numbers]).any(axis=0))
    stays[stays[:, waiting].argmin(axis=0), waiting] = True
    return [
        [
            f"{plain.names[number]}@{labels[group]}"
            for number in item_parameters(table, item)
            for group in np.flatnonzero(~stays[:, number])
        ]
        for item in range(len(design.responses))
    ]


def _require_groups(design: Design, method: str) -> None:
    if design.spec.by is None:
        raise ValueError(
            f"{method} compares groups, and this model has none. Build a FactorModel with "
            "by=, the column of the groups."
        )
    if design.problem.structure.priors:
        raise ValueError(
            f"{method} needs likelihood ratios, and under priors a fit is no maximum of the "
            "likelihood. Leave out the priors, or use wald_test on a model that shares less."
        )
