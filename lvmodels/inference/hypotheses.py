"""Wald tests of linear hypotheses, and statsmodels' other covariances."""

import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from patsy import DesignInfo
from statsmodels.stats.contrast import (
    ContrastResults,
    MultiCompResult,
    WaldTestResults,
    t_test_multi,
)
from statsmodels.tools.sm_exceptions import ValueWarning

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Floats
from lvmodels.core.weights import unit_frequencies
from lvmodels.design.constraints import parse_equalities
from lvmodels.inference.covariance import inverse_information
from lvmodels.spec.constraints import equality_matrix
from lvmodels.text import label_text

# Hypotheses whose estimates correlate more closely than this count as one.
_REDUNDANT = 1e-10


class HypothesisMixin(ResultsCore):
    """statsmodels' tests, which here survive NaN standard errors and covariates in any units."""

    def t_test(
        self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
    ) -> ContrastResults:
        """A z test of each linear hypothesis.

        Parameters
        ----------
        r_matrix : str, list of str, array_like or tuple
            Equations in the names of `params`, such as ``"a = b, c = 0"``; a matrix ``R`` for
            ``R @ params = 0``; or ``(R, q)`` for ``R @ params = q``.
        cov_p : array_like, optional
            A covariance to use in place of `cov_params`.
        use_t : bool, optional
            Refer the statistics to Student's t with `df_resid` degrees of freedom.
        """
        matrix, constants = self._hypotheses(r_matrix)
        effect = matrix @ self.params.to_numpy()
        errors = self._contrast_errors(matrix, cov_p)
        statistic = (effect - constants) / np.where(errors > 0, errors, np.nan)
        shared = {"effect": effect, "sd": errors, "df_denom": self.df_resid}
        if use_t:
            return ContrastResults(t=statistic, **shared)
        return ContrastResults(statistic=statistic, distribution="norm", **shared)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """A joint chi-squared test of linear hypotheses, written as for `t_test`.

        The other arguments are statsmodels'.
        """
        matrix, constants = self._hypotheses(r_matrix)
        gap = matrix @ self.params.to_numpy() - constants
        rank = len(gap)
        if invcov is None:
            invcov, rank = self._contrast_precision(matrix, cov_p)
        df = df_constraints or rank
        statistic = gap @ invcov @ gap
        statistic = float(statistic) if scalar else np.reshape(statistic, (1, 1))
        if use_f:
            return ContrastResults(F=statistic / df, df_denom=self.df_resid, df_num=df)
        return ContrastResults(statistic=statistic, df_denom=df, distribution="chi2")

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Iterable[tuple[str, Any]] | None = None,
        combine_terms: Iterable[str] | None = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """A Wald test of each term of the formula, over all items or categories together.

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
        identity = np.eye(len(self._listing.names))[:, self._listing.estimated]
        terms = {name: identity[numbers] for name, numbers in self._listing.terms.items()}
        terms = {name: rows[rows.any(axis=1)] for name, rows in terms.items() if rows.any()}
        tests = {name: rows for name, rows in terms.items() if len(rows) > skip_single}
        named = list(tests.items())
        for part in combine_terms or ():
            matching = [rows for name, rows in terms.items() if part in name]
            if not matching:
                raise ValueError(f"combine_terms: no term contains {part!r}. Use {list(terms)}.")
            named.append((part, np.vstack(matching)))
        named += extra_constraints or ()
        table = pd.DataFrame(
            [self._term_test(hypotheses) for _, hypotheses in named],
            index=[name for name, _ in named],
            columns=["statistic", "pvalue", "df_constraint"],
        )
        return WaldTestResults(None, "chi2", None, table=table)

    def t_test_pairwise(
        self,
        term_name: str,
        method: str | list[str] = "hs",
        alpha: float = 0.05,
        factor_labels: Sequence[str] | None = None,
    ) -> MultiCompResult:
        """Compare each pair of a categorical term's levels, within each item or category.

        The arguments are statsmodels': ``method`` corrects the p-values for their number. The
        table is the ``result_frame`` of what is returned.
        """
        coding, listing = self._design.level_coding(term_name), self._listing
        labels = list(map(label_text, coding.index if factor_labels is None else factor_labels))
        if len(labels) != len(coding):
            raise ValueError(f"factor_labels must name each of {list(coding.index)}.")
        effects: dict[str, Floats] = {}  # (levels, parameters), by the prefix that names an item
        for number in listing.terms[term_name]:
            name = listing.names[number]
            column = max(filter(name.endswith, map(str, coding)), key=len)
            shape = (len(coding), len(listing.names))
            own = effects.setdefault(name.removesuffix(column), np.zeros(shape))
            own[:, number] = coding[column]
        pairs = list(combinations(range(len(coding)), 2))
        matrix = np.array([own[b] - own[a] for own in effects.values() for a, b in pairs])
        if (matrix @ np.nan_to_num(self._design.problem.structure.restrictions.fixed)).any():
            raise ValueError(f"Constraints fix part of {term_name!r}. Compare levels with t_test.")
        matrix = matrix[:, listing.estimated]
        names = [f"{prefix}{labels[b]}-{labels[a]}" for prefix in effects for a, b in pairs]
        table = t_test_multi(self, matrix, method, alpha, contrast_names=names)
        return MultiCompResult(
            result_frame=table,
            contrasts=matrix,
            term=term_name,
            contrast_labels=names,
            term_encoding_matrix=coding.to_numpy(),
        )

    @property
    def covjac(self) -> Floats:
        """The covariance from the outer product of the clusters' scores."""
        jacobian = self._fit.jacobian[self._listing.estimated]
        return jacobian @ np.linalg.pinv(self._outer_product, hermitian=True) @ jacobian.T

    @property
    def covjhj(self) -> Floats:
        """The sandwich over top-level clusters, without the factor G / (G - 1)."""
        bread = inverse_information(self._fit.information, self._findings.flat)
        half = self._fit.jacobian[self._listing.estimated] @ bread
        return half @ self._outer_product @ half.T

    @cached_property
    def _outer_product(self) -> Floats:
        # statsmodels' own would square the frequencies, and count tied parameters separately.
        scores = self.model.score_obs(self.params) @ self._fit.jacobian[self._listing.estimated]
        return (scores.T / unit_frequencies(self._design.problem.clusters)) @ scores

    def _term_test(self, hypotheses: Any) -> tuple[float, float, int]:
        matrix, _ = self._hypotheses(hypotheses)
        if np.isnan(self._contrast_errors(matrix, None)).any():
            return np.nan, np.nan, len(matrix)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ValueWarning)  # tied coefficients count once
            test = self.wald_test(hypotheses)
        return float(test.statistic), float(test.pvalue), int(test.df_denom)

    def _hypotheses(self, hypotheses: Any) -> tuple[Floats, Floats]:
        """``matrix @ params == constants``. In text, a fixed parameter stands for its value."""
        texts = [hypotheses] if isinstance(hypotheses, str) else hypotheses
        if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
            try:
                parsed = DesignInfo(self._listing.param_names).linear_constraint(hypotheses)
            except ValueError as error:
                raise ValueError(
                    f"r_matrix cannot be read: {error}. Give equations such as 'a = b', or a "
                    f"matrix with a column for each of the {len(self.params)} params."
                ) from None
            return parsed.coefs, parsed.constants.ravel()
        structure = self._design.problem.structure
        equalities = parse_equalities(list(texts), structure, list(self._design.aliased))
        if not equalities:
            raise ValueError(f"{hypotheses!r} holds no hypothesis. Write one like 'a = b'.")
        matrix, constants = equality_matrix(equalities, len(structure.names))
        fixed = np.nan_to_num(structure.restrictions.fixed)
        return matrix[:, self._listing.estimated], constants - matrix @ fixed

    def _contrast_errors(self, matrix: Floats, cov_p: Any) -> Floats:
        """Standard errors, exactly zero for what the model's constraints already impose."""
        variances = np.diag(self.cov_params(matrix, cov_p=cov_p))
        parts = np.nan_to_num(np.diag(self.cov_params(cov_p=cov_p)))
        imposed = variances <= 1e-14 * (matrix**2 @ parts)
        return np.sqrt(np.where(imposed, 0, variances))

    def _contrast_precision(self, matrix: Floats, cov_p: Any) -> tuple[Floats, int]:
        errors = self._contrast_errors(matrix, cov_p)
        if np.isnan(errors).any():
            names = list(self._param_index[matrix.any(axis=0) & self.bse.isna().to_numpy()])
            raise ValueError(
                f"A Wald test needs standard errors, and {names} have none; the summary says why. "
                "Use compare_lr_test or profile."
            )
        if not errors.any():
            raise ValueError("The model's constraints already decide these hypotheses.")
        # Correlations, unlike covariances, have a rank that does not depend on units.
        weights = np.divide(1, errors, out=np.zeros_like(errors), where=errors > 0)
        sizes, axes = np.linalg.eigh(self.cov_params(matrix * weights[:, None], cov_p=cov_p))
        kept = sizes > _REDUNDANT
        rank = int(kept.sum())
        if rank < len(matrix):
            warnings.warn(
                f"Only {rank} of the {len(matrix)} hypotheses are independent.",
                ValueWarning,
                stacklevel=3,
            )
        axes = axes[:, kept] * weights[:, None]
        return (axes / sizes[kept]) @ axes.T, rank
