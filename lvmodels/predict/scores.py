"""Scores of the latent variables, and MixedLM's views of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.core.coefficients import latent_map
from lvmodels.core.weights import unit_weights
from lvmodels.data.records import NO_RESPONSE, ZERO_WEIGHT
from lvmodels.design.design import Design
from lvmodels.display.figures import panels
from lvmodels.display.labels import crossed, unit_text
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.inference.groups import groups_of_units
from lvmodels.inference.moments import LatentDistribution
from lvmodels.inference.wald import critical_value
from lvmodels.integrate.choice import posterior_of
from lvmodels.integrate.posterior import Moments
from lvmodels.parallel import threads
from lvmodels.predict.classes import choose_level, fitted_shares, shares_in
from lvmodels.predict.weighted_likelihood import weighted_likelihood
from lvmodels.spec.options import check_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NOT_SHOWN = ["unique", "class", "observed"]  # roles of variables that are seldom of interest

_MOST_DRAWN = 500_000_000  # numbers, which take 4 GB, and twice that while they are made
_MOST_LABELLED, _MOST_PLOTTED = 40, 2_000  # units, beyond which labels or bars overprint
# Data that remove less than this share of a unit's prior variance say nothing but rounding.
_LEAST_NARROWING = 1e-6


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
    _prior_variance: Floats  # (units, variables): about those means
    _weights: Floats  # (units,)
    _sample: Callable[[int, np.random.Generator], Floats]
    _shrunken: bool = True  # False for weighted likelihood, whose errors add to the scores' spread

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

        The divisor is the root of the prior less the posterior variance, or for ``"wle"`` plus the
        error's. Values beyond 3 or so mark unusual units. One whose data do not narrow its prior
        gets NaN.
        """
        sampling = self._prior_variance + (-1 if self._shrunken else 1) * self._variance
        sampling = np.where(sampling > _LEAST_NARROWING * self._prior_variance, sampling, np.nan)
        return self._like_mean((self.mean.to_numpy() - self._expected) / np.sqrt(sampling))

    @cached_property
    def reliability(self) -> pd.Series:
        """1 less the mean posterior variance as a share of each variable's variance.

        For ``"wle"``, 1 less the mean squared error as a share of the scores' variance.
        """
        if not self._shrunken:
            known = self.mean.notna().all(axis=1).to_numpy()
            weights, scores = self._weights[known], self.mean.to_numpy()[known]
            squares = np.square(scores - np.average(scores, 0, weights))
            unexplained = weights @ self._variance[known] / (weights @ squares)
            return pd.Series(1 - unexplained, index=self.mean.columns)
        share = self._weights / self._weights.sum()
        total = share @ (self._prior_variance + np.square(self._expected - share @ self._expected))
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
        return pd.DataFrame(draws.reshape(len(index), -1), index, self.mean.columns, copy=False)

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


def latent_scores(
    estimate: Estimate, groups: str | None = None, data: Any = None, method: str = "mean"
) -> LatentScores:
    """Empirical Bayes scores of the latent variables at one level.

    Parameters
    ----------
    groups : str, optional
        The level's grouping, such as ``"school"``. It is needed only where long data have
        latent variables at several levels; on wide data the default is the subjects.
    data : DataFrame, optional
        Rows to score in place of the fitted ones, responses included. Each unit is scored on
        these rows alone, and one without a response gets the prior.
    method : {"mean", "mode", "wle"}
        The posterior mean and covariance; or the mode, joint over a cluster's levels as in
        lme4, with the inverse curvature. The mode of a discrete level is its likeliest class.
        ``"wle"`` is Warm's weighted likelihood estimate for a single factor, with the inverse
        information. It uses no prior, and is NaN without a response.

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
    check_choice("method", method, "mean", "mode", "wle")
    if method == "wle" and not estimate.design.problem.nested:
        raise ValueError(
            "method='wle' scores each unit on its own rows, which crossed groups share. Use "
            "method='mean'."
        )
    levels = list(_scored_variables(estimate))
    if not levels:
        raise ValueError("The model has no latent variables, so it has no scores.")
    level = choose_level(estimate.design, groups, levels, "latent variables")
    return _scores(estimate, level, data, method)


@cached
def random_effects(estimate: Estimate) -> dict[Any, pd.Series]:
    """Each outermost cluster's posterior means, as in MixedLM.

    Those of the units within it follow, as ``name[label]``. `latent_scores` gives the same
    figures as a table for each level.
    """
    if not _scored_variables(estimate):
        return {}
    problem, top = _scored_design(estimate).problem, _outermost(estimate)
    means = _scores(estimate, top).mean
    parts, owners = [], []
    for level in _scored_variables(estimate):
        frame = means if level == top else _scores(estimate, level).mean
        ends = [""] * len(frame) if level == top else [f"[{unit_text(u)}]" for u in frame.index]
        labels = [name + end for end in ends for name in frame.columns]
        parts.append(pd.Series(frame.to_numpy().ravel(), index=labels))
        units = np.arange(len(frame)).repeat(frame.shape[1])
        owners.append(problem.ancestors(units, level, top))
    clusters = pd.concat(parts).groupby(np.concatenate(owners))
    return {label: effects for label, (_, effects) in zip(means.index, clusters, strict=True)}


@cached
def random_effects_cov(estimate: Estimate) -> dict[Any, pd.DataFrame]:
    """The posterior covariance of each outermost cluster's own latent variables."""
    if not _scored_variables(estimate):
        return {}
    scores = _scores(estimate, _outermost(estimate))
    labels, names = scores.mean.axes
    covs = scores.cov.to_numpy().reshape(len(labels), len(names), -1)
    return {label: pd.DataFrame(cov, names, names) for label, cov in zip(labels, covs, strict=True)}


def _outermost(estimate: Estimate) -> int:
    problem, levels = estimate.design.problem, _scored_variables(estimate)
    if not all(min(levels) in problem.containing(level) for level in levels):
        raise ValueError(
            "MixedLM's views list the effects by outermost cluster, and crossed groups have none. "
            "Use latent_scores(groups) for each grouping."
        )
    return min(levels)


def cov_re(estimate: Estimate) -> pd.DataFrame:
    """The covariance of the latent variables at all levels; unique factors are left out.

    For a variable that ``structural`` explains, it is that of the disturbance.
    """
    structure = estimate.design.problem.structure
    variables = np.flatnonzero(~np.isin(estimate.design.roles, _NOT_SHOWN))
    prior = LatentDistribution(structure, estimate.values, variables, fitted_shares(estimate))
    names = [structure.variables[variable].name for variable in variables]
    return pd.DataFrame(prior.disturbance_cov, index=names, columns=names)


def explained_part(design: Design, level: int, coefficients: Floats) -> Floats:
    """(units, variables): the part of each variable that structural covariates give.

    ``coefficients`` is (variables, covariates), or has such a table for each unit.
    """
    units = np.arange(design.problem.levels[level].size)
    explained = np.zeros((len(units), coefficients.shape[-2]))
    for covariate, own in zip(design.covariates, np.moveaxis(coefficients, -1, 0), strict=True):
        if covariate.level in design.problem.containing(level):
            holders = design.problem.ancestors(units, level, covariate.level)
            explained += covariate.values[holders, None] * own
    return explained


def own_copies(design: Design, level: int, count: int) -> Ints:
    """Of so many variables, which are each group's in turn, the places of a unit's own.

    That is (units, variables) with several groups, and (variables,) without.
    """
    places = np.arange(count)
    if design.spec.by is None:
        return places
    return places.reshape(design.problem.structure.n_groups, -1)[groups_of_units(design, level)]


def each_times(total: Floats, u: Floats) -> Floats:
    """(..., units, variables) from the dimensions, by one matrix or by one for each unit."""
    return u @ total.T if total.ndim == 2 else np.einsum("uvd,...ud->...uv", total, u)


def _scores(estimate: Estimate, level: int, data: Any = None, method: str = "mean") -> LatentScores:
    """The variables are ``T u`` plus what covariates explain, for dimensions ``u``."""
    design = _scored_design(estimate) if data is None else estimate.design_for(data)
    problem, values, variables = design.problem, estimate.values, _scored_variables(estimate)[level]
    structure, posterior = problem.structure, posterior_of(problem, values)
    unwanted = np.isin(design.roles, ["unique"])
    unwanted[variables] = False
    with threads():
        if method == "wle":
            moments = weighted_likelihood(problem, values)
        elif method == "mode" and not structure.mixtures:
            moments = posterior.modes()[level]
        elif unwanted.any():
            moments = posterior.moments(unwanted @ structure.own_dimensions)[level]
        else:
            moments = (_fitted_moments(estimate) if data is None else posterior.moments())[level]
    if method == "mode" and structure.mixtures:
        moments = _likeliest_classes(design, moments)

    prior = LatentDistribution(structure, values, variables, shares_in(problem, values))
    own = own_copies(design, level, len(variables))
    total = latent_map(structure, values).total[variables][own]
    explained = explained_part(design, level, prior.slopes[own])

    def sample(count: int, rng: np.random.Generator) -> Floats:
        with threads():
            draws = each_times(total, posterior.draws(level, count, rng))
        return np.add(draws, explained, out=draws)

    names = [structure.plain.variables[variable].name for variable in variables[: own.shape[-1]]]
    scores = each_times(total, moments.mean) + explained
    return LatentScores(
        pd.DataFrame(scores, index=design.groupings[level].labels, columns=names),
        np.einsum("...vd,...de,...we->...vw", total, moments.cov, total, optimize=True),
        prior.mean[own] + explained,
        np.broadcast_to(np.diag(prior.cov)[own], scores.shape),
        _fitted_weights(estimate, level) if data is None else np.ones(len(scores)),
        sample,
        method != "wle",
    )


@cached
def _scored_design(estimate: Estimate) -> Design:
    """The fitted rows, with a place for units that have no response or no weight."""
    design = estimate.fitted_design()
    absent = any(len(design.dropped.get(reason, ())) for reason in (NO_RESPONSE, ZERO_WEIGHT))
    return estimate.design_for(None) if absent else design


@cached
def _fitted_moments(estimate: Estimate) -> list[Moments]:
    """The posterior of the dimensions for the units of `_scored_design`."""
    return posterior_of(_scored_design(estimate).problem, estimate.values).moments()


@cached
def _scored_variables(estimate: Estimate) -> dict[int, Ints]:
    """By level. Unique factors and class indicators count only where there is nothing else."""
    design = estimate.design
    levels = np.array([variable.level for variable in design.problem.structure.variables])
    main, scored = ~np.isin(design.roles, _NOT_SHOWN), {}
    for level in np.unique(levels):
        here = levels == level
        scored[int(level)] = np.flatnonzero(here & main if (here & main).any() else here)
    return scored


def _fitted_weights(estimate: Estimate, level: int) -> Floats:
    """The weight in the fit of each unit of `_scored_design`."""
    fitted, scored = estimate.design, _scored_design(estimate)
    weights = unit_weights(fitted.problem, level)
    if scored is fitted:
        return weights
    if fitted.groupings[level].members:
        return 1.0 * scored.groupings[level].labels.isin(fitted.groupings[level].labels)
    units = scored.groupings[level].units[np.searchsorted(scored.used, fitted.used)]
    spread = np.zeros(scored.problem.levels[level].size)
    spread[units] = weights[fitted.groupings[level].units]
    return spread


def _likeliest_classes(design: Design, moments: Moments) -> Moments:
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
