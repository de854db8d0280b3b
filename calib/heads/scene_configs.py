"""The heads and the sample sizes of each scene."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ood_edge.calib.heads.pooled import ALIGNED_PART_CARD, PART_CARD
from ood_edge.calib.heads.registry import HEADS
from ood_edge.runtime.model.card import HeadCard, Scene

# The maximum number of frames, and of augmentations.
_SAMPLE_SIZES: dict[Scene, tuple[int, int]] = {
    "view": (1500, 96),
    "parts": (1500, 64),
    "surfaces": (1500, 64),
    "photos": (5000, 0),
    "catalogue": (1500, 0),
}
INSPECTION_SCENES: tuple[Scene, ...] = "parts", "surfaces"
# With fewer images, the covariance of the 1,536 texture moments is too poor to average them in.
MIN_SURFACE_IMAGE_COUNT = 100


@dataclass(frozen=True)
class SceneConfig:
    """The heads and the sample sizes of one scene."""

    heads: tuple[HeadCard, ...]  # the first sets the score's scale
    max_frames: int
    augmentation_count: int

    def restrict_to(self, features: Collection[str]) -> "SceneConfig":
        """Keep the heads whose feature is in `features`, which must include the pooled one.

        Falls back to the pooled head if no head, or only a secondary one, remains.
        """
        heads = tuple(head for head in self.heads if head.feature in features)
        is_sufficient = len(heads) > 1 or heads == self.heads[:1]
        return replace(self, heads=heads if is_sufficient else (PART_CARD,))


def create_scene_config(scene: Scene) -> SceneConfig:
    """Collect the registered heads that have a placement in `scene`, by rank."""
    placements = [head.placements[scene] for head in HEADS if scene in head.placements]
    placements.sort(key=lambda placement: placement.rank)
    return SceneConfig(tuple(placement.card for placement in placements), *_SAMPLE_SIZES[scene])


def create_inspection_config(scene: Scene, distinct_count: int, is_aligned: bool) -> SceneConfig:
    """Return the heads of the inspection `scene` that `distinct_count` images can support."""
    config = create_scene_config(scene if distinct_count >= MIN_SURFACE_IMAGE_COUNT else "parts")
    if is_aligned and scene == "parts":
        feature = ALIGNED_PART_CARD.feature
        heads = tuple(
            ALIGNED_PART_CARD if head.feature == feature else head for head in config.heads
        )
        return replace(config, heads=heads)
    if distinct_count > 1:
        return config
    # One image's augmentations do not show how a whole-image feature varies between parts.
    return replace(config, heads=tuple(head for head in config.heads if head.is_averaged))
