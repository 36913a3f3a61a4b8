"""Code outside the families' package asks what a family can do, never which one it is."""

import ast
from pathlib import Path

import pytest

import lvmodels
from lvmodels.families import Membership, registered

PACKAGE = Path(lvmodels.__file__).parent
CLASSES = {family.__name__ for family in registered().values()}
NAMES = {*registered(), Membership.name}
NAMES |= {link for family in registered().values() for link in family.links}


def names_in(node):
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return [part.value for part in parts if isinstance(part, ast.Constant) and part.value in NAMES]


def is_label(node):
    """Whether this is ``family.name`` or ``something.link``."""
    return isinstance(node, ast.Attribute) and (
        node.attr == "link" or (node.attr == "name" and "family" in ast.unparse(node.value))
    )


def switches(source):
    """Lines that import a family's class, or compare with or look up by a family or link's name."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=str(module)) if module.startswith("lvmodels.families"):
                found = any(alias.name in CLASSES for alias in node.names)
            case ast.Attribute(value=ast.Name("families")):
                found = node.attr in CLASSES
            case ast.Compare():
                sides = [node.left, *node.comparators]
                about_family = any(is_label(s) or "family" in ast.unparse(s) for s in sides)
                # Two families may be compared with each other, but not with a constant.
                listed = is_label(node.left) and ast.unparse(node.comparators[0]).isupper()
                found = listed or (about_family and any(map(names_in, sides)))
            case ast.Match():
                found = is_label(node.subject)
            case ast.Subscript(slice=key) | ast.Call(ast.Attribute(attr="get"), [key, *_]):
                found = is_label(key)
            case _:
                found = False
        if found:
            yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "from lvmodels.families.ordinal import Ordinal",
        "families.Poisson()",
        "section.family.name == 'gamma'",
        "response.family in ('binomial', 'choice')",
        "family.link != 'logit'",
        "family.name in SEPARABLE",
        "WEIGHTS.get(section.family.name, 1)",
        "match family.name:\n case _: pass",
    ],
)
def test_each_kind_of_switch_is_noticed(source):
    assert list(switches(source)) == [1]


def test_no_other_package_asks_which_family_it_has():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "families"]
    assert len(paths) > 50
    found = [f"{path}:{line}" for path in paths for line in switches(path.read_text("utf-8"))]
    assert not found, "\n".join(found)
