"""Mass points and latent classes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import entr

from lvmodels.arrays import Floats
from lvmodels.core.canonical import class_shares
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.differentiation import differences
from lvmodels.core.problem import Problem, coefficient_matrices, predictor_slopes
from lvmodels.core.structure import Mixture
from lvmodels.core.weights import observation_weights, unit_weights
from lvmodels.design.design import Design
from lvmodels.display.tables import Table
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate, Overview, cached
from lvmodels.inference.wald import standard_errors
from lvmodels.integrate.choice import posterior_of
from lvmodels.parallel import threads
from lvmodels.predict.population import with_unseen

# Central differences step by this share of a standard error, over which shares are near linear.
_STEP = 1e-4


def mass_points(estimate: Estimate, groups: str | None = None) -> pd.DataFrame:
    """The estimated distribution of a discrete level.

    Parameters
    ----------
    groups : str, optional
        The grouping; needed if several are discrete.

    Returns
    -------
    DataFrame
        A row for each point, numbered from 1 as in the parameters' names: the value of each
        latent variable, then the ``probability``, averaged over the level's units.
    """
    levels = [mixture.level for mixture in _mixtures(estimate)]
    level = choose_level(estimate.design, groups, levels, "classes")
    return _mass_points(estimate, _mixtures(estimate)[levels.index(level)])


def class_probs(estimate: Estimate) -> pd.Series:
    """The size of each class, largest first unless constraints tell the classes apart.

    With ``membership`` covariates, the probabilities are averaged over the sample. With several
    discrete levels, this is for the innermost; `mass_points` serves the others.
    """
    return _mass_points(estimate, _mixtures(estimate)[-1])["probability"]


def class_posteriors(estimate: Estimate) -> pd.DataFrame:
    """Each cluster's probability of each class, given its responses.

    Rows carry the user's labels, and columns the classes of `class_probs`.
    """
    return _posteriors(estimate, estimate.design.for_data())


def entropy(estimate: Estimate) -> float:
    """The relative entropy: 1 less the mean entropy of `class_posteriors` over its most, log(K).

    It is 1 if every cluster's class is certain, and NaN if there is one class.
    """
    mixture, design = _mixtures(estimate)[-1], estimate.fitted_design()
    each = entr(_posteriors(estimate, design).to_numpy().clip(0, 1)).sum(axis=1)
    mean = np.average(each, weights=unit_weights(design.problem, mixture.level))
    return float(1 - mean / np.log(mixture.classes)) if mixture.classes > 1 else np.nan


def _posteriors(estimate: Estimate, design: Design) -> pd.DataFrame:
    mixture = _mixtures(estimate)[-1]
    with threads():
        means = posterior_of(design.problem, estimate.values).moments()[mixture.level].mean
    return pd.DataFrame(
        means[:, design.problem.structure.dimension_levels == mixture.level],
        index=design.groupings[mixture.level].labels,
        columns=_class_index(mixture),
    )


def class_profiles(estimate: Estimate) -> pd.DataFrame:
    """The expected responses in each class, averaged over the sample's covariates.

    A row holds a response's mean (for each trial, if binomial) or the probability of one of its
    categories. Any other latent variable is at zero.
    """
    mixture, design = _mixtures(estimate)[-1], estimate.fitted_design()
    problem = design.problem
    classes = 1 + np.flatnonzero(problem.structure.dimension_levels == mixture.level)
    matrices = coefficient_matrices(problem.live(), coefficients_at(problem, estimate.values))
    totals: dict[str, Floats] = {}
    for section, matrix, source in zip(problem.sections, matrices, design.sources, strict=True):
        if source.response < 0 or section.family.support is Support.ALTERNATIVES:
            continue
        slopes = predictor_slopes(section, matrix[:, np.append(0, classes)])
        eta = [(own[0] + own[1:]).T for own in slopes]
        response = design.responses[source.response]
        if section.family.support in (Support.ORDERED, Support.UNORDERED):
            labels = [f"{response.label}[{category}]" for category in response.categories]
            expected = section.family.probabilities(eta)
        else:
            labels, expected = [response.label], section.family.mean(eta)[None]
        weights = observation_weights(problem, section)
        if section.row is not None:
            weights = np.bincount(section.row, weights, len(eta[0]))
        for label, total in zip(labels, weights @ expected, strict=True):
            totals[label] = totals.get(label, 0) + np.append(total, weights.sum())
    if not totals:
        raise ValueError(
            "A choice has no mean, so it has no class_profiles. mass_points() gives each "
            "class's shift in the coefficients."
        )
    profiles = [total[:-1] / total[-1] for total in totals.values()]
    return pd.DataFrame(profiles, index=list(totals), columns=_class_index(mixture))


def describe_classes(estimate: Estimate) -> Overview:
    """The summary's tables of discrete levels."""
    design, overview = estimate.design, Overview()
    for mixture in design.problem.structure.mixtures:
        name = design.groupings[mixture.level].name
        table = _mass_points(estimate, mixture)
        table["std err"] = _share_errors(estimate, mixture)
        title = "Classes" if design.spec.classes else "Mass points"
        overview.tables.append(Table.from_frame(f"{title} of {name or 'subjects'}", table, 4))
    if design.spec.classes:
        profiles = class_profiles(estimate)
        overview.tables.append(Table.from_frame("Expected responses by class", profiles))
    if estimate.npml:
        overview.notes.append(
            "The number of mass points was estimated (nonparametric maximum likelihood). "
            "Standard errors take it as known."
        )
    return overview


@cached
def fitted_shares(estimate: Estimate) -> list[Floats]:
    """`shares_in` the fitted rows. They outlast those rows."""
    if estimate.kept:
        return estimate.kept.shares
    return shares_in(with_unseen(estimate.design.problem, estimate.values), estimate.values)


def shares_in(problem: Problem, values: Floats) -> list[Floats]:
    """For each discrete level, the probability of each class, averaged over the level's units."""
    return [class_shares(problem, values, mixture) for mixture in problem.structure.mixtures]


def choose_level(design: Design, groups: str | None, levels: Sequence[int], what: str) -> int:
    """The one of ``levels`` that ``groups`` names. None is the only one, or else the subjects."""
    if not isinstance(groups, str | None):
        raise ValueError(
            f"groups must be the name of a grouping; got a {type(groups).__name__}. Pass any new "
            "rows by keyword, as data=."
        )
    if groups is None and len(levels) == 1:
        return levels[0]
    named = {design.groupings[level].name: level for level in levels}
    level = named.get(None) if groups is None and not design.spec.wide else design.level_of(groups)
    if level is None or level not in levels:
        choices = " or ".join(f"groups={name!r}" for name in named)
        raise ValueError(f"groups={groups!r} does not name one level with {what}. Pass {choices}.")
    return level


def _mixtures(estimate: Estimate) -> list[Mixture]:
    """From the outermost level to the innermost."""
    mixtures = estimate.design.problem.structure.mixtures
    if not mixtures:
        raise ValueError(
            "This model has no classes or mass points. Pass mass_points= to from_formula, call "
            "fit_npml(), or use LatentClassModel."
        )
    return sorted(mixtures, key=lambda mixture: mixture.level)


def _mass_points(estimate: Estimate, mixture: Mixture) -> pd.DataFrame:
    structure = estimate.design.problem.structure
    columns = {
        variable.name: estimate.values[list(variable.locations)]
        for variable in structure.variables
        if variable.level == mixture.level and variable.locations
    }
    shares = fitted_shares(estimate)[structure.mixtures.index(mixture)]
    return pd.DataFrame(columns | {"probability": shares}, index=_class_index(mixture))


def _share_errors(estimate: Estimate, mixture: Mixture) -> Floats:
    problem, values = estimate.design.problem, estimate.values
    member = mixture.member.ravel()
    if problem.structure.truncated and len(member) >= mixture.classes:
        member = estimate.parameters.estimated  # they all bear on which rows were missed
    chosen = np.eye(len(values))[member]
    errors = standard_errors(estimate, chosen)
    steps = _STEP * np.where(errors > 0, errors, 1)

    def shares(own: Floats) -> Floats:
        return class_shares(with_unseen(problem, own), own, mixture)

    return standard_errors(estimate, differences(shares, values, member, steps) @ chosen)


def _class_index(mixture: Mixture) -> pd.Index:
    return pd.RangeIndex(1, mixture.classes + 1, name="class")
