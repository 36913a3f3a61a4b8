"""The exact likelihood of Gaussian responses with normal latent variables in their means."""

from lvmodels.engine.gaussian.integrator import closed_form

__all__ = ["closed_form"]
