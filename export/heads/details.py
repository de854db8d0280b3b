"""The detail feature: patches at the full input resolution, blended with their neighbors."""

import numpy as np

from ood_edge.export.backbone_graph import Feature, FeatureContext, add_l2_normalization
from ood_edge.export.graph import GraphBuilder, make_int64
from ood_edge.export.heads.patches import add_patch_mask
from ood_edge.export.taps import DETAIL_TAP
from ood_edge.runtime.arrays import FloatArray


def _add_details(graph: GraphBuilder, context: FeatureContext) -> str:
    """Half of a patch, plus half of the mean of its 3×3 neighborhood.

    A defect on the boundary between patches then scores nearly as high as one inside a patch.
    """
    op, shape = graph.add_node, context.shapes[DETAIL_TAP]
    batch_size, rows, columns, depth = shape
    patches = add_l2_normalization(graph, DETAIL_TAP)
    mean = op("Reshape", patches, make_int64(batch_size, rows, -1))
    mean = op("MatMul", _build_smoothing_matrix(rows), mean)
    mean = op("Reshape", mean, make_int64(-1, columns, depth))
    mean = op("Reshape", op("MatMul", _build_smoothing_matrix(columns), mean), make_int64(*shape))
    blended = op("Mul", op("Add", patches, mean), np.float32(0.5))
    return add_patch_mask(graph, context, blended, DETAIL_TAP)


def _build_smoothing_matrix(size: int) -> FloatArray:
    """Return the matrix that averages each of `size` cells with its neighbors on one axis."""
    band = np.eye(size, k=-1) + np.eye(size) + np.eye(size, k=1)
    return np.asarray(band / band.sum(axis=1, keepdims=True))


DETAILS = Feature("details", (DETAIL_TAP,), _add_details)
