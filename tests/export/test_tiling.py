"""Tiled backbone graphs, the detail feature and the exemplar subgraph."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from scipy.ndimage import uniform_filter
from scipy.spatial.distance import cdist
from synthetic_frames import generate_texture

from ood_edge.calib.data.input_size import MAX_TILE_COUNT, choose_tiling
from ood_edge.export import taps
from ood_edge.export.backbone_graph import add_features
from ood_edge.export.backbones import find_backbone
from ood_edge.export.backbones.record import Input
from ood_edge.export.backbones.tiling import Tiling, tile_backbone
from ood_edge.export.graph import declare_float
from ood_edge.export.heads.base import ScaledHead
from ood_edge.export.heads.details import DETAILS
from ood_edge.export.heads.exemplars import TOP_PATCH_COUNT, ExemplarGraph
from ood_edge.export.heads.fusion import build_head_graph
from ood_edge.export.heads.mahalanobis import MahalanobisGraph
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend


def export_backbone(weights, spec):
    return replace(find_backbone("dinov2-small"), input=spec).export(weights)


def run_graph(graph, image):
    return OnnxRuntimeBackend(graph).run({"image": np.ascontiguousarray(image[None])})


def test_tiles_and_overview_equal_separate_passes(weights):
    tiling = Tiling(rows=2, columns=3, tile_height=56, tile_width=70)
    # Each 2×3 block is one color, so that the overview has whole gray levels.
    overview = generate_texture(0, 70, 56)
    image = overview.repeat(2, axis=0).repeat(3, axis=1)
    tiled = tile_backbone(export_backbone(weights, tiling.create_tile_input(Input())), tiling)
    actual, single = run_graph(tiled, image), export_backbone(weights, Input(size=(56, 70)))
    for name in (taps.POOLED_TAP, taps.LATE_TAP, taps.MIDDLE_TAP, taps.FINAL_TAP):
        np.testing.assert_allclose(actual[name], run_graph(single, overview)[name], atol=1e-3)
    for row, column in np.ndindex(2, 3):
        expected = run_graph(single, image[row * 56 :][:56, column * 70 :][:, :70])
        grid = actual[taps.DETAIL_TAP][0, row * 4 :, column * 5 :][:4, :5]
        np.testing.assert_allclose(grid, expected[taps.DETAIL_TAP][0], atol=1e-3)


def test_details_blend_each_patch_with_its_neighborhood(weights):
    backbone, image = export_backbone(weights, Input(size=(56, 84))), generate_texture(0, 84, 56)
    patches = run_graph(backbone, image)[taps.DETAIL_TAP][0]
    patches /= np.linalg.norm(patches, axis=-1, keepdims=True)
    total, count = (uniform_filter(x, (3, 3, 1), mode="constant") for x in (patches, patches**0))
    actual = run_graph(add_features(backbone, [DETAILS]), image)[DETAILS.name][0]
    np.testing.assert_allclose(actual, (patches + total / count) / 2, atol=1e-5)


@given(st.integers(1, 20_000), st.integers(1, 5000))
def test_tiling_is_bounded_and_keeps_the_aspect_ratio(width, height):
    if tiling := choose_tiling(width, height):
        input_height, input_width = tiling.size
        assert tiling.rows * tiling.columns <= 1.5 * MAX_TILE_COUNT
        assert max(tiling.size) <= 4096
        if min(tiling.size) > 112:
            assert input_width / input_height == pytest.approx(width / height, rel=0.12)


@pytest.mark.parametrize(
    ("size", "expected_grid"),
    [
        ((32, 32), None),
        ((320, 240), None),
        ((1024, 1024), (1, 1)),
        ((2448, 2048), (2, 2)),
        ((2000, 250), (3, 1)),
    ],
)
def test_tiling_depends_on_the_source_size(size, expected_grid):
    tiling = choose_tiling(*size)
    assert (tiling and (tiling.columns, tiling.rows)) == expected_grid


def test_exemplar_graph_matches_scipy_and_propagates_nan():
    rng = np.random.default_rng(0)
    rows, means, whitening = (rng.normal(size=(n, 8)) for n in (12, 5, 8))
    accepted, factors = rows[:3] + 0.1, np.array([0.5, 0.01, 1])
    head = ExemplarGraph(MahalanobisGraph("f", means, whitening, means[0]), accepted, factors)
    backbone = helper.make_model(helper.make_graph([], "", [], [declare_float("f", [1, 3, 4, 8])]))
    backend = OnnxRuntimeBackend(build_head_graph(backbone, ScaledHead(head)))
    feature = rows.reshape(1, 3, 4, 8).astype(np.float32)
    outputs = backend.run({"f": feature})

    to_means, to_accepted = (cdist(rows @ whitening, x @ whitening) for x in (means, accepted))
    base = to_means.min(axis=1)
    expected = np.minimum(base, np.maximum(to_accepted, np.outer(base, factors)).min(axis=1))
    np.testing.assert_allclose(outputs["heatmap"].ravel(), expected, rtol=1e-3)
    largest = np.sort(expected)[-TOP_PATCH_COUNT:]
    assert outputs["score"][0] == pytest.approx(np.sqrt(np.mean(largest**2)), rel=1e-3)
    feature[0, 2, 1, 0] = np.nan
    assert np.isnan(backend.run({"f": feature})["score"][0])
