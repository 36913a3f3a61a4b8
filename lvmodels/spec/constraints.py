"""Constraints as text, turned into linear equations."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from patsy import DesignInfo, PatsyError

from lvmodels.arrays import Floats
from lvmodels.text import split, suggestion

_STAND_IN = re.compile(r"§(\d+)§")
_NUMBER = re.compile(r"(?<![\w.§])(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?![\w§])")


class Equality(NamedTuple):
    """``sum(weight * parameter) == constant``."""

    weights: dict[int, float]
    constant: float
    text: str


def parse_constraints(
    constraints: list[str], numbers: Mapping[str, int], explain: Callable[[str], str | None]
) -> list[Equality]:
    """The equations among the parameters in ``numbers``.

    ``explain`` may say why a name is not among them.
    """
    if not constraints:
        return []
    spelling = {_tidy(name): name for name in numbers}
    equalities = []
    for text in map(_tidy, constraints):
        present = sorted((name for name in spelling if name in text), key=len, reverse=True)
        names = [spelling[name] for name in present]
        # Names may hold commas and operators, so each is replaced before the text is taken apart.
        for equation in split(_replace_names(text, present), ","):
            written = _restore_names(equation, names)
            unknown = _unknown_name(equation)
            if unknown:
                unknown = _restore_names(unknown, names)
                raise ValueError(
                    f"The constraint {written!r} names {unknown!r}, which is not a parameter. "
                    + (explain(unknown) or suggestion(unknown, numbers, "parameters"))
                )
            try:
                rows = _linear_rows(equation) if equation else []
            except (PatsyError, ValueError, FloatingPointError):
                raise ValueError(
                    f"The constraint {written!r} is not a linear equality among parameters. "
                    "Write it like 'a = 1', 'a = b = c' or 'a + 2 * b = 0'."
                ) from None
            for weights, constant in rows:
                summed: dict[int, float] = {}
                for place, weight in weights:
                    number = numbers[names[place]]
                    summed[number] = summed.get(number, 0.0) + weight
                equalities.append(Equality(summed, constant, written))
    return equalities


def _tidy(text: str) -> str:
    return re.sub(r"\s*([,\[])\s*|\s+(?=\])", lambda match: match[1] or "", text)


def _replace_names(text: str, names: list[str]) -> str:
    if not names:
        return text
    places = {name: place for place, name in enumerate(names)}
    whole = rf"(?<![\w.:\[\]])(?:{'|'.join(map(re.escape, names))})(?![\w.:\[\](])"
    return re.sub(whole, lambda match: f"§{places[match[0]]}§", text)


def _restore_names(text: str, names: list[str]) -> str:
    return _STAND_IN.sub(lambda match: names[int(match[1])], text)


def _unknown_name(equation: str) -> str | None:
    for token in split(equation, "=+-*/<>!^"):
        if token.startswith("(") and token.endswith(")"):
            token = _unknown_name(token[1:-1]) or ""
        # A signed exponent is split from its number, which then ends in "e".
        if re.search(r"\w", _NUMBER.sub("", _STAND_IN.sub("", re.sub(r"(?<=\d)[eE]$", "", token)))):
            return token
    return None


@lru_cache(maxsize=1024)
def _linear_rows(equation: str) -> list[tuple[list[tuple[int, float]], float]]:
    places = sorted({int(place) for place in _STAND_IN.findall(equation)})
    with np.errstate(all="raise"):
        parsed = DesignInfo([f"§{place}§" for place in places]).linear_constraint(equation)
    return [
        ([(place, weight) for place, weight in zip(places, row, strict=True) if weight], constant)
        for row, constant in zip(parsed.coefs.tolist(), parsed.constants[:, 0], strict=True)
    ]


def equality_matrix(equalities: Sequence[Equality], parameters: int) -> tuple[Floats, Floats]:
    """The equations as ``matrix @ values == constants``."""
    matrix = np.zeros((len(equalities), parameters))
    for row, equality in zip(matrix, equalities, strict=True):
        row[list(equality.weights)] = list(equality.weights.values())
    return matrix, np.array([equality.constant for equality in equalities])
