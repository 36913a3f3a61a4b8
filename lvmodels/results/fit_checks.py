"""Goodness of fit, profiles, latent moments and likelihood-ratio tests."""

from lvmodels.results.core import ResultsCore


class FitCheckMixin(ResultsCore):
    pass
