"""The columns of a formula, as recipes that can be evaluated on any rows."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from patsy import EvalEnvironment, Term, design_matrix_builders
from patsy.builtins import C

from lvmodels.arrays import Floats
from lvmodels.design.formula_factors import Factor
from lvmodels.design.limits import check_columns
from lvmodels.spec.formula import parse_terms


@dataclass(frozen=True)
class Part:
    """One column of one factor."""

    factor: str
    suffix: str = ""
    position: int = field(default=0, compare=False)  # in a numeric factor of several columns
    coding: Floats | None = field(default=None, compare=False)  # its value for each level


class Regressor(NamedTuple):
    """A design column: the product of its parts."""

    name: str
    term: str
    parts: tuple[Part, ...]


INTERCEPT = Regressor("Intercept", "Intercept", ())


def factor_codes(formula: str) -> list[str]:
    return [factor.code for term in parse_terms(formula) for factor in term.factors]


def regressors(formula: str, factors: dict[str, Factor]) -> list[Regressor]:
    """The columns that patsy would build, in its order and under its names."""
    used = {code: factors[code] for code in factor_codes(formula)}
    sizes = {code: len(factor.levels or ()) or factor.width for code, factor in used.items()}
    for term in parse_terms(formula):
        check_columns(prod(sizes[factor.code] for factor in term.factors), term.name())
    categorical = frozenset(code for code, factor in used.items() if factor.levels is not None)
    codings: dict[tuple[str, bool], list[Part]] = {}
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


def _parts(factor: Factor, full_rank: bool) -> list[Part]:
    if factor.levels is not None:
        coding = factor.coding(full_rank)
        if len(coding.matrix) != len(factor.levels):
            raise ValueError(
                f"The contrast of {factor.code!r} has {len(coding.matrix)} rows for "
                f"{len(factor.levels)} levels. Give it a row for each level in use."
            )
        if not coding.column_suffixes:
            # One level has no contrast. A column of zeros is left out with a warning.
            return [Part(factor.code, coding=np.zeros(1))]
        return [
            Part(factor.code, suffix, coding=np.asarray(values, dtype=float))
            for suffix, values in zip(coding.column_suffixes, coding.matrix.T, strict=True)
        ]
    if factor.width == 1:
        return [Part(factor.code)]
    return [Part(factor.code, f"[{position}]", position) for position in range(factor.width)]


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
