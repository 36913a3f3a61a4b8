"""The caller's variables that formulas use, what transforms learn from, and how both are saved.

Numbers, text, lists and arrays are saved by value, and modules and their functions by name.
Anything else is lost, so what was computed with it is saved instead.
"""

import builtins
import sys
from collections.abc import Collection, Mapping
from copy import deepcopy
from importlib import import_module
from operator import attrgetter
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import patsy.builtins
from patsy import stateful_transform
from patsy.state import Standardize

from lvmodels.arrays import Floats, Ints
from lvmodels.data.dataset import Dataset

_MOST_REPEATED = 10_000_000
_FRACTION_STEPS = 10_000  # to a row, on average


def repeats(frequencies: Floats) -> Ints:
    """How often to repeat each row. Fractional or huge frequencies are kept in proportion."""
    total, most = frequencies.sum(), max(_MOST_REPEATED, 4 * len(frequencies))
    if total <= most and (frequencies % 1 == 0).all():
        return frequencies.astype(int)
    size = min(most, _FRACTION_STEPS * len(frequencies))
    ends = np.rint(np.cumsum(frequencies) * (size / total)).astype(int)
    # Every row stays, so that a spline's range covers it.
    return np.maximum(np.diff(ends, prepend=0), 1)


class _Standardize(Standardize):
    """Patsy's, without its Python loop over rows. All rows come as one chunk."""

    def memorize_chunk(self, x: Any, *options: Any, **named: Any) -> None:
        values = np.asarray(x, dtype=float).reshape(len(x), -1)
        self.current_n, self.current_mean = len(values), values.mean(0)
        self.current_M2 = len(values) * values.var(0)


standardize = stateful_transform(_Standardize)


_PROVIDED = {"np": np, **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__}}
_PROVIDED |= {"standardize": standardize, "scale": standardize}


class Scope:
    """The names in formulas that are not columns, with the caller's values for them."""

    def __init__(self, caller: Mapping[str, Any] | None = None) -> None:
        self._caller = caller or {}
        self.values: dict[str, Any] = {}
        self.lost: list[str] = []  # names that did not survive saving

    def release(self) -> None:
        self._caller = {}

    def column(self, name: str, dataset: Dataset) -> str | None:
        """The column that a name means. A caller's vector with a value per row becomes one."""
        column = dataset.find(name)
        if column is None and name in self._caller and dataset.fits(self._caller[name]):
            dataset.columns[name] = dataset.peek(self._caller[name], name)
            return name
        return column

    def capture(self, name: str) -> bool:
        """Keep a name's value, and say whether it has one."""
        if name not in self.values and name in self._caller:
            value = self._caller[name]
            self.values[name] = deepcopy(value) if is_plain(value) else value
        return name in self.namespace or name in self.lost or hasattr(builtins, name)

    @property
    def namespace(self) -> dict[str, Any]:
        return _PROVIDED | self.values

    def loses(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self.lost]

    def perishable(self, names: list[str]) -> bool:
        """Whether saving would lose any of these names."""
        values = [self.values[name] for name in names if name in self.values]
        return bool(self.loses(names)) or any(
            not is_plain(value) and _import_path(value) is None for value in values
        )

    def without(self, names: Collection[str]) -> "Scope":
        """This scope with these names lost."""
        scope = Scope()
        scope.values = {name: value for name, value in self.values.items() if name not in names}
        scope.lost = [*self.lost, *sorted(names)]
        return scope

    def to_plain(self) -> dict[str, Any]:
        constants = {name: value for name, value in self.values.items() if is_plain(value)}
        others = {name: value for name, value in self.values.items() if name not in constants}
        paths = {name: _import_path(value) for name, value in others.items()}
        return {
            "constants": {
                name: value.item() if isinstance(value, np.generic) else value
                for name, value in constants.items()
            },
            "imports": {name: path for name, path in paths.items() if path},
            "lost": self.lost + [name for name, path in paths.items() if not path],
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Scope":
        scope = cls()
        scope.values = dict(plain["constants"])
        for name, (module, attribute) in plain["imports"].items():
            found = import_module(module)
            scope.values[name] = attrgetter(attribute)(found) if attribute else found
        scope.lost = list(plain["lost"])
        return scope


def is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufU"
    if type(value) is dict:
        return is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


# Another process may lack the user's own modules, but it has these.
_ALWAYS_INSTALLED = {"numpy", "scipy", "pandas", "patsy", "statsmodels", "math"}


def _import_path(value: Any) -> list[str] | None:
    """The public module and attribute that give this value."""
    if isinstance(value, ModuleType):
        known = value.__name__.partition(".")[0] in _ALWAYS_INSTALLED
        return [value.__name__, ""] if known else None
    if isinstance(value, MethodType) and (owner := _import_path(value.__self__)):
        return [owner[0], f"{owner[1]}.{value.__name__}"]
    # SciPy's distributions are objects with a name.
    name = (
        getattr(value, "__name__", None) or getattr(value, "name", None)
        if callable(value)
        else None
    )
    for module in ("numpy", "math", "patsy", "pandas", "scipy.special", "scipy.stats"):
        if isinstance(name, str) and vars(sys.modules.get(module, builtins)).get(name) is value:
            return [module, name]
    return None
