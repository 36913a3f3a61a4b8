"""Starting values.

Each section is first fitted without its latent variables. The covariances of those residuals give
the latent part, and the fixed part is then corrected for what the latent variables hid.
"""

from lvmodels.engine.starts.automatic import complete_start, start_values
from lvmodels.engine.starts.dispersed import random_start

__all__ = ["complete_start", "random_start", "start_values"]
