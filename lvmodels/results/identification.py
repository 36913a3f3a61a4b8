"""Identification at the estimates."""

from lvmodels.results.core import ResultsCore


class IdentificationMixin(ResultsCore):
    pass
