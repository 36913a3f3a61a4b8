"""The degrees of freedom of t and F, by each method. `DeltaMethod` is the way to ask for them."""

from dataclasses import dataclass, field

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.problem import Problem, Section, is_membership
from lvmodels.core.structure import Kind
from lvmodels.design.design import Design

NORMAL, SATTERTHWAITE, KENWARD_ROGER = "normal", "satterthwaite", "kenward-roger"
BETWEEN_WITHIN, CLUSTERS = "between-within", "clusters less strata"

#: With more degrees of freedom than this, t is normal to ten digits.
AS_NORMAL = 1e10
# A share of a column, or of a variance, that is rounding.
_ROUNDING = 1e-10
# Most columns that vary within units show it in this many rows.
_FIRST_ROWS = 2000


def _empty() -> Floats:
    return np.zeros((0, 0))


@dataclass(frozen=True, eq=False)
class Reference:
    """All that degrees of freedom need. It holds no rows, and is saved as it is."""

    method: str = NORMAL
    df: float = np.inf  # of every function, where the rest is empty
    by_parameter: Floats = field(default_factory=lambda: np.zeros(0))
    # As in `Sensitivity`.
    fixed: Floats = field(default_factory=_empty)
    others: Floats = field(default_factory=_empty)
    slopes: Floats = field(default_factory=_empty)

    def satterthwaite(self, fixed: Floats, others: Floats) -> Floats:
        """``2 v**2 / var(v)`` for each function's variance ``v``; Kenward and Roger's is the same.

        The arguments are gradients along the columns of `fixed` and `others`, in the last axis
        but one.
        """
        variance = np.square(fixed).sum(axis=-2) + np.square(others).sum(axis=-2)
        spread = np.zeros_like(variance)
        for slope in self.slopes:
            spread += np.square(np.einsum("...en,...en->...n", slope @ fixed, fixed))
        with np.errstate(all="ignore"):
            df = 2 * variance**2 / spread
        return np.where(df < AS_NORMAL, df, np.inf)

    def joint(self, fixed: Floats, others: Floats) -> tuple[float, float]:
        """The denominator's degrees of freedom and the statistic's scale, for several functions."""
        both = np.vstack([fixed, others])
        lengths = np.linalg.norm(both, axis=0)
        # The rank is judged free of units; Satterthwaite's axes are those of the covariance itself.
        sizes = np.linalg.svd(both / np.where(lengths > 0, lengths, 1), compute_uv=False)
        axes = np.linalg.svd(both, full_matrices=False)[0][:, sizes**2 > _ROUNDING]
        fixed, others = np.split(axes, [len(fixed)])
        each = self.satterthwaite(fixed, others)
        if len(each) == 1 or np.isinf(each).all():
            return float(each.min(initial=np.inf)), 1.0
        if self.method == KENWARD_ROGER:
            return _kenward_roger(fixed.T @ self.slopes @ fixed)
        # Fai and Cornelius (1996) match the mean of F, which needs more than 2.
        if each.min() <= 2:
            return min(2.0, float(each.max())), 1.0
        excess = np.mean(2 / (each - 2))
        return float(2 + 2 / excess), 1.0


def _kenward_roger(slopes: Floats) -> tuple[float, float]:
    """Match two moments of F, in the notation of Kenward and Roger (1997, section 4)."""
    size = slopes.shape[1]
    a1, a2 = np.square(np.trace(slopes, axis1=1, axis2=2)).sum(), np.square(slopes).sum()
    b, g = (a1 + 6 * a2) / (2 * size), ((size + 1) * a1 - (size + 4) * a2) / ((size + 2) * a2)
    with np.errstate(all="ignore"):
        c1, c2, c3 = np.array([g, size - g, size + 2 - g]) / (3 * size + 2 * (1 - g))
        inverse_mean = 1 - a2 / size
        rho = (inverse_mean / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (1 - c3 * b) / size
        df = 4 + (size + 2) / (size * rho - 1)
        scale = df * inverse_mean / (df - 2)
    # Where F is exact this is the limit, though its moments may not exist.
    if np.isclose(a1, size * a2) or not (df > 0 and 0 < scale < np.inf):
        return float(2 * size / a2), 1.0
    return float(df), float(scale)


def between_within(design: Design) -> Floats:
    """For each parameter, the units of the level at which its term varies, less what they estimate.

    That is the rule of Pinheiro and Bates (2000, section 2.4.2), but a term with a random slope or
    intercept belongs to that effect's level. Its product with a covariate of that level is counted
    where nlme counts it, but gets the level's number too: the units alone carry its information.
    Only fixed effects, cuts and structural covariates have a finite number.
    """
    problem, structure = design.problem, design.problem.structure
    levels = sorted({variable.level for variable in structure.variables})
    if design.recipe.parsed.residual:  # its subjects are a level too
        levels = sorted({*levels, len(problem.levels) - 1})
    counts = {level: _count(problem, level) for level in levels}
    within = structure.of_kind(Kind.FIXED, Kind.CUT)
    df, counted = np.full(len(within), np.inf), dict[int, Bools]()
    estimated = np.isnan(structure.restrictions.fixed)

    def columns(chosen: Ints) -> int:
        """Items and categories each have their own responses, so a column counts once."""
        own = [structure.parameters[number] for number in chosen if estimated[number]]
        return len({one.column or one.kind if not one.intercept else Kind.CUT for one in own})

    for level in levels:
        outer = [other for other in problem.containing(level) - {level} if other in counts]
        role = np.where(within, _roles(problem, level), _WITHIN)
        for numbers in design.terms.values():
            role[numbers] = role[numbers].max(initial=_BETWEEN)
        for link in structure.regressions:
            if structure.variables[link.target].level == level:
                role[link.parameter] = _BETWEEN
        for other in outer:
            role[counted[other]] = _WITHIN
        counted[level] = role == _BETWEEN
        left = counts[level] - max((counts[other] for other in outer), default=0)
        left -= columns(np.flatnonzero(counted[level]))
        df[role != _WITHIN] = np.minimum(df[role != _WITHIN], left)
    uncounted = np.flatnonzero(within & ~np.any(list(counted.values()), axis=0))
    df[within & np.isinf(df)] = design.nobs - max(counts.values(), default=0) - columns(uncounted)
    return np.maximum(df, 1)


# How a column stands to a level: it is constant in each unit or has a random slope; it is such a
# slope's column times a constant of the unit; or neither.
_BETWEEN, _CROSS_LEVEL, _WITHIN = range(3)


def _count(problem: Problem, level: int) -> float:
    """The units that a level's stand for."""
    units, count = np.arange(problem.levels[level].size), np.ones(problem.levels[level].size)
    for outer in problem.containing(level):
        if (frequency := problem.levels[outer].frequency) is not None:
            count *= frequency[problem.ancestors(units, level, outer)]
    return float(count.sum())


def _roles(problem: Problem, level: int) -> Ints:
    """For each parameter, the last role that any of its columns has."""
    structure = problem.structure
    roles = np.full(len(structure.parameters), _BETWEEN)
    at_level = np.array([variable.level == level for variable in structure.variables] + [False])
    is_effect = np.append(structure.of_kind(Kind.FIXED, Kind.CUT), False)
    for section in problem.sections:
        if is_membership(section) or level > section.level:
            continue
        terms, units = section.terms, problem.units(section, level)
        random = terms.column[at_level[terms.variable] & (terms.parameter < 0)]
        undecided = np.flatnonzero(is_effect[terms.parameter])
        # A few whole units show most columns to vary within them.
        few = np.flatnonzero(units < _FIRST_ROWS * problem.levels[level].size / max(len(units), 1))
        passes: list[Ints | slice] = [few] if 0 < len(few) < len(units) else []
        for rows in *passes, slice(None):
            slopes = [_column(section, column, rows) for column in np.unique(random)]
            own = [
                _role(_column(section, column, rows), slopes, units[rows])
                for column in terms.column[undecided]
            ]
            np.maximum.at(roles, terms.parameter[undecided], np.array(own, dtype=int))
            undecided = undecided[np.not_equal(own, _WITHIN)]
    return roles


def _column(section: Section, column: int, rows: Ints | slice) -> Floats:
    """By observation; among alternatives, its spread, which their order does not change."""
    rows = rows if section.row is None else section.row[rows]
    first, *others = [
        predictor.design[rows, column - predictor.start]
        for predictor in section.predictors
        if predictor.start <= column < predictor.columns.stop
    ]
    return np.std([first, *others], axis=0) if others else first


def _role(column: Floats, slopes: list[Floats], units: Ints) -> int:
    def is_multiple(of: Floats) -> bool:
        squares = np.bincount(units, of * of)
        multiple = np.bincount(units, column * of) / np.where(squares > 0, squares, 1)
        return not (np.abs(column - multiple[units] * of) > _ROUNDING * np.abs(column)).any()

    if any(np.array_equal(column, slope) for slope in slopes):
        return _BETWEEN
    if is_multiple(np.broadcast_to(1.0, len(column))):
        return _BETWEEN
    return _CROSS_LEVEL if any(map(is_multiple, slopes)) else _WITHIN
