"""Exploratory factors: their rotation and their number."""

from lvmodels.models.core import ModelCore


class ExploratoryMixin(ModelCore):
    pass
