"""Saving."""

from lvmodels.results.core import ResultsCore


class SavingMixin(ResultsCore):
    pass
