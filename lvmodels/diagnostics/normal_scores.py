"""Scores and expected information of Gaussian items, for any arrow of their path diagram.

The diagram's nodes are the items, the latent variables and the covariates ``x``. Let ``A[t]`` be
the total effect of node ``t`` on the items, ``K[s]`` the items' covariance with node ``s``, and
``M[s] x`` its mean. An arrow from ``s`` to ``t`` is the *element* ``a, b, m = A[t], K[s], M[s]``,
and the covariance of two disturbances is ``A[t], A[s], 0``. An element moves the items' covariance
by ``a b' + b a'`` and their mean by ``a (m x)``. With ``P`` the precision of a subject's answers
and ``u = P r``, its score is ``(a u) (b u + m x) - a P b``. Its information with ``c, d, n`` is::

    (a P c) (b P d + (m x) (n x)) + (a P d) (b P c)
"""

import numpy as np
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.core.structure import Kind, arrow_table
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design
from lvmodels.diagnostics.saturated_normal import (
    answers_and_covariates,
    pattern_precisions,
    patterns_of,
    times_precision,
)

_BLOCK_CELLS = 2_000_000  # keeps the temporary arrays to some tens of megabytes


class NormalScores:
    """Columns are the parameters, then these (factor, item) loadings, then pairs of items."""

    def __init__(
        self,
        design: Design,
        values: Floats,
        loadings: list[tuple[int, int]],
        pairs: list[tuple[int, int]],
    ) -> None:
        y, self._x = answers_and_covariates(design)
        items, variables = y.shape[1], len(design.problem.structure.variables)
        nodes = items + variables
        diagram = _Diagram(design, values, items, nodes)

        total = np.linalg.inv(np.eye(nodes) - diagram.arrows[:, :nodes])
        means, cov = total @ diagram.arrows[:, nodes:], total[:items] @ diagram.cov @ total.T
        # The vectors of elements: each node's A, and then K and M of the variables and covariates.
        covariates = np.eye(self._x.shape[1])
        self._vectors = np.hstack(
            [total[:items], cov[:, items:], np.zeros((items, len(covariates)))]
        )
        self._means = np.vstack([np.zeros((nodes, len(covariates))), means[items:], covariates])
        self._cov = cov[:, :items]
        self._patterns, self._pattern = patterns_of(~np.isnan(y))
        self._residuals = np.nan_to_num(y - self._x @ means[:items].T)
        self._units = design.groupings[0].units
        self._weight = unit_weights(design.problem, 0)[self._units]

        own, sds, count = diagram.own_nodes, diagram.sds, len(values)
        factor, item = np.array(loadings, int).reshape(-1, 2).T
        one, other = own[np.array(pairs, int).reshape(-1, 2).T]
        a, b, parameter, slope = map(np.concatenate, zip(*diagram.elements, strict=True))
        self._a = np.concatenate([a, own[item], one]).astype(int)
        self._b = np.concatenate([b, nodes + factor, other]).astype(int)
        self._known, added = len(a), np.arange(len(item) + len(one))
        slopes = np.concatenate([slope, np.ones(len(item)), sds[one] * sds[other]])
        places = np.arange(len(slopes)), np.append(parameter, count + added).astype(int)
        #: (elements, columns): the chain rule.
        self._chain = sparse.csc_array((slopes, places), (len(slopes), count + len(added)))
        self._count = count
        self._pulls = np.zeros_like(self._residuals)  # u, which `totals` fills in
        self._traces: list[Floats] = []

    def totals(self) -> tuple[Floats, Floats, Floats]:
        """The score, the (parameters, columns) information, and that of each column alone."""
        a, b, known, vectors = self._a, self._b, self._known, self._vectors
        cross, diagonal = np.zeros((known, len(a))), np.zeros(len(a))
        summed, step = np.zeros((vectors.shape[1],) * 2), _BLOCK_CELLS // vectors.shape[1] ** 2 + 1
        for start in range(0, len(self._patterns), step):
            rows = np.flatnonzero(self._pattern // step == start // step)
            pattern, seen = self._pattern[rows] - start, self._patterns[start : start + step]
            precisions, _ = pattern_precisions(self._cov, seen)
            self._pulls[rows] = times_precision(self._residuals[rows], precisions, pattern)
            adding = sparse.csr_array((self._weight[rows], (pattern, np.arange(len(rows)))))
            x, gram = self._x[rows], vectors.T @ precisions @ vectors
            squares = (adding @ (x[:, :, None] * x[:, None]).reshape(len(x), -1)).reshape(
                len(seen), x.shape[1], x.shape[1]
            )
            weighted = gram * adding.sum(axis=1)[:, None, None]
            with_means = weighted + self._means @ squares @ self._means.T
            summed += weighted.sum(axis=0)
            self._traces.append(gram[:, a, b])
            diagonal += (
                gram[:, a, a] * with_means[:, b, b] + gram[:, a, b] * weighted[:, a, b]
            ).sum(0)
            cross += _cross(gram, weighted, with_means, a, b, known)
        left, right = self._sides()
        score = (left.T * self._weight @ right - summed)[a, b]
        chain, count = self._chain, self._count
        information = chain[:known, :count].T @ cross @ chain
        alone = np.append(
            np.diag(information), diagonal[known:] * chain[known:, count:].diagonal() ** 2
        )
        return score @ chain, information, alone

    def by_subject(self, columns: Ints) -> Floats:
        """(subjects, columns) scores, once `totals` has been called."""
        chain = self._chain[:, columns]
        used = np.unique(chain.indices)
        left, right = self._sides()
        traces = np.concatenate([own[:, used] for own in self._traces])[self._pattern]
        scores = (left[:, self._a[used]] * right[:, self._b[used]] - traces) @ chain[used]
        return np.asarray(scores[np.argsort(self._units)])

    def _sides(self) -> tuple[Floats, Floats]:
        """(subjects, vectors): ``a u``, and ``b u + m x``."""
        left = self._pulls @ self._vectors
        return left, left + self._x @ self._means.T


def _cross(
    gram: Floats, weighted: Floats, with_means: Floats, a: Ints, b: Ints, known: int
) -> Floats:
    """(known, elements): the information, summed over patterns."""
    c, d = a[:known], b[:known]
    if len(gram) == 1:
        return gram[0, c][:, a] * with_means[0, d][:, b] + gram[0, d][:, a] * weighted[0, c][:, b]
    left = gram[..., : a.max() + 1].transpose(1, 2, 0).copy()
    cross = np.zeros((known, len(a)))
    for row, one, other in zip(cross, c, d, strict=True):
        row[:] = (left[one] @ with_means[:, other] + left[other] @ weighted[:, one])[a, b]
    return cross


class _Diagram:
    """The parameters as elements, whose vectors are numbered as in `NormalScores`."""

    def __init__(self, design: Design, values: Floats, items: int, nodes: int) -> None:
        structure, stand_ins = design.problem.structure, design.recipe.layout.stand_ins
        columns = {name: nodes + place for place, name in enumerate(design.exog.columns)}
        links, sds = [], np.zeros(nodes, dtype=int)
        for number, one in enumerate(structure.parameters):
            if one.kind is Kind.FIXED:
                links.append((one.responses[0], columns[str(one.column)], number))
            elif one.kind is Kind.LOADING:
                links += [(item, items + one.variables[0], number) for item in one.responses]
            elif one.kind in (Kind.DISPERSION, Kind.SD):
                sds[items + one.variables[0] if one.variables else one.responses[0]] = number
        links += [(items + t, items + s, number) for t, s, number in structure.paths]
        links += [(items + t, nodes + len(columns) + s, k) for t, s, k in structure.regressions]
        target, source, parameter = np.array(links, int).reshape(-1, 3).T
        #: The node that holds each item's error: its stand-in, or itself.
        self.own_nodes = np.arange(items)
        self.own_nodes[list(stand_ins)] = items + np.array(list(stand_ins.values()), int)
        #: (nodes, nodes and covariates)
        self.arrows = np.zeros((nodes, nodes + len(columns) + len(design.covariates)))
        self.arrows[target, source] = values[parameter]
        self.arrows[list(stand_ins), self.own_nodes[list(stand_ins)]] = 1

        joined = arrow_table(structure.correlations) + np.array([[items], [items], [0]])
        if structure.residual and (table := structure.residual.table) is not None:
            later, earlier = np.nonzero(np.tril(table >= 0))
            joined = np.hstack(
                [joined, [later, earlier, structure.residual.parameters[table[later, earlier]]]]
            )
        first, second, corr = joined
        self.sds, each = values[sds], np.arange(nodes)
        self.cov = np.diag(self.sds**2)
        self.cov[first, second] = self.cov[second, first] = (
            values[corr] * self.sds[first] * self.sds[second]
        )
        #: Each entry has ``a``, ``b``, the parameter, and the element's slope by that.
        self.elements = [
            (target, source + nodes - items, parameter, np.ones(len(target))),
            (each, each, sds, self.sds),
            (first, second, corr, self.sds[first] * self.sds[second]),
            (first, second, sds[first], values[corr] * self.sds[second]),
            (first, second, sds[second], values[corr] * self.sds[first]),
        ]
