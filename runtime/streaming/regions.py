"""The anomalous regions of a heatmap, as boxes and as a mask in source pixels."""

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, IntArray, Mask
from ood_edge.runtime.results import Box, Region
from ood_edge.runtime.streaming.heatmap import compute_background_level, compute_peak_threshold

_UPSAMPLING = 5  # odd, so that each cell's center keeps its value
_MAX_SEED_THRESHOLD = 1.5  # so that a weaker anomaly is not hidden by a much stronger one
_MIN_DEPTH_FRACTION = 0.25  # a region extends at least this far from the peak to the median cell


def find_regions(heatmap: FloatArray, area: Box) -> tuple[Region, ...]:
    """Return the anomalous regions, highest score first. The frame must be anomalous.

    Args:
        heatmap: Patch scores, shape (rows, columns).
        area: The part of the frame that `heatmap` covers, in pixels.
    """
    scores, is_anomalous = _segment_heatmap(heatmap)
    y_edges, x_edges = _compute_pixel_edges(scores, area)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_anomalous.view(np.uint8))
    regions = []
    for label, (column, row, columns, rows, _) in enumerate(statistics[1:].tolist(), 1):
        window = slice(row, row + rows), slice(column, column + columns)
        is_member = labels[window] == label
        ys, xs = y_edges[row : row + rows + 1], x_edges[column : column + columns + 1]
        if pixel_count := int(np.diff(ys) @ is_member @ np.diff(xs)):
            box = Box(*map(int, (xs[0], ys[0], xs[-1] - xs[0], ys[-1] - ys[0])))
            regions.append(Region(box, pixel_count, float(scores[window][is_member].max())))
    return tuple(sorted(regions, key=lambda region: -region.score))


def render_mask(heatmap: FloatArray, area: Box, size: tuple[int, int]) -> Mask:
    """Return the pixels of `find_regions(heatmap, area)` in a frame of `size` (width, height)."""
    scores, is_anomalous = _segment_heatmap(heatmap)
    heights, widths = map(np.diff, _compute_pixel_edges(scores, area))
    mask = np.zeros(size[::-1], bool)
    mask[area.y : area.y + area.height, area.x : area.x + area.width] = is_anomalous.repeat(
        widths, axis=1
    ).repeat(heights, axis=0)
    return mask


def _segment_heatmap(heatmap: FloatArray) -> tuple[FloatArray, Mask]:
    """Return the bilinearly upsampled heatmap, and which of its cells belong to a region."""
    scores = np.asarray(cv2.resize(heatmap, None, fx=_UPSAMPLING, fy=_UPSAMPLING), np.float32)
    # Another head may have flagged the frame. Its region is then around the peak, however low.
    peak, background = float(heatmap.max()), compute_background_level(heatmap)
    relative_threshold = peak - _MIN_DEPTH_FRACTION * (peak - background)
    threshold = min(compute_peak_threshold(heatmap), relative_threshold, _MAX_SEED_THRESHOLD)
    is_anomalous = scores > threshold
    if threshold < _MAX_SEED_THRESHOLD:
        return scores, is_anomalous
    # Attention raises the cells around an anomaly, so each ends halfway between 1 and its own peak.
    label_count, labels = cv2.connectedComponents(is_anomalous.view(np.uint8))
    for label in range(1, label_count):
        is_member = labels == label
        is_anomalous[is_member] = scores[is_member] > compute_peak_threshold(scores[is_member])
    return scores, is_anomalous


def _compute_pixel_edges(scores: FloatArray, area: Box) -> tuple[IntArray, IntArray]:
    """Return the y and x coordinates of the boundaries between the cells of `scores`."""
    rows, columns = scores.shape
    return (
        area.y + (np.arange(rows + 1) * area.height + rows // 2) // rows,
        area.x + (np.arange(columns + 1) * area.width + columns // 2) // columns,
    )
