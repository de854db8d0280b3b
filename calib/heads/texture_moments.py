"""The texture head: a wrong finish."""

from msgspec.structs import replace

from ood_edge.calib.heads.base import Placement
from ood_edge.calib.heads.mahalanobis import MahalanobisHead
from ood_edge.export.heads.texture_moments import TEXTURE_MOMENTS
from ood_edge.runtime.model.card import HeadCard

_CARD = HeadCard(TEXTURE_MOMENTS.name, max_clusters=3, shrinkage=0.2, floor=1e-5)

TEXTURE_HEAD = MahalanobisHead(
    TEXTURE_MOMENTS,
    "a wrong texture",
    {
        "parts": Placement(4, replace(_CARD, threshold_offset=2)),
        "surfaces": Placement(1, replace(_CARD, threshold_offset=0.5, is_averaged=True)),
    },
)
