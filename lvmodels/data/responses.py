"""Responses by their family's support: their categories, their coding and their range."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.data import columns
from lvmodels.data.columns import Coded, Column, Rows
from lvmodels.data.dataset import Dataset
from lvmodels.data.formula_factors import match_levels
from lvmodels.data.limits import MAX_CATEGORIES
from lvmodels.data.records import Response
from lvmodels.display.labels import listed
from lvmodels.exceptions import warn
from lvmodels.families import Support, Wrapper
from lvmodels.spec.spec import Spec, for_item
from lvmodels.text import label_text, listing, plain_label

_YES_OR_NO = (Support.SUCCESSES, Support.ALTERNATIVES)
# The ends, which a response may not reach, how to say so, and the remedy.
_OPEN_RANGES = {
    Support.POSITIVE: (
        0,
        np.inf,
        "be above zero",
        "Leave out those rows, or use another family. Model zeros with hurdle='1'.",
    ),
    Support.UNIT_INTERVAL: (
        0,
        1,
        "lie strictly between 0 and 1",
        "Divide percentages by 100. Fit shares of counts with family='betabinomial' and trials=. "
        "Move a rounded 0 or 1 inside by half of the rounding step.",
    ),
}
_IF_FRACTIONAL = {
    Support.SUCCESSES: "For proportions, give the count of successes and trials=.",
    Support.ALTERNATIVES: "Give the best alternative 1, and no two in a set the same rank.",
}
_HIGH_CODE = re.compile(r"[7-9]|([5-9])\1+|9+\d|8+9")


def describe(response: Response) -> str:
    """The response as messages name it."""
    if response.column in (None, response.label):
        return repr(response.label)
    return f"{response.column!r} (item {response.label!r})"


def distribution_text(response: Response, spec: Spec) -> str:
    """The response's distribution as a summary states it."""
    family, event = response.family, label_text(response.event)
    parts = [f"{family}, {family.link} link"]
    match family.support:
        case Support.ORDERED:
            parts.append(f"categories {listed(response.categories, ' < ')}")
        case Support.UNORDERED:
            parts.append(f"categories {listed(response.categories)}; the first is the base")
        case Support.ALTERNATIVES:
            parts.append(family.marking.legend(event, str(spec.choice_set)))
        case Support.SUCCESSES if response.failures:
            parts.append(f"events against the failures in {response.failures}")
        case Support.SUCCESSES if (trials := for_item(spec.trials, response.label)) not in (
            None,
            1,
        ):
            parts.append(f"events out of {trials if isinstance(trials, str) else int(trials)}")
        case Support.SUCCESSES:
            parts.append(f"the event is {event}")
    parts.append(family.dispersion_note if spec.known_variance is None else "")
    if isinstance(family, Wrapper):
        parts.append(family.describe(for_item(spec.wrappers[family.argument], response.label)))
    return ", ".join(filter(None, parts))


def with_categories(
    responses: list[Response], answers: list[Column], trials: list[Floats | None]
) -> list[Response]:
    """The responses with the categories that their answers show."""
    found = [
        _categories(response, column, counted is not None)
        for response, column, counted in zip(responses, answers, trials, strict=True)
    ]
    responses = list(map(_with_count_labels, responses, answers, trials))
    pairs = {two for r, two in zip(responses, found, strict=True) if r.family.support in _YES_OR_NO}
    for number, response in enumerate(responses):
        if len(found[number]) == 1:
            # An item that everyone passes takes the other items' pair of answers.
            fitting = [two for two in pairs if len(two) == 2 and found[number][0] in two]
            if response.family.support not in _YES_OR_NO or len(fitting) != 1:
                raise ValueError(_one_value(response, found[number][0]))
            found[number] = fitting[0]
    return [r.with_categories(own) for r, own in zip(responses, found, strict=True)]


def _with_count_labels(response: Response, column: Column, trials: Floats | None) -> Response:
    """Ordered labels count successes from 0, those that nobody chose included."""
    if trials is None or not isinstance(column, Coded):
        return response
    labels, numeric = _labels(column), columns.holds_numbers(column)
    if column.ordered and (trials == len(labels) - 1).all():
        counts = tuple(range(len(labels)))
        return response if labels == counts else replace(response, count_labels=labels)
    if not numeric and not columns.holds_numbers(used := columns.categorise(column)):
        columns.refuse_numbers_as_text(used, response.label)
        raise ValueError(
            f"The {response.family} response {describe(response)} has {len(labels)} labels, "
            f"{listing(labels)}, for {trials.max():g} trials. It must hold numbers, or a label for "
            "each count from 0, lowest first: pd.Categorical(column, categories=[...], "
            "ordered=True), with trials= one less than the number of categories."
        )
    return response


def warn_of_codes(responses: Iterable[Response], dataset: Dataset) -> None:
    """Warn of ordered answers that look like a survey's codes for "refused" or "not asked"."""
    found: dict[str, list[float]] = {}
    for response in responses:
        declared = response.column and getattr(dataset[response.column], "ordered", False)
        scores = None if declared else response.scores
        if scores is not None and (codes := _stray_codes(scores)):
            found[response.label] = codes
    if found:
        codes = sorted({code for own in found.values() for code in own})
        warn(
            f"The answers to {listing(found)} include {', '.join(map(label_text, codes))}, far "
            "from the rest, and each is fitted as a category at the end of the scale. If it stands "
            "for a missing answer, replace it with NaN; if not, make the column an ordered "
            "pd.Categorical."
        )


def _stray_codes(scores: Floats) -> list[float]:
    """Values such as -9, 9 and 99 that a gap parts from the others."""
    scores = np.sort(scores)
    if scores[0] == -scores[-1] and np.array_equal(scores, -scores[::-1]) and scores[-1] < 9:
        return []
    high = [bool(_HIGH_CODE.fullmatch(label_text(score))) for score in scores.tolist()]
    best: list[float] = []
    for start in range(int((scores < 0).sum()) + 1):
        for stop in range(len(scores), start + 1, -1):
            steps = np.diff(scores[start:stop])
            gaps = [scores[k] - scores[k - 1] for k in (start, stop) if 0 < k < len(scores)]
            # An uneven scale, such as 1, 2, 4, 8, has wide steps of its own.
            widest = steps.max() * (1 if np.ptp(steps) == 0 else 2)
            stray = [*scores[:start].tolist(), *scores[stop:].tolist()]
            # A lone 7 or 8 just past the end is more likely the top of a sparse scale.
            near = stop < len(scores) and scores[-1] < 9 and gaps[-1] < 3
            if len(stray) > len(best) and min(gaps) > widest and not near:
                best = stray
            if not high[stop - 1]:
                break
    return best


def _one_value(response: Response, value: Any) -> str:
    return (
        f"The {response.family} response {describe(response)} has only the value {value!r}. It "
        "needs at least two; leave it out."
    )


def _categories(response: Response, column: Column, has_trials: bool) -> tuple[Any, ...]:
    if response.family.support in _YES_OR_NO and response.family.marking.binary:
        return () if has_trials else _yes_and_no(response, column)
    if response.family.continuous:
        values = columns.numbers(column, response.label)
        if len(values) > 1 and values.min() == values.max():
            raise ValueError(_one_value(response, values[0].item()))
    if response.family.support not in (Support.ORDERED, Support.UNORDERED):
        return ()
    if not isinstance(column, Coded):
        column = columns.numbers(column, response.label)
    coded = columns.categorise(column)
    if len(coded.levels) > MAX_CATEGORIES:
        raise ValueError(
            f"The {response.family} response {describe(response)} has {len(coded.levels):,} "
            f"categories; the limit is {MAX_CATEGORIES}. Group them, or use another family."
        )
    columns.refuse_misspelling(coded, response.label)
    levels = _labels(coded)
    if response.family.support is Support.UNORDERED or coded.ordered:
        return levels
    if columns.holds_numbers(coded):
        return tuple(sorted(levels))
    columns.refuse_numbers_as_text(coded, response.label)
    raise ValueError(
        f"The {response.family} response {describe(response)} has text categories with no order: "
        f"{listing(levels)}. Give the order, lowest first, with "
        "pd.Categorical(column, categories=[...], ordered=True)."
    )


def _labels(column: Coded) -> tuple[Any, ...]:
    return tuple(map(plain_label, column.levels.tolist()))


def _yes_and_no(response: Response, column: Column) -> tuple[Any, ...]:
    if not isinstance(column, Coded):
        return (False, True) if column.dtype == bool else ()
    coded = column if column.declared and len(column.levels) == 2 else columns.categorise(column)
    levels = _labels(coded)
    if all(isinstance(level, bool) for level in levels):
        return (False, True)
    if columns.holds_numbers(coded):
        return levels if coded.declared and len(levels) == 2 and set(levels) != {0, 1} else ()
    columns.refuse_misspelling(coded, response.label)
    if len(levels) > 2:
        columns.refuse_numbers_as_text(coded, response.label)
        raise ValueError(
            f"The {response.family} response {describe(response)} has {len(levels)} values: "
            f"{listing(levels)}. Recode it to two, give trials= if they are ordered counts, or "
            "use family='ordinal' or 'multinomial'."
        )
    return levels


def encode(response: Response, column: Column, trials: Floats | None, rows: Rows) -> Floats:
    """The engine's ``y`` for the answers in these rows."""
    if response.categories:
        return match_levels(column, response.categories, response.label, rows).astype(float)
    labels = response.count_labels
    if labels and (isinstance(column, Coded) or not isinstance(labels[0], str)):
        column = match_levels(column, labels, response.label, rows)
    y, support = columns.numbers(column, response.label), response.family.support
    if support in _OPEN_RANGES:
        low, high, rule, remedy = _OPEN_RANGES[support]
        if y.min() <= low or y.max() >= high:
            raise ValueError(
                f"The {response.family} response {describe(response)} must {rule}, but has the "
                f"value {y.min() if y.min() <= low else y.max():g}. {remedy}"
            )
    if support is Support.NOT_NEGATIVE:
        _refuse_negative(y, f"The {response.family} response {describe(response)}")
    if not response.family.continuous:
        advice = _IF_FRACTIONAL.get(support, "For rates, give counts and exposure=.")
        check_counts(y, f"The {response.family} response {describe(response)}", advice)
    is_bounded = support in _YES_OR_NO and response.family.marking.binary
    if is_bounded and (y.max() > 1 if trials is None else (y > trials).any()):
        raise ValueError(_too_many_successes(response, y, trials))
    return y.astype(float, copy=False)


def _refuse_negative(values: Floats, subject: str) -> None:
    if values.min() < 0:
        raise ValueError(
            f"{subject} cannot be negative, but has the value {values.min():g}. If that stands "
            "for a missing value, set it to NaN."
        )


def check_counts(values: Floats, subject: str, advice: str = "") -> None:
    _refuse_negative(values, subject)
    if values.dtype.kind == "f" and (fractional := values != np.rint(values)).any():
        raise ValueError(
            f"{subject} must hold whole numbers, but has the value "
            f"{values[fractional][0].item()!r}. {advice or 'Correct or round it.'}"
        )


def _too_many_successes(response: Response, y: Floats, trials: Floats | None) -> str:
    most = np.ones(len(y)) if trials is None else trials
    worst, low = np.argmax(y - most), y.min()
    advice = "Give the number of trials with trials=, or correct the values."
    if response.family.support is Support.ALTERNATIVES:
        advice = "Mark the chosen alternative with 1 and the others with 0, or use 'ranking'."
    elif low > 0 and (y - low <= most).all():
        shift = 1 if (y - 1 <= most).all() else low
        advice = f"It runs from {low:g} to {y.max():g}; to count from 0, subtract {shift:g}."
    return (
        f"The {response.family} response {describe(response)} must lie between 0 and "
        f"{label_text(float(most[worst]))}, but has the value {y[worst]:g}. {advice}"
    )
