"""Tests of a formula's terms, and of pairs of levels, on marginal means.

A term's effect is averaged over the factors that it interacts with: categorical ones with equal
weights, and numeric ones at the covariates' means. A column is a product of parts, so that average
is a product too, and needs no grid.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space
from statsmodels.stats.contrast import MultiCompResult, WaldTestResults
from statsmodels.stats.multitest import multipletests
from statsmodels.tools.sm_exceptions import ValueWarning

from lvmodels.arrays import Bools, Floats
from lvmodels.data.regressors import FactorColumn, Product, regressors
from lvmodels.exceptions import warn
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.hypotheses import t_test, table_of_tests
from lvmodels.predict.reference_point import CANCELLED_DEPARTURE, departs, reference
from lvmodels.text import label_text, listing


def wald_test_terms(
    estimate: Estimate,
    skip_single: bool = False,
    extra_constraints: Iterable[tuple[str, Any]] | None = None,
    combine_terms: Iterable[str] | None = None,
    scalar: bool = True,
) -> WaldTestResults:
    """A type III test of each term of the formula, over all items or categories together.

    A term's effect is averaged over the levels of the factors that it interacts with, and taken at
    the means of numeric covariates. So no test depends on a reference level or on contrasts.

    Parameters
    ----------
    skip_single : bool
        Leave out terms with one coefficient.
    extra_constraints : list of (name, hypotheses), optional
        Further tests, written as for `t_test`.
    combine_terms : list of str, optional
        For each, a joint test of every term whose name contains it.
    scalar : bool
        Has no effect: the table always holds numbers.
    """
    shown = estimate.parameters
    counts = {name: np.isin(own, shown.estimated).sum() for name, own in shown.terms.items()}
    wanted = {name: [name] for name, count in counts.items() if count > skip_single}
    chosen = list(wanted.items())
    for part in combine_terms or ():
        chosen.append((part, [name for name, count in counts.items() if count and part in name]))
        if not chosen[-1][1]:
            raise ValueError(f"combine_terms: no term contains {part!r}. Use {list(counts)}.")
    effects = None if _by_coefficients(estimate) else _Effects(estimate)
    named, shortened = [], []
    for name, terms in chosen:
        numbers = [number for term in terms for number in shown.terms[term]]
        rows = np.eye(len(shown.names))[numbers] if effects is None else effects.of_terms(terms)
        shortened += [name] * (len(rows) < len(numbers))
        rows = rows[:, shown.estimated]  # a fixed coefficient counts as an offset
        named.append((name, rows[rows.any(axis=1)]))
    if shortened:
        warn(
            f"An empty cell or an aliased column leaves part or all of {listing(shortened)} "
            "without an estimate. Only the rest is tested; see df_constraint.",
            ValueWarning,
        )
    return table_of_tests(estimate, [*named, *(extra_constraints or ())])


def t_test_pairwise(
    estimate: Estimate,
    term_name: str,
    method: str | list[str] = "hs",
    alpha: float = 0.05,
    factor_labels: Sequence[str] | None = None,
) -> MultiCompResult:
    """Compare the marginal means of each pair of a term's levels, within each item or category.

    They are on the scale of the linear predictor, and averaged as in `wald_test_terms`. The
    arguments are statsmodels': ``method`` corrects the p-values for their number. The table is the
    ``result_frame`` of what is returned.
    """
    coding = estimate.design.level_coding(term_name)
    labels = list(map(label_text, coding.index if factor_labels is None else factor_labels))
    if len(labels) != len(coding):
        raise ValueError(f"factor_labels must name each of {list(coding.index)}.")
    effects, (earlier, later) = _Effects(estimate), np.triu_indices(len(coding), 1)
    means = effects.of_levels(term_name)
    differences = means[later] - means[earlier]
    prefixes = effects.prefixes([term_name])
    matrix = np.vstack([effects.by_parameter(differences, prefix) for prefix in prefixes])
    if (matrix @ estimate.values_at(0)).any():
        raise ValueError(f"Constraints fix part of {term_name!r}. Compare levels with t_test.")
    matrix = matrix[:, estimate.parameters.estimated]
    pairs = [f"{labels[b]}-{labels[a]}" for a, b in zip(earlier, later, strict=True)]
    names = [prefix + pair for prefix in prefixes for pair in pairs]
    table = t_test(estimate, matrix).summary_frame(names, alpha)
    sizes = np.abs(means[later]) + np.abs(means[earlier])
    lacking = np.concatenate([effects.inestimable(differences, sizes, one) for one in prefixes])
    table[lacking] = np.nan
    warn_of_inestimable(table.index[lacking])
    tested = table.iloc[:, 3].dropna()
    for one in [method] if isinstance(method, str) else method:
        reject, pvalues, *_ = multipletests(tested, alpha, one) if len(tested) else ([], [])
        table[f"pvalue-{one}"] = pd.Series(pvalues, tested.index, float)
        table[f"reject-{one}"] = table.index.isin(tested.index[reject])
    return MultiCompResult(
        result_frame=table,
        contrasts=matrix,
        term=term_name,
        contrast_labels=names,
        term_encoding_matrix=coding.to_numpy(),
    )


def warn_of_inestimable(labels: pd.Index) -> None:
    if len(labels):
        warn(
            f"An empty cell or an aliased column leaves no estimate of {listing(labels)}; they are "
            "NaN. Compare within the cells that have data, or drop the term that needs the others.",
            ValueWarning,
        )


def _by_coefficients(estimate: Estimate) -> bool:
    """Files of format 1 keep the tests that they had, of each term's own coefficients."""
    return estimate.saved_reference == {}


class _Effects:
    """Linear functions of the coefficients, as weights on every column of the formula.

    Each item, category or class has its own copy of the coefficients, under a *prefix*.
    """

    def __init__(self, estimate: Estimate) -> None:
        design = estimate.design
        self._estimate, parsed = estimate, design.recipe.parsed
        self._columns = regressors(parsed.fixed, parsed.factors)
        self._parts = [{part.factor: part for part in one.parts} for one in self._columns]
        self._averaged = not _by_coefficients(estimate)
        self._centres = reference(estimate)["centres"] if self._averaged else {}
        aliasing = reference(estimate)["aliasing"] if self._averaged else []
        places = {column.name: place for place, column in enumerate(self._columns)}
        self._numbers: dict[str, dict[int, int]] = {}  # by prefix and place: the parameter
        self._departures: dict[str, Floats] = {}
        for number in (number for numbers in design.terms.values() for number in numbers):
            one = design.problem.structure.parameters[number]
            prefix = one.name.removesuffix(str(one.column))
            self._numbers.setdefault(prefix, {})[places[str(one.column)]] = number
            for own in aliasing:
                if own["formula"] == parsed.fixed and own["responses"] == list(one.responses):
                    self._departures.setdefault(prefix, own["departures"])

    def prefixes(self, terms: list[str]) -> list[str]:
        own = {place for place, column in enumerate(self._columns) if column.term in terms}
        return [prefix for prefix, numbers in self._numbers.items() if own & numbers.keys()]

    def by_parameter(self, functions: Floats, prefix: str) -> Floats:
        rows, numbers = (
            np.zeros((len(functions), len(self._estimate.values))),
            self._numbers[prefix],
        )
        rows[:, list(numbers.values())] = functions[:, 1:][:, list(numbers)]
        return rows

    def inestimable(self, functions: Floats, sizes: Floats, prefix: str) -> Bools:
        departures = self._departures.get(prefix, np.zeros((functions.shape[1], 0)))
        return departs(functions @ departures, sizes @ np.abs(departures))

    def of_levels(self, term: str) -> Floats:
        """(levels, 1 + columns): the marginal means of a term that is one categorical factor."""
        (part,) = next(column.parts for column in self._columns if column.term == term)
        levels = np.eye(len(np.asarray(part.coding)))
        functions = self._functions([(FactorColumn(part.factor, coding=own),) for own in levels])
        own_term = [False, *(column.term == term for column in self._columns)]
        return functions if self._averaged else functions * own_term

    def of_terms(self, terms: list[str]) -> Floats:
        """(hypotheses, parameters): what can be estimated of these terms' effects."""
        subterms: dict[tuple[str, ...], list[Product]] = {}
        for column, parts in zip(self._columns, self._parts, strict=True):
            if column.term in terms:
                subterms.setdefault(tuple(parts), []).append(column.parts)
        functions = np.vstack([self._functions(_standard_basis(own)) for own in subterms.values()])
        rows = []
        for prefix in self.prefixes(terms):
            own = functions
            if self.inestimable(own, np.abs(own), prefix).any():
                departures = self._departures[prefix]
                sizes = (np.abs(own) @ np.abs(departures)).max(axis=0)
                shares = own @ departures / np.where(sizes > 0, sizes, 1)
                own = null_space(shares.T, CANCELLED_DEPARTURE).T @ own
                own[np.abs(own) < CANCELLED_DEPARTURE * np.abs(functions).max(axis=0)] = 0
            rows.append(self.by_parameter(own, prefix))
        return np.vstack(rows)

    def _functions(self, effects: list[Product]) -> Floats:
        """(effects, 1 + columns). The effects have the same factors, and their parts give a weight
        to each level of a categorical one, or choose a column of a numeric one."""
        chosen = {parts[0].factor: parts for parts in zip(*effects, strict=True)}
        functions = np.ones((len(effects), 1 + len(self._columns)))
        for factor, parts in chosen.items():
            own = [None, *(each.get(factor) for each in self._parts)]
            if parts[0].coding is None:
                positions = [-1 if part is None else part.position for part in own]
                functions *= np.equal.outer([part.position for part in parts], positions)
            else:
                weights = np.array([part.coding for part in parts])
                ones = np.ones(weights.shape[1])
                codings = np.transpose([ones if part is None else part.coding for part in own])
                sums = weights @ codings
                functions *= sums * (
                    np.abs(sums) > CANCELLED_DEPARTURE * np.abs(weights) @ np.abs(codings)
                )
        for function, column in zip(functions.T[1:], self._columns, strict=True):
            for part in column.parts:
                if part.factor not in chosen:
                    function *= self._mean(part)
        return functions

    def _mean(self, part: FactorColumn) -> float:
        if part.coding is not None:
            return float(part.coding.mean())
        return float(self._centres[part.factor][part.position]) if self._averaged else 0.0


def _standard_basis(columns: list[Product]) -> list[Product]:
    """The columns of one subterm, with orthonormal weights on each factor's levels.

    They are contrasts if the factor has fewer columns than levels. Satterthwaite's joint degrees of
    freedom are the same for every orthonormal basis, and so for every reference level.
    """
    by_factor = []
    for parts in zip(*columns, strict=True):
        new = {part: part for part in parts}
        if parts[0].coding is not None:
            coding = np.transpose([part.coding for part in new])
            coding = coding - coding.mean(axis=0) * (len(new) < len(coding))
            for part, own in zip(new, np.linalg.qr(coding)[0].T, strict=True):
                new[part] = FactorColumn(part.factor, coding=own)
        by_factor.append([new[part] for part in parts])
    return list(zip(*by_factor, strict=True)) or [()]
