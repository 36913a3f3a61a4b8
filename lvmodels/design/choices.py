"""Choice sets: rows that make one observation."""

from copy import copy

import numpy as np

from lvmodels.arrays import Bools, Ints
from lvmodels.design.hierarchy import find_units, label_of
from lvmodels.design.plan import Plan, groups_name
from lvmodels.design.records import Response
from lvmodels.design.responses import describe, encode, with_categories
from lvmodels.design.table import Table
from lvmodels.engine.indexing import stable_order


def sets_by_size(sets: Ints) -> list[Ints]:
    """For each size of set, (sets, alternatives) positions."""
    order, sizes = stable_order(sets), np.bincount(sets)
    starts = np.cumsum(sizes) - sizes
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def idle_choices(
    plan: Plan, table: Table, response: Response, own: Bools, available: Bools
) -> dict[str, Bools]:
    """Rows of the choice sets that say nothing, by reason; sets with a wrong count are refused."""
    rows = np.flatnonzero(own & table.complete(plan.choice_set))
    sets, labels = find_units(table, plan.choice_set, rows)
    known = table.complete(plan.responses[0].columns)[rows]
    chosen = np.zeros(len(rows))
    if known.any():
        answers = copy(plan.responses[0]).learn(table, rows[known])
        (coded,) = (
            [response] if response.categories else with_categories([response], [answers], [False])
        )
        chosen[known] = encode(coded, answers, None, rows[known])
    choices, left = np.bincount(sets, chosen), np.bincount(sets, available[rows])
    wrong = (left > 0) & ((choices > 1) | ((choices == 0) & (np.bincount(sets, ~known) == 0)))
    if wrong.any():
        first, name = int(wrong.argmax()), groups_name(plan.choice_set)
        raise ValueError(
            f"Every choice set needs exactly one choice, but {name} {label_of(labels, first)} has "
            f"{choices[first]:g} in {describe(response)} ({wrong.sum():,} such sets). Correct or "
            f"remove them. If the labels repeat across people, use choice_set='person:{name}'."
        )
    lost = np.bincount(sets, chosen * available[rows]) == 0
    idle = {}
    for reason, of_sets in (("missing choice", lost), ("only one alternative", left == 1)):
        idle[reason] = np.zeros(len(own), dtype=bool)
        idle[reason][rows] = of_sets[sets]
    return idle
