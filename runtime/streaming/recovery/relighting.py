"""Rendering of a frame in unknown light as the reference, except where its structure differs."""

from dataclasses import dataclass

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Pixels
from ood_edge.runtime.streaming.heatmap import dilate_mask, select_connected_cells
from ood_edge.runtime.streaming.scene_change import BRIGHTNESS_OFFSET

_FIT_SIZE = 56, 56
# At that size, for each iteration. The first field is nearly constant, so that it cannot absorb a
# large object; the last is still too smooth for an object's edges.
_FIELD_SIGMAS_PX = 16, 8, 4, 3
_OUTLIER_SCALE = 0.06  # a log residual of this size gets a quarter of the weight
_RIDGE = 1e-5
# A pixel differs if its local difference exceeds this many times the median, or this log ratio,
# plus a fraction of the local contrast, which no model of the light reproduces exactly.
_NOISE_MULTIPLIER, _MIN_DIFFERENCE, _CONTRAST_FRACTION = 3.0, 0.04, 0.35
_SEED_RATIO = 2.0  # a region counts only if it differs this many times as much somewhere
_FLICKER_SIZE, _MAX_FLICKER = (14, 14), 0.12
_COLOR_SIGMA_PX = 6
_EXPONENT_RANGE = 0.5, 2.0


@dataclass(frozen=True, eq=False)
class Relighting:
    """How the reference looks in a new light: a function of its colors, plus a smooth field.

    All arrays have the reference's height and width, and luminance is logarithmic.
    """

    expected: FloatArray  # the luminance of the reference in the new light
    tolerance: FloatArray
    exponent: float  # converts contrast in the new light to the reference's
    base: FloatArray  # the local color ratio of the reference to luminance ** `exponent`

    @classmethod
    def fit(cls, image: Pixels, reference: Pixels) -> "Relighting":
        """Fit the light of `image`, with any object in it as an outlier."""
        luminance = _compute_log_luminance(image)
        expected = _predict_luminance(luminance, reference)
        difference = _compare_locally(luminance, expected)
        # Sensor noise is constant in gray levels, so its log ratio is larger in the dark.
        levels = np.exp(_blur(expected, (5, 5)))
        noise = np.median(difference * levels) / levels
        tolerance = np.maximum(_NOISE_MULTIPLIER * noise, _MIN_DIFFERENCE)
        tolerance += _CONTRAST_FRACTION * _blur(_measure_contrast(expected), (5, 5))

        differs = dilate_mask(difference > tolerance, 2)
        weights = np.where(differs, np.float32(1e-3), np.float32(1))
        reference_contrast, contrast = (
            np.average(_measure_contrast(plane), weights=weights)
            for plane in (_compute_log_luminance(reference), luminance)
        )
        exponent = float(np.clip(reference_contrast / (contrast + 1e-6), *_EXPONENT_RANGE))
        offsets = (
            np.log(reference + np.float32(BRIGHTNESS_OFFSET)) - exponent * luminance[..., None]
        )
        offsets[differs] = np.median(offsets, axis=(0, 1))  # for the inside of a large object
        base = np.exp(average_locally(offsets, weights[..., None], _COLOR_SIGMA_PX))
        return cls(expected, tolerance, exponent, base)

    def apply(self, image: Pixels, reference: Pixels) -> Pixels:
        """Return `reference`, with the relit `image` where their structure differs."""
        luminance = _compute_log_luminance(image)
        luminance -= _estimate_flicker(luminance - self.expected)
        ratios = _compare_locally(luminance, self.expected) / self.tolerance
        if ratios.max() <= _SEED_RATIO:
            return reference
        differs = select_connected_cells(ratios > 1, ratios > _SEED_RATIO)
        weights = _blur(cv2.dilate(differs.astype(np.float32), np.ones((5, 5))), (5, 5))
        gains = cv2.merge([np.exp(self.exponent * luminance)] * 3)
        relit = cv2.convertScaleAbs(np.maximum(self.base * gains - BRIGHTNESS_OFFSET, 0))
        return np.asarray(cv2.blendLinear(relit, reference, weights, 1 - weights), np.uint8)


def average_locally(values: FloatArray, weights: FloatArray, sigma: float) -> FloatArray:
    """Return the weighted Gaussian average of `values` around each pixel."""
    weighted, total = (cv2.GaussianBlur(v, (0, 0), sigma) for v in (values * weights, weights))
    return np.asarray(weighted / total.reshape(weights.shape), np.float32)


def shrink_plane(pixels: "cv2.typing.MatLike", size: tuple[int, int]) -> FloatArray:
    """Return the block means of `pixels`, at `size` (width, height)."""
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.float32)


def _predict_luminance(luminance: FloatArray, reference: Pixels) -> FloatArray:
    """Regress `luminance` on the reference's colors, by iteratively reweighted least squares."""
    colors = np.log(reference + np.float32(BRIGHTNESS_OFFSET))
    colors -= colors.mean()
    height, width = luminance.shape
    xy = np.dstack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)))
    products = colors * np.roll(colors, 1, axis=2)
    terms = np.dstack([colors, colors**2, products, xy, xy**2]).astype(np.float32)
    small = np.dstack([shrink_plane(plane, _FIT_SIZE) for plane in (*cv2.split(terms), luminance)])
    weights = np.ones((*_FIT_SIZE, 1), np.float32)
    for sigma in _FIELD_SIGMAS_PX:
        means = average_locally(small, weights, sigma)
        rows = (small - means).reshape(-1, small.shape[2])
        gram = rows.T @ (rows * weights.reshape(-1, 1)) / weights.sum()
        ridge = _RIDGE * np.eye(len(gram) - 1, dtype=np.float32)
        slopes = np.linalg.solve(gram[:-1, :-1] + ridge, gram[:-1, -1])
        coefficients = np.concatenate([-slopes, np.ones(1, np.float32)])
        residuals = (rows @ coefficients).reshape(weights.shape)
        scale = max(_OUTLIER_SCALE, 3 * float(np.median(abs(residuals))))
        weights = np.asarray(1 / (1 + (residuals / scale) ** 2) ** 2, np.float32)
    field = cv2.resize(means @ coefficients, luminance.shape[::-1])
    return np.asarray(field + terms @ slopes, np.float32)


def _measure_contrast(luminance: FloatArray) -> FloatArray:
    return np.abs(_blur(luminance, (3, 3)) - _blur(luminance, (9, 9)))


def _estimate_flicker(residuals: FloatArray) -> FloatArray:
    """Return the part of `residuals` that is automatic exposure, or a faint and smooth change."""
    blocks = shrink_plane(residuals, _FLICKER_SIZE)
    median = np.median(blocks)
    local = np.clip(cv2.medianBlur(blocks, 5), median - _MAX_FLICKER, median + _MAX_FLICKER)
    return np.asarray(cv2.resize(local, residuals.shape[::-1]), np.float32)


def _compare_locally(first: FloatArray, second: FloatArray) -> FloatArray:
    return _blur(abs(_blur(first - second, (3, 3))), (5, 5))


def _compute_log_luminance(image: Pixels) -> FloatArray:
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    return np.asarray(np.log(gray + np.float32(BRIGHTNESS_OFFSET)))


def _blur(values: "cv2.typing.MatLike", window: tuple[int, int]) -> FloatArray:
    return np.asarray(cv2.blur(values, window), np.float32)
