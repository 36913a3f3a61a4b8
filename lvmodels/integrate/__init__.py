"""Integrating out the latent variables, and their posterior."""
