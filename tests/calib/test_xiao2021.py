"""`--recipe xiao2021`, against the paper's formulas computed directly."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf
from synthetic_frames import add_anomaly, generate_frames, generate_texture, write_image

from ood_edge.calib import fit
from ood_edge.calib.backbone import create_resize_config
from ood_edge.calib.options import FitOptions
from ood_edge.calib.recipes.tied_gaussians import TiedGaussians
from ood_edge.calib.thresholds.calibration import estimate_threshold
from ood_edge.runtime import Detector
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.model.file import read_model
from ood_edge.runtime.preprocessing.resize import apply_resize


def apply_reference_resize(rgb):
    return np.array(Image.fromarray(rgb).resize((256, 256), Image.BICUBIC))[16:240, 16:240]


def compute_reference_distances(rows, labels, test_rows):
    means = {label: rows[labels == label].mean(axis=0) for label in set(labels)}
    residuals = rows - [means[label] for label in labels]
    inverse = np.linalg.inv(residuals.T @ residuals / len(rows))
    return cdist(test_rows, list(means.values()), "mahalanobis", VI=inverse).min(axis=1)


def generate_clusters(row_count, dimension_count, seed=0):
    rng = np.random.default_rng(seed)
    mixing, centers = (
        rng.normal(size=(dimension_count, dimension_count)),
        rng.normal(0, 30, (3, dimension_count)),
    )
    labels = np.arange(row_count) % 3
    return centers[labels] + rng.normal(size=(row_count, dimension_count)) @ mixing, labels


@pytest.mark.parametrize("size", [(32, 32), (320, 240), (1283, 721)])
def test_resize_is_bicubic_to_256_with_center_crop(size):
    rgb = np.random.default_rng(0).integers(90, 160, (size[1], size[0], 3), np.uint8)
    resize = create_resize_config(FitOptions.from_keywords({"recipe": "xiao2021"}))
    assert np.abs(apply_resize(rgb, resize).astype(int) - apply_reference_resize(rgb)).max() <= 1
    resized_uint16 = apply_resize(rgb.astype(np.uint16) * 257, resize)
    assert np.abs(resized_uint16 / 257 - apply_reference_resize(rgb)).max() < 1.5


def test_covariance_is_not_shrunk_with_sufficient_rows():
    rows, labels = generate_clusters(60, 8)
    gaussians, test_rows = TiedGaussians.fit(rows, 3), generate_clusters(9, 8, seed=1)[0]
    assert gaussians.card.shrinkage == 0
    assert gaussians.compute_distances(test_rows) == pytest.approx(
        compute_reference_distances(rows, labels, test_rows), rel=1e-3
    )


def test_ledoit_wolf_shrinkage_applies_with_too_few_rows():
    rows = generate_clusters(20, 30)[0]
    covariance, shrinkage = ledoit_wolf(rows)
    expected = cdist(rows + 1, [rows.mean(axis=0)], "mahalanobis", VI=np.linalg.inv(covariance))
    distances = TiedGaussians.fit(rows, 1).compute_distances(rows + 1)
    assert distances == pytest.approx(expected[:, 0] * (1 - shrinkage) ** 0.5, rel=1e-4)


def test_leave_one_out_distances_match_refitting():
    rows = np.vstack(
        [generate_clusters(30, 8)[0], np.full(8, 400)]
    )  # the last is a cluster by itself
    gaussians = TiedGaussians.fit(rows, 4)
    assert sorted(np.bincount(gaussians.labels)) == [1, 10, 10, 10]
    expected = [
        compute_reference_distances(
            np.delete(rows, n, 0), np.delete(gaussians.labels, n), rows[[n]]
        )[0]
        for n in range(len(rows))
    ]
    assert gaussians.compute_leave_one_out_distances() == pytest.approx(expected, rel=2e-3)


def test_false_alarm_rate_holds_with_few_rows_per_dimension():
    """One dataset's false alarm rate has a high variance, so this averages over 40 seeds."""
    rates = []
    for seed in range(40):
        rows = generate_clusters(385, 64, seed)[0]
        gaussians = TiedGaussians.fit(rows[:85], 3)
        assert gaussians.card.shrinkage == 0
        threshold = estimate_threshold(gaussians.compute_leave_one_out_distances(), 0.2)
        rates.append(np.mean(gaussians.compute_distances(rows[85:]) > threshold))
    assert np.mean(rates) == pytest.approx(0.2, abs=0.05)


@pytest.mark.slow
def test_model_matches_published_detector(tmp_path):
    torch = pytest.importorskip("torch")
    from ood_edge.export.backbones.record import Input

    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(3, 6, 16, 16), nn.ReLU(), nn.Conv2d(6, 6, 3, 2), nn.Tanh())
    images = [generate_texture(seed) // (1 + seed % 2 * 2) for seed in range(48)]  # bright and dark
    input_spec = Input((0.4, 0.4, 0.4), (0.1, 0.1, 0.1))
    keywords = dict(recipe="xiao2021", clusters=2, backbone=module, module_input=input_spec)
    card = fit(images[:40], tmp_path / "m.onnx", **keywords).card
    assert (card.precision, card.recipe, card.format_version) == ("fp32", "xiao2021", 5)

    crops = np.array([apply_reference_resize(rgb) for rgb in images])
    with torch.no_grad():
        maps = module((torch.tensor(crops).permute(0, 3, 1, 2) / 255 - 0.4) / 0.1)
    rows = maps.mean(dim=(2, 3)).double().numpy()
    backend = OnnxRuntimeBackend(read_model(tmp_path / "m.onnx").onnx)
    assert backend.run({"image": crops[:1]})["features"] == pytest.approx(rows[:1], abs=1e-4)
    detector = Detector(tmp_path / "m.onnx")
    scores = np.array([detector.score(rgb).score for rgb in images[40:]])
    ratios = scores / compute_reference_distances(rows[:40], np.arange(40) % 2, rows[40:])
    assert ratios == pytest.approx(ratios.mean(), rel=0.01)


@pytest.mark.slow
def test_recipe_defaults_to_simclrv2_and_reports_shrinkage(tmp_path, cli, request):
    pytest.importorskip("torch")
    for seed in range(20):
        write_image(tmp_path / "in" / f"{seed}.png", generate_texture(seed, 32, 32))
    weights = request.getfixturevalue("simclr_weights")
    options = "--recipe", "xiao2021", "--weights", weights, "--size", 56
    run = cli("fit", tmp_path / "in", "-o", tmp_path / "m", *options)
    assert "20 images are too few for 2,048 dimensions" in run.err
    info_output = cli("info", tmp_path / "m").out
    assert (
        "simclrv2" in info_output,
        "xiao2021: 4 clusters, covariance shrunk" in info_output,
    ) == (True, True)


@pytest.mark.slow
def test_recipe_detects_anomalies_in_video(tmp_path, cli, clip, weights):
    options = "--recipe", "xiao2021", "--backbone", "dinov2-small", "--weights", weights
    assert cli("fit", clip, "--end", 4, "-o", tmp_path / "m", *options).status == 0
    records = cli("score", clip, "-m", tmp_path / "m", "--format", "jsonl").records
    assert {record["status"] for record in records[50:65]} == {"ood"}
    assert np.mean([record["status"] == "ood" for record in records[40:50]]) < 0.3
    cli("fit", clip, "--update", tmp_path / "m").assert_error("no update")


def test_fit_on_identical_images_accepts_only_that_image(tmp_path, weights):
    (rgb,) = generate_frames(1)
    fit([rgb] * 20, tmp_path / "m", recipe="xiao2021", backbone="dinov2-small", weights=weights)
    detector = Detector(tmp_path / "m")
    assert [detector.score(x).status for x in (rgb, add_anomaly(rgb))] == ["normal", "ood"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--clusters 4", "goes with --recipe"),
        ("--recipe xiao2021 --clusters 0", "from 1 to 1000"),
        ("--recipe xiao2021 --clusters 70", "too few for 70 clusters"),
        ("--recipe xiao2021 --roi 0,0,50,50", "no --roi"),
        ("--recipe xiao2021 --odd x.png", "no --odd"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, cli, clip, options, expected_message):
    cli("fit", clip, "-o", tmp_path / "m", *options.split()).assert_error(expected_message)
