"""A simulated frame, with the latent values behind it."""

from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.design.design import Design
from lvmodels.design.simulated import Population
from lvmodels.engine.parameters.coefficients import latent_map
from lvmodels.engine.resampling.simulation import Draw, Simulator, fresh_seed
from lvmodels.results.scores import explained_part


def simulate(design: Design, values: Floats, data: Any, latent: Any, rng: Any) -> pd.DataFrame:
    if not isinstance(latent, bool | np.bool_):
        raise ValueError(
            f"latent must be True or False, not a {type(latent).__name__}. True adds the drawn "
            "latent values to the frame."
        )
    population = Population(design, data)
    draw = Simulator(population.problem, values).draw(np.random.default_rng(fresh_seed(rng)))
    frame = population.frame(draw.responses)
    if not latent:
        return frame
    drawn = pd.DataFrame(_latent_columns(population, values, draw), index=frame.index)
    return pd.concat([frame.drop(columns=drawn.columns, errors="ignore"), drawn], axis=1)


def _latent_columns(population: Population, values: Floats, draw: Draw) -> dict[str, Floats]:
    design, structure = population.design, population.problem.structure
    maps, columns = latent_map(structure, values), {}
    for level, u in enumerate(draw.dimensions):
        shown = [
            number
            for number, variable in enumerate(structure.variables)
            if variable.level == level and variable.indicator < 0
        ]
        explained = explained_part(design, level, maps.covariates[shown])
        eta = u @ maps.total[shown].T + explained[population.units[level].origin]
        own = dict(zip((structure.variables[number].name for number in shown), eta.T, strict=True))
        if any(mixture.level == level for mixture in structure.mixtures):
            groups = design.groupings[level].name
            classes = u[:, structure.dimension_levels == level].argmax(axis=1) + 1
            own[f"{groups}:class" if groups else "class"] = classes
        units = population.units_of_rows(level)
        for name, of_units in own.items():
            of_rows = of_units[units] if units.min() >= 0 else np.append(of_units, np.nan)[units]
            columns[f"latent[{name}]"] = of_rows
    return columns
