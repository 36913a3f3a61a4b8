"""Whether a model's parameters can be told apart: by any data at its design, and by these data."""
