"""Quadrature over a tree of conditionally independent latent variables."""
