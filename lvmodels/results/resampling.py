"""Simulation, the bootstrap and influence."""

from lvmodels.results.core import ResultsCore


class ResamplingMixin(ResultsCore):
    pass
