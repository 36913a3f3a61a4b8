"""Generalized linear latent and mixed models for statsmodels."""
