"""Finding a model's items, and each one's predictors at its average covariates."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats
from lvmodels.design.design import Design
from lvmodels.engine.problem import Problem, Section
from lvmodels.engine.weights import observation_weights


class _Group(NamedTuple):
    """The observations of a section that take the same loadings, as weighted sums."""

    loadings: tuple[tuple[int, int], ...]  # the parameter and the predictor of each
    predictors: int
    weight: float
    trials: float
    entries: Floats


def item_layout(design: Design) -> dict[str, Any]:
    """All that `Items` takes from the rows of the data, as plain data.

    An item is the observations of one response that take the same loadings: in wide data, a
    column. The predictors of all items are numbered in one run. An entry is a predictor, and the
    latent variable, parameter and weight whose product is added to it; -1 stands for the number 1.
    """
    problem = design.problem
    is_factor = np.array([role == "factor" for role in (*design.roles, "")])
    found = defaultdict(list)
    for section, source in zip(problem.sections, design.sources, strict=True):
        is_loading = is_factor[section.terms.variable] & (section.terms.covariate < 0)
        for group in _groups(problem, section, is_loading):
            found[source.response, group.loadings].append(group)

    labels = {loading.parameter: loading.label for own in design.loadings for loading in own}
    items: list[list[Any]] = []  # response, first predictor, number of predictors, trials
    rows: list[list[Any]] = []  # label, item, predictor: each predictor that has loadings
    entries, start = [], 0
    for (response, loadings), groups in sorted(found.items()):
        for predictor in sorted({place for _, place in loadings}):
            own = dict.fromkeys(labels[number] for number, at in loadings if at == predictor)
            rows.append([" + ".join(own), len(items), start + predictor])
        weight, count = sum(group.weight for group in groups), groups[0].predictors
        trials = max(1, round(sum(group.trials for group in groups) / weight))
        items.append([response, start, count, trials])
        entries += [group.entries / [1, 1, 1, weight] + [start, 0, 0, 0] for group in groups]
        start += count
    if len({row[0] for row in rows}) < len(rows):
        for row in rows:
            row[0] = f"{design.responses[items[row[1]][0]].label}: {row[0]}"
    return {"items": items, "rows": rows, "entries": np.concatenate(entries)}


def _groups(problem: Problem, section: Section, is_loading: Bools) -> Iterator[_Group]:
    if not is_loading.any():
        return
    terms, designs = section.terms, [predictor.design for predictor in section.predictors]
    loadings, size = np.flatnonzero(is_loading), len(designs[0])
    columns = [column for design in designs for column in design.T]
    present = np.column_stack([columns[column] != 0 for column in terms.column[loadings]])
    packed = np.ascontiguousarray(np.packbits(present, axis=1))
    patterns = packed.view(f"V{packed.shape[1]}").ravel()
    _, first, group = np.unique(patterns, return_index=True, return_inverse=True)

    row = np.arange(size) if section.row is None else section.row
    weights = observation_weights(problem, section)
    row_weights = np.bincount(row, weights, size)
    totals = np.bincount(group, row_weights)
    trials = totals if section.trials is None else np.bincount(group[row], weights * section.trials)
    offsets = [np.zeros(size) if p.offset is None else p.offset for p in section.predictors]
    summing = sparse.csr_array((row_weights, (group, np.arange(size))))
    sums = np.hstack([summing @ design for design in designs])[:, terms.column]
    sums *= terms.weight * (terms.covariate < 0)
    sums = np.column_stack([sums, *(summing @ offset for offset in offsets)])

    place = np.repeat(np.arange(len(designs)), [design.shape[1] for design in designs])
    targets = np.column_stack([place[terms.column], terms.variable, terms.parameter])
    targets = np.vstack([targets, [[number, -1, -1] for number in range(len(designs))]])
    for kept in np.flatnonzero(totals * present[first].any(axis=1)):
        own = sorted(map(tuple, targets[loadings[present[first[kept]]]][:, [2, 0]].tolist()))
        entries = np.column_stack([targets, sums[kept]])[sums[kept] != 0]
        yield _Group(tuple(own), len(designs), float(totals[kept]), float(trials[kept]), entries)
