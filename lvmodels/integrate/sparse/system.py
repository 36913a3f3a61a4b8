"""The precision ``H = I + Z'WZ`` of all the effects, factored.

In the blocks of the first grouping and the rest (Bates and others 2025, MixedModels.jl)::

    H = [D  A]      B = inv(D) A,      C = inv(E - A' B),      inv(H) = [inv(D) + B C B'  -B C]
        [A' E]                                                          [-C B'              C ]

``D`` is block diagonal, ``A`` sparse and ``C`` dense. Of ``inv(H)`` only the pattern is formed.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy import linalg, sparse

from lvmodels.arrays import Floats
from lvmodels.integrate.sparse.pattern import Blocks, Pattern, product

# The entries of dense blocks that second derivatives may hold at once: 800 MB.
_MOST_HELD = 100_000_000
# Where the data explain less of an effect's variance, ``I - inv(H)`` keeps under ten digits.
_LEAST_EXPLAINED = 1e-6


class System:
    """For (dimensions, rows) ``slopes`` and a weight for each row, which may be negative.

    Raises `numpy.linalg.LinAlgError` unless ``H`` is finite and positive definite.
    """

    def __init__(
        self, pattern: Pattern, slopes: Floats, weights: Floats, added: Blocks | None = None
    ) -> None:
        self.pattern, self.slopes, self.weights = pattern, slopes, weights
        first, between, rest = pattern.products(dict(enumerate(slopes * (weights / 2))), slopes)
        if added is not None:
            first, between, rest = first + added.first, between + added.between, rest + added.rest
        lower = np.linalg.cholesky(first.T + np.eye(len(first)))
        self._first_root = np.linalg.inv(lower).T  # times its transpose, inv(D)
        self._first_inverse = np.einsum("acu,bcu->abu", self._first_root, self._first_root)
        self._regression = pattern.times_blocks(self._first_inverse, between)  # B
        rest -= pattern.gram(between, self._regression)
        rest.flat[:: len(rest) + 1] += 1
        self._lower = linalg.cholesky(rest.T, lower=True, overwrite_a=True, check_finite=False)
        #: For each effect, its part of the log-determinant.
        self.log_pivots = 2 * np.log(np.append(np.einsum("uaa->au", lower), self._lower.diagonal()))
        self.logdet = float(self.log_pivots.sum())
        if not np.isfinite(self.logdet):
            raise np.linalg.LinAlgError("The precision of the effects is not finite.")

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """``Z``: (rows, effects)."""
        return self.pattern.matrix(self.slopes)

    def solve(self, right: Floats) -> Floats:
        """``inv(H)`` times (effects,) or (effects, columns)."""
        first, rest = np.split(right, [self.pattern.n_first])
        rest = rest - self._regression_matrix.T @ first
        if len(rest):
            rest = linalg.cho_solve((self._lower, True), rest, check_finite=False)
        return self._joined(self._first_inverse, first, rest)

    def effects(self, natural: Floats) -> Floats:
        """``inv(H) Z' natural``. For weighted residuals it is the effects' posterior mean."""
        return self.solve(self.matrix.T @ natural)

    def correlate(self, normals: Floats) -> Floats:
        """Independent standard normals, (effects, columns), as draws with covariance ``inv(H)``."""
        first, rest = np.split(normals, [self.pattern.n_first])
        if len(rest):
            rest = linalg.solve_triangular(self._lower, rest, lower=True, trans="T")
        return self._joined(self._first_root, first, rest)

    def _joined(self, blocks: Floats, first: Floats, rest: Floats) -> Floats:
        by_unit = first.reshape(*blocks.shape[1:], *first.shape[1:])
        first = np.einsum("abu,bu...->au...", blocks, by_unit).reshape(first.shape)
        return np.concatenate([first - self._regression_matrix @ rest, rest])

    @cached_property
    def _regression_matrix(self) -> Floats:
        return self.pattern.as_matrix(self._regression)

    # ---- The inverse on the pattern

    @cached_property
    def rest_covariance(self) -> Floats:
        """``C``"""
        if not len(self._lower):
            return self._lower
        half = linalg.lapack.dpotri(self._lower, lower=True)[0]
        whole = half.T + half
        whole.flat[:: len(whole) + 1] /= 2
        return whole

    @cached_property
    def between_covariance(self) -> Floats:
        return -self.pattern.times_dense(self._regression, self.rest_covariance)

    def unit_covariance(self, level: int) -> Floats:
        """(the level's dimensions, the same, its units)."""
        pattern = self.pattern
        if level != pattern.level:
            places = pattern.places(level) - pattern.n_first
            return self.rest_covariance[places[:, None], places]
        found = self._first_inverse.copy()
        for a, b in np.ndindex(found.shape[:2]):
            products = self.between_covariance[a] * self._regression[b]
            found[a, b] -= np.bincount(pattern.cell_unit, products, pattern.n_units)
        return found

    @cached_property
    def row_covariance(self) -> Floats:
        """(dimensions, dimensions, rows): that of each row's own ``u``."""
        pattern, first = self.pattern, self.pattern.first
        found = np.zeros((len(self.slopes), *self.slopes.shape))
        if len(first):
            own = np.take(self.unit_covariance(pattern.level), pattern.unit, axis=2)
            found[first[:, None], first] = own * pattern.first_share**2
        for slot in pattern.slots:
            own = np.take(self.between_covariance, slot.cell, axis=1)
            found[first, slot.dimension] += own * (pattern.first_share * slot.share)
            found[slot.dimension, first] = found[first, slot.dimension]
        for one, other in combinations_with_replacement(pattern.slots, 2):
            own = np.take(self.rest_covariance, one.effect * pattern.n_rest + other.effect)
            own *= one.share * other.share
            found[one.dimension, other.dimension] += own
            if one is not other:
                found[other.dimension, one.dimension] += own
        return found

    @cached_property
    def with_predictor(self) -> Floats:
        """(dimensions, rows): the covariance of each row's own ``u`` with its predictor."""
        return np.einsum("den,en->dn", self.row_covariance, self.slopes)

    @cached_property
    def variance(self) -> Floats:
        """(rows,): that of the predictor."""
        return np.einsum("dn,dn->n", self.with_predictor, self.slopes)

    # ---- Traces for second derivatives

    def trace_products(self, changes: list[dict[int, Floats]]) -> Floats:
        """``trace(inv(H) H_i inv(H) H_j)``, where ``H_i`` comes from a change in the slopes.

        Each change lists the dimensions that it has.
        """
        count, weighted = len(changes), self.slopes * self.weights
        found = np.zeros((count, count))
        held = max(1, _MOST_HELD // (1 + self.pattern.n_rest**2 + self._regression.size))
        for start in range(0, count, held):
            partners = np.empty((min(held, count - start), 0))
            for number in range(start, count):
                left, right = self._whitened(changes[number], weighted)
                if number == start:
                    partners = np.empty((len(partners), len(right)))
                if number - start < len(partners):
                    partners[number - start] = right
                own = partners[: number - start + 1]
                found[number, start : start + len(own)] = own @ left
        return found + np.tril(found, -1).T

    def _whitened(self, change: dict[int, Floats], weighted: Floats) -> tuple[Floats, Floats]:
        """Two vectors. One change's first times another's second is their trace."""
        pattern, regression = self.pattern, self._regression
        first, between, rest = pattern.products(change, weighted)
        moved = pattern.times_blocks(first, regression)
        half = pattern.gram(between - moved / 2, regression)
        rest = product(self.rest_covariance, rest - half - half.T)
        first = np.einsum("abu,bcu->acu", self._first_inverse, first)
        between -= moved
        spread = pattern.times_dense(between, self.rest_covariance)
        spread = 2 * pattern.times_blocks(self._first_inverse, spread)
        return (
            np.concatenate([first, between, rest], axis=None),
            np.concatenate([first.swapaxes(0, 1), spread, rest.T], axis=None),
        )

    def trace_mixings(self, mixings: Floats) -> tuple[Floats, Floats] | None:
        """``trace(E_i' P E_j)`` and ``trace(S_i P S_j P)``, for ``P = I - inv(H)``, ``S = E + E'``.

        Each (dimensions, dimensions) ``E_i`` mixes the effects within each unit. This is None where
        it would lose its digits or need too much memory.
        """
        pattern, levels = self.pattern, self.pattern.dimension_levels
        # It holds a dense block for each pair of the first's dimensions; the other way holds four.
        if (len(pattern.first) ** 2 - 4) * pattern.n_rest**2 > _MOST_HELD:
            return None
        linear, products = np.zeros((2, len(mixings), len(mixings)))
        symmetric = {}
        for level in pattern.members:
            own = mixings[:, levels == level][:, :, levels == level]
            explained = np.eye(own.shape[1]) - self.unit_covariance(level).mean(axis=2)
            used = own.any(axis=(0, 1))
            if np.linalg.eigvalsh(explained[used][:, used]).min(initial=1) < _LEAST_EXPLAINED:
                return None
            size = pattern.problem.levels[level].size
            linear += size * np.einsum("iad,ab,jbd->ij", own, explained, own)
            symmetric[level] = (own + own.swapaxes(1, 2)).reshape(len(own), -1)
        for one, other, sums in self._explained_products():
            left, right = symmetric[one], symmetric[other]
            part = left @ sums.reshape(left.shape[1], -1) @ right.T
            products += part if one == other else part + part.T
        return linear, products

    def _explained_products(self) -> Iterator[tuple[int, int, Floats]]:
        """For two levels, ``[a, b, c, d]``: the sum over units of ``P[aj, ck] P[bj, dk]``."""
        pattern, covariance = self.pattern, self.rest_covariance
        rest = {k: pattern.places(k) - pattern.n_first for k in pattern.members}
        rest.pop(pattern.level, None)

        def rows_of(matrix: Floats, level: int) -> Floats:
            """(..., dimensions, units, columns)"""
            own = matrix[..., rest[level][0, 0] : rest[level][-1, -1] + 1, :]
            return own.reshape(*matrix.shape[:-2], *rest[level].shape, -1)

        def squares(blocks: Floats) -> Floats:
            """From (a, c, pairs of units)."""
            flat = blocks.reshape(blocks.shape[0] * blocks.shape[1], -1)
            return (flat @ flat.T).reshape(blocks.shape[:2] * 2).swapaxes(1, 2)

        def explained(one: int, other: int) -> Floats:
            block = -rows_of(rows_of(covariance, one)[..., None], other)[..., 0]
            if one == other:
                dimensions, units = np.indices(rest[one].shape)
                block[dimensions, units, dimensions, units] += 1
            return block.swapaxes(1, 2)

        for one, other in combinations_with_replacement(rest, 2):
            yield one, other, squares(explained(one, other))
        if not (count := len(pattern.first)):
            return
        spread = np.empty((count, count, *covariance.shape))  # C B_a' B_b
        for a, b in np.ndindex(count, count):
            gram = pattern.gram(self._regression[a : a + 1], self._regression[b : b + 1])
            spread[a, b] = product(covariance, gram)
        for level in rest:
            left = rows_of(spread, level).reshape(count, count, len(rest[level]), -1)
            yield pattern.level, level, left @ rows_of(covariance, level).reshape(left.shape[2:]).T
        within = self.unit_covariance(pattern.level)
        sums = np.tensordot(spread, spread, ((2, 3), (3, 2))) - squares(
            within - self._first_inverse
        )
        yield pattern.level, pattern.level, sums + squares(np.eye(count)[:, :, None] - within)

    def trace_precision(self, left: sparse.csr_array, right: sparse.csr_array) -> float:
        """``trace(left' inv(V) right)``, where ``V = inv(W) + Z Z'``."""
        weights, count = sparse.diags_array(self.weights), self.pattern.n_first
        regression = sparse.csr_array(self._regression_matrix)
        sides = [sparse.csr_array(self.matrix.T @ (weights @ side)) for side in (left, right)]
        one, other = (side[count:] - regression.T @ side[:count] for side in sides)
        total = left.multiply(weights @ right).sum()
        total -= np.vdot((one @ other.T).toarray(), self.rest_covariance)
        units = self.pattern.n_units
        for a, b in np.ndindex(self._first_inverse.shape[:2]):
            one, other = (
                sides[0][a * units : (a + 1) * units],
                sides[1][b * units : (b + 1) * units],
            )
            total -= one.multiply(other).sum(axis=1) @ self._first_inverse[a, b]
        return float(total)
