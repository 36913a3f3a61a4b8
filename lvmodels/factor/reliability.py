"""The reliability of sum scores.

An item's expected score is a function of its predictor, which is normal. With ``a[k]`` that
function's coefficients on the orthonormal Hermite polynomials, two scores whose predictors
correlate by ``r`` have the covariance ``sum(a[k] * b[k] * r ** k)`` over ``k > 0`` (Mehler).
"""

import numpy as np
import pandas as pd
from numpy.polynomial.hermite_e import hermevander
from scipy.special import factorial

from lvmodels.arrays import Floats, Ints
from lvmodels.design.design import Design
from lvmodels.exceptions import warn
from lvmodels.factor.items import Item, ItemModel, Items, items_of, items_with_covariates
from lvmodels.factor.loadings import item_model
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.moments import NEAR_ZERO, sds_and_corr
from lvmodels.inference.wald import PROPORTION, wald
from lvmodels.normal_rules import gauss_hermite

# These give omega to four decimals where a logit's slope is 4.
_NODES, _DEGREE = 81, 40
# Central differences step by this share of a standard error, over which omega is straight.
_STEP = 1e-4
_BLIND_STEP = 1e-6  # for a parameter without a standard error


def reliability(estimate: Estimate, alpha: float = 0.05) -> pd.DataFrame:
    """Omega: each factor's share of the variance that the model implies for the sum of its items.

    For Gaussian items that share is ``sum(loadings) ** 2 * var(factor)``. For others it is the
    variance of the expected sum given the factor, as in Green and Yang (2009), so that omega
    refers to the answers and not to latent responses. An exploratory factor's items are those
    whose largest loading is on it. With clusters, omega is that within them.

    Returns
    -------
    DataFrame
        ``estimate``, ``std err``, ``ci_lower`` and ``ci_upper``, for each factor of the subjects
        that has items.

    Warns
    -----
    UserWarning
        If the items of a sum load with opposite signs.
    """
    items, design = items_with_covariates(estimate), estimate.design
    if design.problem.structure.mixtures:
        raise ValueError("Omega needs normal factors. Use latent_scores().reliability.")
    scales = _scales(estimate)

    def omegas(values: Floats) -> Floats:
        model = items.at(values)
        errors = _error_correlations(design, items, values)
        return np.column_stack([_omega(items, model, errors, *scale) for scale in scales.items()])

    steps = np.nan_to_num(_STEP * estimate.bse.to_numpy(), nan=_BLIND_STEP)
    shifts = estimate.parameters.widen(np.diag(steps))
    with np.errstate(all="ignore"):
        slopes = (omegas(estimate.values + shifts) - omegas(estimate.values - shifts)).T / steps / 2
        found, slopes = omegas(estimate.values[None])[0], np.nan_to_num(slopes)
    names = [items.factor_names[factor] for factor in scales]
    return wald(estimate, found, estimate.parameters.widen(slopes), PROPORTION).table(names, alpha)


def _scales(estimate: Estimate) -> dict[int, Ints]:
    """For each factor, the rows of the items that are summed."""
    items, model = items_of(estimate), item_model(estimate)
    for item in items.items:
        if item.family.support is Support.UNORDERED:
            raise ValueError(
                f"{item.response.label!r} has unordered categories, which have no sum. Use "
                "latent_scores().reliability."
            )
    loadings = model.std_loadings[0] * (items.levels == items.error_level)
    summed = loadings != 0
    if estimate.design.spec.exploratory:
        summed &= np.abs(loadings) == np.abs(loadings).max(axis=1, keepdims=True)
    scales = {factor: np.flatnonzero(own) for factor, own in enumerate(summed.T) if own.any()}
    if not scales:
        raise ValueError(
            "Omega needs a factor that varies between subjects, and this fit has none. Use "
            "latent_scores().reliability."
        )
    against = np.flatnonzero((summed & (loadings * (loadings * summed).sum(0) < 0)).any(axis=1))
    if len(against):
        warn(
            "Omega is that of the plain sum, in which these items count against the others: "
            f"{', '.join(items.labels[row] for row in against)}. Reverse them and fit again."
        )
    return scales


def _error_correlations(design: Design, items: Items, values: Floats) -> Floats:
    """(stack, rows, rows)."""
    residual, count = design.problem.structure.residual, len(items.labels)
    if residual is None:
        return np.broadcast_to(np.eye(count), (len(values), count, count))
    if not design.spec.wide:
        raise ValueError(
            "Omega takes errors that correlate between pairs of items in wide data, and no other "
            "residual structure. Use latent_scores().reliability."
        )
    occasions = np.array([design.responses.index(item.response) for item in items.items], float)
    return np.array([residual.matrices(occasions, residual.coefficients(own)) for own in values])


def _omega(items: Items, model: ItemModel, errors: Floats, factor: int, rows: Ints) -> Floats:
    loadings, cov = model.loadings[:, rows], model.covs[:, items.error_level]
    own = model.own[:, rows, None] * np.eye(len(rows))
    sds, corr = sds_and_corr(loadings @ cov @ loadings.swapaxes(1, 2) + own)
    with_factor = model.slopes[:, rows, factor] / (sds + NEAR_ZERO)
    moments = [_expansion(items.items[row], model, sds[:, k]) for k, row in enumerate(rows)]
    coefficients, rest = (np.stack(part, axis=1) for part in zip(*moments, strict=True))
    total = _quadratic(errors[:, rows[:, None], rows], np.sqrt(rest))
    true, powers = np.zeros(len(sds)), np.ones_like(corr)
    for degree, a in enumerate(np.moveaxis(coefficients, -1, 0), 1):
        powers *= corr
        total += _quadratic(powers, a)
        true += (a * with_factor**degree).sum(axis=1) ** 2
        # Beside an opposed cross-loading it can exceed 1, and its powers would grow without end.
        with_factor = with_factor.clip(-1, 1)
    return true / total


def _expansion(item: Item, model: ItemModel, sd: Floats) -> tuple[Floats, Floats]:
    """The (stack, degrees) coefficients of an item's expected score, and its remaining variance."""
    (nodes,), log_weights = gauss_hermite(1, _NODES)
    weights, family = np.exp(log_weights), item.family
    location, *others = model.constants[:, item.predictors].T[..., None]
    eta = [location + sd[:, None] * nodes, *others]
    if (scores := item.response.scores) is not None:
        chances = family.probabilities(eta)
        mean = np.tensordot(scores, chances, 1)
        variance = np.tensordot(scores**2, chances, 1) - mean**2
    else:
        trials = np.array(item.trials, float) if family.support is Support.SUCCESSES else None
        mean, variance = family.mean(eta, trials), family.variance(eta, trials)
    mean = mean - (mean @ weights)[:, None]
    polynomials = hermevander(nodes, _DEGREE) / np.sqrt(factorial(np.arange(_DEGREE + 1)))
    coefficients = (mean * weights) @ polynomials[:, 1:]
    rest = (variance + mean**2) @ weights - (coefficients**2).sum(axis=1)
    return coefficients, np.maximum(rest, 0)


def _quadratic(matrices: Floats, vectors: Floats) -> Floats:
    return np.einsum("si,sij,sj->s", vectors, matrices, vectors)
