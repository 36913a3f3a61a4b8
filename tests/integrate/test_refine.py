"""Refining until two rules agree."""

import numpy as np
import pytest
from random_problems import random_problem

from lvmodels.integrate.choice import Integrators
from lvmodels.integrate.refine import Measured, costing_at_most, following, refine

POINTS = (2, 4, 8, 16, 32)


def lognormal_mean(points):
    z, weights = np.polynomial.hermite_e.hermegauss(points)
    return np.exp(z) @ weights / weights.sum()


def within(tolerance):
    return lambda coarse, fine, rule: abs(fine - coarse) / tolerance


def test_it_ends_on_the_finer_of_the_first_two_rules_that_agree():
    last = refine(2, lognormal_mean, within(1e-6), finer=following(POINTS))
    assert last.settled and (last.rule, last.coarser) == (16, lognormal_mean(8))
    assert last.result == pytest.approx(np.exp(0.5), abs=1e-12)


def test_it_says_when_no_two_rules_agreed():
    last = refine(2, lognormal_mean, within(1e-6), finer=following(POINTS[:3]))
    assert last.rule == 8 and not last.settled
    assert refine(2, lambda _: None, within(1), finer=following(POINTS)) is None


def test_a_caller_may_stop_or_go_on_from_another_rule():
    arguments = 2, lognormal_mean, within(1e-6)
    assert refine(*arguments, finer=following(POINTS), onward=lambda _: None).rule == 4
    skipped = Measured(16, lognormal_mean(16))
    assert refine(*arguments, finer=following(POINTS), onward=lambda _: skipped).rule == 32


def test_work_can_be_capped():
    first = Integrators(random_problem(0, family="gaussian")[0], remember=False).general()
    second = first.finer()
    last = refine(first, lambda rule: rule.work, within(1e-9), finer=costing_at_most(second.work))
    assert last.result == second.work and not last.settled
