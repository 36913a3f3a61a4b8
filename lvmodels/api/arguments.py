"""Checks of the arguments that fitting and the likelihood take."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lvmodels.arrays import Floats
from lvmodels.core.problem import Problem, is_membership
from lvmodels.core.structure import Kind, Structure
from lvmodels.design.design import Design
from lvmodels.design.priors import free_matches
from lvmodels.estimate.restricted import why_not_linear
from lvmodels.factor.exploratory import Exploratory
from lvmodels.families import Range
from lvmodels.inference.covariance import CovarianceRequest
from lvmodels.inference.estimate import oblique_design
from lvmodels.inference.reference import (
    BETWEEN_WITHIN,
    CLUSTERS,
    KENWARD_ROGER,
    NORMAL,
    SATTERTHWAITE,
)
from lvmodels.integrate.choice import METHODS
from lvmodels.predict.classes import choose_level
from lvmodels.spec.options import check_choice, check_count
from lvmodels.spec.spec import ROWS
from lvmodels.text import suggestion

if TYPE_CHECKING:
    from lvmodels.estimate.mcem.fitting import Schedule


def check_rule(integration: Any, points: Any) -> None:
    check_choice("integration", integration, *METHODS)
    check_count("points", points)
    if points is not None and integration in ("auto", "laplace"):
        raise ValueError(
            f"points={points} has no meaning with integration={integration!r}. Leave it out, or "
            "pass integration='adaptive', 'hermite' or 'qmc'."
        )


def checked_reml(design: Design, reml: Any) -> bool:
    """Whether to fit by REML."""
    _check_flag("reml", reml)
    obstacle = _why_not_linear(design)
    if reml and obstacle:
        raise ValueError(
            f"reml=True needs a linear mixed model, and this is none: {obstacle}. Leave reml out, "
            "for maximum likelihood."
        )
    return not obstacle if reml is None else bool(reml)


def checked_ddf(
    design: Design, request: CovarianceRequest, ddf: Any, use_t: Any, reml: bool | None
) -> str:
    """The method for degrees of freedom. ``reml`` is None if the fit is not by Newton's method."""
    _check_flag("use_t", use_t)
    obstacle = _why_not_linear(design) or "only fit() offers it" * (reml is None)
    if ddf is None:
        if use_t is not None and not use_t:
            return NORMAL
        if request.by_cluster:
            return CLUSTERS
        is_mixed = design.problem.structure.variables and not design.spec.wide
        return SATTERTHWAITE if not obstacle else BETWEEN_WITHIN if is_mixed or use_t else NORMAL
    check_choice("ddf", ddf, SATTERTHWAITE, KENWARD_ROGER, BETWEEN_WITHIN, NORMAL)
    if use_t is not None and use_t == (ddf == NORMAL):
        raise ValueError(f"use_t={use_t} contradicts ddf={ddf!r}. Pass only one of them.")
    if ddf in (SATTERTHWAITE, KENWARD_ROGER):
        if obstacle:
            raise ValueError(
                f"ddf={ddf!r} needs a linear mixed model, and cannot serve here: {obstacle}. Use "
                "'between-within' or 'normal'."
            )
        if request.by_cluster:
            raise ValueError(
                f"ddf={ddf!r} rests on the model's own covariance, which "
                f"cov_type={request.cov_type!r} replaces. Leave out one of the two."
            )
        if ddf == KENWARD_ROGER and not reml:
            raise ValueError(f"ddf={ddf!r} needs REML. Leave out reml=False, or use another ddf.")
    return str(ddf)


def _why_not_linear(design: Design) -> str:
    if design.spec.wide:
        return "it is a model of wide data, not a GLLAMM"
    return "it has priors" if design.problem.structure.priors else why_not_linear(design.problem)


def _check_flag(argument: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_ | None):
        raise ValueError(f"{argument}={value!r} must be True, False or None.")


def checked_schedule(*given: Any) -> "Schedule":
    from lvmodels.estimate.mcem.fitting import Schedule
    from lvmodels.integrate.sampling import FEWEST_DRAWS, MOST_DRAWS

    schedule = Schedule(*given)
    for name, count in schedule._asdict().items():
        check_count(name, count, least=FEWEST_DRAWS if name == "draws" else 1)
    iterations, draws, average_last, maxiter = counts = [count and int(count) for count in schedule]
    if draws and draws > MOST_DRAWS:
        raise ValueError(
            f"draws={draws} is over the limit of {MOST_DRAWS:,} for each cluster. For less Monte "
            "Carlo error, average more iterations with average_last."
        )
    if iterations and maxiter:
        raise ValueError(
            f"iterations={iterations} fixes the length of the run, so maxiter={maxiter} has no "
            "meaning. Leave one of them out."
        )
    if average_last and average_last > Schedule(*counts).most_iterations:
        raise ValueError(
            f"average_last={average_last} is more than the {schedule.most_iterations} iterations "
            f"of the run. Average fewer, or raise {'iterations' if iterations else 'maxiter'}."
        )
    return Schedule(*counts)


def refuse_joint_errors(design: Design, method: str) -> None:
    if design.problem.structure.joint_errors:
        raise ValueError(
            f"{method} needs independent errors with a variance above zero, which residual= and "
            "a sigma of 0 rule out. Use fit(), whose likelihood is exact here."
        )


def refuse_crossed(design: Design, method: str) -> None:
    if not design.problem.nested:
        raise ValueError(f"{method} needs nested groups, and these are crossed. Use fit().")


def npml_level(design: Design, groups: str | None) -> int:
    refuse_joint_errors(design, "fit_npml()")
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


def check_npml_priors(normal: Design, discrete: Design) -> None:
    """``discrete`` has mass points in place of one level's normal distribution."""
    structure = discrete.problem.structure
    before, after = (free_matches(one.spec, one.problem.structure) for one in (normal, discrete))
    of_points = structure.of_kind(Kind.LOCATION, Kind.MEMBER)
    for key, numbers in after.items():
        if of_points[numbers].any() or (before[key] and not numbers):
            raise ValueError(
                "fit_npml() replaces the level's distribution by mass points that it moves and "
                f"renumbers, so the prior on {key!r} cannot stay. Remove it, or use fit()."
            )


def _check_bounded(problem: Problem, level: int) -> None:
    """With a point for each unit, too few continuous responses are fitted without error."""
    structure = problem.structure
    sections = [s for s in problem.sections if s.level >= level and not is_membership(s)]
    free = np.isnan(structure.restrictions.fixed[structure.of_kind(Kind.DISPERSION)]).any()
    if free and all(section.family.continuous for section in sections):
        units = np.concatenate([problem.units(s, level) for s in sections])
        most = np.bincount(units).max()
        if most <= sum(v.level == level and v.indicator < 0 for v in structure.variables):
            raise ValueError(
                f"fit_npml() has no maximum here: with at most {most} continuous response(s) in a "
                "cluster, the likelihood grows without limit as the residual variance goes to "
                "zero. Fix sigma or shape by a constraint, or give the number of mass_points."
            )


def designs_by_factors(design: Design, factors: Iterable[int]) -> dict[int, Design]:
    if not design.spec.exploratory:
        raise ValueError(
            "compare_factors needs exploratory factors, but this model states its own "
            "loadings. Build a FactorModel with a number, such as factors=1."
        )
    return {size: design.respecify(exploratory=size) for size in _sizes("factors", factors)}


def designs_by_classes(design: Design, classes: Iterable[int]) -> dict[int, Design]:
    if not design.spec.classes:
        raise ValueError(
            "compare_classes needs latent classes, and this model has none. Build a "
            "LatentClassModel; for the number of mass points, use fit_npml()."
        )
    return {size: design.respecify(classes=size) for size in _sizes("classes", classes)}


def _sizes(name: str, given: Iterable[int]) -> list[int]:
    sizes = list(given) if isinstance(given, Iterable) else []
    if not sizes or None in sizes:
        raise ValueError(f"{name}={given!r} must list numbers of {name}, as [1, 2, 3] does.")
    for size in sizes:
        check_count(name, size)
    return list(map(int, sizes))


# ---- Values of the parameters


def is_oblique(design: Design, params: Any) -> bool:
    """Whether ``params`` ends with correlations of rotated factors, which this design lacks."""
    if design.spec.exploratory < 2:
        return False
    structure = design.problem.structure
    names = Exploratory(design).corr_names
    if names[0] in structure.names:
        return False
    if isinstance(params, Mapping | pd.Series) and any(name in params for name in names):
        return True
    return np.size(params) == np.isnan(structure.restrictions.fixed).sum() + len(names)


def own_values(design: Design, params: Any) -> Floats:
    """The design's own values for ``params``, which may be those of an oblique rotation."""
    if is_oblique(design, params):
        return Exploratory(design).uncorrelated(own_values(oblique_design(design), params))
    return _values_from(design.problem.structure, params, "params")


def checked_start(design: Design, start_params: Any) -> Floats | None:
    """``start_params`` as values, with NaN where the automatic start should serve."""
    if start_params is None:
        return None
    oblique = is_oblique(design, start_params)
    given = oblique_design(design) if oblique else design
    values = _values_from(given.problem.structure, start_params, "start_params", partial=True)
    _check_ranges(given, values, "start_params")
    return Exploratory(design).uncorrelated(values) if oblique else values


def checked_values(design: Design, params: Any) -> Floats:
    """``params`` as values, all of which are given and in range."""
    structure = design.problem.structure
    values = _values_from(structure, params, "params")
    if (absent := np.isnan(values)).any():
        raise ValueError(f"params gives {structure.names[absent.argmax()]} = nan. Give a number.")
    _check_ranges(design, values, "params")
    return values


def _values_from(structure: Structure, params: Any, argument: str, partial: bool = False) -> Floats:
    """Every parameter's value, from a vector laid out as ``params``, a Series or a dict.

    With ``partial``, parameters that are not named are NaN.
    """
    values = structure.restrictions.fixed.copy()
    estimated = np.flatnonzero(np.isnan(values))
    names = [structure.names[number] for number in estimated]
    by_name = isinstance(params, Mapping) or (
        isinstance(params, pd.Series) and not pd.api.types.is_integer_dtype(params.index)
    )
    if by_name:
        given = dict(params.items())
        _check_names(given, structure.names, [] if partial else names, argument)
        params = [given.get(name, np.nan) for name in names]
    try:
        vector = np.asarray(params, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must hold numbers: {error}.") from None
    if vector.shape != estimated.shape:
        raise ValueError(
            f"{argument} has shape {vector.shape}, but the model has {len(names)} parameters that "
            f"are not fixed: {', '.join(names)}. Give a value for each, in that order or by name."
        )
    values[estimated] = vector
    return values


def _check_ranges(design: Design, values: Floats, argument: str) -> None:
    structure = design.problem.structure
    for outside, allowed in [
        (np.isinf(values), "finite"),
        (structure.of_range(Range.POSITIVE) & (values < 0), "zero or more"),
        (structure.of_range(Range.CORRELATION) & (np.abs(values) > 1), "between -1 and 1"),
        (structure.of_range(Range.PROPORTION) & (np.abs(values - 0.5) > 0.5), "between 0 and 1"),
    ]:
        if outside.any():
            number = outside.argmax()
            raise ValueError(
                f"{argument} gives {structure.names[number]} = {values[number]:g}, which must be "
                f"{allowed}. Values are on the scale that the summary prints."
            )
    residual = structure.residual
    if (
        residual
        and np.isfinite(values[residual.parameters]).all()
        and not residual.in_range(values)
    ):
        raise ValueError(
            f"With {argument}, the errors' correlations ({structure.names[residual.parameters[0]]} "
            "and any others) do not form a positive definite matrix. Give values nearer to zero."
        )
    for cuts in design.rising_cuts:
        for below, above in pairwise(cut for cut in cuts if not np.isnan(values[cut])):
            if values[above] < values[below]:
                raise ValueError(
                    f"The cuts cross: with {argument}, {structure.names[above]} = "
                    f"{values[above]:g} lies below {structure.names[below]} = {values[below]:g}. "
                    "Give increasing cuts."
                )


def _check_names(given: dict[Any, Any], known: list[str], needed: list[str], argument: str) -> None:
    for name in given:
        if name not in known:
            advice = suggestion(str(name), known, "parameters")
            raise ValueError(f"{argument} names {name!r}, which is not a parameter. {advice}")
    absent = [name for name in needed if name not in given]
    if absent:
        raise ValueError(f"{argument} lacks {', '.join(absent)}. Give a value for each.")
