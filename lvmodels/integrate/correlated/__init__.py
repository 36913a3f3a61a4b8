"""Gaussian responses whose errors are correlated within subjects, or absent."""
