"""Items that ``structural`` names: observed outcomes and mediators.

An outcome's equation only adds terms to its predictor, so it may be of any family. An item that
explains something gets a *stand-in*: a latent variable that takes over its intercept, loadings and
error, and that the item equals exactly. A missing mediator is then integrated out like any other
latent variable, and simulations and predictions pass through it.
"""

from lvmodels.data.parsed import ParsedSpec
from lvmodels.data.regressors import Regressor, regressors
from lvmodels.data.sample import Outline
from lvmodels.design.latent_variables import Declared, Effect, Mean, number_of
from lvmodels.spec.spec import for_item
from lvmodels.text import quote


class Equations:
    """The items' equations. It adds the stand-ins, and the paths to items, to ``variables``."""

    def __init__(
        self, parsed: ParsedSpec, outline: Outline, means: list[Mean], variables: list[Declared]
    ) -> None:
        spec, self._parsed = parsed.spec, parsed
        self._labels = [response.label for response in outline.responses]
        self._of_item = {one.target: one for one in parsed.equations if one.target in spec.observed}
        exact = {name for one in parsed.equations for name in one.sources if name in spec.observed}
        # An error can correlate with a stand-in's only as another stand-in's.
        pairs = spec.residual if isinstance(spec.residual, list) else []
        while joined := {name for pair in pairs if exact & {*pair} for name in pair} - exact:
            exact |= joined
        #: The pairs of stand-ins whose errors correlate.
        self.correlated = [pair for pair in pairs if pair[0] in exact]
        #: The variable that stands in for each of some responses.
        self.stand_ins: dict[int, int] = {}
        for mean in (mean for mean in means if self._labels[mean.responses[0]] in exact):
            _check_stand_in(parsed, outline, mean.responses[0], variables)
            self.stand_ins[mean.responses[0]] = len(variables)
            effects = [Effect(mean.prefix, (mean,))]
            variables.append(Declared(mean.prefix, len(outline.levels) - 1, "observed", effects))
        for mean in means:
            equation = self._of_item.get(self._labels[mean.responses[0]])
            for name in equation.sources if equation else ():
                source = variables[number_of(name, variables, "structural")]
                _check_path(parsed, source, mean)
                if mean.responses[0] not in self.stand_ins:
                    source.effects = [*source.effects, Effect(mean.prefix, (mean,), path=True)]

    def named_columns(self, mean: Mean, fixed: list[Regressor]) -> list[tuple[str, Regressor]]:
        """A mean's columns, from the formula and any equation, with their parameters' names."""
        named = {column.name: (mean.name(column.name), column) for column in fixed}
        if equation := self._of_item.get(self._labels[mean.responses[0]]):
            for column in regressors(equation.covariates, self._parsed.factors):
                if column.parts:
                    named[column.name] = (f"path[{mean.prefix},{column.name}]", column)
                elif equation.has_mean:
                    named = {column.name: (mean.name(column.name), column)} | named
        return list(named.values())


def _check_stand_in(
    parsed: ParsedSpec, outline: Outline, number: int, variables: list[Declared]
) -> None:
    spec, response = parsed.spec, outline.responses[number]
    shared = [one.means for variable in variables for one in variable.effects if one.means[1:]]
    faults = {
        f"is {response.family.name}, not Gaussian": not response.family.normal,
        "has an offset": for_item(spec.offset, response.label) is not None,
        "has a scale": spec.scale,
        "shares an effect with all items": shared,
        "is in a model with crossed groups": outline.crossed,
        "is in a model with mass points for subjects": () in parsed.mass_points,
    }
    for fault in filter(faults.get, faults):
        raise ValueError(
            f"The item {response.label!r} {fault}, so it cannot be a mediator in structural, nor "
            "have an error that correlates with a mediator's. To take its values as given, like a "
            f"covariate's, write I({quote(response.label)})."
        )


def _check_path(parsed: ParsedSpec, source: Declared, mean: Mean) -> None:
    if source.role == "factor" and any(mean in effect.means for effect in source.effects):
        raise ValueError(
            f"structural regresses {mean.prefix!r} on {source.name!r}, on which it already loads. "
            "Leave out the path or the loading."
        )
    if any(one["name"] == source.name and one["groups"] in parsed.shared for one in parsed.latent):
        raise ValueError(
            f"structural cannot regress {mean.prefix!r} on {source.name!r}, which has multiple "
            "membership. List the item among its loadings instead."
        )
