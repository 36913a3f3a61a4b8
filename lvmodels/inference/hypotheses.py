"""statsmodels' Wald tests and covariances, made to survive NaN standard errors and any units."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations
from types import SimpleNamespace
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

from lvmodels.arrays import Floats
from lvmodels.core.weights import unit_frequencies
from lvmodels.design.constraints import parse_equalities
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.exceptions import warn
from lvmodels.inference.covariance import inverse_information
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.inference.wald import CANCELLED, delta_of_values
from lvmodels.parallel import threads
from lvmodels.spec.constraints import equality_matrix
from lvmodels.text import label_text

# Hypotheses whose estimates correlate more closely than this count as one.
_REDUNDANT = 1e-10


def cov_params(
    estimate: Estimate,
    r_matrix: Any = None,
    column: Any = None,
    scale: float | None = None,
    cov_p: Any = None,
    other: Any = None,
) -> Any:
    """The covariance of the estimates, or of the linear combinations in ``r_matrix``.

    The arguments are statsmodels'. A parameter without a standard error has a row and a
    column of NaN, and spoils only the combinations that involve it.
    """
    full = estimate.cov_params * (scale or 1) if cov_p is None else np.asarray(cov_p)
    if r_matrix is None and other is not None:
        raise ValueError("other needs r_matrix. Pass both, for r_matrix @ cov @ other.T.")
    if column is not None:
        if r_matrix is not None:
            raise ValueError("Pass column or r_matrix, not both.")
        return full[np.ix_(column, column)] if np.ndim(column) else full[column, column]
    if r_matrix is None:
        index = estimate.parameters.index
        return pd.DataFrame(full, index=index, columns=index)
    left, right = np.asarray(r_matrix), np.asarray(r_matrix if other is None else other)
    missing = np.isnan(full)
    spoiled = np.abs(left) @ missing @ np.abs(right).T
    return np.where(spoiled, np.nan, left @ np.where(missing, 0, full) @ right.T)[()]


def t_test(
    estimate: Estimate, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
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
    matrix, constants = _hypotheses(estimate, r_matrix)
    effect = matrix @ estimate.params.to_numpy()
    errors = _contrast_errors(estimate, matrix, cov_p)
    statistic = (effect - constants) / np.where(errors > 0, errors, np.nan)
    df = estimate.df_resid if use_t else _degrees_of_freedom(estimate, matrix)
    if np.isfinite(df).all():
        return ContrastResults(t=statistic, effect=effect, sd=errors, df_denom=df)
    return ContrastResults(
        statistic=statistic,
        effect=effect,
        sd=errors,
        df_denom=estimate.df_resid,
        distribution="norm",
    )


def wald_test(
    estimate: Estimate,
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
    matrix, constants = _hypotheses(estimate, r_matrix)
    gap = matrix @ estimate.params.to_numpy() - constants
    rank = len(gap)
    if invcov is None:
        invcov, rank = _contrast_precision(estimate, matrix, cov_p)
    if rank < len(gap):
        warn(f"Only {rank} of the {len(gap)} hypotheses are independent.", ValueWarning)
    statistic = gap @ invcov @ gap
    statistic = float(statistic) if scalar else np.reshape(statistic, (1, 1))
    df = estimate.df_resid if use_f else _degrees_of_freedom(estimate, matrix, joint=True)
    return _joint_test(statistic, df_constraints or rank, df)


def wald_test_terms(
    estimate: Estimate,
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
    identity = np.eye(len(estimate.parameters.names))[:, estimate.parameters.estimated]
    terms = {name: identity[numbers] for name, numbers in estimate.parameters.terms.items()}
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
        [_term_test(estimate, hypotheses) for _, hypotheses in named],
        index=[name for name, _ in named],
        columns=["statistic", "pvalue", "df_constraint"],
    )
    return WaldTestResults(None, "chi2", None, table=table)


def t_test_pairwise(
    estimate: Estimate,
    term_name: str,
    method: str | list[str] = "hs",
    alpha: float = 0.05,
    factor_labels: Sequence[str] | None = None,
) -> MultiCompResult:
    """Compare each pair of a categorical term's levels, within each item or category.

    The arguments are statsmodels': ``method`` corrects the p-values for their number. The
    table is the ``result_frame`` of what is returned.
    """
    coding, listing = estimate.design.level_coding(term_name), estimate.parameters
    labels = list(map(label_text, coding.index if factor_labels is None else factor_labels))
    if len(labels) != len(coding):
        raise ValueError(f"factor_labels must name each of {list(coding.index)}.")
    parameters = estimate.design.problem.structure.parameters
    effects: dict[str, Floats] = {}  # (levels, parameters), for each item and class by its prefix
    for number in listing.terms[term_name]:
        parameter = parameters[number]
        prefix = parameter.name.removesuffix(str(parameter.column))
        own = effects.setdefault(prefix, np.zeros((len(coding), len(parameters))))
        own[:, number] = coding[parameter.column]
    pairs = list(combinations(range(len(coding)), 2))
    matrix = np.array([own[b] - own[a] for own in effects.values() for a, b in pairs])
    if (matrix @ np.nan_to_num(estimate.design.problem.structure.restrictions.fixed)).any():
        raise ValueError(f"Constraints fix part of {term_name!r}. Compare levels with t_test.")
    matrix = matrix[:, listing.estimated]
    names = [f"{prefix}{labels[b]}-{labels[a]}" for prefix in effects for a, b in pairs]
    table = t_test_multi(
        SimpleNamespace(t_test=partial(t_test, estimate)),
        matrix,
        method,
        alpha,
        contrast_names=names,
    )
    return MultiCompResult(
        result_frame=table,
        contrasts=matrix,
        term=term_name,
        contrast_labels=names,
        term_encoding_matrix=coding.to_numpy(),
    )


def covjac(estimate: Estimate) -> Floats:
    """The covariance from the outer product of the clusters' scores."""
    jacobian = estimate.fit.jacobian[estimate.parameters.estimated]
    return jacobian @ np.linalg.pinv(_outer_product(estimate), hermitian=True) @ jacobian.T


def covjhj(estimate: Estimate) -> Floats:
    """The sandwich over top-level clusters, without the factor G / (G - 1)."""
    bread = inverse_information(estimate.fit.information, estimate.findings.flat)
    half = estimate.fit.jacobian[estimate.parameters.estimated] @ bread
    return half @ _outer_product(estimate) @ half.T


@cached
def _outer_product(estimate: Estimate) -> Floats:
    # statsmodels' own would square the frequencies, and count tied parameters separately.
    problem = estimate.fitted_design().problem
    with threads():
        scores = Likelihood(problem).at(estimate.values, 1, by_cluster=True).cluster_scores
    scores = np.asarray(scores) @ estimate.fit.jacobian[estimate.parameters.estimated]
    if problem.clusters.weight is not None:
        scores *= problem.clusters.weight[:, None]
    return (scores.T / unit_frequencies(problem.clusters)) @ scores


def _term_test(estimate: Estimate, hypotheses: Any) -> tuple[float, float, int]:
    """Tied coefficients count once, without a warning."""
    matrix, constants = _hypotheses(estimate, hypotheses)
    if np.isnan(_contrast_errors(estimate, matrix, None)).any():
        return np.nan, np.nan, len(matrix)
    gap = matrix @ estimate.params.to_numpy() - constants
    precision, rank = _contrast_precision(estimate, matrix, None)
    df = _degrees_of_freedom(estimate, matrix, joint=True)
    test = _joint_test(gap @ precision @ gap, rank, df)
    return float(test.statistic), float(test.pvalue), rank


def _degrees_of_freedom(estimate: Estimate, matrix: Floats, joint: bool = False) -> Any:
    return delta_of_values(estimate).degrees_of_freedom(estimate.parameters.widen(matrix).T, joint)


def _joint_test(chi_squared: Any, rank: int, df: float) -> ContrastResults:
    if np.isfinite(df):
        return ContrastResults(F=chi_squared / rank, df_denom=df, df_num=rank)
    return ContrastResults(statistic=chi_squared, df_denom=rank, distribution="chi2")


def _hypotheses(estimate: Estimate, hypotheses: Any) -> tuple[Floats, Floats]:
    """``matrix @ params == constants``. In text, a fixed parameter stands for its value."""
    texts = [hypotheses] if isinstance(hypotheses, str) else hypotheses
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        try:
            parsed = DesignInfo(estimate.parameters.param_names).linear_constraint(hypotheses)
        except ValueError as error:
            raise ValueError(
                f"r_matrix cannot be read: {error}. Give equations such as 'a = b', or a "
                f"matrix with a column for each of the {len(estimate.params)} params."
            ) from None
        return parsed.coefs, parsed.constants.ravel()
    structure = estimate.design.problem.structure
    equalities = parse_equalities(list(texts), structure, list(estimate.design.aliased))
    if not equalities:
        raise ValueError(f"{hypotheses!r} holds no hypothesis. Write one like 'a = b'.")
    matrix, constants = equality_matrix(equalities, len(structure.names))
    fixed = np.nan_to_num(structure.restrictions.fixed)
    return matrix[:, estimate.parameters.estimated], constants - matrix @ fixed


def _contrast_errors(estimate: Estimate, matrix: Floats, cov_p: Any) -> Floats:
    """Standard errors, exactly zero for what the model's constraints already impose."""
    variances = np.diag(cov_params(estimate, matrix, cov_p=cov_p))
    parts = np.nan_to_num(np.diag(cov_params(estimate, cov_p=cov_p)))
    imposed = variances <= CANCELLED * (matrix**2 @ parts)
    return np.sqrt(np.where(imposed, 0, variances))


def _contrast_precision(estimate: Estimate, matrix: Floats, cov_p: Any) -> tuple[Floats, int]:
    errors = _contrast_errors(estimate, matrix, cov_p)
    if np.isnan(errors).any():
        names = list(estimate.parameters.index[matrix.any(axis=0) & estimate.bse.isna().to_numpy()])
        raise ValueError(
            f"A Wald test needs standard errors, and {names} have none; the summary says why. "
            "Use compare_lr_test or profile."
        )
    if not errors.any():
        raise ValueError("The model's constraints already decide these hypotheses.")
    # Correlations, unlike covariances, have a rank that does not depend on units.
    weights = np.divide(1, errors, out=np.zeros_like(errors), where=errors > 0)
    sizes, axes = np.linalg.eigh(cov_params(estimate, matrix * weights[:, None], cov_p=cov_p))
    kept = sizes > _REDUNDANT
    axes = axes[:, kept] * weights[:, None]
    return (axes / sizes[kept]) @ axes.T, int(kept.sum())
