"""Cropping and resizing of frames to the graph's input size."""

from typing import Any, TypeVar, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ood_edge.runtime.arrays import Pixels, Pixels16
from ood_edge.runtime.errors import SourceError
from ood_edge.runtime.model.card import MAX_WHITE_LEVEL, ModelCard, ResizeConfig
from ood_edge.runtime.results import Box
from ood_edge.runtime.sources.frame import check_size

AnyPixels = TypeVar("AnyPixels", bound=NDArray[Any])

# Accepts a camera's 4:3 substream of a 16:9 view, and rejects portrait versus landscape.
MAX_ASPECT_RATIO_FACTOR = 1.5


def convert_to_rgb(array: object) -> Pixels | Pixels16:
    """Return a uint8 or uint16 `array` with shape (height, width, 3).

    Raises:
        SourceError: If it has another type, or is neither RGB nor monochrome.
    """
    if not isinstance(array, np.ndarray):
        actual = type(array).__name__
    elif (
        array.dtype not in (np.uint8, np.uint16)
        or array.ndim < 2
        or array.shape[2:] not in ((), (1,), (3,))
        or not array.size
    ):
        actual = f"{array.dtype} of shape {array.shape}"
    else:
        check_size("The array", array.shape[1], array.shape[0])
        return array if array.shape[2:] == (3,) else cast(Pixels, cv2.merge([array] * 3))
    raise SourceError(
        "Expected a uint8 RGB array of shape (height, width, 3), or a monochrome or uint16 one, "
        f"but got {actual}."
    )


def is_single_image(value: object) -> bool:
    """Return whether `value` is an array that is one image, and not a stack of images."""
    max_channel_count = 4
    return isinstance(value, np.ndarray) and (
        value.ndim < 3 or (value.ndim == 3 and value.shape[2] <= max_channel_count)
    )


def describe_aspect_mismatch(card: ModelCard, width: int, height: int) -> str | None:
    """Return an error message if the aspect ratio does not match the model's view, else None."""
    fitted_width, fitted_height = card.scene.frame_size
    ratio = width / height * fitted_height / fitted_width
    is_input_size = (width, height) == (card.resize.width, card.resize.height)
    if (
        card.scene.name != "view"
        or is_input_size
        or 1 / MAX_ASPECT_RATIO_FACTOR <= ratio <= MAX_ASPECT_RATIO_FACTOR
    ):
        return None
    return (
        f"The frame is {width}x{height}, but the model is of a {fitted_width}x{fitted_height} "
        "view. Use frames from that camera, or fit a model for this one."
    )


def compute_crop_box(resize: ResizeConfig, width: int, height: int) -> Box:
    """Return `resize.crop` in pixels for a `width` × `height` frame. The box is never empty."""
    left, top, right, bottom = (
        int(fraction * side + 0.5)
        for fraction, side in zip(resize.crop, (width, height) * 2, strict=True)
    )
    left, top = min(left, width - 1), min(top, height - 1)
    return Box(left, top, max(right - left, 1), max(bottom - top, 1))


def apply_resize(rgb: AnyPixels, resize: ResizeConfig) -> AnyPixels:
    """Crop and resize `rgb` to shape (resize.height, resize.width, 3), preserving its dtype.

    The "area" method downscales by area averaging, because cubic interpolation would alias, and
    upscales by cubic interpolation.
    """
    if resize.method == "bicubic":
        return _resize_bicubic(rgb, resize)
    x, y, width, height = compute_crop_box(resize, rgb.shape[1], rgb.shape[0])
    image = cast(AnyPixels, rgb[y : y + height, x : x + width])
    while (
        image.shape[0] >= resize.halve_from * resize.height
        and image.shape[1] >= resize.halve_from * resize.width
    ):
        # OpenCV averages exact 2×2 blocks several times faster than any other area.
        rows, columns = image.shape[0] // 2, image.shape[1] // 2
        image = _resize_image(
            cast(AnyPixels, image[: 2 * rows, : 2 * columns]), columns, rows, cv2.INTER_AREA
        )
    downscaled_size = min(image.shape[1], resize.width), min(image.shape[0], resize.height)
    image = _resize_image(image, *downscaled_size, cv2.INTER_AREA)
    return _resize_image(image, resize.width, resize.height, cv2.INTER_CUBIC)


def _resize_bicubic(rgb: AnyPixels, resize: ResizeConfig) -> AnyPixels:
    """Resize as the published methods do. Unlike OpenCV's, Pillow's bicubic filter antialiases."""
    left, top, right, bottom = resize.crop
    height, width = rgb.shape[:2]
    box = left * width, top * height, right * width, bottom * height

    def resize_plane(plane: NDArray[Any]) -> NDArray[Any]:
        size = resize.width, resize.height
        return np.array(Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC, box))

    if rgb.dtype == np.uint8:
        return cast(AnyPixels, resize_plane(rgb))
    # Pillow has no 16-bit color mode.
    planes = [resize_plane(rgb[..., channel].astype(np.int32)) for channel in range(3)]
    return cast(AnyPixels, np.dstack(planes).clip(0, MAX_WHITE_LEVEL).astype(rgb.dtype))


def _resize_image(image: AnyPixels, width: int, height: int, interpolation: int) -> AnyPixels:
    return cast(AnyPixels, cv2.resize(image, (width, height), interpolation=interpolation))
