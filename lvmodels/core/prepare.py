"""Rewriting a problem as an equivalent one that is cheaper and better conditioned."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints, product, stable_order
from lvmodels.core.clusters import collapse, keep_observations
from lvmodels.core.problem import Predictor, Problem, Section, Terms
from lvmodels.core.weights import weight_scale

# Beyond this condition number of the columns' cosines, the Hessian would lose too many digits.
_WORST_CONDITION = 1e4
# Columns with a cosine above this may be the same one, and are compared entry by entry.
_PARALLEL = 0.999999
# An entry of a QR factor below this share of its column is rounding.
_ROUNDING = 1e-14
# A column that may belong to one item is non-zero in at most this share of the rows.
_SPARSE = 0.7
# Items are computed side by side, so a unit should answer at least this share of them.
_LEAST_FILL = 0.08


class Prepared(NamedTuple):
    """A problem as the integrators take it, with the way back to the original."""

    original: Problem
    problem: Problem
    cluster: Ints | slice  # for each of the original clusters, the one that stands for it
    grams: list[Floats]  # for each section, its columns' mean products in predictor units
    # The mean top-level sampling weight. Dividing by it makes tolerances independent of its scale.
    weight_scale: float


def prepare(original: Problem, merge_clusters: bool = True) -> Prepared:
    """The same likelihood, with the same parameters but coefficients of its own."""
    problem = original
    cluster: Ints | slice = slice(None)
    if merge_clusters and problem.nested:
        problem, cluster = collapse(problem)
    parts = list(problem.sections)
    if problem.nested:
        parts = [part for section in parts for part in split_items(section)]
    sections, grams = zip(*map(reduce_columns, parts), strict=True)
    return Prepared(
        original, replace(problem, sections=sections), cluster, list(grams), weight_scale(original)
    )


def reduce_columns(section: Section) -> tuple[Section, Floats]:
    """The section without zero or repeated columns, and orthogonal ones for nearly dependent ones.

    Also returns the columns' mean products, in units of a large change in the predictor.
    """
    size, units = section.n_columns, section.predictor_units
    if sum(predictor.design.shape[1] for predictor in section.predictors) > size:
        return section, _gram_of_differences(section.predictors)

    predictors, mixing, gram = [], np.zeros((size, size)), np.zeros((size, size))
    start = 0
    for predictor, unit, products in zip(section.predictors, units, section.grams, strict=True):
        design, own_mixing, own_gram = _reduce(predictor.design, products)
        predictors.append(Predictor(start, design, predictor.offset))
        columns = predictors[-1].columns
        mixing[columns, predictor.columns] = own_mixing
        gram[columns, columns] = own_gram / unit**2
        start = columns.stop
    if section.family.n_cuts:
        # Only a cut's distance from the location matters, however far both are from zero.
        location, cuts = predictors[0], predictors[section.family.cuts]
        for cut in cuts:
            cross = cut.design.T @ location.design / (max(1, len(cut.design)) * len(cuts))
            gram[cut.columns, location.columns] = -cross
            gram[location.columns, cut.columns] = -cross.T
            gram[cut.columns, cut.columns] /= len(cuts)
    terms = section.terms
    column, old = np.nonzero(mixing[:, terms.column])
    weight = terms.weight[old] * mixing[column, terms.column[old]]
    terms = Terms(column, terms.parameter[old], terms.variable[old], terms.covariate[old], weight)
    return replace(section, predictors=tuple(predictors), terms=terms), gram[:start, :start]


def _gram_of_differences(alternatives: tuple[Predictor, ...]) -> Floats:
    """Only differences in utility matter."""
    first, *others = alternatives
    grams = [_gram(other.design - first.design) / (2 * len(others)) for other in others]
    return sum(grams, np.zeros((first.design.shape[1],) * 2))


def _reduce(design: Floats, products: Floats) -> tuple[Floats, Floats, Floats]:
    """``(reduced, mixing, gram)`` with ``design == reduced @ mixing``."""
    rows, size = design.shape
    if size and (design[-1] == design[0]).all() and (design == design[0]).all() and design[0].any():
        ones = design[:, :1] if design[0, 0] == 1 else np.ones((rows, 1))
        return ones, design[:1], np.ones((1, 1))
    gram = products / max(1, rows)
    length = np.sqrt(np.diag(gram))
    mixing = np.diag(length > 0).astype(float)
    parallel = np.triu(gram > _PARALLEL * np.outer(length, length), 1)
    for first, second in np.argwhere(parallel):
        both_kept = mixing[first, first] and mixing[second, second]
        if both_kept and np.array_equal(design[:, first], design[:, second]):
            mixing[first, second], mixing[second, second] = 1, 0
    kept = np.flatnonzero(np.diag(mixing))
    if len(kept) < size:
        leading = kept[-1:].tolist() == [len(kept) - 1]
        design = design[:, : len(kept)] if leading else design[:, kept]
        mixing, gram, length = mixing[kept], gram[np.ix_(kept, kept)], length[kept]
    if len(kept) > 1:
        spectrum = np.linalg.eigvalsh(gram / np.outer(length, length))
        if spectrum[0] * _WORST_CONDITION < spectrum[-1]:
            return _orthogonalise(design, mixing)
    return design, mixing, gram


def _orthogonalise(design: Floats, mixing: Floats) -> tuple[Floats, Floats, Floats]:
    basis, triangle = np.linalg.qr(design)
    negligible = np.abs(triangle) < _ROUNDING * np.linalg.norm(triangle, axis=0)
    triangle[negligible] = 0
    needed = triangle.any(axis=1)
    scale = np.sqrt(len(design))
    return basis[:, needed] * scale, triangle[needed] @ mixing / scale, np.eye(needed.sum())


def _gram(design: Floats) -> Floats:
    return product(design.T, design) / max(1, len(design))


def split_items(section: Section) -> list[Section]:
    """The section in parts that each use few of its columns, where that is cheaper."""
    design, terms = section.predictors[0].design, section.terms
    shares_columns = any(p.start < design.shape[1] for p in section.predictors[1:])
    if design.shape[1] < 4 or len(design) < 2 or shares_columns:
        return [section]
    loaded = np.zeros(section.n_columns, dtype=bool)
    loaded[terms.column[terms.variable >= 0]] = True
    sparse = np.count_nonzero(design[:: 1 + len(design) // 997], axis=0)
    sparse = sparse <= _SPARSE * len(design[:: 1 + len(design) // 997])
    has_loadings = bool((sparse & loaded[: len(sparse)]).sum() > 1)
    if has_loadings:
        sparse &= loaded[: len(sparse)]
    elif section.row is None or sparse.sum() < 5:
        return [section]

    nonzero = (design != 0)[:, sparse]
    # A row's item is its rarest loading column, or without loadings its first indicator.
    ranked = nonzero[:, np.argsort(nonzero.sum(axis=0), kind="stable")] if has_loadings else nonzero
    row_item = np.unique(
        np.where(ranked.any(axis=1), ranked.argmax(axis=1), -1), return_inverse=True
    )[1]
    item = row_item if section.row is None else row_item[section.row]
    items = int(row_item.max()) + 1
    varying = sum(_varying_columns(section, row_item == number) for number in range(items))
    variables = len(np.unique(terms.variable[terms.variable >= 0]))
    # With many latent variables, the split may reveal blocks that need fewer dimensions.
    allowance = (4 if has_loadings and variables > 2 else 1) * section.n_columns
    if items < 3 or varying > allowance or _fill(section.unit, item, items) < _LEAST_FILL:
        return [section]
    edges = np.cumsum(np.bincount(item, minlength=items))[:-1]
    return [
        keep_observations(section, own) for own in np.split(stable_order(item), edges) if len(own)
    ]


def _varying_columns(section: Section, rows: Ints) -> int:
    """How many columns these rows would keep beside a constant for each predictor."""
    some = np.flatnonzero(rows)
    some = some[:: 1 + len(some) // 200]
    own = [predictor.design[some] for predictor in section.predictors]
    return sum(int((design != design[:1]).any(axis=0).sum()) for design in own) + len(own) - 1


def _fill(unit: Ints, item: Ints, items: int) -> float:
    """The share of pairs of a unit and an item that have an observation, among the first units."""
    some = unit < 500
    seen = np.bincount(unit[some].astype(int) * items + item[some]) > 0
    return float(seen.sum() / (items * max(1, len(np.unique(unit[some])))))
