"""Combining heads into one score, on a backbone graph or alone."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import cv2
import numpy as np
import onnx

from ood_edge.export.graph import GraphBuilder, declare_float, make_int64
from ood_edge.export.heads.base import PER_PATCH_SUFFIX, HeadGraph, ScaledHead
from ood_edge.runtime.model.file import FEATURES, HEATMAP, SCORE
from ood_edge.runtime.model.onnx_schema import get_shape

# The heads of each lighting mode. A frame is scored by its nearest mode's heads.
ModeHeads = Sequence[Sequence[ScaledHead]]


def fuse_heads(backbone: onnx.ModelProto, modes: ModeHeads, output_feature: str) -> onnx.ModelProto:
    """Build one graph from the image to the score. It ends at the deepest feature in use.

    Args:
        backbone: A graph of batch size 1, whose outputs include the heads' features.
        modes: The heads of each lighting mode, in the same order in each.
        output_feature: The feature that is also the `features` output.
    """
    graph = GraphBuilder("head")
    graph.include_model(backbone)
    return graph.build_model(
        backbone.graph.input, _add_heads(graph, backbone, modes, output_feature)
    )


def build_head_graph(backbone: onnx.ModelProto, head: ScaledHead) -> onnx.ModelProto:
    """Build a small graph from the head's feature, an output of `backbone`, to its score."""
    graph, feature = GraphBuilder("head"), head.graph.feature
    inputs = [output for output in backbone.graph.output if output.name == feature]
    return graph.build_model(inputs, _add_heads(graph, backbone, [[head]], feature))


def _add_heads(
    graph: GraphBuilder, backbone: onnx.ModelProto, modes: ModeHeads, output_feature: str
) -> list[onnx.ValueInfoProto]:
    op = graph.add_node
    shapes = {output.name: get_shape(output) for output in backbone.graph.output}
    score, heatmap, grid = _add_mode(graph, modes[0], shapes, "head/mode0")
    distance = _add_center_distance(graph, modes[0][0].graph, "head/mode0")
    for index, heads in enumerate(modes[1:], 1):
        # Not the lowest score: a mode with a high threshold would accept another mode's anomalies.
        other_score, other_heatmap, _ = _add_mode(graph, heads, shapes, f"head/mode{index}")
        other_distance = _add_center_distance(graph, heads[0].graph, f"head/mode{index}")
        is_nearer = op("Less", other_distance, distance)
        score = op("Where", is_nearer, other_score, score)
        distance = op("Min", distance, other_distance)
        if heatmap and other_heatmap:
            heatmap = op("Where", is_nearer, other_heatmap, heatmap)

    outputs = [
        declare_float(op("Identity", score, name=SCORE), [1]),
        declare_float(op("Identity", output_feature, name=FEATURES), shapes[output_feature]),
    ]
    if heatmap:
        outputs.append(declare_float(op("Reshape", heatmap, make_int64(*grid), name=HEATMAP), grid))
    return outputs


def _add_mode(
    graph: GraphBuilder, heads: Sequence[ScaledHead], shapes: Mapping[str, list[int]], scope: str
) -> tuple[str, str | None, list[int]]:
    """Return the score, and the flat heatmap, if any, with its shape (1, rows, columns).

    The heatmap is the first head's that has one, averaged like the score with any others'.
    """
    op, scores, averaged = graph.add_node, [], []
    heatmaps: list[str] = []
    grid: list[int] = []
    for head in heads:
        tensors = head.graph.add_to_graph(graph, f"{scope}/{head.graph.feature}")
        if tensors.patches and (not heatmaps or head.is_averaged):
            heatmap = _add_scaling(graph, tensors.patches, head)
            head_grid = shapes[head.graph.feature][:-1]
            grid = grid or head_grid
            heatmaps.append(_add_resampling(graph, heatmap, head_grid, grid))
        score = _add_scaling(graph, tensors.frame, head)
        if head.is_averaged:
            averaged.append(score)
            score = op("Mul", score, np.float32(head.solo_factor))
        scores.append(score)
    scores += [_add_geometric_mean(graph, averaged)] if averaged else []
    fused_heatmap = _add_geometric_mean(graph, heatmaps) if heatmaps else None
    return reduce(partial(op, "Max"), scores), fused_heatmap, grid


def _add_geometric_mean(graph: GraphBuilder, tensors: Sequence[str]) -> str:
    if len(tensors) == 1:
        return tensors[0]
    roots = (graph.add_node("Pow", tensor, np.float32(1 / len(tensors))) for tensor in tensors)
    return reduce(partial(graph.add_node, "Mul"), roots)


def _add_resampling(graph: GraphBuilder, heatmap: str, grid: list[int], new_grid: list[int]) -> str:
    """Interpolate the flat `heatmap` bilinearly. The grids are (1, rows, columns)."""
    if grid == new_grid:
        return heatmap
    rows, columns = (
        cv2.resize(np.eye(size), (size, new_size))
        for size, new_size in zip(grid[1:], new_grid[1:], strict=True)
    )
    op = graph.add_node
    resampled = op(
        "MatMul", op("MatMul", rows, op("Reshape", heatmap, make_int64(*grid[1:]))), columns.T
    )
    return op("Reshape", resampled, make_int64(-1))


def _add_center_distance(graph: GraphBuilder, head: HeadGraph, scope: str) -> str:
    """The squared distance from the frame's mean feature to the head's center."""
    op, shape = graph.add_node, make_int64(-1, len(head.center))
    rows = op("Reshape", head.feature, shape, name=scope + PER_PATCH_SUFFIX)
    offsets = op("Sub", op("ReduceMean", rows, make_int64(0), keepdims=0), head.center)
    return op("ReduceSum", op("Mul", offsets, offsets), make_int64(0))


def _add_scaling(graph: GraphBuilder, squared_distance: str, head: ScaledHead) -> str:
    ratio = graph.add_node("Div", squared_distance, np.float32(head.threshold**2))
    return graph.add_node("Pow", ratio, np.float32(head.power / 2))
