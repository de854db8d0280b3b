"""A self-contained HTML report, with a timeline per source and images of each detection."""

import heapq
import math
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from ood_edge.pipelines.writers.detections import Detection, list_detections
from ood_edge.pipelines.writers.report.rendering import MAX_IMAGE_COUNT, encode_images, write_page
from ood_edge.pipelines.writers.report.timeline import Timeline
from ood_edge.pipelines.writers.summary import Summary
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import Event, Result
from ood_edge.runtime.times import format_time

MAX_LISTED_COUNT = 2000  # after this many detections, only events and cards with images are listed


@dataclass
class _Card:
    number: int
    source: str
    score: float
    event: Event | None
    images: list[str] = field(default_factory=list)  # base64 JPEG, without and with the heatmap


@dataclass
class _Section:
    title: str
    is_video: bool
    timeline: Timeline = field(default_factory=Timeline)
    cards: list[_Card] = field(default_factory=list)


class ReportWriter:
    """Accumulates timelines and detections, and writes the report on close."""

    def __init__(self, path: Path, summary: Summary) -> None:
        self._path = path
        self._summary = summary
        self._sections: list[_Section] = []
        self._cards_with_images: list[tuple[float, int, _Card]] = []
        self._card_count = self._unlisted_count = 0
        self._errors: dict[str, str] = {}

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Add `result` to its source's timeline, with a card for each of its detections."""
        if result.error:
            self._errors.setdefault(result.source or "", result.error)
        section = self._select_section(result)
        position = section.timeline.frame_count + 1 if result.time_s is None else result.time_s
        section.timeline.add_frame(position, result.score, result.status)
        for card in map(self._create_card, list_detections(result, preprocessed)):
            if card.event or card.images or card.number <= MAX_LISTED_COUNT:
                section.cards.append(card)
            else:
                self._unlisted_count += 1

    def close(self) -> None:
        """Render and write the report, unless no frame was scored."""
        if not self._summary.scored_count:
            return
        write_page(
            self._path,
            "page.html",
            self._sections[0].title,
            create_chart=_Chart,
            summary=self._summary,
            sections=self._sections,
            errors=self._errors.values(),
            unlisted_count=self._unlisted_count,
            imageless_count=self._card_count - len(self._cards_with_images),
        )

    def _select_section(self, result: Result) -> _Section:
        is_video = result.time_s is not None
        title = (result.source or "") if is_video else "Images"
        last_section = self._sections[-1] if self._sections else None
        has_restarted = (
            last_section
            and is_video
            and (result.time_s or 0) < last_section.timeline.columns[-1].end
        )
        if (
            last_section is None
            or (last_section.title, last_section.is_video) != (title, is_video)
            or has_restarted
        ):
            self._sections.append(_Section(title, is_video))
        return self._sections[-1]

    def _create_card(self, detection: Detection) -> _Card:
        """Create a card. Only the `MAX_IMAGE_COUNT` highest-scoring cards keep their images."""
        self._card_count += 1
        event = detection.event and replace(detection.event, snapshot=None)
        card = _Card(self._card_count, detection.source, detection.score, event)
        heapq.heappush(self._cards_with_images, (card.score, card.number, card))
        if len(self._cards_with_images) > MAX_IMAGE_COUNT:
            lowest_card = heapq.heappop(self._cards_with_images)[2]
            lowest_card.images.clear()
            if lowest_card is card:
                return card
        card.images = encode_images(detection.snapshot, detection.box)
        return card


class _Chart:
    """A timeline's geometry, in percent of the chart."""

    def __init__(self, section: _Section, threshold: float) -> None:
        self._columns = columns = section.timeline.columns
        self._start, self._end = columns[0].start, columns[-1].end
        self._is_video = section.is_video
        self.max_score = 1.08 * max(1.2 * threshold, *(column.max_score for column in columns))

    def compute_x(self, position: float) -> float:
        """Map a time in seconds, or an image number, to a percentage from the left edge."""
        return round(100 * (position - self._start) / max(self._end - self._start, 1e-9), 2)

    def compute_y(self, score: float) -> float:
        """Map `score` to a percentage from the top edge."""
        return round(100 * (1 - score / self.max_score), 2)

    def format_svg_path(self) -> str:
        """Return SVG path data spanning each column's score range, with gaps where unscored."""
        runs = (
            run
            for is_scored, run in groupby(self._columns, lambda column: column.max_score > 0)
            if is_scored
        )
        return "".join(
            "M"
            + " ".join(
                f"{self.compute_x(column.start)},{self.compute_y(column.min_score)} "
                f"{self.compute_x(column.end)},{self.compute_y(column.max_score)}"
                for column in run
            )
            for run in runs
        )

    def list_bands(self, status: str) -> list[tuple[float, float]]:
        """Return (x, width) for each run of columns with `status`, "learning" or "error"."""
        groups = groupby(self._columns, lambda column: getattr(column, status))
        runs = [list(run) for has_status, run in groups if has_status]
        return [self.compute_band(run[0].start, run[-1].end) for run in runs]

    def compute_band(self, start: float, end: float) -> tuple[float, float]:
        """Return (x, width) for a range of positions, with a minimum width so it is visible."""
        x = self.compute_x(start)
        return x, round(max(self.compute_x(end) - x, 0.2), 2)

    def list_ticks(self) -> list[tuple[float, str]]:
        """Return (x, label) for each tick of the horizontal axis."""
        steps = [1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600]
        min_step = (self._end - self._start) / 8
        step = next((step for step in steps if step >= min_step), 3600 * math.ceil(min_step / 3600))
        positions = range(math.ceil(self._start / step) * step, math.floor(self._end) + 1, step)
        return [
            (
                self.compute_x(position),
                format_time(position)[:-2] if self._is_video else str(position),
            )
            for position in positions
        ]
