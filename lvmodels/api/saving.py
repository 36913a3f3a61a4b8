"""Results as plain data."""

from copy import copy
from typing import Any, Self

from lvmodels.display.tables import Table
from lvmodels.estimate.fit import Fit, FitOptions, Integration, Status
from lvmodels.inference.covariance import CovarianceRequest
from lvmodels.inference.estimate import (
    AppliedRotation,
    Estimate,
    Findings,
    Kept,
    Overview,
    ShownParameters,
)
from lvmodels.report.summary import SummaryMixin
from lvmodels.storage import pack, save, unpack

# The format's own names: a record may gain or rename a field without changing a saved file.
_FIT = (
    *("values", "loglike", "information", "jacobian", "score", "boundary"),
    *("converged", "message", "iterations", "start_loglikes"),
)
_INTEGRATION = (
    *("method", "rule", "points", "dimensions"),
    *("llf_error", "estimate_shift", "se_change", "accurate"),
)
_FINDINGS = ("flat", "undetermined", "warnings", "notes")
_LISTING = ("names", "kinds", "reasons", "estimated", "terms")
_STOPPED = {
    "there may be no finite maximum": Status.DIVERGED,
    "it reached the limit on iterations": Status.OUT_OF_STEPS,
    "it ran into values": Status.AT_EDGE,
    "more than max_points": Status.OUT_OF_POINTS,
    "after ": Status.UNSETTLED,
}


class SavingMixin(SummaryMixin):
    def save(self, fname: Any, remove_data: bool = False) -> None:
        """Save the results, to be opened by ``statsmodels.api.load`` in this or any later release.

        The file is a pickle, and opening a pickle can run code: open only files that you trust.

        Parameters
        ----------
        fname : str, path or open binary file
            A name ending in ``.gz`` is compressed. If saving fails, an earlier file stays whole.
        remove_data : bool
            Leave the rows out of the file, as `remove_data` does. These results keep them.
        """
        results = copy(self)
        if remove_data:
            results.remove_data()
        save(results, fname)

    def remove_data(self) -> None:
        """Let go of the rows that were fitted.

        Estimates, tests and the summary remain, as do predictions and scores for new data.
        """
        plain = self._state() | {"extras": self._lasting_extras()}
        self.__dict__ = self._assemble(self._model._without_rows(), plain).__dict__

    def _to_plain(self) -> dict[str, Any]:
        return {"model": pack(self._model), **self._state()}

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        return cls._assemble(unpack(plain["model"]), plain)

    def _state(self) -> dict[str, Any]:
        overview = self._overview
        return {
            "fit": _fit_to_plain(self._maximum),
            "shown": None if self._fit is self._maximum else _fit_to_plain(self._fit),
            "covariance": self._covariance,
            "cov_type": self.cov_type,
            "cov_description": self.cov_kwds["description"],
            "findings": _fields(self._findings, _FINDINGS),
            "extras": self._extras,
            "parameters": _fields(self._listing, _LISTING),
            "summary": _fields(overview, ("title", "facts", "notes")),
            "tables": [table.arguments for table in overview.tables],
        }

    @classmethod
    def _assemble(cls, model: Any, plain: dict[str, Any]) -> Self:
        extras = plain["extras"]
        rotation = kept = run = None
        if plain["shown"]:
            rotation = AppliedRotation(_fit_from_plain(plain["shown"]), **extras["rotation"])
        if "data_facts" in extras:
            found = (
                extras.get(name) for name in ("data_facts", "ratios", "icc", "items", "shares")
            )
            kept = Kept(*found, **extras["identification"])
        if "mcem" in extras:
            from lvmodels.estimate.mcem.fitting import Run

            run = Run(**extras["mcem"])
        tables = [Table(**arguments) for arguments in plain["tables"]]
        estimate = Estimate(
            source=model._source,
            model_name=type(model).__name__,
            nobs=model.nobs,
            maximum=_fit_from_plain(plain["fit"]),
            parameters=ShownParameters(**plain["parameters"]),
            request=CovarianceRequest(plain["cov_type"], plain["cov_description"]),
            covariance=plain["covariance"],
            findings=Findings(**plain["findings"]),
            rotation=rotation,
            mcem=run,
            npml=extras.get("npml", False),
            kept=kept,
            saved_overview=Overview(**plain["summary"], tables=tables),
        )
        return cls(model, estimate)


def _fields(record: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _fit_to_plain(fit: Fit) -> dict[str, Any]:
    return _fields(fit, _FIT) | {"integration": _fields(fit.integration, _INTEGRATION)}


def _fit_from_plain(plain: dict[str, Any]) -> Fit:
    fields = {name: plain[name] for name in _FIT if name != "converged"}
    rule = Integration(**plain["integration"])
    options = FitOptions(rule.method, rule.points)
    return Fit(
        **fields, integration=rule, cluster_scores=None, status=_status(plain), options=options
    )


def _status(plain: dict[str, Any]) -> Status:
    """Format 1 says why a fit stopped only in its message."""
    found = (status for words, status in _STOPPED.items() if words in plain["message"])
    return Status.CONVERGED if plain["converged"] else next(found, Status.STALLED)
