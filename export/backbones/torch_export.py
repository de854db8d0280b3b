"""Exporting a torch module as a backbone graph."""

import copy
import logging
import warnings

import onnx
import onnxscript  # noqa: F401 (torch.onnx needs it, but reports that only deep in a traceback)
import torch
from onnx import helper

from ood_edge.export.backbone_graph import add_input_normalization, build_backbone_graph
from ood_edge.export.backbones.record import Input
from ood_edge.export.graph import FP32_SCOPE, OPSET, GraphBuilder, make_int64
from ood_edge.export.taps import DETAIL_TAP, FINAL_TAP, LATE_TAP, MIDDLE_TAP, POOLED_TAP
from ood_edge.runtime.errors import WeightsError
from ood_edge.runtime.model.onnx_schema import get_shape

_INPUT_NAME = "pixels"


def export_module(module: object, spec: Input) -> onnx.ModelProto:
    """Build the FP32 backbone graph of a module that takes (N, 3, height, width).

    `module` is not modified. It may return a vector (N, D), a feature map (N, D, rows, columns),
    or three feature maps: mid-depth, late and last.

    Raises:
        WeightsError: `module` cannot be exported, or its outputs have other shapes.
    """
    if not isinstance(module, torch.nn.Module):
        raise WeightsError(f"A backbone is a name or a torch.nn.Module, not {type(module)}.")
    exported = _export_to_onnx(copy.deepcopy(module).cpu().float().eval(), spec)
    graph = GraphBuilder("torch")
    pixels = graph.add_node(
        "Reshape",
        add_input_normalization(graph, spec),
        make_int64(spec.batch_size, spec.height, spec.width, 3),
    )
    graph.add_node("Transpose", pixels, perm=[0, 3, 1, 2], name=_INPUT_NAME)
    graph.constants.extend(exported.graph.initializer)
    # Copy only the essential fields: the exporter's node metadata holds paths and source code.
    for index, node in enumerate(exported.graph.node):
        stripped_node = helper.make_node(
            node.op_type, node.input, node.output, f"torch/node{index}"
        )
        stripped_node.attribute.extend(node.attribute)
        graph.nodes.append(stripped_node)
    for tensor in graph.constants:
        tensor.ClearField("metadata_props")

    names = [output.name for output in exported.graph.output]
    shapes = [get_shape(output) for output in exported.graph.output]
    ranks = [len(shape) for shape in shapes]
    if ranks not in ([2], [4], [4, 4, 4]):
        raise WeightsError(
            f"The module's outputs have shapes {shapes}. Return [1, D] or [1, D, rows, columns]."
        )
    tap_graph = GraphBuilder(f"{FP32_SCOPE}/taps")
    tap_graph.nodes, tap_graph.constants = graph.nodes, graph.constants
    op = tap_graph.add_node
    if ranks == [2]:
        return build_backbone_graph(tap_graph, spec, [op("Identity", names[0], name=POOLED_TAP)])
    middle, late, last = names * (3 // len(names))
    op("ReduceMean", last, make_int64(2, 3), keepdims=0, name=POOLED_TAP)
    op("Transpose", late, perm=[0, 2, 3, 1], name=LATE_TAP)
    op("Transpose", middle, perm=[0, 2, 3, 1], name=MIDDLE_TAP)
    aliases = [op("Identity", LATE_TAP, name=name) for name in (DETAIL_TAP, FINAL_TAP)]
    return build_backbone_graph(tap_graph, spec, [POOLED_TAP, LATE_TAP, MIDDLE_TAP, *aliases])


def _export_to_onnx(module: torch.nn.Module, spec: Input) -> onnx.ModelProto:
    shape = [spec.batch_size, 3, spec.height, spec.width]
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                (torch.zeros(shape),),
                input_names=[_INPUT_NAME],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise WeightsError(
            f"torch.onnx cannot export the module ({cause}). "
            f"Check that it takes {shape} and has no data-dependent control flow."
        ) from error
    finally:
        logger.setLevel(previous_level)
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    if [(entry.domain, entry.version) for entry in model.opset_import] != [("", OPSET)]:
        raise WeightsError(f"The module needs operators beyond ONNX opset {OPSET}. Replace them.")
    return model
