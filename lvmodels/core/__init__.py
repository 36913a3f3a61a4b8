"""A model and its data as arrays, and the map from parameters to coefficients."""
