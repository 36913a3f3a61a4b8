"""What can be said against a factor model before it is fitted."""

import numpy as np

from lvmodels.design.latent_variables import response_prefixes
from lvmodels.design.plan import Plan
from lvmodels.design.sample import Sample
from lvmodels.engine.structure import Structure
from lvmodels.spec.text import listing


def _has_one_outcome(sample: Sample, number: int) -> bool:
    """Whether an item is a single categorical answer, which shows nothing of its own variance."""
    family, trials = sample.outline.responses[number].family, sample.observed[number].trials
    if family == "binomial":
        return trials is None or trials.max() <= 1
    return family in ("ordinal", "multinomial")


def check_exploratory(plan: Plan, sample: Sample) -> None:
    factors = plan.spec.exploratory
    if factors < 2:
        return
    counts = list(map(len, response_prefixes(plan, sample.outline)))
    items = sum(counts)
    # Covariances between the items, and the variances that no other parameter takes up.
    moments = items * (items - 1) // 2
    for number, response in enumerate(sample.outline.responses):
        counted = response.family in ("binomial", "poisson") and not plan.spec.own_effects
        moments += counted and not _has_one_outcome(sample, number)
    limit = max(k for k in range(1, items + 1) if k == 1 or items * k - k * (k - 1) // 2 <= moments)
    if factors > limit:
        raise ValueError(
            f"factors={factors} is more than {len(counts)} items can identify: the limit is "
            f"{limit}. Use fewer factors, or more items."
        )
    if () in plan.mass_points:
        raise ValueError(
            f"factors={factors} cannot be rotated with mass_points. Name the factors and their "
            "items with factors={...}, or use LatentClassModel."
        )
    names = plan.exploratory_names
    right_sides = {one.target: one[1:] for one in plan.equations if one.target in names}
    uniform = len(right_sides) in (0, factors) and len(set(right_sides.values())) <= 1
    if not uniform or any(source in names for one in plan.equations for source in one.sources):
        raise ValueError(
            "Rotation mixes exploratory factors, so structural must treat them all alike, as in "
            f"'{' + '.join(names)} ~ x', and they can explain no other latent variable."
        )


def one_trial_items(sample: Sample) -> list[str]:
    responses = sample.outline.responses
    return [one.label for number, one in enumerate(responses) if _has_one_outcome(sample, number)]


def find_cautions(structure: Structure, roles: tuple[str, ...], one_trial: list[str]) -> list[str]:
    unique = [v for v, role in zip(structure.variables, roles, strict=True) if role == "unique"]
    free = [
        structure.names[variable.sd]
        for variable in unique
        if variable.name in one_trial and np.isnan(structure.restrictions.fixed[variable.sd])
    ]
    if not free:
        return []
    return [
        f"With one trial per answer, a unique variance is not identified in practice: "
        f"{listing(free)}. Use FactorModel without unique factors, or fix these at 0."
    ]
