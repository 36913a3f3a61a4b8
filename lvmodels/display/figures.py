"""What all plots share."""

from typing import TYPE_CHECKING, Any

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


def add_legend(ax: "Axes", handles: list[Any], labels: list[str], **options: Any) -> None:
    """A legend that shows users' labels as they are written."""
    # Matplotlib hides a label that starts with an underscore, so the text is set afterwards.
    legend = ax.legend(handles, ["-"] * len(handles), frameon=False, **options)
    legend.get_title().set_parse_math(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
