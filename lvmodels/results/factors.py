"""Loadings and their rotation."""

from lvmodels.results.core import ResultsCore


class FactorMixin(ResultsCore):
    pass
