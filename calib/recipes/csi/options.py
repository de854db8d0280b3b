"""The options of `train`."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypedDict

from ood_edge.calib.options import DEFAULT_FALSE_ALARMS, SIZES, FitOptions, convert_numpy_integers
from ood_edge.calib.recipes.csi.optimization.schedule import Schedule
from ood_edge.runtime.errors import OptionError, check_choice
from ood_edge.runtime.model.card import Precision, ShiftName, Target

ShiftChoice = Literal[ShiftName, "auto"]
TrainingDevice = Literal["auto", "cpu", "cuda"]

_ALLOWED_RANGES = {
    "size": range(16, SIZES.stop),
    "epochs": range(1, 1_000_001),
    "batch": range(2, 4097),
    "coreset": range(1, 50_001),
    "seed": range(2**32),
}


class TrainKeywords(TypedDict, total=False):
    """`TrainOptions`, as keywords."""

    shift: ShiftChoice
    labelled: bool
    backbone: str | None
    weights: str | os.PathLike[str] | None
    size: int | None
    published: bool
    epochs: int | None
    batch: int | None
    learning_rate: float | None
    seed: int
    coreset: int
    device: TrainingDevice
    target: Target | None
    precision: Precision | None
    false_alarms: float | str
    threads: int | None


@dataclass(frozen=True)
class TrainOptions:
    """The validated options of a training run."""

    shift: ShiftChoice = "rotation"
    labelled: bool = False
    backbone: str | None = None  # a pretrained ResNet to start from
    weights: str | os.PathLike[str] | None = None
    size: int | None = None
    published: bool = False  # use the paper's schedule; the next three fields override it
    epochs: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    coreset: int = 1000  # the maximum number of vectors in each shift's bank
    device: TrainingDevice = "auto"
    target: Target | None = None
    precision: Precision | None = None
    false_alarms: float | str = DEFAULT_FALSE_ALARMS
    threads: int | None = None

    @property
    def weights_path(self) -> Path | None:
        return None if self.weights is None else Path(self.weights)

    @property
    def schedule(self) -> Schedule:
        """The default or published schedule, with the explicit options applied."""
        defaults = (
            Schedule.create_published(labelled=self.labelled) if self.published else Schedule()
        )
        # At the full learning rate, the warm-up would undo the pretraining.
        rate_factor = 0.1 if self.backbone else 1
        return replace(
            defaults,
            epochs=self.epochs or defaults.epochs,
            batch=self.batch or defaults.batch,
            learning_rate=float(self.learning_rate or defaults.learning_rate * rate_factor),
            seed=self.seed,
        )

    @property
    def fit(self) -> FitOptions:
        """The options that determine how the model file is built."""
        return FitOptions(
            target=self.target,
            precision=self.precision,
            false_alarms=self.false_alarms,
            threads=self.threads,
        )

    def __post_init__(self) -> None:
        convert_numpy_integers(self)
        check_choice("shift", self.shift, ShiftChoice)
        check_choice("device", self.device, TrainingDevice)
        for name, allowed in _ALLOWED_RANGES.items():
            value = getattr(self, name)
            if value is None and getattr(TrainOptions, name) is None:
                continue
            if not (isinstance(value, int) and value in allowed):
                raise OptionError(
                    f"--{name} must be from {allowed[0]} to {allowed[-1]:,}, not {value!r}."
                )
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise OptionError(f"--learning-rate must be above 0, not {self.learning_rate}.")
        if self.weights is not None and self.backbone is None:
            raise OptionError(
                "--weights requires --backbone. Give the backbone that the file is for."
            )
