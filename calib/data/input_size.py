"""The input size and tiling for inspection, from the size of the normal images."""

import math

import numpy as np

from ood_edge.export.backbones.dinov2 import PATCH_SIZE
from ood_edge.export.backbones.record import Input
from ood_edge.export.backbones.tiling import Tiling

# On MVTec AD, one pass at this size was as accurate as four tiles of 224 pixels.
TILE_SIDE_PX = 336
MAX_TILE_COUNT = 6  # the input's area, in tiles
MAX_DOWNSCALING = 3.0  # a larger source is tiled, so that a defect of a few pixels survives
_MIN_SOURCE_PIXELS = 120_000  # a smaller image loses little at the backbones' own input size
_MAX_INPUT_SIDE_PX = MAX_TILE_COUNT * TILE_SIDE_PX
_MIN_TILE_SIDE_PX = 4 * PATCH_SIZE


def choose_tiling(width: int, height: int) -> Tiling | None:
    """Return an input that keeps the aspect ratio of a `width` × `height` source.

    Returns:
        One tile or several, or None if the source is small and roughly square.
    """
    is_long = max(width, height) > max(2 * min(width, height), Input().width)
    if width * height < _MIN_SOURCE_PIXELS and not is_long:
        return None
    source_tiles = width * height / TILE_SIDE_PX**2
    area_tiles = np.clip(source_tiles / MAX_DOWNSCALING**2, 1, MAX_TILE_COUNT)
    scale = min(math.sqrt(area_tiles / source_tiles), _MAX_INPUT_SIDE_PX / max(width, height), 1)
    (rows, tile_height), (columns, tile_width) = (_split_side(s * scale) for s in (height, width))
    return Tiling(rows, columns, tile_height, tile_width)


def _split_side(side_px: float) -> tuple[int, int]:
    """Return the count and the side of tiles that cover about `side_px`, in whole patches."""
    count = max(round(side_px / TILE_SIDE_PX), 1)
    return count, max(round(side_px / count / PATCH_SIZE) * PATCH_SIZE, _MIN_TILE_SIDE_PX)
