"""What the patch head learns about each position of a fixed view."""

from collections.abc import Callable, Iterable

import cv2
import numpy as np

from ood_edge.calib.heads.statistics import find_nearest_center
from ood_edge.export.heads.mahalanobis import MahalanobisGraph
from ood_edge.runtime.arrays import FloatArray
from ood_edge.runtime.streaming.heatmap import compute_power_mean

# The weight of a stable position. A removed object then scores about as high as an added one.
MAX_WEIGHT = 1.4
# Relative to the least threshold: the root of the excess at which a position counts as unstable,
# and the persistent distance above which a position gets a higher threshold.
_UNSTABLE_EXCESS_RATIO = 1.1
_PERSISTENT_DISTANCE_RATIO = 0.72
_EXCESS_QUANTILE = 0.98
# Water and foliage are never static, so they raise even this quantile. Traffic does not: it may
# appear anywhere, so it sets the threshold of the whole view.
_PERSISTENT_QUANTILE = 0.1


def estimate_weights_and_scales(
    read_frames: Callable[[], Iterable[FloatArray]],
    clusters: MahalanobisGraph,
    min_threshold: float,
) -> tuple[FloatArray, FloatArray]:
    """Return the `weights` and `scales` of `Positions`.

    Args:
        read_frames: Yields the patch features of normal frames, each of shape (rows, columns, D).
        clusters: Fitted on such frames.
        min_threshold: The head's least threshold, as a distance.
    """
    center, whitening = clusters.center.astype(np.float32), clusters.whitening.astype(np.float32)
    means = (clusters.means.astype(np.float32) - center) @ whitening
    feature_sum: FloatArray = np.zeros(1, np.float32)
    frame_count = 0
    for frame in read_frames():
        feature_sum, frame_count = feature_sum + frame, frame_count + 1
    own_means = (feature_sum / frame_count - center) @ whitening
    nearest, excess = np.empty((2, frame_count, *own_means.shape[:2]), np.float32)
    for index, frame in enumerate(read_frames()):
        rows = (frame - center).reshape(-1, len(center)) @ whitening
        residuals = rows - means[find_nearest_center(rows, means)]
        nearest[index] = (residuals**2).sum(axis=1).reshape(frame.shape[:2])
        excess[index] = ((rows.reshape(frame.shape) - own_means) ** 2).sum(axis=2) - nearest[index]

    excess_tail = cv2.dilate(np.quantile(excess, _EXCESS_QUANTILE, axis=0), np.ones((3, 3)))
    instability = excess_tail / (_UNSTABLE_EXCESS_RATIO * min_threshold) ** 2
    levels = np.sqrt(np.quantile(nearest, _PERSISTENT_QUANTILE, axis=0)) / min_threshold
    scales = np.maximum(cv2.blur(levels, (3, 3)) / _PERSISTENT_DISTANCE_RATIO, 1)
    # A view with more distinct patches than clusters must also stay well below the least threshold.
    scales *= max(compute_power_mean(levels / scales) / _PERSISTENT_DISTANCE_RATIO, 1)
    return MAX_WEIGHT / np.maximum(instability, 1).ravel(), scales.ravel()
