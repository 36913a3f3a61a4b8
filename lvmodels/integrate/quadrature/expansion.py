"""A block's log joint density to third order about its modes, and how the modes move.

Everything here is in standard coordinates ``x``: along a branch's path ``u = mode + root @ x``,
where ``root`` is lower triangular and the curvature at the mode is the identity. A parent's
coordinates are the first of its child's, so solving with the curvature is only a sum up the tree.
Figures for a unit leave out its own weight and those above it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.families.base import Derivatives
from lvmodels.integrate.quadrature.blocks import Block, Sheet, pick
from lvmodels.integrate.quadrature.modes import Normal, along_paths
from lvmodels.integrate.quadrature.tree import Branch, Run, Stack, Tree


@dataclass(frozen=True, eq=False)
class Rows:
    """A sheet at the mode. Arrays by observation are (items, any, rows, units)."""

    branch: Branch
    sheet: Sheet
    slopes: list[Floats]  # as `Sheet.slopes` gives them
    mode: Floats  # (slots, units)
    root: Floats  # (slots, path, units)
    order: int

    @cached_property
    def found(self) -> Derivatives:
        eta = [
            slope if slope.shape[1] == 1 else np.einsum("gsnu,su->gnu", slope, self.mode)[:, None]
            for slope in self.slopes
        ]
        trials = None if self.sheet.trials is None else self.sheet.trials[:, None]
        return self.sheet.stack.family.derivatives(self.sheet.y[:, None], trials, eta, self.order)

    @cached_property
    def directions(self) -> dict[int, Floats]:
        """The gradient by ``x`` of each predictor that has one."""
        return {
            a: np.einsum("gsnu,sxu->gxnu", self.slopes[a][:, 1:], self.root[1:])
            for a in self.sheet.stack.latent
        }

    def runs(self) -> Iterator[tuple[int, Run]]:
        return ((k, run) for k, runs in enumerate(self.sheet.stack.runs) for run in runs)

    def along(self, second: dict[tuple[int, int], Floats], k: int, by: dict[int, Floats]) -> Floats:
        """The sum over predictors a of ``second[k, a] * by[a]``."""
        pairs = (((min(k, a), max(k, a)), factor) for a, factor in by.items())
        return _sum([second[pair] * factor for pair, factor in pairs if pair in second])

    def third_along(self, k: int, by: dict[tuple[int, int], Floats]) -> Floats:
        """The sum over predictors a and b of ``third[k, a, b]`` times ``by[a, b]``."""
        terms = []
        for pair, factor in by.items():
            low, middle, high = sorted((k, *pair))
            if (third := self.found.third.get((low, middle, high))) is not None:
                terms.append(third * factor)
        return _sum(terms)

    def weighted(self, values: Floats) -> Floats:
        items, rows, units = self.sheet.y.shape
        if self.sheet.weight is not None:
            return values * self.sheet.weight[:, None]
        return np.broadcast_to(values, (items, values.shape[1], rows, units))

    def add_by_coefficient(self, out: Floats, k: int, run: Run, values: Floats) -> None:
        """Add design times values, summed over rows, to ``out``: (any, stack entries, units)."""
        design = self.sheet.designs[k][:, run.columns]
        items = len(design)
        sums = np.einsum("gknu,gxnu->xkgu", design, self.weighted(values))
        span = slice(run.entries.start * items, run.entries.stop * items)
        out[:, span, self.sheet.where] += sums.reshape(len(sums), -1, sums.shape[-1])


class Expansion:
    """``order`` is 0 for `laplace_loglike` alone, and 3 for derivatives."""

    def __init__(
        self,
        tree: Tree,
        block: Block,
        matrices: dict[Stack, Floats],
        normals: Sequence[Normal],
        order: int,
    ) -> None:
        self.tree, self.block, self.normals = tree, block, normals
        self.modes = along_paths(tree, block, [normal.mode for normal in normals])
        #: For each branch, (1 + path, path, units). The constant's row is zero.
        self.roots: list[Floats] = []
        self.rows: list[Rows] = []
        for branch, normal, mode in zip(tree.branches, normals, self.modes, strict=True):
            outer, root = branch.outer, np.zeros((len(mode), len(mode) - 1, mode.shape[-1]))
            if parent := branch.parent:
                above = block.hand_down(self.roots[parent.number], parent.level, branch.level)
                root[:outer, : outer - 1] = above
                root[outer:, : outer - 1] = np.einsum("dsu,sxu->dxu", normal.centre, above)
            root[outer:, outer - 1 :] = normal.factor
            self.roots.append(root)
            for sheet in block.sheets[branch.number]:
                own = (pick(array[sheet.stack.slots], sheet.where) for array in (mode, root))
                slopes = sheet.slopes(matrices[sheet.stack])
                self.rows.append(Rows(branch, sheet, slopes, next(own), next(own), order))

    def laplace_loglike(self) -> Floats:
        """For each cluster, less the families' constants."""
        values = [
            np.log(np.diagonal(normal.factor).T).sum(axis=0, keepdims=True)
            - 0.5 * np.square(normal.mode).sum(axis=0)
            for normal in self.normals
        ]
        for rows in self.rows:
            own = rows.weighted(rows.found.value).sum(axis=(0, 2))
            values[rows.branch.number][:, rows.sheet.where] += own
        return self.gather(values)[0][0]

    def gather(self, arrays: list[Floats]) -> list[Floats]:
        """In place, add each branch's leading entries to its parent's, from the leaves upwards."""
        for branch in reversed(self.tree.branches):
            if parent := branch.parent:
                leading = arrays[branch.number][: len(arrays[parent.number])]
                arrays[parent.number] += self.block.sum_up(leading, branch.level, parent.level)
        return arrays

    def totals(self, arrays: list[Floats]) -> list[Floats]:
        """`gather`, then give each branch its ancestors' totals in its leading entries."""
        self.gather(arrays)
        for branch in self.tree.branches:
            if parent := branch.parent:
                above = self.block.hand_down(arrays[parent.number], parent.level, branch.level)
                arrays[branch.number][: len(above)] = above
        return arrays

    def scores(
        self,
        means: list[Floats] | None = None,
        spreads: list[Floats] | None = None,
    ) -> tuple[Floats, list[Floats]]:
        """(coefficients, clusters): the score that comes from moving the nodes; and the shift.

        ``means`` (path, units) and ``spreads`` (path, path, units) are the log-likelihood's
        derivatives as the nodes go to ``x + mean`` and to ``(1 + spread) @ x``. Without them this
        is the whole score of Laplace's approximation, in which they are zero and the identity.

        The result is the derivative, at fixed ``u``, of ``shift . grad f + spread : hess f / 2``,
        where f is the log joint density and the shift carries the change in the mode.
        """
        whole = means is None
        pulls = [np.zeros(root.shape[1:]) for root in self.roots]
        if whole:
            # f's gradient is zero but for rounding, which large counts would magnify in the score.
            for pull, root, normal in zip(pulls, self.roots, self.normals, strict=True):
                pull -= np.einsum("dxu,du->xu", root[len(root) - len(normal.mode) :], normal.mode)
        kept = []
        for rows in self.rows:
            number, where = rows.branch.number, rows.sheet.where
            spread = rows.directions
            if spreads is not None:
                own = pick(spreads[number], where)
                spread = {a: np.einsum("gxnu,xyu->gynu", d, own) for a, d in spread.items()}
            variances = {
                (a, b): 0.5 * np.einsum("gxnu,gxnu->gnu", rows.directions[a], spread[b])[:, None]
                for a, b in product(spread, repeat=2)
            }
            by_eta = [rows.third_along(k, variances) for k in range(len(rows.slopes))]
            if whole:
                by_eta = [term + rows.found.first[k] for k, term in enumerate(by_eta)]
            for a, direction in rows.directions.items():
                weighted = rows.weighted(by_eta[a])[:, 0]
                pulls[number][:, where] += np.einsum("gxnu,gnu->xu", direction, weighted)
            kept.append((spread, by_eta))
        shifts = self.totals(pulls)
        if means is not None:
            shifts = [shift + mean for shift, mean in zip(shifts, means, strict=True)]

        by_stack = {
            stack: np.zeros((1, stack.positions.size, self.block.size(branch.level)))
            for branch in self.tree.branches
            for stack in branch.stacks
        }
        for rows, (spread, by_eta) in zip(self.rows, kept, strict=True):
            shift = pick(shifts[rows.branch.number], rows.sheet.where)
            _add_scores(by_stack[rows.sheet.stack], rows, shift, spread, by_eta)
        scores = np.empty((len(self.tree.order), self.block.size(0)))
        for branch in self.tree.branches:
            for stack in branch.stacks:
                own = self.block.sum_up(by_stack[stack][0], branch.level, 0)
                scores[stack.start : stack.start + len(own)] = own
        return scores, shifts


def _add_scores(
    out: Floats,
    rows: Rows,
    shift: Floats,
    spread: dict[int, Floats],
    by_eta: list[Floats],
) -> None:
    first, second = rows.found.first, rows.found.second
    moves = {a: np.einsum("gxnu,xu->gnu", d, shift)[:, None] for a, d in rows.directions.items()}
    for k, runs in enumerate(rows.sheet.stack.runs):
        if not runs:
            continue
        slope = by_eta[k] + rows.along(second, k, moves)
        for run in runs:
            values = slope
            if run.slot:
                # The coefficient also sets how fast its predictor changes with `x`.
                root = rows.root[run.slot]
                shared = {a: np.einsum("gxnu,xu->gnu", d, root)[:, None] for a, d in spread.items()}
                values = slope * rows.mode[run.slot] + first[k] * (root * shift).sum(axis=0)
                values += rows.along(second, k, shared)
            rows.add_by_coefficient(out, k, run, values)


def _sum(terms: list[Floats]) -> Floats:
    return reduce(np.add, terms) if terms else np.zeros((1, 1, 1, 1))
