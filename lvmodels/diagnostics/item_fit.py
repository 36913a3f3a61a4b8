"""Orlando and Thissen's (2000) S-X2, with Kang and Chen's (2008) form for more categories."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.core.weights import unit_weights
from lvmodels.diagnostics.fit_indices import upper_tail
from lvmodels.diagnostics.goodness import why_no_patterns
from lvmodels.diagnostics.limited_information import MarginSubjects, margin_blocks, margin_rule
from lvmodels.diagnostics.margin_moments import item_at
from lvmodels.diagnostics.observations import Observations
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate
from lvmodels.normal_rules import graded

_LEAST_EXPECTED = 1.0
# Many items make the chance of one total a narrow function of the factor, so the rule is fine.
_GRADE, _UNIQUE_POINTS = 2, 51
# Rounding error in a singular value as a share of the largest, and in a projection's eigenvalue.
_SINGULAR, _WHOLE = 1e-9, 1e-6


def item_fit(estimate: Estimate) -> pd.DataFrame:
    """S-X2: each item's answers against those expected, among subjects with the same total score.

    It needs one factor, binary, ordinal or binomial items, and no covariates. Only subjects who
    answered every item count. Cells that expect under 1 are merged with their neighbours.

    Returns
    -------
    DataFrame
        ``statistic``, ``df`` and ``pvalue`` by item. The degrees of freedom are the free cells
        less the item's own parameters; without any, the p-value is NaN.
    """
    observations = Observations(estimate.source.with_rows())
    block, problem = _checked_block(estimate, observations), observations.problem
    answers = np.full((len(block.columns), problem.clusters.size), -1)
    for own, column in zip(answers, block.columns, strict=True):
        own[column.subjects] = column.y
    complete = (answers >= 0).all(axis=0)
    if not complete.any():
        raise ValueError(
            "item_fit() needs subjects who answered every item, and there are none. Use "
            "gof().residuals."
        )
    answers, weight = answers[:, complete], unit_weights(problem, 0)[complete]

    rule, own_rule = margin_rule(problem, block, _GRADE), graded(1, _UNIQUE_POINTS)
    found = [item_at(item, rule, own_rule) for item in block.items]
    joint = _with_totals([chances[:, 0] for chances, _, _ in found], np.exp(rule.log_weight))
    spent = _own_parameters([_directions(slopes, jacobian) for _, slopes, jacobian in found])
    totals, rows = answers.sum(axis=0), []
    for own, chances, parameters in zip(answers, joint, spent, strict=True):
        observed = np.zeros_like(chances)
        np.add.at(observed, (totals, own), weight)
        expected = chances * (observed.sum(axis=1) / chances.sum(axis=1))[:, None]
        statistic, cells = _pearson(np.stack([observed, expected], axis=1))
        df = max(cells - parameters, 0)
        rows.append((statistic, df, upper_tail(statistic, df)))
    labels = [observations.labels[column.number] for column in block.columns]
    return pd.DataFrame(rows, labels, ["statistic", "df", "pvalue"])


def _checked_block(estimate: Estimate, observations: Observations) -> MarginSubjects:
    estimate.refuse_sampling_weights("item_fit()", "gof().residuals")
    design, problem = observations.design, observations.problem
    for response in design.responses:
        if response.family.support not in (Support.SUCCESSES, Support.ORDERED):
            raise ValueError(
                f"item_fit() needs binary, ordinal or binomial items, but {response.label!r} is "
                f"{response.family}. Inspect the residuals."
            )
    common = sum(role != "unique" for role in design.roles)
    if common != 1 or problem.structure.mixtures or len(problem.levels) > 1:
        raise ValueError(
            "item_fit() needs one normal factor of independent subjects, since it groups them by "
            "their total score. Fit each scale alone, or use gof().residuals."
        )
    if observations.repeats_items or why_no_patterns(problem):
        raise ValueError(
            "item_fit() needs one unweighted answer from a subject to each item. If a column tells "
            "a subject's rows apart, pass it as item=."
        )
    (block, *others), pooled = margin_blocks(observations, estimate.ml.values)
    if pooled or others or len(block.columns) > len({one.number for one in block.columns}):
        raise ValueError(
            "item_fit() needs subjects with the same items, covariates and trials. Fit the model "
            "without covariates, or use gof().residuals."
        )
    return block


def _with_totals(chances: list[Floats], weights: Floats) -> list[Floats]:
    """From each item's (outcomes, nodes) probabilities, its (totals, outcomes) joint ones.

    At each node, the other items' total is their convolution: a product of Fourier transforms.
    """
    size = 1 + sum(len(own) - 1 for own in chances)
    transforms = np.array([np.fft.rfft(own, size, axis=0) for own in chances])
    later = np.cumprod(transforms[:0:-1], axis=0)[::-1]
    earlier, found = np.ones_like(transforms[0]), []
    for own, transform, after in zip(chances, transforms, [*later, 1], strict=True):
        by_rest = np.fft.irfft(earlier * after @ (own * weights).T, size, axis=0)
        joint = np.zeros_like(by_rest)
        rests = size - len(own) + 1
        for outcome in range(len(own)):
            joint[outcome : outcome + rests, outcome] = by_rest[:rests, outcome]
        found.append(np.maximum(joint, np.finfo(float).tiny))
        earlier = earlier * transform
    return found


def _directions(slopes: Floats, jacobian: Floats) -> Floats:
    """(directions, free parameters): the changes that move an item's probabilities."""
    changes = np.linalg.qr(np.moveaxis(slopes, 1, -1).reshape(-1, len(jacobian)), "r") @ jacobian
    _, singular, axes = np.linalg.svd(changes, full_matrices=False)
    return axes[singular > _SINGULAR * singular.max(initial=0)]


def _own_parameters(directions: list[Floats]) -> Ints:
    """In how many ways each item can change while no other does, whichever is the anchor."""
    axes, singular, _ = np.linalg.svd(np.vstack(directions), full_matrices=False)
    parts = np.split(axes[:, singular > _WHOLE], np.cumsum(list(map(len, directions)))[:-1])
    return np.array([(np.linalg.eigvalsh(own @ own.T) > 1 - _WHOLE).sum() for own in parts])


def _pearson(counts: Floats) -> tuple[float, int]:
    """The statistic and its free cells, from (totals, observed and expected, outcomes) counts."""
    # The lowest and highest totals fix every answer, and those beside them rule some out.
    edge, inner = counts.shape[2] - 2, counts[1:-1]
    starts = np.append(0, np.arange(edge + 1, len(inner) - edge))
    rows = list(np.add.reduceat(inner, starts)) if len(inner) else []

    def smaller_side(row: Floats) -> float:
        below = np.cumsum(row[1])
        return float(np.minimum(below, below[-1] - below).max())

    cells = [_merged(list(row.T), lambda cell: cell[1]) for row in _merged(rows, smaller_side)]
    terms = [(seen - due) ** 2 / due for row in cells if len(row) > 1 for seen, due in row]
    return float(sum(terms)), sum(len(row) - 1 for row in cells)


def _merged(parts: list[Floats], size: Callable[[Floats], float]) -> list[Floats]:
    """Add the smallest part to its smaller neighbour, until each is large enough."""
    sizes = list(map(size, parts))
    while len(parts) > 1 and min(sizes) < _LEAST_EXPECTED:
        place = sizes.index(min(sizes))
        beside = [other for other in (place - 1, place + 1) if 0 <= other < len(parts)]
        first = min(place, min(beside, key=sizes.__getitem__))
        parts[first : first + 2] = [parts[first] + parts[first + 1]]
        sizes[first : first + 2] = [size(parts[first])]
    return parts
