"""`fit`: input types, reproducibility, errors and memory use."""

import errno
import os
import tracemalloc

import numpy as np
import pytest
from synthetic_frames import (
    add_anomaly,
    generate_frames,
    generate_texture,
    write_image,
    write_video,
)

from ood_edge.calib import fit
from ood_edge.runtime import Detector, OodEdgeError


@pytest.mark.slow
@pytest.mark.parametrize("source_type", ["video", "directory", "glob", "generator", "stack"])
def test_fit_accepts_each_source_type(tmp_path, weights, source_type):
    *frames, held_out_frame = generate_frames(31)
    for index, rgb in enumerate(frames):
        write_image(tmp_path / "images" / f"{index}.png", rgb)
    normal = {
        "video": write_video(tmp_path / "three seconds.mkv", frames, codec="ffv1", pix_fmt="bgr0"),
        "directory": [tmp_path / "images"],
        "glob": str(tmp_path / "*" / "*.png"),
        "generator": iter(frames),
        "stack": np.stack(frames),
    }[source_type]
    report = fit(normal, tmp_path / "m.onnx", weights=weights)
    assert (report.frames, report.card.threshold.held_out) == (30, "blocks of time")
    detector = Detector(tmp_path / "m.onnx")
    assert detector.score(held_out_frame).status == "normal"
    assert detector.score(add_anomaly(held_out_frame)).status == "ood"


@pytest.mark.slow
def test_false_alarm_rate_on_independent_images_matches_target(tmp_path, weights):
    images = (generate_texture(seed, 64, 64) for seed in range(600))
    report = fit(images, tmp_path / "m.onnx", weights=weights, false_alarms=0.1)
    assert report.card.threshold.held_out == "images"
    detector = Detector(tmp_path / "m.onnx")
    flagged = [
        detector.score(generate_texture(seed, 64, 64)).status == "ood" for seed in range(600, 1200)
    ]
    assert 0.05 < np.mean(flagged) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("frame", [generate_texture(0), np.zeros((240, 320, 3), np.uint8)])
def test_identical_frames_produce_finite_scores(tmp_path, weights, frame):
    fit([frame] * 20, tmp_path / "m.onnx", weights=weights)
    detector = Detector(tmp_path / "m.onnx")
    assert 0 < detector.score(frame).score < 1 < detector.score(add_anomaly(frame)).score


@pytest.mark.slow
def test_fit_is_reproducible(tmp_path, clip, weights, detector):
    fit(clip, tmp_path / "again.onnx", end=4, weights=weights)
    rgb = generate_texture(3)
    refitted_score = Detector(tmp_path / "again.onnx").score(rgb).score
    assert refitted_score == pytest.approx(detector.score(rgb).score, rel=1e-3)


@pytest.mark.parametrize(
    ("normal", "keywords", "expected_message"),
    [
        (list(generate_frames(5)), {"scene": "view"}, "at least 20"),
        ([], {}, "at least one"),
        ([np.zeros((8, 8))], {}, "uint8 RGB"),
        (None, {}, "uint8 RGB"),
        (list(generate_frames(20)), {"false_alarms": 5}, "out of range"),
        (list(generate_frames(20)), {"precision": "int4"}, "Choose from"),
        (list(generate_frames(20)), {"backbone": "vgg"}, "dinov2-small"),
    ],
)
def test_rejected_fit_preserves_existing_model(
    tmp_path, model, weights, normal, keywords, expected_message
):
    existing_model = tmp_path / "m.onnx"
    existing_model.write_bytes(model.read_bytes())
    with pytest.raises(OodEdgeError, match=expected_message):
        fit(normal, existing_model, weights=weights, **keywords)
    assert existing_model.read_bytes() == model.read_bytes()


def test_full_disk_preserves_model_and_leaves_no_temporary_file(
    tmp_path, model, weights, monkeypatch
):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    existing_model = tmp_path / "m.onnx"
    existing_model.write_bytes(model.read_bytes())
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OodEdgeError, match="No space left"):
        fit(generate_frames(20), existing_model, weights=weights)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [model.read_bytes()]


@pytest.mark.slow
def test_peak_memory_is_independent_of_frame_count(tmp_path, weights):
    peaks = []
    for frame_count in (80, 800):
        tracemalloc.start()  # NumPy reports its arrays to it
        fit(generate_frames(frame_count), tmp_path / "m.onnx", weights=weights)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.slow
def test_corruption_is_reported_in_unsampled_frames(tmp_path, cli, weights):
    clip = write_video(tmp_path / "a.mkv", generate_frames(400), fps=60, codec="mpeg4")
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 2 // 3])
    run = cli("fit", clip, "-o", tmp_path / "m.onnx", "--weights", weights)
    assert (run.status, "a.mkv is" in run.err, (tmp_path / "m.onnx").exists()) == (1, True, True)


@pytest.mark.slow
def test_size_option_is_validated_and_sets_heatmap_shape(tmp_path, cli, clip, weights):
    options = "fit", clip, "--end", 4, "--weights", weights, "-o", tmp_path / "m.onnx", "--size"
    cli(*options, 100).assert_error("multiple of 14")
    cli(*options, 14_000).assert_error("--size", "896")
    assert cli(*options, 112).status == 0
    results = list(Detector(tmp_path / "m.onnx").scan(clip, start=4.9, end=5.1))
    assert [(r.status, r.heatmap.shape) for r in results] == [("normal", (8, 8)), ("ood", (8, 8))]
