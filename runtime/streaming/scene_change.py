"""Detection of scene changes: the camera no longer shows the fitted view."""

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Mask, Pixels
from ood_edge.runtime.model.card import ModelCard
from ood_edge.runtime.results import Result
from ood_edge.runtime.streaming.heatmap import compute_background_level

_TILES_PER_SIDE = 4
_HIGH_PASS_SIDE = 64
_MIN_TEXTURE_STD = 1.5  # high-pass gray levels; noise and gradients are below this
# A person who fills the center of the image occludes about half of its tiles.
_MIN_MISMATCH_FRACTION = 0.8
TILE_CORRELATION_THRESHOLD = 0.5  # at or below this, a tile no longer matches its reference
# Ratio of the median patch score to the frame score. A local anomaly keeps it below 0.75.
_MIN_BACKGROUND_RATIO = 0.87
_MAX_BACKGROUND_LEVEL = 1.2  # attention spreads even a large local anomaly less than this
# Margins beyond every fitted lighting range, in the units of `compute_lighting_descriptor`: three
# times darker or brighter, and the loss of color in infrared mode.
_BRIGHTNESS_MARGIN = 1.1
_SATURATION_MARGIN = 0.6
BRIGHTNESS_OFFSET = 8.0  # added before the logarithm, in gray levels
_HYSTERESIS_FACTOR = 0.9
LOW_RECOMPUTED_FRACTION = 0.25  # below this, the image is checked only at intervals
_CHECK_INTERVAL_FRAMES = 10


def apply_high_pass(image: Pixels, side: int) -> FloatArray:
    """Resize `image` to a grayscale square of `side` pixels and subtract its Gaussian blur."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    resized = cv2.resize(gray, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)
    return np.asarray(resized - cv2.GaussianBlur(resized, (0, 0), 2), np.float32)


def split_tiles(square: FloatArray) -> FloatArray:
    """Split a square image into a 4×4 grid of tiles, shape (tile_count, rows, columns)."""
    side = len(square) // _TILES_PER_SIDE
    grid = square.reshape(_TILES_PER_SIDE, side, _TILES_PER_SIDE, side)
    return grid.swapaxes(1, 2).reshape(-1, side, side)


def find_textured_tiles(tiles: FloatArray) -> Mask:
    """Return a mask of the high-pass `tiles` that have texture, shape (tile_count,)."""
    return np.asarray(tiles.std(axis=(1, 2)) > _MIN_TEXTURE_STD)


def compute_edge_tiles(image: Pixels) -> FloatArray:
    """Return the high-pass tiles of the RGB `image`, at a resolution that noise hardly affects."""
    return split_tiles(apply_high_pass(image, _HIGH_PASS_SIDE))


def has_structure(image: Pixels) -> bool:
    """Return whether at least a quarter of `image` has texture, which darkness and fog remove."""
    return bool(find_textured_tiles(compute_edge_tiles(image)).sum() >= _TILES_PER_SIDE)


def compute_lighting_descriptor(image: Pixels) -> FloatArray:
    """Return the log median brightness and half the log 90th-percentile saturation, shape (2,).

    A local anomaly has little effect on either.
    """
    blocks = np.sort(cv2.resize(image, (28, 28), interpolation=cv2.INTER_AREA).reshape(-1, 3))
    brightness = blocks[:, 2] + BRIGHTNESS_OFFSET
    saturation = np.sort((blocks[:, 2] - blocks[:, 0]) / brightness)[len(blocks) * 9 // 10]
    return np.array([np.log(np.median(brightness)), np.log(saturation + 0.03) / 2])


def is_lighting_unlearned(
    lighting: FloatArray, lighting_ranges: FloatArray, margin_factor: float = 1
) -> bool:
    """Return whether `lighting` is far outside each of `lighting_ranges`, shape (modes, 3, 2)."""
    brightness_deficit, saturation_deficit = (lighting_ranges[:, 0] - lighting).T
    brightness_distance = np.maximum(brightness_deficit, lighting[0] - lighting_ranges[:, 2, 0])
    return bool(
        np.all(
            (brightness_distance > margin_factor * _BRIGHTNESS_MARGIN)
            | (saturation_deficit > margin_factor * _SATURATION_MARGIN)
        )
    )


def is_anomalous_everywhere(result: Result, hysteresis_factor: float = 1) -> bool:
    """Return whether the typical patch of `result` is about as anomalous as the frame."""
    if result.heatmap is None:
        return False
    limit = min(_MAX_BACKGROUND_LEVEL, _MIN_BACKGROUND_RATIO * max(result.score or 0, 1))
    return compute_background_level(result.heatmap) > hysteresis_factor * limit


def correlate_tiles(reference_tiles: FloatArray, tiles: FloatArray) -> FloatArray:
    """Return the correlation of each textured tile of `reference_tiles` with that of `tiles`."""
    is_textured = find_textured_tiles(reference_tiles)
    reference, current = reference_tiles[is_textured], tiles[is_textured]
    norm_products = np.sqrt((reference**2).sum(axis=(1, 2)) * (current**2).sum(axis=(1, 2)))
    return np.asarray((reference * current).sum(axis=(1, 2)) / np.maximum(norm_products, 1e-6))


class SceneChangeDetector:
    """Detects a change of the whole view.

    Any view has changed if it is anomalous everywhere. A fixed view has also changed if its
    lighting is outside every fitted lighting mode, or if most of its edges have disappeared or
    moved.

    The edge test detects a bumped camera, whose patches are each still normal. Its reference is the
    latest normal frame, so a slow pan is not detected. The reference affects no score.
    """

    def __init__(self, card: ModelCard) -> None:
        self._is_fixed_view = card.is_fixed_view
        self._lighting_ranges = np.array([mode.lighting_range for mode in card.lighting_modes])
        self._release_threshold = (1 + max(mode.median_score for mode in card.lighting_modes)) / 2
        self._reference_tiles: FloatArray | None = None
        self._frames_since_check = 0

    def has_changed(
        self, image: Pixels, result: Result, was_changed: bool, accepts_light: bool
    ) -> bool:
        """Return whether the scene has changed. If `was_changed`, the thresholds are lower.

        `accepts_light` is whether the view was recognized in its light, even if that is unlearned.
        """
        hysteresis_factor = _HYSTERESIS_FACTOR if was_changed else 1
        is_anomalous = result.status == "ood"
        score = result.score or 0
        is_elevated = is_anomalous or (was_changed and score > self._release_threshold)
        if is_elevated and is_anomalous_everywhere(result, hysteresis_factor):
            return True
        if not self._is_fixed_view:
            return False
        # A change of lighting or edges affects most patches, so while few are recomputed, a
        # periodic check is sufficient.
        self._frames_since_check += 1
        if (
            result.recomputed is not None
            and result.recomputed < LOW_RECOMPUTED_FRACTION
            and self._frames_since_check < _CHECK_INTERVAL_FRAMES
        ):
            return False
        is_changed = (
            not accepts_light
            and is_lighting_unlearned(
                compute_lighting_descriptor(image), self._lighting_ranges, hysteresis_factor
            )
        ) or self._have_edges_changed(image, is_anomalous, hysteresis_factor)
        self._frames_since_check = _CHECK_INTERVAL_FRAMES if is_changed else 0
        return is_changed

    def _have_edges_changed(
        self, image: Pixels, is_anomalous: bool, hysteresis_factor: float
    ) -> bool:
        tiles = compute_edge_tiles(image)
        mismatch_threshold = hysteresis_factor * _MIN_MISMATCH_FRACTION
        # A switch between fitted lighting modes may hide every edge, and is not a scene change.
        should_compare = is_anomalous or len(self._lighting_ranges) == 1
        if should_compare and self._compute_mismatch_fraction(tiles) >= mismatch_threshold:
            return True
        if not is_anomalous:
            self._reference_tiles = tiles
        return False

    def _compute_mismatch_fraction(self, tiles: FloatArray) -> float:
        """Return the fraction of the reference's textured tiles that `tiles` does not match."""
        if self._reference_tiles is None:
            return 0
        correlations = correlate_tiles(self._reference_tiles, tiles)
        if len(correlations) < _TILES_PER_SIDE:
            return 0
        return float((correlations <= TILE_CORRELATION_THRESHOLD).mean())
