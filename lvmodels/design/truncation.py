"""The wide data that can be truncated."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lvmodels.core.problem import Problem
from lvmodels.core.truncation import only_zeros
from lvmodels.data.records import Grouping, Response
from lvmodels.families import Support
from lvmodels.text import listing


def check_truncated(
    problem: Problem, responses: Sequence[Response], groupings: Sequence[Grouping]
) -> None:
    if not (problem.structure.truncated and problem.sections):
        return
    for response in responses:
        if response.family.support not in (Support.COUNTS, Support.SUCCESSES):
            raise ValueError(
                "truncated=True leaves out the rows that have only zeros, so it needs binary, "
                f"binomial or count items, but {response.label!r} is {response.family}. Give it "
                "such a family, or leave it out."
            )
    if len(groupings) > 1:
        raise ValueError(
            f"truncated=True needs independent rows, but these lie in the groups of "
            f"{groupings[0].name!r}. Put that column in the formula as a fixed effect, or allow "
            "for it with cov_type='cluster'."
        )
    if (unseen := only_zeros(problem)).any():
        labels: pd.Index = groupings[0].labels[np.flatnonzero(unseen)]
        coded = (one.categories or one.count_labels for one in responses)
        zeros = dict.fromkeys(own[0] for own in coded if own and own[0])
        advice = f"Zero is {listing(zeros)}; if that means seen, recode it as 1. Otherwise drop"
        raise ValueError(
            f"truncated=True says that no row has only zeros in "
            f"{listing([response.label for response in responses])}, but these do: "
            f"{listing(labels)}. {advice if zeros else 'Drop'} those rows, or leave truncated out."
        )
