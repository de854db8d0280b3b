"""The partial pass: a fused transformer, rewritten to recompute only some of its patches."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from ood_edge.export import taps
from ood_edge.export.backbone_graph import infer_shapes
from ood_edge.export.graph import GraphBuilder, GraphIndex, declare_float, make_int64
from ood_edge.export.heads.base import BY_POSITION_SUFFIX, PER_PATCH_SUFFIX
from ood_edge.export.heads.patches import PATCH_MASK, PATCHES
from ood_edge.runtime.model.file import FEATURES, PATCH_INDEXES, UPDATED_SUFFIX, PartialPass
from ood_edge.runtime.model.onnx_schema import get_shape


def build_partial_pass(fused: onnx.ModelProto, features: Sequence[str]) -> PartialPass | None:
    """Build a graph that scores from the patches in its `PATCH_INDEXES` input, and from caches.

    Only those patches and the class token go through the layers. They attend to the other patches'
    keys and values as those were last computed, and the other patches keep their distances. With
    every index given, this is the full pass.

    Args:
        fused: A fused model.
        features: The names of its heads' features.

    Returns:
        None unless `fused` is a transformer with the patch head alone. A class token that attends
        to stale patches drifts too far for a head of its own, and a convolution has no such form.
    """
    index = GraphIndex(fused)
    if list(features) != [PATCHES.name] or taps.PATCH_PIXELS not in index.producers:
        return None
    return PartialPass.from_graphs(fused, _PartialPassBuilder(fused, index).build_model())


class _PartialPassBuilder:
    """Copies each node, and substitutes the inputs that differ in the partial pass."""

    def __init__(self, fused: onnx.ModelProto, index: GraphIndex) -> None:
        self._fused, self._index = fused, index
        self._shapes = {v.name: get_shape(v) for v in infer_shapes(fused).graph.value_info}
        self._graph = GraphBuilder("partial")
        self._graph.constants.extend(fused.graph.initializer)
        self._cache_shapes: dict[str, list[int]] = {}
        self._row_indexes = self._graph.add_node("Unsqueeze", PATCH_INDEXES, make_int64(1))
        self._token_indexes: str | None = None
        self._substitutes: dict[str, str] = {}

    def build_model(self) -> onnx.ModelProto:
        for original in self._index.nodes:
            for name in original.input:
                if name not in self._substitutes:
                    self._substitutes[name] = self._add_substitute(name, original)
            node = onnx.NodeProto()
            node.CopyFrom(original)
            node.input[:] = map(self._substitutes.__getitem__, original.input)
            self._graph.nodes.append(node)
        indexes = helper.make_tensor_value_info(PATCH_INDEXES, onnx.TensorProto.INT64, ["chosen"])
        inputs = [*self._fused.graph.input, indexes]
        outputs = [output for output in self._fused.graph.output if output.name != FEATURES]
        for name, shape in self._cache_shapes.items():
            inputs.append(declare_float(name, shape))
            outputs.append(declare_float(name + UPDATED_SUFFIX, shape))
        return self._graph.build_model(inputs, outputs)

    def _add_substitute(self, name: str, consumer: onnx.NodeProto) -> str:
        graph = self._graph
        if name in (taps.PATCH_PIXELS, taps.PATCH_POSITIONS) or name.endswith(BY_POSITION_SUFFIX):
            return graph.add_node("Gather", name, PATCH_INDEXES)
        if name == taps.LATE_GRID_SHAPE:  # the selected patches form no grid
            return graph.add_constant(make_int64(-1, self._shapes[consumer.input[0]][-1]))
        if name == PATCH_MASK:
            mask = self._index.get_array(name).reshape(-1, 1)
            return graph.add_node("Gather", mask, PATCH_INDEXES)
        if name.endswith(PER_PATCH_SUFFIX):
            return self._add_cache(name, self._row_indexes)
        if taps.is_key_or_value(name):
            return self._add_cache(name, self._get_token_indexes(self._shapes[name][1]))
        return name

    def _add_cache(self, tensor: str, indexes: str) -> str:
        """Return all rows of `tensor`: the selected ones, written over those of earlier passes."""
        name = f"cache/{len(self._cache_shapes)}"
        self._cache_shapes[name] = self._shapes[tensor]
        return self._graph.add_node("ScatterND", name, indexes, tensor, name=name + UPDATED_SUFFIX)

    def _get_token_indexes(self, head_count: int) -> str:
        """(0, head, token) of the class token and each selected patch, for keys and values."""
        if self._token_indexes is None:
            op = self._graph.add_node
            tokens = op("Concat", make_int64(0), op("Add", PATCH_INDEXES, make_int64(1)), axis=0)
            heads = np.arange(head_count).reshape(1, head_count, 1, 1) * make_int64(0, 1, 0)
            offsets = op("Mul", op("Unsqueeze", tokens, make_int64(1)), make_int64(0, 0, 1))
            self._token_indexes = op("Add", heads, offsets)
        return self._token_indexes
