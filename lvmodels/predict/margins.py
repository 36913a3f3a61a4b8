"""Marginal effects: how average predictions change with a column of the data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.design.design import CovariateUse
from lvmodels.display.labels import unit_text
from lvmodels.display.tables import Report, Table, interval_headings, number
from lvmodels.exceptions import warn
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.wald import Wald
from lvmodels.parallel import threads
from lvmodels.predict.covariate_grid import CovariateGrid, GridPredictions
from lvmodels.text import label_text, listing, suggestion

_METHODS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}
_PLACES = ("overall", "mean", "median", "zero")
# Differences step by this share of a covariate's size or spread, whichever is less. So that logs
# and roots stay defined, sizes count down to `_LEAST_SIZE` of the spread.
_STEP, _LEAST_SIZE = 1e-5, 1e-4
_MOST_STEPS = 12  # distinct values that are compared one by one


class MarginalEffects:
    """What ``get_margeff`` returns.

    Attributes
    ----------
    margeff, margeff_se, tvalues, pvalues : Series
        By covariate, and where they apply by group, item and category.
    """

    def __init__(self, effects: Wald, index: pd.Index, method: str, at: str) -> None:
        self.margeff, self.margeff_se, self.tvalues, self.pvalues = (
            pd.Series(figures, index, copy=True)
            for figures in (effects.estimates, effects.errors, effects.statistics, effects.pvalues)
        )
        self._effects, self._method, self._at = effects, method, at

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Wald intervals, in columns 0 and 1."""
        return pd.DataFrame(self._effects.intervals(alpha), self.margeff.index)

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
        letter = "z" if np.isinf(self._effects.df).all() else "t"
        headings = [frame.columns[0], "std err", letter, f"P>|{letter}|", *interval_headings(alpha)]
        return Report([Table(f"Marginal effects (at={self._at})", rows, headings)])

    def __repr__(self) -> str:
        return repr(self.summary())


def get_margeff(
    estimate: Estimate,
    at: str = "overall",
    method: str = "dydx",
    atexog: dict[str, Any] | None = None,
    dummy: bool = False,
    count: bool = False,
    *,
    variables: str | Sequence[str] | None = None,
    by: str | None = None,
    which: str = "mean",
    latent: Any = "marginal",
    exog: Any = None,
) -> MarginalEffects:
    """The average effect of each covariate on the population-averaged prediction.

    Effects are those of the data's columns, through every term that a column enters: ``age``
    has one effect in ``age + I(age**2) + age:sex``. A categorical column's levels are each
    compared with its reference level. In a choice model, an attribute's effect is on its own
    alternative.

    Parameters
    ----------
    at : {"overall", "mean", "median", "zero"}
        Average over the rows as they are, or first set every numeric covariate to this value.
    method : {"dydx", "eyex", "dyex", "eydx"}
        Derivatives or elasticities, as in statsmodels.
    atexog : dict, optional
        Values at which to hold some columns, by name.
    dummy : bool
        For a numeric column of zeros and ones, take the change from 0 to 1.
    count : bool
        For a column of whole numbers, take half the change from one less to one more.
    variables : str or list of str, optional
        The columns whose effects are wanted; by default all.
    by : str, optional
        Average within each value of this column.
    which, latent
        As for `predict`; ``latent`` cannot be ``"posterior"``, or differ between rows.
    exog : DataFrame, optional
        The rows to average over. By default these are the fitted rows, with their weights.

    Returns
    -------
    MarginalEffects
        With ``summary()``, ``summary_frame()``, ``margeff`` and ``margeff_se``.
    """
    for name, value, known in ("at", at, _PLACES), ("method", method, _METHODS):
        if value not in known:
            raise ValueError(f"{name}={value!r} is not available. Use one of {listing(known)}.")
    predictions = GridPredictions(estimate, which, latent, "get_margeff")
    uses = predictions.covariates
    chosen = uses if variables is None else np.ravel(variables).tolist()
    for name in chosen:
        if name not in uses:
            raise ValueError(
                f"variables names {name!r}, which is no covariate of the model. "
                + suggestion(str(name), uses, "covariates")
            )
    grid = CovariateGrid.of(estimate, exog)
    if by is not None:
        grid, groups = grid.split(by, "by")
    held = grid.at(_typical(grid, uses, at), "at").at(atexog, "atexog")
    alternatives = _alternatives(estimate, grid.frame)
    changes = _Changes(predictions, grid.frame, held, *alternatives, method, dummy, count)
    with threads():
        found = dict(pair for name in chosen for pair in changes.of(name, uses[name]))
    if not found:
        raise ValueError("The model has no covariates that could have marginal effects.")

    stacked = np.array(list(found.values()))
    effect, group, quantity = np.indices(stacked.shape[:3]).reshape(3, -1)
    levels = {"covariate": pd.Index(list(found))[effect]}
    if by is not None:
        levels[by] = groups[group]
    levels |= {name: pd.Index(labels)[quantity] for name, labels in predictions.labels.items()}
    index = pd.Index(list(found))
    if len(levels) > 1:
        index = pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))
    return MarginalEffects(predictions.wald(stacked.reshape(len(index), -1)), index, method, at)


def _typical(grid: CovariateGrid, covariates: dict[str, CovariateUse], at: str) -> dict[str, float]:
    """The values of the numeric covariates that ``at`` asks for."""
    typical = {}
    for name, use in covariates.items() if at != "overall" else ():
        if use.levels is None and pd.api.types.is_numeric_dtype(grid.frame[name]):
            x = grid.frame[name].to_numpy(float)
            if at == "median":
                order = np.argsort(x)
                running = np.cumsum(grid.weights[order])
                half = running[-1] / 2
                middle = [running.searchsorted(half, "left"), running.searchsorted(half, "right")]
                typical[name] = x[order[middle]].mean()
            else:
                typical[name] = np.average(x, weights=grid.weights) * (at == "mean")
    return typical


def _alternatives(estimate: Estimate, frame: pd.DataFrame) -> tuple[Ints, Ints]:
    """Each row's place in its choice set, and the set's first row."""
    place, first = np.zeros(len(frame), dtype=int), np.arange(len(frame))
    if estimate.design.spec.choice_set:
        for source in estimate.design_for(frame, responses=False, groups=False).sources:
            if source.rows.ndim > 1:
                place[source.rows] = np.arange(source.rows.shape[1])
                first[source.rows] = source.rows[:, :1]
    return place, first


@dataclass(frozen=True, eq=False)
class _Changes:
    """Differences between averages over ``grid``, with one column set to different values."""

    predictions: GridPredictions
    observed: pd.DataFrame  # the grid's rows before any column was held
    grid: CovariateGrid
    place_in_set: Ints
    first_of_set: Ints
    method: str
    dummy: bool
    count: bool

    def of(self, name: str, use: CovariateUse) -> Iterator[tuple[str, Floats]]:
        """Each effect's name, and its (cells, quantities, 1 + params) value and gradient."""
        seen, levels = self.observed[name], use.levels
        numeric = pd.api.types.is_numeric_dtype(seen) and not pd.api.types.is_bool_dtype(seen)
        if levels is None and (use.stepped or not numeric):
            levels = tuple(pd.factorize(seen, sort=True)[1])
            if len(levels) > _MOST_STEPS:
                warn(
                    f"{name!r} has no marginal effect, as it is not numeric or a term cuts it into "
                    "categories. Make those a column of the data, or compare predict()."
                )
                return
        if levels is not None:
            reference = self._average(name, levels[0])
            for level in levels[1:]:
                yield f"{name}[T.{label_text(level)}]", self._average(name, level) - reference
            return
        values, x = seen.to_numpy(float), self.grid.frame[name].to_numpy(float)
        if np.isin(values, (0, 1)).all() and self.dummy:
            yield name, self._average(name, 1.0) - self._average(name, 0.0)
            return
        if self.count and (values == np.rint(values)).all():
            yield name, self._average(name, x + 1, 0.5) - self._average(name, x - 1, 0.5)
            return
        spread = values.std() or np.abs(values).max() or 1.0
        step = _STEP * np.where(x == 0, spread, np.clip(np.abs(x), _LEAST_SIZE * spread, spread))
        below, above = x - step, x + step
        if np.ptp(values):
            # A spline is not defined beyond the data, so differences there are one-sided.
            below = np.where(x >= values.min(), np.maximum(below, values.min()), below)
            above = np.where(x <= values.max(), np.minimum(above, values.max()), above)
        factor = (x if self.method.endswith("ex") else 1) / (above - below)
        yield name, self._average(name, above, factor) - self._average(name, below, factor)

    def _average(self, name: str, value: Any, factor: Floats | float = 1.0) -> Floats:
        """The average of ``factor`` times the predictions, with a column set to a value.

        What differs between the alternatives of a choice is changed for one of them at a time.
        """
        frame, seen = self.grid.frame, self.observed[name].to_numpy()
        turns = self.place_in_set * (seen != seen[self.first_of_set]).any()
        parts = []
        for turn in range(turns.max() + 1):
            own, column = turns == turn, value
            if not own.all():
                column = pd.Series(value, frame.index).where(own, frame[name].to_numpy())
            grid = replace(self.grid, frame=frame.assign(**{name: column}))
            parts.append(
                self.predictions.averages(grid, own * factor, self.method.startswith("ey"))
            )
        return np.sum(parts, axis=0)
