"""Detection of the corrections that are large and lasting enough to report."""

from ood_edge.runtime.arrays import FloatArray, Pixels
from ood_edge.runtime.results import EventHead
from ood_edge.runtime.streaming.event_tracker import MIN_SCENE_CHANGE_S
from ood_edge.runtime.streaming.recovery.correction import Correction
from ood_edge.runtime.streaming.recovery.registration import IDENTITY_WARP, compare_warps

_REPORTED_SHIFT = 0.02  # as a fraction of the side; a mast sways by less


class ChangeReporter:
    """Reports each camera shift, and each entry into unknown light, once."""

    def __init__(self) -> None:
        self._known_warp: FloatArray = IDENTITY_WARP
        self._is_light_reported = False
        self._since_s: float | None = None

    def update(
        self, correction: Correction, image: Pixels, time_s: float
    ) -> tuple[EventHead, float] | None:
        """Return the cause and the start of a change that has now lasted MIN_SCENE_CHANGE_S."""
        if correction.warp is None:
            self._known_warp = IDENTITY_WARP
        self._is_light_reported &= correction.changes_light
        has_moved = (
            correction.warp is not None
            and compare_warps(correction.warp, self._known_warp, image) > _REPORTED_SHIFT
        )
        if not (has_moved or (correction.has_unknown_light and not self._is_light_reported)):
            self._since_s = None
            return None
        since_s = self._since_s = time_s if self._since_s is None else self._since_s
        if time_s - since_s < MIN_SCENE_CHANGE_S:
            return None
        self._known_warp = IDENTITY_WARP if correction.warp is None else correction.warp
        self._is_light_reported |= correction.has_unknown_light
        return "registration" if has_moved else "lighting", since_s
