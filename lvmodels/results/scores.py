"""Scores of the latent variables, and MixedLM's views of them."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.design.design import Design
from lvmodels.design.records import NO_RESPONSE, ZERO_WEIGHT
from lvmodels.engine.parameters.classes import class_shares
from lvmodels.engine.parameters.coefficients import latent_map
from lvmodels.engine.problem import Problem
from lvmodels.engine.structure import Structure
from lvmodels.engine.threads import threads
from lvmodels.engine.weights import unit_weights
from lvmodels.results.core import ResultsCore
from lvmodels.spec.options import check_choice

if TYPE_CHECKING:
    from lvmodels.engine.posterior.modes import Moments
    from lvmodels.results.latent_scores import LatentScores


class ScoreMixin(ResultsCore):
    def latent_scores(
        self, groups: str | None = None, data: Any = None, method: str = "mean"
    ) -> "LatentScores":
        """Empirical Bayes scores of the latent variables at one level.

        Parameters
        ----------
        groups : str, optional
            The level's grouping, such as ``"school"``. It is needed only where long data have
            latent variables at several levels; on wide data the default is the subjects.
        data : DataFrame, optional
            Rows to score in place of the fitted ones, responses included. Each unit is scored on
            these rows alone, and one without a response gets the prior.
        method : {"mean", "mode"}
            The posterior mean and covariance; or the mode, joint over a cluster's levels as in
            lme4, with the inverse curvature. The mode of a discrete level is its likeliest class.

        Returns
        -------
        LatentScores

        Examples
        --------
        >>> import lvmodels as lv
        >>> res = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
        ...     family="binomial", freq_weights="count").fit()
        >>> res.latent_scores().mean.iloc[[0, -1]].round(1)
             F1
        0  -0.4
        15  1.8
        """
        from lvmodels.engine.posterior.draws import posterior_draws
        from lvmodels.engine.posterior.modes import posterior_modes
        from lvmodels.results.latent_scores import LatentScores

        check_choice("method", method, "mean", "mode")
        level, values = self._scored_level(groups), self._fit.values
        design = self._scored_design if data is None else self._design_for(data)
        problem, variables = design.problem, self._scored_variables[level]
        if method == "mode" and not problem.structure.mixtures:
            with threads():
                moments = posterior_modes(problem, values)[level]
        else:
            moments = self._moments_for_scores(design, level, fitted=data is None)
            if method == "mode":
                moments = _likeliest_classes(design, moments)

        maps = latent_map(problem.structure, values)
        prior = _prior(problem.structure, _shares(problem, values))
        total, explained = (
            maps.total[variables],
            explained_part(design, level, maps.covariates[variables]),
        )

        def sample(count: int, rng: np.random.Generator) -> Floats:
            with threads():
                return posterior_draws(problem, values, level, count, rng) @ total.T + explained

        names = [problem.structure.variables[variable].name for variable in variables]
        scores = moments.mean @ total.T + explained
        return LatentScores(
            pd.DataFrame(scores, index=design.groupings[level].labels, columns=names),
            np.einsum("vd,ude,we->uvw", total, moments.cov, total, optimize=True),
            total @ prior.mean + explained,
            np.diag(total @ prior.cov @ total.T),
            self._fitted_weights(level) if data is None else np.ones(len(scores)),
            sample,
        )

    @cached_property
    def random_effects(self) -> dict[Any, pd.Series]:
        """Each outermost cluster's posterior means, as in MixedLM.

        Those of the units within it follow, as ``name[label]``. `latent_scores` gives the same
        figures as a table for each level.
        """
        from lvmodels.results.text.labels import unit_text

        if not self._scored_variables:
            return {}
        design, (top, *inner) = self._scored_design, self._scored_variables
        means = self._scores_at(top).mean
        if not inner:
            names = means.columns
            rows = zip(means.index, means.to_numpy(copy=True), strict=True)
            return {label: pd.Series(row, index=names, copy=False) for label, row in rows}
        parts, owners = [], []
        for level in (top, *inner):
            frame = self._scores_at(level).mean
            ends = [""] * len(frame) if level == top else [f"[{unit_text(u)}]" for u in frame.index]
            labels = [name + end for end in ends for name in frame.columns]
            parts.append(pd.Series(frame.to_numpy().ravel(), index=labels))
            units = np.arange(len(frame)).repeat(frame.shape[1])
            owners.append(design.problem.ancestors(units, level, top))
        clusters = pd.concat(parts).groupby(np.concatenate(owners))
        return {label: effects for label, (_, effects) in zip(means.index, clusters, strict=True)}

    @cached_property
    def random_effects_cov(self) -> dict[Any, pd.DataFrame]:
        """The posterior covariance of each outermost cluster's own latent variables."""
        if not self._scored_variables:
            return {}
        scores = self._scores_at(min(self._scored_variables))
        labels, names = scores.mean.axes
        matrices = zip(labels, scores._cov, strict=True)
        return {label: pd.DataFrame(cov, index=names, columns=names) for label, cov in matrices}

    @property
    def cov_re(self) -> pd.DataFrame:
        """The covariance of the latent variables at all levels; unique factors are left out.

        For a variable that ``structural`` explains, it is that of the disturbance.
        """
        structure = self._design.problem.structure
        variables = np.flatnonzero(~np.isin(self._design.roles, ["unique", "class"]))
        prior = _prior(structure, self._fitted_shares)
        own = latent_map(structure, self._fit.values).disturbances[variables]
        names = [structure.variables[variable].name for variable in variables]
        return pd.DataFrame(own @ prior.cov @ own.T, index=names, columns=names)

    @property
    def _fitted_shares(self) -> list[Floats]:
        return self._extras.get("shares") or _shares(self._design.problem, self._fit.values)

    def _lasting_extras(self) -> dict[str, Any]:
        return super()._lasting_extras() | {"shares": self._fitted_shares}

    @cached_property
    def _scored_design(self) -> Design:
        """The fitted rows, with a place for units that have no response or no weight."""
        design = self._fitted_design()
        absent = any(len(design.dropped.get(reason, ())) for reason in (NO_RESPONSE, ZERO_WEIGHT))
        return self._design_for(None) if absent else design

    @cached_property
    def _posterior(self) -> "list[Moments]":
        """The posterior of the dimensions for the units of `_scored_design`."""
        return self._posterior_of(self._scored_design)

    def _posterior_of(self, design: Design, unwanted: Bools | None = None) -> "list[Moments]":
        from lvmodels.engine.posterior.moments import posterior_moments

        with threads():
            return posterior_moments(design.problem, self._fit.values, unwanted)

    def _moments_for_scores(self, design: Design, level: int, fitted: bool) -> "Moments":
        unwanted = np.isin(design.roles, ["unique"])
        unwanted[self._scored_variables[level]] = False
        if unwanted.any():
            dimensions = unwanted @ design.problem.structure.own_dimensions
            return self._posterior_of(design, dimensions)[level]
        return (self._posterior if fitted else self._posterior_of(design))[level]

    @cached_property
    def _scored_variables(self) -> dict[int, Ints]:
        """By level. Unique factors and class indicators count only where there is nothing else."""
        levels = np.array([variable.level for variable in self._design.problem.structure.variables])
        main = ~np.isin(self._design.roles, ["unique", "class"])
        scored = {}
        for level in np.unique(levels):
            here = levels == level
            scored[int(level)] = np.flatnonzero(here & main if (here & main).any() else here)
        return scored

    def _scored_level(self, groups: str | None) -> int:
        levels, design = list(self._scored_variables), self._design
        if not levels:
            raise ValueError("The model has no latent variables, so it has no scores.")
        if groups is None and len(levels) == 1:
            return levels[0]
        level = None if groups is None and not design.spec.wide else design.level_of(groups)
        if level is None or level not in levels:
            choices = " or ".join(f"groups={design.groupings[level].name!r}" for level in levels)
            raise ValueError(
                f"groups={groups!r} does not name one level with latent variables. Pass {choices}."
            )
        return level

    def _scores_at(self, level: int) -> "LatentScores":
        return self.latent_scores(self._design.groupings[level].name)

    def _fitted_weights(self, level: int) -> Floats:
        """The weight in the fit of each unit of `_scored_design`."""
        fitted, scored = self._design, self._scored_design
        weights = unit_weights(fitted.problem, level)
        if scored is fitted:
            return weights
        units = scored.groupings[level].units[np.searchsorted(scored.used, fitted.used)]
        spread = np.zeros(scored.problem.levels[level].size)
        spread[units] = weights[fitted.groupings[level].units]
        return spread


def _shares(problem: Problem, values: Floats) -> list[Floats]:
    return [class_shares(problem, values, mixture) for mixture in problem.structure.mixtures]


def _prior(structure: Structure, all_shares: list[Floats]) -> "Moments":
    """The mean and covariance of the dimensions, over all units."""
    from lvmodels.engine.posterior.modes import Moments

    levels = structure.dimension_levels
    mean, cov = np.zeros(len(levels)), np.eye(len(levels))
    for mixture, shares in zip(structure.mixtures, all_shares, strict=True):
        classes = np.flatnonzero(levels == mixture.level)
        mean[classes] = shares
        cov[np.ix_(classes, classes)] = np.diag(shares) - np.outer(shares, shares)
    return Moments(mean, cov)


def explained_part(design: Design, level: int, coefficients: Floats) -> Floats:
    """(units, variables): the part of each variable that structural covariates give."""
    units = np.arange(design.problem.levels[level].size)
    explained = np.zeros((len(units), len(coefficients)))
    for covariate, own in zip(design.covariates, coefficients.T, strict=True):
        if covariate.level <= level:
            holders = design.problem.ancestors(units, level, covariate.level)
            explained += np.outer(covariate.values[holders], own)
    return explained


def _likeliest_classes(design: Design, moments: "Moments") -> "Moments":
    from lvmodels.engine.posterior.modes import Moments

    structure = design.problem.structure
    if any(variable.sd >= 0 for variable in structure.variables):
        raise ValueError(
            "method='mode' needs a joint posterior mode, and a model with both discrete and normal "
            "latent variables has none. Use method='mean'."
        )
    chosen = np.zeros_like(moments.mean)
    for mixture in structure.mixtures:
        classes = np.flatnonzero(structure.dimension_levels == mixture.level)
        chosen[np.arange(len(chosen)), classes[moments.mean[:, classes].argmax(axis=1)]] = 1
    return Moments(chosen, moments.cov)
