"""The numeric and categorical factors that a formula's terms multiply."""

import ast
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from patsy import ContrastMatrix, PatsyError, Treatment
from patsy.builtins import C
from patsy.contrasts import code_contrast_matrix

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.data import columns
from lvmodels.data.columns import Coded, Column, Rows
from lvmodels.data.dataset import Dataset
from lvmodels.data.expression import Expression, parse
from lvmodels.data.limits import check_columns
from lvmodels.data.scope import Scope
from lvmodels.text import label_text, listing, plain_label


class UnseenLevel(ValueError):
    rows: Rows  # of the table, which were asked for
    among: Bools  # which of those have the level


def match_levels(column: Column, levels: tuple[Any, ...], name: str, rows: Rows) -> Ints:
    """The place of each value, from these rows, among the levels that were fitted."""
    coded = columns.categorise(column)
    places = {label_text(level): place for place, level in enumerate(levels)}
    places |= {level: place for place, level in enumerate(levels)}
    found = [plain_label(level) for level in coded.levels.tolist()]
    mapping = np.array([places.get(k, places.get(label_text(k), -1)) for k in found], dtype=int)
    if (mapping < 0).any():
        error = UnseenLevel(
            f"{name!r} has values that the model has no level for: "
            f"{listing(coded.levels[mapping < 0])}. Its levels are {listing(levels)}; recode "
            "those rows or leave them out."
        )
        error.rows, error.among = rows, mapping[coded.codes] < 0
        raise error
    return mapping[coded.codes]


class FormulaFactor:
    """Its values are numbers, (rows,) or (rows, width), or else places among ``levels``."""

    def __init__(self, code: str, dataset: Dataset, scope: Scope) -> None:
        self.code = code
        self.levels: tuple[Any, ...] | None = None
        self.width = 1
        self._scope = scope
        self._contrast: Any = None
        self._option_names: list[str] = []
        inner = code
        self._categorical = False
        if code.startswith("C(") and code not in dataset:
            call = parse(code)
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.args:
                inner, self._categorical = ast.unparse(call.args[0]), True
                self._read_options(call)
        self.expression = Expression(inner, dataset, scope)

    def _read_options(self, call: ast.Call) -> None:
        """The contrast and levels in ``C(x, ...)``."""
        call.args[0] = ast.Constant(None)
        used = [node for part in (*call.args, *call.keywords) for node in ast.walk(part)]
        self._option_names = [node.id for node in used if isinstance(node, ast.Name)]
        for name in self._option_names:
            self._scope.capture(name)
        if self._scope.loses(self._option_names):
            return
        try:
            options = eval(ast.unparse(call), self._scope.namespace | {"C": C})
        except Exception as error:
            raise ValueError(f"The options of {self.code!r} cannot be read: {error}.") from None
        self._contrast = options.contrast
        if options.levels is not None:
            self.levels = tuple(map(plain_label, pd.Index(options.levels).tolist()))

    def learn(self, dataset: Dataset, rows: Rows, frequencies: Floats | None) -> Floats:
        column = self._complete(self.expression.learn(dataset, rows, frequencies))
        name = self.expression.column or self.code
        if self.levels is not None:
            return match_levels(column, self.levels, name, rows)
        if isinstance(column, Coded):
            column = columns.categorise(column)
        kind = column.levels.dtype.kind if isinstance(column, Coded) else column.dtype.kind
        declared = self._categorical or (isinstance(column, Coded) and column.declared)
        if kind == "b" and not declared:
            self.levels = (False, True)
            return columns.numbers(column, name).astype(np.intp)
        if not declared and (not isinstance(column, Coded) or columns.holds_numbers(column)):
            values = columns.numbers(column, name)
            self.width = 1 if values.ndim == 1 else values.shape[1]
            return values
        if not isinstance(column, Coded):
            column = columns.categorise(columns.numbers(column, name))
        if not declared:
            self._refuse_unclear(column, name)
        check_columns(len(column.levels), self.code)
        columns.refuse_misspelling(column, name)
        self.levels = tuple(map(plain_label, column.levels.tolist()))
        return column.codes

    def _refuse_unclear(self, column: Coded, name: str) -> None:
        categories = f" If its values are categories, write C({self.code})."
        if column.levels.inferred_type.startswith(("date", "time", "period")):
            raise ValueError(
                f"{name!r} holds dates or times, such as {column.levels[0]}. Convert it to a "
                f"number, such as days since the start.{categories}"
            )
        columns.refuse_numbers_as_text(column, name, categories)

    def evaluate(self, dataset: Dataset, rows: Rows) -> Floats:
        column = self._complete(self.expression.evaluate(dataset, rows))
        name = self.expression.column or self.code
        if self.levels is None:
            return columns.numbers(column, name)
        return match_levels(column, self.levels, name, rows)

    def _complete(self, column: Column) -> Column:
        missing = None if self.expression.column else columns.gaps(column)
        if missing is not None:
            raise ValueError(
                f"{self.code!r} is missing or undefined for {np.count_nonzero(missing):,} values "
                f"of {listing(self.expression.columns)}. Correct them, or set them to NaN in the "
                "data to leave the rows out."
            )
        return column

    def coding(self, full_rank: bool) -> ContrastMatrix:
        assert self.levels is not None
        try:
            return code_contrast_matrix(full_rank, self.levels, self._contrast, default=Treatment)
        except (PatsyError, ValueError) as error:
            raise ValueError(
                f"The contrast of {self.code!r} does not fit its levels, {listing(self.levels)}: "
                f"{error}."
            ) from None

    def memory(self) -> dict[str, Any]:
        """What `learn` kept, as plain data."""
        levels = None if self.levels is None else list(self.levels)
        memory = {"levels": levels, "width": self.width, "expression": self.expression.memory()}
        if self._scope.perishable(self._option_names):
            codings = [self.coding(full_rank) for full_rank in (False, True)]
            memory["codings"] = [[c.matrix, list(c.column_suffixes)] for c in codings]
        return memory

    def recall(self, memory: dict[str, Any]) -> None:
        self.levels = None if memory["levels"] is None else tuple(memory["levels"])
        self.width = memory["width"]
        self.expression.recall(memory["expression"])
        if "codings" in memory:
            self._contrast = _SavedContrast(memory["codings"])

    def without_rows(self, empty: Dataset, scope: Scope, barred: bool) -> "FormulaFactor":
        bare = copy(self)
        bare._scope, bare.expression = scope, self.expression.without_rows(empty, scope, barred)
        return bare


class _SavedContrast:
    def __init__(self, codings: list[Any]) -> None:
        self._codings = codings

    def code_without_intercept(self, levels: Any) -> ContrastMatrix:
        return ContrastMatrix(*self._codings[0])

    def code_with_intercept(self, levels: Any) -> ContrastMatrix:
        return ContrastMatrix(*self._codings[1])
