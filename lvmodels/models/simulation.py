"""Simulation from given parameters."""

from lvmodels.models.core import ModelCore


class SimulationMixin(ModelCore):
    pass
