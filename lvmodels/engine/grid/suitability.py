"""Whether a problem suits the shared grid, and the first rule for it."""

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.engine.grid.cells import CodedSection, code_sections, gather_factor
from lvmodels.engine.grid.cost import Shape, affordable, grid_work, most_cells
from lvmodels.engine.grid.integrator import GridData, SharedGrid
from lvmodels.engine.grid.rule import Rule
from lvmodels.engine.problem import Problem

_MOST_FACTORS = 4
# Below this work a pass is mostly overhead, so more nodes come free.
_OVERHEAD = 3000
# What one response says about its standardised factor, under typical loadings
_INFORMATION = {"binomial": 0.4, "ordinal": 0.9, "multinomial": 0.5, "choice": 0.5}


def shared_grid(problem: Problem) -> SharedGrid | None:
    """The first rule on a shared grid, or None if adaptive quadrature is the better way.

    The grid suits one level of normal latent variables, where each section depends on at most one
    of them and the observations fall in few cells.
    """
    factors = _sections_by_factor(problem)
    if factors is None:
        return None
    shape = Shape(
        clusters=problem.levels[0].size,
        observations=problem.n_observations,
        correlations=len(problem.structure.correlations),
        cells=tuple(sum(len(c.example) for c in each) for each in factors),
        coefficients=tuple(int(sum(c.live.sum() for c in each)) for each in factors),
        entries=tuple(int(sum(len(c.example) * c.live.sum() for c in each)) for each in factors),
    )
    rule = _first_rule(problem, factors, shape)
    if not affordable(shape, rule.finer(len(factors)).size, share=1):
        return None
    gathered = tuple(gather_factor(each, shape.clusters) for each in factors)
    return SharedGrid(problem, GridData(problem, gathered, shape), rule)


def _sections_by_factor(problem: Problem) -> list[list[CodedSection]] | None:
    structure = problem.structure
    dimensions = len(structure.dimension_levels)
    if len(problem.levels) > 1 or structure.mixtures or not 1 <= dimensions <= _MOST_FACTORS:
        return None
    masks = problem.live(on_factors=True)
    used = np.array([mask[:, 1:].any(axis=0) for mask in masks])
    if used.sum(axis=1).max() > 1 or not used.any(axis=0).all():
        return None
    owners = used.argmax(axis=1)
    masks = [mask[:, [0, 1 + factor]] for mask, factor in zip(masks, owners, strict=True)]
    coded = code_sections(problem.sections, masks, most_cells(problem))
    if coded is None:
        return None
    return [[coded[n] for n in np.flatnonzero(owners == factor)] for factor in range(dimensions)]


def _first_rule(problem: Problem, factors: list[list[CodedSection]], shape: Shape) -> Rule:
    """Nodes 1.3 typical posterior SDs apart, which leaves an error near 1e-5 in a cluster."""
    spacing = 0.6
    for sections in factors:
        precision = 1 + sum(_information(coded, shape.clusters) for coded in sections)
        spacing = min(spacing, 1.3 / np.sqrt(np.mean(precision)), 2 / np.sqrt(np.max(precision)))
    structure = problem.structure
    fixed = structure.restrictions.fixed[[link.parameter for link in structure.correlations]]
    strongest = np.abs(np.nan_to_num(fixed)).max(initial=0)
    spacing = min(spacing, 1.8 * np.sqrt(max(1 - strongest, 1e-6)))
    rule = Rule(float(spacing), 5.0 if len(factors) == 1 else 4.4)
    for _ in range(3):
        finer = rule.finer(len(factors))
        if grid_work(shape, finer.size) < _OVERHEAD:
            rule = finer
    return rule


def _information(coded: CodedSection, clusters: int) -> Floats | float:
    """A guess at the information on the factor that a section gives each cluster."""
    section = coded.section
    each: Floats | float = _INFORMATION.get(section.family.name, 1.0)
    if section.family.name == "poisson":
        each = 0.4 * section.y
    for multiplier in (section.trials, section.weight):
        if multiplier is not None:
            each = each * multiplier
    if isinstance(each, float) and len(section.y) <= clusters:
        return each * len(section.y) / clusters
    return np.bincount(section.unit, np.broadcast_to(each, len(section.y)), clusters)
