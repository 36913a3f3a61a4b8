"""Whether the responses have the distribution that their family gives them."""

from collections import defaultdict
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special, stats

from lvmodels.arrays import Floats
from lvmodels.core.problem import Problem, Section
from lvmodels.core.simulation import fresh_seed, individuals
from lvmodels.core.structure import Kind
from lvmodels.core.weights import observation_weights
from lvmodels.display import figures
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate
from lvmodels.parallel import threads
from lvmodels.predict.drawn import drawn_predictors, one_draw, quantile_residuals, replicated
from lvmodels.spec.options import check_count, check_rng

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DRAWS = 500
_WITH_ZEROS = (Support.COUNTS, Support.SUCCESSES, Support.ORDERED, Support.NOT_NEGATIVE)
_TIED = 1e-9  # sums that differ by a smaller share are equal but for rounding
_MOST_POINTS = 3000  # more would only blacken a panel
# Quartiles are drawn for up to so many bins, which need so many residuals each to be steady.
_MOST_BINS, _LEAST_IN_BIN = 10, 50
_QUARTILES = np.array([0.25, 0.5, 0.75])


def check_responses(
    estimate: Estimate, nrep: int | None = None, *, rng: Any = None
) -> pd.DataFrame:
    """The data's zeros and dispersion, beside those of responses simulated from the fit.

    Each replicate draws the latent variables from their posterior, and new responses given them.
    The p-values are two-sided and conservative: a true model seldom has a small one.

    Parameters
    ----------
    nrep : int, optional
        The number of replicates, 500 by default. No p-value is below ``2 / (nrep + 1)``.
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    DataFrame
        The columns are ``observed``, ``expected`` and ``pvalue``. The row ``zeros`` counts the
        responses that are 0 or in their lowest category, if the model gives that a probability.
        ``censored`` counts those at a limit, and ``dispersion`` is the mean squared Pearson
        residual. With several responses, rows such as ``zeros[y1]`` follow for each.

    Examples
    --------
    >>> import lvmodels as lv
    >>> import pandas as pd
    >>> data = pd.DataFrame({"y": [0, 0, 0, 4, 5, 7] * 10})
    >>> res = lv.GLLAMM.from_formula("y ~ 1", data, family="poisson").fit()
    >>> res.check_responses(rng=0).loc["zeros"].round().tolist()
    [30.0, 4.0, 0.0]
    """
    check_count("nrep", nrep)
    problem, items, rng = _individuals(estimate, rng)
    batches = defaultdict(list)
    with threads():
        for eta in drawn_predictors(problem, estimate.values, nrep or _DRAWS, rng):
            new = replicated(problem, {n: eta[n] for n in chain(*items.values())}, rng)
            for label, numbers in items.items():
                sums = [_sums(problem, problem.sections[n], eta[n], new[n]) for n in numbers]
                batches[label].append(np.sum(sums, axis=0))

    squares, sizes = {}, {}
    counts: dict[str, dict[str, Floats]] = defaultdict(dict)
    for label, numbers in items.items():
        sections = [problem.sections[number] for number in numbers]
        zeros, censored, squares[label] = np.concatenate(batches[label], axis=2)
        squares[label][0] /= _share_left(estimate, sections)
        sizes[label] = sum(observation_weights(problem, section).sum() for section in sections)
        if sections[0].family.support in _WITH_ZEROS:
            counts["zeros"][label] = zeros
        if censored.any():
            counts["censored"][label] = censored
    rows = {name: np.sum(list(own.values()), axis=0) for name, own in counts.items()}
    rows["dispersion"] = np.sum(list(squares.values()), axis=0) / sum(sizes.values())
    if len(items) > 1:
        rows |= {f"{name}[{k}]": own for name in counts for k, own in counts[name].items()}
        rows |= {f"dispersion[{label}]": own / sizes[label] for label, own in squares.items()}
    table = [[*pair.mean(axis=1), _pvalue(*pair)] for pair in rows.values()]
    return pd.DataFrame(table, list(rows), ["observed", "expected", "pvalue"])


def _individuals(
    estimate: Estimate, rng: Any
) -> tuple[Problem, dict[str, list[int]], np.random.Generator]:
    """The problem with its frequencies written out, each response's sections, and a generator."""
    check_rng(rng)
    design, items = estimate.fitted_design(), defaultdict(list)
    for number, source in enumerate(design.sources):
        if source.response >= 0:
            items[design.responses[source.response].label].append(number)
    return individuals(design.problem).problem, items, np.random.default_rng(fresh_seed(rng))


def _sums(problem: Problem, section: Section, eta: list[Floats], replicate: Floats) -> Floats:
    """(3, 2, draws): zeros, censored ones and squared residuals, of the data and a replicate."""
    family, weights = section.family, observation_weights(problem, section)
    both = np.broadcast_to(section.y, eta[0].shape), replicate
    squares = [(family.residuals("pearson", eta, y, section.trials) ** 2).mean(0) for y in both]
    censored = [np.broadcast_to(family.censoring(y, eta) != 0, y.shape) for y in both]
    return np.array(
        [[own @ weights for own in pair] for pair in ([y == 0 for y in both], censored, squares)]
    )


def _share_left(estimate: Estimate, sections: list[Section]) -> float:
    """How much of the squared residuals is left once the coefficients have been fitted.

    A dispersion that is fitted by maximum likelihood shrinks with them, and the squared residuals
    of single trials are set by the mean alone.
    """
    family, structure = sections[0].family, estimate.design.problem.structure
    several = any(own.trials is not None and own.trials.max() > 1 for own in sections)
    counted = family.dispersion is None and (several or family.support is Support.COUNTS)
    if not (counted or estimate.reml):
        return 1.0
    free = structure.of_kind(Kind.FIXED) & np.isnan(structure.restrictions.fixed)
    used = np.concatenate([section.terms.parameter for section in sections])
    size = sum(len(section.y) for section in sections)
    return max(size - int(np.isin(np.flatnonzero(free), used).sum()), 1) / size


def _pvalue(observed: Floats, replicated: Floats) -> float:
    tied = np.isclose(observed, replicated, rtol=_TIED, atol=0)
    tail = min(np.sum(tied | (replicated > observed)), np.sum(tied | (replicated < observed)))
    return float(min(1, 2 * (tail + 1) / (len(observed) + 1)))


def plot_diagnostics(estimate: Estimate, *, rng: Any = None, ax: "Axes | None" = None) -> "Figure":
    """Quantile residuals against normal quantiles, and against the rank of the fitted mean.

    Under the model the points follow the diagonal, mostly within its pointwise 95% band, and the
    quartiles of the second panel follow the dashed lines. Several responses are pooled.

    Parameters
    ----------
    rng : int or numpy.random.Generator, optional
    ax : matplotlib Axes, optional
        Draw the first panel alone, here.
    """
    problem, items, rng = _individuals(estimate, rng)
    with threads():
        eta = one_draw(problem, estimate.values, rng)
    residuals, ranks = (
        quantile_residuals(problem, {n: eta[n] for n in chain(*items.values())}, rng),
        [],
    )
    for numbers in items.values():
        means = [problem.sections[n].family.readout("mean").at(eta[n]).ravel() for n in numbers]
        order = rng.permutation(sum(map(len, means)))  # which breaks ties at random
        order = order[np.argsort(np.concatenate(means)[order], kind="stable")]
        ranks.append((np.argsort(order) + 0.5) / len(order))
    pooled = np.concatenate(residuals, axis=None)
    figure, axes = figures.panels(ax, 2, (4.6, 3.8))
    _draw_quantiles(axes[0], np.sort(pooled))
    if ax is None:
        _draw_trend(axes[1], np.concatenate(ranks), pooled, rng)
    return figure


def _draw_quantiles(ax: "Axes", ordered: Floats) -> None:
    count = len(ordered)
    normal = special.ndtri((np.arange(count) + 0.5) / count)
    # Points are thinned where they are dense, so that the tails stay whole.
    shown = np.unique(np.searchsorted(normal, np.linspace(normal[0], normal[-1], _MOST_POINTS)))
    band = special.ndtri(stats.beta.ppf([[0.025], [0.975]], shown + 1, count - shown))
    ax.fill_between(normal[shown], band[0], band[1], color="0.88", linewidth=0)
    ax.plot(normal[[0, -1]], normal[[0, -1]], color="0.4", linestyle="--", linewidth=1)
    ax.plot(normal[shown], ordered[shown], ".", markersize=4)
    ax.set(xlabel="Normal quantile", ylabel="Quantile residual")


def _draw_trend(ax: "Axes", ranks: Floats, residuals: Floats, rng: np.random.Generator) -> None:
    shown = rng.permutation(len(ranks))[:_MOST_POINTS]
    ax.plot(ranks[shown], residuals[shown], ".", markersize=3, alpha=0.4)
    ax.hlines(special.ndtri(_QUARTILES), 0, 1, color="0.4", linestyle="--", linewidth=1)
    bins = np.array_split(np.argsort(ranks), np.clip(len(ranks) // _LEAST_IN_BIN, 1, _MOST_BINS))
    quartiles = [np.quantile(residuals[own], _QUARTILES) for own in bins]
    ax.plot([ranks[own].mean() for own in bins], quartiles, "o-", color="C1", markersize=3)
    ax.set(xlabel="Rank of the fitted mean", ylabel="Quantile residual, with quartiles")
