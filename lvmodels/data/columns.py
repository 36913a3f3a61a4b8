"""Columns in two clean forms: a NumPy array of numbers or booleans, or codes with labels."""

import re
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.data.plain_labels import index_from_plain, index_to_plain
from lvmodels.text import listing, tidy_text

Rows = Ints | slice
EVERY_ROW = slice(None)

_NUMERAL = re.compile(
    r"\s*[-+−]?[$€£]?\s?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[-%$€£]?\s*"
    r"|\s*\([$€£]?\d+(,\d{3})*(\.\d+)?\)\s*"  # an accountant's negative
)
_TIDY = re.compile(r"[-_0-9a-z]*|[-_0-9A-Z]*")
_PLACEHOLDER = re.compile(
    r"\W*(na|n/a|n\.a|nan|null|none|missing|[a-z]?)\W*"
    r"|#(div/0|value|ref|num|name)[!?]|err:\d+",  # a spreadsheet's errors
    re.IGNORECASE,
)


class Coded(NamedTuple):
    """A column of labels."""

    codes: Ints  # -1 is missing
    levels: pd.Index  # sorted, unless declared
    declared: bool = False  # the user made it a pandas categorical
    ordered: bool = False


Column = Floats | Coded


def clean(series: pd.Series, name: str, labels: bool = False) -> Column:
    """A private copy. Blank text is missing, as in Stata and SPSS.

    Decimals become floats unless they are ``labels``.
    """
    if isinstance(series.dtype, pd.ArrowDtype) and hasattr(series.dtype.pyarrow_dtype, "ordered"):
        series = series.array.__arrow_array__().to_pandas()  # type: ignore[attr-defined]
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = np.array(series.array.codes)  # type: ignore[attr-defined]
        return _without_blanks(Coded(codes, dtype.categories, True, bool(dtype.ordered)))
    if dtype.kind == "f":
        if isinstance(dtype, np.dtype):
            return np.array(series.to_numpy(), dtype=float)
        return series.to_numpy(dtype=float, na_value=np.nan, copy=True)
    if dtype.kind in "iub" and (isinstance(dtype, np.dtype) or not series.hasnans):
        values = series.to_numpy()
        if dtype.kind != "u" or values.max(initial=0) <= np.iinfo(np.int64).max:
            return np.array(values, dtype=bool if dtype.kind == "b" else np.int64)
    try:
        codes, found = pd.factorize(series)
        is_plain = dtype.kind in "mM" or dtype.name == "str"
        levels = found if is_plain else pd.Index(found.tolist(), tupleize_cols=False)
        if levels.inferred_type == "string":  # they are distinct already
            order = levels.argsort()
            ranks, levels = representatives(order, len(order)), levels[order]
        else:
            ranks, levels = pd.factorize(levels, sort=True)
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"Column {name!r} must hold numbers or labels of one kind ({error}). Convert it."
        ) from None
    coded = _without_blanks(Coded(np.append(ranks, -1)[codes], levels))
    kind = coded.levels.inferred_type
    if kind in ("floating", "mixed-integer-float") or (kind == "decimal" and not labels):
        return np.append(coded.levels.to_numpy(dtype=float), np.nan)[coded.codes]
    return coded


def _without_blanks(column: Coded) -> Coded:
    if column.levels.dtype.kind not in "OU":
        return column
    kept = [not isinstance(level, str) or level.strip() != "" for level in column.levels.tolist()]
    if all(kept):
        return column
    codes = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[column.codes]
    return column._replace(codes=codes, levels=column.levels[np.array(kept)].infer_objects())


def take(column: Column, rows: Rows) -> Column:
    return column._replace(codes=column.codes[rows]) if isinstance(column, Coded) else column[rows]


def gaps(column: Column) -> Bools | None:
    """Where values are missing; None if nowhere."""
    if isinstance(column, Coded):
        missing = column.codes < 0
    elif column.dtype.kind == "f":
        missing = np.isnan(column)
    else:
        return None
    return missing if missing.any() else None


def to_pandas(column: Column) -> Any:
    """The values in an array that pandas would use for them."""
    if not isinstance(column, Coded):
        return column
    if column.declared:
        return pd.Categorical.from_codes(column.codes, column.levels, ordered=column.ordered)
    levels = column.levels
    if gaps(column) is None:
        return levels.take(column.codes).array
    values = pd.array(levels.to_numpy()) if levels.dtype.kind in "iub" else levels.array
    return values.take(column.codes, allow_fill=True)


def compact(codes: Ints, size: int | None = None) -> tuple[Ints, Ints]:
    """Integers renumbered from 0 in their own order, and the distinct ones.

    ``size``, if known, is more than every code, and no code is negative.
    """
    low = 0
    if size is None:
        low, high = (int(codes.min()), int(codes.max())) if len(codes) else (0, 0)
        size = high - low + 1
    if size > 4 * len(codes) + 1000:
        return pd.factorize(codes, sort=True)
    codes = codes - low if low else codes.astype(np.intp, copy=False)
    present = np.zeros(size, dtype=bool)
    present[codes] = True
    distinct = np.flatnonzero(present)
    return codes if len(distinct) == size else (np.cumsum(present) - 1)[codes], distinct + low


def representatives(codes: Ints, size: int) -> Ints:
    """A position of each code; 0 for a code that does not occur."""
    positions = np.zeros(size, dtype=np.intp)
    positions[codes[::-1]] = np.arange(len(codes) - 1, -1, -1)
    return positions


def categorise(column: Column) -> Coded:
    """A column without gaps as codes, with only the levels that occur."""
    if isinstance(column, Coded):
        codes, present = compact(column.codes, len(column.levels))
        return column._replace(codes=codes, levels=column.levels[present])
    whole = column
    if column.dtype.kind != "i":
        with np.errstate(invalid="ignore"):
            whole = column.astype(np.int64)
    if whole is column or np.array_equal(whole, column):
        codes, levels = compact(whole)
    else:
        codes, levels = pd.factorize(column, sort=True)
    return Coded(codes, pd.Index(levels.astype(column.dtype)))


def holds_numbers(column: Coded) -> bool:
    return column.levels.dtype.kind in "iufb" or all(
        isinstance(level, Real | Decimal) for level in column.levels
    )


def numbers(column: Column, name: str) -> Floats:
    """A column without gaps as finite numbers, which may be integers or booleans."""
    if isinstance(column, Coded):
        column = categorise(column)
        if not holds_numbers(column):
            refuse_numbers_as_text(column, name)
            raise ValueError(
                f"{name!r} must hold numbers, but holds {listing(column.levels)}. "
                "Recode it as numbers."
            )
        column = column.levels.to_numpy(dtype=float)[column.codes]
    if column.dtype.kind == "f" and not np.isfinite(column).all():
        bad = column[~np.isfinite(column)]
        raise ValueError(
            f"{name!r} is {bad.flat[0]} in {bad.size:,} of the rows used. Correct those values, "
            "or set them to NaN in the data to leave the rows out."
        )
    return column


def refuse_numbers_as_text(column: Coded, name: str, otherwise: str = "") -> None:
    """Refuse text that is all numerals, or nearly all, apart from marks for missing values."""
    stride = 1 + len(column.levels) // 5000
    levels = [str(level) for level in column.levels[::stride].tolist()]
    numerals = [level for level in levels if _NUMERAL.fullmatch(level)]
    if not numerals:
        return
    others = [level for level in levels if not _NUMERAL.fullmatch(level)]
    # A few numerals beside a word may be categories, as doses beside "placebo" are. A word in a
    # single row is not one.
    rows = np.bincount(column.codes[column.codes >= 0], minlength=len(column.levels))[::stride]
    strays = (rows[np.isin(levels, others)] == 1).all()
    mostly = len(numerals) >= max(0 if strays else 10, 4 * len(others))
    if not (mostly or all(map(_PLACEHOLDER.fullmatch, others))):
        return
    # Those that kept the column from being read as numbers come first.
    numerals.sort(key=lambda text: bool(re.fullmatch(r"-?[0-9]*\.?[0-9]+", text)))
    beside = f", beside {listing(others, 5)}" if others else ""
    raise ValueError(
        f"{name!r} holds numbers stored as text: {listing(numerals, 5)}{beside}. Convert it with "
        f"pd.to_numeric, or read the file with decimal=, thousands= or na_values=.{otherwise}"
    )


def refuse_rounded(column: Column, name: str, dtype: Any = None) -> None:
    """Refuse labels so large that floats of this type cannot tell neighbours apart."""
    if isinstance(column, Coded) or column.dtype.kind != "f":
        return
    digits = 24 if getattr(dtype, "itemsize", None) == 4 and dtype.kind == "f" else 53
    large = column[(np.abs(column) >= 2.0**digits) & np.isfinite(column)]
    if len(large):
        raise ValueError(
            f"{name!r} holds labels such as {large[0]:.0f} as floats, which have lost their last "
            "digits, so different labels may have merged. One missing value makes pandas read "
            f"integers so. Read them again as text, with dtype={{{name!r}: str}}; if they are "
            "right as they are, use .astype('category')."
        )


def spelt_alike(column: Coded, loosely: bool = True) -> list[Any]:
    """The first set of text levels that differ only in spacing or in how accents are encoded.

    ``loosely`` also overlooks case and a final full stop.
    """
    if column.declared or column.levels.dtype.kind not in "OU":
        return []
    levels = column.levels.tolist()
    if column.levels.inferred_type == "string" and _differ_plainly(levels):
        return []
    keys = [tidy_text(str(level)) for level in levels]
    folded = pd.Index([k.casefold().rstrip(".") for k in keys] if loosely else keys, dtype=object)
    if folded.is_unique:
        return []
    repeated = folded[folded.duplicated()][0]
    return [level for level, key in zip(levels, folded, strict=True) if key == repeated]


def _differ_plainly(labels: list[str]) -> bool:
    """Whether they differ without their case, spaces and stops. One long text is quick to tidy."""
    if _TIDY.fullmatch("".join(labels)):
        return True
    bare = tidy_text("\0".join(labels)).casefold().replace(" ", "").replace(".", "").split("\0")
    return len(set(bare)) == len(bare) == len(labels)


def spelling_message(name: str, alike: list[Any]) -> str:
    return (
        f"{name!r} has values that differ only in case, spacing or form: {listing(alike)}. Make "
        "them one, as with .str.strip().str.lower(); if they do differ, use .astype('category')."
    )


def refuse_misspelling(column: Coded, name: str, loosely: bool = True) -> None:
    alike = spelt_alike(column, loosely)
    if alike:
        raise ValueError(spelling_message(name, alike))


def split_rows(rows: Ints, codes: Ints, count: int) -> list[Ints]:
    """The rows of each code, in order."""
    # NumPy sorts small integers in linear time.
    order = np.argsort(codes.astype(np.min_scalar_type(count)), kind="stable")
    return np.split(rows[order], np.cumsum(np.bincount(codes, minlength=count))[:-1])


def column_to_plain(column: Column) -> Any:
    if isinstance(column, Coded):
        return {**column._asdict(), "levels": index_to_plain(column.levels)}
    return column


def column_from_plain(plain: Any) -> Column:
    return coded_from_plain(plain) if isinstance(plain, dict) else plain


def coded_from_plain(plain: dict[str, Any]) -> Coded:
    return Coded(**{**plain, "levels": index_from_plain(plain["levels"])})
