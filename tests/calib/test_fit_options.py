"""Scenes, lighting modes, regions, false-alarm targets and the contamination filter."""

import numpy as np
import pytest
from PIL import Image
from synthetic_frames import (
    ANOMALY_BOX,
    add_anomaly,
    generate_frames,
    generate_texture,
    write_image,
    write_video,
)

from ood_edge.calib import fit
from ood_edge.calib.data.similarity import is_moving
from ood_edge.calib.thresholds.false_alarms import parse_false_alarms
from ood_edge.export.heads.details import DETAILS
from ood_edge.export.heads.pooled import POOLED
from ood_edge.runtime import Detector, OodEdgeError
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.preprocessing.regions import Regions


@pytest.mark.slow
def test_day_and_night_form_two_lighting_modes(tmp_path, weights):
    day = write_video(tmp_path / "day.mp4", generate_frames(30))
    night = write_video(tmp_path / "night.mp4", (rgb // 4 for rgb in generate_frames(30)))
    assert len(fit([day, night], tmp_path / "both.onnx", weights=weights).card.lighting_modes) == 2
    fit(day, tmp_path / "day.onnx", weights=weights)
    two_mode_detector, day_detector = (
        Detector(tmp_path / "both.onnx"),
        Detector(tmp_path / "day.onnx"),
    )
    normal, anomalous = generate_frames(2, anomalous_indexes=[1])
    assert [two_mode_detector.score(rgb).status for rgb in (normal, normal // 4)] == [
        "normal",
        "normal",
    ]
    assert two_mode_detector.score(anomalous).score == pytest.approx(
        day_detector.score(anomalous).score, rel=0.2
    )
    assert two_mode_detector.score(add_anomaly(normal // 4)).box == pytest.approx(
        ANOMALY_BOX, abs=25
    )


def test_is_moving_detects_pan_but_not_moving_object():
    panorama = generate_texture(0, 400, 224)
    assert is_moving([panorama[:, n : n + 224].copy() for n in range(0, 8, 2)])
    frames_with_object = [
        add_anomaly(panorama[:, :224], (n, 40, 70, 140)) for n in range(0, 120, 30)
    ]
    assert not is_moving(frames_with_object)


def test_scene_option_overrides_inferred_scene(tmp_path, cli, clip, weights):
    cli("fit", clip, "--end", 4, "-o", tmp_path / "m", "--weights", weights, "--scene", "photos")
    output = cli("info", tmp_path / "m").out
    assert "photos: it was asked for" in output
    assert ("pooled" in output, "patches" in output) == (True, False)


@pytest.mark.slow
def test_head_selection_adds_head_that_detects_known_anomalies(tmp_path, weights):
    normal = [generate_texture(seed) for seed in range(80)]
    anomalous = [add_anomaly(generate_texture(seed), (28, 30, 20, 16)) for seed in range(100, 130)]
    card = fit(normal, tmp_path / "m", weights=weights, scene="photos", odd=anomalous[:10]).card
    assert "10 odd frames chose the heads" in card.scene.reason
    assert {DETAILS.name, POOLED.name} <= {head.feature for head in card.heads}
    detector = Detector(tmp_path / "m")
    assert np.mean([detector.score(rgb).status == "ood" for rgb in anomalous[10:]]) > 0.8


@pytest.mark.slow
def test_ignored_region_does_not_affect_score(tmp_path, weights):
    fit(generate_frames(30), tmp_path / "m.onnx", weights=weights, ignore=ANOMALY_BOX)
    detector, rgb = Detector(tmp_path / "m.onnx"), next(generate_frames(1))
    assert detector.score(add_anomaly(rgb)).score == detector.score(rgb).score < 1
    assert detector.score(rgb).heatmap[6, 11] < 0.05
    assert detector.score(add_anomaly(rgb, (20, 100, 70, 90))).status == "ood"


@pytest.mark.slow
def test_roi_is_cropped_and_boxes_use_source_coordinates(tmp_path, cli, clip, weights):
    model = tmp_path / "m.onnx"
    cli("fit", clip, "--end", 4, "-o", model, "--weights", weights, "--roi", "160,40,112,112")
    assert "160,40,112,112 of a 320x240 frame" in cli("info", model).out
    detector, rgb = Detector(model), next(generate_frames(1))
    assert detector.score(add_anomaly(rgb, (0, 0, 160, 240))).score == detector.score(rgb).score
    small_box = 209, 89, 14, 14
    assert detector.score(add_anomaly(rgb, small_box)).box == pytest.approx(small_box, abs=7)


@pytest.mark.parametrize("saved_as", ["white", "ones", "alpha", "half size", "text"])
def test_mask_is_equivalent_to_box(tmp_path, saved_as):
    mask = np.zeros((240, 320), np.uint8)
    mask[60:160, 200:280] = 255
    images = {
        "ones": mask // 255,
        "alpha": np.dstack([np.full_like(mask, 255)] * 3 + [mask]),
        "half size": mask[::2, ::2],
    }
    Image.fromarray(images.get(saved_as, mask)).save(tmp_path / "mask.png")
    region = " (200, 60; 80 100) " if saved_as == "text" else tmp_path / "mask.png"
    actual, expected = (
        Regions.parse(r, ()).apply_to((320, 240), ResizeConfig(224, 224))
        for r in (region, [200, 60, 80, 100])
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--roi 10,10,0,50", "is empty"),
        ("--roi 300,10,50,50", "not inside the 320x240"),
        ("--roi 10,10,50", "neither a box nor a file"),
        ("--roi black.png", "all black"),
        ("--ignore tall.png", "Draw the mask on a frame"),
        ("--roi 10,10,50,50 --ignore 0,0,100,100", "no region of at least 14 pixels"),
        ("--false-alarms 1/fortnight", "1/day"),
        ("--false-alarms 0", "out of range"),
    ],
)
def test_invalid_option_preserves_model(
    tmp_path, cli, clip, model, monkeypatch, options, expected_message
):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "black.png", np.zeros((240, 320, 3), np.uint8))
    write_image(tmp_path / "tall.png", generate_texture(0, 240, 320))
    (tmp_path / "m.onnx").write_bytes(model.read_bytes())
    cli("fit", clip, "-o", "m.onnx", *options.split()).assert_error(expected_message)
    assert (tmp_path / "m.onnx").read_bytes() == model.read_bytes()


@pytest.mark.parametrize(
    ("requested", "expected_rate"),
    [(0.05, 0.05), (1e-5, 1e-5), ("2 %", 0.02), ("36 per Hour", 0.007)],
)
def test_parse_false_alarms_accepts_each_format(requested, expected_rate):
    assert parse_false_alarms(requested).rate == pytest.approx(expected_rate)


@pytest.mark.slow
def test_unsupported_rate_is_extrapolated_with_warning(tmp_path, cli, clip, weights):
    scores = []
    for requested, expected_message in (
        ("0.2", None),
        ("0.01", "49 s of footage"),
        ("1/day", "5 days of footage"),
    ):
        options = "--end", 4, "--weights", weights, "--false-alarms", requested
        run = cli("fit", clip, "-o", tmp_path / "m", *options)
        assert expected_message in run.err if expected_message else "extrapolated" not in run.err
        scores.append(Detector(tmp_path / "m").score(generate_texture(0)).score)
    assert scores[0] > scores[1] > scores[2]


def test_event_rate_is_rejected_for_images(tmp_path, weights):
    with pytest.raises(OodEdgeError, match="Give --false-alarms a fraction"):
        fit(map(generate_texture, range(20)), tmp_path / "m", weights=weights, false_alarms="1/day")


@pytest.mark.slow
def test_anomaly_in_learning_window_is_excluded(tmp_path, cli, weights):
    clip = write_video(
        tmp_path / "a.mp4", generate_frames(90, anomalous_indexes=[*range(20, 38), *range(70, 80)])
    )
    run = cli("score", clip, "--learn", 5, "--weights", weights)
    assert "from 0:01.7 to 0:03.9 differ strongly" in run.err
    assert run.out.splitlines()[2].split()[2:4] == ["0:07.0", "0:07.9"]


@pytest.mark.slow
def test_recurring_object_in_learning_window_is_normal(tmp_path, cli, weights):
    clip = write_video(
        tmp_path / "a.mp4",
        generate_frames(120, anomalous_indexes=[n for n in range(120) if n % 25 < 5]),
    )
    run = cli("score", clip, "--learn", 8, "--weights", weights)
    assert ("differ strongly" in run.err, run.out) == (False, "No events.\n")


def test_aspect_ratio_mismatch_is_error_for_view(detector):
    result = detector.score(generate_texture(0, 240, 320))
    assert (result.status, "240x320" in result.error, "320x240" in result.error) == (
        "error",
        True,
        True,
    )


@pytest.mark.slow
def test_gray_belt_between_colored_parts_is_not_scene_change(tmp_path, cli, weights):
    def generate_belt_frames():
        for n, rgb in enumerate(generate_frames(200)):
            gray = np.dstack([rgb[..., 0]] * 3)
            yield add_anomaly(gray, (90, 60, 130, 110)) if n % 50 < 15 or n % 50 > 40 else gray

    run = cli(
        "score",
        write_video(tmp_path / "a.mp4", generate_belt_frames()),
        "--learn",
        12,
        "--weights",
        weights,
    )
    assert "scene_changed" not in run.out
