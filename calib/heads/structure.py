"""The structure head: deformed features of a part, such as a bent tip."""

from ood_edge.calib.heads.base import Placement
from ood_edge.calib.heads.exemplars import ExemplarHead
from ood_edge.export.heads.patches import STRUCTURE
from ood_edge.runtime.model.card import HeadCard

# No one depth ranks every type of defect best, so parts get the average of three.
_CARD = HeadCard(STRUCTURE.name, 512, shrinkage=0, floor=0.4, threshold_offset=1, is_averaged=True)

STRUCTURE_HEAD = ExemplarHead(STRUCTURE, "deformations", {"parts": Placement(1, _CARD)})
