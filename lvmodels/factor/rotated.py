"""Results under a rotation of their exploratory factors."""

import warnings
from dataclasses import asdict, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Floats
from lvmodels.design.design import Design
from lvmodels.display.labels import listed
from lvmodels.factor.items import Items, item_layout
from lvmodels.inference.estimate import Overview

if TYPE_CHECKING:
    from lvmodels.factor.exploratory import Exploratory, Rotator
    from lvmodels.factor.rotation import Rotation
    from lvmodels.spec.rotation import RotationMethod

# A variance, in the optimiser's coordinates, at which a direction is as good as flat.
_VAGUE = 1e3


class RotationMixin(ResultsCore):
    def rotate(
        self,
        method: str | None = "varimax",
        *,
        normalize: bool | None = None,
        oblique: bool | None = None,
        target: Any = None,
        power: float | None = None,
        gamma: float | None = None,
        epsilon: float | None = None,
    ) -> Self:
        r"""The same fit with its exploratory factors rotated.

        The loadings become :math:`\Lambda M` and the factors :math:`M^{-1}\eta`, where :math:`M`
        is `rotation_matrix`. Scores, paths, correlations and standard errors follow; the
        likelihood and fitted values do not change. The criterion is applied to `std_loadings`.
        Factors come in order of explained variance, each with loadings that sum to a positive
        number, unless a target says otherwise.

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
        from lvmodels.factor.exploratory import checked_method

        options = {"target": target, "power": power, "gamma": gamma, "epsilon": epsilon}
        chosen = checked_method(
            self._model._design, method, normalize=normalize, oblique=oblique, **options
        )
        return self._rotated(chosen, stacklevel=3)

    @property
    def rotation_matrix(self) -> pd.DataFrame:
        """The matrix by which the loadings of ``rotate("none")`` are multiplied to give these."""
        from lvmodels.factor.exploratory import checked_method
        from lvmodels.spec.rotation import RotationMethod

        if checked_method(self._model._design, "none") is None:
            return pd.DataFrame(1.0, index=["F1"], columns=["F1"])
        axes = self._rotator.rotation(self._maximum.values, RotationMethod.named("none")).matrix
        names = self._exploratory.names
        return pd.DataFrame(axes.T @ self._extras["rotation"]["matrix"], index=names, columns=names)

    def _rotated(self, method: "RotationMethod | None", stacklevel: int) -> Self:
        if method is None:
            return self._replace()
        rotation = self._rotator.rotation(self._maximum.values, method)
        trouble = _trouble(method, rotation)
        if trouble:
            warnings.warn(trouble, ConvergenceWarning, stacklevel=stacklevel)
        notes = [trouble] if trouble else []
        if left_out := list(compress(self._exploratory.labels, ~self._rotator.counted)):
            notes.append(f"The rotation ignores the undetermined loadings of {listed(left_out)}.")
        # A promax rotation that fails is left at its varimax step.
        applied = replace(rotation.method, target=method.target)
        record = {"method": asdict(applied), "matrix": rotation.matrix, "notes": notes}
        shown = self._rotator.rotated_fit(rotation)
        return self._replace(shown, rotation=record, items=self._item_layout)

    def _shown_values(self, values: Floats) -> Floats:
        """Unrotated values, or a stack of them, turned by the matrix that turned the estimates."""
        if self._rotation_method is None:
            return values
        matrix = self._extras["rotation"]["matrix"]
        return self._exploratory.turn(values, matrix, self._rotation_method.oblique)

    def _rotated_alike(self, values: Floats) -> Floats:
        """Another fit's values under this rotation method, with factors matched to these."""
        if self._rotation_method is None:
            return values
        rotation = self._rotator.rotation(values, self._rotation_method)
        unrotated = self._rotator.standardised(self._maximum.values[None])[0]
        agreement = (unrotated @ self._extras["rotation"]["matrix"]).T @ rotation.loadings
        places, order = linear_sum_assignment(np.abs(agreement), maximize=True)
        matrix = rotation.matrix[:, order] * np.copysign(1, agreement[places, order])
        return self._exploratory.turn(values, matrix, self._rotation_method.oblique)

    @cached_property
    def _rotation_method(self) -> "RotationMethod | None":
        from lvmodels.spec.rotation import RotationMethod

        record = self._extras.get("rotation")
        return None if record is None else RotationMethod(**record["method"])

    @cached_property
    def _exploratory(self) -> "Exploratory":
        from lvmodels.factor.exploratory import Exploratory

        return Exploratory(self._model._design)

    @cached_property
    def _item_layout(self) -> dict[str, Any]:
        return self._extras.get("items") or item_layout(self._model._design)

    @cached_property
    def _rotator(self) -> "Rotator":
        from lvmodels.factor.exploratory import Rotator

        items = Items(self._model._design, self._item_layout)
        flat = self._findings.flat
        if np.trace(self._covariance) > _VAGUE:
            variances, directions = np.linalg.eigh(self._covariance)
            flat = np.hstack([flat, directions[:, variances > _VAGUE]])
        return Rotator(self._exploratory, items, self._maximum, flat)

    def _shown_design(self) -> Design:
        if self._rotation_method is not None and self._rotation_method.oblique:
            return self._exploratory.oblique_design()
        return super()._shown_design()

    def _describe(self, overview: Overview) -> None:
        super()._describe(overview)
        if self._rotation_method is not None:
            overview.facts["Rotation"] = str(self._rotation_method)
            overview.notes += self._extras["rotation"]["notes"]


def _trouble(method: "RotationMethod", rotation: "Rotation") -> str:
    if not rotation.converged:
        cause, remedy = "did not converge", "Try fewer factors or another method."
    elif not rotation.determined:
        cause = "has many equally good solutions"
        remedy = "Try fewer factors." if method.target is None else "Specify more of the target."
    else:
        return ""
    return f"The {method.name} rotation {cause}, so its loadings have no standard errors. {remedy}"
