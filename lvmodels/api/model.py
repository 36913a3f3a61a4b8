"""The base of the five model classes."""

from lvmodels.api.discrete import DiscreteMixin
from lvmodels.api.exploratory import ExploratoryMixin
from lvmodels.api.identification import IdentificationMixin
from lvmodels.api.moments import MomentMixin
from lvmodels.api.monte_carlo import MonteCarloMixin
from lvmodels.api.simulation import SimulationMixin


class LatentModel(
    SimulationMixin,
    MomentMixin,
    MonteCarloMixin,
    DiscreteMixin,
    ExploratoryMixin,
    IdentificationMixin,
):
    r"""A generalized linear latent and mixed model.

    A row's linear predictor is :math:`x'\beta + \text{offset} + \sum_m \eta_m (z_m'\lambda_m)`,
    where :math:`\eta = B\eta + \Gamma w + \zeta` and :math:`\zeta` is normal or discrete at each
    nested level. Build one with the ``from_formula`` of a subclass.
    """
