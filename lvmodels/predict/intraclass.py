"""Intraclass correlations."""

import numpy as np
from scipy.special import logsumexp

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import differences
from lvmodels.core.weights import observation_weights
from lvmodels.design.design import Design
from lvmodels.families.links import link_named
from lvmodels.predict.latent_part import LatentPart
from lvmodels.predict.population import Population
from lvmodels.text import label_text

_STEP = 1e-5


def why_no_icc(design: Design) -> str | None:
    if design.spec.classes:
        return "Latent classes have no intraclass correlation. See class_probs and class_profiles."
    if not design.problem.structure.variables:
        return "The model has no latent variables, so it has no intraclass correlation."
    if all(response.family == "choice" for response in design.responses):
        return (
            "A choice has no single latent response, and no intraclass correlation. See variances."
        )
    return None


class Intraclass:
    """For each response and level, the share of the variance that lies at that level or above.

    Numerator and denominator are each averaged over the rows.
    """

    def __init__(self, design: Design, values: Floats) -> None:
        self._design, self._values = design, values
        problem = design.problem
        self._part = LatentPart(problem, values)
        self._levels = sorted({variable.level for variable in problem.structure.variables})
        self._cases: dict[int, list[tuple[Population, Floats]]] = {}
        for number, (section, source) in enumerate(
            zip(problem.sections, design.sources, strict=True)
        ):
            if source.response >= 0 and section.family.name != "choice":
                own = Population(self._part, number)
                weights = observation_weights(problem, section)
                cases = own.by_observation(np.arange(own.cases))
                self._cases.setdefault(source.response, []).append(
                    (own, np.bincount(cases, weights, own.cases))
                )

    @property
    def labels(self) -> list[tuple[str, str]]:
        """The item and the level of each correlation."""
        design, labels = self._design, []
        for response in (design.responses[number] for number in self._cases):
            items = [response.label]
            if response.family == "multinomial":
                items = [f"{response.label}[{label_text(one)}]" for one in response.categories[1:]]
            levels = [design.groupings[level].name or "subject" for level in self._levels]
            labels += [(item, level) for item in items for level in levels]
        return labels

    def with_gradients(self) -> tuple[Floats, Floats]:
        """The correlations and their (correlations, params) gradients."""
        estimates, gradients, part = [], [], self._part
        for cases in self._cases.values():
            numbers = sorted({number for own, _ in cases for number in own.sections})
            start = np.concatenate([part.matrices[n][part.live[n]] for n in numbers])
            jacobian = np.vstack([part.jacobians[n] for n in numbers])

            def shares(entries: Floats, cases: list = cases, numbers: list = numbers) -> Floats:
                matrices = list(part.matrices)
                for number in numbers:
                    live, matrices[number] = part.live[number], matrices[number].copy()
                    matrices[number][live], entries = np.split(entries, [live.sum()])
                parts = np.sum(
                    [self._variances(own, matrices) @ weights for own, weights in cases], axis=0
                )
                return (parts[:, :-1] / parts[:, -1:]).ravel()

            steps = _STEP * np.maximum(np.abs(start), 1e-3) * self._matter(cases, numbers)
            estimates.append(shares(start))
            gradients.append(differences(shares, start, np.arange(len(start)), steps) @ jacobian)
        return np.concatenate(estimates), np.vstack(gradients)

    def _matter(self, cases: list[tuple[Population, Floats]], numbers: list[int]) -> Floats:
        """The entries that can change a correlation: not the location's, unless it is a log."""
        masks = {number: np.ones_like(self._part.live[number]) for number in numbers}
        for own, _ in cases:
            if own.section.family.name in ("gaussian", "binomial", "ordinal"):
                masks[own.sections[0]][own.section.predictors[0].columns, 0] = False
        return np.concatenate([masks[number][self._part.live[number]] for number in numbers])

    def _variances(self, population: Population, matrices: list[Floats]) -> Floats:
        """(latent responses, levels + 1, cases): the variance down to each level, then in all."""
        family, every = population.section.family, slice(None)
        eta = population.predictors(every, matrices)
        located = eta[: len(eta) if family.name == "multinomial" else 1]
        error = (
            link_named("logit").variance
            if family.name == "multinomial"
            else family.error_variance(list(eta[:, 0]))
        )
        dimension_levels = self._design.problem.structure.dimension_levels
        by_level = np.zeros((len(located), len(self._levels), eta.shape[2]))
        for slot in population.normal:
            by_level[:, self._levels.index(dimension_levels[slot - 1])] += located[:, slot] ** 2
        # Under a log link, a level's part is log(E[exp(effect)**2] / E[exp(effect)]**2).
        log_mean = located[:, 0] + by_level.sum(axis=1) / 2
        for classes in population.classes:
            shares, effects = population.shares(classes, every, matrices), located[:, classes.slots]
            if error is None:
                first, second = (logsumexp(k * effects, 1, shares) for k in (1, 2))
                part, log_mean = second - 2 * first, log_mean + first
            else:
                part = (shares * effects**2).sum(axis=1) - (shares * effects).sum(axis=1) ** 2
            by_level[:, self._levels.index(dimension_levels[classes.slots[0] - 1])] += part
        between = np.cumsum(by_level, axis=1)
        if error is None:
            mean, extra = np.exp(log_mean), np.exp(between[:, -1])
            between = mean[:, None] ** 2 * np.expm1(between)
            # Each family's variance is a linear term, a quadratic one, or their sum.
            linear = mean * (family.name != "gamma")
            error = linear + (family.variance([log_mean, *eta[1:, 0]]) - linear) * extra
        return np.concatenate(
            [between, between[:, -1:] + np.expand_dims(error + 0 * log_mean, 1)], axis=1
        )
