"""An HTML report of an evaluation's missed defects and false alarms."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ood_edge.pipelines.writers.report.rendering import MAX_IMAGE_COUNT, encode_images, write_page
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import Result, Snapshot

_MISS_PEAK = 2.0  # a missed defect's heatmap is stretched to this peak, or it would be invisible


@dataclass
class _Group:
    title: str
    explanation: str
    count: int = 0
    # A heap of the distance from the threshold, the source, the score and the encoded images.
    cards: list[tuple[float, str, float, list[str]]] = field(default_factory=list)


class MisclassifiedImages:
    """A writer that keeps the misclassified images that are furthest from the threshold."""

    def __init__(self, is_anomalous: Mapping[str, bool]) -> None:
        """`is_anomalous` is the label of each source."""
        self._is_anomalous = is_anomalous
        self._errors: list[str] = []
        self._misses = _Group(
            "Missed defects",
            "Lowest score first. Each heatmap is stretched to show where it scored highest.",
        )
        self._false_alarms = _Group("False alarms", "Highest score first.")

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Keep `result` if its status contradicts its label."""
        source, heatmap = result.source or "", result.heatmap
        if result.error:
            self._errors.append(result.error)
        is_flagged = result.status == "ood"
        if result.score is None or not preprocessed or is_flagged == self._is_anomalous[source]:
            return
        group = self._false_alarms if is_flagged else self._misses
        group.count += 1
        if heatmap is not None and not is_flagged:
            heatmap = (
                _MISS_PEAK * (heatmap - heatmap.mean()) / (heatmap.max() - heatmap.mean() + 1e-9)
            )
        images = encode_images(Snapshot(preprocessed.rgb, heatmap, preprocessed.area), result.box)
        heapq.heappush(group.cards, (abs(math.log(result.score)), source, result.score, images))
        if len(group.cards) > MAX_IMAGE_COUNT // 2:
            heapq.heappop(group.cards)

    def close(self) -> None:
        """Do nothing: the report also needs the metrics, so `write_report` writes it."""

    def write_report(self, path: Path, rows: Sequence[Sequence[str]], *, has_header: bool) -> None:
        """Write the report to `path`, below a table of the metrics in `rows`."""
        write_page(
            path,
            "misclassified.html",
            "evaluation",
            warnings=self._errors,
            rows=rows,
            has_header=has_header,
            groups=(self._misses, self._false_alarms),
        )
