"""From a specification and a data frame to arrays."""
