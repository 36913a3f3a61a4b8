"""Giving a section few and well-conditioned columns."""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.problem import Predictor, Section, Terms

# Beyond this condition number of the columns' cosines, the Hessian would lose too many digits.
_WORST_CONDITION = 1e4


def reduce_columns(section: Section) -> tuple[Section, Floats]:
    """The section without zero or repeated columns, and orthogonal ones for nearly dependent ones.

    Also returns the columns' mean products, in units of a large change in the predictor.
    """
    units = section.family.predictor_units(section.y)
    size = section.n_columns
    if sum(predictor.design.shape[1] for predictor in section.predictors) > size:
        return section, _gram_of_differences(section.predictors)

    predictors, mixing, gram = [], np.zeros((size, size)), np.zeros((size, size))
    start = 0
    for predictor, unit in zip(section.predictors, units, strict=True):
        design, own_mixing, own_gram = _reduce(predictor.design)
        predictors.append(Predictor(start, design, predictor.offset))
        columns = predictors[-1].columns
        mixing[columns, predictor.columns] = own_mixing
        gram[columns, columns] = own_gram / unit**2
        start = columns.stop
    if section.family.name == "ordinal":
        # Only a cut's distance from the location matters, however far both are from zero.
        location, *cuts = predictors[: section.family.outcomes()]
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


def _reduce(design: Floats) -> tuple[Floats, Floats, Floats]:
    """``(reduced, mixing, gram)`` with ``design == reduced @ mixing``."""
    rows, size = design.shape
    if size and (design[-1] == design[0]).all() and (design == design[0]).all() and design[0].any():
        ones = design[:, :1] if design[0, 0] == 1 else np.ones((rows, 1))
        return ones, design[:1], np.ones((1, 1))
    gram = _gram(design)
    length = np.sqrt(np.diag(gram))
    mixing = np.diag(length > 0).astype(float)
    parallel = np.triu(gram > 0.999999 * np.outer(length, length), 1)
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
    negligible = np.abs(triangle) < 1e-14 * np.linalg.norm(triangle, axis=0)
    triangle[negligible] = 0
    needed = triangle.any(axis=1)
    scale = np.sqrt(len(design))
    return basis[:, needed] * scale, triangle[needed] @ mixing / scale, np.eye(needed.sum())


def _gram(design: Floats) -> Floats:
    return design.T @ design / max(1, len(design))
