"""The argument ``residual``: a structure such as ``us(visit | id)``, or pairs of items."""

import re
from typing import Any, NamedTuple

from lvmodels.text import label_text, split, suggestion, unquote

STRUCTURES = ("us", "ar1", "ar1h", "cs", "csh", "toep", "toeph", "exp")
_EXAMPLE = "'us(visit | id)'"


class ResidualTerm(NamedTuple):
    structure: str  # without the final h
    own_sigmas: bool  # one for each occasion
    occasion: str  # a column
    groups: str


def parse_residual(text: str) -> ResidualTerm:
    call = re.fullmatch(r"\s*~?\s*(\w+)\s*\((.*)\)\s*", text, re.DOTALL)
    parts = split(call[2], "|") if call else []
    if not call or len(parts) != 2 or not all(parts) or any(split(p, "+*/")[1:] for p in parts):
        raise ValueError(
            f"residual={text!r} cannot be read. Name a structure, one column of occasions and the "
            f"subjects, as in {_EXAMPLE}; write 'site:id' if labels repeat across sites."
        )
    name = call[1]
    if name not in STRUCTURES:
        raise ValueError(
            f"residual={text!r} names the structure {name!r}, which is not known. "
            + suggestion(name, STRUCTURES, "structures")
        )
    occasion = unquote(re.sub(r"^C\((.*)\)$", r"\1", parts[0]).strip())
    return ResidualTerm(name.removesuffix("h"), name == "us" or name[-1] == "h", occasion, parts[1])


def read_residual(residual: Any, wide: bool) -> str | list[list[str]] | None:
    if residual is None:
        return None
    if not wide:
        if not isinstance(residual, str):
            raise ValueError(
                f"On long data, residual must be text such as {_EXAMPLE}; got {residual!r}. Pairs "
                "of items are for FactorModel."
            )
        parse_residual(residual)
        return residual
    if not isinstance(residual, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in residual
    ):
        raise ValueError(
            f"On wide data, residual must list pairs of items, such as [('y1', 'y5')]; got "
            f"{residual!r}."
        )
    pairs, seen = [list(map(label_text, pair)) for pair in residual], set()
    for first, second in pairs:
        if first == second or frozenset((first, second)) in seen:
            fault = "with itself" if first == second else f"with {second!r} twice"
            raise ValueError(f"residual pairs {first!r} {fault}. Remove that pair.")
        seen.add(frozenset((first, second)))
    return pairs or None
