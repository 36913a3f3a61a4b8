"""Every parameter of a model, and the design column and latent variable that each multiplies."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Arrow, Kind, Mixture, Parameter, Structure, Variable
from lvmodels.data.limits import check_parameters
from lvmodels.data.occasions import OCCASION
from lvmodels.data.parsed import ParsedSpec, groups_name
from lvmodels.data.records import Loading
from lvmodels.data.regressors import INTERCEPT, ITEM, FactorColumn, Product, Regressor, regressors
from lvmodels.data.sample import Outline
from lvmodels.design.aliasing import Absorbed, Screen
from lvmodels.design.latent_variables import (
    Mean,
    declare,
    find_correlations,
    find_means,
    find_paths,
    number_of,
    response_prefixes,
)
from lvmodels.design.observed import Equations
from lvmodels.design.residuals import residual_correlation
from lvmodels.families import Family, family_named, registered
from lvmodels.families.declarations import LinearPredictor, Role
from lvmodels.text import label_text, listing

# The fields of the engine's Terms, with the number of a product for the column.
Entry = tuple[int, int, int, int, float]


class ParameterTable:
    """It holds no data, so the same one serves the fitted rows and any others.

    A predictor's key is its mean's prefix, ``(response, the predictor's name)`` or
    ``(level, "member", k)``.
    """

    def __init__(self, parsed: ParsedSpec, outline: Outline, screen: Screen) -> None:
        self._parsed, self._outline, self._screen = parsed, outline, screen
        self.responses = list(outline.responses)  # their families gain any scale
        self._by_item = parsed.spec.wide or parsed.spec.item is not None
        self._numbers: dict[str, int] = {}
        self._products: dict[Product, int] = {}
        self._entries: dict[Hashable, list[Entry]] = {}
        self.parameters: list[Parameter] = []
        self.terms: dict[str, list[int]] = {}
        self.error_covariances: dict[str, list[int]] = {}  # the parameters whose product each is
        self.cuts: list[list[int]] = []  # sets of parameters that must rise
        self.covariates: dict[str, tuple[Regressor, int]] = {}  # with the level of each
        self.membership: dict[int, tuple[list[Regressor], Ints]] = {}  # by level
        # With several groups: the table of one, and the `group_means` that are 0.
        self.plain: ParameterTable | None = None
        self.origins: list[int] = []

        prefixes = response_prefixes(parsed, outline)
        means = find_means(prefixes)
        self.declared = declare(parsed, outline, means, screen)
        self._equations = Equations(parsed, outline, means, self.declared)
        self.stand_ins = self._equations.stand_ins  # by response: the variable
        self._paths: list[Arrow] = []
        self._regressions: list[Arrow] = []
        self._classes: dict[int, list[int]] = {}  # by level: the indicator variables
        for number, variable in enumerate(self.declared):
            if variable.role == "class":
                self._classes.setdefault(variable.level, []).append(number)

        shifts = self._threshold_columns()
        self._add_fixed_effects(means, shifts)
        self._add_cuts(shifts)
        self.loadings = tuple(map(self._add_loadings, range(len(self.declared))))
        pairs = find_paths(parsed, self.declared)
        self._paths += [self._link("path", Kind.PATH, *pair) for pair in pairs]
        self._add_regressions()
        self.group_means = self._add_group_means()
        sds = list(map(self._add_sd, range(len(self.declared))))
        correlations = [
            Arrow(second, first, self._link("corr", Kind.CORR, first, second).parameter)
            for first, second in find_correlations(parsed, self.declared, pairs, set(self._classes))
        ]
        self._add_dispersions()
        stand_ins = [self.declared[number].name for number in self.stand_ins.values()]
        residual = residual_correlation(parsed, outline, self._add_error_correlation, stand_ins)
        correlations += [
            self._add_stand_in_correlation(pair) for pair in self._equations.correlated
        ]
        self._add_scale()
        self._add_auxiliaries()
        self._add_probabilities()
        variables = [
            Variable(one.name, one.level, sd, self._add_locations(number), one.indicator)
            for number, (one, sd) in enumerate(zip(self.declared, sds, strict=True))
        ]
        self._add_membership()
        self.unrestricted = Structure(
            tuple(self.parameters),
            Restrictions.solve(np.empty((0, len(self.parameters))), np.empty(0)),
            tuple(variables),
            tuple(correlations),
            tuple(self._paths),
            tuple(self._regressions),
            exploratory=self._exploratory(),
            residual=residual,
            truncated=parsed.spec.truncated and parsed.spec.wide,
        )
        self._add_explained_parts()
        self.keys: list[list[Hashable]] = [  # by response, for each predictor
            [*own, *((number, one.name) for one in response.family.predictors[len(own) :])]
            for number, (response, own) in enumerate(zip(self.responses, prefixes, strict=True))
        ]
        self.products = list(self._products)
        self.entries = {key: np.array(own, dtype=float) for key, own in self._entries.items()}
        del self._parsed, self._screen, self._equations

    def mixtures(self, references: list[Floats]) -> tuple[Mixture, ...]:
        levels = zip(self.membership.items(), references, strict=True)
        return tuple(
            Mixture(level, member, reference) for (level, (_, member)), reference in levels
        )

    def _add(self, name: str, kind: Kind, column: Regressor | None = None, **owner: Any) -> int:
        if name in self._numbers:
            raise ValueError(
                f"Two parameters would be named {name!r}. If that is a covariate, write it as "
                f'Q("{name}") in the formula; otherwise rename a column or latent variable.'
            )
        self._numbers[name] = len(self.parameters)
        if column is not None:
            owner |= {"column": column.name, "intercept": not column.parts}
        self.parameters.append(Parameter(name, kind, **owner))
        check_parameters(len(self.parameters), "The model", "Use fewer columns, items or classes.")
        return self._numbers[name]

    def _enter(
        self,
        key: Hashable,
        parameter: int,
        product: Product = (),
        variable: int = -1,
        covariate: int = -1,
        weight: float = 1.0,
    ) -> None:
        column = self._products.setdefault(product, len(self._products))
        self._entries.setdefault(key, []).append((column, parameter, variable, covariate, weight))

    def _link(self, word: str, kind: Kind, first: int, second: int) -> Arrow:
        name = f"{word}[{self.declared[first].name},{self.declared[second].name}]"
        return Arrow(first, second, self._add(name, kind, variables=(first, second)))

    def _columns(self, formula: str) -> list[Regressor]:
        return regressors(formula, self._parsed.factors)

    def _predictors(self, role: Role) -> list[tuple[int, LinearPredictor]]:
        """Each predictor of this role, with its response."""
        return [
            (number, predictor)
            for number, response in enumerate(self.responses)
            for predictor in response.family.predictors
            if predictor.role is role
        ]

    def _of_response(self, number: int) -> dict[str, Any]:
        """The owner of a parameter that one response has to itself."""
        return {"responses": (number,), "item": self.responses[number].label * self._by_item}

    def _of_class(self, variable: int) -> dict[str, Any]:
        """The owner of the coefficients that a class's indicator multiplies; -1 is no class."""
        if variable < 0:
            return {}
        return {"variables": (variable,), "latent_class": self.declared[variable].indicator}

    def _indicator(self, responses: list[int]) -> Product:
        """The column that is 1 on these responses' rows."""
        if self._parsed.spec.item is None:
            return ()
        coding = np.zeros(len(self.responses))
        coding[responses] = 1
        return (FactorColumn(ITEM, str(responses), coding=coding),)

    def _baselines(
        self, groups: list[list[int]], offsets: list[dict[str, float]], responses: int
    ) -> list[Absorbed]:
        """Columns that span a constant for each group, out of so many responses."""
        own = list(zip(map(self._indicator, groups), offsets, strict=True))
        if sum(map(len, groups)) < responses:
            return own
        return [((), {name: move for one in offsets for name, move in one.items()}), *own[1:]]

    def _copies(self) -> list[tuple[str, int]]:
        """The prefix and variable of each copy of the coefficients: one for each latent class."""
        if not self._parsed.spec.classes:
            return [("", -1)]
        (indicators,) = self._classes.values()
        return [(f"{self.declared[number].name}:", number) for number in indicators]

    def _cut_names(self, number: int) -> list[str]:
        response = self.responses[number]
        item = f"{response.label}," if self._by_item else ""
        return [f"cut[{item}{cut}]" for cut in response.cuts]

    def _rising_cuts(self, number: int, suffix: str = "") -> dict[str, float]:
        return {name + suffix: 1.0 for name in self._cut_names(number)}

    def _threshold_columns(self) -> dict[int, list[Regressor]]:
        """For each ordinal response, the covariates that shift its cuts."""
        ordinal = [number for number, one in enumerate(self.responses) if one.family.n_cuts]
        formula = self._parsed.spec.thresholds
        if formula is None:
            return {number: [] for number in ordinal}
        if not ordinal:
            raise ValueError(
                f"thresholds={formula!r} needs an ordinal response. Use family='ordinal', or put "
                "these covariates in the formula."
            )
        columns, shifts = self._columns(formula), {}
        for number in ordinal:
            first, *_ = cuts = self._cut_names(number)
            named = [(f"{first}:{column.name}", column) for column in columns]
            copies = [prefix + cut for prefix, _ in self._copies() for cut in cuts]
            kept = self._screen.keep(
                named, [number], [((), {first: -1.0})], stem=first, copies=copies
            )
            shifts[number] = [column for _, column in kept]
        return shifts

    def _add_fixed_effects(self, means: list[Mean], shifts: dict[int, list[Regressor]]) -> None:
        self.fixed_columns = self._columns(self._parsed.fixed)
        kept, copies = [], [prefix for prefix, _ in self._copies()]
        for mean in means:
            ordinal = [number for number in mean.responses if number in shifts]
            offsets = [self._rising_cuts(number) for number in ordinal]
            in_cuts = self._baselines([[k] for k in ordinal], offsets, len(mean.responses))
            in_cuts += [
                (self._indicator([k]) + column.parts, self._rising_cuts(k, f":{column.name}"))
                for k in ordinal
                for column in shifts[k]
            ]
            named = self._equations.named_columns(mean, self.fixed_columns)
            kept.append(
                self._screen.keep(named, mean.responses, in_cuts, within_sets=True, copies=copies)
            )
        for prefix, variable in self._copies():
            for mean, own in zip(means, kept, strict=True):
                owner: dict[str, Any] = {"responses": mean.responses, "item": mean.prefix}
                owner |= self._of_class(variable)
                for name, column in own:
                    printed = Kind.FIXED if name == mean.name(column.name) else Kind.PATH
                    if (target := self.stand_ins.get(mean.responses[0])) is not None:
                        parameter = self._regress(name, target, column, printed=printed, **owner)
                    else:
                        parameter = self._add(
                            prefix + name, Kind.FIXED, column, printed=printed, **owner
                        )
                        self._enter(mean.prefix, parameter, column.parts, variable)
                    if printed is Kind.FIXED:
                        self.terms.setdefault(column.term, []).append(parameter)
        present = {column.name: column for own in kept for _, column in own}
        written = [column for column in self.fixed_columns if present.pop(column.name, None)]
        self.fixed_columns = [*written, *present.values()]

    def _add_cuts(self, shifts: dict[int, list[Regressor]]) -> None:
        for number, columns in shifts.items():
            names, family = self._cut_names(number), self.responses[number].family
            keys = [(number, cut.name) for cut in family.predictors[family.cuts]]
            for prefix, variable in self._copies():
                owner = self._of_response(number) | self._of_class(variable)
                cuts = [self._add(prefix + name, Kind.CUT, **owner) for name in names]
                self.cuts += [cuts] if family.cumulative and not columns else []
                for key, cut in zip(keys, cuts, strict=True):
                    self._enter(key, cut, variable=variable)
                for column in columns:
                    for key, name in zip(keys, names, strict=True):
                        shift = self._add(
                            f"{prefix}{name}:{column.name}", Kind.CUT, column, **owner
                        )
                        self._enter(key, shift, column.parts, variable)

    def _add_loadings(self, number: int) -> tuple[Loading, ...]:
        variable, loadings = self.declared[number], []
        for label, means, column, path in variable.effects:
            responses = tuple(dict.fromkeys(k for mean in means for k in mean.responses))
            name = f"path[{label},{variable.name}]" if path else f"loading[{variable.name},{label}]"
            owner: dict[str, Any] = {
                "responses": responses,
                "item": means[0].prefix if len(means) == 1 else "",
                "printed": Kind.PATH if path else Kind.LOADING,
            }
            parameter, target = -1, self.stand_ins.get(responses[0], number)
            if target != number:
                parameter = self._add(name, Kind.PATH, variables=(target, number), **owner)
                self._paths.append(Arrow(target, number, parameter))
            elif variable.role == "factor" or path:
                written = None if path else column  # a path on the constant would be a mean
                parameter = self._add(name, Kind.LOADING, written, variables=(number,), **owner)
            for mean in means if target == number else ():
                self._enter(mean.key, parameter, column.parts, number)
            alone = len(means) == 1 and len(responses) == 1
            loadings.append(Loading(label, parameter, responses[0] if alone else -1, path))
        return tuple(loadings)

    def _add_sd(self, number: int) -> int:
        variable = self.declared[number]
        if variable.level in self._classes:
            return -1
        if variable.role != "observed":
            return self._add(f"sd[{variable.name}]", Kind.SD, variables=(number,))
        owner = self._of_response(variable.effects[0].means[0].responses[0])
        owner |= {"variables": (number,), "printed": Kind.DISPERSION}
        return self._add(f"sigma[{variable.name}]", Kind.SD, **owner)

    def _add_stand_in_correlation(self, pair: list[str]) -> Arrow:
        first, second = sorted(number_of(name, self.declared, "residual") for name in pair)
        owner = {"variables": (first, second), "printed": Kind.ERROR_CORR}
        name = f"corr[{pair[0]},{pair[1]}]"
        return Arrow(second, first, self._add_error_correlation(name, Kind.CORR, pair, **owner))

    def _add_regressions(self) -> None:
        for equation in self._parsed.equations:
            if equation.target in self._parsed.spec.observed:
                continue  # its covariates are among the item's fixed effects
            target = number_of(equation.target, self.declared, "structural")
            columns = self._columns(equation.covariates)
            # An intercept that the user did not write sets the contrasts, and is then left out.
            implied = not equation.has_mean and any(not column.parts for column in columns)
            named = [(f"path[{equation.target},{column.name}]", column) for column in columns]
            for name, column in self._screen.keep(named, absorbed=[((), {})] if implied else []):
                self._regress(name, target, column)

    def _add_group_means(self) -> list[int]:
        """Groups that share their intercepts differ in the means of their factors."""
        names = {
            number: f"path[{one.name},{INTERCEPT.name}]"
            for number, one in enumerate(self.declared)
            if one.role == "factor" and one.effects and "intercepts" in self._parsed.spec.equal
        }
        added = [(name, number) for number, name in names.items() if name not in self._numbers]
        return [self._regress(name, number, INTERCEPT) for name, number in added]

    def _regress(self, name: str, target: int, column: Regressor, **owner: Any) -> int:
        level = self.declared[target].level
        level = min(level, self.covariates.get(column.name, (column, level))[1])
        self.covariates[column.name] = (column, level)
        parameter = self._add(name, Kind.PATH, column, variables=(target,), **owner)
        self._regressions.append(Arrow(target, list(self.covariates).index(column.name), parameter))
        return parameter

    def _add_explained_parts(self) -> None:
        """A column for each loading's column times each covariate that reaches its variable."""
        structure = self.unrestricted
        columns = [column for column, _ in self.covariates.values()]
        for number, variable in enumerate(self.declared if columns else []):
            reach = structure.reach[number]
            sources = sorted({link.source for link in structure.regressions if reach[link.target]})
            for effect, loading in zip(variable.effects, self.loadings[number], strict=True):
                if self.stand_ins.get(loading.response, number) != number:
                    continue  # it reaches the item through the stand-in
                for source in sources:
                    product = effect.regressor.parts + columns[source].parts
                    for mean in effect.means:
                        self._enter(mean.key, loading.parameter, product, number, source)

    def _own_name(self, number: int, predictor: LinearPredictor) -> str:
        return predictor.name + (f"[{self.responses[number].label}]" if self._by_item else "")

    def _dispersions(self, number: int, predictor: LinearPredictor) -> dict[str, Product]:
        """The names of a response's dispersions, and the column that is 1 on the rows of each."""
        spec, term, schedule = self._parsed.spec, self._parsed.residual, self._outline.schedule
        if spec.known_variance is not None:
            return {}
        if not (term and schedule and term.own_sigmas) or term.occasion == spec.item:
            return {self._own_name(number, predictor): ()}
        if self._by_item:
            raise ValueError(
                f"With item={spec.item!r} each item has its own sigma, so {term.occasion!r} cannot "
                f"have them too. Use ar1, cs, toep or exp, or 'us({spec.item} | {term.groups})'."
            )
        labels, places = list(map(label_text, schedule.levels)), np.arange(len(schedule.levels))
        return {
            f"{predictor.name}[{labels[place]}]": (
                FactorColumn(OCCASION, labels[place], coding=1.0 * (places == place)),
            )
            for place in schedule.used
        }

    def _add_dispersions(self) -> None:
        for number, predictor in self._predictors(Role.DISPERSION):
            for name, product in self._dispersions(number, predictor).items():
                owner = self._of_response(number)
                if product:
                    owner["item"] = product[0].suffix
                if number in self.stand_ins:
                    name, owner["printed"] = f"error[{owner['item']}]", Kind.ABSENT
                parameter = self._add(name, Kind.DISPERSION, **owner)
                self._enter((number, predictor.name), parameter, product)

    def _add_error_correlation(self, name: str, kind: Kind, pair: list[str], **owner: Any) -> int:
        sigmas = [self._numbers.get(f"sigma[{label}]", -1) for label in pair]
        if pair and min(sigmas) >= 0:
            self.error_covariances[",".join(pair)] = [*sigmas, len(self.parameters)]
        return self._add(name, kind, **owner)

    def _add_auxiliaries(self) -> None:
        spec = self._parsed.spec
        for number, predictor in self._predictors(Role.AUXILIARY):
            formula = self._parsed.fixed if predictor.formula else "1"
            if predictor.formula in spec.wrappers:
                source = spec.source(self.responses[number].label, predictor)
                formula, _ = self._parsed.auxiliary[predictor.name, source]
            owner = self._of_response(number) | {"predictor": predictor.name}
            stem = f"{predictor.name}[{owner['item']}{',' * self._by_item}"
            named = [(f"{stem}{column.name}]", column) for column in self._columns(formula)]
            for name, column in self._screen.keep(named, [number]):
                parameter = self._add(name, Kind.FIXED, column, **owner)
                self._enter(
                    (number, predictor.name), parameter, column.parts, weight=predictor.weight
                )

    def _add_probabilities(self) -> None:
        for number, predictor in self._predictors(Role.PROBABILITY):
            name, owner = self._own_name(number, predictor), self._of_response(number)
            self._enter((number, predictor.name), self._add(name, Kind.PROBABILITY, **owner))

    def _add_scale(self) -> None:
        formula = self._parsed.spec.scale
        if formula is None:
            return
        found = enumerate(
            None if one.family.name in self._parsed.spec.unscaled else _scale_predictor(one.family)
            for one in self.responses
        )
        scaled = {number: predictor for number, predictor in found if predictor}
        if not scaled:
            able = [name for name in registered() if _scale_predictor(family_named(name))]
            raise ValueError(
                f"scale={formula!r} needs a response of family {listing(able)}, not "
                f"{self.responses[0].family.name!r}. Leave it out."
            )
        # A constant is already there: in a response's dispersion, or as the scale of 1.
        unit_scale = [number for number, one in scaled.items() if one.role is Role.SCALE]
        baselines = [[number] for number in scaled if number not in unit_scale]
        sigmas = [self._dispersions(number, scaled[number]) for (number,) in baselines]
        offsets = [dict.fromkeys(own, -1.0) for own in sigmas]
        if unit_scale:
            baselines.append(unit_scale)
            offsets.append({})
        absorbed = self._baselines(baselines, offsets, len(scaled))
        absorbed += [
            (parts, {name: -1.0}) for own in sigmas for name, parts in own.items() if parts
        ]
        named = [(f"scale[{column.name}]", column) for column in self._columns(formula)]
        kept = self._screen.keep(named, list(scaled), absorbed)
        for number in unit_scale if kept else []:
            response = self.responses[number]
            self.responses[number] = replace(response, family=response.family.with_scale())
        for name, column in kept:
            parameter = self._add(name, Kind.SCALE, column, responses=tuple(scaled))
            for number, predictor in scaled.items():
                self._enter(
                    (number, predictor.name), parameter, column.parts, weight=predictor.weight
                )

    def _add_locations(self, number: int) -> tuple[int, ...]:
        variable = self.declared[number]
        classes = [] if variable.role == "class" else self._classes.get(variable.level, [])
        names = [f"location[{variable.name},{k + 1}]" for k in range(len(classes))]
        return tuple(
            self._add(name, Kind.LOCATION, variables=(number,), latent_class=k)
            for k, name in enumerate(names)
        )

    def _add_membership(self) -> None:
        for level, indicators in self._classes.items():
            groups = self._outline.levels[level][0]
            which = f"{groups_name(groups)}," if groups and len(self._classes) > 1 else ""
            columns = self._columns(self._parsed.membership.get(groups, "1"))
            stem = f"member[{which}2]"
            named = [(f"{stem}:{column.name}", column) for column in columns]
            copies = [f"member[{which}{k + 1}]" for k in range(1, len(indicators))]
            columns = [column for _, column in self._screen.keep(named, stem=stem, copies=copies)]
            member = np.zeros((len(indicators) - 1, len(columns)), dtype=int)
            for k, place in np.ndindex(member.shape):
                column, owner = columns[place], self._of_class(indicators[k + 1])
                parameter = self._add(f"{copies[k]}:{column.name}", Kind.MEMBER, column, **owner)
                member[k, place] = parameter
                self._enter((level, "member", 0), parameter, column.parts, indicators[k + 1])
                self._enter((level, "member", k + 1), parameter, column.parts)
            self.membership[level] = (columns, member)

    def _exploratory(self) -> Ints | None:
        count = self._parsed.spec.exploratory
        if count < 2:
            return None
        return np.array([[one.parameter for one in own] for own in self.loadings[:count]]).T


def _scale_predictor(family: Family) -> LinearPredictor | None:
    spreads = [one for one in family.with_scale().predictors if one.role is not Role.AUXILIARY]
    return next((one for one in spreads if one.formula == "scale"), None)
