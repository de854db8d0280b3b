"""Parsing of `--false-alarms` and `--recall`."""

import re
from dataclasses import dataclass

from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.times import MIN_EVENT_DURATION_S

MAX_RATE = 0.5
_SECONDS_BY_UNIT = {
    **dict.fromkeys(["min", "minute"], 60),
    **dict.fromkeys(["h", "hr", "hour"], 3600),
    **dict.fromkeys(["d", "day"], 86_400),
    **dict.fromkeys(["w", "week"], 7 * 86_400),
    "month": 30 * 86_400,
    "year": 365 * 86_400,
}
_TARGET_PATTERN = re.compile(
    r"((?:\d+\.?\d*|\.\d+)(?:e-?\d{1,2})?)\s*(?:(%)|(?:/|per )\s*([a-z]+))?"
)


@dataclass(frozen=True)
class FalseAlarmTarget:
    """A requested false-alarm rate, with the text that it was parsed from."""

    text: str
    rate: float  # the fraction of normal frames that may score above 1
    events_per_second: float | None = None  # set if the target is an event rate

    def check_applicable(self, is_temporal: bool) -> None:
        """Raise OptionError if the target is an event rate and the frames are not temporal."""
        if self.events_per_second and not is_temporal:
            raise OptionError(
                "Images have no rate of events. Give --false-alarms a fraction, like 0.01."
            )


def parse_false_alarms(requested: float | str) -> FalseAlarmTarget:
    """Parse a fraction of frames (0.01, "1%") or an event rate ("1/day"), or raise OptionError."""
    text = str(requested).strip().lower()
    match = _TARGET_PATTERN.fullmatch(text)
    if match is None or (match[3] and match[3] not in _SECONDS_BY_UNIT):
        raise OptionError(
            f"--false-alarms {requested} is neither a fraction of frames, like 0.01 or 1%, nor a "
            "rate of events, like 2/hour, 1/day or 1/week."
        )
    number = float(match[1]) / (100 if match[2] else 1)
    events_per_second = number / _SECONDS_BY_UNIT[match[3]] if match[3] else None
    # An event near the threshold needs MIN_EVENT_DURATION_S above it, so this fraction of frames
    # bounds the event rate.
    fraction = number if events_per_second is None else events_per_second * MIN_EVENT_DURATION_S
    if not 0 < fraction <= MAX_RATE:
        raise OptionError(
            f"--false-alarms {requested} is out of range. Give a fraction of frames above 0 and "
            "up to 0.5, such as 0.01, or a rate such as 1/day."
        )
    return FalseAlarmTarget(text, fraction, events_per_second)


def parse_recall(requested: float | str) -> float:
    """Parse a fraction of the anomalous frames (0.9, "90%"), or raise OptionError."""
    match = _TARGET_PATTERN.fullmatch(str(requested).strip())
    recall = float(match[1]) / (100 if match[2] else 1) if match and not match[3] else 0
    if not 0 < recall <= 1:
        raise OptionError(f"--recall {requested} is not a fraction up to 1, like 0.9 or 90%.")
    return recall
