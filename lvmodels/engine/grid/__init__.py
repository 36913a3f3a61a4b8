"""Item models integrated on one grid that all clusters share."""

from lvmodels.engine.grid.choice import shared_grid

__all__ = ["shared_grid"]
