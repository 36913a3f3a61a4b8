"""What to average over posteriors, in pieces that use the same dimensions.

Under a canonical link the slope of a log-density is ``y - trials * mean``. With the unique factor
integrated out, as the likelihood's tables have it, that slope is its own posterior average. So the
mean given the common factors and the response can be read off those tables.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem, Section, coefficient_matrices
from lvmodels.families.base import CONTINUOUS
from lvmodels.integrate.posterior import Target
from lvmodels.integrate.unique import Reduction, Smoothed
from lvmodels.predict.population import predictor_slopes

_ELEMENTS = 100_000


@dataclass(eq=False)
class Piece:
    """Some of a target's observations that use the same dimensions.

    Observations of one *kind* have the same predictors and response.
    """

    target: Target
    found: Floats  # the target's results
    observations: Ints | slice
    unit: Ints
    kind: Ints
    slots: Ints  # in ``[1, *u]``
    slopes: Floats  # (predictors, slots, kinds)
    y: Floats
    trials: Floats | None

    def __post_init__(self) -> None:
        self._random = [True, *(slopes[1:].any() for slopes in self.slopes[1:])]

    def evaluate(self, kind: Ints, u: Floats) -> Floats:
        """(outputs, nodes, kinds) at (slots, nodes, kinds or 1)."""
        eta = []
        for slopes, random in zip(np.take(self.slopes, kind, axis=2), self._random, strict=True):
            own = slopes[:1]
            if random:
                own = own + (slopes[1] * u[1] if len(u) > 1 else 0 * u[0])
                for slope, dimension in zip(slopes[2:], u[2:], strict=True):
                    own += slope * dimension
            eta.append(own)
        trials = None if self.trials is None else self.trials[kind]
        with np.errstate(all="ignore"):
            return self.target.function(eta, self.y[kind], trials)

    def average(self, kind: Ints, u: Floats, weights: Floats, place: Ints) -> Floats:
        """(outputs, kinds), each under the nodes and weights at its place on their last axis."""
        mean = np.empty((self.target.outputs, len(kind)))
        width = max(1, _ELEMENTS // (len(weights) * len(self.slopes)))
        for start in range(0, len(kind), width):
            own = slice(start, start + width)
            nodes = u if u.shape[2] == 1 else u[:, :, place[own]]
            at_nodes = self.evaluate(kind[own], nodes)
            mean[:, own] = np.einsum("oqn,qn->on", at_nodes, weights[:, place[own]])
        return mean

    def write(self, which: Ints | slice, mean: Floats) -> None:
        places = which if isinstance(self.observations, slice) else self.observations[which]
        self.found[:, places] = mean

    def change(self, old: Floats, new: Floats) -> Floats:
        with np.errstate(invalid="ignore"):
            return (np.abs(new - old) / (np.abs(new) + self.target.floor)).max(axis=0)


def make_pieces(
    problem: Problem,
    values: Floats,
    targets: list[Target],
    found: list[Floats],
    cluster: Ints | slice,
    on_factors: bool,
) -> Iterator[Piece]:
    problem = replace(problem, sections=tuple(target.section for target in targets))
    live = problem.live(on_factors)
    matrices = coefficient_matrices(live, coefficients_at(problem, values, on_factors))
    for target, results, mask, matrix in zip(targets, found, live, matrices, strict=True):
        section = target.section
        unit = section.unit if isinstance(cluster, slice) else cluster[section.unit]
        kind, example = _kinds(section, target.reads_response)
        rows = example if section.row is None else section.row[example]
        for own, dimensions in _by_dimensions(section, mask[:, 1:], rows):
            slots = np.append(0, 1 + np.flatnonzero(dimensions))
            observations: Ints | slice = slice(None)
            own_kind = kind
            if not own.all():
                observations = np.flatnonzero(own[kind])
                own_kind = (np.cumsum(own) - 1)[kind[observations]]
            whole = section.row is None and own.all()
            slopes = predictor_slopes(
                section, matrix[:, slots], slice(None) if whole else rows[own]
            )
            trials = None if section.trials is None else section.trials[example[own]]
            y = section.y[example[own]]
            yield Piece(
                target,
                results,
                observations,
                unit[observations],
                own_kind,
                slots,
                slopes,
                y,
                trials,
            )


def _kinds(section: Section, by_response: bool) -> tuple[Ints, Ints]:
    """Each observation's kind, and an observation of each kind."""
    each = np.arange(len(section.y))
    if section.row is None:
        return each, each
    key = section.row.astype(np.int64)
    for counts in (section.y, section.trials) if by_response else ():
        if counts is not None:
            if section.family.name in CONTINUOUS or counts.max() > 1000:
                return each, each
            key = key * int(counts.max() + 1) + counts.astype(np.int64)
    return distinct(key)


def distinct(key: Ints) -> tuple[Ints, Ints]:
    """Each key's number among the distinct ones, and a place where each of those occurs."""
    if key.max() > 4 * len(key):
        return np.unique(key, return_index=True, return_inverse=True)[:0:-1]
    example = np.full(key.max() + 1, -1)
    example[key] = np.arange(len(key))
    return (np.cumsum(example >= 0) - 1)[key], example[example >= 0]


def _by_dimensions(section: Section, live: Bools, rows: Ints) -> Iterator[tuple[Bools, Bools]]:
    """Design rows in sets, with the dimensions of each. Long data may hold many items' rows."""
    left, every = np.ones(len(rows), dtype=bool), live.sum(axis=0) > 0
    if every.sum() < 2:
        yield left, every
        return
    uses = np.full((len(rows), len(every)), False)
    for predictor in section.predictors:
        own = live[predictor.columns]
        loaded = own.any(axis=1)
        uses |= (predictor.design[:, loaded] != 0)[rows].astype(np.float32) @ own[loaded] > 0
    counts = uses.sum(axis=1)
    while left.any():
        dimensions = uses[(counts * left + left).argmax()]
        covered = left & ~uses[:, ~dimensions].any(axis=1)
        left = left & ~covered
        yield covered, dimensions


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
