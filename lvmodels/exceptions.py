"""The warning that statsmodels has no class for."""

from statsmodels.tools.sm_exceptions import ModelWarning


class IdentificationWarning(ModelWarning):
    """The data cannot determine some of the model's parameters."""
