"""The heads' mathematics, compared with SciPy, NumPy and scikit-learn."""

import operator
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import pmean
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from synthetic_frames import generate_texture

from ood_edge.calib.heads.statistics import ClusterStatistics, compute_whitening_matrix
from ood_edge.export.backbone_graph import extract_heads_graph
from ood_edge.export.heads.base import ScaledHead
from ood_edge.export.heads.fusion import fuse_heads
from ood_edge.export.heads.mahalanobis import MahalanobisGraph
from ood_edge.export.heads.patch_distances import PatchGraph, Positions
from ood_edge.export.heads.patches import PATCHES
from ood_edge.export.heads.pooled import POOLED
from ood_edge.export.heads.texture_moments import TEXTURE_MOMENTS
from ood_edge.export.partial_pass import build_partial_pass
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.streaming.patch_cache import open_partial_backend


@pytest.fixture(scope="module")
def backbone_graph(load_backbone_graph, weights):
    return load_backbone_graph("dinov2-small", weights)


def create_head(feature, means, whitening, center, threshold=1, power=1):
    graph = MahalanobisGraph(feature, means, whitening, center)
    if feature == PATCHES.name:
        graph = PatchGraph(graph, None, np.empty((0, 0)), np.empty((0, 0), bool))
    return ScaledHead(graph, threshold, power)


def generate_gaussians(seed, feature):
    rng, size = np.random.default_rng(seed), 256 if feature == TEXTURE_MOMENTS.name else 64
    mixing = rng.normal(0, 0.01, (size, size))
    return rng.normal(0, 0.1, (5, size)), mixing @ mixing.T + 1e-4 * np.eye(size)


def compute_reference_distances(rows, means, covariance):
    rows = rows.reshape(-1, len(covariance))
    return cdist(rows, means, "mahalanobis", VI=np.linalg.inv(covariance)).min(axis=1)


@pytest.mark.parametrize("feature", [POOLED.name, PATCHES.name, TEXTURE_MOMENTS.name])
def test_fused_head_computes_minimum_mahalanobis_distance(backbone_graph, feature):
    means, covariance = generate_gaussians(0, feature)
    inputs = {"image": generate_texture(2, 224, 224)[None]}
    head = create_head(feature, means, compute_whitening_matrix(covariance), means[0], threshold=7)
    fused = fuse_heads(backbone_graph, [[head]], feature)
    outputs = OnnxRuntimeBackend(fused).run(inputs)
    rows = OnnxRuntimeBackend(backbone_graph).run(inputs)[feature]
    distances = compute_reference_distances(rows, means, covariance) / 7
    assert outputs["score"] == pytest.approx([pmean(distances, 10)], rel=1e-4)
    assert ("heatmap" in outputs) == (feature == PATCHES.name)
    if feature == PATCHES.name:
        np.testing.assert_allclose(outputs["heatmap"], distances.reshape(1, 16, 16), rtol=1e-4)


def test_patch_head_applies_positions_and_accepted_rows_in_both_passes(backbone_graph):
    rng, (means, covariance) = np.random.default_rng(0), generate_gaussians(0, PATCHES.name)
    inputs = {"image": generate_texture(2, 224, 224)[None]}
    rows = OnnxRuntimeBackend(backbone_graph).run(inputs)[PATCHES.name].reshape(256, -1)
    positions = Positions(rng.normal(0, 0.2, rows.shape), *rng.uniform((0, 1), 2, (256, 2)).T)
    accepted_rows, is_accepted = rows[:40] + 0.01, rng.random((40, 256)) < 0.1
    clusters = MahalanobisGraph("patches", means, compute_whitening_matrix(covariance), means[0])
    head = ScaledHead(PatchGraph(clusters, positions, accepted_rows, is_accepted))
    fused = fuse_heads(backbone_graph, [[head]], PATCHES.name)

    inverse = np.linalg.inv(covariance)
    nearest = compute_reference_distances(rows, means, covariance) ** 2
    own = cdist(rows, positions.means, "mahalanobis", VI=inverse).diagonal() ** 2
    unaccepted = np.maximum(nearest, positions.weights * (own - nearest)) ** 0.5
    accepted = np.where(is_accepted, cdist(accepted_rows, rows, "mahalanobis", VI=inverse), np.inf)
    expected = np.minimum(
        unaccepted, np.hypot(accepted.min(axis=0), np.minimum(0.1 * unaccepted, 0.06 * 8))
    )
    assert 0.1 < np.mean(expected < unaccepted) < 0.9
    expected /= positions.scales
    heatmap = OnnxRuntimeBackend(fused).run(inputs)["heatmap"]
    np.testing.assert_allclose(heatmap.ravel(), expected, rtol=2e-3)

    partial_graph = build_partial_pass(fused, [PATCHES.name]).merge_weights(fused)
    run_partial = open_partial_backend(partial_graph, 1).bind_caches("/updated", ["heatmap"])
    for indexes in (np.arange(256), np.array([3, 77, 200])):
        heatmap = run_partial(inputs | {"chosen": indexes})["heatmap"]
        np.testing.assert_allclose(heatmap.ravel(), expected, rtol=2e-3)


@pytest.mark.parametrize("thresholds", [[(9, 900), (9, 9)], [(9, 9), (900, 90)], [(900, 9)]])
def test_score_is_maximum_over_heads_of_nearest_lighting_mode(backbone_graph, thresholds):
    features = OnnxRuntimeBackend(backbone_graph).run(
        {"image": generate_texture(2, 224, 224)[None]}
    )
    features = {name: features[name] for name in ("pooled", "spread")}
    modes, expected = [], []
    for seed, mode_thresholds in enumerate(thresholds):
        gaussians = [
            (name, *generate_gaussians(seed, name), t)
            for name, t in zip(features, mode_thresholds, strict=True)
        ]
        modes.append(
            [
                create_head(n, m, compute_whitening_matrix(c), m[0], t, power=0.5)
                for n, m, c, t in gaussians
            ]
        )
        expected.append(
            max(compute_reference_distances(features[n], m, c) / t for n, m, c, t in gaussians)
        )
    center_distances = [
        np.linalg.norm(features["pooled"] - heads[0].graph.center) for heads in modes
    ]
    heads_graph = extract_heads_graph(fuse_heads(backbone_graph, modes, "pooled"), backbone_graph)
    score = OnnxRuntimeBackend(heads_graph).run(features)["score"]
    assert score == pytest.approx(expected[np.argmin(center_distances)] ** 0.5, rel=1e-4)


def test_fused_graph_ends_at_deepest_used_feature(load_backbone_graph):
    fused = fuse_heads(
        load_backbone_graph("dinov2-small"),
        [[create_head(TEXTURE_MOMENTS.name, np.zeros((1, 1536)), np.eye(1536), np.zeros(1536))]],
        TEXTURE_MOMENTS.name,
    )
    assert [node.op_type for node in fused.graph.node].count("Softmax") == 7  # of twelve blocks


def test_covariance_matches_pooled_within_cluster_covariance():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 300)
    rows = rng.normal(size=(300, 6)) @ rng.normal(size=(6, 6)) + 5 * labels[:, None]
    reference = LinearDiscriminantAnalysis(store_covariance=True).fit(rows, labels)
    statistics = ClusterStatistics.from_rows(rows, labels, 3)
    np.testing.assert_allclose(statistics.means, reference.means_)
    np.testing.assert_allclose(statistics.compute_covariance(0, 0), reference.covariance_)


@given(st.lists(st.integers(0, 60), max_size=5), st.randoms(use_true_random=False))
def test_statistics_merged_in_any_order_equal_one_pass(split_indexes, random):
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(100, 1, (60, 4)), rng.integers(0, 3, 60)
    parts = [
        ClusterStatistics.from_rows(rows[part], labels[part], 4).add_nuisance(rows[part] - 100)
        for part in np.split(np.arange(60), sorted(split_indexes))
    ]
    random.shuffle(parts)
    merged = reduce(operator.add, parts)
    single_pass = ClusterStatistics.from_rows(rows, labels, 4).add_nuisance(rows - 100)
    np.testing.assert_allclose(merged.means, single_pass.means)
    np.testing.assert_allclose(
        merged.compute_covariance(0.1, 1), single_pass.compute_covariance(0.1, 1), atol=1e-9
    )
