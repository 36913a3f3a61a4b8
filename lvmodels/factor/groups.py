"""Several groups' items side by side: on one scale, in the summary and in plots."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind
from lvmodels.design.design import covariate_columns
from lvmodels.display.figures import in_panels
from lvmodels.display.tables import Table
from lvmodels.factor.items import has_loadings, items_of, kept_items
from lvmodels.factor.overview import STANDARDISED, factor_overview
from lvmodels.factor.standardised import Paths
from lvmodels.inference.estimate import Estimate, Kept, Overview, cached
from lvmodels.inference.groups import by_group, group_labels, view_of

_MOST_COLUMNS = 8  # of a table in the summary


@cached
def on_first_scale(estimate: Estimate) -> dict[Any, Estimate]:
    """`by_group`, with each group's items given to the first group's subjects.

    Item response parameters refer to a standardised factor. Were it standardised in each group,
    an item that the groups share would seem to differ. What they do not link keeps its own scale.
    """
    views, design = by_group(estimate), estimate.design
    structure, table = design.problem.structure, design.recipe.layout
    linking = structure.shared & structure.printed_as(Kind.LOADING, Kind.FIXED, Kind.CUT)
    if structure.groups is None or not linking.any():
        return views
    _, numbers, plain = structure.groups
    first, count = next(iter(views.values())), len(plain.variables)
    of_latent = plain.printed_as(Kind.PATH, Kind.SD) & [not one.item for one in plain.parameters]
    owners = np.array([one.variables[0] if one.variables else 0 for one in plain.parameters])
    found = {}
    for group, (level, view) in enumerate(views.items()):
        own = table.declared[group * count : (group + 1) * count]
        taken = of_latent & np.array([one.scale_of is not None for one in own])[owners]
        taken[table.group_means] = True
        chosen = np.where(taken, numbers[0], numbers[group])
        mixed = replace(structure.of_groups[0], restrictions=structure.restrictions.among(chosen))
        problem = replace(first.design.problem, structure=mixed)
        found[level] = view_of(estimate, replace(first.design, problem=problem), chosen, 0)
        if has_loadings(design) and (layout := _with_further_items(first, view)):
            kept = Kept({}, np.arange(0), None, layout, [], {}, 1.0)
            found[level] = replace(found[level], kept=kept)
    return found


def _with_further_items(first: Estimate, view: Estimate) -> dict[str, Any] | None:
    """The layout of a group's items on the first's covariates, if the first lacks any of them."""
    theirs = kept_items(first) or {}
    if len(theirs["items"]) == len(first.design.responses):
        return None
    return (kept_items(view) or {}) | {
        k: theirs[k] for k in ("covariates", "spreads") if k in theirs
    }


def kept_layouts(estimate: Estimate) -> dict[str, Any] | None:
    """`kept_items`, for each group if there are several."""
    views = by_group(estimate).values()
    return {"groups": list(map(kept_items, views))} if views else kept_items(estimate)


def groups_overview(estimate: Estimate) -> Overview:
    """`factor_overview`. With groups, the standardised solution has a column for each."""
    views = list(by_group(estimate).values())
    if not views:
        return factor_overview(estimate)
    overview = Overview(notes=factor_overview(views[0]).notes)
    tables = {"loadings": _std_loadings(views) if has_loadings(estimate.design) else []}
    if _has_paths(views[0]):
        tables["paths"] = list(map(_std_paths, views))
    for word, columns in tables.items():
        labelled = dict(zip(group_labels(estimate), columns, strict=False))
        for title, own in in_panels({f"{STANDARDISED} {word}": labelled}, _MOST_COLUMNS).items():
            overview.tables.append(Table.from_frame(title, pd.DataFrame(own)))
    return overview


def _has_paths(view: Estimate) -> bool:
    parameters = view.design.problem.structure.parameters
    return any(one.printed_kind is Kind.PATH and not one.intercept for one in parameters)


def _std_paths(view: Estimate) -> dict[str, float]:
    paths, structure = Paths(view), view.design.problem.structure
    figures = zip(paths.names, paths.standardised(view.values[None])[0], strict=True)
    return {k: x for k, x in figures if not structure.parameters[structure.aliases[k]].intercept}


def _std_loadings(views: Sequence[Estimate]) -> list[dict[str, float]]:
    def named(view: Estimate, values: Floats) -> list[dict[str, float]]:
        items = items_of(view)
        factor, row = np.nonzero(items.loads.T)
        pairs = zip(factor, row, strict=True)
        names = [f"loading[{items.factor_names[f]},{items.labels[r]}]" for f, r in pairs]
        stack = items.at(values).std_loadings[:, row, factor]
        return [dict(zip(names, own, strict=True)) for own in stack]

    # Without covariates the groups' rows add nothing, and all can be worked out at once.
    first, reaches = views[0].design, {v.design.problem.structure.reach.tobytes() for v in views}
    varies = covariate_columns(first) or first.spec.offset or first.spec.exposure
    if not varies and len(reaches) == 1 and len(items_of(views[0]).items) == len(first.responses):
        return named(views[0], np.array([view.values for view in views]))
    return [named(view, view.values[None])[0] for view in views]
