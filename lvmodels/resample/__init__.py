"""Simulated and resampled data, and refits to them."""
