"""Posterior means of counts that have a unique factor, without integrating over it again.

Under a canonical link the slope of a log-density is ``y - trials * mean``. With the unique factor
integrated out, as the likelihood's tables have it, that slope is its own posterior average. So the
mean given the common factors and the response can be read off those tables.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.prediction.pieces import Piece, distinct
from lvmodels.engine.prediction.population import predictor_slopes
from lvmodels.engine.problem import coefficient_matrices
from lvmodels.engine.unique.reduction import Reduction
from lvmodels.engine.unique.table import Smoothed


def without_own_effects(
    reduced: Reduction, coefficients: Floats, pieces: list[Piece]
) -> list[Piece] | None:
    """The pieces on the common factors alone; None unless each is an observed count's mean."""
    original = reduced.original
    matrices = coefficient_matrices(original.live(), coefficients)
    numbers = {1 + effect.dimension: effect.section for effect in reduced.effects}
    found = []
    for piece in pieces:
        if not numbers.keys() & set(piece.slots):
            found.append(piece)
            continue
        number = numbers.get(piece.slots[-1])
        if number is None or not piece.target.canonical_mean or len(piece.slots) < 3:
            return None
        section, tabulated = original.sections[number], reduced.problem.sections[number]
        places = np.full(original.levels[-1].size, -1)
        places[section.unit] = np.arange(len(section.y))
        place = places[piece.unit]
        if (place < 0).any() or section.family != piece.target.section.family:
            return None
        kind, example = distinct(place * piece.slopes.shape[2] + piece.kind)
        place, slopes = place[example], piece.slopes[:, :, piece.kind[example]]
        rows = place if section.row is None else section.row[place]
        observed = predictor_slopes(section, matrices[number][:, piece.slots], rows)
        no_trials = section.trials is not None and not section.trials[place].all()
        if no_trials or not np.allclose(slopes, observed, rtol=1e-9, atol=1e-9):
            return None
        mean = partial(_mean, cast(Smoothed, tabulated.family))
        found.append(
            replace(
                piece,
                target=piece.target._replace(function=mean),
                kind=kind,
                slots=piece.slots[:-1],
                slopes=slopes[:, :-1],
                y=tabulated.y[place],
                trials=None,
            )
        )
    return found


def _mean(density: Smoothed, eta: Sequence[Floats], codes: Floats, _: Floats | None) -> Floats:
    outcome = codes.astype(np.intp)
    mean = density.y[outcome] - density.derivatives(codes, None, eta, 1, [0]).first[0]
    if density.inner.name == "binomial":
        mean = np.minimum(mean / (1 if density.trials is None else density.trials[outcome]), 1)
    return np.maximum(mean, 0)[None]
