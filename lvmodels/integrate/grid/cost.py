"""What a pass with the Hessian costs, on the shared grid and by adaptive quadrature."""

from typing import NamedTuple

from lvmodels.core.problem import Problem

# In evaluations of a density
MULTIPLY_ADD, ELEMENT, _ADAPTIVE_OVERHEAD = 1 / 400, 1 / 40, 1e5
_MOST_NODES, MOST_TABLE_ENTRIES = 800_000, 20_000_000
# Counts are a dense (cells, clusters) matrix. It may take this many bytes for each observation, or
# this many in all. It never pays with more than this many entries for each observation.
_BYTES_PER_OBSERVATION, _BYTES, _CELLS_PER_OBSERVATION = 16, 60_000_000, 100


class Shape(NamedTuple):
    clusters: int
    observations: int
    correlations: int
    # For each factor
    cells: tuple[int, ...]
    coefficients: tuple[int, ...]
    entries: tuple[int, ...]  # pairs of a cell and a coefficient of its section


def most_cells(problem: Problem) -> float:
    observations = problem.n_observations
    width = 8 if any(section.weight is not None for section in problem.sections) else 1
    entries = max(_BYTES_PER_OBSERVATION * observations, _BYTES) / width
    return min(entries, _CELLS_PER_OBSERVATION * observations) / problem.clusters.size


def grid_work(shape: Shape, nodes: int) -> float:
    dimensions, cells, entries = len(shape.cells), sum(shape.cells), sum(shape.entries)
    grid = nodes**dimensions if dimensions > 1 else 0
    contractions = 3 + 2 * shape.correlations + dimensions * (dimensions - 1) // 2
    products = (
        nodes * (3 * cells + 2 * entries) + sum(shape.coefficients) ** 2 + grid * contractions
    )
    elements = 2 * entries + cells + 30 * nodes * dimensions
    per_cluster = products * MULTIPLY_ADD + elements * ELEMENT
    return (
        shape.clusters * per_cluster + nodes * (2 * cells + entries / 4) + grid * contractions / 4
    )


def adaptive_work(shape: Shape) -> float:
    dimensions = len(shape.cells)
    nodes = (11, 9**2, 7**3, 6**4)[dimensions - 1] if shape.correlations else 11
    # The modes cost a few nodes' worth, and each node adds an outer product of scores.
    outer = shape.clusters * nodes * sum(shape.coefficients) ** 2 * MULTIPLY_ADD / 2
    return shape.observations * (nodes + 4) + outer + _ADAPTIVE_OVERHEAD


def affordable(shape: Shape, nodes: int, share: float = 4) -> bool:
    """Whether the grid fits in memory and takes at most this share of the adaptive work."""
    return (
        nodes ** len(shape.cells) <= _MOST_NODES
        and nodes * sum(shape.entries) <= MOST_TABLE_ENTRIES
        and grid_work(shape, nodes) <= share * adaptive_work(shape)
    )
