"""The precision ``H = I + Z'WZ`` of all the effects, factored.

The first effects are eliminated by `Stages`, which leaves the rest a dense Schur complement, as in
MixedModels.jl (Bates and others 2025). Of ``inv(H)`` only the pattern and those blocks are formed.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.sparse.coupling import Coupling
from lvmodels.integrate.sparse.dense import Cholesky
from lvmodels.integrate.sparse.pattern import Pattern
from lvmodels.integrate.sparse.stages import Stages

# Numbers in a batch of dense products with a block (32 MB).
_HELD = 4_000_000


class System:
    """For (dimensions, rows) ``slopes`` and a weight for each row, which may be negative.

    ``added`` is a symmetric matrix for each row, (slots, slots, rows), that joins ``H``.
    Raises `numpy.linalg.LinAlgError` unless ``H`` is finite and positive definite.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, pattern: Pattern, slopes: Floats, weights: Floats, added: Floats | None = None
    ) -> None:
        self.pattern, self.slopes, self.weights = pattern, slopes, weights
        own = [slopes[slot.dimension] * slot.share for slot in pattern.slots]
        weighted = [slope * weights for slope in own]
        matrix = pattern.summed((j, k, weighted[j] * own[k]) for j, k in pattern.entries)
        if added is not None:
            matrix += pattern.summed((j, k, added[j, k]) for j, k in pattern.entries)
        self.stages = Stages(pattern, matrix)
        self._stored = np.zeros(pattern.n_stored + 1)
        self._stored[pattern.stored] = matrix[pattern.rest]
        self.factors: list[Cholesky] = []  # of each block
        for number, block in enumerate(pattern.blocks):
            dense = self._stored[block.storage].reshape(block.size, block.size)
            dense.flat[:: block.size + 1] += 1
            for coupling, half, ratios in self.on_cells(number, matrix, self.stages.factor):
                coupling.subtract_gram(dense, 2 * half, ratios)
            self.factors.append(Cholesky(dense, block.tiles))
        pivots = [self.stages.pivots, *(factor.diagonal**2 for factor in self.factors)]
        #: For each effect, its part of the log-determinant.
        self.log_pivots = np.log(np.concatenate(pivots))
        self.logdet = float(self.log_pivots.sum())
        if not np.isfinite(self.logdet):
            raise np.linalg.LinAlgError("The precision of the effects is not finite.")

    def on_cells(
        self, block: int, one: Floats, other: Floats
    ) -> Iterator[tuple[Coupling, Floats, Floats]]:
        """A block's couplings, each with views of two matrices on its (..., stages, cells)."""
        for tier in self.pattern.tiers:
            coupling, shape = tier.couplings[block], (len(tier.stages), len(tier.cell_unit))
            left, right = (x[..., tier.cells].reshape(*x.shape[:-1], *shape) for x in (one, other))
            yield coupling, left[..., coupling.cells], right[..., coupling.cells]

    @cached_property
    def _regressions(self) -> list[list[tuple[Ints, Any]]]:
        """For each block, its couplings' effects, and their ``l`` as a matrix."""
        factor = self.stages.factor
        return [
            [
                (one.effects, one.matrix(own))
                for one, own, _ in self.on_cells(number, factor, factor)
            ]
            for number in range(len(self.factors))
        ]

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """``Z``: (rows, effects)."""
        return self.pattern.matrix(self.slopes)

    @cached_property
    def transposed(self) -> sparse.csc_array:
        return self.matrix.T

    def solve(self, right: Floats) -> Floats:
        """``inv(H)`` times (effects,) or (effects, columns)."""
        return self.correlate(self.whiten(right))

    def effects(self, natural: Floats) -> Floats:
        """``inv(H) Z' natural``. For weighted residuals it is the effects' posterior mean."""
        return self.solve(self.transposed @ natural)

    def whiten(self, right: Floats) -> Floats:
        """``inv(L)`` times (effects,) or (effects, columns), where ``H = L L'``."""
        found = np.array(right.reshape(len(right), right.size // len(right)), float, order="C")
        self.stages.forward(found)
        for number, block in enumerate(self.pattern.blocks if found.size else ()):
            rest = found[block.effects]
            for effects, regression in self._regressions[number]:
                rest -= regression.T @ found[effects]
            self.factors[number].forward(rest)
        found[: self.pattern.n_first] /= self._roots
        return found.reshape(right.shape)

    def correlate(self, normals: Floats) -> Floats:
        """The same by ``inv(L')``, which gives independent normals the covariance ``inv(H)``."""
        found = np.array(normals.reshape(len(normals), normals.size // len(normals)), order="C")
        found[: self.pattern.n_first] /= self._roots
        for number, block in enumerate(self.pattern.blocks if found.size else ()):
            rest = found[block.effects]
            self.factors[number].backward(rest)
            for effects, regression in self._regressions[number]:
                found[effects] -= regression @ rest
        self.stages.backward(found)
        return found.reshape(normals.shape)

    @cached_property
    def _roots(self) -> Floats:
        return np.sqrt(self.stages.pivots)[:, None]

    def eliminated(self, right: sparse.csc_array) -> sparse.csr_array:
        """The stages' part of `whiten` for sparse (effects, columns), not yet over their roots."""
        term = right
        for _ in range(self.pattern.n_stages):  # inv(I + N) is a finite series
            term = -self._ratios @ term
            right = right + term
        return sparse.csr_array(right)

    @cached_property
    def _ratios(self) -> sparse.csc_array:
        """(effects, effects): each stage's ``l``, in its columns."""
        pattern, factor = self.pattern, self.stages.factor
        values, (rows, columns) = np.zeros(len(factor)), np.zeros((2, len(factor)), dtype=int)
        seen = self.weights != 0  # a row to predict may name a new unit by another's number
        for (j, k), entry in pattern.entries.items():
            if j < min(k, pattern.n_stages):
                own, later, effect = entry[seen], pattern.slots[k].effect, pattern.slots[j].effect
                values[own], rows[own], columns[own] = factor[own], later[seen], effect[seen]
        return sparse.csc_array((values, (rows, columns)), (pattern.size, pattern.size))

    def covariance_of(self, selectors: list[sparse.csr_array]) -> Floats:
        """`row_covariance` for any rows, at far more cost than for those on the pattern."""
        pattern, count, _ = self.pattern, selectors[0].shape[0], self.inverses
        found = np.zeros((len(selectors), len(selectors), count))
        pairs = list(combinations_with_replacement(range(len(selectors)), 2))
        width = max(1, _HELD // max([1, *(block.size for block in pattern.blocks)]))
        for start in range(0, count, width):
            out = found[:, :, start : start + width]
            sides = [self.eliminated(own[start : start + width].T) for own in selectors]
            first = [side[: pattern.n_first] for side in sides]
            for a, b in pairs:
                out[a, b] = first[a].multiply(first[b]).T @ (1 / self.stages.pivots)
            for block, factor in zip(pattern.blocks, self.factors, strict=True):
                rest = [sparse.csc_array(side[block.effects].T) for side in sides]
                for tile in factor.tiles:
                    products = [factor.times_inverse(side, tile) for side in rest]
                    for a, b in pairs:
                        out[a, b] += rest[a][:, tile].multiply(products[b]).sum(axis=1)
        for a, b in pairs:
            found[b, a] = found[a, b]
        return found

    # ---- The inverse on the pattern

    @cached_property
    def inverses(self) -> Floats:
        """The blocks of ``inv(H)``, to be read at `Pattern.stored_at`."""
        for factor in self.factors:
            factor.invert()
        return self._stored

    @cached_property
    def covariance(self) -> Floats:
        """``inv(H)`` on the pattern."""
        pattern = self.pattern
        found = np.empty(pattern.n_entries)
        found[pattern.rest] = self.inverses[pattern.stored]
        self.stages.invert(found, self.times_inverses(self.stages.factor))
        return found

    def times_inverses(self, matrix: Floats) -> Floats:
        """The matrix's cells times the blocks, once those are `inverses`; zero off the cells."""
        found = np.zeros(matrix.shape)
        for number, factor in enumerate(self.factors):
            for coupling, values, out in self.on_cells(number, matrix, found):
                if values.size:
                    stacked = values.reshape(-1, values.shape[-1])
                    out[:] = coupling.times_inverse(stacked, factor).reshape(out.shape)
        return found

    def unit_covariance(self, level: int) -> Floats:
        """(the level's dimensions, the same, its units)."""
        pattern = self.pattern
        for tier in pattern.tiers:
            if tier.level == level:
                spans = [
                    pattern.spans[min(a, b)][max(a, b)] for a in tier.stages for b in tier.stages
                ]
                found = np.array([self.covariance[span] for span in spans])
                return found.reshape(len(tier.stages), -1, tier.size)
        places = pattern.places(level)
        return self.inverses[pattern.stored_at(places[:, None], places)]

    @cached_property
    def slot_covariance(self) -> Floats:
        """(slots, slots, rows): that of the effects which each row involves."""
        pattern = self.pattern
        found = np.empty((len(pattern.slots), len(pattern.slots), pattern.n_rows))
        for (j, k), entry in pattern.entries.items():
            found[j, k] = found[k, j] = self.covariance.take(entry)
        return found

    @cached_property
    def row_covariance(self) -> Floats:
        """(dimensions, dimensions, rows): that of each row's own ``u``."""
        found = np.zeros((len(self.slopes), *self.slopes.shape))
        for one, other, covariance in self._by_row():
            found[one, other] += covariance
        return found

    @cached_property
    def with_predictor(self) -> Floats:
        """(dimensions, rows): the covariance of each row's own ``u`` with its predictor."""
        found = np.zeros(self.slopes.shape)
        for one, other, covariance in self._by_row():
            found[one] += covariance * self.slopes[other]
        return found

    def _by_row(self) -> Iterator[tuple[int, int, Floats]]:
        """For every two slots, their dimensions and their term of `row_covariance`."""
        for (j, k), entry in self.pattern.entries.items():
            one, other = self.pattern.slots[j], self.pattern.slots[k]
            covariance = self.covariance.take(entry)
            covariance *= one.share * other.share
            yield one.dimension, other.dimension, covariance
            if j != k:
                yield other.dimension, one.dimension, covariance

    @cached_property
    def variance(self) -> Floats:
        """(rows,): that of the predictor."""
        return np.einsum("dn,dn->n", self.with_predictor, self.slopes)
