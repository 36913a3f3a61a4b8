"""A plot of what each latent class answers."""

from typing import TYPE_CHECKING

import numpy as np

from lvmodels.display import figures
from lvmodels.inference.estimate import Estimate
from lvmodels.predict.classes import class_probs, class_profiles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "os^Dv"


def plot_class_profiles(estimate: Estimate, *, ax: "Axes | None" = None) -> "Figure":
    """`class_profiles`, with a line for each class and an ordinal item shown by its mean score."""
    profiles = class_profiles(estimate)
    for response in estimate.design.responses:
        if response.scores is not None:
            rows = [f"{response.label}[{category}]" for category in response.categories]
            profiles.loc[rows[0]] = response.scores @ profiles.loc[rows].to_numpy()
            profiles = profiles.drop(rows[1:]).rename({rows[0]: response.label})
    figure, (ax,) = figures.panels(ax, 1, (max(5.6, 2.5 + 0.22 * len(profiles)), 3.8))
    places = np.arange(len(profiles))
    for place, (name, share) in enumerate(class_probs(estimate).items()):
        marker, label = _MARKERS[place % len(_MARKERS)], f"{name} ({share:.0%})"
        ax.plot(places, profiles[name].to_numpy(), marker=marker, markersize=4, label=label)
    crowded = len(profiles) * max(map(len, profiles.index)) > 40
    ax.set_xticks(places, list(profiles.index), rotation=90 * crowded, parse_math=False)
    ax.set_ylabel("Expected response")
    ax.grid(axis="x", color="0.9")
    ax.legend(title="Class", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
