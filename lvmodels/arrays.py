"""Array types used in annotations."""

from typing import Any

from numpy.typing import NDArray

# The names tell the reader what an array holds; NumPy's stubs cannot follow dtypes through
# arithmetic, so all three accept any.
Floats = NDArray[Any]
Ints = NDArray[Any]
Bools = NDArray[Any]
