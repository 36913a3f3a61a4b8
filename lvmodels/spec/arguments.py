"""The arguments of ``from_formula``, checked and turned into a Spec, and each item's family."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np

from lvmodels.families import (
    Family,
    Role,
    Support,
    family_class,
    family_named,
    registered,
    wrappers,
)
from lvmodels.spec.formula import right_side, separate_bars, sides, structural_names
from lvmodels.spec.options import check_choice
from lvmodels.spec.priors import read_priors
from lvmodels.spec.residual import read_residual
from lvmodels.spec.spec import ALL, ROWS, Latent, Spec, for_item
from lvmodels.text import label_text, listing, quote, split, unquote


def name_family(family: Any) -> tuple[str, str | None]:
    """A family's name, and its link's if it is a statsmodels family."""
    if family is None:
        raise ValueError(f"family is required. Use one of {listing(registered())}.")
    name = family_class(plain_name(family)).name
    if isinstance(family, str | type):
        return name, None
    return name, plain_name(family.link)


def plain_name(choice: Any) -> str:
    """Of a family or link that is given as text, or as a statsmodels class or object."""
    if not isinstance(choice, str):
        choice = (choice if isinstance(choice, type) else type(choice)).__name__
    return choice.lower()


def family_of(spec: Spec, label: str) -> Family:
    return wrapped(_plain_family(spec, label), spec, label)


def wrapped(family: Family, spec: Spec, label: str) -> Family:
    """An item's family inside its wrapper. An argument for all items serves those it can."""
    asked = [
        (wrappers()[argument], sources)
        for argument, by_item in spec.wrappers.items()
        if (sources := for_item(by_item, label)) is not None
    ]
    found = [wrapper.around(family, sources) for wrapper, sources in asked if wrapper.takes(family)]
    if len(found) > 1:
        raise ValueError(
            f"{found[0].argument}= and {found[1].argument}= cannot both apply to the {family} "
            f"response {label!r}. Keep one of them."
        )
    return found[0] if found else family


def _plain_family(spec: Spec, label: str) -> Family:
    """A single link for mixed families serves those that have it."""
    name = for_item(spec.family, label)
    if name is None:
        raise ValueError(f"family has no entry for the item {label!r}. Give every item a family.")
    link, links = for_item(spec.link, label), family_class(name).links
    if link in links:
        return family_named(name, link)
    serves_others = label not in spec.link and any(
        spec.link.get(ALL) in family_class(other).links for other in spec.family.values()
    )
    if link is not None and not serves_others:
        raise ValueError(
            f"link={link!r} is not available for the {name} response {label!r}. "
            f"Use {listing(links)}."
        )
    return family_named(name)


# (a column's name or its values, the argument, a name to give values) -> the column's name
NameOf = Callable[[Any, str, str], str]

EQUAL = ("loadings", "intercepts", "residuals", "variances", "correlations", "paths")
_WEIGHTS = ("freq_weights", "sampling_weights")


def read_arguments(given: Mapping[str, Any], wide: bool, name_of: NameOf) -> Spec:
    """An argument that a model class does not have is absent from ``given``."""
    get = given.get
    responses, predictors = sides(given["formula"])
    family, link = _families(given["family"], get("link"))
    confirmatory, exploratory = _factors(get("factors"), get("identify", "auto"))
    latent = confirmatory + _latent(get("latent"), wide)
    structural = _texts(get("structural"), "structural", "'textual ~ visual + age'")
    observed: list[str] = []
    outcomes: list[str] = []
    if wide:
        left, right = structural_names(structural if "factors" in given else [])
        names = [one["name"] for one in latent] + [f"F{k + 1}" for k in range(exploratory)]
        left, right = ([name for name in side if name not in names] for side in (left, right))
        responses = _items(responses, get("items"), latent, bool(left) and not exploratory)
        listed = list(map(unquote, responses))
        outcomes = [name for name in left if name not in listed]
        observed = [name for name in listed if name in left + right] + outcomes
        responses += map(quote, outcomes)
    missing = check_choice("missing", get("missing"), "drop", "raise", "none")
    spec = Spec(
        wide=wide,
        responses=responses,
        predictors=predictors + _mixed_lm_term(get("groups"), get("re_formula"), name_of),
        family=family,
        link=link,
        item=_optional_column(get("item"), "item", name_of),
        choice_set=_optional_column(get("choice_set"), "choice_set", name_of),
        trials=_amounts(get("trials"), "trials", name_of),
        offset=_amounts(get("offset"), "offset", name_of),
        exposure=_amounts(get("exposure"), "exposure", name_of),
        scale=_optional_formula(get("scale"), "scale"),
        thresholds=_optional_formula(get("thresholds"), "thresholds"),
        residual=read_residual(get("residual"), wide),
        known_variance=_optional_column(get("known_variance"), "known_variance", name_of),
        wrappers=_wrappers(given, wide, name_of),
        truncated=_truncated(get("truncated", False)),
        latent=latent,
        exploratory=exploratory,
        exploratory_identify=_exploratory_identify(get("identify", "auto"), exploratory),
        own_effects=get("own_effects"),
        classes=_count(given["classes"], "classes") if "classes" in given else 0,
        correlated=_correlated(get("correlated", True)),
        structural=structural,
        observed=observed,
        outcomes=outcomes,
        anchors_explained=True,
        mass_points=_by_level(get("mass_points"), "mass_points", wide, _count),
        membership=_by_level(get("membership"), "membership", wide, right_side),
        by=_optional_column(get("by"), "by", name_of),
        equal=[check_choice("equal", word, *EQUAL) for word in _words(get("equal"), "equal")],
        free=_words(get("free"), "free"),
        constraints=constraint_list(get("constraints")),
        priors=read_priors(get("priors")),
        freq_weights=_weights(get("freq_weights"), "freq_weights", name_of),
        sampling_weights=_weights(get("sampling_weights"), "sampling_weights", name_of),
        bare_weights=[name for name in _WEIGHTS if not isinstance(get(name), Mapping | None)],
        weight_scaling=check_choice(
            "weight_scaling", get("weight_scaling"), "auto", None, "size", "effective"
        ),
        missing="raise" if missing == "none" else missing,
    )
    _check_responses(spec)
    _check_groups(spec)
    if spec.known_variance is not None and spec.scale is not None:
        raise ValueError(
            f"known_variance={spec.known_variance!r} gives each row's error variance, so "
            f"scale={spec.scale!r} has nothing to model. Leave one of them out."
        )
    if spec.weight_scaling == "auto":
        formulas = [spec.predictors, *(formula for _, formula in spec.sources(Role.AUXILIARY))]
        scaled = ROWS in spec.sampling_weights and (
            any(separate_bars(formula)[1] for formula in formulas)
            or any(latent["groups"] for latent in spec.latent)
        )
        return replace(spec, weight_scaling="size" if scaled else None, scaled_unasked=scaled)
    if spec.weight_scaling and ROWS not in spec.sampling_weights:
        raise ValueError(
            f"weight_scaling={spec.weight_scaling!r} scales the rows' sampling weights, and there "
            "are none. Give them with sampling_weights={None: column}."
        )
    return spec


def _words(value: Any, argument: str) -> list[str]:
    listed = value is not None and not isinstance(value, str) and hasattr(value, "__iter__")
    example = "'loadings'" if argument == "equal" else "'x3:Intercept'"
    return _texts(list(value) if listed else value, argument, example)


def _check_groups(spec: Spec) -> None:
    if spec.by is None:
        for argument in filter(vars(spec).get, ("equal", "free")):
            raise ValueError(
                f"{argument}={getattr(spec, argument)!r} says what groups share, and there are "
                "none. Name their column with by=."
            )


def _check_responses(spec: Spec) -> None:
    supports = {name: family_class(name).support for name in spec.family.values()}
    of_sets = [name for name, support in supports.items() if support is Support.ALTERNATIVES]
    if of_sets and spec.wide:
        raise ValueError(f"family={of_sets[0]!r} needs a row for each alternative. Use GLLAMM.")
    if of_sets and spec.choice_set is None:
        raise ValueError(
            f"family={of_sets[0]!r} needs choice_set, the column that groups alternatives."
        )
    if not of_sets and spec.choice_set is not None:
        raise ValueError(
            f"choice_set={spec.choice_set!r} needs family='choice' or 'ranking'. Add it."
        )
    if spec.wide or len(spec.responses) == 1:
        return
    if len(spec.responses) != 2 or set(supports.values()) != {Support.SUCCESSES}:
        raise ValueError(
            f"The formula {spec.formula!r} needs one response, or 'successes + failures' with "
            "family='binomial'. For several items use FactorModel, or melt them into one column "
            "and name them with item=."
        )
    if spec.trials:
        raise ValueError(
            f"trials cannot be given with {' + '.join(spec.responses)!r}, whose sum is the number "
            "of trials. Remove one."
        )


def _items(left: list[str], items: Any, latent: list[dict[str, Any]], optional: bool) -> list[str]:
    if items is not None:
        if left:
            raise ValueError("The items are given twice. With items=, use a formula such as '~ 1'.")
        names = _names(items, "items")
        left = [quote(name) for name in names]
    elif not left:
        lists = [one["loadings"] for one in latent if isinstance(one["loadings"], list)]
        left = [quote(name) for name in dict.fromkeys(name for own in lists for name in own)]
    if not left and not optional:
        raise ValueError("List the items on the left of the formula, or pass items=[...].")
    repeated = [name for name, count in Counter(map(unquote, left)).items() if count > 1]
    if repeated:
        raise ValueError(f"The items repeat {listing(repeated)}. List each once.")
    return left


def _names(items: Any, argument: str) -> list[str]:
    """Item labels from ``"a + b"`` or a list."""
    if isinstance(items, str):
        return [unquote(item) for item in split(items, "+")]
    if not hasattr(items, "__iter__"):
        raise ValueError(f"{argument} must list items, as in 'y1 + y2'; got {items!r}.")
    return [str(item) for item in items]


def _by_item(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return {} if value is None else {ALL: value}
    return {label_text(key): one for key, one in value.items() if one is not None}


def _families(family: Any, link: Any) -> tuple[dict[str, str], dict[str, str]]:
    named = {key: name_family(one) for key, one in (_by_item(family) or {ALL: None}).items()}
    links = {key: plain_name(one) for key, one in _by_item(link).items()}
    for key, (_, own) in named.items():
        if own is not None and links.setdefault(key, own) != own:
            raise ValueError(
                f"link={links[key]!r} disagrees with the {own} link of the statsmodels family. "
                "Give the family by name, or put the link inside it."
            )
    return {key: name for key, (name, _) in named.items()}, links


def _amounts(value: Any, argument: str, name_of: NameOf) -> dict[str, str | float]:
    amounts: dict[str, str | float] = {}
    for key, one in _by_item(value).items():
        if not isinstance(one, Real):
            amounts[key] = name_of(one, argument, argument)
            continue
        number = amounts[key] = float(one)
        if not isfinite(number):
            raise ValueError(f"{argument}={number} must be a finite number or a column.")
        if argument == "trials" and (number < 1 or not number.is_integer()):
            raise ValueError(f"trials={number:g} must be a whole number from 1 up, or a column.")
    return amounts


def _wrappers(given: Mapping[str, Any], wide: bool, name_of: NameOf) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for argument, wrapper in wrappers().items():
        if wide and argument == "truncated":  # of whole rows, which no one family describes
            continue
        for key, value in _by_item(given.get(argument)).items():
            if value is False or value is np.False_:
                continue
            sources = found.setdefault(argument, {})[key] = wrapper.read(value)
            for name, role, *_ in (one for one in wrapper.adds if one.name in sources):
                if role is Role.AUXILIARY:
                    sources[name] = right_side(sources[name], argument)
                elif role is Role.GIVEN:
                    sources[name] = _amounts(sources[name], argument, name_of)[ALL]
    return found


def _truncated(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_ | None):
        raise ValueError(f"truncated={value!r} must be True or False: only zeros are left out.")
    return bool(value)


def _optional_column(value: Any, argument: str, name_of: NameOf) -> str | None:
    return None if value is None else name_of(value, argument, argument)


def _optional_formula(value: Any, argument: str) -> str | None:
    return None if value is None else right_side(value, argument)


def _mixed_lm_term(groups: Any, re_formula: Any, name_of: NameOf) -> str:
    if groups is None:
        if re_formula is not None:
            raise ValueError(f"re_formula={re_formula!r} needs groups, the column of clusters.")
        return ""
    effects = "1" if re_formula is None else right_side(re_formula, "re_formula")
    return f" + ({effects} | {quote(name_of(groups, 'groups', 'Group'))})"


def _factors(factors: Any, identify: Any) -> tuple[list[dict[str, Any]], int]:
    if factors is None:
        return [], 0
    if not isinstance(factors, Mapping):
        if not isinstance(factors, Integral):
            raise ValueError(
                f"factors must be a number, or a dict such as {{'name': 'y1 + y2 + y3'}}; got "
                f"{factors!r}."
            )
        return [], _count(factors, "factors", least=0)
    declared = []
    for name, items in factors.items():
        rule = _identify(identify, name, list(factors))
        loadings = None if items is None else _names(items, f"factors[{name!r}]")
        if loadings is None and rule == "first":
            rule = "path"  # its first path, unless constraints set its scale
        declared.append({"name": str(name), "groups": None, "loadings": loadings, "identify": rule})
    return declared, 0


def _identify(identify: Any, name: str, names: list[str]) -> str | None:
    if isinstance(identify, Mapping):
        for key in identify:
            if key not in names:
                raise ValueError(f"identify names {key!r}; the factors are {listing(names)}.")
        identify = identify.get(name, "auto")
    return check_choice("identify", identify, "auto", "first", "variance", None)


def _exploratory_identify(identify: Any, factors: int) -> str | None:
    if factors < 2:
        return _identify(identify, "F1", ["F1"]) if factors else "auto"
    if identify not in ("auto", "variance"):
        raise ValueError(
            f"identify={identify!r} does not apply to {factors} exploratory factors, whose SDs "
            "are 1. Leave it out, or name the factors with factors={...}."
        )
    return "auto"


def _latent(latent: Any, wide: bool) -> list[dict[str, Any]]:
    declared = []
    for one in latent if isinstance(latent, list | tuple) else [] if latent is None else [latent]:
        if not isinstance(one, Latent):
            raise ValueError(f"latent must be a list of lv.Latent(name, groups); got {one!r}.")
        if one.groups is None and not wide:
            raise ValueError(f"Latent {one.name!r} needs groups, the column of its clusters.")
        loadings: Any = one.loadings
        argument = f"loadings of Latent {one.name!r}"
        if loadings is not None and not isinstance(loadings, str):
            loadings = _names(loadings, argument)
            loadings = loadings if wide else " + ".join(["0", *map(quote, loadings)])
        elif loadings is not None:
            loadings = right_side(loadings, argument)
            if wide and loadings != "1":
                loadings = [item for item in _names(loadings, argument) if item != "0"]
        groups = one.groups if isinstance(one.groups, str | None) else list(one.groups)
        own = {"groups": groups, "loadings": loadings, "shares": list(one.shares or ())}
        declared.append(vars(one) | own)
    return declared


def _correlated(correlated: Any) -> bool | list[list[str]]:
    if isinstance(correlated, list | tuple | set):
        if all(isinstance(pair, list | tuple | set) and len(pair) == 2 for pair in correlated):
            return [list(map(str, pair)) for pair in correlated]
    elif correlated in (True, False):
        return bool(correlated)
    raise ValueError(
        f"correlated={correlated!r} must be True, False or a list of pairs, such as [('a', 'b')]."
    )


def constraint_list(constraints: Any) -> list[str]:
    if isinstance(constraints, Mapping):
        return [f"{name} = {value}" for name, value in constraints.items()]
    return _texts(constraints, "constraints", "'sd[a] = sd[b]'")


def _texts(value: Any, argument: str, example: str) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"{argument} must be text such as {example}, or a list; got {text!r}.")
    return [str(text) for text in texts]


def _count(value: Any, argument: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{argument}={value!r} must be a whole number of at least {least}.")
    return int(value)


def _by_level(
    value: Any, argument: str, wide: bool, read: Callable[[Any, str], Any]
) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        if not wide:
            raise ValueError(
                f"{argument} must name the grouping on long data, as in "
                f"{argument}={{'school': {value!r}}}."
            )
        value = {None: value}
    return {ROWS if key is None else str(key): read(one, argument) for key, one in value.items()}


def _weights(value: Any, argument: str, name_of: NameOf) -> dict[str, str]:
    return _by_level(value, argument, True, lambda one, _: name_of(one, argument, argument))
