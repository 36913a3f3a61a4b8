"""Intraclass correlations: the share of a response's variance that lies at a level or above.

With ``v`` the variance of a predictor down to that level and ``V`` down to the last, it is
``v / (V + error variance)`` for a latent response. Under a log link with the mean ``m`` it is
``m**2 (exp(v) - 1) / (m**2 (exp(V) - 1) + E[Var(y | effects)])``. Numerator and denominator are
each averaged over the rows. Extra or missing zeros leave no closed form, so there the variance of
``E[y | effects down to that level]`` and that of ``y`` come from quadrature.
"""

from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from lvmodels.arrays import Floats, Ints
from lvmodels.core.differentiation import differences
from lvmodels.core.problem import Problem
from lvmodels.core.weights import observation_weights
from lvmodels.design.design import Design
from lvmodels.families import Family, Support
from lvmodels.families.links import CdfLink
from lvmodels.inference.estimate import Estimate, KeptIcc
from lvmodels.inference.wald import PROPORTION, Wald, wald
from lvmodels.normal_rules import gauss_hermite
from lvmodels.predict.heterogeneity import heterogeneity
from lvmodels.predict.prior import LatentPart, PriorAverage
from lvmodels.text import label_text

# Central differences step by this share of an entry, or of `_LEAST_SIZE` for one near zero.
_STEP, _LEAST_SIZE = 1e-5, 1e-3
# Gauss-Hermite points, by the number of directions: good to 1e-3 while log means have SDs up to 2.
_POINTS = (1, 31, 21, 15, 13)
_ELEMENTS = 200_000  # of nodes times rows at a time


def icc(estimate: Estimate, exog: Any = None, alpha: float = 0.05) -> pd.DataFrame:
    """Intraclass correlations: between two responses with equal covariates in the same unit.

    Each is the share of the variance at its level and at those that contain it. Gaussian,
    binomial, ordinal and multinomial responses use the latent response, whose error has variance
    ``sigma**2``, 1, ``pi**2 / 3`` or ``pi**2 / 6``. Counts, and gamma and inflated
    responses, use the observed scale. Variances that depend on covariates are averaged over rows.
    The fitted rows' ``known_variance`` counts as their typical one, which makes the share I².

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
    if exog is None and estimate.kept and (kept := estimate.kept.icc):
        items, levels = kept["items"], kept["levels"]
        shares = Wald(kept["estimates"], kept["errors"], kept.get("df", np.inf), PROPORTION)
    else:
        design = (
            estimate.fitted_design()
            if exog is None
            else estimate.design_for(exog, responses=False, groups=False)
        )
        items, levels, shares = _correlations(estimate, design, exog is None)
    index: pd.Index = pd.Index(levels)
    if len(set(items)) > 1 or len(estimate.design.responses) > 1:
        index = pd.MultiIndex.from_arrays([items, levels], names=["item", "level"])
    return shares.table(index, alpha)


def fitted_icc(estimate: Estimate) -> KeptIcc | None:
    """The correlations, if there are any, over the fitted rows. They outlast those rows."""
    if estimate.kept:
        return estimate.kept.icc
    if _why_no_icc(estimate.design):
        return None
    items, levels, shares = _correlations(estimate, estimate.design, True)
    return KeptIcc(
        items=items, levels=levels, estimates=shares.estimates, errors=shares.errors, df=shares.df
    )


@np.errstate(all="ignore")
def _correlations(
    estimate: Estimate, design: Design, fitted: bool
) -> tuple[list[str], list[str], Wald]:
    """The item and the level of each correlation, and the correlations."""
    part = LatentPart(design.problem, estimate.values)
    priors: dict[int, list[PriorAverage]] = {}
    for number, source in enumerate(design.sources):
        if source.response >= 0 and _has_icc(design.problem.sections[number].family):
            priors.setdefault(source.response, []).append(PriorAverage(part, number))
    items = []
    for response in (design.responses[number] for number in priors):
        if response.family.support is Support.UNORDERED:
            items += [f"{response.label}[{label_text(one)}]" for one in response.categories[1:]]
        else:
            items.append(response.label)
    levels = np.unique(design.problem.structure.dimension_levels)
    names = [design.groupings[level].name or "subject" for level in levels]
    studies = heterogeneity(design) if fitted else None
    typical = studies.typical_variance if studies else None
    found = [_shares(part, own, typical, _error_places(design, k)) for k, own in priors.items()]
    estimates, gradients = map(np.concatenate, zip(*found, strict=True))
    kept = np.tile(levels != _subjects(design), len(items))
    names = [name for name, level in zip(names, levels, strict=True) if level != _subjects(design)]
    estimates, gradients = estimates[kept], gradients[kept]
    shares = wald(estimate, estimates, estimate.parameters.widen(gradients), PROPORTION)
    shares.errors[shares.errors == 0] = np.nan  # fixed, or at zero
    return [item for item in items for _ in names], names * len(items), shares


def _error_places(design: Design, response: int) -> Ints:
    """Where a mediator's own error lies among the latent places."""
    structure, stand_in = design.problem.structure, design.recipe.layout.stand_ins.get(response)
    if stand_in is None:
        return np.zeros(0, dtype=int)
    return 1 + np.flatnonzero(structure.correlated[stand_in] @ structure.own_dimensions)


def _subjects(design: Design) -> int:
    """The level within which a correlation depends on the occasions, or -1."""
    return len(design.problem.levels) - 1 if design.recipe.parsed.residual else -1


def _why_no_icc(design: Design) -> str | None:
    if (design.problem.structure.dimension_levels == _subjects(design)).all() and _subjects(
        design
    ) >= 0:
        return (
            f"Under residual={design.spec.residual!r}, no one number gives the correlation of a "
            "subject's responses. latent_moments() gives it for each pair of that subject's rows."
        )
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
    return family.multiplicative or _error_variance(family) is not None or _by_quadrature(family)


def _by_quadrature(family: Family) -> bool:
    return family.unwrapped is not family and family.error_variance() is None


def _error_variance(family: Family, eta: list[Floats] | None = None) -> Floats | float | None:
    """Of each latent response: the family's one, or a category's against the first."""
    if family.support is Support.UNORDERED:
        return cast(CdfLink, family.link_function).variance
    return family.error_variance(eta)


def _shares(
    part: LatentPart, priors: list[PriorAverage], typical: float | None, error_places: Ints
) -> tuple[Floats, Floats]:
    """One response's correlations, from its sections, and their gradients by `params`.

    A ``typical`` variance stands for that of each row's error.
    """
    weights = [
        np.bincount(
            own.case_of_observations, observation_weights(part.problem, own.section), own.cases
        )
        for own in priors
    ]
    numbers = sorted({number for own in priors for number in own.sections})

    def at(entries: Floats) -> Floats:
        matrices = list(part.matrices)
        for number in numbers:
            live, matrices[number] = part.live[number], matrices[number].copy()
            matrices[number][live], entries = np.split(entries, [live.sum()])
        each = [_variances(own, matrices, part.problem, typical, error_places) for own in priors]
        sums = np.sum([own @ w for own, w in zip(each, weights, strict=True)], axis=0)
        return (sums[:, :-1] / sums[:, -1:]).ravel()

    # A latent response's variances do not depend on its mean, whose entries need no step.
    moving = {number: part.live[number].copy() for number in numbers}
    for own in priors:
        if own.section.family.error_variance() is not None:
            moving[own.sections[0]][own.section.predictors[0].columns, 0] = False
    start = np.concatenate([part.matrices[n][part.live[n]] for n in numbers])
    steps = _STEP * np.maximum(np.abs(start), _LEAST_SIZE)
    steps *= np.concatenate([moving[n][part.live[n]] for n in numbers])
    slopes = differences(at, start, np.arange(len(start)), steps)
    return at(start), slopes @ np.vstack([part.jacobians[n] for n in numbers])


def _variances(
    prior: PriorAverage,
    matrices: list[Floats],
    problem: Problem,
    typical: float | None,
    error_places: Ints,
) -> Floats:
    """(latent responses, levels + 1, cases): the variance down to each level, then in all."""
    family, every = prior.section.family, slice(None)
    eta = prior.predictors(every, matrices)
    if _by_quadrature(family):
        return _observed_variances(prior, eta, matrices, problem)[None]
    located, error = eta[: family.n_locations], typical or _error_variance(family, list(eta[:, 0]))
    levels, level_of = np.unique(problem.structure.dimension_levels, return_inverse=True)
    by_level = np.zeros((len(located), len(levels), eta.shape[2]))
    for place in np.setdiff1d(prior.normal, error_places):
        by_level[:, level_of[place - 1]] += located[:, place] ** 2
    if len(error_places):
        error = (located[0, error_places] ** 2).sum(axis=0)
    # Under a log link, a level's part is log(E[exp(effect)**2] / E[exp(effect)]**2).
    log_mean = located[:, 0] + by_level.sum(axis=1) / 2
    for classes in prior.classes:
        shares, effects = prior.shares(classes, every, matrices), located[:, classes.places]
        if error is None:
            first, second = (logsumexp(k * effects, 1, shares) for k in (1, 2))
            part, log_mean = second - 2 * first, log_mean + first
        else:
            part = (shares * effects**2).sum(axis=1) - (shares * effects).sum(axis=1) ** 2
        by_level[:, level_of[classes.places[0] - 1]] += part
    holds = [np.isin(levels, [*problem.containing(level)]) for level in levels]
    between = np.array([*holds, np.ones(len(levels))]) @ by_level  # and last, all levels
    if error is None:
        spread = np.maximum(between[:, -1], 0)
        error = family.averaged_variance([log_mean - spread / 2, *eta[1:, 0]], np.sqrt(spread))
        between = family.mean([log_mean, *eta[1:, 0]])[:, None] ** 2 * np.expm1(between)
    between[:, -1] += error
    return between


def _observed_variances(
    prior: PriorAverage, eta: Floats, matrices: list[Floats], problem: Problem
) -> Floats:
    """One response's `_variances`, from its (predictors, places, cases)."""
    section, dimension_levels = prior.section, problem.structure.dimension_levels
    # Rows of one case may differ in their trials.
    case = np.arange(prior.cases) if section.trials is None else prior.case_of_observations
    shares = [
        np.broadcast_to(prior.shares(one, slice(None), matrices), (len(one.places), prior.cases))
        for one in prior.classes
    ]
    latent = int(eta[:, prior.normal].any(axis=(1, 2)).sum())

    def nodes(places: Ints, rows: Ints, points: int) -> tuple[Floats, Floats]:
        """What these places add to the (predictors, nodes, rows), and the nodes' weights."""
        slopes = eta[:, np.intersect1d(places, prior.normal)][:, :, rows].T
        if slopes.shape[1] > latent:
            slopes = (
                np.linalg.svd(slopes, full_matrices=False)[0].swapaxes(1, 2)[:, :latent] @ slopes
            )
        z, log_weight = gauss_hermite(slopes.shape[1], points)
        shifts, weights = np.einsum("rdp,dn->pnr", slopes, z), np.exp(log_weight)[:, None]
        for classes, own in zip(prior.classes, shares, strict=True):
            if classes.places[0] in places:
                shifts = shifts[:, :, None] + eta[:, None, classes.places][..., rows]
                shifts = shifts.reshape(len(eta), -1, len(rows))
                weights = (weights[:, None] * own[:, rows]).reshape(-1, len(rows))
        return shifts, weights

    found = []
    for level in np.unique(dimension_levels):
        held = np.isin(dimension_levels, [*problem.containing(level)])
        sides = 1 + np.flatnonzero(held), 1 + np.flatnonzero(~held)
        directions = sum(min(len(np.intersect1d(own, prior.normal)), latent) for own in sides)
        points, blocks = _POINTS[directions], []
        for own in np.array_split(
            np.arange(len(case)), 1 + len(case) * points**directions // _ELEMENTS
        ):
            (outer, above), (inner, within) = (nodes(side, case[own], points) for side in sides)
            at = list(eta[:, None, :1, case[own]] + outer[:, :, None] + inner[:, None])
            trials = None if section.trials is None else section.trials[own]
            means = section.family.mean(at, trials)
            means -= (above * (within * means).sum(axis=1)).sum(axis=0)
            total = (within * (section.family.variance(at, trials) + means**2)).sum(axis=1)
            blocks.append((above * [(within * means).sum(axis=1) ** 2, total]).sum(axis=1))
        between, whole = np.hstack(blocks)
        found.append(between)
    if section.trials is None:
        return np.array([*found, whole])
    weights = observation_weights(problem, section)
    sums = [np.bincount(case, own * weights, prior.cases) for own in (*found, whole)]
    return np.nan_to_num(sums / np.bincount(case, weights, prior.cases))
