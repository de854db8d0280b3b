"""The layout feature, and the scene that uses it."""

import cv2
import numpy as np
import pytest
from sklearn.preprocessing import normalize
from synthetic_frames import generate_texture

from ood_edge.calib import fit
from ood_edge.calib.data.similarity import choose_scene
from ood_edge.export.heads.layout import extract_edge_features
from ood_edge.runtime import Detector
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend


def generate_shirt(seed, sleeve_length=70):
    """Generate an image of a flat shirt with a random texture."""
    rng = np.random.default_rng(seed)
    body_jitter, sleeve_jitter = rng.integers(-4, 5, 2)
    mask = np.zeros((224, 224, 1), np.uint8)
    cv2.rectangle(mask, (70 + body_jitter, 30), (154 - body_jitter, 200), 1, -1)
    for left in (36, 158):
        cv2.rectangle(mask, (left, 30), (left + 30, 30 + sleeve_length + sleeve_jitter), 1, -1)
    stripes = np.sin(np.indices((224, 224)).T @ rng.normal(0, 0.2, 2))[..., None]
    texture = rng.uniform(60, 220, 3) + rng.uniform(0, 30) * stripes
    return (mask * texture).astype(np.uint8)


def test_layout_concatenates_pooled_feature_and_sobel_grid(load_backbone_graph, weights):
    rgb = generate_texture(0, 224, 224)
    outputs = OnnxRuntimeBackend(load_backbone_graph("dinov2-small", weights)).run(
        {"image": rgb[None]}
    )
    gray = cv2.resize(rgb.mean(axis=2) / 255, (56, 56), interpolation=cv2.INTER_AREA)
    x, y = (cv2.Sobel(gray, -1, *d, borderType=cv2.BORDER_REFLECT) / 8 for d in ((1, 0), (0, 1)))
    gradients = np.abs([x, (x + y) / 2**0.5, y, (y - x) / 2**0.5])
    edges = np.sqrt(gradients.reshape(4, 7, 8, 7, 8).mean(axis=(2, 4)) + 1e-3).ravel()
    expected = np.append(outputs["pooled"], 2 * edges / np.linalg.norm(edges)) / 5**0.5
    assert outputs["layout"][0] == pytest.approx(expected, abs=1e-5)


def test_masked_pixels_do_not_affect_edge_features(load_backbone_graph, weights):
    pixel_mask = np.ones((224, 224), bool)
    pixel_mask[:100] = False
    backend = OnnxRuntimeBackend(load_backbone_graph("dinov2-small", weights, pixel_mask))
    rgb = generate_texture(0, 224, 224)
    other = np.where(pixel_mask[..., None], rgb, generate_texture(1, 224, 224))
    a, b = (
        extract_edge_features(backend.run({"image": image[None]})["layout"])
        for image in (rgb, other)
    )
    assert a == pytest.approx(b, abs=1e-6)


@pytest.mark.slow
def test_mask_border_does_not_select_catalogue_scene(tmp_path):
    images = [generate_texture(seed, 224, 224) for seed in range(20)]
    card = fit(images, tmp_path / "m", ignore="60,60,100,100", size=112).card
    assert card.scene.name == fit(images, tmp_path / "m", size=112).card.scene.name != "catalogue"


@pytest.mark.parametrize(
    ("feature_std", "max_offset", "expected_scene"),
    [(1, 3, "catalogue"), (1, 112, "photos"), (0.1, 3, "parts")],
)
def test_catalogue_scene_requires_varied_objects_in_one_pose(
    load_backbone_graph, weights, feature_std, max_offset, expected_scene
):
    rng = np.random.default_rng(0)
    backend = OnnxRuntimeBackend(load_backbone_graph("dinov2-small", weights))
    images = [
        np.roll(generate_shirt(n), rng.integers(-max_offset, max_offset, 2), (0, 1))
        for n in range(16)
    ]
    images = [cv2.add(rgb, generate_texture(n, 224, 224)) for n, rgb in enumerate(images)]
    pooled = normalize(rng.normal(1, feature_std, (16, 64)))
    outputs = [
        {"pooled": row[None], "layout": backend.run({"image": rgb[None]})["layout"]}
        for row, rgb in zip(pooled, images, strict=True)
    ]
    assert choose_scene(images, outputs)[0] == expected_scene


@pytest.mark.slow
def test_catalogue_scene_detects_shape_anomalies(tmp_path):
    card = fit([generate_shirt(seed) for seed in range(60)], tmp_path / "m", scene="catalogue").card
    assert [head.feature for head in card.heads] == ["layout", "patches"]
    detector = Detector(tmp_path / "m")
    short_sleeve_scores, long_sleeve_scores = (
        [detector.score(generate_shirt(seed, sleeve_length)).score for seed in range(100, 112)]
        for sleeve_length in (70, 150)
    )
    assert np.median(short_sleeve_scores) < 1 < min(long_sleeve_scores)
    assert fit([generate_shirt(200)], tmp_path / "m", update=tmp_path / "m").card.frames > 0
    assert Detector(tmp_path / "m").score(generate_shirt(100, 150)).status == "ood"
