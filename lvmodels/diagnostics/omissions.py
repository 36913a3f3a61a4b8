"""What a factor model omits, with the scores and the expected information at the fit.

Gaussian items of one level have them in closed form (`normal_scores`). Any other model is widened
by its omissions, at zero. Its expected information is the variance of a cluster's score: over every
pattern if those are few, and otherwise over clusters simulated from the fit.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from lvmodels.arrays import Floats, Ints
from lvmodels.core.clusters import copy_clusters
from lvmodels.core.groups import split
from lvmodels.core.problem import Problem
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.simulation import Simulator
from lvmodels.core.structure import Kind
from lvmodels.core.weights import unit_weights
from lvmodels.design.design import Design
from lvmodels.diagnostics.design_effects import views_with_clusters
from lvmodels.diagnostics.goodness import why_no_patterns
from lvmodels.diagnostics.normal_scores import NormalScores
from lvmodels.diagnostics.patterns import Patterns
from lvmodels.estimate.likelihood import Likelihood
from lvmodels.inference.estimate import Estimate
from lvmodels.integrate.choice import scores_by_simpler_rule

# Simulated clusters: enough to know an index to a few percent, and several for each parameter.
_DRAWS, _DRAWS_A_PARAMETER = 4000, 10
# The first rule's error in a total score stays near a twentieth of its SD up to so many subjects.
_MANY_SUBJECTS = 10_000


class Evidence(NamedTuple):
    """Of one group. Its columns are its parameters, and then what is ``omitted``."""

    omitted: list[tuple[str, Kind]]
    score: Floats
    information: Floats  # (parameters, columns)
    diagonal: Floats  # (columns,): the information of each alone
    by_cluster: Callable[[Ints], Floats]  # (clusters, chosen columns): scores without weights
    draws: float = np.inf  # the simulated clusters that gave the information


def evidence_by_group(estimate: Estimate) -> list[Evidence]:
    design, views = estimate.fitted_design(), [view for view, _ in views_with_clusters(estimate)]
    spec = design.spec
    if not spec.wide or not ("factor" in design.roles or spec.observed):
        raise ValueError(
            "Modification indices need a factor or path model of wide data, with a row for each "
            "subject. Fit the larger model and use compare_lr_test."
        )
    loadings, pairs = _omitted_loadings(views[0].design), _omitted_pairs(design)
    gaussian = all(response.family.normal for response in design.responses)
    if gaussian and len(design.groupings) == 1 and not (spec.scale or spec.mass_points):
        return [_exactly(view, loadings, pairs) for view in views]
    wider = _widened(design, views[0].design, loadings, pairs)
    problems = [part.problem for part in split(wider)] if spec.by else [wider]
    return [_by_averaging(*pair) for pair in zip(views, problems, strict=True)]


def _omitted_loadings(design: Design) -> list[tuple[int, int]]:
    """(factor, response): none for an observed outcome, or a mediator behind the factor."""
    layout, named = design.recipe.layout, {one["name"] for one in design.spec.latent}
    found = []
    for factor, variable in enumerate(layout.declared):
        if variable.role == "factor" and variable.name in named:
            present = {mean.responses[0] for one in variable.effects for mean in one.means}
            for response, stand_in in layout.stand_ins.items():
                joined = any(link[:2] == (stand_in, factor) for link in layout.unrestricted.paths)
                if joined or layout.unrestricted.reach[factor, stand_in]:
                    present.add(response)
            items = range(len(design.responses) - len(design.spec.outcomes))
            found += [(factor, response) for response in items if response not in present]
    return found


def _omitted_pairs(design: Design) -> list[tuple[int, int]]:
    """Of the items whose errors ``residual`` could correlate."""
    spec, labels = design.spec, [response.label for response in design.responses]
    if spec.mass_points or not all(response.family.normal for response in design.responses):
        return []
    given = [
        pair
        for pairs in (spec.residual, spec.correlated)
        if isinstance(pairs, list)
        for pair in pairs
    ]
    present = {frozenset(pair) for pair in given}
    pairs = combinations(range(len(labels)), 2)
    return [(a, b) for a, b in pairs if frozenset((labels[a], labels[b])) not in present]


def _exactly(
    view: Estimate, loadings: list[tuple[int, int]], pairs: list[tuple[int, int]]
) -> Evidence:
    design = view.design
    labels, variables = [one.label for one in design.responses], design.problem.structure.variables
    omitted = [(f"loading[{variables[f].name},{labels[k]}]", Kind.LOADING) for f, k in loadings]
    omitted += [(f"corr[{labels[a]},{labels[b]}]", Kind.ERROR_CORR) for a, b in pairs]
    scores = NormalScores(design, view.values, loadings, pairs)
    return Evidence(omitted, *scores.totals(), scores.by_subject)


def _widened(
    design: Design, plain: Design, loadings: list[tuple[int, int]], pairs: list[tuple[int, int]]
) -> Problem:
    spec, labels = design.spec, [response.label for response in design.responses]
    latent = {one["name"]: dict(one) for one in spec.latent}
    for factor, response in loadings:
        own = latent[plain.problem.structure.variables[factor].name]
        own["loadings"] = [*(own["loadings"] or ()), labels[response]]
    residual = [*(spec.residual or ()), *([labels[a], labels[b]] for a, b in pairs)]
    if loadings or pairs:
        design = design.respecify(latent=list(latent.values()), residual=residual or None)
    return design.problem


def _by_averaging(view: Estimate, wider: Problem) -> Evidence:
    known, structure = view.design.problem.structure, wider.structure
    place = {name: number for number, name in enumerate(structure.names)}
    own = np.array([place[name] for name in known.names])
    added = [k for k in np.setdiff1d(range(len(place)), own) if not structure.absent_errors[k]]
    values = np.zeros(len(place))
    values[own] = view.values
    # Everything that the fit estimates or that may be freed needs a score of its own.
    held = ~np.isnan(structure.restrictions.fixed)
    held[own] = known.restrictions.fixed == 0
    held[own] &= [not one.by_user for one in view.design.causes]
    held |= structure.of_kind(Kind.SD, Kind.DISPERSION) & (values == 0)
    held |= structure.of_kind(Kind.CORR) & (np.abs(values) == 1)
    restrictions = Restrictions.solve(np.eye(len(place))[held], values[held])
    wider = replace(wider, structure=replace(structure, restrictions=restrictions))

    def scores_of(problem: Problem, refined: bool = False) -> tuple[Floats, Floats]:
        loglikes, scores = _cluster_scores(problem, values, refined)
        every = np.zeros((len(scores), len(place)))
        every[:, ~held] = scores
        return loglikes, every[:, [*own, *added]]

    weight = unit_weights(wider, 0)
    observed = scores_of(wider, view.nobs > _MANY_SUBJECTS)[1]
    draws: float = max(_DRAWS, _DRAWS_A_PARAMETER * len(own))
    if not why_no_patterns(wider) and (patterns := Patterns(wider)).cells <= draws:
        listed, draws = patterns.listed(), np.inf
        loglikes, scores = (figures[listed.kept] for figures in scores_of(listed.problem))
        shares = patterns.sizes[listed.stratum] * np.exp(loglikes + listed.log_orderings)
    else:
        scores = scores_of(_simulated(wider, values, int(draws)))[1]
        shares = np.full(len(scores), weight.sum() / len(scores))
    return Evidence(
        [(structure.names[k], structure.parameters[k].printed_kind) for k in added],
        weight @ observed,
        scores[:, : len(own)].T * shares @ scores,
        shares @ scores**2,
        lambda columns: observed[:, columns],
        draws,
    )


def _simulated(problem: Problem, values: Floats, count: int) -> Problem:
    """So many clusters, spread evenly over the weights of the problem's own."""
    running = np.cumsum(unit_weights(problem, 0))
    times = np.diff(np.round(running * (count / running[-1])), prepend=0).astype(int)
    copies = copy_clusters(problem, [times]).problem
    top = replace(copies.clusters, frequency=None, sampling=None)
    responses = Simulator(copies, values).draw(np.random.default_rng(0)).responses
    sections = [replace(one, y=y) for one, y in zip(copies.sections, responses, strict=True)]
    return replace(copies, levels=(top, *copies.levels[1:]), sections=tuple(sections))


def _cluster_scores(problem: Problem, values: Floats, refined: bool) -> tuple[Floats, Floats]:
    """Each cluster's log-likelihood and score."""
    if quick := scores_by_simpler_rule(problem, values, refined):
        return quick
    found = Likelihood(problem, refined=refined).at(values, 1, by_cluster=True)
    if found.cluster_scores is None or not np.isfinite(found.cluster_scores).all():
        raise ValueError(
            "The likelihood has no slope at these estimates, which lie at an edge. Fix what "
            "on_boundary names with constraints, or fit the larger model and use compare_lr_test."
        )
    return found.cluster_loglike, found.cluster_scores
