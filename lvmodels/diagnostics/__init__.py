"""Identification, equivalence, goodness of fit and profiles."""
