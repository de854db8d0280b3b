"""Tests of patch reuse, with the full pass as the reference."""

from dataclasses import replace

import cv2
import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_frames import add_anomaly, generate_frames, generate_texture, write_video

from ood_edge.calib import fit
from ood_edge.runtime import Detector
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.errors import DeviceError, ModelError
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.model.file import UPDATED_SUFFIX, read_model
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.sources import read_file
from ood_edge.runtime.streaming.change_detector import MAX_AGE_FRAMES, ChangeDetector

STATIC_IMAGE = generate_texture(0, 224, 224)


def push_frames(detector, frames, exact=False):
    stream = detector.stream(exact=exact)
    return [stream.push(rgb, index / 10) for index, rgb in enumerate(frames)]


def get_scores(results):
    return np.array([result.score for result in results])


def select_patches_per_frame(frames):
    change_detector = ChangeDetector(16, 16)
    return [change_detector.select_patches(rgb).tolist() for rgb in frames]


def add_noise(rgb, sigma, rng):
    return np.clip(np.rint(rgb + rng.normal(0, sigma, rgb.shape)), 0, 255).astype(np.uint8)


@pytest.mark.jetpack
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"ignore": "0,0,100,240"}, {"size": 112, "precision": "fp32"}, {"gains": (1, 0.2)}],
    ids=str,
)
def test_partial_pass_over_all_patches_equals_full_pass(tmp_path, weights, options):
    gains = options.pop("gains", (1,))
    normal = [cv2.convertScaleAbs(rgb, alpha=gain) for gain in gains for rgb in generate_frames(30)]
    fit(normal, tmp_path / "m.onnx", weights=weights, scene="view", **options)
    model_file = read_model(tmp_path / "m.onnx")
    assert len(model_file.card.lighting_modes) == len(gains)
    reference_session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    partial = OnnxRuntimeBackend(model_file.partial.merge_weights(model_file.onnx)).bind_caches(
        UPDATED_SUFFIX, ["score", "heatmap"]
    )
    for rgb in (add_anomaly(normal[0]), normal[-1]):
        image = {"image": PreprocessedFrame.from_array(rgb, model_file.card.resize).image[None]}
        score, heatmap = reference_session.run(["score", "heatmap"], image)
        all_patches = np.random.default_rng(0).permutation(heatmap.size)
        # Then recompute a subset, with valid keys and values already in the caches.
        for patches in (all_patches, all_patches[:9]):
            outputs = partial(image | {"chosen": patches})
            tolerance = 1e-3 if "precision" in options else 0.06
            assert outputs["score"] == pytest.approx(score, rel=tolerance)
            assert outputs["heatmap"] == pytest.approx(heatmap, rel=2 * tolerance, abs=0.01)


@pytest.mark.jetpack
@pytest.mark.slow
def test_scores_are_independent_of_thread_count(tmp_path, weights):
    fit(generate_frames(30), tmp_path / "m.onnx", weights=weights, scene="view", precision="fp32")
    frames = list(generate_frames(12, anomalous_indexes=range(3, 9)))
    single_threaded, multithreaded = (
        push_frames(Detector(tmp_path / "m.onnx", threads=threads), frames) for threads in (1, 8)
    )
    # At least one pass has fewer rows than the attention head dimension.
    assert any(0.05 < result.recomputed < 0.24 for result in single_threaded)
    np.testing.assert_array_equal(
        *([r.heatmap for r in results] for results in (single_threaded, multithreaded))
    )


def test_model_file_stores_weights_once(model):
    model_file = read_model(model)
    assert model_file.partial.graph.ByteSize() < model_file.onnx.ByteSize() / 10


@pytest.mark.jetpack
@pytest.mark.slow
def test_patch_reuse_finds_same_events_as_exact_mode(cli, clip, model, detector):
    exact, reused = (list(detector.scan(clip, exact=flag)) for flag in (True, False))
    assert {result.recomputed for result in exact} == {1}
    assert np.mean([result.recomputed for result in reused]) < 0.2
    assert [r.status for r in reused] == [r.status for r in exact]
    time_ranges = [[(e.start, e.end) for r in run for e in r.events] for run in (exact, reused)]
    assert time_ranges[0] == time_ranges[1] == [(5.0, None), (5.0, 6.4)]
    assert get_scores(exact).tolist() == [
        detector.score(frame.load()).score for frame in read_file(clip)
    ]
    for flags, results in ((["--exact"], exact), ([], reused)):
        records = cli("score", clip, "-m", model, "--format", "jsonl", *flags).records
        assert [record["score"] for record in records] == pytest.approx(
            get_scores(results), abs=1e-6
        )


@pytest.mark.jetpack
@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(
        st.none() | st.tuples(*[st.integers(0, 160)] * 2, *[st.integers(8, 80)] * 2), max_size=12
    )
)
def test_score_converges_within_two_frames_of_any_change(detector, boxes):
    """A recently changing patch may be deferred, so each anomaly is held for three frames."""
    frame_boxes = [box for box in boxes for _ in range(3)]
    frames = [
        add_anomaly(frame, box) if box else frame
        for frame, box in zip(generate_frames(len(frame_boxes)), frame_boxes, strict=True)
    ]
    exact = [detector.score(rgb).score for rgb in frames[2::3]]
    assert get_scores(push_frames(detector, frames))[2::3] == pytest.approx(exact, rel=0.12)


@pytest.mark.jetpack
@pytest.mark.slow
def test_change_in_ignored_region_recomputes_no_patch(tmp_path, clip, weights):
    fit(clip, tmp_path / "m.onnx", end=4, weights=weights, ignore="160,0,160,240")
    results = push_frames(
        Detector(tmp_path / "m.onnx"), generate_frames(8, anomalous_indexes=[2, 4, 5])
    )
    assert [result.recomputed for result in results] == [1] + [0] * 7


def test_streams_share_no_state(detector):
    normal = list(generate_frames(12))
    anomalous = list(generate_frames(12, anomalous_indexes=range(3, 9), seed=1))
    first, second = detector.stream(), detector.stream()
    interleaved = [
        (first.push(normal_rgb, index / 10), second.push(anomalous_rgb, index / 10))
        for index, (normal_rgb, anomalous_rgb) in enumerate(zip(normal, anomalous, strict=True))
    ]
    assert [pair[0] for pair in interleaved] == push_frames(detector, normal)
    assert [pair[1] for pair in interleaved] == push_frames(detector, anomalous)


def test_result_is_not_mutated_by_later_frames(detector):
    stream, (normal, anomalous) = detector.stream(), generate_frames(2, anomalous_indexes=[1])
    result = stream.push(normal, 0)
    original_heatmap = result.heatmap.copy()
    stream.push(anomalous, 1)
    assert np.array_equal(result.heatmap, original_heatmap)


def test_moving_view_runs_full_passes_until_it_stops(detector):
    panorama = generate_texture(0, 500, 240)
    frames = [panorama[:, x : x + 320] for x in [*range(0, 120, 12), *[120] * 6]]
    exact, reused = push_frames(detector, frames, exact=True), push_frames(detector, frames)
    assert [result.recomputed for result in reused] == [1] * 12 + [0] * 4
    assert get_scores(reused) == pytest.approx(get_scores(exact), rel=0.03)


@pytest.mark.parametrize("sigma", [0, 3, 10])
def test_change_detector_ignores_noise_and_detects_low_contrast_change(sigma):
    rng = np.random.default_rng(0)
    low_contrast = STATIC_IMAGE.copy()
    low_contrast[64:76, 64:76] -= 16  # where patches 68, 69, 84 and 85 meet
    selections = select_patches_per_frame(
        add_noise(rgb, sigma, rng) for rgb in [STATIC_IMAGE] * 30 + [low_contrast]
    )
    assert np.mean([len(patches) for patches in selections[1:30]]) < 0.1 * 256
    assert {68, 69, 84, 85} <= set(selections[30])


def test_change_detector_detects_texture_only_change():
    gray, striped = np.full((2, 224, 224, 3), 128, np.uint8)
    striped[:14, :14] = np.tile([98, 158, 98, 158, 98, 158, 128], 2)[:, None]
    assert 0 in select_patches_per_frame([gray, gray, striped])[2]


@pytest.mark.parametrize("frames_per_level", [1, 5, 40])
def test_change_detector_detects_gradual_drift(frames_per_level):
    change_detector, rgb, computed_level = ChangeDetector(16, 16), STATIC_IMAGE.copy(), 0
    for index in range(30 * frames_per_level):
        level = index // frames_per_level
        rgb[:14, :14] = STATIC_IMAGE[:14, :14] - level
        if 0 in change_detector.select_patches(rgb):
            computed_level = level
        assert level - computed_level <= 5


def test_unchanged_patches_are_recomputed_at_max_age():
    assert set().union(*select_patches_per_frame([STATIC_IMAGE] * (MAX_AGE_FRAMES + 3))[1:]) == set(
        range(256)
    )


def test_exposure_drift_selects_few_patches_and_sudden_drop_selects_all():
    gains = [*np.exp(np.linspace(0, 0.3, 100)), 0.3]
    selections = select_patches_per_frame(
        cv2.convertScaleAbs(STATIC_IMAGE, alpha=gain) for gain in gains
    )
    assert np.mean([len(patches) for patches in selections[1:-1]]) < 0.1 * 256
    assert len(selections[-1]) == 256


def test_change_detector_detects_recovery_from_black_frames():
    selections = select_patches_per_frame(
        [STATIC_IMAGE, *[0 * STATIC_IMAGE] * 9, STATIC_IMAGE, STATIC_IMAGE]
    )
    assert [len(selections[n]) for n in (1, 9, 10, 11)] == [256, 0, 256, 0]


def test_failed_pass_invalidates_caches(detector):
    patch_cache = detector.create_patch_cache()
    normal, anomalous = (
        detector.preprocess(frame).image for frame in generate_frames(2, anomalous_indexes=[1])
    )
    patch_cache.run(normal)
    original_pass, patch_cache._run_partial_pass = (
        patch_cache._run_partial_pass,
        lambda inputs: 1 / 0,
    )
    with pytest.raises(ZeroDivisionError):
        patch_cache.run(anomalous)
    patch_cache._run_partial_pass = original_pass
    assert patch_cache.run(anomalous)["score"] == pytest.approx(
        detector.score(anomalous).score, rel=0.03
    )


@pytest.mark.jetpack
@pytest.mark.slow
@pytest.mark.parametrize("options", [{"scene": "parts"}, {"target": "tensorrt"}], ids=str)
def test_other_heads_and_backends_run_full_passes(tmp_path, clip, weights, options):
    fit(clip, tmp_path / "m.onnx", end=4, weights=weights, **options)
    results = Detector(tmp_path / "m.onnx", device="cpu").scan(clip, end=1)
    assert {result.recomputed for result in results} == {1}


@pytest.mark.jetpack
@pytest.mark.slow
def test_update_adds_missing_partial_pass(tmp_path, clip, model):
    replace(read_model(model), partial=None).write(tmp_path / "m.onnx")
    fit(clip, tmp_path / "m.onnx", end=1, update=tmp_path / "m.onnx")
    assert min(result.recomputed for result in Detector(tmp_path / "m.onnx").scan(clip, end=1)) < 1


def test_incorrect_partial_pass_fails_self_check(model):
    model_file = read_model(model)
    next(
        node for node in model_file.partial.graph.graph.node if node.op_type == "Erf"
    ).op_type = "Exp"
    with pytest.raises(DeviceError, match="self-check"):
        Detector(model_file)


def test_partial_pass_with_external_data_is_rejected(tmp_path, model):
    model_file = read_model(model)
    model_file.partial.graph.graph.initializer[0].external_data.add(key="location", value="private")
    model_file.write(tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="other files"):
        read_model(tmp_path / "m.onnx")


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj420p", "yuv420p10le", "yuv444p"])
def test_decoder_resize_matches_opencv(tmp_path, pix_fmt):
    clip = write_video(tmp_path / "a.mp4", [generate_texture(0, 1280, 720)], pix_fmt=pix_fmt)
    frame = next(read_file(clip))
    decoder_resized, opencv_resized = (
        PreprocessedFrame.from_frame(frame, ResizeConfig(224, 224), flag) for flag in (True, False)
    )
    assert decoder_resized.scaler and (decoder_resized.size, decoder_resized.area) == (
        opencv_resized.size,
        opencv_resized.area,
    )
    assert np.abs(decoder_resized.image.astype(int) - opencv_resized.image).mean() < 1.6
    assert np.array_equal(decoder_resized.rgb, opencv_resized.rgb)
