"""The columns of a formula, as recipes that can be evaluated on any rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np
from patsy import EvalEnvironment, Term, design_matrix_builders
from patsy.builtins import C

from lvmodels.arrays import Floats, Ints
from lvmodels.data.columns import Rows, categorise, compact, representatives
from lvmodels.data.formula_factors import FormulaFactor
from lvmodels.data.limits import MAX_DESIGN_CELLS, check_columns
from lvmodels.spec.formula import parse_terms


@dataclass(frozen=True)
class FactorColumn:
    """One column of one factor."""

    factor: str
    suffix: str = ""
    position: int = field(default=0, compare=False)  # in a numeric factor of several columns
    coding: Floats | None = field(default=None, compare=False)  # its value for each level


class Regressor(NamedTuple):
    """A design column: the product of its parts."""

    name: str
    term: str
    parts: tuple[FactorColumn, ...]


INTERCEPT = Regressor("Intercept", "Intercept", ())


def factor_codes(formula: str) -> list[str]:
    return [factor.code for term in parse_terms(formula) for factor in term.factors]


def regressors(formula: str, factors: dict[str, FormulaFactor]) -> list[Regressor]:
    """The columns that patsy would build, in its order and under its names."""
    used = {code: factors[code] for code in factor_codes(formula)}
    sizes = {code: len(factor.levels or ()) or factor.width for code, factor in used.items()}
    for term in parse_terms(formula):
        check_columns(prod(sizes[factor.code] for factor in term.factors), term.name())
    categorical = frozenset(code for code, factor in used.items() if factor.levels is not None)
    codings: dict[tuple[str, bool], list[FactorColumn]] = {}
    found = []
    for name, subterm in _subterms(formula, categorical):
        for code, full_rank in subterm:
            if (code, full_rank) not in codings:
                codings[code, full_rank] = _parts(used[code], full_rank)
        # The first factor varies fastest.
        for parts in product(*(codings[key] for key in reversed(subterm))):
            label = ":".join(part.factor + part.suffix for part in reversed(parts))
            found.append(Regressor(label or "Intercept", name, parts[::-1]))
    return found


def _parts(factor: FormulaFactor, full_rank: bool) -> list[FactorColumn]:
    if factor.levels is not None:
        coding = factor.coding(full_rank)
        if len(coding.matrix) != len(factor.levels):
            raise ValueError(
                f"The contrast of {factor.code!r} has {len(coding.matrix)} rows for "
                f"{len(factor.levels)} levels. Give it a row for each level in use."
            )
        if not coding.column_suffixes:
            # One level has no contrast. A column of zeros is left out with a warning.
            return [FactorColumn(factor.code, coding=np.zeros(1))]
        return [
            FactorColumn(factor.code, suffix, coding=np.asarray(values, dtype=float))
            for suffix, values in zip(coding.column_suffixes, coding.matrix.T, strict=True)
        ]
    if factor.width == 1:
        return [FactorColumn(factor.code)]
    return [
        FactorColumn(factor.code, f"[{position}]", position) for position in range(factor.width)
    ]


@lru_cache(maxsize=256)
def _subterms(
    formula: str, categorical: frozenset[str]
) -> list[tuple[str, list[tuple[str, bool]]]]:
    """Patsy's order of terms, and which factors it codes with a column for every level.

    Both depend only on which factors are categorical, so patsy is shown stand-ins for the data.
    """
    stand_ins = {code: _StandIn(code, code in categorical) for code in factor_codes(formula)}
    terms = [Term([stand_ins[f.code] for f in term.factors]) for term in parse_terms(formula)]
    (info,) = design_matrix_builders([terms], lambda: iter([{}]), EvalEnvironment([]))
    subterms = []
    for term, codings in info.term_codings.items():
        for coding in codings:
            full = [f for f, c in coding.contrast_matrices.items() if c.matrix.shape[1] == 2]
            subterms.append((term.name(), [(f.code, f in full) for f in coding.factors]))
    return subterms


@dataclass(frozen=True)
class _StandIn:
    """Patsy's factor protocol."""

    code: str
    categorical: bool
    origin = None

    def name(self) -> str:
        return self.code

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        return C([0], levels=[0, 1]) if self.categorical else np.zeros(1)


ITEM = "<item>"  # the key of long data's response numbers
Product = tuple[FactorColumn, ...]

_FEW_ROWS = 2_000


class DistinctRows(NamedTuple):
    """Rows with equal values."""

    of_row: Ints
    examples: Ints  # a row of each pattern


class Values:
    """Each formula factor's values on the used rows, by the factor's code."""

    def __init__(self, arrays: dict[str, Floats], size: int) -> None:
        self.arrays = arrays
        self.rows = np.arange(size)
        self._patterns: dict[frozenset[str], DistinctRows | None] = {}

    def matrix(self, products: Sequence[Product], rows: Rows) -> Floats:
        size = len(self.rows[rows]) if isinstance(rows, slice) else len(rows)
        if size * len(products) > MAX_DESIGN_CELLS:
            raise ValueError(
                f"The design would have {size:,} distinct rows and {len(products):,} columns; the "
                f"limit is {MAX_DESIGN_CELLS:,} cells. Use fewer columns, or replace a factor "
                "with many levels by a random effect."
            )
        chosen = {key: self.arrays[key][rows] for key in factors_of(products)}
        matrix = np.empty((len(products), size))
        for out, parts in zip(matrix, products, strict=True):
            out[:] = _part_values(parts[0], chosen) if parts else 1
            for part in parts[1:]:
                out *= _part_values(part, chosen)
        return matrix.T

    def patterns(self, keys: Iterable[str]) -> DistinctRows | None:
        """The distinct combinations of these factors, unless most rows have their own."""
        wanted = frozenset(keys)
        if wanted not in self._patterns:
            arrays = [self.arrays[key] for key in sorted(wanted)]
            vectors = [vector for array in arrays for vector in np.atleast_2d(array.T)]
            self._patterns[wanted] = _patterns(vectors, len(self.rows))
        return self._patterns[wanted]

    def distinct(self, keys: Iterable[str], rows: Rows) -> tuple[Rows, Ints | None]:
        """Rows that stand for these, and which stands for each (None: itself)."""
        patterns = self.patterns(keys)
        if patterns is None:
            return rows, None
        if isinstance(rows, slice):
            return patterns.examples, patterns.of_row
        of_row, present = compact(patterns.of_row[rows], len(patterns.examples))
        return patterns.examples[present], of_row


def factors_of(products: Iterable[Product]) -> set[str]:
    return {part.factor for parts in products for part in parts}


def _part_values(part: FactorColumn, arrays: dict[str, Floats]) -> Floats:
    values = arrays[part.factor]
    if part.coding is not None:
        return part.coding[values]
    return values if values.ndim == 1 else values[:, part.position]


def _patterns(vectors: list[Floats], size: int) -> DistinctRows | None:
    if not vectors:
        return DistinctRows(np.zeros(size, dtype=np.intp), np.zeros(min(size, 1), dtype=np.intp))
    if size > _FEW_ROWS and not _repeats_often(vectors, size):
        return None
    codes, count = None, 1
    for vector in vectors:
        own, levels, *_ = categorise(vector)
        if codes is None:
            codes, count = own, len(levels)
        else:
            codes, present = compact(codes * len(levels) + own, count * len(levels))
            count = len(present)
        if count == size:
            return None
    assert codes is not None
    return DistinctRows(codes, representatives(codes, count))


def _repeats_often(vectors: list[Floats], size: int) -> bool:
    """Whether a sample suggests three rows or more to a pattern. Only speed depends on it."""
    rng = np.random.default_rng(0)
    sample = rng.choice(size, 6 * isqrt(size), replace=False)
    mixed = sum(rng.random() * vector[sample] for vector in vectors)
    # With r rows to a pattern, about 18 (r - 1) of these rows repeat another.
    return len(sample) - len(np.unique(mixed)) >= 36
