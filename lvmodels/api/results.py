"""The results that every fit returns."""

from lvmodels.api.saving import SavingMixin
from lvmodels.diagnostics.fit_checks import FitCheckMixin
from lvmodels.diagnostics.identification.verdict import IdentificationMixin
from lvmodels.factor.loadings import FactorMixin
from lvmodels.inference.derived import VarianceMixin
from lvmodels.inference.hypotheses import HypothesisMixin
from lvmodels.predict.classes import ClassMixin
from lvmodels.predict.predictions import PredictionMixin
from lvmodels.predict.scores import ScoreMixin
from lvmodels.report.summary import SummaryMixin
from lvmodels.resample.resampling import ResamplingMixin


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
