"""The patch head: small, missing and misplaced objects, and the heatmap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec import structs

from ood_edge.calib.data.feature_store import FeatureStore, sample_uniformly
from ood_edge.calib.heads.accepted_patches import AcceptedPatches, select_accepted_patches
from ood_edge.calib.heads.base import Accumulator, NovelRows, Placement
from ood_edge.calib.heads.mahalanobis import MahalanobisHead
from ood_edge.calib.heads.positions import estimate_weights_and_scales
from ood_edge.calib.heads.statistics import ClusterStatistics
from ood_edge.export.backbone_graph import Feature
from ood_edge.export.heads.patch_distances import PatchGraph, Positions
from ood_edge.export.heads.patches import PATCHES
from ood_edge.runtime.arrays import Arrays, FloatArray
from ood_edge.runtime.model.card import HeadCard, Scene

# Later normal frames of two static cameras reached 0.26 and 0.31, after fits on 5 s.
MIN_THRESHOLD = 0.33
_MIN_DISTANCE_RATIO = 0.2  # of the least threshold
_PILOT_FRAME_COUNT = 200
_PILOT_FIT_FRAME_COUNT = 64
_POSITION_KEYS = "position_sums", "position_weights", "position_scales"  # in a model file
_CARD = HeadCard(PATCHES.name, max_clusters=128, shrinkage=0, floor=0.04)


@dataclass(frozen=True)
class PatchStatistics:
    """Clusters, the statistics of each position, and the patches that updates accepted."""

    card: HeadCard
    clusters: ClusterStatistics
    # The feature sums, weights and scales of the positions, or empty if the head has none.
    by_position: tuple[FloatArray, ...] = ()
    accepted: AcceptedPatches = field(default_factory=AcceptedPatches)

    def __add__(self, other: "PatchStatistics") -> "PatchStatistics":
        """Merge both. The weights and scales are constants of a fit."""
        by_position = self.by_position
        if other.by_position:
            by_position = by_position[0] + other.by_position[0], *by_position[1:]
        clusters = self.clusters + other.clusters
        return PatchStatistics(self.card, clusters, by_position, self.accepted + other.accepted)

    def pack(self, prefix: str) -> Arrays:
        """Return the arrays for a model file."""
        by_position = {
            f"{prefix}.{key}": np.asarray(value, np.float32)
            for key, value in zip(_POSITION_KEYS, self.by_position, strict=False)
        }
        return self.clusters.pack(prefix) | by_position | self.accepted.pack(prefix)


@dataclass(frozen=True)
class PatchHead:
    """A `Head` that scores each patch against clusters and, in a fixed view, its position."""

    feature: Feature
    description: str
    placements: Mapping[Scene, Placement]
    storage_dtype: type[np.floating[Any]] = np.float16  # patches take most of a fit's disk space

    @property
    def _cluster_head(self) -> MahalanobisHead:
        return MahalanobisHead(self.feature, self.description, {})

    def start_fit(
        self, card: HeadCard, store: FeatureStore, frames: Sequence[int]
    ) -> Accumulator[PatchStatistics]:
        """Choose the cluster centers, and each position's weight and scale."""
        name, clusters = self.feature.name, self._cluster_head.start_fit(card, store, frames)
        prior = PatchStatistics(card, clusters.prior)
        if card.is_positional:
            # The pilot's covariance needs the augmentations, as the final one has them.
            pilot_frames = {sample.original for sample in store.augmentations}.intersection(frames)
            pilot_frames.update(sample_uniformly(frames, _PILOT_FIT_FRAME_COUNT))
            pilot_statistics = clusters.compute(sorted(pilot_frames))
            shape = store.get_rows(name, frames[:1]).shape
            sampled = sample_uniformly(frames, _PILOT_FRAME_COUNT)
            weights, scales = estimate_weights_and_scales(
                lambda: (store.get(name, frame)[0] for frame in sampled),
                self._cluster_head.build_graph(card, pilot_statistics),
                card.min_threshold * shape[1] ** 0.5,
            )
            prior = replace(prior, by_position=(np.zeros(shape), weights, scales))

        def compute_statistics(subset: Sequence[int]) -> PatchStatistics:
            statistics = replace(prior, clusters=clusters.compute(subset))
            if not prior.by_position:
                return statistics
            sums = sum((store.get_rows(name, [frame]) for frame in subset), prior.by_position[0])
            return replace(statistics, by_position=(sums, *prior.by_position[1:]))

        return Accumulator(prior, compute_statistics)

    def start_update(
        self, store: FeatureStore, prior: PatchStatistics, novel_rows: Mapping[int, NovelRows]
    ) -> Accumulator[PatchStatistics]:
        """Accept `novel_rows` at their positions. The clusters and the covariance do not change."""
        whitening = self._cluster_head.build_graph(prior.card, prior.clusters).whitening
        no_rows = ClusterStatistics.create_empty(*prior.clusters.means.shape)

        def compute_statistics(frames: Sequence[int]) -> PatchStatistics:
            _, rows, columns, _ = store.get(self.feature.name, frames[0]).shape
            novel = [novel_rows[frame] for frame in frames]
            accepted = select_accepted_patches(novel, whitening, (rows, columns))
            return PatchStatistics(prior.card, no_rows, accepted=accepted)

        return Accumulator(prior, compute_statistics)

    def build_graph(self, card: HeadCard, statistics: PatchStatistics) -> PatchGraph:
        """Build the subgraph from the clusters, the positions and the accepted patches."""
        positions = None
        if statistics.by_position:
            sums, weights, scales = statistics.by_position
            frame_count = statistics.clusters.counts.sum() / len(sums)
            positions = Positions(sums / frame_count, weights, scales)
        clusters = self._cluster_head.build_graph(card, statistics.clusters)
        min_distance = _MIN_DISTANCE_RATIO * card.min_threshold * len(clusters.center) ** 0.5
        accepted = statistics.accepted
        return PatchGraph(clusters, positions, accepted.rows, accepted.positions, min_distance)

    def unpack_statistics(self, card: HeadCard, arrays: Arrays, prefix: str) -> PatchStatistics:
        """Restore the statistics that are stored under `prefix`."""
        keys = _POSITION_KEYS if card.is_positional else ()
        return PatchStatistics(
            card,
            ClusterStatistics.unpack(arrays, prefix),
            tuple(arrays[f"{prefix}.{key}"] for key in keys),
            AcceptedPatches.unpack(arrays, prefix),
        )


PATCH_HEAD = PatchHead(
    PATCHES,
    "small, missing or misplaced objects, and the heatmap",
    {
        "view": Placement(
            0, structs.replace(_CARD, is_positional=True, min_threshold=MIN_THRESHOLD)
        ),
        # Normal catalog details shift patch features as much as defects do.
        "catalogue": Placement(1, structs.replace(_CARD, threshold_offset=2)),
    },
)
