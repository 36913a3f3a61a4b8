"""The summary of a fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lvmodels.engine.structure import Kind
from lvmodels.results.core import ResultsCore
from lvmodels.results.records import Overview
from lvmodels.results.text.header import data_facts, fit_facts, times_found
from lvmodels.results.text.labels import listed
from lvmodels.results.text.report import Report, Table, interval_headings, number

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
        pseudo = "pseudo-" * bool(self._design.spec.sampling_weights)
        facts = self._data_facts | fit_facts(self._fit)
        facts["Standard errors"] = self.cov_kwds["description"]
        facts[f"Log {pseudo}likelihood" if pseudo else "Log-likelihood"] = f"{self.llf:.3f}"
        facts["Free parameters"] = f"{self.k_params:,}"
        facts |= {"AIC": f"{self.aic:.3f}", "BIC": f"{self.bic:.3f}"}
        overview = Overview(
            f"{type(self._model).__name__}: maximum {pseudo}likelihood",
            facts,
            notes=[*self._shortfalls(), *self._findings.warnings, *self._findings.notes],
        )
        self._describe(overview)
        overview.notes += [*self._notes_on_fit(), *self._notes_on_parameters()]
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
