"""The family and link that the arguments give each item."""

from typing import Any

from lvmodels.families import Family, family_class, family_named, registered
from lvmodels.spec.spec import ALL, Spec, for_item
from lvmodels.text import listing


def name_family(family: Any) -> tuple[str, str | None]:
    """A family's name, and its link's if it is a statsmodels family."""
    if family is None:
        raise ValueError(f"family is required. Use one of {listing(registered())}.")
    name = family_class(plain_name(family)).name
    if isinstance(family, str | type):
        return name, None
    return name, plain_name(family.link)


def plain_name(choice: Any) -> str:
    """Of a family or link that is given as text, or as a statsmodels class or object."""
    if not isinstance(choice, str):
        choice = (choice if isinstance(choice, type) else type(choice)).__name__
    return choice.lower()


def family_of(spec: Spec, label: str) -> Family:
    """One item's family. A single link for mixed families serves those that have it."""
    name = for_item(spec.family, label)
    if name is None:
        raise ValueError(f"family has no entry for the item {label!r}. Give every item a family.")
    link, links = for_item(spec.link, label), family_class(name).links
    if link in links:
        return family_named(name, link)
    serves_others = label not in spec.link and any(
        spec.link.get(ALL) in family_class(other).links for other in spec.family.values()
    )
    if link is not None and not serves_others:
        raise ValueError(
            f"link={link!r} is not available for the {name} response {label!r}. "
            f"Use {listing(links)}."
        )
    return family_named(name)
