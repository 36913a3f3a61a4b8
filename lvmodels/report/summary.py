"""The summary of a fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lvmodels.api.results_core import ResultsCore
from lvmodels.core.structure import Kind
from lvmodels.core.weights import unit_frequencies
from lvmodels.data.responses import distribution_text
from lvmodels.design.design import Design
from lvmodels.display.labels import listed
from lvmodels.display.tables import Report, Table, interval_headings, number
from lvmodels.estimate.fit import SAME_MAXIMUM, Fit, Status
from lvmodels.inference.estimate import Estimate, Overview
from lvmodels.report.trace import run_overview


def data_facts(design: Design) -> dict[str, str]:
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


def _integration(estimate: Estimate) -> Overview:
    if estimate.mcem:
        return run_overview(estimate)
    rule = estimate.maximum.integration
    facts = {"Integration": rule.rule}
    if rule.dimensions:
        facts["Integration"] = f"{_counted(rule.dimensions, 'dimension')} by {rule.rule}"
        facts["Integration error"] = integration_error(estimate.maximum)
    return Overview(facts=facts)


def fit_facts(fit: Fit) -> dict[str, str]:
    facts = {}
    steps = _counted(fit.iterations, "iteration")
    facts["Converged"] = f"yes, in {steps}" if fit.converged else f"NO, stopped after {steps}"
    if fit.start_loglikes:
        facts["Starts"] = (
            f"{times_found(fit)} of {len(fit.start_loglikes)} reached the best maximum"
        )
    return facts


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
    return [
        f"The integration did not reach its usual accuracy: {integration_error(fit)}. Try "
        "integration='adaptive' or 'qmc' with more points, or fewer latent variables."
    ]


def _remedy_for_failure(estimate: Estimate) -> str:
    if estimate.mcem:
        return "Try more draws or iterations, other start_params, or fit()."
    if estimate.maximum.status is Status.DIVERGED:
        return (
            "Look for items that repeat each other, or clusters whose responses never differ. "
            "Leave such an item out, use fewer latent variables, or fix the parameter."
        )
    longer = "a larger maxiter, " * (estimate.maximum.status is Status.OUT_OF_STEPS)
    return f"Try {longer}other start_params or a simpler model."


def integration_error(fit: Fit) -> str:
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


def times_found(fit: Fit) -> int:
    """How many of several starts reached the best maximum."""
    best = max(fit.start_loglikes, default=0.0)
    return sum(bool(reached > best - SAME_MAXIMUM) for reached in fit.start_loglikes)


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
        copies = unit_frequencies(level) * (copies[level.parent] if level.parents else 1)
        if grouping.name is not None:
            sizes = np.bincount(grouping.units)
            least, most = int(sizes.min()), int(sizes.max())
            rows = _counted(most, "row") if least == most else f"{least:,} to {most:,} rows"
            facts[f"Units of {grouping.name}"] = f"{copies.sum():,.10g}, with {rows} each"
    return facts


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_BLOCKS = {
    "Fixed effects": (Kind.FIXED,),
    "Cuts, with P(y <= k) = F(cut - predictor)": (Kind.CUT,),
    "Loadings": (Kind.LOADING,),
    "Structural paths, as path[outcome,predictor]": (Kind.PATH,),
    "Latent standard deviations and correlations": (Kind.SD, Kind.CORR),
    "Locations of the mass points": (Kind.LOCATION,),
    "Class membership, as log-odds against class 1": (Kind.MEMBER,),
    "Dispersion": (Kind.DISPERSION,),
    "Effects on the log of the scale": (Kind.SCALE,),
}


class SummaryMixin(ResultsCore):
    def summary(
        self,
        yname: str | None = None,
        xname: Sequence[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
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

        Returns
        -------
        Summary
            Print it, show it in a notebook, or export it with ``as_html``, ``as_latex`` or
            ``as_csv``.
        """
        overview = self._overview
        facts = ({"Dep. variable": yname} if yname else {}) | overview.facts
        header = Table(
            title or overview.title, [[f"{name}:", text] for name, text in facts.items()]
        )
        return Report([header, *self._blocks(xname, alpha), *overview.tables], overview.notes)

    @property
    def _data_facts(self) -> dict[str, str]:
        return self._extras.get("data_facts") or data_facts(self._design)

    def _lasting_extras(self) -> dict[str, Any]:
        return super()._lasting_extras() | {"data_facts": self._data_facts}

    @cached_property
    def _overview(self) -> Overview:
        if self._estimate.saved_overview:
            return self._estimate.saved_overview
        pseudo = "pseudo-" * bool(self._design.spec.sampling_weights)
        facts = (
            self._data_facts | (run := _integration(self._estimate)).facts | fit_facts(self._fit)
        )
        facts["Standard errors"] = self.cov_kwds["description"]
        facts[f"Log {pseudo}likelihood" if pseudo else "Log-likelihood"] = f"{self.llf:.3f}"
        facts["Free parameters"] = f"{self.k_params:,}"
        facts |= {"AIC": f"{self.aic:.3f}", "BIC": f"{self.bic:.3f}"}
        overview = Overview(
            f"{type(self._model).__name__}: maximum {pseudo}likelihood"
            + " by Monte Carlo EM" * bool(self._estimate.mcem),
            facts,
            notes=[*shortfalls(self._estimate), *self._findings.warnings, *self._findings.notes],
        )
        self._describe(overview)
        overview.notes += [*run.notes, *self._notes_on_fit(), *self._notes_on_parameters()]
        return overview

    def _blocks(self, xname: Sequence[str] | None, alpha: float) -> Iterator[Table]:
        listing = self._listing
        if xname is not None and len(xname) != len(listing.estimated):
            raise ValueError(
                f"xname has {len(xname)} labels, but params has {len(listing.estimated)}. "
                "Give one for each."
            )
        rows = [
            [name, number(value), "fixed", "", "", "", ""]
            for name, value in zip(listing.names, self._fit.values, strict=True)
        ]
        figures = np.column_stack([self.bse, self.tvalues, self.pvalues, self.conf_int(alpha)])
        for place, parameter in enumerate(listing.estimated):
            error, z, p, lower, upper = figures[place]
            absent = "boundary" if parameter in self._fit.boundary else "none"
            test = ["", ""] if np.isnan(z) else [f"{z:.3f}", f"{p:.3f}"]
            rows[parameter][2:] = [number(error) or absent, *test, number(lower), number(upper)]
            if xname is not None:
                rows[parameter][0] = str(xname[place])
        headings = ["coef", "std err", "z", "P>|z|", *interval_headings(alpha)]
        for title, kinds in _BLOCKS.items():
            if chosen := [rows[parameter] for parameter in np.flatnonzero(listing.of_kind(*kinds))]:
                yield Table(title, chosen, headings)

    def _notes_on_fit(self) -> Iterator[str]:
        design, rule = self._design, self.integration
        if rule.method != "auto" and rule.dimensions and not rule.accurate:
            yield "The rule that was asked for is less accurate here than the default integration."
        if times_found(self._fit) == 1:
            yield "Only one start reached this maximum, so a higher one may exist. Raise starts."
        if design.spec.sampling_weights:
            yield (
                "Under sampling weights the likelihood is a pseudo-likelihood: likelihood-ratio "
                "tests, AIC and BIC do not have their usual meaning."
            )
        if design.aliased:
            yield f"Left out because their columns repeat others: {listed(design.aliased)}."

    def _notes_on_parameters(self) -> Iterator[str]:
        listing, structure = self._listing, self._design.problem.structure
        if self.on_boundary:
            yield (
                f"On the boundary: {listed(self.on_boundary)}. The likelihood is highest at the "
                "edge of the range, where a standard error has no meaning; profile() gives an "
                "interval."
            )
        lacking = [name for name in self.bse.index[self.bse.isna()] if name not in self.on_boundary]
        if lacking:
            yield f"The data give no standard error for {listed(lacking)}."
        restricted = defaultdict(list)
        is_fixed = ~np.isnan(structure.restrictions.fixed)
        for name, fixed, reason in zip(listing.names, is_fixed, listing.reasons, strict=True):
            if fixed:
                by_user = reason.startswith("constraint") and "identify" not in reason
                restricted[f"Fixed by {'constraints' if by_user else reason}"].append(name)
            elif reason:
                restricted[f"Tied by {reason}"].append(name)
        for cause, names in restricted.items():
            yield f"{cause}." if cause.startswith("Tied") else f"{cause}: {listed(names)}."
        explained = {link.target for link in structure.paths + structure.regressions}
        if names := [structure.variables[variable].name for variable in sorted(explained)]:
            yield (
                f"The SDs and correlations of {listed(names)} are those of what the structural "
                "paths leave unexplained."
            )
        if self._params_of_kind(Kind.SD, Kind.DISPERSION, Kind.CORR).any():
            yield (
                "Intervals for SDs, dispersions and correlations are formed on a scale that keeps "
                "them in range. An SD or dispersion has no z test, since zero is its limit."
            )
