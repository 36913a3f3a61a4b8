"""Simulated frames, and the results of refitting to simulated or resampled data."""
