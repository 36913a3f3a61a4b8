"""The means and covariances that a model implies for its latent variables and predictors.

The latent variables are ``eta = B eta + Gamma w + zeta``, so with ``T = inverse(I - B)``::

    E(eta | w) = T Gamma w + T E(zeta)        Cov(eta | w) = T Cov(zeta) T'

Everything here takes values with any leading axes and is analytic in them, so that
`lvmodels.core.differentiation.gradients` differentiates any function of it exactly.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Section
from lvmodels.core.structure import Arrow, Kind, Structure, arrow_table
from lvmodels.families.probability import predictor_at

# Added to a divisor or under a logarithm, so that a variance of zero gives zero and not NaN.
NEAR_ZERO = 1e-200


class LatentDistribution:
    """The first two moments of the latent variables, given the structural covariates ``w``.

    Over covariates whose covariance is ``S``, the covariance is ``cov + slopes S slopes'``.

    Parameters
    ----------
    values : (..., parameters)
    variables : optional
        Those to describe, in this order; by default all.
    shares : optional
        For each mixture, (..., classes) probabilities; by default those at its reference row.
    """

    def __init__(
        self,
        structure: Structure,
        values: Floats,
        variables: Ints | None = None,
        shares: Sequence[Floats] | None = None,
    ) -> None:
        self._structure, self._values = structure, values
        chosen = np.arange(len(structure.variables)) if variables is None else variables
        causes = np.setdiff1d(np.flatnonzero(structure.reach[chosen].any(axis=0)), chosen)
        # The work is done on the chosen variables, followed by others that have paths to them.
        self._chosen, self._among = slice(len(chosen)), np.append(chosen, causes)
        self._variables = [structure.variables[number] for number in self._among]
        self._place = places(self._among, len(structure.variables))
        if shares is None:
            log_odds = [values[..., one.member] @ one.reference for one in structure.mixtures]
            shares = list(map(shares_from_log_odds, log_odds))
        self._shares = shares

    @cached_property
    def mean(self) -> Floats:
        """(..., variables) at ``w = 0``."""
        return (self._effects @ self._disturbances[0][..., None])[..., 0]

    @cached_property
    def slopes(self) -> Floats:
        """(..., variables, structural covariates): ``T Gamma``, the total effects of ``w``."""
        return self._effects @ self._regressions

    def level_slopes(self, level: int) -> Floats:
        """The part of `slopes` that enters through the variables of one level."""
        return self._effects @ (self._regressions * self._at(level)[:, None])

    @cached_property
    def cov(self) -> Floats:
        """(..., variables, variables)"""
        return self._through_paths(self._disturbances[1])

    def level_cov(self, level: int) -> Floats:
        """The part of `cov` that comes from the disturbances of one level. The parts add up."""
        return self._through_paths(self._disturbances[1] * self._at(level))

    @property
    def disturbance_cov(self) -> Floats:
        """(..., variables, variables): ``Cov(zeta)``."""
        return self._disturbances[1][..., self._chosen, self._chosen]

    def _at(self, level: int) -> Bools:
        return np.array([variable.level == level for variable in self._variables], dtype=bool)

    @cached_property
    def _regressions(self) -> Floats:
        links = self._structure.regressions
        count = max((link.source for link in links), default=-1) + 1
        return self._matrix(links, np.arange(count), count)

    def _through_paths(self, cov: Floats) -> Floats:
        if not self._structure.paths:
            return cov
        return self._effects @ cov @ self._effects.swapaxes(-2, -1)

    @cached_property
    def _effects(self) -> Floats:
        """The chosen rows of ``T = I + B + B B + ...``, which ends since paths have no cycle."""
        size, links = len(self._among), self._structure.paths
        total = np.eye(size)
        if links:
            paths = self._matrix(links, self._place, size)
            for _ in {link.target for link in links}:
                total = np.eye(size) + paths @ total
        return total[..., self._chosen, :]

    @cached_property
    def _disturbances(self) -> tuple[Floats, Floats]:
        """The mean and covariance of ``zeta``.

        Normal variables have the covariance ``sd sd' * corr``. Discrete ones, which take the
        values ``A[:, k]`` with probability ``p[k]``, have ``A p`` and ``A (diag(p) - p p') A'``.
        """
        structure, values, size = self._structure, self._values, len(self._among)
        sd = np.array([variable.sd for variable in self._variables], dtype=int)
        sds = values[..., sd] * (sd >= 0)
        corr = self._matrix(structure.correlations, self._place, size)
        cov = (np.eye(size) + corr + corr.swapaxes(-2, -1)) * sds[..., None] * sds[..., None, :]
        mean = np.zeros_like(sds)
        for mixture, shares in zip(structure.mixtures, self._shares, strict=True):
            points = np.zeros((*sds.shape, mixture.classes), values.dtype)
            for row, variable in enumerate(self._variables):
                if variable.level == mixture.level and variable.locations:
                    points[..., row, :] = values[..., list(variable.locations)]
                elif variable.level == mixture.level:
                    points[..., row, variable.indicator] = 1
            centre = (points * shares[..., None, :]).sum(axis=-1)
            points = points - centre[..., None]
            mean = mean + centre
            cov = cov + (points * shares[..., None, :]) @ points.swapaxes(-2, -1)
        return mean, cov

    def _matrix(self, links: tuple[Arrow, ...], columns: Ints, width: int) -> Floats:
        """The links' values, targets by sources; ``columns`` places the sources."""
        target, source, parameter = arrow_table(links)
        row, column = self._place[target], columns[source]
        kept = (row >= 0) & (column >= 0)
        matrix = np.zeros((*self._values.shape[:-1], len(self._among), width), self._values.dtype)
        matrix[..., row[kept], column[kept]] = self._values[..., parameter[kept]]
        return matrix


class AverageTerms(NamedTuple):
    """Predictors at average covariates. Each term adds ``weight * parameter * source`` to one.

    Parameters and sources are as in `lvmodels.core.problem.Terms`.
    """

    predictor: Ints
    parameter: Ints
    variable: Ints
    covariate: Ints
    weight: Floats

    @classmethod
    def of(cls, section: Section, averaging: Any, numbers: Ints) -> "AverageTerms":
        """The averages that a (cells, design rows) matrix takes of a section's predictors.

        ``numbers`` is (cells, the section's predictors): the number that each average is given.
        """
        terms, found = section.terms, []
        for predictor, own in zip(section.predictors, numbers.T, strict=True):
            column = terms.column - predictor.start
            inside = np.flatnonzero((column >= 0) & (column < predictor.design.shape[1]))
            weights = (averaging @ predictor.design)[:, column[inside]] * terms.weight[inside]
            cell, term = np.nonzero(weights)
            parameter, variable, covariate = (array[inside[term]] for array in terms[1:4])
            found.append(cls(own[cell], parameter, variable, covariate, weights[cell, term]))
            if predictor.offset is not None:
                none = np.full(len(own), -1)
                found.append(cls(own, none, none, none, averaging @ predictor.offset))
        return cls.joined(found)

    @classmethod
    def joined(cls, parts: Sequence["AverageTerms"]) -> "AverageTerms":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class AveragePredictors:
    """``count`` predictors, each ``constant + loadings @ eta``, for a stack of values.

    Loadings are given for the predictors in ``rows``, on the latent ``variables``.
    """

    def __init__(
        self, structure: Structure, terms: AverageTerms, count: int, rows: Ints, variables: Ints
    ) -> None:
        self._structure, self._shape = structure, (len(rows), len(variables))
        row = places(rows, count)[terms.predictor]
        column = places(variables, len(structure.variables) + 1)[terms.variable]
        width = len(structure.parameters) + 1

        def summing(chosen: Bools, targets: Ints, height: int) -> Any:
            at = (targets[chosen], terms.parameter[chosen] % width)
            return sparse.csr_array((terms.weight[chosen], at), (height, width))

        self._constants = summing(terms.variable < 0, terms.predictor, count)
        direct = (row >= 0) & (column >= 0) & (terms.covariate < 0)
        self._loadings = summing(direct, row * len(variables) + column, len(rows) * len(variables))
        own = np.flatnonzero((column >= 0) & (terms.covariate >= 0))
        self._indirect = terms.parameter[own], column[own], terms.covariate[own]
        at = (terms.predictor[own], np.arange(len(own)))
        self._explained = sparse.csr_array((terms.weight[own], at), (count, len(own)))

    def at(self, values: Floats, slopes: Floats | None = None) -> tuple[Floats, Floats]:
        """The (stack, predictors) constants and the (stack, rows, variables) loadings.

        Given `LatentDistribution.slopes`, the constants include the average of
        ``loadings @ slopes @ w``, which is the part that the structural covariates explain.
        """
        by_parameter = multipliers(self._structure, values).T
        constants = self._constants @ by_parameter
        if slopes is not None:
            parameter, variable, covariate = self._indirect
            products = by_parameter[parameter] * slopes[:, variable, covariate].T
            constants = constants + self._explained @ products
        return constants.T, (self._loadings @ by_parameter).T.reshape(len(values), *self._shape)


def multipliers(structure: Structure, values: Floats) -> Floats:
    """What each parameter puts into a term: itself, a logarithm or `predictor_at`; and last, 1."""
    found = np.concatenate([values, np.ones((*values.shape[:-1], 1))], axis=-1)
    logs = np.flatnonzero(structure.of_kind(Kind.DISPERSION))
    found[..., logs] = np.log(values[..., logs] + NEAR_ZERO)
    odds = np.flatnonzero(structure.of_kind(Kind.PROBABILITY))
    found[..., odds] = predictor_at(values[..., odds] + NEAR_ZERO) * (values[..., odds].real > 0)
    return found


def shares_from_log_odds(log_odds: Floats) -> Floats:
    """(..., classes) probabilities, from the later classes' log-odds against the first."""
    log_odds = np.insert(log_odds, 0, 0, axis=-1)
    odds = np.exp(log_odds - log_odds.real.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def sds_and_corr(cov: Floats) -> tuple[Floats, Floats]:
    """A variable with no variance is uncorrelated with the others."""
    variances = np.diagonal(cov, axis1=-2, axis2=-1)
    sds = np.sqrt(np.where(variances.real > 0, variances, 0))
    corr = cov / (sds[..., None] * sds[..., None, :] + NEAR_ZERO)
    return sds, np.where(np.eye(sds.shape[-1], dtype=bool), 1, corr)


def places(chosen: Ints, size: int) -> Ints:
    """Where each of ``size`` numbers stands among the chosen, or -1."""
    found = np.full(size, -1)
    found[chosen] = np.arange(len(chosen))
    return found
