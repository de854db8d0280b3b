"""DINOv2 as an ONNX graph, built directly from the tensors of its safetensors file."""

import math
from functools import partial, reduce
from itertools import product, starmap
from pathlib import Path

import cv2
import numpy as np
import onnx

from ood_edge.export import taps
from ood_edge.export.backbone_graph import add_input_normalization, build_backbone_graph
from ood_edge.export.backbones.record import Backbone, Input
from ood_edge.export.backbones.weights import CheckpointTensors, read_safetensors
from ood_edge.export.graph import GraphBuilder, make_int64
from ood_edge.runtime.arrays import FloatArray
from ood_edge.runtime.errors import OptionError

SCOPE = "dinov2"

# Common to all DINOv2 sizes. The width and depth are read from the tensors.
PATCH_SIZE = 14
HEAD_WIDTH = 64
MLP_RATIO = 4
EPSILON = 1e-6


def export_dinov2(backbone: Backbone, weights: Path) -> onnx.ModelProto:
    """Build the FP32 graph. Its outputs are the summary taps, and every block's taps."""
    spec = backbone.input
    if spec.height % PATCH_SIZE or spec.width % PATCH_SIZE:
        raise OptionError(
            f"{backbone.name} needs a --size that is a multiple of {PATCH_SIZE}, like 252."
        )
    tensors = read_safetensors(weights, backbone.name)
    depth = max(1, sum(name.endswith(".norm1.weight") for name in tensors.list_names()))
    builder = _TransformerBuilder(tensors, spec)
    op = builder.graph.add_node

    blocks = [builder.add_embedding()]
    for block_number in range(1, depth + 1):
        blocks.append(builder.add_block(blocks[-1], block_number))
    op(
        "Gather",
        builder.add_layer_norm(blocks[-1], "layernorm"),
        np.int64(0),
        axis=1,
        name=taps.POOLED_TAP,
    )
    tensors.check_all_used(unused_prefixes=["embeddings.mask_token"])

    # The last block alone classifies best, and earlier ones localize best. The mean of the last
    # four (of twelve) ranks nearly as well as each, and its scores vary half as much.
    late = reduce(
        partial(op, "Add"), map(builder.add_standardization, blocks[-count_late_blocks(depth) :])
    )
    builder.add_patch_grid_tap(late, taps.LATE_TAP, taps.LATE_GRID_SHAPE)
    middle = map(
        builder.add_standardization, blocks[(depth + 1) // 2 :][:2]
    )  # the sixth and seventh
    builder.add_patch_grid_tap(op("Concat", *middle, axis=2), taps.MIDDLE_TAP)

    # Two earlier blocks (the sixth and eighth) add fine structure, which the late ones discard.
    earlier = (builder.add_standardization(blocks[math.ceil(depth * f)]) for f in (1 / 2, 2 / 3))
    builder.add_patch_grid_tap(reduce(partial(op, "Add"), earlier, late), taps.DETAIL_TAP)
    builder.add_patch_grid_tap(builder.add_standardization(blocks[-1]), taps.FINAL_TAP)

    block_taps = product(range(1, depth + 1), (taps.TOKENS, taps.KEYS, taps.VALUES))
    names = (
        taps.POOLED_TAP,
        taps.LATE_TAP,
        taps.MIDDLE_TAP,
        taps.DETAIL_TAP,
        taps.FINAL_TAP,
        *starmap(taps.get_block_tap, block_taps),
    )
    return build_backbone_graph(builder.graph, spec, names)


def count_late_blocks(depth: int) -> int:
    """Count the final blocks that `LATE_TAP` sums: a third of `depth`, rounded up."""
    return math.ceil(depth / 3)


class _TransformerBuilder:
    """Adds the layers to `graph`, over tokens of shape (N, 1 + rows × columns, width)."""

    def __init__(self, tensors: CheckpointTensors, spec: Input) -> None:
        self.graph = GraphBuilder(SCOPE)
        self._tensors, self._spec = tensors, spec
        self._width = tensors.get_shape("embeddings.cls_token")[-1]
        self._grid = spec.height // PATCH_SIZE, spec.width // PATCH_SIZE

    def add_embedding(self) -> str:
        """Add the patch embedding, as one matrix product with a row per patch."""
        op, take, width = self.graph.add_node, self._tensors.take_tensor, self._width
        batch_size, (rows, columns) = self._spec.batch_size, self._grid
        name = "embeddings.patch_embeddings.projection"
        kernel = take(f"{name}.weight", width, 3, PATCH_SIZE, PATCH_SIZE).transpose(2, 3, 1, 0)
        bias = take(f"{name}.bias", width)
        position_count = self._tensors.get_shape("embeddings.position_embeddings")[-2]
        positions = take("embeddings.position_embeddings", 1, position_count, width)[0]

        pixels = add_input_normalization(self.graph, self._spec)
        tiles = op(
            "Reshape", pixels, make_int64(batch_size * rows, PATCH_SIZE, columns, PATCH_SIZE * 3)
        )
        tiles = op("Transpose", tiles, perm=[0, 2, 1, 3])
        op("Reshape", tiles, make_int64(batch_size * rows * columns, -1), name=taps.PATCH_PIXELS)
        offsets = bias + _resample_positions(positions[1:], rows, columns)
        self.graph.add_constant(np.tile(offsets, (batch_size, 1)), taps.PATCH_POSITIONS)
        # Gemm, not MatMul: quantization skips it, so pixels keep every gray level.
        patches = op("Gemm", taps.PATCH_PIXELS, kernel.reshape(-1, width), taps.PATCH_POSITIONS)
        patches = op("Reshape", patches, make_int64(batch_size, -1, width))
        class_token = take("embeddings.cls_token", 1, 1, width) + positions[0]
        return op("Concat", np.tile(class_token, (batch_size, 1, 1)), patches, axis=1)

    def add_block(self, tokens: str, block_number: int) -> str:
        """Add a transformer block. `block_number` starts at 1."""
        op, width, name = self.graph.add_node, self._width, f"encoder.layer.{block_number - 1}"
        attended = self._add_attention(
            self.add_layer_norm(tokens, f"{name}.norm1"), f"{name}.attention", block_number
        )
        projected = self._add_scaled_linear(
            attended, name, "attention.output.dense", "layer_scale1", width
        )
        tokens = op("Add", tokens, projected)

        fc1_weights = self._take_linear_weights(f"{name}.mlp.fc1", width, MLP_RATIO * width)
        hidden = self._add_gelu(
            self._add_linear(self.add_layer_norm(tokens, f"{name}.norm2"), *fc1_weights)
        )
        update = self._add_scaled_linear(hidden, name, "mlp.fc2", "layer_scale2", MLP_RATIO * width)
        return op("Add", tokens, update, name=taps.get_block_tap(block_number, taps.TOKENS))

    def add_layer_norm(self, tokens: str, name: str) -> str:
        """Add the layer norm called `name` in the checkpoint."""
        gain, bias = (
            self._tensors.take_tensor(f"{name}.{p}", self._width) for p in ("weight", "bias")
        )
        return self.graph.add_node("LayerNormalization", tokens, gain, bias, epsilon=EPSILON)

    def add_standardization(self, tokens: str) -> str:
        """Add a layer norm without learned parameters."""
        gain, bias = np.ones(self._width), np.zeros(self._width)
        return self.graph.add_node("LayerNormalization", tokens, gain, bias, epsilon=EPSILON)

    def add_patch_grid_tap(self, tokens: str, name: str, shape_name: str | None = None) -> None:
        """Add the tap `name`: all but the class token, as (N, rows, columns, width)."""
        op, end = self.graph.add_node, 1 + math.prod(self._grid)
        patches = op("Slice", tokens, make_int64(1), make_int64(end), make_int64(1))
        shape = make_int64(self._spec.batch_size, *self._grid, -1)
        op("Reshape", patches, self.graph.add_constant(shape, shape_name), name=name)

    def _add_attention(self, tokens: str, name: str, block_number: int) -> str:
        """softmax(QKᵀ / √d) V, with one product for Q, K and V, and the √d folded into Q."""
        op, width = self.graph.add_node, self._width
        weights, biases = [], []
        for part, gain in (("query", HEAD_WIDTH**-0.5), ("key", 1.0), ("value", 1.0)):
            weight, bias = self._take_linear_weights(f"{name}.attention.{part}", width, width)
            weights.append(weight * gain)
            biases.append(bias * gain)
        qkv = self._add_linear(tokens, np.hstack(weights), np.hstack(biases))
        heads = op(
            "Reshape",
            qkv,
            make_int64(self._spec.batch_size, -1, 3 * width // HEAD_WIDTH, HEAD_WIDTH),
        )
        heads = op("Transpose", heads, perm=[0, 2, 1, 3])
        names = None, *(taps.get_block_tap(block_number, s) for s in (taps.KEYS, taps.VALUES))
        query, key, value = self.graph.add_multi_output_node(
            "Split", names, heads, axis=1, num_outputs=3
        )
        attention_weights = op(
            "Softmax", op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
        )
        attended = op("Transpose", op("MatMul", attention_weights, value), perm=[0, 2, 1, 3])
        return op("Reshape", attended, make_int64(self._spec.batch_size, -1, width))

    def _add_gelu(self, x: str) -> str:
        """x Φ(x), written as the pattern that ONNX Runtime and TensorRT both fuse."""
        op = self.graph.add_node
        twice_phi = op("Add", op("Erf", op("Div", x, np.float32(2**0.5))), np.float32(1))
        return op("Mul", op("Mul", x, twice_phi), np.float32(0.5))

    def _add_scaled_linear(
        self, x: str, block_name: str, linear_name: str, scale_name: str, input_width: int
    ) -> str:
        """Add a linear layer, with the following LayerScale folded into its weights."""
        weight, bias = self._take_linear_weights(
            f"{block_name}.{linear_name}", input_width, self._width
        )
        gain = self._tensors.take_tensor(f"{block_name}.{scale_name}.lambda1", self._width)
        return self._add_linear(x, weight * gain, bias * gain)

    def _take_linear_weights(
        self, name: str, input_width: int, output_width: int
    ) -> tuple[FloatArray, FloatArray]:
        take = self._tensors.take_tensor
        return take(f"{name}.weight", output_width, input_width).T, take(
            f"{name}.bias", output_width
        )

    def _add_linear(self, x: str, weight: FloatArray, bias: FloatArray) -> str:
        return self.graph.add_node("Add", self.graph.add_node("MatMul", x, weight), bias)


def _resample_positions(positions: FloatArray, rows: int, columns: int) -> FloatArray:
    """Interpolate position embeddings to another grid. OpenCV's cubic kernel matches torch's."""
    trained_side = round(len(positions) ** 0.5)
    planes = positions.T.reshape(-1, trained_side, trained_side)
    resized = [
        cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_CUBIC) for plane in planes
    ]
    return np.stack(resized, axis=-1, dtype=np.float32).reshape(rows * columns, -1)
