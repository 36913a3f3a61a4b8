"""Latent class models."""

from collections.abc import Sequence
from typing import Any, Self

from lvmodels.api.construction import design_from, document_arguments
from lvmodels.api.model import LatentModel


class LatentClassModel(LatentModel):
    r"""A latent class model, for data with a row per subject.

    A subject is in class :math:`c` with probability proportional to :math:`\exp(v'\gamma_c)`,
    where :math:`\gamma_1 = 0` and :math:`v` holds the columns of ``membership``. Within a class
    the items are independent, and item :math:`i` has the linear predictor

    .. math:: \nu_{ic} = x'\beta_{ic}.

    Ordinal items have their own cuts in each class; ``sigma``, ``alpha`` and ``shape`` are common
    to the classes. Build the model with `from_formula`.

    Examples
    --------
    >>> import lvmodels as lv
    >>> model = lv.LatentClassModel.from_formula(
    ...     "mem1 + att1 + mem2 + att2 ~ 1", lv.datasets.load_leading_crowd(), classes=2,
    ...     family="binomial", freq_weights="count",
    ... )
    >>> list(model.fit().params.index[[0, 4, 8]])
    ['class[1]:mem1:Intercept', 'class[2]:mem1:Intercept', 'member[2]:Intercept']
    """

    @classmethod
    @document_arguments
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        classes: int,
        family: Any,
        membership: str | None = None,
        link: Any = None,
        items: Sequence[str] | None = None,
        trials: Any = None,
        offset: Any = None,
        exposure: Any = None,
        constraints: str | Sequence[str] | None = None,
        scale: str | None = None,
        thresholds: str | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        weight_scaling: str | None = None,
        subset: Any = None,
        missing: str = "drop",
        eval_env: Any = 0,
    ) -> Self:
        """Build the model from a formula and a row per subject."""
        return cls(design_from(locals(), wide=True))
