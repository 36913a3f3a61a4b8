"""Generalized linear latent and mixed models for statsmodels."""

from lvmodels import datasets
from lvmodels.exceptions import IdentificationWarning
from lvmodels.models.base import LatentModel
from lvmodels.results.monte_carlo import MCEMResults
from lvmodels.results.results import LatentResults
from lvmodels.spec.latent import Latent

__all__ = [
    "IdentificationWarning",
    "Latent",
    "LatentModel",
    "LatentResults",
    "MCEMResults",
    "datasets",
]
