"""The heads that a fit can use."""

from collections.abc import Iterable
from typing import Any

from ood_edge.calib.heads.base import Head
from ood_edge.calib.heads.details import DETAIL_HEAD
from ood_edge.calib.heads.layout import LAYOUT_HEAD
from ood_edge.calib.heads.overview import OVERVIEW_HEAD
from ood_edge.calib.heads.patches import PATCH_HEAD
from ood_edge.calib.heads.pooled import POOLED_HEAD
from ood_edge.calib.heads.structure import STRUCTURE_HEAD
from ood_edge.calib.heads.texture_moments import TEXTURE_HEAD
from ood_edge.runtime.errors import ModelError

# The first of these that a model has gives its `features` output.
HEADS: list[Head[Any]] = [
    PATCH_HEAD,
    DETAIL_HEAD,
    STRUCTURE_HEAD,
    OVERVIEW_HEAD,
    POOLED_HEAD,
    LAYOUT_HEAD,
    TEXTURE_HEAD,
]


def get_head(name: str) -> Head[Any]:
    """Return the head whose feature is `name`, or raise ModelError."""
    for head in HEADS:
        if head.feature.name == name:
            return head
    raise ModelError(f"The model has an unknown head, {name!r}. Upgrade ood-edge.")


def select_output_feature(names: Iterable[str]) -> str:
    """Return the one of these features that a model gives as its `features` output."""
    return min(names, key=[head.feature.name for head in HEADS].index)
