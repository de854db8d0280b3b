"""Tiling inside the graph, so that a large image is one input to every runtime."""

from dataclasses import dataclass, replace

import onnx

from ood_edge.export.backbone_graph import build_backbone_graph
from ood_edge.export.backbones.record import Input
from ood_edge.export.graph import GraphBuilder, GraphIndex, make_int64
from ood_edge.export.taps import DETAIL_TAP
from ood_edge.runtime.model.file import IMAGE
from ood_edge.runtime.model.onnx_schema import get_shape

_SCOPE = "tiling"


@dataclass(frozen=True)
class Tiling:
    """A grid of tiles that do not overlap. A tile's sides are in pixels of the graph's input."""

    rows: int
    columns: int
    tile_height: int
    tile_width: int

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the graph's input."""
        return self.rows * self.tile_height, self.columns * self.tile_width

    @property
    def is_single(self) -> bool:
        """Whether there is one tile, which is its own overview."""
        return self.rows == self.columns == 1

    def create_tile_input(self, spec: Input) -> Input:
        """Return `spec` for a batch of the overview and all tiles."""
        size = self.tile_height, self.tile_width
        return replace(
            spec, size=size, batch_size=1 if self.is_single else 1 + self.rows * self.columns
        )


def tile_backbone(backbone: onnx.ModelProto, tiling: Tiling) -> onnx.ModelProto:
    """Return a graph that runs one image as a batch: an overview, and then its tiles.

    The overview is the whole image, downscaled to a tile's size. `DETAIL_TAP` becomes the grid of
    all tiles, and every other tap is the overview's. Attention is quadratic in the patch count, so
    tiles take less time than one pass over their pixels.

    Args:
        backbone: A graph for `tiling.create_tile_input`. It is modified, and must not be used
            afterwards.
        tiling: The grid.
    """
    if tiling.is_single:
        return backbone
    rows, columns = tiling.rows, tiling.columns
    height, width = tiling.tile_height, tiling.tile_width
    index, graph = GraphIndex(backbone), GraphBuilder(_SCOPE)
    op, (cast,) = graph.add_node, index.consumers[IMAGE]
    pixels = op("Cast", IMAGE, to=onnx.TensorProto.FLOAT)
    # One axis at a time, and with the last axis long: ONNX Runtime's other reductions are slow.
    overview = op("Reshape", pixels, make_int64(height, rows, -1))
    overview = op("ReduceMean", overview, make_int64(1))
    overview = op("ReduceMean", op("Reshape", overview, make_int64(-1, columns, 3)), make_int64(1))
    tiles = op("Reshape", pixels, make_int64(rows, height, columns, width * 3))
    tiles = op("Transpose", tiles, perm=[0, 2, 1, 3])
    batch = (op("Reshape", x, make_int64(-1, height, width, 3)) for x in (overview, tiles))
    op("Concat", *batch, axis=0, name=cast.output[0])

    shapes = {output.name: get_shape(output) for output in backbone.graph.output}
    batched_names = {name: f"{_SCOPE}/{name}" for name in shapes}
    for node in index.nodes:
        for tensors in (node.input, node.output):
            tensors[:] = [batched_names.get(name, name) for name in tensors]
    graph.nodes += [node for node in index.nodes if node is not cast]
    graph.constants.extend(backbone.graph.initializer)
    for name, batched_name in batched_names.items():
        if name != DETAIL_TAP:
            op("Slice", batched_name, make_int64(0), make_int64(1), make_int64(0), name=name)
            continue
        batch_size, tile_rows, tile_columns, depth = shapes[name]
        grid = op("Slice", batched_name, make_int64(1), make_int64(batch_size), make_int64(0))
        grid = op("Reshape", grid, make_int64(rows, columns, tile_rows, -1))
        grid = op("Transpose", grid, perm=[0, 2, 1, 3])
        shape = make_int64(1, rows * tile_rows, columns * tile_columns, depth)
        op("Reshape", grid, shape, name=name)
    return build_backbone_graph(graph, Input(size=tiling.size), shapes)
