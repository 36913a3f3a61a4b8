"""Predicted curves with bands."""

from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.data.records import Response
from lvmodels.design.design import CovariateUse
from lvmodels.display.figures import add_legend, panels
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate
from lvmodels.parallel import threads
from lvmodels.predict.covariate_grid import CovariateGrid, GridPredictions
from lvmodels.predict.observed import Exposure, nearest, observed_points
from lvmodels.predict.rows import mean_intervals
from lvmodels.text import label_text, listing, suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_POINTS, MOST_CURVES, MOST_PANELS = 41, 10, 24
# A numeric covariate with no more values than these is shown as categories.
_FEW_POINTS, _FEW_CURVES = 2, 6
# Other covariates are averaged over no more than this many of their combinations.
_MOST_ROWS = 2000
_MOST_LETTERS = 45  # along an axis, gaps included, before its labels are turned or thinned


def plot_prediction(
    estimate: Estimate,
    x: str | None = None,
    by: str | None = None,
    *,
    at: dict[str, Any] | None = None,
    which: str = "mean",
    latent: Any = "marginal",
    items: Any = None,
    exog: Any = None,
    observed: bool | str = False,
    alpha: float = 0.05,
    ax: "Axes | None" = None,
) -> "Figure":
    """Predicted curves with pointwise confidence bands.

    Parameters
    ----------
    x : str, optional
        The covariate along the axis; by default the first continuous one. Categories get
        points with bars.
    by : str, optional
        A covariate with a curve for each level, or for each quartile if it is continuous.
    at : dict, optional
        Values at which to hold other columns. The rest are averaged over the rows.
    which, latent, exog
        As for `get_margeff`.
    items : str or list, optional
        By default each item gets a panel; with ``ax``, the first is drawn.
    observed : bool or "rows"
        True adds the fitted responses' means, as rings, at each value of ``x`` or in ten bins.
        ``"rows"`` adds each response as a dot. Counts are brought to the curves' exposure.
        Only the rows of any category in ``at`` are shown.
    alpha : float
    ax : matplotlib Axes, optional
    """
    predictions = GridPredictions(estimate, which, latent, "plot_prediction")
    grid, spec = CovariateGrid.of(estimate, exog).at(at, "at"), estimate.design.spec
    if spec.choice_set:
        raise ValueError(
            "A choice's probability depends on every alternative in its set, so it has no one "
            "curve. Build the sets to compare and use get_prediction()."
        )
    if not np.isscalar(observed) or observed not in (False, True, "rows"):
        raise ValueError("observed= must be False, True or 'rows'. It shows the fitted rows.")
    if observed and which == "linear" and not all(r.family.normal for r in predictions.responses):
        raise ValueError("Responses are not on the scale of which='linear'. Use which='mean'.")
    covariates, by = predictions.covariates, None if by == spec.item else by
    x = _along(grid.frame, covariates, x, by)
    points, discrete = _values(grid.frame[x], covariates[x], _FEW_POINTS)
    if not discrete:
        points = list(np.linspace(grid.frame[x].min(), grid.frame[x].max(), _POINTS))
    groups, by_category = (
        _values(grid.frame[by], covariates[by], _FEW_CURVES) if by else ([0], True)
    )
    if len(groups) > MOST_CURVES:
        raise ValueError(
            f"by={by!r} has {len(groups)} levels, and the limit is {MOST_CURVES} curves. "
            "Use get_prediction() to draw your own."
        )

    exposures = [Exposure.of(estimate.design, one, grid) for one in predictions.responses]
    exposures = [None if one and one.column in (x, by) else one for one in exposures]
    dots = []
    if observed:
        rows = CovariateGrid.of(estimate, None)
        rows = replace(rows, cell=nearest(rows.frame[by], groups, by_category)) if by else rows
        place = nearest(rows.frame[x], points, True) if discrete else rows.frame[x].to_numpy(float)
        shown = np.ones(len(place), dtype=bool)
        for name, value in (at or {}).items():
            if name in covariates and covariates[name].levels and name not in (x, by):
                shown &= rows.frame[name].isin([value]).to_numpy()
        dots = [
            observed_points(
                rows, np.where(shown, responses, np.nan), place, exposure, means=observed != "rows"
            )
            for responses, exposure in zip(predictions.observed(), exposures, strict=True)
        ]

    others = {*covariates, spec.item, *spec.given_columns} - {x, by}
    grid = grid.condensed([name for name in grid.frame.columns if name in others], _MOST_ROWS)
    grid = (grid if by is None else grid.crossed(by, groups)).crossed(x, points)
    with threads():
        averages = predictions.averages(grid)
    curves = []
    for number, response in enumerate(predictions.responses):
        means = predictions.wald(averages[:, number])
        limits = mean_intervals(response.family.readout(which, response.scores), means, alpha)
        curves.append(np.column_stack([means.estimates, limits]).reshape(len(groups), -1, 3))
    along = x, points, discrete, by, groups
    drawing = _Curves(predictions, np.array(curves), *along, exposures, dots, observed != "rows")
    return drawing.draw(items, ax)


def _along(
    frame: pd.DataFrame, covariates: dict[str, CovariateUse], x: str | None, by: str | None
) -> str:
    """The covariate along the axis."""
    if not covariates:
        raise ValueError(
            "The model has no covariate to draw predictions along. For curves along a factor, "
            "use plot_items()."
        )
    if x is None:
        numeric = (name for name, use in covariates.items() if use.levels is None and name != by)
        first = next(iter(covariates))
        x = max(numeric, key=lambda name: frame[name].nunique() > _FEW_POINTS, default=first)
    for argument, name in ("x", x), ("by", by):
        if name is not None and name not in covariates:
            raise ValueError(
                f"{argument}={name!r} is no covariate of the model. "
                + suggestion(str(name), covariates, "covariates")
            )
    if by == x:
        raise ValueError(f"x and by both name {x!r}. Give different covariates.")
    return x


def _values(column: pd.Series, use: CovariateUse, few: int) -> tuple[list[Any], bool]:
    """All of a column's values if they are categories or few, else its quartiles; and which."""
    values = list(use.levels or pd.factorize(column, sort=True)[1])
    numeric = pd.api.types.is_numeric_dtype(column)
    if use.levels or not numeric or len(values) <= few:
        return sorted(values) if numeric else values, True
    return list(np.unique(np.quantile(column, [0.25, 0.5, 0.75], method="nearest"))), False


@dataclass(frozen=True, eq=False)
class _Curves:
    predictions: GridPredictions
    means: Floats  # (quantities, groups, points, 3): each followed by its limits
    x: str
    points: list[Any]
    discrete: bool
    by: str | None
    groups: list[Any]
    exposures: list[Exposure | None]  # of each quantity
    observed: list[pd.DataFrame]  # its `observed_points`, if they are shown
    as_means: bool

    def draw(self, items: Any, ax: "Axes | None") -> "Figure":
        """A panel for each item, and for each of its categories too if there are groups."""
        labels = [response.label for response in self.predictions.responses]
        wanted = (
            dict.fromkeys(labels) if items is None else [items] if np.ndim(items) == 0 else items
        )
        by_panel: dict[str, list[int]] = {}
        for item in map(label_text, wanted):
            if item not in labels:
                raise ValueError(f"items names {item!r}. " + suggestion(item, labels, "items"))
            for key in (key for key, label in enumerate(labels) if label == item):
                apart = self.by is not None and labels.count(item) > 1
                title = f"{item}: {self._category(key)}" if apart else item
                by_panel.setdefault(title, []).append(key)
        if len(by_panel) > MOST_PANELS:
            raise ValueError(
                f"The plot would have {len(by_panel)} panels ({listing(by_panel, 3)}), and the "
                f"limit is {MOST_PANELS}. Choose some with items=."
            )
        alone = len(by_panel) == 1 or ax is not None
        figure, axes = panels(
            ax, len(by_panel), (6, 4) if alone else (3.6, 3), 2 if len(by_panel) == 4 else 3
        )
        for panel, (title, keys) in zip(axes, by_panel.items(), strict=False):
            legend: str | None
            if len(keys) > 1:
                curves, names, legend = self.means[keys, 0], list(map(self._category, keys)), title
            else:
                names = [f"{g:.4g}" if isinstance(g, float) else str(g) for g in self.groups]
                curves, legend = self.means[keys[0]], self.by if panel is axes[-1] else None
            lines = draw_curves(panel, curves, self.x, self.points, names, legend, self.discrete)
            if self.observed:
                self._draw_observed(panel, lines, keys)
            which, response = self.predictions.which, self.predictions.responses[keys[0]]
            text, exposure = quantity_text(which, response, title), self.exposures[keys[0]]
            panel.set_ylabel(f"{text}, at {exposure}" if exposure else text, parse_math=False)
        return figure

    def _draw_observed(self, ax: "Axes", lines: list["Line2D"], keys: list[int]) -> None:
        for line, (key, group) in zip(lines, product(keys, range(len(self.groups))), strict=True):
            dots, colour = self.observed[key], line.get_color()
            own = dots[dots.index == group]
            dodge = np.asarray(line.get_xdata())[0] if self.discrete else 0
            if self.as_means:
                ax.scatter(own.place + dodge, own.value, 60, edgecolors=colour, facecolors="none")
            else:
                ax.scatter(own.place + dodge, own.value, 9, color=colour, alpha=0.3, linewidths=0)

    def _category(self, key: int) -> str:
        labels = self.predictions.labels
        return label_text(labels.get("category", labels.get("item", []))[key])


def quantity_text(which: str, response: Response, name: str) -> str:
    if which == "linear" and not response.family.normal:
        return f"linear predictor of {name}"
    if which == "mean" and response.family.support is Support.SUCCESSES:
        return f"probability of {name}" + f" = {response.event}" * bool(response.categories)
    unordered = response.family.support in (Support.UNORDERED, Support.ALTERNATIVES)
    return f"{'probability' if which == 'prob' or unordered else 'mean'} of {name}"


def draw_curves(
    ax: "Axes",
    curves: Floats,
    x: str,
    points: list[Any],
    names: list[str],
    legend: str | None,
    discrete: bool,
) -> list["Line2D"]:
    """(curves, points, 3) means with their limits, as bands or as points with bars."""
    handles, labels = [], list(map(label_text, points))
    numeric = pd.to_numeric(pd.Series(labels), errors="coerce").notna().all()
    # Numbers such as visits have an order, so a line leads the eye along each curve.
    style = "o-" if numeric and len(points) > _FEW_POINTS else "o"
    for number, (mean, lower, upper) in enumerate(curves.swapaxes(1, 2)):
        if discrete:
            places = np.arange(len(mean)) + 0.4 * ((number + 0.5) / len(curves) - 0.5)
            (line,) = ax.plot(places, mean, style)
            ax.vlines(places, lower, upper, color=line.get_color())
        else:
            (line,) = ax.plot(points, mean)
            ax.fill_between(points, lower, upper, color=line.get_color(), alpha=0.2, lw=0)
        handles.append(line)
    if discrete:
        crowding = -(-len(labels) * (1 + max(map(len, labels))) // _MOST_LETTERS)
        step, turn = (crowding, 0) if numeric else (1, 90 * (crowding > 1))
        ax.set_xticks(range(0, len(points), step), labels[::step], rotation=turn, parse_math=False)
        ax.set_xlim(-0.5, len(points) - 0.5)
    ax.set_xlabel(x, parse_math=False)
    if legend is not None:
        # Beside the axes, if the figure will make room there.
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        has_layout = ax.figure.figure.get_layout_engine() is not None
        add_legend(ax, handles, names, title=legend, **(beside if has_layout else {}))
    return handles
