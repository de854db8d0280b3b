"""Tests of the interfaces for heads, backbone taps, batches and the decoder."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from synthetic_frames import add_anomaly, generate_frames, generate_texture, write_video

from ood_edge.calib import fit
from ood_edge.calib.heads import registry
from ood_edge.calib.heads.base import Accumulator, Placement
from ood_edge.export import taps
from ood_edge.export.backbone_graph import (
    Feature,
    add_features,
    extract_backbone_graph,
    extract_heads_graph,
)
from ood_edge.export.backbones import find_backbone
from ood_edge.export.backbones.record import Input
from ood_edge.export.graph import make_int64
from ood_edge.export.heads.base import HeadTensors
from ood_edge.runtime import Detector
from ood_edge.runtime.backends import SplitBackend
from ood_edge.runtime.backends.devices import open_backend
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.model.card import HeadCard
from ood_edge.runtime.model.file import read_model
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.sources.decoder import Decoder

FEATURES = [head.feature for head in registry.HEADS]
BLOCK_TAP = taps.get_block_tap(1, taps.TOKENS)


@dataclass(frozen=True)
class MeanStatistics:
    count: float
    total: np.ndarray

    def __add__(self, other):
        return MeanStatistics(self.count + other.count, self.total + other.total)

    def pack(self, prefix):
        return {f"{prefix}.count": np.array([self.count]), f"{prefix}.total": self.total}


@dataclass(frozen=True)
class EuclideanGraph:
    feature: str
    center: np.ndarray

    def add_to_graph(self, graph, scope):
        offset = graph.add_node("Sub", self.feature, self.center)
        squares = graph.add_node("Mul", offset, offset)
        return HeadTensors(graph.add_node("ReduceSum", squares, make_int64(1), keepdims=0))


class EuclideanHead:
    """Scores the squared distance of the first block's mean token from its normal mean."""

    feature = Feature(
        "mean_token",
        (BLOCK_TAP,),
        lambda graph, _: graph.add_node("ReduceMean", BLOCK_TAP, make_int64(1), keepdims=0),
    )
    description = "a wrong color"
    storage_dtype = np.float32

    def __init__(self):
        self.placements = {"view": Placement(1, HeadCard("mean_token", 1, 0, 0))}

    def start_fit(self, card, store, frames):
        return self.start_update(store, MeanStatistics(0.0, np.zeros(1)), None)

    def start_update(self, store, prior, novel_rows):
        get_rows = partial(store.get_rows, self.feature.name)
        return Accumulator(
            prior, lambda frames: MeanStatistics(len(frames), get_rows(frames).sum(0))
        )

    def build_graph(self, card, statistics):
        return EuclideanGraph(self.feature.name, statistics.total / statistics.count)

    def unpack_statistics(self, card, arrays, prefix):
        return MeanStatistics(arrays[f"{prefix}.count"][0], arrays[f"{prefix}.total"])


@pytest.fixture
def euclidean_head():
    registry.HEADS.append(EuclideanHead())
    yield
    registry.HEADS.pop()


@pytest.mark.slow
def test_new_head_requires_only_a_registry_entry(tmp_path, cli, weights, euclidean_head):
    *frames, held_out = generate_frames(31)
    path = tmp_path / "m.onnx"
    fit(frames, path, weights=weights, size=112, precision="fp32")
    fit(frames[:5], path, update=path)
    assert "mean_token, for a wrong color" in cli("info", path).out
    detector, backbone = Detector(path), OnnxRuntimeBackend(export_tiny_backbone(weights, size=112))
    images = [detector.preprocess(rgb).image[None] for rgb in frames + frames[:5]]
    expected = sum(backbone.run({"image": image})[BLOCK_TAP][0].mean(axis=0) for image in images)
    model_file = read_model(path)
    assert model_file.statistics["0.mean_token.total"] == pytest.approx(expected, abs=1e-3)
    assert any("mean_token" in node.input for node in model_file.onnx.graph.node)
    assert [detector.score(rgb).status for rgb in (held_out, add_anomaly(held_out))] == [
        "normal",
        "ood",
    ]


def export_tiny_backbone(weights, **input_options):
    return replace(find_backbone("dinov2-small"), input=Input(**input_options)).export(weights)


@pytest.mark.slow
def test_block_taps_match_transformers_for_rectangular_input(weights):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=64, num_hidden_layers=2, num_attention_heads=1, image_size=70
    )
    from safetensors.torch import load_file

    tensors = load_file(weights)
    reference = transformers.Dinov2Model.from_pretrained(None, config=config, state_dict=tensors)
    image = generate_texture(0, 126, 84)
    outputs = OnnxRuntimeBackend(export_tiny_backbone(weights, size=(84, 126))).run(
        {"image": image[None]}
    )
    scaled = (image / 255 - Input.mean) / Input.std
    with torch.inference_mode():
        pixels = torch.tensor(scaled, dtype=torch.float32).permute(2, 0, 1)[None]
        hidden_states = reference(pixels, output_hidden_states=True).hidden_states
    assert outputs[taps.LATE_TAP].shape == (1, 6, 9, 64)
    for block_number in (1, 2):
        tokens = outputs[taps.get_block_tap(block_number, taps.TOKENS)]
        np.testing.assert_allclose(tokens, hidden_states[block_number], atol=1e-4)
        layer = f"encoder.layer.{block_number - 1}"
        gain, bias = (tensors[f"{layer}.norm1.{part}"] for part in ("weight", "bias"))
        normalized = torch.layer_norm(hidden_states[block_number - 1], [64], gain, bias, 1e-6)
        for suffix, name in ((taps.KEYS, "key"), (taps.VALUES, "value")):
            linear = (
                tensors[f"{layer}.attention.attention.{name}.{p}"] for p in ("weight", "bias")
            )
            expected = torch.nn.functional.linear(normalized, *linear)
            np.testing.assert_allclose(
                outputs[taps.get_block_tap(block_number, suffix)][0], expected, atol=1e-4
            )


@pytest.mark.parametrize("frame_count", [1, 3, 7])
def test_batched_backbone_matches_single_frame_features(weights, frame_count):
    images = np.stack([generate_texture(seed, 84, 56) for seed in range(frame_count)])
    single_graph, batched_graph = (
        add_features(export_tiny_backbone(weights, size=(56, 84), batch_size=size), FEATURES)
        for size in (1, 3)
    )
    actual = open_backend(batched_graph, "cpu", None, Progress()).run({"image": images})
    assert list(actual) == [feature.name for feature in FEATURES]
    for index, image in enumerate(images):
        for name, expected in OnnxRuntimeBackend(single_graph).run({"image": image[None]}).items():
            assert len(actual[name]) == frame_count
            np.testing.assert_allclose(actual[name][index], expected[0], atol=1e-5)


def test_split_backend_batch_scores_match_the_fused_graph(model, detector):
    frames = [*generate_frames(2), add_anomaly(generate_texture(0))]
    fused = read_model(model).onnx
    backbone = extract_backbone_graph(fused, ["patches"])
    graphs = backbone, extract_heads_graph(fused, backbone)
    backends = [open_backend(graph, "cpu", None, Progress()) for graph in graphs]
    images = np.stack([detector.preprocess(rgb).image for rgb in frames])
    scores = SplitBackend(backends[0], ["patches"], backends[1]).run({"image": images})["score"]
    assert scores == pytest.approx([detector.score(rgb).score for rgb in frames], rel=1e-5)
    assert len(graphs[1].graph.node) < len(backbone.graph.node)


def test_update_adds_taps_and_partial_pass_to_a_stored_graph(tmp_path):
    stored_path = Path(__file__).parent / "models/format-2.onnx"
    assert taps.PATCH_PIXELS.encode() not in stored_path.read_bytes()
    frames = [generate_texture(seed, 32, 32) for seed in (0, 0, 1)]
    fit([generate_texture(2, 32, 32)], tmp_path / "m.onnx", update=stored_path, same_camera=True)
    detector = Detector(tmp_path / "m.onnx")
    stream = detector.stream()
    results = [stream.push(rgb, index) for index, rgb in enumerate(frames)]
    assert [result.recomputed for result in results] == [1, 0, 1]
    assert results[2].score == pytest.approx(detector.score(frames[2]).score, rel=1e-3)


def test_decoder_reports_timestamps_keyframes_and_damaged_frames(tmp_path):
    path = write_video(tmp_path / "a.mkv", generate_frames(4), timestamps_ms=[0, 100, 250, 300])
    with av.open(path) as container:
        decoder = Decoder(container, "a")
        packets = [packet for packet in container.demux() if packet.size]
    frames = [frame for packet in (*packets, None) for frame in decoder.decode(packet)]
    assert [float(frame.timestamp_s) for frame in frames] == [0, 0.1, 0.25, 0.3]
    assert [(f.is_keyframe, f.is_damaged) for f in frames] == [(True, False)] + [(False, False)] * 3
    decoder.reset()
    assert [frame.is_damaged for frame in decoder.decode(av.Packet(b"garbage"))] == [True]
