"""Goodness of fit, profiles, latent moments and likelihood-ratio tests."""

import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc
from statsmodels.tools.sm_exceptions import InvalidTestWarning

from lvmodels.core.structure import Kind
from lvmodels.data.dataset import as_frame
from lvmodels.design.design import Design
from lvmodels.diagnostics.comparison import check_same_data
from lvmodels.diagnostics.identification.verdict import IdentificationMixin
from lvmodels.estimate.accuracy import promised
from lvmodels.spec.options import check_jobs
from lvmodels.text import suggestion

if TYPE_CHECKING:
    from lvmodels.diagnostics.covariance_fit import CovarianceFit
    from lvmodels.diagnostics.goodness import GoodnessOfFit
    from lvmodels.inference.profile import Profile

_MOST_CORRELATIONS = 25_000_000
_BOOTSTRAP = "bootstrap_lr_test gives a valid p-value"


class LatentMoments(NamedTuple):
    """The normalised latent responses. See `LatentResults.latent_moments`."""

    thresholds: pd.Series | pd.DataFrame
    corr: pd.DataFrame


class FitCheckMixin(IdentificationMixin):
    def gof(self) -> "GoodnessOfFit | CovarianceFit":
        """Test the model against the saturated one.

        For categorical responses that gives each pattern its own probability. A pattern is a
        top-level cluster's responses, counted within strata of equal covariates, trials and
        answered items. For Gaussian items in wide data it has free regressions and covariances.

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
            For count, gamma and multilevel Gaussian responses, for Gaussian items among others,
            and under sampling weights.

        Examples
        --------
        >>> import lvmodels as lv
        >>> fit = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), factors=1,
        ...     family="binomial", freq_weights="count").fit().gof()
        >>> fit.df, fit.m2_df, fit.table.shape
        (7, 2, (16, 7))
        """
        return self._goodness

    def latent_moments(self, exog: Any = None) -> LatentMoments:
        r"""The thresholds and correlations of the latent responses.

        A response is 1 when :math:`y^* = \text{predictor} + \text{error}` is above zero. The
        error's variance is 1 for probit and :math:`\pi^2/3` for logit. The threshold is
        :math:`\tau = E(y^*) / \text{SD}(y^*)`, so that under probit :math:`P(y = 1) = \Phi(\tau)`.
        An ordinal response has :math:`(E(y^*) - \text{cut}) / \text{SD}(y^*)` for each cut, which
        gives :math:`P(y > k)`. A Gaussian response is its own latent response.

        Parameters
        ----------
        exog : DataFrame or dict, optional
            Covariates; by default each item's average. In wide data a row is a subject. In long
            data a row is a response, and the rows are of one cluster unless grouping columns say
            otherwise.

        Returns
        -------
        LatentMoments
            ``thresholds`` (a Series) and ``corr`` (items by items). For several subjects,
            ``thresholds`` has a row for each, and ``corr`` a block for each.

        Examples
        --------
        >>> import lvmodels as lv
        >>> moments = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), factors=1,
        ...     family="binomial", link="probit", freq_weights="count").fit().latent_moments()
        >>> print(f"{moments.thresholds['y1']:.2f}")
        -0.91
        """
        from lvmodels.diagnostics.latent_responses import LatentResponses
        from lvmodels.diagnostics.observations import Observations

        design, groups, together = self._model._design, None, False
        if exog is None:
            design = self._model._fitted_design()
        else:
            exog = as_frame(exog)
            columns = {name for grouping in design.groupings for name in grouping.columns}
            together = design.spec.wide or not columns <= {*exog.columns}
            design = design.for_data(exog, responses=False, groups=not together)
            _check_exog(design)
            groups = np.arange(len(design.index)) if design.spec.wide else None
        by_row = exog is not None and not design.spec.wide
        responses = LatentResponses(Observations(design), groups, by_row)
        (thresholds,), (parts,), _ = responses.at(self._maximum.values)
        corr = responses.correlations(parts, together)
        labels, names = responses.labels, responses.threshold_labels
        if len(thresholds) == 1:
            return LatentMoments(
                pd.Series(thresholds[0], names), pd.DataFrame(corr[0], labels, labels)
            )
        blocks = pd.MultiIndex.from_product([design.index.to_flat_index(), labels])
        return LatentMoments(
            pd.DataFrame(thresholds, design.index, names),
            pd.DataFrame(np.concatenate(corr), blocks, labels),
        )

    def profile(
        self, name: str, values: Any = None, *, n_jobs: int | None = None, disp: bool | None = None
    ) -> "Profile":
        """Maximise the likelihood again at each of some values of one parameter.

        Parameters
        ----------
        name : str
            One of ``params``. Parameters that are tied to it move with it.
        values : list of float, optional
            By default they span the 99% likelihood interval, as far as the data limit it.
        n_jobs : int, optional
            Workers, through joblib; by default as `joblib.parallel_config` says. Results do not
            depend on it.
        disp : bool, optional
            Whether to show progress.

        Returns
        -------
        Profile
            With ``table``, ``conf_int()`` and ``plot()``.

        Warns
        -----
        ConvergenceWarning
            If the fit failed at one of ``values``, or beat the maximum.

        Examples
        --------
        >>> import lvmodels as lv
        >>> results = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), family="binomial",
        ...     factors={"frailty": "y1 + y2 + y3 + y4"}, identify="first", freq_weights="count",
        ...     constraints="loading[frailty,y2] = 1, loading[frailty,y3] = 1").fit()
        >>> results.profile("sd[frailty]").conf_int().round(1).tolist()
        [0.9, 1.8]
        """
        from lvmodels.inference.profile import Profile, Profiler

        check_jobs(n_jobs)
        self._refuse_sampling_weights("A profile", "conf_int, which uses robust standard errors")
        design, fit = self._model._fitted_design(), self._maximum
        names = self._listing.param_names
        if name not in names:
            fixed = name in self._listing.names
            advice = "It is fixed." if fixed else suggestion(str(name), names, "parameters")
            raise ValueError(f"name={name!r} is not one of the estimated parameters. {advice}")
        structure, number = design.problem.structure, self._listing.names.index(name)
        turning = self._listing.of_kind(Kind.LOADING, Kind.PATH, Kind.CORR)[number]
        if design.spec.exploratory > 1 and turning:
            raise ValueError(
                f"{name} depends on the rotation, which the likelihood does not see. Profile it in "
                "a confirmatory model, with factors={...}."
            )
        error, slope = float(self.bse[name]), np.zeros(len(structure.names))
        if np.isfinite(error):
            covariance = np.nan_to_num(fit.jacobian @ self._covariance @ fit.jacobian[number])
            slope = covariance / covariance[number]
        profiler = Profiler(design.problem, fit, number, error, slope)
        if values is not None:
            values = _checked_values(
                values, name, profiler.range, structure.parameters[number].kind
            )
        return Profile(profiler, values, n_jobs, disp)

    def compare_lr_test(self, restricted: "FitCheckMixin") -> tuple[float, float, int]:
        r"""The likelihood-ratio test of a model that is nested in this one.

        If the restriction sets a variance to zero, with or without its correlations, or a
        correlation to 1, the statistic is referred to the chi-bar-square distribution
        :math:`(\chi^2_{df-1} + \chi^2_{df}) / 2` (Stram and Lee 1994). With several such
        parameters, that p-value is an upper bound.

        Parameters
        ----------
        restricted : LatentResults

        Returns
        -------
        lr_stat, p_value, df_diff
            As in statsmodels. Only identified parameters count in ``df_diff``.

        Raises
        ------
        ValueError
            Under sampling weights, for fits to different data, and for models that are plainly
            not nested.

        Warns
        -----
        InvalidTestWarning
            For a number of classes or mass points, where ``p_value`` is NaN; for a number of
            factors, where it tends to be too small; and if a fit did not converge.

        Examples
        --------
        >>> import lvmodels as lv
        >>> model = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), family="binomial",
        ...     factors={"f": "y1 + y2 + y3 + y4"}, freq_weights="count")
        >>> equal = model.constrain("loading[f,y1] = loading[f,y2] = loading[f,y3]")
        >>> statistic, pvalue, df = model.fit().compare_lr_test(equal.fit())
        >>> df, pvalue > 0.05
        (2, True)
        """
        from lvmodels.diagnostics.comparison import Null, plainly_not_nested, position

        check_same_data({"this model": self, "restricted": restricted})
        for results in self, restricted:
            results._refuse_sampling_weights("A likelihood-ratio test", "wald_test")
        statistic, df = 2 * (self.llf - restricted.llf), self._rank - restricted._rank
        designs = self._model._design, restricted._model._design
        advice = "Call compare_lr_test on the larger of two nested models, or use lv.compare."
        if df <= 0:
            raise ValueError(
                f"restricted has {restricted._rank} identified parameters and this model has "
                f"{self._rank}, so it is not nested in this one. {advice}"
            )
        if extra := plainly_not_nested(*designs, restricted._maximum.values):
            raise ValueError(f"restricted is not nested in this model, as it has {extra}. {advice}")
        accuracy = sum(
            promised(r.llf, r.integration.dimensions).loglike for r in (self, restricted)
        )
        if statistic < -2 * accuracy:
            raise ValueError(
                f"restricted has the higher log-likelihood, by {-statistic / 2:.4g}. Either it is "
                "not nested in this model, or this fit is not at its maximum: try more starts, "
                "and the same integration for both."
            )
        null = position(*designs)
        at_edge = null is Null.ON_BOUNDARY and df == 1 and self.on_boundary
        statistic = 0.0 if at_edge and statistic < 2 * accuracy else max(statistic, 0.0)
        pvalue = float(chdtrc(df, statistic))
        if null is Null.ON_BOUNDARY:
            pvalue = (pvalue + float(chdtrc(df - 1, statistic) if df > 1 else statistic == 0)) / 2
        doubts = {
            "A fit did not converge, so the test is unreliable.": not (
                self.converged and restricted.converged
            ),
            "The statistic for a number of classes or mass points is not chi-square, so the "
            f"p-value is NaN. {_BOOTSTRAP}; lv.compare gives BIC.": null is Null.FEWER_CLASSES,
            "The statistic for a number of factors is only roughly chi-square, and the p-value "
            f"tends to be too small. {_BOOTSTRAP}.": null is Null.FEWER_FACTORS,
        }
        for message in filter(doubts.get, doubts):
            warnings.warn(message, InvalidTestWarning, stacklevel=2)
        return statistic, np.nan if null is Null.FEWER_CLASSES else pvalue, df

    @cached_property
    def _goodness(self) -> "GoodnessOfFit | CovarianceFit":
        from lvmodels.diagnostics.covariance_fit import CovarianceFit
        from lvmodels.diagnostics.goodness import GoodnessOfFit

        design = self._model._fitted_design()
        gaussian = all(response.family == "gaussian" for response in design.responses)
        return (CovarianceFit if gaussian else GoodnessOfFit)(design, self._maximum, self._rank)

    @cached_property
    def _rank(self) -> int:
        """The free parameters, less those that no sample could determine."""
        if self._findings.warnings and self._verdict.status == "underidentified":
            return self._verdict.rank
        return self.k_params


def _check_exog(design: Design) -> None:
    for reason, rows in design.dropped.items():
        raise ValueError(
            f"Row {design.index[rows[0]]!r} of exog has a {reason}. Fill it in or drop it."
        )
    count = len(design.index)
    size = count * len(design.responses) ** 2 if design.spec.wide else count**2
    if size > _MOST_CORRELATIONS:
        raise ValueError(
            f"The {count:,} rows of exog give {size:,} correlations; the limit is "
            f"{_MOST_CORRELATIONS:,}. Pass the few rows that are of interest."
        )


def _checked_values(values: Any, name: str, ends: tuple[float, float], kind: Kind) -> list[float]:
    try:
        numbers = np.array(values, dtype=float, ndmin=1)
    except (TypeError, ValueError):
        numbers = np.zeros(0)
    if numbers.ndim > 1 or not len(numbers):
        raise ValueError(f"values={values!r} must be a list of numbers for {name}, or None.")
    inside = np.isfinite(numbers) & (numbers >= ends[0]) & (numbers <= ends[1])
    for value in numbers[~inside | ((numbers == 0) & (kind is Kind.DISPERSION))]:
        raise ValueError(
            f"values holds {value:g}, but {name} lies between {ends[0]:g} and {ends[1]:g}. Values "
            "are on the scale that the summary prints."
        )
    return numbers.tolist()
