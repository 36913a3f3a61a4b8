"""Integrating each response's own normal effect inside its density, to save its dimension."""

from lvmodels.integrate.unique.integrator import ReducedQuadrature as Reduced  # noqa: F401
