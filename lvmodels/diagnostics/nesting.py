"""Whether one model lies within another, and if so whether on its boundary."""

from enum import Enum, auto

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.structure import Kind, Structure
from lvmodels.core.weights import unit_weights
from lvmodels.data.regressors import factor_codes
from lvmodels.design.design import Design, covariate_columns
from lvmodels.diagnostics.identification.uncertainty import unit_rows
from lvmodels.diagnostics.identification.verdict import identified_rank
from lvmodels.diagnostics.observations import same_rows
from lvmodels.families import Support
from lvmodels.inference.estimate import Estimate, moves_along
from lvmodels.inference.groups import groups_of_units
from lvmodels.text import listing

# A constraint is broken beyond this share of its terms plus this amount, which rounding leaves.
_BROKEN_SHARE, _BROKEN_AMOUNT = 1e-6, 1e-12
# A column lies outside the span of others if more than this share of its length does.
_OUTSIDE_SPAN = 1e-7
# Weighted counts that differ by a smaller share are equal but for rounding.
_SAME_COUNT = 1e-9
# Besides the unstructured one, the structures of errors that can hold each.
_HOLDERS = {"cs": ("toep",), "ar1": ("toep", "exp"), "exp": ("toep", "ar1")}


class Nesting(Enum):
    """Where the smaller model lies in the larger."""

    INSIDE = auto()
    ON_BOUNDARY = auto()
    FEWER_FACTORS = auto()  # the loadings of the absent factor are not identified
    FEWER_CLASSES = auto()


def plainly_not_nested(full: Design, restricted: Design, values: Floats) -> str | None:
    """What the restricted model has that the full one cannot, as far as that is plain.

    ``values`` are the restricted model's estimates.
    """
    families = [response.family for response in full.responses]
    families += [one for family in families for one in family.simpler]
    allowed = {(str(family), family.link) for family in families}
    binary_links = {family.link for family in families if family.support is Support.SUCCESSES}
    for response in restricted.responses:
        family = response.family
        binary = len(response.categories) == 2 and family.link in binary_links
        if (str(family), family.link) not in allowed and not binary:
            return f"a {family} response with the {family.link} link"
    large, small = full.problem.structure, restricted.problem.structure
    if small.truncated != large.truncated:
        return "truncated rows" if small.truncated else "a chance for a row of only zeros"
    if _classes(small) > 1 and not large.mixtures:
        return "latent classes or mass points"
    if errors := _further_errors(full, restricted):
        return errors
    # Correlated errors may stand for the latent variables of their subjects.
    if _normals(small) and not (_normals(large) or large.residual):
        return "normal latent variables"
    if full.spec.wide == restricted.spec.wide:
        groupings = {frozenset(grouping.columns) for grouping in full.groupings}
        sizes = {level.size for level in full.problem.levels}
        for variable in small.variables:
            grouping = restricted.groupings[variable.level]
            known = frozenset(grouping.columns) in groupings or len(grouping.labels) in sizes
            if not known and (variable.sd < 0 or small.restrictions.fixed[variable.sd] != 0):
                return f"a latent variable for {grouping.name!r}"
    if lacking := _auxiliary_covariates(restricted) - _auxiliary_covariates(full):
        return listing(f"{column} in {name}" for name, column in sorted(lacking))
    if _other_groups(full, restricted):
        return f"the groups of {restricted.spec.by!r}"
    if differing := _differing_in_groups(large, small, values):
        return (
            f"values of {listing(differing)} that differ between the groups, which the other shares"
        )
    if large.regressions or large.mixtures:
        return None  # covariates may then act through the latent variables
    if large.names == small.names and (broken := _broken_constraints(large, values)):
        return f"values of {listing(broken)} that the other's constraints forbid"
    if same_rows(full, restricted) and (columns := _further_columns(full, restricted)):
        return f"the fixed effects {listing(columns)}"
    return None


def _auxiliary_covariates(design: Design) -> set[tuple[str, str]]:
    """Each auxiliary predictor's name, with each column that its fixed part reads."""
    parsed = design.recipe.parsed
    return {
        (name, column)
        for (name, _), (fixed, _) in parsed.auxiliary.items()
        for code in factor_codes(fixed)
        for column in parsed.factors[code].expression.columns
    }


def _other_groups(full: Design, restricted: Design) -> bool:
    """Whether the restricted model's groups split the full one's, which has no covariate for it."""
    by = restricted.spec.by
    if not (by and full.spec.by) or by in covariate_columns(full):
        return False
    if not len(full.used) or not full.index[full.used].equals(restricted.index[restricted.used]):
        return False
    large, small = (
        groups_of_units(design, -1)[design.groupings[-1].units] for design in (full, restricted)
    )
    return len(np.unique(large + 1j * small)) > len(np.unique(large))


def _differing_in_groups(large: Structure, small: Structure, values: Floats) -> list[str]:
    """Parameters that all groups share in the larger model, and that differ in the smaller.

    SDs and paths are not judged, since they depend on what sets each scale.
    """
    if large.groups is None or small.groups is None or large.groups.labels != small.groups.labels:
        return []
    shared = np.ptp(large.groups.numbers, axis=0) == 0
    shared &= ~large.plain.printed_as(Kind.SD, Kind.PATH)
    each = values[small.groups.numbers]
    differs = np.ptp(each, axis=0) > _BROKEN_SHARE * np.abs(each).max(axis=0) + _BROKEN_AMOUNT
    names = {*np.array(large.plain.names)[shared]}
    return [
        name for name, own in zip(small.plain.names, differs, strict=True) if own and name in names
    ]


def _further_errors(full: Design, restricted: Design) -> str | None:
    """A covariance of errors that the full model's cannot match, with no latent variable's help."""
    large, small = full.problem.structure, restricted.problem.structure
    one, other = full.recipe.parsed.residual, restricted.recipe.parsed.residual
    if other is None or _normals(large):
        return None
    correlates = any(small.restrictions.fixed[small.of_kind(Kind.ERROR_CORR, Kind.DECAY)])
    holders = _HOLDERS.get(other.structure, ())
    if correlates and (one is None or one.structure not in (other.structure, "us", *holders)):
        return f"the correlations of residual={restricted.spec.residual!r}"
    if _free(small, Kind.DISPERSION) > _free(large, Kind.DISPERSION) and not full.spec.scale:
        return "a sigma for each occasion"
    return None


def position(larger: Estimate, smaller: Estimate) -> Nesting:
    full, restricted = larger.model_design, smaller.model_design
    large, small = full.problem.structure, restricted.problem.structure
    if _classes(large) != _classes(small):
        return Nesting.FEWER_CLASSES
    # What the data cannot determine can leave the edge of its range at no cost.
    loose = np.zeros(len(large.names), dtype=bool)
    if identified_rank(larger) < larger.k_params:
        loose = moves_along(larger.maximum.jacobian, larger.findings.flat)
    if len(_normals(large)) > len(_normals(small)) and not _only_splits(full, restricted):
        if _free(large, Kind.LOADING) > _free(small, Kind.LOADING):
            return Nesting.FEWER_FACTORS
        if _loses_a_variance(full, small, loose):
            return Nesting.ON_BOUNDARY
    limited = [np.mean([len(r.family.simpler) for r in d.responses]) for d in (full, restricted)]
    at_edge = _at_edge(small) - {*np.array(large.names)[loose]}
    if _free(large, Kind.DECAY) and small.residual is None:
        return Nesting.ON_BOUNDARY
    if limited[0] > limited[1] or len(at_edge) > len(_at_edge(large)):
        return Nesting.ON_BOUNDARY
    return Nesting.INSIDE


def _loses_a_variance(full: Design, small: Structure, loose: Bools) -> bool:
    """Whether the smaller model lacks a latent variable whose part the errors cannot take."""
    large = full.problem.structure
    kept = {small.variables[number].name for number in _normals(small)}
    frees_errors = _free(small, Kind.DISPERSION) > _free(large, Kind.DISPERSION)
    innermost = max(variable.level for variable in large.variables)
    for number in _normals(large):
        variable = large.variables[number]
        # An effect with a fixed SD only sets the scale of a latent response.
        scales = full.roles[number] != "factor" and large.restrictions.fixed[variable.sd] > 0
        as_error = frees_errors and variable.level == innermost
        if not (variable.name in kept or loose[variable.sd] or scales or as_error):
            return True
    return False


def _only_splits(full: Design, restricted: Design) -> bool:
    """Whether further latent variables only share out the same effects, as far as rows show."""
    if not (len(full.used) and len(restricted.used)):
        return False
    return _effects(full) <= _effects(restricted) * (1 + _SAME_COUNT)


def _effects(design: Design) -> float:
    """The values of normal latent variables that reach the data, however they are named.

    A variance for each arm of a trial has as many as a common one: one for each cluster.
    """
    problem, total = design.problem, 0.0
    for number in _normals(problem.structure):
        level = problem.structure.variables[number].level
        reached = np.zeros(problem.levels[level].size, dtype=bool)
        for section in problem.sections:
            columns = section.terms.column[section.terms.variable == number]
            for predictor in section.predictors if len(columns) else ():
                own = np.isin(predictor.start + np.arange(predictor.design.shape[1]), columns)
                rows = np.count_nonzero(predictor.design[:, own], axis=1) > 0
                rows = rows if section.row is None else rows[section.row]
                reached[problem.units(section, level)[rows]] = True
        # One that no response loads on acts through its paths.
        total += unit_weights(problem, level) @ (reached | ~reached.any())
    return total


def _classes(structure: Structure) -> int:
    return int(np.prod([mixture.classes for mixture in structure.mixtures]))


def _normals(structure: Structure) -> list[int]:
    fixed, variables = structure.restrictions.fixed, enumerate(structure.variables)
    own = np.append(structure.printed_as(Kind.SD) & (fixed != 0), False)  # no item's stand-in
    return [number for number, one in variables if own[one.sd]]


def _free(structure: Structure, kind: Kind) -> int:
    return int(structure.printed_as(kind)[structure.restrictions.free].sum())


def _at_edge(structure: Structure) -> set[str]:
    """The correlations that are fixed at 1 or -1, and what is fixed at its lower limit, 0."""
    size = np.abs(structure.restrictions.fixed)
    at_edge = structure.of_kind(Kind.CORR) & (size == 1)
    at_edge |= structure.printed_as(Kind.DISPERSION, Kind.DECAY, Kind.PROBABILITY) & (size == 0)
    return {*np.array(structure.names)[at_edge]}


def _broken_constraints(structure: Structure, values: Floats) -> list[str]:
    """Constraints that may only set a latent variable's scale or sign are not judged."""
    matrix, constants = structure.restrictions.matrix, structure.restrictions.constants
    scaling = matrix[:, structure.of_kind(Kind.LOADING, Kind.PATH, Kind.SD)].any(axis=1)
    sets_zero = (np.count_nonzero(matrix, axis=1) == 1) & (constants == 0)
    rounding = _BROKEN_SHARE * (np.abs(matrix) @ np.abs(values)) + _BROKEN_AMOUNT
    broken = np.abs(matrix @ values - constants) > rounding
    broken &= sets_zero | ~scaling
    return [structure.names[number] for number in structure.restrictions.pivots[broken]]


def _further_columns(full: Design, restricted: Design) -> list[str]:
    """The restricted model's columns of fixed effects that the full model's do not span."""
    structure = restricted.problem.structure
    constrained = structure.restrictions.matrix[:, structure.of_kind(Kind.FIXED)].any()
    if constrained or full.spec.thresholds or full.spec.item != restricted.spec.item:
        return []
    small = restricted.exog
    if {*small} <= {*full.exog}:
        return []
    large = unit_rows(np.vstack([full.exog.to_numpy().T, np.ones(len(small))])).T
    wanted = unit_rows(small.to_numpy().T).T
    residuals = wanted - large @ np.linalg.lstsq(large, wanted, rcond=None)[0]
    return list(small.columns[np.linalg.norm(residuals, axis=0) > _OUTSIDE_SPAN])
