"""Marginal effects: how predictions change with a column of the data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from lvmodels.arrays import Floats, Ints
from lvmodels.design.covariates import Input, covariate_columns
from lvmodels.design.notices import warn
from lvmodels.results.core import ResultsCore
from lvmodels.results.intervals import wald_intervals
from lvmodels.results.prediction.averages import Keys, WeightedRows, weighted_sums
from lvmodels.results.prediction.layout import Layout
from lvmodels.results.prediction.rows import PriorRows
from lvmodels.results.prediction.uncertainty import derived_errors
from lvmodels.results.text.labels import unit_text
from lvmodels.results.text.report import Report, Table, interval_headings, number
from lvmodels.spec.text import label_text, listing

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
