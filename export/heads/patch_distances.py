"""The patch head's distances: from the nearest cluster, and from each position's own mean."""

from dataclasses import dataclass

import numpy as np

from ood_edge.export.graph import GraphBuilder, make_int64
from ood_edge.export.heads.base import BY_POSITION_SUFFIX, PER_PATCH_SUFFIX, HeadTensors
from ood_edge.export.heads.mahalanobis import MahalanobisGraph
from ood_edge.runtime.arrays import FloatArray, Mask
from ood_edge.runtime.streaming.heatmap import POWER_MEAN_EXPONENT

_EXCLUDED_BIAS = 1e6  # above any squared distance
_RETAINED_FRACTION = 0.1  # of an accepted patch's distance, so that it is never near 0
_MAX_RETAINED_DISTANCE = 0.06  # times the square root of the feature's width


@dataclass(frozen=True)
class Positions:
    """The parameters of each of the P patch positions of a fixed view."""

    means: FloatArray  # (P, D)
    weights: FloatArray  # (P,)
    scales: FloatArray  # (P,), at least 1


@dataclass(frozen=True)
class PatchGraph:
    """A distance for each patch. The frame's is their power mean.

    With c the distance from the nearest cluster and o the distance from the position's own mean,
    d² = max(c², weight · (o² − c²)) / scale². The difference is large only for a patch that is
    normal, but elsewhere in the view, such as the wall behind a removed object. The distance from
    a row that an update accepted at that position, divided by the scale,
    replaces d if it is smaller.
    """

    clusters: MahalanobisGraph
    positions: Positions | None
    accepted_rows: FloatArray  # (accepted_count, D)
    accepted_positions: Mask  # (accepted_count, P)
    # Of an unmasked patch. A stream takes a patch with a distance near 0 for a masked one.
    min_distance: float = 0

    @property
    def feature(self) -> str:
        """The name of its input tensor."""
        return self.clusters.feature

    @property
    def center(self) -> FloatArray:
        """The mean normal patch, shape (D,)."""
        return self.clusters.center

    def add_to_graph(self, graph: GraphBuilder, scope: str) -> HeadTensors:
        """Add the squared distances. Max and Min are written with Relu, to propagate a NaN."""
        op, clusters = graph.add_node, self.clusters

        def add_by_position(name: str, values: FloatArray) -> str:
            return graph.add_constant(values, f"{scope}/{name}{BY_POSITION_SUFFIX}")

        def add_squared_norm(rows: str) -> str:
            return op("ReduceSum", op("Mul", rows, rows), make_int64(1), keepdims=0)

        z = clusters.add_whitening(graph)
        squared = clusters.add_nearest_distance(graph, z)
        if (positions := self.positions) is not None:
            means = add_by_position("means", (positions.means - self.center) @ clusters.whitening)
            excess = op("Sub", add_squared_norm(op("Sub", z, means)), squared)
            excess = op("Mul", excess, add_by_position("weights", positions.weights))
            squared = op("Add", squared, op("Relu", op("Sub", excess, squared)))
        if len(self.accepted_rows):
            biases = add_by_position("biases", _EXCLUDED_BIAS * ~self.accepted_positions.T)
            terms = op("Add", clusters.add_cluster_terms(graph, z, self.accepted_rows), biases)
            nearest = op("ReduceMin", terms, make_int64(1), keepdims=0)
            accepted = op("Abs", op("Add", add_squared_norm(z), nearest))
            retained = op("Mul", squared, np.float32(_RETAINED_FRACTION**2))
            max_retained = np.float32(_MAX_RETAINED_DISTANCE**2 * len(self.center))
            accepted = op("Add", accepted, op("Min", retained, max_retained))
            squared = op("Sub", squared, op("Relu", op("Sub", squared, accepted)))
        if positions is not None:
            squared = op("Mul", squared, add_by_position("scales", positions.scales**-2))
        if self.min_distance:
            norms = add_squared_norm(op("Reshape", self.feature, make_int64(-1, len(self.center))))
            floor = op("Mul", norms, np.float32(self.min_distance**2))
            squared = op("Add", squared, op("Relu", op("Sub", floor, squared)))
        squared = op("Abs", squared, name=scope + PER_PATCH_SUFFIX)
        squared = op("Add", squared, np.float32(1e-6))
        powers = op("Pow", squared, np.float32(POWER_MEAN_EXPONENT / 2))
        mean = op("ReduceMean", powers, make_int64(0))
        return HeadTensors(op("Pow", mean, np.float32(2 / POWER_MEAN_EXPONENT)), squared)
