"""One mask of rows for everything that a model reads, and the responses observed in them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Ints
from lvmodels.data import columns
from lvmodels.data.columns import EVERY_ROW, Rows
from lvmodels.data.dataset import Dataset
from lvmodels.data.formula_factors import match_levels
from lvmodels.data.groupings import idle_choices, label_of
from lvmodels.data.limits import check_items
from lvmodels.data.memberships import without_members
from lvmodels.data.parsed import Groups, ParsedSpec, Weight
from lvmodels.data.records import NO_RESPONSE, ZERO_WEIGHT, Response
from lvmodels.families import Family, Role, Support, wrappers
from lvmodels.spec.arguments import family_of
from lvmodels.spec.spec import ALL, for_item
from lvmodels.text import label_text, suggestion, unquote


class Purpose(NamedTuple):
    """What rows are wanted for."""

    weights: list[Weight]  # those to read
    fitting: bool = True  # rows that add nothing to the likelihood are left out
    responses: bool = True
    groups: bool = True
    excluded: Bools | None = None


@dataclass(frozen=True)
class Selection:
    """Which rows are used, why the others are not, and which hold each response."""

    rows: Rows  # of the table
    used: Ints  # the same, as positions
    dropped: dict[str, Ints]
    responses: list[Response]
    observed: list[Rows]  # for each response, among the used rows
    item: Ints | None  # long data with items: the response of each used row

    def in_table(self, rows: Rows) -> Rows:
        if isinstance(rows, slice):
            return self.rows
        return rows if isinstance(self.rows, slice) else self.used[rows]


def argument_for(parsed: ParsedSpec, argument: str, response: Response) -> str | float | None:
    """A response's trials, offset or exposure. One for all items serves those that can use it."""
    value = for_item(getattr(parsed.spec, argument), response.label)
    return value if takes(response.family, argument) else None


def given_for(parsed: ParsedSpec, response: Response) -> list[str | float]:
    """The column or the number behind each of a response's given predictors."""
    given = [one for one in response.family.predictors if one.role is Role.GIVEN]
    return [parsed.spec.source(response.label, predictor) for predictor in given]


def takes(family: Family, argument: str) -> bool:
    """Whether trials, an offset, an exposure or a wrapper mean anything to a family."""
    if wrapper := wrappers().get(argument):
        return wrapper.takes(family)
    meaningful = {"trials": family.support is Support.SUCCESSES, "exposure": family.multiplicative}
    return meaningful.get(argument, True)


def select(
    parsed: ParsedSpec, dataset: Dataset, purpose: Purpose, responses: list[Response] | None = None
) -> Selection:
    """``responses`` are those of a fitted model; without them they are found from the data."""
    mask = _Mask(dataset, strict=purpose.fitting and parsed.spec.missing == "raise")
    mask.drop(purpose.excluded, "not covered by the model")
    needed = parsed.covariate_columns + ([parsed.spec.item] if parsed.spec.item else [])
    if purpose.groups:
        read = [groups for groups in groups_read(parsed, purpose) if groups not in parsed.shared]
        needed += [name for groups in read for name in groups]
    if purpose.fitting:
        needed += [weight.column for weight in purpose.weights]
    for name in dict.fromkeys(needed):
        mask.drop(mask.gaps(name), f"missing {name}")
    for shared in parsed.shared.values() if purpose.groups else ():
        lacking = without_members(dataset, shared)
        for name in (*shared.shares, *shared.columns):
            mask.gaps(name, lacking)  # raises if gaps are not to be dropped
        mask.drop(lacking, f"missing {shared.name}")
    weightless = _weightless(dataset, purpose.weights, mask.kept)
    if purpose.fitting:
        mask.drop(weightless, ZERO_WEIGHT)
        weightless = None
    choose = _select_wide if parsed.spec.wide else _select_long
    return choose(parsed, mask, purpose, responses, weightless)


def groups_read(parsed: ParsedSpec, purpose: Purpose) -> list[Groups]:
    weighted = [weight.groups for weight in purpose.weights if weight.groups]
    return list(dict.fromkeys(filter(None, [*parsed.latent_groups, parsed.subjects, *weighted])))


class _Mask:
    def __init__(self, dataset: Dataset, strict: bool) -> None:
        self.dataset, self._strict = dataset, strict
        self.kept = np.ones(len(dataset), dtype=bool)
        self.dropped: dict[str, Ints] = {}

    def gaps(self, name: str, among: Bools | None = None) -> Bools | None:
        gaps = self.dataset.gaps(name)
        if gaps is not None and among is not None:
            gaps = gaps & among
        if self._strict and gaps is not None and gaps.any():
            raise ValueError(
                f"{name!r} is missing in {np.count_nonzero(gaps):,} rows, first at index "
                f"{label_of(self.dataset.index, int(gaps.argmax()))}, and missing='raise'. Fill "
                "them in, or use missing='drop'."
            )
        return gaps

    def drop(self, rows: Bools | None, reason: str) -> None:
        if rows is not None and (positions := np.flatnonzero(rows & self.kept)).size:
            self.kept[positions] = False
            earlier = self.dropped.get(reason)
            self.dropped[reason] = positions if earlier is None else np.union1d(earlier, positions)

    def rows(self) -> Rows:
        if not self.kept.any():
            causes = ", ".join(f"{why} in {len(rows):,}" for why, rows in self.dropped.items())
            raise ValueError(
                f"None of the {len(self.kept):,} rows can be used{': ' if causes else ''}{causes}. "
                "Check the data and subset."
            )
        return np.flatnonzero(self.kept) if self.dropped else EVERY_ROW

    def selection(
        self, responses: list[Response], observed: list[Rows], item: Ints | None = None
    ) -> Selection:
        rows = self.rows()
        used = np.arange(len(self.kept)) if isinstance(rows, slice) else rows
        return Selection(rows, used, self.dropped, responses, observed, item)


def _weightless(dataset: Dataset, weights: list[Weight], kept: Bools) -> Bools | None:
    """Rows with a weight that is zero or missing."""
    weightless = None
    for argument, _, name in weights:
        rows = kept & dataset.complete([name])
        values = columns.numbers(columns.take(dataset[name], rows), name)
        if values.min(initial=0) < 0:
            raise ValueError(
                f"{argument} cannot be negative, but {name!r} has the value {values.min():g}. "
                "Correct it, or set it to NaN to leave the rows out."
            )
        positive = np.zeros(len(kept), dtype=bool)
        positive[rows] = values > 0
        weightless = _either(weightless, ~positive)
    return weightless


def _either(first: Bools | None, second: Bools | None) -> Bools | None:
    if first is None or second is None:
        return second if first is None else first
    return first | second


def _needs(
    parsed: ParsedSpec, purpose: Purpose, response: Response, number: int
) -> dict[str, bool]:
    """The columns that an observation needs, and whether each is part of its answer."""
    needs = {argument_for(parsed, argument, response): False for argument in ("offset", "exposure")}
    needs |= dict.fromkeys(given_for(parsed, response), False)
    if response.family.support is Support.ALTERNATIVES:
        needs |= dict.fromkeys(parsed.choice_set, False)
    if purpose.responses:
        sources = [parsed.responses[number]] if parsed.spec.wide else parsed.responses
        needs |= {name: True for expression in sources for name in expression.columns}
        needs[argument_for(parsed, "trials", response)] = True
        needs[parsed.spec.known_variance] = True
        needs[parsed.residual and parsed.residual.occasion] = True
    return {name: answer for name, answer in needs.items() if isinstance(name, str)}


def _select_wide(
    parsed: ParsedSpec,
    mask: _Mask,
    purpose: Purpose,
    responses: list[Response] | None,
    weightless: Bools | None,
) -> Selection:
    if responses is None:
        labels = [unquote(code) for code in parsed.spec.responses]
        _check_item_keys(parsed, labels)
        responses = [
            Response(label, family_of(parsed.spec, label), (), expression.column)
            for label, expression in zip(labels, parsed.responses, strict=True)
        ]
    absent = []
    for number, response in enumerate(responses):
        gaps = weightless
        for name in _needs(parsed, purpose, response, number):
            gaps = _either(gaps, mask.gaps(name))
        absent.append(gaps)
    if purpose.fitting and all(gaps is not None for gaps in absent):
        mask.drop(np.logical_and.reduce(np.array(absent)), NO_RESPONSE)
    rows = mask.rows()
    observed = [EVERY_ROW if gaps is None else _true_rows(~gaps[rows]) for gaps in absent]
    for response, own in zip(responses, observed, strict=True):
        if purpose.fitting and not isinstance(own, slice) and not len(own):
            raise ValueError(f"The item {response.label!r} is missing in every row. Leave it out.")
    return mask.selection(responses, observed)


def _true_rows(mask: Bools) -> Rows:
    return EVERY_ROW if mask.all() else np.flatnonzero(mask)


def _select_long(
    parsed: ParsedSpec,
    mask: _Mask,
    purpose: Purpose,
    fitted: list[Response] | None,
    unanswered: Bools | None,
) -> Selection:
    responses, item = _long_items(parsed, mask, fitted)
    users: dict[tuple[str, bool], list[int]] = {}
    for number, response in enumerate(responses):
        for need in _needs(parsed, purpose, response, number).items():
            users.setdefault(need, []).append(number)
    answer_columns = [name for expression in parsed.responses for name in expression.columns]
    for (name, is_answer), numbers in users.items():
        among = None if item is None or len(numbers) == len(responses) else np.isin(item, numbers)
        gaps = mask.gaps(name, among)
        if purpose.fitting or not is_answer:
            mask.drop(gaps, NO_RESPONSE if name in answer_columns else f"missing {name}")
        else:
            unanswered = _either(unanswered, gaps)
    for number, response in enumerate(responses):
        if response.family.support is Support.ALTERNATIVES and purpose.responses:
            own = np.ones(len(mask.kept), dtype=bool) if item is None else item == number
            available = mask.kept if unanswered is None else mask.kept & ~unanswered
            for reason, idle in idle_choices(
                parsed, mask.dataset, response, own, available
            ).items():
                if purpose.fitting:
                    mask.drop(idle, reason)
                else:
                    unanswered = _either(unanswered, idle)
    rows = mask.rows()
    answered = EVERY_ROW if unanswered is None else _true_rows(~unanswered[rows])
    if item is None:
        return mask.selection(responses, [answered])
    item = item[rows]
    if fitted is None:
        item, present = columns.compact(item, len(responses))
        responses = [responses[number] for number in present]
    observed = columns.split_rows(np.arange(len(item))[answered], item[answered], len(responses))
    return mask.selection(responses, list(observed), item)


def _long_items(
    parsed: ParsedSpec, mask: _Mask, responses: list[Response] | None
) -> tuple[list[Response], Ints | None]:
    """The responses, and each row's number among them (-1 for rows already dropped)."""
    name, item = parsed.spec.item, None
    labels = [unquote(parsed.spec.responses[0])]
    if name is not None:
        rows = mask.rows()
        coded = columns.categorise(columns.take(mask.dataset[name], rows))
        item = np.full(len(mask.kept), -1)
        if responses is None:
            check_items(len(coded.levels), name)
            columns.refuse_misspelling(coded, name)
            labels, item[rows] = [label_text(level) for level in coded.levels.tolist()], coded.codes
        else:
            item[rows] = match_levels(coded, tuple(r.label for r in responses), name, rows)
    if responses is None:
        _check_item_keys(parsed, labels)
        first, second, *_ = *(expression.column for expression in parsed.responses), None
        responses = [
            Response(label, family_of(parsed.spec, label), (), first, second) for label in labels
        ]
    return responses, item


def _check_item_keys(parsed: ParsedSpec, labels: list[str]) -> None:
    plain = ("family", "link", "trials", "offset", "exposure")
    by_item = {argument: getattr(parsed.spec, argument) for argument in plain}
    for argument, values in (by_item | parsed.spec.wrappers).items():
        for key in values:
            if key != ALL and key not in labels:
                advice = suggestion(key, labels, "items")
                if not parsed.spec.wide and parsed.spec.item is None:
                    advice = "Name the column that says which item a row holds with item=."
                raise ValueError(f"{argument} has an entry for {key!r}, which is no item. {advice}")
