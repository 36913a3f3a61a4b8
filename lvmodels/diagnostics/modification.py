"""Modification indices: score tests of what a factor model leaves out.

With ``s`` the score and ``I`` the expected information, of a candidate ``c`` and of the fit's own
coordinates ``x``, and ``W = inverse(I_xx) I_xc``::

    score = s_c - W' s_x        variance = I_cc - W' I_xc
    mi = score ** 2 / variance  epc = score / variance

The term in ``s_x``, which is zero at an exact maximum, takes up errors of integration.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import pinvh
from scipy.special import chdtrc

from lvmodels.arrays import Floats, Ints
from lvmodels.core.structure import Kind
from lvmodels.diagnostics.design_effects import Sandwich, sandwich_of, views_with_clusters
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.groups import group_labels
from lvmodels.parallel import threads

if TYPE_CHECKING:
    from lvmodels.diagnostics.omissions import Evidence

# A candidate that keeps a smaller share of its information is not identified beside the others.
_NOT_IDENTIFIED = 1e-7
_FLAT = 1e-10  # the same for a direction of the fit's own, by the eigenvalues of their cosines
_BLOCK_CELLS = 4_000_000  # keeps the clusters' scores to some tens of megabytes


def modification_indices(estimate: Estimate) -> pd.DataFrame:
    """How much each parameter that a factor model lacks would improve it, largest first.

    The candidates are omitted loadings, correlations of Gaussian errors, loadings, paths and
    correlations that constraints fix, and each group's copy of a parameter that groups share.
    Each is a score test with the expected information, scaled under a sandwich. That is exact for
    Gaussian items of one level and for small tables of patterns, and otherwise simulated.

    Returns
    -------
    DataFrame
        Under the name that the freed parameter would have: ``mi``, the expected fall in the
        chi-square; ``epc``, the expected change of the parameter, or its difference from the other
        groups'; and ``pvalue``. Candidates that would not be identified are left out.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "~ 1", lv.datasets.load_influenza(), factors={"f": "y1 + y2 + y3"}, family="binomial",
    ...     items=["y1", "y2", "y3", "y4"], freq_weights="count").fit()
    >>> list(res.modification_indices().index)
    ['loading[f,y4]']
    """
    from lvmodels.diagnostics.omissions import evidence_by_group

    estimate = estimate.unrotated
    estimate.refuse_priors("A score test")
    sandwich = sandwich_of(estimate, "An unscaled score test")
    with threads():
        evidence = evidence_by_group(estimate)
        names, groups = _candidates(estimate, evidence)
        scale = sandwich.weight_scale if sandwich else 1.0
        scores, variances, spreads = _efficient(groups, len(names), scale, sandwich)
    mi = scores**2 / spreads
    table = pd.DataFrame({"mi": mi, "epc": scores / variances, "pvalue": chdtrc(1, mi)}, names)
    return table.dropna().sort_values("mi", ascending=False, kind="stable")


class _Group(NamedTuple):
    evidence: "Evidence"
    jacobian: Floats  # of its parameters, by the fit's coordinates
    clusters: Ints
    candidates: Ints  # those in which it has a part
    columns: Ints  # that part of each, among those of ``evidence``


def _candidates(estimate: Estimate, evidence: list["Evidence"]) -> tuple[list[str], list[_Group]]:
    numbers: dict[str, int] = {}
    groups = []
    for group, (view, clusters) in enumerate(views_with_clusters(estimate)):
        own = dict(_named_columns(estimate, group, evidence[group]))
        candidates = np.array([numbers.setdefault(name, len(numbers)) for name in own], int)
        jacobian, columns = np.nan_to_num(view.fit.jacobian), np.array([*own.values()], int)
        groups.append(_Group(evidence[group], jacobian, clusters, candidates, columns))
    return list(numbers), groups


def _named_columns(
    estimate: Estimate, group: int, evidence: "Evidence"
) -> Iterator[tuple[str, int]]:
    """A name that several groups give is one parameter, freed in all of them together."""
    design, labels = estimate.design, group_labels(estimate)
    structure, suffix = design.problem.structure, f"@{labels[group]}" if labels else ""
    plain = structure.groups.plain if structure.groups else structure
    every = structure.groups.numbers if structure.groups else np.arange(len(plain.names))[None]
    fixed = ~np.isnan(structure.restrictions.fixed)
    movable = structure.printed_as(Kind.LOADING, Kind.PATH, Kind.CORR, Kind.ERROR_CORR)
    inside = (np.abs(estimate.values) < 1) | structure.printed_as(Kind.LOADING, Kind.PATH)
    # What sets a factor's scale is shared like any other, and need be fixed in one group only.
    anchors = structure.printed_as(Kind.LOADING, Kind.PATH, Kind.SD) & (estimate.values != 0)
    for column, number in enumerate(every[group]):
        sharing = np.flatnonzero(every[:, column] == number).tolist()
        if fixed[number] and (design.causes[number].by_user or not anchors[number]):
            if design.causes[number].by_user and movable[number] and inside[number]:
                yield structure.names[number], column
        # Of two groups, to free either is the same test.
        elif number not in estimate.fit.boundary and group in sharing[len(sharing) < 3 :]:
            yield plain.names[column] + suffix, column
    for column, (name, kind) in enumerate(evidence.omitted, len(plain.names)):
        yield name + suffix, column
        if kind is Kind.LOADING and "loadings" in design.spec.equal:
            yield name, column


def _efficient(
    groups: list[_Group], count: int, scale: float, sandwich: Sandwich | None
) -> tuple[Floats, Floats, Floats]:
    """Each candidate's efficient score, its variance in the model, and that under any sandwich."""
    size = groups[0].jacobian.shape[1]
    scores, own, cross = np.zeros(count), np.zeros(count), np.zeros((size, count))
    fit_score, information = np.zeros(size), np.zeros((size, size))
    for evidence, jacobian, _, candidates, columns in groups:
        by_coordinate, known = jacobian.T @ evidence.information, len(jacobian)
        information += by_coordinate[:, :known] @ jacobian
        fit_score += evidence.score[:known] @ jacobian
        cross[:, candidates] += by_coordinate[:, columns]
        scores[candidates] += evidence.score[columns]
        own[candidates] += evidence.diagonal[columns]
    length = np.sqrt(np.diag(information))
    unit = np.outer(*[np.where(length > 0, length, np.inf)] * 2)
    weights = pinvh(information / unit, rtol=_FLAT) / unit @ cross
    variances = own - (weights * cross).sum(axis=0)
    variances[~(variances > _NOT_IDENTIFIED * own)] = np.nan
    # A regression on simulated scores fits some of their noise, as any regression does.
    variances /= (1 - size / sum(group.evidence.draws for group in groups)) * scale
    spreads = variances if sandwich is None else _sandwiched(groups, weights, sandwich)
    return (scores - fit_score @ weights) / scale, variances, spreads


def _sandwiched(groups: list[_Group], weights: Floats, sandwich: Sandwich) -> Floats:
    of_fit = np.zeros((sandwich.top.size, len(weights)))
    for evidence, jacobian, clusters, _, _ in groups:
        of_fit[clusters] += evidence.by_cluster(np.arange(len(jacobian))) @ jacobian
    spreads, step = np.zeros(weights.shape[1]), _BLOCK_CELLS // len(of_fit) + 1
    for start in range(0, len(spreads), step):
        scores = -of_fit @ weights[:, start : start + step]
        for evidence, _, clusters, candidates, columns in groups:
            here = candidates // step == start // step
            scores[np.ix_(clusters, candidates[here] - start)] += evidence.by_cluster(columns[here])
        totals, means = sandwich.deviations(scores)
        spreads[start : start + step] = (totals**2).sum(axis=0) - (means**2).sum(axis=0)
    return np.where(spreads > 0, spreads, np.nan)
