"""Warnings, and how they reach the user's own line."""

import inspect
import warnings

from statsmodels.tools.sm_exceptions import ModelWarning, SpecificationWarning

# Inherited methods, cached properties and context managers put their frames among ours.
_NOT_THE_USER = ("lvmodels.", "statsmodels.", "functools", "contextlib")


class IdentificationWarning(ModelWarning):
    """The data cannot determine some of the model's parameters."""


def warn(message: str, category: type[Warning] = SpecificationWarning) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
