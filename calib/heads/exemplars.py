"""The exemplar head: a Mahalanobis head with many more clusters where it fits worst.

Plain k-means spends most clusters on the background, so that rare normal structures, such as a
screw's tip, score as high as defects. This head clusters the patches with the largest residuals
again, in the whitened space.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from ood_edge.calib.data.feature_store import FeatureStore, sample_uniformly
from ood_edge.calib.heads.base import Accumulator, NovelRows, Placement
from ood_edge.calib.heads.mahalanobis import MahalanobisHead, fit_kmeans
from ood_edge.calib.heads.statistics import (
    ClusterStatistics,
    compute_whitening_matrix,
    find_nearest_center,
)
from ood_edge.export.backbone_graph import Feature
from ood_edge.export.heads.exemplars import ExemplarGraph
from ood_edge.runtime.arrays import Arrays, FloatArray
from ood_edge.runtime.model.card import HeadCard, Scene

COARSE_CLUSTER_COUNT = 128
CANDIDATE_COUNT = 15_000  # rows that the exemplars are clustered from
RESIDUAL_EXPONENT = 16  # a row becomes a candidate with a weight of its residual to this power
# An update scales a frame's distance to this fraction of the threshold. The margin is for another
# image of the same mark; a mark that scored over 1 / 0.92 times as high is still flagged.
ACCEPTED_DISTANCE_RATIO = 0.92
MAX_ACCEPTED_COUNT = 1024  # beyond this, accepted rows are merged, which bounds the latency
_ARRAY_KEYS = "exemplars", "accepted", "accepted_factors"  # in a model file


@dataclass(frozen=True)
class ExemplarStatistics:
    """Coarse clusters, the rows that they fit worst, and the rows that updates accepted."""

    card: HeadCard
    coarse: ClusterStatistics
    candidates: FloatArray  # (candidate_count, D)
    accepted_rows: FloatArray  # (accepted_count, D)
    accepted_factors: FloatArray  # (accepted_count,); see `ExemplarGraph`

    def __add__(self, other: "ExemplarStatistics") -> "ExemplarStatistics":
        """Merge the coarse clusters, and concatenate the rows."""
        return ExemplarStatistics(
            self.card,
            self.coarse + other.coarse,
            np.concatenate([self.candidates, other.candidates]),
            np.concatenate([self.accepted_rows, other.accepted_rows]),
            np.concatenate([self.accepted_factors, other.accepted_factors]),
        )

    @cached_property
    def clustered(self) -> "ExemplarStatistics":
        """A copy with at most `card.max_clusters` candidates and MAX_ACCEPTED_COUNT accepted rows.

        Each fold of a cross-validation clusters its own candidates. Shared exemplars would have
        been placed on the held-out frames, and the threshold would be too low.
        """
        covariance = self.coarse.compute_covariance(self.card.shrinkage, self.card.floor)
        whitening = compute_whitening_matrix(covariance)
        rows, factors = self.accepted_rows, self.accepted_factors
        if len(rows) > MAX_ACCEPTED_COUNT:
            rows = _cluster_rows(self.accepted_rows, whitening, MAX_ACCEPTED_COUNT)
            labels = find_nearest_center(self.accepted_rows @ whitening, rows @ whitening)
            factors = np.ones(len(rows))
            np.minimum.at(factors, labels, self.accepted_factors)
        exemplars = _cluster_rows(self.candidates, whitening, self.card.max_clusters)
        return ExemplarStatistics(self.card, self.coarse, exemplars, rows, factors)

    def pack(self, prefix: str) -> Arrays:
        """Return FP32 arrays for a model file, after clustering."""
        clustered = self.clustered
        values = clustered.candidates, clustered.accepted_rows, clustered.accepted_factors
        return self.coarse.pack(prefix) | {
            f"{prefix}.{key}": np.asarray(value, np.float32)
            for key, value in zip(_ARRAY_KEYS, values, strict=True)
        }


@dataclass(frozen=True)
class ExemplarHead:
    """A `Head` that scores the worst patches' distance from their nearest exemplars."""

    feature: Feature
    description: str
    placements: Mapping[Scene, Placement]
    storage_dtype: type[np.floating[Any]] = np.float16

    @property
    def _coarse_head(self) -> MahalanobisHead:
        return MahalanobisHead(self.feature, self.description, {})

    def start_fit(
        self, card: HeadCard, store: FeatureStore, frames: Sequence[int]
    ) -> Accumulator[ExemplarStatistics]:
        """Fit coarse clusters on a sample of the rows of `frames`, to measure residuals from."""
        coarse_card = structs.replace(card, max_clusters=COARSE_CLUSTER_COUNT)
        coarse = self._coarse_head.start_fit(coarse_card, store, frames)
        pilot = self._coarse_head.build_graph(card, coarse.compute(sample_uniformly(frames, 32)))
        center, whitening = pilot.center.astype(np.float32), pilot.whitening.astype(np.float32)
        means = (pilot.means.astype(np.float32) - center) @ whitening

        def compute_statistics(subset: Sequence[int]) -> ExemplarStatistics:
            rng = np.random.default_rng(subset[0])
            keys = []
            for frame in subset:
                z = (store.get_rows(self.feature.name, [frame]) - center) @ whitening
                residuals = np.linalg.norm(z - means[find_nearest_center(z, means)], axis=1)
                # The largest keys are a weighted sample without replacement (the Gumbel trick).
                keys.append(RESIDUAL_EXPONENT * np.log(residuals + 1e-6) + rng.gumbel(size=len(z)))
            count = max(CANDIDATE_COUNT * len(subset) // len(frames), 1)
            cutoff = np.sort(keys, axis=None)[-count:][0]
            candidates = [
                store.get_rows(self.feature.name, [frame])[frame_keys >= cutoff]
                for frame, frame_keys in zip(subset, keys, strict=True)
            ]
            return replace(empty, coarse=coarse.compute(subset), candidates=np.vstack(candidates))

        empty = _create_empty_statistics(card, coarse.prior)
        return Accumulator(empty, compute_statistics)

    def start_update(
        self, store: FeatureStore, prior: ExemplarStatistics, novel_rows: Mapping[int, NovelRows]
    ) -> Accumulator[ExemplarStatistics]:
        """Accept `novel_rows`. The exemplars and the covariance do not change."""
        no_rows = ClusterStatistics.create_empty(*prior.coarse.means.shape)

        def compute_statistics(frames: Sequence[int]) -> ExemplarStatistics:
            novel = [novel_rows[frame] for frame in frames]
            factors = [min(ACCEPTED_DISTANCE_RATIO / item.distance_ratio, 1) for item in novel]
            return replace(
                _create_empty_statistics(prior.card, no_rows),
                accepted_rows=np.concatenate([item.rows for item in novel]),
                accepted_factors=np.repeat(factors, [len(item.rows) for item in novel]),
            )

        return Accumulator(prior, compute_statistics)

    def build_graph(self, card: HeadCard, statistics: ExemplarStatistics) -> ExemplarGraph:
        """Build the subgraph from the coarse clusters, the exemplars and the accepted rows."""
        coarse, clustered = (
            self._coarse_head.build_graph(card, statistics.coarse),
            statistics.clustered,
        )
        bank = replace(coarse, means=np.vstack([coarse.means, clustered.candidates]))
        return ExemplarGraph(bank, clustered.accepted_rows, clustered.accepted_factors)

    def unpack_statistics(self, card: HeadCard, arrays: Arrays, prefix: str) -> ExemplarStatistics:
        """Restore the statistics that are stored under `prefix`."""
        rows = (arrays[f"{prefix}.{key}"] for key in _ARRAY_KEYS)
        return ExemplarStatistics(card, ClusterStatistics.unpack(arrays, prefix), *rows)


def _create_empty_statistics(card: HeadCard, coarse: ClusterStatistics) -> ExemplarStatistics:
    no_rows = np.empty((0, coarse.means.shape[1]), np.float32)
    return ExemplarStatistics(card, coarse, no_rows, no_rows, np.empty(0))


def _cluster_rows(rows: FloatArray, whitening: FloatArray, max_count: int) -> FloatArray:
    """Return `rows` (N, D), or if N > `max_count`, that many centers under the whitened metric."""
    if len(rows) <= max_count:
        return rows
    # Random seeds keep the density of the weighted sample, and take a tenth of k-means++'s time.
    centers = fit_kmeans(
        rows @ whitening.astype(np.float32), max_count, iterations=3, init="random"
    )
    return np.asarray(centers @ np.linalg.inv(whitening), np.float32)
