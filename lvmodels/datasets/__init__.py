"""Small published data sets, as tables of response patterns with their counts."""

from lvmodels.datasets.patterns import load_influenza, load_leading_crowd

__all__ = ["load_influenza", "load_leading_crowd"]
