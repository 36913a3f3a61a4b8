"""Predictions and quantities derived from the estimates."""

from lvmodels.results.core import ResultsCore


class PredictionMixin(ResultsCore):
    pass
