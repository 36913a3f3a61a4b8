"""Nonparametric maximum likelihood."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from lvmodels.api.model_core import ModelCore
from lvmodels.api.results import LatentResults
from lvmodels.core.problem import Problem, is_membership
from lvmodels.core.structure import Kind
from lvmodels.design.design import Design
from lvmodels.display.progress import progress_bar
from lvmodels.families.base import CONTINUOUS
from lvmodels.parallel import threads
from lvmodels.predict.classes import choose_level
from lvmodels.spec.options import check_count, check_jobs
from lvmodels.spec.spec import ROWS


class DiscreteMixin(ModelCore):
    def fit_npml(
        self,
        groups: str | None = None,
        *,
        max_points: int = 30,
        starts: int = 10,
        rng: Any = None,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        disp: bool | None = None,
    ) -> LatentResults:
        """Estimate a level's latent distribution without assuming its shape.

        The nonparametric maximum likelihood estimate is discrete: the level's latent variables take
        the values ``z_k`` with probabilities ``p_k``, where ``sum(p_k * z_k) = 0``. Starting from
        one point, another is added wherever the derivative of the log-likelihood by its mass is
        positive, until none gains more than 0.002.

        Parameters
        ----------
        groups : str, optional
            The grouping whose latent variables become discrete; needed if several have some.
            Other levels stay as the model has them.
        max_points : int
            If more would help, the fit stops here and reports that it has not converged.
        starts : int
            Fresh starting points that are tried with the final number of mass points.
        rng : int or numpy.random.Generator, optional
            For the search. Without it, every fit gives the same answer.
        cov_type, cov_kwds, n_jobs, disp
            As for `fit`.

        Returns
        -------
        LatentResults
            Of the model with the number of mass points that was found. Its standard errors take
            that number as known.

        Examples
        --------
        >>> import lvmodels as lv
        >>> import pandas as pd
        >>> litters = pd.DataFrame({"litter": range(8), "ill": [1, 2, 2, 3, 2, 2, 15, 15]})
        >>> model = lv.GLLAMM.from_formula(
        ...     "ill ~ 1 + (1 | litter)", litters, family="binomial", trials=20)
        >>> model.fit_npml().mass_points("litter").round(2)
               litter:Intercept  probability
        class
        1                 -0.82         0.75
        2                  2.47         0.25
        """
        from lvmodels.estimate.npml import fit_npml

        check_count("max_points", max_points)
        check_count("starts", starts)
        check_jobs(n_jobs)
        design = self._design
        level = _npml_level(design, groups)
        key = design.groupings[level].name or ROWS
        reporting = self._reporting(cov_type, cov_kwds)

        @cache
        def design_with(points: int) -> Design:
            return design.respecify(mass_points=design.spec.mass_points | {key: points})

        with progress_bar(disp, "Adding mass points") as advance, threads(n_jobs):
            points, fit = fit_npml(
                lambda points: design_with(points).problem,
                level,
                max_points,
                starts=starts,
                rng=np.random.default_rng(0 if rng is None else rng),
                by_cluster=reporting.covariance.by_cluster,
                progress=lambda loglike, rule: advance(f"log-likelihood {loglike:.3f}"),
            )
            return type(self)(design_with(points))._finish(fit, reporting, LatentResults, npml=True)


def _npml_level(design: Design, groups: str | None) -> int:
    structure = design.problem.structure
    if design.spec.classes:
        raise ValueError(
            "fit_npml() does not choose a number of latent classes. Fit each number of classes and "
            "pass the results to lv.compare."
        )
    levels = sorted({variable.level for variable in structure.variables})
    if not levels:
        raise ValueError("fit_npml() needs a latent variable, such as (1 | group). Use fit().")
    level = choose_level(design, groups, levels, "latent variables")
    name = design.groupings[level].name or ROWS
    if design.spec.membership.get(name, "1").strip() != "1":
        raise ValueError(
            f"fit_npml() cannot be combined with membership={design.spec.membership[name]!r}. Give "
            "the number of mass_points and use fit()."
        )
    for mixture in structure.mixtures:
        own = [p for v in structure.variables if v.level == level for p in v.locations]
        named = structure.restrictions.matrix[:, [*own, *mixture.member.ravel()]].any()
        if mixture.level == level and named:
            raise ValueError(
                "fit_npml() moves and renumbers the mass points, so constraints cannot name them. "
                "Remove those constraints, or use fit()."
            )
    _check_bounded(design.problem, level)
    return level


def _check_bounded(problem: Problem, level: int) -> None:
    """With a point for each unit, too few continuous responses are fitted without error."""
    structure = problem.structure
    sections = [s for s in problem.sections if s.level >= level and not is_membership(s)]
    free = np.isnan(structure.restrictions.fixed[structure.of_kind(Kind.DISPERSION)]).any()
    if free and all(section.family.name in CONTINUOUS for section in sections):
        units = np.concatenate([problem.units(s, level) for s in sections])
        most = np.bincount(units).max()
        if most <= sum(v.level == level and v.indicator < 0 for v in structure.variables):
            raise ValueError(
                f"fit_npml() has no maximum here: with at most {most} continuous response(s) in a "
                "cluster, the likelihood grows without limit as the residual variance goes to "
                "zero. Fix sigma or shape by a constraint, or give the number of mass_points."
            )
