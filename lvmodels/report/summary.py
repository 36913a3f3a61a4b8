"""The summary of a fit, and the warnings on how it ended."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lvmodels.core.structure import Kind
from lvmodels.core.weights import innermost_weights
from lvmodels.data.responses import distribution_text
from lvmodels.design.design import Design
from lvmodels.design.priors import free_matches
from lvmodels.diagnostics.fit_indices import upper_tail
from lvmodels.diagnostics.identification.offers import against_edges, against_running
from lvmodels.diagnostics.identification.verdict import infinite_dispersions, on_boundary
from lvmodels.display.labels import listed
from lvmodels.display.tables import Report, Table, interval_headings, number
from lvmodels.estimate.fit import SAME_MAXIMUM, Fit, Status
from lvmodels.factor.groups import groups_overview
from lvmodels.factor.overview import STANDARDISED
from lvmodels.inference.estimate import Estimate, Overview, cached
from lvmodels.inference.groups import by_group, group_labels
from lvmodels.inference.wald import wald_of_params
from lvmodels.predict.classes import describe_classes
from lvmodels.predict.heterogeneity import heterogeneity
from lvmodels.report.trace import run_overview
from lvmodels.spec.options import check_choice
from lvmodels.spec.priors import prior_text

if TYPE_CHECKING:
    from lvmodels.display.frames import FrameReport

_BLOCKS = {
    "fixed": ("Fixed effects", (Kind.FIXED,)),
    "cuts": ("Cuts", (Kind.CUT,)),
    "loadings": ("Loadings", (Kind.LOADING,)),
    "paths": ("Structural paths, as path[outcome,predictor]", (Kind.PATH,)),
    "latent": ("Latent standard deviations and correlations", (Kind.SD, Kind.CORR)),
    "locations": ("Locations of the mass points", (Kind.LOCATION,)),
    "membership": ("Class membership, as log-odds against class 1", (Kind.MEMBER,)),
    "dispersion": ("Dispersion", (Kind.DISPERSION,)),
    "guessing": ("Probabilities of a lucky guess", (Kind.PROBABILITY,)),
    "errors": ("Correlations of errors", (Kind.ERROR_CORR, Kind.DECAY)),
    "scale": ("Effects on the log of the scale", (Kind.SCALE,)),
}
# A factor model's intercepts and cuts are many, and the least of its findings.
_FACTORS_FIRST = ("standardized", "loadings", "paths", "latent", "errors", "dispersion")
_DEGREES_OF_FREEDOM = {"satterthwaite": "Satterthwaite", "kenward-roger": "Kenward-Roger"}


def summary(
    estimate: Estimate,
    yname: str | None = None,
    xname: Sequence[str] | None = None,
    title: str | None = None,
    alpha: float = 0.05,
    *,
    blocks: str | Sequence[str] | None = None,
) -> Report:
    """The data, the fit and each kind of parameter, in tables.

    Parameters
    ----------
    yname : str, optional
        A name for the response.
    xname : list of str, optional
        A label for each of `params`.
    title : str, optional
    alpha : float
        The intervals cover with probability ``1 - alpha``.
    blocks : str or list of str, optional
        What to show below the header, in order: ``"standardized"``, ``"loadings"``, ``"paths"``,
        ``"latent"``, ``"errors"``, ``"dispersion"``, ``"fixed"``, ``"cuts"``, ``"scale"``,
        ``"classes"``, ``"locations"`` and ``"membership"``. By default, all that the model has.

    Returns
    -------
    Summary
        Print it, show it in a notebook, or export it with ``as_html``, ``as_latex`` or
        ``as_csv``. Of its ``tables``, the first is the header and the second has every parameter.
    """
    parts = overview(estimate)
    header = Table(title or parts.title, _header(parts, yname))
    tables = [header, _parameter_table(estimate, xname, alpha), *parts.tables]
    titles = {name: [title] for name, (title, _) in _BLOCKS.items()}
    titles |= {"standardized": [], "classes": []}
    if estimate.parameters.of_kind(Kind.CUT).any():
        titles["cuts"] = [_cuts_title(estimate)]
    for table in parts.tables:
        name = "standardized" if table.title.startswith(STANDARDISED) else "classes"
        titles[name].append(table.title)
    first = _FACTORS_FIRST if estimate.model_name.endswith("FactorModel") else ()
    asked = [*first, *titles] if blocks is None else np.atleast_1d(blocks).tolist()
    order = [title for name in asked for title in titles[check_choice("blocks", name, *titles)]]
    hidden = {title for own in titles.values() for title in own} - {*order}
    return Report(tables, parts.notes, order, hidden)


def summary2(
    estimate: Estimate,
    yname: str | None = None,
    xname: Sequence[str] | None = None,
    title: str | None = None,
    alpha: float = 0.05,
    float_format: str = "%.4f",
) -> "FrameReport":
    """`summary`, with data frames as its ``tables``. The second holds the figures of `params`."""
    from lvmodels.display.frames import FrameReport

    parts, report = overview(estimate), FrameReport()
    report.add_title(title or parts.title)
    report.add_array(_header(parts, yname))
    figures = _figures(estimate, xname, alpha).rename(
        columns={"coef": "Coef.", "std err": "Std.Err."}
    )
    report.add_titled("Parameters", figures, float_format=float_format)
    for table in parts.tables:
        frame = pd.DataFrame(table.rows, columns=table.headings).set_index("").rename_axis(None)
        report.add_titled(table.title, frame.apply(pd.to_numeric), float_format="%.3f")
    report.extra_txt += parts.notes
    return report


def _header(parts: Overview, yname: str | None) -> list[list[str]]:
    facts = ({"Dep. variable": yname} if yname else {}) | parts.facts
    return [[f"{name}:", text] for name, text in facts.items()]


@cached
def overview(estimate: Estimate) -> Overview:
    """Every feature's lines, tables and notes."""
    if estimate.saved_overview:
        return estimate.saved_overview
    pseudo = "pseudo-" * bool(estimate.design.spec.sampling_weights)
    title = f"{estimate.model_name}: {'restricted ' * estimate.reml}maximum {pseudo}likelihood"
    if estimate.design.problem.structure.priors:
        title = f"{estimate.model_name}: posterior mode"
    method = run_overview(estimate) if estimate.mcem else _integration_overview(estimate.maximum)
    whole = Overview(
        f"{title} by Monte Carlo EM" if estimate.mcem else title,
        data_facts(estimate) | method.facts | _fit_facts(estimate, pseudo),
        notes=[*shortfalls(estimate), *estimate.findings.warnings, *estimate.findings.notes],
    )
    for share in groups_overview(estimate), describe_classes(estimate):
        whole.facts |= share.facts
        whole.tables += share.tables
        whole.notes += share.notes
    whole.notes += [*method.notes, *_notes_on_fit(estimate), *_notes_on_parameters(estimate)]
    return whole


# ---- The data


def data_facts(estimate: Estimate) -> dict[str, str]:
    if estimate.kept:
        return estimate.kept.data_facts
    design = estimate.design
    spec = design.spec
    alike = defaultdict(list)
    for response in design.responses:
        alike[distribution_text(response, spec)].append(response.label)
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
    if isinstance(spec.residual, str) and (schedule := design.recipe.outline.schedule):
        order = f", in the order {listed(list(map(str, schedule.levels)))}"
        facts["Errors"] = spec.residual + order * bool(schedule.levels)
    if design.problem.structure.truncated:
        facts["Truncation"] = "a row with only zeros could not be in the data"
    if spec.known_variance is not None:
        facts["Known variance"] = spec.known_variance
    if studies := heterogeneity(design):
        p = upper_tail(studies.q, studies.df)
        facts["Heterogeneity"] = f"Cochran's Q = {studies.q:.3f} on {studies.df:,g} df, p = {p:.3g}"
    facts["Rows"] = _rows(design)
    facts |= _censored(design) | _units(design) | _groups(estimate)
    kinds = {"Frequency weights": spec.freq_weights, "Sampling weights": spec.sampling_weights}
    for title, weights in kinds.items():
        if weights:
            facts[title] = ", ".join(
                f"{column} for each {level or 'row'}" for level, column in weights.items()
            )
    if spec.weight_scaling:
        facts["Weight scaling"] = spec.weight_scaling
    return facts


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


def _censored(design: Design) -> dict[str, str]:
    if "censored" not in design.spec.wrappers:
        return {}
    sides = np.hstack([one.family.censoring(one.y, one.given) for one in design.problem.sections])
    counts = {"lower": np.sum(sides < 0), "upper": np.sum(sides > 0)}
    texts = [f"{count:,} at the {side} limit" for side, count in counts.items() if count]
    return {"Censored": ", ".join(texts) or "none"}


def _units(design: Design) -> dict[str, str]:
    facts, levels = {}, [replace(level, sampling=None) for level in design.problem.levels]
    for depth, grouping in enumerate(design.groupings):
        copies = innermost_weights(levels[: depth + 1])  # how many units each one stands for
        if grouping.name is not None:
            sizes = grouping.sizes
            least, most = int(sizes.min()), int(sizes.max())
            rows = _counted(most, "row") if least == most else f"{least:,} to {most:,} rows"
            facts[f"Units of {grouping.name}"] = f"{copies.sum():,.10g}, with {rows} each"
    return facts


def _groups(estimate: Estimate) -> dict[str, str]:
    spec, views = estimate.design.spec, by_group(estimate).values()
    if not views:
        return {}
    pairs = zip(group_labels(estimate), views, strict=True)
    sizes = [f"{label} ({view.nobs:,.10g})" for label, view in pairs]
    exempt = f", except {listed(spec.free)}" * bool(spec.free)
    shared = ", ".join(spec.equal) + exempt if spec.equal else "nothing"
    return {f"Groups of {spec.by}": listed(sizes), "Groups share": shared}


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


# ---- The fit


def _integration_overview(fit: Fit) -> Overview:
    rule = fit.integration
    facts = {"Integration": rule.rule}
    if rule.dimensions:
        facts["Integration"] = f"{_counted(rule.dimensions, 'dimension')} by {rule.rule}"
        facts["Integration error"] = _integration_error(fit)
    return Overview(facts=facts)


def _fit_facts(estimate: Estimate, pseudo: str) -> dict[str, str]:
    fit = estimate.maximum
    steps = _counted(fit.iterations, "iteration")
    facts = {"Converged": f"yes, in {steps}" if fit.converged else f"NO, stopped after {steps}"}
    if starts := len(fit.start_loglikes):
        facts["Starts"] = f"{_times_found(fit)} of {starts} reached the best maximum"
    facts["Standard errors"] = estimate.request.description
    if (priors := estimate.design.problem.structure.priors) and not estimate.request.by_cluster:
        facts["Standard errors"] += " plus the priors' curvature"
    if estimate.reml and not estimate.request.by_cluster:
        adjusted = ", with Kenward and Roger's adjustment" * (estimate.ddf == "kenward-roger")
        facts["Standard errors"] = f"generalised least squares for the fixed effects{adjusted}"
    if estimate.ddf != "normal":
        facts["Degrees of freedom"] = _DEGREES_OF_FREEDOM.get(estimate.ddf, estimate.ddf)
    if estimate.reml:
        facts["Criterion"] = f"REML, with restricted log-likelihood {estimate.llf_restricted:.3f}"
    facts[f"Log {pseudo}likelihood" if pseudo else "Log-likelihood"] = f"{estimate.llf:.3f}"
    if priors:
        entries = free_matches(estimate.design.spec, estimate.design.problem.structure).items()
        plain = estimate.design.spec.priors
        facts["Priors"] = "; ".join(f"{k} ~ {prior_text(**plain[k])}" for k, own in entries if own)
        facts["Log prior"] = f"{estimate.log_prior:.3f}"
    facts["Free parameters"] = f"{estimate.k_params:,}"
    return facts if pseudo else facts | {"AIC": f"{estimate.aic:.3f}", "BIC": f"{estimate.bic:.3f}"}


def shortfalls(estimate: Estimate) -> list[str]:
    """Why the numbers are not to be trusted as they stand. Accuracy matters at a maximum."""
    fit, rule = estimate.maximum, estimate.maximum.integration
    if not fit.converged:
        return [
            f"The fit did not converge: {fit.message.rstrip('.')}. The estimates are not a "
            f"maximum of the likelihood. {_remedy_for_failure(estimate)}"
        ]
    if rule.method != "auto" or rule.accurate:
        return []
    if estimate.mcem:
        errors = f"about {rule.se_change:.0%}" if rule.se_change < 1 else "more than their size"
        return [
            f"The Monte Carlo error is large: the log-likelihood may be off by about "
            f"{rule.llf_error:.1g}, and standard errors by {errors}. Try more draws, or fit(), "
            "which takes none."
        ]
    if not estimate.design.problem.nested:
        return [
            f"The integration did not reach its usual accuracy: {_integration_error(fit)}. The "
            "crossed groups have too few rows a unit for SDs this large. Leave out a random slope "
            "or a grouping, or allow for the error."
        ]
    return [
        f"The integration did not reach its usual accuracy: {_integration_error(fit)}. Try "
        "integration='adaptive' or 'qmc' with more points, or fewer latent variables."
    ]


def _remedy_for_failure(estimate: Estimate) -> str:
    if estimate.mcem:
        return "Try more draws or iterations, other start_params, or fit()."
    if estimate.maximum.status is Status.DIVERGED:
        if estimate.maximum.culprit is None and estimate.findings.warnings:
            return "The note on identification gives a remedy."
        culprit, prior = estimate.maximum.culprit, ""
        if not (culprit is None or estimate.kept):
            prior = against_running(estimate.model_design, [culprit])
        return (
            "Look for items that repeat each other, or clusters whose responses never differ. "
            "Leave such an item out, use fewer latent variables, or fix the parameter."
        ) + f" A weak prior keeps it finite: {prior}." * bool(prior)
    longer = "a larger maxiter, " * (estimate.maximum.status is Status.OUT_OF_STEPS)
    return f"Try {longer}other start_params or a simpler model."


def _integration_error(fit: Fit) -> str:
    rule = fit.integration
    if not np.isfinite(rule.llf_error + rule.se_change):
        return "its error could not be measured"

    def small(change: float) -> str:
        return "<0.001" if change < 0.001 else f"{change:.3f}"

    errors = "<0.1%" if rule.se_change < 0.001 else f"{rule.se_change:.1%}"
    return (
        f"a finer rule moves the log-likelihood by {small(rule.llf_error)}, estimates by "
        f"{small(rule.estimate_shift)} SE and standard errors by {errors}"
    )


def _times_found(fit: Fit) -> int:
    """How many of several starts reached the best maximum."""
    best = max(fit.start_loglikes, default=0.0)
    return sum(bool(reached > best - SAME_MAXIMUM) for reached in fit.start_loglikes)


def _notes_on_fit(estimate: Estimate) -> Iterator[str]:
    design, rule = estimate.design, estimate.maximum.integration
    if rule.method != "auto" and rule.dimensions and not rule.accurate:
        yield "The rule that was asked for is less accurate here than the default integration."
    if _times_found(estimate.fit) == 1:
        yield "Only one start reached this maximum, so a higher one may exist. Raise starts."
    if estimate.reml:
        yield (
            "The log-likelihood, AIC and BIC are those of the maximum-likelihood fit, so they "
            "compare models with any fixed effects."
        )
    if design.problem.structure.priors:
        yield (
            "The estimates are the posterior mode. The log-likelihood, AIC and BIC are taken "
            "there, not at the maximum, and give no likelihood-ratio test."
        )
    if design.spec.sampling_weights:
        yield (
            "Under sampling weights the likelihood is a pseudo-likelihood, which gives no AIC or "
            "BIC. compare_lr_test and gof() scale their statistics by the sandwich."
        )
    if design.aliased:
        yield f"Left out because their columns repeat others: {listed(design.aliased)}."


# ---- The parameters


def _figures(estimate: Estimate, xname: Sequence[str] | None, alpha: float) -> pd.DataFrame:
    """Of `params`, in statsmodels' columns, followed by the degrees of freedom of any t tests."""
    names = estimate.parameters.param_names
    if xname is not None and len(xname) != len(names):
        raise ValueError(
            f"xname has {len(xname)} labels, but params has {len(names)}. Give one for each."
        )
    wald = wald_of_params(estimate)
    test = "t" if np.isfinite(wald.df).any() else "z"
    figures = pd.DataFrame(
        np.c_[wald.estimates, wald.errors, wald.statistics, wald.pvalues, wald.intervals(alpha)],
        index=names if xname is None else list(xname),
        columns=["coef", "std err", test, f"P>|{test}|", *interval_headings(alpha)],
    )
    shown, fit = estimate.parameters, estimate.maximum
    if len(fit.vanished) < len(fit.boundary) and shown.of_kind(Kind.DISPERSION).any():
        infinite = infinite_dispersions(estimate.model_design, fit)
        figures.iloc[shown.estimated.searchsorted(infinite), 0] = np.inf
    return figures.assign(df=wald.df) if test == "t" else figures


def _parameter_table(estimate: Estimate, xname: Sequence[str] | None, alpha: float) -> Table:
    listing, figures = estimate.parameters, _figures(estimate, xname, alpha)
    rows = [
        [name, number(value), "fixed", *[""] * (figures.shape[1] - 2)]
        for name, value in zip(listing.names, estimate.fit.values, strict=True)
    ]
    at_edge = set(on_boundary(estimate))
    for parameter, row in zip(listing.estimated, figures.itertuples(), strict=True):
        name, value, error, statistic, p, lower, upper, *df = row
        absent = "boundary" if listing.names[parameter] in at_edge else "none"
        test = ["", ""] if np.isnan(statistic) else [f"{statistic:.3f}", f"{p:.3f}"]
        rows[parameter] = [str(name), number(value), number(error) or absent, *test]
        rows[parameter] += [number(lower), number(upper)]
        rows[parameter] += [
            f"{x:.1f}".removesuffix(".0") if not np.isnan(x + error) else "" for x in df
        ]
    ordered: list[list[str]] = []
    sections = {}
    for title, kinds in _BLOCKS.values():
        if chosen := [rows[parameter] for parameter in np.flatnonzero(listing.of_kind(*kinds))]:
            sections[len(ordered)] = _cuts_title(estimate) if Kind.CUT in kinds else title
            ordered += chosen
    return Table("Parameters", ordered, list(figures.columns), sections)


def _cuts_title(estimate: Estimate) -> str:
    families = [response.family for response in estimate.design.responses]
    notes = dict.fromkeys(family.cuts_note for family in families if family.n_cuts)
    return f"Cuts, with {' or '.join(notes)}"


def _notes_on_parameters(estimate: Estimate) -> Iterator[str]:
    structure = estimate.design.problem.structure
    if at_edge := on_boundary(estimate):
        peak = "The likelihood is highest at the edge of the range"
        if structure.priors:
            peak = "The posterior is highest at an edge, or at a prior's kink"
        fit = estimate.maximum
        prior = (
            "" if estimate.kept else against_edges(estimate.model_design, fit.values, fit.boundary)
        )
        yield (
            f"On the boundary: {listed(at_edge)}. {peak}, where a standard error has no meaning; "
            "profile() shows which values the data allow."
        ) + f" A weak prior keeps estimates inside: {prior}." * bool(prior)
    lacking = [
        name for name, error in estimate.bse.items() if np.isnan(error) and name not in at_edge
    ]
    if lacking:
        yield f"The data give no standard error for {listed(lacking)}."
    restricted = defaultdict(list)
    is_fixed = ~np.isnan(structure.restrictions.fixed)
    # The correlations of rotated factors come last, and have no cause.
    causes = zip(structure.names, is_fixed, estimate.design.causes, strict=False)
    for name, fixed, (reason, by_user) in causes:
        if fixed and reason:
            restricted[True, "constraints" if by_user else reason].append(name)
        elif reason:
            restricted[False, reason].append(name)
    for (fixed, reason), names in restricted.items():
        yield f"Fixed by {reason}: {listed(names)}." if fixed else f"Tied by {reason}."
    plain, links = structure.plain, structure.plain.paths + structure.plain.regressions
    explained = {link.target for link in links if not plain.parameters[link.parameter].intercept}
    explained -= {k for k, role in enumerate(estimate.design.roles) if role == "observed"}
    if names := [plain.variables[variable].name for variable in sorted(explained)]:
        yield (
            f"The SDs and correlations of {listed(names)} are those of what the structural "
            "paths leave unexplained."
        )
    if estimate.parameters.params_of_kind(
        Kind.SD, Kind.DISPERSION, Kind.CORR, Kind.ERROR_CORR
    ).any():
        yield (
            "Intervals for SDs, dispersions and correlations are formed on a scale that keeps "
            "them in range. An SD or dispersion has no test, since zero is its limit. An SD "
            "that the likelihood cannot tell from zero gets the limits of its profile."
        )
