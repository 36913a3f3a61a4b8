"""The head of a summary: what was fitted, to which data, and how well it went."""

from collections import defaultdict

import numpy as np

from lvmodels.design.design import Design
from lvmodels.design.records import Response
from lvmodels.engine.fit import SAME_MAXIMUM, Fit
from lvmodels.engine.weights import unit_frequencies
from lvmodels.results.core import integration_error
from lvmodels.results.text.labels import listed
from lvmodels.spec.spec import for_item
from lvmodels.spec.text import label_text

_VARIANCES = {
    "gaussian": ", residual SD sigma",
    "negbin": ", variance mean + alpha * mean^2",
    "gamma": ", variance mean^2 / shape",
}


def data_facts(design: Design) -> dict[str, str]:
    spec = design.spec
    alike = defaultdict(list)
    for response in design.responses:
        alike[_distribution(design, response)].append(response.label)
    facts = {
        "Response" if len(design.responses) == 1 else "Responses": ". ".join(
            f"{listed(labels)}: {distribution}" for distribution, labels in alike.items()
        )
    }
    if spec.item:
        facts = {"Response": f"{spec.responses[0]}, by {spec.item}. {facts.popitem()[1]}"}
    for title, columns in (("Offset", spec.offset), ("Exposure", spec.exposure)):
        if columns:
            facts[title] = listed(list(dict.fromkeys(columns.values())))
    facts["Rows"] = _rows(design)
    facts |= _units(design)
    kinds = {"Frequency weights": spec.freq_weights, "Sampling weights": spec.sampling_weights}
    for title, weights in kinds.items():
        if weights:
            facts[title] = ", ".join(
                f"{column} for each {level or 'row'}" for level, column in weights.items()
            )
    if spec.weight_scaling:
        facts["Weight scaling"] = spec.weight_scaling
    return facts


def fit_facts(fit: Fit) -> dict[str, str]:
    rule = fit.integration
    facts = {"Integration": rule.rule}
    if rule.dimensions:
        facts["Integration"] = f"{_counted(rule.dimensions, 'dimension')} by {rule.rule}"
        facts["Integration error"] = integration_error(fit)
    steps = _counted(fit.iterations, "iteration")
    facts["Converged"] = f"yes, in {steps}" if fit.converged else f"NO, stopped after {steps}"
    if fit.start_loglikes:
        facts["Starts"] = (
            f"{times_found(fit)} of {len(fit.start_loglikes)} reached the best maximum"
        )
    return facts


def times_found(fit: Fit) -> int:
    """How many of several starts reached the best maximum."""
    best = max(fit.start_loglikes, default=0.0)
    return sum(bool(reached > best - SAME_MAXIMUM) for reached in fit.start_loglikes)


def _distribution(design: Design, response: Response) -> str:
    text = f"{response.family}, {response.link} link"
    trials, event = for_item(design.spec.trials, response.label), label_text(response.event)
    if response.family == "ordinal":
        return f"{text}, categories {listed(response.categories, ' < ')}"
    if response.family == "multinomial":
        return f"{text}, categories {listed(response.categories)}; the first is the base"
    if response.family == "choice":
        return f"{text}, {event} marks the choice in each {design.spec.choice_set}"
    if response.family != "binomial":
        return text + _VARIANCES.get(response.family, "")
    if response.failures:
        return f"{text}, events against the failures in {response.failures}"
    if trials not in (None, 1):
        return f"{text}, events out of {trials if isinstance(trials, str) else int(trials)}"
    return f"{text}, the event is {event}"


def _rows(design: Design) -> str:
    dropped = {reason: len(rows) for reason, rows in design.dropped.items() if len(rows)}
    text = f"{len(design.used):,} used"
    if design.nobs != len(design.used):
        text += f" ({design.nobs:,.10g} with their frequencies)"
    text += f", {sum(dropped.values()):,} dropped"
    if dropped:
        causes = [f"{count:,} {reason}" for reason, count in dropped.items()]
        text += f" ({', '.join(causes if len(causes) > 1 else dropped)})"
    if design.missing_cells:
        text += f"; {_counted(design.missing_cells, 'response')} missing in the rows used"
    return text


def _units(design: Design) -> dict[str, str]:
    facts, copies = {}, np.ones(1)  # how many units each one stands for
    for level, grouping in zip(design.problem.levels, design.groupings, strict=True):
        copies = unit_frequencies(level) * (1 if level.parent is None else copies[level.parent])
        if grouping.name is not None:
            sizes = np.bincount(grouping.units)
            least, most = int(sizes.min()), int(sizes.max())
            rows = _counted(most, "row") if least == most else f"{least:,} to {most:,} rows"
            facts[f"Units of {grouping.name}"] = f"{copies.sum():,.10g}, with {rows} each"
    return facts


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
