"""Mass points and latent classes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Floats
from lvmodels.core.canonical import class_shares
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.differentiation import differences
from lvmodels.core.problem import coefficient_matrices, predictor_slopes
from lvmodels.core.structure import Mixture
from lvmodels.core.weights import observation_weights
from lvmodels.design.design import Design
from lvmodels.display.tables import Table
from lvmodels.inference.estimate import Overview
from lvmodels.parallel import threads


def choose_level(design: Design, groups: str | None, levels: Sequence[int], what: str) -> int:
    """The one of ``levels`` that ``groups`` names. None is the only one, or else the subjects."""
    names = [design.groupings[level].name for level in levels]
    if groups is None and len(levels) == 1:
        return levels[0]
    if groups not in names:
        choices = " or ".join(f"groups={name!r}" for name in names)
        raise ValueError(f"groups={groups!r} does not name a level with {what}. Pass {choices}.")
    return levels[names.index(groups)]


class ClassMixin(ResultsCore):
    def mass_points(self, groups: str | None = None) -> pd.DataFrame:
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
        mixture, values = self._mixture(groups), self._fit.values
        columns = {
            variable.name: values[list(variable.locations)]
            for variable in self._design.problem.structure.variables
            if variable.level == mixture.level and variable.locations
        }
        shares = class_shares(self._design.problem, values, mixture)
        return pd.DataFrame(columns | {"probability": shares}, index=_class_index(mixture))

    @property
    def class_probs(self) -> pd.Series:
        """The size of each class, largest first unless constraints tell the classes apart.

        With ``membership`` covariates, the probabilities are averaged over the sample. With several
        discrete levels, this is for the innermost; `mass_points` serves the others.
        """
        innermost = self._design.groupings[self._mixtures[-1].level].name
        return self.mass_points(innermost)["probability"]

    @property
    def class_posteriors(self) -> pd.DataFrame:
        """Each cluster's probability of each class, given its responses.

        Rows carry the user's labels, and columns the classes of `class_probs`.
        """
        from lvmodels.integrate.posterior import posterior_moments

        mixture, design = self._mixtures[-1], self._design.for_data()
        with threads():
            means = posterior_moments(design.problem, self._fit.values)[mixture.level].mean
        return pd.DataFrame(
            means[:, design.problem.structure.dimension_levels == mixture.level],
            index=design.groupings[mixture.level].labels,
            columns=_class_index(mixture),
        )

    @property
    def class_profiles(self) -> pd.DataFrame:
        """The expected responses in each class, averaged over the sample's covariates.

        A row holds a response's mean (for each trial, if binomial) or the probability of one of its
        categories. Any other latent variable is at zero.
        """
        design, mixture = self._design, self._mixtures[-1]
        problem = design.problem
        classes = 1 + np.flatnonzero(problem.structure.dimension_levels == mixture.level)
        matrices = coefficient_matrices(problem.live(), coefficients_at(problem, self._fit.values))
        totals: dict[str, Floats] = {}
        for section, matrix, source in zip(problem.sections, matrices, design.sources, strict=True):
            if source.response < 0 or section.family.name == "choice":
                continue
            slopes = predictor_slopes(section, matrix[:, np.append(0, classes)])
            eta = [(own[0] + own[1:]).T for own in slopes]
            response = design.responses[source.response]
            if response.family in ("ordinal", "multinomial"):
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

    @property
    def _mixtures(self) -> list[Mixture]:
        mixtures = self._design.problem.structure.mixtures
        if not mixtures:
            raise ValueError(
                "This model has no classes or mass points. Pass mass_points= to from_formula, call "
                "fit_npml(), or use LatentClassModel."
            )
        return sorted(mixtures, key=lambda mixture: mixture.level)

    def _mixture(self, groups: str | None) -> Mixture:
        levels = [mixture.level for mixture in self._mixtures]
        return self._mixtures[levels.index(choose_level(self._design, groups, levels, "classes"))]

    def _describe(self, overview: Overview) -> None:
        super()._describe(overview)
        design = self._design
        for mixture in design.problem.structure.mixtures:
            name = design.groupings[mixture.level].name
            table = self.mass_points(name).assign(**{"std err": self._share_errors(mixture)})
            title = "Classes" if design.spec.classes else "Mass points"
            overview.tables.append(Table.from_frame(f"{title} of {name or 'subjects'}", table, 4))
        if design.spec.classes:
            overview.tables.append(
                Table.from_frame("Expected responses by class", self.class_profiles)
            )
        if self._extras.get("npml"):
            overview.notes.append(
                "The number of mass points was estimated (nonparametric maximum likelihood). "
                "Standard errors take it as known."
            )

    def _share_errors(self, mixture: Mixture) -> Floats:
        problem, values = self._design.problem, self._fit.values
        member = mixture.member.ravel()
        chosen = np.eye(len(values))[member]
        errors = self._delta_errors(chosen)
        steps = 1e-4 * np.where(errors > 0, errors, 1)
        slopes = differences(lambda own: class_shares(problem, own, mixture), values, member, steps)
        return self._delta_errors(slopes @ chosen)


def _class_index(mixture: Mixture) -> pd.Index:
    return pd.RangeIndex(1, mixture.classes + 1, name="class")
