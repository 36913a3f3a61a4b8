"""statsmodels' Wald tests and covariances, made to survive NaN standard errors and any units."""

from typing import Any

import numpy as np
import pandas as pd
from patsy import DesignInfo
from statsmodels.stats.contrast import ContrastResults, WaldTestResults
from statsmodels.tools.sm_exceptions import ValueWarning

from lvmodels.arrays import Floats
from lvmodels.core.weights import unit_frequencies
from lvmodels.design.constraints import parse_equalities
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.exceptions import warn
from lvmodels.inference.covariance import inverse_information
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.inference.reference import AS_NORMAL
from lvmodels.inference.wald import CANCELLED, delta_of_values
from lvmodels.parallel import threads
from lvmodels.spec.constraints import equality_matrix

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
    """A t test of each linear hypothesis, or a z test where the fit's reference is normal.

    Parameters
    ----------
    r_matrix : str, list of str, array_like or tuple
        Equations in the names of `params`, such as ``"a = b, c = 0"``; a matrix ``R`` for
        ``R @ params = 0``; or ``(R, q)`` for ``R @ params = q``.
    cov_p : array_like, optional
        A covariance to use in place of `cov_params`.
    use_t : bool, optional
        False gives z tests. True gives t tests, on `df_resid` if the fit has no others.
    """
    matrix, constants = _hypotheses(estimate, r_matrix)
    effect = matrix @ estimate.params.to_numpy()
    errors = _contrast_errors(estimate, matrix, cov_p)
    statistic = (effect - constants) / np.where(errors > 0, errors, np.nan)
    gradients = estimate.parameters.widen(matrix).T
    df = _reference(estimate, delta_of_values(estimate).degrees_of_freedom(gradients), use_t)
    if np.isfinite(df).any():
        df = np.minimum(np.ravel(df)[0] if len(np.unique(df)) == 1 else df, AS_NORMAL)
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
    """A joint F test of linear hypotheses, or a chi-squared one where the reference is normal.

    They are written as for `t_test`, and ``use_f`` acts as ``use_t`` does there. The other
    arguments are statsmodels'. More hypotheses than a sandwich's clusters support are refused.
    """
    matrix, constants = _hypotheses(estimate, r_matrix)
    test, rank = _joint_test(estimate, matrix, constants, cov_p, invcov, use_f, df_constraints)
    if rank < len(matrix):
        warn(f"Only {rank} of the {len(matrix)} hypotheses are independent.", ValueWarning)
    if not scalar:
        test.statistic = np.reshape(test.statistic, (1, 1))
        vars(test).update({"fvalue": test.statistic} if test.distribution == "F" else {})
    return test


def table_of_tests(estimate: Estimate, named: list[tuple[str, Any]]) -> WaldTestResults:
    """A joint test of each set of hypotheses, in which tied coefficients count once."""
    table = pd.DataFrame(
        [_table_row(estimate, *one) for one in named],
        index=[name for name, _ in named],
        columns=["statistic", "pvalue", "df_constraint", "df_denom"],
    )
    if np.isfinite(table["df_denom"].astype(float)).any():
        table.loc[np.isinf(table["df_denom"]), "statistic"] /= table["df_constraint"]
        return WaldTestResults(None, "F", None, table=table)
    return WaldTestResults(None, "chi2", None, table=table.drop(columns="df_denom"))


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


def _table_row(estimate: Estimate, name: str, hypotheses: Any) -> tuple[float, float, int, float]:
    if isinstance(hypotheses, np.ndarray) and not hypotheses.size:
        return np.nan, np.nan, 0, np.nan
    matrix, constants = _hypotheses(estimate, hypotheses)
    if np.isnan(_contrast_errors(estimate, matrix, None)).any():
        return np.nan, np.nan, len(matrix), np.nan
    try:
        test, rank = _joint_test(estimate, matrix, constants)
    except _TooFewClusters as error:
        warn(f"{name!r} is not tested. {error}", ValueWarning)
        return np.nan, np.nan, len(matrix), np.nan
    df = test.df_denom if test.distribution == "F" else np.inf
    return float(test.statistic), float(test.pvalue), rank, df


def _reference(estimate: Estimate, df: Any, finite: bool | None) -> Any:
    """The fit's degrees of freedom, unless ``use_t`` or ``use_f`` asks for the other kind."""
    if finite is None:
        return df
    return np.where(np.isinf(df), estimate.df_resid, df)[()] if finite else np.inf


def _joint_test(
    estimate: Estimate,
    matrix: Floats,
    constants: Floats,
    cov_p: Any = None,
    invcov: Any = None,
    use_f: bool | None = None,
    df_constraints: int | None = None,
) -> tuple[ContrastResults, int]:
    """The test, and how many of the hypotheses are independent."""
    gap, rank = matrix @ estimate.params.to_numpy() - constants, len(matrix)
    own_covariance = cov_p is None and invcov is None
    if invcov is None:
        _check_errors(estimate, matrix, cov_p)
        whitening = _whitening(estimate, matrix, cov_p)
        invcov, rank = whitening.T @ whitening, len(whitening)
        if own_covariance and estimate.request.by_cluster:
            _check_clusters(estimate, matrix, rank)
        if not rank:
            raise ValueError("The model's constraints already decide these hypotheses.")
        matrix = matrix if rank == len(matrix) else whitening @ matrix
    chi_squared, count = float(gap @ invcov @ gap), df_constraints or rank
    delta, gradients = delta_of_values(estimate), estimate.parameters.widen(matrix).T
    df, scale = delta.joint_reference(gradients)
    df = _reference(estimate, df, use_f)
    if np.isinf(df):
        return ContrastResults(statistic=chi_squared, df_denom=count, distribution="chi2"), rank
    return ContrastResults(F=scale * chi_squared / count, df_denom=float(df), df_num=count), rank


class _TooFewClusters(ValueError):
    pass


def _check_clusters(estimate: Estimate, matrix: Floats, rank: int) -> None:
    """A sandwich may lack directions that the model has, and those must not drop out unseen."""
    slopes = np.nan_to_num(estimate.fit.jacobian[estimate.parameters.estimated])
    plain = (
        slopes @ inverse_information(estimate.fit.information, estimate.findings.flat) @ slopes.T
    )
    needed, most = len(_whitening(estimate, matrix, plain)), min(rank, estimate.request.df)
    if needed > most:
        raise _TooFewClusters(
            f"The test has {needed} constraints, but the sandwich over {estimate.request.units} "
            f"supports only {most:.0f} of them. Test fewer at once, or use more clusters or "
            "cov_type='nonrobust'."
        )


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
    full = np.asarray(cov_params(estimate, cov_p=cov_p))
    variances = ((matrix @ np.nan_to_num(full)) * matrix).sum(axis=1)
    variances[matrix[:, np.isnan(np.diag(full))].any(axis=1)] = np.nan
    parts = np.nan_to_num(np.diag(full))
    imposed = variances <= CANCELLED * (matrix**2 @ parts)
    return np.sqrt(np.where(imposed, 0, variances))


def _check_errors(estimate: Estimate, matrix: Floats, cov_p: Any) -> None:
    if np.isnan(_contrast_errors(estimate, matrix, cov_p)).any():
        names = list(estimate.parameters.index[matrix.any(axis=0) & estimate.bse.isna().to_numpy()])
        raise ValueError(
            f"A Wald test needs standard errors, and {names} have none; the summary says why. "
            "Use compare_lr_test or profile."
        )


def _whitening(estimate: Estimate, matrix: Floats, cov_p: Any) -> Floats:
    """(rank, hypotheses): combinations whose estimates are uncorrelated, with unit variance."""
    errors = _contrast_errors(estimate, matrix, cov_p)
    # Correlations, unlike covariances, have a rank that does not depend on units.
    weights = np.divide(1, errors, out=np.zeros_like(errors), where=errors > 0)
    sizes, axes = np.linalg.eigh(cov_params(estimate, matrix * weights[:, None], cov_p=cov_p))
    kept = sizes > _REDUNDANT
    return (axes[:, kept] / np.sqrt(sizes[kept])).T * weights
