"""Sections' fits without latent variables, and how latent variables distort them."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints, product
from lvmodels.core.linear_algebra import solve_scaled
from lvmodels.core.problem import Predictor, Problem, Section, active_predictors, is_membership
from lvmodels.families.base import Derivatives
from lvmodels.families.declarations import Role, Support

# The precision of a weak prior on the predictors, which bounds them under separation.
_PRIOR = 0.05
# A start needs no more than a log-likelihood this near its maximum.
_MOST_STEPS, _SMALL_GAIN = 12, 0.1
# The least shares of a normal response's variance, and of another's dispersion, that are left to
# it when the latent variables' are taken out. A guess may ascribe more than all of it to them.
_LEAST_VARIANCE, _LEAST_DISPERSION = 0.03, 0.2
# Log SDs that differ by less are the same but for rounding.
_SAME_SIGMA = 1e-8

#: For some fits, what to add to their predictors, by number.
Changes = dict["MarginalFit", dict[int, Floats]]


class LikeSections(NamedTuple):
    """Sections of one family and shape, which are fitted at once.

    Each part keeps its own coefficients, and has an equal share of the design rows.
    """

    parts: list[Section]
    columns: Ints  # (parts, columns): their numbers among all sections' columns
    in_mean: Bools  # (columns,): with a coefficient that is not random, or is a class's own
    latent: Bools  # (columns,): with one that is random

    def joined(self) -> Section:
        first, parts = self.parts[0], self.parts
        if len(parts) == 1:
            return first
        predictors = tuple(
            Predictor(same[0].start, np.vstack([p.design for p in same]), _join(same, "offset"))
            for same in zip(*(part.predictors for part in parts), strict=True)
        )
        height = len(first.predictors[0].design)
        row = np.concatenate(
            [
                n * height + (np.arange(height) if s.row is None else s.row)
                for n, s in enumerate(parts)
            ]
        )
        y, unit, trials, weight = (_join(parts, name) for name in ("y", "unit", "trials", "weight"))
        return Section(
            first.family, predictors, first.terms, y, unit, first.level, row, trials, weight
        )


def like_sections(problem: Problem, in_mean: Bools, latent: Bools) -> list[LikeSections]:
    """The responses' sections. The masks are as in `LikeSections`, over all sections' columns."""
    alike, start = defaultdict(list), 0
    for section in problem.sections:
        columns = start + np.arange(section.n_columns)
        start += len(columns)
        if not is_membership(section):
            shapes = tuple((p.start, p.design.shape, p.offset is None) for p in section.predictors)
            masks = in_mean[columns].tobytes(), latent[columns].tobytes()
            optional = section.trials is None, section.weight is None
            alike[section.family, section.level, shapes, masks, optional].append((section, columns))
    found = []
    for members in alike.values():
        columns = np.array([own for _, own in members])
        parts = [section for section, _ in members]
        found.append(LikeSections(parts, columns, in_mean[columns[0]], latent[columns[0]]))
    return found


def _join(records: Any, field: str) -> Any:
    arrays: list[Floats] = [getattr(record, field) for record in records]
    return None if arrays[0] is None else np.concatenate(arrays)


class MarginalFit:
    """A GLM for each of some like sections, with a free coefficient for each column in the mean.

    The first axis of coefficients, and of anything by design row, is the part.
    """

    def __init__(self, sections: LikeSections, unit_weights: Floats) -> None:
        self.section = section = sections.joined()
        self.family = family = section.family
        self.columns, self.in_mean, self.latent = sections[1:]
        free = sections.in_mean.copy()
        if family.scale is not None:
            free[section.predictors[family.scale].columns] = False
        self._free = np.outer(free, free)
        self.weight = unit_weights[section.unit]
        if section.weight is not None:
            self.weight = self.weight * section.weight
        active, self.row = active_predictors(section)
        self.active = [self._by_part(predictor) for predictor in active]
        self._predictors = [self._by_part(predictor) for predictor in section.predictors]

        stops = np.cumsum([len(part.y) for part in sections.parts])
        units = np.array([family.predictor_units(part.y) for part in sections.parts])
        constants = np.array(
            [
                family.start(part.y, part.trials, self.weight[stop - len(part.y) : stop])
                for part, stop in zip(sections.parts, stops, strict=True)
            ]
        )
        self._precision = 1 / (self._predictors[0].design.shape[1] * units**2)
        self._gram = np.zeros((len(units), *self._free.shape))
        for number, (own, design, offset) in enumerate(self._predictors):
            products = product(design.swapaxes(1, 2), design)
            self._gram[:, own, own] += products * self._precision[:, number, None, None]
            if offset is not None and family.support is not Support.ALTERNATIVES:
                constants[:, number] -= offset.mean(1)
        self._gram *= self._free
        self.coefficients = self.project(dict(enumerate(constants.T[:, :, None])))
        self._maximise()

    def by_row(self, by_observation: Floats) -> Floats:
        """(parts, rows): weighted sums for each row of the active designs."""
        weighted, shape = self.weight * by_observation, self.active[0].design.shape[:2]
        if self.row is not None:
            weighted = np.bincount(self.row, weighted, shape[0] * shape[1])
        return weighted.reshape(shape)

    def conditional(self, roots: Floats, known: dict[int, Floats]) -> Floats:
        """The coefficients given the latent variables, if theirs have these covariance roots.

        With ``v`` the latent variance in a predictor, and the marginal fit on the left::

            normal:          sigma**2  ->  sigma**2 - v
            multiplicative:  log mean  ->  log mean - v / 2,   1 + c  ->  (1 + c) / exp(v)
            others:          location  ->  location * sqrt(1 + v / attenuation)

        where ``c`` is what the dispersion adds to the squared coefficient of variation. ``known``
        changes of the predictors replace these corrections, or for the others come before them.
        """
        family, predictors, dispersion = self.family, self._predictors, self.family.dispersion
        if not roots.any() or family.support is Support.ALTERNATIVES:
            return self.coefficients

        def variance(number: int) -> Floats:
            effects = predictors[number].design @ roots[:, predictors[number].columns]
            return np.einsum("prd,prd->pr", effects, effects)

        first = variance(0)
        coefficients = self.coefficients
        normal = family.unwrapped.normal
        if known and not (normal or family.multiplicative):
            coefficients, known = self._moved(known[0]), {}
        if family.n_cuts:  # one factor for all rows keeps the cuts in order
            return coefficients * np.sqrt(1 + first.mean(1)[:, None] / family.attenuation)
        eta = [predictor.at(coefficients) for predictor in predictors]
        if normal:
            share = first * np.exp(-2 * eta[1])
            one_sigma = np.ptp(eta[1], axis=1, keepdims=True) < _SAME_SIGMA
            share = np.where(one_sigma, share.mean(1, keepdims=True), share)
            changes = {1: np.log(np.maximum(1 - share, _LEAST_VARIANCE)) / 2}
        elif family.multiplicative:
            changes = {0: -first / 2}
            if dispersion is not None:
                # A dispersion is either c or, as a shape is, its inverse.
                raised = np.eye(len(eta))[dispersion]
                sign = np.sign(family.variance(list(raised)) - family.variance(list(0 * raised)))
                excess = np.exp(sign * eta[dispersion])
                left = ((1 + excess) * np.exp(-first) - 1) / excess
                changes[dispersion] = sign * np.log(np.maximum(left, _LEAST_DISPERSION))
        else:
            changes = {
                number: eta[number] * (np.sqrt(1 + own / family.attenuation) - 1)
                for number, own in enumerate([first, *map(variance, range(1, family.n_locations))])
            }
        return coefficients + self.project(changes | known)

    def _moved(self, change: Floats) -> Floats:
        """The coefficients after a change of the location, whose constant part may go to cuts."""
        if not self.family.n_cuts:
            return self.coefficients + self.project({0: change})
        location, first_cut = self._predictors[0], self.family.n_locations
        centred = location.design - location.design.mean(1, keepdims=True)
        step = np.zeros(self.columns.shape)
        step[:, location.columns] = solve_scaled(
            centred.swapaxes(1, 2) @ centred, (change[:, None] @ centred)[:, 0]
        )
        shift = (location._replace(offset=None).at(step) - change).mean(1, keepdims=True)
        cuts = range(first_cut, first_cut + self.family.n_cuts)
        return self.coefficients + step + self.project(dict.fromkeys(cuts, shift))

    def _by_part(self, predictor: Predictor) -> "_Predictors":
        shape = len(self.columns), len(predictor.design) // len(self.columns)
        return _Predictors(
            predictor.columns,
            predictor.design.reshape(*shape, predictor.design.shape[1]),
            None if predictor.offset is None else predictor.offset.reshape(shape),
        )

    def project(self, changes: dict[int, Floats]) -> Floats:
        """The coefficients that come nearest to these values of the predictors."""
        right = np.zeros(self.columns.shape)
        for number, change in changes.items():
            predictor = self._predictors[number]
            weights = np.ones(predictor.design.shape[1]) * self._precision[:, [number]]
            right[:, predictor.columns] += predictor.sums(weights * change)
        return solve_scaled(self._gram, right)

    def _maximise(self) -> None:
        first = self.coefficients
        value, self.eta, self.derivatives = self._evaluate(first)
        for steps_left in range(_MOST_STEPS, -1, -1):
            score, self.information = self._score_and_information()
            score -= _PRIOR * (self._gram @ (self.coefficients - first)[:, :, None])[:, :, 0]
            step = solve_scaled(self.information, score)
            if not (steps_left and (score * step).sum(1).max() / 2 > _SMALL_GAIN):
                return
            if self.family.dispersion is not None:
                step = self._tempered(step, self.family.dispersion)
            for share in 0.5 ** np.arange(12):
                trial = self._evaluate(self.coefficients + share * step)
                if trial[0] > value:
                    break
            else:
                return
            self.coefficients = self.coefficients + share * step
            value, self.eta, self.derivatives = trial

    def _tempered(self, step: Floats, dispersion: int) -> Floats:
        """Newton's step overshoots badly in a log dispersion."""
        predictor = self._predictors[dispersion]._replace(offset=None)
        change = predictor.at(step)
        if self.family.normal:  # exact where groups of rows have their own sigma
            change = -np.log(np.maximum(1 - 2 * change, 1e-3)) / 2
        else:
            change = change.clip(-1, 1)
        step[:, predictor.columns] = 0
        return step + self.project({dispersion: change})

    def _evaluate(self, coefficients: Floats) -> tuple[float, list[Floats], Derivatives]:
        section = self.section
        eta = [predictor.at(coefficients).ravel() for predictor in self.active]
        if self.row is not None and len(eta[0]) > 1:
            eta = [by_row[self.row] for by_row in eta]
        derivatives = section.family.derivatives(section.y, section.trials, eta, 2)
        return float(self.weight @ derivatives.value), eta, derivatives

    def _score_and_information(self) -> tuple[Floats, Floats]:
        score, information = np.zeros(self.columns.shape), _PRIOR * self._gram
        # Only the latent variables tell a guess from an intercept, so it keeps its start.
        held = self.family.places(Role.PROBABILITY)
        for number, slope in self.derivatives.first.items():
            if number not in held:
                own = self.active[number]
                score[:, own.columns] += own.sums(self.by_row(slope))
        bends, slopes = self.derivatives.second, self.derivatives.first
        # Shares and dispersions trade off, and bend either way. Products of scores never do.
        if by_scores := self.family.rough_start:
            bends = {(a, b): -slopes[a] * slopes[b] for a in slopes for b in slopes if a <= b}
        for (first, second), bend in bends.items():
            if second in held:
                continue
            one, other = self.active[first], self.active[second]
            # A dispersion is nearly orthogonal to the mean, and is safest taken alone.
            if self.family.dispersion is not None and not by_scores:
                if first != second:
                    continue
                bend = -np.abs(bend)
            block = product(one.design.swapaxes(1, 2), other.design, self.by_row(bend))
            information[:, one.columns, other.columns] -= block
            if first != second:
                information[:, other.columns, one.columns] -= block.swapaxes(1, 2)
        return score, information * self._free


class _Predictors(NamedTuple):
    """One predictor of every part."""

    columns: slice
    design: Floats  # (parts, rows, columns)
    offset: Floats | None

    def at(self, coefficients: Floats) -> Floats:
        eta = (self.design @ coefficients[:, self.columns, None])[:, :, 0]
        return eta if self.offset is None else eta + self.offset

    def sums(self, by_row: Floats) -> Floats:
        return (by_row[:, None] @ self.design)[:, 0]
