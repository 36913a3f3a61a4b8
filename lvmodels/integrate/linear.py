"""What an integrator of a linear mixed model adds, for REML and for degrees of freedom.

The responses have the mean ``X beta`` and the covariance ``V``. With ``V_i`` the derivative of
``V`` by coefficient ``i``, and in Kenward and Roger's (1997) notation::

    M = X' inv(V) X,    P_i = dM / dc_i,    Q_ij = X' inv(V) V_i inv(V) V_j inv(V) X

Second derivatives are only ever wanted in sums, so no array has four axes.
"""

from abc import ABC, abstractmethod

from lvmodels.arrays import Floats, Ints
from lvmodels.integrate.integrator import Integrator


class FixedInformation(ABC):
    """``M`` at one point. Subscripts ``i`` and ``j`` run over `varying`."""

    varying: Ints  # the coefficients on which ``V`` depends
    value: Floats  # (effects, effects): ``M``
    slopes: Floats  # (varying, effects, effects): ``P``

    @abstractmethod
    def curvature(self, root: Floats) -> Floats:
        """(varying, varying): the Hessian of ``trace(root' M root)``."""

    @abstractmethod
    def products(self, root: Floats) -> Floats:
        """(effects, effects): the sum of ``Q_ij``, weighted by the entries of ``root root'``."""

    def expected_information(self, root: Floats) -> Floats | None:
        """(varying, varying): ``trace(inv(V) V_i inv(V) V_j) / 2 - trace(root' Q_ij root)``.

        With None, Kenward and Roger's method takes the observed information, as SAS does.
        """
        return None


class LinearMixed(Integrator):
    """The exact likelihood of jointly normal responses."""

    exact = True

    @property
    def description(self) -> str:
        return "exact (closed form)"

    @property
    def dimensions(self) -> int:
        return 0

    @abstractmethod
    def fixed_information(self, coefficients: Floats, effects: Floats) -> FixedInformation:
        """At coefficients where the likelihood is finite.

        Each column of ``effects`` makes one of ``X``. It is a change in the mean's coefficients,
        with a row for each entry of `Problem.all_live`.
        """
