"""Refits to resampled, simulated or reduced data. Each is one job, made of arrays."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import aligning_matrix
from lvmodels.core.clusters import copy_clusters
from lvmodels.core.problem import Problem, Section, Terms
from lvmodels.core.simulation import fresh_seed
from lvmodels.core.structure import Kind
from lvmodels.display.progress import progress_bar
from lvmodels.estimate.fit import Fit, Status
from lvmodels.estimate.fitting import refit
from lvmodels.exceptions import warn
from lvmodels.factor.rotated import rotated_alike
from lvmodels.inference.estimate import Estimate
from lvmodels.parallel import map_many_jobs
from lvmodels.spec.options import check_count, check_jobs, check_rng

Outcome = TypeVar("Outcome")

MOST_REPLICATES = 1_000_000
# Data leave a parameter loose if they leave the linear predictors uncertain by more than `_FAR`,
# and its standard error is this many times the original.
_LOOSE = 20
_FAR = 3
# At this uncertainty in the predictors, the original estimate had itself run off.
_ENDLESS = 100
# A loose SD or dispersion below this share of the original is on its way to zero.
_SHRUNK = 0.99
# Flat directions get this curvature, which makes their standard errors huge but finite.
_LEAST_CURVATURE = 1e-12


class Replicate(NamedTuple):
    values: Floats
    runaway: Bools  # parameters that grew until the likelihood was flat
    undetermined: Bools  # those of which the data say nothing


class _Spread(NamedTuple):
    errors: Floats  # standard errors, huge along flat directions; 1 where there is none to give
    units: Floats  # the change in each parameter that moves the linear predictors by about 1

    @classmethod
    def of(cls, jacobian: Floats, information: Floats) -> "_Spread":
        curvatures, axes = np.linalg.eigh(information)
        variances = 1 / np.maximum(np.abs(curvatures), _LEAST_CURVATURE)
        errors = np.sqrt(np.square(jacobian @ axes) @ variances)
        return cls(np.where(errors > 0, errors, 1.0), np.linalg.norm(jacobian, axis=1))


@dataclass(frozen=True, eq=False)
class Refitter:
    """Maximises other data as a fit was maximised."""

    fit: Fit
    start: Floats  # NaN where the automatic start should serve
    starts: int

    @classmethod
    def of(cls, estimate: Estimate, starts: int | None = None, ml: bool = False) -> "Refitter":
        """With ``ml``, by maximum likelihood even if the fit is by REML."""
        check_count("starts", starts)
        if not estimate.converged:
            raise ValueError(
                "This fit did not converge, so replicates have no estimate to be compared with. "
                "Refit with a larger maxiter, other start_params or a simpler model."
            )
        maximum = estimate.ml if ml else estimate.maximum
        structure = estimate.model_design.problem.structure
        # At an edge or far out the likelihood is flat, and would hold a refit where it began.
        stuck = np.zeros(len(maximum.values), dtype=bool)
        stuck[[*maximum.boundary, *estimate.findings.undetermined]] = True
        correlations = structure.of_kind(Kind.CORR)
        stuck |= correlations & (stuck & correlations).any()
        of_errors = structure.of_kind(Kind.ERROR_CORR)
        stuck |= of_errors & (stuck & of_errors).any()
        return cls(maximum, np.where(stuck, np.nan, maximum.values), starts or 1)

    def maximum(self, problem: Problem, rng: Any = None, cold: bool = False) -> Fit | str:
        """The fit, or why there is none."""
        return self._maximum(without_empty_categories(problem)[0], rng, cold)

    def replicate(self, problem: Problem, rng: Any = None) -> Replicate | str:
        """The estimates with the original's signs and order of classes, or why there are none."""
        problem, origin = without_empty_categories(problem)
        fit, target = self._maximum(problem, rng, cold=False), self.fit.values
        if isinstance(fit, str):
            return fit
        old = _Spread.of(_finite(self.fit.jacobian), self.fit.information)
        matrix = aligning_matrix(problem, fit.values, target, old.errors)[origin]
        new = _Spread.of(matrix @ _finite(fit.jacobian), fit.information)
        values, endless = matrix @ fit.values, old.errors > _ENDLESS * old.units
        endless[list(self.fit.boundary)] = True
        loose = new.errors > _FAR * new.units
        loose &= new.errors > np.where(endless, _ENDLESS * new.units, _LOOSE * old.errors)
        distance = np.abs(values - target)
        if not fit.converged:
            loose |= distance > _FAR**2 * np.maximum(old.errors, old.units)
        moved = endless | (distance > _FAR * np.minimum(old.errors, old.units))
        # The likelihood also flattens towards the edge of a range, where estimates are finite.
        positive = problem.structure.of_kind(Kind.SD, Kind.DISPERSION, Kind.PROBABILITY)
        at_edge = matrix[:, list(fit.boundary)].any(axis=1) | (
            moved & problem.structure.of_kind(Kind.CORR, Kind.ERROR_CORR, Kind.DECAY)
        )
        at_edge |= positive & (endless | (values < _SHRUNK * target))
        loose &= (new.units > 0) & ~at_edge
        return Replicate(values, loose & moved, loose & ~moved)

    def _maximum(self, problem: Problem, rng: Any, cold: bool) -> Fit | str:
        start, starts = (None, None) if cold else (self.start, self.starts)
        try:
            fit = refit(self.fit, problem, start=start, starts=starts, rng=rng)
        except ValueError as error:
            return str(error)
        # Leaving out the estimates that run off would cut one tail from the replicates.
        if fit.status is Status.DIVERGED:
            return fit
        if not fit.converged:
            return fit.message
        promised = self.fit.options.integration == "auto" and self.fit.integration.accurate
        if promised and not fit.integration.accurate:
            return "the integration did not reach its usual accuracy"
        return fit


def _finite(jacobian: Floats) -> Floats:
    return np.where(np.isfinite(jacobian), jacobian, 0)


def replicate_params(estimate: Estimate, replicates: dict[int, Replicate], count: int) -> Floats:
    """(count, params): NaN for what is not determined, and infinite for what ran off."""
    estimated, no_error = estimate.parameters.estimated, estimate.bse.isna().to_numpy()
    shape = (count, len(estimate.values))
    table, runaway = np.full(shape, np.nan), np.zeros(shape, dtype=bool)
    for number, replicate in replicates.items():
        table[number] = rotated_alike(estimate, replicate.values)
        table[number, np.flatnonzero(replicate.undetermined)] = np.nan
        runaway[number, np.flatnonzero(replicate.runaway)] = True
    table, runaway = table[:, estimated], runaway[:, estimated]
    change = table - np.where(no_error, 0, estimate.values[estimated])
    table = np.where(runaway, np.copysign(np.inf, change), table)
    # Replicates of what is not identified would only echo their starts; an edge can move.
    return np.where(no_error & ~np.isin(estimated, estimate.fit.boundary), np.nan, table)


# ---- The data of a refit


def recounted(problem: Problem, frequency: Floats) -> Problem:
    """The problem in which the clusters have these frequencies, some of them zero."""
    if not problem.nested:  # its integrators take no weights of clusters
        part = copy_clusters(problem, [frequency.astype(int)]).problem
        return replace(part, sections=tuple(section for section in part.sections if len(section.y)))
    kept = frequency > 0
    part = copy_clusters(problem, [kept]).problem
    top = replace(part.clusters, frequency=frequency[kept])
    sections = tuple(section for section in part.sections if len(section.y))
    return replace(part, levels=(top, *part.levels[1:]), sections=sections)


def without_empty_categories(problem: Problem) -> tuple[Problem, Ints]:
    """The problem less the cut above each such category, and whose value each parameter takes.

    The two cuts beside an empty category meet at the maximum. Left in the model they would cross,
    since no observation keeps them apart, and the likelihood would rise without limit.
    """
    origin = np.arange(len(problem.structure.parameters))
    responses: dict[bytes, list[int]] = {}  # sections, by the parameters of their cuts
    for number, section in enumerate(problem.sections):
        if section.family.cumulative:
            cuts = [_cut_parameters(section, cut) for cut in range(section.family.n_cuts)]
            responses.setdefault(np.concatenate(cuts).tobytes(), []).append(number)
    every = np.frombuffer(b"".join(responses), dtype=problem.terms.parameter.dtype)
    in_others = np.bincount(every, minlength=len(origin)) > 1
    sections, equations = list(problem.sections), problem.structure.restrictions.matrix
    for numbers in responses.values():
        seen = np.unique(np.concatenate([sections[number].y for number in numbers])).astype(int)
        for category in np.setdiff1d(np.arange(seen[0], seen[-1]), seen)[::-1]:
            below, above = (_cut_parameters(sections[numbers[0]], category + k) for k in (-1, 0))
            # A cut that is tied to another item's, or shared with another group, stays in place.
            if not (equations[:, above].any() or in_others[above].any()) and len(above) == len(
                below
            ):
                merged = np.arange(len(origin))
                merged[above] = below
                origin = merged[origin]
                for number in numbers:
                    sections[number] = _without_category(sections[number], category)
    return replace(problem, sections=tuple(sections)), origin


def _in_cut(section: Section, cut: int) -> Bools:
    columns = section.predictors[section.family.cuts][cut].columns
    return (section.terms.column >= columns.start) & (section.terms.column < columns.stop)


def _cut_parameters(section: Section, cut: int) -> Ints:
    return np.unique(section.terms.parameter[_in_cut(section, cut)])


def _without_category(section: Section, category: int) -> Section:
    place, kept = section.family.cuts.start + category, ~_in_cut(section, category)
    start, width = section.predictors[place].start, section.predictors[place].design.shape[1]
    terms = Terms(*(field[kept] for field in section.terms))
    later = (own._replace(start=own.start - width) for own in section.predictors[place + 1 :])
    return replace(
        section,
        family=section.family.with_categories(section.family.n_cuts),
        predictors=(*section.predictors[:place], *later),
        terms=terms._replace(column=terms.column - width * (terms.column >= start)),
        y=section.y - (section.y > category),
    )


# ---- Running many


def seeds(nrep: Any, rng: Any) -> list[Any]:
    """A seed for each replicate, which depends only on ``rng`` and the replicate's number."""
    check_count("nrep", nrep or 0, least=2)
    if nrep > MOST_REPLICATES:
        raise ValueError(f"nrep={nrep:,} is past the limit of {MOST_REPLICATES:,}. Use fewer.")
    entropy = fresh_seed(check_rng(rng))
    return [(*entropy, number) for number in range(nrep)]


def run_refits(
    title: str,
    job: Callable[[Any], Outcome | str],
    items: Sequence[Any],
    n_jobs: int | None,
    disp: bool | None,
) -> tuple[dict[int, Outcome], dict[str, int]]:
    """The outcomes by number, and how many jobs failed for each reason, which they give as text."""
    check_jobs(n_jobs)
    failures = Counter[str]()
    with progress_bar(disp, title, len(items)) as advance:

        def done(outcome: Outcome | str) -> None:
            if isinstance(outcome, str):
                failures[outcome] += 1
            advance(f"{failures.total()} failed")

        outcomes = map_many_jobs(job, items, n_jobs, done)
    if failures:
        warn(failure_text(failures, len(items)), ConvergenceWarning)
    kept = {number: one for number, one in enumerate(outcomes) if not isinstance(one, str)}
    return kept, dict(failures.most_common())


def failure_text(failures: dict[str, int], total: int) -> str:
    reasons = "; ".join(f"{count:,} because {why.rstrip('.')}" for why, count in failures.items())
    return f"{sum(failures.values()):,} of {total:,} refits failed and are left out: {reasons}."
