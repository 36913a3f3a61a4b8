"""Response distributions, one per file."""

from lvmodels.families.base import Derivatives, Family
from lvmodels.families.binomial import Binomial
from lvmodels.families.choice import Choice
from lvmodels.families.gamma import Gamma
from lvmodels.families.gaussian import Gaussian
from lvmodels.families.membership import Membership
from lvmodels.families.multinomial import Multinomial
from lvmodels.families.negative_binomial import NegativeBinomial
from lvmodels.families.ordinal import Ordinal
from lvmodels.families.poisson import Poisson

__all__ = [
    "Binomial",
    "Choice",
    "Derivatives",
    "Family",
    "Gamma",
    "Gaussian",
    "Membership",
    "Multinomial",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
]
