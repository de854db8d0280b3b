"""The alarm settings of a stream, which need no refit."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.times import Time, parse_time

if TYPE_CHECKING:
    from ood_edge.runtime.preprocessing.regions import RegionLike
    from ood_edge.runtime.results import Box

DEFAULT_MIN_DURATION_S = 0.2
THRESHOLD_RANGE = 0.1, 100


class AlarmKeywords(TypedDict, total=False):
    """`AlarmSettings`, as keywords."""

    threshold: float
    min_duration: Time
    min_area: float | str
    ignore: "RegionLike"


@dataclass(frozen=True)
class AlarmSettings:
    """What counts as an anomalous frame, and as an event."""

    threshold: float = 1.0  # the score above which a frame is anomalous
    min_duration_s: float = DEFAULT_MIN_DURATION_S
    min_area: float = (
        0  # of a frame's largest region: a fraction of the frame if below 1, or pixels
    )
    ignored: "tuple[Box | Path, ...]" = ()

    @classmethod
    def parse(
        cls,
        threshold: float = 1.0,
        min_duration: Time = DEFAULT_MIN_DURATION_S,
        min_area: float | str = 0,
        ignore: "RegionLike" = (),
    ) -> "AlarmSettings":
        """Validate the values of the options with these names, or raise OptionError."""
        from ood_edge.runtime.preprocessing.regions import Regions  # it imports OpenCV

        ignored = tuple(
            region.absolute() if isinstance(region, Path) else region
            for region in Regions.parse((), ignore).ignored
        )
        return cls(
            parse_threshold(threshold), parse_time(min_duration), parse_area(min_area), ignored
        )

    @property
    def mask_paths(self) -> list[Path]:
        """The mask images among the ignored regions."""
        return [region for region in self.ignored if isinstance(region, Path)]

    def compute_min_pixel_count(self, size: tuple[int, int]) -> float:
        """Return `min_area` in pixels, for a frame of `size` (width, height)."""
        return self.min_area * math.prod(size) if self.min_area < 1 else self.min_area


DEFAULT_SETTINGS = AlarmSettings()


def parse_threshold(threshold: float) -> float:
    """Return `threshold`, or raise OptionError if it is outside THRESHOLD_RANGE."""
    low, high = THRESHOLD_RANGE
    if isinstance(threshold, str) or not low <= threshold <= high:
        raise OptionError(f"--threshold must be a number from {low} to {high}, not {threshold}.")
    return float(threshold)


def parse_area(area: float | str) -> float:
    """Parse "0.5%" or 0.005 to a fraction, and 400 or "400px" to pixels, or raise OptionError."""
    if match := re.fullmatch(r"((?:\d{1,9}\.?\d*|\.\d+)(?:e-\d+)?) ?(%|px|)", str(area).strip()):
        number = float(match[1])
        if match[2] != "%":
            return number
        if number < 100:
            return number / 100
    raise OptionError(
        f"--min-area {area} is neither a fraction of the frame, like 0.5%, nor a number of pixels."
    )
