"""Finding the effects that are far from zero, and those that can take up their origin."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
from scipy.linalg import lapack

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.linear_algebra import qr_triangle
from lvmodels.core.origins import Multiplier, Recentred, Shift
from lvmodels.core.problem import Predictor, Problem, Section, Terms, is_membership
from lvmodels.core.roles import Roles, allows_negation
from lvmodels.core.structure import Kind, Structure, arrow_table
from lvmodels.core.transforms import TINY

# An effect is far if earlier ones leave under this share of its length, which costs the Hessian two
# digits. Under the second share, what they leave is rounding.
_FAR, _ROUNDING = 0.1, 4e-15
# Random coefficients that cannot be centred are refused under these shares: in paths, whose
# coordinates are then far from linear, and otherwise. Under the last they are simply dependent.
_TOO_FAR_IN_PATHS, _TOO_FAR, _DEPENDENT = 5e-3, 1e-5, 1e-13
# A loading's column lies among the fixed effects if they leave under this share of it.
_SPANNED = 1e-10


def recentre(problem: Problem) -> Recentred:
    """The problem itself, unless some effect is far from the origin and others can take that up."""
    if not any(_has_far_column(problem.structure, section) for section in problem.sections):
        return Recentred(problem)
    return _Recentring(problem).result()


def centring_advice(column: str | None) -> str:
    name = repr(column) if column else "the covariate"
    return f"Centre {name}: subtract a typical value from it, such as its mean."


def _shares_columns(section: Section) -> bool:
    return sum(predictor.design.shape[1] for predictor in section.predictors) > section.n_columns


def _has_far_column(structure: Structure, section: Section) -> bool:
    """A quick test, which may raise a false alarm."""
    if _shares_columns(section):
        design = np.vstack([predictor.design for predictor in section.predictors])
        differences = _designs(section)[0][1]
        lengths = np.einsum("ij,ij->j", design, design)
        return _has_small_pivot(differences.T @ differences, lengths)
    terms, with_cuts = section.terms, bool(section.family.n_cuts)
    used = np.zeros(section.n_columns, dtype=bool)
    used[terms.column] = True
    if with_cuts and section.predictors[0].design.shape[1]:
        is_loading = np.append(structure.of_kind(Kind.LOADING), False)[terms.parameter]
        # A factor's mean adds a constant, which is no distant covariate.
        links = structure.plain.regressions
        means = [one.source for one in links if structure.plain.parameters[one[2]].intercept]
        explained = (terms.covariate >= 0) & (terms.covariate != (means or [-1])[0])
        used[:] = np.bincount(terms.column, ~is_loading | explained, len(used))
    for number, predictor in enumerate(section.predictors):
        design, own = predictor.design, used[predictor.columns]
        if with_cuts and not number and own.any():
            cut = section.predictors[section.family.cuts][0].design
            design, own = np.hstack([cut, design]), np.append(np.ones(cut.shape[1], bool), own)
        elif number == section.family.scale:
            design, own = np.hstack([np.ones((len(design), 1)), design]), np.append(True, own)
        if np.count_nonzero(own) > 1:
            gram = section.grams[number] if design is predictor.design else design.T @ design
            gram = gram[own][:, own]
            if _has_small_pivot(gram, gram.diagonal()):
                return True
    return False


def _has_small_pivot(gram: Floats, squares: Floats) -> bool:
    triangle, failed = lapack.dpotrf(gram + np.diag(squares == 0))
    return bool(failed or (triangle.diagonal() ** 2 < _FAR**2 * squares).any())


def _designs(section: Section) -> list[tuple[slice, Floats]]:
    """Each predictor's columns and design; for a choice, the differences that alone matter.

    The location's design ends with the columns of any cuts, and a scale's with a constant.
    """
    first, *others = section.predictors
    if _shares_columns(section):
        return [(first.columns, np.vstack([one.design - first.design for one in others]))]
    cuts = section.predictors[section.family.cuts][:1] if section.family.n_cuts else ()
    location = np.hstack([first.design, *(cut.design for cut in cuts)]) if cuts else first.design
    designs = [(first.columns, location), *((one.columns, one.design) for one in others)]
    if (scale := section.family.scale) is not None:
        columns, design = designs[scale]
        designs[scale] = columns, np.hstack([design, np.ones((len(design), 1))])
    return designs


Place = tuple[int, int]  # a section, and one of its `_designs`


@dataclass(eq=False)
class _EffectColumn:
    """A column in each of some places."""

    takers: tuple[int, ...] = ()  # the parameters, or the variable, that can add a multiple of it
    columns: dict[Place, Floats] = field(default_factory=dict)
    short: dict[Place, Floats] = field(default_factory=dict)  # few rows with the same products
    changed: bool = False
    largest: float = 0.0  # the length that its rounding is a share of, once it has changed

    @property
    def length(self) -> float:
        return float(np.linalg.norm(_stack([self])))

    def subtract(self, other: "_EffectColumn", amount: float) -> None:
        self.changed, self.largest = True, max(self.largest, self.length)
        for place in other.columns:
            self.columns[place] = self.columns[place] - amount * other.columns[place]
            self.short[place] = self.short[place] - amount * other.short[place]


class _Recentring:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.structure = problem, problem.structure
        self.effects: dict[Multiplier, _EffectColumn] = defaultdict(_EffectColumn)
        # By variable: all cuts falling together, as an effect on the location.
        self.falling: dict[int, dict[tuple[int, ...], _EffectColumn]] = defaultdict(dict)
        self.designs = [_designs(section) for section in problem.sections]
        self.unit_scale = _EffectColumn()  # the constant that the scales lack
        self.shifts: list[Shift] = []
        self.linked = {variable for link in self.structure.paths for variable in link[:2]}
        self.mixing = np.eye(len(self.structure.variables))
        self.free: Bools = np.count_nonzero(self.structure.restrictions.matrix, axis=0) == 0
        for mixture in self.structure.mixtures:  # all classes keep one reference row
            self.free[mixture.member] = self.free[mixture.member].all(axis=0)
        for number, section in enumerate(problem.sections):
            for part, (columns, design) in enumerate(self.designs[number]):
                self._read(section, (number, part), columns, design)
        # Cuts cannot fall together in one group alone if it shares some of them with another.
        for variable, own in self.falling.items():
            uses = Counter(cut for cuts in own for cut in set(cuts))
            self.falling[variable] = {k: own[k] for k in own if max(map(uses.__getitem__, k)) == 1}

    def result(self) -> Recentred:
        is_loading = self.structure.of_kind(Kind.LOADING)
        groups: dict[int, list[Multiplier]] = defaultdict(list)
        for source in sorted(self.effects):
            if source.covariate < 0 <= source.parameter and not is_loading[source.parameter]:
                groups[source.variable].append(source)
                self.effects[source].takers = (source.parameter,) * int(self.free[source.parameter])
        # Explained parts go first, while the fixed effects are still as the user wrote them.
        fixed = [*self.falling[-1].values(), *(self.effects[one] for one in groups[-1])]
        for source in [one for one in self.effects if one.covariate >= 0]:
            self._centre_explained(source, fixed)
        self._centre_unit_scale(groups[-1])
        # What a covariate explains of a random coefficient is one more fixed effect.
        for variable, covariate, parameter in self.structure.regressions:
            source = Multiplier(-1, variable, covariate)
            if source in self.effects and variable not in self.linked:
                groups[-1].append(source)
                self.effects[source].takers = (parameter,) * int(self.free[parameter])
        for variable, sources in groups.items():
            for shift in self._sweep(sources, [*self.falling[variable].values()]):
                # Membership's log-odds enter again, alike, times each class's indicator.
                if variable < 0 or not self.structure.of_kind(Kind.MEMBER)[shift.source.parameter]:
                    self.shifts.append(shift)
        # A prior on a correlation is smooth only at the printed origin, which is kept if possible.
        links = arrow_table(self.structure.correlations)
        under_prior = set(links[:2, self.structure.has_prior[links[2]]].flat)
        for block in self._random_blocks():
            far = _TOO_FAR_IN_PATHS if under_prior & {one.variable for one in block} else _FAR
            for source, takers, amounts, _ in self._sweep(block, [], far):
                self._record_random(source.variable, takers, amounts)
        self._check_random()
        sections = tuple(map(self._rewritten, range(len(self.designs))))
        mixing = self.mixing if np.count_nonzero(self.mixing) > len(self.mixing) else None
        found = Recentred(replace(self.problem, sections=sections), tuple(self.shifts), mixing)
        return replace(found, problem=replace(found.problem, structure=self._structure(found)))

    def _read(self, section: Section, place: Place, columns: slice, design: Floats) -> None:
        short, terms = qr_triangle(design), section.terms
        restrictions = self.structure.restrictions.matrix

        def add(effect: _EffectColumn, column: int, weight: float) -> None:
            for own, matrix in (effect.columns, design), (effect.short, short):
                new = matrix[:, column] if weight == 1 else weight * matrix[:, column]
                own[place] = own[place] + new if place in own else new

        for term in np.flatnonzero((terms.column >= columns.start) & (terms.column < columns.stop)):
            source = Multiplier(*(int(entry[term]) for entry in terms[1:4]))
            add(self.effects[source], terms.column[term] - columns.start, terms.weight[term])
        if place[1] == section.family.scale:
            add(self.unit_scale, -1, 1)
            return
        for extra in range(design.shape[1] - (columns.stop - columns.start)):
            cuts = section.predictors[section.family.cuts]
            own = np.isin(terms.column, [cut.start + extra for cut in cuts])
            for variable in np.unique(terms.variable[own]).tolist():
                takers = terms.parameter[own & (terms.variable == variable)]
                if len(takers) == len(cuts) and not restrictions[:, takers].sum(axis=1).any():
                    key = tuple(takers.tolist())
                    effect = self.falling[variable].setdefault(key, _EffectColumn(key))
                    add(effect, columns.stop + extra, -1)

    def _sweep(
        self, sources: list[Multiplier], earlier: list[_EffectColumn], far: float = _FAR
    ) -> list[Shift]:
        """Gram-Schmidt in order, on those effects that need it."""
        effects, shifts = earlier + [self.effects[source] for source in sources], []
        if not sources:
            return []
        for number in np.flatnonzero(_shares_left(effects) < far):
            if number < len(earlier):
                continue
            effect = effects[number]
            others, amounts, share = _regress(effect, effects[:number])
            rounding = _ROUNDING * max(effect.largest / (effect.length + TINY), 1)
            if rounding < share < _FAR and others:
                for other, amount in zip(others, amounts, strict=True):
                    effect.subtract(other, amount)
                shifts.append(_shift(sources[number - len(earlier)], others, amounts))
        return shifts

    def _centre_explained(self, source: Multiplier, fixed: list[_EffectColumn]) -> None:
        """Take a structural covariate's mean out of its product with a loading's column."""
        effect, loading = self.effects[source], self.effects.get(source._replace(covariate=-1))
        if loading is None or loading.columns.keys() != effect.columns.keys():
            return
        if mean := _far_mean(effect, loading):
            others, amounts, share = _regress(loading, fixed, _SPANNED)
            if share < _SPANNED:
                effect.subtract(loading, mean)
                self.shifts.append(_shift(source, others, mean * amounts))

    def _centre_unit_scale(self, sources: list[Multiplier]) -> None:
        """Dividing by ``exp(mean * coefficient)`` is taken up by all that makes the location."""
        constant, structure = self.unit_scale, self.structure
        responses = [one for one in self.problem.sections if not is_membership(one)]
        if len(constant.columns) < len(responses) or any(
            predictor.offset is not None for one in responses for predictor in one.predictors
        ):
            return
        takers = structure.of_kind(Kind.FIXED, Kind.CUT, Kind.SD, Kind.LOCATION)
        takers[arrow_table(structure.regressions)[2]] = True
        if not allows_negation(structure.restrictions, takers):
            takers = structure.of_kind(Kind.FIXED, Kind.CUT, Kind.LOADING)
            if not (
                allows_negation(structure.restrictions, takers)
                and Roles(self.problem).only_loaded.all()
            ):
                return
        for source in sources:
            effect = self.effects[source]
            if effect.columns.keys() == constant.columns.keys() and (
                mean := _far_mean(effect, constant)
            ):
                effect.subtract(constant, mean)
                own = np.flatnonzero(takers)
                self.shifts.append(Shift(source, own, np.full(len(own), -mean), logs=True))

    def _random_blocks(self) -> list[list[Multiplier]]:
        """Random coefficients with a free joint distribution and no part in any path."""
        structure, variables = self.structure, self.structure.variables
        direct = np.eye(len(variables), dtype=bool)
        first, second, parameters = arrow_table(structure.correlations)
        direct[first, second] = direct[second, first] = self.free[parameters]
        blocks = defaultdict(list)
        for number, variable in enumerate(variables):
            source, block = Multiplier(-1, number, -1), structure.correlated[number]
            own = list(variable.locations) or [variable.sd]
            if (
                source in self.effects
                and number not in self.linked
                and direct[block][:, block].all()
            ):
                self.effects[source].takers = (number,) * int(self.free[own].all())
                blocks[variable.level, -1 if variable.locations else block.argmax()].append(source)
        return list(blocks.values())

    def _check_random(self) -> None:
        """Refuse what is still far. Such a model is another at each origin, or all but singular."""
        levels = defaultdict(list)
        for number, variable in enumerate(self.structure.variables):
            if variable.sd >= 0 and Multiplier(-1, number, -1) in self.effects:
                levels[variable.level].append(number)
        for numbers in levels.values():
            shares = _shares_left([self.effects[Multiplier(-1, one, -1)] for one in numbers])
            least = _TOO_FAR_IN_PATHS if self.linked.intersection(numbers) else _TOO_FAR
            for place in np.flatnonzero((shares > _DEPENDENT) & (shares < least)):
                variable = self.structure.variables[numbers[place]]
                raise ValueError(
                    f"The column of {variable.name} is too far from zero to be told from those of "
                    "the other random coefficients, given their paths or fixed correlations. "
                    + centring_advice(self.structure.parameters[variable.sd].column)
                )

    def _record_random(self, number: int, takers: Ints, amounts: Floats) -> None:
        variables = self.structure.variables
        if variables[number].sd >= 0:
            self.mixing[:, number] -= self.mixing[:, takers] @ amounts
        for point, location in enumerate(variables[number].locations):
            own = np.array([variables[taker].locations[point] for taker in takers])
            self.shifts.append(Shift(Multiplier(location, -1, -1), own, amounts))

    def _structure(self, found: Recentred) -> Structure:
        """The reference rows of class membership move with its covariates."""
        mixtures = []
        for mixture in self.structure.mixtures:
            for member in mixture.member[:1]:
                units = np.eye(len(self.free))[member]
                mixture = replace(
                    mixture, reference=found.printed(units)[:, member] @ mixture.reference
                )
            mixtures.append(mixture)
        priors = self.structure.priors and self.structure.priors.behind(found)
        return replace(
            self.structure, mixtures=tuple(mixtures), correlation_root=None, priors=priors
        )

    def _rewritten(self, number: int) -> Section:
        """The section with a column for each changed effect, and without those that it leaves."""
        section = self.problem.sections[number]
        rows, designs, start = list(zip(*section.terms, strict=True)), [], 0
        terms: list[tuple[int, int, int, int, float]] = []
        for part, (columns, design) in enumerate(self.designs[number]):
            distinct: dict[bytes, tuple[int, Floats]] = {}
            done = set()
            for column, *key, weight in rows:
                source = Multiplier(*key)
                if not columns.start <= column < columns.stop or source in done:
                    continue
                entries = design[:, column - columns.start]
                if self.effects[source].changed:
                    entries, weight = self.effects[source].columns[number, part], 1.0
                    done.add(source)
                place, _ = distinct.setdefault(entries.tobytes(), (len(distinct), entries))
                terms.append((start + place, *source, weight))
            kept = [entries for _, entries in distinct.values()]
            designs.append(np.reshape(kept, (len(kept), len(design))).T)
            start += len(kept)
        starts = list(accumulate((design.shape[1] for design in designs), initial=0))
        if _shares_columns(section):
            others = np.split(designs[0], len(section.predictors) - 1)
            designs, starts = [np.zeros_like(others[0]), *others], [0] * len(section.predictors)
        offsets = [predictor.offset for predictor in section.predictors]
        table = np.reshape(terms, (-1, 5)).T
        column, parameter, variable, covariate = table[:4].astype(int)
        return replace(
            section,
            predictors=tuple(map(Predictor, starts, designs, offsets)),
            terms=Terms(column, parameter, variable, covariate, table[4].copy()),
        )


def _stack(effects: list[_EffectColumn]) -> Floats:
    """(rows, effects), with the products that the effects have over all their places."""
    heights = {place: len(short) for effect in effects for place, short in effect.short.items()}
    starts = dict(zip(heights, accumulate(heights.values(), initial=0), strict=False))
    stacked = np.zeros((sum(heights.values()), len(effects)))
    for column, effect in zip(stacked.T, effects, strict=True):
        for place, short in effect.short.items():
            column[starts[place] : starts[place] + len(short)] = short
    return stacked


def _shares_left(effects: list[_EffectColumn]) -> Floats:
    """The share of each one's length that those before it leave; 1 for a column of zeros."""
    stacked = np.vstack([_stack(effects), np.zeros((len(effects),) * 2)])
    left = np.abs(qr_triangle(stacked).diagonal())
    return (left + TINY) / (np.linalg.norm(stacked, axis=0) + TINY)


def _far_mean(effect: _EffectColumn, base: _EffectColumn) -> float:
    """The multiple of ``base`` that makes up nearly all of the effect; 0 if none does."""
    product, column = _stack([effect, base]).T
    mean = float(product @ column / (column @ column + TINY))
    return mean * bool(np.linalg.norm(product - mean * column) < _FAR * np.linalg.norm(product))


def _regress(
    effect: _EffectColumn, among: list[_EffectColumn], least: float = 0.0
) -> tuple[list[_EffectColumn], Floats, float]:
    """The effects that can take up a part of this one, how much, and the share that they leave.

    A part under that share, or under ``least``, is not worth taking.
    """
    others = [one for one in among if one.takers and one.short.keys() <= effect.short.keys()]
    stacked = _stack([effect, *others])
    lengths = np.linalg.norm(stacked, axis=0) + TINY
    target, columns = stacked[:, 0] / lengths[0], stacked[:, 1:] / lengths[1:]
    parts = np.linalg.lstsq(columns, target, rcond=_ROUNDING)[0]
    share = float(np.linalg.norm(target - columns @ parts))
    kept = np.flatnonzero(np.abs(parts) > max(share, least))
    parts = np.linalg.lstsq(columns[:, kept], target, rcond=_ROUNDING)[0]
    return [others[k] for k in kept], parts * lengths[0] / lengths[1:][kept], share


def _shift(source: Multiplier, others: list[_EffectColumn], amounts: Floats) -> Shift:
    takers = np.array([taker for other in others for taker in other.takers], dtype=int)
    return Shift(source, takers, amounts.repeat([len(other.takers) for other in others]))
