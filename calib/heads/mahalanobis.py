"""The Mahalanobis head: k-means clusters with a tied covariance."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ood_edge.calib.data.feature_store import FeatureStore, sample_uniformly
from ood_edge.calib.heads.base import Accumulator, NovelRows, Placement
from ood_edge.calib.heads.statistics import (
    ClusterStatistics,
    compute_whitening_matrix,
    find_nearest_center,
)
from ood_edge.export.backbone_graph import Feature
from ood_edge.export.heads.mahalanobis import MahalanobisGraph
from ood_edge.runtime.arrays import Arrays, FloatArray
from ood_edge.runtime.model.card import HeadCard, Scene

MIN_ROWS_PER_CLUSTER = 40  # with fewer, a cluster's mean is mostly noise
KMEANS_ROWS = 20_000  # k-means only seeds the clusters; their means come from every row
BATCH_ROWS = 4096
NEW_CLUSTER_COUNT = 48  # at most, for each update
MAX_CLUSTER_COUNT = 512  # beyond this, an update only moves the existing clusters


@dataclass(frozen=True)
class MahalanobisHead:
    """A `Head` that scores the Mahalanobis distance to the nearest cluster mean."""

    feature: Feature
    description: str
    placements: Mapping[Scene, Placement]
    storage_dtype: type[np.floating[Any]] = np.float32

    def start_fit(
        self, card: HeadCard, store: FeatureStore, frames: Sequence[int]
    ) -> Accumulator[ClusterStatistics]:
        """Choose the cluster centers by k-means on a sample of the rows of `frames`."""
        rows = sample_rows(store, self.feature.name, frames)
        cluster_count = int(np.clip(len(rows) // MIN_ROWS_PER_CLUSTER, 1, card.max_clusters))
        centers = fit_kmeans(rows, cluster_count)
        prior = ClusterStatistics.create_empty(*centers.shape)
        return Accumulator(prior, partial(self._compute_statistics, store, centers))

    def start_update(
        self, store: FeatureStore, prior: ClusterStatistics, novel_rows: Mapping[int, NovelRows]
    ) -> Accumulator[ClusterStatistics]:
        """Drop the empty clusters of `prior`, and add clusters for `novel_rows`."""
        rows = np.concatenate([novel.rows for novel in novel_rows.values()])
        is_filled = prior.counts > 0
        centers = prior.means[is_filled]
        prior = replace(prior, counts=prior.counts[is_filled], means=centers)
        new_count = min(NEW_CLUSTER_COUNT, len(rows), MAX_CLUSTER_COUNT - len(centers))
        if new_count > 0:
            centers = np.vstack([centers, fit_kmeans(rows, new_count)])
        compute = partial(self._compute_statistics, store, centers.astype(np.float32))
        return Accumulator(prior.pad_clusters(len(centers)), compute)

    def build_graph(self, card: HeadCard, statistics: ClusterStatistics) -> MahalanobisGraph:
        """Build the subgraph from the nonempty clusters and the regularized covariance."""
        covariance = statistics.compute_covariance(card.shrinkage, card.floor)
        means = statistics.means[statistics.counts > 0]
        whitening = compute_whitening_matrix(covariance)
        return MahalanobisGraph(self.feature.name, means, whitening, statistics.center)

    def unpack_statistics(self, card: HeadCard, arrays: Arrays, prefix: str) -> ClusterStatistics:
        """Restore the statistics that are stored under `prefix`."""
        return ClusterStatistics.unpack(arrays, prefix)

    def _compute_statistics(
        self, store: FeatureStore, centers: FloatArray, frames: Sequence[int]
    ) -> ClusterStatistics:
        """Return the statistics of `frames` and their augmentations, clustered by `centers`."""
        get_rows = partial(store.get_rows, self.feature.name)
        total = ClusterStatistics.create_empty(*centers.shape)
        batch_size = max(1, BATCH_ROWS // len(get_rows(frames[:1])))
        for batch in _split_batches(len(frames), batch_size):
            rows = get_rows(frames[batch])
            labels = find_nearest_center(rows, centers)
            total += ClusterStatistics.from_rows(rows, labels, len(centers))
        originals = set(frames)
        augmented = [sample for sample in store.augmentations if sample.original in originals]
        for batch in _split_batches(len(augmented), batch_size):
            differences = [
                sample.weight**0.5 * (get_rows([sample.slot]) - get_rows([sample.original]))
                for sample in augmented[batch]
            ]
            total = total.add_nuisance(np.concatenate(differences))
        return total


def sample_rows(store: FeatureStore, feature: str, frames: Sequence[int]) -> FloatArray:
    """Return up to KMEANS_ROWS rows of `feature`, equally many from each of some `frames`."""
    rng, sampled = np.random.default_rng(0), sample_uniformly(frames, KMEANS_ROWS)
    rows_per_frame = KMEANS_ROWS // len(sampled)
    frame_rows = (store.get_rows(feature, [index]) for index in sampled)
    return np.concatenate([r[rng.permutation(len(r))[:rows_per_frame]] for r in frame_rows])


def fit_kmeans(
    rows: FloatArray,
    cluster_count: int,
    restarts: int = 1,
    iterations: int = 10,
    seed: int = 0,
    init: str = "k-means++",
) -> FloatArray:
    """Return the centers (cluster_count, D) of `rows` (N, D), which may be modified."""
    # Imported here, so that `ood-edge info` can list the heads without scikit-learn.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    kmeans = KMeans(
        cluster_count,
        init=init,
        n_init=restarts,
        max_iter=iterations,
        random_state=seed,
        copy_x=False,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # identical frames are valid input
        return np.asarray(kmeans.fit(rows).cluster_centers_)


def _split_batches(count: int, batch_size: int) -> Iterator[slice]:
    return (slice(start, start + batch_size) for start in range(0, count, batch_size))
