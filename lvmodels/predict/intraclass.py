"""Intraclass correlations."""

from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import differences
from lvmodels.core.weights import observation_weights
from lvmodels.design.design import Design
from lvmodels.families import Family, Support
from lvmodels.families.links import CdfLink
from lvmodels.inference.estimate import Estimate, KeptIcc
from lvmodels.inference.wald import PROPORTION, Wald, standard_errors
from lvmodels.predict.prior import LatentPart, PriorAverage
from lvmodels.text import label_text

# Central differences step by this share of an entry, or of `_LEAST_SIZE` for one near zero.
_STEP, _LEAST_SIZE = 1e-5, 1e-3


def icc(estimate: Estimate, exog: Any = None, alpha: float = 0.05) -> pd.DataFrame:
    """Intraclass correlations: between two responses with equal covariates in the same unit.

    Each is the share of the variance that lies at its level or above. Gaussian, binomial,
    ordinal and multinomial responses use the latent response, whose error has the variance
    ``sigma**2``, 1, ``pi**2 / 3`` or ``pi**2 / 6``. Counts and gamma responses use the
    observed scale. Where variances depend on covariates they are averaged over the rows.

    Parameters
    ----------
    exog : DataFrame, optional
        The rows to average over; by default the fitted ones.
    alpha : float
        Intervals are formed on the logit scale.

    Returns
    -------
    DataFrame
        A row for each level, within each item if there are several.
    """
    if reason := _why_no_icc(estimate.design):
        raise ValueError(reason)
    if exog is None:
        found = fitted_icc(estimate)
        assert found is not None
    else:
        found = _correlations(estimate, estimate.design_for(exog, responses=False, groups=False))
    index: pd.Index = pd.Index(found["levels"])
    if len(set(found["items"])) > 1 or len(estimate.design.responses) > 1:
        index = pd.MultiIndex.from_arrays([found["items"], index], names=["item", "level"])
    return Wald(found["estimates"], found["errors"], bounds=PROPORTION).table(index, alpha)


def fitted_icc(estimate: Estimate) -> KeptIcc | None:
    """The correlations, if there are any, over the fitted rows. They outlast those rows."""
    if estimate.kept:
        return estimate.kept.icc
    return None if _why_no_icc(estimate.design) else _correlations(estimate, estimate.design)


@np.errstate(all="ignore")
def _correlations(estimate: Estimate, design: Design) -> KeptIcc:
    intraclass = Intraclass(design, estimate.values)
    estimates, gradients = intraclass.with_gradients()
    errors = standard_errors(estimate, estimate.parameters.widen(gradients))
    errors[errors == 0] = np.nan  # fixed, or at zero
    items, levels = map(list, zip(*intraclass.labels, strict=True))
    return {"items": items, "levels": levels, "estimates": estimates, "errors": errors}


def _why_no_icc(design: Design) -> str | None:
    if design.spec.classes:
        return "Latent classes have no intraclass correlation. See class_probs and class_profiles."
    if not design.problem.structure.variables:
        return "The model has no latent variables, so it has no intraclass correlation."
    if not any(_has_icc(response.family) for response in design.responses):
        return (
            f"A {design.responses[0].family} response has no single latent response, and no "
            "intraclass correlation. See variances."
        )
    return None


def _has_icc(family: Family) -> bool:
    return family.multiplicative or _error_variance(family) is not None


def _error_variance(family: Family, eta: list[Floats] | None = None) -> Floats | float | None:
    """Of each latent response: the family's one, or a category's against the first."""
    if family.support is Support.UNORDERED:
        return cast(CdfLink, family.link_function).variance
    return family.error_variance(eta)


class Intraclass:
    """For each response and level, the share of the variance that lies at that level or above.

    With ``v`` the variance of a predictor down to that level and ``V`` down to the last, it is
    ``v / (V + error variance)`` for a latent response. Under a log link with the mean ``m`` it is
    ``m**2 (exp(v) - 1) / (m**2 (exp(V) - 1) + E[Var(y | effects)])``. Numerator and denominator are
    each averaged over the rows.
    """

    def __init__(self, design: Design, values: Floats) -> None:
        self._design, self._values = design, values
        problem = design.problem
        self._part = LatentPart(problem, values)
        self._levels = sorted({variable.level for variable in problem.structure.variables})
        self._cases: dict[int, list[tuple[PriorAverage, Floats]]] = {}
        for number, (section, source) in enumerate(
            zip(problem.sections, design.sources, strict=True)
        ):
            if source.response >= 0 and _has_icc(section.family):
                own = PriorAverage(self._part, number)
                weights = observation_weights(problem, section)
                cases = own.case_of_observations
                self._cases.setdefault(source.response, []).append(
                    (own, np.bincount(cases, weights, own.cases))
                )

    @property
    def labels(self) -> list[tuple[str, str]]:
        """The item and the level of each correlation."""
        design, labels = self._design, []
        for response in (design.responses[number] for number in self._cases):
            items = [response.label]
            if response.family.support is Support.UNORDERED:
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

            steps = _STEP * np.maximum(np.abs(start), _LEAST_SIZE) * self._matter(cases, numbers)
            estimates.append(shares(start))
            gradients.append(differences(shares, start, np.arange(len(start)), steps) @ jacobian)
        return np.concatenate(estimates), np.vstack(gradients)

    def _matter(self, cases: list[tuple[PriorAverage, Floats]], numbers: list[int]) -> Floats:
        """The entries that can change a correlation: not the location's, unless it is a log."""
        masks = {number: np.ones_like(self._part.live[number]) for number in numbers}
        for own, _ in cases:
            if own.section.family.error_variance() is not None:
                masks[own.sections[0]][own.section.predictors[0].columns, 0] = False
        return np.concatenate([masks[number][self._part.live[number]] for number in numbers])

    def _variances(self, prior: PriorAverage, matrices: list[Floats]) -> Floats:
        """(latent responses, levels + 1, cases): the variance down to each level, then in all."""
        family, every = prior.section.family, slice(None)
        eta = prior.predictors(every, matrices)
        located, error = eta[: family.n_locations], _error_variance(family, list(eta[:, 0]))
        dimension_levels = self._design.problem.structure.dimension_levels
        by_level = np.zeros((len(located), len(self._levels), eta.shape[2]))
        for place in prior.normal:
            by_level[:, self._levels.index(dimension_levels[place - 1])] += located[:, place] ** 2
        # Under a log link, a level's part is log(E[exp(effect)**2] / E[exp(effect)]**2).
        log_mean = located[:, 0] + by_level.sum(axis=1) / 2
        for classes in prior.classes:
            shares, effects = prior.shares(classes, every, matrices), located[:, classes.places]
            if error is None:
                first, second = (logsumexp(k * effects, 1, shares) for k in (1, 2))
                part, log_mean = second - 2 * first, log_mean + first
            else:
                part = (shares * effects**2).sum(axis=1) - (shares * effects).sum(axis=1) ** 2
            by_level[:, self._levels.index(dimension_levels[classes.places[0] - 1])] += part
        between = np.cumsum(by_level, axis=1)
        if error is None:
            spread = np.maximum(between[:, -1], 0)
            error = family.averaged_variance([log_mean - spread / 2, *eta[1:, 0]], np.sqrt(spread))
            between = np.exp(2 * log_mean[:, None]) * np.expm1(between)
        return np.concatenate(
            [between, between[:, -1:] + np.expand_dims(error + 0 * log_mean, 1)], axis=1
        )
