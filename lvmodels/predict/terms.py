"""Tests of a formula's terms, and of pairs of levels, on marginal means.

A term's effect is averaged over the factors that it interacts with: categorical ones with equal
weights, and numeric ones at the covariates' means. A column is a product of parts, so that average
is a product too, and needs no grid.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import null_space
from statsmodels.stats.contrast import MultiCompResult, WaldTestResults
from statsmodels.stats.multitest import multipletests
from statsmodels.tools.sm_exceptions import ValueWarning

from lvmodels.arrays import Bools, Floats
from lvmodels.data.regressors import FactorColumn, Product, regressors
from lvmodels.design.design import Design
from lvmodels.exceptions import warn
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.groups import group_labels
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
    """A type III test of each term of the formula, over all items, categories or groups together.

    A term's effect is averaged over the levels of the factors that it interacts with, and taken at
    the means of numeric covariates. So no test depends on a reference level or on contrasts. The
    terms of ``inflation`` and ``hurdle`` follow, as ``inflate[x]`` and ``hurdle[x]``.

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
    formulas = [] if _by_coefficients(estimate) else _effects_of_formulas(estimate)
    numbers_of = {} if formulas else shown.terms
    for effects in formulas:
        for name, own in effects.terms.items():
            numbers_of[name] = numbers_of.get(name, []) + own
    counts = {name: np.isin(own, shown.estimated).sum() for name, own in numbers_of.items()}
    wanted = {name: [name] for name, count in counts.items() if count > skip_single}
    chosen = list(wanted.items())
    for part in combine_terms or ():
        chosen.append((part, [name for name, count in counts.items() if count and part in name]))
        if not chosen[-1][1]:
            raise ValueError(f"combine_terms: no term contains {part!r}. Use {list(counts)}.")
    named, shortened = [], []
    for name, terms in chosen:
        numbers = [number for term in terms for number in numbers_of[term]]
        each = [one.of_terms(terms) for one in formulas if one.terms.keys() & terms]
        rows = np.vstack(each) if each else np.eye(len(shown.names))[numbers]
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
    """Compare the marginal means of each pair of a term's levels, in each item, category or group.

    They are on the scale of the linear predictor, and averaged as in `wald_test_terms`. The
    arguments are statsmodels': ``method`` corrects the p-values for their number. The table is the
    ``result_frame`` of what is returned.
    """
    coding = estimate.design.level_coding(term_name)
    labels = list(map(label_text, coding.index if factor_labels is None else factor_labels))
    if len(labels) != len(coding):
        raise ValueError(f"factor_labels must name each of {list(coding.index)}.")
    effects, (earlier, later) = _effects_of_formulas(estimate)[0], np.triu_indices(len(coding), 1)
    means = effects.of_levels(term_name)
    differences = means[later] - means[earlier]
    copies = effects.copies([term_name])
    matrix = np.vstack([effects.by_parameter(differences, copy) for copy in copies])
    if (matrix @ estimate.values_at(0)).any():
        raise ValueError(f"Constraints fix part of {term_name!r}. Compare levels with t_test.")
    matrix = matrix[:, estimate.parameters.estimated]
    pairs = [f"{labels[b]}-{labels[a]}" for a, b in zip(earlier, later, strict=True)]
    names = [copy.prefix + pair + copy.suffix for copy in copies for pair in pairs]
    table = t_test(estimate, matrix).summary_frame(names, alpha)
    sizes = np.abs(means[later]) + np.abs(means[earlier])
    lacking = np.concatenate([effects.inestimable(differences, sizes, one) for one in copies])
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


def _effects_of_formulas(estimate: Estimate) -> list["_Effects"]:
    """Those of the model's formula, and then of each auxiliary predictor's."""
    design = estimate.design
    parsed, parameters = design.recipe.parsed, design.problem.structure.parameters
    found = [_Effects(estimate, parsed.fixed, [k for own in design.terms.values() for k in own])]
    for (name, source), (formula, _) in parsed.auxiliary.items():
        numbers = [
            number
            for number, one in enumerate(parameters)
            if one.predictor == name and one.column and _source(design, number) == source
        ]
        found.append(_Effects(estimate, formula, numbers, name))
    return found


def _source(design: Design, number: int) -> str:
    """The formula, as it was written, behind a coefficient of an auxiliary predictor."""
    one = design.problem.structure.parameters[number]
    response = design.responses[one.responses[0]]
    predictor = next(own for own in response.family.predictors if own.name == one.predictor)
    return str(design.spec.source(response.label, predictor))


class _Copy(NamedTuple):
    """A formula's coefficients for one item, category or class, in one group."""

    prefix: str
    suffix: str  # "@level", unless the groups share them all
    numbers: dict[int, int]  # for the place of each column, its parameter
    departures: Floats


class _Effects:
    """Linear functions of some coefficients, as weights on every column of their formula."""

    def __init__(
        self, estimate: Estimate, formula: str, numbers: list[int], predictor: str = ""
    ) -> None:
        structure, factors = (
            estimate.design.problem.structure,
            estimate.design.recipe.parsed.factors,
        )
        self._size, self._columns = len(estimate.values), regressors(formula, factors)
        if predictor:
            self._columns = [one._replace(term=f"{predictor}[{one.term}]") for one in self._columns]
        self._parts = [{part.factor: part for part in one.parts} for one in self._columns]
        self._averaged = not _by_coefficients(estimate)
        self._centres = reference(estimate)["centres"] if self._averaged else {}
        aliasing = reference(estimate)["aliasing"] if self._averaged else []
        places = {column.name: place for place, column in enumerate(self._columns)}
        self.terms: dict[str, list[int]] = {}
        for number in numbers:
            column = self._columns[places[str(structure.parameters[number].column)]]
            self.terms.setdefault(column.term, []).append(number)

        plain = structure.plain.parameters
        of_groups = structure.groups.numbers if structure.groups else np.arange(len(plain))[None]
        by_prefix: dict[str, list[int]] = {}
        for k in np.flatnonzero(np.isin(of_groups[0], numbers)).tolist():
            by_prefix.setdefault(plain[k].name.rpartition(str(plain[k].column))[0], []).append(k)
        self._copies = []
        for prefix, own in by_prefix.items():
            responses = list(plain[own[0]].responses)
            found = (
                one["departures"]
                for one in aliasing
                if one["formula"] == formula and (predictor or one["responses"] == responses)
            )
            departures = next(found, np.zeros((1 + len(places), 0)))
            columns, rows = [places[str(plain[k].column)] for k in own], of_groups[:, own]
            suffixes = (
                [f"@{k}" for k in group_labels(estimate)] if (rows != rows[0]).any() else [""]
            )
            for suffix, row in zip(suffixes, rows.tolist(), strict=False):
                by_place = dict(zip(columns, row, strict=True))
                self._copies.append(_Copy(prefix, suffix, by_place, departures))

    def copies(self, terms: list[str]) -> list[_Copy]:
        own = {place for place, column in enumerate(self._columns) if column.term in terms}
        return [copy for copy in self._copies if own & copy.numbers.keys()]

    def by_parameter(self, functions: Floats, copy: _Copy) -> Floats:
        rows = np.zeros((len(functions), self._size))
        rows[:, list(copy.numbers.values())] = functions[:, 1:][:, list(copy.numbers)]
        return rows

    def inestimable(self, functions: Floats, sizes: Floats, copy: _Copy) -> Bools:
        return departs(functions @ copy.departures, sizes @ np.abs(copy.departures))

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
        for copy in self.copies(terms):
            own = functions
            if self.inestimable(own, np.abs(own), copy).any():
                departures = copy.departures
                sizes = (np.abs(own) @ np.abs(departures)).max(axis=0)
                shares = own @ departures / np.where(sizes > 0, sizes, 1)
                own = null_space(shares.T, CANCELLED_DEPARTURE).T @ own
                own[np.abs(own) < CANCELLED_DEPARTURE * np.abs(functions).max(axis=0)] = 0
            rows.append(self.by_parameter(own, copy))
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
