"""The latent variables that a model declares, and the links between them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from lvmodels.core.structure import Structure
from lvmodels.data.limits import check_parameters
from lvmodels.data.parsed import ParsedSpec, groups_name
from lvmodels.data.regressors import INTERCEPT, FactorColumn, Regressor, regressors
from lvmodels.data.sample import Outline, Sample
from lvmodels.design.aliasing import Screen
from lvmodels.families import Family, Support
from lvmodels.spec.formula import BarTerm
from lvmodels.text import label_text, listing, suggestion, unquote


class Mean(NamedTuple):
    """A linear predictor with its own coefficients: of an item, a category, or all rows."""

    prefix: str  # "y1", "status[2]"; empty for the one that long data's responses share
    responses: tuple[int, ...]
    auxiliary: bool = False  # it is the predictor named ``prefix`` of its one response

    @property
    def key(self) -> Hashable:
        """As in `ParameterTable`."""
        return (*self.responses, self.prefix) if self.auxiliary else self.prefix

    def name(self, *parts: str) -> str:
        return ":".join(part for part in (self.prefix, *parts) if part)


class Effect(NamedTuple):
    """A column through which a latent variable acts."""

    label: str
    means: tuple[Mean, ...]
    regressor: Regressor = INTERCEPT
    path: bool = False  # it comes from ``structural``


@dataclass
class Declared:
    """A latent variable as the arguments declare it, before it has parameters."""

    name: str
    level: int
    role: str  # as in `Design.roles`
    effects: list[Effect] = field(default_factory=list)
    block: Hashable = None  # variables of one block are correlated by default
    identify: str | None = None
    indicator: int = -1
    scale_of: int | None = None  # an earlier group's variable, whose loadings it shares


def response_prefixes(parsed: ParsedSpec, outline: Outline) -> list[list[str]]:
    """For each response, the prefixes of its means."""
    prefixes = []
    for response in outline.responses:
        name = response.label if parsed.spec.wide else unquote(parsed.spec.responses[0])
        if response.family.support is Support.UNORDERED:
            prefixes.append([f"{name}[{label_text(k)}]" for k in response.categories[1:]])
        else:
            prefixes.append([name if parsed.spec.wide else ""])
    return prefixes


def find_means(prefixes: list[list[str]]) -> list[Mean]:
    users: dict[str, list[int]] = {}
    for number, own in enumerate(prefixes):
        for prefix in own:
            users.setdefault(prefix, []).append(number)
    return [Mean(prefix, tuple(numbers)) for prefix, numbers in users.items()]


def declare(
    parsed: ParsedSpec, outline: Outline, means: list[Mean], screen: Screen
) -> list[Declared]:
    variables = _bar_variables(parsed, outline, parsed.bars, [(mean,) for mean in means], screen)
    subjects = outline.level_of(())
    listed = len(outline.responses) - len(parsed.spec.outcomes)
    indicators = [mean for mean in means if mean.responses[0] < listed]
    if parsed.spec.exploratory:
        assert subjects is not None
        effects = [Effect(mean.prefix, (mean,)) for mean in indicators]
        identify = parsed.spec.exploratory_identify
        names = parsed.exploratory_names
        variables += [Declared(name, subjects, "factor", effects, None, identify) for name in names]
    variables += [_factor(parsed, outline, means, screen, latent) for latent in parsed.latent]
    variables += _own_effects(parsed, outline, indicators)
    for (name, formula), (_, bars) in parsed.auxiliary.items():
        shared = tuple(
            Mean(name, (number,), auxiliary=True)
            for number, response in enumerate(outline.responses)
            for predictor in response.family.predictors
            if predictor.name == name and parsed.spec.source(response.label, predictor) == formula
        )
        variables += _bar_variables(parsed, outline, bars if shared else [], [shared], screen)
    for groups, count in parsed.mass_points.items():
        level = outline.level_of(groups)
        assert level is not None
        if not parsed.spec.classes and all(variable.level != level for variable in variables):
            raise ValueError("mass_points needs a factor at that level. Give one with factors=.")
        check_parameters(count, f"{count:,} classes", "Use fewer.")
        prefix = f"{groups_name(groups)}:" if groups and len(parsed.mass_points) > 1 else ""
        variables += [
            Declared(f"{prefix}class[{k + 1}]", level, "class", indicator=k) for k in range(count)
        ]
    seen = set()
    for variable in variables:
        if variable.name in seen:
            raise ValueError(
                f"Two latent variables are named {variable.name!r}. Rename one, or remove the "
                "repeated term; (0 + x | g) is a slope without an intercept."
            )
        seen.add(variable.name)
    return variables


def _bar_variables(
    parsed: ParsedSpec,
    outline: Outline,
    bars: list[BarTerm],
    sharing: list[tuple[Mean, ...]],
    screen: Screen,
) -> list[Declared]:
    """A variable for each column of each term, and each set of means that share their effects."""
    variables = []
    for bar in bars:
        term = object()  # its variables correlate with no other term's
        level, name = outline.level_of(bar.groups), groups_name(bar.groups)
        assert level is not None
        columns = regressors(bar.effects, parsed.factors)
        # Independent effects can each add a variance even where their columns are aliased.
        together = bar.correlated and parsed.spec.correlated is True
        blocks = [columns] if together else [[column] for column in columns]
        own = [
            Declared(
                label,
                level,
                "effect",
                [Effect(column.name, means, column)],
                (term, None if bar.correlated else column.name),
            )
            for means in sharing
            for block in blocks
            for label, column in screen.keep(
                [(means[0].name(name, column.name), column) for column in block],
                [number for mean in means for number in mean.responses],
                within_sets=True,
            )
        ]
        if not own:
            raise ValueError(_no_effect(f"The term ({bar.effects} | {name})", outline))
        variables += own
    return variables


def _no_effect(subject: str, outline: Outline) -> str:
    if any(response.family.support is Support.ALTERNATIVES for response in outline.responses):
        return (
            f"{subject} cancels, as it is the same for every alternative of a choice set. Use a "
            "column that varies within sets, as in (0 + price | id)."
        )
    return f"{subject} has no column that is other than zero. Give it one, or remove it."


def _factor(
    parsed: ParsedSpec, outline: Outline, means: list[Mean], screen: Screen, latent: dict[str, Any]
) -> Declared:
    name, loadings, level = latent["name"], latent["loadings"], outline.level_of(latent["groups"])
    assert level is not None
    variable = Declared(name, level, "factor", [], ("factor", level), latent["identify"])
    if loadings is None:
        return variable
    if not parsed.spec.wide:
        columns = regressors(loadings, parsed.factors)
        for mean in means:
            named = [(f"loading[{name},{mean.name(column.name)}]", column) for column in columns]
            kept = screen.keep(named, mean.responses, within_sets=True)
            variable.effects += [Effect(mean.name(c.name), (mean,), c) for _, c in kept]
        if not variable.effects:
            raise ValueError(_no_effect(f"Latent {name!r} with loadings={loadings!r}", outline))
    elif loadings == "1":
        variable.effects = [Effect("Intercept", tuple(means))]
    else:
        of_item: dict[str, list[Effect]] = {response.label: [] for response in outline.responses}
        for mean in means:
            of_item[outline.responses[mean.responses[0]].label].append(Effect(mean.prefix, (mean,)))
        for item in dict.fromkeys(loadings):
            if item not in of_item:
                raise ValueError(
                    f"The factor {name!r} lists {item!r}, which is not among the model's items. "
                    + suggestion(item, of_item, "items")
                )
            variable.effects += of_item[item]
    if shared := parsed.shared.get(latent["groups"]):
        for number, (label, own, column, _) in enumerate(variable.effects):
            parts = (*column.parts, FactorColumn(shared.length))
            variable.effects[number] = Effect(label, own, column._replace(parts=parts))
    return variable


def _own_effects(parsed: ParsedSpec, outline: Outline, means: list[Mean]) -> list[Declared]:
    role = parsed.spec.own_effects
    if role is None:
        return []
    block = role if role == "correlated" else None
    variables = [
        Declared(mean.prefix, len(outline.levels) - 1, role, [Effect(mean.prefix, (mean,))], block)
        for mean in means
        if _takes_own_effect(outline.responses[mean.responses[0]].family)
    ]
    if not variables:
        raise ValueError(
            "unique=True adds nothing to these items: a Gaussian item's sigma is already its "
            "unique SD, and a multinomial item cannot identify one. Use unique=False."
        )
    return variables


def _takes_own_effect(family: Family) -> bool:
    return not family.unwrapped.normal and family.support is not Support.UNORDERED


def number_of(name: str, variables: list[Declared], argument: str) -> int:
    numbers = {one.name: k for k, one in enumerate(variables) if one.role != "class"}
    if name not in numbers:
        raise ValueError(
            f"{argument} names {name!r}, which is not a latent variable. "
            + suggestion(name, numbers, "latent variables")
        )
    return numbers[name]


def find_paths(parsed: ParsedSpec, variables: list[Declared]) -> list[tuple[int, int]]:
    """The (target, source) of each regression of one latent variable on another."""
    stand_ins = [variable.name for variable in variables if variable.role == "observed"]
    causes = {equation.target: list(equation.sources) for equation in parsed.equations}
    for variable in (variable for variable in variables if variable.role == "factor"):
        for effect in (effect for effect in variable.effects if effect.label in stand_ins):
            causes.setdefault(effect.label, []).append(variable.name)
    paths = [
        (number_of(equation.target, variables, "structural"), number_of(s, variables, "structural"))
        for equation in parsed.equations
        if equation.target in stand_ins or equation.target not in parsed.spec.observed
        for s in equation.sources
    ]
    try:
        TopologicalSorter(causes).prepare()
    except CycleError as error:
        raise ValueError(
            f"structural has a cycle: {' -> '.join(error.args[1])}. Remove one of these paths; a "
            "variable cannot depend on itself."
        ) from None
    for target, source in paths:
        if variables[source].level > variables[target].level:
            raise ValueError(
                f"structural regresses {variables[target].name!r} on {variables[source].name!r}, "
                "which varies within its clusters. A path must come from the same level or a "
                "higher one; reverse it."
            )
    sources = {source for _, source in paths}
    for number, variable in enumerate(variables):
        if variable.role == "factor" and not variable.effects and number not in sources:
            raise ValueError(
                f"{variable.name!r} has no loadings and explains no other latent variable. Give "
                f"it loadings, or a path such as structural='other ~ {variable.name}'."
            )
    return paths


def find_correlations(
    parsed: ParsedSpec, variables: list[Declared], paths: list[tuple[int, int]], discrete: set[int]
) -> list[tuple[int, int]]:
    """The pairs, earlier variable first, whose correlation is a parameter."""
    wanted = parsed.spec.correlated
    if isinstance(wanted, list):
        return sorted({_pair(parsed, names, variables, discrete) for names in wanted})
    explained = {target for target, _ in paths}
    blocks: dict[Hashable, list[int]] = {}
    for number, variable in enumerate(variables):
        if wanted and number not in explained and variable.level not in discrete:
            blocks.setdefault(variable.block, []).append(number)
    blocks.pop(None, None)
    for block in blocks.values():
        check_parameters(
            len(block) * (len(block) - 1) // 2,
            f"Correlating {listing((variables[k].name for k in block), 3)}",
            "Use fewer latent variables, or make them independent.",
        )
    return sorted(pair for block in blocks.values() for pair in combinations(block, 2))


def _pair(
    parsed: ParsedSpec, names: list[str], variables: list[Declared], discrete: set[int]
) -> tuple[int, int]:
    first, second = sorted(number_of(name, variables, "correlated") for name in names)
    fault = None
    if first == second:
        fault = "they are the same variable"
    elif variables[first].level != variables[second].level:
        fault = "they are at different levels"
    elif variables[first].level in discrete:
        fault = "mass points have locations, not correlations"
    elif parsed.spec.exploratory > 1 and set(names) & set(parsed.exploratory_names):
        fault = "exploratory factors get their correlations from an oblique rotation"
    if fault:
        raise ValueError(f"correlated lists {listing(names)}, but {fault}. Remove that pair.")
    return first, second


def _has_one_outcome(sample: Sample, number: int) -> bool:
    """Whether an item is a single categorical answer, which shows nothing of its own variance."""
    family, trials = sample.outline.responses[number].family, sample.observed[number].trials
    if family.support is Support.SUCCESSES:
        return trials is None or trials.max() <= 1
    return family.categorical


def check_exploratory(parsed: ParsedSpec, sample: Sample) -> None:
    factors = parsed.spec.exploratory
    if factors < 2:
        return
    counts = list(map(len, response_prefixes(parsed, sample.outline)))
    counts = counts[: len(counts) - len(parsed.spec.outcomes)]
    items = sum(counts)
    # Covariances between the items, and the variances that no other parameter takes up.
    moments = items * (items - 1) // 2
    for number, response in enumerate(sample.outline.responses):
        counted = response.family.dispersion is None and not parsed.spec.own_effects
        moments += counted and not _has_one_outcome(sample, number)
    limit = max(k for k in range(1, items + 1) if k == 1 or items * k - k * (k - 1) // 2 <= moments)
    if factors > limit:
        raise ValueError(
            f"factors={factors} is more than {len(counts)} items can identify: the limit is "
            f"{limit}. Use fewer factors, or more items."
        )
    if () in parsed.mass_points:
        raise ValueError(
            f"factors={factors} cannot be rotated with mass_points. Name the factors and their "
            "items with factors={...}, or use LatentClassModel."
        )
    names = parsed.exploratory_names
    right_sides = {one.target: one[1:] for one in parsed.equations if one.target in names}
    uniform = len(right_sides) in (0, factors) and len(set(right_sides.values())) <= 1
    if not uniform or any(source in names for one in parsed.equations for source in one.sources):
        raise ValueError(
            "Rotation mixes exploratory factors, so structural must treat them all alike, as in "
            f"'{' + '.join(names)} ~ x', and they can explain no other variable."
        )


def one_trial_items(sample: Sample) -> list[str]:
    responses = sample.outline.responses
    return [one.label for number, one in enumerate(responses) if _has_one_outcome(sample, number)]


def find_cautions(structure: Structure, roles: tuple[str, ...], one_trial: list[str]) -> list[str]:
    unique = [v for v, role in zip(structure.variables, roles, strict=True) if role == "unique"]
    free = [
        structure.names[variable.sd]
        for variable in unique
        if variable.name in one_trial and np.isnan(structure.restrictions.fixed[variable.sd])
    ]
    if not free:
        return []
    return [
        f"With one trial per answer, a unique variance is not identified in practice: "
        f"{listing(free)}. Use FactorModel without unique factors, or fix these at 0."
    ]
