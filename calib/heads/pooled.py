"""The pooled head: a wrong scene or object, or a missing or misplaced component."""

from msgspec.structs import replace

from ood_edge.calib.heads.base import Placement
from ood_edge.calib.heads.mahalanobis import MahalanobisHead
from ood_edge.export.heads.pooled import POOLED
from ood_edge.runtime.model.card import HeadCard

# Varied photographs are ranked best with a strong shrinkage of the covariance.
PHOTO_CARD = HeadCard(POOLED.name, max_clusters=128, shrinkage=3, floor=0.004)
PART_CARD = replace(PHOTO_CARD, max_clusters=16, shrinkage=0.1)
ALIGNED_PART_CARD = replace(PART_CARD, threshold_offset=0.5)

POOLED_HEAD = MahalanobisHead(
    POOLED,
    "a wrong scene or object, or a missing part",
    {
        # A change of pose moves it as much as a defect does. Aligned parts get a smaller offset.
        "parts": Placement(3, replace(PART_CARD, threshold_offset=2)),
        # Normal surface marks shift the pooled feature as much as defects do.
        "surfaces": Placement(3, replace(PART_CARD, threshold_offset=2)),
        "photos": Placement(0, PHOTO_CARD),
    },
)
