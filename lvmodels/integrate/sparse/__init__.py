"""Crossed groupings, whose effects are integrated together through one sparse linear system."""
