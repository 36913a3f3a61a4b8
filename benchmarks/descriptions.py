"""A benchmark's model, in terms that lvmodels and every peer can be given."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Mixed:
    """A mixed model of the column ``y``. Its estimates are ``fixed`` and ``covariances``, with
    ``sigma``, ``alpha``, ``shape``, ``cuts`` or ``inflation`` where the family has them."""

    covariates: list[str]
    slopes: dict[str, list[str]]  # for each grouping column, beside its random intercept
    family: str = "binomial"
    link: str | None = None
    options: dict = field(default_factory=dict)  # of from_formula
    ddf: str | None = None  # with this the fit is by REML, and the degrees of freedom are timed

    @property
    def formula(self):
        bars = [f"({' + '.join(['1', *own])} | {group})" for group, own in self.slopes.items()]
        return "y ~ " + " + ".join([*self.covariates, *bars])

    def model(self, data):
        import lvmodels as lv

        return lv.GLLAMM.from_formula(
            self.formula, data, family=self.family, link=self.link, **self.options
        )

    def params(self, estimates, names):
        """A peer's estimates under our names."""
        fixed = ["Intercept"] * (self.family != "ordinal") + self.covariates
        values = dict(zip(fixed, np.ravel(estimates["fixed"]), strict=True))
        cuts = [name for name in names if name.startswith("cut[")]
        values.update(zip(cuts, np.ravel(estimates.get("cuts", [])), strict=True))
        values.update({k: estimates[k] for k in ("sigma", "alpha", "shape") if k in estimates})
        zeros = [name for name in names if name.startswith("inflate[")]
        values.update(zip(zeros, np.ravel(estimates.get("inflation", [])), strict=True))
        for group, own in self.slopes.items():
            labels = [f"{group}:{term}" for term in ["Intercept", *own]]
            cov = np.atleast_2d(estimates["covariances"][group])
            sd = np.sqrt(np.diag(cov))
            values.update({f"sd[{label}]": value for label, value in zip(labels, sd, strict=True)})
            values.update(_correlations(labels, cov / np.maximum(np.outer(sd, sd), 1e-300)))
        return pd.Series(values)[names]


@dataclass(frozen=True)
class Repeated:
    """An unstructured covariance of ``y`` over ``visit`` in ``id``, which is its estimate."""

    formula: str
    ddf: str = "satterthwaite"

    def model(self, data):
        import lvmodels as lv

        return lv.GLLAMM.from_formula(self.formula, data, residual="us(visit | id)")

    def params(self, estimates, names):
        """The restricted likelihood does not read the fixed effects, which are left as NaN."""
        cov = np.array(estimates["cov"])
        sd, labels = np.sqrt(np.diag(cov)), [f"v{k}" for k in range(len(cov))]
        values = {f"sigma[{label}]": value for label, value in zip(labels, sd, strict=True)}
        values.update(_correlations(labels, cov / np.outer(sd, sd)))
        return pd.Series(values).reindex(names)


@dataclass(frozen=True)
class Items:
    """A factor model of every column. Its estimates are ``loadings`` and ``intercepts``, with
    ``corr``, ``sigma``, ``guess`` or ``unique`` (SDs) where the model has them."""

    count: int
    factors: int | list[list[int]]  # exploratory, or the items of each factor
    family: str = "binomial"
    correlated: bool = True
    trials: int | None = None  # with trials, each item has a unique factor
    mcem: dict | None = None  # arguments of fit_mcem, if that is the method
    guessing: bool = False

    @property
    def items(self):
        return [f"i{number:02d}" for number in range(1, self.count + 1)]

    def model(self, data):
        import lvmodels as lv

        formula, factors = " + ".join(self.items) + " ~ 1", self.factors
        if self.trials:
            return lv.BinomialFactorModel.from_formula(
                formula, data, factors=factors, trials=self.trials
            )
        if isinstance(factors, int):
            return lv.FactorModel.from_formula(
                formula, data, factors=factors, family=self.family, guessing=self.guessing
            )
        named = {f"F{k}": [self.items[i] for i in own] for k, own in enumerate(factors, 1)}
        return lv.FactorModel.from_formula(
            formula, data, factors=named, family=self.family, correlated=self.correlated
        )

    def params(self, estimates, names):
        return pd.Series(self.values(estimates))[names]

    def values(self, estimates):
        loadings = np.reshape(estimates["loadings"], (self.count, -1))
        intercepts = np.reshape(estimates["intercepts"], (self.count, -1))
        labels = [f"F{k + 1}" for k in range(loadings.shape[1])]
        values = _correlations(labels, np.atleast_2d(estimates.get("corr", np.eye(len(labels)))))
        for row, item in enumerate(self.items):
            values.update({f"loading[{f},{item}]": loadings[row, k] for k, f in enumerate(labels)})
            values[f"{item}:Intercept"] = intercepts[row, 0]
            values.update({f"cut[{item},{k}|{k + 1}]": -d for k, d in enumerate(intercepts[row])})
            for key, name in ("sigma", "sigma"), ("unique", "sd"), ("guess", "guess"):
                if key in estimates:
                    values[f"{name}[{item}]"] = estimates[key][row]
        return values


@dataclass(frozen=True)
class Countries:
    """Items whose loadings and intercepts the groups of ``country`` share. Its estimates are those
    of `Items` for each group, with the factors' ``means`` and ``cov``."""

    count: int
    factors: list[list[int]]
    family: str
    items = Items.items

    def model(self, data):
        import lvmodels as lv

        named = {f"F{k}": [self.items[i] for i in own] for k, own in enumerate(self.factors, 1)}
        return lv.FactorModel.from_formula(
            "~ 1",
            data,
            factors=named,
            family=self.family,
            by="country",
            equal=["loadings", "intercepts"],
        )

    def params(self, estimates, names):
        values, labels = {}, [f"F{k + 1}" for k in range(len(self.factors))]
        for group, own in enumerate(estimates):
            cov = np.atleast_2d(own["cov"])
            sd = np.sqrt(np.diag(cov))
            found = Items(self.count, self.factors).values(own | {"corr": cov / np.outer(sd, sd)})
            for label, mean, spread in zip(labels, np.ravel(own["means"]), sd, strict=True):
                found |= {f"path[{label},Intercept]": mean, f"sd[{label}]": spread}
            values |= found | {f"{name}@{group}": value for name, value in found.items()}
        return pd.Series(values)[names]


@dataclass(frozen=True)
class OwnEffects:
    """The BLN model of every column. Its estimates are ``intercepts`` and ``cov``."""

    count: int
    trials: int
    items = Items.items

    def model(self, data):
        import lvmodels as lv

        formula = " + ".join(self.items) + " ~ 1"
        return lv.BinomialNormalModel.from_formula(formula, data, trials=self.trials)

    def params(self, estimates, names):
        cov = np.array(estimates["cov"])
        sd = np.sqrt(np.diag(cov))
        values = _correlations(self.items, cov / np.outer(sd, sd))
        for item, intercept, own in zip(self.items, estimates["intercepts"], sd, strict=True):
            values.update({f"{item}:Intercept": intercept, f"sd[{item}]": own})
        return pd.Series(values)[names]


def _correlations(labels, matrix):
    pairs = zip(*np.triu_indices(len(labels), 1), strict=True)
    return {f"corr[{labels[a]},{labels[b]}]": matrix[a, b] for a, b in pairs}
