"""The methods of rotating exploratory factors, and their options."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lvmodels.arrays import Floats

# Each method's own options, with their defaults.
_OPTIONS: dict[str, dict[str, Any]] = {
    "varimax": {"normalize": True},
    "quartimax": {"normalize": True},
    "equamax": {"normalize": True},
    "promax": {"normalize": True, "oblique": True, "power": 4},
    "oblimin": {"normalize": False, "oblique": True, "gamma": 0.0},
    "geomin": {"normalize": False, "oblique": True, "epsilon": 0.01},
    "target": {"normalize": False, "oblique": False, "target": None},
    "none": {"normalize": False},
}


@dataclass(frozen=True, eq=False)
class RotationMethod:
    """A rotation method with its options; build it with `named`."""

    name: str
    normalize: bool
    oblique: bool = False
    power: float = np.nan
    gamma: float = np.nan
    epsilon: float = np.nan
    target: Floats | None = None  # NaN where a loading is left unspecified

    @classmethod
    def named(cls, name: str | None, **options: Any) -> "RotationMethod":
        """The method with its defaults for the options that are left out or None."""
        key = str(name).lower()
        if key not in _OPTIONS:
            raise ValueError(f"rotation {name!r} is not known; use one of {', '.join(_OPTIONS)}")
        given = {option: value for option, value in options.items() if value is not None}
        for option, value in given.items():
            _check_option(key, option, value)
        if key == "target" and "target" not in given:
            raise ValueError(
                "rotation 'target' needs the loadings to aim at: call "
                "results.rotate('target', target=table), with items in rows and factors in columns"
            )
        return cls(key, **_OPTIONS[key] | given)

    def __str__(self) -> str:
        if self.name == "none":
            return "none (principal axes)"
        details = ["oblique" if self.oblique else "orthogonal"]
        details += [
            f"{option} {getattr(self, option):g}"
            for option in ("power", "gamma", "epsilon")
            if option in _OPTIONS[self.name]
        ]
        details += ["Kaiser normalisation"] * self.normalize
        return f"{self.name} ({', '.join(details)})"


def _check_option(name: str, option: str, value: Any) -> None:
    if option == "oblique" and name not in ("oblimin", "geomin", "target"):
        if value != (name == "promax"):
            raise ValueError(
                f"rotation {name!r} cannot have oblique={value!r}; "
                "oblimin, geomin and target can be either orthogonal or oblique"
            )
    elif option not in _OPTIONS[name]:
        raise ValueError(f"rotation {name!r} has no {option}; it takes {', '.join(_OPTIONS[name])}")
    if option in ("normalize", "oblique") and value not in (True, False):
        raise ValueError(f"{option}={value!r} must be True or False")
    above = {"power": 1, "epsilon": 0, "gamma": -np.inf}.get(option)
    if above is not None and not above < value < np.inf:
        raise ValueError(f"{option}={value!r} must be a finite number above {above}")
