"""Predictions, residuals, marginal effects and the scores of latent variables."""
