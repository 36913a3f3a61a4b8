"""From a specification and its data to parameters, constraints and a `Problem`."""
