"""Response distributions. A new one is a subclass of `Family` that is passed to `register`."""

from lvmodels.families.base import Family, GeneralizedLinear
from lvmodels.families.binomial import Binomial
from lvmodels.families.calculus import Derivatives
from lvmodels.families.categorical import Choice, Membership, Multinomial
from lvmodels.families.censored import Censored
from lvmodels.families.counts import NegativeBinomial, Poisson
from lvmodels.families.declarations import Range, Role, Support
from lvmodels.families.gamma import Gamma
from lvmodels.families.gaussian import Gaussian
from lvmodels.families.guessing import Guessing
from lvmodels.families.ordinal import Ordinal
from lvmodels.families.partial_credit import PartialCredit
from lvmodels.families.proportions import Beta, BetaBinomial
from lvmodels.families.ranking import RankOrdered
from lvmodels.families.registry import (
    family_class,
    family_named,
    register,
    registered,
    unregister,
    wrappers,
)
from lvmodels.families.truncated import Truncated
from lvmodels.families.wrapper import Wrapper
from lvmodels.families.zeros import Hurdle, Inflated

register(Gaussian)
register(Binomial)
register(Poisson)
register(NegativeBinomial)
register(Gamma)
register(Beta)
register(BetaBinomial)
register(Ordinal)
register(PartialCredit)
register(Multinomial)
register(Choice)
register(RankOrdered)
register(Inflated)
register(Hurdle)
register(Truncated)
register(Censored)
register(Guessing)

__all__ = [
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Choice",
    "Derivatives",
    "Family",
    "Gamma",
    "Gaussian",
    "GeneralizedLinear",
    "Membership",
    "Multinomial",
    "NegativeBinomial",
    "Ordinal",
    "PartialCredit",
    "Poisson",
    "Range",
    "RankOrdered",
    "Role",
    "Support",
    "family_class",
    "family_named",
    "register",
    "registered",
    "unregister",
    "wrappers",
    "Censored",
    "Guessing",
    "Hurdle",
    "Inflated",
    "Truncated",
    "Wrapper",
]
