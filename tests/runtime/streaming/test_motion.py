"""Motion tracking against known velocities, and the motion head on a synthetic conveyor."""

import cv2
import numpy as np
import pytest
from synthetic_frames import generate_texture, write_video

from ood_edge.calib import fit
from ood_edge.runtime import Detector
from ood_edge.runtime.streaming.motion.tracking import MotionTracker

BACKGROUND = generate_texture(0, 224, 224)
BELT = np.tile(cv2.GaussianBlur(generate_texture(1, 56, 56), (3, 3), 0), (1, 4, 1))
BELT_ROWS = slice(84, 140)
SPEED = 20  # pixels per second


def render_belt(offset):
    rgb, shift = BACKGROUND.copy(), np.array([[1, 0, offset], [0, 1, 0.0]])
    rgb[BELT_ROWS] = cv2.warpAffine(BELT, shift, (224, 56), borderMode=cv2.BORDER_WRAP)
    return rgb


def generate_belt_frames(speeds_by_second, fps=10):
    return list(map(render_belt, np.cumsum(np.repeat(speeds_by_second, fps)) / fps))


@pytest.fixture(scope="module")
def belt_model(create_shared_file, weights):
    def write_model(path):
        clip = write_video(path.with_name("conveyor.mp4"), generate_belt_frames([SPEED] * 6))
        fit(clip, path, weights=weights)

    return create_shared_file("conveyor.onnx", write_model)


def list_opened_events(model, frames, fps=10, **keywords):
    stream = Detector(model).stream(**keywords)
    events = [e for n, rgb in enumerate(frames) for e in stream.push(rgb, n / fps).events]
    return [event for event in events if event.end is None]


@pytest.mark.parametrize("fps", [5, 10, 25, 60])
@pytest.mark.parametrize("speed", [-30, 8, 20])
def test_velocity_is_measured_by_time(fps, speed):
    tracker = MotionTracker()
    for index, rgb in enumerate(generate_belt_frames([speed], fps)):
        tracker.add_frame(rgb.view, index / fps)
    field = tracker.measure()
    on_belt = field.point_speeds[7:9]
    assert np.median(on_belt[on_belt > 0]) == pytest.approx(abs(speed), rel=0.05)
    assert field.speeds.sum(axis=(0, 1)).argmax() == (0 if speed > 0 else 4)
    assert not field.is_moving[:5].any()


def test_slow_camera_has_no_motion():
    tracker = MotionTracker()
    for index, rgb in enumerate(generate_belt_frames([SPEED] * 4, fps=2)):
        tracker.add_frame(rgb.view, index / 2)
        assert tracker.measure() is None


@pytest.mark.parametrize("fps", [10, 25])
def test_normal_conveyor_opens_no_event(belt_model, fps):
    frames = generate_belt_frames([SPEED, 1.05 * SPEED, 0.95 * SPEED], fps)
    assert list_opened_events(belt_model, frames, fps) == []


@pytest.mark.parametrize("speed", [0, -SPEED, 2 * SPEED])
def test_stopped_reversed_or_fast_conveyor_opens_motion_event(belt_model, speed):
    (event,) = list_opened_events(belt_model, generate_belt_frames([SPEED, speed, speed, speed]))
    assert (event.kind, event.head) == ("ood", "motion")
    assert 1 <= event.start <= 2.2
    assert event.box.y >= 56 and event.box.y + event.box.height <= 168


def test_exact_stream_has_stock_scores_and_motion_events(belt_model):
    detector, frames = Detector(belt_model), generate_belt_frames([SPEED, -SPEED, -SPEED])
    stream = detector.stream(exact=True)
    results = [stream.push(rgb, index / 10) for index, rgb in enumerate(frames)]
    assert [result.score for result in results] == [r.score for r in detector.score_batch(frames)]
    assert results[-1].score < 1 and results[-1].status == "ood"
    assert [event.head for event in stream.close()] == ["motion"]


def test_ignored_conveyor_opens_no_event(belt_model):
    frames = generate_belt_frames([SPEED, -SPEED, -SPEED, 0, 0, 0])
    assert list_opened_events(belt_model, frames, ignore=(0, 70, 224, 84)) == []


def test_update_teaches_one_direction_and_keeps_the_stop(tmp_path, belt_model):
    reversed_frames, model = generate_belt_frames([-SPEED] * 3), tmp_path / "m.onnx"
    fit(write_video(tmp_path / "reversed.mp4", reversed_frames), model, update=belt_model)
    assert list_opened_events(model, reversed_frames) == []
    assert len(list_opened_events(model, generate_belt_frames([SPEED, 0, 0, 0]))) == 1
    assert Detector(model).model_id != Detector(belt_model).model_id


def test_static_view_has_no_motion_head(detector):
    assert detector.card.motion is None


def test_gap_in_an_update_is_not_a_pause(tmp_path, belt_model):
    frames = generate_belt_frames([SPEED] * 2) + [render_belt(0)] * 4
    timestamps_ms = [100 * index + 3_600_000 * (index >= 20) for index in range(24)]
    clip = write_video(tmp_path / "gap.mkv", frames, timestamps_ms=timestamps_ms)
    fit(clip, tmp_path / "m.onnx", update=belt_model)
    assert len(list_opened_events(tmp_path / "m.onnx", generate_belt_frames([SPEED, 0, 0, 0]))) == 1
