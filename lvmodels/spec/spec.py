"""A model's arguments as plain data, and a latent variable as the user declares it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lvmodels.families import Role, wrappers
from lvmodels.families.declarations import LinearPredictor

# For arguments by item, the key of the value that serves every item; for arguments by grouping,
# the key of rows (long data) or subjects (wide data).
ALL = ROWS = ""


@dataclass(frozen=True)
class Spec:
    """What the user asked for, checked as far as it can be without data.

    Every field is made of dicts with text keys, lists, text, numbers and None. Arrays that the
    user passed are named here and held as columns of the design's table.
    """

    wide: bool
    responses: list[str]  # wide: each item's expression; long: the response[, the failures]
    predictors: str  # the right side of the formula, lme4-style terms included
    family: dict[str, str]
    link: dict[str, str] = field(default_factory=dict)
    item: str | None = None
    choice_set: str | None = None
    trials: dict[str, str | float] = field(default_factory=dict)
    offset: dict[str, str | float] = field(default_factory=dict)
    exposure: dict[str, str | float] = field(default_factory=dict)
    scale: str | None = None
    unscaled: list[str] = field(default_factory=list)  # the families that `scale` leaves alone
    thresholds: str | None = None
    residual: str | list[list[str]] | None = None  # long: a structure; wide: pairs of items
    known_variance: str | None = None
    # By a wrapper's argument, then by item: the source of each predictor that it adds.
    wrappers: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    truncated: bool = False  # a row of only zeros could not be in the data

    # Confirmatory factors, then `Latent`s: name, groups, loadings and identify of each.
    latent: list[dict[str, Any]] = field(default_factory=list)
    exploratory: int = 0  # the number of exploratory factors
    exploratory_identify: str | None = "auto"
    own_effects: str | None = None  # a normal effect per item: "unique" or "correlated"
    classes: int = 0  # the number of latent classes, each with its own coefficients
    correlated: bool | list[list[str]] = True
    structural: list[str] = field(default_factory=list)
    observed: list[str] = field(default_factory=list)  # the items that `structural` names
    outcomes: list[str] = field(default_factory=list)  # those that are items only by being named
    # Whether "auto" fixes the first loading of a factor that is regressed on another.
    anchors_explained: bool = False
    mass_points: dict[str, int] = field(default_factory=dict)
    membership: dict[str, str] = field(default_factory=dict)

    by: str | None = None  # the column of the groups that each have their own parameters
    equal: list[str] = field(default_factory=list)  # the kinds of parameter that they share
    free: list[str] = field(default_factory=list)  # the parameters or items that are exempt

    constraints: list[str] = field(default_factory=list)
    later_constraints: list[str] = field(default_factory=list)  # added by `constrain`
    priors: dict[str, dict[str, Any]] = field(default_factory=dict)  # as from `read_priors`

    freq_weights: dict[str, str] = field(default_factory=dict)
    sampling_weights: dict[str, str] = field(default_factory=dict)
    bare_weights: list[str] = field(default_factory=list)  # arguments that named no level
    weight_scaling: str | None = None
    scaled_unasked: bool = False  # the scaling is the default's
    missing: str = "drop"

    @property
    def formula(self) -> str:
        return f"{' + '.join(self.responses)} ~ {self.predictors}"

    def source(self, label: str, predictor: LinearPredictor) -> Any:
        """The formula, number or column behind a predictor that a wrapper adds to an item."""
        return for_item(self.wrappers[str(predictor.formula)], label)[predictor.name]

    def sources(self, role: Role) -> list[tuple[str, Any]]:
        """The name and the source of each predictor of this role that wrappers add, once each."""
        found = [
            (predictor.name, own[predictor.name])
            for argument, by_item in self.wrappers.items()
            for own in by_item.values()
            for predictor in wrappers()[argument].adds
            if predictor.role is role and predictor.name in own
        ]
        return list(dict.fromkeys(found))

    @property
    def given_columns(self) -> list[str]:
        """The columns that enter predictors as they are: offsets, exposures and limits."""
        named = [*self.offset.values(), *self.exposure.values()]
        named += [source for _, source in self.sources(Role.GIVEN)]
        return [name for name in named if isinstance(name, str)]

    def to_plain(self) -> dict[str, Any]:
        """The fields by name; ``Spec(**plain)`` restores them."""
        return asdict(self)


def _count_names(names: Any) -> int:
    """The length of a list of text; 0 for anything else."""
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return len(names) if is_list else 0


def for_item(values: dict[str, Any], label: str) -> Any:
    """An argument's value for one item, or None."""
    return values.get(label, values.get(ALL))


@dataclass(frozen=True)
class Latent:
    r"""A latent variable with estimated loadings.

    It adds :math:`\eta_j (z_{ij}'\lambda)` to the linear predictor of row :math:`i` in cluster
    :math:`j`, where :math:`z` holds the columns of ``loadings``.

    Parameters
    ----------
    name : str
        Its name in parameters, such as ``sd[name]``, and in ``structural``.
    groups : str, list of str or None
        The column that labels its clusters; ``"a:b"`` is for labels of ``b`` that repeat within
        ``a``. On wide data None means the subjects. A list is for multiple membership: its columns
        draw on one set of labels, and may have gaps.
    loadings : str, list of str or None
        On long data, a formula with a loading for each column. On wide data, the items that load
        on it. ``"1"`` gives a random intercept. With None the variable acts only through
        ``structural``.
    identify : {"first", "variance", None}
        ``"first"`` fixes the first loading, if there is one, at 1; ``"variance"`` fixes the
        standard deviation at 1; None leaves the scale to ``constraints``.
    shares : list of str, optional
        For each column in a list of ``groups``, the column that multiplies that member's effect,
        as it is. By default a row's members share equally and sum to 1.

    Examples
    --------
    >>> import lvmodels as lv
    >>> lv.Latent("ability", groups="pupil", loadings="0 + item")
    Latent(name='ability', groups='pupil', loadings='0 + item', identify='first')
    """

    name: str
    groups: str | Sequence[str] | None
    loadings: str | Sequence[str] | None = "1"
    identify: str | None = "first"
    shares: Sequence[str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"A Latent's name must be text, such as 'ability'; got {self.name!r}.")
        several = _count_names(self.groups)
        if not (several or isinstance(self.groups, str | None)):
            raise ValueError(
                f"groups of Latent {self.name!r} must be the name of a column, not a "
                f"{type(self.groups).__name__} of other things; multiple membership takes a list "
                "of names. Add the labels to the data as a column."
            )
        if self.shares is not None and not 0 < several == _count_names(self.shares):
            raise ValueError(
                f"shares of Latent {self.name!r} must name one column for each in a list of "
                "groups, as in groups=['first', 'second'], shares=['w1', 'w2']."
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
