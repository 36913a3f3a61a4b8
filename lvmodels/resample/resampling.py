"""Simulation, the bootstrap and influence."""

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.arrays import Floats
from lvmodels.diagnostics.comparison import check_same_data
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.inference.covariance import CovarianceRequest, inverse_information
from lvmodels.parallel import threads
from lvmodels.resample.refitting import RefittingMixin, Runner, seeds
from lvmodels.spec.options import check_choice, check_rng

if TYPE_CHECKING:
    from lvmodels.resample.bootstrap import BootstrapResults, ClusterInfluence
    from lvmodels.resample.null_distribution import BootstrapLRTest

# Starts for each refit of a larger model with classes, whose extra class the data do not need.
_MIXTURE_STARTS = 10


class ResamplingMixin(RefittingMixin):
    def simulate(self, data: Any = None, *, latent: bool = False, rng: Any = None) -> pd.DataFrame:
        """Draw new latent variables, and then responses, at the estimates.

        Parameters
        ----------
        data : DataFrame, optional
            Covariates and groups to use in place of the fitted rows. Every response is drawn.
        latent : bool
            Add the drawn values, in columns such as ``latent[F1]`` and ``latent[class]``.
        rng : int or numpy.random.Generator, optional

        Returns
        -------
        DataFrame
            The data with new responses, which the same ``from_formula`` call can fit. Responses
            that the fit did not use are missing. A row with a frequency becomes that many rows
            with frequency 1, and the clusters that this copies are numbered afresh.

        Examples
        --------
        >>> import lvmodels as lv
        >>> res = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
        ...     family="binomial", freq_weights="count").fit()
        >>> people = res.simulate(latent=True, rng=0)
        >>> len(people), people.columns[-1]
        (263, 'latent[F1]')
        """
        from lvmodels.resample.frames import simulate

        design = self._fitted_design() if data is None else self._design
        return simulate(design, self._fit.values, data, latent, check_rng(rng))

    def bootstrap(
        self,
        nrep: int = 200,
        method: str = "cluster",
        *,
        groups: Any = None,
        starts: int | None = None,
        rng: Any = None,
        n_jobs: int | None = None,
        disp: bool | None = None,
    ) -> "BootstrapResults":
        """Refit the model to resampled clusters, or to data simulated from this fit.

        Each refit starts at the estimates and uses the same integration. Its signs, rotation and
        order of classes are matched to theirs.

        Parameters
        ----------
        nrep : int
            The number of replicates. Intervals need 1,000 or more to be steady.
        method : {"cluster", "parametric"}
            ``"cluster"`` draws top-level clusters with replacement, each with its sampling weight;
            one with a frequency counts as that many. ``"parametric"`` draws as `simulate` does.
        groups : str or array_like, optional
            Larger clusters to resample, such as a survey's primary sampling units.
        starts : int, optional
            Starting points for each refit; those after the first are random.
        rng : int or numpy.random.Generator, optional
        n_jobs : int, optional
            joblib's workers. By default `joblib.parallel_config` decides; without one, a long run
            of small fits uses the cores, up to 8. Results do not depend on it.
        disp : bool, optional
            Whether to show progress, as in ``fit``.

        Returns
        -------
        BootstrapResults

        Warns
        -----
        ConvergenceWarning
            If refits failed, or over 1% left a parameter without a finite estimate.

        Examples
        --------
        >>> import lvmodels as lv
        >>> res = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
        ...     family="binomial", freq_weights="count",
        ...     constraints="loading[F1,y1] = loading[F1,y2] = loading[F1,y3]").fit()
        >>> boot = res.bootstrap(20, rng=0)
        >>> boot.replicates.shape, boot.n_failed
        ((20, 6), 0)
        """
        from lvmodels.resample.bootstrap import BootstrapResults
        from lvmodels.resample.replicates import bootstrap_replicate

        draw, description = self._resampler(method, groups)
        job = partial(bootstrap_replicate, self._refitter(starts), draw)
        found, failures = Runner("Bootstrap", n_jobs, disp).run(job, seeds(nrep, rng))
        table = pd.DataFrame(self._replicate_params(found, nrep), columns=self._param_index)
        table = table.loc[list(found)].rename_axis("replicate")
        results = BootstrapResults(self.params, table, nrep, failures, description)
        for message in results._shortfalls(overlooked=0.01):
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return results

    def bootstrap_lr_test(
        self,
        restricted: "ResamplingMixin",
        nrep: int = 199,
        *,
        starts: int | None = None,
        rng: Any = None,
        n_jobs: int | None = None,
        disp: bool | None = None,
    ) -> "BootstrapLRTest":
        """Test a smaller model against this one, by fitting both to data drawn from the smaller.

        Unlike the chi-squared test, it holds for the number of classes or factors and for a
        variance of zero.

        Parameters
        ----------
        restricted : LatentResults
            A fit of the smaller model to the same responses.
        nrep : int
            The number of replicates. The least possible p-value is ``1 / (nrep + 1)``.
        starts : int, optional
            Starting points for each refit of the larger model: by default 10 if it has classes.
        rng, n_jobs, disp
            As for `bootstrap`.

        Returns
        -------
        BootstrapLRTest

        Examples
        --------
        >>> import lvmodels as lv
        >>> model = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), family="binomial",
        ...     factors={"f": "y1 + y2 + y3"}, freq_weights="count",
        ...     constraints="loading[f,y1] = loading[f,y2] = loading[f,y3] = 1")
        >>> independence = model.constrain("sd[f] = 0").fit()
        >>> model.fit().bootstrap_lr_test(independence, 19, rng=0).pvalue
        0.05
        """
        from lvmodels.core.simulation import Simulator
        from lvmodels.resample.frames import Population
        from lvmodels.resample.null_distribution import BootstrapLRTest, matching_places
        from lvmodels.resample.replicates import NullExperiment

        self._refuse_sampling_weights("A likelihood-ratio test", "wald_test")
        check_same_data({"this fit": self, "restricted": restricted})
        smaller, larger = (Population(one._model._fitted_design()) for one in (restricted, self))
        places = matching_places(smaller, larger)
        if restricted.k_params >= self.k_params:
            raise ValueError(
                f"restricted has {restricted.k_params} free parameters, and this fit "
                f"{self.k_params}. Call the test on the larger model, and pass the smaller."
            )
        if starts is None and larger.problem.structure.mixtures:
            starts = _MIXTURE_STARTS
        simulator = Simulator(smaller.problem, restricted._maximum.values)
        refitters = restricted._refitter(), self._refitter(starts)
        job = NullExperiment(simulator, *refitters, larger.problem, places)
        found, failures = Runner("Bootstrap test", n_jobs, disp).run(job, seeds(nrep, rng))
        replicates = pd.Series(found, dtype=float, name="statistic").rename_axis("replicate")
        statistic, df = 2 * (self.llf - restricted.llf), self.k_params - restricted.k_params
        return BootstrapLRTest(statistic, df, replicates, nrep, failures)

    def get_influence(
        self, method: str = "one-step", *, n_jobs: int | None = None, disp: bool | None = None
    ) -> "ClusterInfluence":
        """How far the estimates would move without each top-level cluster.

        For a cluster with a frequency, it is the influence of one of those that it stands for.

        Parameters
        ----------
        method : {"one-step", "refit"}
            One Newton step from the estimates, which understates the largest changes; or a refit
            without each cluster.
        n_jobs, disp
            For the refits, as in `bootstrap`.

        Returns
        -------
        ClusterInfluence

        Examples
        --------
        >>> import lvmodels as lv
        >>> res = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
        ...     family="binomial", freq_weights="count").fit()
        >>> res.get_influence().summary_frame().columns[-2:].tolist()
        ['dfb_loading[F1,y3]', 'cooks_d']
        """
        from lvmodels.resample.bootstrap import ClusterInfluence
        from lvmodels.resample.replicates import deletion_replicate

        check_choice("method", method, "one-step", "refit")
        design, failures = self._model._fitted_design(), dict[str, int]()
        labels = design.groupings[0].labels
        if method == "refit":
            job = partial(deletion_replicate, self._refitter(), design.problem)
            found, failures = Runner("Refitting", n_jobs, disp).run(job, range(len(labels)))
            changes = self.params.to_numpy() - self._replicate_params(found, len(labels))
        else:
            changes = np.where(self.bse.isna(), np.nan, self._one_step_changes())
        frame = pd.DataFrame(changes, index=labels, columns=self._param_index)
        return ClusterInfluence(frame, failures, self._cov_params)

    def _resampler(self, method: str, groups: Any) -> tuple[Any, str]:
        """The function that draws a replicate's problem from a generator, and what it does."""
        from lvmodels.core.individuals import individuals
        from lvmodels.core.simulation import Simulator
        from lvmodels.resample.replicates import resampled, simulated

        design = self._model._fitted_design()
        check_choice("method", method, "cluster", "parametric")
        if method == "parametric":
            if groups is not None:
                raise ValueError("groups has no meaning with method='parametric'. Leave it out.")
            simulator = Simulator(individuals(design.problem).problem, self._maximum.values)
            return partial(simulated, simulator), "simulated from the fit"
        if groups is None and self.cov_type == "cluster":
            raise ValueError(
                "This fit has cov_type='cluster', so its top-level units are not independent. "
                "Name the clusters to resample with groups=."
            )
        request = ("robust", None) if groups is None else ("cluster", {"groups": groups})
        clusters = CovarianceRequest.check(design, *request)
        description = f"resampled from {clusters.description.partition(' over ')[2]}"
        return partial(resampled, design.problem, clusters.clusters), description

    def _one_step_changes(self) -> Floats:
        fit, problem = self._fit, self._design.problem
        jacobian, scores = np.nan_to_num(fit.jacobian[self._listing.estimated]), fit.cluster_scores
        if scores is None:
            with threads():
                likelihood = Likelihood(problem, self.integration.method, self.integration.points)
                scores = likelihood.at(fit.values, 1, by_cluster=True).cluster_scores @ jacobian
        if (sampling := problem.clusters.sampling) is not None:
            scores = scores * sampling[:, None]
        return scores @ inverse_information(fit.information, self._findings.flat) @ jacobian.T
