"""``M = X' inv(V) X`` and its derivatives in a nested model, from the whitened forest.

Rows are divided by their sigma, so ``V = I + Z Z'``. Take a column of ``X`` as the response, with
the posterior mean ``U`` of the dimensions and the residuals ``R = X - Z U``. Then::

    M = R'R + U'U,  the least of  |X - Z u|**2 + |u|**2

In the whitened variables ``e`` the Hessian of half that sum is the identity, and ``Z u`` has the
slopes ``A``. A coefficient that puts the column ``z`` on the dimension ``d`` has ``Y = z U[d]`` and
``N = z'R``; one that puts ``s`` on log sigma has ``Y = 2 s R``. With ``F = A'Y - N basis[d]``::

    Q_ij = Y_i'Y_j - F_i'F_j + N_i'N_j,                 the last for one dimension only
    d2M / dc_i dc_j = 2 (Y_i'Y_j - F_i'F_j) - Y_i'Y_j,  the last for two of log sigma only

In subscripts, i is the coefficient, m the column of ``X``, c a column of the data, d and e are
dimensions, k is the row of a tile, t the tile and u the unit.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints, product
from lvmodels.core.problem import Problem
from lvmodels.core.weights import observation_weights
from lvmodels.integrate.gaussian.forest import CONSTANTS, Segments
from lvmodels.integrate.gaussian.whitening import Whitened, derivatives
from lvmodels.integrate.linear import FixedInformation
from lvmodels.parallel import map_blocks

# Under this posterior SD the residuals lose too many digits, which a second step restores.
_SHARP = 1e-2


class _Square(NamedTuple):
    """Adds ``sign * terms[i]' terms[j]`` to a matrix of matrices, for these coefficients."""

    sign: float
    coefficients: Ints | slice
    terms: Floats  # (coefficients, columns of X, ...)


class _Rows(NamedTuple):
    """One section's rows in a block. Coefficients are numbered among those that vary."""

    level: int
    tiles: Segments
    root_weight: Floats  # (tiles,)
    slopes: Floats  # (e, k, t): A
    residuals: Floats  # (m, k, t): R
    latent: Ints  # the coefficients on dimensions
    dimension: Ints
    columns: Floats  # (i, k, t): z
    of_scale: Ints  # the coefficients of log sigma
    scale: Floats  # (i, k, t): s


class NestedInformation(FixedInformation):
    def __init__(
        self, problem: Problem, blocks: Iterable["InformationBlock"], varying: Ints, of_scale: Ints
    ) -> None:
        self._problem, self._blocks = problem, list(blocks)
        self.varying, self._of_scale = varying, of_scale
        self.value = sum((block.value for block in self._blocks), np.zeros(()))
        self.slopes = sum((block.slopes for block in self._blocks), np.zeros(()))

    def curvature(self, root: Floats) -> Floats:
        def traces(block: InformationBlock) -> Floats:
            return self._traces(block.second_derivatives(), root)

        each = map_blocks(traces, self._blocks, threaded=len(self._blocks) > 2)
        return 2 * sum(each, np.zeros(()))

    def products(self, root: Floats) -> Floats:
        total = np.zeros_like(self.value)
        for sign, own, terms in self._products():
            mixed = np.tensordot(terms, root[own], (0, 0))
            total += sign * _gram(mixed)
        return total

    def expected_information(self, root: Floats) -> Floats:
        information = np.sum([block.information() for block in self._blocks], axis=0)
        # Sufficient statistics have fewer rows than the data, so the rows are counted here.
        start = 0
        for section, live in zip(self._problem.sections, self._problem.live(), strict=True):
            log_sigma = section.predictors[1]
            scale = log_sigma.design[:, live[log_sigma.columns, 0]]
            scale = scale if section.row is None else scale[section.row]
            own, start = self._of_scale[start : start + scale.shape[1]], start + scale.shape[1]
            weights = observation_weights(self._problem, section)
            information[np.ix_(own, own)] += 2 * (scale.T * weights) @ scale
        return information - self._traces(self._products(), root)

    def _products(self) -> Iterator[_Square]:
        return (square for block in self._blocks for square in block.products())

    def _traces(self, squares: Iterable[_Square], root: Floats) -> Floats:
        rotated = (
            one._replace(terms=root.T @ _flat(one.terms, 2)) for one in squares if one.terms.size
        )
        return _sum_of(rotated, len(self.varying))


class InformationBlock:
    """Whole clusters."""

    def __init__(self, states: list[Whitened], effects: Floats, varying: Ints) -> None:
        """``effects`` has a row for each coefficient, and then rows of zeros for `CONSTANTS`."""
        self.forest = forest = [state.level for state in states]
        self.states, self.varying, self.size = states, varying, len(varying)
        self.count, self.width = len(effects) - len(CONSTANTS), effects.shape[1]
        self.roots = [np.sqrt(level.total_weight) for level in forest]
        self.rows: list[_Rows] = []
        for number, state in enumerate(self.states):
            for table, designs, residuals in zip(
                state.level.tables, state.designs, state.residuals, strict=True
            ):
                places, root = table.places, table.tiles.spread(self.roots[number])
                for section, (design, index) in enumerate(zip(designs, places.index, strict=True)):
                    x = product(effects[index[:, 0]].T, _flat(design, 1))
                    x = x.reshape(-1, *design.shape[1:])
                    column, dimension = np.nonzero(index[:, 1:] >= 0)
                    latent = varying.searchsorted(index[column, 1 + dimension])
                    of_scale = varying.searchsorted(places.scale_index[section])
                    common = number, table.tiles, root, residuals[section, 1:], x
                    own = latent, dimension, design[column], of_scale, table.scale[section]
                    self.rows.append(_Rows(*common, *own))
        # U, for all of a unit's dimensions: (d, m, u)
        self.means = [np.zeros((level.own.stop - 1, self.width, level.size)) for level in forest]
        self._solve()
        if min(state.basis.diagonal().min(initial=1) for state in self.states) < _SHARP:
            self._solve()
        # N, by the units that hold the rows: (i, m, u)
        self.pulls = [
            rows.tiles.sum(np.einsum("ikt,mkt->imt", rows.columns, rows.residuals))
            for rows in self.rows
        ]
        self.value, self.slopes = self._value(), self._slopes()

    def _solve(self) -> None:
        """A Newton step to the posterior means, which leaves residuals in place of ``X``."""
        steps = []
        for state, means in zip(self.states, self.means, strict=True):
            own = state.level.own.start
            steps.append(-np.einsum("deu,dmu->emu", state.basis[own:, 1:], means[own - 1 :]))
        for rows in self.rows:
            pulls = np.einsum("ekt,mkt->emt", rows.slopes, rows.residuals)
            steps[rows.level] += rows.tiles.sum(pulls)
        for number, (state, step) in enumerate(zip(self.states, self._upwards(steps), strict=True)):
            if number:
                step[: state.level.own.start - 1] = state.level.siblings.spread(steps[number - 1])
            self.means[number] += np.einsum("deu,emu->dmu", state.basis[1:, 1:], step)
        for rows in self.rows:
            fitted = np.einsum("ekt,emt->mkt", rows.slopes, rows.tiles.spread(steps[rows.level]))
            np.subtract(rows.residuals, fitted, out=rows.residuals)

    def _upwards(self, by_level: list[Floats]) -> list[Floats]:
        """Add to each level's (e, ..., u) what the units within it have on those dimensions."""
        for number in range(len(by_level) - 1, 0, -1):
            level, above = self.forest[number], by_level[number - 1]
            above += level.siblings.sum(by_level[number][: len(above)] * level.weight)
        return by_level

    def _value(self) -> Floats:
        total = np.zeros((self.width, self.width))
        for rows in self.rows:
            total += _gram(rows.residuals * rows.root_weight)
        for level, means, root in zip(self.forest, self.means, self.roots, strict=True):
            total += _gram(means[level.own.start - 1 :].swapaxes(0, 1) * root)
        return total

    def _slopes(self) -> Floats:
        half = np.zeros((self.size, self.width, self.width))
        for rows, pulls in zip(self.rows, self.pulls, strict=True):
            weighted = pulls * self.forest[rows.level].total_weight
            half[rows.latent] -= weighted @ self.means[rows.level][rows.dimension].swapaxes(1, 2)
            scaled = rows.scale[:, None] * (rows.residuals * rows.root_weight**2)
            half[rows.of_scale] -= _flat(scaled, 2) @ _flat(rows.residuals, 1).T
        return half + half.swapaxes(1, 2)

    def second_derivatives(self) -> Iterator[_Square]:
        """Half those of ``M``."""
        yield from self._common()
        for rows in self.rows:
            scaled = rows.scale[:, None] * (rows.residuals * rows.root_weight)
            yield _Square(-2, rows.of_scale, scaled)

    def products(self) -> Iterator[_Square]:
        yield from self._common()
        for dimension, holder in self._dimensions():
            totals = self._zeros(self.width, depth=1)[holder:]
            for rows, pulls in zip(self.rows, self.pulls, strict=True):
                if (on := rows.dimension == dimension).any():
                    totals[rows.level - holder][0, rows.latent[on]] += pulls[on]
            total = totals[-1]
            for level, above in zip(self.forest[:holder:-1], totals[-2::-1], strict=True):
                total = above + level.siblings.sum(total * level.weight)
            yield _Square(1, slice(None), total[0] * self.roots[holder])

    def _common(self) -> Iterator[_Square]:
        """``Y'Y - F'F``."""
        mixed = self._zeros(self.width)
        for rows, pulls in zip(self.rows, self.pulls, strict=True):
            means = rows.tiles.spread(self.means[rows.level][rows.dimension])
            changes = np.concatenate(
                [
                    rows.columns[:, None] * means[:, :, None],
                    2 * rows.scale[:, None] * rows.residuals,
                ]
            )
            own, total = np.append(rows.latent, rows.of_scale), mixed[rows.level]
            total[:, own] += rows.tiles.sum(np.einsum("ekt,imkt->eimt", rows.slopes, changes))
            basis = self.states[rows.level].basis[1 + rows.dimension, 1:]
            total[:, rows.latent] -= np.einsum("ieu,imu->eimu", basis, pulls)
            yield _Square(1, own, changes * rows.root_weight)
        for level, total, root in zip(self.forest, self._upwards(mixed), self.roots, strict=True):
            yield _Square(
                -1, slice(None), total[level.own.start - 1 :].transpose(1, 2, 0, 3) * root
            )

    def information(self) -> Floats:
        """The expected information of the likelihood, but for ``2 s_i's_j`` over the rows.

        It is the Hessian where all residuals are zero, plus ``trace(inv(V) d2V / dc_i dc_j) / 2``.
        """
        centred = []
        for state in self.states:
            basis, residuals = state.basis.copy(), [own.copy() for own in state.residuals]
            basis[1:, 0] = 0
            for own in residuals:
                own[:, 0] = 0
            centred.append(replace(state, basis=basis, residuals=residuals))
        hessian = derivatives(centred, self.count, 2)[1]
        assert hessian is not None
        return hessian[np.ix_(self.varying, self.varying)] + _sum_of(self._bending(), self.size)

    def _bending(self) -> Iterator[_Square]:
        for rows in self.rows:
            yield _Square(-2, rows.of_scale, rows.scale[:, None] * rows.slopes * rows.root_weight)
        for dimension, holder in self._dimensions():
            pulls = self._zeros()
            for rows in self.rows:
                on = rows.dimension == dimension
                own, columns = rows.latent[on], rows.columns[on]
                products = np.einsum("ekt,ikt->eit", rows.slopes, columns)
                pulls[rows.level][:, own] += rows.tiles.sum(products)
                yield _Square(1, own, columns * rows.root_weight)
            # Each unit of the holder has a column of its own, so there no sum goes further up.
            for number, pull in enumerate(self._upwards(pulls)[holder:], holder):
                outer = 0 if number == holder else self.forest[number].own.start - 1
                yield _Square(-1, slice(None), pull[outer:].swapaxes(0, 1) * self.roots[number])

    def _dimensions(self) -> list[tuple[int, int]]:
        """Each dimension, with its level."""
        return [(d - 1, number) for number, level in enumerate(self.forest) for d in level.own]

    def _zeros(self, *middle: int, depth: int | None = None) -> list[Floats]:
        """(e, i, ..., u) for each level."""
        return [
            np.zeros((depth or level.own.stop - 1, self.size, *middle, level.size))
            for level in self.forest
        ]


def _sum_of(squares: Iterable[_Square], size: int) -> Floats:
    total, numbers = np.zeros((size, size)), np.arange(size)
    for sign, own, terms in squares:
        total[numbers[own, None], numbers[own]] += sign * _gram(terms)
    return total


def _gram(terms: Floats) -> Floats:
    flat = _flat(terms, 1)
    return product(flat, flat.T)


def _flat(array: Floats, kept: int) -> Floats:
    """With one axis for all but the first few, even if it is empty."""
    return array.reshape(*array.shape[:kept], prod(array.shape[kept:]))
