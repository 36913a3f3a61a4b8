"""Factor models, for wide data."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from lvmodels.api.construction import design_from, document_arguments
from lvmodels.api.model import LatentModel
from lvmodels.spec.spec import Latent


class FactorModel(LatentModel):
    r"""A confirmatory or exploratory factor model, for data with a row per subject.

    Given the factors, a subject's responses are independent. Item :math:`i` has the linear
    predictor

    .. math:: \nu_i = x'\beta_i + \sum_m \lambda_{im} \eta_m + \xi_i,
        \qquad \eta = B\eta + \Gamma w + \zeta,

    where :math:`\zeta` is normal or discrete, and the normal unique factor :math:`\xi_i` is
    present only with ``unique=True``. Build the model with `from_formula`.

    Examples
    --------
    >>> import lvmodels as lv
    >>> model = lv.FactorModel.from_formula(
    ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(), family="binomial",
    ...     factors={"membership": "mem1 + mem2", "attitude": "att1 + att2"}, identify="first",
    ...     constraints="loading[membership,mem2] = 1, loading[attitude,att2] = 1",
    ...     freq_weights="count",
    ... )
    >>> print(model.fit().params.tail(3).round(1).to_string())
    sd[membership]               3.1
    sd[attitude]                 1.5
    corr[membership,attitude]    0.3
    """

    @classmethod
    @document_arguments
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        factors: int | Mapping[str, Any] | None = None,
        family: Any,
        link: Any = None,
        items: Sequence[str] | None = None,
        identify: str | Mapping[str, Any] | None = "auto",
        unique: bool = False,
        trials: Any = None,
        offset: Any = None,
        exposure: Any = None,
        latent: Sequence[Latent] | None = None,
        correlated: bool | Sequence[tuple[str, str]] = True,
        structural: str | Sequence[str] | None = None,
        constraints: str | Sequence[str] | None = None,
        scale: str | None = None,
        thresholds: str | None = None,
        mass_points: int | Mapping[Any, int] | None = None,
        membership: str | Mapping[Any, str] | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = None,
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per subject."""
        if factors is None and not latent:
            raise ValueError("Give factors: a number, or a dict such as {'name': 'y1 + y2 + y3'}.")
        if unique not in (True, False):
            raise ValueError(f"unique={unique!r} must be True or False.")
        return cls(design_from(locals(), wide=True, own_effects="unique" if unique else None))


class BinomialFactorModel(FactorModel):
    r"""Binomial factor analysis, for rating scales and counts of successes.

    Subject :math:`k` answers item :math:`i` with :math:`y_{ik} \sim \text{Binomial}(n, \pi_{ik})`:

    .. math:: \text{logit}\,\pi_{ik} = \beta_i + \sum_p a_{ip} F_{pk} + \xi_{ik},

    with standard normal common factors :math:`F` and unique factors
    :math:`\xi_{ik} \sim N(0, \psi_i)`. Answers count from 0, so a seven-point scale has
    ``trials=6``. Build the model with `from_formula`, and fit it with `fit` or `fit_mcem`.

    References
    ----------
    Minozzo, M. and Ferrari, C. (2012). Binomial factor analysis with the MCEM algorithm.
    *Electronic Journal of Applied Statistical Analysis* 5(3).

    Examples
    --------
    >>> import numpy as np, pandas as pd, lvmodels as lv
    >>> rng = np.random.default_rng(0)
    >>> logit = rng.normal(size=(300, 1)) + 0.7 * rng.normal(size=(300, 4))
    >>> answers = pd.DataFrame(rng.binomial(6, 1 / (1 + np.exp(-logit))), columns=list("abcd"))
    >>> model = lv.BinomialFactorModel.from_formula(
    ...     "a + b + c + d ~ 1", answers, factors=1, trials=6
    ... )
    >>> model.fit().k_params
    12
    """

    @classmethod
    @document_arguments
    def from_formula(  # type: ignore[override]
        cls,
        formula: str,
        data: Any,
        *,
        factors: int | Mapping[str, Any],
        trials: Any,
        link: Any = None,
        items: Sequence[str] | None = None,
        identify: str | Mapping[str, Any] | None = "auto",
        offset: Any = None,
        latent: Sequence[Latent] | None = None,
        correlated: bool | Sequence[tuple[str, str]] = True,
        structural: str | Sequence[str] | None = None,
        constraints: str | Sequence[str] | None = None,
        scale: str | None = None,
        mass_points: int | Mapping[Any, int] | None = None,
        membership: str | Mapping[Any, str] | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = None,
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per subject."""
        return cls(design_from(locals(), wide=True, family="binomial", own_effects="unique"))
