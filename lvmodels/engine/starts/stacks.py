"""Sections of one shape, such as a test's items, set end to end so that they are fitted at once."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.engine.problem import Predictor, Problem, Section, is_membership


class Stack(NamedTuple):
    """Each part keeps its own coefficients, and has an equal run of the design rows."""

    parts: list[Section]
    columns: Ints  # (parts, columns): their numbers among all sections' columns
    in_mean: Bools  # (columns,): with a coefficient that is not random, or is a class's own
    latent: Bools  # (columns,): with one that is random

    def joined(self) -> Section:
        first, parts = self.parts[0], self.parts
        if len(parts) == 1:
            return first
        predictors = tuple(
            Predictor(same[0].start, np.vstack([p.design for p in same]), _join(same, "offset"))
            for same in zip(*(part.predictors for part in parts), strict=True)
        )
        run = len(first.predictors[0].design)
        row = np.concatenate(
            [n * run + (np.arange(run) if s.row is None else s.row) for n, s in enumerate(parts)]
        )
        y, unit, trials, weight = (_join(parts, name) for name in ("y", "unit", "trials", "weight"))
        return Section(
            first.family, predictors, first.terms, y, unit, first.level, row, trials, weight
        )


def stack_sections(problem: Problem, in_mean: Bools, latent: Bools) -> list[Stack]:
    """The responses' sections. The masks are as in `Stack`, over all sections' columns."""
    alike, start = defaultdict(list), 0
    for section in problem.sections:
        columns = start + np.arange(section.n_columns)
        start += len(columns)
        if not is_membership(section):
            shapes = tuple((p.start, p.design.shape, p.offset is None) for p in section.predictors)
            masks = in_mean[columns].tobytes(), latent[columns].tobytes()
            optional = section.trials is None, section.weight is None
            alike[section.family, section.level, shapes, masks, optional].append((section, columns))
    stacks = []
    for members in alike.values():
        columns = np.array([own for _, own in members])
        parts = [section for section, _ in members]
        stacks.append(Stack(parts, columns, in_mean[columns[0]], latent[columns[0]]))
    return stacks


def _join(records: Any, field: str) -> Any:
    arrays: list[Floats] = [getattr(record, field) for record in records]
    return None if arrays[0] is None else np.concatenate(arrays)
