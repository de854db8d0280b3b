import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from synthetic_frames import ANOMALY_BOX, generate_frames, generate_texture

from ood_edge.runtime import Detector, OodEdgeError
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.preprocessing.resize import apply_resize


def test_box_locates_anomaly(coarse_model):
    detector = Detector(coarse_model)
    normal, anomalous = map(detector.score, generate_frames(2, anomalous_indexes=[1]))
    assert (normal.status, normal.box, anomalous.status) == ("normal", None, "ood")
    assert anomalous.box == pytest.approx(ANOMALY_BOX, abs=25)


def test_concurrent_scores_match_serial_scores(detector):
    frames = [generate_texture(seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detector.score, frames)) == [detector.score(rgb) for rgb in frames]


def test_strided_read_only_array_is_accepted(detector):
    rgb = generate_texture(0)
    strided = np.asfortranarray(rgb[::-1, :, ::-1])[::-1, :, ::-1]
    strided.flags.writeable = False
    assert detector.score(strided) == detector.score(rgb)


@pytest.mark.parametrize(
    "array",
    [None, "a.png", np.zeros((9, 9, 3))]
    + [np.zeros(shape, np.uint8) for shape in [(9,), (9, 9, 4), (3, 9, 9), (0, 9, 3)]],
)
def test_invalid_array_error_names_expected_format(detector, array):
    with pytest.raises(OodEdgeError, match=r"uint8 RGB array of shape \(height, width, 3\)"):
        detector.score(array)


def test_nan_score_has_error_status(model, monkeypatch):
    detector = Detector(model)
    monkeypatch.setattr(OnnxRuntimeBackend, "run", lambda *_: {"score": np.array([np.nan])})
    result = detector.score(generate_texture(0))
    assert (result.status, result.score) == ("error", None)


def test_stream_opens_and_closes_event(detector):
    stream = detector.stream("door")
    results = [
        stream.push(rgb, index / 10)
        for index, rgb in enumerate(generate_frames(50, anomalous_indexes=range(10, 20)))
    ]
    opened, closed = (event for result in results for event in result.events)
    assert results[11].events == (opened,)  # after 0.2 s
    assert (opened.id, opened.source, opened.start, opened.end) == (1, "door", 1.0, None)
    assert (closed.id, closed.start, closed.end) == (1, 1.0, 1.9)
    assert closed.peak_score == max(result.score for result in results)
    assert stream.close() == ()
    with pytest.raises(OodEdgeError, match="go back"):
        stream.push(generate_texture(0), 1.0)


def test_end_of_source_closes_open_event(detector, clip):
    results = list(detector.scan(clip, start="4.5s", end=6))
    assert [result.frame for result in results] == list(range(45, 60))
    assert [(event.start, event.end) for event in results[-1].events] == [(5.0, 5.9)]


def test_closing_scan_early_stops_decoder_thread(detector, clip):
    initial_thread_count = threading.active_count()
    for _ in detector.scan(clip):
        break
    assert threading.active_count() == initial_thread_count


@pytest.mark.parametrize("size", [(1920, 1080), (3841, 2161), (640, 100), (32, 32)])
def test_resize_preserves_image_content(size):
    expected = cv2.GaussianBlur(generate_texture(0, 224, 224), (0, 0), 6)
    resized = apply_resize(cv2.resize(expected, size), ResizeConfig(224, 224))
    assert np.abs(resized.astype(int) - expected).mean() < 1.5


def test_downscaling_does_not_alias():
    stripes = np.zeros((1080, 1920, 3), np.uint8)
    stripes[:, ::2] = 200
    assert np.abs(apply_resize(stripes, ResizeConfig(224, 224)).astype(int) - 100).max() <= 1
