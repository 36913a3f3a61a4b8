"""Several groups: a copy of the model's parameters for each, apart from those that they share."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Ints
from lvmodels.core.residual import ResidualCorrelation
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Arrow, Groups, Kind, Parameter, Structure
from lvmodels.data.limits import check_parameters
from lvmodels.data.parsed import ParsedSpec
from lvmodels.data.regressors import factor_codes
from lvmodels.design.parameters import ParameterTable
from lvmodels.spec.spec import Spec
from lvmodels.text import label_text, suggestion

# The word in ``equal`` that shares each kind. Any other kind goes with the intercepts.
_WORDS = {
    Kind.LOADING: "loadings",
    Kind.DISPERSION: "residuals",
    Kind.SCALE: "residuals",
    Kind.SD: "variances",
    Kind.CORR: "correlations",
    Kind.ERROR_CORR: "correlations",
    Kind.PATH: "paths",
}


def with_groups(parsed: ParsedSpec, plain: ParameterTable) -> ParameterTable:
    """The table of all groups' parameters: the shared ones, and then each group's own.

    Its ``entries`` stay those of one group, whose sections are then renumbered for each.
    """
    if parsed.by is None:
        return plain
    _check_model(parsed)
    labels = tuple(map(label_text, parsed.factors[parsed.by].levels or ()))
    if len(labels) < 2:
        raise ValueError(
            f"by={parsed.spec.by!r} has the one value {labels[0]!r} in the rows used, so there "
            "are no groups to compare. Leave it out."
        )
    sharing = _sharing(parsed.spec, plain, labels)
    shared, count = sharing.any(axis=0), len(plain.declared)
    check_parameters(
        int(shared.sum() + (~sharing).sum()),
        f"The {len(labels):,} groups of {parsed.spec.by!r}",
        "Share more with equal=, or for many groups use lv.Latent(name, groups=...).",
    )
    numbers = np.tile(np.cumsum(shared) - 1, (len(labels), 1))
    numbers[~sharing] = shared.sum() + np.arange((~sharing).sum())

    def named(number: int, group: int, suffix: str) -> Parameter:
        one = plain.parameters[number]
        variables = tuple(group * count + variable for variable in one.variables)
        return replace(one, name=one.name + suffix, variables=variables)

    def each(own: list[int]) -> list[int]:
        return np.unique(numbers[:, own]).tolist()

    table, first = copy(plain), sharing.argmax(axis=0).tolist()
    table.plain = plain
    table.parameters = [named(k, first[k], "") for k in np.flatnonzero(shared).tolist()]
    table.parameters += [named(k, g, f"@{labels[g]}") for g, k in np.argwhere(~sharing).tolist()]
    table.terms = {term: each(own) for term, own in plain.terms.items()}
    table.cuts = [
        own for cuts in plain.cuts for own in np.unique(numbers[:, cuts], axis=0).tolist()
    ]
    table.loadings = tuple(
        tuple(one._replace(parameter=int(row[one.parameter])) for one in own)
        for row in np.pad(numbers, ((0, 0), (0, 1)), constant_values=-1)
        for own in plain.loadings
    )
    table.declared = []
    for label, leaders in zip(labels, _leaders(plain, numbers), strict=True):
        for one, leader in zip(plain.declared, leaders.tolist(), strict=True):
            if leader != len(table.declared):
                one = replace(one, identify=None, scale_of=leader)
            table.declared.append(replace(one, name=f"{one.name}@{label}"))
    table.origins = list(_origins(plain, numbers))
    table.unrestricted = _structure(table, Groups(labels, numbers, plain.unrestricted))
    return table


def _check_model(parsed: ParsedSpec) -> None:
    spec = parsed.spec
    if spec.exploratory > 1:
        raise ValueError(
            f"by={spec.by!r} cannot compare {spec.exploratory} exploratory factors, which would be "
            "rotated apart in each group. Name the factors and their items with factors={...}."
        )
    codes = [code for formula in parsed.formulas() for code in factor_codes(formula)]
    if any(spec.by in parsed.factors[code].expression.columns for code in codes):
        raise ValueError(
            f"{spec.by!r} gives the groups, so it is constant within each and cannot also be a "
            "covariate. Leave it out of the formulas; free= lets a shared coefficient differ."
        )
    if parsed.mass_points:
        raise ValueError(
            f"by={spec.by!r} needs normal factors, so it takes no mass points. Leave out by, and "
            "let the groups differ in their classes with membership=."
        )


def item_parameters(table: ParameterTable, response: int) -> list[int]:
    """One item's own parameters in a table for one group, with its unique factor's SD."""
    structure = table.unrestricted
    own = [k for k, one in enumerate(table.parameters) if one.responses == (response,) and one.item]
    return own + [
        variable.sd
        for variable, declared, loadings in zip(
            structure.variables, table.declared, table.loadings, strict=True
        )
        if declared.role == "unique" and [one.response for one in loadings] == [response]
    ]


def word_for(table: ParameterTable, one: Parameter) -> str | None:
    """What ``equal`` must list for the groups to share a parameter."""
    kind = one.printed_kind
    if kind is Kind.ABSENT or (kind is Kind.PATH and one.intercept):  # a factor's mean
        return None
    if kind is Kind.SD and table.declared[one.variables[0]].role != "factor":
        return "residuals"
    return _WORDS.get(kind, "intercepts")


def _sharing(spec: Spec, table: ParameterTable, labels: tuple[str, ...]) -> Bools:
    """(groups, parameters): where a group has the shared parameter and not one of its own."""
    wanted = np.array([word_for(table, one) in spec.equal for one in table.parameters])
    sharing = np.tile(wanted, (len(labels), 1))
    known = {name: [number] for name, number in table.unrestricted.aliases.items()}
    for number, response in enumerate(table.responses):
        known.setdefault(response.label, item_parameters(table, number))
    for given in spec.free:
        ends = [g for g, label in enumerate(labels) if given.endswith(f"@{label}")]
        groups = [] if given in known else sorted(ends, key=lambda g: len(labels[g]))[-1:]
        name = given.removesuffix(f"@{labels[groups[0]]}") if groups else given
        name = name if name in known else name.replace(", ", ",")
        if name not in known:
            stem, _, label = name.rpartition("@")
            advice = (label, labels, "groups") if stem in known else (name, known, "parameters")
            raise ValueError(
                f"free names {given!r}, which is no parameter or item. {suggestion(*advice)}"
            )
        sharing[np.ix_(groups or range(len(labels)), known[name])] = False
    return sharing & (sharing.sum(axis=0) > 1)


def _leaders(table: ParameterTable, numbers: Ints) -> Ints:
    """(groups, variables): the earliest variable whose scale each takes through shared loadings.

    A factor of factors has paths for loadings.
    """
    count = len(table.declared)
    leaders = np.arange(len(numbers) * count).reshape(len(numbers), count)
    for variable, loadings in enumerate(table.loadings):
        own = [one.parameter for one in loadings if one.parameter >= 0 and not one.path]
        if table.declared[variable].role != "factor":
            continue
        own = own or [one.parameter for one in table.unrestricted.paths if one.source == variable]
        for group in range(1, len(numbers)):
            if (linked := (numbers[:group, own] == numbers[group, own]).any(axis=1)).any():
                leaders[group, variable] = leaders[linked.argmax(), variable]
    return leaders


def _origins(table: ParameterTable, numbers: Ints) -> Iterator[int]:
    """The factor means that must be 0: the first group's, and any that no intercept shows."""
    parameters, structure = table.parameters, table.unrestricted
    if not table.group_means:
        return
    constants: list[list[int]] = []
    for number in range(len(table.responses)):
        own = item_parameters(table, number)
        effects = [k for term in table.terms.values() for k in term if k in own]
        cuts = [k for k in own if parameters[k].kind is Kind.CUT and not parameters[k].column]
        constants.append(cuts or [k for k in effects if parameters[k].intercept] or effects)
    # Generic loadings, whose rank is that of their pattern.
    pattern = np.zeros((len(table.responses), len(structure.variables)))
    for number in np.flatnonzero(structure.printed_as(Kind.LOADING)).tolist():
        pattern[parameters[number].responses, parameters[number].variables[-1]] = 1
    pattern *= np.random.default_rng(0).uniform(1, 2, pattern.shape)
    for group, row in enumerate(numbers):
        earlier = (numbers[:group] == row).any(axis=0)
        shown, free = pattern[[earlier[own].any() for own in constants]], list[int]()
        for mean in table.group_means:
            trial = [*free, parameters[mean].variables[0]]
            if len(shown) and np.linalg.matrix_rank(shown[:, trial]) == len(trial):
                free = trial
            else:
                yield int(row[mean])


def _structure(table: ParameterTable, groups: Groups) -> Structure:
    plain, rows, count = groups.plain, groups.numbers.tolist(), len(groups.plain.variables)

    def arrows(links: tuple[Arrow, ...], step: int) -> tuple[Arrow, ...]:
        return tuple(
            Arrow(target + group * count, source + group * step, row[parameter])
            for group, row in enumerate(rows)
            for target, source, parameter in links
        )

    variables = [one._replace(sd=row[one.sd]) for row in rows for one in plain.variables]
    named = zip(variables, table.declared, strict=True)
    return replace(
        plain,
        parameters=tuple(table.parameters),
        restrictions=Restrictions.solve(np.empty((0, len(table.parameters))), np.empty(0)),
        variables=tuple(one._replace(name=declared.name) for one, declared in named),
        correlations=arrows(plain.correlations, count),
        paths=arrows(plain.paths, count),
        regressions=arrows(plain.regressions, 0),
        residual=plain.residual and _residual(plain.residual, groups.numbers),
        groups=groups,
    )


def _residual(plain: ResidualCorrelation, numbers: Ints) -> ResidualCorrelation:
    """An occasion for each item in each group."""
    assert plain.table is not None
    parameters, size = np.unique(numbers[:, plain.parameters]), plain.occasions
    table = np.full((len(numbers), size, len(numbers), size), -1)
    for group, own in enumerate(parameters.searchsorted(numbers[:, plain.parameters])):
        table[group, :, group] = np.append(own, -1)[plain.table]
    return replace(plain, parameters=parameters, table=table.reshape(len(numbers) * size, -1))
