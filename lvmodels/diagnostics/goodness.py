"""Tests of a model against the saturated one, for categorical and for Gaussian responses."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.core.problem import Level, Problem, Section
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design, covariate_columns
from lvmodels.diagnostics.covariance_fit import CovarianceFit
from lvmodels.diagnostics.design_effects import Sandwich, effect_by_difference, sandwich_of
from lvmodels.diagnostics.fit_indices import FitTest, root_mean_square, tests_report, upper_tail
from lvmodels.diagnostics.identification.verdict import identified_rank
from lvmodels.diagnostics.observations import Observations
from lvmodels.display.tables import Report
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.integrate.integrator import Evaluation
from lvmodels.parallel import threads
from lvmodels.text import label_text

if TYPE_CHECKING:
    from lvmodels.diagnostics.limited_information import LimitedInformation
    from lvmodels.diagnostics.pair_fit import PairFit
    from lvmodels.diagnostics.patterns import PatternList, Patterns

# With fewer clusters for each cell, the chi-square distribution is a poor guide to G2.
_LEAST_MEAN_COUNT = 5


@cached
def gof(estimate: Estimate) -> "GoodnessOfFit | CovarianceFit":
    """Test the model against the saturated one.

    For categorical responses that gives each pattern its own probability. A pattern is a
    top-level cluster's responses, counted within strata of equal covariates, trials and
    answered items. For Gaussian items in wide data it has free regressions and covariances,
    in each group and at each level.

    Under a sandwich covariance, as with sampling weights, each statistic is divided by its mean
    design effect: Yuan and Bentler's for Gaussian items, and Rao and Scott's for patterns.

    Returns
    -------
    GoodnessOfFit
        ``g2``, ``pearson``, ``df``, ``pvalue`` and the ``table`` of observed and expected
        counts; for ``sparse`` tables, the limited-information ``m2`` with ``m2_df``,
        ``m2_pvalue``, ``rmsea``, ``cfi``, ``tli``, ``srmr`` and ``residuals``. Printing it
        shows the tests.
    CovarianceFit
        For Gaussian items: the chi-square ``g2``, ``df``, ``pvalue``, ``rmsea``, ``cfi``,
        ``tli``, ``srmr`` and ``residuals``.

    Raises
    ------
    ValueError
        For count and gamma responses, Gaussian ones in long data, and Gaussian items among others.

    Examples
    --------
    >>> import lvmodels as lv
    >>> fit = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", freq_weights="count").fit().gof()
    >>> fit.df, fit.m2_df, fit.table.shape
    (7, 2, (16, 7))
    """
    design, fit = estimate.source.with_rows(), estimate.ml
    sandwich = sandwich_of(estimate, "An unscaled test of fit")
    for name in {response.column for response in design.responses} & {*covariate_columns(design)}:
        raise ValueError(
            f"The item {name!r} is also part of a covariate, so a saturated model would regress it "
            "on itself. Use compare_lr_test against a larger model."
        )
    if all(response.family.normal for response in design.responses):
        if reason := _why_no_covariances(design):
            raise ValueError(reason)
        estimate.refuse_priors("The chi-square test")
        return CovarianceFit(estimate.unrotated, identified_rank(estimate), sandwich)
    if sandwich:
        # The statistics are those of a table of weighted counts that add up to the sample's size.
        top, *inner = design.problem.levels
        top = replace(top, frequency=sandwich.top.weight, sampling=None)
        design = replace(design, problem=replace(design.problem, levels=(top, *inner)))
        fit = replace(fit, loglike=fit.loglike / sandwich.weight_scale)
    if reason := why_no_patterns(design.problem):
        raise ValueError(reason)
    return GoodnessOfFit(design, fit, identified_rank(estimate), sandwich)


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
    if not problem.nested:
        return (
            "Patterns are counted over clusters of nested groups, and these groups are crossed. "
            "Use compare_lr_test against a larger model, or inspect the residuals."
        )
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
    if not design.spec.wide or len(problem.levels) > 2:
        return (
            "The test of Gaussian responses needs a FactorModel, with a row for each subject and "
            f"at most one level of clusters. {instead}"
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


class GoodnessOfFit(FitTest):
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
        """The p-value of `g2`, unreliable if `sparse`; NaN under priors or with no `df`."""
        has_priors = self._observations.problem.structure.priors is not None
        return np.nan if has_priors else upper_tail(self.g2, self.df)

    @property
    def pearson_pvalue(self) -> float:
        """The p-value of `pearson`."""
        return upper_tail(self.pearson, self.df)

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
        return upper_tail(self.m2, self.m2_df)

    @cached_property
    def residuals(self) -> pd.DataFrame:
        """Observed less implied correlations of the items' codes, among those who answered both.

        An unordered item has an indicator for each category after the first. With groups, the
        index has an outer level.
        """
        observations = self._observations
        responses = {
            item: observations.design.responses[part.response]
            for part in observations.parts
            for item in np.unique(observations.items(part))
        }

        def label(item: int, score: int) -> str:
            response = responses[item]
            if response.family.support is not Support.UNORDERED:
                return observations.labels[item]
            return f"{observations.labels[item]}[{label_text(response.categories[1 + score])}]"

        keys = np.unique(np.concatenate([pairs.keys for pairs in self._pairs]), axis=0)
        tables, every = [], [label(*key) for key in keys]
        for pairs in self._pairs:
            labels = [label(*key) for key in pairs.keys]
            tables.append(pd.DataFrame(pairs.residuals, labels, labels, copy=True))
        if (by := (parsed := observations.design.recipe.parsed).by) is None:
            return tables[0]
        tables = [table.reindex(index=every, columns=every) for table in tables]
        return pd.concat(tables, keys=parsed.factors[by].levels, names=[parsed.spec.by])

    @property
    def srmr(self) -> float:
        """The root mean square of `residuals` below the diagonal; over groups, its mean by size."""
        below = [one.residuals[np.tril_indices(len(one.keys), -1)] for one in self._pairs]
        each, sizes = np.array([*map(root_mean_square, below)]), [one.size for one in self._pairs]
        paired = ~np.isnan(each)  # a group may have been given one item only
        return (
            float(np.average(each[paired], weights=np.compress(paired, sizes)))
            if paired.any()
            else np.nan
        )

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
        """The tests with their notes; M2 comes first if the table is `sparse`."""
        tests, notes = {"G2": (self.g2, self.df), "Pearson": (self.pearson, self.df)}, self.notes
        try:
            limited, its_notes = {"M2": (self.m2, self.m2_df)}, self._limited_notes()
        except ValueError as error:
            return tests_report(tests, [*notes, str(error)])
        if self.sparse and self.m2_df:
            return tests_report(limited | tests, its_notes + notes)
        return tests_report(tests | limited, notes + its_notes)

    def _limited_notes(self) -> list[str]:
        if not self.m2_df:
            return ["The parameters can reproduce all margins, so M2 tests nothing."]
        notes = [*self._scaling_notes("M2 is", self._limited.scaling), *self._index_notes()]
        if self._limited.pooled:
            notes.append("M2 sums its margins over subjects with different covariates.")
        if self._limited.error > self._limited.tolerance:
            notes.append(f"Integration error may change M2 by {self._limited.error:.2g}.")
        return notes

    @cached_property
    def _limited(self) -> "LimitedInformation":
        from lvmodels.diagnostics.limited_information import limited_information

        return limited_information(self._observations, self._fit.values, self._rank, self._sandwich)

    @cached_property
    def _pairs(self) -> list["PairFit"]:
        """Of each group."""
        from lvmodels.diagnostics.pair_fit import pair_fit

        weight = unit_weights(self._observations.problem, 0)
        blocks = self._limited.pairs
        return [
            pair_fit([block for block in blocks if block.group == group], weight, self._sandwich)
            for group in sorted({block.group for block in blocks})
        ]

    @property
    def _misfits(self) -> tuple[tuple[float, int], tuple[float, int]]:
        misfit = self._limited.scaling * (self.m2 - self.m2_df)
        baseline = sum(pairs.baseline - pairs.baseline_mean for pairs in self._pairs)
        return (misfit, self.m2_df), (baseline, sum(pairs.baseline_df for pairs in self._pairs))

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
