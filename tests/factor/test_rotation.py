"""Rotation of plain arrays."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ortho_group

from lvmodels.factor.rotation import explained_variance, rotate_loadings
from lvmodels.spec.rotation import RotationMethod

R = json.loads((Path(__file__).parents[1] / "reference" / "rotation.json").read_text())
HARMAN = np.array(R["unrotated"])
NAMES = ["varimax", "quartimax", "equamax", "promax", "oblimin", "geomin", "target", "none"]


def random_case(name, normalize, factors, seed):
    rng = np.random.default_rng(seed)
    pattern = np.tile(np.eye(factors), (4, 1))
    loadings = 0.6 * pattern + rng.normal(0.05, 0.15, pattern.shape)
    options = {"oblique": seed % 2 == 0} if name in ("geomin", "target") else {}
    if name == "target":
        options["target"] = np.where(pattern == 0, 0, np.nan) if seed % 3 else 0.6 * pattern
    return loadings, RotationMethod.named(name, normalize=normalize, **options), rng


cases = st.builds(
    random_case, st.sampled_from(NAMES), st.booleans(), st.integers(2, 5), st.integers(0, 999)
)


@pytest.mark.parametrize("case", R["arrays"], ids=lambda case: case["method"])
def test_matches_r(case):
    options = dict(case["options"])
    if "target" in options:
        options["target"] = np.array(options["target"], dtype=float)
    rotation = rotate_loadings(HARMAN, RotationMethod.named(case["method"], **options))
    arrangement = np.linalg.lstsq(case["loadings"], rotation.loadings, rcond=None)[0].round()
    assert np.abs(arrangement).sum() == 4
    assert rotation.converged and rotation.determined
    assert rotation.loadings == pytest.approx(case["loadings"] @ arrangement, abs=2e-6)
    assert rotation.corr == pytest.approx(arrangement.T @ case["corr"] @ arrangement, abs=2e-6)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(cases)
def test_the_solution_is_the_same_however_the_loadings_were_turned(case):
    loadings, method, rng = case
    rotation = rotate_loadings(loadings, method)
    turned = rotate_loadings(
        loadings @ ortho_group.rvs(loadings.shape[1], random_state=rng), method
    )
    rotated, corr = rotation.loadings, rotation.corr
    assert rotation.converged
    assert turned.loadings == pytest.approx(rotated, abs=1e-8)
    assert rotated @ corr @ rotated.T == pytest.approx(loadings @ loadings.T, abs=1e-12)
    assert np.diag(corr) == pytest.approx(1)
    assert (rotated.sum(axis=0) > 0).all()
    assert method.name == "target" or (np.diff(explained_variance(rotated, corr)) <= 0).all()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(cases)
def test_the_derivative_agrees_with_rotating_again(case):
    loadings, method, rng = case
    change = rng.normal(size=loadings.shape)
    above, below = (
        rotate_loadings(loadings + step * change, method).matrix for step in (1e-5, -1e-5)
    )
    derivative = rotate_loadings(loadings, method).derivative(change[None])[0]
    assert derivative == pytest.approx((above - below) / 2e-5, rel=1e-4, abs=1e-4)


def test_none_gives_principal_axes():
    rotated = rotate_loadings(HARMAN, RotationMethod.named(None)).loadings
    expected = np.diag(np.linalg.svd(HARMAN, compute_uv=False) ** 2)
    assert rotated.T @ rotated == pytest.approx(expected, abs=1e-8)


def test_symmetric_loadings_do_not_hold_the_search():
    loadings = np.repeat([[0.5, 0.5], [0.5, -0.5]], 3, axis=0)
    rotated = rotate_loadings(loadings, RotationMethod.named("varimax")).loadings
    assert np.sort(rotated, axis=1) == pytest.approx(np.tile([0, 0.5**0.5], (6, 1)), abs=1e-9)


def test_an_item_without_loadings_does_not_upset_kaiser_weights():
    rotation = rotate_loadings(np.vstack([HARMAN, np.zeros(4)]), RotationMethod.named("quartimax"))
    assert rotation.matrix == pytest.approx(
        rotate_loadings(HARMAN, RotationMethod.named("quartimax")).matrix
    )


def test_a_target_sets_order_and_sign():
    wanted = rotate_loadings(HARMAN, RotationMethod.named("oblimin")).loadings[:, ::-1] * [
        1,
        -1,
        1,
        -1,
    ]
    rotation = rotate_loadings(HARMAN, RotationMethod.named("target", target=wanted, oblique=True))
    assert rotation.loadings == pytest.approx(wanted, abs=1e-8)


def test_a_target_that_says_too_little_is_noticed():
    target = np.full(HARMAN.shape, np.nan)
    target[:5, 0] = 0
    assert not rotate_loadings(HARMAN, RotationMethod.named("target", target=target)).determined


def test_factors_that_collapse_are_reported():
    rotation = rotate_loadings(HARMAN, RotationMethod.named("oblimin", gamma=2))
    assert not rotation.converged and np.isfinite(rotation.loadings).all()


def test_promax_of_an_empty_factor_is_reported():
    assert not rotate_loadings(HARMAN * [1, 1, 1, 0], RotationMethod.named("promax")).converged


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("varymax", {}, "'varymax' is not known.*varimax"),
        ("target", {}, "target=table"),
        ("varimax", {"oblique": True}, "cannot have oblique=True"),
        ("varimax", {"power": 3}, "has no power"),
        ("promax", {"power": 1}, "power=1 must be"),
        ("geomin", {"epsilon": 0}, "epsilon=0 must be"),
        ("varimax", {"normalize": "kaiser"}, "True or False"),
    ],
)
def test_bad_options_are_explained(name, options, message):
    with pytest.raises(ValueError, match=message):
        RotationMethod.named(name, **options)
