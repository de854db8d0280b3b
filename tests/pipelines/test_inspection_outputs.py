"""Regions, masks, array inputs, reports and the evaluation of MVTec-style datasets."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import roc_auc_score
from synthetic_boards import generate_board
from synthetic_frames import add_anomaly, generate_frames, write_image

from ood_edge.calib.evaluation.localization import LocalizationEvaluation
from ood_edge.runtime import OodEdgeError

BOXES = (20, 140, 60, 60), (220, 30, 60, 75)


@pytest.fixture
def images(tmp_path):
    """A normal image, and two with the same stem that have one and two anomalies."""
    rgb = next(generate_frames(1))
    write_image(tmp_path / "images/good.png", rgb)
    write_image(tmp_path / "images/sub/bad.jpg", add_anomaly(rgb, (20, 140, 30, 30)))
    write_image(tmp_path / "images/sub/bad.png", add_anomaly(add_anomaly(rgb, BOXES[0]), BOXES[1]))
    return tmp_path / "images"


@pytest.mark.parametrize("options", [(), pytest.param(("--workers", 1), marks=pytest.mark.slow)])
def test_masks_match_the_regions_of_the_records(tmp_path, cli, coarse_model, images, options):
    masks = images / "masks"
    arguments = "score", images, "-m", coarse_model, "--format", "jsonl", "--masks", masks, *options
    cli(*arguments)
    records = cli(*arguments).records  # replaces the masks, and does not score them
    assert [len(record["regions"]) for record in records] == [0, 1, 2]
    names = "good_mask.png", "sub/bad.jpg_mask.png", "sub/bad.png_mask.png"
    for record, name in zip(records, names, strict=True):
        mask = cv2.imread(str(masks / name), cv2.IMREAD_UNCHANGED)
        assert mask.shape == (240, 320)
        statistics = cv2.connectedComponentsWithStats(mask)[2][1:].tolist()
        assert sorted([*r["box"], r["area"]] for r in record["regions"]) == sorted(statistics)
    regions = records[2]["regions"]
    assert regions[0]["score"] >= regions[1]["score"] > 1
    np.testing.assert_allclose(sorted(region["box"] for region in regions), BOXES, atol=25)


def test_masks_do_not_replace_ground_truth(tmp_path, cli, model, images):
    path = write_image(tmp_path / "truth/good_mask.png", next(generate_frames(1)))
    content = path.read_bytes()
    cli("score", images, "-m", model, "--masks", path.parent).assert_error("--overwrite")
    assert path.read_bytes() == content


def test_video_masks_are_written_for_anomalous_frames(tmp_path, cli, clip, model):
    cli("score", clip, "-m", model, "--start", 4.8, "--end", 5.2, "--masks", tmp_path / "masks")
    names = sorted(path.name for path in (tmp_path / "masks").iterdir())
    assert names == ["clip-frame000050_mask.png", "clip-frame000051_mask.png"]


def test_report_lists_the_worst_image_first(tmp_path, cli, model, images):
    cli("score", images, "-m", model, "--report", tmp_path / "r.html")
    scores = list(map(float, re.findall(r"· score ([\d.]+)", (tmp_path / "r.html").read_text())))
    assert len(scores) == 2
    assert scores[0] > scores[1]


def test_arrays_score_like_their_rgb_equivalents(detector, images):
    rgb = add_anomaly(next(generate_frames(1)))
    gray = rgb[..., 1]
    arrays = [gray, gray[..., None], gray * np.uint16(257), rgb * np.uint16(257)]
    expected = [detector.score(x) for x in [np.dstack([gray] * 3)] * 3 + [rgb]]
    assert detector.score_batch(arrays) == expected
    assert detector.score_batch(np.stack([gray, gray // 2]))[0] == expected[0]
    with pytest.raises(OodEdgeError, match="sequence of images"):
        detector.score_batch(rgb)
    with pytest.raises(OodEdgeError, match="12-bit"):
        detector.score(gray.astype(np.uint16) * 16)
    paths = [images / "good.png", str(images / "sub")]
    assert list(detector.scan(paths)) == list(detector.scan(*paths))


def test_pixel_metrics_match_their_definitions():
    rng, evaluation = np.random.default_rng(0), LocalizationEvaluation()
    truth = np.zeros((3, 30, 30), bool)
    truth[0, 2:4, 2:4] = truth[0, 10:25, 10:25] = truth[1, 5:9, 5:20] = True
    scores = rng.lognormal(truth * np.linspace(0, 1, 30), 0.3).astype(np.float32)
    for pair in zip(scores, truth, strict=True):
        evaluation.add_image(*pair)
    expected_auroc = roc_auc_score(truth.ravel(), scores.ravel())
    assert evaluation.compute_auroc() == pytest.approx(expected_auroc, abs=1e-3)
    labels, count = ndimage.label(truth, np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0))))
    thresholds = np.quantile(scores[~truth], 1 - np.linspace(0, 0.3, 500))
    overlaps = [np.mean(scores[labels == n + 1, None] > thresholds) for n in range(count)]
    assert evaluation.compute_aupro() == pytest.approx(np.mean(overlaps), abs=3e-3)


@pytest.fixture
def category(tmp_path):
    """Its `faint` defect is invisible, and one of its good test images is defective."""
    directory, box = tmp_path / "root/<b>boards", (120, 120, 50, 50)
    for seed in range(4):
        write_image(directory / f"train/good/{seed}.png", generate_board(seed))
    write_image(directory / "test/good/0.png", generate_board(0))
    write_image(directory / "test/good/1.png", add_anomaly(generate_board(1), (9, 9, 30, 30)))
    write_image(directory / "test/faint/0.png", generate_board(2))
    write_image(directory / "test/stain/0.png", add_anomaly(generate_board(3), box))
    mask = cv2.rectangle(np.zeros((300, 300, 3), np.uint8), box, (255,) * 3, -1)
    write_image(directory / "ground_truth/stain/0_mask.png", mask)
    return directory


@pytest.mark.slow
def test_eval_fits_and_tests_each_category(tmp_path, cli, weights, category):
    shutil.copytree(category, category.with_name("copy"), ignore=lambda *_: ["ground_truth"])
    options = "--weights", weights, "--report", tmp_path / "r.html", "-o", tmp_path / "m.json"
    run = cli("eval", category.parent, *options)
    assert (run.status, "no mask in ground_truth (1)" in run.err) == (0, True)
    metrics = json.loads((tmp_path / "m.json").read_text())
    boards, copy = metrics["categories"]
    assert (boards["detection_rate"], boards["false_alarm_rate"]) == (0.5, 0.5)
    assert {name: d["detected"] for name, d in boards["defects"].items()} == {
        "faint": 0,
        "stain": 1,
    }
    assert metrics["mean"]["pixel_auroc"] == boards["pixel_auroc"] > 0.95
    assert (copy["aupro"], metrics["mean"]["odd_frames"]) == (None, 4)
    misses, false_alarms = (tmp_path / "r.html").read_text().split("False alarms: 2")
    assert ("test/faint/0.png" in misses, "test/good/1.png" in false_alarms) == (True, True)
    assert (misses.count("<img"), "<b>boards" in misses) == (4, False)


def test_eval_tests_a_given_model_and_rejects_incomplete_layouts(tmp_path, cli, model, category):
    shutil.rmtree(category / "train")
    assert re.search(r"\n  stain +100.0% \(1 of 1\)", cli("eval", category, "-m", model).out)
    cli("eval", category).assert_error("train/good")
    cli("eval", category / "test").assert_error("--normal")
    (category / "test/good").rename(category / "test/ok")
    cli("eval", category).assert_error("named good")
