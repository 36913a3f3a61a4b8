"""What the tests against a saturated model share: indices of fit, and the report."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import chdtrc, chndtr, chndtrinc

from lvmodels.arrays import Floats
from lvmodels.diagnostics.design_effects import Sandwich
from lvmodels.display.tables import Report, Table, number
from lvmodels.inference.wald import critical_value


class FitTest(ABC):
    """What the two kinds of test share: the indices of fit and the report."""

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

    @property
    def cfi(self) -> float:
        """The comparative fit index, against items unrelated to each other."""
        (misfit, _), (baseline, _) = self._misfits
        return 1 - misfit / max(baseline, misfit) if misfit > 0 else 1.0

    @property
    def tli(self) -> float:
        """The Tucker-Lewis index, from `m2` for categorical responses; NaN if nothing is tested."""
        (misfit, df), (baseline, baseline_df) = self._misfits
        return 1 - (misfit / df) / (baseline / baseline_df) if min(df, baseline_df) > 0 else np.nan

    @property
    @abstractmethod
    def srmr(self) -> float: ...

    @property
    @abstractmethod
    def _misfits(self) -> tuple[tuple[float, int], tuple[float, int]]:
        """For the model and for unrelated items: by how much the unscaled statistic exceeds its
        mean in a true model, and its degrees of freedom."""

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

    def _index_notes(self) -> list[str]:
        low, high = self.rmsea_conf_int()
        return [
            f"RMSEA {self.rmsea:.3f} (90% interval {low:.3f} to {high:.3f}).",
            f"CFI {self.cfi:.3f}, TLI {self.tli:.3f}, SRMR {self.srmr:.3f}.",
        ]


def root_mean_square(figures: Floats) -> float:
    known = figures[~np.isnan(figures)]
    return float(np.sqrt(np.mean(known**2))) if len(known) else np.nan


def upper_tail(statistic: float, df: float) -> float:
    return float(chdtrc(float(df), statistic)) if df > 0 else np.nan


def tests_report(tests: dict[str, tuple[float, float]], notes: list[str]) -> Report:
    rows = [
        [name, number(round(statistic, 3), 3), f"{df:.6g}", number(upper_tail(statistic, df))]
        for name, (statistic, df) in tests.items()
    ]
    return Report([Table("Goodness of fit", rows, ["statistic", "df", "p-value"])], notes)
