"""Item models integrated on one grid that all clusters share."""

from lvmodels.engine.grid.choice import shared_grid
from lvmodels.engine.grid.classes import class_sums

__all__ = ["class_sums", "shared_grid"]
