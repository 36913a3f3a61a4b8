"""What is known of the rows to predict: their clusters' responses, or given latent values."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.clusters import keep_clusters, keep_observations
from lvmodels.core.problem import Level, Member, Problem, Section, is_membership
from lvmodels.data.dataset import as_frame
from lvmodels.design.design import Design
from lvmodels.integrate.choice import posterior_of
from lvmodels.integrate.posterior import Target
from lvmodels.predict.forecasts import Forecast, forecasts
from lvmodels.predict.mediators import stand_in_of
from lvmodels.text import label_text, listing, suggestion, tidy_text

_PADDING = re.compile(r"^0+(?=\d)|(?<=\d)\.0+$")


def match_labels(known: pd.Index, wanted: pd.Index) -> Ints:
    """Each wanted label's place among the known ones, or -1.

    A file may give labels back in another form, so "007" matches 7, and a date its text.
    """
    places = np.full(len(wanted), -1)
    if known.nlevels == wanted.nlevels:
        if "date" not in (known.inferred_type, wanted.inferred_type):  # pandas warns of those
            places = known.get_indexer(wanted)
        absent = np.flatnonzero(places < 0)
        if len(absent) and not {known.dtype.kind, wanted.dtype.kind} <= set("iuf"):
            # Between two sets of text, "007" and "7" are different labels.
            by_value = [_is_text(known, k) != _is_text(wanted, k) for k in range(known.nlevels)]
            keys = _label_keys(known, by_value)
            unique = np.flatnonzero(~keys.duplicated(keep=False))
            found = keys[unique].get_indexer(_label_keys(wanted[absent], by_value))
            places[absent] = np.append(unique, -1)[found]
    return places


def _is_text(labels: pd.Index, level: int) -> bool:
    return pd.api.types.infer_dtype(labels.get_level_values(level).tolist()) == "string"


def _label_keys(labels: pd.Index, by_value: list[bool]) -> pd.Index:
    parts = []
    for level, numbers in enumerate(by_value):
        texts = (tidy_text(label_text(label)) for label in labels.get_level_values(level).tolist())
        texts = (text.removesuffix(" 00:00:00") for text in texts)
        parts.append([_PADDING.sub("", text) if numbers else text for text in texts])
    return pd.Index(list(map("\n".join, zip(*parts, strict=True))), dtype=object)


class Conditioning:
    """The units of ``rows`` matched with those of ``observed``.

    Groupings match by label. Subjects match by position if both designs hold the same frame.
    A new unit within a known cluster joins it without any response.
    """

    def __init__(self, rows: Design, observed: Design, same_frame: bool) -> None:
        problem, own = observed.problem, rows.problem
        if not problem.nested:
            self._problem, self._units = _beside(rows, observed, same_frame)
            self.informed = np.full(len(self._units), bool(problem.sections))
            return
        answered = np.zeros(problem.clusters.size + 1, dtype=bool)
        for section in problem.sections:
            if not is_membership(section):
                answered[problem.units(section, 0)] = True
        units = _match(rows, observed, 0, same_frame)
        units[~answered[units]] = -1
        needed = np.zeros(problem.clusters.size, dtype=bool)
        needed[units[units >= 0]] = True

        levels, sections = [problem.clusters], list(problem.sections)
        for depth, level in enumerate(problem.levels[1:], 1):
            parents = units[own.levels[depth].parent]
            units = _match(rows, observed, depth, same_frame)
            units[level.parent[units] != parents] = -1
            new = np.flatnonzero((units < 0) & (parents >= 0))
            units[new] = level.size + np.arange(len(new))
            levels.append(_extended(level, parents[new]))
            for section in own.sections:
                if is_membership(section) and section.level == depth and len(new):
                    sections.append(replace(keep_observations(section, new), unit=units[new]))
        problem = Problem(problem.structure, tuple(levels), tuple(sections))
        #: For each innermost unit of ``rows``, whether any response bears on it.
        self.informed = units >= 0
        if needed.any() and not needed.all():
            kept = needed[problem.ancestors(np.arange(levels[-1].size), len(levels) - 1, 0)]
            units = (np.cumsum(kept) - 1)[units]
            problem = keep_clusters(problem, needed, np.ones(needed.sum()))
            problem = replace(problem, sections=tuple(s for s in problem.sections if len(s.y)))
        self._problem, self._units = problem, units

    def averages(self, values: Floats, targets: list[Target]) -> list[Floats]:
        """For each target, (outputs, observations); NaN where no response bears on the unit."""
        informed = [self.informed[target.section.unit] for target in targets]
        moved = [
            target._replace(section=self._moved(target.section, own))
            for target, own in zip(targets, informed, strict=True)
            if own.any()
        ]
        means = iter(posterior_of(self._problem, values).expectations(moved) if moved else ())
        found = []
        for target, own in zip(targets, informed, strict=True):
            found.append(next(means) if own.all() else np.full((target.outputs, len(own)), np.nan))
            if own.any() and not own.all():
                found[-1][:, own] = next(means)
        return found

    def forecasts(self, values: Floats, sections: list[Section]) -> list[Forecast]:
        """What correlated errors change in the posterior of these sections' responses."""
        return forecasts(self._problem, values, sections, np.where(self.informed, self._units, -1))

    def answered(self, mediator: Section) -> Bools:
        """Which of these observations of a mediator are among the responses."""
        structure, units = self._problem.structure, self._units[mediator.unit]
        for section in self._problem.sections:
            if stand_in_of(section, structure) == stand_in_of(mediator, structure):
                return self.informed[mediator.unit] & np.isin(units, section.unit)
        return np.zeros(len(units), dtype=bool)

    def _moved(self, section: Section, informed: Bools) -> Section:
        if not informed.all():
            section = keep_observations(section, np.flatnonzero(informed))
        return replace(section, unit=self._units[section.unit])


def _beside(rows: Design, observed: Design, same_frame: bool) -> tuple[Problem, Ints]:
    """A crossed problem that also has the innermost units of ``rows``, and their places in it.

    They are members of the units that are known. Any other unit keeps its prior.
    """
    problem, own = observed.problem, rows.problem
    old, new = (np.arange(each.levels[-1].size) for each in (problem, own))
    last, members = len(problem.levels) - 1, {}
    subjects = last in problem.structure.dimension_levels
    places = _match(rows, observed, last, same_frame and subjects)
    added = np.flatnonzero(places < 0)
    places[added] = len(old) + np.arange(len(added))
    for level in range(last):
        known = match_labels(observed.groupings[level].labels, rows.groupings[level].labels)
        members[level] = [
            Member(
                np.append(first.unit, known[second.unit].clip(0)),
                np.append(
                    first.share * np.ones(len(old)), second.share * (known[second.unit] >= 0)
                ),
            )
            for first, second in zip(
                problem.members(old, level), own.members(new[added], level), strict=True
            )
        ]
    levels = (*problem.levels[:-1], Level(len(old) + len(added), members=members))
    return replace(problem, levels=levels), places


def _match(rows: Design, observed: Design, level: int, same_frame: bool) -> Ints:
    own, known = rows.groupings[level], observed.groupings[level]
    units = np.full(len(own.labels), -1)
    if same_frame:
        by_row = np.full(len(rows.index), -1)
        by_row[observed.used] = known.units
        np.maximum.at(units, own.units, by_row[rows.used])
    elif own.columns:
        units = match_labels(known.labels, own.labels)
    return units


def _extended(level: Level, parents: Ints) -> Level:
    frequency, sampling = (
        None if weights is None else np.append(weights, np.ones(len(parents)))
        for weights in (level.frequency, level.sampling)
    )
    holders = dict.fromkeys(level.parents, np.append(level.parent, parents))
    return Level(level.size + len(parents), holders, frequency, sampling)


class GivenValues:
    """A column for each variable; a row for all the data, for each row, or for each unit."""

    def __init__(self, latent: Any, design: Design) -> None:
        variables = design.problem.structure.plain.variables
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
        for one in (variables[number] for number in self.variables):
            if design.recipe.outline.levels[one.level][0] in design.recipe.parsed.shared:
                raise ValueError(
                    f"latent cannot set {one.name!r}, since a row has several of its values under "
                    "multiple membership. Use 'marginal', 'posterior' or 'zero'."
                )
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
