"""The general model, for long data."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from lvmodels.api.construction import design_from, document_arguments
from lvmodels.api.model import LatentModel
from lvmodels.spec.spec import Latent


class GLLAMM(LatentModel):
    r"""A generalized linear latent and mixed model, for data with a row per response.

    Given the latent variables, responses are independent with the linear predictor

    .. math:: \nu = x'\beta + \text{offset} + \sum_m \eta_m (z_m'\lambda_m),
        \qquad \eta = B\eta + \Gamma w + \zeta,

    where :math:`\zeta` is normal or discrete at each of any number of nested levels. An lme4-style
    term is a set of latent variables whose loadings are 1. Build the model with `from_formula`.

    References
    ----------
    Rabe-Hesketh, S. and Skrondal, A. (2001). Parameterization of multivariate random effects
    models for categorical data. *Biometrics* 57.

    Examples
    --------
    >>> import lvmodels as lv
    >>> flu = lv.datasets.load_influenza().reset_index(names="person")
    >>> long = flu.melt(["person", "count"], var_name="outbreak", value_name="infected")
    >>> model = lv.GLLAMM.from_formula(
    ...     "infected ~ 0 + outbreak", long, family="binomial",
    ...     latent=[lv.Latent("frailty", groups="person", loadings="0 + outbreak")],
    ...     constraints="loading[frailty,outbreak[y2]] = loading[frailty,outbreak[y3]] = 1",
    ...     freq_weights={"person": "count"},
    ... )
    >>> print(model.fit().params.round(1).to_string())
    outbreak[y1]                    -2.0
    outbreak[y2]                    -2.1
    outbreak[y3]                    -2.3
    outbreak[y4]                    -1.9
    loading[frailty,outbreak[y4]]   -0.5
    sd[frailty]                      1.3
    """

    @classmethod
    @document_arguments
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        family: Any = "gaussian",
        link: Any = None,
        item: Any = None,
        choice_set: Any = None,
        groups: Any = None,
        re_formula: str | None = None,
        trials: Any = None,
        offset: Any = None,
        exposure: Any = None,
        latent: Sequence[Latent] | None = None,
        correlated: bool | Sequence[tuple[str, str]] = True,
        structural: str | Sequence[str] | None = None,
        constraints: str | Sequence[str] | None = None,
        scale: str | None = None,
        thresholds: str | None = None,
        mass_points: Mapping[str, int] | None = None,
        membership: Mapping[str, str] | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = None,
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per response."""
        return cls(design_from(locals(), wide=False))
