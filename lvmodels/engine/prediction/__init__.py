"""Averages of a response over the prior or the posterior of the latent variables."""
