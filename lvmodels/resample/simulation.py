"""Simulated data: drawn responses, written into a frame like the user's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.clusters import Copies
from lvmodels.core.coefficients import latent_map
from lvmodels.core.simulation import Draw, Simulator, fresh_seed, individuals
from lvmodels.data.dataset import Dataset
from lvmodels.data.expression import Expression
from lvmodels.data.parsed import Groups
from lvmodels.data.records import ZERO_WEIGHT, Response
from lvmodels.data.selection import Purpose, argument_for
from lvmodels.design.design import Design
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate
from lvmodels.predict.scores import each_times, explained_part, own_copies
from lvmodels.spec.options import check_rng
from lvmodels.text import plain_label, unquote


def simulate(
    estimate: Estimate, data: Any = None, *, latent: bool = False, rng: Any = None
) -> pd.DataFrame:
    """Draw new latent variables, and then responses, at the estimates.

    Parameters
    ----------
    data : DataFrame, optional
        Covariates and groups to use in place of the fitted rows. Every response is drawn.
    latent : bool
        Add the drawn values, in columns such as ``latent[F1]`` and ``latent[class]``.
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    DataFrame
        The data with new responses, which the same ``from_formula`` call can fit. Responses
        that the fit did not use are missing. A row with a frequency becomes that many rows
        with frequency 1, and the clusters that this copies are numbered afresh.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", freq_weights="count").fit()
    >>> people = res.simulate(latent=True, rng=0)
    >>> len(people), people.columns[-1]
    (263, 'latent[F1]')
    """
    design = estimate.fitted_design() if data is None else estimate.design
    return simulate_at(design, estimate.values, data, latent, rng)


def simulate_at(design: Design, values: Floats, data: Any, latent: Any, rng: Any) -> pd.DataFrame:
    """`simulate` at any values of the design's parameters."""
    check_rng(rng)
    if not isinstance(latent, bool | np.bool_):
        raise ValueError(
            f"latent must be True or False, not a {type(latent).__name__}. True adds the drawn "
            "latent values to the frame."
        )
    people = Individuals(design, data)
    draw = Simulator(people.problem, values).draw(np.random.default_rng(fresh_seed(rng)))
    frame = people.frame(draw.responses)
    if not latent:
        return frame
    drawn = pd.DataFrame(_latent_columns(people, values, draw), index=frame.index)
    return pd.concat([frame.drop(columns=drawn.columns, errors="ignore"), drawn], axis=1)


class Individuals:
    """The individuals that a design's rows stand for, and their rows in a simulated frame.

    With ``data`` they are those of its rows, which need no responses.
    """

    def __init__(self, design: Design, data: Any = None) -> None:
        self._fitted, self._plan, self._new = design.dataset, design.recipe.parsed, data is not None
        self.design = self._on_rows(design, Dataset.read(data)) if self._new else design
        self.problem, self.units, self._observations = individuals(self.design.problem)
        self._rows = Copies(self._row_counts())

    def cells(self, section: int) -> Ints:
        """The rows of the simulated frame that hold a section's observations."""
        copies, rows = self._observations[section], self.design.sources[section].rows
        number = copies.number if rows.ndim == 1 else copies.number[:, None]
        return self._rows.place(rows[copies.origin], number)

    def units_of_rows(self, level: int) -> Ints:
        """The unit of each row of the simulated frame; -1 for rows that the model leaves out."""
        units = np.full(len(self._rows.origin), -1)
        for number, section in enumerate(self.problem.sections):
            if self.design.sources[number].response >= 0:
                units[self.cells(number).T] = self.problem.units(section, level)
        return units

    def frame(self, responses: Sequence[Floats]) -> pd.DataFrame:
        """The user's frame with each section's ``y`` as its responses."""
        frame = self.design.dataset.user_frame().take(self._rows.origin)
        labels = {str(label): label for label in frame.columns}
        changed = self._new_labels() | self._counts_of_one()
        if clash := sorted(self._covariates & {*changed}):
            raise ValueError(
                f"Writing out freq_weights as individuals changes the column {clash[0]!r}, which "
                "the model also reads as a covariate. Copy it under another name for that use."
            )
        changed |= self._answers(responses)
        stale = {name for one in self._answer_expressions for name in one.columns}
        stale -= self._covariates
        frame = frame.drop(columns=[labels[name] for name in stale - {*changed} if name in labels])
        for name, column in changed.items():
            frame[labels.get(name, name)] = column.set_axis(frame.index)
        return frame

    def _on_rows(self, design: Design, table: Dataset) -> Design:
        for response in design.responses:
            for name in self._trial_columns(response):
                if name not in table:
                    raise ValueError(
                        f"The data have no column {name!r}, which gives the number of trials of "
                        f"{response.label!r}. Add it."
                    )
        counts = [w for w in self._plan.weights if w.argument == "freq_weights"]
        purpose = Purpose([w for w in counts if w.column in table], responses=False)
        return design.on_rows(table, purpose)

    def _trial_columns(self, response: Response) -> list[str]:
        if self._plan.spec.wide or len(self._plan.responses) == 1:
            given = argument_for(self._plan, "trials", response)
            return [given] if isinstance(given, str) else []
        if response.column is None or response.failures is None:
            raise ValueError(
                f"New data cannot give the number of trials in {self._plan.spec.formula!r}. Put "
                "the successes alone on the left side, and name the total with trials=."
            )
        return [response.column, response.failures]

    def _row_counts(self) -> Ints:
        design = self.design
        counts = np.ones(len(design.index), dtype=int)
        if self._plan.spec.freq_weights:
            counts[design.dropped.get(ZERO_WEIGHT, [])] = 0
        for source, copies in zip(design.sources, self._observations, strict=True):
            if source.response >= 0:
                counts[source.rows.T] = copies.counts
        return counts

    # ---- Responses

    @cached_property
    def _answer_expressions(self) -> list[Expression]:
        """Failures written as ``I(n - y)`` follow from the successes, and need no column."""
        first, *others = self._plan.responses
        if not self._plan.spec.wide and others and first.column in others[0].columns:
            return [first]
        return self._plan.responses

    @cached_property
    def _covariates(self) -> set[Any]:
        """The columns whose values the responses depend on."""
        spec = self._plan.spec
        named = [*spec.trials.values(), *spec.given_columns, spec.item]
        return {*self._plan.covariate_columns, *named}

    def _answers(self, responses: Sequence[Floats]) -> dict[str, pd.Series]:
        design, wide, size = self.design, self._plan.spec.wide, len(self._rows.origin)
        codes = np.full((len(self._plan.responses) if wide else 2, size), np.nan)
        item = np.zeros(size, dtype=int)
        for number, (source, y) in enumerate(zip(design.sources, responses, strict=True)):
            if source.response < 0:
                continue
            cells, trials = self.cells(number), self.problem.sections[number].trials
            if cells.ndim > y.ndim:
                y = y[:, None] == np.arange(cells.shape[1])
            y = np.where(self._lacks_trials(design.responses[source.response])[cells], np.nan, y)
            codes[source.response if wide else 0, cells] = y
            if not wide:
                codes[1, cells] = (1 if trials is None or y.ndim > 1 else trials) - y
                item[cells] = source.response
        answers = {}
        for number, expression in enumerate(self._answer_expressions):
            own = design.responses[number : number + 1] if wide else design.responses
            dtype = self._fitted.given_dtype(expression.column)
            name = expression.column or unquote(expression.code)
            answers[name] = _as_dtype(_decode(codes[number], item, own), dtype)
        return answers

    def _lacks_trials(self, response: Response) -> Bools:
        names = self._trial_columns(response) if self._new else []
        return ~self.design.dataset.complete(names)[self._rows.origin]

    # ---- Frequencies

    def _counts_of_one(self) -> dict[str, pd.Series]:
        table, ones = self.design.dataset, pd.Series(1, range(len(self._rows.origin)), "Int64")
        # A row that was left out for a missing count stays out, as it has no response.
        names = [name for name in self._plan.spec.freq_weights.values() if name in table]
        return {name: _as_dtype(ones, table.given_dtype(name)) for name in names}

    def _new_labels(self) -> dict[str, pd.Series]:
        """Numbers for the clusters and choice sets whose copies would share a label."""
        design, labels, outer = self.design, dict[str, Ints](), set[str]()
        parents: list[Groups] = []

        def relabel(groups: Groups, repeated: bool, units: Ints) -> None:
            # Labels such as a:b tell copies apart as soon as their parent's do.
            if repeated or not any({*parent} <= {*groups} for parent in parents):
                own = [name for name in groups if name not in outer and name in design.dataset]
                own.sort(key=lambda name: name not in self._covariates)
                labels.update(dict.fromkeys(own[-1:], units))

        for level, names in enumerate(design.recipe.outline.levels):
            if self.problem.levels[level].size > design.problem.levels[level].size:
                repeated = _repeats(design.problem.levels[level].frequency)
                for groups in names:
                    relabel(groups, repeated, self.units_of_rows(level))
            parents = [groups for groups in names if groups]
            outer.update(*names)
        if self._plan.choice_set and (self._rows.counts > 1).any():
            repeated = any(_repeats(section.frequency) for section in design.problem.sections)
            relabel(self._plan.choice_set, repeated, self._sets_of_rows())
        return {
            name: _as_dtype(pd.Series(units + 1, dtype="Int64").mask(units < 0), None)
            for name, units in labels.items()
        }

    def _sets_of_rows(self) -> Ints:
        sets = np.full(len(self._rows.origin), -1)
        for number, source in enumerate(self.design.sources):
            if source.rows.ndim == 2:
                sets[self.cells(number).T] = self.cells(number)[:, 0]
        sets[sets >= 0] = np.unique(sets[sets >= 0], return_inverse=True)[1]
        return sets


def _repeats(frequency: Floats | None) -> bool:
    return frequency is not None and bool((frequency > 1).any())


def _decode(codes: Floats, item: Ints, responses: Sequence[Response]) -> pd.Series:
    """The user's values for the engine's codes, in a dtype that can hold gaps."""
    labels = [label for response in responses for label in response.categories]
    has_text = any(isinstance(label, str) for label in labels)
    values, known = codes.astype(object if has_text else float), ~np.isnan(codes)
    for number, response in enumerate(responses):
        if response.categories:
            own = known & (item == number)
            values[own] = np.array(response.categories, dtype=values.dtype)[codes[own].astype(int)]
    if has_text:
        if len({response.categories for response in responses}) > 1:
            return pd.Series(values, dtype=object)
        first = responses[0]
        ordered = first.family.support is Support.ORDERED
        return pd.Series(pd.Categorical(values, first.categories, ordered))
    if all(response.categories and response.categories[-1] is True for response in responses):
        return pd.Series(values).astype("boolean")
    continuous = any(response.family.continuous for response in responses)
    return pd.Series(
        values if continuous or (values[known] % 1).any() else pd.array(values, "Int64")
    )


def _as_dtype(column: pd.Series, dtype: Any) -> pd.Series:
    """The values in ``dtype`` if it can hold them, and otherwise in pandas' usual one."""
    known = column.notna()
    if isinstance(dtype, pd.CategoricalDtype):
        labels = pd.Index([plain_label(label) for label in dtype.categories.tolist()], dtype=object)
        codes = labels.get_indexer(pd.Index(column.astype(object), dtype=object))
        if (codes[known] >= 0).all():
            return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
    elif dtype is not None:
        try:
            with np.errstate(all="ignore"):
                cast = column.astype(dtype)
            given, kept = (own[known].to_numpy(dtype=object) for own in (column, cast))
            if cast.notna().equals(known) and (dtype.kind == "f" or (given == kept).all()):
                return cast
        except (TypeError, ValueError):
            pass  # a gap or a fraction among integers
    if column.dtype == "Int64":
        return column.astype(np.int64 if known.all() else float)
    return column.astype(bool) if column.dtype == "boolean" and known.all() else column


def _latent_columns(people: Individuals, values: Floats, draw: Draw) -> dict[str, Floats]:
    design, structure = people.design, people.problem.structure
    maps, columns = latent_map(structure, values), {}
    for level, u in enumerate(draw.dimensions):
        shown = [
            number
            for number, variable in enumerate(structure.variables)
            if variable.level == level and design.roles[number] not in ("class", "observed")
        ]
        copies = np.array(shown, int)[own_copies(design, level, len(shown))]
        origin = people.units[level].origin
        explained = explained_part(design, level, maps.covariates[copies])[origin]
        eta = each_times(maps.total[copies[origin] if copies.ndim > 1 else copies], u) + explained
        names = [structure.plain.variables[number].name for number in shown[: eta.shape[1]]]
        own = dict(zip(names, eta.T, strict=True))
        if any(mixture.level == level for mixture in structure.mixtures):
            groups = design.groupings[level].name
            classes = u[:, structure.dimension_levels == level].argmax(axis=1) + 1
            own[f"{groups}:class" if groups else "class"] = classes
        if members := design.groupings[level].members:
            for name, of_units in own.items():
                total = np.append(sum(of_units[unit] * share for unit, share in members), np.nan)
                columns[f"latent[{name}]"] = total[people.units_of_rows(len(people.units) - 1)]
            continue
        units = people.units_of_rows(level)
        for name, of_units in own.items():
            of_rows = of_units[units] if units.min() >= 0 else np.append(of_units, np.nan)[units]
            columns[f"latent[{name}]"] = of_rows
    return columns
