"""Predictions under the labels of the user's data."""
