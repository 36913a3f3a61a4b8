"""The posterior variance of the clusters' scores: the costly part of Louis' Hessian.

A cluster's score is a smooth function of its factor. Written in the polynomials that are
orthonormal under that cluster's posterior, its variance is the sum of the outer products of the
coefficients of degree 1 and up, and these fall off quickly.
"""

from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.grid.cells import Counts
from lvmodels.integrate.grid.joint import JointPosterior
from lvmodels.integrate.grid.tables import LinearScores, Table

# Nodes of less posterior weight are left out, which bounds the polynomials.
_NEGLIGIBLE = 1e-13
# Up to this many (coefficient, node, cluster) entries, summing over nodes is the quicker way.
_FEW_ENTRIES = 50_000


class Precision(NamedTuple):
    dtype: Any  # of the variance
    residual: float  # the variance that a cluster may leave out, relative to its information
    shared_degree: int  # the highest that enters the covariance between two factors
    single_likelihood: bool = False  # whether the likelihood and score may be float32


STRICT = Precision(np.float64, 1e-7, 12)
QUICK = Precision(np.float32, 1e-3, 3)
ROUGH = Precision(np.float32, 1e-1, 2, single_likelihood=True)


class Term(NamedTuple):
    clusters: Ints  # those that need this degree
    polynomial: Floats  # (nodes, those clusters)
    scores: Floats  # (coefficients, those clusters), times the root of the cluster's weight


def score_variance(
    tables: list[Table],
    counts: list[Counts],
    posterior: JointPosterior,
    marginals: list[Floats],
    weights: Floats,
    precision: Precision,
) -> Floats:
    """The weighted sum of the clusters' variances, by the factors' coefficients in turn."""
    if len(tables) == 1:
        return _one_factor(tables[0], counts[0], marginals[0], weights, precision)
    edges = np.cumsum([0] + [len(table.coefficients) for table in tables])
    own = [slice(start, stop) for start, stop in pairwise(edges)]
    variance = np.zeros((edges[-1], edges[-1]))
    leading = []
    for table, count, marginal, place in zip(tables, counts, marginals, own, strict=True):
        terms = list(_expand(table, count.full, marginal, weights, precision))
        variance[place, place] = sum(term.scores @ term.scores.T for term in terms)
        leading.append(_side_by_side(terms[: precision.shared_degree]))
    for (a, first), (b, second) in combinations(enumerate(leading), 2):
        moments = posterior.pair_moments(a, b, first.polynomial, second.polynomial)
        partner = np.einsum("jkn,kpn->jpn", moments.astype(precision.dtype), second.scores)
        variance[own[a], own[b]] = (first.scores @ partner.swapaxes(1, 2)).sum(axis=0)
        variance[own[b], own[a]] = variance[own[a], own[b]].T
    return variance


def _one_factor(
    table: Table, counts: Counts, marginal: Floats, weights: Floats, precision: Precision
) -> Floats:
    if len(table.coefficients) * marginal.size <= _FEW_ENTRIES:
        return over_nodes(table.node_scores(counts.full), marginal, weights)
    variance = np.zeros((len(table.coefficients),) * 2)
    if counts.complete.mean() > 0.3 and (linear := table.linear_scores):
        own_weights = weights * counts.complete
        variance += _of_linear(table, linear, counts.compact, marginal, own_weights, precision)
        rest = np.flatnonzero(~counts.complete)
        if not len(rest):
            return variance
        counts, (marginal, weights) = counts.of(rest), _take((marginal, weights), rest)
    for term in _expand(table, counts.full, marginal, weights, precision):
        variance += term.scores @ term.scores.T
    return variance


def _of_linear(
    table: Table,
    linear: LinearScores,
    compact: Floats,
    marginal: Floats,
    weights: Floats,
    precision: Precision,
) -> Floats:
    """The exact variance where scores differ between clusters only by a line in the factor."""
    dtype, slopes = precision.dtype, table.factor.slopes
    nodes, root = table.nodes.astype(marginal.dtype), np.sqrt(weights)
    scaled = marginal * root
    # The covariance of the nodes' indicators; its rows sum to zero.
    spread = -(scaled @ scaled.T).astype(float)
    spread -= np.diag(spread.sum(axis=1))
    variance = linear.common @ spread @ linear.common.T
    centred = nodes[:, None] - nodes @ marginal
    scaled *= centred
    sd = np.sqrt(_dot(scaled, centred) * root)
    rates = linear.rates.astype(dtype) @ compact.astype(dtype)
    cross = rates @ (scaled * root).T.astype(dtype, copy=False) @ linear.common.T
    rates *= sd.astype(dtype)
    variance[slopes] += cross
    variance[:, slopes] += cross.T
    variance[np.ix_(slopes, slopes)] += rates @ rates.T
    return variance


def over_nodes(scores: Floats, marginal: Floats, weights: Floats) -> Floats:
    """The variance from (coefficients, nodes, clusters) scores, which it overwrites."""
    scores -= np.einsum("pqn,qn->pn", scores, marginal)[:, None]
    scores *= np.sqrt(marginal * weights)
    flat = scores.reshape(len(scores), -1)
    return flat @ flat.T


def _expand(
    table: Table, counts: Floats, marginal: Floats, weights: Floats, precision: Precision
) -> Iterator[Term]:
    """The terms of degree 1, 2, ..., by the three-term recurrence.

    One combination of the scores, whose variance is cheap, shows how much the terms so far leave
    out. It is the one on which Louis' formula cancels most: that of the factor's scale.
    """
    dtype = precision.dtype
    nodes = table.nodes.astype(dtype)
    counts, root = counts.astype(dtype), np.sqrt(weights).astype(dtype)
    current = (marginal > _NEGLIGIBLE).astype(dtype)
    weighted = mass = (marginal * current).astype(dtype)
    probe = table.stretch.T.astype(dtype) @ counts
    probe -= _dot(mass, probe)
    left = _dot(mass * probe, probe)
    allowed = precision.residual * np.minimum(left, 1) + 10 * np.finfo(dtype).eps * left
    allowed_in_all = allowed @ root**2 / 3
    clusters = np.arange(len(root))
    previous, norm = current, np.zeros_like(root)
    for _ in range(len(nodes) - 1):
        centre = np.einsum("q,qn,qn->n", nodes, weighted, current)
        previous, current = current, (nodes[:, None] - centre) * current - norm * previous
        weighted = mass * current
        norm = np.sqrt(_dot(weighted, current))
        # A posterior on k nodes has no polynomial of degree k: only rounding is left.
        scale = np.where(norm > 1e-4, 1 / norm, 0)
        current *= scale
        weighted *= scale * root
        yield Term(clusters, current, table.cluster_scores(counts, weighted))
        weighted /= root
        left = (left - _dot(weighted, probe) ** 2) * (scale > 0)
        wanted = np.flatnonzero(left > allowed)
        if not len(wanted) or left @ root**2 < allowed_in_all:
            return
        if len(wanted) < 0.7 * len(left):
            state = clusters, counts, root, mass, probe, left, allowed
            clusters, counts, root, mass, probe, left, allowed = _take(state, wanted)
            previous, current, weighted, norm = _take((previous, current, weighted, norm), wanted)


def _side_by_side(terms: list[Term]) -> Term:
    """The terms on a new first axis, with zeros for the clusters that did not need them."""
    clusters, polynomial, scores = terms[0]
    polynomials = np.zeros((len(terms), *polynomial.shape), dtype=polynomial.dtype)
    stacked = np.zeros((len(terms), *scores.shape), dtype=scores.dtype)
    for degree, term in enumerate(terms):
        place = slice(None) if len(term.clusters) == len(clusters) else term.clusters
        polynomials[degree][:, place], stacked[degree][:, place] = term.polynomial, term.scores
    return Term(clusters, polynomials, stacked)


def _dot(first: Floats, second: Floats) -> Floats:
    return np.einsum("qn,qn->n", first, second)


def _take(arrays: tuple[Floats, ...], clusters: Ints) -> list[Floats]:
    return [array.take(clusters, axis=-1) for array in arrays]
