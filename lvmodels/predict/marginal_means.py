"""Estimated marginal means, their pairs and their contrasts (Searle, Speed and Milliken 1980)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from lvmodels.arrays import Floats, Ints
from lvmodels.data.dataset import Dataset
from lvmodels.display.figures import panels
from lvmodels.display.labels import unit_text
from lvmodels.display.tables import Report, Table, interval_headings, number
from lvmodels.families.readouts import Readout
from lvmodels.inference.estimate import Estimate
from lvmodels.inference.multiplicity import adjusted
from lvmodels.inference.wald import Wald, estimate_table
from lvmodels.parallel import threads
from lvmodels.predict.covariate_grid import CovariateGrid, GridPredictions
from lvmodels.predict.curves import MOST_CURVES, MOST_PANELS, draw_curves, quantity_text
from lvmodels.predict.reference_grid import ReferenceGrid
from lvmodels.predict.reference_point import departs, factor_values, formula_products, reference
from lvmodels.predict.rows import mean_intervals
from lvmodels.predict.terms import warn_of_inestimable
from lvmodels.spec.options import check_choice
from lvmodels.text import label_text, listing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def marginal_means(
    estimate: Estimate,
    factor: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    weights: str = "equal",
    which: str = "linear",
) -> "MarginalMeans":
    """The mean prediction at each level of a factor, with the other covariates balanced.

    Other categorical columns are averaged over. Numeric columns, offsets and exposures are at their
    means. Each item or category has its own means. So ``C(age > 65)`` is taken at the mean age, as
    in emmeans. To average over its classes, as `wald_test_terms` does, give ``at`` an age in each.

    Parameters
    ----------
    factor : str or list of str
        The column whose levels are compared, or several whose combinations are. A numeric column
        takes the values in ``at``, or else its own if there are at most 20.
    by : str or list of str, optional
        Columns within whose levels the comparisons are made.
    at : dict, optional
        For some columns, a value or a list of values to use in place of the mean or of all levels.
    weights : {"equal", "observed"}
        Count each combination of the other factors once, or as often as the data have it.
    which : {"linear", "mean", "prob"}
        Average the linear predictor, or `predict`'s population-averaged predictions.

    Returns
    -------
    MarginalMeans
        With ``summary_frame()``, ``summary()``, ``pairwise()``, ``contrast()`` and ``plot()``.

    Examples
    --------
    >>> import lvmodels as lv, pandas as pd
    >>> plots = pd.DataFrame({"seed": [*"aabb"] * 2, "soil": [*"xy"] * 4, "crop": range(8)})
    >>> means = lv.GLLAMM.from_formula("crop ~ seed * soil", plots).fit().marginal_means("seed")
    >>> means.pairwise()["estimate"].round(2).to_dict()
    {'b - a': 2.0}
    """
    check_choice("weights", weights, "equal", "observed")
    compared, within = _names(factor), _names(by)
    if not compared or len({*compared, *within}) < len(compared + within):
        raise ValueError(f"factor={factor!r} and by={by!r} must name columns, each of them once.")
    if not isinstance(at, Mapping | None):
        raise ValueError(f"at={at!r} must be a dict of values by column, such as {{'age': 40}}.")
    design = estimate.design
    predictions = GridPredictions(estimate, which, "marginal", "marginal_means", from_cuts=True)
    # Items and categories are among the quantities, and are not columns of the grid.
    labels = {
        (design.spec.item or name) if name == "item" else name: pd.Index(own)
        for name, own in predictions.labels.items()
    }
    columns = {*design.dataset.columns} - {design.spec.item}
    labels = {name + "_" * (name in columns): own for name, own in labels.items()}
    named = [name for name in within + compared if name not in labels]
    grid = ReferenceGrid.of(estimate, named, at or {}, weights)
    readouts = [one.family.readout(which, one.scores) for one in predictions.responses]
    linear = all(one.linear for one in readouts)
    rows = grid.rows(linear and not design.spec.membership)
    with threads():
        averages = predictions.averages(rows)
    departures = _departures(estimate, predictions, rows, readouts)

    cell, quantity = np.indices(averages.shape[:2]).reshape(2, -1)
    codes = dict(zip(grid.cells, grid.cell_codes[cell].T, strict=True))
    levels = {name: grid.values[name][own] for name, own in codes.items()}
    for name, own in labels.items():
        codes[name], levels[name] = own.factorize()[0][quantity], own[quantity]
    within = [name for name in labels if name not in within + compared] + within
    order = np.lexsort([codes[name] for name in reversed(within + compared)])
    if item := design.spec.item:
        order = order[levels[item][order].isin(list(map(label_text, grid.values[item])))]
    held = {n: own[0] for n, own in grid.values.items() if len(own) == 1 and n not in grid.cells}
    averaged = [name for name in grid.values if name not in (*levels, *held)]
    notes = [f"Averaged over {', '.join(averaged)}, with {weights} weights."] * bool(averaged)
    notes += [f"At {', '.join(f'{n} = {_text(v)}' for n, v in held.items())}."] * bool(held)
    cell, quantity = cell[order], quantity[order]
    means = MarginalMeans(
        predictions,
        pd.DataFrame({name: levels[name][order] for name in within + compared}),
        within,
        quantity,
        readouts,
        averages[cell, quantity],
        departures[:, cell, quantity],
        notes,
    )
    warn_of_inestimable(pd.Index(map(unit_text, means.index[departs(*means._departures)])))
    return means


@dataclass(frozen=True, eq=False, repr=False)
class MarginalMeans:
    """What ``marginal_means`` returns. A mean or a comparison that is not estimable is NaN."""

    _predictions: GridPredictions
    _labels: pd.DataFrame  # of each mean: the columns of `_within`, then those that are compared
    _within: list[str]
    _quantity: Ints
    _readouts: list[Readout]  # by quantity
    _averages: Floats  # (means, 1 + params): each, followed by its gradient
    _departures: Floats  # (2, means, departures): each, and the size of its terms
    _notes: list[str]

    @property
    def index(self) -> pd.Index:
        """The labels of the means: any item or category, then ``by``, then the factor."""
        return _index(self._labels)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """``estimate``, ``std err``, ``ci_lower``, ``ci_upper``, ``df``, ``statistic``, ``pvalue``.

        Intervals stay in range. Only means on a linear scale are tested against zero.
        """
        means = self._wald(self._averages, *self._departures)
        limits, linear = np.empty((len(self._labels), 2)), np.empty(len(self._labels), dtype=bool)
        for quantity, readout in enumerate(self._readouts):
            own = self._quantity == quantity
            limits[own] = mean_intervals(readout, _chosen(means, own), alpha)
            linear[own] = readout.linear
        table = _table(self.index, means, means.pvalues, limits)
        table.loc[~linear, ["statistic", "pvalue"]] = np.nan
        return table

    def summary(self, alpha: float = 0.05) -> Report:
        """The means and their intervals as a table to print or export."""
        frame = self.summary_frame(alpha)[["estimate", "std err", "df", "ci_lower", "ci_upper"]]
        rows = [
            [_row_text(label), *map(number, figures, (4, 4, 1, 4, 4))]
            for label, figures in zip(frame.index, frame.to_numpy(), strict=True)
        ]
        scale = {"linear": "linear predictor", "mean": "response", "prob": "probability"}
        names = ", ".join(self._labels.columns)
        title = f"Marginal means by {names} ({scale[self._predictions.which]})"
        headings = ["estimate", "std err", "df", *interval_headings(alpha)]
        return Report([Table(title, rows, headings)], self._notes)

    def __repr__(self) -> str:
        return repr(self.summary())

    def pairwise(self, adjust: str = "tukey", alpha: float = 0.05) -> pd.DataFrame:
        """Each later mean less each earlier one, within each level of ``by``.

        Parameters
        ----------
        adjust : {"tukey", "holm", "bonferroni", "none"}
            For the p-values and intervals within each level of ``by``. Holm's intervals are
            Bonferroni's.
        alpha : float

        Returns
        -------
        DataFrame
            With the columns of `summary_frame`, and rows such as ``"b - a"``.
        """
        check_choice("adjust", adjust, "tukey", "holm", "bonferroni", "none")
        families = []
        for rows, names in self._families():
            earlier, later = np.triu_indices(len(rows), 1)
            each = sparse.csr_array(sparse.identity(len(rows)))
            pairs = [f"{names[b]} - {names[a]}" for a, b in zip(earlier, later, strict=True)]
            families += [(rows, pairs, each[later] - each[earlier])] * bool(pairs)
        if not families:
            raise ValueError("There is one mean, so there is no pair. Give at= several values.")
        return self._compare(families, adjust, alpha)

    def contrast(
        self, contrasts: Mapping[str, Any], adjust: str = "none", alpha: float = 0.05
    ) -> pd.DataFrame:
        """Linear combinations of the means, within each level of ``by``.

        Parameters
        ----------
        contrasts : dict
            By name: a coefficient for each level, in order, or a dict or Series of them by level.
        adjust : {"none", "holm", "bonferroni"}
        alpha : float

        Returns
        -------
        DataFrame
            With the columns of `summary_frame`.
        """
        check_choice("adjust", adjust, "none", "holm", "bonferroni")
        if not isinstance(contrasts, Mapping) or not contrasts:
            raise ValueError("contrasts must be a dict, such as {'trend': [-1, 0, 1]}.")
        families = [
            (rows, list(contrasts), np.array([_weights(*one, names) for one in contrasts.items()]))
            for rows, names in self._families()
        ]
        return self._compare(families, adjust, alpha)

    def plot(self, alpha: float = 0.05, ax: "Axes | None" = None) -> "Figure":
        """The means with their intervals: the factor's levels in colours along those of ``by``.

        Each item or category gets a panel; with ``ax``, the first is drawn.
        """
        figures = self.summary_frame(alpha)[["estimate", "ci_lower", "ci_upper"]].to_numpy()
        names = list(self._labels.columns)
        apart = names[: max(len(names) - 2, 0)]
        if self._within and self._per_response(names[0]):
            apart = apart or names[:1]
        along, *colours = names[len(apart) :]
        if colours and self._labels[colours[0]].nunique() > MOST_CURVES:
            along, colours = colours[0], [along]
        groups = list(self._groups(apart))
        if len(groups) > MOST_PANELS and ax is None:
            raise ValueError(
                f"The plot would have {len(groups)} panels, and the limit is {MOST_PANELS}. Choose "
                "fewer levels with at=, or draw summary_frame()."
            )
        figure, axes = panels(ax, len(groups), (6, 4) if len(groups) == 1 else (3.6, 3))
        for panel, rows in zip(axes, groups, strict=False):
            own = self._labels.iloc[rows]
            point, points = pd.factorize(own[along])
            curve, curves = pd.factorize(own[colours[0]] if colours else np.zeros(len(rows)))
            table = np.full((len(curves), len(points), 3), np.nan)
            table[curve, point] = figures[rows]
            legend = colours[0] if colours and panel is axes[-1] else None
            texts = list(map(_text, points)), list(map(_text, curves))
            draw_curves(panel, table, along, *texts, legend, discrete=True)
            responses = {self._predictions.responses[k] for k in self._quantity[rows]}
            what = self._predictions.which + " prediction"
            if len(responses) == 1:
                (response,) = responses
                what = quantity_text(self._predictions.which, response, response.label)
            panel.set_ylabel(what, parse_math=False)
            title = ", ".join(f"{name} = {_text(own[name].iloc[0])}" for name in apart)
            panel.set_title(title, parse_math=False)
        return figure

    def _per_response(self, name: str) -> bool:
        """Whether a label tells responses apart, whose scales may differ."""
        responses = [self._predictions.responses[k].label for k in self._quantity]
        return len(set(responses)) > 1 and list(self._labels[name]) == responses

    def _groups(self, names: list[str]) -> Iterator[Ints]:
        """The means that share these leading labels."""
        starts = np.flatnonzero(~self._labels.duplicated(names)) if names else [0]
        return iter(np.split(np.arange(len(self._labels)), starts[1:]))

    def _families(self) -> Iterator[tuple[Ints, list[str]]]:
        compared = self._labels.drop(columns=self._within)
        names = [_row_text(own) for own in compared.itertuples(index=False, name=None)]
        return ((rows, [names[row] for row in rows]) for rows in self._groups(self._within))

    def _compare(
        self, families: list[tuple[Ints, list[str], Any]], adjust: str, alpha: float
    ) -> pd.DataFrame:
        """A family has its means, its comparisons' names, and (comparisons, means) weights."""
        tables = []
        lacking: list[str] = []
        for rows, names, weights in families:
            weights = sparse.csr_array(weights)  # so that a NaN spoils only what involves it
            departures, sizes = self._departures[:, rows]
            departures, sizes = weights @ departures, abs(weights) @ sizes
            tests = self._wald(weights @ self._averages[rows], departures, sizes)
            # The means of an additive model may lack estimates though their differences have them.
            involved = (abs(weights).T @ ~np.isnan(tests.estimates)).astype(bool).sum()
            labels = self._labels[self._within].iloc[rows[[0] * len(names)]]
            index = _index(labels.assign(**{"contrast" + "_" * ("contrast" in labels): names}))
            tables.append(_table(index, tests, *adjusted(tests, adjust, alpha, involved)))
            lacking += map(unit_text, index[departs(departures, sizes)])
        warn_of_inestimable(pd.Index(lacking))
        return pd.concat(tables)

    def _wald(self, averages: Floats, departures: Floats, sizes: Floats) -> Wald:
        found = self._predictions.wald(np.nan_to_num(averages))
        blank = np.where(departs(departures, sizes) | np.isnan(averages[:, 0]), np.nan, 1)
        df = np.broadcast_to(found.df, blank.shape)
        return Wald(found.estimates * blank, found.errors * blank, df)


def _departures(
    estimate: Estimate, predictions: GridPredictions, grid: CovariateGrid, readouts: list[Readout]
) -> Floats:
    """(2, cells, quantities, departures): their averages, and the sizes of their terms.

    Departures cancel only in a linear mean, so any other gets NaN if one of its rows departs.
    """
    design, cells = estimate.design, int(grid.cell.max()) + 1
    found = [np.zeros((2, cells, len(readouts), 0))]
    for aliasing in reference(estimate)["aliasing"]:
        if (
            predictions.which == "linear"
            and aliasing["formula"] == design.spec.scale != design.recipe.parsed.fixed
        ):
            continue
        products, rows = formula_products(design, aliasing["formula"]), np.arange(len(grid.frame))
        needed = np.flatnonzero(aliasing["departures"].any(axis=1))
        values = factor_values(design, products, Dataset.read(grid.frame), rows)
        columns, weights = (
            values.matrix([products[k] for k in needed], rows),
            aliasing["departures"][needed],
        )
        departures, sizes = columns @ weights, np.abs(columns) @ np.abs(weights)
        own = np.zeros((2, cells, len(readouts), weights.shape[1]))
        for quantity, response in enumerate(predictions.responses):
            if design.responses.index(response) in aliasing["responses"]:
                shares = grid.weights
                if item := design.spec.item:
                    shares = (
                        shares * (grid.frame[item].map(label_text) == response.label).to_numpy()
                    )
                summing = sparse.csr_array((shares, (grid.cell, rows)), (cells, len(rows)))
                own[:, :, quantity] = summing @ departures, abs(summing) @ sizes
                if not readouts[quantity].linear:
                    lacking = summing @ departs(departures, sizes) > 0
                    own[0, :, quantity] = np.where(lacking, np.nan, 0)[:, None]
        found.append(own)
    return np.concatenate(found, axis=-1)


def _names(given: Any) -> list[str]:
    return [] if given is None else list(given) if pd.api.types.is_list_like(given) else [given]


def _text(value: Any) -> str:
    return (
        f"{value:.6g}" if isinstance(value, float) and not value.is_integer() else label_text(value)
    )


def _row_text(label: Any) -> str:
    return ":".join(map(_text, label if isinstance(label, tuple) else [label]))


def _index(labels: pd.DataFrame) -> pd.Index:
    if labels.shape[1] == 1:
        return pd.Index(labels.iloc[:, 0])
    # Levels in their own order keep the index sorted, so that pandas can look up part of a label.
    codes, levels = zip(*(pd.factorize(labels[name]) for name in labels), strict=True)
    return pd.MultiIndex(levels, codes, names=list(labels))


def _chosen(tests: Wald, own: Any) -> Wald:
    return replace(
        tests, estimates=tests.estimates[own], errors=tests.errors[own], df=tests.df[own]
    )


def _table(index: pd.Index, tests: Wald, pvalues: Floats, limits: Floats) -> pd.DataFrame:
    table = estimate_table(index, tests.estimates, tests.errors, limits)
    df = np.where(np.isnan(tests.estimates), np.nan, tests.df)
    return table.assign(df=df, statistic=tests.statistics, pvalue=pvalues)


def _weights(name: str, given: Any, levels: list[str]) -> Floats:
    """A contrast's coefficient for each level."""
    weights = given
    if isinstance(given, Mapping | pd.Series):
        by_level = {_row_text(level): weight for level, weight in given.items()}
        weights = [by_level.get(level, 0) for level in levels] * (by_level.keys() <= {*levels})
    numbers = pd.to_numeric(pd.Series(np.ravel(weights)), errors="coerce").to_numpy(float)
    if len(numbers) != len(levels) or not np.isfinite(numbers).all() or not numbers.any():
        raise ValueError(
            f"The contrast {name!r} is {given!r}. Give a number, not all zero, for each of the "
            f"{len(levels)} levels: {listing(levels, 12)}."
        )
    return numbers
