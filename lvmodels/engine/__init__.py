"""Likelihoods and their maximisation, on arrays alone."""
