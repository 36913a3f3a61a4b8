"""Checks of the kinds of option that many methods take."""

from numbers import Integral
from typing import Any

import numpy as np


def check_choice(name: str, value: Any, *options: str | None) -> Any:
    """The value, which must be one of the options."""
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(
            f"{name}={value!r} is not known. Use {', '.join(map(repr, options[:-1]))} or "
            f"{options[-1]!r}."
        )
    return value


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse anything but None or a whole number from ``least`` up."""
    if value is not None and not (_is_whole(value) and value >= least):
        raise ValueError(f"{name}={value!r} must be a whole number of at least {least}, or None.")


def check_jobs(n_jobs: Any) -> None:
    if n_jobs is not None and not (_is_whole(n_jobs) and n_jobs):
        raise ValueError(
            f"n_jobs={n_jobs!r} must be a number of threads or workers, or -1 for all cores."
        )


def check_rng(rng: Any) -> np.random.Generator | None:
    try:
        return None if rng is None else np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise ValueError(f"rng={rng!r} must be a whole number or a NumPy Generator.") from None


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
