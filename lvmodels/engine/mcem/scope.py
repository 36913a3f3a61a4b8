"""The models that Monte Carlo EM takes, each as a problem with its latent variables at the top."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.engine.problem import Level, Problem, multiply_weights


class Rooted(NamedTuple):
    """A problem without the levels above its latent variables, which only carry weights."""

    problem: Problem
    cluster: Ints  # the original cluster of each of its own
    weight: Floats  # and its weight within that

    def original_scores(self, scores: Floats) -> Floats:
        totals = np.zeros((self.cluster.max() + 1, scores.shape[1]))
        np.add.at(totals, self.cluster, scores * self.weight[:, None])
        return totals


def root_at_latent_level(problem: Problem) -> Rooted:
    level, structure = _latent_level(problem), problem.structure
    units = np.arange(problem.levels[level].size)
    frequency = sampling = None
    weight = np.ones(len(units))
    for number, outer in enumerate(problem.levels[: level + 1]):
        own = problem.ancestors(units, level, number)
        if outer.frequency is not None:
            frequency = multiply_weights(frequency, outer.frequency[own])
        if outer.sampling is not None:
            sampling = multiply_weights(sampling, outer.sampling[own])
        if number and outer.weight is not None:
            weight *= outer.weight[own]
    variables = tuple(v._replace(level=max(v.level - level, 0)) for v in structure.variables)
    rooted = Problem(
        replace(structure, variables=variables),
        (Level(len(units), None, frequency, sampling), *problem.levels[level + 1 :]),
        tuple(replace(section, level=section.level - level) for section in problem.sections),
    )
    return Rooted(rooted, problem.ancestors(units, level, 0), weight)


def _latent_level(problem: Problem) -> int:
    structure = problem.structure
    if structure.mixtures:
        raise ValueError(
            "fit_mcem() draws normal latent variables, and this model has discrete ones (classes "
            "or mass points). Use fit(), which sums over them exactly."
        )
    used = np.concatenate(problem.live())[:, 1:].any(axis=0)
    levels = np.unique(structure.dimension_levels[used])
    if not len(levels):
        raise ValueError(
            "fit_mcem() draws latent variables, and this model has none that vary. Use fit()."
        )
    if len(levels) > 1:
        names = (next(v.name for v in structure.variables if v.level == level) for level in levels)
        raise ValueError(
            f"fit_mcem() takes one level of latent variables, and this model has {len(levels)} "
            f"(those of {', '.join(names)}). Use fit(), which takes any number of nested levels."
        )
    return int(levels[0])
