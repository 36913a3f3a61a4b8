"""The results that every fit returns."""

from typing import Any

from lvmodels.api.delegation import attribute, method
from lvmodels.api.saving import SavingMixin
from lvmodels.diagnostics.fit_checks import FitCheckMixin
from lvmodels.diagnostics.identification.verdict import IdentificationMixin
from lvmodels.factor import item_response, rotated
from lvmodels.factor import loadings as factors
from lvmodels.factor import plots as factor_plots
from lvmodels.factor.items import kept_items
from lvmodels.inference.derived import VarianceMixin
from lvmodels.inference.estimate import Overview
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

    loadings = attribute(factors.loadings)
    std_loadings = attribute(factors.std_loadings)
    std_loadings_se = attribute(factors.std_loadings_se)
    unique_variances = attribute(factors.unique_variances)
    communalities = attribute(factors.communalities)
    factor_corr = attribute(factors.factor_corr)
    irt_params = method(item_response.irt_params)
    plot_loadings = method(factor_plots.plot_loadings)
    plot_items = method(factor_plots.plot_items)
    plot_information = method(factor_plots.plot_information)
    rotate = method(rotated.rotate)
    rotation_matrix = attribute(rotated.rotation_matrix)

    def _describe(self, overview: Overview) -> None:
        share = factors.factor_overview(self._estimate)
        overview.facts |= share.facts
        overview.tables += share.tables
        overview.notes += share.notes
        super()._describe(overview)

    def _lasting_extras(self) -> dict[str, Any]:
        return super()._lasting_extras() | {"items": kept_items(self._estimate)}
