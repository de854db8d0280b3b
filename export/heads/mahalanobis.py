"""The distance to the nearest of several Gaussians with one covariance, as matrix products."""

from dataclasses import dataclass

import numpy as np

from ood_edge.export.graph import GraphBuilder, make_int64
from ood_edge.export.heads.base import HeadTensors
from ood_edge.runtime.arrays import FloatArray


@dataclass(frozen=True)
class MahalanobisGraph:
    """For each row f of the feature, d = minₖ ‖(f − meanₖ) W‖, where W Wᵀ = Σ⁻¹."""

    feature: str
    means: FloatArray  # (cluster_count, D)
    whitening: FloatArray  # W, (D, D)
    center: FloatArray  # μ, (D,)

    def add_to_graph(self, graph: GraphBuilder, scope: str) -> HeadTensors:
        """Add the squared distance of a feature that has one row."""
        return HeadTensors(self.add_nearest_distance(graph, self.add_whitening(graph)))

    def add_whitening(self, graph: GraphBuilder) -> str:
        """Add z = (f − μ) W, with shape (row_count, D).

        Any μ gives the same distances; a central one keeps their terms small enough to cancel in
        FP32.
        """
        rows = graph.add_node("Reshape", self.feature, make_int64(-1, len(self.center)))
        return graph.add_node("MatMul", graph.add_node("Sub", rows, self.center), self.whitening)

    def add_cluster_terms(self, graph: GraphBuilder, z: str, means: FloatArray) -> str:
        """Add ‖mₖ‖² − 2 z·mₖ for mₖ = (meansₖ − μ) W, with shape (row_count, len(means))."""
        whitened_means = (means - self.center) @ self.whitening
        products = graph.add_node("MatMul", z, -2 * whitened_means.T)
        return graph.add_node("Add", products, (whitened_means**2).sum(axis=1))

    def add_nearest_distance(self, graph: GraphBuilder, z: str) -> str:
        """Add d² = ‖z‖² + minₖ (‖mₖ‖² − 2 z·mₖ), with shape (row_count,)."""
        op = graph.add_node
        terms = self.add_cluster_terms(graph, z, self.means)
        nearest = op("ReduceMin", terms, make_int64(1), keepdims=0)
        squared = op("Add", op("ReduceSum", op("Mul", z, z), make_int64(1), keepdims=0), nearest)
        # Rounding can leave it just below zero. Abs, unlike Max or Relu, propagates a NaN.
        return op("Add", op("Abs", squared), np.float32(1e-6))
