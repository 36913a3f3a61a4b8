"""``priors=``: frozen SciPy distributions as plain data, and as the code that makes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_EXAMPLE = "stats.gamma(2.5, scale=1e4)"


def read_priors(priors: Any) -> dict[str, dict[str, Any]]:
    """By name or pattern: the ``family`` in `scipy.stats`, and its shapes, loc and scale."""
    if priors is None:
        return {}
    if not isinstance(priors, Mapping) or not all(isinstance(key, str) for key in priors):
        raise ValueError(
            "priors must be a dict from parameters' names to frozen SciPy distributions, such as "
            f"{{'sd[g:Intercept]': {_EXAMPLE}}}; got {priors!r}."
        )
    return {str(key): _plain(frozen, f"The prior on {key!r}") for key, frozen in priors.items()}


def _plain(frozen: Any, subject: str) -> dict[str, Any]:
    from scipy import stats

    family: Any = getattr(frozen, "dist", frozen)
    if isinstance(family, stats.rv_discrete):
        raise ValueError(
            f"{subject} is {family.name}, which is discrete. Parameters are continuous: use a "
            f"distribution with a density, such as {_EXAMPLE}."
        )
    if not isinstance(family, stats.rv_continuous):
        raise ValueError(
            f"{subject} is a {type(frozen).__name__}, but must be a frozen distribution of one "
            f"variable from scipy.stats, such as stats.norm(0, 2.5) or {_EXAMPLE}."
        )
    known: Any = getattr(stats, str(family.name), None)
    if type(known) is not type(family):
        raise ValueError(
            f"{subject} is a {type(family).__name__}, which scipy.stats does not have by name, so "
            f"a saved model could not restore it. Use one that it has, such as {_EXAMPLE}."
        )
    names = [*(known.shapes or "").replace(",", " ").split(), "loc", "scale"]
    if family is frozen:
        raise ValueError(
            f"{subject} is not frozen. Give it its parameters, as in "
            f"stats.{family.name}({', '.join(names)})."
        )
    given = {"loc": 0, "scale": 1} | dict(zip(names, frozen.args, strict=False)) | frozen.kwds
    if any(np.ndim(value) for value in given.values()):
        raise ValueError(
            f"{subject} has an array for a parameter. Give numbers, and an entry of priors for "
            "each distribution."
        )
    plain = {"family": known.name, "arguments": [float(given[name]) for name in names]}
    with np.errstate(all="ignore"):
        is_valid = np.isfinite(known.median(*plain["arguments"]))
    if not is_valid:
        raise ValueError(
            f"{subject} is {prior_text(**plain)}, which is no distribution. See the help of "
            f"scipy.stats.{known.name} for the values that it takes; scale must be above zero."
        )
    return plain


def prior_text(family: str, arguments: list[float]) -> str:
    """The distribution as it is written after ``stats.``."""
    *shapes, loc, scale = (f"{value:.6g}" for value in arguments)
    if not shapes:
        return f"{family}({loc}, {scale})"
    named = [f"loc={loc}"] * (loc != "0") + [f"scale={scale}"] * (scale != "1")
    return f"{family}({', '.join(shapes + named)})"
