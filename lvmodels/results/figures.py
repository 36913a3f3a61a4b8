"""Where a plot is drawn."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def panels(
    ax: "Axes | None", count: int, size: tuple[float, float], across: int = 3
) -> tuple["Figure", list["Axes"]]:
    """The user's axes alone, or a new figure with panels of this size in inches."""
    if ax is not None:
        return ax.figure.figure, [ax]
    import matplotlib.pyplot as plt

    across, down = min(count, across), -(-count // across)
    figure = plt.figure(figsize=(size[0] * across, size[1] * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]
