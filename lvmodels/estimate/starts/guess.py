"""A first guess at the latent part, with the right signs and about the right sizes."""

from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import class_parameters
from lvmodels.core.linear_algebra import inverse_root, solve_scaled
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind, Mixture, Structure, arrow_table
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
# The correlation of a factor with a cell that stands for it, on the way to a Heywood case.
_ANCHORED = 0.98
# A varied guess gives random coefficients effects between these, evenly in the logarithm.
_VARIED_EFFECTS = (0.05, 5.0)


class Variation(NamedTuple):
    """How a guess departs from the best one. What is not given here is left to chance."""

    rng: np.random.Generator
    effects: dict[int, float] | None = None  # of random coefficients, at levels where not typical
    anchor: int | None = None  # the cell that is to stand for a factor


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


def plain_values(structure: Structure) -> Floats:
    """Ones for SDs and dispersions, 0.2 for guesses and zeros for the rest, unless fixed."""
    fixed = structure.restrictions.fixed
    plain = structure.of_kind(Kind.SD, Kind.DISPERSION) + 0.2 * structure.of_kind(Kind.PROBABILITY)
    return np.where(np.isnan(fixed), plain, fixed)


class Guess:
    """Its ``values`` need not satisfy the constraints."""

    def __init__(self, roles: Roles, pairs: Pairs, variation: Variation | None = None) -> None:
        self.roles, self.structure, self.pairs = roles, roles.structure, pairs
        self.values, self._variation = plain_values(self.structure), variation
        self.fixed = self.structure.restrictions.fixed
        self._anchor = variation.anchor if variation else None
        self._cells: dict[int, Bools] = {}  # those that each factor reaches
        self.explained = np.zeros((len(pairs.design),) * 2)
        variables = self.structure.variables
        self.factors = np.zeros((len(variables), len(pairs.design)))  # on the marginal scale
        self.root = np.diag([self.values[v.sd] if v.sd >= 0 else 1.0 for v in variables])
        self._fill()

    @property
    def anchors(self) -> Ints:
        """The cells that could stand for a factor."""
        return np.flatnonzero(np.any(list(self._cells.values()), axis=0))

    def rivalry(self) -> float:
        """The strength of the best factor that was left out, over that of the one it would oust.

        It is 1 if factors overlap in part, as in a bifactor model, and so can trade their roles.
        """
        ratios, variables = [0.0], self.structure.variables
        for number, cells in self._cells.items():
            level, factor = variables[number].level, self.factors[number, cells]
            if self.structure.exploratory is None and any(
                other != number and variables[other].level == level and (own & cells).sum() > 1
                for other, own in self._cells.items()
            ):
                return 1.0
            weighted, precision, length = self._left(level, cells)
            own = precision * np.outer(factor, factor)
            left, strength = np.linalg.eigvalsh([weighted, own] / np.outer(length, length))[:, -1]
            ratios += [left / strength if strength > 0 else 0.0, self._closest_pair(level, cells)]
        return max(ratios)

    def _closest_pair(self, level: int, cells: Bools) -> float:
        """The largest squared partial correlation of continuous cells, less two standard errors.

        A factor can leave all other cells for such a pair.
        """
        at_level = self.pairs.by_level[level]
        cells = cells & np.isinf(self.pairs.error_variance) & (at_level.precision.diagonal() == 0)
        block = np.ix_(cells, cells)
        unique = np.maximum(1 - self.explained.diagonal()[cells], _LEAST_EFFECT**2)
        left = np.abs(at_level.covariance - self.explained)[block]
        clear = left / np.sqrt(np.outer(unique, unique)) - 2 / np.sqrt(at_level.precision[block])
        return float(clear.max(initial=0)) ** 2

    def _fill(self) -> None:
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
        order = np.lexsort((-reached, levels))
        if self._variation and self._variation.rng.random() < 0.5:
            order = np.lexsort((self._variation.rng.random(len(levels)), levels))
        for number in order:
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

    def _left(self, level: int, cells: Bools) -> tuple[Floats, Floats, Floats]:
        """Unexplained covariances times their precision, that precision, and its root by cell."""
        at_level, block = self.pairs.by_level[level], np.ix_(cells, cells)
        precision = at_level.precision[block]
        length = np.sqrt(precision.sum(1) + 1e-3 * precision.sum(1).mean() + 1e-12)
        return precision * (at_level.covariance - self.explained)[block], precision, length

    def _principal_axis(self, level: int, cells: Bools) -> Floats:
        """The factor on these cells that best explains what is left at this level.

        Its direction ``a`` maximises ``a' (precision * left) a``, with each cell's entry scaled by
        the root of its total precision; its variance is then fitted by weighted least squares.
        A varied guess mixes the leading directions at random.
        """
        weighted, precision, length = self._left(level, cells)
        spectrum, axes = np.linalg.eigh(weighted / np.outer(length, length))
        axis = axes[:, -1] / length
        if self._variation and spectrum[-1] > 0:
            shares = self._variation.rng.standard_normal(len(spectrum)) * spectrum.clip(0) ** 0.25
            axis = axes @ shares / length
        axis /= np.copysign(np.sqrt(np.mean(axis**2)), axis.sum())
        variance = axis @ weighted @ axis / (axis**2 @ precision @ axis**2 + 1)
        factor = np.zeros(len(cells))
        factor[cells] = axis * np.sqrt(max(variance, _LEAST_EFFECT**2))
        self.explained += np.outer(factor, factor)
        return factor

    def _anchored_axis(self, level: int, cells: Bools, anchor: int) -> Floats:
        """The factor that is nearly what is left of one cell."""
        at_level, error = self.pairs.by_level[level], self.pairs.error_variance[anchor]
        left = (at_level.covariance - self.explained)[anchor] * (at_level.precision[anchor] > 0)
        if not at_level.precision[anchor, anchor]:
            whole = _MOST_EXPLAINED * error if np.isfinite(error) else 1.0
            left[anchor] = whole - self.explained[anchor, anchor]
        left[anchor] = max(left[anchor], np.abs(left).max(), _LEAST_EFFECT**2)
        factor = _ANCHORED * cells * left / np.sqrt(left[anchor])
        self.explained += np.outer(factor, factor)
        return factor

    def _axis(self, level: int, cells: Bools) -> Floats:
        if self._variation and self._variation.anchor is not None:
            anchor, rng = self._anchor, self._variation.rng
            if anchor is not None and cells[anchor]:
                self._anchor = None
                return self._anchored_axis(level, cells, anchor)
            if rng.random() < 0.5:
                return self._anchored_axis(level, cells, rng.choice(np.flatnonzero(cells)))
        return self._principal_axis(level, cells)

    def _conditional(self, factor: Floats) -> Floats:
        return factor / np.sqrt(
            1 - np.minimum(factor**2 / self.pairs.error_variance, _MOST_EXPLAINED)
        )

    def _factor(self, number: int, cells: Bools, known: Floats) -> None:
        """Loadings, and the SD if the constraints on them leave it the scale to carry."""
        variable, restrictions = self.structure.variables[number], self.structure.restrictions
        self.factors[number], self._cells[number] = self._axis(variable.level, cells), cells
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
            shape = self._shape(levels[block][0], columns.shape[1])
            self.root[np.ix_(block, block)] = inverse_root(columns.T @ columns) @ shape
            if np.count_nonzero(block) > 1 and not self._variation:
                self._widen_unseen(known, block)
            waiting = waiting & ~block

    def _shape(self, level: int, size: int) -> Floats:
        """A root of the covariance of effects whose columns are orthonormal."""
        if not self._variation:
            return _TYPICAL_EFFECT * np.eye(size)
        rng, effects, _ = self._variation
        if effects is not None:
            return effects.get(level, _TYPICAL_EFFECT) * np.eye(size)
        turn = np.linalg.qr(rng.standard_normal((size, size)))[0]
        least, most = _VARIED_EFFECTS
        return turn * least * (most / least) ** rng.random(size)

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
