"""The private copy of the user's data."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Ints
from lvmodels.data.columns import (
    EVERY_ROW,
    Coded,
    Column,
    Rows,
    clean,
    column_from_plain,
    column_to_plain,
    gaps,
    refuse_rounded,
    to_pandas,
)
from lvmodels.data.plain_labels import index_from_plain, index_to_plain
from lvmodels.text import listing, suggestion


class Dataset:
    """Clean columns by name, each copied from the user's frame when first asked for."""

    def __init__(self, index: pd.Index, columns: dict[str, Column]) -> None:
        self.index = index
        self.columns = columns
        self.labelling: dict[str, Column] = {}  # others that were asked for, to label clusters
        self._gaps: dict[str, Bools | None] = {}
        self._frame: pd.DataFrame | None = None
        self._places: dict[str, list[int]] = {}  # negative: a level of the index, from the end
        self._chosen: Rows = EVERY_ROW

    @classmethod
    def read(cls, data: Any, subset: Any = None) -> "Dataset":
        frame = as_frame(data)
        chosen = EVERY_ROW if subset is None else _subset_rows(frame.index, subset)
        dataset = cls(frame.index[chosen].copy(), {})
        dataset._frame, dataset._chosen = frame.copy(deep=False), chosen
        for place, name in enumerate(frame.columns.tolist()):
            dataset._places.setdefault(str(name), []).append(place)
        for place, level in enumerate(frame.index.names, -frame.index.nlevels):
            if level is not None:
                dataset._places.setdefault(str(level), [place])
        return dataset

    def __len__(self) -> int:
        return len(self.index)

    def __contains__(self, name: object) -> bool:
        return name in self.columns or name in self._places or name in self.labelling

    def __getitem__(self, name: str) -> Column:
        if name not in self.columns:
            self.columns[name] = self.peek(name, name)
            self.labelling.pop(name, None)
        return self.columns[name]

    def peek(self, values: Any, argument: str) -> Column:
        """A column by name, which is then saved, or from a value for each row of the frame."""
        if not isinstance(values, str):
            return self._clean(self._series(values, argument), argument)
        if values not in self.columns and values not in self.labelling:
            self.labelling[values] = self._clean(self._original(values), values)
        return self._holder(values)[values]

    def _holder(self, name: str) -> dict[str, Column]:
        return self.columns if name in self.columns else self.labelling

    def labels(self, values: Any, argument: str) -> Column:
        """As `peek`, with every digit of every label."""
        column = self.peek(values, argument)
        named = isinstance(values, str)
        is_float = not isinstance(column, Coded) and column.dtype.kind == "f"
        if is_float and self._frame is not None and (not named or values in self._places):
            series = self._original(values) if named else self._series(values, argument)
            if series.dtype.kind == "O":
                column = self._clean(series, argument, labels=True)
            refuse_rounded(column, values if named else argument, series.dtype)
        if named:
            self._holder(values)[values] = column
        return column

    def _clean(self, series: pd.Series, name: str, labels: bool = False) -> Column:
        chosen = series if self._chosen is EVERY_ROW else series.iloc[self._chosen]
        return clean(chosen, name, labels)

    def _original(self, name: str) -> pd.Series:
        if self._frame is None or name not in self._places:
            raise self.absent(name)
        place, *others = self._places[name]
        if others:
            raise ValueError(f"The data have {len(others) + 1} columns named {name!r}. Keep one.")
        if place < 0:
            return pd.Series(self._frame.index.get_level_values(place), index=self._frame.index)
        return self._frame[self._frame.columns[place]]

    def _series(self, values: Any, argument: str) -> pd.Series:
        index = self.index if self._frame is None else self._frame.index
        if isinstance(values, pd.Series):
            return _aligned(values, index, argument)
        if np.shape(values) != (len(index),):
            raise ValueError(
                f"{argument} must be the name of a column, or have a value for each of the "
                f"{len(index):,} rows; got a {type(values).__name__} of shape {np.shape(values)}."
            )
        return pd.Series(_as_column(values), index=index)

    def absent(self, name: str) -> ValueError:
        known = {**self.columns, **self._places}
        advice = suggestion(name, known, "columns")
        if len(known) == 1 and name in next(iter(known)):
            advice = f"They have only one column, {listing(known)}; check sep= when reading them."
        elif "Unnamed: 1" in known or "Unnamed: 2" in known:
            advice += " If a title stands above the header, read the file with skiprows=."
        return ValueError(f"The data have no column {name!r}. {advice}")

    def find(self, identifier: str) -> str | None:
        """The column that a Python identifier means; the parser normalises accents and symbols."""
        if identifier in self:
            return identifier
        known = (*self.columns, *self._places) if not identifier.isascii() else ()
        wanted = unicodedata.normalize("NFKC", identifier)
        return next((name for name in known if unicodedata.normalize("NFKC", name) == wanted), None)

    def fits(self, values: Any) -> bool:
        """Whether an object is a vector with a value for each row of the user's frame."""
        return (
            self._frame is not None
            and isinstance(values, np.ndarray | pd.Series | pd.Categorical)
            and values.shape == (len(self._frame),)
        )

    def name_of(self, values: Any, argument: str, name: str) -> str:
        """The column that an argument names, or a new one called ``name`` with its values."""
        if isinstance(values, str) or (isinstance(values, int) and str(values) in self):
            return str(values)
        series = self._series(values, argument)
        name = name if series.name is None else str(series.name)
        if name in self._places and self._original(name).equals(series):
            return name
        while name in self:
            name += "_"
        read = self.labels if argument in ("groups", "choice_set") else self.peek
        self.columns[name] = read(series, argument)
        return name

    def whole(self) -> tuple["Dataset", Ints]:
        """The user's frame before ``subset``, and where this one's rows stand in it."""
        if self._frame is None or self._chosen is EVERY_ROW:
            return self, np.arange(len(self))
        return Dataset.read(self._frame), np.arange(len(self._frame))[self._chosen]

    def gaps(self, name: str) -> Bools | None:
        if name not in self._gaps:
            self._gaps[name] = gaps(self[name])
        return self._gaps[name]

    def complete(self, names: Iterable[str]) -> Bools:
        """The rows that have a value in each of these columns."""
        complete = np.ones(len(self), dtype=bool)
        for missing in map(self.gaps, names):
            if missing is not None:
                complete &= ~missing
        return complete

    def to_frame(self) -> pd.DataFrame:
        columns = {name: to_pandas(column) for name, column in self.columns.items()}
        return pd.DataFrame(columns, index=self.index, copy=True)

    def user_frame(self) -> pd.DataFrame:
        """Every column in its own dtype. A saved model knows only the columns that it uses."""
        if self._frame is None:
            return self.to_frame()
        frame = self._frame.iloc[self._chosen].copy(deep=False)
        for label in frame.columns:
            if (name := str(label)) in self.columns:
                # Before pandas 3, the user's later edits show through our view of the frame.
                fitted = pd.Series(to_pandas(self[name]), frame.index)
                if not fitted.equals(pd.Series(to_pandas(clean(frame[label], name)), frame.index)):
                    frame[label] = fitted
        return frame

    def given_dtype(self, name: str | None) -> Any:
        """A column's dtype in the user's frame; None without a name or without rows."""
        if name is None or not len(self):
            return None
        return (self._original(name) if name in self._places else to_pandas(self[name])).dtype

    def without_rows(self) -> "Dataset":
        """The columns' names, and none of their values or labels."""
        return Dataset(pd.RangeIndex(0), {name: np.empty(0) for name in self.columns})

    def to_plain(self) -> dict[str, Any]:
        columns, labelling = (
            {name: column_to_plain(column) for name, column in kept.items()}
            for kept in (self.columns, self.labelling)
        )
        return {"index": index_to_plain(self.index), "columns": columns, "labelling": labelling}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Dataset":
        dataset = cls(index_from_plain(plain["index"]), {})
        dataset.columns, dataset.labelling = (
            {name: column_from_plain(column) for name, column in plain.get(key, {}).items()}
            for key in ("columns", "labelling")
        )
        return dataset


def as_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if hasattr(data, "to_pandas"):
        return _from_arrow(data)
    if isinstance(data, pd.Series):
        return pd.DataFrame([data])
    if isinstance(data, dict):
        if not any(map(np.ndim, data.values())):
            return pd.DataFrame([data])
        return pd.DataFrame({name: _as_column(values) for name, values in data.items()})
    if isinstance(data, np.ndarray) and data.dtype.names:
        return pd.DataFrame(data)
    raise ValueError(
        f"data must be a DataFrame or a dict of columns, not a {type(data).__name__}. "
        "Build one with pandas, for example with pd.read_csv."
    )


def _from_arrow(data: Any) -> pd.DataFrame:
    """A table or a column of Polars or Arrow."""
    frame = pd.DataFrame(data.to_pandas())
    # They list unordered categories as they first appear, unless pandas gave them an order.
    from_pandas = getattr(getattr(data, "schema", None), "pandas_metadata", None)
    for name, column in frame.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            if not column.cat.ordered and not from_pandas:
                frame[name] = column.cat.reorder_categories(column.cat.categories.sort_values())
        elif _may_be_rounded(column):
            frame[name] = pd.DataFrame(data.to_pandas(integer_object_nulls=True))[name]
    return frame


def _may_be_rounded(column: pd.Series) -> bool:
    """Whether a gap may have turned integers into floats that cannot hold them."""
    return column.dtype == float and column.hasnans and bool(column.abs().max() >= 2**53)


def _as_column(values: Any) -> Any:
    if hasattr(values, "to_pandas"):
        return _from_arrow(values).iloc[:, 0].array
    if isinstance(values, list) and _may_be_rounded(pd.Series(values)):
        return np.array(values, dtype=object)
    return values


def _aligned(series: pd.Series, index: pd.Index, argument: str) -> pd.Series:
    if series.index.equals(index):
        return series
    if not series.index.is_unique or not index.isin(series.index).all():
        raise ValueError(
            f"The index of {argument} does not match the data's. Make it a column of the data, "
            "or pass its .to_numpy() to match by position."
        )
    return series.reindex(index)


def _subset_rows(index: pd.Index, subset: Any) -> Rows:
    """As in statsmodels: booleans, or labels of the index."""
    if isinstance(subset, slice):
        return pd.Series(np.arange(len(index)), index=index).loc[subset].to_numpy()
    if not pd.api.types.is_list_like(subset):
        raise ValueError(
            f"subset must be booleans, such as data.age > 18, or index labels; got {subset!r}."
        )
    values = pd.Series(subset if isinstance(subset, pd.Series | np.ndarray) else list(subset))
    if pd.api.types.infer_dtype(values) == "boolean":
        if isinstance(subset, pd.Series):
            values = _aligned(values, index, "subset")
        if len(values) != len(index):
            raise ValueError(
                f"subset has {len(values):,} booleans for {len(index):,} rows. Give one per row."
            )
        return np.flatnonzero(values.to_numpy(dtype=bool, na_value=False))
    if len(values) == len(index) > 2 and values.isin([0, 1]).all():
        raise ValueError("subset holds 0 and 1, which would be index labels. Use .astype(bool).")
    labels = pd.Index(values.tolist())
    if not labels.isin(index).all():
        raise ValueError(
            f"subset has labels that the index lacks: {listing(labels[~labels.isin(index)])}. "
            "Give index labels, or a boolean for each row."
        )
    return index.get_indexer_for(labels)
