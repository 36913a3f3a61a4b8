"""Integrating each response's own normal effect inside its density, so that it costs no dimension."""
