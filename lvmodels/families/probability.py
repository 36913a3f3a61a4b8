"""The predictor that stands for a probability which may be 0, such as that of a lucky guess.

The odds are a hyperbola in it. That is level at zero, which is then an ordinary stationary point.
Elsewhere it is straight, as is the ridge along which a guess and an intercept trade places.
"""

from typing import Any

from lvmodels.arrays import Floats

# A change of this much in the odds is about as large as one of 1 in a logit.
_UNIT = 0.5
# About the predictor at which the odds turn from a parabola into a line.
_BEND = 0.05


def odds_at(predictor: Any) -> Any:
    """Of an array or a `Jet`, as the next two are."""
    square = predictor * predictor
    return square * ((square + _BEND**2) ** 0.5 + _BEND) ** -1.0 * _UNIT


def probability_at(predictor: Any) -> Any:
    odds = odds_at(predictor)
    return odds * (odds + 1) ** -1.0


def predictor_at(probability: Any) -> Any:
    """The inverse of `probability_at` that is not negative."""
    odds = probability * (probability * -1.0 + 1) ** -1.0 * (1 / _UNIT)
    return (odds * (odds + 2 * _BEND)) ** 0.5


def odds_slopes(predictor: Floats) -> tuple[Floats, Floats, Floats]:
    """The first three derivatives of `odds_at`."""
    inverse = (predictor * predictor + _BEND**2) ** -0.5
    second = _UNIT * _BEND**2 * inverse**3
    return _UNIT * predictor * inverse, second, -3 * second * predictor * inverse**2
