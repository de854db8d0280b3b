"""Fitting a head, and scoring each frame with the statistics of the other folds."""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import onnx

from ood_edge.calib.data.feature_store import FeatureStore
from ood_edge.calib.heads.base import HeadStatistics
from ood_edge.calib.heads.registry import get_head
from ood_edge.export.heads.base import HeadGraph, ScaledHead
from ood_edge.export.heads.fusion import build_head_graph
from ood_edge.runtime.arrays import Arrays, FloatArray
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.model.card import HeadCard
from ood_edge.runtime.model.file import SCORE

TIME_FOLD_COUNT = 5  # long blocks, so that each has variation that the others lack
IMAGE_FOLD_COUNT = 10  # with fewer images than dimensions, a head fitted on 80% is much worse

Folds = dict[int, int]  # the fold of each frame index


@dataclass(frozen=True)
class FittedHead:
    """A head's statistics over all folds, and its cross-validated distances."""

    card: HeadCard
    statistics: HeadStatistics
    # Distances, each from a head that was fitted without that frame's fold.
    held_out: FloatArray
    held_out_augmented: FloatArray  # for images, of the pose copies
    # The head that was fitted without the first frame's fold, and that fold's frames.
    first_fold: tuple[HeadGraph, list[int]] | None = None

    @cached_property
    def feature_width(self) -> int:
        """The length of a row of the head's feature."""
        return len(self.build_graph().center)

    def build_graph(self) -> HeadGraph:
        """Build the head's scoring subgraph."""
        return get_head(self.card.feature).build_graph(self.card, self.statistics)


def assign_time_folds(frames: Sequence[int], recordings: Sequence[int]) -> Folds:
    """Cut each recording into consecutive blocks: a frame's neighbors are near duplicates."""
    lengths = Counter(recordings)
    positions: Counter[int] = Counter()
    folds = {}
    for frame, recording in zip(frames, recordings, strict=True):
        block = positions[recording] * TIME_FOLD_COUNT // lengths[recording]
        folds[frame] = (block + recording) % TIME_FOLD_COUNT
        positions[recording] += 1
    return folds


def assign_image_folds(frames: Sequence[int]) -> Folds:
    """Assign at random: blocks would hold out whole classes of a sorted set, and strides alias."""
    indexes = np.random.default_rng(0).permutation(len(frames))
    return {f: int(index % IMAGE_FOLD_COUNT) for f, index in zip(frames, indexes, strict=True)}


class CrossValidator:
    """Fits heads on stored features, and computes their held-out distances."""

    def __init__(self, backbone: onnx.ModelProto, store: FeatureStore, threads: int | None) -> None:
        """`store` holds the outputs of `backbone`."""
        self.store = store
        self._backbone, self._threads = backbone, threads

    def fit_head(self, card: HeadCard, folds: Folds) -> FittedHead:
        """Fit a head on the frames in `folds`, and score each one held out."""
        head = get_head(card.feature)
        accumulator = head.start_fit(card, self.store, list(folds))
        augmented_folds = {
            sample.slot: folds[sample.original]
            for sample in self.store.augmentations
            if sample.is_realistic and sample.original in folds
        }
        frames_by_fold = {
            fold: [frame for frame in folds if folds[frame] == fold] for fold in set(folds.values())
        }
        by_fold = {fold: accumulator.compute(frames) for fold, frames in frames_by_fold.items()}
        distances: dict[int, float] = {}
        first_fold = None
        for fold in by_fold:
            others = (statistics for other, statistics in by_fold.items() if other != fold)
            graph = head.build_graph(card, reduce(operator.add, others, accumulator.prior))
            slots = [slot for slot, other in (folds | augmented_folds).items() if other == fold]
            distances.update(zip(slots, self.compute_distances(graph, slots), strict=True))
            if fold == next(iter(folds.values())):
                first_fold = graph, frames_by_fold[fold]
        return FittedHead(
            card,
            reduce(operator.add, by_fold.values(), accumulator.prior),
            np.array([distances[slot] for slot in folds]),
            np.array([distances[slot] for slot in augmented_folds]),
            first_fold,
        )

    def compute_distances(self, head: HeadGraph, slots: Sequence[int]) -> FloatArray:
        """Return the distance of the features in each of `slots`, shape (len(slots),)."""
        outputs = self.run_head(ScaledHead(head), slots)
        return np.array([output[SCORE][0] for output in outputs], np.float64)

    def open_head(self, head: ScaledHead) -> OnnxRuntimeBackend:
        """Open a graph from the head's feature to its score."""
        return OnnxRuntimeBackend(build_head_graph(self._backbone, head), threads=self._threads)

    def run_head(self, head: ScaledHead, slots: Sequence[int]) -> Iterator[Arrays]:
        """Yield the outputs for each of `slots`, from the same subgraph that will score frames."""
        backend, feature = self.open_head(head), head.graph.feature
        for slot in slots:
            yield backend.run({feature: self.store.get(feature, slot)})
