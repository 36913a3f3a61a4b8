# TRANSITION
from lvmodels.resample.simulation import simulate_at as simulate  # noqa: F401
