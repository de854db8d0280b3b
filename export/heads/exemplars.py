"""The distance of a frame's worst patches from a bank of exemplars."""

from dataclasses import dataclass

import numpy as np

from ood_edge.export.graph import GraphBuilder, make_int64
from ood_edge.export.heads.base import HeadTensors
from ood_edge.export.heads.mahalanobis import MahalanobisGraph
from ood_edge.runtime.arrays import FloatArray

# The frame's distance is the root mean square of this many patches': about one small defect. A
# fraction of the patches would dilute that defect in a larger image.
TOP_PATCH_COUNT = 4


@dataclass(frozen=True)
class ExemplarGraph:
    """A Mahalanobis distance d for each patch, which the patches of an update can reduce.

    Near the accepted patch aₖ, the distance is max(‖(f − aₖ) W‖, factorₖ · d). A larger or stronger
    defect of the same type has a higher d, and so still exceeds the threshold.
    """

    bank: MahalanobisGraph
    accepted_rows: FloatArray  # (accepted_count, D)
    accepted_factors: FloatArray  # (accepted_count,), in (0, 1]

    @property
    def feature(self) -> str:
        """The name of the input tensor."""
        return self.bank.feature

    @property
    def center(self) -> FloatArray:
        """The mean normal patch, shape (D,)."""
        return self.bank.center

    def add_to_graph(self, graph: GraphBuilder, scope: str) -> HeadTensors:
        """Add the squared distance of each patch, and the mean of the largest."""
        op, z = graph.add_node, self.bank.add_whitening(graph)
        squared = self.bank.add_nearest_distance(graph, z)
        if len(self.accepted_rows):
            terms = self.bank.add_cluster_terms(graph, z, self.accepted_rows)
            to_accepted = op("Add", terms, op("ReduceSum", op("Mul", z, z), make_int64(1)))
            limits = op("Mul", op("Unsqueeze", squared, make_int64(1)), self.accepted_factors**2)
            reduced = op("ReduceMin", op("Max", to_accepted, limits), make_int64(1), keepdims=0)
            squared = op("Min", squared, reduced)
        # A custom backbone may have fewer than TOP_PATCH_COUNT patches.
        padded = op("Concat", squared, np.zeros(TOP_PATCH_COUNT - 1), axis=0)
        row = op("Reshape", padded, make_int64(1, -1))
        largest, _ = graph.add_multi_output_node(
            "TopK", [None, None], row, make_int64(TOP_PATCH_COUNT), axis=1
        )
        # TopK can skip a NaN. The zero multiple of the sum propagates it.
        nan_guard = op("Mul", op("ReduceSum", op("Mul", z, z), keepdims=0), np.float32(0))
        mean = op("ReduceMean", largest, make_int64(1), keepdims=0)
        return HeadTensors(op("Add", mean, nan_guard), squared)
