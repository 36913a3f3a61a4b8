"""The test of a model for Gaussian items against free means and covariances."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import orth

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Level, Section
from lvmodels.design.design import Design
from lvmodels.diagnostics.chi_square import rmsea, rmsea_interval, rmsea_note, upper_tail
from lvmodels.diagnostics.latent_responses import LatentResponses
from lvmodels.diagnostics.observations import Observations
from lvmodels.display.tables import Report, Table, number
from lvmodels.estimate.fit import Fit

_MOST_ITERATIONS = 5_000
_LOGLIKE_TOLERANCE = 1e-5
# An item whose residual variance is a smaller share than this is a function of the others.
_LEAST_UNIQUENESS = 1e-10
_BLOCK_CELLS = 2_000_000


class Normal(NamedTuple):
    loglike: float
    k_params: int  # those that the data determine
    cov: Floats  # of the items given the covariates; NaN for a pair that nobody answered


class _Block(NamedTuple):
    """Subjects who lack equally many answers."""

    rows: Ints
    patterns: Ints  # (patterns, answers lacking): the items
    pattern: Ints  # of each row


def refusal(design: Design) -> str | None:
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
    weighted: tuple[Level | Section, ...] = (*problem.levels, *problem.sections)
    if any(one.sampling is not None for one in weighted):
        return (
            "The likelihood ratio under sampling_weights has no chi-square distribution. Use "
            "wald_test in a larger model, or fit without the weights."
        )
    return None


class Answers:
    """Subjects by items, less offsets and NaN where missing, with every covariate of the model."""

    def __init__(self, design: Design) -> None:
        problem, count = design.problem, design.problem.clusters.size
        weight = problem.clusters.weight
        order = design.groupings[0].units
        self.weight = np.ones(count) if weight is None else weight[order]
        y, covariates = np.full((count, len(design.responses)), np.nan), design.exog.to_numpy()
        for section, (response, rows) in zip(problem.sections, design.sources, strict=True):
            offset, row = section.predictors[0].offset, section.row
            shift = 0 if offset is None else offset if row is None else offset[row]
            y[np.searchsorted(design.used, rows), response] = section.y - shift
        structural = [covariate.values[order] for covariate in design.covariates]
        x = np.column_stack([covariates, *structural])
        x = x[:, np.ptp(x, axis=0) > 0]
        x = x - x.mean(axis=0)
        x = np.column_stack([np.ones(count), x / x.std(axis=0)])
        self.x = orth(x * np.sqrt(self.weight)[:, None], 1e-9) / np.sqrt(self.weight)[:, None]
        self.seen: Bools = ~np.isnan(y)
        self._counts = self.weight @ self.seen
        y -= self.weight @ np.nan_to_num(y) / self._counts
        self.sd = np.sqrt(self.weight @ np.nan_to_num(y) ** 2 / self._counts)
        self._z = np.nan_to_num(y / self.sd)

    def independent(self) -> Normal:
        """Items that have a mean and a variance each, and no relation to anything."""
        loglike = -self._counts @ (np.log(2 * np.pi * self.sd**2) + 1) / 2
        return Normal(float(loglike), 2 * len(self.sd), np.diag(self.sd**2))

    def saturated(self) -> Normal:
        """The maximum with free regressions and covariances, by EM if answers are missing."""
        total, blocks = self.weight.sum(), self._blocks()
        filled, spread, gains = self._z, np.diag(total - self._counts), [np.inf]
        loglike = -np.inf
        while len(gains) <= _MOST_ITERATIONS:
            fitted = self.x @ ((self.x.T * self.weight) @ filled)
            residual = filled - fitted
            cov = ((residual.T * self.weight) @ residual + spread) / total
            if np.linalg.eigvalsh(cov)[0] < _LEAST_UNIQUENESS:
                break
            residual, spread, reached = self._expect((self._z - fitted) * self.seen, cov, blocks)
            filled, loglike, gains = fitted + residual, reached, [*gains, reached - loglike]
            # EM's gains fall geometrically, so their ratio says how much is still to come.
            rate = gains[-1] / gains[-2] if np.isfinite(gains[-2]) else 1
            if not blocks or gains[-1] <= _LOGLIKE_TOLERANCE * max(1 - rate, 0):
                return self._on_own_scale(loglike, cov)
        raise ValueError(
            f"The saturated model has no maximum to test against: {total:,.0f} subjects are too "
            f"few for the covariances of {len(self.sd)} items, too many answers are missing, or "
            "an item is a linear function of others. Use fewer items, or compare_lr_test."
        )

    def _blocks(self) -> list[_Block]:
        lacking, blocks = (~self.seen).sum(axis=1), []
        for count in np.unique(lacking[lacking > 0]):
            alike = np.flatnonzero(lacking == count)
            for rows in np.array_split(alike, 1 + len(alike) * count**2 // _BLOCK_CELLS):
                items = np.nonzero(~self.seen[rows])[1].reshape(len(rows), count)
                patterns, pattern = np.unique(items, axis=0, return_inverse=True)
                blocks.append(_Block(rows, patterns, pattern.ravel()))
        return blocks

    def _expect(
        self, residual: Floats, cov: Floats, blocks: list[_Block]
    ) -> tuple[Floats, Floats, float]:
        """Residuals with their gaps filled, the summed covariance of those, and the likelihood."""
        precision, size = np.linalg.inv(cov), len(cov)
        pull, spread = residual @ precision, np.zeros(size * size)
        log_det = self.weight.sum() * np.linalg.slogdet(cov)[1]
        for rows, patterns, pattern in blocks:
            cells = patterns[:, :, None] * size + patterns[:, None, :]
            own, weight = precision.ravel()[cells], np.bincount(pattern, self.weight[rows])
            given, gaps = np.linalg.inv(own), (rows[:, None], patterns[pattern])
            residual[gaps] = -np.einsum("rij,rj->ri", given[pattern], pull[gaps])
            spread += np.bincount(cells.ravel(), (given * weight[:, None, None]).ravel(), size**2)
            log_det += weight @ np.linalg.slogdet(own)[1]
        squares = self.weight @ (residual @ precision * residual).sum(axis=1)
        return residual, spread.reshape(size, size), float(-(log_det + squares) / 2)

    def _on_own_scale(self, loglike: float, cov: Floats) -> Normal:
        paired = self.seen.T.astype(float) @ self.seen > 0
        slopes = sum(np.linalg.matrix_rank(self.x[rows], 1e-9) for rows in self.seen.T)
        return Normal(
            loglike - float(self._counts @ np.log(np.sqrt(2 * np.pi) * self.sd)),
            int(slopes + np.tril(paired).sum()),
            np.where(paired, cov * np.outer(self.sd, self.sd), np.nan),
        )


class CovarianceFit:
    """Implied against observed means and covariances. See `LatentResults.gof`.

    Attributes
    ----------
    g2 : float
        The chi-square statistic: twice the shortfall in log-likelihood from the saturated model,
        in which each item has its own regression on every covariate and covariances are free.
    df : int
        The saturated model's parameters less the identified ones of this model.
    residuals : DataFrame
        The saturated model's covariances less this model's, divided by the saturated model's SDs.
        Both are conditional on the covariates.
    """

    def __init__(self, design: Design, fit: Fit, rank: int) -> None:
        if reason := refusal(design):
            raise ValueError(reason)
        answers = Answers(design)
        saturated, baseline = answers.saturated(), answers.independent()
        self.g2 = max(0.0, 2 * (saturated.loglike - fit.loglike))
        self.df = saturated.k_params - rank
        self._baseline_g2 = 2 * (saturated.loglike - baseline.loglike)
        self._baseline_df = saturated.k_params - baseline.k_params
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
        return upper_tail(self.g2, self.df)

    @property
    def rmsea(self) -> float:
        """The root mean square error of approximation."""
        return rmsea(self.g2 - self.df, self.df, self._size)

    def rmsea_conf_int(self, alpha: float = 0.1) -> tuple[float, float]:
        """An interval for `rmsea`; 90% is the custom."""
        return rmsea_interval(self.g2, self.df, self._size, alpha)

    @property
    def cfi(self) -> float:
        """The comparative fit index, against items unrelated to each other and to covariates."""
        misfit = max(self.g2 - self.df, 0)
        return 1 - misfit / max(self._baseline_g2 - self._baseline_df, misfit) if misfit else 1.0

    @property
    def tli(self) -> float:
        """The Tucker-Lewis index, against the same baseline; NaN without degrees of freedom."""
        if min(self.df, self._baseline_df) <= 0:
            return np.nan
        baseline = self._baseline_g2 / self._baseline_df
        return (baseline - self.g2 / self.df) / (baseline - 1)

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
        return [f"The test takes the items to be normal{missing}."]

    def summary(self) -> Report:
        """The test, the indices of fit and the notes."""
        row = ["Chi-square", number(self.g2, 3), str(self.df), number(self.pvalue)]
        indices = [
            rmsea_note(self.rmsea, *self.rmsea_conf_int()),
            f"CFI {self.cfi:.3f}, TLI {self.tli:.3f}, SRMR {self.srmr:.3f}.",
        ]
        table = Table("Goodness of fit", [row], ["statistic", "df", "p-value"])
        return Report([table], indices * (self.df > 0) + self.notes)

    def __repr__(self) -> str:
        return self.summary().as_text()
