"""The default fit: climbing and refining the rule in turn, until a finer one changes nothing."""

from dataclasses import replace

import numpy as np

from lvmodels.arrays import Bools, Floats
from lvmodels.core.differentiation import differences
from lvmodels.core.structure import Kind
from lvmodels.estimate.accuracy import NO_ERRORS, UNKNOWN_ERRORS, Errors, compare, promised
from lvmodels.estimate.ascent import NEGLIGIBLE, ROUGH, Ascent
from lvmodels.estimate.expansion import finish_expansion
from lvmodels.estimate.fit import Status
from lvmodels.estimate.newton import Goal
from lvmodels.estimate.objective import DIFFERENCE_STEP, Point
from lvmodels.integrate.integrator import MODEST_WORK, Integrator, is_cheap
from lvmodels.integrate.refine import Measured, costing_at_most, refine

# Where passes are cheap: near enough to compare rules, and as near as rounding allows.
_NEAR, _TIGHT = Goal(1e-4), Goal(1e-10)
# A weak item's guess lies on so curved a ridge that the least step changes standard errors.
_ON_A_RIDGE = Goal(1e-7)
# Standard errors fall with the root of the data's size. So beyond about this log-likelihood, the
# limit on a shift of the estimates is the one that chooses the rule.
_SHIFT_BINDS = 4e5
_STEPS_BETWEEN_CHECKS = 12
# A finer rule may lead far on, or show that a coarser one was misled. So the check is repeated, up
# to this many times, until the maximum lies this near to where it was made.
_MOST_CHECKS, _NEAR_THE_CHECK = 4, 0.1
# Where a finer rule costs little, the limits are kept with this factor to spare.
_MARGIN = 4
# A response this steep is a step function of the latent variables. Coarse rules understate such
# steepness, so growth by this factor over two rules is no proof that it has no limit.
_STEP_FUNCTION, _GROWTH = 12.0, 1.2
# It is followed until no rule could resolve it, or the next would cost this many times the first.
_STEEPEST, _DEAREST = 120.0, 50
# Beyond this steepness there is no maximum to speak of if twice as much would lose under the next,
# the error that a log-likelihood may have. Less curvature than the last is rounding.
_NEARLY_A_STEP, _NO_COST, _NO_CURVATURE = 8.0, 0.01, 1e-8
# A step this short, which moves no one row's predictor by more than the next, changes no standard
# error by 0.5%. Its gain is known well enough if it is under the last, for each cluster.
_SHORT_STEP, _SMALL_CHANGE, _GAIN_EACH = 0.004, 0.02, 1e-5
# A climb by an approximate Hessian may stop this many times further off, as it takes one more step
# before the exact Hessian.
_ROUGH_STEP_LEFT = 2.5
# Steps by an approximate Hessian come so near that one exact Hessian is usually the last.
_BEFORE_EXACT = Goal(0.02, _SHORT_STEP)
# An estimate is clear of its edge at so many standard errors, or correlations at this eigenvalue.
_CLEAR_IN_SE, _CLEAR_OF_SINGULAR = 2.0, 0.05
# A grouping of few units passes on any error in its SD to the standard errors, nearly in full.
_FEW_UNITS = Goal(1e-7)


def finish_accurately(ascent: Ascent) -> Errors:
    """Reach the maximum under an accurate rule; return how it differs from the rule before."""
    first = ascent.rule
    if first.is_expansion:
        return finish_expansion(ascent)
    if not is_cheap(first) or (first.exact and first.for_steps().approximate_hessian):
        _skip_ahead(ascent)
    chosen = None if ascent.rule is first else ascent.rule
    errors, grew, coarser = NO_ERRORS, False, None
    for _ in range(_MOST_CHECKS):
        if not ascent.rule.exact:
            refinement = _Refinement(ascent, chosen, coarser)
            errors, coarser = refinement.run(), refinement.coarser
            grew |= bool(refinement.growth().any())
        if ascent.status is Status.DIVERGED:
            break
        checked_at = ascent.point.x
        ascent.climb(ascent.rule, _last_goal(ascent))
        stayed = np.linalg.norm(ascent.point.x - checked_at) < _NEAR_THE_CHECK
        settled = stayed and ascent.status is Status.CONVERGED
        if settled or ascent.rule.exact or not ascent.steps_left:
            break
    # A climb that resumes where another ran away has no growth left to show.
    if ascent.status is Status.STALLED and (
        grew or (not ascent.rule.exact and ascent.objective.steepness(ascent.point.x) > _STEEPEST)
    ):
        ascent.status = Status.DIVERGED
    if ascent.status is Status.CONVERGED and not ascent.rule.exact and _is_on_plateau(ascent):
        ascent.status = Status.DIVERGED
    return errors


def finish_by_value(ascent: Ascent) -> bool:
    """Reach the maximum without the exact Hessian, if that is dear; False if it is still needed.

    The last step must gain what the approximate Hessian predicts, and end clear of every edge.
    """
    rule = ascent.rule
    if not (rule.exact and rule.work > MODEST_WORK and rule.for_steps().approximate_hessian):
        return False
    ascent.approach(_BEFORE_EXACT)
    if ascent.status is not Status.CONVERGED or not _is_clear_of_edges(ascent):
        return False
    point, step = ascent.point, ascent.climber.step()
    end = ascent.criterion.at(rule, point.x + step.change, 0)
    if not abs(end.value - point.value - step.full_gain) < NEGLIGIBLE:
        return False
    level = np.zeros(len(end.x))
    ascent.adopt(rule, replace(end, score=level, information=point.information, rule=point.rule))
    return True


def _is_clear_of_edges(ascent: Ascent) -> bool:
    objective, point = ascent.objective, ascent.point
    assert point.information is not None
    structure, values = objective.prepared.problem.structure, objective.values(point.x)
    curvatures, axes = np.linalg.eigh(point.information)
    variances = (objective.jacobian(point.x) @ axes) ** 2 @ (1 / curvatures.clip(_NO_CURVATURE))
    near = structure.of_kind(Kind.SD, Kind.DISPERSION) & (values**2 < _CLEAR_IN_SE**2 * variances)
    least = np.linalg.eigvalsh(structure.correlation_matrix(values)).min()
    return not near.any() and least > _CLEAR_OF_SINGULAR


def _is_on_plateau(ascent: Ascent) -> bool:
    """Whether a steep response could be far steeper at no cost, so that the climb just tired."""
    objective, point = ascent.objective, ascent.point
    steepness = objective.steepness(point.x)
    if steepness < _NEARLY_A_STEP or point.information is None:
        return False
    every = np.arange(len(point.x))
    steps = np.full(len(every), DIFFERENCE_STEP)
    (slope,) = differences(lambda x: np.array([objective.steepness(x)]), point.x, every, steps)
    curvatures, axes = np.linalg.eigh(point.information)
    variance = (slope @ axes) ** 2 @ (1 / np.maximum(np.abs(curvatures), _NO_CURVATURE))
    return bool(steepness**2 / 2 < _NO_COST * variance)


def _skip_ahead(ascent: Ascent) -> None:
    """Come near on the first rule, then go straight to the one that a sample suggests."""
    ascent.approach(_BEFORE_EXACT if ascent.rule.exact else ROUGH)
    if ascent.rule.exact and ascent.point.rule is not ascent.rule:  # its steps were rough
        ascent.restart(ascent.rule, ascent.onward if ascent.steps_left else ascent.point.x)
    if ascent.rule.exact or ascent.status is not Status.CONVERGED:
        return
    objective, x = ascent.objective, ascent.onward
    if np.isfinite(coefficients := objective.coefficients(ascent.rule, x)).all():
        limit = promised(ascent.point.loglike, ascent.rule.dimensions).loglike
        tolerance = 0.9 * limit / max(1, abs(ascent.point.loglike) / _SHIFT_BINDS) ** 0.5
        tolerance *= objective.prepared.weight_scale
        ascent.change_rule(ascent.rule.suited(coefficients, tolerance), x)


class _Refinement:
    """`refine` for a climb: each rule is compared with the next at its own maximum."""

    def __init__(
        self, ascent: Ascent, chosen: Integrator | None, coarser: Integrator | None
    ) -> None:
        self._ascent, self._chosen, self._errors = ascent, chosen, UNKNOWN_ERRORS
        self.coarser = coarser  # of the two rules that were last compared
        self._steepness: list[float] = []  # at each disagreement
        self._affordable = costing_at_most(max(MODEST_WORK, _DEAREST * ascent.rule.work))

    def run(self) -> Errors:
        """End on the finer of two rules that agree, or on the finest that is affordable."""
        ascent = self._ascent
        while True:
            self._climb()
            last = refine(
                ascent.rule, self._measure, self._excess, finer=self._finer, onward=self._onward
            )
            assert last is not None
            # Rules that agree on the way up are compared again further on.
            if not (last.settled and ascent.status is Status.OUT_OF_STEPS and ascent.steps_left):
                break
        if last.rule is ascent.rule:
            ascent.restart(ascent.rule, ascent.point.x)
            # A check that is repeated on the finest rule has only the one before to go by.
            if self._errors is UNKNOWN_ERRORS and self.coarser:
                coarse = ascent.criterion.at(self.coarser, ascent.point.x)
                return compare(ascent.objective, coarse, ascent.point)
            return self._errors
        ascent.adopt(last.rule, last.result)
        if last.result.rule is not last.rule and ascent.status is not Status.DIVERGED:
            ascent.restart(last.rule, ascent.onward if ascent.steps_left else ascent.point.x)
        return self._errors

    def _climb(self) -> None:
        ascent = self._ascent
        slack = _ROUGH_STEP_LEFT if ascent.rule.for_steps().approximate_hessian else 1
        goal = _NEAR if is_cheap(ascent.rule) else _one_step_short(ascent, slack)
        # After a stall comes a finer rule. A change of kind is dearer, and worth more tries; so is
        # a rule that was chosen as accurate, which is seldom to blame.
        patient = ascent.rule.has_fallback or ascent.rule is self._chosen
        ascent.approach(goal, _STEPS_BETWEEN_CHECKS, patience=3 if patient else 0)

    def _finer(self, rule: Integrator) -> Integrator | None:
        is_stuck = self._ascent.status in (Status.STALLED, Status.AT_EDGE)
        finer = (rule.fallback() if is_stuck else None) or rule.finer()
        return finer and finer.for_estimates()

    def _measure(self, rule: Integrator) -> Point | None:
        ascent = self._ascent
        if rule is ascent.rule:
            return ascent.point
        if ascent.rule.for_steps().approximate_hessian:
            rule = rule.for_steps()  # approximate Hessians are compared with their like
        point = ascent.criterion.at(rule, ascent.point.x)
        return None if point.score is None else point

    def _excess(self, coarse: Point, fine: Point, rule: Integrator) -> float:
        """Where it costs little, keep the strict limits in any dimension, and with a margin."""
        self._errors, self.coarser = compare(self._ascent.objective, coarse, fine), coarse.rule
        limits = promised(fine.loglike, 0 if rule.work < MODEST_WORK else rule.dimensions)
        return self._errors.excess(limits) * (_MARGIN if rule.work < MODEST_WORK / 4 else 1)

    def _onward(self, last: Measured[Integrator, Point]) -> Measured[Integrator, Point] | None:
        """Climb under the finer rule, unless the steps are spent or an estimate runs away."""
        ascent = self._ascent
        self._steepness.append(ascent.objective.steepness(ascent.point.x))
        if self._is_diverging(last.rule):
            ascent.status = Status.DIVERGED
            return None
        if not ascent.steps_left:
            return None
        other_kind = ascent.rule.fallback(last.excess)
        ascent.adopt(last.rule, last.result)
        if other_kind:
            ascent.change_rule(other_kind, ascent.point.x)
        self._climb()
        return replace(last, rule=ascent.rule, result=ascent.point)

    def growth(self) -> Bools:
        """At each disagreement from the third on, whether a steep response had grown."""
        steepness = np.array(self._steepness)
        return steepness[2:] > np.maximum(_STEP_FUNCTION, _GROWTH * steepness[:-2])

    def _is_diverging(self, rule: Integrator) -> bool:
        grew = self.growth()
        # A climb that fails under a rule says nothing of whether the growth has ended.
        if not (grew[-1:] if self._ascent.status is Status.CONVERGED else grew).any():
            return False
        can_follow = self._ascent.steps_left and self._affordable(rule)
        return self._steepness[-1] > _STEEPEST or not can_follow


def _last_goal(ascent: Ascent) -> Goal:
    if is_cheap(ascent.rule):
        return _TIGHT
    problem = ascent.objective.prepared.problem
    if not problem.nested and ascent.rule.work <= MODEST_WORK:
        return _FEW_UNITS
    structure = problem.structure
    has_guess = structure.of_kind(Kind.PROBABILITY)[structure.restrictions.free].any()
    return _ON_A_RIDGE if has_guess else _one_step_short(ascent)


def _one_step_short(ascent: Ascent, slack: float = 1) -> Goal:
    """From where the last step can be taken without another pass over the data."""
    clusters = min(level.size for level in ascent.objective.prepared.original.levels)

    def harmless(x: Floats, step: Floats) -> bool:
        # A short step can still be a long one for the few rows of a rare dummy.
        return ascent.objective.largest_change(x, step) < slack * _SMALL_CHANGE

    most = slack**2 * min(0.5, _GAIN_EACH * clusters)
    return Goal(NEGLIGIBLE, slack * _SHORT_STEP, most, harmless)
