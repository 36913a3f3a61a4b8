"""What a model with crossed groups cannot have."""

from collections.abc import Sequence

import numpy as np

from lvmodels.core.problem import Problem
from lvmodels.data.records import Covariate, Grouping

#: Their dense block takes 1.2 GB, and a fit holds a few.
MAX_CROSSED_EFFECTS = 12_000


def check_crossed(
    problem: Problem, groupings: Sequence[Grouping], covariates: Sequence[Covariate]
) -> None:
    structure, levels = problem.structure, problem.structure.dimension_levels
    outside = [level for level in levels if level != problem.largest_grouping]
    if (count := sum(problem.levels[level].size for level in outside)) > MAX_CROSSED_EFFECTS:
        names = ", ".join(repr(groupings[level].name or "subjects") for level in np.unique(outside))
        raise ValueError(
            f"With crossed groups the limit is {MAX_CROSSED_EFFECTS:,} effects outside the largest "
            f"grouping, and this model has {count:,}, in {names}. Use fewer random slopes or "
            "groupings, or fewer of their units. If labels repeat within another grouping, the "
            "groups are nested: write them as 'outer:inner'."
        )
    if structure.joint_errors:
        raise ValueError(
            "The groups are crossed, so errors must be independent, with a sigma above zero. "
            "Leave out residual= and any constraint of sigma to 0."
        )
    variables = structure.variables
    links = [(link.target, variables[link.source].level) for link in structure.paths]
    links += [(link.target, covariates[link.source].level) for link in structure.regressions]
    for target, source in links:
        name, level = variables[target][:2]
        if source not in problem.containing(level) or groupings[level].members:
            raise ValueError(
                f"structural cannot explain {name!r} here. With crossed groups, what explains a "
                "latent variable must belong to its own grouping or to one that contains it, and "
                "neither may have multiple membership. Put covariates in the formula instead."
            )
