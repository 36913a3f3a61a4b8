"""Generalized linear latent and mixed models for statsmodels."""

from lvmodels import datasets
from lvmodels.exceptions import IdentificationWarning
from lvmodels.models.base import LatentModel
from lvmodels.models.binomial_normal import BinomialNormalModel
from lvmodels.models.factor import BinomialFactorModel, FactorModel
from lvmodels.models.gllamm import GLLAMM
from lvmodels.models.latent_class import LatentClassModel
from lvmodels.results.comparison import compare
from lvmodels.results.equivalence import equivalence
from lvmodels.results.monte_carlo import MCEMResults
from lvmodels.results.results import LatentResults
from lvmodels.spec.latent import Latent

__version__ = "0.1.0"

__all__ = [
    "GLLAMM",
    "BinomialFactorModel",
    "BinomialNormalModel",
    "FactorModel",
    "IdentificationWarning",
    "Latent",
    "LatentClassModel",
    "LatentModel",
    "LatentResults",
    "MCEMResults",
    "compare",
    "datasets",
    "equivalence",
]
