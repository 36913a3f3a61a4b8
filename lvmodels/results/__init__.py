"""Fitted models and what users do with them."""
