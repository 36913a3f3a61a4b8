"""Each cell's log-density and its derivatives, at every node of its factor."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.integrate.grid.cells import FactorCells, SectionBatch

# A log-density this far below its cell's largest is cut off. The node then has no weight, and
# matrix products meet no infinity.
_DEPTH = 1e4
# Second differences below this are the rounding of a straight line.
_ROUNDING = 1e-10


class LinearScores(NamedTuple):
    """A complete cluster's score as ``common + constant + (rates @ compact counts) * factor``."""

    common: Floats  # (coefficients, nodes)
    rates: Floats  # for the slopes only; the other coefficients' are zero


class CellTable:
    """One factor's cells at given coefficients. A cell that no node allows makes its values NaN.

    ``basis`` is (functions, nodes): ones, then the factor's values or each class's indicator. A
    predictor is a linear combination of these functions.
    """

    def __init__(
        self,
        factor: FactorCells,
        coefficients: Floats,
        basis: Floats,
        order: int,
        depth: float = _DEPTH,
    ) -> None:
        self.factor, self.nodes, self._basis = factor, basis[1], basis
        self.coefficients = coefficients[factor.coefficients]
        self._value = np.empty((len(factor.constant), len(self.nodes)))
        #: For each batch, (sections, cells, coefficients, nodes)
        self.scores: list[Floats] = []
        self._second: list[Floats] = []
        for batch in factor.batches:
            self._tabulate(batch, order, depth)
        #: The log-densities, constants included, that multiply `CellCounts.compact`
        self.compact_value = factor.expansion.T @ (self._value + factor.constant[:, None])

    def _tabulate(self, batch: SectionBatch, order: int, depth: float) -> None:
        sections, predictors, functions, cells, size = batch.design.shape
        coefficients = self.coefficients[batch.coefficients].reshape(sections, size)
        eta = np.einsum("skacp,sp->ksca", batch.design, coefficients) @ self._basis
        eta += batch.offset.swapaxes(0, 1)[..., None]
        density = batch.family.derivatives(batch.y, batch.trials, list(eta), order)
        floor = np.fmax.reduce(density.value, axis=-1, keepdims=True) - depth
        kept = density.value > floor
        self._value[batch.cells] = np.where(kept, density.value, floor).reshape(
            sections * cells, -1
        )
        if order >= 1:
            first = np.zeros((sections, cells, predictors, 1, len(self.nodes)))
            for k, derivative in density.first.items():
                np.copyto(first[:, :, k, 0], derivative, where=kept)
            by_function = (first * self._basis).reshape(sections, cells, functions * predictors, -1)
            design = batch.design.reshape(sections, functions * predictors, cells, size)
            self.scores.append(design.transpose(0, 2, 3, 1) @ by_function)
        if order >= 2:
            second = np.zeros((predictors, predictors, *kept.shape))
            for (j, k), derivative in density.second.items():
                np.copyto(second[j, k], derivative, where=kept)
                second[k, j] = second[j, k]
            self._second.append(second)

    def total_score(self, mass: Floats) -> Floats:
        """The complete-data score of expected `CellCounts.compact` at each node."""
        mass = self.factor.expansion @ mass
        parts = [
            np.einsum("scpq,scq->sp", score, mass[batch.cells].reshape(*score.shape[:2], -1))
            for batch, score in zip(self.factor.batches, self.scores, strict=True)
        ]
        return np.concatenate(parts, axis=None)

    def total_hessian(self, mass: Floats) -> Floats:
        """The complete-data Hessian of expected `CellCounts.compact` at each node."""
        mass = self.factor.expansion @ mass
        hessian = np.zeros((len(self.coefficients),) * 2)
        products = (self._basis[:, None] * self._basis).reshape(-1, len(self.nodes))
        for batch, second in zip(self.factor.batches, self._second, strict=True):
            sections, predictors, functions, cells, size = batch.design.shape
            weighted = second * mass[batch.cells].reshape(sections, cells, -1)
            moments = (weighted @ products.T).reshape(*weighted.shape[:-1], functions, functions)
            inner = predictors * functions
            moments = moments.transpose(2, 3, 0, 4, 1, 5).reshape(sections, cells, inner, inner)
            design = batch.design.reshape(sections, inner, cells, size).swapaxes(1, 2)
            shape = sections, cells * inner, size
            blocks = design.reshape(shape).swapaxes(1, 2) @ (moments @ design).reshape(shape)
            place = batch.coefficients.start + np.arange(sections * size).reshape(sections, size)
            hessian[place[:, :, None], place[:, None, :]] = blocks
        return hessian

    def cluster_scores(self, counts: Floats, weights: Floats) -> Floats:
        """(coefficients, clusters): each cluster's score, summed with (nodes, clusters) weights."""
        clusters = counts.shape[1]
        sums = np.empty((len(self.coefficients), clusters), dtype=weights.dtype)
        scores = self._single_scores if weights.dtype == np.float32 else self.scores
        for batch, score in zip(self.factor.batches, scores, strict=True):
            sections, cells, size, nodes = score.shape
            np.einsum(
                "scpn,scn->spn",
                (score.reshape(-1, nodes) @ weights).reshape(sections, cells, size, clusters),
                counts[batch.cells].reshape(sections, cells, clusters),
                out=sums[batch.coefficients].reshape(sections, size, clusters),
            )
        return sums

    def node_scores(self, counts: Floats) -> Floats:
        """(coefficients, nodes, clusters): every cluster's score at every node."""
        parts = []
        for batch, score in zip(self.factor.batches, self.scores, strict=True):
            sections, cells, size, nodes = score.shape
            by_cell = score.reshape(sections, cells, size * nodes).swapaxes(1, 2)
            sums = by_cell @ counts[batch.cells].reshape(sections, cells, -1)
            parts.append(sums.reshape(sections * size, nodes, counts.shape[1]))
        return np.concatenate(parts)

    @cached_property
    def scale_score(self) -> Floats:
        """(cells, nodes): the score for growing all loadings in proportion, or faster if small."""
        direction = self.coefficients * self.factor.slopes
        typical = np.sqrt(direction @ direction / max(self.factor.slopes.sum(), 1))
        if 0 < typical < 1:
            direction /= typical
        parts = []
        for batch, score in zip(self.factor.batches, self.scores, strict=True):
            along = direction[batch.coefficients].reshape(len(score), -1)
            parts.append(np.einsum("scpq,sp->scq", score, along).reshape(-1, len(self.nodes)))
        return np.concatenate(parts)

    @cached_property
    def linear_scores(self) -> LinearScores | None:
        """The scores in that form, which they have for canonical links without covariates."""
        common = []
        rates = np.zeros((len(self.coefficients), len(self.factor.constant)))
        for batch, score in zip(self.factor.batches, self.scores, strict=True):
            sections, cells, size, nodes = score.shape
            differences = score - score[:, :1]
            if not np.abs(np.diff(differences, 2)).max(initial=0) < _ROUNDING:
                return None
            common.append(score[:, 0].reshape(-1, nodes))
            rows = batch.coefficients.start + np.arange(sections * size).reshape(sections, 1, size)
            columns = batch.cells.start + np.arange(sections * cells).reshape(sections, cells, 1)
            rates[rows, columns] = (differences[..., -1] - differences[..., 0]) / np.ptp(self.nodes)
        return LinearScores(
            np.concatenate(common), rates[self.factor.slopes] @ self.factor.expansion
        )

    @cached_property
    def _single_scores(self) -> list[Floats]:
        return [score.astype(np.float32) for score in self.scores]
