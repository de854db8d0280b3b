"""The patch features: a vector of unit length for each cell of a late layer's grid."""

import cv2
import numpy as np

from ood_edge.export.backbone_graph import Feature, FeatureContext, add_l2_normalization
from ood_edge.export.graph import GraphBuilder
from ood_edge.export.taps import FINAL_TAP, LATE_TAP

PATCH_MASK = "features/patch_mask"  # a constant, (rows, columns, 1): 0 for a wholly masked patch


def add_patch_mask(
    graph: GraphBuilder, context: FeatureContext, patches: str, tap: str, name: str | None = None
) -> str:
    """Zero the wholly masked cells of `patches`, which has the grid of `tap`."""
    if context.pixel_mask is None:
        return patches
    _, rows, columns, _ = context.shapes[tap]
    pixels = context.pixel_mask.astype(np.float32)
    fractions = cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_AREA)
    mask = graph.add_constant((fractions > 0).astype(np.float32)[..., None], name)
    return graph.add_node("Mul", patches, mask)


def define_patch_feature(name: str, tap: str, mask_name: str | None = None) -> Feature:
    """Define a feature that is the grid of `tap`, with each patch at unit length or masked."""

    def add_patches(graph: GraphBuilder, context: FeatureContext) -> str:
        return add_patch_mask(graph, context, add_l2_normalization(graph, tap), tap, mask_name)

    return Feature(name, (tap,), add_patches)


PATCHES = define_patch_feature("patches", LATE_TAP, PATCH_MASK)
# For inspection. In a tiled graph, both come from the pass over the whole image.
STRUCTURE = define_patch_feature("structure", LATE_TAP)
OVERVIEW = define_patch_feature("overview", FINAL_TAP)
