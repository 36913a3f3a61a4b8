"""The text of the arguments of ``from_formula``, which the model classes share."""

import inspect
from collections.abc import Callable
from textwrap import indent
from typing import Any, TypeVar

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


def document_arguments(method: Constructor) -> Constructor:
    """End a ``from_formula``'s docstring with the entries for the arguments that it has."""
    names = list(inspect.signature(method).parameters)[1:]
    entries = [
        f"{name} : {_ENTRIES[name][0]}\n{indent(_ENTRIES[name][1], '    ')}" for name in names
    ]
    parameters = "\n".join(["Parameters", "----------", *entries])
    method.__doc__ = f"{inspect.cleandoc(method.__doc__ or '')}\n\n{parameters}\n"
    return method
