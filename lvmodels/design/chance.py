"""Items that are answered rightly less often than their fixed guess allows."""

from collections.abc import Iterator, Sequence

import numpy as np

from lvmodels.core.problem import Problem
from lvmodels.core.structure import Kind
from lvmodels.core.weights import observation_weights
from lvmodels.data.records import Response, Source
from lvmodels.text import listing


def below_chance(
    problem: Problem, sources: Sequence[Source], responses: Sequence[Response]
) -> Iterator[str]:
    """No intercept is low enough for such an item, though a climb may tire on the way."""
    structure = problem.structure
    guesses = np.where(structure.of_kind(Kind.PROBABILITY), structure.restrictions.fixed, 0)
    guesses, surplus = np.append(np.nan_to_num(guesses), 0), np.zeros(len(responses))
    if not guesses.any():
        return
    for section, source in zip(problem.sections, sources, strict=True):
        if guess := guesses[section.terms.parameter].max(initial=0):
            lucky = guess * (1 if section.trials is None else section.trials)
            surplus[source.response] += observation_weights(problem, section) @ (section.y - lucky)
    if names := [one.label for one, own in zip(responses, surplus, strict=True) if own < 0]:
        yield (
            f"The share of right answers to {listing(names)} is below the fixed guess, which no "
            "intercept can match. Check the key, or lower that guess."
        )
