"""The path of a Monte Carlo EM run and its error: as tables, in the summary and as a plot."""

from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind
from lvmodels.design.design import Design
from lvmodels.display import figures
from lvmodels.factor.rotated import rotated_values
from lvmodels.inference.estimate import Estimate, Overview

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from lvmodels.estimate.mcem.fitting import Run

#: For each panel's title, each line's label and path.
Panels = dict[str, dict[str, Floats]]

_TITLES = {
    Kind.FIXED: "Fixed effects",
    Kind.CUT: "Cuts",
    Kind.PATH: "Structural paths",
    Kind.SD: "Latent standard deviations",
    Kind.CORR: "Latent correlations",
    Kind.DISPERSION: "Dispersion",
    Kind.PROBABILITY: "Probabilities of a lucky guess",
    Kind.SCALE: "Effects on the log of the scale",
}
_COLOURS = [*(f"C{number}" for number in range(10)), "black", "navy", "darkred", "teal", "indigo"]
_MOST_NAMED = len(_COLOURS)  # lines in a panel
_LABEL_GAP = 0.06  # of a panel's height


def trace(estimate: Estimate) -> pd.DataFrame:
    """A row for each iteration, from 1: `params` after it, and its ``llf`` and ``draws``.

    Iterates have the rotation and signs of the estimate. ``llf`` is the E-step's noisy estimate
    at the iterate before. Should a parameter have either name, the column's ends in ``_``.
    """
    run, names = _run(estimate), estimate.parameters.param_names
    table = pd.DataFrame(
        rotated_values(estimate, run.values)[:, estimate.parameters.estimated],
        index=pd.RangeIndex(1, len(run.draws) + 1, name="iteration"),
        columns=names,
    )
    for name, column in ("llf", run.loglikes), ("draws", run.draws):
        table[name + "_" * (name in names)] = column
    return table


def mc_se(estimate: Estimate) -> pd.Series:
    """Monte Carlo errors: the SD of each estimate over runs with other draws.

    They are NaN where `bse` is.
    """
    jacobian = estimate.fit.jacobian[estimate.parameters.estimated]
    with np.errstate(invalid="ignore"):
        variances = ((jacobian @ _run(estimate).covariance) * jacobian).sum(axis=1)
    return estimate.parameters.labelled(np.sqrt(np.abs(variances))).where(estimate.bse.notna())


def run_overview(estimate: Estimate) -> Overview:
    """The summary's lines on the run, which stand in for those on the integration."""
    run, rule = _run(estimate), estimate.maximum.integration
    least, most = run.draws.min(), run.draws.max()
    draws = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    ratio = (mc_se(estimate) / estimate.bse).max()
    averaged = "iterate" if run.window == 1 else f"{run.window} iterates, averaged"
    facts = {
        "Estimates": f"the last {averaged}; {draws} draws for each unit in an iteration, "
        f"{run.effective_share:.0%} of them effective",
        "Monte Carlo error": "none" if np.isnan(ratio) else f"up to {ratio:.2f} SE (see mc_se)",
        "Likelihood by": f"{rule.rule}; error about {rule.llf_error:.1g}",
        "Information by": f"Louis' formula, with {run.information_rule}; error in standard "
        f"errors up to about {max(rule.se_change, 0.01):.0%}",
    }
    best = f"The trace and estimates are of the best of {run.starts} runs."
    return Overview(facts=facts, notes=[best] if run.starts > 1 else [])


def _run(estimate: Estimate) -> "Run":
    assert estimate.mcem is not None
    return estimate.mcem


def _parameter_panels(design: Design, values: Floats) -> Panels:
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
    for number, parameter in enumerate(structure.parameters):
        if design.spec.wide and parameter.kind is Kind.FIXED and parameter.intercept:
            add("Intercepts", parameter.item, number)
    for variable, role in zip(structure.variables, design.roles, strict=True):
        if role == "unique":
            add("Unique variances", variable.name, variable.sd, power=2)
    for number in list(left):
        parameter = structure.parameters[number]
        add(_TITLES.get(parameter.kind, "Loadings"), parameter.name, number)
    return figures.in_panels(panels, _MOST_NAMED)


def plot_trace(estimate: Estimate) -> "Figure":
    """The path of the run, with the iterations that were averaged shaded.

    There is a panel for each factor's loadings and for each other kind of parameter, then one
    for the log-likelihood and one for the draws.
    """
    from matplotlib.ticker import MaxNLocator

    run = _run(estimate)
    panels = _parameter_panels(estimate.design, rotated_values(estimate, run.values))
    figure, axes = figures.panels(None, len(panels) + 2, (4.2, 3))
    last = len(run.draws)
    iterations = np.arange(1, last + 1)
    # An item keeps its colour from panel to panel.
    labels = dict.fromkeys(label for lines in panels.values() for label in lines)
    colours = dict(zip(labels, cycle(_COLOURS), strict=False))
    for ax, lines in zip(axes, panels.values(), strict=False):
        for label, line in lines.items():
            ax.plot(iterations, line, color=colours[label], linewidth=1, label=label)
        _name_ends(ax, lines, colours)

    likelihood, drawn = axes[-2:]
    likelihood.plot(iterations, run.loglikes, color="black", linewidth=1)
    likelihood.axhline(estimate.llf, color="black", linewidth=0.8, linestyle=":")
    likelihood.ticklabel_format(axis="y", useOffset=False)
    drawn.step(iterations, run.draws, where="mid", color="black", linewidth=1)
    drawn.set_ylim(0, 1.1 * run.draws.max())
    for ax, title in zip(axes, [*panels, "Log-likelihood", "Draws for each unit"], strict=True):
        ax.axvspan(last - run.window + 0.5, last + 0.5, color="0.88", zorder=0)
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
