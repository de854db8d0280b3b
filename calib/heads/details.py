"""The detail head: small defects of parts and surfaces, and their heatmap."""

from msgspec.structs import replace

from ood_edge.calib.heads.base import Placement
from ood_edge.calib.heads.exemplars import ExemplarHead
from ood_edge.export.heads.details import DETAILS
from ood_edge.runtime.model.card import HeadCard

# Its offset is small, since the other averaged heads cannot see the smallest defects.
_CARD = HeadCard(
    DETAILS.name, 1024, shrinkage=0, floor=0.03, threshold_offset=0.5, is_averaged=True
)

DETAIL_HEAD = ExemplarHead(
    DETAILS,
    "small defects, and the heatmap",
    # A surface's grain varies in every direction, so a more isotropic covariance ranks it better.
    {
        "parts": Placement(0, _CARD),
        "surfaces": Placement(0, replace(_CARD, floor=1)),
    },
)
