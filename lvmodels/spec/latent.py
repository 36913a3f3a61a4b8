"""A latent variable as the user declares it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Latent:
    r"""A latent variable with estimated loadings.

    It adds :math:`\eta_j (z_{ij}'\lambda)` to the linear predictor of row :math:`i` in cluster
    :math:`j`, where :math:`z` holds the columns of ``loadings``.

    Parameters
    ----------
    name : str
        Its name in parameters, such as ``sd[name]``, and in ``structural``.
    groups : str or None
        The column that labels its clusters; ``"a:b"`` is for labels of ``b`` that repeat within
        ``a``. On wide data None means the subjects.
    loadings : str, list of str or None
        On long data, a formula with a loading for each column. On wide data, the items that load
        on it. ``"1"`` gives a random intercept. With None the variable acts only through
        ``structural``.
    identify : {"first", "variance", None}
        ``"first"`` fixes the first loading, if there is one, at 1; ``"variance"`` fixes the
        standard deviation at 1; None leaves the scale to ``constraints``.

    Examples
    --------
    >>> import lvmodels as lv
    >>> lv.Latent("ability", groups="pupil", loadings="0 + item")
    Latent(name='ability', groups='pupil', loadings='0 + item', identify='first')
    """

    name: str
    groups: str | None
    loadings: str | Sequence[str] | None = "1"
    identify: str | None = "first"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"A Latent's name must be text, such as 'ability'; got {self.name!r}.")
        if not isinstance(self.groups, str | None):
            raise ValueError(
                f"groups of Latent {self.name!r} must be the name of a column, not a "
                f"{type(self.groups).__name__}. Add the labels to the data as a column."
            )
        if not isinstance(self.loadings, str | list | tuple | None):
            raise ValueError(
                f"loadings of Latent {self.name!r} must be a formula such as '0 + item', or None; "
                f"got {self.loadings!r}. Fix loadings at numbers with constraints."
            )
        if self.identify not in ("first", "variance", None):
            raise ValueError(
                f"identify={self.identify!r} of Latent {self.name!r} is not known. "
                "Use 'first', 'variance' or None."
            )
