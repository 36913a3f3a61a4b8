"""Integrating each response's own normal effect inside its density, to save its dimension."""
