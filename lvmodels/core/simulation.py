"""Drawing latent variables and responses from a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.clusters import CopiedProblem, copy_clusters
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem, Section, coefficient_matrices, is_membership
from lvmodels.core.subjects import by_section, correlate, joined
from lvmodels.core.truncation import drawn_until_seen
from lvmodels.core.weights import innermost_weights

MOST_OBSERVATIONS = 100_000_000
# A count that was computed may miss a whole number by this share.
_COUNT_ROUNDING = 1e-9


class Draw(NamedTuple):
    dimensions: list[Floats]  # for each level, (units, dimensions); inner levels' are zero
    responses: list[Floats]  # each section's y, or (sets, alternatives) marks


class Simulator:
    """Draws one value for each unit and observation: write frequencies out as `individuals`."""

    def __init__(self, problem: Problem, values: Floats) -> None:
        self.problem, self._values = problem, values
        coefficients = coefficients_at(problem, values)
        if not np.isfinite(coefficients).all():
            raise ValueError(
                "No data can be drawn at these params: the correlations must form a positive "
                "definite matrix. Give correlations nearer to zero."
            )
        self._matrices = coefficient_matrices(problem.live(), coefficients)

    def draw(self, rng: np.random.Generator) -> Draw:
        if not self.problem.structure.truncated:
            return self._draw_once(rng)

        def draw(rows: Problem) -> tuple[Floats, list[Floats]]:
            (u,), responses = Simulator(rows, self._values)._draw_once(rng)
            return u, responses

        u, responses = drawn_until_seen(self.problem, draw)
        return Draw([u], responses)

    def _draw_once(self, rng: np.random.Generator) -> Draw:
        dimensions = self._dimensions(rng)
        responses = [
            own.y if is_membership(own) else _draw(own, matrix, dimensions[own.level], rng)
            for own, matrix in zip(self.problem.sections, self._matrices, strict=True)
        ]
        if self.problem.structure.residual:
            responses = self._with_correlated_errors(responses, dimensions[-1])
        return Draw(dimensions, responses)

    def _with_correlated_errors(self, responses: list[Floats], u: Floats) -> list[Floats]:
        problem, pairs = self.problem, zip(self.problem.sections, self._matrices, strict=True)
        mean, log_sigma = np.hstack([_predictors(own, matrix, u) for own, matrix in pairs])
        errors = (np.concatenate(responses) - mean) / np.exp(log_sigma)
        try:
            errors = correlate(problem, self._values, errors[:, None])[:, 0]
        except np.linalg.LinAlgError:
            errors[:] = np.nan
        if not np.isfinite(errors + joined(problem, "occasion")).all():
            raise ValueError(
                "No data can be drawn: each row needs an occasion of residual= that the model "
                "knows, and no subject may have one twice."
            )
        return by_section(problem, mean + errors * np.exp(log_sigma))

    def draw_problem(self, rng: np.random.Generator) -> Problem:
        """The problem with newly drawn responses."""
        return with_responses(self.problem, self.draw(rng).responses)

    def _dimensions(self, rng: np.random.Generator) -> list[Floats]:
        structure = self.problem.structure
        discrete = {mixture.level for mixture in structure.mixtures}
        drawn: list[Floats] = []
        for number, level in enumerate(self.problem.levels):
            own = np.flatnonzero(structure.dimension_levels == number)
            shape = (level.size, len(structure.dimension_levels))
            u = np.zeros(shape)
            for parent, holders in level.parents.items():
                known = np.isin(structure.dimension_levels, [*self.problem.containing(parent)])
                np.copyto(u, drawn[parent][holders], where=known)
            for outer, members in level.members.items():
                known = structure.dimension_levels == outer
                for unit, share in members:
                    u[:, known] += (drawn[outer][unit].T[known] * share).T
            if number in discrete:
                classes = np.zeros(level.size, dtype=int)
                for section, matrix in zip(self.problem.sections, self._matrices, strict=True):
                    if is_membership(section) and section.level == number:
                        classes[section.unit] = _draw(section, matrix, u, rng)
                u[np.arange(level.size), own[classes]] = 1
            else:
                u[:, own] = rng.standard_normal((level.size, len(own)))
            drawn.append(u)
        return drawn


def fresh_seed(rng: Any) -> tuple[int, ...]:
    """The seed of a stream of our own, so that no draw repeats a covariate made from ``rng``."""
    return tuple(np.random.default_rng(rng).integers(2**63, size=2).tolist())


def with_responses(problem: Problem, responses: Sequence[Floats]) -> Problem:
    pairs = zip(problem.sections, responses, strict=True)
    sections = (replace(own, y=y) if y.ndim == 1 else _with_marks(own, y) for own, y in pairs)
    return replace(problem, sections=tuple(sections))


def _with_marks(section: Section, marks: Floats) -> Section:
    order, y, trials = section.family.marking.arrange(marks)
    rows = np.arange(len(marks)) if section.row is None else section.row
    designs = np.array([own.design for own in section.predictors])
    offsets = np.array([own.offset for own in section.predictors])
    predictors = tuple(
        own._replace(
            design=designs[place, rows], offset=None if own.offset is None else offsets[place, rows]
        )
        for own, place in zip(section.predictors, order.T, strict=True)
    )
    return replace(section, predictors=predictors, y=y, trials=trials, row=None)


@np.errstate(all="ignore")
def _predictors(section: Section, matrix: Floats, u: Floats) -> list[Floats]:
    rows = slice(None) if section.row is None else section.row
    eta = []
    for predictor in section.predictors:
        own = matrix[predictor.columns]
        total = predictor.design @ own[:, 0]
        total = (total if predictor.offset is None else total + predictor.offset)[rows]
        for dimension in np.flatnonzero(own[:, 1:].any(axis=0)):
            slope = predictor.design @ own[:, 1 + dimension]
            total += slope[rows] * u[section.unit, dimension]
        eta.append(total)
    return eta


@np.errstate(all="ignore")
def _draw(section: Section, matrix: Floats, u: Floats, rng: np.random.Generator) -> Floats:
    family, eta = section.family, _predictors(section, matrix, u)
    if family.cumulative and (np.diff(eta[family.cuts], axis=0) < 0).any():
        raise ValueError(
            "No data can be drawn at these params: the cuts do not increase in every row. Give "
            "increasing cuts; with thresholds=, keep the covariates where the cuts do not cross."
        )
    try:
        y = family.draw_answers(eta, section.trials, rng)
    except ValueError:  # NumPy refuses counts beyond 64 bits
        y = np.array(np.nan)
    if not np.isfinite(y).all():
        raise ValueError(
            f"No data can be drawn at these params: the linear predictor of a {family} "
            f"response reaches {eta[0].max():.3g}. Check the params and the covariates' units."
        )
    return y


def individuals(problem: Problem) -> CopiedProblem:
    """The same likelihood without frequencies: a unit or observation for each one counted."""
    _check_size(problem)
    unit_times = [_whole(level.frequency) for level in problem.levels]
    observation_times = [_whole(section.frequency) for section in problem.sections]
    return copy_clusters(problem, unit_times, observation_times, weights=("sampling",))


def _check_size(problem: Problem) -> None:
    levels = [replace(own, sampling=None) for own in problem.levels]
    counts = [innermost_weights(levels[: number + 1]) for number in range(len(levels))]
    total = sum(
        (counts[own.level][own.unit] * (1 if own.frequency is None else own.frequency)).sum()
        for own in problem.sections
    )
    if total > max(MOST_OBSERVATIONS, problem.n_observations):
        raise ValueError(
            f"freq_weights stand for {total:,.0f} responses, each of which must be drawn; the "
            f"limit is {MOST_OBSERVATIONS:,}. Use smaller counts, or bootstrap by cluster."
        )


def _whole(frequency: Floats | None) -> Ints | None:
    if frequency is None:
        return None
    counts = np.rint(frequency).astype(int)
    if (broken := ~np.isclose(counts, frequency, rtol=_COUNT_ROUNDING, atol=0)).any():
        raise ValueError(
            f"freq_weights has the value {frequency[broken][0]:g}, but only a whole number of "
            "individuals can be simulated. Round the counts, or pass them as sampling_weights."
        )
    return counts
