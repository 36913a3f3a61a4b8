"""Averages over each cluster's posterior, refined until a finer rule agrees."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints, stable_order
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Predictor, Problem, Section, Terms
from lvmodels.families import Binomial
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.grid.integrator import shared_grid
from lvmodels.integrate.integrator import Integrator, is_cheap
from lvmodels.integrate.posterior import posterior_moments, still_moving
from lvmodels.integrate.quadrature.integrator import Quadrature
from lvmodels.integrate.quadrature.sweep import Sweep
from lvmodels.integrate.quadrature.tree import Branch
from lvmodels.integrate.unique import reduction
from lvmodels.predict.pieces import Piece, Target, distinct, make_pieces, without_own_effects

# The relative change that ends refinement, and a stricter one for while rules cost little.
_TOLERANCE, _STRICT = 1e-3, 1e-5
# Random nodes converge slowly, so they get this much more room and few refinements.
_DRAWN_SLACK, _DRAWN_REFINEMENTS = 10, 4
_TABLES_AT_ONCE = 20


def posterior_averages(problem: Problem, values: Floats, targets: list[Target]) -> list[Floats]:
    """(outputs, observations) for each target, given the responses in ``problem``."""
    found = [np.empty((target.outputs, len(target.section.y))) for target in targets]
    if not len(problem.structure.variables) or all(target.linear for target in targets):
        mean = np.ones((problem.levels[-1].size, 1))
        if len(problem.structure.variables):
            mean = np.hstack([mean, posterior_moments(problem, values)[-1].mean])
        for piece in make_pieces(problem, values, targets, found, slice(None), on_factors=False):
            u = mean[piece.unit[:, None], piece.slots].T[:, None]
            piece.write(slice(None), piece.evaluate(piece.kind, u)[:, 0])
        return found

    prepared = prepare(problem, merge_clusters=len(problem.levels) == 1)
    pieces = partial(make_pieces, prepared.problem, values, targets, found, prepared.cluster)
    if not _on_grid(prepared.problem, values, pieces):
        merged = not isinstance(prepared.cluster, slice)
        _adaptively(prepared.problem, values, list(pieces(on_factors=False)), merged)
    return found


def _on_grid(problem: Problem, values: Floats, make: Callable[..., Iterator[Piece]]) -> bool:
    """False if the shared grid does not suit, or cannot be made fine enough."""
    rule = shared_grid(problem)
    pieces = list(make(on_factors=True)) if rule else []
    if any(len(piece.slots) > 2 for piece in pieces):
        return False
    coefficients, coarse = coefficients_at(problem, values, on_factors=True), False
    while rule:
        marginals, tolerance = rule.marginals(coefficients), _tolerance(rule)
        settled = coarse and marginals is not None
        for piece, mean in _grid_means(pieces, marginals, rule.rule.nodes) if marginals else ():
            if settled:
                change = piece.change(piece.found[:, piece.observations], mean)
                # One grid serves every cluster, and the few most extreme should not set its cost.
                many = np.mean(change > tolerance) > 0.01
                settled = not (many or (change > 4 * tolerance).any())
            piece.write(slice(None), mean)
        if settled:
            return True
        rule, coarse = rule.finer(), marginals is not None
    return False


def _tolerance(rule: Integrator) -> float:
    return _STRICT if is_cheap(rule) else _TOLERANCE


def _grid_means(
    pieces: list[Piece], marginals: list[Floats], nodes: Floats
) -> Iterator[tuple[Piece, Floats]]:
    """Where a piece has few kinds, each is averaged for every cluster by one matrix product."""
    u, clusters = np.array([np.ones_like(nodes), nodes])[:, :, None], marginals[0].shape[1]
    for factor, weights in enumerate(marginals):
        tables = []
        for piece in (piece for piece in pieces if max(piece.slots[-1] - 1, 0) == factor):
            kinds, own = piece.slopes.shape[2], u[: len(piece.slots)]
            if kinds * clusters > 8 * len(piece.kind):
                yield piece, piece.average(piece.kind, own, weights, piece.unit)
            else:
                table = piece.evaluate(np.arange(kinds), own).swapaxes(1, 2)
                tables.append((piece, table.reshape(-1, len(nodes))))
        for first in range(0, len(tables), _TABLES_AT_ONCE):
            batch = tables[first : first + _TABLES_AT_ONCE]
            means = np.vstack([table for _, table in batch]) @ weights
            for piece, table in batch:
                own, means = means[: len(table)], means[len(table) :]
                own = own.reshape(piece.target.outputs, -1)
                yield piece, np.take(own, piece.kind * clusters + piece.unit, axis=1)


class _Placed:
    """A piece at the first branch that holds its dimensions, as distinct pairs by unit."""

    def __init__(self, piece: Piece, rule: Quadrature, merged: bool) -> None:
        problem, dimensions = rule.problem, piece.slots[1:] - 1
        self.piece = piece
        self.branch: Branch = next(
            branch for branch in rule.plan.tree.branches if np.isin(dimensions, branch.path).all()
        )
        place = np.zeros(1 + len(problem.structure.dimension_levels), dtype=int)
        place[1 + self.branch.path] = 1 + np.arange(len(self.branch.path))
        self._slots, level = place[piece.slots], self.branch.level
        unit = problem.ancestors(piece.unit, len(problem.levels) - 1, level)
        self.pair: Ints | slice = slice(None)
        self._kind = piece.kind
        if merged:
            self.pair, example = distinct(unit * piece.slopes.shape[2] + piece.kind)
            unit, self._kind = unit[example], piece.kind[example]
        self.cluster = problem.ancestors(unit, level, 0)
        self._order = stable_order(unit)
        self._counts = np.bincount(unit, minlength=problem.levels[level].size)
        self._ends = np.cumsum(self._counts)
        self.mean = np.zeros((piece.target.outputs, len(unit)))

    def update(self, sweep: Sweep, posterior: list[Floats]) -> None:
        units = sweep.block.tiers[self.branch.level].units
        counts = self._counts[units]
        place = np.repeat(np.arange(len(units)), counts)
        pairs = self._order[np.arange(len(place)) + (self._ends[units] - np.cumsum(counts))[place]]
        u, weights = sweep.nodes[self.branch.number].u[self._slots], posterior[self.branch.number]
        self.mean[:, pairs] = self.piece.average(self._kind[pairs], u, weights, place)


def _adaptively(problem: Problem, values: Floats, pieces: list[Piece], merged: bool) -> None:
    live, coefficients, reduced = problem.live(), coefficients_at(problem, values), None
    if any(piece.target.canonical_mean for piece in pieces):
        reduced = reduction(problem)
    if (
        reduced
        and not reduced.correlated
        and (common := without_own_effects(reduced, coefficients, pieces))
    ):
        problem, live, pieces = reduced.problem, reduced.live, common
        coefficients = reduced.apply(coefficients)[0]
    problem, live, coefficients = _covering(problem, list(live), coefficients, pieces)
    rule = Integrators(problem, True, live).general()
    drawn = rule.dimensions > 3
    # Rules of three and five points seldom pass, so in few dimensions they are not worth trying.
    while rule.sizes.max() < 3 - rule.dimensions and (finer := rule.finer()):
        rule = finer
    tolerance = _DRAWN_SLACK * _TOLERANCE if drawn else _tolerance(rule)
    rule = rule if is_cheap(rule) else rule.rough()
    placed = [_Placed(piece, rule, merged) for piece in pieces]

    def update(sweep: Sweep) -> None:
        posterior = sweep.posterior(np.ones(1))
        for each in placed:
            each.update(sweep, posterior)

    list(rule.map_sweeps(coefficients, 0, update))
    unsettled, refinements = np.full(problem.clusters.size, True), 0
    while unsettled.any() and (finer := rule.finer(unsettled)):
        rule, before = finer, [each.mean.copy() for each in placed]
        refined = rule.only(unsettled)
        list(refined.map_sweeps(coefficients, 0, update))
        change, refinements = np.zeros(len(unsettled)), refinements + 1
        if drawn and refinements == _DRAWN_REFINEMENTS:
            break
        if not is_cheap(refined):
            tolerance = max(tolerance, _TOLERANCE)
        for each, old in zip(placed, before, strict=True):
            np.fmax.at(change, each.cluster, each.piece.change(old, each.mean))
        unsettled = change > tolerance if drawn else still_moving(change, tolerance)
    for each in placed:
        each.piece.write(slice(None), each.mean[:, each.pair])


def _covering(
    problem: Problem, live: list[Bools], coefficients: Floats, pieces: list[Piece]
) -> tuple[Problem, list[Bools], Floats]:
    """The problem, its live entries and its coefficients, with each piece's dimensions on a path.

    An item that nobody answered would be on none. It gets an observation that says nothing.
    """
    sections, uses = list(problem.sections), [mask.sum(axis=0) > 0 for mask in live]
    for piece in pieces:
        if not any(own[piece.slots[1:]].all() for own in uses):
            uses.append(np.isin(np.arange(len(uses[0])), piece.slots))
            live.append(uses[-1][None])
            coefficients = np.append(coefficients, np.zeros(len(piece.slots)))
            none, nothing = np.arange(0), (Predictor(0, np.ones((1, 1))),)
            terms, level = Terms(none, none, none, none, np.empty(0)), len(problem.levels) - 1
            sections.append(Section(Binomial(), nothing, terms, np.zeros(1), piece.unit[:1], level))
    return replace(problem, sections=tuple(sections)), live, coefficients
