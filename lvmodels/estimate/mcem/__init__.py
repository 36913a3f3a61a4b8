"""Monte Carlo EM for models with one level of normal latent variables."""
