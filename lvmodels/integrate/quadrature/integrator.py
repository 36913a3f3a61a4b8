"""The general integrator: any family on any tree, with nodes placed for each cluster."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from lvmodels.arrays import Bools, Floats, Ints, even_parts
from lvmodels.core.structure import Kind
from lvmodels.integrate.integrator import MODEST_WORK, Evaluation, Integrator
from lvmodels.integrate.quadrature.arranged import ArrangedProblem
from lvmodels.integrate.quadrature.blocks import pick
from lvmodels.integrate.quadrature.coverage import share_beyond
from lvmodels.integrate.quadrature.louis import Louis
from lvmodels.integrate.quadrature.modes import NormalApproximation
from lvmodels.integrate.quadrature.node_arrays import NodeArrays
from lvmodels.integrate.quadrature.placement import Placement, dimensions_to_shift
from lvmodels.integrate.quadrature.schemes import POINTS, POINTS_ON_A_LINE, Scheme
from lvmodels.integrate.quadrature.sweep import Sweep
from lvmodels.integrate.quadrature.tree import Branch
from lvmodels.integrate.refine import refine
from lvmodels.parallel import map_blocks

Result = TypeVar("Result")

# In posterior SDs, how near the modes nodes are centred. The automatic rule is checked as it is
# placed, so its centres need not be exact.
_EXACT_MODES, _ROUGH_MODES = 1e-7, 0.2
# The same for marginal modes. Their posteriors are so nearly normal that a long step lands close.
_EXACT_MARGINS, _ROUGH_MARGINS = 1e-2, 1.5
# A rule is chosen on one cluster in this many, but on no fewer than this.
_SAMPLE_SPACING, _LEAST_SAMPLE = 25, 12
# A visit to a block costs more than its share of the sample, so about this many are visited.
_SAMPLED_BLOCKS = 12
# With fewer nodes, a unit's products are too small for BLAS.
_MANY_NODES = 16
#: No rule may give one unit more nodes, or a pass more work, than these.
MOST_NODES = 4_000_000
MOST_WORK = 2e10


class Chunk(NamedTuple):
    """Clusters of one block that are swept together."""

    block: int
    clusters: Ints  # places in the block
    nodes_last: bool
    parts: int = 1  # into which the inner units are divided


class Contribution(NamedTuple):
    """Some clusters' results, in the tree's order of coefficients."""

    loglike: Floats
    scores: Floats | None = None  # (coefficients, clusters)
    pooled_score: Floats | float = 0.0  # what `scores` leaves out of the total
    hessian: Floats | None = None
    beyond: Floats | float = 0.0  # as in `Sweep`


@dataclass
class ModeMemory:
    """The modes last found, from which the next search starts."""

    coefficients: bytes = b""
    normals: list[list[NormalApproximation]] | None = None
    gaps: dict[Branch, Floats] = field(default_factory=dict)  # see `Placement.at_marginal_modes`
    size: int = 0  # of the rule that made the last pass


@dataclass(eq=False)
class Quadrature(Integrator):
    """Quadrature with nodes held fixed while differentiating.

    ``method`` and ``size`` are as for `Scheme`. Without ``memory``, modes are found afresh and to
    full precision, so that a result does not depend on earlier calls.
    """

    arranged: ArrangedProblem
    method: str
    size: int
    memory: ModeMemory | None = None
    dtype: type = np.float64
    included: Bools | None = None  # the clusters that `map_sweeps` visits; None is all
    held: bool = False  # as for `Scheme`

    def __post_init__(self) -> None:
        self.problem = self.arranged.problem
        self.scheme = Scheme(self.method, self.size, self.held)
        self.exact = self.arranged.tree.dimensions == 0
        self.adaptive = self.method != "hermite" and self.arranged.centred

    @classmethod
    def uniform(
        cls, arranged: ArrangedProblem, method: str, size: int, remember: bool = False
    ) -> "Quadrature":
        """The rule for all clusters."""
        return cls(arranged, method, size, ModeMemory() if remember else None)

    def evaluate(self, coefficients: Floats, order: int, by_cluster: bool = False) -> Evaluation:
        size, weight = len(coefficients), self.problem.clusters.weight
        loglike = self.arranged.constants.copy()
        if not np.isfinite(coefficients).all():
            return Evaluation(-np.inf, loglike - np.inf)
        weight = np.ones(len(loglike)) if weight is None else weight
        back, score = np.argsort(self.arranged.tree.order), np.zeros(size)
        hessian = np.zeros((size, size) if order > 1 else (0, 0))
        cluster_scores = np.zeros((len(loglike), size)) if by_cluster else None
        beyond = 0.0
        with np.errstate(all="ignore"):
            for clusters, part in self.contributions(coefficients, order, by_cluster):
                loglike[clusters] += part.loglike
                beyond += float(np.sum(part.beyond * weight[clusters]))
                score += part.pooled_score
                if part.scores is not None:
                    score += part.scores @ weight[clusters]
                    if cluster_scores is not None:
                        cluster_scores[clusters] = part.scores[back].T
                if part.hessian is not None:
                    hessian += part.hessian
            total = float(loglike @ weight)
        return Evaluation(
            total,
            loglike,
            score[back] if order else None,
            hessian[np.ix_(back, back)] if order > 1 else None,
            cluster_scores,
            beyond,
        )

    def contributions(
        self, coefficients: Floats, order: int, by_cluster: bool
    ) -> Iterator[tuple[Ints, Contribution]]:
        """Each chunk's clusters and their results."""

        def differentiate(sweep: Sweep) -> tuple[Ints, Contribution]:
            clusters, found = sweep.block.clusters, Contribution(sweep.loglike, beyond=sweep.beyond)
            if not (order or by_cluster):
                return clusters, found
            if order < 2 and not by_cluster and not sweep.shifted.any():
                score = sum(part.score() for part in sweep.parts())
                return clusters, found._replace(pooled_score=score)
            louis = Louis(sweep, order > 1)
            return clusters, found._replace(scores=louis.scores, hessian=louis.hessian)

        return self.map_sweeps(coefficients, max(order, int(by_cluster)), differentiate)

    def map_sweeps(
        self, coefficients: Floats, order: int, function: Callable[[Sweep], Result]
    ) -> Iterator[Result]:
        """``function`` of a sweep over each chunk of clusters, which may have `Sweep.parts`."""
        arranged, tree = self.arranged, self.arranged.tree
        matrices = tree.matrices(coefficients)
        normals = self.normals(coefficients) if self.adaptive else None
        rules = [self.scheme.rule(branch) for branch in tree.branches]
        rotations = [
            arranged.rotations(b.number) if self.adaptive and self.scheme.draws(b) else None
            for b in tree.branches
        ]

        gaps = self.memory.gaps if self.memory else {}
        tolerance = _ROUGH_MARGINS if self.memory else _EXACT_MARGINS

        # Only the finer of two rules is probed, in the pass in which they are compared.
        probed = self.method == "auto" and not (tree.log_concave or self._quasi_random)
        if self.memory:
            probed, self.memory.size = probed and self.size > self.memory.size > 0, self.size

        def run(chunk: Chunk) -> Result:
            block, places = arranged.blocks[chunk.block].take(chunk.clusters)
            own_normals = [
                normals[chunk.block][b.number].select(places[b.level])
                if normals and not b.discrete
                else None
                for b in tree.branches
            ]
            own_rotations = [
                None if turns is None else pick(turns, block.levels[b.level].units)
                for b, turns in zip(tree.branches, rotations, strict=True)
            ]
            shifted = dimensions_to_shift(tree, own_normals)
            placed = Placement(tree, block, matrices, rules, own_normals, own_rotations, shifted)
            if normals and arranged.adaptable and not self.held:
                placed = placed.at_marginal_modes(tolerance, chunk.nodes_last, chunk.parts, gaps)
            bears_rounding = arranged.single_precision[chunk.block] and not shifted.any()
            arrays = NodeArrays(chunk.nodes_last, self.dtype if bears_rounding else float)
            sweep = placed.sweep(arrays, order, chunk.parts)
            if probed and normals:
                dtype = np.float32 if bears_rounding else float
                sweep.beyond = share_beyond(tree, block, matrices, placed.normals, rules, dtype)
            return function(sweep)

        return map_blocks(run, self._chunks)

    def normals(self, coefficients: Floats) -> list[list[NormalApproximation]]:
        """The normal approximations on which nodes are placed, for each block and branch."""
        memory, matrices = self.memory, self.arranged.tree.matrices(coefficients)
        if memory is None:
            return self.arranged.modes(matrices, _EXACT_MODES)
        if memory.normals is None or memory.coefficients != coefficients.tobytes():
            tolerance = _ROUGH_MODES if self.method == "auto" else _EXACT_MODES
            memory.normals = self.arranged.modes(matrices, tolerance, memory.normals)
            memory.coefficients = coefficients.tobytes()
        return memory.normals

    def finer(self) -> "Quadrature | None":
        grades = POINTS_ON_A_LINE if self._on_a_line and self.work <= MODEST_WORK else POINTS
        if self.exact or self.method != "auto" or self.size + 1 >= len(grades):
            return None
        finer = replace(self, size=self.size + 1)
        return finer if finer.affordable else None

    def suited(self, coefficients: Floats, tolerance: float) -> "Quadrature":
        """Judged on a sample of the clusters, in which quasi-random errors would be mere noise.

        Where clusters are too few for that but populous, it is judged on their inner rules.
        """
        count, weight = self.problem.clusters.size, self.problem.clusters.weight
        spacing = int(np.clip(count // _LEAST_SAMPLE, 1, _SAMPLE_SPACING))
        held = spacing <= 2
        if self._quasi_random or (held and not self.arranged.tree.branches[0].populous):
            return self
        spacing = 1 if held else spacing
        sample, blocks = np.zeros(count, dtype=bool), self.arranged.blocks
        stride = 1 if held else max(1, len(blocks) // _SAMPLED_BLOCKS)
        for block in (visited := blocks[stride // 2 :: stride]):
            sample[block.clusters[spacing // 2 :: spacing]] = True
        scale = spacing * len(blocks) / len(visited) * (1 if weight is None else weight[sample])

        def measure(rule: Quadrature) -> tuple[Quadrature, Floats]:
            found = replace(rule, included=sample, held=held).evaluate(coefficients, 0)
            return rule, scale * found.cluster_loglike[sample]

        def excess(coarse: tuple, fine: tuple, _: Quadrature) -> float:
            error = self.likely_error(fine[1] - coarse[1])
            return 0.0 if np.isnan(error) else error / tolerance

        last = refine(self, measure, excess)
        assert last is not None
        return last.coarser[0] if last.settled and last.coarser else last.rule

    def likely_error(self, changes: Floats) -> float:
        """Gauss-Hermite's errors swing with the points, so cancelling counts for little."""
        swing = 0.0 if self._quasi_random else 0.7 * float(np.abs(changes).sum())
        return max(swing, super().likely_error(changes))

    def reweighted(self, weights: Floats) -> "Quadrature":
        return replace(self, arranged=self.arranged.reweighted(weights))

    def rough(self) -> "Quadrature":
        """Single precision, for the blocks that can bear it."""
        return replace(self, dtype=np.float32) if any(self.arranged.single_precision) else self

    def only(self, clusters: Bools) -> "Quadrature":
        return replace(self, included=clusters)

    @property
    def _on_a_line(self) -> bool:
        """Not with loadings: one that runs away would come to rest on its plateau, as if finite."""
        tree, has_loadings = self.arranged.tree, self.problem.structure.of_kind(Kind.LOADING).any()
        return tree.dimensions == 1 and not (has_loadings or any(b.crowded for b in tree.branches))

    @property
    def _quasi_random(self) -> bool:
        return any(map(self.scheme.draws, self.arranged.tree.branches))

    @property
    def most_nodes(self) -> float:
        return max(self.scheme.nodes(self.arranged.tree))

    @property
    def affordable(self) -> bool:
        return self.most_nodes <= MOST_NODES and self.work <= MOST_WORK

    @property
    def description(self) -> str:
        return self.scheme.description(self.arranged.tree, self.adaptive)

    @property
    def dimensions(self) -> int:
        return self.arranged.tree.dimensions

    @cached_property
    def work(self) -> float:  # type: ignore[override]
        outer_products = 1 + len(self.arranged.tree.order) / 250
        return outer_products * sum(float(load.sum()) for *_, load in self._loads())

    def _included(self) -> Iterator[tuple[int, Ints]]:
        """The blocks that have clusters to visit, each with the places of those."""
        for number, block in enumerate(self.arranged.blocks):
            places = np.arange(block.size(0))
            if self.included is not None:
                places = places[self.included[block.clusters]]
            if len(places):
                yield number, places

    def _loads(self) -> Iterator[tuple[int, Ints, Floats]]:
        """`_included`, with the numbers that each cluster holds over all its nodes."""
        nodes = np.array(self.scheme.nodes(self.arranged.tree))
        for number, places in self._included():
            yield number, places, (nodes @ self.arranged.loads[number])[places]

    @cached_property
    def _chunks(self) -> list[Chunk]:
        chunks, tree = [], self.arranged.tree
        many_nodes = self.most_nodes >= _MANY_NODES
        for number, places, load in self._loads():
            block = self.arranged.blocks[number]
            limit = max(block.sizes.chunk * np.sqrt(len(tree.branches)), 4 * len(tree.order) ** 2)
            share = len(places) / block.size(0)
            units = share * block.size(tree.branches[-1].level)
            total = load.sum()
            copied = sum(d.size for own in block.batches for batch in own for d in batch.designs)
            count = int(np.ceil(max(total, share * copied) / limit))
            nodes_last = units / count < block.sizes.few_units or (
                many_nodes and total / len(tree.branches) > block.sizes.heavy_unit * units
            )
            for own in even_parts(load, count):
                own_load = load[own].sum()
                parts = int(np.ceil(own_load / limit)) if own_load > block.sizes.divided else 1
                chunks.append(Chunk(number, places[own], nodes_last, parts))
        return chunks
