"""Each cluster's score, and the Hessian, from a sweep.

The score is the posterior mean of the complete-data score. The Hessian is the posterior mean of
the complete-data Hessian plus the posterior variance of that score (Louis 1982), and the variance
is a sum over branches of the variance given the branches above.

Under a posterior variance ``v`` those two terms are ``1 / v`` times their sum, which magnifies
rounding and the rule's error alike. So the sweep's *shifted* dimensions are made to follow the
coefficients ``c``. Adding ``t = M c`` to a unit's ``u`` changes no integral. With ``s`` and ``A``
the score and mean Hessian by ``t`` and ``c``, the choice ``M = -inv(A_tt) A_tc`` gives::

    score = E[s_c + M' s_t],    Hessian = A_cc + A_ct M + Var[s_c + M' s_t]

in which nothing large is left to cancel. Each unit has its own ``M`` at each outer node, and to it
the shifts of the units above are further coefficients.

Derivatives are held as (1 + shifts, shifts + coefficients, nodes, units): first the score, then
its derivative by each shift on the branch's path.
"""

import numpy as np

from lvmodels.arrays import Floats, Ints, product
from lvmodels.families.base import Derivatives
from lvmodels.integrate.quadrature.blocks import Batch, pick
from lvmodels.integrate.quadrature.modes import conditional_normal
from lvmodels.integrate.quadrature.sweep import Sweep, complete_hessian, for_every_row
from lvmodels.integrate.quadrature.tree import Branch

# A log-concave density has at least the prior's precision of 1. Well under it, no shift is made.
_LEAST_PRECISION = 0.5


class Louis:
    """``scores`` is (coefficients, clusters), without top-level weights, in the tree's order.

    Without ``by_coefficient`` only the derivatives by the shifts are taken.
    """

    def __init__(self, sweep: Sweep, hessian: bool, by_coefficient: bool = True) -> None:
        size = len(sweep.tree.order)
        self.hessian = np.zeros((size, size)) if hessian else None
        #: For each branch with one node, its derivatives before its own shifts are eliminated.
        self.at_node: dict[Branch, Floats] = {}
        self._by_coefficient = by_coefficient
        self._other_parts: dict[Branch, Floats] = {}
        for part in sweep.other_parts():
            for child in sweep.tree.first_inner:
                self._other_parts[child] = self._for_parent(part, child)
        self.scores = self._given_outer(sweep, sweep.tree.branches[0])[0, :, 0]

    def _span(self, branch: Branch) -> slice:
        return branch.coefficients if self._by_coefficient else slice(0, 0)

    def _for_parent(self, sweep: Sweep, child: Branch) -> Floats:
        assert child.parent is not None
        total = sweep.block.sum_up(self._given_outer(sweep, child), child.level, child.parent.level)
        return total + self._other_parts[child] if child in self._other_parts else total

    def _given_outer(self, sweep: Sweep, branch: Branch) -> Floats:
        """Each unit's derivatives at the outer nodes, with its own dimensions integrated out."""
        conditional, span = sweep.conditional[branch.number], self._span(branch)
        outer, own, units = conditional.shape
        components = 1 + np.flatnonzero(sweep.shifted[branch.path])
        shifts, above = len(components), int(np.count_nonzero(components < branch.outer))
        at_nodes = self._at_nodes(sweep, branch, components)
        for shift in range(above, shifts):  # the prior's part
            at_nodes[0, shift] -= sweep.nodes[branch.number].u[components[shift]]
            at_nodes[1 + shift, shift] -= 1
        if own == 1 and shifts:
            self.at_node[branch] = at_nodes[:, :shifts].copy()
        elif own == 1:
            return at_nodes
        split = at_nodes.reshape(*at_nodes.shape[:2], outer, own, units)
        mean, scores = np.einsum("dpoqu,oqu->dpou", split, conditional), split[0]
        if branch.populous and own > 1 and shifts > above:
            _remove_drift(mean, split, sweep, branch, above)
        for shift in reversed(range(above, shifts)):
            precision = -mean[1 + shift, shift]
            follow = mean[1 + shift] / np.where(precision > _LEAST_PRECISION, precision, np.inf)
            if self.hessian is not None:
                weight = sweep.weights[branch.number].reshape(conditional.shape).sum(axis=1)
                left, right = mean[1 + shift, shifts:] * weight, follow[shifts:]
                self.hessian[span, span] += np.tensordot(left, right, ((1, 2), (1, 2)))
            scores += follow[:, :, None] * scores[shift]
            mean[: 1 + shift] += follow * mean[: 1 + shift, shift, None]
        if above or self.hessian is not None:
            scores -= mean[0, :, :, None]
        for shift in range(above):
            mean[1 + shift] += np.einsum("poqu,oqu->pou", scores, scores[shift] * conditional)
        if self.hessian is not None:
            centred = at_nodes[0, shifts:]
            centred *= np.sqrt(sweep.weights[branch.number])
            flat = sweep.arrays.flat(centred)
            self.hessian[span, span] += product(flat, flat.T)
        return np.delete(mean[: 1 + above], slice(above, shifts), 1) if shifts > above else mean

    def _at_nodes(self, sweep: Sweep, branch: Branch, components: Ints) -> Floats:
        """The derivatives of the log-likelihood of each unit's observations and inner units."""
        span, shifts = self._span(branch), len(components)
        outer, own, units = sweep.conditional[branch.number].shape
        total = sweep.arrays.full(
            0.0, 1 + shifts, shifts + span.stop - span.start, outer * own, units
        )
        for batch, u, found in sweep.pieces(branch, 2 if shifts or self.hessian is not None else 1):
            item_set = batch.item_set
            by_entry = None
            if self._by_coefficient:
                by_entry = total[:, shifts + item_set.start - span.start :]
                by_entry = by_entry[:, : item_set.positions.size].reshape(
                    1 + shifts, -1, len(item_set.sections), outer * own, units
                )
            _add_batch(total, by_entry, sweep, batch, found, u, components)
            if self.hessian is not None:
                weight = pick(sweep.weights[branch.number], batch.where)
                within = item_set.positions[:, :, None], item_set.positions[:, None]
                self.hessian[within] += complete_hessian(batch, found, u, weight, sweep.arrays)
        for child in branch.children:
            below, start = self._for_parent(sweep, child), self._span(child).start - span.start
            total[:, :shifts] += below[:, :shifts]
            total[:, shifts + start : start + below.shape[1]] = below[:, shifts:]
        return total


def _remove_drift(mean: Floats, split: Floats, sweep: Sweep, branch: Branch, above: int) -> None:
    """Correct ``A_tc`` for the inner rules' errors, which add up over many inner units.

    They leave ``E[s_t]`` short of zero. A coefficient that multiplies ``u`` has the score ``u K``
    and the mixed derivative ``u K' + K``, in which ``K`` is off as much as ``s_t`` is. So ``K`` is
    taken one Newton step on, where ``s_t`` is zero. Under exact rules that changes nothing.
    """
    conditional, shifts = sweep.conditional[branch.number], len(mean) - 1
    size = 1 + shifts - above
    quadratic = np.zeros((size, size, mean[0, 0].size))
    rows = np.delete(mean[:, above:shifts], slice(1, 1 + above), 0)
    quadratic[1:] = -rows.reshape(size, size - 1, -1).swapaxes(0, 1)
    step = conditional_normal(quadratic, np.zeros(quadratic.shape[1:]), 1)[0].reshape(rows[0].shape)
    for own, component in enumerate(range(branch.outer, 1 + len(branch.path))):
        places = shifts + np.flatnonzero(sweep.tree.components[branch.coefficients] == component)
        u = sweep.nodes[branch.number].u[component].reshape(conditional.shape)
        slopes = np.einsum("dpoqu,oqu->dpou", split[1 + above :, places], u * conditional)
        slopes[own] -= mean[0, places]
        slopes /= (u * u * conditional).sum(axis=1)  # K', by least squares over the nodes
        mean[1 + above + own, places] += np.einsum("dpou,dou->pou", slopes, step)


def _add_batch(
    by_shift: Floats,
    by_entry: Floats | None,
    sweep: Sweep,
    batch: Batch,
    found: Derivatives,
    u: Floats,
    components: Ints,
) -> None:
    """Add a batch's derivatives. ``by_entry`` is (1 + shifts, entries, items, nodes, all units)."""
    item_set, arrays, where = batch.item_set, sweep.arrays, batch.where
    # For each shifted component that the batch uses, its place among the shifts.
    shift_of = {
        own: int(np.searchsorted(components, component))
        for own, component in enumerate(item_set.components)
        if len(components) and component in components
    }
    slopes = batch.slopes(sweep.matrices[item_set]) if shift_of else []

    def sum_rows(design: Floats, values: Floats) -> Floats:
        weighted = design if batch.weight is None else design * batch.weight[:, None]
        return arrays.sum_rows(weighted, for_every_row(values, batch))

    def add(row: int, predictor: int, values: Floats) -> None:
        if shift_of and predictor in item_set.latent:
            sums = sum_rows(slopes[predictor][:, list(shift_of)], values).sum(axis=1)
            for shift, own in zip(shift_of.values(), sums, strict=True):
                by_shift[row, shift][:, where] += own
        if by_entry is None or not item_set.ranges[predictor]:
            return
        by_column = sum_rows(batch.designs[predictor], values)
        for component, entries, columns in item_set.ranges[predictor]:
            part = by_column[columns]
            by_entry[row, entries][..., where] += part * u[component] if component else part
            if row == 0 and component in shift_of:
                by_entry[1 + shift_of[component], entries][..., where] += part

    for predictor, first in found.first.items():
        add(0, predictor, first)
    for component, shift in shift_of.items():
        for pair, second in found.second.items():
            for moved, predictor in {pair, pair[::-1]}:
                if moved in item_set.latent:
                    add(
                        1 + shift,
                        predictor,
                        second * slopes[moved][:, component, :, None],
                    )
