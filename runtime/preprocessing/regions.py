"""The regions of interest and the ignored regions of a frame."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import cv2
import numpy as np
from msgspec import structs

from ood_edge.runtime.arrays import FloatArray, Mask
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.preprocessing.resize import compute_crop_box
from ood_edge.runtime.results import Box
from ood_edge.runtime.sources.files.images import read_image

_SingleRegion = str | os.PathLike[str] | Sequence[int]
RegionLike = _SingleRegion | Sequence[_SingleRegion]
"""A box, as `"x,y,width,height"` or four numbers; the path of a mask image; or several of these."""

MIN_SIDE_PX = 14  # one patch
_BOX_PATTERN = re.compile(r"[\s(\[]*" + r"[\s,;:]+".join([r"(-?\d{1,9})"] * 4) + r"[\s)\]]*")


@dataclass(frozen=True)
class Regions:
    """The values of --roi and --ignore: boxes in source pixels, or paths of mask images."""

    included: tuple[Box | Path, ...] = ()
    ignored: tuple[Box | Path, ...] = ()

    @classmethod
    def parse(cls, roi: RegionLike, ignore: RegionLike) -> "Regions":
        """Parse both options, or raise OptionError if a region is neither a box nor a file."""
        return cls(_parse_regions("--roi", roi), _parse_regions("--ignore", ignore))

    @property
    def files(self) -> list[Path]:
        """The paths of the mask images."""
        return [region for region in self.included + self.ignored if isinstance(region, Path)]

    def apply_to(
        self, size: tuple[int, int], resize: ResizeConfig
    ) -> tuple[ResizeConfig, Mask | None]:
        """Compute the crop and the pixel mask for frames of `size` (width, height).

        Returns:
            `resize` with the crop, and a mask of the resized pixels that are scored, or None if all
            are.

        Raises:
            OptionError: If a region does not fit the frame, or too few pixels remain.
        """
        width, height = size
        mask = _compute_union("--roi", self.included, size) | (not self.included)
        x, y, columns, rows = cv2.boundingRect(mask.astype(np.uint8))
        mask &= ~_compute_union("--ignore", self.ignored, size)
        if min(cv2.boundingRect(mask.astype(np.uint8))[2:]) < min(MIN_SIDE_PX, *size):
            raise OptionError(
                f"--roi and --ignore leave no region of at least {MIN_SIDE_PX} pixels across. "
                "Give a larger region."
            )
        crop = x / width, y / height, (x + columns) / width, (y + rows) / height
        cropped_mask = mask[y : y + rows, x : x + columns]
        # A resized pixel is ignored if any of its source pixels is.
        resized_mask = compute_coverage(cropped_mask, (resize.height, resize.width))
        if not (resized_mask > 0.999).any():
            raise OptionError("--roi and --ignore leave only thin lines. Give a larger region.")
        return structs.replace(
            resize, crop=crop
        ), None if cropped_mask.all() else resized_mask > 0.999

    def render_ignored(self, size: tuple[int, int], resize: ResizeConfig) -> Mask:
        """Return the ignored pixels of the graph's input, for frames of `size` (width, height).

        Raises:
            OptionError: If a region does not fit the frame.
        """
        x, y, width, height = compute_crop_box(resize, *size)
        ignored = _compute_union("--ignore", self.ignored, size)[y : y + height, x : x + width]
        return compute_coverage(ignored, (resize.height, resize.width)) > 0


def compute_coverage(mask: Mask, shape: tuple[int, ...]) -> FloatArray:
    """Return the fraction that `mask` covers of each cell of a grid of `shape` (rows, columns)."""
    fractions = cv2.resize(mask.astype(np.float32), shape[::-1], interpolation=cv2.INTER_AREA)
    return np.asarray(fractions, np.float32)


NO_REGIONS = Regions()


def _parse_regions(option: str, value: RegionLike) -> tuple[Box | Path, ...]:
    if isinstance(value, str | os.PathLike) or any(isinstance(n, Integral | float) for n in value):
        return (_parse_region(option, value),)
    return tuple(_parse_region(option, region) for region in value)


def _parse_region(option: str, value: object) -> Box | Path:
    # Unlike Path.is_file, os.path.isfile never raises.
    if isinstance(value, str | os.PathLike) and os.path.isfile(value):  # noqa: PTH113
        return Path(value)
    text = ",".join(map(str, value)) if isinstance(value, tuple | list | np.ndarray) else str(value)
    if match := _BOX_PATTERN.fullmatch(text):
        return Box(*map(int, match.groups()))
    raise OptionError(
        f"{option} {text} is neither a box nor a file. Give x,y,width,height in integer pixels, "
        "or a mask image that is white on the region."
    )


def _compute_union(option: str, regions: Sequence[Box | Path], size: tuple[int, int]) -> Mask:
    width, height = size
    union = np.zeros((height, width), bool)
    for region in regions:
        if isinstance(region, Path):
            if not (mask := read_mask(region, size)).any():
                raise OptionError(
                    f"{option} {region} is all black, so it is empty. Paint the region white."
                )
            union |= mask
            continue
        x, y, columns, rows = region
        if min(columns, rows) <= 0 or min(x, y) < 0 or x + columns > width or y + rows > height:
            raise OptionError(
                f"{option} {x},{y},{columns},{rows} is empty, or not inside the {width}x{height} "
                "frame. Give x,y,width,height in its pixels."
            )
        union[y : y + rows, x : x + columns] = True
    return union


def read_mask(path: Path, size: tuple[int, int]) -> Mask:
    """Read the mask image at `path`, for frames of `size` (width, height).

    Raises:
        OptionError: If it has another aspect ratio.
    """
    intensity = read_image(path, composite_on_black=True).max(axis=2)
    rows, columns = intensity.shape
    if abs(np.log(columns / rows * size[1] / size[0])) > 0.02:
        raise OptionError(
            f"The mask {path} is {columns}x{rows}, but the frames are {size[0]}x{size[1]}. "
            "Draw the mask on a frame."
        )
    # Threshold at half the maximum, since masks are saved as 0 and 1 as well as 0 and 255.
    resized = cv2.resize(intensity, size, interpolation=cv2.INTER_NEAREST)
    return np.asarray(resized > intensity.max() / 2)
