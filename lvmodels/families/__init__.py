"""Response distributions, one per file."""
