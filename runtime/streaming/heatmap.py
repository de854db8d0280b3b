"""Heatmap statistics and geometry. Cell values are in score units: 1 is the threshold."""

from dataclasses import replace

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Mask
from ood_edge.runtime.results import Box, Result

# A frame's distance is the power mean of its patch distances with this exponent: a soft maximum.
# One patch of 256 still contributes 0.57 of its distance, but no single patch's flicker determines
# the score.
POWER_MEAN_EXPONENT = 10
MASKED_SCORE = 0.05  # a masked cell is zero except for rounding error


def compute_power_mean(heatmap: FloatArray) -> float:
    """Return the frame score of `heatmap`: its power mean with exponent `POWER_MEAN_EXPONENT`."""
    return float(
        np.mean(heatmap.astype(np.float64) ** POWER_MEAN_EXPONENT) ** (1 / POWER_MEAN_EXPONENT)
    )


def replace_heatmap(result: Result, heatmap: FloatArray) -> Result:
    """Return `result` with `heatmap`, and with its score scaled as the power mean is."""
    assert result.score is not None and result.heatmap is not None
    score = result.score * compute_power_mean(heatmap) / compute_power_mean(result.heatmap)
    return replace(result, status="ood" if score > 1 else "normal", score=score, heatmap=heatmap)


def compute_background_level(heatmap: FloatArray) -> float:
    """Return the median of the unmasked cells, or 0 if all are masked."""
    unmasked = heatmap[heatmap > MASKED_SCORE]
    return float(np.median(unmasked)) if unmasked.size else 0


def compute_peak_threshold(heatmap: FloatArray) -> float:
    """Return the midpoint of 1 and the peak, or the peak if it is below 1.

    A threshold of 1 would be too low, because attention also raises the cells around an anomaly.
    """
    peak = float(heatmap.max())
    return min((1 + peak) / 2, peak)


def dilate_mask(cells: Mask, iterations: int) -> Mask:
    """Dilate `cells` with a 3×3 kernel, `iterations` times."""
    return np.asarray(
        cv2.dilate(cells.astype(np.uint8), np.ones((3, 3)), iterations=iterations) > 0
    )


def select_connected_cells(cells: Mask, seeds: Mask) -> Mask:
    """Return the connected components of `cells` that contain a cell of `seeds`."""
    labels = cv2.connectedComponents(cells.astype(np.uint8))[1]
    return np.isin(labels, labels[seeds & cells])


def find_peak_box(heatmap: FloatArray, area: Box) -> Box | None:
    """Return the bounding box of the high-scoring component that contains the peak.

    Args:
        heatmap: Patch scores, shape (rows, columns).
        area: The region of the frame that `heatmap` covers, in pixels.

    Returns:
        The box in frame pixels, or None if no cell exceeds 1.
    """
    if heatmap.max() <= 1:
        return None
    component = select_connected_cells(
        heatmap >= compute_peak_threshold(heatmap), heatmap == heatmap.max()
    )
    column, row, columns, rows = cv2.boundingRect(component.astype(np.uint8))
    cell_height, cell_width = area.height / heatmap.shape[0], area.width / heatmap.shape[1]
    left, top = round(column * cell_width), round(row * cell_height)
    right, bottom = round((column + columns) * cell_width), round((row + rows) * cell_height)
    return Box(area.x + left, area.y + top, right - left, bottom - top)
