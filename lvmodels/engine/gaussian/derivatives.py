"""The score and Hessian of whitened clusters, by Louis' identity.

The complete-data score is a quadratic in the standard normals ``e``. Written in the orthonormal
polynomials 1, ``e[i]``, ``e[i] e[j]`` and ``(e[i]**2 - 1) / sqrt(2)``, its constant is the score
and its variance is a sum of squares. A unit keeps the terms that involve its own ``e`` and passes
the others to its parent.
"""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.gaussian.forest import Panel
from lvmodels.engine.gaussian.whitening import Whitened


class Expansion(NamedTuple):
    """The terms of one degree in some coefficients' complete-data scores."""

    coefficients: Ints
    terms: Floats  # (coefficients, polynomials, units), those of outer levels first


def derivatives(states: list[Whitened], count: int, order: int) -> tuple[Floats, Floats | None]:
    """The (coefficients, clusters) scores and, for ``order`` 2, the weighted total Hessian."""
    hessian = np.zeros((count, count)) if order == 2 else None
    by_degree: list[list[Expansion]] = [[], [], []]
    for state in reversed(states):
        tier = state.tier
        for panel, design, residual in zip(
            tier.panels, state.designs, state.residuals, strict=True
        ):
            scores = _PanelScores(state, panel, design[:, :-1], residual)
            by_degree[0].append(scores.constant())
            if hessian is not None:
                by_degree[1].append(scores.linear())
                by_degree[2].append(scores.quadratic())
                scores.add_mean_hessian(hessian)
        outer = tier.own.start - 1
        for degree, inherited in enumerate([1, outer, outer * (outer + 1) // 2]):
            if not by_degree[degree]:
                continue
            coefficients, terms = _join(by_degree[degree])
            if degree and hessian is not None and terms.size:
                own = terms[:, inherited:].reshape(len(terms), -1)
                hessian[coefficients[:, None], coefficients] += own @ own.T
            if state is not states[0]:
                # Terms other than the constant already carry the root of the total weight.
                weight = np.sqrt(tier.weight) if degree else tier.weight
                terms = tier.siblings.sum(terms[:, :inherited] * weight)
            by_degree[degree] = [Expansion(coefficients, terms)]
    by_cluster = np.zeros((count, states[0].tier.size))
    for coefficients, terms in by_degree[0]:
        by_cluster[coefficients] = terms[:, 0]
    return by_cluster, hessian


def _join(expansions: list[Expansion]) -> Expansion:
    if len(expansions) == 1:
        return expansions[0]
    return Expansion(*(np.concatenate(part) for part in zip(*expansions, strict=True)))


class _PanelScores:
    """The complete-data scores of a panel's coefficients, by unit.

    With ``w = [1, *e]``, a coefficient of the mean has the score ``(pull @ w) * (basis @ w)``,
    for its column's ``pull`` and its dimension's row of ``basis``. One of the scale has
    ``w @ spread @ w``.
    """

    def __init__(self, state: Whitened, panel: Panel, design: Floats, residual: Floats) -> None:
        self.panel, self.design, self.residual = panel, design, residual
        self.basis, self.weight = state.basis, state.tier.total_weight
        self.pull = -panel.tiles.sum(np.einsum("sckt,sikt->scit", design, residual))
        self.scaled = panel.scale[:, :, None] * residual[:, None]
        self.index = panel.index[:, :-1]
        self.dimension, self.section, self.column = np.nonzero(self.index.transpose(2, 0, 1) >= 0)
        self.fixed = int(np.count_nonzero(self.dimension == 0))
        self.coefficients = np.concatenate(
            [self.index[self.section, self.column, self.dimension], panel.scale_index.ravel()]
        )
        self.pulls = self.pull[self.section, self.column]
        self.rows = self.basis[self.dimension[self.fixed :]]

    def constant(self) -> Expansion:
        squares = np.einsum("scikt,sikt->sct", self.scaled, self.residual)
        terms = [
            self.pulls[: self.fixed, 0],
            np.einsum("piu,piu->pu", self.pulls[self.fixed :], self.rows),
            self.panel.tiles.sum(squares).reshape(-1, len(self.weight)),
        ]
        return Expansion(self.coefficients, np.concatenate(terms)[:, None])

    def linear(self) -> Expansion:
        pulls, rows = self.pulls[self.fixed :], self.rows
        terms = np.empty((len(self.coefficients), len(self.basis) - 1, len(self.weight)))
        terms[: self.fixed] = self.pulls[: self.fixed, 1:]
        terms[self.fixed : len(self.pulls)] = (
            pulls[:, 1:] * rows[:, :1] + pulls[:, :1] * rows[:, 1:]
        )
        terms[len(self.pulls) :] = 2 * self._spread(0, slice(1, None))
        terms *= np.sqrt(self.weight)
        return Expansion(self.coefficients, terms)

    def quadratic(self) -> Expansion:
        root = np.sqrt(self.weight)
        pulls, rows, width = self.pulls[self.fixed :] * root, self.rows, len(self.basis)
        coefficients = self.coefficients[self.fixed :]
        terms = np.empty((len(coefficients), width * (width - 1) // 2, len(root)))
        for i in range(1, width):
            pairs, partners = terms[:, i * (i - 1) // 2 : i * (i + 1) // 2], slice(1, i + 1)
            np.multiply(pulls[:, i, None], rows[:, partners], out=pairs[: len(pulls)])
            pairs[: len(pulls)] += rows[:, i, None] * pulls[:, partners]
            np.multiply(self._spread(i, partners), 2 * root, out=pairs[len(pulls) :])
            pairs[:, -1] *= np.sqrt(0.5)
        return Expansion(coefficients, terms)

    def _spread(self, row: int, columns: slice) -> Floats:
        spread = np.einsum("sckt,sikt->scit", self.scaled[:, :, row], self.residual[:, columns])
        sections, count, width, _ = spread.shape
        return self.panel.tiles.sum(spread).reshape(sections * count, width, len(self.weight))

    def add_mean_hessian(self, hessian: Floats) -> None:
        """Add the posterior mean of the complete-data Hessian."""
        panel, design, residual, index = self.panel, self.design, self.residual, self.index
        sections, columns, width = index.shape
        weight = panel.tiles.spread(self.weight)
        basis = panel.tiles.spread(self.basis)
        moments = np.einsum("dit,eit->det", basis, basis * weight)
        # The entries of C that any section uses, then the scale's coefficients.
        dimension, column = np.nonzero((index >= 0).any(axis=0).T)
        used = len(column)
        numbers = np.concatenate([index[:, column, dimension], panel.scale_index], axis=1)
        block = np.empty((sections, numbers.shape[1], numbers.shape[1]))
        design = design[:, column]
        for d in range(width):
            mine = slice(*np.searchsorted(dimension, [d, d + 1]))
            products = _inner(
                design[:, mine], design[:, mine.start :] * moments[d, dimension[mine.start :], None]
            )
            block[:, mine, mine.start : used] = -products
            block[:, mine.start : used, mine] = -products.transpose(0, 2, 1)
        scale = panel.scale * (2 * weight)
        fitted = np.einsum("sikt,dit->sdkt", residual, basis)
        block[:, used:, :used] = _inner(scale, design * fitted[:, dimension])
        block[:, :used, used:] = block[:, used:, :used].transpose(0, 2, 1)
        squares = np.einsum("scikt,sikt->sckt", self.scaled, residual)
        block[:, used:, used:] = -_inner(scale, squares)
        s, i, j = np.nonzero((numbers[:, :, None] >= 0) & (numbers[:, None] >= 0))
        hessian[numbers[s, i], numbers[s, j]] += block[s, i, j]


def _inner(first: Floats, second: Floats) -> Floats:
    """Each section's cross-products of columns, over depth and tiles."""
    rows = first.shape[2] * first.shape[3]
    first, second = (array.reshape(*array.shape[:2], rows) for array in (first, second))
    return first @ second.transpose(0, 2, 1)
