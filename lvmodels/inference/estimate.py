"""The record of an estimate. Everything that results can do is a function of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from itertools import combinations
from typing import TYPE_CHECKING, Any, Concatenate, NotRequired, ParamSpec, TypedDict, TypeVar

import numpy as np
import pandas as pd

from lvmodels.arrays import Bools, Floats, Ints, sandwiched
from lvmodels.core.restrictions import Restrictions
from lvmodels.core.structure import Arrow, Kind, Parameter
from lvmodels.design.design import Design
from lvmodels.display.tables import Table
from lvmodels.estimate.fit import Fit
from lvmodels.estimate.restricted import VarianceSensitivity
from lvmodels.inference.covariance import CovarianceRequest
from lvmodels.inference.reference import BETWEEN_WITHIN, CLUSTERS, NORMAL, Reference, between_within

if TYPE_CHECKING:
    from lvmodels.estimate.mcem.fitting import Run

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Something moves along a flat direction if this share of its gradient lies there. Less is the
# error with which the direction is known.
FLAT_SHARE = 1e-3


class LazyDesign:
    """A design, or its saved state until something needs more than the estimates."""

    def __init__(self, design: Design | dict[str, Any]) -> None:
        self._given = design

    @cached_property
    def built(self) -> Design:
        return Design.from_plain(self._given) if isinstance(self._given, dict) else self._given

    def with_rows(self) -> Design:
        """The design, for work that needs the fitted rows."""
        if not len(self.built.used):
            raise ValueError(
                "remove_data() has removed the rows that this needs. Pass new data where that is "
                "possible, or use results that were saved with their data."
            )
        return self.built

    def to_plain(self) -> dict[str, Any]:
        return self._given if isinstance(self._given, dict) else self._given.to_plain()


@dataclass(frozen=True, eq=False)
class ShownParameters:
    """Every printed parameter, fixed ones included. Saved results need no design to show these."""

    names: list[str]
    kinds: list[str]
    reasons: list[str]  # why it is fixed or tied
    estimated: Ints  # those that are not fixed, which make up `params`
    terms: dict[str, list[int]]  # each term's fixed effects
    prior_ends: list[list[Any]] = field(default_factory=list)  # [number, lowest, highest]

    @classmethod
    def of(cls, design: Design) -> "ShownParameters":
        structure = design.problem.structure
        extra = len(structure.names) - len(design.reasons)  # correlations of rotated factors
        priors = structure.priors.by_parameter if structure.priors else {}
        return cls(
            structure.names,
            [parameter.printed_kind.value for parameter in structure.parameters],
            [*design.reasons, *[""] * extra],
            np.flatnonzero(np.isnan(structure.restrictions.fixed)),
            design.terms,
            [[number, *prior.ends.tolist()] for number, prior in priors.items()],
        )

    @property
    def param_names(self) -> list[str]:
        return [self.names[number] for number in self.estimated]

    @cached_property
    def index(self) -> pd.Index:
        """The labels of `params`."""
        return pd.Index(self.param_names)

    def of_kind(self, *kinds: Kind) -> Bools:
        return np.array([kind in kinds for kind in self.kinds], dtype=bool)

    def params_of_kind(self, *kinds: Kind) -> Bools:
        return self.of_kind(*kinds)[self.estimated]

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        """The lowest and the highest that each of `params` can be."""
        ends = {kind: Parameter("", Kind(kind)).range.value for kind in set(self.kinds)}
        low, high = np.reshape([ends[self.kinds[number]] for number in self.estimated], (-1, 2)).T
        return low, high

    def labelled(self, figures: Floats) -> pd.Series:
        """A figure for each of `params`."""
        return pd.Series(figures, index=self.index)

    def widen(self, gradients: Floats) -> Floats:
        """Gradients by `params`, in the last axis, as gradients by every parameter."""
        widened = np.zeros((*gradients.shape[:-1], len(self.names)))
        widened[..., self.estimated] = gradients
        return widened


@dataclass(frozen=True, eq=False)
class Findings:
    """What the check of identification makes of a fit.

    The covariance holds the ``flat`` directions fixed. A parameter that moves along one of them,
    or is among ``undetermined``, gets a NaN standard error.
    """

    flat: Floats  # (free, directions), orthonormal, in the optimiser's coordinates
    undetermined: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()  # each is an IdentificationWarning and a note in the summary
    notes: tuple[str, ...] = ()  # for the summary alone


@dataclass(frozen=True, eq=False)
class AppliedRotation:
    """A rotation of exploratory factors, and the maximum as it looks afterwards."""

    fit: Fit  # after an oblique rotation its values end with the factors' correlations
    method: dict[str, Any]  # the fields of the rotation's `Method`
    matrix: Floats  # multiplies the loadings of the maximum
    notes: list[str]

    @property
    def oblique(self) -> bool:
        return bool(self.method["oblique"])


class KeptIcc(TypedDict):
    items: list[Any]
    levels: list[str]
    estimates: Floats
    errors: Floats
    df: NotRequired[Any]  # format 1 has none


@dataclass(frozen=True, eq=False)
class Kept:
    """What was worked out from the rows before they were removed. It is saved as it is."""

    data_facts: dict[str, str]  # the summary's lines on the data
    ratios: Ints  # the parameters whose exponentials are ratios
    icc: KeptIcc | None
    items: dict[str, Any] | None  # the layout of a factor model's items
    shares: list[Floats]  # of each discrete level's classes
    verdict: dict[str, Any]  # the fields of the `Verdict` on identification
    weight_scale: float


@dataclass
class Overview:
    """The parts of a summary other than the tables of parameters, or one feature's share."""

    title: str = ""
    facts: dict[str, str] = field(default_factory=dict)  # the header's rows
    tables: list[Table] = field(default_factory=list)  # shown after the parameters
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A fitted model. It never changes, so what is derived from it can be `cached`.

    `maximum` is in the parameters of `model_design`. `fit`, `values` and `parameters` are in those
    of `design`, which are the ones shown. The two differ only after a rotation.
    """

    source: LazyDesign
    model_name: str  # of the model's class
    nobs: float
    maximum: Fit
    parameters: ShownParameters
    request: CovarianceRequest
    covariance: Floats  # of the optimiser's coordinates
    findings: Findings
    rotation: AppliedRotation | None = None
    mcem: "Run | None" = None
    npml: bool = False  # whether the number of mass points was estimated
    kept: Kept | None = None  # once the rows are removed
    saved_overview: Overview | None = None  # so that a loaded summary needs no design
    saved_reference: dict[str, Any] | None = None  # of marginal means; empty in format 1
    saved_sd_profiles: dict[int, tuple[float, Floats, Floats]] | None = None  # nor any refit
    pooled_standardising: bool = False  # as in format 1: given the covariates, over all levels
    reference: Reference = field(default_factory=Reference)
    unrestricted: Fit | None = None  # under REML, the maximum of the likelihood itself
    unrestricted_sandwich: Floats | None = None  # its covariance, which scales likelihood ratios

    @classmethod
    def of(
        cls,
        design: Design,
        model_name: str,
        maximum: Fit,
        request: CovarianceRequest,
        findings: Findings,
        ddf: str = NORMAL,
        sensitivity: VarianceSensitivity | None = None,
    ) -> "Estimate":
        """The record of a maximum, with the covariance and the tests that were asked for."""
        covariance = request.estimate(maximum, findings.flat, design.problem.levels[0])
        reference = Reference(ddf, float(request.df) if ddf == CLUSTERS else np.inf)
        if ddf == BETWEEN_WITHIN:
            reference = replace(reference, by_parameter=between_within(design))
        elif sensitivity:
            fixed, others, slopes, adjustment = sensitivity
            reference = replace(reference, fixed=fixed, others=others, slopes=slopes)
            covariance = covariance + adjustment
        fields = design.nobs, maximum, ShownParameters.of(design), request, covariance, findings
        return cls(LazyDesign(design), model_name, *fields, reference=reference)

    def rotated(self, rotation: AppliedRotation) -> "Estimate":
        """The same maximum, shown under this rotation in place of any other."""
        design = oblique_design(self.model_design) if rotation.oblique else self.model_design
        shown = ShownParameters.of(design)
        rotated = replace(self, parameters=shown, rotation=rotation, saved_overview=None)
        vars(rotated).update(design=design, unrotated=self.unrotated)
        return rotated

    @property
    def unrotated(self) -> "Estimate":
        """The maximum as it was found. Its rotations share it, and so what is `cached` for it."""
        if self.rotation is None:
            return self
        if "unrotated" not in vars(self):
            shown = ShownParameters.of(self.model_design)
            plain = replace(self, parameters=shown, rotation=None, saved_overview=None)
            vars(self)["unrotated"] = plain
        return vars(self)["unrotated"]

    # ---- The design

    @property
    def model_design(self) -> Design:
        """The design that was fitted."""
        return self.source.built

    @cached_property
    def design(self) -> Design:
        """The design whose parameters are shown. It may have lost its rows."""
        oblique = self.rotation is not None and self.rotation.oblique
        design = oblique_design(self.model_design) if oblique else self.model_design
        if (root := self.fit.correlation_root) is None:
            return design
        structure = replace(design.problem.structure, correlation_root=root)
        return replace(design, problem=replace(design.problem, structure=structure))

    def fitted_design(self) -> Design:
        """`design`, for work that needs the fitted rows."""
        self.source.with_rows()
        return self.design

    def design_for(self, data: Any, **options: bool) -> Design:
        """`Design.for_data`, with the parameters that are shown."""
        if data is None:
            self.source.with_rows()
        design = self.model_design.for_data(data, **options)
        structure = self.design.problem.structure
        return replace(design, problem=replace(design.problem, structure=structure))

    def refuse_sampling_weights(self, what: str, instead: str) -> None:
        if self.model_design.spec.sampling_weights:
            raise ValueError(
                f"{what} needs a true likelihood, and sampling_weights give a pseudo-likelihood. "
                f"Use {instead}."
            )

    def refuse_priors(self, what: str) -> None:
        if self.model_design.problem.structure.priors:
            raise ValueError(
                f"{what} needs the maximum of the likelihood, and a fit with priors is a posterior "
                "mode. Use wald_test or profile, or fit without priors."
            )

    # ---- The parameters

    @property
    def fit(self) -> Fit:
        """The maximum in the parameters that are shown."""
        return self.maximum if self.rotation is None else self.rotation.fit

    @property
    def values(self) -> Floats:
        """Of every parameter that is shown, fixed ones included."""
        return self.fit.values

    def values_at(self, params: Any) -> Floats:
        """`values`, with a vector laid out as `params` in place of the estimates."""
        values = self.values.copy()
        values[self.parameters.estimated] = params
        return values

    @property
    def params(self) -> pd.Series:
        return self.parameters.labelled(self.values[self.parameters.estimated])

    @property
    def bse(self) -> pd.Series:
        return self.parameters.labelled(np.sqrt(np.diag(self.cov_params)))

    @cached_property
    def cov_values(self) -> Floats:
        """The coordinates' covariance carried over to `values`, whether or not it means much."""
        with np.errstate(invalid="ignore"):
            return sandwiched(self.fit.jacobian, self.covariance)

    @cached_property
    def cov_params(self) -> Floats:
        """The covariance of `params`, with NaN for those that are `undetermined`."""
        estimated = self.parameters.estimated
        covariance = self.cov_values[np.ix_(estimated, estimated)]
        lacking = self.undetermined[estimated]
        covariance[lacking] = covariance[:, lacking] = np.nan
        return covariance

    @cached_property
    def undetermined(self) -> Bools:
        """Of every parameter, fixed ones aside: whether it lacks a standard error."""
        jacobian, estimated = self.fit.jacobian, self.parameters.estimated
        none = moves_along(jacobian, self.findings.flat) | ~np.isfinite(jacobian).all(axis=1)
        none[[*self.fit.boundary, *self.findings.undetermined]] = True
        none[estimated] |= ~(self.cov_values.diagonal()[estimated] > 0)
        return none

    # ---- The fit as a whole

    @property
    def reml(self) -> bool:
        return self.unrestricted is not None

    @property
    def ml(self) -> Fit:
        """The maximum-likelihood fit, to which every comparison refers."""
        return self.unrestricted or self.maximum

    @property
    def llf(self) -> float:
        return float(self.ml.loglike)

    @property
    def llf_restricted(self) -> float:
        return float(self.maximum.criterion) if self.reml else np.nan

    @property
    def log_prior(self) -> float:
        priors = self.model_design.problem.structure.priors
        return priors.log_density(self.maximum.values) if priors else 0.0

    @property
    def ddf(self) -> str:
        return self.reference.method

    @property
    def k_params(self) -> int:
        return int(self.maximum.jacobian.shape[1])

    @property
    def df_resid(self) -> float:
        return self.nobs - self.k_params

    @property
    def aic(self) -> float:
        return -2 * self.llf + 2 * self.k_params

    @property
    def bic(self) -> float:
        return -2 * self.llf + float(np.log(self.nobs)) * self.k_params

    @property
    def converged(self) -> bool:
        return bool(self.maximum.converged)


def cached(
    function: Callable[Concatenate[Estimate, Arguments], Result],
) -> Callable[Concatenate[Estimate, Arguments], Result]:
    """Work out a function once for each estimate and any other, hashable, arguments."""
    name = f"{function.__module__}.{function.__qualname__}"

    @wraps(function)
    def once(estimate: Estimate, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        known, key = vars(estimate).setdefault(name, {}), (args, *kwargs.items())
        if key not in known:
            known[key] = function(estimate, *args, **kwargs)
        return known[key]

    return once


def estimate_of(results: Any, argument: str) -> Estimate:
    """The record behind the results that a user has passed as this argument."""
    found = getattr(results, "_estimate", results)
    if not isinstance(found, Estimate):
        raise ValueError(
            f"{argument} is a {type(results).__name__}, but must be the results of fitting an "
            "lvmodels model, as model.fit() returns."
        )
    return found


def moves_along(jacobian: Floats, directions: Floats) -> Bools:
    """The parameters that change along any of these orthonormal directions."""
    with np.errstate(invalid="ignore"):
        along = np.linalg.norm(jacobian @ directions, axis=1)
    return along > FLAT_SHARE * np.linalg.norm(jacobian, axis=1)


def oblique_design(design: Design) -> Design:
    """The design with the correlations of its exploratory factors as further parameters."""
    structure = design.problem.structure
    assert structure.exploratory is not None
    owner = {one.parameter: number for number, own in enumerate(design.loadings) for one in own}
    pairs = list(combinations([owner[parameter] for parameter in structure.exploratory[0]], 2))
    names = [variable.name for variable in structure.variables]
    added = [
        Parameter(f"corr[{names[a]},{names[b]}]", Kind.CORR, variables=(a, b)) for a, b in pairs
    ]
    arrows = [Arrow(b, a, n) for n, (a, b) in enumerate(pairs, len(structure.parameters))]
    old = structure.restrictions
    structure = replace(
        structure,
        parameters=(*structure.parameters, *added),
        restrictions=Restrictions(
            np.pad(old.matrix, ((0, 0), (0, len(added)))), old.constants, old.pivots
        ),
        correlations=(*structure.correlations, *arrows),
    )
    return replace(design, problem=replace(design.problem, structure=structure))
