"""Small operations on the user's text, and phrases for messages about it."""

import ast
import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)
_QUOTED = re.compile(r"""Q\(\s*('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\d+)\s*\)""")


def depths(text: str) -> Iterator[tuple[int, str, int]]:
    """Each character or quoted string, with its position and the brackets that enclose it."""
    depth = 0
    for match in _TOKEN.finditer(text):
        token = match.group()
        depth -= token in (")", "]", "}")
        yield match.start(), token, depth
        depth += token in ("(", "[", "{")


def split(text: str, separators: str) -> list[str]:
    """The stripped pieces between separators that lie outside brackets and quotes."""
    cuts = [at for at, token, depth in depths(text) if depth == 0 and token in separators]
    return [text[a + 1 : b].strip() for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def unquote(text: str) -> str:
    """The name inside ``Q("...")``; any other text as it is."""
    match = _QUOTED.fullmatch(text.strip())
    return str(ast.literal_eval(match[1])) if match else text.strip()


def quote(name: str) -> str:
    """A column's name as a formula must spell it."""
    return name if name.isidentifier() else f"Q({name!r})"


def plain_label(value: Any) -> Any:
    """A label as a number or text; dates, intervals and the like become their text."""
    return value if isinstance(value, str | int | float) else str(value)


def label_text(value: Any) -> str:
    """A label inside a parameter's name. Gaps turn integers into floats, so 2.0 reads 2."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def tidy_text(text: str) -> str:
    """With one form of spacing and of accents."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def listing(values: Iterable[Any], limit: int = 8) -> str:
    shown = [repr(plain_label(value)) for value in values]
    more = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more


def suggestion(name: str, known: Iterable[str], noun: str) -> str:
    """A sentence with the nearest known name, or else with the known names."""
    folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    if nearest:
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"The {noun} are {listing(folded.values(), 12)}." if folded else f"There are no {noun}."
