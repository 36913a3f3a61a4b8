"""The labels that tie the engine's arrays to the user's data."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Member
from lvmodels.families import Family, Support, family_named
from lvmodels.spec.arguments import wrapped
from lvmodels.spec.spec import Spec
from lvmodels.text import label_text

ZERO_WEIGHT = "zero weight"
NO_RESPONSE = "missing response"


@dataclass(frozen=True)
class Response:
    """An item of wide data, a value of ``item`` in long data, or else the one response."""

    label: str
    family: Family  # for choice sets, that of one alternative
    # The user's value for each code of y: ordinal, multinomial, and yes-or-no responses that are
    # not numbers. Otherwise empty.
    categories: tuple[Any, ...]
    column: str | None  # the frame's column; None if the response is an expression
    failures: str | None = None  # the second column of "successes + failures ~ ..."
    count_labels: tuple[Any, ...] = ()  # the user's ordered labels for 0, 1, ... successes

    def with_categories(self, categories: tuple[Any, ...]) -> "Response":
        several = self.family.support in (Support.ORDERED, Support.UNORDERED)
        family = self.family.with_categories(len(categories)) if several else self.family
        return replace(self, family=family, categories=categories)

    def to_plain(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "family": self.family.name,
            "link": self.family.link,
            "categories": list(self.categories),
            "column": self.column,
            "failures": self.failures,
            "count_labels": list(self.count_labels),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any], spec: Spec) -> "Response":
        family = wrapped(family_named(plain["family"], plain["link"]), spec, plain["label"])
        counted = tuple(plain.get("count_labels", ()))
        bare = cls(plain["label"], family, (), plain["column"], plain["failures"], counted)
        return bare.with_categories(tuple(plain["categories"]))

    @property
    def scores(self) -> Floats | None:
        """The values of ordered categories: themselves if all are numbers, or else 0, 1, ..."""
        if self.family.support is not Support.ORDERED:
            return None
        if all(isinstance(category, int | float) for category in self.categories):
            return np.array(self.categories, dtype=float)
        return np.arange(len(self.categories), dtype=float)

    @property
    def event(self) -> Any:
        """The value that a binomial or choice response counts."""
        return self.categories[-1] if self.categories else 1

    @property
    def cuts(self) -> list[str]:
        """The categories on either side of each cut, as in ``"2|3"``."""
        return [f"{below}|{above}" for below, above in pairwise(map(label_text, self.categories))]


class Source(NamedTuple):
    """Where a section's observations come from."""

    response: int  # in `Design.responses`; -1 for a membership section, which come last
    # Frame positions: (observations,), or (observations, alternatives) for choice sets. For a
    # membership section, a row of each unit.
    rows: Ints


class Grouping(NamedTuple):
    """A level's units."""

    name: str | None  # "school" or "a:b"; None where the units are subjects, rows or choice sets
    columns: tuple[str, ...]  # the frame's columns that hold the labels
    labels: pd.Index  # of each unit; sorted, or the user's index where the units are rows
    units: Ints  # the unit of each of `Design.used`; under multiple membership, its first
    members: tuple[Member, ...] = ()  # multiple membership: all of each row's, with their shares

    @property
    def sizes(self) -> Ints:
        """The rows of each unit."""
        units = [unit[np.not_equal(share, 0)] for unit, share in self.members] or [self.units]
        return np.bincount(np.concatenate(units), minlength=len(self.labels))


class Loading(NamedTuple):
    label: str  # wide: the item, or "item[category]"; long: the column of the loadings formula
    parameter: int  # -1 is the constant 1, as for lme4-style terms and an item's own effect
    response: int  # the response that loads, or -1 if it is not tied to one
    path: bool = False  # it comes from ``structural``, and is printed as a path


class Covariate(NamedTuple):
    """A structural covariate."""

    name: str
    level: int  # the outermost level of a variable that it explains
    values: Floats  # for each unit of that level
