"""The parameters of a residual correlation, and the models that can have one or no error."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from lvmodels.core.clusters import hash_columns
from lvmodels.core.problem import Problem
from lvmodels.core.residual import Form, ResidualCorrelation
from lvmodels.core.structure import Kind
from lvmodels.core.subjects import batches, joined, normal_predictors, without_error
from lvmodels.data.groupings import label_of
from lvmodels.data.parsed import ParsedSpec
from lvmodels.data.records import Grouping, Response
from lvmodels.data.sample import Outline
from lvmodels.text import label_text, listing, suggestion

# Gives a number to a parameter of this name and kind, which may join two items or occasions.
Add = Callable[[str, Kind, list[str]], int]

_FORMS = {"ar1": Form.POWER, "cs": Form.EQUAL, "exp": Form.DECAY}
# Beyond these a fit takes many minutes: time grows as the sixth and the fourth power of the levels.
_MOST_UNSTRUCTURED, _MOST_TOEPLITZ = 50, 200
_SMALL_VALUE = "For a response with next to no error, fix it at a small value, such as 1e-4."


def residual_correlation(
    parsed: ParsedSpec, outline: Outline, add: Add, stand_ins: Sequence[str]
) -> ResidualCorrelation | None:
    spec, term, schedule = parsed.spec, parsed.residual, outline.schedule
    if spec.known_variance is not None:
        _refuse_other_families("known_variance", outline.responses)
    if spec.residual is None:
        return None
    if parsed.mass_points:
        raise ValueError("residual= needs normal latent variables. Leave out it or mass_points.")
    if term is None or schedule is None:
        labels = [response.label for response in outline.responses]
        pairs = [_item_pair(pair, outline.responses) for pair in spec.residual]
        if not (pairs := [pair for pair in pairs if labels[pair[0]] not in stand_ins]):
            return None
        _refuse_other_families("residual", outline.responses)
        return _table(labels, pairs, add)
    _refuse_other_families("residual", outline.responses)
    if term.structure in _FORMS:
        kind = Kind.DECAY if term.structure == "exp" else Kind.ERROR_CORR
        parameters = np.array([add("rho", kind, [])])
        return ResidualCorrelation(_FORMS[term.structure], parameters, largest=schedule.largest)
    most = _MOST_UNSTRUCTURED if term.structure == "us" else _MOST_TOEPLITZ
    if len(schedule.levels) > most:
        raise ValueError(
            f"{term.occasion!r} has {len(schedule.levels):,} levels, and {term.structure} takes at "
            f"most {most}. For times, use residual='exp({term.occasion} | {term.groups})'."
        )
    labels, pairs = list(map(label_text, schedule.levels)), list(combinations(schedule.used, 2))
    if term.structure == "us":
        return _table(labels, pairs, add)
    pairs.sort(key=lambda pair: pair[1] - pair[0])
    return _table(labels, pairs, add, by_lag=True)


def _table(
    labels: list[str], pairs: list[tuple[int, int]], add: Add, by_lag: bool = False
) -> ResidualCorrelation:
    names = [f"rho[{b - a}]" if by_lag else f"corr[{labels[a]},{labels[b]}]" for a, b in pairs]
    owners = {
        name: [] if by_lag else [labels[a], labels[b]]
        for name, (a, b) in zip(names, pairs, strict=True)
    }
    places = {name: place for place, name in enumerate(owners)}
    table, (first, second) = np.full((len(labels),) * 2, -1), np.array(pairs).T
    table[first, second] = table[second, first] = [places[name] for name in names]
    parameters = np.array([add(name, Kind.ERROR_CORR, own) for name, own in owners.items()])
    return ResidualCorrelation(Form.TABLE, parameters, table)


def _item_pair(pair: Sequence[str], responses: list[Response]) -> tuple[int, int]:
    labels = [response.label for response in responses]
    for item in pair:
        if item not in labels:
            raise ValueError(
                f"residual names {item!r}, which is no item. {suggestion(item, labels, 'items')}"
            )
    first, second = map(labels.index, pair)
    _refuse_other_families("residual", [responses[first], responses[second]])
    return first, second


def _refuse_other_families(argument: str, responses: list[Response]) -> None:
    for response in responses:
        if not response.family.normal:
            raise ValueError(
                f"{argument}= needs every response to be plain Gaussian, but {response.label!r} is "
                f"{response.family}. Leave it out, and model dependence with a latent "
                "variable that the responses share."
            )


def check_errors(problem: Problem, subjects: Grouping) -> None:
    """Refuse what has no joint normal density within a subject."""
    structure, zero = problem.structure, problem.structure.absent_errors
    asked = [k for k in np.flatnonzero(zero) if structure.parameters[k].printed is None]
    if not problem.sections or not (asked or structure.residual):
        return
    fixing = f"{listing([structure.names[k] for k in asked])} cannot be 0"
    if structure.mixtures or not all(section.family.normal for section in problem.sections):
        raise ValueError(
            f"{fixing}: that needs Gaussian responses and normal latent variables throughout. "
            + _SMALL_VALUE
        )
    if any(section.weight is not None for section in problem.sections):
        cause = "residual=" if structure.residual else "a sigma of 0"
        raise ValueError(
            f"Rows cannot have weights of their own with {cause}, since a subject's responses "
            "have only a joint density. Weight whole subjects, as in "
            f"freq_weights={{{subjects.name!r}: column}} or sampling_weights likewise."
        )
    if asked and (subject := _singular_subject(problem)) is not None:
        raise ValueError(
            f"{fixing}: the latent variables of {subjects.name or 'row'} "
            f"{label_of(subjects.labels, subject)} are too few to give each of its responses a "
            f"variance of its own, so their covariance would be singular. {_SMALL_VALUE}"
        )


def _singular_subject(problem: Problem) -> int | None:
    """One whose own latent variables, at generic values, do not span its exact responses."""
    structure, restrictions = problem.structure, problem.structure.restrictions
    generic = np.random.default_rng(0).uniform(0.5, 1, len(restrictions.free))
    generic[structure.of_kind(Kind.CORR)[restrictions.free]] /= 10 * len(structure.variables) + 1
    slopes = normal_predictors(problem, restrictions.origin + restrictions.basis @ generic)[0]
    if not np.isfinite(slopes).all():  # constraints rule these values out; the fit will judge
        return None
    own = np.append(False, structure.dimension_levels == len(problem.levels) - 1)
    chosen = without_error(problem)
    design, unit = slopes[chosen][:, own], joined(problem, "unit")[chosen]
    if not len(unit):
        return None
    design /= np.abs(design).max(axis=0) + 1e-300
    for batch in batches(unit, hash_columns(np.zeros(len(unit), dtype=np.uint64), *design.T)):
        patterns = design[batch.rows[:, 0]]
        rank = np.linalg.matrix_rank(patterns) if own.any() else np.zeros(len(patterns))
        if (short := rank < patterns.shape[1]).any():
            return int(batch.subjects[short.argmax(), 0])
    return None
