"""Inspection datasets in the layout of MVTec AD, and their metrics."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from msgspec import Struct, field

from ood_edge.calib.evaluation.localization import LocalizationEvaluation
from ood_edge.calib.evaluation.metrics import Metrics
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.preprocessing.regions import read_mask
from ood_edge.runtime.results import Result
from ood_edge.runtime.sources import list_files
from ood_edge.runtime.sources.files.discovery import is_image, is_system_file

GOOD = "good"


class DefectMetrics(Struct, frozen=True):
    """The recall of one defect type."""

    image_count: int = field(name="images")
    detected_count: int = field(name="detected")
    detection_rate: float = field(name="detection_rate")


class CategoryMetrics(Struct, frozen=True):
    """Rates are in [0, 1]. A metric is None if there is no data to compute it from."""

    name: str = field(name="name")
    normal_count: int = field(name="normal_frames")
    anomalous_count: int = field(name="odd_frames")
    auroc: float | None = field(name="auroc")
    detection_rate: float | None = field(name="detection_rate")
    false_alarm_rate: float | None = field(name="false_alarm_rate")
    pixel_auroc: float | None = field(name="pixel_auroc")
    aupro: float | None = field(name="aupro")
    defects: dict[str, DefectMetrics] = field(name="defects")


class DatasetMetrics(Struct, frozen=True):
    """The metrics of each category, and their unweighted mean."""

    categories: list[CategoryMetrics] = field(name="categories")
    mean: CategoryMetrics = field(name="mean")


@dataclass(frozen=True)
class Category:
    """A directory with `train/good`, `test/TYPE` and optionally `ground_truth/TYPE`."""

    directory: Path
    defect_types: dict[Path, str]  # of each test image; GOOD if it has no defect
    skipped_message: str | None

    @property
    def name(self) -> str:
        """The directory's name."""
        return self.directory.resolve().name

    def find_mask(self, image_path: Path) -> Path | None:
        """Return the ground truth of the test image at `image_path`, or None if it has none."""
        path = self.directory / "ground_truth" / image_path.relative_to(self.directory / "test")
        candidates = path.with_name(f"{path.stem}_mask.png"), path.with_suffix(".png"), path
        return next((candidate for candidate in candidates if candidate.is_file()), None)


def find_categories(root: Path) -> list[Category]:
    """Return `root` if it is a category, else the categories in it.

    Raises:
        OptionError: If there are none, or one lacks part of the layout.
    """
    candidates = [root, *sorted(path for path in root.glob("*/") if not is_system_file(path))]
    directories = [
        path for path in candidates if (path / "train").is_dir() or (path / "test").is_dir()
    ]
    if not directories:
        raise OptionError(
            f"{root} has no train/good and test/TYPE directories, and neither has any directory in "
            "it. For other layouts, pass clips with --labels, or sources with --normal and --odd."
        )
    return [_read_category(path) for path in ([root] if root in directories else directories)]


def compute_mean_metrics(categories: list[CategoryMetrics]) -> CategoryMetrics:
    """Sum the counts, and average each rate over the categories that have it."""

    def compute_mean(attribute: str) -> float | None:
        values = [value for c in categories if (value := getattr(c, attribute)) is not None]
        return float(np.mean(values)) if values else None

    rate_names = "auroc", "detection_rate", "false_alarm_rate", "pixel_auroc", "aupro"
    return CategoryMetrics(
        "mean",
        sum(category.normal_count for category in categories),
        sum(category.anomalous_count for category in categories),
        **{name: compute_mean(name) for name in rate_names},
        defects={},
    )


class CategoryEvaluation:
    """A writer that records the recall of each defect type, and the pixel scores."""

    def __init__(self, category: Category) -> None:
        self._category = category
        self._is_flagged: dict[str, list[bool]] = defaultdict(list)
        self._localization = LocalizationEvaluation()
        self._has_masks = (category.directory / "ground_truth").is_dir()
        self.missing_mask_count = 0

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Record `result`. A defective image with no mask is excluded from the pixel metrics."""
        if result.score is None or preprocessed is None:
            return
        path = Path(result.source or "")
        defect_type = self._category.defect_types[path]
        if defect_type != GOOD:
            self._is_flagged[defect_type].append(result.status == "ood")
        if not self._has_masks or result.heatmap is None:
            return
        if defect_type == GOOD:
            ground_truth = np.zeros(preprocessed.size[::-1], bool)
        elif mask_path := self._category.find_mask(path):
            ground_truth = read_mask(mask_path, preprocessed.size)
        else:
            self.missing_mask_count += 1
            return
        x, y, width, height = preprocessed.area
        scores = np.zeros(ground_truth.shape, np.float32)
        scores[y : y + height, x : x + width] = cv2.resize(result.heatmap, (width, height))
        self._localization.add_image(scores, ground_truth)

    def close(self) -> None:
        """Do nothing: there is no resource to release."""

    def compute_metrics(self, image_metrics: Metrics) -> CategoryMetrics:
        """Combine `image_metrics` with the recall by defect type and the pixel metrics."""
        return CategoryMetrics(
            self._category.name,
            image_metrics.normal_frames,
            image_metrics.odd_frames,
            image_metrics.auroc,
            image_metrics.detection_rate,
            image_metrics.false_alarm_rate,
            self._localization.compute_auroc(),
            self._localization.compute_aupro(),
            {
                name: DefectMetrics(len(flags), sum(flags), sum(flags) / len(flags))
                for name, flags in self._is_flagged.items()
            },
        )


def _read_category(directory: Path) -> Category:
    test_directory = directory / "test"
    if not test_directory.is_dir():
        raise OptionError(f"{directory} has no test directory. Add test/good and test/TYPE.")
    files, defect_types = list_files([test_directory]), {}
    for path in files:
        *parents, _ = path.relative_to(test_directory).parts
        if not parents or not is_image(path):
            raise OptionError(
                f"{path} is not an image in test/good or test/TYPE. Move it, or use --normal "
                "and --odd."
            )
        defect_types[path] = GOOD if parents[0].lower() == GOOD else parents[0]
    if GOOD not in defect_types.values():
        raise OptionError(
            f"{test_directory} has no images in a directory named good, so every image would "
            "count as defective. Rename the directory of the good images."
        )
    return Category(directory, defect_types, files.describe_skipped())
