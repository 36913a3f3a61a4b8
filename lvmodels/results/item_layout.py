"""Finding a model's items, and each one's predictors at its average covariates."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.design.design import Design
from lvmodels.engine.parameters.classes import unit_weights
from lvmodels.engine.problem import Problem, Section


class _Group(NamedTuple):
    """The observations of a section that take the same loadings."""

    loadings: Ints  # the section's terms that are those loadings
    weight: float
    columns: Floats  # weighted sums, as are the offsets
    offsets: Floats
    trials: float


def item_layout(design: Design) -> dict[str, Any]:
    """All that `Items` takes from the rows of the data, as plain data.

    An item is the observations of one response that take the same loadings: in wide data, a
    column. The predictors of all items are numbered in one run. An entry is a predictor, and the
    latent variable, parameter and weight whose product is added to it; -1 stands for the number 1.
    """
    problem = design.problem
    is_factor = np.array([role == "factor" for role in (*design.roles, "")])
    labels = {loading.parameter: loading.label for own in design.loadings for loading in own}
    items: list[list[Any]] = []  # section, response, first predictor, trials
    rows: list[list[Any]] = []  # label, item, predictor: each predictor that has loadings
    entries, start = [], 0
    for number, (section, source) in enumerate(zip(problem.sections, design.sources, strict=True)):
        terms, direct = section.terms, section.terms.covariate < 0
        stops = [predictor.columns.stop for predictor in section.predictors]
        place = start + np.searchsorted(stops, terms.column, side="right")
        for group in _groups(problem, section, direct & is_factor[terms.variable]):
            for predictor in np.unique(place[group.loadings]):
                own = terms.parameter[group.loadings[place[group.loadings] == predictor]]
                label = " + ".join(dict.fromkeys(labels[parameter] for parameter in own))
                rows.append([label, len(items), int(predictor)])
            items.append([number, source.response, start, group.trials])
            weights = terms.weight * group.columns[terms.column] * direct / group.weight
            table = np.column_stack([place, terms.variable, terms.parameter, weights])
            constant = np.full(len(stops), -1)
            offsets = [
                start + np.arange(len(stops)),
                constant,
                constant,
                group.offsets / group.weight,
            ]
            entries += [table[weights != 0], np.column_stack(offsets)]
            start, place = start + len(stops), place + len(stops)
    if len({row[0] for row in rows}) < len(rows):
        for row in rows:
            row[0] = f"{design.responses[items[row[1]][1]].label}: {row[0]}"
    return {"items": items, "rows": rows, "entries": np.concatenate(entries)}


def _groups(problem: Problem, section: Section, is_loading: Bools) -> Iterator[_Group]:
    if not is_loading.any():
        return
    designs = [predictor.design for predictor in section.predictors]
    loadings, size = np.flatnonzero(is_loading), len(designs[0])
    columns = [column for design in designs for column in design.T]
    present = np.column_stack([columns[column] != 0 for column in section.terms.column[loadings]])
    packed = np.ascontiguousarray(np.packbits(present, axis=1))
    patterns = packed.view(f"V{packed.shape[1]}").ravel()
    _, first, group = np.unique(patterns, return_index=True, return_inverse=True)

    row = np.arange(size) if section.row is None else section.row
    weights = unit_weights(problem, section.level)[section.unit]
    weights = weights if section.weight is None else weights * section.weight
    row_weights = np.bincount(row, weights, size)
    summing = sparse.csr_array((row_weights, (group, np.arange(size))))
    totals = np.bincount(group, row_weights)
    sums = np.hstack([summing @ design for design in designs])
    offsets = np.column_stack(
        [summing @ (np.zeros(size) if p.offset is None else p.offset) for p in section.predictors]
    )
    trials = totals if section.trials is None else np.bincount(group[row], weights * section.trials)
    # In the order of the loadings, whatever the order of the rows.
    for kept in sorted(np.flatnonzero(totals), key=lambda g: list(loadings[present[first[g]]])):
        if len(own := loadings[present[first[kept]]]):
            typical = max(1.0, float(np.round(trials[kept] / totals[kept])))
            yield _Group(own, totals[kept], sums[kept], offsets[kept], typical)
