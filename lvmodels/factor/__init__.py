"""What factor models say about items: loadings, rotation and item response theory."""
