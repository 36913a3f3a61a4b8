"""A design's responses, labelled alike whether the data are wide or long."""

import re
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.design.design import Design
from lvmodels.engine.fingerprints import scramble
from lvmodels.engine.problem import Section
from lvmodels.engine.weights import observation_weights
from lvmodels.spec.text import label_text

# A numeric covariate with more values than this does not name items, unless it is written C(x).
_FEW_VALUES = 12
_MOST_ITEMS = 500


class Part(NamedTuple):
    """A section of responses, as opposed to one of class probabilities."""

    number: int  # in `Problem.sections`
    section: Section
    response: int
    rows: Ints  # each observation's position in the frame


class Observations:
    """An item is a column of wide data. In long data it is a value of ``item``, or of the
    categorical covariates that tell a cluster's rows apart."""

    def __init__(self, design: Design) -> None:
        self.design, self.problem = design, design.problem
        pairs = enumerate(zip(self.problem.sections, design.sources, strict=True))
        self.parts = [
            Part(number, section, response, rows if rows.ndim == 1 else rows[:, 0])
            for number, (section, (response, rows)) in pairs
            if response >= 0
        ]

    def units(self, part: Part, level: int = 0) -> Ints:
        return self.problem.ancestors(part.section.unit, part.section.level, level)

    def weights(self, part: Part) -> Floats:
        """How much each observation counts, with the weights of every level."""
        return observation_weights(self.problem, part.section)

    def items(self, part: Part) -> Ints:
        if self.design.spec.wide:
            return np.full(len(part.rows), part.response)
        return self._long_items[0][part.rows]

    @cached_property
    def labels(self) -> list[str]:
        """The label of each item."""
        if self.design.spec.wide:
            return [response.label for response in self.design.responses]
        return self._long_items[1]

    @cached_property
    def repeats_items(self) -> bool:
        """Whether some top-level cluster has several responses to one item."""
        if self.design.spec.wide:
            return self.problem.levels[0].size < self.problem.levels[-1].size
        return _repeats(self._long_items[0][self.design.used], self.design.groupings[0].units)

    @cached_property
    def covariates(self) -> list[str]:
        """The frame's columns that the formulas' right sides use, apart from those of items."""
        naming = [] if self.design.spec.wide else self._long_items[2]
        return [name for name in self._mentioned if name not in naming]

    def hashes(self, part: Part, labelled: bool) -> Ints:
        """A hash of each observation's response, trials and, if ``labelled``, item."""
        section = part.section
        state = hash_numbers(np.ones(1) if section.trials is None else section.trials)
        if labelled:
            state = state + pd.util.hash_array(np.array(self.labels, object))[self.items(part)]
        return scramble(state + hash_numbers(section.y))

    @cached_property
    def _right_sides(self) -> str:
        spec = self.design.spec
        loadings = [] if spec.wide else [str(latent["loadings"]) for latent in spec.latent]
        texts = [spec.predictors, spec.scale, spec.thresholds, *spec.structural, *loadings]
        return " ".join(filter(None, [*texts, *spec.membership.values()]))

    @cached_property
    def _mentioned(self) -> list[str]:
        design = self.design
        taken = {name for grouping in design.groupings for name in grouping.columns}
        taken |= {response.column for response in design.responses if response.column}
        return [
            name
            for name in design.frame.columns
            if name not in taken
            and re.search(rf"(?<!\w){re.escape(str(name))}(?!\w)", self._right_sides)
        ]

    @cached_property
    def _long_items(self) -> tuple[Ints, list[str], list[str]]:
        """The item of each row of the frame, the items' labels, and the columns that name them."""
        design, clusters = self.design, self.design.groupings[0].units
        by_row = np.zeros(len(design.index), dtype=int)
        for part in self.parts:
            by_row[part.rows] = part.response
        items, naming = by_row[design.used], []
        for name, codes, values in [] if design.spec.choice_set else self._categorical():
            if not _repeats(items, clusters):
                break
            kinds, finer = np.unique(items * len(values) + codes, return_inverse=True)
            separates = _distinct(finer, clusters) > _distinct(items, clusters)
            if separates and len(kinds) <= _MOST_ITEMS:
                items = finer
                naming.append((name, codes, values))
        _, first, items = np.unique(items, return_index=True, return_inverse=True)
        labels, numbered = [], any(pd.api.types.is_numeric_dtype(one[2]) for one in naming)
        for row in first:
            response = [design.responses[by_row[design.used[row]]].label]
            texts = [label_text(values[codes[row]]) for _, codes, values in naming]
            if len(naming) > 1 or design.spec.item or numbered:
                texts = [f"{one[0]}={text}" for one, text in zip(naming, texts, strict=True)]
            labels.append(", ".join(response + texts if design.spec.item or not texts else texts))
        by_row[design.used] = items
        return by_row, labels, [str(design.spec.item), *(name for name, _, _ in naming)]

    def _categorical(self) -> list[tuple[str, Ints, pd.Index]]:
        """Each categorical covariate's name, codes and values; those with most values first."""
        found = []
        for name in self._mentioned:
            column = self.design.frame[name].iloc[self.design.used]
            codes, values = pd.factorize(column, sort=True)
            declared = re.search(rf"C\(\s*{re.escape(name)}\s*[,)]", self._right_sides)
            if len(values) <= _FEW_VALUES or declared or not pd.api.types.is_numeric_dtype(column):
                found.append((name, codes, values))
        return sorted(found, key=lambda one: -len(one[2]))


def hash_numbers(numbers: Floats) -> Ints:
    return scramble((numbers + 0.0).view(np.uint64))  # adding 0.0 makes -0.0 equal to it


def hash_rows(frame: pd.DataFrame) -> Ints:
    """A hash of the values in each row, whatever their dtypes."""
    state = np.zeros(len(frame), dtype=np.uint64)
    for _, column in frame.items():
        if pd.api.types.is_numeric_dtype(column):
            own = hash_numbers(column.to_numpy(float, na_value=np.nan))
        else:
            codes, values = pd.factorize(column, use_na_sentinel=False)
            own = pd.util.hash_array(np.array(list(map(label_text, values)), object))[codes]
        state = scramble(state + own)
    return state


def _distinct(items: Ints, clusters: Ints) -> int:
    return len(pd.unique(clusters.astype(int) * (items.max() + 1) + items))


def _repeats(items: Ints, clusters: Ints) -> bool:
    return _distinct(items, clusters) < len(items)
