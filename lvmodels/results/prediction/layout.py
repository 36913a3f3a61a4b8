"""Where each section's outputs go in a table with a row for each row of the data."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.design.design import Design
from lvmodels.design.records import Response
from lvmodels.engine.prediction.readouts import Readout, readout
from lvmodels.spec.options import check_choice
from lvmodels.spec.text import label_text

_CATEGORICAL = ("binomial", "ordinal", "multinomial", "choice")


class Output(NamedTuple):
    """One section's part of the table."""

    section: int
    response: Response
    readout: Readout
    rows: Ints  # (observations,), or (outputs, observations) for the alternatives of choice sets
    columns: list[int]  # for each output

    def rows_of(self, output: int) -> Ints:
        return self.rows if self.rows.ndim == 1 else self.rows[output]


class Layout:
    """The columns depend on the model alone, so that any rows give the same ones."""

    def __init__(self, design: Design, which: str) -> None:
        check_choice("which", which, "mean", "linear", "prob")
        self.design, self.which = design, which
        keys = [self._keys(response) for response in design.responses]
        if not any(keys):
            raise ValueError(
                f"which='prob' needs a categorical response, but {design.responses[0].label!r} is "
                f"{design.responses[0].family}. Use which='mean'."
            )
        self.keys = list(dict.fromkeys(key for own in keys for key in own))
        places = {key: place for place, key in enumerate(self.keys)}
        #: For each response, its columns.
        self.columns = [[places[key] for key in own] for own in keys]
        self.single = not design.spec.wide and self.keys == [which]
        self.outputs = []
        for number, source in enumerate(design.sources):
            if source.response >= 0 and (columns := self.columns[source.response]):
                response = design.responses[source.response]
                scores = category_scores(response) if response.family == "ordinal" else None
                own = readout(design.problem.sections[number].family, which, scores)
                columns = columns * own.outputs if response.family == "choice" else columns
                self.outputs.append(Output(number, response, own, source.rows.T, columns))

    def _keys(self, response: Response) -> list[Hashable]:
        wide, categories = self.design.spec.wide, response.categories or (0, 1)
        # Gaps turn whole numbers into floats.
        categories = tuple(
            int(c) if isinstance(c, float) and c.is_integer() else c for c in categories
        )
        if self.which == "prob" and response.family not in _CATEGORICAL:
            return []
        if self.which == "prob" and response.family != "choice":
            return [(response.label, one) if wide else one for one in categories]
        if response.family == "multinomial":
            categories = categories[1:] if self.which == "linear" else categories
            return [f"{response.label}[{label_text(one)}]" if wide else one for one in categories]
        return [response.label if wide else self.which]

    def fill(self, found: Iterable[Floats]) -> Floats:
        """(columns, rows) from each output's (outputs, observations); NaN where there is none."""
        table = np.full((len(self.keys), len(self.design.index)), np.nan)
        for output, values in zip(self.outputs, found, strict=True):
            for number, (column, own) in enumerate(zip(output.columns, values, strict=True)):
                table[column, output.rows_of(number)] = own
        return table

    def labelled(self, table: Floats) -> Any:
        if self.single:
            return pd.Series(table[0], self.design.index, copy=False)
        return pd.DataFrame(table.T, self.design.index, self.labels, copy=False)

    @property
    def labels(self) -> pd.Index:
        if self.design.spec.wide and self.which == "prob":
            return pd.MultiIndex.from_tuples(self.keys, names=["item", "category"])  # type: ignore[arg-type]
        return pd.Index(self.keys)


def category_scores(response: Response) -> Floats:
    """An ordinal response's own values if they are numbers, and otherwise 0, 1, 2 and so on."""
    if all(isinstance(category, int | float) for category in response.categories):
        return np.array(response.categories, dtype=float)
    return np.arange(len(response.categories), dtype=float)
