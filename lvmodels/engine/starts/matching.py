"""Least-squares fits of a model to the residuals' covariances and to the marginal fits.

Working in the optimiser's chart keeps every constraint.
"""

from collections.abc import Callable

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.engine.parameters.charts import optimiser_chart
from lvmodels.engine.parameters.coefficients import CoefficientMap
from lvmodels.engine.parameters.roles import Roles
from lvmodels.engine.starts.marginal import MarginalFit, solve_scaled
from lvmodels.engine.starts.pairs import Pairs
from lvmodels.engine.structure import Kind

# The precision with which effects are held to the first guess: it keeps variances off zero.
_PRIOR = 4.0

# A cost, and a function for its gradient and Gauss-Newton matrix.
Cost = tuple[float, Callable[[], tuple[Floats, Floats]]]


class Matcher:
    """Moves ``theta`` from the given values."""

    def __init__(self, roles: Roles, values: Floats) -> None:
        structure = roles.structure
        self.chart = optimiser_chart(roles.problem, values)
        self.theta = self.chart.point(values)
        self._map = CoefficientMap(roles.problem, self.chart)
        self._live = self._map.live
        self._column, self._place = np.nonzero(self._live)
        self._levels = structure.dimension_levels

        # From a row of C to its mean and to a root of its covariance, with equally likely classes.
        self._mean = np.append(1.0, np.zeros(len(self._levels)))
        self._root = np.eye(len(self._mean))[:, 1:]
        for mixture in structure.mixtures:
            own = np.flatnonzero(self._levels == mixture.level)
            self._mean[1 + own] = 1 / mixture.classes
            centring = np.eye(mixture.classes) - 1 / mixture.classes
            self._root[1 + own[:, None], own] = centring / np.sqrt(mixture.classes)

        in_mean = structure.of_kind(Kind.FIXED, Kind.CUT, Kind.DISPERSION, Kind.SCALE)
        in_mean[[link.parameter for link in structure.regressions]] = True
        scales = np.zeros(len(structure.variables), dtype=bool)
        self._in_mean = np.append(in_mean, scales)[self.chart.coordinates]
        in_neither = np.append(structure.of_kind(Kind.MEMBER), scales)[self.chart.coordinates]
        self._in_covariance = ~self._in_mean & ~in_neither

    def match_covariances(self, pairs: Pairs) -> None:
        # An effect is what one dimension adds to one cell.
        cell, dimension = np.nonzero((pairs.design != 0) @ self._live @ (self._root != 0))
        mixing = pairs.design[cell][:, self._column] * self._root[self._place][:, dimension].T
        first = mixing @ self._map.at(self.theta, 0).value
        same_cell, error = cell[:, None] == cell, pairs.error_variance[cell]
        layers = [
            (layer, self._levels[dimension] <= layer.level, layer.precision[cell][:, cell])
            for layer in pairs.layers
            if layer.precision.any()
        ]

        def cost(coefficients: Floats) -> Cost:
            effects = mixing @ coefficients
            flattening = 1 / np.sqrt(1 + same_cell @ effects**2 / error)
            value, parts = _PRIOR * (effects - first) @ (effects - first) / 2, []
            for layer, shared, _ in layers:
                root = np.zeros((len(pairs.design), len(self._levels)))
                root[cell, dimension] = effects * flattening * shared
                misfit = root @ root.T - layer.covariance
                value += np.sum(layer.precision * misfit**2) / 4
                parts.append((root, layer.precision * misfit))

            def derivatives() -> tuple[Floats, Floats]:
                gradient, matrix = np.zeros(len(cell)), np.zeros(same_cell.shape)
                for (layer, shared, precision), (root, misfit) in zip(layers, parts, strict=True):
                    gradient += (misfit @ root)[cell, dimension] * shared
                    columns = root[:, dimension]
                    own = same_cell * ((layer.precision[cell] * columns.T) @ columns)
                    crossed = columns[cell] * columns[cell].T * precision
                    matrix += (own + crossed) * np.outer(shared, shared)
                chain = same_cell * np.outer(-effects * flattening**3 / error, effects)
                chain = chain @ mixing + flattening[:, None] * mixing
                return (
                    gradient @ chain + _PRIOR * (effects - first) @ mixing,
                    chain.T @ matrix @ chain + _PRIOR * mixing.T @ mixing,
                )

            return float(value), derivatives

        self._minimise(cost, self._in_covariance, 12)

    def match_means(self, fits: list[MarginalFit]) -> None:
        matrix = np.zeros(self._live.shape)
        matrix[self._live] = self._map.at(self.theta, 0).value
        roots = matrix @ self._root
        target, information = np.zeros(len(matrix)), np.zeros((len(matrix),) * 2)
        for fit in fits:
            target[fit.columns] = fit.conditional(roots[fit.columns])
            information[fit.columns[:, :, None], fit.columns[:, None]] = fit.information
        share, column = self._mean[self._place], self._column
        by_coefficient = information[column][:, column] * np.outer(share, share)

        def cost(coefficients: Floats) -> Cost:
            misfit = np.bincount(column, share * coefficients, len(target)) - target
            pull = information @ misfit
            return float(misfit @ pull / 2), lambda: (share * pull[column], by_coefficient)

        # Only general constraints on dispersions make this other than a linear problem.
        self._minimise(cost, self._in_mean, 30 if len(self.chart.positive) else 1)

    def _minimise(self, cost: Callable[[Floats], Cost], free: Bools, most_steps: int) -> None:
        """Gauss-Newton steps, which stay clear of any edge."""
        if not free.any():
            return
        mapped = self._map.at(self.theta, 1)
        (value, derivatives), barrier = cost(mapped.value), self.chart.barrier(self.theta)
        for _ in range(most_steps):
            gradient, matrix = derivatives()
            jacobian = mapped.jacobian[:, free]
            gradient, matrix = gradient @ jacobian, jacobian.T @ matrix @ jacobian
            if barrier is not None:
                gradient, matrix = gradient - barrier[1][free], matrix - barrier[2][free][:, free]
            step, before = np.zeros(len(free)), value - (barrier[0] if barrier else 0)
            step[free] = -solve_scaled(matrix, gradient)
            for share in 0.5 ** np.arange(20):
                theta = self.theta + share * step
                mapped, barrier = self._map.at(theta, 1), self.chart.barrier(theta)
                value, derivatives = cost(mapped.value)
                gain = before - value + (barrier[0] if barrier else 0)
                if gain > 0:
                    break
            else:
                return
            self.theta = theta
            if gain < 0.5 + 0.01 * value:
                return
