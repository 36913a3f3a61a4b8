"""Predicted curves with bands."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Floats
from lvmodels.design.covariates import covariate_columns
from lvmodels.display.figures import add_legend, panels
from lvmodels.predict.bands import derived_errors, interval
from lvmodels.predict.margins import Keys, WeightedRows, weighted_sums
from lvmodels.predict.rows import Layout, PriorRows
from lvmodels.text import label_text, listing, suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_POINTS, _MOST_CURVES, _MOST_PANELS = 41, 10, 24
# Other covariates are averaged over no more than this many of their combinations.
_MOST_ROWS = 2000


class Curves:
    """Predictions along a covariate, averaged over the other columns of a sample."""

    def __init__(
        self, results: ResultsCore, sample: WeightedRows, x: str | None, by: str | None, which: str
    ) -> None:
        design = results._design
        if design.spec.choice_set:
            raise ValueError(
                "A choice's probability depends on every alternative in its set, so it has no one "
                "curve. Build the sets to compare and use get_prediction()."
            )
        self._results, self._inputs = results, covariate_columns(design)
        self._inputs.pop(design.spec.item or "", None)
        if not self._inputs:
            raise ValueError(
                "The model has no covariate to draw predictions along. For curves along a factor, "
                "use plot_items()."
            )
        if x is None:
            numeric = (n for n, use in self._inputs.items() if use.levels is None and n != by)
            x = max(
                numeric,
                key=lambda n: sample.frame[n].nunique() > 2,
                default=next(iter(self._inputs)),
            )
        self.x, self.by = x, None if by == design.spec.item else by
        for argument, name in ("x", x), ("by", self.by):
            if name is not None and name not in self._inputs:
                raise ValueError(
                    f"{argument}={name!r} is no covariate of the model. "
                    + suggestion(str(name), self._inputs, "covariates")
                )
        if self.by == x:
            raise ValueError(f"x and by both name {x!r}. Give different covariates.")
        self.keys = Keys(Layout(design, which))
        self.grid, self.discrete = self._values(sample, x, 2)
        self.groups = [None] if self.by is None else self._values(sample, self.by, 6)[0]
        if not self.discrete:
            self.grid = list(np.linspace(sample.frame[x].min(), sample.frame[x].max(), _POINTS))
        if len(self.groups) > _MOST_CURVES:
            raise ValueError(
                f"by={by!r} has {len(self.groups)} levels, and the limit is {_MOST_CURVES} curves. "
                "Use get_prediction() to draw your own."
            )
        spec = design.spec
        read = {*self._inputs, spec.item, *spec.offset.values(), *spec.exposure.values()}
        others = [name for name in sample.frame if name in read - {x, self.by}]
        self._others = _thinned(sample._replace(frame=sample.frame[others]).compact())

    def _values(self, sample: WeightedRows, name: str, few: int) -> tuple[list[Any], bool]:
        """All of a column's values if they are categories or few, and otherwise its quartiles."""
        column, levels = sample.frame[name], self._inputs[name].levels
        values = list(levels or pd.factorize(column, sort=True)[1])
        numeric = pd.api.types.is_numeric_dtype(column)
        if levels or not numeric or len(values) <= few:
            return sorted(values) if numeric else values, True
        return list(np.unique(np.quantile(column, [0.25, 0.5, 0.75], method="nearest"))), False

    def evaluate(self, latent: Any, alpha: float) -> Floats:
        """(keys, groups, points, 3): the means and their limits."""
        frame, weights = self._others
        settings = len(self.groups) * len(self.grid)
        setting, row = np.divmod(np.arange(settings * len(frame)), len(frame))
        frame = frame.iloc[row].assign(**{self.x: pd.Index(self.grid)[setting % len(self.grid)]})
        if self.by is not None:
            frame[self.by] = pd.Index(self.groups)[setting // len(self.grid)]
        rows = PriorRows(self._results, frame.reset_index(drop=True), self.keys.which, latent)
        total, count = weighted_sums(rows, self.keys, weights[row], weights[row], setting)
        curves = []
        for key, response in enumerate(self.keys.responses):
            with np.errstate(invalid="ignore"):
                own = total[:, key] / count[:, key, None]
            errors = derived_errors(self._results, own[:, 1:])
            limits = interval(response, self.keys.which, own[:, 0], errors, alpha)
            curves.append(np.column_stack([own[:, 0], limits]))
        return np.reshape(curves, (len(curves), len(self.groups), len(self.grid), 3))

    def draw(self, curves: Floats, items: Any, ax: "Axes | None") -> "Figure":
        """A panel for each item, and for each of its categories too if there are groups."""
        labels = [response.label for response in self.keys.responses]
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
        if len(by_panel) > _MOST_PANELS:
            raise ValueError(
                f"The plot would have {len(by_panel)} panels ({listing(by_panel, 3)}), and the "
                f"limit is {_MOST_PANELS}. Choose some with items=."
            )
        alone = len(by_panel) == 1 or ax is not None
        figure, axes = panels(
            ax, len(by_panel), (6, 4) if alone else (3.6, 3), 2 if len(by_panel) == 4 else 3
        )
        for panel, (title, keys) in zip(axes, by_panel.items(), strict=False):
            if len(keys) > 1:
                self._panel(panel, curves[keys, 0], [self._category(key) for key in keys], title)
            else:
                names = [f"{g:.4g}" if isinstance(g, float) else str(g) for g in self.groups]
                self._panel(panel, curves[keys[0]], names, self.by if panel is axes[0] else None)
            panel.set_ylabel(self._quantity(keys[0], title), parse_math=False)
        return figure

    def _category(self, key: int) -> str:
        return label_text(self.keys.levels.get("category", self.keys.levels.get("item", []))[key])

    def _quantity(self, key: int, name: str) -> str:
        which, response = self.keys.which, self.keys.responses[key]
        if which == "linear":
            return f"linear predictor of {name}"
        if which == "mean" and response.family == "binomial":
            return f"probability of {name}" + f" = {response.event}" * bool(response.categories)
        categorical = which == "prob" or response.family == "multinomial"
        return f"{'probability' if categorical else 'mean'} of {name}"

    def _panel(self, ax: "Axes", curves: Floats, names: list[str], legend: str | None) -> None:
        handles = []
        for number, (mean, lower, upper) in enumerate(curves.swapaxes(1, 2)):
            if self.discrete:
                places = np.arange(len(mean)) + 0.4 * ((number + 0.5) / len(curves) - 0.5)
                (line,) = ax.plot(places, mean, "o")
                ax.vlines(places, lower, upper, color=line.get_color())
            else:
                (line,) = ax.plot(self.grid, mean)
                ax.fill_between(self.grid, lower, upper, color=line.get_color(), alpha=0.2, lw=0)
            handles.append(line)
        if self.discrete:
            ax.set_xticks(range(len(self.grid)), list(map(label_text, self.grid)), parse_math=False)
            ax.set_xlim(-0.5, len(self.grid) - 0.5 + 0.5 * (legend is not None))
        ax.set_xlabel(self.x, parse_math=False)
        if legend is not None:
            add_legend(ax, handles, names, title=legend)


def _thinned(sample: WeightedRows) -> WeightedRows:
    """A systematic sample in proportion to the weights, spread along the sorted columns."""
    if len(sample.frame) <= _MOST_ROWS:
        return sample
    order = sample.frame.sort_values(
        sorted(sample.frame.columns, key=lambda n: sample.frame[n].nunique())
    ).index
    running = np.cumsum(sample.weights[order])
    chosen = order[running.searchsorted((np.arange(_MOST_ROWS) + 0.5) * running[-1] / _MOST_ROWS)]
    return WeightedRows(sample.frame.loc[chosen], np.ones(_MOST_ROWS))
