"""Thresholds by position, the duration of a dataset, and the limits of a view's fit."""

from contextlib import closing

import numpy as np
import pytest
from synthetic_frames import add_anomaly, generate_frames, generate_texture, write_video

from ood_edge.calib import fit
from ood_edge.calib.data.dataset import Dataset, load_dataset
from ood_edge.calib.data.similarity import is_temporal_sequence
from ood_edge.calib.heads.positions import MAX_WEIGHT, estimate_weights_and_scales
from ood_edge.export.heads.mahalanobis import MahalanobisGraph
from ood_edge.runtime import Detector, OodEdgeError
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.streaming.heatmap import MASKED_SCORE
from ood_edge.runtime.times import FULL_RANGE


def test_only_persistent_variation_raises_a_threshold_and_only_instability_lowers_a_weight():
    rng, width = np.random.default_rng(0), 16
    frames = rng.normal(0, 0.5, (100, 4, 20, width))
    frames[..., :4, :] *= 6  # water: a distance of 12 in every frame
    frames[::5, ..., 8:12, 0] += 30  # traffic: another cluster in every fifth frame
    clusters = MahalanobisGraph(
        "f", np.eye(2, width)[::-1] * [[0], [30]], np.eye(width), np.zeros(width)
    )
    weights, scales = (
        x.reshape(4, 20) for x in estimate_weights_and_scales(frames.view, clusters, 6)
    )
    assert scales[:, :3].min() > 1.8 and scales[:, 6:].max() < 1.1
    assert weights[:, 8:12].max() < 0.2 and (weights[:, 14:] == MAX_WEIGHT).all()


def test_gap_in_a_recording_adds_no_duration(tmp_path, weights):
    timestamps_ms = [100 * index + 600_000 * (index >= 20) for index in range(40)]
    clip = write_video(tmp_path / "gap.mkv", generate_frames(40), timestamps_ms=timestamps_ms)
    card = fit(clip, tmp_path / "m.onnx", weights=weights, size=56).card
    assert card.lighting_modes[0].seconds == pytest.approx(3.9)


def test_update_keeps_a_12_bit_scale(tmp_path, model):
    frames = [rgb.astype(np.uint16) * 16 for rgb in generate_frames(3)]
    assert fit(frames, tmp_path / "m.onnx", update=model).card.resize.white == 4095
    assert Detector(tmp_path / "m.onnx").score(frames[0]).status == "normal"


def test_anomaly_in_the_dataset_does_not_blind_a_view(tmp_path, clip, weights, caplog):
    report = fit(clip, tmp_path / "m.onnx", weights=weights, end=6)
    assert 5 <= report.unusual[0].time_s < 6 and "do not set the threshold" in caplog.text
    rgb, detector = next(generate_frames(1)), Detector(tmp_path / "m.onnx")
    assert detector.score(rgb).status == "normal"
    assert detector.score(add_anomaly(rgb, (20, 100, 90, 90))[:, :, ::-1]).status == "ood"


def test_view_that_flags_no_large_object_is_an_error(tmp_path, weights):
    rng = np.random.default_rng(0)
    blocks = rng.choice(np.uint8([0, 255]), (30, 28, 28, 3))
    frames = list(blocks.repeat(8, axis=1).repeat(8, axis=2))
    with pytest.raises(OodEdgeError, match="would not flag even an object"):
        fit(frames, tmp_path / "m.onnx", weights=weights, scene="view")
    assert not (tmp_path / "m.onnx").exists()


def test_noiseless_view_has_no_patch_that_a_stream_would_skip(tmp_path, weights):
    rgb = generate_texture(0)
    fit([rgb] * 20, tmp_path / "m.onnx", weights=weights, scene="view")
    assert Detector(tmp_path / "m.onnx").score(rgb).heatmap.min() > 2 * MASKED_SCORE


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_days_and_nights_are_a_sequence_only_in_order(is_shuffled):
    indexes = np.random.default_rng(0).permutation(96) if is_shuffled else range(96)
    frames = [generate_texture(index, 56, 56) // (1 + 3 * (index // 24 % 2)) for index in indexes]
    with closing(Dataset(ResizeConfig(56, 56))) as dataset:
        load_dataset([frame.astype(np.uint8) for frame in frames], FULL_RANGE, dataset, Progress())
        assert is_temporal_sequence(dataset) != is_shuffled
