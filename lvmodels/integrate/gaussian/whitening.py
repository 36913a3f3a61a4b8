"""The change of variables that makes the posterior standard normal, and the derivatives in it.

For each unit ``[1, *u] = basis @ [1, *e]``, where the ``e`` of all units are independent standard
normals given the data. A basis is lower triangular, and its leading part is the parent's. With
``r`` the standardised residuals and ``m`` the posterior mean, both at ``e = 0``, a cluster's
log-likelihood is its responses' normalising terms plus, summed over its units::

    log(det(basis[own, own])) - (r'r + m[own]' m[own]) / 2

The complete-data score is a quadratic in the standard normals ``e``. Written in the orthonormal
polynomials 1, ``e[i]``, ``e[i] e[j]`` and ``(e[i]**2 - 1) / sqrt(2)``, its constant is the score
and its variance is a sum of squares. A unit keeps the terms that involve its own ``e`` and passes
the others to its parent.

In subscripts, s is the section, c the column, k the row of a tile, t the tile, u the unit, and p
the coefficient.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints, product
from lvmodels.integrate.gaussian.elimination import back_substitute, eliminate
from lvmodels.integrate.gaussian.forest import Forest, ForestLevel, TiledRows

# An elimination loses as many digits as the largest precision has. Beyond this one it is repeated
# in the new variables, which restores them.
_SAFE_PRECISION = 1e4
_MOST_ROUNDS = 6
# Rounding may wipe out a pivot under this share of the largest. Any positive one then serves,
# since another round follows.
_LOST_PIVOT = 1e-15


@dataclass(eq=False)
class Whitened:
    """A level at given coefficients. Each list has an entry for each of its tables."""

    level: ForestLevel
    basis: Floats  # (1 + dimensions, 1 + dimensions, units)
    designs: list[Floats]  # (sections, columns, depth, tiles): the data over sigma
    # (sections, 1 + dimensions, depth, tiles): what multiplies [1, *e] in (mean - y) / sigma
    residuals: list[Floats]


def whiten(forest: Forest, coefficients: Floats) -> list[Whitened]:
    """The bases hold NaN if the coefficients are too extreme."""
    states = [_start(level, coefficients) for level in forest]
    for _ in range(_MOST_ROUNDS):
        steps, precision = _eliminate(states)
        _substitute(states, steps)
        if precision < _SAFE_PRECISION:
            return states
        if not np.isfinite(precision):
            break
    for state in states:
        state.basis[:] = np.nan
    return states


def cluster_loglikes(states: list[Whitened]) -> Floats:
    """Each cluster's log-likelihood, without the normalising terms of its responses."""
    below: Floats | float = 0.0
    for state in reversed(states):
        level = state.level
        squares = np.square(state.basis[level.own.start :, 0]).sum(axis=0)
        for table, residual in zip(level.tables, state.residuals, strict=True):
            squares += table.tiles.sum(np.einsum("skt,skt->t", residual[:, 0], residual[:, 0]))
        loglike = np.log(state.basis.diagonal()[:, level.own.start :]).sum(axis=1)
        loglike += below - squares / 2
        below = level.siblings.sum(level.weight * loglike)
    return loglike


def _start(level: ForestLevel, coefficients: Floats) -> Whitened:
    basis = np.eye(level.own.stop)[..., None].repeat(level.size, axis=2)
    designs, residuals = [], []
    for table in level.tables:
        design = table.data * np.exp(-_log_sigma(table, coefficients))[:, None]
        matrix = coefficients[table.places.index]
        matrix[..., 0] -= table.places.origin
        residual = matrix.transpose(0, 2, 1) @ design.reshape(*design.shape[:2], -1)
        designs.append(design)
        residuals.append(residual.reshape(*residual.shape[:2], *design.shape[2:]))
    return Whitened(level, basis, designs, residuals)


def _log_sigma(table: TiledRows, coefficients: Floats) -> Floats:
    return np.einsum("sc,sckt->skt", coefficients[table.places.scale_index], table.scale)


def _eliminate(states: list[Whitened]) -> tuple[list[Floats], float]:
    """`eliminate` at each level, from the innermost up. Also returns the largest precision."""
    steps, largest, below = [], np.float64(0), None
    for state in reversed(states):
        level = state.level
        prior = state.basis[level.own.start :]
        gram = np.einsum("kiu,kju->iju", prior, prior)
        for table, residual in zip(level.tables, state.residuals, strict=True):
            gram += table.tiles.sum(np.einsum("sikt,sjkt->ijt", residual, residual))
        if below is not None:
            gram += below
        largest = np.maximum(largest, gram.diagonal()[:, level.own.start :].max(initial=0))
        eliminate(gram, level.own.start, partial(np.maximum, _LOST_PIVOT * largest))
        steps.append(gram)
        if state is not states[0]:
            below = level.siblings.sum(gram[: level.own.start, : level.own.start] * level.weight)
    return steps[::-1], float(largest)


def _substitute(states: list[Whitened], steps: list[Floats]) -> None:
    """From the top down, turn the regressions into a change of variables, and apply it."""
    above = np.ones((1, 1, states[0].level.size))
    for state, change in zip(states, steps, strict=True):
        level, outer = state.level, state.level.own.start
        centre, _ = back_substitute(change, outer)
        change[:outer, :outer], change[:outer, outer:] = level.siblings.spread(above), 0
        if outer > 1:
            centre[...] = np.einsum("dku,kju->dju", centre, change[:outer, :outer])
        state.basis = np.einsum("iku,kju->iju", state.basis, change)
        state.residuals = [
            np.einsum("sikt,ijt->sjkt", residual, table.tiles.spread(change))
            for table, residual in zip(level.tables, state.residuals, strict=True)
        ]
        above = change


class ScoreTerms(NamedTuple):
    """The terms of one degree in some coefficients' complete-data scores."""

    coefficients: Ints
    terms: Floats  # (coefficients, polynomials, units), those of outer levels first


def derivatives(states: list[Whitened], count: int, order: int) -> tuple[Floats, Floats | None]:
    """The (coefficients, clusters) scores and, for ``order`` 2, the weighted total Hessian."""
    hessian = np.zeros((count, count)) if order == 2 else None
    by_degree: list[list[ScoreTerms]] = [[], [], []]
    for state in reversed(states):
        level = state.level
        for table, design, residual in zip(
            level.tables, state.designs, state.residuals, strict=True
        ):
            scores = _CompleteScores(state, table, design, residual)
            by_degree[0].append(scores.constant())
            if hessian is not None:
                by_degree[1].append(scores.linear())
                by_degree[2].append(scores.quadratic())
                scores.add_mean_hessian(hessian)
        outer = level.own.start - 1
        for degree, inherited in enumerate([1, outer, outer * (outer + 1) // 2]):
            if not by_degree[degree]:
                continue
            coefficients, terms = _join(by_degree[degree])
            if degree and hessian is not None and terms.size:
                own = terms[:, inherited:].reshape(len(terms), -1)
                hessian[coefficients[:, None], coefficients] += product(own, own.T)
            if state is not states[0]:
                # Terms other than the constant already carry the root of the total weight.
                weight = np.sqrt(level.weight) if degree else level.weight
                terms = level.siblings.sum(terms[:, :inherited] * weight)
            by_degree[degree] = [ScoreTerms(coefficients, terms)]
    by_cluster = np.zeros((count, states[0].level.size))
    for coefficients, terms in by_degree[0]:
        by_cluster[coefficients] = terms[:, 0]
    return by_cluster, hessian


def _join(parts: list[ScoreTerms]) -> ScoreTerms:
    if len(parts) == 1:
        return parts[0]
    return ScoreTerms(*(np.concatenate(part) for part in zip(*parts, strict=True)))


class _CompleteScores:
    """The complete-data scores of a table's coefficients, by unit.

    With ``w = [1, *e]``, a coefficient of the mean has the score ``(pull @ w) * (row @ w)``, for
    its column's ``pull`` and its dimension's ``row`` of the basis. One of the scale has
    ``w @ spread @ w``.
    """

    def __init__(self, state: Whitened, table: TiledRows, design: Floats, residual: Floats) -> None:
        self.table, self.design, self.residual = table, design, residual
        self.places = places = table.places
        self.basis, self.weight = state.basis, state.level.total_weight
        pulls = -table.tiles.sum(np.einsum("sckt,sikt->scit", design[:, :-1], residual))
        pulls = pulls[places.section, places.column]
        self.fixed_pulls, self.pulls = pulls[: places.fixed], pulls[places.fixed :]
        self.rows = self.basis[places.dimension[places.fixed :]]
        self.scaled = table.scale[:, :, None] * residual[:, None]
        self.squares = np.einsum("scikt,sikt->sckt", self.scaled, residual)

    def constant(self) -> ScoreTerms:
        terms = [
            self.fixed_pulls[:, 0],
            np.einsum("piu,piu->pu", self.pulls, self.rows),
            self.table.tiles.sum(self.squares.sum(axis=2)).reshape(-1, len(self.weight)),
        ]
        return ScoreTerms(self.places.coefficients, np.concatenate(terms)[:, None])

    def linear(self) -> ScoreTerms:
        terms = np.concatenate(
            [
                self.fixed_pulls[:, 1:],
                self.pulls[:, 1:] * self.rows[:, :1] + self.pulls[:, :1] * self.rows[:, 1:],
                2 * self._spread(0, slice(1, None)),
            ]
        )
        terms *= np.sqrt(self.weight)
        return ScoreTerms(self.places.coefficients, terms)

    def quadratic(self) -> ScoreTerms:
        root = np.sqrt(self.weight)
        pulls, rows, width = self.pulls * root, self.rows, len(self.basis)
        coefficients = self.places.coefficients[self.places.fixed :]
        terms = np.empty((len(coefficients), width * (width - 1) // 2, len(root)))
        for i in range(1, width):
            pairs, partners = terms[:, i * (i - 1) // 2 : i * (i + 1) // 2], slice(1, i + 1)
            np.multiply(pulls[:, i, None], rows[:, partners], out=pairs[: len(pulls)])
            pairs[: len(pulls)] += rows[:, i, None] * pulls[:, partners]
            np.multiply(self._spread(i, partners), 2 * root, out=pairs[len(pulls) :])
            pairs[:, -1] *= 0.5**0.5
        return ScoreTerms(coefficients, terms)

    def _spread(self, row: int, columns: slice) -> Floats:
        spread = np.einsum("sckt,sikt->scit", self.scaled[:, :, row], self.residual[:, columns])
        sections, count, width, _ = spread.shape
        return self.table.tiles.sum(spread).reshape(sections * count, width, len(self.weight))

    def add_mean_hessian(self, hessian: Floats) -> None:
        """Add the posterior mean of the complete-data Hessian."""
        table, places = self.table, self.places
        weight, basis = table.tiles.spread(self.weight), table.tiles.spread(self.basis)
        moments = np.einsum("dit,eit->det", basis, basis * -weight)
        design, dimension = self.design[:, places.used_column], places.used_dimension
        edges = dimension.searchsorted(np.arange(len(basis) + 1)).tolist()
        used = len(dimension)
        block = np.empty(places.in_blocks.shape)
        for moment, start, stop in zip(moments, edges, edges[1:], strict=False):
            later = design[:, start:] * moment[dimension[start:], None]
            products = _inner(design[:, start:stop], later)
            block[:, start:stop, start:used] = products
            block[:, start:used, start:stop] = products.transpose(0, 2, 1)
        scale = table.scale * (2 * weight)
        fitted = np.einsum("sikt,dit->sdkt", self.residual, basis)
        block[:, used:, :used] = _inner(scale, design * fitted[:, dimension])
        block[:, :used, used:] = block[:, used:, :used].transpose(0, 2, 1)
        block[:, used:, used:] = -_inner(scale, self.squares)
        hessian[places.in_hessian] += block[places.in_blocks]


def _inner(first: Floats, second: Floats) -> Floats:
    """Each section's cross-products of columns, over depth and tiles."""
    sections, columns, depth, tiles = first.shape
    second = second.reshape(sections, second.shape[1], depth * tiles)
    return product(first.reshape(sections, columns, depth * tiles), second.transpose(0, 2, 1))
