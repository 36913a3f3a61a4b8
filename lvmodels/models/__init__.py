"""The statsmodels model classes."""
