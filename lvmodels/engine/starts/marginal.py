"""A section's fit without latent variables, and how latent variables distort it."""

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.active import active_predictors
from lvmodels.engine.problem import Predictor, Section
from lvmodels.families.base import Derivatives

LOG_LINK = ("poisson", "negbin", "gamma")
_WITH_DISPERSION = ("gaussian", "negbin", "gamma")
# A logistic curve averaged over a normal of variance v is flatter by sqrt(1 + v / this).
_LOGISTIC_VARIANCE = (15 * np.pi / 16) ** 2 / 3
# The precision of a weak prior on the predictors, which bounds them under separation.
_PRIOR = 0.05
_MOST_STEPS, _SMALL_GAIN = 12, 0.1


def solve_scaled(matrix: Floats, right: Floats) -> Floats:
    """Solve a positive semidefinite system, leaving alone what it does not determine."""
    if len(right) == 1:
        return right / matrix[0] if matrix[0, 0] else np.zeros(1)
    length = np.sqrt(np.abs(matrix.diagonal()))
    inverse = np.divide(1, length, out=np.zeros(len(length)), where=length > 0)
    cosines = matrix * inverse * inverse[:, None]
    cosines.flat[:: len(length) + 1] = 1 + 1e-12
    return inverse * np.linalg.solve(cosines, inverse * right)


class MarginalFit:
    """A GLM with a free coefficient for each of ``mean_columns``.

    ``start`` numbers the section's first column among all sections' columns.
    """

    def __init__(
        self,
        section: Section,
        start: int,
        mean_columns: Ints,
        latent_columns: Ints,
        unit_weights: Floats,
    ) -> None:
        self.section, self.name = section, section.family.name
        self.columns = slice(start, start + section.n_columns)
        self.free, self.latent = np.zeros((2, section.n_columns), dtype=bool)
        self.free[mean_columns] = self.latent[latent_columns] = True
        if getattr(section.family, "scaled", False):
            self.free[section.predictors[-1].columns] = False
        self.weight = unit_weights[section.unit]
        if section.weight is not None:
            self.weight = self.weight * section.weight
        self.active, self.row = active_predictors(section)

        self._units = section.family.predictor_units(section.y)
        self._gram = np.zeros((section.n_columns,) * 2)
        for predictor, unit in zip(section.predictors, self._units, strict=True):
            own, design = predictor.columns, predictor.design
            self._gram[own, own] += design.T @ design / (len(design) * unit**2)
        self._gram *= np.outer(self.free, self.free)
        constants = section.family.start(section.y, section.trials, self.weight)
        for number, predictor in enumerate(section.predictors):
            if predictor.offset is not None and self.name != "choice":
                constants[number] -= predictor.offset.mean()
        self.coefficients = self._project(dict(enumerate(constants)))
        self._maximise()

    @property
    def error_variance(self) -> float:
        """What a latent variance is compared with to tell how much it flattens the predictor."""
        link = getattr(self.section.family, "link", None)
        if self.name == "multinomial" or link == "logit":
            return _LOGISTIC_VARIANCE
        if self.name in ("binomial", "ordinal"):
            return float(self.section.family.error_variance() or np.inf)
        return np.inf

    def by_row(self, by_observation: Floats) -> Floats:
        """Weighted sums for each row of the active designs."""
        weighted = self.weight * by_observation
        if self.row is None:
            return weighted
        return np.bincount(self.row, weighted, len(self.active[0].design))

    def conditional(self, roots: Floats) -> Floats:
        """The coefficients given the latent variables, if theirs have this covariance root."""
        predictors = self.section.predictors
        roots = roots[:, roots.any(0)]
        if not roots.size or self.name == "choice":
            return self.coefficients
        eta = [_predictor(predictor, self.coefficients) for predictor in predictors]

        def variance(number: int) -> Floats:
            own = predictors[number]
            return ((own.design @ roots[own.columns]) ** 2).sum(1)

        if self.name == "ordinal":  # one factor for all rows keeps the cuts in order
            return self.coefficients * np.sqrt(1 + variance(0).mean() / self.error_variance)
        if self.name == "gaussian":
            changes = {1: np.log(np.maximum(1 - variance(0) * np.exp(-2 * eta[1]), 0.03)) / 2}
            if np.ptp(eta[1]) < 1e-8:
                changes = {
                    1: np.log(max(1 - variance(0).mean() * np.exp(-2 * eta[1][0]), 0.03)) / 2
                }
        elif self.name in LOG_LINK:
            changes = {0: -variance(0) / 2}
            if len(predictors) > 1:
                sign = 1 if self.name == "negbin" else -1
                excess = np.exp(sign * eta[1])
                left = ((1 + excess) * np.exp(-variance(0)) - 1) / excess
                changes[1] = sign * np.log(np.maximum(left, 0.2))
        else:
            changes = {
                number: eta[number] * (np.sqrt(1 + variance(number) / self.error_variance) - 1)
                for number in range(len(predictors) if self.name == "multinomial" else 1)
            }
        return self.coefficients + self._project(changes)

    def _project(self, changes: dict[int, Floats]) -> Floats:
        """The coefficients that come nearest to these values of the predictors."""
        right = np.zeros(len(self.free))
        for number, change in changes.items():
            predictor = self.section.predictors[number]
            rows = np.full(len(predictor.design), 1 / len(predictor.design))
            right[predictor.columns] += (
                (rows * change) @ predictor.design / self._units[number] ** 2
            )
        return solve_scaled(self._gram, right)

    def _maximise(self) -> None:
        first = self.coefficients
        value, self.eta, self.derivatives = self._evaluate(first)
        for steps_left in range(_MOST_STEPS, -1, -1):
            score, self.information = self._score_and_information()
            score -= _PRIOR * self._gram @ (self.coefficients - first)
            step = solve_scaled(self.information, score)
            if not (steps_left and score @ step / 2 > _SMALL_GAIN):
                return
            if self.name in _WITH_DISPERSION:
                step = self._tempered(step)
            for share in 0.5 ** np.arange(12):
                trial = self._evaluate(self.coefficients + share * step)
                if trial[0] > value:
                    break
            else:
                return
            self.coefficients = self.coefficients + share * step
            value, self.eta, self.derivatives = trial

    def _tempered(self, step: Floats) -> Floats:
        """Newton's step overshoots badly in a log dispersion."""
        predictor = self.section.predictors[1]
        change = predictor.design @ step[predictor.columns]
        if self.name == "gaussian":  # exact where groups of rows have their own sigma
            change = -np.log(np.maximum(1 - 2 * change, 1e-3)) / 2
        else:
            change = change.clip(-1, 1)
        step[predictor.columns] = 0
        return step + self._project({1: change})

    def _evaluate(self, coefficients: Floats) -> tuple[float, list[Floats], Derivatives]:
        section = self.section
        eta = [_predictor(predictor, coefficients) for predictor in self.active]
        if self.row is not None and len(eta[0]) > 1:
            eta = [by_row[self.row] for by_row in eta]
        derivatives = section.family.derivatives(section.y, section.trials, eta, 2)
        return float(self.weight @ derivatives.value), eta, derivatives

    def _score_and_information(self) -> tuple[Floats, Floats]:
        score, information = np.zeros(len(self.free)), _PRIOR * self._gram
        for number, slope in self.derivatives.first.items():
            score[self.active[number].columns] += self.by_row(slope) @ self.active[number].design
        for (first, second), bend in self.derivatives.second.items():
            one, other = self.active[first], self.active[second]
            # A dispersion is nearly orthogonal to the mean, and is safest taken alone.
            if self.name in _WITH_DISPERSION:
                if first != second:
                    continue
                bend = -np.abs(bend)
            block = (one.design.T * self.by_row(bend)) @ other.design
            information[one.columns, other.columns] -= block
            if first != second:
                information[other.columns, one.columns] -= block.T
        return score, information * np.outer(self.free, self.free)


def _predictor(predictor: Predictor, coefficients: Floats) -> Floats:
    eta = predictor.design @ coefficients[predictor.columns]
    return eta if predictor.offset is None else eta + predictor.offset
