import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def long():
    """Twelve people in four schools answer three items twice."""
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(12), 6)
    size = len(person)
    return pd.DataFrame(
        {
            "person": person,
            "school": person // 3,
            "seat": person % 3,
            "item": np.tile(["a", "b", "c"], size // 3),
            "x": rng.normal(size=size),
            "age": rng.normal(size=12)[person],
            "arm": rng.choice(["control", "drug", "placebo"], size),
            "y": rng.integers(0, 2, size),
            "z": rng.normal(size=size),
            "count": rng.poisson(3, size),
            "grade": rng.choice([1, 2, 4], size),
            "w": rng.integers(1, 4, size),
            "pw": rng.integers(1, 4, 12)[person],
        }
    )


@pytest.fixture
def wide():
    rng = np.random.default_rng(1)
    size = 40
    items = {f"y{k}": rng.integers(0, 2, size) for k in range(1, 7)}
    return pd.DataFrame(items).assign(
        x=rng.normal(size=size),
        z=rng.normal(size=size),
        grade=rng.choice([1, 2, 4], size),
        school=np.arange(size) // 5,
        w=rng.integers(1, 4, size),
    )


@pytest.fixture
def offers():
    """Ten people make three choices each, from two to four offers."""
    rng = np.random.default_rng(2)
    sizes = rng.integers(2, 5, 30)
    frame = pd.DataFrame({"trip": np.repeat(np.arange(30), sizes)})
    frame["person"] = frame.trip // 3
    frame["price"] = rng.normal(size=len(frame))
    frame["bought"] = (frame.groupby("trip").cumcount() == rng.integers(sizes)[frame.trip]) * 1
    return frame.sample(frac=1, random_state=0)


@pytest.fixture
def point():
    """Arbitrary values for a model's parameters, which depend only on their names and order."""

    def values(model):
        table = model.param_table.query("status != 'fixed'")
        chosen = pd.Series(np.linspace(0.2, 0.6, len(table)), table.index)
        cuts = table.index.str.fullmatch(r".*cut\[.*\|4\]")
        return chosen + 2.0 * cuts

    return values
