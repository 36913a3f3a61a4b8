"""How far a response, or one cluster's mean, lies from its prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import differences
from lvmodels.core.structure import Kind
from lvmodels.families.readouts import Numerical, Readout
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.wald import DeltaMethod, Wald
from lvmodels.integrate.posterior import Target
from lvmodels.predict.conditioning import Conditioning
from lvmodels.predict.prior import PriorAverage
from lvmodels.predict.rows import PriorRows

# Differences of posterior means step by this share of a standard error. It is long enough to
# outweigh the error of their integrals.
_STEP = 0.05
# Directions with less than this share of the estimates' variance are fixed by constraints.
_TIED = 1e-14
_FLOOR = 1e-3  # below this size, posterior moments are held to an absolute error


@dataclass(frozen=True)
class _NormalSquares(Readout):
    """Of a normal response: sigma**2, that plus the effects' variance, the mean, and its square."""

    @property
    def outputs(self) -> int:
        return 4

    def at(self, eta: Sequence[Floats]) -> Floats:
        return np.array(np.broadcast_arrays(*[np.exp(2 * eta[1])] * 2, eta[0], eta[0] ** 2))

    def averaged(self, eta: Floats, derivatives: bool) -> tuple[Floats, Floats | None]:
        value = self.at(list(eta[:, 0]))
        value[1] += np.square(eta[0, 1:]).sum(axis=0)
        slopes = np.zeros((self.outputs, *eta.shape))
        slopes[:2, 1, 0], slopes[1, 0, 1:] = 2 * value[0], 2 * eta[0, 1:]
        return value, slopes


def normal_variances(estimate: Estimate, prior: PriorAverage) -> Floats:
    """(2, 2, cases): a normal response's residual and whole variance; their standard errors."""
    delta = DeltaMethod(estimate, estimate.parameters.widen(prior.jacobian))

    def block(_: slice, values: Floats, gradients: Any) -> Floats:
        return np.vstack([values, delta.errors(gradients[:2])])

    found = np.hstack(list(prior.map(_NormalSquares(), True, block)))
    residual, whole, means, squares, *errors = found
    if prior.classes:
        whole += np.maximum(squares - means**2, 0)
    return np.array([[residual, whole], errors])


def widened(means: Wald, variance: Floats, error: Floats) -> Wald:
    """With a further variance, which has this standard error.

    The degrees of freedom are Satterthwaite's for the sum, whose parts are taken to vary together
    as they do in least squares.
    """
    total = means.errors**2 + variance
    if np.isinf(means.df).all():
        return replace(means, errors=np.sqrt(total))
    with np.errstate(all="ignore"):
        df = 2 * (total / (means.errors**2 * np.sqrt(2 / means.df) + np.nan_to_num(error))) ** 2
    return Wald(means.estimates, np.sqrt(total), np.where(df > 0, np.maximum(df, 1), means.df))


def posterior_spread(
    estimate: Estimate,
    rows: PriorRows,
    conditioning: Conditioning | None,
    means_at: Callable[[Floats], list[Floats]],
) -> list[tuple[Wald, Wald | None]]:
    """For each section, the posterior means with their errors as predictions of each cluster's own
    mean, and of a new response if it is normal. Each is (outputs, observations).

    The squared error is the posterior variance, plus the delta-method variance of the posterior
    mean. With normal responses that is the one of Henderson's mixed-model equations.
    """
    means = means_at(estimate.values)
    targets = [
        Target(prior.section, partial(_powers, output.readout), 2 * output.readout.outputs, _FLOOR)
        for output, prior in rows
    ]
    moments = conditioning.averages(estimate.values, targets) if conditioning else None
    sections = [target.section for target in targets]
    ahead = conditioning.forecasts(estimate.values, sections) if conditioning else None
    uncertain = _through_coefficients(estimate, means, means_at)
    found: list[tuple[Wald, Wald | None]] = []
    for number, ((output, prior), own) in enumerate(zip(rows, uncertain, strict=True)):
        known = np.zeros(len(prior.section.y), dtype=bool)
        powers = np.zeros((targets[number].outputs, len(known)))
        if conditioning and moments:
            known, powers = conditioning.informed[prior.section.unit], moments[number]
        normal = prior.section.family.normal
        if not known.all() and not normal:
            function = partial(_powers, output.readout)
            powers[:, ~known] = prior.means(Numerical(function, function, len(powers)))[:, ~known]
        first, second = np.split(powers, 2)
        variance = np.maximum(second - first**2, 0)
        if not normal:
            found.append((replace(own, errors=np.sqrt(own.errors**2 + variance)), None))
            continue
        (residual, whole), errors = prior.by_observation(normal_variances(estimate, prior))
        variance = np.where(known, variance, whole - residual)
        if ahead:
            missed, _, variance[:, missed], left = ahead[number]
            residual[missed] *= left
            errors[0, missed] *= left
        # A known cluster's mean is about as well estimated as the residual variance.
        share = errors[0] / np.where(residual > 0, residual, np.inf)
        of_mean = np.where(known, variance * share, errors[1])
        of_response = np.where(known, of_mean + errors[0], errors[1])
        found.append(
            (widened(own, variance, of_mean), widened(own, variance + residual, of_response))
        )
    return found


def _powers(readout: Readout, eta: Sequence[Floats], *_: Floats | None) -> Floats:
    value = readout.at(eta)
    return np.concatenate([value, value**2])


def _through_coefficients(
    estimate: Estimate, means: list[Floats], means_at: Callable[[Floats], list[Floats]]
) -> list[Wald]:
    """The means with the errors that the estimates pass on; variances are taken as known."""
    shown = estimate.parameters
    own = ~shown.params_of_kind(Kind.SD, Kind.CORR, Kind.DISPERSION, Kind.SCALE)
    own &= ~shown.params_of_kind(Kind.ERROR_CORR, Kind.DECAY)
    own &= ~np.isin(shown.estimated, estimate.fit.boundary)
    slopes = estimate.fit.jacobian[shown.estimated[own]]
    covariance = np.nan_to_num(slopes @ estimate.covariance @ slopes.T)
    sizes = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 1))
    # Steps along uncorrelated directions stay short however collinear the covariates are.
    shares, axes = np.linalg.eigh(covariance / np.outer(sizes, sizes))
    axes, lengths = axes[:, shares > _TIED], np.sqrt(shares[shares > _TIED])
    steps, inverse = np.zeros((2, len(shown.names), len(lengths)))
    steps[shown.estimated[own]] = sizes[:, None] * axes * lengths
    inverse[shown.estimated[own]] = axes / lengths / sizes[:, None]
    gradients = differences(
        lambda z: np.concatenate(means_at(estimate.values + steps @ z), axis=None),
        np.zeros(len(lengths)),
        np.arange(len(lengths)),
        np.full(len(lengths), _STEP),
    ).T
    delta = DeltaMethod(estimate, inverse.T)
    errors, df = np.broadcast_arrays(delta.errors(gradients), delta.degrees_of_freedom(gradients))
    cuts = np.cumsum([mean.size for mean in means])[:-1]
    return [
        Wald(mean, own_errors.reshape(mean.shape), own_df.reshape(mean.shape))
        for mean, own_errors, own_df in zip(
            means, np.split(errors, cuts), np.split(df, cuts), strict=True
        )
    ]
