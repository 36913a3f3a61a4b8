"""The moments of one-way and two-way margins under a model of one level.

The margins are the items' features, then the products of the scores of two items. Items are
independent given the latent variables, so all moments are sums over the nodes of one rule.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Section, predictor_slopes
from lvmodels.normal_rules import Rule
from lvmodels.parallel import map_blocks

# The margins at so many nodes stay in the processor's cache.
_NODES = 512


class SectionCoefficients(NamedTuple):
    """A section with its matrix of coefficients."""

    section: Section
    matrix: Floats
    live: Bools
    jacobian: Floats  # (live entries, free parameters)


class MarginItem(NamedTuple):
    """An item in each of several groups of subjects."""

    coefficients: SectionCoefficients
    rows: Ints  # (groups,): its design row, or -1 if the group did not answer it
    trials: Floats | None  # (groups,)
    features: Floats  # (features, outcomes): functions of the response
    scores: int  # how many of the first features enter products
    own: int = -1  # a normal dimension on which no other item depends


class MarginMoments(NamedTuple):
    """The moments of the margins' totals over subjects."""

    mean: Floats
    covariance: Floats
    jacobian: Floats
    by_group: Floats  # (margins, groups): the mean for one subject


class MarginLayout:
    """Where each one-way and two-way margin of some items stands in one vector."""

    def __init__(self, items: list[MarginItem]) -> None:
        counts = [len(item.features) for item in items]
        self.item_of: Ints = np.repeat(np.arange(len(items)), counts)
        self.starts = np.cumsum([0, *counts])
        within = np.arange(len(self.item_of)) - self.starts[self.item_of]
        self.scores = np.flatnonzero(within < np.repeat([item.scores for item in items], counts))
        owner = self.item_of[self.scores]
        first, second = np.nonzero(owner[:, None] < owner)
        #: The two features of each product.
        self.first, self.second = self.scores[first], self.scores[second]
        self.size = len(self.item_of) + len(first)
        #: (features, features): the margin of a product, or -1.
        self.product = np.full((len(self.item_of),) * 2, -1)
        numbers = np.arange(len(self.item_of), self.size)
        self.product[self.first, self.second] = self.product[self.second, self.first] = numbers

    def margins(self, features: Floats) -> Floats:
        """(margins, ...) from (features, ...)."""
        return np.concatenate([features, features[self.first] * features[self.second]])

    def involving(self, number: int) -> tuple[Ints, Ints, Ints]:
        """An item's margins, with its feature in each and the other score's place (0 for none)."""
        own = np.arange(self.starts[number], self.starts[number + 1])
        table = np.column_stack([own, self.product[own][:, self.scores]])
        feature, partner = np.nonzero(table >= 0)
        return table[feature, partner], feature, partner


def margin_moments(
    items: list[MarginItem],
    membership: MarginItem | None,
    sizes: Floats,
    rule: Rule,
    own_rule: Rule,
    with_jacobian: bool = True,
    truncated: bool = False,
) -> MarginMoments:
    """The moments in groups of these sizes. ``rule`` has every dimension, with classes last.

    Without ``with_jacobian``, which is half of the work, the Jacobian is left at zero.

    A row of zeros adds nothing to a margin. So ``truncated`` groups have the totals of the larger
    groups that they were seen among, but not the variance of how many were seen.
    """
    layout, groups = MarginLayout(items), len(sizes)
    prior = np.tile(np.exp(rule.log_weight), (groups, 1))
    if membership is not None:
        node_class = rule.z[-len(membership.features) :].argmax(axis=0)
        centre = Rule(np.zeros((len(rule.z), 1)), np.zeros(1))
        shares, share_slopes, share_jacobian = item_at(membership, centre, own_rule)
        prior_slopes = share_slopes[node_class, :, :, 0].transpose(1, 2, 0) * prior
        prior = prior * shares[node_class, :, 0].T
    found = list(map_blocks(lambda item: item_at(item, rule, own_rule, with_jacobian), items))
    if truncated:
        none, none_slopes = _only_zeros(items, found, prior)
        if membership is not None:
            none_slopes += np.einsum("cgq,gq->gc", prior_slopes, none) @ share_jacobian
        asked = np.any([item.rows >= 0 for item in items], axis=0)  # not so in other `by` groups
        seen = 1 - asked * np.sum(prior * none, axis=1)
        sizes = sizes / seen
    weight = (prior * sizes[:, None]).ravel()
    chances = [probabilities.reshape(len(probabilities), -1) for probabilities, _, _ in found]
    means = np.concatenate([item.features @ p for item, p in zip(items, chances, strict=True)])
    by_group, covariance = _between_nodes(
        layout, means.reshape(len(means), groups, -1), prior, sizes
    )
    jacobian = np.zeros((layout.size, items[0].coefficients.jacobian.shape[1]))
    if membership is not None:
        slopes = (prior_slopes * sizes[:, None]).reshape(len(prior_slopes), -1)
        jacobian += layout.margins(means) @ slopes.T @ share_jacobian

    # To that variance between nodes, add each item's variance within them, and each pair's.
    partners = np.vstack([np.ones(len(weight)), means[layout.scores]])
    variances, pairs = [], []
    for number, (item, probabilities) in enumerate(zip(items, chances, strict=True)):
        margins, feature, partner = layout.involving(number)
        own = means[layout.starts[number] : layout.starts[number + 1]]
        covariance[np.ix_(margins, margins)] += _within_nodes(
            item, probabilities, own, partners, weight, feature, partner
        )
        _, slopes, by_parameter = found[number]
        slopes = (item.features @ slopes.reshape(len(slopes), -1)).reshape(-1, len(weight))
        moved = ((slopes * weight) @ partners.T).reshape(len(own), -1, len(partners))
        jacobian[margins] += moved[feature, :, partner] @ by_parameter
        scores, own = item.features[: item.scores], own[: item.scores]
        within = (scores[:, None] * scores) @ probabilities - own[:, None] * own
        variances.append(within.reshape(-1, len(weight)))
        pairs.append(layout.starts[number] + np.indices((item.scores,) * 2).reshape(2, -1))
    stacked, (one, other) = np.concatenate(variances), np.concatenate(pairs, axis=1)
    first, second = np.nonzero(layout.item_of[one][:, None] < layout.item_of[one])
    places = layout.product[one[first], one[second]], layout.product[other[first], other[second]]
    covariance[places] += ((stacked * weight) @ stacked.T)[first, second]
    if not truncated:
        return MarginMoments(by_group @ sizes, covariance, jacobian, by_group)
    totals, means = by_group * sizes, by_group / seen
    covariance -= totals * (1 - seen) @ means.T
    return MarginMoments(totals.sum(1), covariance, jacobian + totals / seen @ none_slopes, means)


def _only_zeros(
    items: list[MarginItem], found: list[tuple[Floats, Floats, Floats]], prior: Floats
) -> tuple[Floats, Floats]:
    """Its (groups, nodes) chance, and the (groups, parameters) slopes of the mean by the items."""
    pairs = zip(items, found, strict=True)
    zeros = np.array([own[0][0] + (item.rows < 0)[:, None] for item, own in pairs])
    slopes = [
        np.einsum("cgq,gq->gc", own[0], prior * np.delete(zeros, number, 0).prod(0)) @ jacobian
        for number, (_, own, jacobian) in enumerate(found)
    ]
    return zeros.prod(axis=0), np.sum(slopes, axis=0)


def _between_nodes(
    layout: MarginLayout, means: Floats, prior: Floats, sizes: Floats
) -> tuple[Floats, Floats]:
    """The margins' (margins, groups) means, and the summed variance of their means at the nodes."""
    scores = means[layout.scores].swapaxes(0, 1)
    products = (scores * prior[:, None]) @ scores.swapaxes(1, 2)
    pairs = np.searchsorted(layout.scores, [layout.first, layout.second])
    by_group = np.vstack([np.einsum("fgq,gq->fg", means, prior), products[:, *pairs].T])
    roots = np.sqrt(prior * sizes[:, None])
    step = max(layout.size, _NODES) // len(sizes) + 1

    def squares(start: int) -> Floats:
        spread = layout.margins(means[..., start : start + step])
        spread -= by_group[..., None]
        spread *= roots[:, start : start + step]
        flat = spread.reshape(layout.size, -1)
        return flat @ flat.T

    return by_group, reduce(np.add, map_blocks(squares, range(0, prior.shape[1], step)))


def _within_nodes(
    item: MarginItem,
    probabilities: Floats,
    means: Floats,
    partners: Floats,
    weight: Floats,
    feature: Ints,
    partner: Ints,
) -> Floats:
    """The item's own variance in its margins, each of which is a ``feature`` times a ``partner``.

    Only scores have partners other than the first, which is 1.
    """
    count, weighted = item.scores, means * weight
    squares = item.features[:, None] * item.features
    moments = np.zeros((len(means), len(partners)) * 2)
    moments[:, 0, :, 0] = squares @ (probabilities @ weight) - weighted @ means.T
    for score in range(count):
        within = (squares[score] @ probabilities) * weight - weighted[score] * means
        moments[score, :, count:, 0] = partners @ within[count:].T
        moments[count:, 0, score] = moments[score, :, count:, 0].T
        for other in range(count):
            moments[score, :, other] = (partners * within[other]) @ partners.T
    return moments[feature, partner][:, feature, partner]


def item_at(
    item: MarginItem, rule: Rule, own_rule: Rule, with_slopes: bool = True
) -> tuple[Floats, Floats, Floats]:
    """Probabilities (outcomes, groups, nodes), their slopes (outcomes, coefficients, groups,
    nodes), and those coefficients' Jacobian. Groups that lack the item have zeros."""
    section, matrix, live, jacobian = item.coefficients
    inner, inner_weight = np.zeros(1), np.ones(1)
    nodes = np.vstack([np.ones(len(rule.log_weight)), rule.z])[:, :, None]
    if item.own >= 0:
        inner, inner_weight = own_rule.z[0], np.exp(own_rule.log_weight)
        nodes = nodes.repeat(len(inner), axis=2)
        nodes[1 + item.own] = inner
    eta = [np.tensordot(own.T, nodes, 1) for own in predictor_slopes(section, matrix, item.rows)]
    designs = [predictor.design[item.rows] for predictor in section.predictors]
    trials = None if item.trials is None else item.trials[:, None, None]
    answered, outcomes = (item.rows >= 0)[:, None], item.features.shape[1]
    probabilities = np.zeros((outcomes, *eta[0].shape[:2]))
    possible = section.family.probabilities(eta, trials) @ inner_weight * answered
    probabilities[: len(possible)] = possible
    if not with_slopes:
        return probabilities, np.zeros((outcomes, 0, *probabilities.shape[1:])), jacobian[:0]

    by_predictor = section.family.probability_slopes(eta, trials) * inner_weight
    column, dimension = np.nonzero(live)
    slopes: dict[int, Floats] = {}
    for predictor, design, own in zip(section.predictors, designs, by_predictor, strict=True):
        start = predictor.start
        for entry in np.flatnonzero(
            np.isin(column, start + np.flatnonzero(design.any(axis=0)))
        ).tolist():
            slope = np.einsum("kgqz,qz->kgq", own, nodes[dimension[entry]])
            slope *= design[:, [column[entry] - start]] * answered
            slopes[entry] = slopes.get(entry, 0) + slope
    stacked = np.zeros((outcomes, len(slopes), *probabilities.shape[1:]))
    for place, slope in enumerate(slopes.values()):
        stacked[: len(slope), place] = slope
    return probabilities, stacked, jacobian[list(slopes)]
