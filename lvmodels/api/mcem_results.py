"""The results of Monte Carlo EM."""

from lvmodels.api.delegation import attribute, method
from lvmodels.api.results import LatentResults
from lvmodels.report import trace as traces


class MCEMResults(LatentResults):
    """A maximum-likelihood fit by Monte Carlo EM.

    It has every member of `LatentResults`, and also the path of the run and its Monte Carlo error.
    Standard errors come from Louis' formula for the observed information, and `llf` is the marginal
    log-likelihood at the estimate.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(),
    ...     factors=1, family="binomial", freq_weights="count").fit_mcem(rng=1)
    >>> list(res.trace.columns[-3:])
    ['loading[F1,att2]', 'llf', 'draws']
    >>> bool((res.mc_se < 0.2 * res.bse).all())
    True
    """

    trace = attribute(traces.trace)
    mc_se = attribute(traces.mc_se)
    plot_trace = method(traces.plot_trace)
