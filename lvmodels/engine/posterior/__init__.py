"""The posterior of the latent variables: its moments, its modes and draws from it."""
