"""The maximum of the likelihood times the priors.

One climb finds it if the priors are smooth there. But a mode may lie at a `Corner`, where Newton's
method cannot settle. So each corner's ``min(least * t, most * t)`` is replaced by a spring::

    min over least <= force <= most of  force * t + (force - multiplier)**2 / (2 * stiffness)

This has the true slope wherever the force is at a limit. Otherwise the climb is repeated with the
force as the multiplier and a stiffer spring: the method of multipliers (Bertsekas 1982).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints
from lvmodels.core.canonical import favoured
from lvmodels.core.linear_algebra import inverse_root, solve_scaled
from lvmodels.core.prepare import prepare
from lvmodels.core.priors import Priors
from lvmodels.core.problem import Problem, constrained
from lvmodels.core.recentring import recentre
from lvmodels.core.roles import Roles
from lvmodels.core.structure import Kind
from lvmodels.core.weights import weight_scale
from lvmodels.estimate.criterion import Term
from lvmodels.estimate.fit import SAME_MAXIMUM, Fit, Status
from lvmodels.estimate.objective import Objective
from lvmodels.estimate.starts.values import nearest_feasible, start_values
from lvmodels.families.declarations import Range
from lvmodels.integrate.integrator import Integrator

Extra = TypeVar("Extra")

# An end of the support starts with this stiffness for each squared interquartile range.
_FIRST_STIFFNESS = 4.0
# Each round multiplies the curvature at a corner by this, and the margins by the next.
_STIFFER, _CLOSER = 30.0, 0.01
# Three or four rounds are usual.
_MOST_ROUNDS = 12
# A corner has stalled a climb if it lies within this share of Newton's step.
_BLOCKING = 0.5
# An estimate within this many standard errors of a corner is at it.
_AT_CORNER, _AT_CORNER_BY_DRAWS = 1e-3, 0.2
# A parameter at a corner keeps this share of its variance, so that the others' are given it. One
# that keeps under the next is tied to it.
_HELD, _TIED = 1e-7, 1e-5
# A climb towards an SD of zero starts at this share of its typical size.
_NEXT_TO_NONE = 0.05


@dataclass(frozen=True, eq=False)
class LogPrior(Term):
    """The log-density of `Structure.priors`, with a spring for each corner.

    Sampling weights count as if their mean were 1, so that their scale does not weaken it.
    """

    numbers: Ints  # the parameter of each corner
    corners: Floats  # (4, corners): the fields of each `Corner`
    stiffness: Floats
    multiplier: Floats
    closeness: float = 1.0  # for `Prior.smooth`

    @classmethod
    def of(cls, problem: Problem, priors: Priors) -> "LogPrior":
        free = np.isnan(problem.structure.restrictions.fixed)
        own = [(n, one) for n, one in priors.by_parameter.items() if free[n]]
        table = [(n, prior.spread, *corner) for n, prior in own for corner in prior.corners]
        numbers, spread, *corners = np.reshape(table, (-1, 6)).T
        numbers, jump = numbers.astype(int), corners[2] - corners[1]
        # A kink starts out rounded over the whole region that the first steps may cross.
        width = np.maximum(spread, 1 / Roles(problem).sizes[numbers]) if table else spread
        stiffness = np.where(np.isinf(jump), _FIRST_STIFFNESS / spread**2, jump / (2 * width))
        return cls(numbers, np.array(corners), stiffness, np.zeros(len(numbers)))

    def springs(self, values: Floats) -> tuple[Floats, Floats, Bools]:
        """Each corner's ``t`` and force, and whether that is short of its limits."""
        at, least, most, _ = self.corners
        gap = values[self.numbers] - at
        force = (self.multiplier - self.stiffness * gap).clip(least, most)
        return gap, force, (least < force) & (force < most)

    @np.errstate(all="ignore")
    def at(
        self, objective: Objective, rule: Integrator | None, theta: Floats
    ) -> tuple[float, Floats, Floats]:
        priors = objective.parameterisation.structure.priors
        assert priors is not None
        printed = priors.printed(objective.parameterisation.printed(theta))
        logs = np.zeros((3, len(printed.value)))
        for prior, numbers in priors.shared:
            logs[:, numbers] = prior.smooth(printed.value[numbers], self.closeness)
        gap, force, taut = self.springs(printed.value)
        # `smooth` has the kinks, but runs on past the ends.
        surplus = force - np.nan_to_num(np.where(gap < 0, *self.corners[2:0:-1]), False, 0, 0, 0)
        energy = surplus * gap + (force - self.multiplier) ** 2 / (2 * self.stiffness)
        np.add.at(logs.T, self.numbers, np.transpose([energy, surplus, -self.stiffness * taut]))
        values, slopes, bends = logs * objective.prepared.weight_scale
        chain = printed.slope[:, priors.numbers]
        hessian = (chain * bends[priors.numbers]) @ chain.T + printed.curvature(slopes)
        return values.sum(), chain @ slopes[priors.numbers], hessian


def posterior_mode(
    problem: Problem, climb: Callable[..., tuple[Fit, Extra]], noisy: bool = False
) -> tuple[Fit, Extra]:
    """What ``climb()`` gives, under any priors that the problem has.

    It must take the keywords ``terms``, ``start`` and ``starts``. ``noisy`` is for Monte Carlo.
    """
    structure = problem.structure
    priors, fixed = structure.priors, structure.restrictions.fixed
    if priors is None:
        return climb()
    tolerance = _AT_CORNER_BY_DRAWS if noisy else _AT_CORNER
    for number in priors.numbers[~np.isnan(fixed[priors.numbers])].tolist():
        if priors.excludes(number, fixed[number]):
            raise ValueError(f"The prior on {structure.names[number]} excludes {fixed[number]:g}.")

    def rounds(term: LogPrior, fit: Fit, extra: Extra) -> tuple[_Round, Extra, int]:
        """From a first climb on: the last round, what came with it, and the steps of all."""
        last, steps = _Round(problem, priors, term, fit), fit.iterations
        for _ in range(_MOST_ROUNDS):
            is_lost = last.fit.status in (Status.OUT_OF_STEPS, Status.DIVERGED)
            if is_lost or last.is_settled(tolerance):
                return last, extra, steps
            term, start = last.following()
            fit, extra = climb(terms=(term,), start=_in_range(problem, start), starts=None)
            last, steps = _Round(problem, priors, term, fit), steps + fit.iterations
        message = "it kept moving at a kink or an end of a prior"
        last.fit = replace(last.fit, status=Status.STALLED, message=message)
        return last, extra, steps

    term = LogPrior.of(problem, priors)
    first, extra = climb(terms=(term,))
    last, extra, steps = rounds(term, first, extra)
    best = last.concluded()
    for start in last.uncorrelated():
        found = climb(terms=(term,), start=_in_range(problem, start), starts=None)
        rival, other, taken = rounds(term, *found)
        # A fit that converged gives way to one that did not only if that is clearly higher.
        margin = SAME_MAXIMUM * (best.converged - rival.fit.converged + 0.1)
        if (fit := rival.concluded()).criterion > best.criterion + margin:
            best, last, extra, steps = fit, rival, other, taken
    for number in set(best.vanished) & priors.by_parameter.keys():
        if priors.by_parameter[number].poles:
            raise ValueError(
                f"The prior on {structure.names[number]} is infinite at 0, and these data let the "
                "estimate run there. Use a finite density, such as a gamma of shape 1 or more."
            )
    for term, start in last.zero_sds():
        fit, other = climb(terms=(term,), start=start, starts=None)
        rival = _Round(problem, priors, term, fit)
        if rival.is_settled(tolerance) and (fit := rival.concluded()).criterion > best.criterion:
            best, extra = fit, other
    options = replace(best.options, starts=first.options.starts)
    best = replace(best, options=options, start_loglikes=first.start_loglikes)
    return best if noisy else replace(best, iterations=steps), extra


def _in_range(problem: Problem, values: Floats) -> Floats:
    """A move to a corner may leave the correlations without a valid matrix."""
    structure = problem.structure
    if not structure.has_prior[structure.of_range(Range.CORRELATION)].any():
        return values
    return nearest_feasible(Roles(problem), values)


def _start_without(problem: Problem, absent: list[int]) -> Floats:
    """The automatic start of the model in which these parameters are zero."""
    simpler = recentre(constrained(problem, dict.fromkeys(absent, 0.0)))
    return simpler.printed(start_values(prepare(simpler.problem).problem))


class _Round:
    """The end of one climb, and how it lies to the corners and the margins."""

    def __init__(self, problem: Problem, priors: Priors, term: LogPrior, fit: Fit) -> None:
        self.fit, self._priors, self._term, self._scale = fit, priors, term, weight_scale(problem)
        self._problem = problem
        self._gap, self._force, self._taut = term.springs(fit.values)
        self._mirrored = term.corners[3] > 0
        #: (parameters, corners)
        self._covariance = self._covariances(fit.information, term.numbers)
        self._variance = self._covariance[term.numbers, np.arange(len(term.numbers))]
        self._blocking, self._entry = self._corners_ahead()
        self._relabelled = favoured(problem, fit.values)
        self._clear = fit.values.copy()  # of the margins that the next round would have
        self._in_margin = False
        for prior, numbers in priors.shared:
            own, margins = fit.values[numbers], prior.margins * term.closeness * [1, -1]
            low, high = np.where(margins, prior.ends + margins, [-np.inf, np.inf])
            if (within := (own < low) | (own > high)).any():
                self._in_margin = True
                self._clear[numbers[within]] = own[within].clip(*(prior.ends + margins / 10))

    def is_settled(self, tolerance: float) -> bool:
        loose = self._loose(tolerance)
        return not (
            loose.any()
            or self._blocking.any()
            or self._in_margin
            or self._relabelled is not self.fit.values
        )

    def following(self) -> tuple[LogPrior, Floats]:
        """The next round's term, and its start: at each corner that could hold its parameter."""
        term, (_, least, most, _) = self._term, self._term.corners
        if self._relabelled is not self.fit.values:
            return term, self._relabelled
        if self._blocking.any():
            ahead = self._blocking
            return term, self.fit.values + self._covariance[:, ahead] @ self._pull(
                ahead, self._entry
            )
        multiplier, held = np.where(self._mirrored, 0, self._force), self._taut & ~self._mirrored
        multiplier[held] = term.multiplier[held] + self._pull(held)
        held &= (least < multiplier) & (multiplier < most)
        term = replace(
            term,
            stiffness=self._stiffer(self._loose(_AT_CORNER)),
            multiplier=multiplier.clip(least, most),
            closeness=term.closeness * (_CLOSER if self._in_margin else 1),
        )
        return term, self._clear + self._covariance[:, held] @ self._pull(held)

    def zero_sds(self) -> list[tuple[LogPrior, Floats]]:
        """A prior that falls from an SD of zero always has a mode there, which may be higher.

        The log-likelihood at zero is lower by an eighth of the squared z-statistic, or more.
        """
        term, gap = self._term, self._gap
        close = self._mirrored & ~self._taut & (8 * term.corners[2] * self._variance > gap)
        rounds = []
        for corner in np.flatnonzero(close & self.fit.converged):
            own, start = np.arange(len(gap)) == corner, self.fit.values.copy()
            stiffness = self._stiffer(own)
            start[term.numbers[corner]] = term.corners[2, corner] / stiffness[corner] / 10
            rounds.append((replace(term, stiffness=stiffness), start))
        return rounds

    def uncorrelated(self) -> Iterator[Floats]:
        """A strong correlation, as of a slope far from its origin, costs much under a prior.

        The mode where either variable has no variance is then higher, unless the log-likelihood
        there is lower by more, as `zero_sds` bounds it. A climb that met a corner may be far off.
        """
        structure, values = self._problem.structure, self.fit.values
        links = [link for link in structure.correlations if structure.has_prior[link.parameter]]
        if not links:
            return
        tied, roles = np.count_nonzero(structure.restrictions.matrix, axis=0), Roles(self._problem)
        variances = self._variances(self.fit.information)
        for number in sorted({end for link in links for end in link[:2]}):
            own = [link.parameter for link in structure.correlations if number in link[:2]]
            priors = {k: self._priors.by_parameter[k] for k in own if structure.has_prior[k]}
            saved = sum(one.logpdf(one.median) - one.logpdf(values[k]) for k, one in priors.items())
            sd = structure.variables[number].sd
            is_clear = self.fit.converged and 8 * saved * variances[sd] <= values[sd] ** 2
            is_clear &= not np.isin(own, self._term.numbers).any()
            if not (tied[[sd, *own]].any() or number in roles.loading_of or is_clear):
                start = _start_without(self._problem, [sd, *own])
                others = structure.of_kind(Kind.SD)
                start[sd] = _NEXT_TO_NONE * (start * roles.sizes)[others].max() / roles.sizes[sd]
                start[list(priors)] = [one.median for one in priors.values()]
                yield start

    def concluded(self) -> Fit:
        """The fit without its term's state, and with estimates at their corners held there."""
        fit, term, values = self.fit, self._term, self.fit.values
        held = self._taut & fit.converged & ~np.isin(term.numbers, fit.boundary)
        if held.any():
            numbers, move = term.numbers[held], self._covariance[:, held] @ self._pull(held)
            rows = fit.jacobian[numbers] / np.sqrt(_HELD * self._variance[held, None])
            information = fit.information + self._scale * rows.T @ rows
            before, after = (self._variances(one) for one in (fit.information, information))
            boundary = {*fit.boundary, *np.flatnonzero(after < _TIED * before).tolist()}
            values = values + move
            values[numbers] = term.corners[0, held]
            # At the mode of the springs, the likelihood's slope was minus that of the term.
            smooth = self._smooth(values, held) - self._smooth(fit.values, held)
            gain = self._force[held] @ self._gap[held] - smooth
            fit = replace(
                fit,
                values=values,
                loglike=fit.loglike + self._scale * gain,
                information=information,
                boundary=tuple(sorted(boundary)),
            )
        kept = [place for place, one in enumerate(fit.options.terms) if one is not term]
        return replace(
            fit,
            options=replace(fit.options, terms=tuple(fit.options.terms[k] for k in kept)),
            term_values=(
                *(fit.term_values[k] for k in kept),
                self._scale * self._priors.log_density(values),
            ),
        )

    def _loose(self, tolerance: float) -> Bools:
        return self._taut & (self._gap**2 > tolerance**2 * self._variance)

    def _corners_ahead(self) -> tuple[Bools, Floats]:
        """Those that stalled the climb, and for each the ``t`` at which its spring has just begun.

        Where the likelihood is flat, each step overshoots a spring whose curvature it cannot see.
        """
        term, (_, least, most, _) = self._term, self._term.corners
        if self.fit.status is not Status.STALLED:
            return np.zeros_like(self._taut), self._gap
        root = inverse_root(self._information(self.fit.information))
        step = self.fit.jacobian[term.numbers] @ root @ (self.fit.score @ root) / self._scale
        entry = (term.multiplier - self._force) / term.stiffness
        with np.errstate(all="ignore"):
            share = (entry - self._gap) / step
        depth = np.fmin(_AT_CORNER * self._variance**0.5, (most - least) / term.stiffness / 2)
        ahead = ~(self._taut | self._mirrored) & (share > 0) & (share < _BLOCKING)
        return ahead, entry + np.sign(step) * depth

    def _smooth(self, values: Floats, held: Bools) -> float:
        """The log-density less these kinks."""
        term, (at, _, most, _) = self._term, self._term.corners
        kinks = (np.nan_to_num(most, posinf=0) * held) @ np.abs(values[term.numbers] - at)
        each = (prior.smooth(values[own], term.closeness)[0] for prior, own in self._priors.shared)
        return float(kinks + sum(logs.sum() for logs in each))

    def _stiffer(self, chosen: Bools) -> Floats:
        with np.errstate(divide="ignore"):
            wanted = np.where(chosen & (self._variance > 0), _STIFFER / self._variance, 0)
        return np.maximum(self._term.stiffness, wanted)

    def _pull(self, held: Bools, gaps: Floats | float = 0.0) -> Floats:
        """The further forces that bring these parameters to these distances from their corners."""
        covariance = self._covariance[self._term.numbers[held]][:, held]
        return solve_scaled(covariance, (gaps - self._gap)[held])

    def _information(self, information: Floats) -> Floats:
        """For a mean sampling weight of 1, and fit to be inverted."""
        information = np.nan_to_num(information) / self._scale
        np.fill_diagonal(information, np.abs(information.diagonal()))
        return information

    def _root(self, information: Floats) -> Floats:
        """(parameters, coordinates): a root of the covariance."""
        return np.nan_to_num(self.fit.jacobian) @ inverse_root(self._information(information))

    def _covariances(self, information: Floats, numbers: Ints) -> Floats:
        if not len(numbers):
            return np.zeros((len(self.fit.values), 0))
        root = self._root(information)
        return root @ root[numbers].T

    def _variances(self, information: Floats) -> Floats:
        return np.square(self._root(information)).sum(axis=1)
