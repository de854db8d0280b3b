"""The recall of known anomalous frames, and the false-alarm rate that a requested recall costs."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from ood_edge.calib.heads.statistics import find_nearest_center
from ood_edge.calib.thresholds.cross_validation import CrossValidator
from ood_edge.calib.thresholds.false_alarms import MAX_RATE, FalseAlarmTarget, parse_false_alarms
from ood_edge.calib.thresholds.lighting_mode import LightingMode
from ood_edge.calib.thresholds.order_statistics import MIN_AUGMENTED_RATE, MIN_MEASURED_COUNT
from ood_edge.runtime.errors import DatasetError

_MIN_VIEW_RATE = 1e-5  # about one event a day
_RATE_STEP_COUNT = 400


class KnownAnomalies:
    """The distances of anomalous frames, each in the lighting mode that would score it."""

    def __init__(
        self, validator: CrossValidator, modes: Sequence[LightingMode], slots: Sequence[int]
    ) -> None:
        """`slots` locate the frames' features in the store of `validator`."""
        self.count, self._modes = len(slots), modes
        graphs = [[head.build_graph() for head in mode.heads] for mode in modes]
        means = [validator.store.get_rows(graphs[0][0].feature, [s]).mean(axis=0) for s in slots]
        labels = find_nearest_center(np.stack(means), np.stack([g[0].center for g in graphs]))
        self._distances = [
            [
                validator.compute_distances(graph, np.array(slots)[labels == index].tolist())
                for graph in mode_graphs
            ]
            for index, mode_graphs in enumerate(graphs)
        ]

    def compute_recall(self, false_alarm_rate: float) -> float:
        """Return the fraction of the frames above the threshold for `false_alarm_rate`."""
        pairs = zip(self._modes, self._distances, strict=True)
        scores = np.concatenate([mode.compute_scores(d, false_alarm_rate) for mode, d in pairs])
        return float(np.mean(scores > 1))

    def find_false_alarm_target(self, recall: float) -> FalseAlarmTarget:
        """Return the lowest false-alarm rate at which at least `recall` of the frames are flagged.

        Raises:
            DatasetError: If that rate is above MAX_RATE.
        """
        mode = self._modes[0]
        if mode.is_view:
            min_rate = _MIN_VIEW_RATE
        elif mode.held_out_count < MIN_MEASURED_COUNT:
            min_rate = MIN_AUGMENTED_RATE
        else:
            min_rate = 1.01 / (mode.held_out_count + 1)
        rates = [
            float(f"{rate:.3g}") for rate in np.geomspace(min_rate, MAX_RATE, _RATE_STEP_COUNT)
        ]
        index = bisect_left(rates, recall - 1e-9, key=self.compute_recall)
        if index == len(rates):
            raise DatasetError(
                f"A recall of {recall:.0%} would flag over {MAX_RATE:.0%} of the normal frames; "
                f"that rate detects {self.compute_recall(MAX_RATE):.0%} of the {self.count} "
                "anomalous ones. Lower --recall, add normal frames, or narrow --roi."
            )
        return parse_false_alarms(rates[index])
