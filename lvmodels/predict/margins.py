"""Averages of predictions over rows, and how they change with a column of the data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtr

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Floats, Ints
from lvmodels.core.weights import unit_weights
from lvmodels.data.dataset import as_frame
from lvmodels.design.covariates import Input, covariate_columns
from lvmodels.display.labels import unit_text
from lvmodels.display.tables import Report, Table, interval_headings, number
from lvmodels.exceptions import warn
from lvmodels.inference.intervals import wald_intervals
from lvmodels.predict.bands import derived_errors
from lvmodels.predict.population import Population
from lvmodels.predict.readouts import Readout
from lvmodels.predict.rows import Layout, PriorRows
from lvmodels.text import label_text, listing, suggestion


class WeightedRows(NamedTuple):
    """The rows to average over, under a plain index."""

    frame: pd.DataFrame
    weights: Floats

    @classmethod
    def of(cls, results: ResultsCore, exog: Any) -> "WeightedRows":
        """The complete rows of ``exog``, or the fitted ones with their weights at every level."""
        if exog is not None:
            design = results._design_for(exog, responses=False, groups=False)
            # The design's own columns are clean, and include any that are levels of the index.
            frame = as_frame(exog).rename(columns=str).reset_index(drop=True)
            frame[design.frame.columns] = design.frame.reset_index(drop=True)
            return cls(frame.iloc[design.used].reset_index(drop=True), np.ones(len(design.used)))
        design = results._fitted_design()
        problem, weights = design.problem, np.ones(len(design.index))
        for section, source in zip(problem.sections, design.sources, strict=True):
            if section.weight is not None:
                weights[source.rows.T] = section.weight
        units = unit_weights(problem, len(problem.levels) - 1)[design.groupings[-1].units]
        return cls(
            design.frame.iloc[design.used].reset_index(drop=True), weights[design.used] * units
        )

    def column(self, name: str, argument: str) -> pd.Series:
        if name not in self.frame:
            raise ValueError(
                f"{argument} names {name!r}, which is not among the model's columns. "
                + suggestion(str(name), self.frame.columns, "columns")
            )
        return self.frame[name]

    def at(self, values: dict[str, Any] | None, argument: str) -> "WeightedRows":
        """These rows with some columns set."""
        for name in values or {}:
            self.column(name, argument)
        return self._replace(frame=self.frame.assign(**values or {}))

    def compact(self) -> "WeightedRows":
        """Equal rows as one. Only numbers and labels that predictions read should be left."""
        if not len(self.frame.columns):
            return WeightedRows(self.frame[:1], self.weights.sum(keepdims=True))
        columns = list(self.frame.columns)
        kind = self.frame.groupby(columns, sort=False, observed=True, dropna=False).ngroup()
        frame = self.frame[~kind.duplicated()].reset_index(drop=True)
        return WeightedRows(frame, np.bincount(kind, self.weights))


class Keys:
    """The columns of predictions, with those of long data's items kept apart."""

    def __init__(self, layout: Layout) -> None:
        design, self.which = layout.design, layout.which
        pairs = [(r, c) for r, columns in enumerate(layout.columns) for c in columns]
        self.responses = [design.responses[response] for response, _ in pairs]
        self.place = {(design.responses[r].label, c): n for n, (r, c) in enumerate(pairs)}
        keys = [layout.keys[column] for _, column in pairs]
        #: For each level of labels that is needed, each key's label.
        self.levels: dict[str, list[Any]] = {}
        if design.spec.wide and layout.which == "prob":
            items, categories = map(list, zip(*keys, strict=True))
            self.levels = {"item": items, "category": categories}
        elif design.spec.wide:
            self.levels["item"] = keys
        else:
            if design.spec.item:
                self.levels["item"] = [response.label for response in self.responses]
            if not layout.single:
                self.levels["category"] = keys


def weighted_sums(
    rows: PriorRows, keys: Keys, weights: Floats, counted: Floats, group: Ints, logs: bool = False
) -> tuple[Floats, Floats]:
    """Sums over each group of the frame's rows; with ``logs``, of the predictions' logarithms.

    Gives the (groups, keys, 1 + params) sums with their gradients, and the (groups, keys) sums of
    ``counted``, by which averages divide.
    """
    groups = int(group.max()) + 1
    params = int(np.isnan(rows.part.problem.structure.restrictions.fixed).sum())
    total = np.zeros((groups, len(keys.place), 1 + params))
    count = np.zeros((groups, len(keys.place)))
    for output, population in rows:
        cases = population.by_observation(np.arange(population.cases))
        matrices = []
        for place, column in enumerate(output.columns):
            own = output.rows_of(place)
            if place == 0 or output.rows.ndim > 1:
                entries = weights[own], (group[own], cases)
                matrix = sparse.csc_array(entries, shape=(groups, population.cases))
            matrices.append(matrix)
            count[:, keys.place[output.response.label, column]] += np.bincount(
                group[own], counted[own], groups
            )
        sums, jacobian = _sum_cases(population, output.readout, matrices, logs), population.jacobian
        for column, own in zip(output.columns, sums, strict=True):
            place = keys.place[output.response.label, column]
            total[:, place] += np.hstack([own[:, :1], own[:, 1:] @ jacobian])
    return total, count


def _sum_cases(population: Population, readout: Readout, weights: list[Any], logs: bool) -> Floats:
    """(outputs, groups, 1 + entries), given each output's (groups, cases) weights."""

    def block(cases: slice, value: Floats, gradient: Any) -> Floats:
        if logs:
            value, gradient = np.log(value), gradient / value[:, None]
        both = np.concatenate([value[:, None], gradient], axis=1)
        return np.array([own[:, cases] @ each.T for own, each in zip(weights, both, strict=True)])

    return np.sum(list(population.map(readout, True, block)), axis=0)


_METHODS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}
_PLACES = ("overall", "mean", "median", "zero")
_STEP = 1e-5  # of a covariate's size or spread, whichever is less
_MOST_STEPS = 12  # distinct values that are compared one by one


class MarginalEffects:
    """What ``get_margeff`` returns.

    Attributes
    ----------
    margeff, margeff_se, tvalues, pvalues : Series
        By covariate, and where they apply by group, item and category.
    """

    def __init__(self, effects: pd.Series, errors: Floats, method: str, at: str) -> None:
        self.margeff, self.margeff_se = effects, pd.Series(errors, effects.index)
        self.tvalues = self.margeff / self.margeff_se
        self.pvalues = pd.Series(2 * ndtr(-np.abs(self.tvalues.to_numpy())), effects.index)
        self._method, self._at = method, at

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Wald intervals, in columns 0 and 1."""
        limits = wald_intervals(self.margeff.to_numpy(), self.margeff_se.to_numpy(), alpha)
        return pd.DataFrame(limits, self.margeff.index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The effects and their tests, under statsmodels' headings as it spells them."""
        parts = [self.margeff, self.margeff_se, self.tvalues, self.pvalues]
        figures = np.hstack([np.transpose(parts), self.conf_int(alpha).to_numpy()])
        names = ["Std. Err.", "z", "Pr(>|z|)", "Conf. Int. Low", "Cont. Int. Hi."]
        return pd.DataFrame(figures, self.margeff.index, [_METHODS[self._method], *names])

    def summary(self, alpha: float = 0.05) -> Report:
        """`summary_frame` as a table to print or export."""
        frame = self.summary_frame(alpha)
        rows = [
            [unit_text(label), *map(number, figures, (4, 4, 3, 3, 4, 4))]
            for label, figures in zip(frame.index, frame.to_numpy().round(12), strict=True)
        ]
        for row, p in zip(rows, self.pvalues, strict=True):
            row[4] = "" if np.isnan(p) else f"{p:.3f}"
        headings = [frame.columns[0], "std err", "z", "P>|z|", *interval_headings(alpha)]
        return Report([Table(f"Marginal effects (at={self._at})", rows, headings)])

    def __repr__(self) -> str:
        return repr(self.summary())


@dataclass
class Margins:
    """The calculation; its fields are ``get_margeff``'s arguments."""

    results: ResultsCore
    at: str
    method: str
    dummy: bool
    count: bool
    which: str
    latent: Any
    by: str | None

    def __post_init__(self) -> None:
        for name, value, known in ("at", self.at, _PLACES), ("method", self.method, _METHODS):
            if value not in known:
                raise ValueError(f"{name}={value!r} is not available. Use one of {listing(known)}.")
        design = self.results._design
        self._keys = Keys(Layout(design, self.which))
        self._inputs = covariate_columns(design)
        self._inputs.pop(design.spec.item or "", None)

    def effects(self, exog: Any, atexog: dict[str, Any] | None) -> MarginalEffects:
        self._observed = observed = WeightedRows.of(self.results, exog)
        self._sample = observed.at(self._typical(observed), "at").at(atexog, "atexog")
        self._group, groups = np.zeros(len(observed.frame), dtype=int), pd.Index([""])
        if self.by is not None:
            column = observed.column(self.by, "by")
            self._group, groups = pd.factorize(column, sort=True, use_na_sentinel=False)
        self._alternative, self._sets = self._alternatives()
        found = dict(pair for name, use in self._inputs.items() for pair in self._of(name, use))
        if not found:
            raise ValueError("The model has no covariates that could have marginal effects.")

        stacked = np.array(list(found.values()))
        effect, group, key = np.indices(stacked.shape[:3]).reshape(3, -1)
        stacked = stacked.reshape(len(key), -1)
        levels = {"covariate": pd.Index(list(found))[effect]}
        if self.by is not None:
            levels[self.by] = groups[group]
        levels |= {name: pd.Index(labels)[key] for name, labels in self._keys.levels.items()}
        index = pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))
        effects = pd.Series(stacked[:, 0], index if len(levels) > 1 else list(found))
        errors = derived_errors(self.results, stacked[:, 1:])
        return MarginalEffects(effects, errors, self.method, self.at)

    def _typical(self, sample: WeightedRows) -> dict[str, float]:
        """The values of the numeric covariates that ``at`` asks for."""
        typical = {}
        for name, use in self._inputs.items() if self.at != "overall" else ():
            if use.levels is None and pd.api.types.is_numeric_dtype(sample.frame[name]):
                x = sample.frame[name].to_numpy(float)
                if self.at == "median":
                    order = np.argsort(x)
                    running = np.cumsum(sample.weights[order])
                    half = running[-1] / 2
                    middle = [
                        running.searchsorted(half, "left"),
                        running.searchsorted(half, "right"),
                    ]
                    typical[name] = x[order[middle]].mean()
                else:
                    typical[name] = np.average(x, weights=sample.weights) * (self.at == "mean")
        return typical

    def _alternatives(self) -> tuple[Ints, Ints]:
        """Each row's place in its choice set, and a row that stands for the set."""
        place, first = np.zeros(len(self._group), dtype=int), np.arange(len(self._group))
        if self.results._design.spec.choice_set:
            design = self.results._design_for(self._observed.frame, responses=False, groups=False)
            for source in design.sources:
                if source.rows.ndim > 1:
                    place[source.rows] = np.arange(source.rows.shape[1])
                    first[source.rows] = source.rows[:, :1]
        return place, first

    def _of(self, name: str, use: Input) -> Iterator[tuple[str, Floats]]:
        """Each effect's name, and its (groups, keys, 1 + params) value and gradient."""
        seen, levels = self._observed.frame[name], use.levels
        numeric = pd.api.types.is_numeric_dtype(seen) and not pd.api.types.is_bool_dtype(seen)
        if levels is None and (use.stepped or not numeric):
            levels = tuple(pd.factorize(seen, sort=True)[1])
            if len(levels) > _MOST_STEPS:
                warn(
                    f"{name!r} has no marginal effect, as it is not numeric or a term cuts it into "
                    "categories. Make those a column of the data, or compare predict()."
                )
                return
        one = np.ones(len(seen))
        if levels is not None:
            reference = self._sum(name, levels[0], one)
            for level in levels[1:]:
                yield f"{name}[T.{label_text(level)}]", self._sum(name, level, one) - reference
            return
        values, x = seen.to_numpy(float), self._sample.frame[name].to_numpy(float)
        if np.isin(values, (0, 1)).all() and self.dummy:
            yield name, self._sum(name, 1.0, one) - self._sum(name, 0.0, one)
            return
        if self.count and (values == np.rint(values)).all():
            yield name, self._sum(name, x + 1, one / 2) - self._sum(name, x - 1, one / 2)
            return
        spread = values.std() or np.abs(values).max() or 1.0
        # Small values take small steps, so that logarithms and roots stay defined.
        step = _STEP * np.where(x == 0, spread, np.clip(np.abs(x), 1e-4 * spread, spread))
        below, above = x - step, x + step
        if np.ptp(values):
            # A spline is not defined beyond the data, so differences there are one-sided.
            below = np.where(x >= values.min(), np.maximum(below, values.min()), below)
            above = np.where(x <= values.max(), np.minimum(above, values.max()), above)
        factor = (x if self.method.endswith("ex") else 1) / (above - below)
        yield name, self._sum(name, above, factor) - self._sum(name, below, factor)

    def _sum(self, name: str, value: Any, factor: Floats) -> Floats:
        """The average of ``factor`` times the predictions, with a column set to a value.

        What differs between the alternatives of a choice is changed for one of them at a time.
        """
        frame, weights = self._sample
        seen = self._observed.frame[name].to_numpy()
        turns = self._alternative * (seen != seen[self._sets]).any()
        total, count = np.zeros(1), np.zeros(1)
        for turn in range(turns.max() + 1):
            own = turns == turn
            changed = (
                value
                if own.all()
                else pd.Series(value, frame.index).where(own, frame[name].to_numpy())
            )
            rows = PriorRows(self.results, frame.assign(**{name: changed}), self.which, self.latent)
            logs, counted = self.method.startswith("ey"), weights * own
            sums = weighted_sums(rows, self._keys, counted * factor, counted, self._group, logs)
            total, count = total + sums[0], count + sums[1]
        with np.errstate(invalid="ignore"):
            return total / count[:, :, None]
