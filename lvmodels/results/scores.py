"""Latent scores."""

from lvmodels.results.core import ResultsCore


class ScoreMixin(ResultsCore):
    pass
