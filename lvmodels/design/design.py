"""A model with its data: the engine's arrays, and their labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Ints
from lvmodels.core.problem import Level, Problem, multiply_weights
from lvmodels.core.structure import Structure
from lvmodels.data.columns import EVERY_ROW, to_pandas
from lvmodels.data.dataset import Dataset
from lvmodels.data.formula_factors import UnseenLevel
from lvmodels.data.parsed import ParsedSpec, groups_name
from lvmodels.data.privacy import parsed_without_rows
from lvmodels.data.records import (
    NO_RESPONSE,
    ZERO_WEIGHT,
    Covariate,
    Grouping,
    Loading,
    Response,
    Source,
)
from lvmodels.data.regressors import Values, factors_of
from lvmodels.data.responses import warn_of_codes
from lvmodels.data.sample import Sample, inner_weights, read_sample
from lvmodels.data.scope import Scope
from lvmodels.data.selection import Purpose
from lvmodels.data.weights import warn_of_discarded
from lvmodels.design.chance import below_chance
from lvmodels.design.constraints import Reason, restrict
from lvmodels.design.crossing import check_crossed
from lvmodels.design.group_data import check_groups, sections_by_group
from lvmodels.design.latent_variables import find_cautions
from lvmodels.design.priors import check_keys
from lvmodels.design.recipe import Recipe
from lvmodels.design.residuals import check_errors
from lvmodels.design.sections import SectionBuilder
from lvmodels.design.truncation import check_truncated
from lvmodels.exceptions import warn
from lvmodels.spec.arguments import constraint_list
from lvmodels.spec.formula import refuse_idle_powers
from lvmodels.spec.spec import Spec
from lvmodels.text import listing, suggestion


@dataclass(frozen=True, eq=False)
class Design:
    """What a model holds. Rows are always given as positions in `frame`.

    Attributes
    ----------
    spec : Spec
        The user's arguments; ``spec.wide`` and ``spec.formula`` among them.
    problem : Problem
        The used rows, never collapsed. Rows of zero weight and subjects without a response are
        left out; `for_data` gives them their place.
    frame : DataFrame
        A private copy of the columns that the model uses, under the user's index. It has every row
        that ``subset`` chose, used or not.
    index : Index
        That index.
    used : array of int
        The rows in ``problem``, in order.
    placed : array of int
        The rows that predictions and scores should show: also those of zero weight, and subjects
        without a response.
    dropped : dict
        The other rows by reason, such as ``"missing age"``; each row is counted once.
    missing_cells : int
        Responses that used subjects lack, in wide data.
    nobs : int or float
        Used rows times their frequencies at every level.
    responses : tuple of Response
    sources : tuple of Source
        One for each of ``problem.sections``. A response may have several sections.
    groupings : tuple of Grouping
        One for each of ``problem.levels``. In wide data the last holds the subjects.
    loadings : tuple of tuple of Loading
        For each of ``problem.structure.variables``.
    roles : tuple of str
        For each variable: "effect" (lme4-style), "factor" (a factor or a Latent), "unique" or
        "correlated" (an item's own effect), "class" (a class indicator), or "observed" (an item's
        stand-in; see `design.observed`).
    covariates : tuple of Covariate
        The structural covariates.
    causes : tuple of Reason
        For each parameter, why it is fixed or tied; `reasons` has their text.
    terms : dict
        For each term of the formula, its fixed effects' numbers among the parameters.
    aliased : tuple of str
        Parameters left out because their columns repeat others.
    cautions : tuple of str
        Reasons, known before fitting, why the model is not identified.
    """

    spec: Spec
    problem: Problem
    causes: tuple[Reason, ...]
    used: Ints
    dropped: dict[str, Ints]
    missing_cells: int
    nobs: float
    sources: tuple[Source, ...]
    groupings: tuple[Grouping, ...]
    covariates: tuple[Covariate, ...]
    recipe: Recipe = field(repr=False)
    dataset: Dataset = field(repr=False)

    @classmethod
    def build(cls, spec: Spec, dataset: Dataset, namespace: Mapping[str, Any]) -> "Design":
        """``namespace`` holds the caller's variables, which formulas may use."""
        scope = Scope(namespace)
        parsed = ParsedSpec(spec, dataset, scope)
        scope.release()
        for formula in parsed.formulas():
            refuse_idle_powers(formula)
        design = cls._from_recipe(spec, dataset, *Recipe.learn(parsed, dataset))
        check_keys(spec, design.problem.structure, design.reasons)
        warn_of_codes(design.responses, dataset)
        if spec.scaled_unasked:
            warn_of_discarded(parsed, dataset, design.used, design.groupings)
        if design.aliased:
            warn(
                "Left out of the model, as each one's column is zero or a linear combination of "
                f"earlier columns and any cuts or baselines: {listing(design.aliased, 20)}."
            )
        return design

    @classmethod
    def _from_recipe(
        cls, spec: Spec, dataset: Dataset, recipe: Recipe, sample: Sample | None
    ) -> "Design":
        structure, causes = restrict(spec, recipe.layout, recipe.unrestricted, recipe.aliased)
        rows = _row_fields(recipe, structure, sample)
        if sample and recipe.outline.crossed:
            check_crossed(rows["problem"], sample.groupings, rows["covariates"])
        check_errors(rows["problem"], rows["groupings"][-1])
        check_groups(recipe.layout, rows["problem"], rows["sources"], spec.by)
        check_truncated(rows["problem"], recipe.layout.responses, rows["groupings"])
        return cls(spec=spec, causes=causes, recipe=recipe, dataset=dataset, **rows)

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self.dataset.to_frame()

    @property
    def index(self) -> pd.Index:
        return self.dataset.index

    @cached_property
    def placed(self) -> Ints:
        reasons = [ZERO_WEIGHT, NO_RESPONSE] if self.spec.wide else [ZERO_WEIGHT]
        others = [self.dropped[reason] for reason in reasons if reason in self.dropped]
        return np.sort(np.concatenate([self.used, *others])) if others else self.used

    @property
    def responses(self) -> tuple[Response, ...]:
        return tuple(self.recipe.layout.responses)

    @property
    def loadings(self) -> tuple[tuple[Loading, ...], ...]:
        return self.recipe.layout.loadings

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(cause.text for cause in self.causes)

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(variable.role for variable in self.recipe.layout.declared)

    @property
    def terms(self) -> dict[str, list[int]]:
        return self.recipe.layout.terms

    @property
    def rising_cuts(self) -> list[list[int]]:
        """Sets of parameters that must increase."""
        return self.recipe.layout.cuts

    @property
    def aliased(self) -> tuple[str, ...]:
        return tuple(self.recipe.aliased)

    @property
    def cautions(self) -> tuple[str, ...]:
        found = find_cautions(self.problem.structure, self.roles, self.recipe.one_trial)
        return (*found, *below_chance(self.problem, self.sources, self.responses))

    @cached_property
    def exog(self) -> pd.DataFrame:
        """The formula's fixed-effect columns on the used rows."""
        columns, factors = self.recipe.layout.fixed_columns, self.recipe.parsed.factors
        products = [column.parts for column in columns]
        matrix = np.empty((0, len(columns)))
        if len(self.used):
            arrays = {
                key: factors[key].evaluate(self.dataset, self.used) for key in factors_of(products)
            }
            matrix = Values(arrays, len(self.used)).matrix(products, EVERY_ROW)
        return pd.DataFrame(matrix, self.index[self.used], [column.name for column in columns])

    def level_coding(self, term: str) -> pd.DataFrame:
        """The fixed-effect columns of one categorical covariate, with a row for each level."""
        found: dict[str, tuple[str, dict[str, Any]]] = {}
        for name, own_term, parts in self.recipe.layout.fixed_columns:
            if len(parts) == 1 and parts[0].coding is not None:
                found.setdefault(own_term, (parts[0].factor, {}))[1][name] = parts[0].coding
        if term not in found:
            raise ValueError(
                f"{term!r} is not a categorical term of the formula. "
                + suggestion(str(term), found, "categorical terms")
            )
        factor, columns = found[term]
        return pd.DataFrame(columns, index=self.recipe.parsed.factors[factor].levels)

    def column(self, values: Any, argument: str = "groups") -> pd.Series:
        """Any column of the user's frame, or an array as long as it, on the rows of `frame`.

        A column that is asked for by name is saved with the model.
        """
        name = values if isinstance(values, str) else getattr(values, "name", None)
        return pd.Series(
            to_pandas(self.dataset.labels(values, argument)), self.index, name=name, copy=True
        )

    def level_of(self, groups: str | None) -> int:
        """The level of a grouping's name; None is the subjects of wide data."""
        levels: dict[str, int] = {}
        for level, names in enumerate(self.recipe.outline.levels):
            for columns in names:
                levels.setdefault(groups_name(columns), level)
        if (groups or "") not in levels:
            raise ValueError(
                f"The model has no level for groups={groups!r}. "
                + suggestion(str(groups), filter(None, levels), "groupings")
            )
        return levels[groups or ""]

    def constrain(self, constraints: Any) -> "Design":
        """This design with further constraints. It shares the arrays."""
        later = self.spec.later_constraints + constraint_list(constraints)
        spec, recipe = replace(self.spec, later_constraints=later), self.recipe
        structure, causes = restrict(spec, recipe.layout, recipe.unrestricted, recipe.aliased)
        problem = replace(self.problem, structure=structure)
        if recipe.outline.crossed and len(self.used):
            check_crossed(problem, self.groupings, self.covariates)
        check_errors(problem, self.groupings[-1])
        return replace(self, spec=spec, problem=problem, causes=causes)

    def respecify(self, **changes: Any) -> "Design":
        """The same data under a spec with these fields changed.

        ``exploratory=3`` gives another number of factors, and ``mass_points={"g": 4}`` of points.
        """
        spec, old = replace(self.spec, **changes), self.recipe.parsed
        parsed = ParsedSpec(spec, self.dataset, old.scope)
        if old.scope.lost:
            parsed.recall(old.memory())
        return self._from_recipe(spec, self.dataset, *Recipe.learn(parsed, self.dataset))

    def for_data(
        self, data: Any = None, *, responses: bool = True, groups: bool = True
    ) -> "Design":
        """This model, with its transforms, columns and Structure, on other rows.

        Parameters
        ----------
        data : DataFrame, optional
            By default the model's own frame. Every row with complete covariates is used: one of
            zero weight or without a response keeps its units. Top-level weights play no part.
        responses : bool
            If False no response or weight is read: every row or subject gets every item, with
            ``y = 0``, and ``trials`` is 1 where its column is absent.
        groups : bool
            If False no grouping is read: each row, subject or choice set is alone in its unit at
            every level.
        """
        dataset = self.dataset if data is None else Dataset.read(data)
        if data is None and not len(dataset):
            raise ValueError("The model's data were removed. Pass the rows to use as data.")
        parsed, outline = self.recipe.parsed, self.recipe.outline
        weights = inner_weights(parsed, outline, dataset) if responses and groups else []
        purpose = Purpose(weights, fitting=False, responses=responses, groups=groups)
        return self._on_own_rows(purpose) if data is None else self.on_rows(dataset, purpose)

    def on_rows(self, dataset: Dataset, purpose: Purpose) -> "Design":
        """This model on the rows of a dataset."""
        return replace(self, dataset=dataset, **self._rows(dataset, purpose))

    def _rows(self, dataset: Dataset, purpose: Purpose) -> dict[str, Any]:
        sample = read_sample(self.recipe.parsed, dataset, purpose, self.recipe.outline)
        return _row_fields(self.recipe, self.problem.structure, sample)

    def _on_own_rows(self, purpose: Purpose) -> "Design":
        """Rows that were not fitted may hold what the model cannot take; they then stay out."""
        unused: Bools = np.ones(len(self.dataset), dtype=bool)
        unused[self.used] = False
        excluded = np.zeros_like(unused)
        while True:
            try:
                return self.on_rows(self.dataset, purpose._replace(excluded=excluded))
            except ValueError as error:
                faulty = unused
                if isinstance(error, UnseenLevel):
                    faulty = np.zeros_like(unused)
                    faulty[error.rows] = error.among
                if not (faulty & unused & ~excluded).any():
                    raise
                excluded |= faulty & unused

    def without_rows(self, clusters: Sequence[str] = ()) -> "Design":
        """The model alone, which `for_data` can still apply to new rows.

        ``clusters`` names further columns whose labels must go.
        """
        parsed = parsed_without_rows(
            self.recipe.parsed, self.dataset, self.used, self.groupings, clusters
        )
        dataset, recipe = self.dataset.without_rows(), replace(self.recipe, parsed=parsed)
        rows = _no_rows(recipe, self.problem.structure)
        rows["nobs"] = self.nobs
        return replace(self, recipe=recipe, dataset=dataset, **rows)

    def to_plain(self) -> dict[str, Any]:
        """The model and its frame as dicts, lists, text, numbers and NumPy arrays."""
        return {
            "spec": self.spec.to_plain(),
            "table": self.dataset.to_plain(),
            "scope": self.recipe.parsed.scope.to_plain(),
            "recipe": self.recipe.to_plain(),
            "nobs": self.nobs,
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Design":
        spec, dataset = Spec(**plain["spec"]), Dataset.from_plain(plain["table"])
        parsed = ParsedSpec(spec, dataset, Scope.from_plain(plain["scope"]))
        recipe, sample = Recipe.from_plain(parsed, plain["recipe"]), None
        if len(dataset):
            sample = read_sample(parsed, dataset, Purpose(parsed.weights), recipe.outline)
        return replace(cls._from_recipe(spec, dataset, recipe, sample), nobs=plain["nobs"])


def _row_fields(recipe: Recipe, structure: Structure, sample: Sample | None) -> dict[str, Any]:
    """The fields of a design that depend on its rows."""
    if sample is None:
        return _no_rows(recipe, structure)
    used, wide = sample.selection.used, recipe.parsed.spec.wide
    covariates = recipe.covariates(sample)
    built = list(SectionBuilder(recipe.layout, sample, wide).build())
    built = sections_by_group(recipe.parsed, structure, sample, built)
    return {
        "problem": Problem(structure, tuple(sample.levels), tuple(one for one, _ in built)),
        "used": used,
        "dropped": sample.selection.dropped,
        "missing_cells": sum(len(used) - len(own.y) for own in sample.observed) if wide else 0,
        "nobs": _count_rows(sample),
        "sources": tuple(source for _, source in built),
        "groupings": tuple(sample.groupings),
        "covariates": covariates,
    }


def _no_rows(recipe: Recipe, structure: Structure) -> dict[str, Any]:
    none = np.arange(0)
    names = [groups for groups, *_ in recipe.outline.levels]
    parents = map(recipe.outline.parents, range(len(names)))
    levels = tuple(Level(0, dict.fromkeys(own, none)) for own in parents)
    covariates = recipe.layout.covariates.items()
    return {
        "problem": Problem(structure, levels, ()),
        "used": none,
        "dropped": {},
        "missing_cells": 0,
        "nobs": 0,
        "sources": (),
        "groupings": tuple(Grouping(groups_name(g) or None, g, pd.Index([]), none) for g in names),
        "covariates": tuple(Covariate(name, level, np.empty(0)) for name, (_, level) in covariates),
    }


def _count_rows(sample: Sample) -> float:
    counts = sample.row_weights.get("frequency")
    for level, grouping in zip(sample.levels, sample.groupings, strict=True):
        if level.frequency is not None:
            counts = multiply_weights(counts, level.frequency[grouping.units])
    total = len(sample.selection.used) if counts is None else float(counts.sum())
    return int(total) if total == int(total) else total


class CovariateUse(NamedTuple):
    """How the formulas use a column."""

    levels: tuple[Any, ...] | None  # if it is taken as categories; the reference comes first
    stepped: bool  # some term makes categories from it, as ``I(x > 3)`` does


def covariate_columns(design: Design) -> dict[str, CovariateUse]:
    inputs: dict[str, CovariateUse] = {}
    for factor in design.recipe.parsed.factors.values():
        for name in factor.expression.columns:
            levels, stepped = inputs.get(name, (None, False))
            if factor.levels is not None and factor.expression.column is None:
                stepped = True
            elif factor.levels is not None and levels is None:
                reference = factor.levels[factor.coding(False).matrix.any(axis=1).argmin()]
                levels = (reference, *(level for level in factor.levels if level != reference))
            inputs[name] = CovariateUse(levels, stepped)
    return inputs


def if_all_incomplete(design: Design, data: Any) -> Design | None:
    """The model with the index of ``data`` and no used rows, if each row lacks a covariate."""
    dataset = Dataset.read(data)
    complete = dataset.complete(covariate_columns(design))
    return None if complete.any() else replace(design.without_rows(), dataset=dataset)
