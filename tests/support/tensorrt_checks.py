"""Checks that a graph is supported by JetPack 6's TensorRT, and that an engine builds from it."""

import numpy as np
import onnx

from ood_edge.export.graph import GraphIndex
from ood_edge.runtime.backends.tensorrt.builder import build_plan
from ood_edge.runtime.progress import Progress

# All but LayerNormalization (added in 8.6) are in the parser's list since TensorRT 8.4.
TENSORRT_10_3_OPERATORS = set(
    "Abs Add Cast Concat Conv DequantizeLinear Div Erf Gather Gemm Identity LayerNormalization "
    "Less MatMul Max MaxPool Min Mul Pow QuantizeLinear ReduceMean ReduceMin ReduceSum Relu "
    "Clip Log Pad ReduceMax TopK Unsqueeze "
    "Reshape Sigmoid Slice Softmax Split Sqrt Sub Transpose Where".split()
)
TENSORRT_10_3_OPSETS = range(9, 21)


def assert_engine_builds(builder, model, precision):
    """Assert that `model` has TensorRT 10.3's operators and `precision`'s types, and builds."""
    index = GraphIndex(model)
    assert {node.op_type for node in index.nodes} <= TENSORRT_10_3_OPERATORS
    opsets = [(o.domain, o.version in TENSORRT_10_3_OPSETS) for o in model.opset_import]
    assert opsets == [("", True)]
    assert {node.op_type for node in index.consumers["image"]} == {"Cast"}
    qdq_nodes = [node for node in index.nodes if node.op_type.endswith("uantizeLinear")]
    assert bool(qdq_nodes) == (precision == "int8")
    for node in qdq_nodes:
        scale, zero_point = map(index.get_array, node.input[1:])
        assert (zero_point.dtype, zero_point.any(), scale.dtype) == (np.int8, False, np.float16)
        assert (scale > 0).all()
    head_dtypes = {
        index.get_array(name).dtype.name for name in index.constants if name.startswith("head/")
    }
    assert head_dtypes == {"float32", "int64"}
    has_fp16 = any(t.data_type == onnx.TensorProto.FLOAT16 for t in index.constants.values())
    assert has_fp16 == (precision != "fp32")
    assert len(build_plan(builder, model, Progress())) > 10**5
