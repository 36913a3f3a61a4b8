"""Predictions for the rows of a frame, with their intervals, and residuals."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats, Ints
from lvmodels.core.simulation import fresh_seed
from lvmodels.data.dataset import as_frame
from lvmodels.design.design import Design
from lvmodels.families import Support
from lvmodels.families.readouts import Readout
from lvmodels.inference.estimate import Estimate, cached
from lvmodels.inference.wald import DeltaMethod, Wald, estimate_table
from lvmodels.integrate.posterior import Target
from lvmodels.parallel import threads
from lvmodels.predict.conditioning import Conditioning
from lvmodels.predict.drawn import one_draw, quantile_residuals
from lvmodels.predict.mediators import with_own_equations
from lvmodels.predict.prior import PriorAverage
from lvmodels.predict.rows import (
    Output,
    PredictionTable,
    PriorRows,
    is_posterior,
    mean_intervals,
    rows_to_predict,
)
from lvmodels.predict.spread import normal_variances, posterior_spread, widened
from lvmodels.spec.options import check_choice, check_rng

# Below these sizes, posterior averages are held to an absolute error.
_MEAN_FLOOR, _RESIDUAL_FLOOR = 0.02, 1.0


def predict(
    estimate: Estimate,
    exog: Any = None,
    which: str = "mean",
    latent: Any = "marginal",
    *,
    given: Any = None,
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
    with threads():
        rows, conditioning = _rows(estimate, exog, which, latent, given)
        means = _means(rows, conditioning)
    return rows.table.labelled(means)


def _rows(
    estimate: Estimate, exog: Any, which: str, latent: Any, given: Any
) -> tuple[PriorRows, Conditioning | None]:
    """The rows to predict, and any responses that they are conditioned on."""
    if not is_posterior(latent):
        if given is not None:
            raise ValueError("given= applies only to latent='posterior'. Leave it out.")
        return PriorRows(estimate, exog, which, latent), None
    design = rows_to_predict(estimate, exog, groups=True)
    observed = _observed(estimate, exog, given) if design.sources else None
    if conditioning := Conditioning(design, *observed) if observed else None:
        design = with_own_equations(design, estimate.values, conditioning.answered)
    return PriorRows(estimate, None, which, "marginal", design), conditioning


def fittedvalues(estimate: Estimate) -> Any:
    """The posterior mean of each fitted response; NaN where the fit had none.

    As in MixedLM, and unlike `predict` by default, it includes the random effects.
    """
    return PredictionTable(estimate.fitted_design(), "mean").labelled(_fitted_means(estimate))


@cached
def _fitted_means(estimate: Estimate) -> list[Floats]:
    design = estimate.fitted_design()
    rows = PriorRows(
        estimate, None, "mean", "marginal", with_own_equations(design, estimate.values)
    )
    with threads():
        return _means(rows, Conditioning(design, design, True))


def _means(rows: PriorRows, conditioning: Conditioning | None) -> list[Floats]:
    """Over the posterior; over the prior for clusters that have no response."""
    if conditioning is None:
        return rows.means()
    targets = [
        Target(
            prior.section,
            partial(_read_out, output.readout),
            output.readout.outputs,
            _MEAN_FLOOR,
            linear=output.readout.linear,
            canonical_mean=rows.table.which == "mean" and prior.section.family.canonical,
        )
        for output, prior in rows
    ]
    found = conditioning.averages(rows.part.values, targets)
    for means, (output, prior) in zip(found, rows, strict=True):
        if (new := ~conditioning.informed[prior.section.unit]).any():
            means[:, new] = prior.means(output.readout)[:, new]
    sections = [target.section for target in targets]
    for means, ahead in zip(found, conditioning.forecasts(rows.part.values, sections), strict=True):
        means[:, ahead.rows] = ahead.mean
    return found


def _read_out(readout: Readout, eta: Sequence[Floats], y: Floats, trials: Floats | None) -> Floats:
    return readout.at(eta)


def _observed(estimate: Estimate, exog: Any, given: Any) -> tuple[Design, bool] | None:
    """Any responses to condition on, and whether they are those of the rows to predict."""
    model = estimate.design
    if given is None and exog is not None and model.spec.wide:
        frame, items = as_frame(exog), [response.column for response in model.responses]
        present = set(map(str, frame.columns))
        if None in items or present.intersection(items):
            absent = {item: np.nan for item in items if item is not None and item not in present}
            return estimate.design_for(frame.assign(**absent)), True
        if not model.groupings[0].columns:
            return None
    if given is not None:
        return estimate.design_for(given), given is exog
    if not len(model.index):
        raise ValueError(
            "latent='posterior' needs the clusters' responses, and the model's data were removed. "
            "Pass rows that hold them as given=, or use latent='marginal'."
        )
    return model, exog is None


# ---- Standard errors and intervals


class Prediction:
    """What ``get_prediction`` returns.

    Attributes
    ----------
    predicted_mean, se_mean : Series or DataFrame
        Laid out as ``predict`` lays them out. ``predicted`` and ``se`` are the same.
    """

    def __init__(
        self,
        table: PredictionTable,
        means: list[Wald],
        responses: Callable[[], list[Wald | None]],
        cases: list[Ints | None],
    ) -> None:
        self._table, self._found, self._cases = table, means, cases
        self._responses = cache(responses)
        self.predicted_mean = self._table.labelled(self._spread([w.estimates for w in self._found]))
        self.se_mean = self._table.labelled(self._spread([w.errors for w in self._found]))
        self.predicted, self.se = self.predicted_mean, self.se_mean

    def conf_int(self, alpha: float = 0.05, *, obs: bool = False) -> Floats:
        """The lower and upper limits, with a row for each row of `summary_frame`.

        With ``obs`` they are for a new response, and NaN unless it is Gaussian.
        """
        limits = [
            mean_intervals(output.readout, means, alpha)
            for output, means in zip(self._table.outputs, self._found, strict=True)
        ]
        if obs:
            pairs = zip(self._responses(), limits, strict=True)
            limits = [own.intervals(alpha) if own else other * np.nan for own, other in pairs]
        return np.column_stack([self._stacked([own[..., k] for own in limits]) for k in (0, 1)])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper``, as for a GLM.

        Gaussian responses add OLS's ``obs_ci_lower`` and ``obs_ci_upper``, for a new response.
        Where a row has several predictions, the index gains a level for items or categories.
        """
        means = self._stacked([own.estimates for own in self._found])
        errors = self._stacked([own.errors for own in self._found])
        table = estimate_table(self._table.stacked_index, means, errors, self.conf_int(alpha))
        table.columns = pd.Index(["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"])
        if self._table.which != "prob" and any(
            r.family.normal for r in self._table.design.responses
        ):
            table[["obs_ci_lower", "obs_ci_upper"]] = self.conf_int(alpha, obs=True)
        return table

    def _spread(self, by_case: list[Floats]) -> Iterator[Floats]:
        """Each section's (outputs, cases) as (outputs, observations)."""
        for own, case in zip(by_case, self._cases, strict=True):
            yield own if case is None else own[:, case]

    def _stacked(self, by_case: list[Floats]) -> Floats:
        return self._table.fill(self._spread(by_case)).T.ravel()

    def __repr__(self) -> str:
        return repr(self.summary_frame())


def get_prediction(
    estimate: Estimate,
    exog: Any = None,
    which: str = "mean",
    latent: Any = "marginal",
    *,
    given: Any = None,
) -> Prediction:
    """Predictions with delta-method standard errors, and intervals that stay in range.

    The arguments are those of `predict`. With ``latent="posterior"`` the error is that of
    predicting the cluster's own mean: it counts the coefficients and the cluster's latent
    variables together, and takes their variances as known.

    Returns
    -------
    Prediction
        With ``summary_frame(alpha)``, ``conf_int(alpha)``, ``predicted_mean`` and ``se_mean``.
    """
    with threads():
        rows, conditioning = _rows(estimate, exog, which, latent, given)
        if not is_posterior(latent) or not rows.priors:
            means = [_with_errors(estimate, output, prior) for output, prior in rows]
            responses = partial(_new_responses, estimate, rows, means)
            return Prediction(rows.table, means, responses, [prior.case for prior in rows.priors])

        def means_at(values: Floats) -> list[Floats]:
            moved = PriorRows(estimate, None, which, "marginal", rows.table.design, values)
            return _means(moved, conditioning)

        means, new = map(
            list, zip(*posterior_spread(estimate, rows, conditioning, means_at), strict=True)
        )
        return Prediction(rows.table, means, new.copy, [None] * len(means))


def _new_responses(estimate: Estimate, rows: PriorRows, means: list[Wald]) -> list[Wald | None]:
    with threads():
        return [
            widened(own, *normal_variances(estimate, prior)[:, 1])
            if prior.section.family.normal
            else None
            for prior, own in zip(rows.priors, means, strict=True)
        ]


def _with_errors(estimate: Estimate, output: Output, prior: PriorAverage) -> Wald:
    """Shaped (outputs, cases)."""
    delta = DeltaMethod(estimate, estimate.parameters.widen(prior.jacobian))

    def block(_: slice, means: Floats, gradients: Any) -> Floats:
        errors = np.where(np.isnan(means), np.nan, delta.errors(gradients))
        return np.array(np.broadcast_arrays(means, errors, delta.degrees_of_freedom(gradients)))

    return Wald(*np.concatenate(list(prior.map(output.readout, True, block)), axis=2))


# ---- Residuals


def get_residuals(
    estimate: Estimate, kind: str = "response", latent: Any = "posterior", *, rng: Any = None
) -> Any:
    """Residuals of the fitted responses, laid out as `fittedvalues`.

    Parameters
    ----------
    kind : {"response", "pearson", "deviance", "anscombe", "quantile"}
        All but the first are divided by the dispersion, so that their variance is near 1.
        Each unordered category is taken as a binary response. Quantile residuals are randomised,
        and under the model they are independent and standard normal.
    latent : {"posterior", "zero", "marginal"} or DataFrame
        As for `predict`. The residual itself is averaged over the posterior, as in gllapred;
        a quantile residual is taken at one draw from it. ``"marginal"`` serves only
        ``kind="response"``.
    rng : int or numpy.random.Generator, optional
        For quantile residuals.
    """
    check_choice("kind", kind, "response", "pearson", "deviance", "anscombe", "quantile")
    check_rng(rng)
    design = with_own_equations(estimate.fitted_design(), estimate.values)
    posterior = is_posterior(latent)
    with threads():
        rows = PriorRows(estimate, None, "mean", "marginal" if posterior else latent, design)
        if kind == "quantile":
            return rows.table.labelled(_quantile_residuals(estimate, rows, posterior, rng))
        means = _fitted_means(estimate) if posterior else rows.means()
        raw = [
            output.readout.observed(prior.section.y, prior.section.trials) - mean
            for (output, prior), mean in zip(rows, means, strict=True)
        ]
        if kind == "response":
            return rows.table.labelled(raw)
        if posterior:
            found = _posterior_residuals(estimate, rows, kind)
        else:
            points = [(prior.section, _point(rows, prior, kind)) for prior in rows.priors]
            found = [own.family.residuals(kind, eta, own.y, own.trials) for own, eta in points]
    for output, own, difference in zip(rows.table.outputs, found, raw, strict=True):
        # The sign of an ordered response's deviance depends on its categories' scores.
        if kind == "deviance" and output.response.family.support is Support.ORDERED:
            own *= np.sign(difference)
    return rows.table.labelled(found)


def resid(estimate: Estimate) -> Any:
    """The responses less `fittedvalues`. A binomial response is taken as a proportion."""
    return get_residuals(estimate)


def resid_pearson(estimate: Estimate) -> Any:
    """Pearson residuals, averaged over the posterior."""
    return get_residuals(estimate, "pearson")


def resid_deviance(estimate: Estimate) -> Any:
    """Deviance residuals, averaged over the posterior."""
    return get_residuals(estimate, "deviance")


def resid_anscombe(estimate: Estimate) -> Any:
    """Anscombe residuals, averaged over the posterior."""
    return get_residuals(estimate, "anscombe")


def _posterior_residuals(estimate: Estimate, rows: PriorRows, kind: str) -> list[Floats]:
    design = estimate.fitted_design()
    linear = not design.spec.classes and all(r.family.normal for r in design.responses)
    targets = [
        Target(
            prior.section,
            partial(prior.section.family.residuals, kind),
            output.readout.outputs,
            _RESIDUAL_FLOOR,
            linear=linear,
            reads_response=True,
        )
        for output, prior in rows
    ]
    return Conditioning(design, design, True).averages(estimate.values, targets)


def _quantile_residuals(
    estimate: Estimate, rows: PriorRows, posterior: bool, seed: Any
) -> list[Floats]:
    rng = np.random.default_rng(fresh_seed(seed))
    drawn = one_draw(estimate.fitted_design().problem, estimate.values, rng) if posterior else None
    eta = {
        output.section: drawn[output.section] if drawn else _point(rows, prior, "quantile")
        for output, prior in rows
    }
    return quantile_residuals(rows.table.design.problem, eta, rng)


def _point(rows: PriorRows, prior: PriorAverage, kind: str) -> list[Floats]:
    """Each observation's predictors, where no latent variable is left to average over."""
    eta = prior.predictors(slice(None), rows.part.matrices)
    if rows.part.random and eta[:, 1 + rows.part.known :].any():
        raise ValueError(
            f"kind={kind!r} needs latent='posterior', latent='zero' or a value for every "
            "latent variable. Other choices of latent have only kind='response'."
        )
    return list(prior.by_observation(eta[:, 0]))
