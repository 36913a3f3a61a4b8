"""The exact likelihood of Gaussian responses with normal latent variables in their means."""
