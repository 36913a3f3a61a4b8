"""Which parameters each entry of ``priors`` names, and whether its distribution suits them."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np

from lvmodels.core.priors import Prior, Priors
from lvmodels.core.roles import rotating
from lvmodels.core.structure import Kind, Parameter, Structure
from lvmodels.spec.priors import prior_text
from lvmodels.spec.spec import Spec
from lvmodels.text import listing, suggestion

# A prior is cut off at the ends of its parameter's range, as a normal is for an SD. With more than
# this beyond one end, it was meant for another scale.
_MOST_BEYOND = 0.75

_prior = lru_cache(maxsize=256)(Prior)


def with_priors(spec: Spec, structure: Structure) -> Structure:
    """An entry that names no free parameter is passed over: `constrain` may have fixed them."""
    keys: dict[int, str] = {}
    shared: dict[Prior, list[int]] = defaultdict(list)
    for key, plain in spec.priors.items():
        for number in _counted(structure, named(structure, key)):
            parameter = structure.parameters[number]
            if keys.setdefault(number, key) != key:
                raise ValueError(
                    f"priors gives {parameter.name} two priors, by {keys[number]!r} and {key!r}. "
                    "Remove one, or narrow the pattern."
                )
            prior = _prior(
                plain["family"],
                tuple(plain["arguments"]),
                parameter.range.value,
                parameter.kind is Kind.SD,
            )
            if prior not in shared or prior.poles:
                _check_suits(prior, parameter)
            shared[prior].append(number)
    if not shared:
        return structure
    priors = Priors(tuple((prior, np.array(numbers)) for prior, numbers in shared.items()))
    _check_rotation(structure, priors)
    return replace(structure, priors=priors)


def check_keys(spec: Spec, structure: Structure, reasons: tuple[str, ...]) -> None:
    """Refuse an entry that names no free parameter."""
    for key in spec.priors:
        numbers = named(structure, key)
        if not numbers:
            advice = suggestion(key, structure.names, "parameters")
            found = "matches no parameter" if "*" in key else "is not a parameter"
            raise ValueError(f"priors names {key!r}, which {found}. {advice}")
        if not _counted(structure, numbers):
            names = listing(structure.names[number] for number in numbers)
            raise ValueError(
                f"The prior on {key!r} has nothing to act on: {reasons[numbers[0]]} fixes {names}. "
                "Remove the prior, or free the parameter."
            )


def free_matches(spec: Spec, structure: Structure) -> dict[str, list[int]]:
    """The parameters that each entry gives a prior."""
    return {key: _counted(structure, named(structure, key)) for key in spec.priors}


def named(structure: Structure, key: str) -> list[int]:
    """Only ``*`` is special, and not even that in a name. ``@group`` may be left off."""
    if key in structure.aliases:
        return [structure.aliases[key]]
    known = list(structure.aliases.items())
    if groups := structure.groups:
        bare = groups.plain.aliases.items()
        known = [(name, int(row[number])) for row in groups.numbers for name, number in bare]
        known += [(name, number) for number, name in enumerate(structure.names)]
    pattern = re.compile(".*".join(map(re.escape, key.replace(", ", ",").split("*"))))
    return sorted({number for name, number in known if pattern.fullmatch(name.replace(", ", ","))})


def _counted(structure: Structure, numbers: list[int]) -> list[int]:
    """Those that are not fixed. Of those that constraints make equal, the first."""
    restrictions, first = structure.restrictions, dict[bytes, int]()
    for number in numbers:
        if np.isnan(restrictions.fixed[number]):
            row = np.append(restrictions.basis[number], restrictions.origin[number]) + 0.0
            first.setdefault(row.tobytes(), number)
    return list(first.values())


def _check_suits(prior: Prior, parameter: Parameter) -> None:
    subject = f"The prior {prior_text(prior.family, list(prior.arguments))} on {parameter.name}"
    low, high = parameter.range.value
    if (beyond := prior.share_beyond(low, high)) > _MOST_BEYOND:
        example = "gamma(2, scale=10)" if np.isinf(high) else f"beta(2, 2, {low:g}, {high - low:g})"
        raise ValueError(
            f"{subject} has {beyond:.0%} of its mass outside that parameter's range, {low:g} to "
            f"{high:g}. Priors are on the printed scale: use one such as stats.{example}."
        )
    # The likelihood of most dispersions vanishes at zero faster than a density can grow.
    if poles := [pole for pole in prior.poles if pole or parameter.kind is not Kind.DISPERSION]:
        raise ValueError(
            f"{subject} has an infinitely sharp peak at {poles[0]:g}, which would be a posterior "
            "mode whatever the data. Use a density with a finite height and slope, such as a "
            "gamma or beta whose shapes are at least 1."
        )


def _check_rotation(structure: Structure, priors: Priors) -> None:
    """Only a normal about zero, shared by an item's loadings, is the same in every rotation."""
    mixed, found = rotating(structure), priors.by_parameter
    for row in () if structure.exploratory is None else structure.exploratory.tolist():
        first = found.get(row[0])
        is_shared = all(found.get(number) is first for number in row)
        if first and is_shared and first.family == "norm" and not first.arguments[0]:
            mixed[row] = False
    for number in priors.numbers[mixed[priors.numbers]]:
        raise ValueError(
            f"The prior on {structure.names[number]} would change with the rotation of the "
            "exploratory factors. Give 'loading[*]' a normal about zero, such as stats.norm(0, 2), "
            "which does not; or name the factors and their items with factors={...}."
        )
