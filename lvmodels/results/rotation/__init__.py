"""Rotation of factor loadings."""
