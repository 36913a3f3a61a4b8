"""The families that a model can name, and the wrappers that its arguments ask for."""

import re
from typing import TypeVar

from lvmodels.families.base import Family
from lvmodels.families.wrapper import Wrapper
from lvmodels.text import suggestion

F = TypeVar("F", bound=type[Family])

_BY_NAME: dict[str, type[Family]] = {}  # aliases too
_BY_ARGUMENT: dict[str, type[Wrapper]] = {}

# What to use for other programs' names, which are in lower case and without punctuation.
_ELSEWHERE = {
    "nbinom2 nbinom nb nb2 nbinomial negbinomial negativebinomial": "family='negbin'",
    "zip zeroinflatedpoisson": "family='poisson' with inflation='1'",
    "zinb zeroinflatednegativebinomialp": "family='negbin' with inflation='1'",
    "truncatedpoisson": "family='poisson' with truncated=True, or with hurdle='1'",
    "truncatednbinom2": "family='negbin' with truncated=True, or with hurdle='1'",
    "zigamma": "family='gamma' with hurdle='1'",
    "tobit": "family='gaussian' with censored=(0, None)",
    "nbinom1 nb1 quasipoisson": "family='negbin' for overdispersed counts; its variance is "
    "quadratic in the mean, not linear",
    "nominal categorical mlogit mnlogit multinom": "family='multinomial'",
    "graded grm cumulative ordered ologit polr": "family='ordinal'",
    "oprobit": "family='ordinal' with link='probit'",
    "gpcm acat partialcredit": "family='partial_credit'",
    "pcm": "family='partial_credit', with equal loadings",
    "rsm": "family='partial_credit' on long data, as 'y ~ item + (1 | person)'",
    "betafamily betar betareg": "family='beta'",
    "betabinomial betabinom betabin bb": "family='betabinomial'",
    "2pl binary binom logit logistic": "family='binomial'",
    "1pl rasch": "family='binomial', with equal loadings or as 'y ~ 0 + item + (1 | person)'",
    "3pl": "family='binomial' with guessing=True",
    "4pl": "family='binomial' with guessing=True, which has no upper asymptote",
    "probit": "family='binomial' with link='probit'",
    "quasibinomial": "family='betabinomial' for overdispersed successes out of trials=",
    "clogit conditionallogit": "family='choice' with choice_set=",
    "rologit rankorderedlogit explodedlogit plackettluce rank": "family='ranking' with choice_set=",
    "lognormal": "family='gaussian' with np.log(y) as the response",
}


def register(family: F) -> F:
    """Make a family's class available under its names, or a wrapper's under its argument.

    It serves as a decorator.
    """
    if issubclass(family, Wrapper):
        _BY_ARGUMENT[family.argument] = family
        return family
    names = (family.name, *family.aliases)
    for name in names:
        if _BY_NAME.get(name, family).__qualname__ != family.__qualname__:
            raise ValueError(
                f"The name {name!r} belongs to the family {_BY_NAME[name].__name__}. Give "
                f"{family.__name__} another."
            )
    _BY_NAME.update(dict.fromkeys(names, family))
    return family


def unregister(family: type[Family]) -> None:
    for name in (family.name, *family.aliases):
        del _BY_NAME[name]


def registered() -> dict[str, type[Family]]:
    """Each family under its own name."""
    return {family.name: family for family in _BY_NAME.values()}


def wrappers() -> dict[str, type[Wrapper]]:
    """Each wrapper under its argument."""
    return dict(_BY_ARGUMENT)


def family_class(name: str) -> type[Family]:
    if name not in _BY_NAME:
        advice = suggestion(name, registered(), "families")
        bare = re.sub(r"[\W_]", "", name)
        advice = next((f"Use {use}." for k, use in _ELSEWHERE.items() if bare in k.split()), advice)
        raise ValueError(f"family={name!r} is not known. {advice}")
    return _BY_NAME[name]


def family_named(name: str, link: str | None = None) -> Family:
    """The family with this link, or with its default."""
    family = family_class(name)
    return family(link=link or family.links[0])
