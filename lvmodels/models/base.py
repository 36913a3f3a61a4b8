"""The base of the five model classes."""

from lvmodels.models.discrete import DiscreteMixin
from lvmodels.models.exploratory import ExploratoryMixin
from lvmodels.models.identification import IdentificationMixin
from lvmodels.models.moments import MomentMixin
from lvmodels.models.monte_carlo import MonteCarloMixin
from lvmodels.models.simulation import SimulationMixin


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
