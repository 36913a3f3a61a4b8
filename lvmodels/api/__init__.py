"""The five model classes and the results: what users call."""
