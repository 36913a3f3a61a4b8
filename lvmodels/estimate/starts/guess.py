"""A first guess at the latent part, with the right signs and about the right sizes."""

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import class_parameters
from lvmodels.core.linear_algebra import inverse_root, solve_scaled
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind, Mixture, arrow_table
from lvmodels.estimate.starts.pairs import Pairs

# Root mean square effects on a predictor: of a random coefficient, and the least of a factor.
_TYPICAL_EFFECT, _LEAST_EFFECT = 0.6, 0.2
# A binary response shows its own effect only through correlations with others, and a small effect
# could give those only by correlations near 1. This is its SD over that of the error.
_UNSEEN_EFFECT = 1.4
# The most of a latent response's variance that a factor is taken to explain.
_MOST_EXPLAINED = 0.7
# The correlation of a variable that acts only through others with each of them.
_HIDDEN_PATH = 0.7


def first_guess(roles: Roles, pairs: Pairs | None) -> Floats:
    """Values that need not satisfy the constraints."""
    structure = roles.structure
    fixed = structure.restrictions.fixed
    values = np.where(np.isnan(fixed), structure.of_kind(Kind.SD, Kind.DISPERSION), fixed)
    if pairs is not None:
        _Guess(roles, pairs, values).fill()
    return values


def class_directions(roles: Roles, parameters: Ints) -> Floats:
    """(parameters, directions): ways to move a class's parameters that keep its cuts in order."""
    group = np.arange(len(parameters))
    cuts = roles.structure.of_kind(Kind.CUT)[parameters]
    for section in roles.problem.sections if cuts.any() else ():
        own = cuts & np.isin(parameters, section.terms.parameter)
        group[own] = group[own][:1]
    return 1.0 * (group[:, None] == np.unique(group))


def _contrasts(classes: int, count: int) -> Floats:
    """(count, classes): patterns of mean 0 and variance 1, uncorrelated while there is room."""
    waves = 1 + np.arange(count)[:, None] % max(classes - 1, 1)
    return np.sqrt(2) * np.cos(np.pi * waves * (np.arange(classes) + 0.5) / classes)


class _Guess:
    def __init__(self, roles: Roles, pairs: Pairs, values: Floats) -> None:
        self.roles, self.structure, self.pairs, self.values = roles, roles.structure, pairs, values
        self.fixed = self.structure.restrictions.fixed
        self.explained = np.zeros((len(pairs.design),) * 2)
        variables = self.structure.variables
        self.factors = np.zeros((len(variables), len(pairs.design)))  # on the marginal scale
        self.root = np.diag([values[v.sd] if v.sd >= 0 else 1.0 for v in variables])

    def fill(self) -> None:
        structure, restrictions = self.structure, self.structure.restrictions
        variables, owner = structure.variables, self.roles.loading_of
        levels = np.array([variable.level for variable in variables])
        loaded = np.zeros(len(variables), dtype=bool)
        loaded[owner[(owner >= 0) & np.isnan(self.fixed)]] = True
        origin = np.append(restrictions.origin, 1)
        # What a unit of each variable adds to each cell when its free loadings are zero.
        known, touched = np.zeros((2, len(self.pairs.design), len(variables)))
        for number in range(len(variables)):
            parameters, effects = self._effects(number)
            known[:, number], touched[:, number] = effects @ origin[parameters], effects.any(1)
        reached = touched.sum(0)

        # Outer levels and general factors first, so that the rest see what those leave.
        for number in np.lexsort((-reached, levels)):
            if loaded[number] and reached[number]:
                self._factor(number, touched[:, number] > 0, known[:, number])
        indicators = np.array([variable.indicator >= 0 for variable in variables])
        self._coefficients(known, ~loaded & ~indicators & known.any(0), levels)
        self._paths(reached == 0)
        self._write_root()
        self._correlate_factors(levels)
        for mixture in structure.mixtures:
            self._classes(mixture)

    def _effects(self, variable: int) -> tuple[Ints, Floats]:
        """The parameters that multiply a variable, and what a unit of each adds to each cell."""
        terms = self.roles.terms
        own = np.flatnonzero((terms.variable == variable) & (terms.covariate < 0))
        own = own[np.append(self.fixed, 1)[terms.parameter[own]] != 0]
        parameters = np.unique(terms.parameter[own])
        columns = self.pairs.design[:, terms.column[own]] * terms.weight[own]
        return parameters, columns @ (terms.parameter[own, None] == parameters)

    def _principal_axis(self, level: int, cells: Bools) -> Floats:
        """The factor on these cells that best explains what is left at this level.

        Its direction ``a`` maximises ``a' (precision * left) a``, with each cell's entry scaled by
        the root of its total precision; its variance is then fitted by weighted least squares.
        """
        at_level, block = self.pairs.by_level[level], np.ix_(cells, cells)
        precision = at_level.precision[block]
        weighted = precision * (at_level.covariance - self.explained)[block]
        length = np.sqrt(precision.sum(1) + 1e-3 * precision.sum(1).mean() + 1e-12)
        axis = np.linalg.eigh(weighted / np.outer(length, length))[1][:, -1] / length
        axis /= np.copysign(np.sqrt(np.mean(axis**2)), axis.sum())
        variance = axis @ weighted @ axis / (axis**2 @ precision @ axis**2 + 1)
        factor = np.zeros(len(cells))
        factor[cells] = axis * np.sqrt(max(variance, _LEAST_EFFECT**2))
        self.explained += np.outer(factor, factor)
        return factor

    def _conditional(self, factor: Floats) -> Floats:
        return factor / np.sqrt(
            1 - np.minimum(factor**2 / self.pairs.error_variance, _MOST_EXPLAINED)
        )

    def _factor(self, number: int, cells: Bools, known: Floats) -> None:
        """Loadings, and the SD if the constraints on them leave it the scale to carry."""
        variable, restrictions = self.structure.variables[number], self.structure.restrictions
        self.factors[number] = self._principal_axis(variable.level, cells)
        target = self._conditional(self.factors[number])
        own = self.roles.loading_of == number
        basis = restrictions.basis[own]
        basis = basis[:, basis.any(0)]
        parameters, effects = self._effects(number)
        free = effects @ (parameters[:, None] == np.flatnonzero(own)) @ basis
        sd = self.root[number, number] or 1.0
        if known.any():
            both = np.column_stack([known, free])
            scale = solve_scaled(both.T @ both, target @ both)[0]
            if scale < 0:
                target, self.factors[number] = -target, -self.factors[number]
            if variable.sd < 0 or np.isnan(self.fixed[variable.sd]):
                least = 0.05 * np.sqrt(np.mean(target[target != 0] ** 2)) / np.abs(known).max()
                sd = self.root[number, number] = max(abs(scale), least)
        steps = solve_scaled(free.T @ free, (target / sd - known) @ free)
        self.values[own] = restrictions.origin[own] + basis @ steps

    def _coefficients(self, known: Floats, waiting: Bools, levels: Ints) -> None:
        """Variables with known loadings vary equally in every direction that these span."""
        discrete = np.array([variable.sd < 0 for variable in self.structure.variables])
        together = self.structure.correlated | (discrete[:, None] & (levels[:, None] == levels))
        while waiting.any():
            block = together[waiting.argmax()] & waiting
            columns = known[:, block] / np.sqrt(np.count_nonzero(known[:, block], axis=0))
            self.root[np.ix_(block, block)] = _TYPICAL_EFFECT * inverse_root(columns.T @ columns)
            if np.count_nonzero(block) > 1:
                self._widen_unseen(known, block)
            waiting = waiting & ~block

    def _widen_unseen(self, known: Floats, block: Bools) -> None:
        error = self.pairs.error_variance
        seen = np.any([at_level.precision.diagonal() for at_level in self.pairs.by_level], axis=0)
        for number in np.flatnonzero(block & (np.count_nonzero(known, axis=0) == 1)):
            cell = np.abs(known[:, number]).argmax()
            if not seen[cell] and np.isfinite(error[cell]):
                effect = abs(known[cell, number]) * np.linalg.norm(self.root[number])
                self.root[number] *= _UNSEEN_EFFECT * np.sqrt(error[cell]) / effect

    def _paths(self, hidden: Bools) -> None:
        """A variable that acts only through others explains a fair part of each."""
        paths, root = self.structure.paths, self.root
        for target, source, parameter in sorted(
            paths, key=lambda path: self.structure.reach[:, path.source].sum()
        ):
            sd = self.structure.variables[source].sd
            if hidden[source] and abs(self.fixed[parameter]) > 0 and np.isnan(self.fixed[sd]):
                root[source, source] = (
                    _HIDDEN_PATH * np.linalg.norm(root[target]) / abs(self.fixed[parameter])
                )
        sds = np.linalg.norm(root, axis=1)
        for target, source, parameter in paths:
            if hidden[source] and np.isnan(self.fixed[parameter]) and sds[source]:
                self.values[parameter] = _HIDDEN_PATH * sds[target] / sds[source]

    def _write_root(self) -> None:
        structure, values = self.structure, self.values
        covariance = self.root @ self.root.T
        sds = np.sqrt(covariance.diagonal())
        first, second, correlations = arrow_table(structure.correlations)
        values[correlations] = np.nan_to_num(covariance[first, second] / sds[first] / sds[second])
        for variable, sd, row in zip(structure.variables, sds, self.root, strict=True):
            if variable.sd >= 0:
                values[variable.sd] = sd
            elif variable.locations:
                same = [
                    bool(v.locations) and v.level == variable.level for v in structure.variables
                ]
                patterns = _contrasts(len(variable.locations), sum(same))
                values[list(variable.locations)] = row[same] @ patterns

    def _correlate_factors(self, levels: Ints) -> None:
        first, second, parameters = arrow_table(self.structure.correlations)
        found = np.count_nonzero(self.factors, axis=1) > 0
        wanted = found[first] & found[second] & np.isnan(self.fixed[parameters])
        for level in np.unique(levels[first[wanted]]):
            own, at_level = wanted & (levels[first] == level), self.pairs.by_level[level]
            left = at_level.precision * (at_level.covariance - self.explained)
            precision = self.factors**2 @ at_level.precision @ self.factors.T**2
            shrunk = self.factors @ left @ self.factors.T / (precision + 1)
            estimates = shrunk[first, second] * own
            matrix = np.zeros(precision.shape)
            matrix[first, second] = matrix[second, first] = estimates
            # Shrunk until the correlation matrix is well clear of singular.
            excess = max(1, -np.linalg.eigvalsh(matrix)[0] / 0.9)
            self.values[parameters[own]] = estimates[own] / excess

    def _classes(self, mixture: Mixture) -> None:
        """Latent classes are spread along the first principal axes."""
        own = class_parameters(self.roles, mixture)
        own = own[:, self.roles.owner[own[0]] >= 0]
        if not own.size:
            return
        directions = class_directions(self.roles, own[0])
        parameters, effects = self._effects(self.roles.owner[own[0, 0]])
        free = effects @ (parameters[:, None] == own[0]) @ directions
        for pattern in _contrasts(mixture.classes, min(mixture.classes - 1, 2) * free.any()):
            target = self._conditional(self._principal_axis(mixture.level, free.any(1)))
            step = directions @ solve_scaled(free.T @ free, target @ free)
            self.values[own] += np.outer(pattern, step)
