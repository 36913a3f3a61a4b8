"""How the rows of a set of alternatives record its answer."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints


class Arranged(NamedTuple):
    """Sets of one size, as their family's density takes them."""

    order: Ints  # (sets, predictors): the row of the set that each predictor stands for
    y: Floats
    trials: Floats | None


class Fault(NamedTuple):
    """Marks that make no answer, in the words of a refusal."""

    sets: Ints  # all that have it; the words are of the first
    rule: str
    finding: str
    remedy: str


class Marking:
    """The chosen row has the *mark* 1, and the others 0. A family may have a subclass."""

    #: Marks are yes or no, so that two labels can stand for them.
    binary = True
    #: Why a set is dropped that has no mark.
    unanswered = "missing choice"

    def legend(self, event: str, name: str) -> str:
        """What the summary says of the marks. ``event`` is the label of 1; ``name``, the sets'."""
        return f"{event} marks the choice in each {name}"

    def fault(self, sets: Ints, marks: Floats, known: Bools) -> Fault | None:
        """From each row's set and mark. A mark that is not ``known`` is 0."""
        choices, complete = np.bincount(sets, marks), np.bincount(sets, ~known) == 0
        wrong = np.intersect1d(np.flatnonzero((choices > 1) | (choices == 0) & complete), sets)
        if not len(wrong):
            return None
        rule = "Every choice set needs exactly one choice"
        return Fault(wrong, rule, f"{choices[wrong[0]]:g}", "Correct or remove them.")

    def arrange(self, marks: Floats) -> Arranged:
        """From (sets, rows) marks, which are all 0 if the rows were read without responses."""
        order = np.broadcast_to(np.arange(marks.shape[1]), marks.shape)
        return Arranged(order, marks.argmax(1).astype(float), None)

    def marks(self, y: Floats, trials: Floats | None, size: int) -> Floats:
        """(sets, predictors): the inverse of `arrange`."""
        return 1.0 * (np.arange(size) == y[:, None])
