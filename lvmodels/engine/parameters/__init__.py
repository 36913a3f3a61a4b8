"""From the optimiser's coordinates to printed parameters and to coefficients."""
