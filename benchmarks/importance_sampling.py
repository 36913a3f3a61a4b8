"""The likelihood of a crossed model by importance sampling, using nothing from lvmodels.

Given the other groupings' effects, the first grouping's units are independent, and each is
integrated by the trapezoid rule. The others are drawn from the normal approximation to their
marginal posterior, shifted for its skewness. Every point uses the same quasi-random draws, so the
result can be differenced.
"""

from itertools import combinations

import numpy as np
from scipy import sparse, special, stats

# In posterior SDs, by a unit's number of effects: the rule's step and its reach. Like responses
# give a posterior a steep side, so the step times an effect's own SD is at most the third figure.
GRIDS = {1: (0.55, 8.0, 1.0), 2: (0.85, 6.0, 1.4)}
PILOT_PAIRS = 128


def logit(y, eta, slopes=False):
    if slopes:
        chance = special.expit(eta)
        return y - chance, chance * (1 - chance)
    return y * eta - np.maximum(eta, 0) - np.log1p(np.exp(-np.abs(eta)))


def probit(y, eta, slopes=False):
    sign = 2 * y - 1
    value = special.log_ndtr(sign * eta)
    if slopes:
        hazard = np.exp(stats.norm.logpdf(eta) - value)
        return sign * hazard, hazard * (hazard + sign * eta)
    return value


def poisson(y, eta, slopes=False):
    mean = np.exp(eta)
    return (y - mean, mean) if slopes else y * eta - mean - special.gammaln(y + 1)


class ImportanceSampler:
    """``predictor(values)`` gives the fixed part and the multipliers of standard normal effects.

    Those are (rows, effects of a unit) for the first grouping, and (rows, effects) for the rest.
    """

    def __init__(self, density, y, unit, predictor, values):
        self.density, self.y, self.predictor = density, y, predictor
        self.unit = np.unique(unit, return_inverse=True)[1]
        self.sums = sparse.csr_array((np.ones(len(y)), (self.unit, np.arange(len(y)))))
        fixed, own, rest = predictor(values)
        count, units = own.shape[1], self.sums.shape[0]
        longest, reach, across = GRIDS[count]
        step = across / np.sqrt(np.mean(own**2, axis=0)).clip(across / longest)
        axes = [np.arange(-int(reach / one), int(reach / one) + 1) * one for one in step]
        grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, count)
        grid = grid[np.linalg.norm(grid, axis=1) <= reach]
        mean, cov = np.zeros((units, 1, count)), np.tile(np.eye(count), (units, 1, 1))
        self.mode, self.pull, self.known = np.zeros(rest.shape[1]), 0 * own, fixed
        for turn in range(25):
            root = np.linalg.cholesky(cov)
            self.nodes = mean + grid @ root.swapaxes(1, 2)
            self.log_volume = np.log(np.linalg.det(root * step / np.sqrt(2 * np.pi)))[:, None]
            if turn > 6:
                self.mode = self.proposal(fixed, own, rest, steps=1)[0]
            known = fixed + rest @ self.mode
            nodes, eta, joint = self.at_nodes(known, own)
            weight = special.softmax(joint, axis=1)
            mean = weight[:, None] @ nodes
            away = nodes - mean
            cov = 0.8 * (away.swapaxes(1, 2) * weight[:, None]) @ away + 0.2 * cov
            curvature = (density(y[:, None], eta, slopes=True)[1] * weight[self.unit]).sum(axis=1)
            information = self.sums @ np.einsum("n,nj,nk->njk", curvature, own, own).reshape(
                len(y), -1
            )
            spread = np.linalg.inv(information.reshape(cov.shape) + np.eye(count))
            self.pull = np.einsum("njk,nk,n->nj", spread[self.unit], own, curvature)
            self.known = known
        # A trend in the log weights is a shift of the mean.
        self.shift = 0
        up, down = self.log_weights(values, PILOT_PAIRS)
        self.shift = np.linalg.lstsq(self.normals(PILOT_PAIRS), (up - down) / 2, rcond=None)[0]

    def at_nodes(self, known, own):
        """The nodes, which follow a change in the known part; the predictors; each unit's terms."""
        nodes = self.nodes - (self.sums @ (self.pull * (known - self.known)[:, None]))[:, None]
        eta = known[:, None] + sum(
            z[self.unit] * one[:, None]
            for z, one in zip(nodes.transpose(2, 0, 1), own.T, strict=True)
        )
        prior = self.log_volume - np.einsum("uqk,uqk->uq", nodes, nodes) / 2
        return nodes, eta, self.sums @ self.density(self.y[:, None], eta) + prior

    def proposal(self, fixed, own, rest, steps=3):
        """The mode of the other effects' marginal posterior, and its precision."""
        mode, (rows, columns) = self.mode, np.nonzero(rest)
        shape = self.sums.shape[0] * len(mode), len(self.y)
        cells = sparse.csr_array(
            (rest[rows, columns], (self.unit[rows] * len(mode) + columns, rows)), shape
        )
        for _ in range(steps):
            _, eta, joint = self.at_nodes(fixed + rest @ mode, own)
            weight = special.softmax(joint, axis=1)
            slope, curvature = self.density(self.y[:, None], eta, slopes=True)
            by_row = weight[self.unit]
            mean_slope = (slope * by_row).sum(axis=1)
            spread = cells @ ((slope - mean_slope[:, None]) * np.sqrt(by_row))
            spread = spread.reshape(len(weight), len(mode), -1)
            precision = np.eye(len(mode)) + (rest.T * (curvature * by_row).sum(axis=1)) @ rest
            precision -= np.tensordot(spread, spread, [(0, 2), (0, 2)])
            step = np.linalg.solve(precision, rest.T @ mean_slope - mode)
            mode = mode + step / max(1, np.abs(rest @ step).max())
        return mode, precision

    def normals(self, pairs):
        return stats.norm.ppf(stats.qmc.Sobol(len(self.mode), seed=0).random(pairs))

    def draws(self, values, pairs):
        """Each draw's effects, the log of prior over proposal, and `at_nodes`."""
        fixed, own, rest = self.predictor(values)
        mode, precision = self.proposal(fixed, own, rest)
        z, root = self.normals(pairs), np.linalg.cholesky(precision)
        z = np.vstack([z, -z])
        effects = mode + np.linalg.solve(root.T, (z + self.shift).T).T
        logs = (z**2 - effects**2).sum(axis=1) / 2 - np.log(root.diagonal()).sum()
        for one, log in zip(effects, logs, strict=True):
            yield one, log, self.at_nodes(fixed + rest @ one, own)

    def log_weights(self, values, pairs):
        """(2, pairs): those of antithetic draws."""
        found = []
        for _, log, (_, _, joint) in self.draws(values, pairs):
            peak = joint.max(axis=1)
            found.append(log + np.sum(peak + np.log(np.exp(joint - peak[:, None]).sum(axis=1))))
        return np.reshape(found, (2, pairs))

    def posterior(self, values, pairs, mean):
        """Means and SDs of the first grouping's effects and of the rest, and each row's mean."""
        found, chances = [], special.softmax(self.log_weights(values, pairs).ravel())
        for effects, _, (nodes, eta, joint) in self.draws(values, pairs):
            weight = special.softmax(joint, axis=1)
            first = np.einsum("uq,puqk->puk", weight, [nodes, nodes**2])
            found.append((first, [effects, effects**2], (mean(eta) * weight[self.unit]).sum(1)))
        *moments, rows = (np.tensordot(chances, own, 1) for own in zip(*found, strict=True))
        return *((one, np.sqrt(two - one**2)) for one, two in moments), rows

    def loglike(self, values, pairs):
        """The log-likelihood, and its Monte Carlo standard error if the draws were independent."""
        logs = self.log_weights(values, pairs)
        weights = np.exp(logs - logs.max()).mean(axis=0)
        return logs.max() + np.log(weights.mean()), weights.std() / weights.mean() / pairs**0.5

    def derivatives(self, values, steps, pairs):
        """The score and the information along each row of ``steps``, by central differences."""

        def sides(step):
            return [self.loglike(values + sign * step, pairs)[0] for sign in (1, -1)]

        centre, (up, down) = self.loglike(values, pairs)[0], np.transpose([*map(sides, steps)])
        bends = np.diag(up + down - 2 * centre)
        for i, j in combinations(range(len(steps)), 2):
            both = sum(sides(steps[i] + steps[j])) - 2 * centre
            bends[i, j] = bends[j, i] = (both - bends[i, i] - bends[j, j]) / 2
        return (up - down) / 2, -bends
