"""The results that every fit returns."""

from lvmodels.results.classes import ClassMixin
from lvmodels.results.factors import FactorMixin
from lvmodels.results.fit_checks import FitCheckMixin
from lvmodels.results.hypotheses import HypothesisMixin
from lvmodels.results.identification import IdentificationMixin
from lvmodels.results.predictions import PredictionMixin
from lvmodels.results.resampling import ResamplingMixin
from lvmodels.results.saving import SavingMixin
from lvmodels.results.scores import ScoreMixin
from lvmodels.results.summary import SummaryMixin
from lvmodels.results.variances import VarianceMixin


class LatentResults(
    ResamplingMixin,
    PredictionMixin,
    FitCheckMixin,
    IdentificationMixin,
    ClassMixin,
    FactorMixin,
    ScoreMixin,
    VarianceMixin,
    HypothesisMixin,
    SavingMixin,
    SummaryMixin,
):
    """A maximum-likelihood fit of a latent variable model.

    It has statsmodels' usual members (`params`, `bse`, `conf_int`, `t_test`, `summary` and so on),
    always labelled, and on the scale that the summary prints.
    """
