"""All that a model learns from its rows, from which it can be applied to any rows."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.structure import Structure
from lvmodels.core.weights import innermost_weights
from lvmodels.data.columns import EVERY_ROW
from lvmodels.data.dataset import Dataset
from lvmodels.data.groupings import unit_values
from lvmodels.data.occasions import Occasions
from lvmodels.data.parsed import ParsedSpec
from lvmodels.data.records import Covariate, Response
from lvmodels.data.regressors import Regressor
from lvmodels.data.sample import Outline, Sample, read_sample
from lvmodels.data.selection import Purpose
from lvmodels.design.aliasing import Screen
from lvmodels.design.constraints import kept_by_constraints
from lvmodels.design.groups import with_groups
from lvmodels.design.latent_variables import check_exploratory, one_trial_items
from lvmodels.design.parameters import ParameterTable


@dataclass(frozen=True, eq=False)
class Recipe:
    parsed: ParsedSpec
    outline: Outline
    layout: ParameterTable
    omitted: list[str]  # parameters whose columns add nothing
    aliased: list[str]  # those of them that the user asked for
    references: list[Floats]  # for each discrete level, the average row of its membership design
    one_trial: list[str]  # items that are a single categorical answer

    @classmethod
    def learn(cls, parsed: ParsedSpec, dataset: Dataset) -> tuple["Recipe", Sample]:
        sample = read_sample(parsed, dataset, Purpose(parsed.weights), None)
        check_exploratory(parsed, sample)
        screen = Screen(sample, directions=bool(parsed.spec.constraints))
        layout = ParameterTable(parsed, sample.outline, screen)
        omitted, aliased = screen.omitted, screen.aliased
        if screen.flat:
            whole = ParameterTable(
                parsed, sample.outline, Screen(None, _less(omitted, screen.flat))
            )
            stay = kept_by_constraints(
                parsed.spec.constraints, with_groups(parsed, whole).unrestricted, screen.flat
            )
            omitted, aliased = _less(omitted, stay), _less(aliased, stay)
            layout = ParameterTable(parsed, sample.outline, Screen(None, omitted))
        references = [
            _average_row(sample, level, columns)
            for level, (columns, _) in layout.membership.items()
        ]
        found = (omitted, aliased, references, one_trial_items(sample))
        return cls(parsed, sample.outline, with_groups(parsed, layout), *found), sample

    @property
    def unrestricted(self) -> Structure:
        return replace(self.layout.unrestricted, mixtures=self.layout.mixtures(self.references))

    def covariates(self, sample: Sample) -> tuple[Covariate, ...]:
        remedy = (
            "It can explain a latent variable only if it is constant in that variable's clusters; "
            "put it in the formula instead, or use its cluster mean."
        )
        return tuple(
            Covariate(name, level, _of_units(sample, level, column, "structural", remedy))
            for name, (column, level) in self.layout.covariates.items()
        )

    def to_plain(self) -> dict[str, Any]:
        return {
            "plan": self.parsed.memory(),
            "responses": [response.to_plain() for response in self.outline.responses],
            "levels": [[list(groups) for groups in names] for names in self.outline.levels],
            "schedule": self.outline.schedule and self.outline.schedule._asdict(),
            "crossed": self.outline.crossed,
            "omitted": self.omitted,
            "aliased": self.aliased,
            "references": self.references,
            "one_trial": self.one_trial,
        }

    @classmethod
    def from_plain(cls, parsed: ParsedSpec, plain: dict[str, Any]) -> "Recipe":
        parsed.recall(plain["plan"])
        outline = Outline(
            [Response.from_plain(one, parsed.spec) for one in plain["responses"]],
            [[tuple(groups) for groups in names] for names in plain["levels"]],
            Occasions(**plain["schedule"]) if plain.get("schedule") else None,
        )
        outline = outline._replace(crossed=plain.get("crossed"))
        layout = ParameterTable(parsed, outline, Screen(None, plain["omitted"]))
        found = (plain[key] for key in ("omitted", "aliased", "references", "one_trial"))
        return cls(parsed, outline, with_groups(parsed, layout), *found)


def _less(names: list[str], others: Container[str]) -> list[str]:
    return [name for name in names if name not in others]


def _of_units(sample: Sample, level: int, column: Regressor, argument: str, remedy: str) -> Floats:
    values = sample.values.matrix([column.parts], EVERY_ROW)[:, 0]
    subject = f"The {argument} covariate {column.name!r}"
    return unit_values(values, sample.groupings[level], subject, remedy)


def _average_row(sample: Sample, level: int, columns: list[Regressor]) -> Floats:
    weights = innermost_weights(sample.levels[: level + 1])
    remedy = "A cluster belongs to one class, so use a covariate that is constant within it."
    totals = [
        _of_units(sample, level, column, "membership", remedy) @ weights for column in columns
    ]
    return np.array(totals) / weights.sum()
