"""Threshold estimation from held-out normal scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ood_edge.calib.thresholds.order_statistics import select_threshold
from ood_edge.runtime.arrays import FloatArray
from ood_edge.runtime.model.card import HeadCard

# An empirical quantile with fewer scores than this above it is mostly sampling noise.
MIN_EXCEEDANCES = 5
# Heads are aligned at this exceedance rate, whose quantile even a small sample estimates well.
_ALIGNMENT_RATE = 0.05
# For fewer images than that rate needs, the tail is inferred from the central 70% of the scores.
_CENTRAL_QUANTILES = 0.15, 0.85
# The least log(tail quantile / median). Identical frames would give a head an unbounded power.
_MIN_LOG_WIDTH = 0.02


@dataclass(frozen=True)
class HeadScale:
    """The fields of `ScaledHead` that calibration determines."""

    threshold: float
    power: float
    solo_factor: float
    is_averaged: bool


def compute_min_supported_rate(sample_count: int) -> float:
    """Return the lowest false-alarm rate that `sample_count` scores give without extrapolation."""
    return min(MIN_EXCEEDANCES / (sample_count + 1), 0.5)


def estimate_threshold(scores: FloatArray, false_alarm_rate: float) -> float:
    """Estimate the score that a new normal sample exceeds with probability `false_alarm_rate`.

    The i-th largest of n scores is exceeded with probability i / (n + 1). Beyond the rate that the
    sample supports, the log scores get an exponential tail, whose scale is the mean excess of the
    top tenth.

    Args:
        scores: Positive cross-validated scores, shape (sample_count,).
        false_alarm_rate: Exceedance probability, in (0, 1).
    """
    log_scores = np.sort(np.log(scores))
    supported_rate = max(false_alarm_rate, compute_min_supported_rate(len(log_scores)))
    tail = log_scores[-max(len(log_scores) // 10, MIN_EXCEEDANCES) - 1 :]
    tail_scale = (tail[1:] - tail[0]).mean()
    log_quantile = np.quantile(log_scores, 1 - supported_rate, method="weibull")
    return float(np.exp(log_quantile + tail_scale * np.log(supported_rate / false_alarm_rate)))


def estimate_view_threshold(
    distances: FloatArray, min_threshold: float, false_alarm_rate: float, duration_s: float
) -> float:
    """Return the quantile of a view's held-out `distances`, but at least its least threshold.

    A static view varies less while it is fitted than it will later, however its frames are held
    out. `min_threshold` allows for that at a rate of 1%, and rises by a tenth for each tenth of it.
    The quantile has the traffic margin of a video of `duration_s`, which is 0 for images.
    """
    floor = min_threshold * (0.01 / false_alarm_rate) ** 0.04
    quantile = estimate_threshold(distances, false_alarm_rate)
    return float(max(quantile * compute_traffic_margin(duration_s), floor))


def compute_traffic_margin(duration_s: float) -> float:
    """Return a threshold factor for the traffic that a video of `duration_s` does not show.

    Its time blocks share their passers-by, so held-out frames score lower than later ones will.
    """
    return 1 + 0.2 / float(np.sqrt(max(duration_s, 1))) if duration_s else 1


def compute_duration_margin(duration_s: float, is_moving: bool) -> float:
    """Return a threshold factor for the slow drift that a video of `duration_s` does not show.

    It decays like a standard error: 1.16 for 5 s, 1.06 for 40 s, 1.01 for 20 minutes. It is about
    twice what later normal frames of four fixed cameras needed. A moving view also reveals scenery
    that was not in the dataset, and gets twice the margin.
    """
    return 1 + (0.7 if is_moving else 0.35) / float(np.sqrt(max(duration_s, 1)))


def estimate_augmented_threshold(
    scores: FloatArray, frame_count: int, false_alarm_rate: float
) -> float:
    """Estimate a threshold from the scores of `frame_count` frames, then of any augmentations.

    The camera is assumed to be perturbed half of the time. The two groups are estimated separately,
    since the gap between them would be mistaken for a heavy tail. Augmentations are drawn from
    bounded ranges, so their tail is not extrapolated beyond 1%.
    """
    threshold = estimate_threshold(scores[:frame_count], false_alarm_rate)
    if len(scores) == frame_count:
        return threshold
    return max(
        threshold,
        estimate_threshold(scores[frame_count:], float(np.clip(2 * false_alarm_rate, 0.01, 0.5))),
    )


def fuse_scores(distances: Sequence[FloatArray], scales: Sequence[HeadScale]) -> FloatArray:
    """Return the frames' scores from each head's `distances` (N,), as `ScaledHead` describes."""
    pairs = [((d / s.threshold) ** s.power, s) for d, s in zip(distances, scales, strict=True)]
    terms = [scores * scale.solo_factor for scores, scale in pairs]
    if averaged := [scores for scores, scale in pairs if scale.is_averaged]:
        terms.append(np.prod(averaged, axis=0) ** (1 / len(averaged)))
    return np.asarray(np.max(terms, axis=0))


def calibrate_heads(
    distances: Sequence[FloatArray],
    cards: Sequence[HeadCard],
    false_alarm_rate: float,
    view_frame_count: int | None = None,
) -> list[HeadScale]:
    """Put the heads on a common scale, on which `false_alarm_rate` of normal frames exceed 1.

    The scores (d / t)ᵖ have the first head's median and upper tail, except for their threshold
    offsets, which are in units of log(tail quantile / median).

    Args:
        distances: Each head's held-out distances.
        cards: Each head's threshold offset, and whether it is averaged.
        false_alarm_rate: Exceedance probability, in (0, 1).
        view_frame_count: For a view, the `frame_count` of `estimate_augmented_threshold`. None for
            independent images, whose threshold is never extrapolated.
    """
    medians = np.array([np.median(d[:view_frame_count]) for d in distances])
    tails = [_estimate_tail_quantile(d, view_frame_count) for d in distances]
    log_widths = np.maximum(np.log(tails / medians), _MIN_LOG_WIDTH)

    def create_scales(threshold: float) -> list[HeadScale]:
        scales = []
        for card, median, log_width in zip(cards, medians, log_widths, strict=True):
            power = float(log_widths[0] / log_width)
            head_threshold = float(median * np.exp(log_width) * threshold ** (1 / power))
            solo_factor = float(np.exp(-log_widths[0] * card.threshold_offset))
            if not card.is_averaged:  # its offset is then part of its threshold
                head_threshold, solo_factor = head_threshold / solo_factor ** (1 / power), 1
            scales.append(HeadScale(head_threshold, power, solo_factor, card.is_averaged))
        return scales

    scores = fuse_scores(distances, create_scales(1))
    if view_frame_count is None:
        return create_scales(select_threshold(scores, false_alarm_rate))
    return create_scales(estimate_augmented_threshold(scores, view_frame_count, false_alarm_rate))


def _estimate_tail_quantile(distances: FloatArray, view_frame_count: int | None) -> float:
    """Estimate the distance that _ALIGNMENT_RATE of normal frames exceed."""
    if view_frame_count is not None:
        return estimate_augmented_threshold(distances, view_frame_count, _ALIGNMENT_RATE)
    if compute_min_supported_rate(len(distances)) <= _ALIGNMENT_RATE:
        return estimate_threshold(distances, _ALIGNMENT_RATE)
    low, high = np.quantile(distances, _CENTRAL_QUANTILES)
    z_low, z_high, z_tail = map(NormalDist().inv_cdf, (*_CENTRAL_QUANTILES, 1 - _ALIGNMENT_RATE))
    return float(np.median(distances) * (high / low) ** (z_tail / (z_high - z_low)))
