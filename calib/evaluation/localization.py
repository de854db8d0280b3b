"""Pixel-level metrics, accumulated in histograms so that memory is independent of the dataset."""

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Mask

MAX_PRO_FALSE_POSITIVE_RATE = 0.3  # the integration limit of Bergmann et al. (2021)
_MAX_LOG_SCORE = 8.0
_BIN_COUNT = 32_000  # logarithmic: scores within 0.05% are tied


class LocalizationEvaluation:
    """Computes pixel AUROC and AUPRO (the area under the per-region overlap curve)."""

    def __init__(self) -> None:
        self._normal, self._anomalous, self._overlap = np.zeros((3, _BIN_COUNT))

    def add_image(self, scores: FloatArray, ground_truth: Mask) -> None:
        """Add the pixel `scores` of one image, and its `ground_truth` of the same shape."""
        log_scores = np.log(np.clip(scores, np.exp(-_MAX_LOG_SCORE), np.exp(_MAX_LOG_SCORE)))
        positions = (_MAX_LOG_SCORE - log_scores) * ((_BIN_COUNT - 1) / (2 * _MAX_LOG_SCORE))
        bins = positions.astype(np.int32)  # the highest score is in the first
        components = cv2.connectedComponents(ground_truth.astype(np.uint8))[1]
        labels = np.asarray(components, np.int32)[ground_truth]
        self._normal += np.bincount(bins[~ground_truth], minlength=_BIN_COUNT)
        self._anomalous += np.bincount(bins[ground_truth], minlength=_BIN_COUNT)
        # Each region has a total weight of 1, whatever its size.
        weights = 1 / np.bincount(labels)[labels]
        self._overlap += np.bincount(bins[ground_truth], weights, minlength=_BIN_COUNT)

    def compute_auroc(self) -> float | None:
        """Return the pixel AUROC, or None without both normal and anomalous pixels."""
        return self._integrate_curve(self._anomalous, 1)

    def compute_aupro(self) -> float | None:
        """Return AUPRO, normalized to [0, 1], or None without both kinds of pixel."""
        return self._integrate_curve(self._overlap, MAX_PRO_FALSE_POSITIVE_RATE)

    def _integrate_curve(self, histogram: FloatArray, limit: float) -> float | None:
        """Return the mean recall of `histogram` over false positive rates from 0 to `limit`."""
        if not (histogram.any() and self._normal.any()):
            return None
        rates, recalls = (np.append(0, h.cumsum() / h.sum()) for h in (self._normal, histogram))
        recalls = np.append(recalls[rates < limit], np.interp(limit, rates, recalls))
        rates = np.append(rates[rates < limit], limit)
        return float(np.diff(rates) @ (recalls[1:] + recalls[:-1]) / (2 * limit))
