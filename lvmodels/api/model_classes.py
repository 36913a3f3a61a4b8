"""The five model classes, which differ only in the arguments of their ``from_formula``."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from patsy import EvalEnvironment

from lvmodels.api.docstrings import document_arguments
from lvmodels.api.model import LatentModel
from lvmodels.data.dataset import Dataset
from lvmodels.design.design import Design
from lvmodels.spec.advice import MODEL_KEYWORDS, advising
from lvmodels.spec.arguments import read_arguments
from lvmodels.spec.spec import Latent


def _design_from(arguments: Mapping[str, Any], wide: bool, **implied: Any) -> Design:
    """The design for the ``locals()`` of a ``from_formula``, and what its class implies."""
    namespace = arguments["eval_env"]
    if not isinstance(namespace, Mapping):
        namespace = EvalEnvironment.capture(namespace, reference=3).namespace
    table = Dataset.read(arguments["data"], arguments["subset"])
    spec = read_arguments({**arguments, **implied}, wide, table.name_of)
    return Design.build(spec, table, namespace)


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
    @advising(MODEL_KEYWORDS)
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
        priors: Mapping[str, Any] | None = None,
        scale: str | None = None,
        inflation: Any = None,
        hurdle: Any = None,
        guessing: Any = False,
        truncated: bool = False,
        censored: Any = None,
        thresholds: str | None = None,
        residual: str | None = None,
        known_variance: Any = None,
        mass_points: Mapping[str, int] | None = None,
        membership: Mapping[str, str] | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = "auto",
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per response."""
        return cls(_design_from(locals(), wide=False))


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
    @advising(MODEL_KEYWORDS)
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
        by: Any = None,
        equal: str | Sequence[str] | None = None,
        free: str | Sequence[str] | None = None,
        correlated: bool | Sequence[tuple[str, str]] = True,
        structural: str | Sequence[str] | None = None,
        constraints: str | Sequence[str] | None = None,
        priors: Mapping[str, Any] | None = None,
        scale: str | None = None,
        inflation: Any = None,
        hurdle: Any = None,
        guessing: Any = False,
        truncated: bool = False,
        censored: Any = None,
        thresholds: str | None = None,
        residual: Sequence[tuple[str, str]] | None = None,
        mass_points: int | Mapping[Any, int] | None = None,
        membership: str | Mapping[Any, str] | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = "auto",
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per subject."""
        if factors is None and not latent and not structural:
            raise ValueError("Give factors: a number, or a dict such as {'name': 'y1 + y2 + y3'}.")
        if unique not in (True, False):
            raise ValueError(f"unique={unique!r} must be True or False.")
        return cls(_design_from(locals(), wide=True, own_effects="unique" if unique else None))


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
    @advising(MODEL_KEYWORDS)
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
        by: Any = None,
        equal: str | Sequence[str] | None = None,
        free: str | Sequence[str] | None = None,
        correlated: bool | Sequence[tuple[str, str]] = True,
        structural: str | Sequence[str] | None = None,
        constraints: str | Sequence[str] | None = None,
        priors: Mapping[str, Any] | None = None,
        scale: str | None = None,
        inflation: Any = None,
        guessing: Any = False,
        truncated: bool = False,
        mass_points: int | Mapping[Any, int] | None = None,
        membership: str | Mapping[Any, str] | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = "auto",
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per subject."""
        return cls(_design_from(locals(), wide=True, family="binomial", own_effects="unique"))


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
    @advising(MODEL_KEYWORDS)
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
        priors: Mapping[str, Any] | None = None,
        scale: str | None = None,
        inflation: Any = None,
        guessing: Any = False,
        truncated: bool = False,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = "auto",
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per subject."""
        return cls(_design_from(locals(), wide=True, family="binomial", own_effects="correlated"))


class LatentClassModel(LatentModel):
    r"""A latent class model, for data with a row per subject.

    A subject is in class :math:`c` with probability proportional to :math:`\exp(v'\gamma_c)`,
    where :math:`\gamma_1 = 0` and :math:`v` holds the columns of ``membership``. Within a class
    the items are independent, and item :math:`i` has the linear predictor

    .. math:: \nu_{ic} = x'\beta_{ic}.

    Ordinal items have their own cuts in each class; ``sigma``, ``alpha`` and ``shape`` are common
    to the classes. Build the model with `from_formula`.

    Examples
    --------
    >>> import lvmodels as lv
    >>> model = lv.LatentClassModel.from_formula(
    ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(), classes=2,
    ...     family="binomial", freq_weights="count",
    ... )
    >>> list(model.fit().params.index[[0, 4, 8]])
    ['class[1]:mem1:Intercept', 'class[2]:mem1:Intercept', 'member[2]:Intercept']
    """

    @classmethod
    @advising(MODEL_KEYWORDS)
    @document_arguments
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        classes: int,
        family: Any,
        membership: str | None = None,
        link: Any = None,
        items: Sequence[str] | None = None,
        trials: Any = None,
        offset: Any = None,
        exposure: Any = None,
        constraints: str | Sequence[str] | None = None,
        priors: Mapping[str, Any] | None = None,
        scale: str | None = None,
        inflation: Any = None,
        hurdle: Any = None,
        truncated: bool = False,
        censored: Any = None,
        thresholds: str | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = "auto",
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per subject."""
        return cls(_design_from(locals(), wide=True))
