"""Rewriting a problem as an equivalent one that is cheaper and better conditioned."""

from dataclasses import replace
from typing import NamedTuple

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.prepare.clusters import collapse
from lvmodels.engine.prepare.columns import reduce_columns
from lvmodels.engine.prepare.items import split_items
from lvmodels.engine.problem import Problem
from lvmodels.engine.weights import weight_scale


class Prepared(NamedTuple):
    """A problem as the integrators take it, with the way back to the original."""

    original: Problem
    problem: Problem
    cluster: Ints | slice  # for each of the original clusters, the one that stands for it
    grams: list[Floats]  # for each section, its columns' mean products in predictor units
    # The mean top-level sampling weight. Dividing by it makes tolerances independent of its scale.
    weight_scale: float


def prepare(original: Problem, merge_clusters: bool = True) -> Prepared:
    """The same likelihood, with the same parameters but coefficients of its own."""
    problem = original
    cluster: Ints | slice = slice(None)
    if merge_clusters:
        problem, cluster = collapse(problem)
    parts = [part for section in problem.sections for part in split_items(section)]
    sections, grams = zip(*map(reduce_columns, parts), strict=True)
    return Prepared(
        original, replace(problem, sections=sections), cluster, list(grams), weight_scale(original)
    )
