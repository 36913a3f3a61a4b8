"""Fitting by Monte Carlo EM."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lvmodels.api.mcem_results import MCEMResults
from lvmodels.api.model_core import ModelCore
from lvmodels.display.progress import progress_bar
from lvmodels.parallel import threads
from lvmodels.spec.options import check_count, check_jobs, check_rng

if TYPE_CHECKING:
    from lvmodels.estimate.mcem.schedule import Schedule


class MonteCarloMixin(ModelCore):
    def fit_mcem(
        self,
        *,
        iterations: int | None = None,
        draws: int | None = None,
        average_last: int | None = None,
        rng: Any = None,
        start_params: Any = None,
        starts: int | None = None,
        maxiter: int | None = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        disp: bool | None = None,
        rotation: Any = "varimax",
    ) -> MCEMResults:
        r"""Maximise the likelihood by Monte Carlo EM.

        Each iteration draws every cluster's latent variables :math:`u` afresh, by importance
        sampling around their posterior mode, and takes a bounded step up
        :math:`E[\log p(y, u) \mid y]`. The estimate is the average of the last iterates. By default
        the draws grow, and the run stops, by its own Monte Carlo error, within 0.5 of the maximum
        that `fit` finds. The model must have one level of latent variables, all normal.

        Parameters
        ----------
        iterations : int, optional
            Run exactly this many.
        draws : int, optional
            Take exactly this many for each cluster in each iteration, from 4 to 131,072.
        average_last : int, optional
            The iterates to average. By default, the last 15% of the given ``iterations``, or else
            those since the run settled.
        rng : int or numpy.random.Generator, optional
            The same seed gives the same result. Without one, runs differ by about ``mc_se``.
        start_params : array_like, Series or dict, optional
            Starting values on the printed scale. A Series or dict may name only some parameters.
        starts : int, optional
            Runs from different starting points, of which the best is kept. By default there is one,
            or three for two or more exploratory factors in a small sample.
        maxiter : int, default 300
            The most iterations of a run that stops by itself.
        cov_type, cov_kwds, n_jobs, disp, rotation
            As for `fit`.

        Returns
        -------
        MCEMResults

        Warns
        -----
        ConvergenceWarning
            If the estimate seems more than 0.5 below the maximum, or the run did not settle.

        References
        ----------
        Minozzo, M. and Ferrari, C. (2012). Binomial factor analysis with the MCEM algorithm.
        *Electronic Journal of Applied Statistical Analysis*, 5(3), 346-352.

        Examples
        --------
        >>> import lvmodels as lv
        >>> model = lv.FactorModel.from_formula(
        ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(),
        ...     factors=1, family="binomial", freq_weights="count")
        >>> res = model.fit_mcem(rng=1)
        >>> res.converged, abs(res.llf - model.fit().llf) < 0.5
        (True, True)
        >>> len(model.fit_mcem(iterations=50, draws=200, average_last=10, rng=1).trace)
        50
        """
        from lvmodels.estimate.mcem.fitting import maximise_by_mcem
        from lvmodels.estimate.mcem.schedule import Schedule

        schedule = _checked(Schedule(iterations, draws, average_last, maxiter))
        check_count("starts", starts)
        check_jobs(n_jobs)
        reporting = self._reporting(cov_type, cov_kwds, rotation)
        steps = iterations and iterations * (starts or 1)
        with progress_bar(disp, "Monte Carlo EM", steps) as advance, threads(n_jobs):
            fit, run = maximise_by_mcem(
                self._design.problem,
                schedule,
                np.random.default_rng(check_rng(rng)),
                start=None if start_params is None else self._start(start_params),
                starts=starts,
                by_cluster=reporting.covariance.by_cluster,
                progress=lambda llf, count: advance(f"log-likelihood {llf:.1f}, {count:,} draws"),
            )
            return self._finish(fit, reporting, MCEMResults, mcem=run)


def _checked(schedule: "Schedule") -> "Schedule":
    from lvmodels.estimate.mcem.expectation import FEWEST_DRAWS, MOST_DRAWS
    from lvmodels.estimate.mcem.schedule import Schedule

    for name, count in schedule._asdict().items():
        check_count(name, count, least=FEWEST_DRAWS if name == "draws" else 1)
    iterations, draws, average_last, maxiter = counts = [count and int(count) for count in schedule]
    if draws and draws > MOST_DRAWS:
        raise ValueError(
            f"draws={draws} is over the limit of {MOST_DRAWS:,} for each cluster. For less Monte "
            "Carlo error, average more iterations with average_last."
        )
    if iterations and maxiter:
        raise ValueError(
            f"iterations={iterations} fixes the length of the run, so maxiter={maxiter} has no "
            "meaning. Leave one of them out."
        )
    if average_last and average_last > Schedule(*counts).most_iterations:
        raise ValueError(
            f"average_last={average_last} is more than the {schedule.most_iterations} iterations "
            f"of the run. Average fewer, or raise {'iterations' if iterations else 'maxiter'}."
        )
    return Schedule(*counts)
