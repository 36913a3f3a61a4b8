"""The five model classes, which differ only in the arguments of their ``from_formula``."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from textwrap import indent
from typing import Any, Self, TypeVar

from patsy import EvalEnvironment

from lvmodels.api.model import LatentModel
from lvmodels.data.dataset import Dataset
from lvmodels.design.design import Design
from lvmodels.spec.advice import MODEL_KEYWORDS, advising
from lvmodels.spec.arguments import read_arguments
from lvmodels.spec.spec import Latent

Constructor = TypeVar("Constructor", bound=Callable[..., Any])

# Each argument's type and description, for the docstrings.
_ENTRIES = {
    "formula": (
        "str",
        "A patsy formula. On long data it may hold lme4's terms, such as ``(1 + x | g)``. On wide\n"
        "data its left side lists the items, and each item has its own coefficients.",
    ),
    "data": ("DataFrame", "It is not changed; the model keeps a copy of the columns it uses."),
    "items": (
        "list of str, optional",
        'The items, with a formula such as ``"~ 1"``. By default, those that ``factors`` lists.',
    ),
    "factors": (
        "int or dict",
        'A number of exploratory factors, or ``{"name": "item + item"}`` for confirmatory ones.\n'
        "A list of items serves too, and None gives a second-order factor.",
    ),
    "identify": (
        '{"auto", "first", "variance", None} or dict by factor',
        '``"auto"`` fixes a factor\'s SD at 1, or its first loading if it is regressed on\n'
        "another, unless ``constraints`` set its scale. The others are as in `Latent`.",
    ),
    "unique": ("bool", "Whether each item has a normal unique factor in its linear predictor."),
    "classes": ("int", "The number of latent classes."),
    "family": (
        "str, statsmodels family, or dict by item",
        '``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"negbin"``, ``"gamma"``, ``"beta"``,\n'
        '``"betabinomial"``, ``"ordinal"``, ``"partial_credit"``, ``"multinomial"`` or, on long\n'
        'data, ``"choice"`` or ``"ranking"``.',
    ),
    "link": (
        "str or dict by item, optional",
        '``"logit"`` (the default), ``"probit"``, ``"cloglog"`` or ``"loglog"`` for binomial and\n'
        "ordinal responses. The other families have one link each.",
    ),
    "item": (
        "str, optional",
        "The column that says which response a row holds. Each item has its own cuts or\n"
        "dispersion, and may have its own family.",
    ),
    "choice_set": (
        "str, optional",
        "The column that groups the alternatives of a choice or a ranking.",
    ),
    "groups": ("str or array, optional", "Clusters with random effects, as in ``MixedLM``."),
    "re_formula": ("str, optional", "The random effects of ``groups``; by default an intercept."),
    "trials": ("int, str or dict by item", "The number of binomial trials, or its column."),
    "offset": ("str or dict by item, optional", "A column added to the linear predictor."),
    "exposure": (
        "str or dict by item, optional",
        "A column whose logarithm is added to the linear predictor of a log link.",
    ),
    "latent": (
        "list of Latent, optional",
        "Latent variables with loadings. On wide data, factors for clusters of subjects.",
    ),
    "by": ("str, optional", "The column of groups that each get parameters, named ``name@level``."),
    "equal": (
        "list of str, optional",
        'What the groups share: ``"loadings"``, ``"intercepts"`` (with cuts and the\n'
        'formula\'s other coefficients), ``"residuals"``, ``"variances"``, ``"correlations"``\n'
        'or ``"paths"``.',
    ),
    "free": (
        "list of str, optional",
        "Parameters or whole items that are exempt from ``equal``; with ``@level``, in one group.",
    ),
    "correlated": (
        "bool or list of pairs",
        "False frees no correlation between latent variables; a list frees exactly those pairs.",
    ),
    "structural": (
        "str or list of str, optional",
        'Regressions of latent variables, such as ``"textual ~ visual + age"``. There is an\n'
        "intercept only where ``1`` is written. In a factor model a column may stand on the left.",
    ),
    "constraints": (
        "str or list of str, optional",
        'Linear equalities in the names of ``param_table``, such as ``"sd[a] = sd[b]"``.',
    ),
    "priors": (
        "dict, optional",
        "Frozen SciPy distributions by the names of ``param_table``, with ``*`` as a wildcard:\n"
        '``{"sd[*]": stats.gamma(2, scale=100)}``. The fit is then the posterior mode.',
    ),
    "scale": ("str, optional", "A formula for the logarithm of the scale, alpha or phi."),
    "inflation": (
        "str or dict by item, optional",
        "A formula for the log-odds of a structural zero among counts or binomial responses, such\n"
        'as ``"1"`` or ``"x + (1 | g)"``.',
    ),
    "hurdle": (
        "str or dict by item, optional",
        "A formula for the log-odds of a zero. Other counts are then truncated; other gamma\n"
        "responses are as they are.",
    ),
    "guessing": (
        "bool, float or dict by item",
        "Whether binary items have a lower asymptote, as in the 3PL; a number fixes it.",
    ),
    "truncated": ("bool", "Whether a row with only zeros could not have been in the data."),
    "censored": (
        "pair or dict by item, optional",
        "``(lower, upper)``, each a number, a column or None. Gaussian responses at or past a\n"
        "limit are censored there.",
    ),
    "thresholds": ("str, optional", "A formula for covariates that shift each cut separately."),
    "residual": (
        "str or list of pairs, optional",
        'The covariance of Gaussian errors. On long data, text such as ``"us(visit | id)"``:\n'
        "``us``, ``ar1``, ``cs``, ``toep`` (the last three with a final ``h`` for an SD at each\n"
        'visit) or ``exp``. On wide data, pairs of items, such as ``[("y1", "y5")]``.',
    ),
    "known_variance": (
        "str, optional",
        "The column of each row's error variance, as in meta-analysis. There is then no ``sigma``.",
    ),
    "mass_points": (
        "dict or int, optional",
        "``{grouping: count}`` makes that level's latent variables discrete. On wide data a plain\n"
        "count is for the subjects.",
    ),
    "membership": (
        "dict or str, optional",
        "``{grouping: formula}`` for the log-odds of class membership. On wide data a plain\n"
        "formula is for the subjects.",
    ),
    "freq_weights": (
        "str or dict, optional",
        "How often each row occurs, or ``{grouping: column}`` with the key None for rows.",
    ),
    "sampling_weights": (
        "str or dict, optional",
        "Inverse probabilities of selection, given like ``freq_weights``. Each is conditional on\n"
        "the selection of the levels above.",
    ),
    "weight_scaling": (
        '{"auto", "size", "effective", None}',
        "Scale the rows' sampling weights to sum to their cluster's size or effective size, or\n"
        'not at all. ``"auto"`` is ``"size"`` within clusters that have latent variables.',
    ),
    "subset": ("array-like, optional", "Booleans, or labels of the index, for the rows to use."),
    "missing": (
        '{"drop", "raise"}',
        "A row that lacks anything the model needs is dropped; in wide data a missing response\n"
        "drops that cell only.",
    ),
    "eval_env": (
        "int or dict",
        "Where formulas find names that are not columns: this many calls above the caller, or a\n"
        "dict of them.",
    ),
}


def _design_from(arguments: Mapping[str, Any], wide: bool, **implied: Any) -> Design:
    """The design for the ``locals()`` of a ``from_formula``, and what its class implies."""
    namespace = arguments["eval_env"]
    if not isinstance(namespace, Mapping):
        namespace = EvalEnvironment.capture(namespace, reference=3).namespace
    table = Dataset.read(arguments["data"], arguments["subset"])
    spec = read_arguments({**arguments, **implied}, wide, table.name_of)
    return Design.build(spec, table, namespace)


def _document_arguments(method: Constructor) -> Constructor:
    """End a ``from_formula``'s docstring with the entries for the arguments that it has."""
    names = list(inspect.signature(method).parameters)[1:]
    entries = [
        f"{name} : {_ENTRIES[name][0]}\n{indent(_ENTRIES[name][1], '    ')}" for name in names
    ]
    parameters = "\n".join(["Parameters", "----------", *entries])
    method.__doc__ = f"{inspect.cleandoc(method.__doc__ or '')}\n\n{parameters}\n"
    return method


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
    @_document_arguments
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
    @_document_arguments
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
    @_document_arguments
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
    @_document_arguments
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
    @_document_arguments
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
