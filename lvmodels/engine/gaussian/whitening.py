"""The change of variables that makes the posterior standard normal.

For each unit ``[1, *u] = basis @ [1, *e]``, where the ``e`` of all units are independent standard
normals given the data. A basis is lower triangular, and its leading part is the parent's.
"""

from dataclasses import dataclass

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.gaussian.forest import Forest, Panel, Tier

# An elimination loses as many digits as the largest precision has. Beyond this one it is repeated
# in the new variables, which restores them.
_SAFE_PRECISION = 1e4
_MOST_ROUNDS = 6


@dataclass(eq=False)
class Whitened:
    """A tier at given coefficients. Each list has an entry for each of its panels."""

    tier: Tier
    basis: Floats  # (1 + dimensions, 1 + dimensions, units)
    designs: list[Floats]  # (sections, columns, depth, tiles): the data over sigma
    # (sections, 1 + dimensions, depth, tiles): what multiplies [1, *e] in (mean - y) / sigma
    residuals: list[Floats]


def whiten(forest: Forest, coefficients: Floats) -> list[Whitened]:
    """The bases hold NaN if the coefficients are too extreme."""
    states = [_start(tier, coefficients) for tier in forest]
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
        tier = state.tier
        squares = np.square(state.basis[tier.own.start :, 0]).sum(axis=0)
        for panel, residual in zip(tier.panels, state.residuals, strict=True):
            squares += panel.tiles.sum(np.einsum("skt,skt->t", residual[:, 0], residual[:, 0]))
        loglike = np.log(state.basis.diagonal()[:, tier.own.start :]).sum(axis=1)
        loglike += below - squares / 2
        below = tier.siblings.sum(tier.weight * loglike)
    return loglike


def _start(tier: Tier, coefficients: Floats) -> Whitened:
    basis = np.eye(tier.own.stop)[..., None].repeat(tier.size, axis=2)
    designs, residuals = [], []
    for panel in tier.panels:
        design = panel.data * np.exp(-_log_sigma(panel, coefficients))[:, None]
        matrix = coefficients[panel.layout.index]
        matrix[..., 0] -= panel.layout.origin
        residual = matrix.transpose(0, 2, 1) @ design.reshape(*design.shape[:2], -1)
        designs.append(design)
        residuals.append(residual.reshape(*residual.shape[:2], *design.shape[2:]))
    return Whitened(tier, basis, designs, residuals)


def _log_sigma(panel: Panel, coefficients: Floats) -> Floats:
    return np.einsum("sc,sckt->skt", coefficients[panel.layout.scale_index], panel.scale)


def _eliminate(states: list[Whitened]) -> tuple[list[Floats], float]:
    """From the innermost level up, regress each dimension on those before it.

    Row ``i`` of a tier's result has those slopes, and on the diagonal the SD about them. Also
    returns the largest precision met.
    """
    steps, largest, below = [], np.float64(0), None
    for state in reversed(states):
        tier = state.tier
        prior = state.basis[tier.own.start :]
        gram = np.einsum("kiu,kju->iju", prior, prior)
        for panel, residual in zip(tier.panels, state.residuals, strict=True):
            gram += panel.tiles.sum(np.einsum("sikt,sjkt->ijt", residual, residual))
        if below is not None:
            gram += below
        largest = np.maximum(largest, gram.diagonal()[:, tier.own.start :].max(initial=0))
        for i in reversed(tier.own):
            # Rounding may wipe out a pivot. Any positive one serves, since another round follows.
            pivot = np.maximum(gram[i, i], 1e-15 * largest)
            gram[i, :i] /= -pivot
            gram[:i, :i] += gram[i, :i] * gram[:i, i, None]
            gram[i, i] = 1 / np.sqrt(pivot)
        steps.append(gram)
        if state is not states[0]:
            below = tier.siblings.sum(gram[: tier.own.start, : tier.own.start] * tier.weight)
    return steps[::-1], float(largest)


def _substitute(states: list[Whitened], steps: list[Floats]) -> None:
    """From the top down, turn the regressions into a change of variables, and apply it."""
    above = np.ones((1, 1, states[0].tier.size))
    for state, step in zip(states, steps, strict=True):
        tier = state.tier
        change = np.zeros_like(step)
        change[: tier.own.start, : tier.own.start] = tier.siblings.spread(above)
        for i in tier.own:
            np.einsum("ku,kju->ju", step[i, :i], change[:i, :i], out=change[i, :i])
            change[i, i] = step[i, i]
        state.basis = np.einsum("iku,kju->iju", state.basis, change)
        state.residuals = [
            np.einsum("sikt,ijt->sjkt", residual, panel.tiles.spread(change))
            for panel, residual in zip(tier.panels, state.residuals, strict=True)
        ]
        above = change
