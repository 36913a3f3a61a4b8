"""One Python expression of a formula, evaluated on a table."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from patsy import EvalEnvironment, EvalFactor, PatsyError

from lvmodels.arrays import Floats, Ints
from lvmodels.data.columns import (
    Coded,
    Column,
    Rows,
    categorise,
    clean,
    coded_from_plain,
    column_from_plain,
    column_to_plain,
    gaps,
    take,
    to_pandas,
)
from lvmodels.data.dataset import Dataset
from lvmodels.data.scope import Scope, repeats
from lvmodels.spec.advice import function_advice
from lvmodels.spec.formula import BAR_SYNTAX
from lvmodels.text import listing, unquote


def parse(code: str) -> ast.expr:
    try:
        tree = ast.parse(code.strip(), mode="eval").body
    except SyntaxError:
        tree = None
    is_or = isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.BitOr)
    if "|" in code and (tree is None or is_or):
        raise ValueError(f"{code!r} cannot stand here. {BAR_SYNTAX}")
    if tree is None and code.startswith("as.factor("):
        raise ValueError(f"{code!r} is R's. Write C{code.removeprefix('as.factor')}.")
    if tree is None:
        raise ValueError(
            f"{code!r} is neither a column nor an expression. Write a column name that has "
            'spaces or punctuation as Q("name").'
        )
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            raise ValueError(
                f"In {code!r}, ^ is Python's exclusive or. Write a power as I(x**2), and all "
                "interactions of two terms as (a + b + c)**2."
            )
    return tree


class Expression:
    """A column, or Python code on columns that remembers what it learnt from the fitted rows."""

    def __init__(self, code: str, dataset: Dataset, scope: Scope) -> None:
        self.code = code
        self.names: list[str] = []  # taken from the caller
        self.needs = self.names  # those that new rows need, once summaries are numbers
        self._dataset, self._scope = dataset, scope
        self.rowwise = False  # it can be computed for any rows
        self._values: Column | None = None  # on the fitted rows, in case it cannot
        self._aliases: dict[str, str] = {}  # column by identifier in the rewritten code
        self.categories: dict[str, Coded] = {}  # of columns whose order the code may read
        name = unquote(code)
        self.column = name if name in dataset else None
        if self.column is None and (name != code.strip() or name.isidentifier()):
            self.column = scope.column(name, dataset)
            if self.column is None:
                raise dataset.absent(name)
        if self.column is None:
            self.tree = self._bind(parse(code), dataset)
        self.columns = [self.column] if self.column else list(self._aliases.values())

    def _bind(self, node: ast.expr, dataset: Dataset, call: ast.Call | None = None) -> ast.expr:
        """Give columns private names, so that one called ``C`` or ``log`` hides no function."""
        if isinstance(node, ast.Name):
            column = None if call else self._scope.column(node.id, dataset)
            if column is None and not self._scope.capture(node.id):
                if call:
                    advice = function_advice(node.id, call)
                    raise ValueError(
                        f"{self.code!r} calls {node.id!r}, which is not defined. {advice}"
                    )
                raise dataset.absent(node.id)
            if column is None:
                self.names.append(node.id)
                return node
        elif isinstance(node, ast.Call) and unquote(text := ast.unparse(node)) != text:
            column = self._scope.column(unquote(text), dataset)
            if column is None:
                raise dataset.absent(unquote(text))
        else:
            return self._bind_children(node, dataset)
        alias = next((key for key, known in self._aliases.items() if known == column), None)
        alias = alias or f"_column{len(self._aliases)}"
        self._aliases[alias] = column
        return ast.Name(alias)

    def _bind_children(self, node: Any, dataset: Dataset) -> Any:
        if isinstance(node, ast.Lambda | ast.comprehension):
            raise ValueError(
                f"{self.code!r} has a lambda or comprehension, which formulas do not allow. "
                "Compute it as a column of the data."
            )
        return _map_children(
            node, lambda child, field: self._bind(child, dataset, node if field == "func" else None)
        )

    def learn(self, dataset: Dataset, rows: Rows, frequencies: Floats | None = None) -> Column:
        """Evaluate on the fitted rows, and keep the means, knots and so on that they give."""
        if self.column is not None or self._scope.loses(self.names):
            return self.evaluate(dataset, rows)
        self._fitted = np.arange(len(dataset))[rows]
        self.categories = {
            name: column._replace(codes=np.arange(0))
            for name in self.columns
            if isinstance(column := dataset[name], Coded)
            and (column.ordered or (column.declared and ".cat." in self.code))
        }
        data, index = self._data(dataset, rows)
        code = self._frozen(data)
        passes = self._prepare(code)
        if frequencies is not None and (passes or code != ast.unparse(self.tree)):
            repeated = self._data(dataset, np.repeat(self._fitted, repeats(frequencies)))[0]
            self._memorize(repeated, self._prepare(self._frozen(repeated)))
        else:
            self._memorize(data, passes)
        values = self._compute(data, index)
        self.rowwise = gaps(values) is None and self._is_rowwise(values)
        if not self.rowwise or self._scope.perishable(self.needs):
            self._values = values
        return values

    def _frozen(self, data: dict[str, pd.Series]) -> str:
        environment = EvalEnvironment([self._scope.namespace])
        tree = _map_children(self.tree, lambda child, _: _freeze(child, data, environment))
        return ast.unparse(tree)

    def _prepare(self, code: str) -> int:
        """Set up patsy's stateful transforms; they need this many passes over the data."""
        self._factor = EvalFactor(code)
        self.needs = sorted(_names(ast.parse(code)).intersection(self.names))
        self._state: dict[str, Any] = {}
        environment = EvalEnvironment([self._scope.namespace])
        return self._factor.memorize_passes_needed(self._state, environment)

    def evaluate(self, dataset: Dataset, rows: Rows) -> Column:
        if self.column is not None:
            return take(dataset[self.column], rows)
        if self.rowwise:
            return self._compute(*self._data(dataset, rows))
        positions = np.arange(len(dataset))[rows]
        kept = self._values if dataset is self._dataset else None
        if kept is not None and np.isin(positions, self._fitted).all():
            return take(kept, np.searchsorted(self._fitted, positions))
        cause = "its value in one row depends on the other rows"
        if lost := self._scope.loses(self.needs):
            cause = f"it uses {listing(lost)}, which could not be saved or went with the data"
        elif not len(self._dataset):
            cause += ", or on labels that went with the data"
        raise ValueError(
            f"{self.code!r} cannot be computed for new data: {cause}. Make it a column of the "
            "data, and fit with that column."
        )

    def memory(self) -> dict[str, Any]:
        """What `learn` kept, as plain data."""
        memory: dict[str, Any] = {}
        if self.rowwise and not self._scope.perishable(self.needs):
            states = {name: _portable(kept) for name, kept in self._state["transforms"].items()}
            memory |= {"code": self._factor.code, "transforms": states}
            memory["categories"] = {k: column_to_plain(v) for k, v in self.categories.items()}
        if self._values is not None:
            memory |= {"rows": self._fitted, "values": column_to_plain(self._values)}
        return memory

    def without_rows(self, empty: Dataset, scope: Scope, barred: bool) -> "Expression":
        """If ``barred``, it also forgets what it needs for new rows."""
        bare = copy(self)
        bare._scope = scope
        if barred or scope.loses(self.needs):
            bare.rowwise, bare.categories = False, {}
        bare._dataset, bare._fitted, bare._values = empty, np.arange(0), None
        return bare

    def recall(self, memory: dict[str, Any]) -> None:
        if "code" in memory:
            self.rowwise = True
            self._prepare(memory["code"])
            self.categories = {k: coded_from_plain(v) for k, v in memory["categories"].items()}
            for name, state in memory["transforms"].items():
                vars(self._state["transforms"][name]).update(state)
        if "values" in memory:
            self._fitted, self._values = memory["rows"], column_from_plain(memory["values"])

    def _data(self, dataset: Dataset, rows: Rows) -> tuple[dict[str, pd.Series], pd.Index]:
        index = dataset.index[rows]
        data = {
            alias: pd.Series(self._read(dataset, name, rows), index, name=name, copy=True)
            for alias, name in self._aliases.items()
        }
        return data, index

    def _read(self, dataset: Dataset, name: str, rows: Rows) -> Any:
        """A column's values; ordered categories are the fitted ones, whatever new data declare."""
        values, fitted = to_pandas(take(dataset[name], rows)), self.categories.get(name)
        if fitted is None or dataset is self._dataset:
            return values
        codes, labels = pd.factorize(values)
        places = fitted.levels.get_indexer(labels.tolist())
        if (places < 0).any():
            raise ValueError(
                f"{self.code!r} uses the fitted categories of {name!r}, {listing(fitted.levels)}, "
                f"but the data have {listing(labels[places < 0])}. Recode those rows."
            )
        return to_pandas(fitted._replace(codes=np.append(places, -1)[codes]))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            # Invalid arithmetic is reported later, by the term's name.
            with np.errstate(all="ignore"):
                yield
        except PatsyError as error:
            raise ValueError(self._failure(error.__cause__ or error)) from None

    def _memorize(self, data: dict[str, pd.Series], passes: int) -> None:
        with self._explained():
            for number in range(passes):
                self._factor.memorize_chunk(self._state, number, data)
                self._factor.memorize_finish(self._state, number)

    def _compute(self, data: dict[str, pd.Series], index: pd.Index) -> Column:
        with self._explained():
            result = self._factor.eval(self._state, data)
        aligned = not isinstance(result, pd.Series | pd.DataFrame) or result.index.equals(index)
        if np.shape(result)[:1] != index.shape or np.ndim(result) > 2 or not aligned:
            raise ValueError(
                f"{self.code!r} does not give a value for each of the {len(index):,} rows used, "
                "in their order. Write it in terms of the data's columns."
            )
        if np.ndim(result) == 2:
            matrix = np.asarray(result, dtype=float)
            return matrix[:, 0] if matrix.shape[1] == 1 else matrix
        return clean(pd.Series(result), self.code)

    def _failure(self, error: BaseException) -> str:
        if isinstance(error, NotImplementedError) and "knots" in str(error):
            return (
                f"{self.code!r} is not defined outside the range of the fitted data. Keep to that "
                "range, or fit with wider lower_bound= and upper_bound=."
            )
        return (
            f"{self.code!r} cannot be computed from {listing(self.columns)}: "
            f"{type(error).__name__}: {error}. Check the expression and the columns' types."
        )

    def _is_rowwise(self, values: Column) -> bool:
        """Whether a few rows get the same values on their own, as new data will need."""
        few = np.unique(np.linspace(0, len(self._fitted) - 1, 7).astype(int)[1:-1])
        if not self._same_alone(values, few):
            return False
        # Those may hold every category; codes taken from the values at hand show in a single row.
        order = values.codes if isinstance(values, Coded) else values
        return order.ndim > 1 or self._same_alone(values, np.array([order.argmax()]))

    def _same_alone(self, values: Column, few: Ints) -> bool:
        try:
            alone = self._compute(*self._data(self._dataset, self._fitted[few]))
        except ValueError:
            return False
        among = take(values, few)
        if isinstance(alone, Coded) or isinstance(among, Coded):
            return _labels(alone) == _labels(among)
        rounding = 1e-10 * np.abs(among[np.isfinite(among)].astype(float)).max(initial=0)
        return alone.shape == among.shape and np.allclose(alone, among, rtol=0, atol=rounding)


def _portable(transform: Any) -> dict[str, Any]:
    """A transform's state. Patsy sums in long doubles, whose layout depends on the machine."""
    return {
        name: value.astype(float) if getattr(value, "dtype", None) == np.longdouble else value
        for name, value in vars(transform).items()
    }


def _labels(column: Column) -> list[Any]:
    coded = categorise(column)
    return coded.levels[coded.codes].tolist()


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _map_children(node: Any, change: Any) -> Any:
    """A copy of a syntax node with ``change(child, field)`` for each child expression."""

    def mapped(child: Any, field: str) -> Any:
        if isinstance(child, list):
            return [mapped(entry, field) for entry in child]
        if isinstance(child, ast.keyword):
            return _map_children(child, change)
        return change(child, field) if isinstance(child, ast.expr) else child

    return type(node)(**{field: mapped(child, field) for field, child in ast.iter_fields(node)})


def _freeze(node: ast.expr, data: dict[str, pd.Series], environment: EvalEnvironment) -> ast.expr:
    """Replace summaries such as ``x.mean()`` by their values, so that new data reuse them."""
    is_entry = isinstance(node, ast.Subscript) and _names(node).isdisjoint(data)
    if is_entry or isinstance(node, ast.Call):
        try:
            with np.errstate(all="ignore"):
                value = environment.eval(ast.unparse(node), inner_namespace=data)
        except Exception:  # evaluating the whole expression reports it
            return node
        if isinstance(value, int | float | np.number) and np.isfinite(value):
            return ast.parse(repr(np.asarray(value).item()), mode="eval").body
    return _map_children(node, lambda child, _: _freeze(child, data, environment))
