"""The words in which a family describes its response and its predictors."""

import math
from enum import Enum, StrEnum
from typing import NamedTuple


class Support(StrEnum):
    """The values that a response can take, and so how it is coded as ``y``."""

    REAL = "real"
    POSITIVE = "positive"
    NOT_NEGATIVE = "not negative"  # positive amounts, and exact zeros
    UNIT_INTERVAL = "unit interval"  # without its ends
    COUNTS = "counts"
    SUCCESSES = "successes"  # out of ``trials``; two labels become 0 and 1
    ORDERED = "ordered categories"  # numbered from 0
    UNORDERED = "unordered categories"  # numbered from 0
    ALTERNATIVES = "alternatives"  # the rows of a set are one observation: the chosen one's number
    LATENT_CLASS = "latent class"  # nothing is observed, and ``y`` is 0


class Range(Enum):
    """Where a parameter or a mean lies. The value holds the two ends."""

    REAL = (-math.inf, math.inf)
    POSITIVE = (0.0, math.inf)
    CORRELATION = (-1.0, 1.0)
    PROPORTION = (0.0, 1.0)


class Role(StrEnum):
    """What a predictor does, which decides the parameters that it gets."""

    LOCATION = "location"  # the model's formula, its latent variables and its offset
    CUT = "cut"  # a parameter between two categories, shifted by ``thresholds``
    DISPERSION = "dispersion"  # the log of a positive parameter, perhaps shifted by ``scale``
    SCALE = "scale"  # the log scale of a latent response's error: ``scale`` without a constant
    AUXILIARY = "auxiliary"  # a regression of its own, with a constant, such as a zero's log-odds
    PROBABILITY = "probability"  # a parameter that may be 0, through `probability_at`
    GIVEN = "given"  # a number or a column, without parameters, such as a limit of censoring


class LinearPredictor(NamedTuple):
    name: str  # unique in its family; printed for a dispersion or an auxiliary one
    role: Role = Role.LOCATION
    formula: str | None = "formula"  # the model's argument whose covariates enter it
    weight: float = 1.0  # what their coefficients are multiplied by


def dispersion(name: str, scale_weight: float | None = None) -> LinearPredictor:
    """The log of a positive parameter. With a weight, it takes the covariates of ``scale``."""
    if scale_weight is None:
        return LinearPredictor(name, Role.DISPERSION, None)
    return LinearPredictor(name, Role.DISPERSION, "scale", scale_weight)


def cut_predictors(categories: int) -> list[LinearPredictor]:
    return [LinearPredictor(f"cut {k}", Role.CUT, "thresholds") for k in range(categories - 1)]


#: Stands for an infinite given value, and is finite in single precision.
NO_LIMIT = 1e30
LOCATION = LinearPredictor("location")
LOG_SCALE = LinearPredictor("scale", Role.SCALE, "scale")
