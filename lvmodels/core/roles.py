"""How the parameters act on the latent variables and the predictors."""

from functools import cached_property

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Problem, Section
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Kind, Structure

# A residual SD of this share of the response's changes variances by 1e-12, and leaves the Hessian
# four digits. Other dispersions are lost in rounding at the second.
_LEAST_SIGMA, _LEAST_DISPERSION = 1e-6, 1e-30


def column_sizes(section: Section) -> Floats:
    """Each column's root mean square, in units of a large change in its predictor."""
    sizes = np.zeros(section.n_columns)
    for predictor, unit in zip(section.predictors, section.predictor_units, strict=True):
        squares = np.einsum("ij,ij->j", predictor.design, predictor.design)
        size = np.sqrt(squares / max(len(predictor.design), 1)) / unit
        sizes[predictor.columns] = np.maximum(sizes[predictor.columns], size)
    return sizes


def spans(problem: Problem) -> Floats:
    """For each parameter, the widest range of a column that it multiplies."""
    widest = np.zeros(len(problem.structure.parameters) + 1)
    for section in problem.sections:
        columns, terms = np.zeros(section.n_columns), section.terms
        for predictor in section.predictors:
            columns[predictor.columns] = np.ptp(predictor.design, axis=0)
        np.maximum.at(widest, terms.parameter, columns[terms.column])
    return widest[:-1]


def dispersion_units(problem: Problem) -> Floats:
    """For each parameter that is a normal response's SD, the response's own SD; otherwise 0."""
    units = np.zeros(len(problem.structure.parameters) + 1)
    for section in problem.sections:
        if section.family.unwrapped.normal and len(section.y):
            own = section.terms.parameter[section.terms.column >= section.predictors[1].start]
            units[own] = np.fmax(units[own], section.predictor_units[0])
    return units[:-1] * problem.structure.of_kind(Kind.DISPERSION)


def least_dispersions(problem: Problem) -> Floats:
    """For each parameter, what stands in for it if it is a dispersion of zero."""
    units = dispersion_units(problem)
    return np.where(units > 0, _LEAST_SIGMA * units, _LEAST_DISPERSION)


def cut_gaps(problem: Problem) -> Floats:
    """(gaps, parameters): the distances between neighbouring cuts at the average row, by class."""
    size = len(problem.structure.parameters)
    gaps = [np.zeros((0, size))]
    for section in problem.sections:
        family = section.family
        if not family.cumulative:
            continue
        averages = np.zeros((family.n_cuts, section.n_columns))
        for row, cut in zip(averages, section.predictors[family.cuts], strict=True):
            row[cut.columns] = cut.design.mean(0)
        terms = section.terms
        by_term = np.diff(averages, axis=0)[:, terms.column] * terms.weight
        for variable in np.unique(terms.variable[by_term.any(0)]):
            own = np.flatnonzero(terms.variable == variable)
            gaps.append(by_term[:, own] @ (terms.parameter[own, None] == np.arange(size)))
    return np.vstack(gaps)


def allows_negation(restrictions: Restrictions, negated: Bools) -> bool:
    """Whether the constraints still hold whenever these parameters change sign together."""
    rows = restrictions.matrix[:, negated].any(1)
    return not (restrictions.constants[rows].any() or restrictions.matrix[rows][:, ~negated].any())


def rotating(structure: Structure) -> Bools:
    """The parameters that rotation mixes, and that therefore take no constraints."""
    mixed = np.zeros(len(structure.parameters), dtype=bool)
    if structure.exploratory is not None and (factors := structure.exploratory.shape[1]) > 1:
        mixed[structure.exploratory] = True
        for link in structure.paths + structure.regressions:
            mixed[link.parameter] |= link.target < factors
    return mixed


def paths_into(structure: Structure, factors: list[int]) -> Ints:
    """(sources, factors): the paths from each variable or covariate that explains all of these."""
    table = []
    for links in (structure.paths, structure.regressions):
        parameter = {(source, target): number for target, source, number in links}
        for source in sorted({link.source for link in links}):
            if all((source, factor) in parameter for factor in factors):
                table.append([parameter[source, factor] for factor in factors])
    return np.array(table, dtype=int).reshape(-1, len(factors))


class Roles:
    """Which latent variable each parameter belongs to, and how far it moves the predictors."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.structure = problem, problem.structure
        self.terms = problem.terms

    @cached_property
    def owner(self) -> Ints:
        """The latent variable that each parameter multiplies, or -1."""
        parameters = self.structure.parameters
        first = [one.variables[0] if one.variables else -1 for one in parameters]
        of_distribution = self.structure.of_kind(Kind.SD, Kind.CORR, Kind.PATH, Kind.LOCATION)
        return np.where(of_distribution, -1, np.array(first, dtype=int))

    @cached_property
    def loading_of(self) -> Ints:
        """The latent variable of each loading; -1 for other parameters."""
        return np.where(self.structure.of_kind(Kind.LOADING), self.owner, -1)

    @cached_property
    def only_loaded(self) -> Bools:
        """Variables that reach the predictors only through loadings of their own, if at all."""
        terms = self.terms
        other = ~np.append(self.structure.of_kind(Kind.LOADING), False)[terms.parameter]
        only = np.ones(len(self.structure.variables) + 1, dtype=bool)
        only[terms.variable[other]] = False
        return only[:-1]

    @cached_property
    def sizes(self) -> Floats:
        """How far a unit of each parameter, times a unit latent variable, moves a predictor."""
        terms = self.terms
        columns = np.concatenate([column_sizes(section) for section in self.problem.sections])
        sizes = np.zeros(len(self.structure.parameters) + 1)
        direct = terms.covariate < 0
        np.maximum.at(
            sizes, terms.parameter[direct], np.abs(terms.weight * columns[terms.column])[direct]
        )
        return np.where(sizes > 0, sizes, 1)[:-1]

    @cached_property
    def signed(self) -> Bools:
        """(variables, parameters): the parameters that change sign with a latent variable."""
        return _signed(self.structure)

    def negation(self, variables: list[int]) -> Bools | None:
        """What changes sign with these variables; None if the restrictions or groups forbid it."""
        structure = self.structure
        if structure.groups is None:
            negated = self.signed[variables].sum(0) == 1
        else:
            numbers, negated = structure.groups.numbers, np.zeros(len(structure.parameters), bool)
            turned = np.isin(np.arange(len(structure.variables)), variables)
            wanted = 1 * turned.reshape(len(numbers), -1) @ _signed(structure.groups.plain) == 1
            negated[numbers] = wanted
            if (negated[numbers] != wanted).any():
                return None
        return negated if allows_negation(structure.restrictions, negated) else None


def _signed(structure: Structure) -> Bools:
    signed = np.zeros((len(structure.variables), len(structure.parameters)), dtype=bool)
    if groups := structure.groups:
        plain = _signed(groups.plain)
        for rows, numbers in zip(
            np.split(signed, len(groups.numbers)), groups.numbers, strict=True
        ):
            rows[:, numbers] = plain
        return signed
    kinds = structure.of_kind(Kind.LOADING, Kind.PATH, Kind.CORR, Kind.LOCATION)
    for number in np.flatnonzero(kinds):
        signed[structure.parameters[number].variables, number] = True
    return signed
