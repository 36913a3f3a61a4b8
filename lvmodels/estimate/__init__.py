"""Maximising a criterion: Newton's method, starts, Monte Carlo EM and mass points."""
