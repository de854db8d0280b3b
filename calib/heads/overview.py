"""The overview head: defects that are anomalous only in the context of the whole part."""

from msgspec.structs import replace

from ood_edge.calib.heads.base import Placement
from ood_edge.calib.heads.exemplars import ExemplarHead
from ood_edge.export.heads.patches import OVERVIEW
from ood_edge.runtime.model.card import HeadCard

_CARD = HeadCard(OVERVIEW.name, 512, shrinkage=0, floor=0.4, threshold_offset=1, is_averaged=True)

OVERVIEW_HEAD = ExemplarHead(
    OVERVIEW,
    "large defects",
    {
        "parts": Placement(2, _CARD),
        "surfaces": Placement(2, replace(_CARD, is_averaged=False)),
    },
)
