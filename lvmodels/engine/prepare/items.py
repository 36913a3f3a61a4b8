"""Finding the items in a long-form design, so that it costs what the wide form does."""

import numpy as np

from lvmodels.arrays import Ints
from lvmodels.engine.indexing import stable_order
from lvmodels.engine.prepare.clusters import keep_observations
from lvmodels.engine.problem import Section

# Items are computed side by side, so a unit should answer at least this share of them.
_LEAST_FILL = 0.08


def split_items(section: Section) -> list[Section]:
    """The section in parts that each use few of its columns, where that is cheaper."""
    design, terms = section.predictors[0].design, section.terms
    shares_columns = any(p.start < design.shape[1] for p in section.predictors[1:])
    if design.shape[1] < 4 or len(design) < 2 or shares_columns:
        return [section]
    loaded = np.zeros(section.n_columns, dtype=bool)
    loaded[terms.column[terms.variable >= 0]] = True
    sparse = np.count_nonzero(design[:: 1 + len(design) // 997], axis=0)
    sparse = sparse <= 0.7 * len(design[:: 1 + len(design) // 997])
    has_loadings = bool((sparse & loaded[: len(sparse)]).sum() > 1)
    if has_loadings:
        sparse &= loaded[: len(sparse)]
    elif section.row is None or sparse.sum() < 5:
        return [section]

    nonzero = (design != 0)[:, sparse]
    # A row's item is its rarest loading column, or without loadings its first indicator.
    ranked = nonzero[:, np.argsort(nonzero.sum(axis=0), kind="stable")] if has_loadings else nonzero
    row_item = np.unique(
        np.where(ranked.any(axis=1), ranked.argmax(axis=1), -1), return_inverse=True
    )[1]
    item = row_item if section.row is None else row_item[section.row]
    items = int(row_item.max()) + 1
    varying = sum(_varying_columns(section, row_item == number) for number in range(items))
    variables = len(np.unique(terms.variable[terms.variable >= 0]))
    # With many latent variables, the split may reveal blocks that need fewer dimensions.
    allowance = (4 if has_loadings and variables > 2 else 1) * section.n_columns
    if items < 3 or varying > allowance or _fill(section.unit, item, items) < _LEAST_FILL:
        return [section]
    edges = np.cumsum(np.bincount(item, minlength=items))[:-1]
    return [
        keep_observations(section, own) for own in np.split(stable_order(item), edges) if len(own)
    ]


def _varying_columns(section: Section, rows: Ints) -> int:
    """How many columns these rows would keep beside a constant for each predictor."""
    some = np.flatnonzero(rows)
    some = some[:: 1 + len(some) // 200]
    own = [predictor.design[some] for predictor in section.predictors]
    return sum(int((design != design[:1]).any(axis=0).sum()) for design in own) + len(own) - 1


def _fill(unit: Ints, item: Ints, items: int) -> float:
    """The share of pairs of a unit and an item that have an observation, among the first units."""
    some = unit < 500
    seen = np.bincount(unit[some].astype(int) * items + item[some]) > 0
    return float(seen.sum() / (items * max(1, len(np.unique(unit[some])))))
