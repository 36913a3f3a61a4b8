"""A model's parameters and latent variables, apart from any data.

The latent variables are ``eta = B eta + Gamma w + zeta``. Each ``zeta`` is linear in the engine's
dimensions ``u``: a standard normal for each variable of a normal level (through the lower Cholesky
factor, in declared order), and a class indicator for each class of a discrete level.
"""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.priors import Priors
from lvmodels.core.residual import ResidualCorrelation
from lvmodels.core.restrictions import Restrictions
from lvmodels.families.declarations import Range


class Kind(StrEnum):
    """A parameter's role. The text is printed."""

    FIXED = "fixed effect"
    CUT = "cut"
    LOADING = "loading"
    PATH = "path"
    SD = "sd"
    CORR = "corr"
    DISPERSION = "dispersion"  # sigma, alpha, shape: the predictor takes its logarithm
    PROBABILITY = "probability"  # of a guess; see `families.probability`
    ERROR_CORR = "residual corr"
    DECAY = "serial corr"  # of errors one unit of continuous time apart
    SCALE = "scale"
    LOCATION = "location"
    MEMBER = "member"
    ABSENT = "absent"  # only printed: the error of an item that equals its stand-in


_RANGES = {
    Kind.SD: Range.POSITIVE,
    Kind.DISPERSION: Range.POSITIVE,
    Kind.CORR: Range.CORRELATION,
    Kind.ERROR_CORR: Range.CORRELATION,
    Kind.DECAY: Range.PROPORTION,
    Kind.PROBABILITY: Range.PROPORTION,
}


@dataclass(frozen=True)
class Parameter:
    """A parameter's printed name, its role, and what it belongs to."""

    name: str
    kind: Kind
    responses: tuple[int, ...] = ()  # those whose predictors it enters, in `Design.responses`
    # Its item or category as printed, "y1" or "status[2]"; empty if long data's rows share it.
    item: str = ""
    # In `Structure.variables`: its variable or class indicator, a correlation's two, or a path's
    # target and then any latent source.
    variables: tuple[int, ...] = ()
    latent_class: int | None = None  # the class or mass point, from 0
    column: str | None = None  # the formula's column that it multiplies, if any
    intercept: bool = False  # that column is the constant
    predictor: str = ""  # the auxiliary predictor whose coefficient it is, such as "inflate"
    printed: Kind | None = None  # an item's parameters in ``structural`` act as another kind

    @property
    def printed_kind(self) -> Kind:
        """What it is to the user."""
        return self.printed or self.kind

    @property
    def range(self) -> Range:
        """An estimate can lie at an end of its range."""
        return _RANGES.get(self.kind, Range.REAL)


class Variable(NamedTuple):
    """A latent variable. Exactly one of ``sd``, ``locations`` and ``indicator`` is set."""

    name: str
    level: int
    sd: int = -1  # normal: the parameter that is its standard deviation
    locations: tuple[int, ...] = ()  # mass points: the parameter that is its value in each class
    indicator: int = -1  # latent classes: it is 1 in this class and 0 in the others


class Arrow(NamedTuple):
    """A parameter that joins a latent variable to another, or to a structural covariate."""

    target: int
    source: int
    parameter: int


@dataclass(frozen=True, eq=False)
class Mixture:
    """The classes of a discrete level.

    Locations have mean zero under the class probabilities at ``reference``. That restriction is
    not linear, so `Structure.restrictions` does not hold it.
    """

    level: int
    member: Ints  # (classes - 1, covariates): parameters of the log-odds against the first class
    reference: Floats  # (covariates,): the average row of the membership design

    @property
    def classes(self) -> int:
        return len(self.member) + 1


class Groups(NamedTuple):
    """Several groups, each with a copy of the ``plain`` model's latent variables, in turn.

    Their variables stand on the same dimensions; see `lvmodels.core.groups`.
    """

    labels: tuple[str, ...]
    numbers: Ints  # (groups, plain parameters): the parameter that plays each part in each group
    plain: "Structure"


@dataclass(frozen=True, eq=False)
class Structure:
    """Every printed parameter, fixed ones included, and the part each plays.

    A vector over ``parameters`` is called ``values`` throughout.
    """

    parameters: tuple[Parameter, ...]
    restrictions: Restrictions
    variables: tuple[Variable, ...] = ()
    correlations: tuple[Arrow, ...] = ()
    paths: tuple[Arrow, ...] = ()  # B
    regressions: tuple[Arrow, ...] = ()  # Gamma; sources number the structural covariates
    mixtures: tuple[Mixture, ...] = ()
    # (items, factors) loading parameters that are determined only up to rotation
    exploratory: Ints | None = None
    # (variables, variables): the Cholesky factor of a fit's correlations, if a distant origin puts
    # them too near 1 to determine it. It serves only for correlations that it reproduces.
    correlation_root: Floats | None = None
    residual: ResidualCorrelation | None = None  # without one, errors are independent
    groups: Groups | None = None
    priors: Priors | None = None
    truncated: bool = False  # a cluster with only zeros could not be in the data

    @cached_property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @cached_property
    def aliases(self) -> dict[str, int]:
        """The parameter that each name means. A correlation may name its two in either order."""
        numbers = {name: number for number, name in enumerate(self.names)}
        if self.groups:
            for label, row in zip(self.groups.labels, self.groups.numbers.tolist(), strict=True):
                for name, number in self.groups.plain.aliases.items():
                    numbers.setdefault(f"{name}@{label}", row[number])
            return numbers
        for later, earlier, parameter in self.correlations:
            turned = f"corr[{self.variables[later].name},{self.variables[earlier].name}]"
            numbers.setdefault(turned, parameter)
        for parameter in self.residual.parameters.tolist() if self.residual else ():
            turned = re.sub(r"\[(.*),(.*)\]", r"[\2,\1]", self.names[parameter])
            numbers.setdefault(turned, parameter)
        return numbers

    @property
    def plain(self) -> "Structure":
        """The model of one group, without its restrictions; or this one, if it has no groups."""
        return self.groups.plain if self.groups else self

    @property
    def n_groups(self) -> int:
        return len(self.groups.labels) if self.groups else 1

    @cached_property
    def shared(self) -> Bools:
        """The parameters that serve several groups."""
        if self.groups is None:
            return np.zeros(len(self.parameters), dtype=bool)
        return np.bincount(self.groups.numbers.ravel()) > 1

    @cached_property
    def of_groups(self) -> list["Structure"]:
        """Each group's own structure, with the restrictions that involve no other group."""
        assert self.groups is not None
        plain, root, structures = self.groups.plain, self.correlation_root, []
        count = len(plain.variables)
        levels = zip(plain.variables, self.variables, strict=False)
        variables = tuple(own._replace(level=one.level) for own, one in levels)
        for group, numbers in enumerate(self.groups.numbers):
            own = slice(group * count, (group + 1) * count)
            structures.append(
                replace(
                    plain,
                    restrictions=self.restrictions.among(numbers),
                    variables=variables,
                    correlation_root=None if root is None else root[own, own],
                    truncated=self.truncated,
                )
            )
        return structures

    def of_kind(self, *kinds: Kind) -> Bools:
        return np.array([parameter.kind in kinds for parameter in self.parameters], dtype=bool)

    def printed_as(self, *kinds: Kind) -> Bools:
        return np.array([one.printed_kind in kinds for one in self.parameters], dtype=bool)

    def of_range(self, *ranges: Range) -> Bools:
        return np.array([parameter.range in ranges for parameter in self.parameters], dtype=bool)

    @cached_property
    def has_prior(self) -> Bools:
        return np.isin(np.arange(len(self.parameters)), self.priors.numbers if self.priors else [])

    @cached_property
    def absent_errors(self) -> Bools:
        """The sigmas that are fixed at 0."""
        return self.of_kind(Kind.DISPERSION) & (self.restrictions.fixed == 0)

    @property
    def joint_errors(self) -> bool:
        """Whether a subject's responses have only a joint density, even given its dimensions."""
        return self.residual is not None or bool(self.absent_errors.any())

    @cached_property
    def dimension_levels(self) -> Ints:
        """The level of each dimension: normal variables in order, then each mixture's classes."""
        if self.groups:
            return self.of_groups[0].dimension_levels
        normal = [variable.level for variable in self.variables if variable.sd >= 0]
        classes = [mixture.level for mixture in self.mixtures for _ in range(mixture.classes)]
        return np.array(normal + classes, dtype=int)

    @cached_property
    def normal_dimensions(self) -> Bools:
        """Which dimensions are normal; the others are class indicators."""
        return ~np.isin(self.dimension_levels, [mixture.level for mixture in self.mixtures])

    @cached_property
    def own_dimensions(self) -> Bools:
        """(variables, dimensions): a variable's own normal, or the classes where it is not zero."""
        if self.groups:
            return np.tile(self.groups.plain.own_dimensions, (len(self.groups.labels), 1))
        own = np.zeros((len(self.variables), len(self.dimension_levels)), dtype=bool)
        normal = 0
        for row, variable in zip(own, self.variables, strict=True):
            if variable.sd >= 0:
                row[normal] = True
                normal += 1
            else:
                classes = np.flatnonzero(self.dimension_levels == variable.level)
                row[classes if variable.locations else classes[variable.indicator]] = True
        return own

    @cached_property
    def correlated(self) -> Bools:
        """(variables, variables): joined by a chain of correlations that are not fixed at zero."""
        direct = self._pattern(self.correlations)
        return _closure(direct | direct.T)

    @cached_property
    def reach(self) -> Bools:
        """(variables, variables): where ``inverse(I - B)`` can be other than zero."""
        return _closure(self._pattern(self.paths))

    def correlation_matrix(self, values: Floats) -> Floats:
        """(variables, variables): the correlations of the disturbances."""
        first, second, parameters = arrow_table(self.correlations)
        matrix = np.eye(len(self.variables))
        matrix[first, second] = matrix[second, first] = values[parameters]
        return matrix

    def dimension_pattern(self, on_factors: bool = False) -> Bools:
        """(variables, dimensions): where a latent variable can depend on a dimension.

        With ``on_factors`` a normal dimension is its variable's standardised ``zeta``, so the
        dimensions are correlated and no Cholesky factor is applied.
        """
        mixing = np.eye(len(self.variables), dtype=bool) if on_factors else np.tril(self.correlated)
        absent = [v.sd >= 0 and self.restrictions.fixed[v.sd] == 0 for v in self.variables]
        mixing[np.array(absent, dtype=bool)] = False
        return self.reach @ mixing @ self.own_dimensions

    def _pattern(self, links: tuple[Arrow, ...]) -> Bools:
        pattern = np.zeros((len(self.variables),) * 2, dtype=bool)
        for link in links:
            pattern[link.target, link.source] = self.restrictions.fixed[link.parameter] != 0
        return pattern


def _closure(direct: Bools) -> Bools:
    reached = direct | np.eye(len(direct), dtype=bool)
    for _ in range(len(direct).bit_length()):
        reached = 1.0 * reached @ reached > 0  # products of booleans are slow
    return reached


def arrow_table(links: tuple[Arrow, ...]) -> Ints:
    """(3, links): targets, sources and parameters."""
    return np.array(links, dtype=int).reshape(-1, 3).T
