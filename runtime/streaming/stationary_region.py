"""Tracking of a stationary anomaly's region, so that it does not hide other anomalies."""

import numpy as np

from ood_edge.runtime.arrays import FloatArray, Mask
from ood_edge.runtime.streaming.heatmap import (
    compute_background_level,
    compute_peak_threshold,
    compute_power_mean,
    dilate_mask,
    select_connected_cells,
)

MIN_STATIONARY_S = 3.0
_MIN_IOU = 0.6  # intersection over union of the cells above the threshold
_DILATION_CELLS = 2
# A stationary anomaly raises the whole heatmap slightly. A new anomaly must exceed that level by
# this factor.
_RESIDUAL_MARGIN = 1.15


class StationaryRegionTracker:
    """An anomaly's high-scoring cells, and the time since which they have not moved."""

    def __init__(self, heatmap: FloatArray, time_s: float) -> None:
        self._threshold = compute_peak_threshold(heatmap)
        self._cells = heatmap >= self._threshold
        self._dilated_cells = dilate_mask(self._cells, _DILATION_CELLS)
        self._start_s = time_s
        self._residual_score = compute_power_mean(self._mask_cells(heatmap, self._dilated_cells))

    def is_unmoved(self, heatmap: FloatArray) -> bool:
        """Return whether the high-scoring cells of `heatmap` still coincide with the region."""
        if heatmap.shape != self._cells.shape:  # another model was loaded
            return False
        current_cells = heatmap >= self._threshold
        return bool(
            (current_cells & self._cells).sum() >= _MIN_IOU * (current_cells | self._cells).sum()
        )

    def is_stationary(self, time_s: float) -> bool:
        """Return whether the region is at least `MIN_STATIONARY_S` old at `time_s`."""
        return time_s - self._start_s >= MIN_STATIONARY_S

    def is_present(self, heatmap: FloatArray) -> bool:
        """Return whether at least half of the region's cells still reach its threshold."""
        return heatmap.shape == self._cells.shape and bool(
            (heatmap[self._cells] >= self._threshold).mean() >= 0.5
        )

    def split_heatmap(
        self, heatmap: FloatArray, include_connected: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Split `heatmap` into the region's part and the residual, each with the other masked.

        Args:
            heatmap: Patch scores, shape (rows, columns).
            include_connected: Whether the region also gets the high-scoring cells connected to it,
                such as those of a stationary person who starts to walk.
        """
        region = self._dilated_cells
        if include_connected:
            region = region | dilate_mask(
                select_connected_cells(heatmap >= self._threshold, self._cells), _DILATION_CELLS
            )
        residual = self._mask_cells(heatmap, region) / max(
            1, _RESIDUAL_MARGIN * self._residual_score
        )
        return self._mask_cells(heatmap, ~region), residual

    @staticmethod
    def _mask_cells(heatmap: FloatArray, cells: Mask) -> FloatArray:
        return np.where(cells, min(compute_background_level(heatmap), 1), heatmap)
