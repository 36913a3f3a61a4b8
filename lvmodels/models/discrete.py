"""Nonparametric maximum likelihood."""

from lvmodels.models.core import ModelCore


class DiscreteMixin(ModelCore):
    pass
