"""A simulated outdoor time-lapse: sun, shadows, clouds, fog, dusk, floodlights and sensor noise."""

from dataclasses import dataclass

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Mask, Pixels

IMAGES_PER_DAY = 72
_DISPLAY_GAMMA = 2.2


@dataclass(frozen=True)
class Cutout:
    """An object to paste into a frame."""

    rgb: Pixels
    mask: Mask

    def paste(self, frame: Pixels, height: int, rng: np.random.Generator) -> Pixels:
        """Return `frame` with the object, `height` pixels high, in its lower two thirds."""
        width = max(round(height * self.mask.shape[1] / self.mask.shape[0]), 1)
        rgb, alpha = (
            cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA)
            for plane in (self.rgb, self.mask.astype(np.float32))
        )
        y = rng.integers(len(frame) // 3, len(frame) - height)
        x = rng.integers(frame.shape[1] - width)
        pasted = frame.copy()
        window = pasted[y : y + height, x : x + width]
        window[:] = window * (1 - alpha[..., None]) + rgb * alpha[..., None]
        return pasted


def extract_cutout(frame: Pixels, background: Pixels) -> Cutout:
    """Cut out the largest region in which `frame` differs from `background`."""
    differs = (cv2.absdiff(frame, background).max(axis=2) > 40).astype(np.uint8)
    differs = cv2.morphologyEx(differs, cv2.MORPH_OPEN, np.ones((3, 3)))
    differs = cv2.morphologyEx(differs, cv2.MORPH_CLOSE, np.ones((15, 15)))
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(differs)
    label = 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()
    x, y, width, height, _ = statistics[label]
    window = slice(y, y + height), slice(x, x + width)
    return Cutout(frame[window], labels[window] == label)


def illuminate_frame(rgb: Pixels, index: int) -> Pixels:
    """Return the daylight frame `rgb` as image `index` of a time-lapse that starts at midnight."""
    day, step = divmod(index, IMAGES_PER_DAY)
    hour = 24 * step / IMAGES_PER_DAY
    weather, rng = np.random.default_rng([1, day]), np.random.default_rng([2, index])
    cloudiness, fog = weather.uniform(0, 1), 0.25 * weather.uniform(0, 1) ** 3
    height, width = rgb.shape[:2]

    elevation = np.sin((hour - 6) * np.pi / 12)
    daylight = 1 / (1 + np.exp(-elevation * 25))
    sunlight = max(elevation, 0) ** 0.5 * (rng.uniform() > cloudiness)
    shadow_shift = round(width * hour / 24)
    shadows = _generate_field(np.random.default_rng(3), (2 * width, height), 9)
    is_sunlit = np.clip(6 * shadows[:, shadow_shift : shadow_shift + width] + 3, 0, 1)
    clouds = np.exp(0.25 * cloudiness * _generate_field(rng, (width, height), 4))
    warmth = 0.3 * np.exp(-((elevation / 0.25) ** 2)) + rng.normal(0, 0.04)
    light = daylight * clouds * (0.4 + 1.2 * sunlight * is_sunlit) * np.exp([warmth, 0, -warmth])
    if daylight < 0.5:
        ys, xs = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j][..., None]
        lamps = [(0.25, 0.6, (1, 0.6, 0.25)), (0.7, 0.7, (0.9, 1, 1))]
        for x, y, color in lamps[: 2 if hour > 12 else 1]:  # one is switched off at midnight
            light += 0.04 * np.array(color) / (1 + ((xs - x) ** 2 + (ys - y) ** 2) / 0.05) ** 1.5

    radiance = (rgb / 255) ** _DISPLAY_GAMMA * (light + 0.001)
    radiance = (1 - fog) * radiance + fog * radiance.mean()
    gain = min(0.2 / radiance.mean(), 12) * np.exp(rng.normal(0, 0.1))
    pixels = 255 * np.clip(gain * radiance, 0, 1) ** (1 / _DISPLAY_GAMMA)
    sway = weather.normal(0, 0.002 * width, (2, 1)) + rng.normal(0, 0.0005 * width, (2, 1))
    pixels = cv2.warpAffine(
        pixels, np.hstack([np.eye(2), sway]), (width, height), borderMode=cv2.BORDER_REFLECT
    )
    pixels += rng.normal(0, 1 + gain / 2, pixels.shape)
    jpeg = cv2.imencode(
        ".jpg", pixels.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 80]
    )
    return cv2.imdecode(jpeg[1], cv2.IMREAD_COLOR)


def _generate_field(rng: np.random.Generator, size: tuple[int, int], cell_count: int) -> FloatArray:
    noise = rng.normal(0, 1, (cell_count, cell_count))
    return cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)[..., None]
