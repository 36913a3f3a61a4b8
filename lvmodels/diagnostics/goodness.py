"""Tests of a model against the saturated one, for categorical and for Gaussian responses."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, chndtr, chndtrinc

from lvmodels.core.problem import Level, Problem, Section
from lvmodels.design.design import Design
from lvmodels.diagnostics.design_effects import Sandwich, effect_by_difference
from lvmodels.diagnostics.identification.verdict import identified_rank
from lvmodels.diagnostics.latent_responses import LatentResponses
from lvmodels.diagnostics.observations import Observations
from lvmodels.display.tables import Report, Table, number
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.inference.wald import critical_value
from lvmodels.integrate.integrator import Evaluation
from lvmodels.parallel import threads

if TYPE_CHECKING:
    from lvmodels.diagnostics.limited_information import LimitedInformation
    from lvmodels.diagnostics.patterns import PatternList, Patterns

# With fewer clusters for each cell, the chi-square distribution is a poor guide to G2.
_LEAST_MEAN_COUNT = 5


@cached
def gof(estimate: Estimate) -> "GoodnessOfFit | CovarianceFit":
    """Test the model against the saturated one.

    For categorical responses that gives each pattern its own probability. A pattern is a
    top-level cluster's responses, counted within strata of equal covariates, trials and
    answered items. For Gaussian items in wide data it has free regressions and covariances.

    Under a sandwich covariance, as with sampling weights, each statistic is divided by its mean
    design effect: Yuan and Bentler's for Gaussian items, and Rao and Scott's for patterns.

    Returns
    -------
    GoodnessOfFit
        ``g2``, ``pearson``, ``df``, ``pvalue`` and the ``table`` of observed and expected
        counts; for ``sparse`` tables, the limited-information ``m2`` with ``m2_df``,
        ``m2_pvalue`` and ``rmsea``. Printing it shows the tests.
    CovarianceFit
        For Gaussian items: the chi-square ``g2``, ``df``, ``pvalue``, ``rmsea``, ``cfi``,
        ``tli``, ``srmr`` and ``residuals``.

    Raises
    ------
    ValueError
        For count, gamma and multilevel Gaussian responses, and for Gaussian items among others.

    Examples
    --------
    >>> import lvmodels as lv
    >>> fit = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", freq_weights="count").fit().gof()
    >>> fit.df, fit.m2_df, fit.table.shape
    (7, 2, (16, 7))
    """
    design, fit, sandwich = estimate.source.with_rows(), estimate.ml, None
    if estimate.request.scales_tests:
        # The statistics are those of a table of weighted counts that add up to the sample's size.
        sandwich, (top, *inner) = Sandwich(estimate), design.problem.levels
        top = replace(top, frequency=sandwich.top.weight, sampling=None)
        design = replace(design, problem=replace(design.problem, levels=(top, *inner)))
        fit = replace(fit, loglike=fit.loglike / sandwich.weight_scale)
    else:
        estimate.refuse_sampling_weights("An unscaled test of fit", "a fit with a sandwich")
    gaussian = all(response.family.normal for response in design.responses)
    if reason := _why_no_covariances(design) if gaussian else why_no_patterns(design.problem):
        raise ValueError(reason)
    test = CovarianceFit if gaussian else GoodnessOfFit
    return test(design, fit, identified_rank(estimate), sandwich)


def replicated_g2(estimate: Estimate) -> float:
    """G2 if strata hold two clusters on average, or NaN. Continuous covariates leave them one."""
    from lvmodels.diagnostics.patterns import Patterns

    design = estimate.model_design
    if not len(design.used) or why_no_patterns(design.problem):
        return np.nan
    patterns = Patterns(design.problem)
    return _g2(patterns, estimate.ml) if patterns.sizes.mean() >= 2 else np.nan


def why_no_patterns(problem: Problem) -> str | None:
    """Why a problem has no table of patterns, if it has none."""
    for section in problem.sections:
        if not section.family.categorical:
            return (
                f"A {section.family} response has no finite list of patterns to count, and "
                "gof() tests covariances only if all items are Gaussian. Use compare_lr_test "
                "against a larger model, or inspect the residuals."
            )
    inner: tuple[Level | Section, ...] = (*problem.levels[1:], *problem.sections)
    if problem.clusters.sampling is not None or any(one.weight is not None for one in inner):
        return (
            "Patterns are counted over whole clusters, which take no weights but their own "
            "freq_weights or sampling_weights. Repeat the rows within them, or give binomial "
            "counts with trials."
        )
    return None


def _why_no_covariances(design: Design) -> str | None:
    """Why a model of Gaussian responses is not nested in one multivariate normal, if it is not."""
    problem, instead = design.problem, "Use compare_lr_test against a larger model."
    if not design.spec.wide or len(problem.levels) > 1:
        return (
            "The test of Gaussian responses needs a FactorModel of one level, with a row for each "
            f"subject. {instead}"
        )
    if problem.structure.mixtures or design.spec.scale:
        cause = "scale= gives subjects different variances"
        if problem.structure.mixtures:
            cause = "Classes and mass points make the items a mixture"
        return f"{cause}, so one normal distribution is no saturated model. {instead}"
    return None


def by_cluster(problem: Problem, fit: Fit, order: int = 0) -> Evaluation:
    """Accurate probabilities at a fit, unless a fixed rule defines a distribution of its own."""
    options = fit.options
    named = ("hermite", options.points) if options.integration == "hermite" else ("auto", None)
    with threads():
        return Likelihood(problem, *named).at(fit.values, order, by_cluster=True)


def _g2(patterns: "Patterns", fit: Fit) -> float:
    usable = fit.integration.accurate or fit.options.integration in ("auto", "hermite")
    loglike = fit.loglike if usable else by_cluster(patterns.problem, fit).loglike
    return max(0.0, 2 * (patterns.saturated - loglike))


class _FitTest(ABC):
    """What the two kinds of test share: the RMSEA and the report."""

    _sandwich: Sandwich | None

    @property
    def rmsea(self) -> float:
        """The root mean square error of approximation; from `m2` for categorical responses."""
        statistic, df, _ = self._rmsea_basis
        return self._rmsea_at(statistic - df)

    def rmsea_conf_int(self, alpha: float = 0.1) -> tuple[float, float]:
        """An interval for `rmsea`; 90% is the custom."""
        critical_value(alpha)  # refuses an impossible alpha
        statistic, df, _ = self._rmsea_basis
        low, high = (
            chndtrinc(statistic, df, tail) if chndtr(statistic, df, 0) > tail else 0
            for tail in (1 - alpha / 2, alpha / 2)
        )
        return self._rmsea_at(low), self._rmsea_at(high)

    @abstractmethod
    def summary(self) -> Report: ...

    def __repr__(self) -> str:
        return self.summary().as_text()

    @property
    @abstractmethod
    def _rmsea_basis(self) -> tuple[float, int, float]:
        """A chi-square statistic, its degrees of freedom and the effective sample size."""

    def _rmsea_at(self, noncentrality: float) -> float:
        _, df, size = self._rmsea_basis
        return float(np.sqrt(max(noncentrality, 0) / (df * size))) if min(df, size) > 0 else np.nan

    def _scaling_notes(self, statistics: str, scaling: float) -> list[str]:
        if self._sandwich is None:
            return []
        return [
            f"{statistics} divided by a design effect of {scaling:.3f}, from the sandwich over "
            f"{self._sandwich.description}."
        ]

    def _rmsea_note(self) -> str:
        low, high = self.rmsea_conf_int()
        return f"RMSEA {self.rmsea:.3f} (90% interval {low:.3f} to {high:.3f})."


def _upper_tail(statistic: float, df: float) -> float:
    return float(chdtrc(float(df), statistic)) if df > 0 else np.nan


def _report(tests: dict[str, tuple[float, float]], notes: list[str]) -> Report:
    rows = [
        [name, number(round(statistic, 3), 3), f"{df:.6g}", number(_upper_tail(statistic, df))]
        for name, (statistic, df) in tests.items()
    ]
    return Report([Table("Goodness of fit", rows, ["statistic", "df", "p-value"])], notes)


class GoodnessOfFit(_FitTest):
    """Observed against expected response patterns. See `LatentResults.gof`."""

    def __init__(
        self, design: Design, fit: Fit, rank: int, sandwich: Sandwich | None = None
    ) -> None:
        from lvmodels.diagnostics.patterns import Patterns

        self._observations, self._fit, self._rank = Observations(design), fit, rank
        self._patterns, self._sandwich = Patterns(design.problem), sandwich

    @cached_property
    def scaling(self) -> float:
        """The design effect by which `g2` and `pearson` are divided; 1 without a sandwich."""
        if self._sandwich is None:
            return 1.0
        # Empty cells say nothing of their design effects, and are given the mean of the others.
        mean, own = self._patterns.mean_effect(self._sandwich), self._sandwich.model_effects
        if np.isnan(mean):
            return own / max(self._rank, 1)
        free = self.df + self._rank
        return mean if np.isinf(free) else effect_by_difference(mean * free, own, self.df, free)

    @cached_property
    def g2(self) -> float:
        """The deviance: twice the sum of observed * log(observed / expected)."""
        return _g2(self._patterns, self._fit) / self.scaling

    @cached_property
    def pearson(self) -> float:
        """The sum of (observed - expected) ** 2 / expected, over every pattern."""
        observed = self._patterns.observed
        loglike = by_cluster(self._patterns.problem, self._fit).cluster_loglike
        expected = self._patterns.expected(loglike)
        unseen = max(0, observed.sum() - expected.sum()) if len(observed) < self.cells else 0
        with np.errstate(divide="ignore", over="ignore"):
            return float(((observed - expected) ** 2 / expected).sum() + unseen) / self.scaling

    @property
    def cells(self) -> float:
        """The possible patterns, summed over strata."""
        return _whole(self._patterns.cells)

    @property
    def df(self) -> float:
        """The cells, less the strata and the identified parameters."""
        return _whole(self._patterns.cells - len(self._patterns.sizes) - self._rank)

    @property
    def pvalue(self) -> float:
        """The p-value of `g2`; NaN without degrees of freedom. It is unreliable if `sparse`."""
        return _upper_tail(self.g2, self.df)

    @property
    def pearson_pvalue(self) -> float:
        """The p-value of `pearson`."""
        return _upper_tail(self.pearson, self.df)

    @property
    def sparse(self) -> bool:
        """Whether the cells average under 5 clusters, or most of them are empty."""
        seen = len(self._patterns.observed)
        return self._size < _LEAST_MEAN_COUNT * self.cells or 2 * seen < self.cells

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each pattern, with ``observed``, ``expected`` and Pearson's ``residual``."""
        listed = self._patterns.listed()
        loglike = by_cluster(listed.problem, self._fit).cluster_loglike[listed.kept]
        expected = self._patterns.sizes[listed.stratum] * np.exp(loglike + listed.log_orderings)
        with np.errstate(all="ignore"):
            residual = (listed.observed - expected) / np.sqrt(expected)
        counts = {"observed": listed.observed, "expected": expected, "residual": residual}
        parts = [self._strata(listed), self._responses(listed), pd.DataFrame(counts)]
        return pd.concat(parts, axis=1)

    @property
    def m2(self) -> float:
        """The limited-information statistic, which sparse tables do not upset."""
        return self._limited.statistic / self._limited.scaling

    @property
    def m2_df(self) -> int:
        """The margins, less the parameters that they identify."""
        return self._limited.df

    @property
    def m2_pvalue(self) -> float:
        """The p-value of `m2`; NaN without degrees of freedom."""
        return _upper_tail(self.m2, self.m2_df)

    @property
    def notes(self) -> list[str]:
        """What to bear in mind when reading `pvalue`."""
        notes = self._scaling_notes("G2 and Pearson are", self.scaling)
        strata = len(self._patterns.sizes)
        if strata > 1:
            notes.append(
                f"Patterns are counted within {strata:,} strata of equal covariates, trials and "
                "answered items."
            )
        if self._observations.design.missing_cells:
            notes.append("The tests take the missing answers to be missing completely at random.")
        if self.df <= 0:
            notes.append("The model has a parameter for every free cell, so nothing is tested.")
        elif self.sparse:
            notes.append(
                f"The table is sparse ({self._size:,.0f} clusters in {self.cells:,.6g} cells), so "
                "the p-values of G2 and Pearson are unreliable. Where it applies, use the "
                "limited-information M2 (m2, m2_pvalue) and its RMSEA."
            )
        return notes

    def summary(self) -> Report:
        """The tests with their notes."""
        tests, notes = {"G2": (self.g2, self.df), "Pearson": (self.pearson, self.df)}, self.notes
        try:
            tests["M2"] = self.m2, self.m2_df
            notes += self._limited_notes()
        except ValueError as error:
            notes.append(str(error))
        return _report(tests, notes)

    def _limited_notes(self) -> list[str]:
        if not self.m2_df:
            return ["The parameters can reproduce all margins, so M2 tests nothing."]
        notes = [*self._scaling_notes("M2 is", self._limited.scaling), self._rmsea_note()]
        if self._limited.pooled:
            notes.append("M2 sums its margins over subjects with different covariates.")
        if self._limited.error > self._limited.tolerance:
            notes.append(f"Integration error may change M2 by {self._limited.error:.2g}.")
        return notes

    @cached_property
    def _limited(self) -> "LimitedInformation":
        from lvmodels.diagnostics.limited_information import limited_information

        return limited_information(self._observations, self._fit.values, self._rank, self._sandwich)

    @property
    def _rmsea_basis(self) -> tuple[float, int, float]:
        return self.m2, self.m2_df, (self._size - 1) / self._limited.scaling

    @property
    def _size(self) -> float:
        return float(self._patterns.sizes.sum())

    def _strata(self, listed: "PatternList") -> pd.DataFrame:
        """Each cell's stratum, with the covariates and trials that its clusters share."""
        design, patterns = self._observations.design, self._patterns
        if len(patterns.sizes) == 1:
            return pd.DataFrame(index=range(len(listed.kept)))
        spec = design.spec
        named = [*spec.trials.values(), *spec.offset.values(), *spec.exposure.values()]
        names = dict.fromkeys(
            [*self._observations.covariates, *filter(design.frame.__contains__, named)]
        )
        stratum = patterns.strata[design.groupings[0].units]
        by_stratum = design.frame[list(names)].iloc[design.used].groupby(stratum)
        shared = by_stratum.first().loc[:, by_stratum.nunique().max() == 1]
        return (
            shared.rename(index=lambda k: k + 1).iloc[listed.stratum].reset_index(names="stratum")
        )

    def _responses(self, listed: "PatternList") -> pd.DataFrame:
        """Each cell's responses in the user's categories; NaN where its stratum has none."""
        observations, problem = self._observations, listed.problem
        cell = np.full(problem.clusters.size, -1)
        cell[listed.kept] = np.arange(len(listed.kept))
        pieces = []
        for part in observations.parts:
            section = problem.sections[part.number]
            y: Any = section.y.astype(int)
            if categories := observations.design.responses[part.response].categories:
                y = np.array(categories, dtype=object)[y]
            own = {
                "cell": cell[problem.units(section, 0)],
                "item": observations.items(part)[listed.origins[part.number]],
                "y": y,
            }
            pieces.append(pd.DataFrame(own).loc[own["cell"] >= 0])
        long = pd.concat(pieces, ignore_index=True)
        long["repeat"] = long.groupby(["cell", "item"]).cumcount() + 1
        wide = long.pivot(index="cell", columns=["item", "repeat"], values="y").sort_index(axis=1)
        suffix = "[{}]" if observations.repeats_items else ""
        wide.columns = [observations.labels[item] + suffix.format(k) for item, k in wide.columns]
        return wide.infer_objects().reset_index(drop=True)


def _whole(count: float) -> float:
    return int(count) if count < 2**53 else count


class CovarianceFit(_FitTest):
    """Implied against observed means and covariances. See `LatentResults.gof`.

    Attributes
    ----------
    g2 : float
        The chi-square statistic: twice the shortfall in log-likelihood from the saturated model,
        in which each item has its own regression on every covariate and covariances are free.
    df : int
        The saturated model's parameters less the identified ones of this model.
    scaling : float
        The design effect by which ``g2`` has been divided; 1 without a sandwich.
    residuals : DataFrame
        The saturated model's covariances less this model's, divided by the saturated model's SDs.
        Both are conditional on the covariates.
    """

    def __init__(
        self, design: Design, fit: Fit, rank: int, sandwich: Sandwich | None = None
    ) -> None:
        from lvmodels.diagnostics.saturated_normal import GaussianItems

        answers = GaussianItems(design)
        saturated, baseline = answers.saturated(), answers.independent()
        self.df, self._sandwich = saturated.k_params - rank, sandwich
        self._baseline_df = saturated.k_params - baseline.k_params
        self.scaling = baseline_scaling = 1.0
        if sandwich is not None:
            every, count = saturated.summed_effects(sandwich), saturated.k_params
            self.scaling = effect_by_difference(every, sandwich.model_effects, self.df, count)
            baseline_scaling = effect_by_difference(
                every, baseline.summed_effects(sandwich), self._baseline_df, count
            )
        self.g2 = max(0.0, 2 * (saturated.loglike - fit.loglike)) / self.scaling
        # By how much the unscaled statistics exceed their means in a true model.
        self._misfit = self.scaling * (self.g2 - self.df)
        self._baseline_misfit = (
            2 * (saturated.loglike - baseline.loglike) - baseline_scaling * self._baseline_df
        )
        self._size, self._incomplete = float(answers.weight.sum()), not answers.seen.all()

        responses = LatentResponses(Observations(design))
        _, (parts,), ((sd,),) = responses.at(fit.values)
        implied = responses.correlations(parts, together=True)[0] * np.outer(sd, sd)
        unit = np.sqrt(np.diag(saturated.cov))
        self.residuals = pd.DataFrame(
            (saturated.cov - implied) / np.outer(unit, unit), responses.labels, responses.labels
        )

    @property
    def pvalue(self) -> float:
        """Of `g2`; NaN without degrees of freedom."""
        return _upper_tail(self.g2, self.df)

    @property
    def cfi(self) -> float:
        """The comparative fit index, against items unrelated to each other and to covariates."""
        misfit = max(self._misfit, 0)
        return 1 - misfit / max(self._baseline_misfit, misfit) if misfit else 1.0

    @property
    def tli(self) -> float:
        """The Tucker-Lewis index, against the same baseline; NaN without degrees of freedom."""
        if min(self.df, self._baseline_df) <= 0:
            return np.nan
        return 1 - (self._misfit / self.df) / (self._baseline_misfit / self._baseline_df)

    @property
    def srmr(self) -> float:
        """The root mean square of `residuals`, on and below the diagonal."""
        below = self.residuals.to_numpy()[np.tril_indices(len(self.residuals))]
        return float(np.sqrt(np.nanmean(below**2)))

    @property
    def notes(self) -> list[str]:
        """What to bear in mind when reading `pvalue`."""
        if self.df <= 0:
            return [
                "The model has a parameter for every mean and covariance, so nothing is tested."
            ]
        missing = ", and the missing answers to be missing at random" * self._incomplete
        taken = "normal" if self._sandwich is None else "of any distribution"
        scaled = self._scaling_notes("The chi-square is", self.scaling)
        return [*scaled, f"The test takes the items to be {taken}{missing}."]

    def summary(self) -> Report:
        """The test, the indices of fit and the notes."""
        indices = [
            self._rmsea_note(),
            f"CFI {self.cfi:.3f}, TLI {self.tli:.3f}, SRMR {self.srmr:.3f}.",
        ]
        return _report({"Chi-square": (self.g2, self.df)}, indices * (self.df > 0) + self.notes)

    @property
    def _rmsea_basis(self) -> tuple[float, int, float]:
        return self.g2, self.df, self._size / self.scaling
