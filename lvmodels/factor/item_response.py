"""Items in the terms of item response theory: parameters, curves and information."""

from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.factor.items import Item, ItemModel, Items, items_of
from lvmodels.factor.loadings import item_model, shown_model, wald_of
from lvmodels.families import Role, Support
from lvmodels.families.probability import probability_at
from lvmodels.inference.estimate import Estimate
from lvmodels.normal_rules import gauss_hermite
from lvmodels.predict.weighted_likelihood import fisher_information
from lvmodels.text import listing

_UNIQUE_NODES = 41  # a curve's error is then too small to see


def irt_params(estimate: Estimate) -> pd.DataFrame:
    r"""Discriminations and difficulties, each with its standard error in a ``_se`` column.

    With :math:`\theta` the factor standardised over the sample, a binary item has
    :math:`P(y = 1) = F(a(\theta - b))`, and an ordinal one
    :math:`P(y > k) = 1 - F(a(b_k - \theta))`, where :math:`F` is the inverse of the link (no
    factor of 1.7 is applied). A partial credit item has :math:`\log P(k + 1) / P(k) =
    a(\theta - b_k)`. Under ``structural``, the mean and variance include what covariates
    explain. Covariates of the items themselves are at their means.
    An item that loads on several
    factors has Reckase's multidimensional difficulty, which divides by the length of :math:`a`.

    Returns
    -------
    DataFrame
        A row for each item. The columns are ``discrimination``, or ``discrimination[factor]``
        with several factors, and ``difficulty``, or ``difficulty[1|2]`` and so on for cuts.
        Items with ``guessing`` have that column too: :math:`c` in :math:`c + (1 - c) F`.

    Examples
    --------
    >>> import lvmodels as lv
    >>> res = lv.FactorModel.from_formula(
    ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(),
    ...     factors=1, family="binomial", freq_weights="count").fit()
    >>> list(res.irt_params())
    ['discrimination', 'difficulty', 'discrimination_se', 'difficulty_se']
    """
    items = items_of(estimate)
    names, (table,) = _irt_table(estimate, estimate.values[None])
    errors = wald_of(estimate, lambda values: _irt_table(estimate, values)[1]).errors
    columns = names + [f"{name}_se" for name in names]
    return pd.DataFrame(np.hstack([table, errors.reshape(table.shape)]), items.labels, columns)


def _irt_table(estimate: Estimate, values: Floats) -> tuple[list[str], Floats]:
    """The columns' names, and (stack, rows, columns) discriminations and difficulties."""
    items, model = items_of(estimate), shown_model(estimate, values)
    factors = items.factor_names
    names = [f"discrimination[{factor}]" for factor in factors]
    names = names if len(factors) > 1 else ["discrimination"]
    columns = {name: model.steps[..., number].copy() for number, name in enumerate(names)}
    # An item of one factor keeps the sign of its slope.
    alone = np.count_nonzero(model.steps[0].real, axis=1) <= 1
    steepness = np.where(alone, model.steps.sum(axis=2), np.sqrt((model.steps**2).sum(axis=2)))
    steepness[steepness.real == 0] = np.nan
    for item in items.items:
        eta = model.constants[:, item.predictors].T
        thresholds = {"difficulty": 0.0}
        if item.family.n_cuts:
            cuts = [f"difficulty[{cut}]" for cut in item.response.cuts]
            thresholds = dict(zip(cuts, eta[item.family.cuts], strict=True))
        for row in item.rows:
            location = model.constants[:, items.row_predictors[row]]
            for name, threshold in thresholds.items():
                column = columns.setdefault(name, np.full_like(steepness, np.nan))
                with np.errstate(invalid="ignore"):
                    column[:, row] = (threshold - location) / steepness[:, row]
            for place in item.family.places(Role.PROBABILITY):
                column = columns.setdefault("guessing", np.full_like(steepness, np.nan))
                column[:, row] = probability_at(eta[place])
            if item.family.scale is not None:
                for name in names:
                    columns[name][:, row] *= np.exp(-eta[item.family.scale])
    return list(columns), np.stack(list(columns.values()), axis=2)


def information(estimate: Estimate, theta: Any, factor: str | None = None) -> pd.DataFrame:
    """The Fisher information that each item gives about a factor, and their ``total``.

    Parameters
    ----------
    theta : float or list of float
        Values of the factor, standardised as in `irt_params`. Any other factor is at its mean.
    factor : str, optional
        It is needed if there are several.

    Returns
    -------
    DataFrame
        Values of ``theta`` by the items that load on the factor.
    """
    items, model = items_of(estimate), item_model(estimate)
    names = items.factor_names
    if factor not in names and (factor is not None or len(names) > 1):
        raise ValueError(f"factor={factor!r} must name one of the factors: {listing(names)}.")
    if estimate.design.problem.structure.joint_errors:
        raise ValueError(
            "Items with correlated errors, or with no error, have no information of their own to "
            "add up. Use reliability(), or latent_scores().sd."
        )
    points = pd.to_numeric(np.atleast_1d(theta).ravel(), errors="coerce")
    if np.ndim(theta) > 1 or not np.isfinite(points).all():
        raise ValueError(f"theta={theta!r} must be a number or a list of them, such as [-1, 0, 1].")
    number = names.index(factor or names[0])
    columns = {
        items.name(item): ItemCurves(items, model, item, number, points).information()
        for item in items.items
        if items.loads[item.rows, number].any()
    }
    table = pd.DataFrame(columns, index=pd.Index(points, name="theta"))
    return pd.concat([table, table.sum(axis=1).rename("total")], axis=1)


class ItemCurves:
    """One item along one standardised factor.

    The other factors are at their means, and the item's unique factor is averaged over.
    """

    def __init__(
        self, items: Items, model: ItemModel, item: Item, factor: int, theta: Floats
    ) -> None:
        self.item, self._family = item, item.family
        has_trials = item.family.support is Support.SUCCESSES
        self._trials = np.array(item.trials, float) if has_trials else None
        places = items.row_predictors[item.rows] - item.predictors.start
        self._slopes, sds = np.zeros((2, item.family.n_predictors))
        self._slopes[places] = model.steps[0, item.rows, factor]
        sds[places] = np.sqrt(model.own[0, item.rows])
        (nodes,), log_weights = gauss_hermite(1, _UNIQUE_NODES if sds.any() else 1)
        self._weights = np.exp(log_weights)
        self._eta = [
            constant + slope * theta[:, None] + sd * nodes
            for constant, slope, sd in zip(
                model.constants[0, item.predictors], self._slopes, sds, strict=True
            )
        ]

    def mean(self) -> Floats:
        """The expected response; for binomial items, the probability of the event."""
        return self._family.mean(self._eta) @ self._weights

    def probabilities(self) -> Floats:
        """(outcomes, points)."""
        return self._family.probabilities(self._eta, self._trials) @ self._weights

    def information(self) -> Floats:
        """Fisher's information about the factor."""
        slopes = self._slopes[:, None, None]
        return fisher_information(self._family, self._eta, slopes, self._trials, self._weights)
