"""A spec with its formulas parsed and its names bound to columns."""

import re
from copy import copy
from typing import Any, NamedTuple

from lvmodels.data.dataset import Dataset
from lvmodels.data.expression import Expression
from lvmodels.data.formula_factors import FormulaFactor
from lvmodels.data.regressors import factor_codes
from lvmodels.data.scope import Scope
from lvmodels.families import Role
from lvmodels.spec.formula import grouping_columns, parse_structural, separate_bars
from lvmodels.spec.residual import parse_residual
from lvmodels.spec.spec import Spec
from lvmodels.text import quote, suggestion

# The columns that label a level's units. Empty: the subjects of wide data, or rows of long data.
Groups = tuple[str, ...]


class Weight(NamedTuple):
    argument: str  # "freq_weights" or "sampling_weights"
    groups: Groups
    column: str


class SharedGroups(NamedTuple):
    """A grouping with multiple membership, which is named after its first latent variable."""

    name: str
    columns: tuple[str, ...]
    shares: tuple[str, ...]  # empty if they are equal

    @property
    def length(self) -> str:
        """The key, among a sample's values, of the root of each row's squared shares."""
        return f"<shares {self.name}>"


def groups_name(groups: Groups) -> str:
    return ":".join(groups)


class ParsedSpec:
    """Everything that the formulas say, before any row is read."""

    def __init__(self, spec: Spec, dataset: Dataset, scope: Scope) -> None:
        self.spec, self.scope = spec, scope
        self.fixed, self.bars = separate_bars(spec.predictors)
        if self.bars and spec.wide:
            raise ValueError(
                f"Wide data take no lme4-style terms, as in {spec.predictors!r}. For clusters of "
                "subjects, use latent=[lv.Latent(name, groups=column)]."
            )
        #: The fixed part and the random terms of each auxiliary predictor, by name and formula.
        self.auxiliary = {key: separate_bars(key[1]) for key in spec.sources(Role.AUXILIARY)}
        self._all_bars = self.bars + [bar for _, own in self.auxiliary.values() for bar in own]

        def groups(text: str | None) -> Groups:
            return grouping_columns(text, dataset) if text else ()

        def groups_of(latent: dict[str, Any]) -> Groups:
            if not isinstance(latent["groups"], list):
                return groups(latent["groups"])
            own = SharedGroups(latent["name"], tuple(latent["groups"]), tuple(latent["shares"]))
            own = next((one for one in self.shared.values() if one[1:] == own[1:]), own)
            self.shared[own.name,] = own
            return (own.name,)

        self.shared: dict[Groups, SharedGroups] = {}
        self.latent = [{**latent, "groups": groups_of(latent)} for latent in spec.latent]
        single = [groups(one["groups"]) for one in spec.latent if isinstance(one["groups"], str)]
        for (name,) in self.shared.keys() & {*single, *(bar.groups for bar in self._all_bars)}:
            raise ValueError(f"Latent {name!r} has the name of another grouping. Rename it.")
        self.choice_set = groups(spec.choice_set)
        self.residual = parse_residual(spec.residual) if isinstance(spec.residual, str) else None
        self.subjects = groups(self.residual and self.residual.groups)  # whose errors correlate
        self.weights = [
            Weight(argument, groups(key), column)
            for argument in ("freq_weights", "sampling_weights")
            for key, column in getattr(spec, argument).items()
        ]
        declared = [bar.groups for bar in self._all_bars]
        declared += [latent["groups"] for latent in self.latent]
        self.latent_groups: list[Groups] = [key for key in dict.fromkeys(declared) if key]
        self.mass_points = {groups(key): count for key, count in spec.mass_points.items()}
        if spec.classes:
            self.mass_points[()] = spec.classes
        self.membership = {groups(key): formula for key, formula in spec.membership.items()}
        self._check_discrete_levels()
        self.equations = parse_structural(spec.structural, self._is_latent, spec.observed)
        for name in (name for name in spec.outcomes if name not in dataset):
            known = [one["name"] for one in self.latent] + self.exploratory_names
            raise ValueError(
                f"structural names {name!r}, which is not a latent variable or a column. "
                + suggestion(name, known, "latent variables")
            )

        self.responses = [Expression(code, dataset, scope) for code in spec.responses]
        codes = [code for formula in self.formulas() for code in factor_codes(formula)]
        #: The factor whose levels are the groups.
        self.by = None if spec.by is None else f"C({quote(spec.by)})"
        if spec.by is not None and spec.by not in dataset:
            raise dataset.absent(spec.by)
        codes += [self.by] if self.by else []
        self.factors = {code: FormulaFactor(code, dataset, scope) for code in dict.fromkeys(codes)}

    def formulas(self) -> list[str]:
        formulas = [self.fixed, self.spec.scale, self.spec.thresholds, *self.membership.values()]
        formulas += [fixed for fixed, _ in self.auxiliary.values()]
        formulas += [bar.effects for bar in self._all_bars]
        formulas += [equation.covariates for equation in self.equations]
        if not self.spec.wide:
            formulas += [latent["loadings"] for latent in self.latent]
        return [formula for formula in formulas if formula]

    @property
    def exploratory_names(self) -> list[str]:
        return [f"F{number + 1}" for number in range(self.spec.exploratory)]

    def _is_latent(self, name: str) -> bool:
        if name in self.exploratory_names or any(name == one["name"] for one in self.latent):
            return True
        starts = (re.escape(groups_name(bar.groups)) for bar in self.bars)
        if any(name.startswith(f"{own}:") for own, _ in self.auxiliary):
            return True
        return any(re.match(rf"(.*\]:)?{start}:", name) for start in starts)

    def _check_discrete_levels(self) -> None:
        known = [groups_name(groups) for groups in self.latent_groups]
        for groups in self.mass_points:
            if groups not in self.latent_groups and (groups or not self.spec.wide):
                raise ValueError(
                    f"mass_points names {groups_name(groups)!r}, which has no latent variable. "
                    + suggestion(groups_name(groups), known, "groupings with latent variables")
                )
        for groups in self.membership:
            if groups not in self.mass_points:
                raise ValueError(
                    f"membership needs a discrete level, but {groups_name(groups) or 'subjects'!r} "
                    "has no mass_points. Give it a number of points."
                )

    @property
    def covariate_columns(self) -> list[str]:
        return [name for factor in self.factors.values() for name in factor.expression.columns]

    def memory(self) -> dict[str, Any]:
        return {
            "factors": {code: factor.memory() for code, factor in self.factors.items()},
            "responses": [response.memory() for response in self.responses],
        }

    def recall(self, memory: dict[str, Any]) -> None:
        for code, factor in self.factors.items():
            factor.recall(memory["factors"][code])
        for response, kept in zip(self.responses, memory["responses"], strict=True):
            response.recall(kept)

    @property
    def expressions(self) -> list[Expression]:
        return [*self.responses, *(factor.expression for factor in self.factors.values())]

    def without_rows(self, empty: Dataset, scope: Scope, barred: set[str]) -> "ParsedSpec":
        """``barred`` holds the code of expressions that must forget what they learnt."""
        bare = copy(self)
        bare.scope = scope
        bare.factors = {
            code: factor.without_rows(empty, scope, factor.expression.code in barred)
            for code, factor in self.factors.items()
        }
        bare.responses = [r.without_rows(empty, scope, r.code in barred) for r in self.responses]
        return bare
