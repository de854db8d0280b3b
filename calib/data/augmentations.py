"""Augmentations that simulate normal camera variation."""

from typing import cast

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Pixels

# Each is the maximum magnitude of a random change.
MAX_LOG_GAIN = 0.33  # natural log: half a stop, as auto-exposure changes when a person passes
MAX_LOG_GAMMA = 0.15  # natural log
MAX_CHANNEL_GAIN = 0.05  # relative gain of each channel
MAX_SHIFT_PX = 2.0  # at the graph's input, so about 1% of the frame
MAX_NOISE_STD = (
    3.0  # standard deviation in gray levels, after downscaling has averaged most of it out
)
MAX_POSE_SHIFT = 0.025  # a fraction of each side
JPEG_QUALITY = 40, 95


def augment_image(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Apply random exposure, white balance, noise, JPEG compression and translation to `image`."""
    size = image.shape[1], image.shape[0]
    shift = np.hstack([np.eye(2), rng.uniform(-MAX_SHIFT_PX, MAX_SHIFT_PX, (2, 1))])
    shifted = cv2.warpAffine(
        image, shift, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )
    gains = np.exp(rng.uniform(-MAX_LOG_GAIN, MAX_LOG_GAIN)) * (
        1 + rng.uniform(-MAX_CHANNEL_GAIN, MAX_CHANNEL_GAIN, 3)
    )
    tone_curve = 255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-MAX_LOG_GAMMA, MAX_LOG_GAMMA))
    noise = rng.standard_normal(image.shape, np.float32) * rng.uniform(0, MAX_NOISE_STD)
    augmented = _round_to_pixels(tone_curve[np.asarray(shifted, np.uint8)] * gains + noise)
    if rng.random() < 0.5:
        return augmented
    # Compress at twice the size: a camera's JPEG blocks are small relative to the input pixels.
    upscaled = cv2.resize(augmented, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    quality = int(rng.integers(*JPEG_QUALITY))
    _, jpeg = cv2.imencode(".jpg", upscaled[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded = cast(Pixels, cv2.imdecode(jpeg, cv2.IMREAD_COLOR))[..., ::-1]
    return cast(Pixels, cv2.resize(decoded, size, interpolation=cv2.INTER_AREA))


def perturb_pose(
    image: Pixels, rng: np.random.Generator, max_angle_deg: float, *, reflect_border: bool
) -> Pixels:
    """Rotate `image` by up to `max_angle_deg`, shift it slightly, and change its exposure.

    Args:
        image: RGB, shape (height, width, 3).
        rng: The source of the random changes.
        max_angle_deg: The largest rotation in either direction.
        reflect_border: Whether to fill the corners by reflection, which suits a surface. Otherwise
            the border is repeated: a part's mirror image would look like a broken part.
    """
    size = np.array(image.shape[1::-1])
    matrix = cv2.getRotationMatrix2D(
        (size / 2).tolist(), rng.uniform(-max_angle_deg, max_angle_deg), 1
    )
    matrix[:, 2] += size * rng.uniform(-MAX_POSE_SHIFT, MAX_POSE_SHIFT, 2)
    border = cv2.BORDER_REFLECT if reflect_border else cv2.BORDER_REPLICATE
    warped = cv2.warpAffine(image, matrix, size.tolist(), flags=cv2.INTER_CUBIC, borderMode=border)
    gain = np.exp(rng.uniform(-MAX_LOG_GAIN, MAX_LOG_GAIN) / 2)
    return _round_to_pixels(warped.astype(np.float32) * gain)


def add_faint_noise(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Add noise of at most one gray level, which also resamples a quantized graph's rounding."""
    shape = *image.shape[:2], rng.choice([1, 3])  # luminance noise, or noise per channel
    return _round_to_pixels(np.rint(rng.uniform(-1, 1, shape) * rng.uniform(0.7, 1.5)) + image)


def _round_to_pixels(values: FloatArray) -> Pixels:
    return cast(Pixels, np.clip(np.rint(values), 0, 255).astype(np.uint8))
