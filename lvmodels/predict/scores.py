"""Scores of the latent variables, and MixedLM's views of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import class_shares
from lvmodels.core.coefficients import latent_map
from lvmodels.core.problem import Problem
from lvmodels.core.structure import Structure
from lvmodels.core.weights import unit_weights
from lvmodels.data.records import NO_RESPONSE, ZERO_WEIGHT
from lvmodels.design.design import Design
from lvmodels.display.figures import panels
from lvmodels.display.labels import crossed, unit_text
from lvmodels.inference.intervals import critical_value
from lvmodels.parallel import threads
from lvmodels.spec.options import check_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from lvmodels.integrate.posterior import Moments


_MOST_DRAWN = 500_000_000
_MOST_LABELLED = 40
_MOST_PLOTTED = 2_000


@dataclass(frozen=True, eq=False, repr=False)
class LatentScores:
    """The posterior of the latent variables for each unit of one level, given the estimates.

    Attributes
    ----------
    mean : DataFrame
        Units by latent variables: posterior means, or modes with ``method="mode"``. They include
        what ``structural`` explains.
    """

    mean: pd.DataFrame
    _cov: Floats  # (units, variables, variables)
    _expected: Floats  # (units, variables): the prior means, given covariates
    _prior_variance: Floats  # (variables,): about those means
    _weights: Floats  # (units,)
    _sample: Callable[[int, np.random.Generator], Floats]

    @cached_property
    def sd(self) -> pd.DataFrame:
        """Posterior standard deviations."""
        return self._like_mean(np.sqrt(self._variance))

    @cached_property
    def cov(self) -> pd.DataFrame:
        """Posterior covariances: ``cov.loc[unit]`` is a unit's matrix."""
        units, variables = self.mean.axes
        index = crossed(units, variables.rename("variable"))
        return pd.DataFrame(self._cov.reshape(len(index), -1), index=index, columns=variables)

    @cached_property
    def standardized(self) -> pd.DataFrame:
        """Each score's distance from its prior mean, in SDs of that score over repeated samples.

        The divisor is the root of the prior less the posterior variance. Values beyond 3 or so
        mark unusual units. A unit whose data do not narrow its prior gets NaN.
        """
        sampling = self._prior_variance - self._variance
        sampling = np.where(sampling > 1e-6 * self._prior_variance, sampling, np.nan)
        return self._like_mean((self.mean.to_numpy() - self._expected) / np.sqrt(sampling))

    @cached_property
    def reliability(self) -> pd.Series:
        """1 less the mean posterior variance as a share of each variable's variance."""
        share = self._weights / self._weights.sum()
        total = self._prior_variance + share @ np.square(self._expected - share @ self._expected)
        unexplained = share @ self._variance / np.where(total > 0, total, np.nan)
        return pd.Series(1 - unexplained, index=self.mean.columns)

    def draw(self, n: int = 1, rng: Any = None) -> pd.DataFrame:
        """Plausible values: independent draws from each unit's posterior.

        Parameters
        ----------
        n : int
            The number of draws.
        rng : int or numpy.random.Generator, optional
            With the same seed and ``n``, draws for different levels belong together.

        Returns
        -------
        DataFrame
            ``.loc[k]`` is draw ``k``, laid out as `mean`.
        """
        most = _MOST_DRAWN // self.mean.size
        if not isinstance(n, Integral) or not 1 <= n <= most:
            raise ValueError(
                f"n={n!r} must be a whole number from 1 to {most:,} for {len(self.mean):,} units. "
                "For more, call draw again with another rng."
            )
        draws = self._sample(int(n), np.random.default_rng(rng))
        index = crossed(pd.RangeIndex(n, name="draw"), self.mean.index)
        return pd.DataFrame(draws.reshape(len(index), -1), index=index, columns=self.mean.columns)

    def plot(
        self, variable: str | None = None, *, alpha: float = 0.05, ax: "Axes | None" = None
    ) -> "Figure":
        """A caterpillar plot: the units in order of their scores, each with an interval.

        Parameters
        ----------
        variable : str, optional
            By default each variable gets a panel; with ``ax``, the first is drawn.
        alpha : float
            Intervals are normal approximations that cover with probability ``1 - alpha``.
        ax : matplotlib Axes, optional
        """
        names = list(self.mean.columns)
        if variable is not None and variable not in names:
            raise ValueError(f"variable={variable!r} is not at this level. Use one of {names}.")
        names, reach = names if variable is None else [variable], critical_value(alpha)
        figure, axes = panels(ax, len(names), (7, 3), across=1 + len(names) // 4)
        for panel, name in zip(axes, names, strict=False):
            _caterpillar(panel, self.mean[name], reach * self.sd[name].to_numpy(), alpha)
        return figure

    def __repr__(self) -> str:
        return repr(pd.concat({"mean": self.mean, "sd": self.sd}, axis=1))

    @property
    def _variance(self) -> Floats:
        return np.maximum(np.diagonal(self._cov, axis1=1, axis2=2), 0)

    def _like_mean(self, figures: Floats) -> pd.DataFrame:
        return pd.DataFrame(figures, index=self.mean.index, columns=self.mean.columns)


def _caterpillar(ax: "Axes", scores: pd.Series, reach: Floats, alpha: float) -> None:
    count = len(scores)
    # More units than this would only overprint each other.
    ranks = np.linspace(0, count - 1, min(count, _MOST_PLOTTED)).round().astype(int)
    order = np.argsort(scores.to_numpy(), kind="stable")[ranks]
    centre, few = scores.to_numpy()[order], count <= _MOST_LABELLED
    ax.axhline(0, color="0.4", linewidth=0.8, linestyle="--")
    width = min(1.5, max(0.3, 150 / len(ranks)))
    ax.vlines(ranks + 1, centre - reach[order], centre + reach[order], "C0", lw=width, alpha=0.5)
    ax.plot(ranks + 1, centre, "o", color="C0", markersize=4 if few else 2)
    units = ":".join(str(name) for name in scores.index.names if name is not None) or "unit"
    if few:
        labels = list(map(unit_text, scores.index[order]))
        crowded = count * max(map(len, labels)) > 60
        ax.set_xticks(ranks + 1, labels, rotation=90 * crowded, parse_math=False)
    ax.set_xlabel(units if few else f"rank of {units}", parse_math=False)
    ax.set_ylabel(f"score with {100 * (1 - alpha):g}% interval")
    ax.set_title(str(scores.name), parse_math=False)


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
        from lvmodels.integrate.draws import posterior_draws
        from lvmodels.integrate.posterior import posterior_modes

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
        from lvmodels.display.labels import unit_text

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
        from lvmodels.integrate.posterior import posterior_moments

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
    from lvmodels.integrate.posterior import Moments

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
    from lvmodels.integrate.posterior import Moments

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
