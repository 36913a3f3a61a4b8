"""Checks of the arguments that fitting and the likelihood take."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.structure import Kind, Structure
from lvmodels.design.design import Design
from lvmodels.integrate.choice import METHODS
from lvmodels.spec.options import check_choice, check_count
from lvmodels.text import suggestion


def check_rule(integration: Any, points: Any) -> None:
    check_choice("integration", integration, *METHODS)
    check_count("points", points)
    if points is not None and integration in ("auto", "laplace"):
        raise ValueError(
            f"points={points} has no meaning with integration={integration!r}. Leave it out, or "
            "pass integration='adaptive', 'hermite' or 'qmc'."
        )


def values_from(structure: Structure, params: Any, argument: str, partial: bool = False) -> Floats:
    """Every parameter's value, from a vector laid out as ``params``, a Series or a dict.

    With ``partial``, parameters that are not named are NaN.
    """
    values = structure.restrictions.fixed.copy()
    estimated = np.flatnonzero(np.isnan(values))
    names = [structure.names[number] for number in estimated]
    by_name = isinstance(params, Mapping) or (
        isinstance(params, pd.Series) and not pd.api.types.is_integer_dtype(params.index)
    )
    if by_name:
        given = dict(params.items())
        _check_names(given, structure.names, [] if partial else names, argument)
        params = [given.get(name, np.nan) for name in names]
    try:
        vector = np.asarray(params, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must hold numbers: {error}.") from None
    if vector.shape != estimated.shape:
        raise ValueError(
            f"{argument} has shape {vector.shape}, but the model has {len(names)} parameters that "
            f"are not fixed: {', '.join(names)}. Give a value for each, in that order or by name."
        )
    values[estimated] = vector
    return values


def checked_start(design: Design, start_params: Any) -> Floats:
    """``start_params`` as values, with NaN where the automatic start should serve."""
    values = values_from(design.problem.structure, start_params, "start_params", partial=True)
    check_ranges(design, values, "start_params")
    return values


def check_ranges(design: Design, values: Floats, argument: str) -> None:
    structure = design.problem.structure
    for outside, allowed in [
        (np.isinf(values), "finite"),
        (structure.of_kind(Kind.SD) & (values < 0), "zero or more"),
        (structure.of_kind(Kind.DISPERSION) & (values <= 0), "above zero"),
        (structure.of_kind(Kind.CORR) & (np.abs(values) > 1), "between -1 and 1"),
    ]:
        if outside.any():
            number = outside.argmax()
            raise ValueError(
                f"{argument} gives {structure.names[number]} = {values[number]:g}, which must be "
                f"{allowed}. Values are on the scale that the summary prints."
            )
    for cuts in design.rising_cuts:
        for below, above in pairwise(cut for cut in cuts if not np.isnan(values[cut])):
            if values[above] < values[below]:
                raise ValueError(
                    f"The cuts cross: with {argument}, {structure.names[above]} = "
                    f"{values[above]:g} lies below {structure.names[below]} = {values[below]:g}. "
                    "Give increasing cuts."
                )


def _check_names(given: dict[Any, Any], known: list[str], needed: list[str], argument: str) -> None:
    for name in given:
        if name not in known:
            advice = suggestion(str(name), known, "parameters")
            raise ValueError(f"{argument} names {name!r}, which is not a parameter. {advice}")
    absent = [name for name in needed if name not in given]
    if absent:
        raise ValueError(f"{argument} lacks {', '.join(absent)}. Give a value for each.")
