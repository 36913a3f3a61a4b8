"""The covariance of the estimates, in the optimiser's coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from lvmodels.arrays import Floats, Ints
from lvmodels.core.problem import Level
from lvmodels.core.weights import unit_frequencies
from lvmodels.design.design import Design
from lvmodels.estimate.fit import Fit

_COV_TYPES = ("nonrobust", "robust", "cluster")


@dataclass(frozen=True, eq=False)
class CovarianceRequest:
    """The kind of standard errors asked for; build it with `check`."""

    cov_type: str
    units: str = ""  # that a sandwich is over, in words, such as "20 clusters of region"
    clusters: Ints | None = None  # for "cluster": the one that holds each top-level unit

    @classmethod
    def check(
        cls, design: Design, cov_type: str | None, cov_kwds: Mapping[str, Any] | None
    ) -> "CovarianceRequest":
        if cov_type is None:
            cov_type = "robust" if design.spec.sampling_weights else "nonrobust"
        if cov_type not in _COV_TYPES:
            raise ValueError(
                f"cov_type={cov_type!r} is not known. Use 'nonrobust', 'robust' (the sandwich over "
                "top-level clusters) or 'cluster' with cov_kwds={'groups': column}."
            )
        keys = list(cov_kwds) if isinstance(cov_kwds, Mapping) else cov_kwds
        if (keys or []) != (["groups"] if cov_type == "cluster" else []):
            raise ValueError(
                f"cov_kwds holds {keys!r} with cov_type={cov_type!r}. Pass cov_type='cluster' with "
                "cov_kwds={'groups': column}, or another cov_type without cov_kwds."
            )
        if cov_type == "nonrobust":
            return cls(cov_type)
        if cov_kwds:
            groups = cov_kwds["groups"]
            name = groups if isinstance(groups, str) else "cov_kwds['groups']"
            clusters = _higher_clusters(design, groups, name)
            count = int(clusters.max()) + 1
        else:
            name, clusters = design.groupings[0].name or "", None
            count = round(unit_frequencies(design.problem.clusters).sum())
        over = f"clusters of {name}" if name else "independent units"
        if count < 2:
            raise ValueError(
                f"cov_type={cov_type!r} needs at least 2 {over}, and the data have {count}. "
                "Use cov_type='nonrobust'."
            )
        return cls(cov_type, f"{count:,} {over}", clusters)

    @property
    def description(self) -> str:
        return f"robust (sandwich) over {self.units}" if self.by_cluster else "observed information"

    @property
    def by_cluster(self) -> bool:
        """Whether the fit must give each cluster's score."""
        return self.cov_type != "nonrobust"

    def estimate(self, fit: Fit, flat: Floats, top: Level) -> Floats:
        """The covariance with the ``flat`` directions held fixed."""
        bread = inverse_information(fit.information, flat)
        if not self.by_cluster:
            return bread
        assert fit.cluster_scores is not None
        return bread @ self._meat(fit.cluster_scores, top) @ bread

    def _meat(self, scores: Floats, top: Level) -> Floats:
        frequency = unit_frequencies(top)
        if top.sampling is not None:
            scores = scores * top.sampling[:, None]
        if self.clusters is None:
            count, meat = frequency.sum(), (scores.T * frequency) @ scores
        else:
            count = self.clusters.max() + 1
            totals = np.zeros((count, scores.shape[1]))
            np.add.at(totals, self.clusters, scores * frequency[:, None])
            meat = totals.T @ totals
        return meat * (count / (count - 1))


def inverse_information(information: Floats, flat: Floats) -> Floats:
    """The inverse across the directions that are orthogonal to the columns of ``flat``."""
    if not np.isfinite(information).all():
        return np.full_like(information, np.nan)
    # A unit diagonal keeps the digits of a weak direction beside a very sharp one.
    scale = np.sqrt(np.maximum(np.abs(np.diag(information)), 1))
    kept = null_space(flat.T / scale) if flat.shape[1] else np.eye(len(information))
    kept = kept / scale[:, None]
    curvatures, directions = np.linalg.eigh(kept.T @ information @ kept)
    directions = kept @ directions
    with np.errstate(all="ignore"):
        return (directions / curvatures) @ directions.T


def _higher_clusters(design: Design, groups: Any, name: str) -> Ints:
    codes, _ = pd.factorize(design.column(groups, "cov_kwds['groups']").iloc[design.used])
    if codes.min() < 0:
        raise ValueError(
            f"The clusters in {name} are missing for {np.count_nonzero(codes < 0):,} of the rows "
            "that the model uses. Fill them in, or drop those rows."
        )
    top = design.groupings[0]
    clusters = np.empty(len(top.labels), dtype=int)
    clusters[top.units] = codes
    split = clusters[top.units] != codes
    if split.any():
        raise ValueError(
            f"The clusters in {name} split {top.name or 'unit'} "
            f"{top.labels[top.units[split.argmax()]]}. Each of the model's top-level units must "
            "lie within one cluster: choose a column at that level or above."
        )
    return clusters
