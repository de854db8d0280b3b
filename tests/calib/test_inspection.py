"""Fitting on images of parts: few images, duplicates, scenes, recall, tiling and updates."""

import cv2
import numpy as np
import pytest
from synthetic_boards import generate_board
from synthetic_frames import add_anomaly, generate_texture, write_image
from tensorrt_checks import assert_engine_builds

from ood_edge.calib import fit
from ood_edge.runtime import Detector, OodEdgeError
from ood_edge.runtime.model.file import read_model

pytestmark = pytest.mark.slow
DEFECT_BOX = 120, 120, 50, 50


def fit_boards(path, weights, images, **keywords):
    """Fit at a small input size, given as a NumPy integer."""
    return fit(images, path, weights=weights, size=np.int64(112), **keywords)


@pytest.mark.parametrize(("count", "copy_count"), [(1, 1), (1, 12), (4, 1), (4, 5)])
def test_few_distinct_images_give_an_unmeasured_rate(tmp_path, weights, count, copy_count):
    images = [generate_board(seed) for seed in range(count) for _ in range(copy_count)]
    card = fit_boards(tmp_path / "m", weights, images).card
    assert (card.frames, card.scene.name in ("parts", "surfaces")) == (len(images), True)
    assert "unmeasured" in card.threshold.warning
    detector, board = Detector(tmp_path / "m"), generate_board(50)
    assert detector.score(board).score < 1 < detector.score(add_anomaly(board, DEFECT_BOX)).score


def test_duplicates_change_neither_the_stated_rate_nor_the_scores(tmp_path, weights):
    boards, medians = [generate_board(seed) for seed in range(15)], []
    for images in (boards, boards * 3):
        threshold = fit_boards(tmp_path / "m", weights, images, scene="parts").card.threshold
        assert (threshold.false_alarms, threshold.is_extrapolated) == (1 / 16, False)
        results = Detector(tmp_path / "m").score_batch(map(generate_board, range(50, 70)))
        medians.append(np.median([result.score for result in results]))
    assert medians[1] == pytest.approx(medians[0], rel=0.1)


def test_one_mislabeled_image_does_not_hide_defects(tmp_path, weights):
    images = [generate_board(seed) for seed in range(30)]
    images[7] = add_anomaly(images[7], (40, 40, 200, 200))
    report = fit_boards(tmp_path / "m", weights, images, scene="parts")
    assert report.unusual[0].source == "array 7"
    defective = generate_board(50)
    defective[120:170, 120:170] = 255, 0, 0
    assert Detector(tmp_path / "m").score(defective).status == "ood"


def test_aligned_parts_are_not_a_view(tmp_path, weights):
    rng, board = np.random.default_rng(0), generate_board(0)
    shifts = (np.hstack([np.eye(2), rng.uniform(-1, 1, (2, 1))]) for _ in range(24))
    images = [cv2.warpAffine(board, m, (300, 300), borderMode=cv2.BORDER_REFLECT) for m in shifts]
    card = fit_boards(tmp_path / "m", weights, images).card
    assert card.scene.name in ("parts", "surfaces")


def test_recompressed_copies_are_not_a_sequence(tmp_path, weights):
    images = [
        cv2.imdecode(cv2.imencode(".jpg", board, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1)
        for board in map(generate_board, range(12))
        for quality in (95, 30, 10)
    ]
    threshold = fit_boards(tmp_path / "m", weights, images, scene="parts").card.threshold
    assert (threshold.held_out, threshold.false_alarms) == ("images", 1 / 13)


def test_noisy_frames_of_a_static_scene_are_a_view(tmp_path, weights):
    rng, background = np.random.default_rng(0), generate_board(0) * 0.3 + 20
    images = [rng.normal(background, 6).clip(0, 255).astype(np.uint8) for _ in range(24)]
    assert fit_boards(tmp_path / "m", weights, images).card.scene.name == "view"


def test_time_lapse_is_a_fixed_view_without_a_duration(tmp_path, cli, weights):
    background, shadows = generate_texture(0), generate_texture(1) / 120
    images = [
        np.clip(background * np.roll(shadows, hour // 2, axis=1), 0, 255).astype(np.uint8)
        for hour in range(40)
    ]
    fit_boards(tmp_path / "m", weights, images)
    assert "40 images of a fixed view; median" in cli("info", tmp_path / "m").out


def test_recall_is_reported_and_can_set_the_threshold(tmp_path, cli, weights):
    defective = []
    for seed in range(60):
        write_image(tmp_path / "good" / f"{seed}.png", generate_board(seed))
    for seed in range(20):  # from invisible to obvious
        board = generate_board(100 + seed)
        defective.append(
            cv2.addWeighted(add_anomaly(board, DEFECT_BOX), seed / 30, board, 1 - seed / 30, 0)
        )
        write_image(tmp_path / "bad" / f"{seed}.png", defective[-1])
    path, thresholds = tmp_path / "m", []
    arguments = "fit", tmp_path / "good", "-o", path, "--odd", tmp_path / "bad", "--size", 112
    for options in ((), ("--recall", "60%")):
        run = cli(*arguments, "--weights", weights, "--scene", "parts", *options)
        detector = Detector(path)
        flagged_count = sum(result.status == "ood" for result in detector.score_batch(defective))
        assert f"({flagged_count} of 20 known anomalies)" in run.err
        thresholds.append(detector.card.threshold)
    assert thresholds[0].recall < 0.6 <= thresholds[1].recall
    assert thresholds[0].false_alarms < thresholds[1].false_alarms


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"recall": 0.9}, "with --odd"),
        ({"recall": 90, "odd": [generate_board(0)]}, "not a fraction"),
        ({"recall": 0.9, "false_alarms": 0.1}, "Omit one"),
        ({"recall": 1, "odd": [generate_board(0)]}, "would flag over 50%"),
    ],
)
def test_invalid_recall_is_rejected(tmp_path, weights, keywords, expected_message):
    with pytest.raises(OodEdgeError, match=expected_message):
        fit_boards(tmp_path / "m", weights, map(generate_board, range(4)), **keywords)


def test_long_monochrome_parts_are_tiled_masked_and_build_on_tensorrt(tmp_path, builder, weights):
    images = [generate_texture(seed, 900, 120)[..., 0].astype(np.uint16) * 16 for seed in range(4)]
    options = dict(weights=weights, target="tensorrt", ignore="0,0,100,120")
    defective = images[3].copy()
    defective[40:70, 700:730] = np.indices((30, 30)).sum(axis=0) // 4 % 2 * 4095
    resize = fit(images[:3], tmp_path / "m", odd=[defective], **options).card.resize
    assert resize.width / resize.height == pytest.approx(900 / 120, rel=0.1)
    result = Detector(tmp_path / "m", device="cpu").score(defective)
    assert result.box == pytest.approx((700, 40, 30, 30), abs=20)
    assert result.heatmap[:, :6].max() < 0.05
    fit([defective], tmp_path / "m", update=tmp_path / "m")
    assert Detector(tmp_path / "m", device="cpu").score(defective).status == "normal"
    assert_engine_builds(builder, read_model(tmp_path / "m").onnx, "fp16")


def test_update_accepts_a_mark_but_not_a_larger_one(tmp_path):
    def generate_pitted_surface(seed, diameter):
        return cv2.circle(
            generate_texture(seed, 300, 300), (140, 160), diameter // 2, (30,) * 3, -1
        )

    path = tmp_path / "m"
    fit([generate_texture(seed, 300, 300) for seed in range(20)], path)
    shown, larger = generate_pitted_surface(50, 20), generate_pitted_surface(50, 40)
    before = Detector(path).score_batch([shown, larger, generate_texture(51, 300, 300)])
    fit([shown], path, update=path)
    after = Detector(path).score_batch([shown, larger, generate_texture(51, 300, 300)])
    assert [result.status for result in before] == ["ood", "ood", "normal"]
    assert [result.status for result in after] == ["normal", "ood", "normal"]
