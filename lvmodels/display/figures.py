"""What all plots share."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Line = TypeVar("Line")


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


def in_panels(groups: dict[str, dict[str, Line]], most: int) -> dict[str, dict[str, Line]]:
    """Named lines by title, with any group of more than ``most`` cut into even parts."""
    found = {}
    for title, lines in groups.items():
        pairs, count = list(lines.items()), -(-len(lines) // most)
        for part in range(count):
            own = pairs[len(pairs) * part // count : len(pairs) * (part + 1) // count]
            found[title if count == 1 else f"{title} ({part + 1} of {count})"] = dict(own)
    return found


def add_legend(ax: "Axes", handles: list[Any], labels: list[str], **options: Any) -> None:
    """A legend that shows users' labels as they are written."""
    # Matplotlib hides a label that starts with an underscore, so the text is set afterwards.
    legend = ax.legend(handles, ["-"] * len(handles), frameon=False, **options)
    legend.get_title().set_parse_math(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
