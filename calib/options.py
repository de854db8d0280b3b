"""The options of a fit and their validation."""

import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ood_edge.calib.thresholds.false_alarms import parse_false_alarms, parse_recall
from ood_edge.runtime.errors import OptionError, check_choice
from ood_edge.runtime.model.card import Precision, Recipe, Scene, Target

if TYPE_CHECKING:
    from torch import nn

    from ood_edge.export.backbones.record import Input
    from ood_edge.runtime.preprocessing.regions import RegionLike

DEFAULT_BACKBONE = "dinov2-small"
DEFAULT_FALSE_ALARMS = 0.01
# At 1%, two or three unusual good parts set the threshold of a typical dataset, and hide defects.
DEFAULT_INSPECTION_FALSE_ALARMS = 0.02
# Each flagged frame of a time-lapse is an event, and its few days show few kinds of weather.
DEFAULT_TIME_LAPSE_FALSE_ALARMS = 0.005
DEFAULT_CLUSTER_COUNT = 4  # of the recipe
MAX_CLUSTERS = 1000
SIZES = range(56, 897)  # at the largest, a frame takes DINOv2 about a second on two cores


class FitKeywords(TypedDict, total=False):
    """`FitOptions`, as keywords."""

    backbone: "str | nn.Module"
    module_input: "Input | None"
    weights: str | os.PathLike[str] | None
    size: int | None
    target: Target | None
    precision: Precision | None
    false_alarms: float | str | None
    recall: float | str | None
    scene: Scene | None
    roi: "RegionLike"
    ignore: "RegionLike"
    recipe: Recipe | None
    clusters: int | None
    threads: int | None


@dataclass(frozen=True)
class FitOptions:
    """The options of a fit. Construction raises OptionError if they are invalid."""

    backbone: "str | nn.Module" = DEFAULT_BACKBONE
    module_input: "Input | None" = None  # a module's input; by default ImageNet normalization
    weights: str | os.PathLike[str] | None = None  # a local file, instead of the download
    size: int | None = None  # overrides the side of the backbone's input, in pixels
    target: Target | None = None
    precision: Precision | None = None
    # A fraction of frames, or a rate such as "1/day". None selects the scene's default.
    false_alarms: float | str | None = None
    recall: float | str | None = None  # of the known anomalous frames; replaces `false_alarms`
    scene: Scene | None = None  # overrides the scene inferred from the normal frames
    roi: "RegionLike" = ()
    ignore: "RegionLike" = ()
    recipe: Recipe | None = None  # a published method, instead of the default one
    clusters: int | None = None
    threads: int | None = None

    @classmethod
    def from_keywords(cls, keywords: FitKeywords) -> "FitOptions":
        """Create the options. A recipe has its own defaults, and excludes some options."""
        if keywords.get("recipe") is None:
            return cls(**keywords)
        for name in ("scene", "roi", "ignore"):
            if name in keywords:
                raise OptionError(
                    f"--recipe reproduces a published method, which has no --{name}. Omit one."
                )
        precision = keywords.get("precision") or "fp32"
        recipe_keywords: FitKeywords = {"backbone": "simclrv2", **keywords, "precision": precision}
        return cls(**recipe_keywords)

    @property
    def weights_path(self) -> Path | None:
        """`weights` as a path, or None."""
        return None if self.weights is None else Path(self.weights)

    @property
    def allows_tiling(self) -> bool:
        """Whether the fit may choose the input size: nothing fixes it, or rules out inspection."""
        is_fixed = self.size or self.recipe or not isinstance(self.backbone, str)
        return not is_fixed and self.scene in (None, "parts", "surfaces")

    @property
    def has_model_options(self) -> bool:
        """Whether any option is set that a saved model would ignore."""
        return self != FitOptions(threads=self.threads)

    def __post_init__(self) -> None:
        convert_numpy_integers(self)
        if (self.module_input if isinstance(self.backbone, str) else self.weights) is not None:
            raise OptionError(
                "`weights` goes with a backbone's name, `module_input` with a module."
            )
        if self.size is not None and not (isinstance(self.size, int) and self.size in SIZES):
            raise OptionError(f"--size must be from {SIZES[0]} to {SIZES[-1]}, not {self.size}.")
        check_choice("target", self.target or "cpu", Target)
        check_choice("precision", self.precision or "fp32", Precision)
        check_choice("scene", self.scene or "view", Scene)
        check_choice("recipe", self.recipe or "xiao2021", Recipe)
        if self.clusters is not None and self.recipe is None:
            raise OptionError("--clusters goes with --recipe. Otherwise the fit chooses the count.")
        if self.clusters is not None and not (
            isinstance(self.clusters, int) and 1 <= self.clusters <= MAX_CLUSTERS
        ):
            raise OptionError(f"--clusters must be from 1 to {MAX_CLUSTERS}, not {self.clusters}.")
        if self.false_alarms is not None:
            parse_false_alarms(self.false_alarms)
        if self.recall is not None:
            parse_recall(self.recall)
            if self.false_alarms is not None:
                raise OptionError("--recall and --false-alarms both set the threshold. Omit one.")


def convert_numpy_integers(options: object) -> None:
    """Replace each NumPy integer among the fields of a frozen dataclass with an int."""
    for name, value in vars(options).items():
        if isinstance(value, Integral) and not isinstance(value, int):
            object.__setattr__(options, name, int(value))
