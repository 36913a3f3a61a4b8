"""Loadings, and what they say about items and factors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.differentiation import directional
from lvmodels.display.labels import listed
from lvmodels.display.tables import Table
from lvmodels.factor.items import ItemModel, Items, latent_covariance, sds_and_corr
from lvmodels.factor.rotated import RotationMixin
from lvmodels.inference.estimate import Overview

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from lvmodels.factor import plots


class FactorMixin(RotationMixin):
    @property
    def loadings(self) -> pd.DataFrame:
        """The loadings, items by factors: fixed ones too, and zero where there is none.

        In long data the rows are the columns of the loadings formulas.
        """
        values = np.append(self._fit.values, 1)
        by_factor = [self._design.loadings[factor] for factor in self._factors]
        every = sorted((one for own in by_factor for one in own), key=lambda one: one.response)
        rows = {label: row for row, label in enumerate(dict.fromkeys(one.label for one in every))}
        table = np.zeros((len(rows), len(by_factor)))
        for column, own in zip(table.T, by_factor, strict=True):
            column[[rows[one.label] for one in own]] = values[[one.parameter for one in own]]
        return pd.DataFrame(table, index=list(rows), columns=self._factor_names)

    @property
    def std_loadings(self) -> pd.DataFrame:
        r"""Each loading times the SD of its factor, over the SD of the item's latent response.

        The latent response is the linear predictor plus an error, of variance :math:`\sigma^2`
        (Gaussian), 1 (probit), :math:`\pi^2/3` (logit) or :math:`\pi^2/6` (cloglog). An item with
        a unique factor, or with no such error (counts, gamma, multinomial), is standardised by the
        SD of its linear predictor. All variances are conditional on the covariates.
        """
        return self._by_item(self._item_model.std_loadings[0], self._factor_names)

    @property
    def std_loadings_se(self) -> pd.DataFrame:
        """Standard errors of `std_loadings`, by the delta method; NaN where there is no loading."""
        return self._by_item(self._std_loading_errors, self._factor_names)

    @property
    def unique_variances(self) -> pd.Series:
        """The variance of each item's unique factor, or else of its latent response's error.

        It is on the scale of `loadings`. The standardised one is ``1 - communalities``.
        """
        return pd.Series(self._item_model.unique[0], self._items.labels, copy=True)

    @property
    def communalities(self) -> pd.Series:
        """The factors' share of the variance by which `std_loadings` standardises each item."""
        model = self._item_model
        return pd.Series((model.common / model.total)[0], self._items.labels)

    @property
    def factor_corr(self) -> pd.DataFrame:
        """The correlations of the factors given the covariates, with those that paths induce."""
        structure, names = self._design.problem.structure, self._factor_names
        covariance = latent_covariance(structure, np.array(self._factors), self._fit.values[None])
        return pd.DataFrame(sds_and_corr(covariance)[1][0], index=names, columns=names)

    def irt_params(self) -> pd.DataFrame:
        r"""Discriminations and difficulties, each with its standard error in a ``_se`` column.

        With :math:`\theta` the factor divided by its SD, a binary item has
        :math:`P(y = 1) = F(a(\theta - b))`, and an ordinal one
        :math:`P(y > k) = 1 - F(a(b_k - \theta))`, where :math:`F` is the inverse of the link (no
        factor of 1.7 is applied). Covariates are at their means. An item that loads on several
        factors has Reckase's multidimensional difficulty, which divides by the length of :math:`a`.

        Returns
        -------
        DataFrame
            A row for each item. The columns are ``discrimination``, or ``discrimination[factor]``
            with several factors, and ``difficulty``, or ``difficulty[1|2]`` and so on for cuts.

        Examples
        --------
        >>> import lvmodels as lv
        >>> res = lv.FactorModel.from_formula(
        ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(),
        ...     factors=1, family="binomial", freq_weights="count").fit()
        >>> list(res.irt_params())
        ['discrimination', 'difficulty', 'discrimination_se', 'difficulty_se']
        """
        from lvmodels.factor.item_response import irt_table

        items, factors = self._items, self._factor_names
        names, estimates = irt_table(items, factors, self._fit.values[None])
        errors = self._errors_of(lambda values: irt_table(items, factors, values)[1])
        table = np.hstack([estimates[0], errors])
        return self._by_item(table, names + [f"{name}_se" for name in names])

    def plot_loadings(self, *, standardized: bool = True, ax: "Axes | None" = None) -> "Figure":
        """A heat map of `std_loadings`, or of `loadings`, with the figures written in."""
        from lvmodels.factor import plots

        if standardized:
            return plots.heat_map(self.std_loadings, "Standardised loading", ax)
        return plots.heat_map(self.loadings, "Loading", ax)

    def plot_items(
        self,
        items: str | Sequence[str] | None = None,
        *,
        factor: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Each item's expected response along a factor, or one item's category probabilities.

        Other factors are at zero, covariates at their means, and unique factors averaged over.

        Parameters
        ----------
        items : str or list of str, optional
            By default, those that load on the factor; for exploratory factors, those whose
            largest loading is on it. A single ordinal item is drawn by category.
        factor : str, optional
            By default each has a panel, or the first is drawn if ``ax`` is given.
        ax : matplotlib.axes.Axes, optional
        """
        strongest = bool(self._design.spec.exploratory)
        return self._item_plots.curves(items, factor, ax, strongest)

    def plot_information(
        self,
        items: str | Sequence[str] | None = None,
        *,
        factor: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """The information that each item gives about a factor, and their total.

        The arguments are those of `plot_items`; by default every item that loads is counted.
        """
        return self._item_plots.information(items, factor, ax)

    @property
    def _item_plots(self) -> "plots.ItemPlots":
        from lvmodels.factor import plots

        return plots.ItemPlots(self._items, self._item_model, self._factor_names)

    @cached_property
    def _factors(self) -> list[int]:
        design = self._design
        factors = [number for number, role in enumerate(design.roles) if role == "factor"]
        if not any(design.loadings[factor] for factor in factors):
            raise NoItems(
                "This model has no loadings. They belong to the factors of a FactorModel and to "
                "lv.Latent. For random effects, see variances and cov_re; for latent classes, "
                "class_profiles and class_profiles.plot()."
            )
        return factors

    @property
    def _factor_names(self) -> list[str]:
        return [self._design.problem.structure.variables[factor].name for factor in self._factors]

    @cached_property
    def _items(self) -> Items:
        if self._factors and self._design.spec.choice_set:
            raise NoItems("Choice sets have no items to standardise or plot. See loadings.")
        return Items(self._design, self._item_layout)

    @cached_property
    def _item_model(self) -> ItemModel:
        return self._items.at(self._fit.values[None])

    @cached_property
    def _std_loading_errors(self) -> Floats:
        return self._errors_of(lambda values: self._items.at(values).std_loadings)

    def _errors_of(self, function: Callable[[Floats], Floats]) -> Floats:
        """Standard errors of an analytic function, with boundary estimates held where they are."""
        values = self._fit.values
        moving = np.setdiff1d(self._listing.estimated, self._fit.boundary)
        steps = np.diag(np.isin(np.arange(len(values)), moving).astype(float))
        slopes = np.nan_to_num(directional(function, values, steps))
        errors = self._delta_errors(slopes.reshape(len(values), -1).T)
        errors = errors.reshape(slopes.shape[1:])
        # What the model fixes, such as a standardised loading of 1, moves only by rounding.
        return np.where(errors > 1e-12 * np.abs(function(values[None])[0]), errors, np.nan)

    def _by_item(self, table: Floats, columns: list[str]) -> pd.DataFrame:
        return pd.DataFrame(table, index=self._items.labels, columns=columns, copy=True)

    def _lasting_extras(self) -> dict[str, Any]:
        has_items = hasattr(self, "_items")
        return super()._lasting_extras() | ({"items": self._item_layout} if has_items else {})

    def _describe(self, overview: Overview) -> None:
        super()._describe(overview)
        if not (self._design.spec.wide and "factor" in self._design.roles):
            return
        beside = {"communality": self.communalities, "unique var.": self.unique_variances}
        table = pd.concat([self.std_loadings, pd.DataFrame(beside)], axis=1)
        method = self._rotation_method
        rotated = "" if method is None or method.name == "none" else f", rotated by {method.name}"
        overview.tables.append(Table.from_frame(f"Standardised loadings{rotated}", table))
        overview.notes.append(_standardisation(self._items, self._design.roles))


class NoItems(AttributeError, ValueError):
    """The model has nothing of the kind asked for; ``hasattr`` answers False."""


def _standardisation(items: Items, roles: Sequence[str]) -> str:
    with_error = "the SD of the latent response, its error included"
    without = "the SD of the linear predictor" + ", unique factor included" * ("unique" in roles)
    if items.with_error.all() or not items.with_error.any():
        divisor = with_error if items.with_error.all() else without
    else:
        others = listed(np.array(items.labels)[~items.with_error].tolist())
        divisor = f"{with_error}, or for {others} by {without}"
    return (
        f"Standardised loadings are for factors of unit variance and divide by {divisor}. Unique "
        "variances are on the scale of the unstandardised loadings."
    )
