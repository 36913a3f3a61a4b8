"""A section's predictors as its family's `derivatives` takes them."""

import numpy as np

from lvmodels.arrays import Ints
from lvmodels.core.problem import Predictor, Section


def active_predictors(section: Section) -> tuple[tuple[Predictor, ...], Ints | None]:
    """The active predictors, and each observation's row in their designs (None: one each).

    An ordinal response uses only the two cuts beside it, so each of those two places gets a design
    that is zero except in the columns of the observation's own cut.
    """
    categories = section.y.astype(int)
    if section.family.active(categories[:1]) is None:
        return section.predictors, section.row
    count = int(categories.max()) + 1
    if section.row is None:
        rows, row_categories, row = np.arange(len(categories)), categories, None
    else:
        rows, row_categories = np.divmod(
            np.arange(len(section.predictors[0].design) * count), count
        )
        row = section.row * count + categories
    active = section.family.active(row_categories)
    assert active is not None
    return tuple(_choose(section.predictors, choice, rows) for choice in active), row


def _choose(predictors: tuple[Predictor, ...], choice: Ints, rows: Ints) -> Predictor:
    used = {number: predictors[number] for number in np.unique(choice[choice >= 0])}
    start = min((predictor.start for predictor in used.values()), default=0)
    stop = max((predictor.columns.stop for predictor in used.values()), default=0)
    design, offset = np.zeros((len(rows), stop - start)), np.zeros(len(rows))
    for number, predictor in used.items():
        chosen = np.flatnonzero(choice == number)
        columns = slice(predictor.start - start, predictor.columns.stop - start)
        design[chosen, columns] = predictor.design[rows[chosen]]
        if predictor.offset is not None:
            offset[chosen] = predictor.offset[rows[chosen]]
    return Predictor(start, design, offset if offset.any() else None)
