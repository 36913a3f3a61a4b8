"""Formulas taken apart: the two sides, lme4-style terms, and structural equations."""

import re
from collections.abc import Callable, Container
from functools import lru_cache
from typing import NamedTuple

from patsy import INTERCEPT, ModelDesc, PatsyError, Term
from patsy.desc import Evaluator
from patsy.parse_formula import parse_formula

from lvmodels.text import depths, split, unquote

BAR_SYNTAX = (
    "Add each random term to the formula in its own parentheses: (1 + x | g), (x || g), "
    "(1 | a/b) or (1 | a:b). For a logical or, write I(a | b)."
)


class BarTerm(NamedTuple):
    effects: str
    groups: tuple[str, ...]
    correlated: bool


class Equation(NamedTuple):
    """The regression of one latent variable or item."""

    target: str
    sources: tuple[str, ...]  # latent variables and items
    covariates: str  # a formula
    has_mean: bool  # the user wrote 1


def sides(formula: str) -> tuple[list[str], str]:
    """The terms on the left of ``~``, and the text on its right."""
    parts = split(formula, "~") if isinstance(formula, str) else []
    if len(parts) != 2 or not parts[1]:
        raise ValueError(f"The formula {formula!r} must be text of the form 'y ~ x', or 'y ~ 1'.")
    left = split(parts[0], "+") if parts[0] else []
    if "" in left:
        raise ValueError(f"The left side of the formula {formula!r} has a stray '+'. Remove it.")
    return list(map(_without_c, left)), parts[1]


def right_side(formula: str, argument: str) -> str:
    """A formula that has no response, without its optional ``~``."""
    parts = split(formula, "~") if isinstance(formula, str) else []
    if not parts or not parts[-1] or parts[:-1] not in ([], [""]):
        raise ValueError(
            f"{argument} must be the right side of a formula, such as 'x + z'; got {formula!r}."
        )
    return parts[-1]


@lru_cache(maxsize=256)
def parse_terms(formula: str) -> tuple[Term, ...]:
    try:
        return tuple(ModelDesc.from_formula(formula).rhs_termlist)
    except PatsyError as error:
        advice = 'Put arithmetic inside I(), and write an unusual column name as Q("name").'
        advice = BAR_SYNTAX if "|" in formula else advice
        raise ValueError(f"The formula {formula!r} cannot be read: {error}\n{advice}") from None


@lru_cache(maxsize=256)
def refuse_idle_powers(formula: str) -> None:
    """Patsy reads ``x**2``, ``x*x`` and ``x:x`` as plain ``x``, which nobody means."""
    nodes = [parse_formula(formula)] if "*" in formula or ":" in formula else []
    for node in nodes:
        nodes += node.args
        if node.type not in ("**", "*", ":"):
            continue
        operands = node.args[:1] * 2 if node.type == "**" else node.args
        left, right = (Evaluator().eval(operand).terms for operand in operands)
        if len(left) != 1 or len(right) != 1:
            continue
        shared = [factor.code for factor in left[0].factors if factor in right[0].factors]
        if shared and (node.type == ":" or left == right):
            power = node.args[1].token.extra if node.type == "**" else 2
            raise ValueError(
                f"In {formula!r}, {node.type} crosses {shared[0]} with itself, which gives just "
                f"{shared[0]}. Put arithmetic inside I(), as in I({shared[0]}**{power})."
            )


def grouping_columns(groups: str, columns: Container[str] = ()) -> tuple[str, ...]:
    """The columns of ``g`` or ``a:b``. Text that is itself one of ``columns`` stays whole."""
    if groups in columns:
        return (groups,)
    return tuple(unquote(_without_c(part)) for part in _operands(groups, ":"))


def _operands(text: str, operator: str) -> list[str]:
    """The operands of a chain such as ``c:(b:a)``, whatever its parentheses."""
    parts = split(text, operator)
    if len(parts) > 1:
        return [operand for part in parts for operand in _operands(part, operator)]
    outermost = [token for _, token, depth in depths(parts[0]) if depth == 0]
    return _operands(parts[0][1:-1], operator) if outermost == ["(", ")"] else parts


def _without_c(code: str) -> str:
    """``x`` for ``C(x)``: groups and responses need no marking as categorical."""
    inner = re.fullmatch(r"C\((.*)\)", code)
    return inner[1].strip() if inner and len(split(inner[1], ",")) == 1 else code


def separate_bars(predictors: str) -> tuple[str, list[BarTerm]]:
    """The fixed part of a formula's right side, and its lme4-style terms."""
    fixed, terms = _separate(predictors)
    return fixed or "1", terms


def _separate(predictors: str) -> tuple[str, list[BarTerm]]:
    fixed, terms, done, opened = "", [], 0, 0
    for at, token, depth in depths(predictors):
        if depth == 0 and token == "(":
            opened = at
        elif depth == 0 and token == ")":
            before, after = predictors[:opened].rstrip(), predictors[at + 1 :].lstrip()
            if before[-1:] not in ("", "+") or after[:1] not in ("", "+", "-"):
                continue
            inside = predictors[opened + 1 : at]
            parts = split(inside, "|")
            rest, own = ("", _bar_terms(parts, f"({inside})")) if parts[1:] else _separate(inside)
            if own:
                terms += own
                fixed += predictors[done:opened].rstrip().removesuffix("+")
                fixed += f"+ ({rest})" if rest else ""
                done = at + 1
    return (fixed + predictors[done:]).strip().removeprefix("+").strip(), terms


def _bar_terms(parts: list[str], text: str) -> list[BarTerm]:
    effects, *between, groups = parts
    nesting = _operands(groups, "/")
    if (
        not effects
        or between not in ([], [""])
        or any(not g or split(g, "+*")[1:] for g in nesting)
    ):
        raise ValueError(f"The term {text} cannot be read. {BAR_SYNTAX}")
    terms = []
    columns: tuple[str, ...] = ()
    for nested in nesting:
        columns += grouping_columns(nested)
        terms.append(BarTerm(effects, columns, correlated=not between))
    return terms


def _terms_by_target(formulas: list[str]) -> dict[str, list[str]]:
    pieces: dict[str, list[str]] = {}
    for formula in formulas:
        targets, right = sides(formula)
        if not targets:
            raise ValueError(
                f"structural={formula!r} needs a variable on the left, as in 'f ~ age'."
            )
        for target in targets:
            pieces.setdefault(unquote(target), []).extend(
                split(re.sub(r"-\s*1\s*(?=$|\+)", "+ 0", right), "+")
            )
    return pieces


def structural_names(formulas: list[str]) -> tuple[list[str], list[str]]:
    """The names on the left of any of these formulas, and the terms on the right."""
    pieces = _terms_by_target(formulas)
    return list(pieces), [unquote(term) for terms in pieces.values() for term in terms]


def parse_structural(
    formulas: list[str], is_latent: Callable[[str], bool], items: Container[str] = ()
) -> list[Equation]:
    """One equation for each variable on the left of any formula."""
    equations = []
    for target, terms in _terms_by_target(formulas).items():
        sources = dict.fromkeys(n for n in map(unquote, terms) if is_latent(n) or n in items)
        covariates = " + ".join(term for term in terms if term and unquote(term) not in sources)
        written = parse_terms(f"0 + {covariates}") if covariates else ()
        for factor in (factor for term in written for factor in term.factors):
            if is_latent(unquote(factor.code)):
                raise ValueError(
                    f"In the structural equation of {target!r}, the latent variable "
                    f"{factor.code!r} can only be added as a term of its own. For an interaction "
                    "with a covariate, put the covariate in its loadings."
                )
        equations.append(Equation(target, tuple(sources), covariates or "0", INTERCEPT in written))
    return equations
