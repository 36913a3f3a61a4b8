"""What a factor model says about each item: loadings, item response parameters and curves."""
