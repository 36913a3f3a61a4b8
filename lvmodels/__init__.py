"""Generalized linear latent and mixed models for statsmodels."""

from lvmodels import datasets
from lvmodels.api.model import LatentModel
from lvmodels.api.model_classes import (
    GLLAMM,
    BinomialFactorModel,
    BinomialNormalModel,
    FactorModel,
    LatentClassModel,
)
from lvmodels.api.results import LatentResults, MCEMResults
from lvmodels.diagnostics.comparison import compare
from lvmodels.diagnostics.equivalence import equivalence
from lvmodels.exceptions import IdentificationWarning
from lvmodels.factor.parallel_analysis import parallel_analysis
from lvmodels.spec.spec import Latent

__version__ = "0.2.0"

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
    "parallel_analysis",
]
