# TRANSITION
from lvmodels.core.problem import predictor_slopes  # noqa: F401
