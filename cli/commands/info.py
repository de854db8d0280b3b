"""The `info` command."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from typer import Option

from ood_edge.cli import options
from ood_edge.pipelines.writers.text import escape_control_characters
from ood_edge.runtime.model.card import (
    FULL_FRAME_CROP,
    MAX_WHITE_LEVEL,
    ModelCard,
    TrainingCard,
    describe_oodness,
)
from ood_edge.runtime.times import describe_duration


def print_model_info(
    model: options.Model,
    json: Annotated[bool, Option("--json", help="Print the model's card as JSON.")] = False,
) -> None:
    """Verify a model file's integrity, and show its model card."""
    from ood_edge.runtime.model.file import read_model

    model_file = read_model(model)
    card = model_file.card
    if json:
        print(msgspec.json.format(msgspec.json.encode(card).decode()))
        return
    for name, value in (*_generate_card_rows(card), ("id", model_file.short_id)):
        print(f"{name:<11}{escape_control_characters(value)}")


def _generate_card_rows(card: ModelCard) -> Iterator[tuple[str, str]]:
    from ood_edge.calib.heads.registry import get_head
    from ood_edge.runtime.preprocessing.resize import compute_crop_box

    scene, threshold = card.scene, card.threshold
    yield "backbone", f"{card.backbone.name} (weights' license: {card.backbone.license_name})"
    yield (
        "runs on",
        f"{card.target}, {card.precision}, {card.resize.width}x{card.resize.height} RGB",
    )
    yield "scene", f"{scene.name}: {scene.reason}"
    if (card.resize.crop != FULL_FRAME_CROP and not card.recipe) or scene.masked_fraction:
        box = ",".join(map(str, compute_crop_box(card.resize, *scene.frame_size)))
        size = "x".join(map(str, scene.frame_size))
        yield "region", f"{box} of a {size} frame, {scene.masked_fraction:.0%} of it ignored"
    if card.resize.white not in (None, MAX_WHITE_LEVEL):
        yield "16 bits", f"{card.resize.white} is white"
    if card.recipe:
        shrinkage = "shrunk" if card.heads[0].shrinkage else "not shrunk"
        yield (
            "recipe",
            f"{card.recipe}: {card.heads[0].max_clusters} clusters, covariance {shrinkage}",
        )
        yield "", "its center crop excludes a sixteenth of the frame on each side"
    if card.training:
        yield from _generate_training_rows(card.training)
    for head in card.heads:
        offset_note = ", only for extreme outliers" if head.threshold_offset >= 2 else ""
        yield "head", f"{head.feature}, for {get_head(head.feature).description}{offset_note}"
    if card.motion:
        stops = ", and a conveyor that stops" if card.motion.detects_stops else ""
        yield "head", f"motion, for a wrong speed or direction{stops}"
    for mode in card.lighting_modes:
        frames = f"{mode.frames:,} {'frame' if mode.seconds else 'image'}{'s' * (mode.frames > 1)}"
        if threshold.is_temporal:
            frames += f" of {'a moving' if mode.is_moving else 'a fixed'} view"
        if mode.seconds:
            frames += f" in {describe_duration(mode.seconds)}"
        yield "normal", f"{frames}; median score {mode.median_score:.2f}"
        if mode.smallest_objects:
            yield "", f"smallest object flagged, by area: {mode.describe_sensitivity()}"
    yield "threshold", f"{threshold.requested} false alarms, from held-out {threshold.held_out}"
    if threshold.is_extrapolated:
        yield "", f"extrapolated: measuring this rate needs about {threshold.required_data}"
    elif threshold.warning:
        yield "", threshold.warning
    if recall_description := threshold.describe_recall():
        yield "recall", recall_description
    yield "format", f"version {card.format_version}"


def _generate_training_rows(training: TrainingCard) -> Iterator[tuple[str, str]]:
    schedule = f"{training.epochs:,} epochs with the shift '{training.shift}'"
    yield "training", f"{schedule}; {training.held_out:,} frames held out"
    if training.oodness:
        yield "OOD-ness", describe_oodness(training.oodness)
    if training.classes:
        yield "classes", ", ".join(training.classes)
    else:
        yield "bank", f"{training.bank:,} vectors for each shift"
