"""An estimate under a rotation of its exploratory factors."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import COMPLEX_STEP, directional
from lvmodels.design.design import Design
from lvmodels.display.labels import listed
from lvmodels.estimate.fit import Fit
from lvmodels.exceptions import warn
from lvmodels.factor.exploratory import Exploratory, checked_method
from lvmodels.factor.items import items_of
from lvmodels.inference.estimate import AppliedRotation, Estimate, cached
from lvmodels.spec.rotation import RotationMethod

if TYPE_CHECKING:
    from lvmodels.factor.rotation import Rotation

# A variance, in the optimiser's coordinates, at which a direction is as good as flat.
_FLAT_VARIANCE = 1e3
# A change in a correlation that is more than rounding, for a unit step along a flat direction.
_LEAST_DRIFT = 1e-3


def rotate(
    estimate: Estimate,
    method: str | None = "varimax",
    *,
    normalize: bool | None = None,
    oblique: bool | None = None,
    target: Any = None,
    power: float | None = None,
    gamma: float | None = None,
    epsilon: float | None = None,
) -> Estimate:
    r"""The same fit with its exploratory factors rotated.

    The loadings become :math:`\Lambda M` and the factors :math:`M^{-1}\eta`, where :math:`M`
    is `rotation_matrix`. Scores, paths, correlations and standard errors follow; the
    likelihood and fitted values do not change. The criterion is applied to the loadings
    standardised given any covariates. Factors come in order of explained variance, each with
    loadings that sum to a positive number, unless a target says otherwise.

    Parameters
    ----------
    method : str or None
        ``"varimax"``, ``"quartimax"`` or ``"equamax"`` (orthogonal); ``"promax"``,
        ``"oblimin"`` or ``"geomin"`` (oblique); ``"target"``; or ``"none"``, which gives
        principal axes.
    normalize : bool, optional
        Kaiser's normalisation, which weights every item equally. It is the default for
        varimax, quartimax, equamax and promax.
    oblique : bool, optional
        Whether factors may correlate: by default True for oblimin and geomin, and False for
        target.
    target : DataFrame or array_like, optional
        The standardised loadings to aim at, items by factors. NaN leaves one unspecified.
    power : float, default 4
        Of promax.
    gamma : float, default 0
        Of oblimin. Zero is quartimin.
    epsilon : float, default 0.01
        Of geomin.

    Returns
    -------
    LatentResults

    Warns
    -----
    ConvergenceWarning
        If the rotation did not converge or has no single solution.

    Examples
    --------
    >>> import numpy as np, pandas as pd, lvmodels as lv
    >>> rng = np.random.default_rng(0)
    >>> factors = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 5000)
    >>> tests = pd.DataFrame(factors.repeat(3, axis=1) + rng.normal(size=(5000, 6)))
    >>> res = lv.FactorModel.from_formula(
    ...     "x0 + x1 + x2 + x3 + x4 + x5 ~ 1", tests.add_prefix("x"),
    ...     factors=2, family="gaussian").fit()
    >>> print(f"{res.rotate('oblimin').params['corr[F1,F2]']:.1f}")
    0.5
    """
    options = {"target": target, "power": power, "gamma": gamma, "epsilon": epsilon}
    design = estimate.model_design
    chosen = checked_method(design, method, normalize=normalize, oblique=oblique, **options)
    return rotate_by(estimate, chosen)


def rotation_matrix(estimate: Estimate) -> pd.DataFrame:
    """The matrix by which the loadings of ``rotate("none")`` are multiplied to give these."""
    unturned = checked_method(estimate.model_design, "none")
    if unturned is None:
        return pd.DataFrame(1.0, index=["F1"], columns=["F1"])
    turner = _rotator(estimate.unrotated)
    axes, names = turner.rotation(estimate.maximum.values, unturned).matrix, turner.factors.names
    applied = np.eye(len(names)) if estimate.rotation is None else estimate.rotation.matrix
    return pd.DataFrame(axes.T @ applied, index=names, columns=names)


def rotator(design: Design, rotation: Any) -> Callable[[Estimate], Estimate]:
    """What ``fit(rotation=)`` asks for, checked before the model is fitted."""
    options = dict(rotation) if isinstance(rotation, Mapping) else {"method": rotation}
    name = options.pop("method", "varimax")
    if not design.spec.exploratory and name in ("varimax", "none", None):
        return lambda estimate: estimate
    method = checked_method(design, name, **options)
    return lambda estimate: rotate_by(estimate, method)


def rotate_by(estimate: Estimate, method: RotationMethod | None) -> Estimate:
    """None, which a single factor gives, leaves the estimate as it is."""
    if method is None:
        return estimate
    turner = _rotator(estimate.unrotated)
    rotation, notes = turner.rotation(estimate.maximum.values, method), []
    if trouble := _trouble(method, rotation):
        warn(trouble, ConvergenceWarning)
        notes.append(trouble)
    if left_out := list(compress(turner.factors.labels, ~turner.counted)):
        notes.append(f"The rotation ignores the undetermined loadings of {listed(left_out)}.")
    # A promax rotation that fails is left at its varimax step.
    applied = asdict(replace(rotation.method, target=method.target))
    fit = turner.rotated_fit(rotation)
    return estimate.rotated(AppliedRotation(fit, applied, rotation.matrix, notes))


def rotation_method(estimate: Estimate) -> RotationMethod | None:
    return None if estimate.rotation is None else RotationMethod(**estimate.rotation.method)


def rotated_values(estimate: Estimate, values: Floats) -> Floats:
    """Unrotated values, or a stack of them, turned by the matrix that turned the estimates."""
    if (applied := estimate.rotation) is None:
        return values
    return Exploratory(estimate.model_design).turn(values, applied.matrix, applied.oblique)


def rotated_alike(estimate: Estimate, values: Floats) -> Floats:
    """Another fit's values under the estimate's method, with factors matched to the estimate's."""
    if (applied := estimate.rotation) is None:
        return values
    turner = _rotator(estimate.unrotated)
    rotation = turner.rotation(values, RotationMethod(**applied.method))
    shown = turner.standardised(estimate.maximum.values[None])[0] @ applied.matrix
    agreement = shown.T @ rotation.loadings
    places, order = linear_sum_assignment(np.abs(agreement), maximize=True)
    matrix = rotation.matrix[:, order] * np.copysign(1, agreement[places, order])
    return turner.factors.turn(values, matrix, applied.oblique)


@cached
def _rotator(unrotated: Estimate) -> "_Rotator":
    return _Rotator(unrotated)


class _Rotator:
    """Rotates on the standardised loadings of the items that the data determine.

    Others, such as an item that everyone passes, would steer it by arbitrary numbers.
    """

    def __init__(self, unrotated: Estimate) -> None:
        self.factors, self._items = Exploratory(unrotated.design), items_of(unrotated)
        self._fit = fit = unrotated.maximum
        self._steps = np.nan_to_num(fit.jacobian.T)
        row = {label: number for number, label in enumerate(self._items.labels)}
        self._rows = [row[label] for label in self.factors.labels]
        self.counted = np.ones(len(self._rows), dtype=bool)
        flat = unrotated.findings.flat
        if np.trace(unrotated.covariance) > _FLAT_VARIANCE:
            variances, directions = np.linalg.eigh(unrotated.covariance)
            flat = np.hstack([flat, directions[:, variances > _FLAT_VARIANCE]])
        if flat.size:
            # An item's correlations with the others do not depend on the rotation.
            drift = directional(self._common_correlations, fit.values, flat.T @ self._steps)
            steady = np.median(np.linalg.norm(drift, axis=0), axis=1) < _LEAST_DRIFT
            if steady.sum() > len(self.factors.names):
                self.counted = steady

    def rotation(self, values: Floats, method: RotationMethod) -> "Rotation":
        from lvmodels.factor.rotation import rotate_loadings

        if method.target is not None:
            method = replace(method, target=method.target[self.counted])
        return rotate_loadings(self.standardised(values[None])[0], method)

    def rotated_fit(self, rotation: "Rotation") -> Fit:
        """The same maximum in rotated parameters.

        They get no derivatives, and so no standard errors, from a rotation that failed.
        """
        fit, factors, oblique = self._fit, self.factors, rotation.method.oblique
        changes = directional(self.standardised, fit.values, self._steps)
        matrices = rotation.matrix + 1j * COMPLEX_STEP * rotation.derivative(changes)
        jacobian = directional(
            lambda values: factors.turn(values, matrices, oblique), fit.values, self._steps
        ).T
        jacobian[: len(fit.values)][~np.isfinite(fit.jacobian)] = np.nan
        if not (rotation.converged and rotation.determined):
            jacobian[factors.loadings] = jacobian[factors.paths] = np.nan
            jacobian[len(fit.values) :] = np.nan
        values = factors.turn(fit.values, rotation.matrix, oblique)
        return replace(fit, values=values, jacobian=jacobian)

    def standardised(self, values: Floats) -> Floats:
        """(stack, counted items, factors): the loadings that a rotation acts on."""
        sds = np.sqrt(self._items.at(values).pooled().totals)[:, 0, self._rows, None]
        return (values[:, self.factors.loadings] / sds)[:, self.counted]

    def _common_correlations(self, values: Floats) -> Floats:
        loadings = self.standardised(values)
        return loadings @ loadings.swapaxes(1, 2)


def _trouble(method: RotationMethod, rotation: "Rotation") -> str:
    if not rotation.converged:
        cause, remedy = "did not converge", "Try fewer factors or another method."
    elif not rotation.determined:
        cause = "has many equally good solutions"
        remedy = "Try fewer factors." if method.target is None else "Specify more of the target."
    else:
        return ""
    return f"The {method.name} rotation {cause}, so its loadings have no standard errors. {remedy}"
