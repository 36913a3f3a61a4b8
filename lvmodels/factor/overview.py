"""What the summary says of a factor model."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lvmodels.display.labels import listed
from lvmodels.display.tables import Table
from lvmodels.factor.items import Items, has_loadings, items_of
from lvmodels.factor.loadings import (
    ROUNDING,
    communalities,
    item_model,
    std_loadings,
    unique_variances,
    wald_of,
)
from lvmodels.factor.rotated import rotation_method
from lvmodels.factor.standardised import Paths
from lvmodels.inference.estimate import Estimate, Overview

STANDARDISED = "Standardised"  # opens the title of each table


def factor_overview(estimate: Estimate) -> Overview:
    """The lines on the rotation, and for wide data the standardised loadings and paths."""
    overview, design, method = Overview(), estimate.design, rotation_method(estimate)
    if estimate.rotation is not None:
        overview.facts["Rotation"] = str(method)
        overview.notes += estimate.rotation.notes
    if not design.spec.wide or not ("factor" in design.roles or design.spec.observed):
        return overview
    paths = Paths(estimate)
    if has_loadings(design) and len(table := _loadings_table(estimate)):
        rotated = "" if method is None or method.name == "none" else f", rotated by {method.name}"
        overview.tables.append(Table.from_frame(f"{STANDARDISED} loadings{rotated}", table))
        overview.notes.append(_standardisation(items_of(estimate), design.roles))
    if paths.names and not estimate.pooled_standardising:
        table = wald_of(estimate, paths.standardised).table(paths.names)[["estimate", "std err"]]
        overview.tables.append(Table.from_frame(f"{STANDARDISED} paths", table))
    return overview


def _loadings_table(estimate: Estimate) -> pd.DataFrame:
    """Blank where there is no loading."""
    items, table = items_of(estimate), std_loadings(estimate)
    table = table.where(item_model(estimate).pattern[0] != 0)
    beside = {"communality": communalities(estimate), "unique var.": unique_variances(estimate)}
    # An item with no variance of its own has a communality of 1, and so has a lone loading.
    shared = (beside["communality"] < 1 - ROUNDING) | items.with_error | items.with_own
    shown = shared | (table.count(axis=1) != 1)
    return (pd.concat([table, pd.DataFrame(beside)], axis=1) if shared.any() else table)[shown]


def _standardisation(items: Items, roles: Sequence[str]) -> str:
    with_error = "the SD of the latent response, its error included"
    without = "the SD of the linear predictor" + ", unique factor included" * ("unique" in roles)
    if items.with_error.all() or not items.with_error.any():
        divisor = with_error if items.with_error.all() else without
    else:
        others = listed(np.array(items.labels)[~items.with_error].tolist())
        divisor = f"{with_error}, or for {others} by {without}"
    return (
        f"Standardised loadings are for factors of unit variance and divide by {divisor}. Unique "
        "variances are on the scale of the unstandardised loadings."
    )
