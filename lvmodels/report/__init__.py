"""The summary of a fit."""
