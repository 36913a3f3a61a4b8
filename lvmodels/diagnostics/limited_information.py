"""The M2 test of Maydeu-Olivares and Joe (2005), on one-way and two-way margins.

Residual margins are standardised by their covariance under the model, and what a change of the
parameters could remove is projected out. Ordinal items enter pairs by their codes, as in the C2 of
Cai and Monroe (2014). A margin counts the subjects who answered its items.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.clusters import hash_columns, scramble
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.parameterisation import optimiser_parameterisation
from lvmodels.core.prepare import prepare
from lvmodels.core.problem import Problem, Section, coefficient_matrices, is_membership
from lvmodels.core.weights import unit_weights
from lvmodels.diagnostics.design_effects import Sandwich
from lvmodels.diagnostics.margin_moments import (
    MarginItem,
    MarginLayout,
    MarginMoments,
    SectionCoefficients,
    margin_moments,
)
from lvmodels.diagnostics.observations import Observations
from lvmodels.diagnostics.pair_fit import PairScores
from lvmodels.estimate.objective import Objective
from lvmodels.families import Support
from lvmodels.integrate.refine import following, refine
from lvmodels.normal_rules import Rule, graded, quasi_random
from lvmodels.parallel import threads

_MOST_MARGINS = 5_050  # 100 binary items
_MOST_WORK = 3e11  # multiplications under one rule
_MOST_TRIALS = 200
# Groups of subjects with equal covariates get margins of their own if each has this many, and
# they are this few.
_SEPARATE_SIZE, _MOST_GROUPS = 30, 50
# Keeps the temporary arrays to some tens of megabytes.
_BLOCK = 2_000_000
# Ever finer rules: points by the number of dimensions, and draws for more dimensions.
_POINTS = {1: (31, 61, 121, 241), 2: (21, 31, 51, 101), 3: (16, 21, 31, 45)}
_DRAWS = (1024, 4096, 16384, 65536)
# The Jacobian only says which directions to leave out, and settles long before the moments do. So
# rules after the second keep the last one, if they have more nodes than this.
_JACOBIAN_NODES = 10_000
# Integration error does not matter below this share of the statistic's SD.
_ERROR_SHARE = 0.02
# Rounding error in: a margin's variance, the share of it that other margins leave, and a singular
# value of the whitened Jacobian as a share of the largest.
_NO_VARIANCE, _DETERMINED, _SINGULAR = 1e-6, 1e-10, 1e-7


class LimitedInformation(NamedTuple):
    statistic: float
    df: int
    pooled: bool  # whether margins are summed over covariates, for want of large groups
    error: float = np.inf  # how far the last refinement of the rule moved the statistic
    scaling: float = 1.0  # the mean design effect of what it tests
    pairs: tuple[PairScores, ...] = ()  # of each block of subjects

    @property
    def tolerance(self) -> float:
        return _ERROR_SHARE * float(np.sqrt(2 * max(self.df, self.statistic, 1)))


class MarginSubjects(NamedTuple):
    """Subjects whose margins are summed."""

    items: list[MarginItem]
    membership: MarginItem | None
    sizes: Floats  # of the groups with equal covariates
    observed: Floats
    # (margins, margins): the subjects who count in both, if one group stands for them all
    overlap: Floats | None
    columns: list["_ItemColumn"]
    group: Ints  # of each subject


def limited_information(
    observations: Observations, values: Floats, rank: int, sandwich: Sandwich | None
) -> LimitedInformation:
    """``rank`` is the number of identified parameters."""
    problem = observations.problem
    if len(problem.levels) > 1:
        raise ValueError(
            f"M2 needs independent subjects, but this model has {len(problem.levels)} levels. Use "
            "compare_lr_test against a larger model."
        )
    if observations.repeats_items:
        raise ValueError(
            "M2 needs items that each subject answers at most once, but clusters here have "
            "several rows that no categorical covariate tells apart. If a column does, pass it as "
            "item=."
        )
    truncated = problem.structure.truncated  # which makes margins depend on the other items
    blocks, pooled = margin_blocks(observations, values, pool=truncated)
    moments: list[MarginMoments] = []  # under the latest rule

    def measure(grade: int) -> LimitedInformation | None:
        rules = [margin_rule(problem, block, grade) for block in blocks]
        # The first two rules are both needed, and the second has about four times the nodes.
        if sum(map(_work, blocks, rules)) > _MOST_WORK / (1 if grade else 4):
            if grade > 1:
                return None
            raise ValueError(
                f"M2 needs over {_MOST_WORK:.0e} operations for so many items, latent variables "
                "and distinct covariates. Use a subset of the subjects, or group the covariates."
            )
        own_rule = graded(1, _POINTS[2][grade])
        settled = grade > 1 and len(rules[0].log_weight) > _JACOBIAN_NODES
        finer = [
            _moments(*pair, own_rule, not settled, truncated)
            for pair in zip(blocks, rules, strict=True)
        ]
        if settled:
            finer = [
                new._replace(jacobian=old.jacobian) for new, old in zip(finer, moments, strict=True)
            ]
        moments[:] = finer
        residuals = [(b.observed - m.mean)[:, None] for b, m in zip(blocks, moments, strict=True)]
        (statistic,), df = _statistics(residuals, moments, rank)
        return LimitedInformation(float(statistic), df, pooled)

    def excess(coarse: LimitedInformation, fine: LimitedInformation, _: int) -> float:
        return abs(fine.statistic - coarse.statistic) / fine.tolerance

    exact = not problem.structure.normal_dimensions.any()
    with threads():
        found = refine(0, measure, excess, finer=following(range(1 if exact else len(_DRAWS))))
    assert found is not None
    error = 0.0 if exact else found.excess * found.result.tolerance
    result = found.result._replace(error=error, pairs=tuple(map(_pair_scores, blocks, moments)))
    if sandwich is None or not result.df:
        return result
    # The statistic's mean is its sum over the deviations that make up the residuals' covariance.
    deviations = [
        sandwich.deviations(_own_residuals(*pair)) for pair in zip(blocks, moments, strict=True)
    ]
    squares, _ = _statistics([np.vstack(pair).T for pair in deviations], moments, rank)
    of_totals, of_means = np.split(squares, [len(deviations[0][0])])
    return result._replace(scaling=float(of_totals.sum() - of_means.sum()) / result.df)


def margin_blocks(
    observations: Observations, values: Floats, pool: bool = False
) -> tuple[list[MarginSubjects], bool]:
    """Sets of subjects that share no margin, and whether covariates are pooled."""
    blocks, pooled = _blocks(observations, _coefficients(observations.problem, values), pool)
    classes = _classes(observations.problem)
    return [block._replace(items=_with_own(block.items, classes)) for block in blocks], pooled


def _pair_scores(block: MarginSubjects, moments: MarginMoments) -> PairScores:
    layout, subjects = MarginLayout(block.items), len(block.group)
    scores, column = layout.scores, layout.item_of[layout.scores]
    items = np.array([one.number for one in block.columns])[column]
    answered = _places(block.columns, subjects)[column] >= 0
    products = layout.product[np.ix_(scores, scores)]
    return PairScores(
        np.column_stack([items, scores - layout.starts[column]]),
        column,
        answered,
        _answers(block.items, block.columns, subjects)[scores],
        moments.by_group[scores][:, block.group] * answered,
        np.diag(moments.covariance)[scores],
        moments.mean[products] * (products >= 0),
        _group(block.columns[0]),
    )


def _own_residuals(block: MarginSubjects, moments: MarginMoments) -> Floats:
    """(subjects, margins): what each adds to the residual margins."""
    layout, subjects = MarginLayout(block.items), len(block.group)
    counted = layout.margins((_places(block.columns, subjects) >= 0)[layout.item_of])
    observed = layout.margins(_answers(block.items, block.columns, subjects))
    return (observed - moments.by_group[:, block.group] * counted).T


def _classes(problem: Problem) -> int:
    return sum(mixture.classes for mixture in problem.structure.mixtures)


def _coefficients(problem: Problem, values: Floats) -> list[SectionCoefficients]:
    """By the optimiser's coordinates, in which a rank does not depend on the data's units."""
    parameterisation = optimiser_parameterisation(problem, values)
    objective = Objective(prepare(problem, merge_clusters=False), parameterisation, values)
    found, live = CoefficientMap(problem, parameterisation).at(objective.origin, 1), problem.live()
    edges = np.cumsum([mask.sum() for mask in live])[:-1]
    jacobians = np.split(found.jacobian @ objective.basis, edges)
    matrices = coefficient_matrices(live, found.value)
    return list(map(SectionCoefficients, problem.sections, matrices, live, jacobians))


def _features(section: Section, trials: float) -> tuple[Floats, int]:
    """Functions of a response for the one-way margins, and how many of them enter pairs."""
    if trials > _MOST_TRIALS:
        raise ValueError(
            f"M2 takes at most {_MOST_TRIALS} trials a response, not {trials:g}. Use "
            "compare_lr_test against a larger model."
        )
    if section.family.support is Support.SUCCESSES:
        share = np.arange(trials + 1) / trials
        return np.array([share, share**2][: min(2, int(trials))]), 1
    indicators = np.eye(section.family.outcomes() or 0)
    if section.family.support is Support.ORDERED:
        return np.vstack([np.linspace(0, 1, len(indicators)), indicators[2:]]), 1
    return (indicators, 0) if is_membership(section) else (indicators[1:], len(indicators) - 1)


class _ItemColumn(NamedTuple):
    """The observations of one item, or of the membership section."""

    coefficients: SectionCoefficients
    subjects: Ints
    rows: Ints
    trials: Floats | None
    y: Floats
    kinds: Ints  # equal for equal covariates and trials
    number: int = -1  # in `Observations.labels`

    def take(self, kept: Ints) -> "_ItemColumn":
        trials = None if self.trials is None else self.trials[kept]
        subjects, rows, y, kinds = (a[kept] for a in (self.subjects, self.rows, self.y, self.kinds))
        return _ItemColumn(self.coefficients, subjects, rows, trials, y, kinds, self.number)

    def item(self, places: Ints) -> MarginItem:
        """In groups that are these observations; -1 is a group without one."""
        trials = None if self.trials is None else self.trials[places]
        most = 1 if self.trials is None else self.trials.max()
        rows = np.where(places < 0, -1, self.rows[places])
        return MarginItem(
            self.coefficients, rows, trials, *_features(self.coefficients.section, most)
        )


def _column(coefficients: SectionCoefficients) -> _ItemColumn:
    section = coefficients.section
    rows = np.arange(len(section.y)) if section.row is None else section.row
    kinds = np.zeros(len(section.predictors[0].design), dtype=np.uint64)
    for predictor in section.predictors:
        kinds = hash_columns(kinds, *predictor.design.T + 0.0, predictor.offset)  # -0.0 is 0.0
    kinds = hash_columns(kinds[rows], section.trials)
    return _ItemColumn(coefficients, section.unit, rows, section.trials, section.y, kinds)


def _split(column: _ItemColumn, keys: Ints) -> list[_ItemColumn]:
    order = np.argsort(keys, kind="stable")
    edges = np.flatnonzero(keys[order][1:] != keys[order][:-1]) + 1
    return [column.take(kept) for kept in np.split(order, edges)]


def _blocks(
    observations: Observations, coefficients: list[SectionCoefficients], pool: bool
) -> tuple[list[MarginSubjects], bool]:
    problem = observations.problem
    top, weight = problem.clusters, unit_weights(problem, 0)
    columns = [
        column._replace(number=number)
        for part in observations.parts
        for number, column in zip(
            np.unique(observations.items(part)),
            _split(_column(coefficients[part.number]), observations.items(part)),
            strict=True,
        )
    ]
    membership = next((_column(one) for one in coefficients if is_membership(one.section)), None)
    mixing = np.zeros(top.size, dtype=np.uint64) if membership is None else membership.kinds
    keys = [scramble(column.kinds) + mixing[column.subjects] for column in columns]

    def pooled() -> list[MarginSubjects]:
        by_group = groupby(sorted(columns, key=_group), _group)
        return [_pooled(list(own), membership, weight) for _, own in by_group]

    if pool:
        return pooled(), any(np.ptp(key) for key in keys)
    for column, key in zip(columns, keys, strict=True):
        if (key != key[0]).any():
            counts = np.bincount(np.unique(key, return_inverse=True)[1], weight[column.subjects])
            if counts.min() < _SEPARATE_SIZE or len(counts) > _MOST_GROUPS:
                return pooled(), True
    columns = [one for pair in zip(columns, keys, strict=True) for one in _split(*pair)]
    groups = _connected(columns, top.size)
    return [_separate([columns[k] for k in group], membership, weight) for group in groups], False


def _group(column: _ItemColumn) -> int:
    return column.coefficients.section.group


def _connected(columns: list[_ItemColumn], subjects: int) -> Iterator[Ints]:
    """Sets of columns that have no subject in common with the others."""
    if any(len(column.subjects) == subjects for column in columns):
        yield np.arange(len(columns))
        return
    answered = np.concatenate([column.subjects for column in columns])
    edges = np.cumsum([0, *(len(column.subjects) for column in columns)])
    table = sparse.csr_array((np.ones(len(answered)), answered, edges), (len(columns), subjects))
    count, labels = connected_components(table @ table.T)
    for label in range(count):
        yield np.flatnonzero(labels == label)


def _places(columns: list[_ItemColumn], subjects: int) -> Ints:
    """(columns, subjects): each subject's observation, or -1."""
    places = np.full((len(columns), subjects), -1)
    for own, column in zip(places, columns, strict=True):
        own[column.subjects] = np.arange(len(column.subjects))
    return places


def _groups(
    keys: list[Ints], columns: list[_ItemColumn], weight: Floats
) -> tuple[Ints, Floats, Ints]:
    """A subject of each group with equal keys in every column, the groups' sizes, and each
    subject's group."""
    state = np.zeros(len(weight), dtype=np.uint64)
    for number, (key, column) in enumerate(zip(keys, columns, strict=True)):
        state[column.subjects] += scramble(scramble(key) + np.uint64(number))
    _, first, group = np.unique(state, return_index=True, return_inverse=True)
    return first, np.bincount(group, weight), group


def _pooled(
    columns: list[_ItemColumn], membership: _ItemColumn | None, weight: Floats
) -> MarginSubjects:
    every = columns if membership is None else [*columns, membership]
    first, sizes, group = _groups([column.kinds for column in every], every, weight)
    places = _places(columns, len(weight))[:, first]
    items = [column.item(own) for column, own in zip(columns, places, strict=True)]
    mixing = None if membership is None else membership.item(first)
    return MarginSubjects(
        items, mixing, sizes, _observed(items, columns, weight), None, columns, group
    )


def _separate(
    columns: list[_ItemColumn], membership: _ItemColumn | None, weight: Floats
) -> MarginSubjects:
    items = [column.item(np.arange(1)) for column in columns]
    observed, layout = _observed(items, columns, weight), MarginLayout(items)
    first, sizes, _ = _groups([np.zeros(1, np.uint64)] * len(columns), columns, weight)
    answered = (_places(columns, len(weight))[:, first] >= 0)[layout.item_of]
    overlap = np.zeros((layout.size, layout.size))
    for some in _slices(len(sizes), layout.size):
        counted = layout.margins(answered[:, some]) * np.sqrt(sizes[some])
        overlap += counted @ counted.T
    mixing = None if membership is None else membership.item(columns[0].subjects[:1])
    group = np.zeros(len(weight), dtype=int)
    return MarginSubjects(items, mixing, np.ones(1), observed, overlap, columns, group)


def _observed(items: list[MarginItem], columns: list[_ItemColumn], weight: Floats) -> Floats:
    features, scores = sum(len(item.features) for item in items), sum(i.scores for i in items)
    if features + (scores**2 - sum(item.scores**2 for item in items)) // 2 > _MOST_MARGINS:
        raise ValueError(
            f"These {len(items)} items have more than {_MOST_MARGINS:,} margins, the limit of M2 "
            "(100 binary items). Fit and test a part of the items at a time."
        )
    layout, table = MarginLayout(items), _answers(items, columns, len(weight))
    return np.append(table @ weight, ((table * weight) @ table.T)[layout.first, layout.second])


def _answers(items: list[MarginItem], columns: list[_ItemColumn], subjects: int) -> Floats:
    """(features, subjects), with zero where an item was not answered."""
    starts = np.cumsum([0, *(len(item.features) for item in items)])
    table = np.zeros((starts[-1], subjects))
    for start, item, column in zip(starts, items, columns, strict=False):
        own = table[start : start + len(item.features)]
        own[:, column.subjects] = item.features[:, column.y.astype(int)]
    return table


def _dimensions(item: MarginItem) -> Bools:
    """Whether the item depends on each dimension."""
    section, _, live, _ = item.coefficients
    used = np.zeros(len(live), dtype=bool)
    for predictor in section.predictors:
        used[predictor.columns] |= predictor.design[item.rows].any(axis=0)
    return np.asarray(live[used, 1:].any(axis=0))


def _with_own(items: list[MarginItem], classes: int) -> list[MarginItem]:
    """The items with their unique factors marked, to be integrated one by one."""
    depends = np.array([_dimensions(item) for item in items])
    alone = depends & (depends.sum(axis=0) == 1)
    alone[:, alone.shape[1] - classes :] = False
    return [
        item._replace(own=int(own.argmax())) if own.any() else item
        for item, own in zip(items, alone, strict=True)
    ]


def margin_rule(problem: Problem, block: MarginSubjects, grade: int) -> Rule:
    classes, size = _classes(problem), len(problem.structure.dimension_levels)
    common = np.any([_dimensions(item) for item in block.items], axis=0)
    common[[item.own for item in block.items if item.own >= 0]] = False
    common[size - classes :] = False
    normal = Rule(np.zeros((0, 1)), np.zeros(1))
    if count := int(common.sum()):
        small = count in _POINTS
        normal = (
            graded(count, _POINTS[count][grade]) if small else quasi_random(count, _DRAWS[grade])
        )
    z = np.zeros((size, max(classes, 1) * len(normal.log_weight)))
    z[common] = np.tile(normal.z, max(classes, 1))
    z[size - classes :] = np.eye(classes, max(classes, 1)).repeat(len(normal.log_weight), axis=1)
    return Rule(z, np.tile(normal.log_weight, max(classes, 1)))


def _work(block: MarginSubjects, rule: Rule) -> float:
    # Evaluating a family costs some hundreds of the multiplications in a product of matrices.
    families = sum(item.features.size * (31 if item.own >= 0 else 1) for item in block.items)
    return len(block.sizes) * len(rule.log_weight) * (len(block.observed) ** 2 / 2 + 500 * families)


def _slices(count: int, each: int) -> Iterator[slice]:
    step = max(1, _BLOCK // each)
    return (slice(start, start + step) for start in range(0, count, step))


def _moments(
    block: MarginSubjects, rule: Rule, own_rule: Rule, with_jacobian: bool, truncated: bool
) -> MarginMoments:
    def of(item: MarginItem, some: slice) -> MarginItem:
        trials = None if item.trials is None else item.trials[some]
        return item._replace(rows=item.rows[some], trials=trials)

    total: list[Floats] = []
    means = []
    own = len(own_rule.log_weight) * max(
        item.features.size * (item.own >= 0) for item in block.items
    )
    for some in _slices(len(block.sizes), len(rule.log_weight) * max(len(block.observed), own)):
        items = [of(item, some) for item in block.items]
        membership = block.membership and of(block.membership, some)
        *part, by_group = margin_moments(
            items, membership, block.sizes[some], rule, own_rule, with_jacobian, truncated
        )
        total = list(map(np.add, total, part)) if total else part
        means.append(by_group)
    mean, covariance, jacobian = total
    if block.overlap is not None:
        counts, covariance = np.diag(block.overlap), covariance * block.overlap
        mean, jacobian = mean * counts, jacobian * counts[:, None]
    return MarginMoments(mean, covariance, jacobian, np.hstack(means))


def _statistics(
    residuals: list[Floats], moments: list[MarginMoments], rank: int
) -> tuple[Floats, int]:
    """``M2 = |e - projection of e on D|^2`` for each column, with its degrees of freedom.

    With ``L L'`` the margins' covariance, ``L e`` is their residual and ``L D`` their Jacobian.
    Each block of subjects has its own (margins, columns) ``residuals``.
    """
    whitened = []
    for own, (_, covariance, jacobian, _) in zip(residuals, moments, strict=True):
        # Margins that cannot vary, or that others determine, are left out.
        varies = np.flatnonzero(np.diag(covariance) > _NO_VARIANCE)
        scale = np.sqrt(np.diag(covariance)[varies])
        correlation = covariance[np.ix_(varies, varies)] / scale / scale[:, None]
        factor, pivots, kept, _ = linalg.lapack.dpstrf(correlation.T, _DETERMINED, True, True)
        table = np.column_stack([own, jacobian])[varies] / scale[:, None]
        order = pivots[:kept] - 1
        whitened.append(linalg.solve_triangular(factor[:kept, :kept], table[order], lower=True))
    found, slopes = np.hsplit(np.concatenate(whitened), [residuals[0].shape[1]])
    directions, singular, _ = np.linalg.svd(slopes, full_matrices=False)
    absorbed = min(rank, int((singular > _SINGULAR * singular.max(initial=0)).sum()))
    left = found - directions[:, :absorbed] @ (directions[:, :absorbed].T @ found)
    return (left**2).sum(axis=0), len(found) - absorbed
