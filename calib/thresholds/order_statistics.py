"""Thresholds for independent images, from order statistics alone.

A new normal image exceeds the i-th largest of n cross-validated scores with probability
i / (n + 1), whatever their distribution.
"""

import math

import numpy as np

from ood_edge.runtime.arrays import FloatArray

MIN_MEASURED_COUNT = 10  # with fewer distinct images, the threshold comes from augmentations
# The augmentations of a few images say nothing about a rate below this.
MIN_AUGMENTED_RATE = 0.05
# The probability that the largest of the normal scores counts as an outlier, in a heavy tail.
_OUTLIER_SIGNIFICANCE = 0.05
_IMAGES_PER_OUTLIER, _MAX_OUTLIER_COUNT = 20, 5


def count_outliers(scores: FloatArray) -> int:
    """Count the largest of the positive `scores` that a gap separates from all the others.

    Such an image is probably mislabeled, and would raise the threshold above most defects.
    """
    log_scores = np.sort(np.log(scores))[::-1]
    max_count = min(math.ceil(len(scores) / _IMAGES_PER_OUTLIER), _MAX_OUTLIER_COUNT)
    gaps = -np.diff(log_scores[: max_count + len(scores) // 2 + 1])
    # In an exponential tail, i × the i-th gap are independent, with the tail's scale as their mean.
    # A gap exceeds c times the mean of m others with probability (1 + c / m)⁻ᵐ.
    spacings = (gaps * np.arange(1, len(gaps) + 1))[max_count:]
    max_gap = spacings.sum() * (_OUTLIER_SIGNIFICANCE ** (-1 / len(spacings)) - 1)
    return int(max(np.flatnonzero(gaps[:max_count] > max_gap), default=-1)) + 1


def select_threshold(scores: FloatArray, false_alarm_rate: float) -> float:
    """Return the order statistic for `false_alarm_rate`, or the largest that is no outlier.

    Outliers limit the threshold, but keep their ranks: one may be a rare normal image. `scores` has
    at least MIN_MEASURED_COUNT values.
    """
    quantile = np.quantile(scores, 1 - false_alarm_rate, method="weibull")
    return float(min(quantile, np.sort(scores)[-1 - count_outliers(scores)]))
