"""Generalized linear latent and mixed models for statsmodels."""

from lvmodels import datasets

__all__ = ["datasets"]
