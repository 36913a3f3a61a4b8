"""Which of the caller's values a model may keep once its rows are removed.

A value stays only if new rows need it and its use shows that it is not about individuals.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lvmodels.arrays import Ints
from lvmodels.data import columns
from lvmodels.data.dataset import Dataset
from lvmodels.data.expression import Expression
from lvmodels.data.parsed import ParsedSpec
from lvmodels.data.records import Grouping
from lvmodels.data.scope import is_plain

# The arguments of these are knots, break points or coefficients, and their labels.
_TAKE_SETTINGS = {"bs", "cr", "cc", "te", "cut", "digitize", "searchsorted", "interp", "polyval"}
# Longer settings or tables may be a sample of rows, or list individuals.
_MOST_ENTRIES = 20
# A value that fewer rows share may point to an individual.
_FEWEST_ROWS = 5


def parsed_without_rows(
    parsed: ParsedSpec,
    dataset: Dataset,
    used: Ints,
    groupings: Sequence[Grouping],
    clusters: Sequence[str],
) -> ParsedSpec:
    """The parsed spec with nothing of its rows or clusters, on an empty dataset.

    ``clusters`` are columns that label clusters besides those of the groupings.
    """
    labels = {name for one in groupings for name in one.columns} | {*parsed.choice_set}
    labels |= {name for one in parsed.weights for name in one.groups} | {*clusters}
    values = {name: value for name, value in parsed.scope.values.items() if is_plain(value)}
    needed, private, barred = set[str](), set[str](), set[str]()
    for expression in parsed.expressions:
        reads_labels = not labels.isdisjoint(expression.columns)
        if not labels.isdisjoint(expression.categories):
            barred.add(expression.code)
        needed.update(expression.needs if expression.rowwise else ())
        tables = set(_tables(expression, values, reads_labels))
        if tables and (
            reads_labels
            or any(_size(values[name]) > _MOST_ENTRIES for name in tables)
            or not all(_is_shared(dataset[name], used, groupings) for name in expression.columns)
        ):
            private |= tables
    scope = parsed.scope.without(private | (values.keys() - needed))
    return parsed.without_rows(dataset.without_rows(), scope, barred)


def _tables(expression: Expression, values: dict[str, Any], reads_labels: bool) -> Iterator[str]:
    """The caller's values that an expression may look its rows up in, or match them with."""
    if not (names := values.keys() & expression.needs):
        return
    nodes = list(ast.walk(expression.tree))
    matches = any(isinstance(node, ast.Eq | ast.NotEq) for node in nodes)
    settings = {
        ast.unparse(argument)
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in _TAKE_SETTINGS
        for argument in (*node.args, *(keyword.value for keyword in node.keywords))
    }
    for name in names:
        if isinstance(values[name], int | float | np.number | None):
            if matches and reads_labels:
                yield name
        elif name not in settings or reads_labels or _size(values[name]) > _MOST_ENTRIES:
            yield name


def _size(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_size, value)) if isinstance(value, list | tuple) else int(np.size(value))


def _is_shared(column: columns.Column, used: Ints, groupings: Sequence[Grouping]) -> bool:
    """Whether a column has a few values, each in several rows and clusters, as a treatment has."""
    if not len(used):  # it was judged when the rows were removed
        return True
    column = columns.take(column, used)
    known = slice(None) if (gaps := columns.gaps(column)) is None else np.flatnonzero(~gaps)
    codes, levels, *_ = columns.categorise(columns.take(column, known))
    if len(levels) > _MOST_ENTRIES or np.bincount(codes).min() < _FEWEST_ROWS:
        return False
    pairs = (np.unique(one.units[known] * len(levels) + codes) for one in groupings)
    return all(np.bincount(own % len(levels)).min() > 1 for own in pairs)
