"""Item models integrated on one grid that all clusters share."""

from lvmodels.engine.grid.classes import class_sums
from lvmodels.engine.grid.suitability import shared_grid

__all__ = ["class_sums", "shared_grid"]
