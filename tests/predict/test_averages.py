"""Averages over the fitted rows, and over grids made from them."""

from copy import copy

import numpy as np
import pytest
from prediction_cases import fitted

from lvmodels.predict.covariate_grid import CovariateGrid, GridPredictions


def test_each_cell_of_a_grid_is_the_average_of_its_predictions():
    res, data = fitted("logit")
    grid, arms = CovariateGrid.of(res._estimate, data).split("arm", "by")
    predictions = GridPredictions(res._estimate, "mean", "marginal", "test")
    found = predictions.averages(grid.crossed("x", [-1.0, 2.0]))[:, 0, 0].reshape(len(arms), 2)
    expected = [res.predict(data.assign(x=x)).groupby(data.arm).mean()[arms] for x in (-1, 2)]
    assert found == pytest.approx(np.transpose(expected))


def test_a_condensed_grid_keeps_the_distribution_of_its_columns():
    res, data = fitted("logit")
    grid = CovariateGrid.of(res._estimate, data)
    exact = grid.condensed(["arm"], 3)
    assert dict(zip(exact.frame.arm, exact.weights, strict=True)) == dict(data.arm.value_counts())
    sampled = grid.condensed(["x"], 40).frame.x
    assert np.abs([(data.x <= x).mean() for x in sampled] - np.arange(0.5, 40) / 40).max() < 0.01


def test_class_sizes_that_depend_on_covariates_outlast_the_rows():
    res = fitted("classes")[0]
    bare = copy(res)
    bare.remove_data()
    # At the maximum, the intercepts' score equations make prior and posterior sizes agree.
    assert bare.class_probs.to_numpy() == pytest.approx(res.class_posteriors.mean(), abs=1e-4)
    assert bare.mass_points().equals(res.mass_points())
    with pytest.raises(ValueError, match="remove_data"):
        _ = bare.class_profiles
