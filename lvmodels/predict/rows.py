"""Predictions and residuals for the rows of a frame."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lvmodels.api.results_core import ResultsCore
from lvmodels.arrays import Floats, Ints
from lvmodels.data.dataset import as_frame
from lvmodels.data.records import Response
from lvmodels.design.covariates import covariate_columns, if_all_incomplete
from lvmodels.design.design import Design
from lvmodels.families import Binomial, Poisson
from lvmodels.predict.conditioning import Conditioning, Given
from lvmodels.predict.latent_part import GivenPart, LatentPart
from lvmodels.predict.pieces import Target
from lvmodels.predict.population import Population
from lvmodels.predict.readouts import Linear, Readout, Residual, readout
from lvmodels.spec.options import check_choice
from lvmodels.text import label_text

_CATEGORICAL = ("binomial", "ordinal", "multinomial", "choice")


class Output(NamedTuple):
    """One section's part of the table."""

    section: int
    response: Response
    readout: Readout
    rows: Ints  # (observations,), or (outputs, observations) for the alternatives of choice sets
    columns: list[int]  # for each output

    def rows_of(self, output: int) -> Ints:
        return self.rows if self.rows.ndim == 1 else self.rows[output]


class Layout:
    """The columns depend on the model alone, so that any rows give the same ones."""

    def __init__(self, design: Design, which: str) -> None:
        check_choice("which", which, "mean", "linear", "prob")
        self.design, self.which = design, which
        keys = [self._keys(response) for response in design.responses]
        if not any(keys):
            raise ValueError(
                f"which='prob' needs a categorical response, but {design.responses[0].label!r} is "
                f"{design.responses[0].family}. Use which='mean'."
            )
        self.keys = list(dict.fromkeys(key for own in keys for key in own))
        places = {key: place for place, key in enumerate(self.keys)}
        #: For each response, its columns.
        self.columns = [[places[key] for key in own] for own in keys]
        self.single = not design.spec.wide and self.keys == [which]
        self.outputs = []
        for number, source in enumerate(design.sources):
            if source.response >= 0 and (columns := self.columns[source.response]):
                response = design.responses[source.response]
                scores = category_scores(response) if response.family == "ordinal" else None
                own = readout(design.problem.sections[number].family, which, scores)
                columns = columns * own.outputs if response.family == "choice" else columns
                self.outputs.append(Output(number, response, own, source.rows.T, columns))

    def _keys(self, response: Response) -> list[Hashable]:
        wide, categories = self.design.spec.wide, response.categories or (0, 1)
        # Gaps turn whole numbers into floats.
        categories = tuple(
            int(c) if isinstance(c, float) and c.is_integer() else c for c in categories
        )
        if self.which == "prob" and response.family not in _CATEGORICAL:
            return []
        if self.which == "prob" and response.family != "choice":
            return [(response.label, one) if wide else one for one in categories]
        if response.family == "multinomial":
            categories = categories[1:] if self.which == "linear" else categories
            return [f"{response.label}[{label_text(one)}]" if wide else one for one in categories]
        return [response.label if wide else self.which]

    def fill(self, found: Iterable[Floats]) -> Floats:
        """(columns, rows) from each output's (outputs, observations); NaN where there is none."""
        table = np.full((len(self.keys), len(self.design.index)), np.nan)
        for output, values in zip(self.outputs, found, strict=True):
            for number, (column, own) in enumerate(zip(output.columns, values, strict=True)):
                table[column, output.rows_of(number)] = own
        return table

    def labelled(self, table: Floats) -> Any:
        if self.single:
            return pd.Series(table[0], self.design.index, copy=False)
        return pd.DataFrame(table.T, self.design.index, self.labels, copy=False)

    @property
    def labels(self) -> pd.Index:
        if self.design.spec.wide and self.which == "prob":
            return pd.MultiIndex.from_tuples(self.keys, names=["item", "category"])  # type: ignore[arg-type]
        return pd.Index(self.keys)


def category_scores(response: Response) -> Floats:
    """An ordinal response's own values if they are numbers, and otherwise 0, 1, 2 and so on."""
    if all(isinstance(category, int | float) for category in response.categories):
        return np.array(response.categories, dtype=float)
    return np.arange(len(response.categories), dtype=float)


_RESIDUALS = ("response", "pearson", "deviance", "anscombe")
# Below these sizes, posterior averages are held to an absolute error.
_MEAN_FLOOR, _RESIDUAL_FLOOR = 0.02, 1.0


def is_posterior(latent: Any) -> bool:
    return isinstance(latent, str) and latent == "posterior"


def rows_to_predict(results: ResultsCore, exog: Any, groups: bool) -> Design:
    """The model on ``exog``, or on every row of its own frame."""
    if exog is None:
        design = results._fitted_design()
        if len(design.used) == len(design.index) and not design.missing_cells:
            return design
    try:
        return results._design_for(exog, responses=False, groups=groups)
    except ValueError:
        if exog is None or (unusable := if_all_incomplete(results._design, exog)) is None:
            raise
        return unusable


class PriorRows:
    """Rows whose latent variables are averaged over the prior, at zero or at given values.

    ``design`` holds the rows, if they are at hand.
    """

    def __init__(
        self, results: ResultsCore, exog: Any, which: str, latent: Any, design: Design | None = None
    ) -> None:
        values, known = results._fit.values, None
        if isinstance(latent, str) and latent in ("marginal", "zero"):
            if latent == "zero" and results._design.spec.classes:
                raise ValueError(
                    "latent='zero' has no meaning for latent classes. Use 'marginal' or "
                    "'posterior', or give each class[k] the value 0 or 1 in a DataFrame."
                )
            design = design or rows_to_predict(results, exog, groups=False)
            part = LatentPart(design.problem, values, random=latent == "marginal")
        else:
            given, model = Given(latent, results._design), results._design
            alone = exog is None and design is None and not covariate_columns(model)
            if alone and given.stands_alone(model.index, model):
                exog = pd.DataFrame(index=given.index)
            by_unit = given.by_unit(model.index if exog is None else as_frame(exog).index, model)
            design = design or rows_to_predict(results, exog, groups=by_unit)
            part = GivenPart(design.problem, values, given.variables)
            known = given.known(design, by_unit)
        self.layout, self.part = Layout(design, which), part
        self.populations = [
            Population(part, output.section, None if known is None else known[output.rows_of(0)])
            for output in self.layout.outputs
        ]

    def __iter__(self) -> Any:
        return zip(self.layout.outputs, self.populations, strict=True)

    def means(self) -> list[Floats]:
        return [_prior_mean(output, population) for output, population in self]


def _prior_mean(output: Output, population: Population) -> Floats:
    blocks = population.map(output.readout, False, lambda _, value, __: value)
    return population.by_observation(np.hstack(list(blocks)))


def posterior_means(
    results: ResultsCore, exog: Any, which: str, given: Any
) -> tuple[Layout, list[Floats]]:
    rows = rows_to_predict(results, exog, groups=True)
    observed, same_frame = _observed(results, exog, given) if rows.sources else (None, False)
    return Layout(rows, which), averaged_means(results, rows, observed, same_frame, which)


def averaged_means(
    results: ResultsCore, rows: Design, observed: Design | None, same_frame: bool, which: str
) -> list[Floats]:
    """Posterior means, and the prior's for clusters that have no response."""
    prior = PriorRows(results, None, which, "marginal", rows)
    if observed is None:
        return prior.means()
    targets = [
        Target(
            population.section,
            partial(_read_out, output.readout),
            output.readout.outputs,
            _MEAN_FLOOR,
            linear=isinstance(output.readout, Linear),
            canonical_mean=which == "mean" and population.section.family in (Binomial(), Poisson()),
        )
        for output, population in prior
    ]
    conditioning = Conditioning(rows, observed, same_frame)
    found = conditioning.averages(results._fit.values, targets)
    for means, (output, population) in zip(found, prior, strict=True):
        if (new := ~conditioning.informed[population.section.unit]).any():
            means[:, new] = _prior_mean(output, population)[:, new]
    return found


def _read_out(readout: Readout, eta: Sequence[Floats], y: Floats, trials: Floats | None) -> Floats:
    return readout.at(eta)


def _observed(results: ResultsCore, exog: Any, given: Any) -> tuple[Design | None, bool]:
    """The responses to condition on, and whether they are those of the rows to predict."""
    model = results._design
    if given is None and exog is not None and model.spec.wide:
        frame, items = as_frame(exog), [response.column for response in model.responses]
        present = set(map(str, frame.columns))
        if None in items or present.intersection(items):
            absent = {item: np.nan for item in items if item is not None and item not in present}
            return results._design_for(frame.assign(**absent)), True
        if not model.groupings[0].columns:
            return None, False
    if given is not None:
        return results._design_for(given), given is exog
    if not len(model.index):
        raise ValueError(
            "latent='posterior' needs the clusters' responses, and the model's data were removed. "
            "Pass rows that hold them as given=, or use latent='marginal'."
        )
    return model, exog is None


def residuals(
    results: ResultsCore, kind: str, latent: Any, means: list[Floats] | None
) -> tuple[Layout, list[Floats]]:
    """For the fitted observations. ``means`` are their posterior means, if ``latent`` asks."""
    check_choice("kind", kind, *_RESIDUALS)
    design = results._fitted_design()
    prior = PriorRows(results, None, "mean", latent if means is None else "marginal", design)
    raw = [
        _observed_values(output, population) - mean
        for (output, population), mean in zip(prior, means or prior.means(), strict=True)
    ]
    if kind == "response":
        return prior.layout, raw
    if kind == "anscombe" and any(each.family == "ordinal" for each in design.responses):
        raise ValueError("An ordinal response has no Anscombe residual. Use kind='pearson'.")
    functions = [Residual(population.section.family, kind) for _, population in prior]
    if means is None:
        found = [_at_point(prior, *pair) for pair in zip(prior.populations, functions, strict=True)]
    else:
        gaussian = not design.spec.classes and all(r.family == "gaussian" for r in design.responses)
        targets = [
            Target(
                population.section,
                function,
                output.readout.outputs,
                _RESIDUAL_FLOOR,
                linear=gaussian,
                reads_response=True,
            )
            for (output, population), function in zip(prior, functions, strict=True)
        ]
        found = Conditioning(design, design, True).averages(results._fit.values, targets)
    for output, own, difference in zip(prior.layout.outputs, found, raw, strict=True):
        if kind == "deviance" and output.response.family == "ordinal":
            own *= np.sign(difference)
    return prior.layout, found


def _at_point(prior: PriorRows, population: Population, residual: Residual) -> Floats:
    eta = population.predictors(slice(None), prior.part.matrices)
    if prior.part.random and eta[:, 1 + prior.part.known :].any():
        raise ValueError(
            f"kind={residual.kind!r} needs latent='posterior', latent='zero' or a value for every "
            "latent variable. Other choices of latent have only kind='response'."
        )
    section = population.section
    return residual(list(population.by_observation(eta[:, 0])), section.y, section.trials)


def _observed_values(output: Output, population: Population) -> Floats:
    """(outputs, observations): the responses on the scale of their predicted means."""
    section, family = population.section, output.response.family
    if family in ("multinomial", "choice"):
        return 1.0 * (np.arange(output.readout.outputs)[:, None] == section.y)
    if family == "ordinal":
        return category_scores(output.response)[section.y.astype(int)][None]
    with np.errstate(invalid="ignore"):
        return (section.y if section.trials is None else section.y / section.trials)[None]
