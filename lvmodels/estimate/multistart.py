"""Trying several starts where the likelihood has many maxima."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.core.clusters import sample_clusters
from lvmodels.core.parameterisation import k_params
from lvmodels.core.prepare import Prepared
from lvmodels.core.structure import Kind
from lvmodels.core.weights import unit_weights
from lvmodels.estimate.ascent import Ascent, Progress
from lvmodels.estimate.class_em import class_em
from lvmodels.estimate.criterion import Criterion
from lvmodels.estimate.fit import SAME_MAXIMUM, Fit, FitOptions, Status
from lvmodels.estimate.newton import Goal
from lvmodels.estimate.objective import Objective, Point, objective_about
from lvmodels.estimate.refinement import finish_accurately
from lvmodels.estimate.starts.values import Starts, complete_start, starts_of
from lvmodels.estimate.vanishing import faded, with_large_shares
from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.integrator import CHEAP_WORK, FREE_WORK, MODEST_WORK, Integrator, is_cheap
from lvmodels.parallel import map_jobs

Outcome = TypeVar("Outcome")

# Near enough to tell maxima apart.
_NEAR_ENOUGH = SAME_MAXIMUM / 100
# A climb's end is in sight once a full step gains less than this; or where only values can be
# compared, than the next.
_IN_SIGHT, _IN_SIGHT_BY_VALUE = 2.0, 0.2
# The gain that is then left, over the step's: 1 at an ordinary top, more as an SD heads for zero.
_GAIN_LEFT = (0.85, 3.0)
# A squared distance, in standard errors, that leaves no room for another maximum.
_SAME_PLACE = 1.0
# Under a rule that is not exact, climbs to one maximum may end this many times further apart.
_ROUGHER = 5
# A sample that screens the starts has at least this many of each.
_CLUSTERS, _CLUSTERS_PER_PARAMETER, _OBSERVATIONS = 1000, 30, 10_000
# A climb is given up if it trails by this many times what its recent steps gained.
_PATIENCE, _RECENT_STEPS = 20, 4
# The usual and the most starts for classes, and the starts for each maximum of a factor model.
_CLASS_STARTS, _FACTOR_STARTS = (20, 60), 8
# A second maximum this near the best suggests more, so starts that cost little go on to the most.
_CROWDED = 2.0
# Other models get as many starts as have this much work in one pass of each, within these limits.
_SEARCH_WORK, _MOST_STARTS = 8e6, (3, 40)
# The `Starts.doubt` that calls for a search, by the most work in a pass: a rival factor of under
# half the strength seldom wins, so it is tried only where that costs little.
_LEAST_DOUBT = {CHEAP_WORK: 0.18, MODEST_WORK: 0.3, np.inf: 0.6}
# With no more units than this for each parameter, chance alone makes other maxima.
_FEW_UNITS = 5
# A Gaussian random slope's rivals win only against a boundary, or against a maximum with less
# information than this in some direction. In simulations those that lost had under 3.
_FIRM = 10.0
# A limit of so few steps asks for a fit at or near the given start.
_FEW_STEPS = 3


class Top(NamedTuple):
    """A maximum under the first rule."""

    value: float
    by_cluster: Floats


class Attempt(NamedTuple):
    start: Floats  # values
    x: Floats  # where it ended, in the coordinates about that start
    end: Floats  # the same as values
    value: float  # of the criterion
    steps: int
    runs_away: bool  # as no rule could follow it to a maximum
    top: Top | None = None


class Ranking(Generic[Outcome]):
    """Keeps the best outcome of several starts.

    A later one must be better by ``margin`` and by the errors, so that noise picks no winner.
    """

    def __init__(self, margin: float) -> None:
        self.best: Outcome | None = None
        self.value, self._error, self._margin = -np.inf, 0.0, margin

    def add(self, outcome: Outcome, value: float, error: float = 0.0) -> None:
        if self.best is None or value > self.value + self._margin + np.hypot(error, self._error):
            self.best, self.value, self._error = outcome, value, error


class Search:
    """Where to climb from: one start, unless the caller, the model or the data call for more."""

    def __init__(
        self,
        prepared: Prepared,
        options: FitOptions,
        rule: Integrator,
        start: Floats | None = None,
        rng: Any = None,
        progress: Progress | None = None,
        earlier: "Search | None" = None,
    ) -> None:
        """An ``earlier`` search of the same problem lends what it has learnt of the data."""
        self._prepared, self._options, self._rule = prepared, options, rule
        self._learnt: Callable[[], Starts] = (
            earlier._learnt if earlier else cache(partial(starts_of, prepared.problem))
        )
        self._rng, self._progress = 0 if rng is None else rng, progress
        self._is_given = start is not None
        self._is_told = bool(options.starts) or self._is_given
        self._waits = False  # for the first fit to show whether a prone design needs a search
        problem = prepared.problem
        self.first = self._starts.best() if start is None else complete_start(problem, start)
        #: The value of the criterion that each start reached, if several were tried.
        self.reached: tuple[float, ...] = ()

    def starts(self) -> Iterator[Floats]:
        """The first values, and then others without end."""
        yield self.first
        rng, rule = np.random.default_rng(self._rng), self._rule
        while em := self._climbs.em:
            yield em.random_start(rng)
        yield from self._starts.others(self.first, rng, near=not (rule.exact or is_cheap(rule)))

    def before_fit(self) -> Attempt | None:
        """The best of several starts, or None if the first is enough."""
        if self._is_told:
            count = self._options.starts or 1
            return self._best(count, count) if count > 1 else None
        structure, rule = self._prepared.problem.structure, self._rule
        if any(mixture.classes > 1 for mixture in structure.mixtures):
            return self._best(*_CLASS_STARTS)
        if structure.mixtures or not structure.variables:
            return None
        least_doubt = next(doubt for work, doubt in _LEAST_DOUBT.items() if rule.work <= work)
        is_prone, is_slope = self._is_prone(), rule.exact and len(structure.correlations) == 1
        self._waits = is_prone and is_slope and self._starts.has_one_peak()
        if (is_prone and not self._waits) or self._starts.doubt() > least_doubt:
            return self._best(*self._affordable())
        return None

    def after_fit(self, fit: Fit) -> Attempt | None:
        """A start that beats a fit from a single one, if that ended at an edge or not at all."""
        if self._is_told or self.reached or not self._prepared.problem.structure.variables:
            return None
        is_sound = (fit.converged or self._options.maxiter is not None) and not fit.boundary
        if is_sound and self._waits:
            least = np.linalg.eigvalsh(fit.information).min(initial=np.inf)
            is_sound = least > _FIRM * self._prepared.weight_scale
        if is_sound or not is_cheap(self._rule):
            return None
        # A lone variance that runs away has nowhere else to go.
        is_lone = len(self._prepared.problem.structure.variables) == 1
        if (fit.converged or is_lone) and self._starts.has_one_peak() and not self._waits:
            return None
        best, scale = self._best(*self._affordable()), self._prepared.weight_scale
        if best is None or (best.runs_away and not fit.converged):
            return None
        return best if best.value > fit.criterion / scale + SAME_MAXIMUM else None

    def with_other_shares(self, fit: Fit, objective: Objective, end: Point) -> Attempt | None:
        """A climb that beats the fit, with another account of its zeros or its overdispersion."""
        problem, values = self._prepared.problem, objective.values(end.x)
        has_shares = any(one.family.optional is not None for one in problem.sections)
        start = None
        if self._is_given and fit.converged and self._options.most_steps > _FEW_STEPS:
            if (stuck := faded(problem, self.first)).any():
                stuck &= faded(problem, values)
            start = np.where(stuck, np.nan, values) if stuck.any() else None
        elif has_shares and is_cheap(self._rule) and not (self._is_told or self._options.maxiter):
            assert end.information is not None
            start = with_large_shares(problem, values, objective.jacobian(end.x), end.information)
        other = None if start is None else self._climbs.attempt(complete_start(problem, start))
        least = fit.criterion / self._prepared.weight_scale + SAME_MAXIMUM
        return other if other and other.value > least and not other.runs_away else None

    @property
    def _starts(self) -> Starts:
        return self._learnt()

    @cached_property
    def _climbs(self) -> "Climbs":
        return Climbs(self._prepared, self._options, self._rule)

    def _is_prone(self) -> bool:
        """Whether the design alone invites several maxima, at a size where starts are cheap."""
        problem, rule = self._prepared.problem, self._rule
        structure = problem.structure
        if structure.exploratory is not None:
            is_small = problem.levels[0].size <= _FEW_UNITS * k_params(structure)
            is_several = structure.exploratory.shape[1] > 1
            return rule.work <= MODEST_WORK if is_small else is_several and is_cheap(rule)
        levels = [variable.level for variable in structure.variables]
        counts = np.bincount(levels + [levels[link.target] for link in structure.correlations])
        sizes = np.array([level.size for level in problem.levels[: len(counts)]], dtype=float)
        # Equal clusters may have been merged.
        sizes *= max(1, unit_weights(problem, 0).mean() / self._prepared.weight_scale)
        return len(levels) > 1 and is_cheap(rule) and bool((sizes <= _FEW_UNITS * counts).any())

    def _affordable(self) -> tuple[int, int]:
        """The starts for each maximum that is found, and the most in all."""
        most = int(np.clip(_SEARCH_WORK / max(self._rule.work, 1), *_MOST_STARTS))
        structure = self._prepared.problem.structure
        items = [each.item for each in structure.parameters if each.kind is Kind.LOADING]
        each = _FACTOR_STARTS if items else 2 + 2 * len(structure.variables)
        is_loose = structure.exploratory is not None or len(items) > len(set(items))
        if is_loose and self._rule.exact:
            each = max(each, 2 * len(set(items)))  # any item may be a Heywood case
        return min(each, most), most

    def _best(self, each: int, most: int) -> Attempt | None:
        """Try ``each`` starts for each maximum found: the more there are, the more may hide.

        Classes have countless maxima, so they stop once the best has been reached twice. On large
        data the starts first climb on a sample. Those that end together there go on as one.
        """
        whole, starts = self._climbs, self.starts()
        sample, scale = whole.on_sample(), self._prepared.weight_scale
        ranking, reached = Ranking[Attempt](SAME_MAXIMUM / 10), list[float]()
        known: dict[int, Attempt] = {}
        peaks: list[float] = []

        def note(attempt: Attempt | None) -> None:
            if attempt is None:
                return
            reached.append(attempt.value)
            # From afar, an expansion's steps often fail on the slope, which shows no maximum.
            if attempt.top or not self._rule.is_expansion:
                peaks.append(attempt.value)
            known.setdefault(round(attempt.value / SAME_MAXIMUM), attempt)
            ranking.add(attempt, attempt.value)
            if self._progress:
                self._progress(max(reached) * scale, f"best of {len(reached)} starts")

        # What became, on all the data, of each maximum of the sample.
        followed: dict[float, Attempt | None] = {}
        tried, wanted = 0, each
        while tried < wanted:
            batch, tried = list(islice(starts, wanted - tried)), wanted
            if sample is None:
                rival = ranking.value
                while batch:
                    # Parts double, so that later climbs know the ends of many and can run at once.
                    size = max(len(reached), 1)
                    climb = partial(whole.attempt, rival=rival, known=list(known.values()))
                    map_jobs(climb, batch[:size], done=note)
                    del batch[:size]
            else:
                screened = filter(None, map_jobs(sample.attempt, batch))
                for attempt in sorted(screened, key=lambda each: -each.value):
                    key = next((k for k in followed if abs(k - attempt.value) < SAME_MAXIMUM), None)
                    if key is None:
                        key = attempt.value
                        followed[key] = whole.follow(attempt, ranking.value)
                    note(followed[key])
            # Climbs that run away all end apart, which is no sign of further maxima.
            if ranking.best and ranking.best.runs_away:
                break
            ordered = np.sort(peaks)
            gaps = np.diff(ordered) > SAME_MAXIMUM * (1 if self._rule.exact else _ROUGHER)
            is_crowded = (gaps & (ordered[:-1] > ranking.value - _CROWDED)).any()
            if not self._prepared.problem.structure.mixtures:
                wanted = min(each * (1 + int(gaps.sum())), most)
            elif not len(gaps) or gaps[-1] or (whole.em and is_crowded):
                wanted = min(tried + each // 2, most)
        self.reached = tuple(value * scale for value in reached)
        return ranking.best


class Climbs:
    """Climbs of one problem from any start."""

    def __init__(
        self, prepared: Prepared, options: FitOptions, rule: Integrator | None = None
    ) -> None:
        self.prepared, self._options = prepared, options
        self._integrators = Integrators(prepared.problem, remember=True)
        self._first = rule or self._fresh_rule()
        self.em = None if options.terms or options.maxiter is not None else class_em(prepared)

    def on_sample(self) -> "Climbs | None":
        """The same on a sample of the clusters; None if that saves little."""
        problem = self.prepared.problem
        if not problem.nested:
            return None
        clusters = problem.clusters.size
        size = max(
            _CLUSTERS,
            _CLUSTERS_PER_PARAMETER * k_params(problem.structure),
            _OBSERVATIONS * clusters // problem.n_observations,
        )
        if is_cheap(self._first) or 2 * size > clusters:
            return None
        sample = self.prepared._replace(problem=sample_clusters(problem, size), weight_scale=1.0)
        return Climbs(sample, self._options)

    def follow(self, attempt: Attempt, rival: float) -> Attempt | None:
        """Go on from where a sample's climb ended, or from its start if these data forbid that."""
        return self.attempt(attempt.end, rival) or self.attempt(attempt.start, rival)

    def attempt(
        self, start: Floats, rival: float = -np.inf, known: Sequence[Attempt] = ()
    ) -> Attempt | None:
        """It stops short once it is too slow to reach ``rival``, or bound for a ``known`` end."""
        highest = max([rival, *(other.value for other in known)])
        if self.em and (found := self.em.climb(start, highest)):
            origin = np.zeros(k_params(self.prepared.problem.structure))
            return Attempt(found.values, origin, found.values, found.value, 0, False)
        # Other rules remember their last modes, and a start must not depend on those before it.
        rule = self._first if self._first.exact else self._fresh_rule()
        criterion = Criterion(objective_about(self.prepared, start), self._options.terms)
        ascent = Ascent(criterion, rule, self._options.most_steps)
        if ascent.point.score is None:
            return None
        joined: list[Attempt] = []

        def joins(_: Floats, step: Floats) -> bool:
            joined[:] = [other for other in known if self._leads_to(other, ascent.point, step)]
            return bool(joined)

        goal = Goal(_NEAR_ENOUGH, np.inf, _IN_SIGHT, joins)
        if rule.exact:
            ascent.climb(rule.for_steps(), goal, strayed=_lagging(ascent, rival))
        else:
            ascent.approach(goal)
        if joined and ascent.status is Status.CONVERGED:
            return joined[0]
        point, is_auto = ascent.point, self._options.integration == "auto"
        top = Top(point.value, point.cluster_loglike) if ascent.status is Status.CONVERGED else None
        # In more dimensions, a loading that runs away would lead to very dear rules.
        is_finished = is_auto and not rule.exact and rule.dimensions == 1 and rule.work <= FREE_WORK
        if is_finished:
            finish_accurately(ascent)
            point = ascent.point
        elif is_auto and (finer := ascent.rule.finer()):
            # A coarse rule flatters the starts that ended where it is poor.
            point = criterion.at(finer.finer() or finer, point.x, 0)
        end = criterion.objective.values(point.x)
        runs_away = is_finished and ascent.status is not Status.CONVERGED
        return Attempt(start, point.x, end, point.value, ascent.climber.steps, runs_away, top)

    def _leads_to(self, other: Attempt, point: Point, step: Floats) -> bool:
        """Whether Newton's full step from this point heads for the top that the other reached.

        Clusters' log-likelihoods do not depend on rotations, signs or labels, and their squared
        differences add up to the squared distance in standard errors.
        """
        if other.top is None or point.score is None:
            return False
        gain, error = float(point.score @ step) / 2, abs(other.value - other.top.value)
        least, most = (share * gain for share in _GAIN_LEFT)
        if not least - error <= other.top.value - point.value <= most + error:
            return False
        weights = unit_weights(self.prepared.problem, 0) / self.prepared.weight_scale
        if not len(weights) == len(point.cluster_loglike) == len(other.top.by_cluster):
            return gain < _IN_SIGHT_BY_VALUE  # a closed form may pool its clusters
        distance = weights @ (point.cluster_loglike - other.top.by_cluster) ** 2
        return bool(distance < _SAME_PLACE + most)

    def _fresh_rule(self) -> Integrator:
        return self._integrators.starting(self._options.integration, self._options.points)[0]


def _lagging(ascent: Ascent, rival: float) -> Callable[[Floats], bool]:
    history = [ascent.point.value]

    def lags(_: Floats) -> bool:
        history.append(ascent.point.value)
        if len(history) <= _RECENT_STEPS:
            return False
        return rival - history[-1] > _PATIENCE * (history[-1] - history[-1 - _RECENT_STEPS])

    return lags
