"""Predictions, residuals and marginal effects."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lvmodels.arrays import Floats
from lvmodels.inference.derived import DerivedMixin
from lvmodels.parallel import threads

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from lvmodels.predict.bands import Prediction
    from lvmodels.predict.margins import MarginalEffects


class PredictionMixin(DerivedMixin):
    def predict(
        self, exog: Any = None, which: str = "mean", latent: Any = "marginal", *, given: Any = None
    ) -> Any:
        """Predicted responses, by default averaged over the population.

        Parameters
        ----------
        exog : DataFrame, optional
            The rows to predict; by default the model's own. A row with a missing covariate keeps
            its place, as NaN. Responses are not needed, nor are groupings unless ``latent`` refers
            to them.
        which : {"mean", "linear", "prob"}
            The mean, the linear predictor with its offset, or each category's probability. A
            binomial mean is the probability of the event in one trial. An ordinal mean is of the
            categories' values if they are numbers, and otherwise of 0, 1, 2 and so on. Multinomial
            and choice means are probabilities.
        latent : {"marginal", "posterior", "zero"} or DataFrame
            Average over the latent variables' distribution; average over each cluster's posterior,
            which for a new cluster is the prior; put every disturbance at zero; or take values
            from a frame with a column for each variable. That frame has one row, a row for each
            row of the data, or a row for each unit as ``latent_scores().mean`` has. Variables
            that it leaves out are averaged over, given the others.
        given : DataFrame, optional
            The rows whose responses a posterior is conditioned on. By default these are the fitted
            rows, or in wide data any responses that ``exog`` holds.

        Returns
        -------
        Series or DataFrame
            Under the data's index, with a column for each item or category if there are several.

        Examples
        --------
        >>> import lvmodels as lv
        >>> res = lv.FactorModel.from_formula(
        ...     "y1 + y2 + y3 ~ 1", lv.datasets.load_influenza(), factors=1,
        ...     family="binomial", freq_weights="count").fit()
        >>> res.predict().iloc[0].round(2).tolist()
        [0.18, 0.16, 0.14]
        """
        from lvmodels.predict.rows import PriorRows, is_posterior, posterior_means

        with threads():
            if is_posterior(latent):
                layout, means = posterior_means(self, exog, which, given)
            elif given is not None:
                raise ValueError("given= applies only to latent='posterior'. Leave it out.")
            else:
                rows = PriorRows(self, exog, which, latent)
                layout, means = rows.layout, rows.means()
        return layout.labelled(layout.fill(means))

    def get_prediction(
        self, exog: Any = None, which: str = "mean", latent: Any = "marginal"
    ) -> "Prediction":
        """Predictions with delta-method standard errors, and intervals that stay in range.

        The arguments are those of `predict`, except that ``latent`` cannot be ``"posterior"``.
        Intervals are for the mean, not for a new observation.

        Returns
        -------
        Prediction
            With ``summary_frame(alpha)``, ``conf_int(alpha)``, ``predicted_mean`` and ``se_mean``.
        """
        from lvmodels.predict.bands import Prediction
        from lvmodels.predict.rows import PriorRows

        _refuse_posterior(latent, "get_prediction")
        with threads():
            return Prediction(self, PriorRows(self, exog, which, latent))

    @property
    def fittedvalues(self) -> Any:
        """The posterior mean of each fitted response; NaN where the fit had none.

        As in MixedLM, and unlike `predict` by default, it includes the random effects.
        """
        from lvmodels.predict.rows import Layout

        layout = Layout(self._fitted_design(), "mean")
        return layout.labelled(layout.fill(self._fitted_means))

    @property
    def resid(self) -> Any:
        """The responses less `fittedvalues`. A binomial response is taken as a proportion."""
        return self.get_residuals()

    @property
    def resid_pearson(self) -> Any:
        """Pearson residuals, averaged over the posterior."""
        return self.get_residuals("pearson")

    @property
    def resid_deviance(self) -> Any:
        """Deviance residuals, averaged over the posterior."""
        return self.get_residuals("deviance")

    @property
    def resid_anscombe(self) -> Any:
        """Anscombe residuals, averaged over the posterior."""
        return self.get_residuals("anscombe")

    def get_residuals(self, kind: str = "response", latent: Any = "posterior") -> Any:
        """Residuals of the fitted responses, laid out as `fittedvalues`.

        Parameters
        ----------
        kind : {"response", "pearson", "deviance", "anscombe"}
            All but the first are divided by the dispersion, so that their variance is near 1.
            Each unordered category is taken as a binary response.
        latent : {"posterior", "zero", "marginal"} or DataFrame
            As for `predict`. The residual itself is averaged over the posterior, as in gllapred.
            ``"marginal"`` serves only ``kind="response"``.
        """
        from lvmodels.predict.rows import is_posterior, residuals

        with threads():
            means = self._fitted_means if is_posterior(latent) else None
            layout, found = residuals(self, kind, latent, means)
        return layout.labelled(layout.fill(found))

    @cached_property
    def _fitted_means(self) -> list[Floats]:
        from lvmodels.predict.rows import averaged_means

        design = self._fitted_design()
        with threads():
            return averaged_means(self, design, design, True, "mean")

    def get_margeff(
        self,
        at: str = "overall",
        method: str = "dydx",
        atexog: dict[str, Any] | None = None,
        dummy: bool = False,
        count: bool = False,
        *,
        by: str | None = None,
        which: str = "mean",
        latent: Any = "marginal",
        exog: Any = None,
    ) -> "MarginalEffects":
        """The average effect of each covariate on the population-averaged prediction.

        Effects are those of the data's columns, through every term that a column enters: ``age``
        has one effect in ``age + I(age**2) + age:sex``. A categorical column's levels are each
        compared with its reference level. In a choice model, an attribute's effect is on its own
        alternative.

        Parameters
        ----------
        at : {"overall", "mean", "median", "zero"}
            Average over the rows as they are, or first set every numeric covariate to this value.
        method : {"dydx", "eyex", "dyex", "eydx"}
            Derivatives or elasticities, as in statsmodels.
        atexog : dict, optional
            Values at which to hold some columns, by name.
        dummy : bool
            For a numeric column of zeros and ones, take the change from 0 to 1.
        count : bool
            For a column of whole numbers, take half the change from one less to one more.
        by : str, optional
            Average within each value of this column.
        which, latent
            As for `predict`; ``latent`` cannot be ``"posterior"``, or differ between rows.
        exog : DataFrame, optional
            The rows to average over. By default these are the fitted rows, with their weights.

        Returns
        -------
        MarginalEffects
            With ``summary()``, ``summary_frame()``, ``margeff`` and ``margeff_se``.
        """
        from lvmodels.predict.margins import Margins

        _refuse_by_unit(latent, "get_margeff")
        with threads():
            return Margins(self, at, method, dummy, count, which, latent, by).effects(exog, atexog)

    def plot_prediction(
        self,
        x: str | None = None,
        by: str | None = None,
        *,
        at: dict[str, Any] | None = None,
        which: str = "mean",
        latent: Any = "marginal",
        items: Any = None,
        exog: Any = None,
        alpha: float = 0.05,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Predicted curves with pointwise confidence bands.

        Parameters
        ----------
        x : str, optional
            The covariate along the axis; by default the first continuous one. Categories get
            points with bars.
        by : str, optional
            A covariate with a curve for each level, or for each quartile if it is continuous.
        at : dict, optional
            Values at which to hold other columns. The rest are averaged over the rows.
        which, latent, exog
            As for `get_margeff`.
        items : str or list, optional
            By default each item gets a panel; with ``ax``, the first is drawn.
        alpha : float
        ax : matplotlib Axes, optional
        """
        from lvmodels.predict.curves import Curves
        from lvmodels.predict.margins import WeightedRows

        _refuse_by_unit(latent, "plot_prediction")
        curves = Curves(self, WeightedRows.of(self, exog).at(at, "at"), x, by, which)
        with threads():
            return curves.draw(curves.evaluate(latent, alpha), items, ax)


def _refuse_posterior(latent: Any, method: str) -> None:
    from lvmodels.predict.rows import is_posterior

    if is_posterior(latent):
        raise ValueError(
            f"{method} has no latent='posterior': its intervals would leave out the uncertainty in "
            "each cluster's latent variables. Use 'marginal', 'zero' or given values; "
            "predict(latent='posterior') gives the means."
        )


def _refuse_by_unit(latent: Any, method: str) -> None:
    _refuse_posterior(latent, method)
    if np.ndim(latent) == 2 and len(latent) > 1:
        raise ValueError(f"{method} takes one row of values as latent, but got {len(latent):,}.")
