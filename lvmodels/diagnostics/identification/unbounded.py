"""Likelihoods that have no finite maximum because a dispersion or a scale runs to its edge.

A continuous response that the model can reproduce exactly has a density without bound. The fit
shows this by a residual spread that has collapsed. The data show it even where the fit has stopped
at a local maximum: items that are linear in each other, or an item with a value for each class.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.coefficients import coefficients_at
from lvmodels.core.problem import Problem, Section, coefficient_matrices, predictor_slopes
from lvmodels.core.roles import dispersion_units
from lvmodels.core.structure import Kind
from lvmodels.core.weights import weight_scale
from lvmodels.design.design import Design
from lvmodels.diagnostics.identification.uncertainty import unit_rows
from lvmodels.display.labels import listed
from lvmodels.estimate.fit import Fit

# Residual spreads, as shares of the response's. A climb that still gains below the first has no
# end; the second is rounding, where it may seem to have ended.
_COLLAPSED, _ROUNDING = 1e-6, 1e-12
# Crossed effects lose digits as (SD / sigma)**2. Under this share, standard errors show it.
_CROSSED_PRECISION = 3e-6
# The least information that a spread at rounding gives, and the least score of a climb that gains.
_VAST_INFORMATION, _STILL_GAINING = 1e18, 0.1
# The variance that a candidate relation leaves to standardised items, and the least part in one.
_NEARLY_EXACT, _LEAST_PART = 1e-10, 1e-4
# A relation must hold for this many more subjects than it has items, so as not to be chance.
_SPARE_SUBJECTS = 20
# Relations are sought among this many subjects and as many more as items, then checked on all.
_FIRST_SUBJECTS = 300


class Degeneracy(NamedTuple):
    """Data that leave a response no residual."""

    cause: str  # a clause
    advice: str
    dispersions: Bools  # the parameters concerned
    unbounded: bool  # False if the model has too few latent variables to exploit it
    reached: bool  # the fit has run into it, so that none of its figures means anything


def find_degeneracies(design: Design, fit: Fit) -> list[Degeneracy]:
    """Each continuous response that has no residual, under the most specific cause."""
    items: dict[int, list[Section]] = {}
    for source, section in zip(design.sources, design.problem.sections, strict=True):
        if section.family.continuous and section.family.dispersion is not None:
            items.setdefault(source.response, []).append(section)
    if not items:
        return []
    search = _Search(design, items, _collapsed_rows(design, fit))
    search.add_few_values()
    search.add_relations()
    search.add_exact_fits()
    return search.found


def _collapsed_rows(design: Design, fit: Fit) -> dict[int, int]:
    """For each response that has any, the observations whose residual spread has collapsed."""
    problem, scale = design.problem, weight_scale(design.problem)
    vast = np.abs(fit.information).max(initial=0) > _VAST_INFORMATION * scale
    lost = 0.0 if problem.nested else _least_crossed_sigma(problem, fit.values)
    if fit.converged and not (vast or lost):
        return {}
    gaining = not (fit.converged or np.linalg.norm(fit.score) < _STILL_GAINING * scale)
    # A dispersion on the boundary has a finite likelihood; a fixed one is the user's.
    values, structure = fit.values.copy(), problem.structure
    settled = ~np.isnan(structure.restrictions.fixed)
    free = structure.of_kind(Kind.DISPERSION) & ~settled
    settled[list(fit.boundary)] = True
    if vast and free.any() and settled[free].all():  # then nothing else can be so sharp
        return {
            source.response: len(section.y)
            for source, section in zip(design.sources, problem.sections, strict=True)
            if section.family.continuous and free[section.terms.parameter].any()
        }
    values[structure.of_kind(Kind.CORR)] = 0  # singular ones would leave no coefficients
    with np.errstate(all="ignore"):
        values[structure.of_kind(Kind.DISPERSION) & settled] = 1
        matrices = coefficient_matrices(problem.live(), coefficients_at(problem, values))
    counts: dict[int, int] = {}
    for source, section, matrix in zip(design.sources, problem.sections, matrices, strict=True):
        family = section.family
        if not family.continuous or family.dispersion is None:
            continue
        if settled[_dispersions(section)].all():
            continue
        least = _ROUNDING * np.abs(np.nan_to_num(_on_link_scale(section))).max()
        least = max(least, lost, _COLLAPSED * family.predictor_units(section.y)[0] * gaining)
        collapsed = _least_spread(problem, section, matrix) < least
        if count := np.sum(collapsed if section.row is None else collapsed[section.row]):
            counts[source.response] = counts.get(source.response, 0) + int(count)
    return counts


def _least_crossed_sigma(problem: Problem, values: Floats) -> float:
    """The least that can be resolved, if a sigma is under it; otherwise 0."""
    largest = np.abs(values[problem.structure.of_kind(Kind.SD)]).max(initial=0)
    limits = _CROSSED_PRECISION * np.minimum(dispersion_units(problem), largest)
    return float(limits[(values > 0) & (values < limits)].max(initial=0))


@np.errstate(all="ignore")
def _least_spread(problem: Problem, section: Section, matrix: Floats) -> Floats:
    """Each design row's residual SD on the scale of the link, in the class where it is least."""
    family = section.family
    assert family.dispersion is not None
    slopes = predictor_slopes(section, matrix)[family.dispersion]
    classes = slopes[1:][~problem.structure.normal_dimensions]
    eta = list(family.start(section.y, section.trials, None))
    eta[family.dispersion] = slopes[:1] + (classes if len(classes) else 0)
    return (np.sqrt(family.variance(eta)) / np.abs(family.mean_slopes(eta)[0])).min(axis=0)


def _dispersions(section: Section) -> Ints:
    """The parameters of a section's dispersion, those of ``scale`` among them."""
    assert section.family.dispersion is not None
    columns, terms = section.predictors[section.family.dispersion].columns, section.terms
    own = (terms.column >= columns.start) & (terms.column < columns.stop)
    return terms.parameter[own & (terms.parameter >= 0)]


class _Search:
    """Each ``add_`` method extends `found` by responses that no earlier cause explains."""

    def __init__(
        self, design: Design, items: dict[int, list[Section]], collapsed: dict[int, int]
    ) -> None:
        self._design, self._structure = design, design.problem.structure
        self._items, self._collapsed = items, collapsed
        self._explained: set[int] = set()
        self.found: list[Degeneracy] = []

    def add_few_values(self) -> None:
        """Items with no more values than there are classes to take them."""
        if not self._structure.mixtures:
            return
        classes = max(mixture.classes for mixture in self._structure.mixtures)
        for item, sections in list(self._items.items()):
            count = len(np.unique(np.concatenate([section.y for section in sections])))
            exploited = self._design.spec.wide and self._can_vanish([item])
            if 1 < count <= classes and (exploited or item in self._collapsed):
                name, family = self._names([item]), "binomial" if count == 2 else "ordinal"
                self._add(
                    [item],
                    f"{name} takes only {count} values, which the classes can match exactly",
                    f"Give {name} family={family!r}, or leave it out.",
                )

    def add_relations(self) -> None:
        """Items that are linear in each other, on the scale of their links."""
        # Missing responses may leave few subjects with every item, but many with those collapsed.
        for among in self._collapsed, self._items:
            items = [item for item in among if item in self._items]
            if not self._design.spec.wide or len(items) < 2:
                continue
            for relation in _candidates(self._table(items, _FIRST_SUBJECTS + len(items))):
                related = [items[place] for place in relation]
                if set(related) <= set(self._items) and _is_exact(self._table(related)):
                    self._add_relation(related)

    def _add_relation(self, items: list[int]) -> None:
        last, others = self._names(items[-1:]), self._names(items[:-1])
        cause = f"{last} is an exact weighted sum of {others}"
        if len(items) == 2:
            cause = f"{last} is a copy of {others}, perhaps rescaled or reverse-coded"
        unbounded = set(items) <= set(self._collapsed) or self._can_reproduce(items)
        self._add(items, cause, f"Leave {last} out.", unbounded)

    def add_exact_fits(self) -> None:
        """What is left of the responses whose spread has collapsed."""
        for item in sorted(set(self._collapsed) - self._explained):
            sections, name = self._items[item], self._names([item])
            count, total = self._collapsed[item], sum(len(section.y) for section in sections)
            cause = f"the model reproduces {name} exactly"
            advice = f"Check whether {name} was computed from the model's other columns."
            if count < total:
                cause += f" in {count:,} of {total:,} rows"
                advice = "Leave those rows out, or merge their level of scale= with another."
            elif not any(np.ptp(section.y) for section in sections):
                cause, advice = f"{name} has no variation", f"Leave {name} out."
            elif group := self._constant_within(sections):
                cause = f"{name} is constant within each {group}"
                advice = f"Keep one row for each {group}, and drop its latent variables."
            elif self._structure.mixtures:
                cause = f"a class matches some values of {name} exactly"
                advice = "Use fewer classes, or give them equal dispersions."
            elif not self._design.problem.nested:
                cause += ", or so nearly that it is beyond the precision of crossed groups"
            self._add([item], cause, advice)

    def _constant_within(self, sections: list[Section]) -> str | None:
        """The outermost grouping within whose units a response never differs."""
        problem, y = self._design.problem, np.concatenate([section.y for section in sections])
        for level in sorted(problem.containing(sections[0].level)):
            units = np.concatenate([problem.units(section, level) for section in sections])
            _, first, unit = np.unique(units, return_index=True, return_inverse=True)
            if len(first) < len(y) and np.abs(y - y[first][unit]).max() <= _COLLAPSED * y.std():
                return self._design.groupings[level].name
        return None

    def _add(self, items: list[int], cause: str, advice: str, unbounded: bool = True) -> None:
        reached = set(items) <= set(self._collapsed)
        self.found.append(Degeneracy(cause, advice, self._dispersions(items), unbounded, reached))
        # The last item of a relation is the one to go; the others may be in further relations.
        del self._items[items[-1]]
        self._explained.update(items)

    def _dispersions(self, items: list[int]) -> Bools:
        own = np.zeros(len(self._structure.parameters), dtype=bool)
        for item in items:
            for section in self._items[item]:
                own[_dispersions(section)] = True
        return own

    def _can_vanish(self, items: list[int]) -> bool:
        """Whether the constraints let these items' dispersions run off while others stay."""
        restrictions, own = self._structure.restrictions, self._dispersions(items)
        rows = restrictions.matrix[:, own].any(axis=1)
        return not (restrictions.constants[rows].any() or restrictions.matrix[rows][:, ~own].any())

    def _can_reproduce(self, items: list[int]) -> bool:
        """Whether latent variables that all these items share can make all but one of them."""
        problem = self._design.problem
        own = [self._items[item][0] for item in items]
        live = [problem.live()[problem.sections.index(one)][:, 1:].any(axis=0) for one in own]
        shared = np.all(live, axis=0) & self._structure.normal_dimensions
        loadings = np.concatenate([one.terms.parameter[one.terms.variable >= 0] for one in own])
        variables = np.unique(np.concatenate([one.terms.variable for one in own])) >= 0
        anchors = np.abs(np.append(self._structure.restrictions.fixed, 1)[loadings]) > 0
        enough = variables.sum() >= max(len(items) - 1, anchors.sum())
        return bool(shared.any() and enough and self._can_vanish(items))

    def _table(self, items: list[int], most: int | None = None) -> Floats:
        """(subjects, items): the first subjects' responses on the scale of the link, or NaN."""
        subjects = self._design.problem.levels[-1].size
        table = np.full((min(subjects, most or subjects), len(items)), np.nan)
        for column, item in zip(table.T, items, strict=True):
            for section in self._items[item]:
                kept = np.flatnonzero(section.unit[: len(table)] < len(table))
                column[section.unit[kept]] = _on_link_scale(section)[kept]
        return table

    def _names(self, items: list[int]) -> str:
        return listed([self._design.responses[item].label for item in items])


@np.errstate(divide="ignore")
def _on_link_scale(section: Section) -> Floats:
    """The responses, with NaN for those that are censored or fail a hurdle."""
    linear = section.family.link_function(section.y)
    exact = np.isfinite(linear) & (section.family.censoring(section.y, section.given) == 0)
    return np.where(exact, linear, np.nan)


def _candidates(table: Floats) -> list[list[int]]:
    """Sets of columns whose last seems linear in the others."""
    complete = table[~np.isnan(table).any(axis=1)]
    if len(complete) < table.shape[1] + _SPARE_SUBJECTS:
        # Too few subjects have every item, but enough may have any two.
        correlations = pd.DataFrame(table).corr(min_periods=_SPARE_SUBJECTS).to_numpy()
        return np.argwhere(np.triu(1 - correlations**2 < _NEARLY_EXACT, 1)).tolist()
    varying = np.flatnonzero(np.ptp(complete, axis=0))
    centred = unit_rows((complete - complete.mean(axis=0)).T[varying]).T
    # The ridge keeps a dependent column from spoiling the later ones.
    factor = np.linalg.cholesky(centred.T @ centred + _NEARLY_EXACT / 1000 * np.eye(len(varying)))
    dependent, relations = factor.diagonal() ** 2 < _NEARLY_EXACT, []
    for column in np.flatnonzero(dependent):
        earlier = np.flatnonzero(~dependent[:column])
        parts = np.linalg.lstsq(centred[:, earlier], centred[:, column], rcond=None)[0]
        relations.append(varying[[*earlier[np.abs(parts) > _LEAST_PART], column]].tolist())
    return relations


def _is_exact(table: Floats) -> bool:
    """Whether the last column is linear in the others to rounding, wherever all are present."""
    complete = table[~np.isnan(table).any(axis=1)]
    centred = complete - complete.mean(axis=0)
    others, last = unit_rows(centred.T[:-1]).T, centred[:, -1]
    residuals = last - others @ np.linalg.lstsq(others, last, rcond=None)[0]
    # A large mean costs any of the columns digits.
    rounding = _ROUNDING * (np.abs(complete).max(axis=0) / centred.std(axis=0)).max()
    return bool(residuals.std() <= rounding * last.std())
