"""The rows to predict, what is read out for them, and its place in the user's table.

Every prediction takes the same steps. The rows become a design. A `PredictionTable` chooses a
readout for each of its sections. Each readout is averaged over the latent variables: over their
prior (`PriorRows`) or over a posterior (`lvmodels.predict.conditioning`). The table labels them.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.data.dataset import as_frame
from lvmodels.data.records import Response
from lvmodels.design.design import Design, covariate_columns, if_all_incomplete
from lvmodels.display.labels import crossed
from lvmodels.families import Support
from lvmodels.families.readouts import Readout
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.wald import Wald, critical_value
from lvmodels.predict.conditioning import GivenValues
from lvmodels.predict.prior import GivenPart, LatentPart, PriorAverage
from lvmodels.spec.options import check_choice
from lvmodels.text import label_text


class Output(NamedTuple):
    """One section's part of the table."""

    section: int
    response: Response
    readout: Readout
    rows: Ints  # (observations,), or (outputs, observations) for the alternatives of choice sets
    columns: list[int]  # for each output

    def rows_of(self, output: int) -> Ints:
        return self.rows if self.rows.ndim == 1 else self.rows[output]


class PredictionTable:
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
                family = design.problem.sections[number].family
                own = family.readout(which, response.scores)
                if family.support is Support.ALTERNATIVES:
                    columns = columns * own.outputs
                self.outputs.append(Output(number, response, own, source.rows.T, columns))

    def _keys(self, response: Response) -> list[Hashable]:
        wide, categories = self.design.spec.wide, response.categories or (0, 1)
        # Gaps turn whole numbers into floats.
        categories = tuple(
            int(c) if isinstance(c, float) and c.is_integer() else c for c in categories
        )
        if self.which == "prob" and response.family.support is not Support.ALTERNATIVES:
            if not response.family.categorical:
                return []
            return [(response.label, one) if wide else one for one in categories]
        if response.family.support is Support.UNORDERED:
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

    def labelled(self, found: Iterable[Floats]) -> Any:
        """`fill` as a Series or a DataFrame."""
        table = self.fill(found)
        if self.single:
            return pd.Series(table[0], self.design.index, copy=False)
        return pd.DataFrame(table.T, self.design.index, self.labels, copy=False)

    @property
    def labels(self) -> pd.Index:
        if self.design.spec.wide and self.which == "prob":
            return pd.MultiIndex.from_tuples(self.keys, names=["item", "category"])  # type: ignore[arg-type]
        return pd.Index(self.keys)

    @property
    def stacked_index(self) -> pd.Index:
        """The labels of every column of one row, then of the next."""
        if self.single:
            return self.design.index
        labels = self.labels
        if labels.nlevels == 1:
            labels = labels.rename("item" if self.design.spec.wide else "category")
        return crossed(self.design.index, labels)


class PriorRows:
    """Rows whose latent variables are averaged over the prior, at zero or at given values.

    ``design`` holds the rows, if they are at hand; ``values`` replace the estimates.
    """

    def __init__(
        self,
        estimate: Estimate,
        exog: Any,
        which: str,
        latent: Any,
        design: Design | None = None,
        values: Floats | None = None,
    ) -> None:
        values, known = estimate.values if values is None else values, None
        if isinstance(latent, str) and latent in ("marginal", "zero"):
            if latent == "zero" and estimate.design.spec.classes:
                raise ValueError(
                    "latent='zero' has no meaning for latent classes. Use 'marginal' or "
                    "'posterior', or give each class[k] the value 0 or 1 in a DataFrame."
                )
            design = design or rows_to_predict(estimate, exog, groups=False)
            part = LatentPart(design.problem, values, random=latent == "marginal")
        else:
            given, model = GivenValues(latent, estimate.design), estimate.design
            alone = exog is None and design is None and not covariate_columns(model)
            if alone and given.stands_alone(model.index, model):
                exog = pd.DataFrame(index=given.index)
            by_unit = given.by_unit(model.index if exog is None else as_frame(exog).index, model)
            design = design or rows_to_predict(estimate, exog, groups=by_unit)
            part = GivenPart(design.problem, values, given.variables)
            known = given.known(design, by_unit)
        self.table, self.part = PredictionTable(design, which), part
        self.priors = [
            PriorAverage(part, output.section, None if known is None else known[output.rows_of(0)])
            for output in self.table.outputs
        ]

    def __iter__(self) -> Iterator[tuple[Output, PriorAverage]]:
        return zip(self.table.outputs, self.priors, strict=True)

    def means(self) -> list[Floats]:
        return [prior.means(output.readout) for output, prior in self]


def rows_to_predict(estimate: Estimate, exog: Any, groups: bool) -> Design:
    """The model on ``exog``, or on every row of its own frame."""
    if exog is None:
        design = estimate.fitted_design()
        if len(design.used) == len(design.index) and not design.missing_cells:
            return design
    try:
        return estimate.design_for(exog, responses=False, groups=groups)
    except ValueError:
        if exog is None or (unusable := if_all_incomplete(estimate.design, exog)) is None:
            raise
        return unusable


def is_posterior(latent: Any) -> bool:
    return isinstance(latent, str) and latent == "posterior"


def mean_intervals(readout: Readout, means: Wald, alpha: float) -> Floats:
    """(..., 2) limits, formed on the readout's own scale: for a mean, the link's as in a GLM."""
    mean, reach = means.estimates.ravel(), (means.errors * critical_value(alpha, means.df)).ravel()
    limits = readout.limits(mean, np.outer(reach, [-1, 1]))
    # A mean that has rounded to the end of its range has no place on that scale.
    limits = np.where(np.isnan(limits) & ~np.isnan(reach[:, None]), mean[:, None], limits)
    return limits.reshape(*means.estimates.shape, 2)
