"""Events, scene changes and model updates with the real backbone."""

import shutil
from itertools import islice

import cv2
import numpy as np
import pytest
from synthetic_boards import DEFECTS, generate_board
from synthetic_frames import add_anomaly, generate_texture, write_video

from ood_edge.calib import fit
from ood_edge.pipelines import demo_clip
from ood_edge.runtime import Detector, OodEdgeError

BELT_FRAMES = list(islice(demo_clip.generate_frames(), 130))
HELD_OUT_FRAMES = BELT_FRAMES[60:]
BALL_FRAMES = list(islice(demo_clip.generate_frames(), 150, 160))
BOX = 60, 260, 70, 80


def simulate_night(rgb):
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) * 0.3
    noise = np.random.default_rng(int(gray.sum())).normal(0, 4, gray.shape)
    return np.dstack([np.clip(gray + noise, 0, 255).astype(np.uint8)] * 3)


def simulate_infrared(rgb):
    return np.dstack([cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)] * 3)


def simulate_camera_nudge(rgb):
    warp = cv2.getRotationMatrix2D((0, 0), -2, 1.03)
    return cv2.warpAffine(rgb, warp, rgb.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def simulate_camera_turn(rgb):
    return cv2.warpAffine(rgb, cv2.getRotationMatrix2D((320, 180), -40, 1.5), rgb.shape[1::-1])


def simulate_occlusion(rgb):
    return cv2.blur(rgb, (201, 201))


@pytest.fixture(scope="module")
def belt_model(create_shared_file):
    return create_shared_file("belt.onnx", lambda path: fit(BELT_FRAMES[:60], path))


def collect_events(model, frames):
    stream = Detector(model).stream()
    events = [e for n, rgb in enumerate(frames) for e in stream.push(rgb, n / 10).events]
    return [(e.kind, e.start, e.end) for e in [*events, *stream.close()] if e.end is not None]


def compute_median_score(model, frames):
    detector = Detector(model)
    return np.median([detector.score(rgb).score for rgb in frames])


@pytest.mark.slow
def test_exposure_and_color_drift_raises_no_event(belt_model):
    gains = np.exp(0.3 * np.sin(np.linspace(0, 6, 70)))[:, None] * np.linspace(
        1, [1.05, 1, 0.95], 70
    )
    drifting = [
        np.clip(f * g, 0, 255).astype(np.uint8) for f, g in zip(HELD_OUT_FRAMES, gains, strict=True)
    ]
    assert collect_events(belt_model, drifting) == []


@pytest.mark.slow
@pytest.mark.parametrize("transform", [simulate_camera_turn, simulate_occlusion])
def test_unrecognizable_view_is_one_event(belt_model, transform):
    frames = (
        HELD_OUT_FRAMES[:10] + list(map(transform, HELD_OUT_FRAMES[10:45])) + HELD_OUT_FRAMES[45:]
    )
    assert collect_events(belt_model, frames) == [("scene_changed", 1.0, 4.4)]


@pytest.mark.slow
@pytest.mark.parametrize("transform", [simulate_night, simulate_infrared, simulate_camera_nudge])
def test_screening_continues_after_a_change_of_light_or_a_nudge(belt_model, transform):
    frames = HELD_OUT_FRAMES[:10] + list(map(transform, HELD_OUT_FRAMES[10:40] + BALL_FRAMES))
    (kind, start_s, end_s), anomaly = collect_events(belt_model, frames)
    assert kind == "scene_changed" and 1 <= start_s == end_s < 1.5
    assert anomaly == ("ood", 4.0, 4.9)


@pytest.mark.slow
def test_intruder_who_switches_the_light_is_never_learned(belt_model):
    stream = Detector(belt_model).stream()
    frames = [simulate_infrared(add_anomaly(rgb, BOX)) for rgb in HELD_OUT_FRAMES[5:25]]
    results = [stream.push(rgb, 2 * n) for n, rgb in enumerate(HELD_OUT_FRAMES[:5] + frames)]
    assert [result.status for result in results] == ["normal"] * 5 + ["ood"] * 20
    assert results[-1].adaptation.is_provisional
    assert results[-1].box.x < 130 and results[-1].box.y > 200


@pytest.mark.slow
def test_small_removed_object_is_flagged_at_its_position(tmp_path):
    def add_washers(rgb, xs):
        rgb = rgb.copy()
        for x in xs:  # each covers 0.5% of the frame
            cv2.circle(rgb, (x, 300), 14, (40, 40, 90), 10, cv2.LINE_AA)
        return rgb

    fit([add_washers(rgb, (100, 300, 500)) for rgb in BELT_FRAMES[:60]], tmp_path / "m.onnx")
    detector = Detector(tmp_path / "m.onnx")
    for rgb in HELD_OUT_FRAMES[::20]:
        assert detector.score(add_washers(rgb, (100, 300, 500))).status == "normal"
        x, y, width, height = detector.score(add_washers(rgb, (100, 500))).box
        assert x < 300 < x + width < 400 and y < 300 < y + height


@pytest.mark.slow
def test_reported_sensitivity_holds_for_other_frames(belt_model, cli):
    detector = Detector(belt_model)
    smallest_objects = detector.card.lighting_modes[0].smallest_objects
    assert len(smallest_objects) == 4 and max(smallest_objects.values()) <= 0.02
    side = round((2 * smallest_objects["bottom left"] * 640 * 360) ** 0.5)
    assert detector.score(add_anomaly(HELD_OUT_FRAMES[0], (90, 270, side, side))).status == "ood"
    assert "smallest object flagged, by area: top left" in cli("info", belt_model).out


@pytest.mark.slow
def test_update_of_a_changed_view_does_not_learn_what_passes(tmp_path, belt_model):
    frames = [cv2.flip(rgb, 0) for rgb in HELD_OUT_FRAMES[:20] + BALL_FRAMES[:6]]
    fit(frames, tmp_path / "m.onnx", update=belt_model, same_camera=True)
    before, after = Detector(belt_model), Detector(tmp_path / "m.onnx")
    floor = np.s_[:5]  # the rows of the flipped floor
    assert before.score(frames[5]).heatmap[floor].max() > 1.3
    assert after.score(frames[5]).heatmap[floor].max() < 1
    assert after.score(frames[-1]).heatmap[floor].max() > 1.5


@pytest.mark.slow
def test_update_that_would_blind_a_lighting_mode_is_refused(tmp_path, belt_model):
    rng = np.random.default_rng(0)
    frames = [
        simulate_night(add_anomaly(rgb, (*rng.integers(0, 160, 2), 200, 200)) if n < 5 else rgb)
        for n, rgb in enumerate(BELT_FRAMES[:40])
    ]
    with pytest.raises(OodEdgeError, match="of the model's sensitivity"):
        fit(frames, tmp_path / "m.onnx", update=belt_model)
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.slow
def test_summary_reports_unscreened_duration(tmp_path, cli, belt_model):
    clip = write_video(
        tmp_path / "a.mp4",
        HELD_OUT_FRAMES[:5] + list(map(simulate_occlusion, HELD_OUT_FRAMES[5:36])),
    )
    run = cli("score", clip, "-m", belt_model)
    assert "scene_changed" in run.out
    assert "not screening for 3 s" in run.err
    assert "fit --update" in run.err


@pytest.mark.slow
def test_update_adds_night_mode_without_reducing_sensitivity(tmp_path, belt_model):
    card = fit(map(simulate_night, BELT_FRAMES[:40]), tmp_path / "m.onnx", update=belt_model).card
    assert len(card.lighting_modes) == 2
    anomalous = [add_anomaly(rgb, BOX) for rgb in HELD_OUT_FRAMES[:5]]
    assert compute_median_score(tmp_path / "m.onnx", anomalous) > 0.97 * compute_median_score(
        belt_model, anomalous
    )
    frames = (
        HELD_OUT_FRAMES[:10]
        + list(map(simulate_night, HELD_OUT_FRAMES[10:40] + BALL_FRAMES))
        + HELD_OUT_FRAMES[50:]
    )
    assert collect_events(tmp_path / "m.onnx", frames) == [("ood", 4.0, 4.9)]


@pytest.mark.slow
def test_update_suppresses_false_alarm_and_keeps_true_positive(tmp_path, cli, belt_model):
    model = shutil.copy(belt_model, tmp_path / "m.onnx")
    false_alarms = [add_anomaly(rgb, BOX) for rgb in HELD_OUT_FRAMES]
    assert compute_median_score(model, false_alarms[-5:]) > 1
    clip = write_video(tmp_path / "alarm.mp4", HELD_OUT_FRAMES[:10] + false_alarms[10:20])
    assert cli("fit", clip, "--update", model).status == 0
    assert compute_median_score(model, false_alarms[-5:]) < 1
    assert compute_median_score(model, BALL_FRAMES) > 1.4
    elsewhere = [add_anomaly(rgb, (500, *BOX[1:])) for rgb in HELD_OUT_FRAMES[:3]]
    expected_score = compute_median_score(belt_model, elsewhere)
    assert compute_median_score(model, elsewhere) > max(0.97 * expected_score, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options", "expected_message"),
    [
        ((640, 360), [], "another camera"),
        ((360, 640), [], "360x640, but the model is of a 640x360"),
        ((640, 360), ["--roi", "0,0,99,99"], "fit again"),
    ],
)
def test_rejected_update_preserves_model(
    tmp_path, cli, belt_model, size, options, expected_message
):
    model = shutil.copy(belt_model, tmp_path / "m.onnx")
    clip = write_video(tmp_path / "other.mp4", [generate_texture(0, *size)] * 20)
    cli("fit", clip, "--update", model, *options).assert_error(expected_message)
    assert model.read_bytes() == belt_model.read_bytes()


@pytest.mark.slow
def test_parts_scene_is_inferred_and_detects_each_defect_type(tmp_path, cli):
    fit(map(generate_board, range(60)), tmp_path / "m.onnx")
    assert "parts: the images show one kind of thing" in cli("info", tmp_path / "m.onnx").out
    detector = Detector(tmp_path / "m.onnx")
    normal = [detector.score(generate_board(seed)).score for seed in range(100, 120)]
    for defect in DEFECTS:
        anomalous = [detector.score(generate_board(seed, defect)).score for seed in range(200, 212)]
        assert np.mean(np.greater.outer(anomalous, normal)) > 0.85, defect
