"""The plot of a Monte Carlo EM run."""

from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.structure import Kind
from lvmodels.design.design import Design
from lvmodels.display import figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: For each panel's title, each line's label and path.
Panels = dict[str, dict[str, Floats]]

_TITLES = {
    Kind.FIXED: "Fixed effects",
    Kind.CUT: "Cuts",
    Kind.PATH: "Structural paths",
    Kind.SD: "Latent standard deviations",
    Kind.CORR: "Latent correlations",
    Kind.DISPERSION: "Dispersion",
    Kind.SCALE: "Effects on the log of the scale",
}
_COLOURS = [*(f"C{number}" for number in range(10)), "black", "navy", "darkred", "teal", "indigo"]
_MOST_NAMED = len(_COLOURS)  # lines in a panel
_LABEL_GAP = 0.06  # of a panel's height


def parameter_panels(design: Design, values: Floats) -> Panels:
    """The paths of the parameters that are not fixed, from (iterations, parameters) values."""
    structure = design.problem.structure
    left = dict.fromkeys(np.flatnonzero(np.isnan(structure.restrictions.fixed)).tolist(), True)
    panels: Panels = {}

    def add(title: str, label: str, parameter: int, power: int = 1) -> None:
        if left.pop(parameter, False):
            panels.setdefault(title, {})[label] = values[:, parameter] ** power

    for variable, loadings in zip(structure.variables, design.loadings, strict=True):
        for loading in loadings:
            add(f"Loadings on {variable.name}", loading.label, loading.parameter)
    for parameter, name in enumerate(structure.names):
        if design.spec.wide and name.endswith(":Intercept"):
            add("Intercepts", name.removesuffix(":Intercept"), parameter)
    for variable, role in zip(structure.variables, design.roles, strict=True):
        if role == "unique":
            add("Unique variances", variable.name, variable.sd, power=2)
    for parameter in list(left):
        name, kind = structure.parameters[parameter]
        add(_TITLES.get(kind, "Loadings"), name, parameter)
    return panels


def plot_trace(panels: Panels, loglikes: Floats, llf: float, draws: Ints, window: int) -> "Figure":
    from matplotlib.ticker import MaxNLocator

    figure, axes = figures.panels(None, len(panels) + 2, (4.2, 3))
    last = len(draws)
    iterations = np.arange(1, last + 1)
    # An item keeps its colour from panel to panel.
    labels = dict.fromkeys(label for lines in panels.values() for label in lines)
    colours = dict(zip(labels, cycle(_COLOURS), strict=False))
    for ax, lines in zip(axes, panels.values(), strict=False):
        for label, line in lines.items():
            ax.plot(iterations, line, color=colours[label], linewidth=1, label=label)
        if len(lines) <= _MOST_NAMED:
            _name_ends(ax, lines, colours)

    likelihood, drawn = axes[-2:]
    likelihood.plot(iterations, loglikes, color="black", linewidth=1)
    likelihood.axhline(llf, color="black", linewidth=0.8, linestyle=":")
    likelihood.ticklabel_format(axis="y", useOffset=False)
    drawn.step(iterations, draws, where="mid", color="black", linewidth=1)
    drawn.set_ylim(0, 1.1 * draws.max())
    for ax, title in zip(axes, [*panels, "Log-likelihood", "Draws for each unit"], strict=True):
        ax.axvspan(last - window + 0.5, last + 0.5, color="0.88", zorder=0)
        ax.set_xlim(0.5, last + 0.5)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        ax.set_title(title, fontsize="medium", parse_math=False)
    figure.supxlabel("Iteration (the shaded ones are averaged)", fontsize="medium")
    return figure


def _name_ends(ax: "Axes", lines: dict[str, Floats], colours: dict[str, str]) -> None:
    """Write each label beside the end of its line, moved as little as keeps them apart."""
    from scipy.optimize import isotonic_regression

    labels = sorted(lines, key=lambda label: lines[label][-1])
    low, high = ax.get_ylim()
    ends = np.array([lines[label][-1] - low for label in labels]) / (high - low)
    gaps = _LABEL_GAP * np.arange(len(labels))
    heights = isotonic_regression(ends - gaps).x.clip(0, 1 - gaps[-1]) + gaps
    for label, height in zip(labels, heights, strict=True):
        ax.text(
            1.02,
            height,
            label,
            transform=ax.transAxes,
            color=colours[label],
            fontsize="small",
            verticalalignment="center",
            parse_math=False,
        )
