"""Warnings about a model's specification."""

import inspect
import warnings

from statsmodels.tools.sm_exceptions import SpecificationWarning


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("lvmodels."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SpecificationWarning, stacklevel=level)
