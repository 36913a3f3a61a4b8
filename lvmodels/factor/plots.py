"""Plots of loadings, item curves and information. Users' labels are never read as mathematics."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.display import figures
from lvmodels.display.labels import listed
from lvmodels.factor.groups import on_first_scale
from lvmodels.factor.item_response import ItemCurves
from lvmodels.factor.items import items_of
from lvmodels.factor.loadings import item_model, loadings, std_loadings
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.groups import by_group, group_labels
from lvmodels.text import label_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_THETA = np.linspace(-4, 4, 161)
# Lines differ in colour, then in dashes, and then in markers.
_COLOURS, _DASHES, _MARKERS = 10, ("-", "--", ":", "-."), ("", "o", "s", "^", "x")
_MOST_TOGETHER = 20  # more items are drawn in panels of one dash
_LEGEND_LINES, _LEGEND_INCHES = 14, 1.0  # of each column


def plot_loadings(
    estimate: Estimate, *, standardized: bool = True, sort: bool = False, ax: "Axes | None" = None
) -> "Figure":
    """A heat map of `std_loadings`, or of `loadings`, with the figures written in.

    With ``sort``, items are grouped by the factor on which they load most, the strongest first.
    """
    table_of, views = std_loadings if standardized else loadings, by_group(estimate).values()
    if views:
        each = dict(zip(group_labels(estimate), map(table_of, views), strict=True))
        names = table_of(next(iter(views))).columns
        beside = {f"{name}@{label}": own[name] for name in names for label, own in each.items()}
        table = pd.DataFrame(
            beside, list(dict.fromkeys(k for own in each.values() for k in own.index))
        ).fillna(0.0)
    else:
        table = table_of(estimate)
    if sort:
        sizes = table.abs().to_numpy()
        strongest = sizes.argmax(axis=1) // max(len(views), 1)
        table = table.iloc[np.lexsort([-sizes.max(axis=1), strongest])]
    title = "Standardised loading" if standardized else "Loading"
    rows, columns = table.shape
    figure, (ax,) = figures.panels(ax, 1, (2.8 + 0.8 * columns, min(1.2 + 0.27 * rows, 40)))
    cells = table.to_numpy()
    reach = max(1.0, np.abs(cells).max())
    image = ax.imshow(cells, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto")
    for (row, column), value in np.ndenumerate(cells):
        if value:
            colour = "white" if abs(value) > 0.6 * reach else "black"
            text = f"{round(value, 2) + 0.0:.2f}"
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")
    ax.set_xticks(range(columns), list(table.columns), parse_math=False)
    ax.set_yticks(range(rows), list(table.index), parse_math=False)
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    for label in ax.get_xticklabels():
        label.set_parse_math(False)
        if max(map(len, table.columns)) > 9 and columns > 1:
            label.set(rotation=40, ha="left", rotation_mode="anchor")
    ax.figure.colorbar(image, ax=ax, label=title)
    return figure


def plot_items(
    estimate: Estimate,
    items: str | Sequence[str] | None = None,
    *,
    factor: str | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Each item's expected response along a factor, or one item's category probabilities.

    The factor is standardised as in `irt_params`. Other factors and the items' own covariates are
    at their means, and unique factors are averaged over. With ``by``, each item has a panel with
    a line for each group; those of a shared item coincide.

    Parameters
    ----------
    items : str or list of str, optional
        By default, those that load on the factor; for exploratory factors, those whose
        largest loading is on it. A single ordinal item is drawn by category.
    factor : str, optional
        By default each has a panel, or several if it has over 20 items. The first is drawn if
        ``ax`` is given.
    ax : matplotlib.axes.Axes, optional
    """
    if estimate.design.spec.by is not None:
        return _plot_groups(estimate, items, factor, ax, by_item=True)
    strongest = bool(estimate.design.spec.exploratory)
    figure, panels = _panels(estimate, items, factor, ax, strongest, split=ax is None)
    for panel, chosen in panels.items():
        _draw_responses(panel, chosen)
    return figure


def _draw_responses(panel: "Axes", chosen: dict[str, ItemCurves], coincide: bool = False) -> None:
    lines: dict[str, Floats] = {}
    quantities, ranges = set(), list[Any]()
    for name, curves in chosen.items():
        response = curves.item.response
        support, scores = response.family.support, response.scores
        ranges.append(scores)
        if support is Support.UNORDERED or (scores is not None and len(chosen) == 1):
            labels = [f"{name} = {label_text(category)}" for category in response.categories]
            lines |= dict(zip(labels, curves.probabilities(), strict=True))
            quantities.add("Probability")
        else:
            lines[name] = curves.mean() if scores is None else scores @ curves.probabilities()
            is_chance = support is Support.SUCCESSES
            quantities.add("Probability" if is_chance else "Expected response")
    _draw(panel, lines, min(quantities), coincide=coincide)
    if quantities == {"Probability"}:
        panel.set_ylim(0, 1)
    elif all(own is not None for own in ranges):  # or else a flat item would look steep
        panel.set_ylim(np.concatenate(ranges).min(), np.concatenate(ranges).max())


def plot_information(
    estimate: Estimate,
    items: str | Sequence[str] | None = None,
    *,
    factor: str | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """The information that each item gives about a factor, and their total.

    The arguments are those of `plot_items`; by default every item that loads is counted. With
    ``by``, each group's total is drawn.
    """
    if estimate.design.spec.by is not None:
        return _plot_groups(estimate, items, factor, ax, by_item=False)
    figure, panels = _panels(estimate, items, factor, ax, strongest=False, split=False)
    for panel, chosen in panels.items():
        lines = {name: curves.information() for name, curves in chosen.items()}
        total = np.sum(list(lines.values()), axis=0) if len(lines) > 1 else None
        _draw_information(panel, lines, total)
    return figure


def _draw_information(
    panel: "Axes", lines: dict[str, Floats], total: Floats | None = None, coincide: bool = False
) -> None:
    # With zero among the data, the margin above a flat line is a share of the whole axis.
    panel.update_datalim([(0, 0)])
    _draw(panel, lines, "Information", total, coincide)
    panel.set_ylim(bottom=0)


def _plot_groups(
    estimate: Estimate, names: Any, factor: str | None, ax: "Axes | None", by_item: bool
) -> "Figure":
    """A line for each group: each item's responses, or each factor's total information."""
    panels: dict[tuple[str, str], dict[str, list[ItemCurves]]] = {}
    for label, view in zip(group_labels(estimate), on_first_scale(estimate).values(), strict=True):
        for own, chosen in _curves(view, names, factor, strongest=False, split=False):
            for name, curves in chosen.items():
                # The user's axes take every item of the first factor.
                title = name if by_item and ax is None else ""
                line = f"{name}@{label}" if by_item and not title else label
                panels.setdefault((own, title), {}).setdefault(line, []).append(curves)
    across = max(3, round(len(panels) ** 0.5))
    figure, axes = figures.panels(ax, len(panels), (4.4, 2.8) if by_item else (5.6, 3.8), across)
    for panel, ((own, title), lines) in zip(axes, panels.items(), strict=False):
        _name_factor(panel, own)
        panel.set_title(title, parse_math=False)
        if by_item:
            _draw_responses(panel, {line: curves for line, (curves,) in lines.items()}, True)
        else:
            totals = {
                k: np.sum([one.information() for one in each], 0) for k, each in lines.items()
            }
            _draw_information(panel, totals, coincide=True)
    return figure


def _panels(
    estimate: Estimate,
    names: Any,
    factor: str | None,
    ax: "Axes | None",
    strongest: bool,
    split: bool,
) -> tuple["Figure", dict["Axes", dict[str, ItemCurves]]]:
    """A panel for each factor that is drawn, and the items that it shows."""
    panels = _curves(estimate, names, factor, strongest, split)
    further_columns = max(len(chosen) for _, chosen in panels) // _LEGEND_LINES
    figure, axes = figures.panels(ax, len(panels), (5.6 + _LEGEND_INCHES * further_columns, 3.8))
    for panel, (own, _) in zip(axes, panels, strict=False):
        _name_factor(panel, own)
    return figure, {panel: chosen for panel, (_, chosen) in zip(axes, panels, strict=False)}


def _name_factor(panel: "Axes", factor: str) -> None:
    panel.set_xlabel(f"{factor} (standard deviations)", parse_math=False)


def _curves(
    estimate: Estimate, names: Any, factor: str | None, strongest: bool, split: bool
) -> list[tuple[str, dict[str, ItemCurves]]]:
    """For each panel, its factor and its items."""
    items, model = items_of(estimate), item_model(estimate)
    by_name = {items.name(item): item for item in items.items}
    names = [names] if isinstance(names, str) else names
    _check("items", [] if names is None else names, list(by_name))
    _check("factor", [] if factor is None else [factor], items.factor_names)
    asked = by_name if names is None else names
    sizes = {name: np.abs(model.slopes[0, by_name[name].rows]).max(axis=0) for name in asked}
    panels: list[tuple[int, list[str]]] = []
    for number, own in enumerate(items.factor_names):
        loading = [name for name, size in sizes.items() if size[number]]
        if loading and factor in (None, own):
            leading = [name for name in loading if sizes[name].argmax() == number]
            chosen = (strongest and names is None and leading) or loading
            most = _COLOURS if split and len(chosen) > _MOST_TOGETHER else len(chosen)
            parts = figures.in_panels({own: dict.fromkeys(chosen)}, most)
            panels += [(number, list(part)) for part in parts.values()]
    if not panels:
        raise ValueError(
            f"None of the items {list(asked)} loads on {factor or 'any factor'}. Choose items "
            "and a factor that std_loadings joins."
        )
    return [
        (
            items.factor_names[number],
            {name: ItemCurves(items, model, by_name[name], number, _THETA) for name in chosen},
        )
        for number, chosen in panels
    ]


def _check(argument: str, given: Sequence[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{argument} names {name!r}, which is not among {listed(known)}.")


def _draw(
    ax: "Axes",
    lines: dict[str, Floats],
    quantity: str,
    total: Floats | None = None,
    coincide: bool = False,
) -> None:
    """Lines that may ``coincide`` differ in their dashes, so that none hides the one before."""
    handles = []
    for number, (name, line) in enumerate(lines.items()):
        marker, dash = divmod(number // _COLOURS, len(_DASHES))
        style: dict[str, Any] = {
            "linestyle": _DASHES[(dash + number * coincide) % len(_DASHES)],
            "marker": _MARKERS[marker % len(_MARKERS)],
        }
        handles += ax.plot(_THETA, line, label=name, markevery=20, markersize=3, **style)
    if total is not None:
        handles = ax.plot(_THETA, total, color="black", linewidth=2, label="total") + handles
    ax.set_xlim(_THETA[0], _THETA[-1])
    ax.set_ylabel(quantity)
    if handles:
        figures.add_legend(
            ax,
            handles,
            [str(handle.get_label()) for handle in handles],
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=-(-len(handles) // _LEGEND_LINES),
            fontsize="small",
        )
