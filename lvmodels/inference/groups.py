"""Each group of a model with ``by`` as an ordinary estimate, so that features need not know."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numpy as np
import pandas as pd

from lvmodels.arrays import Ints
from lvmodels.core.groups import GroupPart, split
from lvmodels.core.problem import Problem
from lvmodels.design.design import Design
from lvmodels.design.group_data import subject_frequencies
from lvmodels.inference.estimate import Estimate, LazyDesign, ShownParameters, cached
from lvmodels.inference.small_sds import sd_profiles

Arguments = ParamSpec("Arguments")
Table = TypeVar("Table", bound=pd.DataFrame | pd.Series)


@cached
def by_group(estimate: Estimate) -> dict[Any, Estimate]:
    """A view of each group, by its level; none without ``by``.

    A view has the group's rows, and its parameters under their plain names. The optimiser's
    coordinates stay those of the whole fit, and with them the covariance, ``llf`` and
    ``k_params``. So a view serves to describe its group, and not to be refitted.
    """
    design = estimate.design
    groups, parsed = design.problem.structure.groups, design.recipe.parsed
    if groups is None or parsed.by is None:
        return {}
    parts = {part.group: part for part in parts_of(estimate)}
    return {
        level: view_of(estimate, _design_of(design, k, parts.get(k)), groups.numbers[k], k)
        for k, level in enumerate(parsed.factors[parsed.by].levels or ())
    }


def with_sd_profiles(estimate: Estimate) -> dict[Any, Estimate]:
    """`by_group`, for the intervals of SDs near zero, which come from refits of the whole."""
    views, groups = by_group(estimate), estimate.design.problem.structure.groups
    if groups is None:
        return views
    found = sd_profiles(estimate)
    each = [
        {k: found[n] for k, n in enumerate(row) if n in found} for row in groups.numbers.tolist()
    ]
    pairs = zip(views.items(), each, strict=True)
    return {level: replace(view, saved_sd_profiles=own) for (level, view), own in pairs}


def view_of(estimate: Estimate, design: Design, numbers: Ints, group: int) -> Estimate:
    """One group's design, with these of the whole's parameters as its own."""
    fit, kept, findings, reference = (
        estimate.maximum,
        estimate.kept,
        estimate.findings,
        estimate.reference,
    )
    if len(reference.by_parameter):
        reference = replace(reference, by_parameter=reference.by_parameter[numbers])
    return replace(
        estimate,
        source=LazyDesign(design),
        nobs=design.nobs,
        maximum=replace(
            fit,
            values=fit.values[numbers],
            jacobian=fit.jacobian[numbers],
            boundary=_among(numbers, fit.boundary),
            correlation_root=None,
        ),
        parameters=ShownParameters.of(design),
        findings=replace(findings, undetermined=_among(numbers, findings.undetermined)),
        reference=reference,
        kept=kept and replace(kept, items=kept.items and kept.items["groups"][group]),
        saved_overview=None,
        saved_sd_profiles={},
    )


@cached
def parts_of(estimate: Estimate) -> list[GroupPart]:
    """Where each group's rows and parameters lie in the whole; none once the rows are removed."""
    problem = estimate.design.problem
    return split(problem) if problem.structure.groups else []


def stacked(
    function: Callable[Concatenate[Estimate, Arguments], Table],
    named: bool = False,
    views_of: Callable[[Estimate], dict[Any, Estimate]] = by_group,
) -> Callable[Concatenate[Estimate, Arguments], Table]:
    """The function, with the groups' tables one below another under an outer level of the index.

    If the rows are ``named`` as parameters, they end in ``@level`` instead.
    """

    @wraps(function)
    def each(estimate: Estimate, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Table:
        if not (views := views_of(estimate)):
            return function(estimate, *args, **kwargs)
        tables: dict[Any, Any] = {k: function(view, *args, **kwargs) for k, view in views.items()}
        if not named:
            kind = type(next(iter(tables.values())))
            return cast(Table, kind(pd.concat(tables, names=[estimate.design.spec.by])))
        labelled = zip(group_labels(estimate), tables.values(), strict=True)
        return pd.concat([own.add_suffix(f"@{label}", axis=0) for label, own in labelled])

    return each


def group_labels(estimate: Estimate) -> tuple[str, ...]:
    """The levels as parameters' names spell them."""
    groups = estimate.design.problem.structure.groups
    return groups.labels if groups else ()


def groups_of_units(design: Design, level: int) -> Ints:
    """The group of each unit of a level that has latent variables."""
    parsed = design.recipe.parsed
    assert parsed.by is not None
    groups = np.zeros(design.problem.levels[level].size, dtype=int)
    codes = parsed.factors[parsed.by].evaluate(design.dataset, design.used)
    groups[design.groupings[level].units] = codes
    return groups


def _among(numbers: Ints, chosen: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(np.flatnonzero(np.isin(numbers, chosen)).tolist())


def _design_of(design: Design, group: int, part: GroupPart | None) -> Design:
    structure, parsed = design.problem.structure, copy(design.recipe.parsed)
    assert structure.groups is not None and design.recipe.layout.plain is not None
    parsed.factors = {code: one for code, one in parsed.factors.items() if code != parsed.by}
    parsed.by = None
    parsed.spec = replace(design.spec, by=None, equal=[], free=[])
    bare = replace(
        design,
        spec=parsed.spec,
        problem=Problem(structure.of_groups[group], design.problem.levels, ()),
        causes=tuple(design.causes[number] for number in structure.groups.numbers[group]),
        recipe=replace(design.recipe, parsed=parsed, layout=design.recipe.layout.plain),
    )
    if part is None:
        return bare
    problem, units = part.problem, part.units
    rows = np.flatnonzero(np.isin(design.groupings[-1].units, units[-1]))
    nobs = subject_frequencies(problem).sum()
    return replace(
        bare,
        problem=problem,
        used=design.used[rows],
        dropped={},
        missing_cells=len(rows) * len(design.responses) - problem.n_observations,
        nobs=int(nobs) if nobs == int(nobs) else float(nobs),
        sources=tuple(design.sources[number] for number in part.sections),
        groupings=tuple(
            one._replace(labels=one.labels[own], units=own.searchsorted(one.units[rows]))
            for one, own in zip(design.groupings, units, strict=True)
        ),
        covariates=tuple(
            one._replace(values=one.values[units[one.level]]) for one in design.covariates
        ),
    )
