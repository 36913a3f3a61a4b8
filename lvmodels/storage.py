"""The format of saved models and results.

A saved object is a pickle of one call, ``lvmodels.storage.restore(format, state)``.
The state is made of builtins alone, with each array as its type, shape and bytes, so a file depends
neither on this package's layout nor on the internals of NumPy, pandas or patsy.

Files name this module and that function: neither may ever move. A change to what any ``_to_plain``
gives needs a new `FORMAT`, and a step by which ``_from_plain`` brings earlier states up to it.
"""

import os
import shutil
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import numpy as np
from statsmodels.iolib.smpickle import save_pickle

FORMAT = 3


class Storable:
    """An object that pickles in the plain format."""

    _classes: ClassVar[dict[str, type["Storable"]]] = {}

    def __init_subclass__(cls) -> None:
        Storable._classes[_class_name(cls)] = cls

    def _to_plain(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _from_plain(cls, plain: dict[str, Any], version: int) -> Self:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT, _encode(pack(self)))

    def __copy__(self) -> Self:
        # Not through the plain format, which would lose a formula's local functions.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Private attributes never change, so copies share them."""
        twin = memo[id(self)] = self.__copy__()
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        vars(twin).update(deepcopy(public, memo))
        return twin


def restore(version: int, state: dict[str, Any]) -> Any:
    """Rebuild a saved model or results. Pickle calls this; use ``statsmodels.api.load``."""
    if version > FORMAT:
        raise ValueError(
            f"The file has format {version}, and this lvmodels reads formats up to {FORMAT}. "
            "Upgrade lvmodels."
        )
    return unpack(_decode(state), version)


def pack(content: Storable) -> dict[str, Any]:
    return {"class": _class_name(type(content)), **content._to_plain()}


def unpack(plain: dict[str, Any], version: int) -> Any:
    if plain["class"] not in Storable._classes:
        raise ValueError(f"The file holds a {plain['class']}. Import that class before loading it.")
    return Storable._classes[plain["class"]]._from_plain(plain, version)


def save(content: Any, file: Any) -> None:
    """Pickle to an open file, or to a path that changes only once the new file is whole."""
    if not isinstance(file, str | os.PathLike) or (
        os.path.exists(file) and not os.path.isfile(file)
    ):
        save_pickle(content, file)
        return
    target = Path(file).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {str(file)!r}: its folder does not exist.")
    with TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        draft = Path(folder, Path(file).name)  # the name decides whether it is compressed
        save_pickle(content, str(draft))
        with open(draft, "rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)


def _class_name(cls: type) -> str:
    """Ours go by their bare names, so that they are free to move."""
    ours = cls.__module__.partition(".")[0] == "lvmodels"
    return cls.__name__ if ours else f"{cls.__module__}.{cls.__qualname__}"


def _encode(value: Any) -> Any:
    """Builtins only. A tuple is always a tag followed by its contents."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, dict):
        return {_encode(key): _encode(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_encode(entry) for entry in value]
    if isinstance(value, tuple):
        return ("tuple", *map(_encode, value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return ("array", value.dtype.str, value.shape, value.tobytes())
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    raise TypeError(f"A {type(value).__name__} has no place in the saved format: {value!r}")


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return {_decode(key): _decode(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_decode(entry) for entry in value]
    if not isinstance(value, tuple):
        return value
    if value[0] == "tuple":
        return tuple(map(_decode, value[1:]))
    _, dtype, shape, content = value
    return np.frombuffer(content, dtype).reshape(shape).copy()
