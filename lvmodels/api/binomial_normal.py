"""The multivariate binomial logit-normal and probit-normal models."""

from collections.abc import Sequence
from typing import Any, Self

from lvmodels.api.construction import design_from, document_arguments
from lvmodels.api.model import LatentModel
from lvmodels.spec.spec import Latent


class BinomialNormalModel(LatentModel):
    r"""Binomial responses with one correlated normal effect each, for wide data.

    Response :math:`r` is :math:`\text{Binomial}(n_r, \pi_r)` with

    .. math:: g(\pi_r) = x'\beta_r + \alpha_r, \qquad \alpha \sim N(0, \Sigma).

    This is the BLN model with the logit link, and the BPN model with the probit. With one trial
    per response the data say little or nothing about the SDs, and the fit reports that. Build the
    model with `from_formula`.

    References
    ----------
    Rabe-Hesketh, S. and Skrondal, A. (2001). Parameterization of multivariate random effects
    models for categorical data. *Biometrics* 57.

    Examples
    --------
    >>> import lvmodels as lv
    >>> model = lv.BinomialNormalModel.from_formula(
    ...     "y1 + y2 ~ 1", lv.datasets.load_influenza(), link="probit",
    ...     constraints="sd[y1] = sd[y2] = 2", freq_weights="count",
    ... )
    >>> list(model.fit().params.index)
    ['y1:Intercept', 'y2:Intercept', 'corr[y1,y2]']
    """

    @classmethod
    @document_arguments
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        link: Any = None,
        items: Sequence[str] | None = None,
        trials: Any = None,
        offset: Any = None,
        latent: Sequence[Latent] | None = None,
        correlated: bool | Sequence[tuple[str, str]] = True,
        structural: str | Sequence[str] | None = None,
        constraints: str | Sequence[str] | None = None,
        scale: str | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = None,
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per subject."""
        return cls(design_from(locals(), wide=True, family="binomial", own_effects="correlated"))
