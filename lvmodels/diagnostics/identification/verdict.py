"""A diagnosis of identification in words, and the report that models and results both give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.parameterisation import k_params
from lvmodels.core.problem import Problem
from lvmodels.core.roles import rotating
from lvmodels.core.structure import Kind, Structure
from lvmodels.core.weights import weight_scale
from lvmodels.design.design import Design
from lvmodels.diagnostics.identification.anchors import weak_anchors
from lvmodels.diagnostics.identification.diagnosis import (
    Cause,
    Diagnosis,
    Flatness,
    diagnose_fit,
    diagnose_model,
)
from lvmodels.diagnostics.identification.offers import against_running, without_constants
from lvmodels.diagnostics.identification.unbounded import Degeneracy, find_degeneracies
from lvmodels.display.labels import listed
from lvmodels.display.tables import Report, Table
from lvmodels.estimate.fit import Fit, Status
from lvmodels.inference.estimate import Estimate, Findings, cached
from lvmodels.parallel import threads

IDENTIFIED = "identified"
EMPIRICAL = "empirically underidentified"
UNDERIDENTIFIED = "underidentified"
UNCHECKED = "unchecked"

# A warning spells out this many constraints, and the report all of them.
_MOST_SHOWN = 4
_STRONGEST_PAIRS = 5
# Correlations that agree to so many decimals come from tied parameters.
_TIED_DECIMALS = 12
# A flat direction that moves the printed parameters by under this share of their units is unseen.
_NO_MOVEMENT = 1e-6


class Verdict(NamedTuple):
    """A diagnosis in words. Its fields are part of the saved format."""

    status: str
    rank: int
    k_params: int
    flat_parameters: list[str]
    flat_directions: list[str]
    remedy: list[str]
    advice: str
    at_edge: list[str]

    @classmethod
    def of(
        cls, design: Design, diagnosis: Diagnosis, degeneracies: Sequence[Degeneracy] = ()
    ) -> "Verdict":
        structure = design.problem.structure
        cautions = [_degenerate(structure, one) for one in degeneracies] + list(design.cautions)
        count, names = k_params(structure), structure.names
        rank = count - diagnosis.deficiency
        faults = [one for one in diagnosis.found if one.cause is not Cause.BOUNDARY]
        flat = {number for one in faults for number in np.flatnonzero(one.moving)}
        flat.update(*(np.flatnonzero(one.dispersions) for one in degeneracies))
        moving = {number for one in diagnosis.found for number in np.flatnonzero(one.moving)}
        pivots, mixed = diagnosis.remedy, rotating(structure)
        remedy = [f"{names[p]} = {value:.5g}" for p, value in pivots.items() if not mixed[p]]
        running = [number for one in faults for number in _running(design.problem, one)]
        prior = against_running(design, running) if running else ""
        return cls(
            UNDERIDENTIFIED if rank < count else EMPIRICAL if faults or cautions else IDENTIFIED,
            rank,
            count,
            [names[number] for number in sorted(flat)],
            [*cautions, *(_sentence(structure, fault, rank, count) for fault in faults)],
            remedy,
            _advice(remedy, prior, len(remedy) < len(pivots), bool(faults and structure.mixtures)),
            [names[number] for number in sorted(moving - flat)],
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.status == IDENTIFIED:
            return ()
        sentences = self.flat_directions[:_MOST_SHOWN]
        if more := len(self.flat_directions) - len(sentences):
            sentences.append(f"identification() lists {more:,} more.")
        return (" ".join([f"The model is {self.status}.", *sentences, self.advice]).strip(),)

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.at_edge:
            return ()
        return (
            f"A probability or a rate is estimated at its limit, so the size of "
            f"{listed(self.at_edge)} is arbitrary. This is common, and no fault of the model.",
        )


def _degenerate(structure: Structure, found: Degeneracy) -> str:
    if not found.unbounded:
        return f"The items cannot have independent errors, since {found.cause}. {found.advice}"
    names = [structure.names[number] for number in np.flatnonzero(found.dispersions)]
    return f"No residual variation is left for {listed(names)}, since {found.cause}. {found.advice}"


def _sentence(structure: Structure, fault: Flatness, rank: int, count: int) -> str:
    moving = [structure.names[number] for number in np.flatnonzero(fault.moving)]
    if fault.cause is Cause.RANK:
        return (
            f"Its rank is {rank:,} for {count:,} free parameters: {listed(moving)} can change"
            f"{' together' * (len(moving) > 1)} without changing the distribution of the data."
        )
    if fault.cause is Cause.SEPARATION:
        return (
            "Some responses are predicted perfectly (separation), so the data set no limit to "
            f"{listed(moving)}."
        )
    pivot = structure.parameters[fault.pivots[0]]
    others = [name for name in moving if name != pivot.name]
    company = f", along with {listed(others)}" if others else ""
    if fault.cause is Cause.DIVERGENCE:
        return f"The likelihood never falls as {pivot.name} diverges{company}."
    if fault.cause is Cause.RIDGE:
        return f"The likelihood of these data barely changes as {pivot.name} moves{company}."
    subject = pivot.name if pivot.kind is Kind.SD else f"the size of {pivot.name}"
    return (
        f"The likelihood is almost flat: the data give {subject} no upper limit. "
        + f"It moves with {listed(others)}." * bool(others)
    ).strip()


def _running(problem: Problem, fault: Flatness) -> list[int]:
    """The parameters that a prior would have to hold back."""
    if fault.cause is not Cause.SEPARATION:
        return [] if fault.cause is Cause.RANK else fault.pivots
    return without_constants(problem, np.flatnonzero(fault.moving).tolist())


def _advice(remedy: list[str], prior: str, incomplete: bool, has_classes: bool) -> str:
    advice = []
    if remedy:
        shown = repr(remedy) if len(remedy) <= _MOST_SHOWN else "identification().remedy"
        advice.append(f"One remedy is model.constrain({shown}).")
    if prior:
        advice.append(f"{'Another' if remedy else 'One remedy'} is a weak prior: {prior}.")
    if incomplete:
        advice.append(
            "Exploratory loadings take no constraints: use fewer factors, or leave out the items "
            "concerned."
        )
    if has_classes:
        advice.append("Fewer classes may serve better.")
    return " ".join(advice)


class Identification:
    """Whether the parameters of a model can be told apart.

    Attributes
    ----------
    status : {"identified", "empirically underidentified", "underidentified", "unchecked"}
        The second means that other data at this design could determine what these do not. The
        last means that the check of a fit failed, as for lack of memory.
    rank : int
        Of the map from the parameters to the distribution of the data, at generic points.
    k_params : int
        The free parameters.
    flat_parameters : list of str
        The parameters that are not determined.
    flat_directions : list of str
        What is wrong, in a sentence for each fault.
    remedy : list of str
        Constraints for ``model.constrain``; empty if none is needed.
    eigenvalues : ndarray or None
        Of the observed information, largest first, on the printed scale with one coordinate for
        each tied group. Parameters on the boundary are left out. None before fitting.
    condition_number : float or None
        The square root of the largest eigenvalue over the smallest. It depends on the units of
        the data, so `status` does not use it.
    param_corr : DataFrame or None
        The correlations of the estimates.
    """

    def __init__(
        self,
        verdict: Verdict,
        eigenvalues: Floats | None = None,
        param_corr: pd.DataFrame | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self._notes = [verdict.advice, *notes]
        self.status, self.rank, self.k_params = verdict.status, verdict.rank, verdict.k_params
        self.flat_parameters = list(verdict.flat_parameters)
        self.flat_directions = list(verdict.flat_directions)
        self.remedy = list(verdict.remedy)
        self.eigenvalues, self.param_corr = eigenvalues, param_corr
        self.condition_number: float | None = None
        if eigenvalues is not None:
            ends = eigenvalues[[0, -1]] if len(eigenvalues) else np.ones(2)
            largest, least = np.sqrt(ends).tolist()
            self.condition_number = largest / least if least else np.inf

    def summary(self) -> Report:
        """The verdict, its evidence and the remedy, to print or export."""
        facts = [["Status:", self.status], ["Rank:", f"{self.rank:,} of {self.k_params:,}"]]
        if self.eigenvalues is not None and len(self.eigenvalues):
            facts += [
                ["Condition number:", f"{self.condition_number:.4g}"],
                ["Eigenvalues:", f"{self.eigenvalues[-1]:.3g} to {self.eigenvalues[0]:.3g}"],
            ]
        if self.remedy:
            facts.append(["Remedy:", ", ".join(self.remedy)])
        tables = [Table("Identification", facts)]
        if self.param_corr is not None and len(pairs := _strongest_pairs(self.param_corr)):
            tables.append(Table.from_frame("Most strongly correlated estimates", pairs))
        notes = [*self.flat_directions, *self._notes]
        return Report(tables, filter(None, notes))

    def __repr__(self) -> str:
        return f"<Identification: {self.status}, rank {self.rank} of {self.k_params}>"


def _strongest_pairs(corr: pd.DataFrame) -> pd.DataFrame:
    first, second = np.triu_indices(len(corr), 1)
    values = corr.to_numpy()[first, second]
    untied = np.flatnonzero(np.abs(values) < 1 - 10.0**-_TIED_DECIMALS)
    # Members of a tied group repeat each other's correlations.
    distinct = untied[np.unique(values[untied].round(_TIED_DECIMALS), return_index=True)[1]]
    chosen = distinct[np.argsort(-np.abs(values[distinct]))[:_STRONGEST_PAIRS]]
    labels = [f"{corr.index[first[pair]]} and {corr.index[second[pair]]}" for pair in chosen]
    return pd.DataFrame({"correlation": values[chosen]}, index=labels)


def model_identification(design: Design) -> Identification:
    """Whether any responses at this design could determine the parameters.

    The rank is that of the map from the parameters to the distribution of the data, at generic
    points. A model of full rank may still be empirically underidentified, which only
    `LatentResults.identification` can tell.

    Returns
    -------
    Identification
        Its ``remedy`` fixes parameters at the customary 0 or 1.

    Examples
    --------
    >>> import lvmodels as lv
    >>> model = lv.FactorModel.from_formula(
    ...     "y1 + y2 ~ 1", lv.datasets.load_influenza(), factors=1, family="binomial",
    ...     freq_weights="count")
    >>> model.identification()
    <Identification: underidentified, rank 3 of 4>
    """
    with threads():
        return Identification(Verdict.of(design, diagnose_model(design.problem)))


def checked(design: Design, fit: Fit) -> tuple[Fit, Findings]:
    """The check that follows every fit. A fit that has no finite maximum has not converged."""
    return _examine(design, fit)[:2]


def _examine(design: Design, fit: Fit) -> tuple[Fit, Findings, Verdict]:
    problem, none = design.problem, Diagnosis(0, [], {})
    try:
        degeneracies = [
            one for one in find_degeneracies(design, fit) if not _held(problem, fit, one)
        ]
        if any(one.reached for one in degeneracies):
            diagnosis, flat = none, fit.information[:, :0]
            undetermined = np.isnan(problem.structure.restrictions.fixed)
        else:
            diagnosis, flat, undetermined = diagnose_fit(problem, fit)
        anchors = weak_anchors(problem, fit, undetermined)
    except (MemoryError, ValueError) as error:  # a finished fit is worth more than its check
        reason = "too little memory." if isinstance(error, MemoryError) else error
        message = f"Identification could not be checked: {reason}"
        unchecked = Verdict.of(design, none)._replace(status=UNCHECKED, flat_directions=[message])
        return fit, Findings(fit.information[:, :0], (), (message,)), unchecked
    causes = [one.cause for one in degeneracies if one.unbounded] + [
        f"{problem.structure.names[one.pivots[0]]} diverges"
        for one in diagnosis.found
        if one.cause is Cause.DIVERGENCE
    ]
    if causes:
        is_sure = problem.nested or not degeneracies  # crossed groups cannot resolve a tiny sigma
        claim = "there is no finite maximum" if is_sure else "no maximum can be found"
        message = f"{claim}, since {listed(causes, '; ')}"
        fit = replace(fit, status=Status.DIVERGED, message=message)
    elif fit.converged and (steep := [one for one in diagnosis.found if one.overshoot > 1]):
        culprit = steep[0].pivots[0]
        name = (
            "a loading"
            if rotating(problem.structure)[culprit]
            else problem.structure.names[culprit]
        )
        message = f"{name} grew too large for any rule, so there may be no finite maximum"
        fit = replace(fit, status=Status.DIVERGED, message=message, culprit=culprit)
    words = Verdict.of(design, diagnosis, degeneracies)
    notes = (*words.notes, *anchors, *_note_on_infinite(design, fit))
    lacking = tuple(np.flatnonzero(undetermined).tolist())
    return fit, Findings(flat, lacking, words.warnings, notes), words


def _held(problem: Problem, fit: Fit, found: Degeneracy) -> bool:
    """Whether priors keep these dispersions from zero."""
    priors = problem.structure.priors
    own = set(np.flatnonzero(found.dispersions).tolist()) - set(fit.boundary)
    is_sound = fit.converged and found.unbounded and not found.reached
    return bool(priors and is_sound and own & priors.by_parameter.keys())


def infinite_dispersions(design: Design, fit: Fit) -> list[int]:
    """Those at the upper edge, such as a gamma's shape. Others there are zero, or at a prior's."""
    structure = design.problem.structure
    held = structure.priors.by_parameter if structure.priors else ()
    return [
        number
        for number in fit.boundary
        if (own := structure.parameters[number]).kind is Kind.DISPERSION
        and fit.values[number] > 1
        and not any(design.responses[k].family.unwrapped.normal for k in own.responses)
        and number not in held
    ]


def _note_on_infinite(design: Design, fit: Fit) -> list[str]:
    names = [design.problem.structure.names[k] for k in infinite_dispersions(design, fit)]
    note = (
        f"The estimate of {listed(names)} is infinite, and the other estimates stand. In params, a "
        "large value that gives the same fit stands for it."
    )
    return [note] if names else []


def identification(estimate: Estimate) -> Identification:
    """Whether these data determine the parameters; if not, which ones, why, and a remedy.

    The diagnostics are those of Rabe-Hesketh and Skrondal (2001), Biometrics 57.

    Returns
    -------
    Identification

    Examples
    --------
    >>> import lvmodels as lv
    >>> results = lv.FactorModel.from_formula(
    ...     "y1 + y2 + y3 + y4 ~ 1", lv.datasets.load_influenza(), factors=1,
    ...     family="binomial", freq_weights="count").fit()
    >>> results.identification()
    <Identification: identified, rank 8 of 8>
    """
    fit, index = estimate.fit, estimate.parameters.index
    left_out = [*fit.boundary, *np.flatnonzero(~np.isfinite(fit.jacobian).all(axis=1))]
    rows = np.setdiff1d(estimate.design.problem.structure.restrictions.free, left_out)
    eigenvalues = _printed_eigenvalues(
        fit.information / fitted_weight_scale(estimate), fit.jacobian[rows], estimate.findings.flat
    )
    corr = estimate.cov_params / np.outer(estimate.bse, estimate.bse)
    param_corr = pd.DataFrame(corr, index, index)
    return Identification(verdict(estimate), eigenvalues, param_corr, estimate.findings.notes)


def on_boundary(estimate: Estimate) -> list[str]:
    """The parameters estimated at the edge of their range.

    Such are an SD of zero, and the log-odds of no inflation, or of a certainty in a latent class.
    """
    names = [estimate.parameters.names[number] for number in estimate.fit.boundary]
    return list(
        dict.fromkeys(names + (verdict(estimate).at_edge if estimate.findings.notes else []))
    )


@cached
def verdict(estimate: Estimate) -> Verdict:
    """Results keep only the findings, so a fit that had any is diagnosed again."""
    if estimate.kept:
        return Verdict(**estimate.kept.verdict)
    design, fit = estimate.model_design, estimate.maximum
    if not (estimate.findings.warnings or estimate.findings.notes):
        return Verdict.of(design, Diagnosis(0, [], {}))
    with threads():
        return _examine(design, fit)[2]


def identified_rank(estimate: Estimate) -> int:
    """The free parameters, less those that no sample could determine."""
    return verdict(estimate).rank if estimate.findings.warnings else estimate.k_params


def fitted_weight_scale(estimate: Estimate) -> float:
    """The `weight_scale` of the fitted rows, even after they are removed."""
    kept = estimate.kept
    return kept.weight_scale if kept else weight_scale(estimate.model_design.problem)


def _printed_eigenvalues(information: Floats, jacobian: Floats, flat: Floats) -> Floats:
    """In descending order, with a zero for each ``flat`` direction.

    ``jacobian`` has a row for each coordinate of the printed scale. There may be more than the
    information has, as with rotated loadings, or fewer, if some are left out.
    """
    if not np.isfinite(information).all():
        return np.full(len(information), np.nan)
    firm = np.linalg.qr(flat, mode="complete")[0][:, flat.shape[1] :]
    curvatures, axes = np.linalg.eigh(firm.T @ information @ firm)
    # A root of the covariance keeps the digits that parameters in very different units need.
    root = jacobian @ firm @ axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-300))
    moved, sizes, _ = np.linalg.svd(jacobian @ flat, full_matrices=False)
    moved = moved[:, sizes > _NO_MOVEMENT * np.linalg.norm(moved.T @ jacobian, axis=1)]
    spreads = np.linalg.svd(root - moved @ (moved.T @ root), compute_uv=False)
    with np.errstate(divide="ignore", over="ignore"):
        eigenvalues = spreads[: len(jacobian) - moved.shape[1]][::-1] ** -2.0
    return np.append(eigenvalues, np.zeros(moved.shape[1]))
