"""Running a fit's replicates, and putting what they return on the printed scale."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.arrays import Bools, Floats
from lvmodels.core.structure import Kind
from lvmodels.display.progress import progress_bar
from lvmodels.factor.rotated import RotationMixin
from lvmodels.parallel import map_many_jobs
from lvmodels.spec.options import check_count, check_jobs, check_rng

if TYPE_CHECKING:
    from lvmodels.resample.replicates import Refitter, Replicate

Outcome = TypeVar("Outcome")

MOST_REPLICATES = 1_000_000


def seeds(nrep: Any, rng: Any) -> list[Any]:
    """A seed for each replicate, which depends only on ``rng`` and the replicate's number."""
    from lvmodels.core.simulation import fresh_seed

    check_count("nrep", nrep or 0, least=2)
    if nrep > MOST_REPLICATES:
        raise ValueError(f"nrep={nrep:,} is past the limit of {MOST_REPLICATES:,}. Use fewer.")
    entropy = fresh_seed(check_rng(rng))
    return [(*entropy, number) for number in range(nrep)]


@dataclass(frozen=True)
class Runner:
    title: str
    n_jobs: int | None
    disp: bool | None

    def run(
        self,
        job: Callable[[Any], Outcome | str],
        items: Sequence[Any],
    ) -> tuple[dict[int, Outcome], dict[str, int]]:
        """The outcomes by number, and how many jobs failed for each reason."""
        check_jobs(self.n_jobs)
        failures = Counter[str]()
        with progress_bar(self.disp, self.title, len(items)) as advance:

            def done(outcome: Outcome | str) -> None:
                if isinstance(outcome, str):
                    failures[outcome] += 1
                advance(f"{failures.total()} failed")

            outcomes = map_many_jobs(job, items, self.n_jobs, done)
        if failures:
            warnings.warn(failure_text(failures, len(items)), ConvergenceWarning, stacklevel=3)
        kept = {number: one for number, one in enumerate(outcomes) if not isinstance(one, str)}
        return kept, dict(failures.most_common())


def failure_text(failures: dict[str, int], total: int) -> str:
    reasons = "; ".join(f"{count:,} because {why.rstrip('.')}" for why, count in failures.items())
    return f"{sum(failures.values()):,} of {total:,} refits failed and are left out: {reasons}."


class RefittingMixin(RotationMixin):
    def _refitter(self, starts: int | None = 1) -> "Refitter":
        from lvmodels.resample.replicates import Refitter

        check_count("starts", starts)
        if not self.converged:
            raise ValueError(
                "This fit did not converge, so replicates have no estimate to be compared with. "
                "Refit with a larger maxiter, other start_params or a simpler model."
            )
        maximum, structure = self._maximum, self._model._design.problem.structure
        # At an edge or far out the likelihood is flat, and would hold a refit where it began.
        stuck = np.zeros(len(maximum.values), dtype=bool)
        stuck[[*maximum.boundary, *self._findings.undetermined]] = True
        correlations = structure.of_kind(Kind.CORR)
        stuck |= correlations & (stuck & correlations).any()
        return Refitter(maximum, np.where(stuck, np.nan, maximum.values), starts or 1)

    def _replicate_params(self, replicates: "dict[int, Replicate]", count: int) -> Floats:
        """(count, params): NaN for what is not determined, and infinite for what ran off."""
        shape = (count, len(self._listing.names))
        table, runaway = np.full(shape, np.nan), np.zeros(shape, dtype=bool)
        for number, replicate in replicates.items():
            table[number] = self._rotated_alike(replicate.values)
            table[number, np.flatnonzero(replicate.undetermined)] = np.nan
            runaway[number, np.flatnonzero(replicate.runaway)] = True
        table, runaway = table[:, self._listing.estimated], runaway[:, self._listing.estimated]
        change = table - np.where(self.bse.isna(), 0, self.params)
        table = np.where(runaway, np.copysign(np.inf, change), table)
        return np.where(self._unidentified, np.nan, table)

    @property
    def _unidentified(self) -> Bools:
        """The params whose replicates would only echo their starts. Those at an edge can move."""
        return self.bse.isna().to_numpy() & ~self._param_index.isin(self.on_boundary)
