"""What the model classes' ``from_formula`` methods share."""

import inspect
from collections.abc import Callable, Mapping
from textwrap import indent
from typing import Any, TypeVar

from patsy import EvalEnvironment

from lvmodels.data.dataset import Dataset
from lvmodels.design.design import Design
from lvmodels.spec.arguments import read_arguments

Method = TypeVar("Method", bound=Callable[..., Any])


def design_from(arguments: Mapping[str, Any], wide: bool, **implied: Any) -> Design:
    """The design for the ``locals()`` of a ``from_formula``, and what its class implies."""
    namespace = arguments["eval_env"]
    if not isinstance(namespace, Mapping):
        namespace = EvalEnvironment.capture(namespace, reference=2).namespace
    table = Dataset.read(arguments["data"], arguments["subset"])
    spec = read_arguments({**arguments, **implied}, wide, table.name_of)
    return Design.build(spec, table, namespace)


def document_arguments(method: Method) -> Method:
    """End a ``from_formula``'s docstring with the entries for the arguments that it has."""
    names = list(inspect.signature(method).parameters)[1:]
    entries = [
        f"{name} : {_ENTRIES[name][0]}\n{indent(_ENTRIES[name][1], '    ')}" for name in names
    ]
    parameters = "\n".join(["Parameters", "----------", *entries])
    method.__doc__ = f"{inspect.cleandoc(method.__doc__ or '')}\n\n{parameters}\n"
    return method


_ENTRIES = {
    "formula": (
        "str",
        "A patsy formula. On long data it may hold lme4's terms, such as ``(1 + x | g)``. On wide\n"
        "data its left side lists the items, and each item has its own coefficients.",
    ),
    "data": ("DataFrame", "It is not changed; the model keeps a copy of the columns it uses."),
    "items": ("list of str, optional", 'The items, with a formula such as ``"~ 1"``.'),
    "factors": (
        "int or dict",
        'A number of exploratory factors, or ``{"name": "item + item"}`` for confirmatory ones.\n'
        "A list of items serves too, and None gives a second-order factor.",
    ),
    "identify": (
        '{"auto", "first", "variance", None} or dict by factor',
        '``"auto"`` fixes a factor\'s SD at 1 unless ``constraints`` set its scale. The others\n'
        "are as in `Latent`.",
    ),
    "unique": ("bool", "Whether each item has a normal unique factor in its linear predictor."),
    "classes": ("int", "The number of latent classes."),
    "family": (
        "str, statsmodels family, or dict by item",
        '``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"negbin"``, ``"gamma"``, ``"ordinal"``,\n'
        '``"multinomial"`` or, on long data, ``"choice"``.',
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
    "choice_set": ("str, optional", 'The column that groups alternatives for ``family="choice"``.'),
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
    "correlated": (
        "bool or list of pairs",
        "False frees no correlation between latent variables; a list frees exactly those pairs.",
    ),
    "structural": (
        "str or list of str, optional",
        'Regressions of latent variables, such as ``"textual ~ visual + age"``. There is an\n'
        "intercept only where ``1`` is written.",
    ),
    "constraints": (
        "str or list of str, optional",
        'Linear equalities in the names of ``param_table``, such as ``"sd[a] = sd[b]"``.',
    ),
    "scale": ("str, optional", "A formula for the logarithm of the response's scale."),
    "thresholds": ("str, optional", "A formula for covariates that shift each cut separately."),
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
        '{None, "size", "effective"}',
        "Scale the rows' sampling weights to sum to their cluster's size or effective size.",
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
