"""Parsing and formatting of times and time ranges."""

import math
import re
from dataclasses import dataclass

from ood_edge.runtime.errors import OptionError

_NUMBER_PATTERN = r"(\d{1,9}(?:\.\d*)?|\.\d+)"
_SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}

# The minimum duration of an event whose scores only slightly exceed the threshold.
MIN_EVENT_DURATION_S = 0.7
# A time step is a gap in the recording only if it is this many times the previous step.
GAP_STEP_RATIO = 10

Time = str | float


def parse_time(time: Time) -> float:
    """Convert a time such as `40`, `3.8s`, `2m`, `1h`, `1:30` or `1:02:03` to seconds."""
    if not isinstance(time, str):
        if math.isfinite(time) and time >= 0:
            return float(time)
    elif match := re.fullmatch(rf"{_NUMBER_PATTERN} ?(ms|s|min|m|h|)", time.strip().lower()):
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    elif match := re.fullmatch(r"(?:(\d{1,6}):)?(\d{1,6}):([0-5]\d(?:\.\d*)?)", time.strip()):
        return int(match[1] or 0) * 3600 + int(match[2]) * 60 + float(match[3])
    raise OptionError(f"{time!r} is not a time. Write it like 40, 3.8s, 2m or 1:30.")


def format_time(time_s: float) -> str:
    """Format `time_s` as `1:02.5` or `1:00:02.5`, which `parse_time` accepts."""
    minutes, tenths = divmod(round(time_s * 10), 600)
    hours, minutes = divmod(minutes, 60)
    return (f"{hours}:{minutes:02}" if hours else f"{minutes}") + f":{tenths / 10:04.1f}"


def describe_duration(seconds: float) -> str:
    """Format a duration as a rounded number of seconds, minutes, hours or days."""
    for unit, unit_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:,.0f} {unit}"
    return f"{seconds:.0f} s"


@dataclass(frozen=True)
class TimeRange:
    """The half-open interval [`start_s`, `end_s`)."""

    start_s: float = 0.0
    end_s: float = math.inf

    @classmethod
    def parse(cls, start: Time | None, end: Time | None) -> "TimeRange":
        """Parse the values of --start and --end. None leaves that bound open."""
        time_range = cls(
            0.0 if start is None else parse_time(start),
            math.inf if end is None else parse_time(end),
        )
        if time_range.end_s <= time_range.start_s:
            raise OptionError(f"--end ({end}) must come after --start ({start or 0}).")
        return time_range

    def compute_overlap_s(self, duration_s: float) -> float:
        """Return how many seconds of a video of `duration_s` lie in this range."""
        return max(min(duration_s, self.end_s) - self.start_s, 0)


FULL_RANGE = TimeRange()
