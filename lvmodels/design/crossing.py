"""What a model with crossed groups cannot have."""

from collections.abc import Sequence

import numpy as np

from lvmodels.core.ordering import Ordering
from lvmodels.core.problem import Problem
from lvmodels.data.records import Covariate, Grouping

#: Their dense block takes 1.2 GB.
MAX_CROSSED_EFFECTS = 12_000
# Each unconnected part has a block of its own. Together they may take as much as so many of those.
_MOST_BLOCKS = 4


def check_crossed(
    problem: Problem, groupings: Sequence[Grouping], covariates: Sequence[Covariate]
) -> None:
    structure = problem.structure
    _check_size(problem, groupings)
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


def _check_size(problem: Problem, groupings: Sequence[Grouping]) -> None:
    order = Ordering(problem)
    if order.n_rest <= MAX_CROSSED_EFFECTS:
        return
    sizes = order.part_sizes
    names = ", ".join(repr(groupings[level].name or "subjects") for level in order.rest)
    if sizes.max() > MAX_CROSSED_EFFECTS:
        raise ValueError(
            f"With crossed groups the limit is {MAX_CROSSED_EFFECTS:,} effects outside the largest "
            f"grouping and those that contain it, and this model connects {sizes.max():,}, in "
            f"{names}. Use fewer random slopes or groupings, or fewer of their units. If labels "
            "repeat within another grouping, the groups are nested: write them as 'outer:inner'."
        )
    if sizes @ sizes > _MOST_BLOCKS * MAX_CROSSED_EFFECTS**2:
        raise ValueError(
            f"The crossed groups fall into {np.count_nonzero(sizes):,} unconnected parts, whose "
            f"effects in {names} need {8e-9 * (sizes @ sizes):.1f} GB, and the limit is "
            f"{8e-9 * _MOST_BLOCKS * MAX_CROSSED_EFFECTS**2:.1f} GB. Use fewer random slopes or "
            "groupings, or fewer of the parts."
        )
