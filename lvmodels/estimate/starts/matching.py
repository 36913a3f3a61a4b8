"""Least-squares fits of a model to the residuals' covariances and to the marginal fits.

Working in the optimiser's parameterisation keeps every constraint.
"""

from collections.abc import Callable

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.coefficients import CoefficientMap
from lvmodels.core.linear_algebra import solve_scaled
from lvmodels.core.parameterisation import optimiser_parameterisation
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind
from lvmodels.estimate.starts.marginal import Changes, MarginalFit
from lvmodels.estimate.starts.pairs import Pairs

# The precision with which effects are held to the first guess: it keeps variances off zero.
_PRIOR = 4.0
# Units with more observations than this show their effects clearly, so the hold is loosened.
_LARGE_UNIT = 100

# A cost, and a function from the coefficients' Jacobian to its gradient and Gauss-Newton matrix.
Cost = tuple[float, Callable[[Floats], tuple[Floats, Floats]]]


class Matcher:
    """Moves ``theta`` from the given values."""

    def __init__(self, roles: Roles, values: Floats) -> None:
        structure = roles.structure
        self.parameterisation = optimiser_parameterisation(roles.problem, values)
        self.theta = self.parameterisation.point(values)
        self._map = CoefficientMap(roles.problem, self.parameterisation)
        self._mapped = self._map.at(self.theta, 1)
        self._live = self._map.live
        self._column, self._place = np.nonzero(self._live)
        self._levels, self._containing = structure.dimension_levels, roles.problem.containing
        units = np.array([level.size for level in roles.problem.levels])[self._levels]
        self._prior = _PRIOR * np.minimum(1, _LARGE_UNIT * units / roles.problem.n_observations)

        # From a row of C to its mean and to a root of its covariance, with equally likely classes.
        self._mean = np.append(1.0, np.zeros(len(self._levels)))
        self._root = np.eye(len(self._mean))[:, 1:]
        for mixture in structure.mixtures:
            own = np.flatnonzero(self._levels == mixture.level)
            self._mean[1 + own] = 1 / mixture.classes
            centring = np.eye(mixture.classes) - 1 / mixture.classes
            self._root[1 + own[:, None], own] = centring / np.sqrt(mixture.classes)

        in_mean = structure.of_kind(Kind.FIXED, Kind.CUT, Kind.DISPERSION, Kind.SCALE)
        in_mean |= structure.of_kind(Kind.PROBABILITY)
        in_mean[[link.parameter for link in structure.regressions]] = True
        scales = np.zeros(len(structure.variables), dtype=bool)
        self._in_mean = np.append(in_mean, scales)[self.parameterisation.coordinates]
        in_neither = np.append(structure.of_kind(Kind.MEMBER), scales)[
            self.parameterisation.coordinates
        ]
        self._in_covariance = ~self._in_mean & ~in_neither

    def match_covariances(self, pairs: Pairs) -> None:
        """Minimise ``sum(precision * (R R' - covariance)**2) / 4`` over each level's pairs.

        ``R`` is (cells, dimensions): the effects of the dimensions that those pairs share, each
        cell's divided by ``sqrt(1 + its latent variance / its error variance)``. An effect is what
        one dimension adds to one cell.
        """
        cell, dimension = np.nonzero((pairs.design != 0) @ self._live @ (self._root != 0))
        mixing = pairs.design[cell][:, self._column] * self._root[self._place][:, dimension].T
        first = mixing @ self._mapped.value
        same_cell, error = cell[:, None] == cell, pairs.error_variance[cell]
        prior = self._prior[dimension]
        by_level = [
            (
                at_level,
                (self._levels[dimension, None] == [*self._containing(at_level.level)]).any(1),
                at_level.precision[cell][:, cell],
            )
            for at_level in pairs.by_level
            if at_level.precision.any()
        ]

        def cost(coefficients: Floats) -> Cost:
            effects = mixing @ coefficients
            flattening = 1 / np.sqrt(1 + np.bincount(cell, effects**2)[cell] / error)
            value, parts = prior * (effects - first) @ (effects - first) / 2, []
            for at_level, shared, _ in by_level:
                root = np.zeros((len(pairs.design), len(self._levels)))
                root[cell, dimension] = effects * flattening * shared
                misfit = root @ root.T - at_level.covariance
                value += np.sum(at_level.precision * misfit**2) / 4
                parts.append((root, at_level.precision * misfit))

            def derivatives(jacobian: Floats) -> tuple[Floats, Floats]:
                gradient, matrix = np.zeros(len(cell)), np.zeros(same_cell.shape)
                for (at_level, _, precision), (root, misfit) in zip(by_level, parts, strict=True):
                    gradient += (misfit @ root)[cell, dimension]
                    columns = root[:, dimension]
                    own = same_cell * ((at_level.precision[cell] * columns.T) @ columns)
                    crossed = columns[cell] * columns[cell].T * precision
                    matrix += own + crossed  # the root's other columns are zero
                plain = mixing @ jacobian
                chain = flattening[:, None] * plain
                if np.isfinite(error).any():
                    by_cell = same_cell @ (effects[:, None] * plain)
                    chain -= (effects * flattening**3 / error)[:, None] * by_cell
                return (
                    gradient @ chain + prior * (effects - first) @ plain,
                    chain.T @ (matrix @ chain) + (plain.T * prior) @ plain,
                )

            return float(value), derivatives

        self._minimise(cost, self._in_covariance, 12)

    def match_means(self, fits: list[MarginalFit], known: Changes) -> None:
        """Minimise ``d' information d / 2``, with ``d`` the distance from the corrected fits."""
        matrix = np.zeros(self._live.shape)
        matrix[self._live] = self._mapped.value
        roots = matrix @ self._root
        target, information = np.zeros(len(matrix)), np.zeros((len(matrix),) * 2)
        for fit in fits:
            target[fit.columns] = fit.conditional(roots[fit.columns], known.get(fit, {}))
            information[fit.columns[:, :, None], fit.columns[:, None]] = fit.information
        share, column = self._mean[self._place], self._column

        def cost(coefficients: Floats) -> Cost:
            misfit = np.bincount(column, share * coefficients, len(target)) - target
            pull = information @ misfit

            def derivatives(jacobian: Floats) -> tuple[Floats, Floats]:
                chain = np.zeros((len(target), jacobian.shape[1]))
                used = np.flatnonzero(share)
                np.add.at(chain, column[used], share[used, None] * jacobian[used])
                return pull @ chain, chain.T @ information @ chain

            return float(misfit @ pull / 2), derivatives

        linear = not (
            len(self.parameterisation.positive) or self.parameterisation.transform.ordered_cuts
        )
        self._minimise(cost, self._in_mean, 1 if linear else 30)

    def _minimise(self, cost: Callable[[Floats], Cost], free: Bools, most_steps: int) -> None:
        """Gauss-Newton steps, which stay clear of any edge."""
        if not free.any():
            return
        mapped = self._mapped
        (value, derivatives), barrier = (
            cost(mapped.value),
            self.parameterisation.barrier(self.theta),
        )
        for _ in range(most_steps):
            gradient, matrix = derivatives(mapped.jacobian[:, free])
            if barrier is not None:
                gradient, matrix = gradient - barrier[1][free], matrix - barrier[2][free][:, free]
            step, before = np.zeros(len(free)), value - (barrier[0] if barrier else 0)
            step[free] = -solve_scaled(matrix, gradient)
            for share in 0.5 ** np.arange(20):
                theta = self.theta + share * step
                mapped, barrier = self._map.at(theta, 1), self.parameterisation.barrier(theta)
                value, derivatives = cost(mapped.value)
                gain = before - value + (barrier[0] if barrier else 0)
                if gain > 0:
                    break
            else:
                return
            self.theta, self._mapped = theta, mapped
            if gain < 0.5 + 0.01 * value:
                return
