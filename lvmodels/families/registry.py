"""The families that a model can name."""

from typing import TypeVar

from lvmodels.families.base import Family
from lvmodels.text import suggestion

F = TypeVar("F", bound=type[Family])

_BY_NAME: dict[str, type[Family]] = {}  # aliases too


def register(family: F) -> F:
    """Make a family's class available under its name and aliases. It serves as a decorator."""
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


def family_class(name: str) -> type[Family]:
    if name not in _BY_NAME:
        advice = suggestion(name, registered(), "families")
        raise ValueError(f"family={name!r} is not known. {advice}")
    return _BY_NAME[name]


def family_named(name: str, link: str | None = None) -> Family:
    """The family with this link, or with its default."""
    family = family_class(name)
    return family(link=link or family.links[0])
