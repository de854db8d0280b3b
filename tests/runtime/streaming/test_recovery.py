"""Registration and relighting against known transforms, and their use in a stream."""

import cv2
import numpy as np
import pytest
from synthetic_frames import ANOMALY_BOX, add_anomaly, generate_frames, generate_texture

from ood_edge.calib import fit
from ood_edge.runtime import Detector
from ood_edge.runtime.settings import DEFAULT_SETTINGS
from ood_edge.runtime.streaming.recovery.registration import estimate_warp
from ood_edge.runtime.streaming.recovery.relighting import Relighting

REFERENCE = generate_texture(0, 224, 224)
FRAMES = list(generate_frames(30))


def shift_frame(rgb, x=16, y=-9):
    warp = np.array([[1.0, 0, x], [0, 1, y]])
    return cv2.warpAffine(rgb, warp, rgb.shape[1::-1], borderMode=cv2.BORDER_REFLECT)


def simulate_infrared(rgb):
    lamp = np.linspace(0.3, 0.8, rgb.shape[1])
    return np.dstack([(rgb @ [0.7, 0.3, 0] * lamp).astype(np.uint8)] * 3)


def push_frames(stream, frames):
    return [stream.push(rgb, index / 10) for index, rgb in enumerate(frames)]


@pytest.mark.parametrize(("angle", "shift"), [(0, (3, 0)), (0, (-30, 20)), (4, (8, -5))])
def test_warp_is_recovered_despite_an_object_and_other_light(angle, shift):
    warp = cv2.getRotationMatrix2D((112, 112), angle, 1)
    warp[:, 2] += shift
    moved = add_anomaly(cv2.warpAffine(REFERENCE, warp, (224, 224)), (60, 40, 60, 120))
    estimate = estimate_warp(REFERENCE, moved // 3)
    corners = np.array([[0, 224, 0, 224], [0, 0, 224, 224], [1, 1, 1, 1]])
    np.testing.assert_allclose(estimate @ corners, warp @ corners, atol=1)


def test_other_or_featureless_view_has_no_warp():
    for image in (generate_texture(1, 224, 224), np.zeros_like(REFERENCE)):
        assert estimate_warp(REFERENCE, image) is None
        assert estimate_warp(image, REFERENCE) is None


def test_relighting_removes_the_light_and_keeps_an_object_that_it_was_fitted_with():
    with_object = REFERENCE.copy()
    with_object[80:150, 60:100] = 10
    relighting = Relighting.fit(simulate_infrared(with_object), REFERENCE)
    assert np.array_equal(relighting.apply(simulate_infrared(REFERENCE), REFERENCE), REFERENCE)
    relit = relighting.apply(simulate_infrared(with_object), REFERENCE)
    assert relit[85:145, 65:95].mean() < 40
    assert np.array_equal(relit[:, 120:], REFERENCE[:, 120:])


@pytest.mark.parametrize("exact", [False, True])
def test_nudged_camera_is_reported_once_and_boxes_are_in_frame_pixels(detector, exact):
    anomalous = [add_anomaly(rgb) for rgb in FRAMES[:5]]
    frames = FRAMES[:5] + [shift_frame(rgb, 24, 0) for rgb in FRAMES + anomalous]
    results = push_frames(detector.stream(exact=exact), frames)
    change, anomaly = (e for result in results for e in result.events if e.end is None)
    assert (change.kind, change.head, change.start) == ("scene_changed", "registration", 0.5)
    assert (anomaly.kind, anomaly.head, anomaly.start) == ("ood", "appearance", 3.5)
    assert results[20].adaptation.shift == pytest.approx((24, 0), abs=1)
    assert results[20].status == "normal"
    x, _, width, _ = ANOMALY_BOX
    assert x + 24 - 12 <= results[-1].box.x <= x + 24 + width
    if exact:
        assert results[20].score == detector.score(frames[20]).score


def test_stream_that_begins_shifted_is_registered_by_the_model(detector):
    normal, anomalous = (shift_frame(rgb, 13, 0) for rgb in (FRAMES[0], add_anomaly(FRAMES[1])))
    assert detector.score(normal).status == "ood"
    first, second = push_frames(detector.stream(), [normal, anomalous])
    assert (first.status, second.status) == ("normal", "ood")
    assert first.adaptation.shift == pytest.approx((13, 0), abs=2)


def test_adaptation_ends_when_the_view_returns_or_is_reset(detector):
    stream = detector.stream()
    frames = [FRAMES[0], shift_frame(FRAMES[1]), FRAMES[2], FRAMES[3] // 4, FRAMES[4]]
    results = push_frames(stream, [*frames, shift_frame(FRAMES[5])])
    assert [result.adaptation is not None for result in results] == [False, True] * 3
    stream.reset_adaptation()
    assert stream.reference is None
    assert stream.push(shift_frame(FRAMES[6], 50, 30), 1).adaptation is None


def test_covered_lens_is_not_corrected(detector):
    rng = np.random.default_rng(0)
    covered = [rng.integers(10, 16, rgb.shape, np.uint8) for rgb in FRAMES]
    results = push_frames(detector.stream(), FRAMES[:3] + covered)
    assert {(result.status, result.adaptation) for result in results[3:]} == {("ood", None)}
    assert [event.head for result in results for event in result.events] == ["scene"]


def test_slow_leak_is_never_absorbed(detector):
    stream, target = detector.stream(), add_anomaly(FRAMES[0])
    for index, weight in enumerate(np.linspace(0, 1, 60)):
        result = stream.push(cv2.addWeighted(target, weight, FRAMES[0], 1 - weight, 0), 100 * index)
    assert result.status == "ood"
    assert result.score == pytest.approx(detector.score(target).score, rel=0.1)


def test_level_of_16_bit_frames_is_never_corrected(tmp_path, weights):
    frames = [rgb[..., 0].astype(np.uint16) * 257 for rgb in FRAMES]
    fit(frames, tmp_path / "m.onnx", weights=weights, scene="view")
    results = push_frames(Detector(tmp_path / "m.onnx").stream(), [frames[0], frames[1] // 4])
    assert (results[1].status, results[1].adaptation) == ("ood", None)


def test_correction_survives_a_model_update(tmp_path, model, detector):
    fit(add_anomaly(FRAMES[0]), tmp_path / "m.onnx", update=model)
    stream = detector.stream()
    push_frames(stream, [FRAMES[0], shift_frame(FRAMES[1], 40, 20)])
    stream.reconfigure(Detector(tmp_path / "m.onnx"), DEFAULT_SETTINGS)
    result = stream.push(shift_frame(FRAMES[2], 40, 20), 1)
    assert result.status == "normal" and result.model != detector.model_id
    assert result.adaptation.shift == pytest.approx((40, 20), abs=1)
