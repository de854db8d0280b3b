"""The patches that updates accept as normal, each only near the positions where it alarmed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ood_edge.calib.heads.base import NovelRows
from ood_edge.runtime.arrays import Arrays, FloatArray, IntArray, Mask
from ood_edge.runtime.errors import DatasetError
from ood_edge.runtime.streaming.heatmap import dilate_mask

MAX_ROWS_PER_UPDATE = 768
MAX_ROW_COUNT = 4096  # at this count, they add about half to the time of a frame
_COVERAGE_RADIUS = 0.8  # each novel row is within this many thresholds of an accepted one
# If this fraction of the positions alarm in most frames, the update shows a changed view.
_CHANGED_VIEW_FRACTION = 0.25
_MIN_CHANGED_VIEW_FRAMES = 10
_MAX_BACKGROUND_DEVIATION = 1.3  # from a position's median row, in thresholds


@dataclass(frozen=True)
class AcceptedPatches:
    """Feature rows, and the positions at which each is normal."""

    rows: FloatArray = field(default_factory=lambda: np.empty((0, 0), np.float32))  # (count, D)
    positions: Mask = field(default_factory=lambda: np.empty((0, 0), bool))  # (count, P)

    @classmethod
    def unpack(cls, arrays: Arrays, prefix: str) -> "AcceptedPatches":
        """Restore the patches that `pack` stored under `prefix`, if there were any."""
        if f"{prefix}.accepted" not in arrays:
            return cls()
        return cls(arrays[f"{prefix}.accepted"], arrays[f"{prefix}.accepted_positions"])

    def pack(self, prefix: str) -> Arrays:
        """Return the arrays for a model file."""
        arrays = {f"{prefix}.accepted": self.rows, f"{prefix}.accepted_positions": self.positions}
        return arrays if len(self.rows) else {}

    def __add__(self, other: "AcceptedPatches") -> "AcceptedPatches":
        """Concatenate both, or raise DatasetError if that exceeds MAX_ROW_COUNT."""
        if not len(self.rows) or not len(other.rows):
            return self if len(self.rows) else other
        if len(self.rows) + len(other.rows) > MAX_ROW_COUNT:
            raise DatasetError(
                f"Updates can add {MAX_ROW_COUNT:,} patches to a lighting mode, and this one would "
                "exceed that, so the model is unchanged. Fit again on all the normal frames."
            )
        return AcceptedPatches(
            np.vstack([self.rows, other.rows]), np.vstack([self.positions, other.positions])
        )


def select_accepted_patches(
    frames: Sequence[NovelRows], whitening: FloatArray, grid_shape: tuple[int, int]
) -> AcceptedPatches:
    """Cover the novel rows of `frames` with as few of them as possible, by greedy k-center."""
    rows = np.concatenate([frame.rows for frame in frames])
    if not len(rows):
        return AcceptedPatches()
    z, threshold = rows @ whitening.astype(np.float32), frames[0].threshold
    position_count = grid_shape[0] * grid_shape[1]
    positions = np.array([n for f in frames if f.positions is not None for n in f.positions], int)
    if len(positions) and len(frames) >= _MIN_CHANGED_VIEW_FRAMES:
        is_persistent = np.bincount(positions, minlength=position_count) > len(frames) / 2
        if is_persistent.mean() > _CHANGED_VIEW_FRACTION:
            is_kept = _find_background_rows(z, positions, is_persistent, threshold)
            rows, z, positions = rows[is_kept], z[is_kept], positions[is_kept]

    indexes, labels = _select_centers(z, _COVERAGE_RADIUS * threshold)
    masks = np.full((len(indexes), position_count), not len(positions))
    masks[labels[: len(positions)], positions] = True
    dilated = [dilate_mask(mask.reshape(grid_shape), 1).ravel() for mask in masks]
    return AcceptedPatches(rows[indexes], np.stack(dilated))


def _find_background_rows(
    z: FloatArray, positions: IntArray, is_persistent: Mask, threshold: float
) -> Mask:
    """Select the rows of a changed view's background, and not of what passes in front of it."""
    is_background = np.zeros(len(z), bool)
    for position in np.flatnonzero(is_persistent):
        members = np.flatnonzero(positions == position)
        deviations = np.linalg.norm(z[members] - np.median(z[members], axis=0), axis=1)
        limit = max(_MAX_BACKGROUND_DEVIATION * threshold, float(np.median(deviations)))
        is_background[members] = deviations <= limit
    return is_background


def _select_centers(z: FloatArray, radius: float) -> tuple[list[int], IntArray]:
    """Return the indexes of centers among the rows `z`, and each row's nearest center."""
    norms = (z * z).sum(axis=1)
    squared_distances, labels = np.full(len(z), np.inf), np.zeros(len(z), int)
    indexes: list[int] = []
    while len(indexes) < MAX_ROWS_PER_UPDATE and squared_distances.max() > radius**2:
        index = int(squared_distances.argmax())
        to_center = norms + norms[index] - 2 * (z @ z[index])
        labels[to_center < squared_distances] = len(indexes)
        squared_distances = np.minimum(squared_distances, to_center)
        indexes.append(index)
    return indexes, labels
