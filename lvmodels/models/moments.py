"""Matching another model's latent moments."""

from lvmodels.models.core import ModelCore


class MomentMixin(ModelCore):
    pass
