"""An estimate as plain data, in the current format and from earlier ones.

The names here are the format's own: a record may gain or rename a field without changing a file.
"""

from typing import Any

from lvmodels.diagnostics.identification.verdict import fitted_weight_scale, verdict
from lvmodels.display.tables import Table
from lvmodels.estimate.fit import Fit, FitOptions, Integration, Status
from lvmodels.estimate.restricted import Restricted
from lvmodels.factor.groups import kept_layouts
from lvmodels.inference.covariance import CovarianceRequest
from lvmodels.inference.derived import ratio_parameters
from lvmodels.inference.estimate import (
    AppliedRotation,
    Estimate,
    Findings,
    Kept,
    LazyDesign,
    Overview,
    ShownParameters,
)
from lvmodels.inference.reference import Reference
from lvmodels.inference.small_sds import sd_profiles
from lvmodels.predict.classes import fitted_shares
from lvmodels.predict.intraclass import fitted_icc
from lvmodels.predict.reference_point import reference_to_save
from lvmodels.report.summary import data_facts, overview

Plain = dict[str, Any]

_FIT = (
    *("values", "loglike", "information", "jacobian", "score", "boundary"),
    *("message", "iterations", "start_loglikes", "culprit"),
)
_OPTIONS = ("integration", "points", "starts", "maxiter")
_INTEGRATION = (
    *("method", "rule", "points", "dimensions"),
    *("llf_error", "estimate_shift", "se_change", "accurate"),
)
_FINDINGS = ("flat", "undetermined", "warnings", "notes")
_PARAMETERS = ("names", "kinds", "reasons", "estimated", "terms", "prior_ends")
_RUN = (
    *("values", "loglikes", "draws", "window", "starts"),
    *("covariance", "effective_share", "information_rule"),
)
_REQUEST = ("df", "columns", "clusters", "strata", "sampled", "population")
_REFERENCE = ("method", "df", "by_parameter", "fixed", "others", "slopes")
_KEPT = ("data_facts", "ratios", "icc", "items", "shares", "verdict", "weight_scale")


def to_plain(estimate: Estimate) -> Plain:
    """All but the design, which the model saves."""
    summary, rotation = overview(estimate), estimate.rotation
    return {
        "fit": _fit_to_plain(estimate.maximum),
        "unrestricted": estimate.unrestricted and _fit_to_plain(estimate.unrestricted),
        "unrestricted_sandwich": estimate.unrestricted_sandwich,
        "reference": _fields(estimate.reference, _REFERENCE),
        "sd_profiles": [[number, *found] for number, found in sd_profiles(estimate).items()],
        "parameters": _fields(estimate.parameters, _PARAMETERS),
        "covariance": estimate.covariance,
        "cov_type": estimate.request.cov_type,
        "cov_units": estimate.request.units,
        "cov_design": _fields(estimate.request, _REQUEST),
        "findings": _fields(estimate.findings, _FINDINGS),
        "rotation": rotation and _rotation_to_plain(rotation),
        "mcem": estimate.mcem and _fields(estimate.mcem, _RUN),
        "npml": estimate.npml,
        "pooled_standardising": estimate.pooled_standardising,
        "reference_point": reference_to_save(estimate),
        "kept": estimate.kept and _fields(estimate.kept, _KEPT),
        "summary": _fields(summary, ("title", "facts", "notes")),
        "tables": [table.arguments for table in summary.tables],
    }


def from_plain(plain: Plain, source: LazyDesign, model_name: str, nobs: float) -> Estimate:
    run = None
    if plain["mcem"]:
        from lvmodels.estimate.mcem.fitting import Run

        run = Run(**plain["mcem"])
    tables = [Table(**arguments) for arguments in plain["tables"]]
    return Estimate(
        source=source,
        model_name=model_name,
        nobs=nobs,
        maximum=_fit_from_plain(plain["fit"], reml=bool(plain["unrestricted"])),
        unrestricted=plain["unrestricted"] and _fit_from_plain(plain["unrestricted"]),
        unrestricted_sandwich=plain.get("unrestricted_sandwich"),
        reference=Reference(**plain["reference"]),
        saved_sd_profiles={number: tuple(found) for number, *found in plain["sd_profiles"]},
        parameters=ShownParameters(**plain["parameters"]),
        request=CovarianceRequest(plain["cov_type"], plain["cov_units"], **plain["cov_design"]),
        covariance=plain["covariance"],
        findings=Findings(**plain["findings"]),
        rotation=plain["rotation"] and _rotation_from_plain(plain["rotation"]),
        mcem=run,
        npml=plain["npml"],
        pooled_standardising=plain.get("pooled_standardising", False),
        saved_reference=plain.get("reference_point", {}),  # format 1 has none
        kept=plain["kept"] and Kept(**plain["kept"]),
        saved_overview=Overview(**plain["summary"], tables=tables),
    )


def without_rows(estimate: Estimate) -> Estimate:
    """The estimate as it would open from a file without its rows."""
    plain = to_plain(estimate) | {"kept": _fields(_kept(estimate), _KEPT)}
    plain["cov_design"] = _fields(estimate.request, ("df", "columns"))
    source = LazyDesign(estimate.model_design.without_rows(estimate.request.columns))
    return from_plain(plain, source, estimate.model_name, estimate.nobs)


def _kept(estimate: Estimate) -> Kept:
    return Kept(
        data_facts=data_facts(estimate),
        ratios=ratio_parameters(estimate),
        icc=fitted_icc(estimate),
        items=kept_layouts(estimate),
        shares=fitted_shares(estimate),
        verdict=verdict(estimate)._asdict(),
        weight_scale=fitted_weight_scale(estimate),
    )


def _fields(record: Any, names: tuple[str, ...]) -> Plain:
    return {name: getattr(record, name) for name in names}


def _fit_to_plain(fit: Fit) -> Plain:
    return _fields(fit, _FIT) | {
        "status": fit.status.name,
        "correlation_root": fit.correlation_root,
        "restricted": fit.term_values,  # REML's term or the log prior, which exclude each other
        "options": _fields(fit.options, _OPTIONS),
        "integration": _fields(fit.integration, _INTEGRATION),
    }


def _fit_from_plain(plain: Plain, reml: bool = False) -> Fit:
    return Fit(
        **{name: plain[name] for name in _FIT},
        correlation_root=plain.get("correlation_root"),
        status=Status[plain["status"]],
        options=FitOptions(**plain["options"], terms=(Restricted(),) if reml else ()),
        term_values=tuple(plain["restricted"]),
        integration=Integration(**plain["integration"]),
        cluster_scores=None,
    )


def _rotation_to_plain(rotation: AppliedRotation) -> Plain:
    return _fields(rotation, ("method", "matrix", "notes")) | {"fit": _fit_to_plain(rotation.fit)}


def _rotation_from_plain(plain: Plain) -> AppliedRotation:
    return AppliedRotation(
        _fit_from_plain(plain["fit"]), plain["method"], plain["matrix"], plain["notes"]
    )


# ---- Earlier formats

# Format 1 says why a fit stopped only in its message, which holds one of these phrases.
_FORMAT_1_STATUS = {
    "there may be no finite maximum": "DIVERGED",
    "it reached the limit on iterations": "OUT_OF_STEPS",
    "it ran into values": "AT_EDGE",
    "more than max_points": "OUT_OF_POINTS",
    "after ": "UNSETTLED",
}


def upgraded(plain: Plain, version: int) -> Plain:
    """A state of this format, in the current one."""
    return _from_format_1(plain) if version == 1 else plain


def upgraded_design(plain: Plain, version: int) -> Plain:
    """In format 1, ``scale`` did not reach a negative binomial."""
    return plain | {"spec": plain["spec"] | {"unscaled": ["negbin"]}} if version == 1 else plain


def _from_format_1(plain: Plain) -> Plain:
    extras, rotation, kept = plain["extras"], None, None
    if plain["shown"]:
        rotation = extras["rotation"] | {"fit": _fit_from_format_1(plain["shown"])}
    if "identification" in extras:  # only once the rows were removed
        kept = {name: extras.get(name) for name in _KEPT} | extras["identification"]
    return plain | {
        "fit": _fit_from_format_1(plain["fit"]),
        "cov_units": plain["cov_description"].partition(" over ")[2],
        "cov_design": {},
        "unrestricted": None,
        "reference": {},
        "sd_profiles": [],
        "rotation": rotation,
        "mcem": extras.get("mcem"),
        "npml": extras.get("npml", False),
        "pooled_standardising": True,
        "kept": kept,
    }


def _fit_from_format_1(fit: Plain) -> Plain:
    """It kept the rule that was asked for, but not the starts or the limit on steps."""
    named = (status for phrase, status in _FORMAT_1_STATUS.items() if phrase in fit["message"])
    rule = fit["integration"]
    return fit | {
        "status": "CONVERGED" if fit["converged"] else next(named, "STALLED"),
        "options": {"integration": rule["method"], "points": rule["points"]},
        "culprit": None,
        "restricted": (),
    }
