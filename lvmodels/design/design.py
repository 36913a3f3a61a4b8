"""A model with its data: the engine's arrays, and their labels."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from lvmodels.arrays import Ints
from lvmodels.design.records import Covariate, Grouping, Loading, Response, Source
from lvmodels.engine.problem import Problem
from lvmodels.spec.spec import Spec


@dataclass(frozen=True, eq=False)
class Design:
    """What a model holds. Rows are always given as positions in `frame`.

    Attributes
    ----------
    spec : Spec
        The user's arguments; ``spec.wide`` and ``spec.formula`` among them.
    problem : Problem
        The used rows, never collapsed. Rows of zero weight and subjects without a response are
        left out; `for_data` gives them their place.
    frame : DataFrame
        A private copy of the columns that the model uses, under the user's index. It has every row
        that ``subset`` chose, used or not.
    index : Index
        That index.
    used : array of int
        The rows in ``problem``, in order.
    placed : array of int
        The rows that predictions and scores should show: also those of zero weight, and subjects
        without a response.
    dropped : dict
        The other rows by reason, such as ``"missing age"``; each row is counted once.
    missing_cells : int
        Responses that used subjects lack, in wide data.
    nobs : int or float
        Used rows times their frequencies at every level.
    responses : tuple of Response
    sources : tuple of Source
        One for each of ``problem.sections``. A response may have several sections.
    groupings : tuple of Grouping
        One for each of ``problem.levels``. In wide data the last holds the subjects.
    loadings : tuple of tuple of Loading
        For each of ``problem.structure.variables``.
    roles : tuple of str
        For each variable: "effect" (lme4-style), "factor" (a factor or a Latent), "unique" or
        "correlated" (an item's own effect), or "class" (a class indicator).
    covariates : tuple of Covariate
        The structural covariates.
    reasons : tuple of str
        For each parameter, why it is fixed or tied; empty if it is neither.
    terms : dict
        For each term of the formula, its fixed effects' numbers among the parameters.
    aliased : tuple of str
        Parameters left out because their columns repeat others.
    cautions : tuple of str
        Reasons, known before fitting, why the model is not identified.
    """

    spec: Spec
    problem: Problem
    frame: pd.DataFrame
    index: pd.Index
    used: Ints
    placed: Ints
    dropped: dict[str, Ints]
    missing_cells: int
    nobs: float
    responses: tuple[Response, ...]
    sources: tuple[Source, ...]
    groupings: tuple[Grouping, ...]
    loadings: tuple[tuple[Loading, ...], ...]
    roles: tuple[str, ...]
    covariates: tuple[Covariate, ...]
    reasons: tuple[str, ...]
    terms: dict[str, list[int]]
    aliased: tuple[str, ...]
    cautions: tuple[str, ...]

    def level_of(self, groups: str | None) -> int:
        """The level of a grouping's name; None is the subjects of wide data."""
        raise NotImplementedError

    def constrain(self, constraints: Any) -> "Design":
        """This design with further constraints. It shares the arrays."""
        raise NotImplementedError

    def respecify(self, **changes: Any) -> "Design":
        """The same data under a spec with these fields changed.

        ``exploratory=3`` gives another number of factors, and ``mass_points={"g": 4}`` of points.
        """
        raise NotImplementedError

    def for_data(self, data: Any = None, *, responses: bool = True, groups: bool = True) -> "Design":
        """This model, with its transforms, columns and Structure, on other rows.

        Parameters
        ----------
        data : DataFrame, optional
            By default the model's own frame. Every row with complete covariates is used: one of
            zero weight or without a response keeps its units. Top-level weights play no part.
        responses : bool
            If False no response or weight is read: every row or subject gets every item, with
            ``y = 0``, and ``trials`` is 1 where its column is absent.
        groups : bool
            If False no grouping is read: each row, subject or choice set is alone in its unit at
            every level.
        """
        raise NotImplementedError

    def to_plain(self) -> dict[str, Any]:
        """The spec and the frame as dicts, lists, text, numbers and NumPy arrays."""
        raise NotImplementedError

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Design":
        raise NotImplementedError
