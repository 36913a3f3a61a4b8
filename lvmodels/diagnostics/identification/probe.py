"""A small design that has the rank of a large one.

Rank depends on the kinds of cluster in a design, not on how many there are of each. So common
kinds are thinned, and rare ones (a rare dummy, the few clusters with a second row) are repeated.
Nor does it depend on how many ordinary covariates there are, so a few stand for many.
"""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.clusters import copy_clusters, keep_innermost
from lvmodels.core.linear_algebra import inverse_root, solve_scaled
from lvmodels.core.problem import Predictor, Problem, Section, Terms, is_membership
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Kind

# Each direction in the space of a section's columns keeps about this many observations.
_PER_COLUMN = 8
# Larger units and more trials add work, and rarely rank.
_OBSERVATIONS_PER_UNIT, _UNITS_PER_UNIT, _MOST_TRIALS = 24, 8, 40
# With crossed groups, the rows that join a chosen one from each of its units.
_FELLOWS = 3
# A predictor with more ordinary covariates than the first keeps as many mixtures as the second.
_MANY_COLUMNS, _MIXTURES = 30, 3
# Of more sections than this that are alike, about `_MANY_COLUMNS` are tried first.
_MANY_SECTIONS = 100
# Of a column's length, a smaller share is rounding.
_NO_SHARE = 1e-6


def narrowed(problem: Problem, rng: np.random.Generator) -> tuple[Problem, Bools]:
    """The problem with a few columns for many, and which parameters each parameter stands for.

    No ordinary covariate repeats others, so their coefficients can only move with other
    parameters: all in proportion, or so as to cancel another column. Random mixtures of the
    covariates keep the first possible, and the other columns' projections on them the second.
    """
    ordinary, count = _ordinary(problem), len(problem.structure.parameters)
    stands_for, sections = np.eye(count, dtype=bool), []
    for section in problem.sections:
        shares_columns = sum(p.design.shape[1] for p in section.predictors) > section.n_columns
        if len(section.terms.column) > _MANY_COLUMNS and not (
            shares_columns or is_membership(section)
        ):
            for place in range(len(section.predictors)):
                section = _narrowed_predictor(section, place, ordinary, stands_for, rng)
        sections.append(section)
    return _without(problem, sections, stands_for.sum(axis=0) == 0), stands_for


def some_sections(problem: Problem) -> Problem | None:
    """The problem without most of the sections that add only ordinary coefficients, if many do.

    A factor with thousands of levels has a section for each. Full rank here is full rank there.
    """
    if len(problem.sections) <= _MANY_SECTIONS:
        return None
    count = len(problem.structure.parameters)
    own = [np.unique(one.terms.parameter[one.terms.parameter >= 0]) for one in problem.sections]
    shared = np.bincount(np.concatenate(own), minlength=count) > 1
    plain = _ordinary(problem) & ~np.isin(
        np.arange(count), problem.terms.parameter[problem.terms.variable >= 0]
    )
    alike = [k for k, used in enumerate(own) if plain[used].any() and (plain | shared)[used].all()]
    if len(alike) <= _MANY_SECTIONS:
        return None
    dropped = set(alike) - set(alike[:: len(alike) // _MANY_COLUMNS])
    spare = plain & np.isin(np.arange(count), np.concatenate([own[k] for k in dropped]))
    kept = [one for k, one in enumerate(problem.sections) if k not in dropped]
    return _without(problem, kept, spare)


def _ordinary(problem: Problem) -> Bools:
    """The unconstrained coefficients of one column."""
    structure = problem.structure
    uses = np.bincount(problem.terms.parameter + 1, minlength=len(structure.parameters) + 1)[1:]
    return structure.of_kind(Kind.FIXED) & ~structure.restrictions.matrix.any(axis=0) & (uses == 1)


def _without(problem: Problem, sections: list[Section], unused: Bools) -> Problem:
    """The problem of these sections, with the parameters that they do not use fixed."""
    old, spare = problem.structure.restrictions, np.flatnonzero(unused)
    restrictions = Restrictions(
        np.vstack([old.matrix, np.equal.outer(spare, np.arange(len(unused)))]),
        np.append(old.constants, np.zeros(len(spare))),
        np.append(old.pivots, spare),
    )
    structure = replace(problem.structure, restrictions=restrictions)
    return replace(problem, structure=structure, sections=tuple(sections))


def _narrowed_predictor(
    section: Section, place: int, ordinary: Bools, stands_for: Bools, rng: np.random.Generator
) -> Section:
    """The first ordinary parameters get the new columns, as ``stands_for`` is made to record."""
    predictor, terms = section.predictors[place], section.terms
    inside = (terms.column >= predictor.start) & (terms.column < predictor.columns.stop)
    plain = inside & np.append(ordinary, False)[terms.parameter] & (terms.variable < 0)
    others = np.unique(terms.column[inside & ~plain]) - predictor.start
    if plain.sum() <= _MANY_COLUMNS + len(others):
        return section
    design, own, parameters = (
        predictor.design,
        terms.column[plain] - predictor.start,
        terms.parameter[plain],
    )
    gram = design.T @ design
    products = np.vstack([design.sum(axis=0), gram[others]])[:, own]
    gram = gram[np.ix_(own, own)]
    sizes = np.sqrt(gram.diagonal())
    projections = solve_scaled(gram, products)
    random = rng.normal(size=(_MIXTURES, len(own))) / sizes
    mixing = np.zeros((len(products) + _MIXTURES, design.shape[1]))
    mixing[:, own] = np.vstack([projections, random])
    columns = design @ mixing.T
    lengths = np.linalg.norm(columns, axis=0)
    new = np.abs(np.diag(np.linalg.qr(columns, mode="r"))) > _NO_SHARE * lengths
    parts = np.abs(mixing[new][:, own]) * sizes
    stands_for[:, parameters] = False
    carriers = parameters[: new.sum()]
    stands_for[np.ix_(parameters, carriers)] = (parts > _NO_SHARE * parts.max(axis=1)[:, None]).T

    narrow = np.column_stack([design[:, others], columns[:, new]])
    shift = narrow.shape[1] - design.shape[1]
    column = terms.column + shift * (terms.column >= predictor.columns.stop)
    column[inside] = predictor.start + np.searchsorted(others, column[inside] - predictor.start)
    column[np.flatnonzero(plain)[: len(carriers)]] = (
        predictor.start + len(others) + np.arange(len(carriers))
    )
    kept = ~plain | np.isin(terms.parameter, carriers)
    predictors = [
        p._replace(start=p.start + shift * (k > place)) for k, p in enumerate(section.predictors)
    ]
    predictors[place] = Predictor(predictor.start, narrow, predictor.offset)
    terms = Terms(*(part[kept] for part in terms._replace(column=column)))
    return replace(section, predictors=tuple(predictors), terms=terms)


def probe_design(problem: Problem, clusters: int, rng: np.random.Generator) -> Problem:
    """At least about this many clusters like the problem's, without weights."""
    # A frequency within a cluster stands for further observations, so spell a few of them out.
    repeats = [_at_most(section.frequency, _OBSERVATIONS_PER_UNIT) for section in problem.sections]
    if any(times is not None for times in repeats):
        problem = copy_clusters(problem, [], repeats).problem
    rarities = [_leverages(section) for section in problem.sections]
    if not problem.nested:
        return _with_few_trials(_crossed_probe(problem, rarities, clusters, rng))
    top_rarity, *inner_rarities = _unit_rarities(problem, rarities)
    # However small a group is, it needs its share of clusters for the parameters that are its own.
    group = np.zeros(len(top_rarity), dtype=int)
    for section in problem.sections if problem.structure.groups else ():
        group[problem.units(section, 0)] = section.group
    usual = clusters / problem.structure.n_groups / np.bincount(group)[group]
    expected = np.maximum(usual, _PER_COLUMN * top_rarity)
    units = [(expected + rng.random(len(expected))).astype(int)]
    for level, rarity in zip(problem.levels[1:], inner_rarities, strict=True):
        kept = _thinned(level.parent, rarity, _UNITS_PER_UNIT, rng)
        units.append(kept if level.frequency is None else kept * (1 + (level.frequency > 1)))
    observations = [
        _thinned(section.unit, rarity, _OBSERVATIONS_PER_UNIT, rng)
        if section.occasion is None
        else None  # each pair of occasions may have a parameter
        for section, rarity in zip(problem.sections, rarities, strict=True)
    ]
    return _with_few_trials(copy_clusters(problem, units, observations, weights=()).problem)


def _crossed_probe(
    problem: Problem, rarities: list[Floats], count: int, rng: np.random.Generator
) -> Problem:
    """Rare rows and about so many others, each with a few that share each of its units."""
    rows = np.arange(problem.levels[-1].size)
    groupings = [problem.members(rows, k)[0].unit for k in range(len(problem.levels) - 1)]
    rarity = np.max([_repeated(np.bincount(units)[units]) for units in groupings], axis=0)
    for section, leverage in zip(problem.sections, rarities, strict=True):
        np.maximum.at(rarity, section.unit, leverage)
    seeds = rng.random(len(rows)) < np.maximum(count / len(rows), _PER_COLUMN * rarity)
    kept = seeds.copy()
    for units in groupings:
        kept |= np.isin(units, units[seeds]) & _thinned(units, rarity, _FELLOWS, rng)
    return copy_clusters(keep_innermost(problem, kept), [], weights=()).problem


def _with_few_trials(probe: Problem) -> Problem:
    sections = [
        one if one.trials is None else replace(one, trials=np.minimum(one.trials, _MOST_TRIALS))
        for one in probe.sections
    ]
    return replace(probe, sections=tuple(sections))


def _at_most(frequency: Floats | None, most: int) -> Ints | None:
    return None if frequency is None else np.ceil(np.minimum(frequency, most)).astype(int)


def _leverages(section: Section) -> Floats:
    """Each observation's largest leverage: in any predictor's design, or by its trials."""
    rows = len(section.predictors[0].design)
    counts = np.ones(rows) if section.row is None else np.bincount(section.row, minlength=rows)
    leverage = np.zeros(rows)
    for predictor in section.predictors:
        if predictor.design.shape[1]:
            design = predictor.design
            whitened = design @ inverse_root((design.T * counts) @ design)
            leverage = np.maximum(leverage, np.einsum("ij,ij->i", whitened, whitened))
    leverage = leverage if section.row is None else leverage[section.row]
    return leverage if section.trials is None else np.maximum(leverage, _repeated(section.trials))


def _repeated(sizes: Floats) -> Floats:
    """The leverage of having more than one of something, or else of having more than two."""
    return np.maximum(*((sizes > few) / np.maximum(1, np.sum(sizes > few)) for few in (1, 2)))


def _unit_rarities(problem: Problem, rarities: list[Floats]) -> list[Floats]:
    """For each level, each unit's largest share of any section's leverage."""
    found = []
    for number, level in enumerate(problem.levels):
        rarity, sizes = np.zeros((2, level.size))
        for section, leverage in zip(problem.sections, rarities, strict=True):
            if section.level >= number:
                units = problem.units(section, number)
                rarity = np.maximum(rarity, np.bincount(units, leverage, level.size))
                sizes += np.bincount(units, minlength=level.size)
        rarity = np.maximum(rarity, _repeated(sizes))
        for inner in problem.levels[number + 1 : number + 2]:
            rarity = np.maximum(rarity, _repeated(np.bincount(inner.parent, minlength=level.size)))
        found.append(rarity)
    for number in range(len(found) - 1, 0, -1):
        parents = problem.levels[number].parent
        np.maximum.at(found[number - 1], parents, found[number])
    return found


def _thinned(holder: Ints, rarity: Floats, enough: int, rng: np.random.Generator) -> Bools:
    """The rare members, and enough of the others in each unit that holds them."""
    share = np.maximum(enough / np.bincount(holder)[holder], _PER_COLUMN * rarity)
    return rng.random(len(holder)) < share
