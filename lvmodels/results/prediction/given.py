"""The user's values of latent variables, matched with the rows to predict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.design.design import Design
from lvmodels.design.table import as_frame
from lvmodels.results.prediction.conditioning import match_labels
from lvmodels.spec.text import listing, suggestion


class Given:
    """A column for each variable; a row for all the data, for each row, or for each unit."""

    def __init__(self, latent: Any, design: Design) -> None:
        variables = design.problem.structure.variables
        names = [variable.name for variable in variables]
        self._frame = frame = _as_table(latent, names)
        for name in frame.columns:
            if name not in names:
                raise ValueError(
                    f"latent has a column {name!r}, which is no latent variable. "
                    + suggestion(str(name), names, "latent variables")
                )
        if frame.columns.has_duplicates or frame.empty:
            raise ValueError("latent needs one column of values for each variable that it sets.")
        try:
            self._values = frame.to_numpy(dtype=float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"latent must hold numbers: {error}.") from None
        self.variables: Ints = np.array([names.index(name) for name in frame.columns])
        self._level = max(variables[number].level for number in self.variables)
        for one in (variables[number] for number in self.variables if variables[number].sd < 0):
            # A class fixes all of its level's variables at once.
            fellows = [
                other.name
                for other in variables
                if other.level == one.level and bool(other.locations) == bool(one.locations)
            ]
            if lacking := [name for name in fellows if name not in frame.columns]:
                raise ValueError(
                    f"latent gives {one.name!r} but not {listing(lacking)}, which belong to the "
                    "same discrete level. Give them all."
                )

    def by_unit(self, index: pd.Index, design: Design) -> bool:
        """Whether the values are labelled by a grouping, for rows that have this index."""
        own, columns = self._frame.index, design.groupings[self._level].columns
        if not columns or tuple(own.names) == columns:
            return bool(columns)
        return len(own) > 1 and not self._by_row(index)

    def stands_alone(self, index: pd.Index, design: Design) -> bool:
        """Whether the values name no rows or units of this index, as a grid of them does."""
        own, columns = self._frame.index, design.groupings[self._level].columns
        return not columns and len(own) > 1 and not own.equals(index) and design.spec.wide

    @property
    def index(self) -> pd.Index:
        return self._frame.index

    def known(self, design: Design, by_unit: bool) -> Floats:
        """(rows of the frame, known values): the given ones, then the structural covariates."""
        own, index = self._frame.index, design.index
        if by_unit:
            grouping, places = design.groupings[self._level], np.full(len(index), -1)
            if not own.is_unique:
                raise ValueError(f"latent has several rows for one {grouping.name}. Give one each.")
            units = match_labels(own, grouping.labels)
            _refuse_unmatched(units, grouping.labels, f"{grouping.name}")
            places[design.used] = units[grouping.units]
        elif len(own) == 1:
            places = np.zeros(len(index), dtype=int)
        elif own.is_unique and not own.equals(index) and index.isin(own).all():
            places = own.get_indexer(index)
        elif self._by_row(index):
            places = np.arange(len(index))
        else:
            places = own.get_indexer(index) if own.is_unique else np.full(len(index), -1)
            _refuse_unmatched(places[design.used], index[design.used], "the rows")
        covariates = np.zeros((len(index), len(design.covariates)))
        for column, covariate in zip(covariates.T, design.covariates, strict=True):
            column[design.used] = covariate.values[design.groupings[covariate.level].units]
        return np.hstack([self._values[places], covariates])

    def _by_row(self, index: pd.Index) -> bool:
        own = self._frame.index
        return len(own) == len(index) and (
            own.equals(pd.RangeIndex(len(own))) or own.equals(index) or bool(index.isin(own).all())
        )


def _as_table(latent: Any, names: list[str]) -> pd.DataFrame:
    if isinstance(latent, pd.Series):
        latent = latent.to_frame() if latent.name in names else latent.to_dict()
    if isinstance(latent, Mapping):
        latent = as_frame(dict(latent))
    if not isinstance(latent, pd.DataFrame):
        raise ValueError(
            f"latent={latent!r:.40} is not known. Use 'marginal', 'posterior', 'zero', or a "
            "DataFrame with a column of values for each latent variable."
        )
    return latent


def _refuse_unmatched(places: Ints, labels: pd.Index, what: str) -> None:
    if (places < 0).any():
        raise ValueError(
            f"latent has no values for {what} {listing(labels[places < 0])}. Give it one row, a "
            "row for each row of the data, or the labels that latent_scores() uses."
        )
