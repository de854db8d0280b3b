"""The model card: a model's metadata, stored in the model file as JSON.

Each field declares its JSON key, so renaming a field cannot change the file format.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

FORMAT_VERSION = 5
FULL_FRAME_CROP = 0, 0, 1, 1
MAX_WHITE_LEVEL = 65_535

Side = Annotated[int, Meta(gt=0, le=100_000_000)]
InputSide = Annotated[int, Meta(gt=0, le=4096)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
LightingDescriptor = tuple[float, float]  # see `compute_lighting_descriptor`
Target = Literal["cpu", "cuda", "tensorrt"]
Precision = Literal["fp32", "fp16", "int8"]
Device = Literal["auto", "cpu", "cuda", "tensorrt"]
Scene = Literal["view", "parts", "surfaces", "photos", "catalogue"]
HeldOut = Literal["blocks of time", "images", "augmentations"]
Recipe = Literal["xiao2021"]
ShiftName = Literal["rotation", "permutation", "cutout", "sobel", "noise", "blur", "none"]


class ResizeConfig(Struct, frozen=True):
    """The crop and resize from a frame to the graph's input. See `apply_resize`."""

    width: InputSide = field(name="width")
    height: InputSide = field(name="height")
    # Halve a frame while it is at least this many times the input on both sides.
    halve_from: Annotated[int, Meta(ge=2)] = field(name="halve_from", default=4)
    # The region to keep: left, top, right and bottom, as fractions of the frame size.
    crop: tuple[Fraction, Fraction, Fraction, Fraction] = field(
        name="crop", default=FULL_FRAME_CROP
    )
    # The white level of 16-bit files; None if the dataset had no such file.
    white: Annotated[int, Meta(gt=0, le=MAX_WHITE_LEVEL)] | None = field(
        name="white", default=MAX_WHITE_LEVEL
    )
    # "bicubic" is Pillow's filter, in one step.
    method: Literal["area", "bicubic"] = field(name="method", default="area")


class BackboneCard(Struct, frozen=True):
    """The identity and license of the backbone."""

    name: str = field(name="name")
    license_name: str = field(name="licence")
    weights_sha256: str = field(name="weights_sha256")


class SceneCard(Struct, frozen=True):
    """The scene type of the normal dataset, which determines the heads."""

    name: Scene = field(name="name")
    reason: str = field(name="reason")
    frame_size: tuple[Side, Side] = field(name="frame_size")  # of the first normal frame
    masked_fraction: Fraction = field(name="ignored")  # of the crop, masked in the graph


class HeadCard(Struct, frozen=True):
    """The configuration of one scoring head."""

    feature: str = field(name="feature")
    max_clusters: int = field(name="max_clusters")
    # The covariance ridge is `shrinkage` × the mean variance + `floor` (a squared distance).
    shrinkage: float = field(name="shrinkage")
    floor: float = field(name="floor")
    # The head's threshold offset relative to other heads, in widths of its normal score tail.
    threshold_offset: float = field(name="handicap", default=0)
    # Whether it also enters a geometric mean with other heads, without the offset.
    is_averaged: bool = field(name="averaged", default=False)
    # Whether a patch is normal only at the position where it was seen.
    is_positional: bool = field(name="positional", default=False)
    # The least threshold, divided by the square root of the feature's width. A head without one is
    # calibrated on augmentations, with a margin for a short video.
    min_threshold: float = field(name="min_threshold", default=0)


class MotionCard(Struct, frozen=True):
    """The calibration of the motion head. Its limits by cell are among the model's statistics."""

    threshold: Annotated[float, Meta(gt=0)] = field(name="threshold")  # of speed / limit
    power: Annotated[float, Meta(gt=0, le=1)] = field(name="power")
    detects_stops: bool = field(name="detects_stops")


class LightingModeCard(Struct, frozen=True):
    """A lighting mode, such as day or night. Each has its own heads and threshold."""

    frames: int = field(name="frames")
    seconds: float = field(name="seconds")  # of video; images have no duration
    # The minimum, mean and maximum.
    lighting_range: tuple[LightingDescriptor, LightingDescriptor, LightingDescriptor] = field(
        name="lights"
    )
    is_moving: bool = field(name="moving")  # whether the camera view moves
    margin: float = field(name="margin")  # scales the held-out threshold for a short dataset
    median_score: float = field(name="typical")  # the median held-out score
    # The smallest pasted object that is flagged in each quadrant, as a fraction of the view's
    # area. None where no size is flagged. A wholly ignored quadrant has no entry.
    smallest_objects: dict[str, float | None] = field(name="smallest_objects", default_factory=dict)

    def describe_sensitivity(self) -> str:
        """Describe `smallest_objects` in one line."""
        return ", ".join(
            f"{name} {'none' if area is None else f'{100 * area:g}%'}"
            for name, area in self.smallest_objects.items()
        )


class ThresholdCard(Struct, frozen=True):
    """How the threshold (a score of 1) was calibrated."""

    # The user's value: a fraction of frames or a rate of events.
    requested: str = field(name="asked")
    # The fraction of normal frames that may score above 1. For n images, at least 1 / (n + 1).
    false_alarms: float = field(name="false_alarms")
    held_out: HeldOut = field(name="held_out")
    # The amount of data that the requested rate needs, if the dataset was smaller.
    required_data: str | None = field(name="needs")
    is_extrapolated: bool = field(name="extrapolated", default=False)
    # The number of known anomalous frames, and the fraction of them that score above 1.
    anomaly_count: int = field(name="odd_frames", default=0)
    recall: float | None = field(name="recall", default=None)

    @property
    def is_temporal(self) -> bool:
        """Whether the normal frames were a sequence, and not independent images."""
        return self.held_out == "blocks of time"

    def describe_recall(self) -> str | None:
        """Describe how many of the known anomalous frames are flagged, or return None."""
        if self.recall is None:
            return None
        rate = (
            "an unmeasured rate of"
            if self.held_out == "augmentations"
            else f"{100 * self.false_alarms:.2g}%"
        )
        return (
            f"{self.recall:.0%} ({round(self.recall * self.anomaly_count)} of {self.anomaly_count} "
            f"known anomalies), at {rate} false alarms"
        )

    @property
    def warning(self) -> str | None:
        """A warning if the dataset was too small for the requested rate, otherwise None."""
        if self.required_data is None:
            return None
        if self.is_extrapolated:
            return (
                f"The threshold for {self.requested} false alarms is extrapolated: it takes about "
                f"{self.required_data} to measure that rate. Check it on more data with "
                "`ood-edge eval`."
            )
        if self.held_out == "augmentations":
            return (
                "The false-alarm rate is unmeasured: with so few distinct images, the threshold is "
                f"calibrated on augmentations. Measuring it takes {self.required_data}. Check it "
                "with `ood-edge eval`."
            )
        return (
            f"Expect {self.false_alarms:.1%} false alarms (1 in {1 / self.false_alarms:,.0f}): the "
            f"threshold is the largest cross-validated score. A rate of {self.requested} takes "
            f"{self.required_data}."
        )


class TrainingCard(Struct, frozen=True):
    """How a network was trained. Its score replaces the heads."""

    shift: ShiftName = field(name="shift")
    epochs: int = field(name="epochs")
    # The number of frames excluded from training and used to calibrate the threshold.
    held_out: int = field(name="held_out")
    bank: int = field(name="bank")  # feature vectors per shift; 0 for a classifier
    classes: tuple[str, ...] = field(name="classes", default=())
    # The AUROC of each candidate shift, if the shift was selected by OOD-ness.
    oodness: dict[ShiftName, float] = field(name="oodness", default_factory=dict)


def describe_oodness(oodness: dict[ShiftName, float]) -> str:
    """Format each shift's AUROC as a percentage."""
    return ", ".join(f"{name} {100 * auroc:.1f}" for name, auroc in oodness.items())


class ModelCard(Struct, frozen=True):
    """The metadata of a model: its backbone, preprocessing, heads and calibration."""

    backbone: BackboneCard = field(name="backbone")
    resize: ResizeConfig = field(name="resize")
    target: Target = field(name="target")
    precision: Precision = field(name="precision")
    scene: SceneCard = field(name="scene")
    heads: tuple[HeadCard, ...] = field(name="heads")
    lighting_modes: Annotated[tuple[LightingModeCard, ...], Meta(min_length=1)] = field(
        name="kinds"
    )
    threshold: ThresholdCard = field(name="threshold")
    format_version: int = field(name="format_version", default=FORMAT_VERSION)
    recipe: Recipe | None = field(name="recipe", default=None)
    training: TrainingCard | None = field(name="training", default=None)
    motion: MotionCard | None = field(name="motion", default=None)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names of a classifier, otherwise empty."""
        return self.training.classes if self.training else ()

    @property
    def is_fixed_view(self) -> bool:
        """Whether the normal frames were of one camera that does not move."""
        return self.scene.name == "view" and not any(m.is_moving for m in self.lighting_modes)

    @property
    def frames(self) -> int:
        """The number of normal frames in all lighting modes."""
        return sum(mode.frames for mode in self.lighting_modes)
