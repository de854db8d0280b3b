"""The model file: one ONNX graph, with its card, probes and statistics in the metadata."""

import base64
import hashlib
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError

from ood_edge.runtime.arrays import Arrays
from ood_edge.runtime.errors import ModelError
from ood_edge.runtime.files import write_atomically
from ood_edge.runtime.model.card import FORMAT_VERSION, ModelCard
from ood_edge.runtime.model.migrations import decode_card
from ood_edge.runtime.model.onnx_schema import ModelProto, get_shape

# The graph's input and outputs.
IMAGE = "image"
SCORE = "score"
FEATURES = "features"
HEATMAP = "heatmap"
PROBABILITIES = "probabilities"
# The partial pass also takes patch indexes and caches. It outputs each cache with the suffix.
PATCH_INDEXES = "chosen"
UPDATED_SUFFIX = "/updated"

# The metadata's keys.
CARD_KEY = "ood_edge"
PROBES_KEY = "ood_edge.probes"
STATISTICS_KEY = "ood_edge.statistics"
PARTIAL_KEY = "ood_edge.partial"
CHECKSUM_KEY = "ood_edge.sha256"

# The statistics that a stream scores motion with.
MOTION_KEYS = "motion.speed_limits", "motion.idle_limits"
MOTION_SHAPE = 16, 16, 8  # rows, columns and directions

MAX_FILE_BYTES = 2**31 - 1  # protobuf's message size limit
MAX_METADATA_BYTES = 500_000_000  # the widest backbone's statistics take under half of this
MAX_CARD_BYTES = 1_000_000

_RECOVERY_HINT = "Copy it again, or make a new one with `ood-edge fit`."


@dataclass(frozen=True)
class PartialPass:
    """The graph for patch reuse, stored without the weights that it shares with the main graph."""

    graph: ModelProto

    @classmethod
    def from_graphs(cls, main: ModelProto, partial_model: ModelProto) -> "PartialPass":
        """Create a partial pass by removing `main`'s weights from `partial_model`, in place."""
        shared_names = {tensor.name for tensor in main.graph.initializer}
        unshared_tensors = [
            tensor for tensor in partial_model.graph.initializer if tensor.name not in shared_names
        ]
        partial_model.graph.ClearField("initializer")
        partial_model.graph.initializer.extend(unshared_tensors)
        # Reserializing releases the memory of the removed weights.
        return cls(ModelProto.FromString(partial_model.SerializeToString()))

    def merge_weights(self, main: ModelProto) -> ModelProto:
        """Return a runnable copy of the graph, with the weights that it uses from `main`."""
        model = ModelProto()
        model.CopyFrom(self.graph)
        input_names = {name for node in model.graph.node for name in node.input}
        model.graph.initializer.extend(
            tensor for tensor in main.graph.initializer if tensor.name in input_names
        )
        return model


@dataclass(frozen=True)
class ModelFile:
    """A model in memory. `onnx` is the graph alone; the other fields become its metadata."""

    onnx: ModelProto
    card: ModelCard
    probes: Arrays
    statistics: Arrays
    partial: PartialPass | None = None

    @cached_property
    def graph_sha256(self) -> str:
        """The SHA-256 of the graph, without the metadata."""
        return compute_graph_sha256(self.onnx)

    @cached_property
    def short_id(self) -> str:
        """Twelve hexadecimal digits that change whenever the model's scores can."""
        digest = hashlib.sha256(f"{self.graph_sha256}{self.card.motion}".encode())
        for name in MOTION_KEYS if self.card.motion else ():
            digest.update(self.statistics[name].tobytes())
        return digest.hexdigest()[:12]

    @property
    def checksum(self) -> str:
        """The SHA-256 of the graph and the metadata."""
        return self._encode_metadata()[CHECKSUM_KEY]

    def write(self, path: Path) -> None:
        """Write the graph and its metadata to `path` atomically."""
        model = ModelProto()
        model.CopyFrom(self.onnx)
        for key, value in self._encode_metadata().items():
            model.metadata_props.add(key=key, value=value)
        write_atomically(path, model.SerializeToString())

    def _encode_metadata(self) -> dict[str, str]:
        entries = {
            CARD_KEY: msgspec.json.encode(self.card).decode(),
            PROBES_KEY: _encode_arrays(self.probes),
            STATISTICS_KEY: _encode_arrays(self.statistics),
        }
        if self.partial is not None:
            entries[PARTIAL_KEY] = base64.b64encode(self.partial.graph.SerializeToString()).decode()
        return entries | {CHECKSUM_KEY: _compute_checksum(self.graph_sha256, entries)}


@dataclass(frozen=True)
class _CardVersion:
    format_version: int


def read_model(path: Path) -> ModelFile:
    """Read and validate a model file.

    Raises:
        ModelError: If the file is unreadable, too large, corrupt, not an ood-edge model or of a
            newer format, or if its graph could load code or other files.
    """
    try:
        file_stat = path.stat()
        if not stat.S_ISREG(file_stat.st_mode) or file_stat.st_size > MAX_FILE_BYTES:
            raise ModelError(f"{path} is not a model: expected a regular file of at most 2 GB.")
        model = ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ModelError(
            f"{path}: {error.strerror}. Check the path, or make a model with `ood-edge fit`."
        ) from error
    except DecodeError as error:
        raise ModelError(f"{path} is cut off, or is not an ONNX file. {_RECOVERY_HINT}") from error

    entries = {entry.key: entry.value for entry in model.metadata_props}
    if not model.HasField("graph"):
        raise ModelError(f"{path} is empty or cut off. {_RECOVERY_HINT}")
    if CARD_KEY not in entries:
        raise ModelError(
            f"{path} is an ONNX file, but not an ood-edge model. Make one with `ood-edge fit`."
        )
    if (
        len(entries[CARD_KEY]) > MAX_CARD_BYTES
        or sum(map(len, entries.values())) > MAX_METADATA_BYTES
    ):
        raise ModelError(
            f"{path} is refused: its metadata is over {MAX_METADATA_BYTES // 10**6} MB, or its "
            f"card over {MAX_CARD_BYTES // 10**6} MB. {_RECOVERY_HINT}"
        )
    try:
        version = msgspec.json.decode(entries[CARD_KEY], type=_CardVersion).format_version
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {version}, newer than this ood-edge reads "
                f"({FORMAT_VERSION}). Upgrade ood-edge."
            )
        del model.metadata_props[:]
        model_file = ModelFile(
            model,
            decode_card(entries[CARD_KEY], version),
            _decode_arrays(entries[PROBES_KEY]),
            _decode_arrays(entries[STATISTICS_KEY]),
            _decode_partial_pass(entries[PARTIAL_KEY]) if PARTIAL_KEY in entries else None,
        )
        is_checksum_valid = entries[CHECKSUM_KEY] == _compute_checksum(
            model_file.graph_sha256, entries
        )
    # Protobuf returns text that is not UTF-8 as bytes, which causes AttributeError.
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        DecodeError,
        safetensors.SafetensorError,
    ) as error:
        raise ModelError(
            f"{path} is damaged: its metadata is unreadable. {_RECOVERY_HINT}"
        ) from error
    if not is_checksum_valid:
        raise ModelError(f"{path} is damaged: it does not match its checksum. {_RECOVERY_HINT}")
    if not _is_consistent(model_file):
        raise ModelError(
            f"{path} is damaged: its graph and its metadata disagree. {_RECOVERY_HINT}"
        )
    graphs = [model, model_file.partial.graph] if model_file.partial else [model]
    if violation := next(
        (item for graph in graphs for item in _find_unsafe_constructs(graph)), None
    ):
        raise ModelError(f"{path} is refused: it {violation}. Make a model with `ood-edge fit`.")
    return model_file


def compute_graph_sha256(model: ModelProto) -> str:
    """Return the SHA-256 of the deterministically serialized graph, in hexadecimal."""
    return hashlib.sha256(model.graph.SerializeToString(deterministic=True)).hexdigest()


def _compute_checksum(graph_digest: str, entries: dict[str, str]) -> str:
    keys = CARD_KEY, PROBES_KEY, STATISTICS_KEY, PARTIAL_KEY
    parts = [graph_digest, *(entries[key] for key in keys if key in entries)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _is_consistent(model_file: ModelFile) -> bool:
    """Return whether the graph, card and probes agree. A valid checksum does not imply that."""
    graph, resize = model_file.onnx.graph, model_file.card.resize
    shapes = {value.name: get_shape(value) for value in (*graph.input, *graph.output)}
    images, features = (model_file.probes.get(name, np.empty(0)) for name in (IMAGE, FEATURES))
    motion_shapes = [model_file.statistics.get(name, np.empty(0)).shape for name in MOTION_KEYS]
    return (
        shapes.get(IMAGE) == [1, resize.height, resize.width, 3] == [1, *images.shape[1:]]
        and shapes.get(SCORE) == [1]
        and shapes.get(FEATURES) == list(features.shape[1:])
        and len(shapes.get(HEATMAP, [1, 1, 1])) == 3
        and shapes.get(PROBABILITIES, [1, 0]) == [1, len(model_file.card.classes)]
        and bool(model_file.card.heads) != bool(model_file.card.training)
        and (images.dtype.name, features.dtype.name) == ("uint8", "float16")
        and (not model_file.card.motion or motion_shapes == [MOTION_SHAPE, MOTION_SHAPE[:2]])
        and 0 < len(images) == len(features)
    )


def _find_unsafe_constructs(model: ModelProto) -> Iterator[str]:
    """Yield a description of each construct that could do more than compute on the weights."""
    tensors = list(model.graph.initializer)
    if model.functions or model.graph.sparse_initializer or model.metadata_props:
        yield "contains functions, sparse tensors or runtime settings"
    for node in model.graph.node:
        if node.domain:
            yield f"uses the non-standard operator {node.op_type!r}"
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.tensors]
            nested = attribute.graphs or attribute.sparse_tensors
            if nested or attribute.HasField("g") or attribute.HasField("sparse_tensor"):
                yield "contains nested graphs or sparse tensors"
    if any(tensor.external_data or tensor.data_location for tensor in tensors):
        yield "refers to other files"


def _decode_partial_pass(text: str) -> PartialPass:
    return PartialPass(ModelProto.FromString(base64.b64decode(text)))


def _encode_arrays(arrays: Arrays) -> str:
    # safetensors stores the raw buffer and ignores strides.
    contiguous_arrays = {name: array.copy(order="C") for name, array in arrays.items()}
    return base64.b64encode(safetensors.numpy.save(contiguous_arrays)).decode()


def _decode_arrays(text: str) -> Arrays:
    return safetensors.numpy.load(base64.b64decode(text))
