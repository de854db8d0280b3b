"""The sampled frames and their features, shared by the initial fit and the update."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from ood_edge.calib.backbone import PreparedBackbone
from ood_edge.calib.data.dataset import Dataset, Sample
from ood_edge.calib.data.feature_store import FeatureExtractor, FeatureStore
from ood_edge.calib.data.similarity import is_moving_sequence
from ood_edge.calib.heads.registry import get_head
from ood_edge.calib.heads.scene_configs import SceneConfig
from ood_edge.calib.thresholds.cross_validation import (
    CrossValidator,
    FittedHead,
    Folds,
    assign_image_folds,
    assign_time_folds,
)
from ood_edge.calib.thresholds.lighting_mode import LightingMode
from ood_edge.runtime.arrays import Arrays, FloatArray, IntArray, Pixels
from ood_edge.runtime.model.card import HeadCard
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.streaming.scene_change import compute_lighting_descriptor

SINGLE_IMAGE_FOLD_COUNT = 4
# Other good parts score higher than rotated copies of a single one. On three datasets, matching
# their 95th percentiles took factors from 1.1 to 1.4.
SINGLE_IMAGE_MARGIN = 1.2


class FitContext:
    """Extracts the features of `samples` on construction. A frame is an index into `samples`."""

    def __init__(
        self,
        dataset: Dataset,
        samples: Sequence[Sample],
        validator: CrossValidator,
        extractor: FeatureExtractor,
        is_view: bool,
        groups: IntArray | None,
    ) -> None:
        self.samples = samples
        self.validator = validator
        self.extractor = extractor
        self.is_view = is_view
        self._dataset = dataset
        # The first frame of each frame's group of duplicates.
        self._groups = list(range(len(samples))) if groups is None else groups.tolist()
        # Rotated copies that are fitted like frames. Each is a slot, with its original's index.
        self.pose_copies: dict[int, int] = {}
        self.frames = extractor.extract_frames(
            map(dataset.get_image, samples), len(samples), "Learning"
        )
        self.lighting_descriptors = np.array(
            [
                compute_lighting_descriptor(self.get_image(frame)) if is_view else (0, 0)
                for frame in self.frames
            ],
            float,
        )

    def get_image(self, frame: int) -> Pixels:
        """Return the resized image of the frame with index `frame`."""
        return self._dataset.get_image(self.samples[frame])

    def add_augmentations(
        self, frames: Sequence[int], scene_config: SceneConfig, fp32_outputs: Mapping[int, Arrays]
    ) -> None:
        """Extract and store the features of augmentations of `frames`, one lighting mode's."""
        # More than one augmentation per frame is worth its time only for a camera with few frames.
        count = min(scene_config.augmentation_count, max(len(frames), 96))
        self.extractor.extract_augmentations(frames, self.get_image, count, fp32_outputs)

    def list_distinct(self, frames: Sequence[int]) -> list[int]:
        """Return those of `frames` that are not duplicates of an earlier frame."""
        return [frame for frame in frames if self._groups[frame] == frame]

    def assign_folds(self, frames: Sequence[int]) -> Folds:
        """Assign `frames` to folds: by time blocks for a view, else at random by group."""
        if self.is_view:
            return assign_time_folds(frames, [self.samples[frame].recording for frame in frames])
        folds = assign_image_folds(self.list_distinct(frames))
        return {frame: folds[self._groups[frame]] for frame in frames}

    def compute_duration_s(self, frames: Sequence[int]) -> float:
        """Return the duration of video that `frames` represent."""
        return self._dataset.seconds * len(frames) / len(self.samples) if self.is_view else 0

    def compute_lighting_range(self, frames: Sequence[int]) -> FloatArray:
        """Return the minimum, mean and maximum lighting descriptor of `frames`, shape (3, 2)."""
        descriptors = self.lighting_descriptors[list(frames)]
        return np.stack(
            [descriptors.min(axis=0), descriptors.mean(axis=0), descriptors.max(axis=0)]
        )

    def is_moving(self, frames: Sequence[int]) -> bool:
        """Return whether `frames` are of a view whose camera moves."""
        is_video = bool(self._dataset.seconds)
        return self.is_view and is_moving_sequence(frames, self.get_image, is_video)

    def fit_lighting_mode(self, heads: Sequence[HeadCard], frames: Sequence[int]) -> LightingMode:
        """Fit and cross-validate each of `heads` on `frames`."""
        return self.create_lighting_mode([self.fit_head(head, frames) for head in heads], frames)

    def fit_head(self, card: HeadCard, frames: Sequence[int]) -> FittedHead:
        """Fit and cross-validate one head on `frames` and the pose copies."""
        folds, distinct = self.assign_folds(frames), self.list_distinct(frames)
        if self.is_view:
            return self.validator.fit_head(card, folds)
        # A copy is held out with its original. Copies of a single image hold out each other.
        is_single = len(distinct) == 1
        folds |= {
            slot: 1 + slot % SINGLE_IMAGE_FOLD_COUNT if is_single else folds[original]
            for slot, original in self.pose_copies.items()
        }
        head = self.validator.fit_head(card, folds)
        distances = dict(zip(folds, head.held_out, strict=True))
        copy_distances = np.array([distances[slot] for slot in self.pose_copies])
        return replace(
            head,
            held_out=np.array([distances[frame] for frame in distinct]),
            held_out_augmented=copy_distances * (SINGLE_IMAGE_MARGIN if is_single else 1),
        )

    def create_lighting_mode(
        self, heads: Sequence[FittedHead], frames: Sequence[int]
    ) -> LightingMode:
        """Create a lighting mode from `heads` that are already fitted on `frames`."""
        return LightingMode(
            tuple(heads),
            self.compute_lighting_range(frames),
            self.compute_duration_s(frames),
            self.is_moving(frames),
            self.is_view,
            len(frames),
        )


@contextmanager
def open_fit_context(
    dataset: Dataset,
    samples: Sequence[Sample],
    backbone: PreparedBackbone,
    features: Sequence[str],
    is_view: bool,
    threads: int | None,
    progress: Progress,
    groups: IntArray | None = None,
) -> Iterator[FitContext]:
    """Yield a context with the `features` of `samples`, and delete its feature store on exit.

    `groups` is the result of `group_duplicates`, or None to treat all samples as distinct.
    """
    dtypes = {feature: get_head(feature).storage_dtype for feature in features}
    with closing(FeatureStore(dtypes)) as store:
        validator = CrossValidator(backbone.graph, store, threads)
        yield FitContext(
            dataset,
            samples,
            validator,
            FeatureExtractor(store, backbone.backend, progress),
            is_view,
            groups,
        )
