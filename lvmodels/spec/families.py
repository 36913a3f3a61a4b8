"""The names of families and links."""

from typing import Any

from lvmodels.spec.spec import ALL, Spec, for_item
from lvmodels.text import listing, suggestion

# The first link is the default.
LINKS = {
    "gaussian": ("identity",),
    "binomial": ("logit", "probit", "cloglog", "loglog"),
    "poisson": ("log",),
    "negbin": ("log",),
    "gamma": ("log",),
    "ordinal": ("logit", "probit", "cloglog", "loglog"),
    "multinomial": ("logit",),
    "choice": ("logit",),
}
DISPERSIONS = {"gaussian": "sigma", "negbin": "alpha", "gamma": "shape"}
# What log scale is multiplied by in a family's last predictor. A gamma's scale is its coefficient
# of variation, shape ** -0.5.
SCALE_WEIGHTS = {"gaussian": 1.0, "binomial": 1.0, "ordinal": 1.0, "gamma": -2.0}

_OTHER_NAMES = {"negativebinomial": "negbin", "normal": "gaussian", "bernoulli": "binomial"}


def name_family(family: Any) -> tuple[str, str | None]:
    """A family's name, and its link's if it is a statsmodels family."""
    if family is None:
        raise ValueError(f"family is required. Use one of {listing(LINKS)}.")
    name = plain_name(family)
    name = _OTHER_NAMES.get(name, name)
    if name not in LINKS:
        raise ValueError(f"family={name!r} is not known. {suggestion(name, LINKS, 'families')}")
    if isinstance(family, str | type):
        return name, None
    return name, plain_name(family.link)


def plain_name(choice: Any) -> str:
    """Of a family or link that is given as text, or as a statsmodels class or object."""
    if not isinstance(choice, str):
        choice = (choice if isinstance(choice, type) else type(choice)).__name__
    return choice.lower()


def family_and_link(spec: Spec, label: str) -> tuple[str, str]:
    """One item's family and link. A single link for mixed families serves those that have it."""
    family = for_item(spec.family, label)
    if family is None:
        raise ValueError(f"family has no entry for the item {label!r}. Give every item a family.")
    link = for_item(spec.link, label)
    if link in LINKS[family]:
        return family, link
    serves_others = label not in spec.link and any(
        spec.link.get(ALL) in LINKS[other] for other in spec.family.values()
    )
    if link is not None and not serves_others:
        raise ValueError(
            f"link={link!r} is not available for the {family} response {label!r}. "
            f"Use {listing(LINKS[family])}."
        )
    return family, LINKS[family][0]
