"""Fitting by Monte Carlo EM."""

from lvmodels.models.core import ModelCore


class MonteCarloMixin(ModelCore):
    pass
