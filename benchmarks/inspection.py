"""Measure inspection accuracy from few images, and whether the stated false-alarm rate holds.

`ood-edge eval DATA/inspection` gives the figures for the full training sets.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from labelled import compute_auroc

from ood_edge.calib import fit
from ood_edge.calib.evaluation.categories import GOOD, Category, find_categories
from ood_edge.runtime import Detector
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.sources import list_files

MAX_TEST_COUNT = 100  # of the good images that a split leaves


class SilentProgress(Progress):
    """Drops the warnings about small datasets, which every fit here would repeat."""

    def warn(self, message: str) -> None:
        pass


def score_files(model_path: Path, paths: list[Path]) -> np.ndarray:
    """Return the score of each of `paths`."""
    return np.array([result.score for result in Detector(model_path).scan(paths)])


def measure_few_shot(category: Category, count: int, repeats: int, model_path: Path) -> None:
    """Fit on `count` random training images, and print the mean results on the test images."""
    training_paths, rows = np.array(list_files([category.directory / "train" / GOOD])), []
    is_good = np.array([defect_type == GOOD for defect_type in category.defect_types.values()])
    for seed in range(repeats):
        paths = np.random.default_rng(seed).permutation(training_paths)[:count]
        fit(list(paths), model_path, progress=SilentProgress())
        scores = score_files(model_path, list(category.defect_types))
        good, defective = scores[is_good], scores[~is_good]
        rows.append([compute_auroc(good, defective), np.mean(defective > 1), np.mean(good > 1)])
    auroc, recall, false_alarm_rate = np.mean(rows, axis=0)
    print(
        f"{category.name}, {count} images: AUROC {auroc:.1f}; flagged {recall:.0%} of defective "
        f"and {false_alarm_rate:.0%} of good images",
        flush=True,
    )


def measure_false_alarms(
    category: Category, count: int, repeats: int, model_path: Path, size: int | None
) -> None:
    """Split all good images at random, and print the stated and the measured false-alarm rate."""
    good_paths = list(list_files([category.directory / "train" / GOOD]))
    good_paths += [path for path, kind in category.defect_types.items() if kind == GOOD]
    if count >= len(good_paths):
        return
    stated_rates, measured_rates = [], []
    for seed in range(repeats):
        paths = list(np.random.default_rng([count, seed]).permutation(np.array(good_paths)))
        # At a small `size`, the scene would not be recognized.
        options = {"size": size, "scene": "parts"} if size else {}
        card = fit(paths[:count], model_path, progress=SilentProgress(), **options).card
        stated_rates.append(card.threshold.false_alarms)
        measured_rates.append(np.mean(score_files(model_path, paths[count:][:MAX_TEST_COUNT]) > 1))
    standard_error = np.std(measured_rates) / max(repeats - 1, 1) ** 0.5
    print(
        f"{category.name}, {count} images, {repeats} splits: stated {np.mean(stated_rates):.1%}, "
        f"measured {np.mean(measured_rates):.1%} ± {standard_error:.1%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["few-shot", "false-alarms"])
    parser.add_argument("root", type=Path, help="one or more categories in MVTec AD's layout")
    parser.add_argument("--counts", type=int, nargs="+", required=True, help="of training images")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--size", type=int, help="for false-alarms: a small input, for speed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.onnx")
        for category in find_categories(arguments.root):
            for count in arguments.counts:
                if arguments.measurement == "few-shot":
                    measure_few_shot(category, count, arguments.repeats, model_path)
                else:
                    measure_false_alarms(
                        category, count, arguments.repeats, model_path, arguments.size
                    )


if __name__ == "__main__":
    main()
