"""A model's sensitivity: the smallest synthetic object that it flags in held-out frames."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import cv2
import numpy as np

from ood_edge.calib.data.feature_store import sample_uniformly
from ood_edge.calib.fit_context import FitContext
from ood_edge.calib.thresholds.calibration import fuse_scores
from ood_edge.calib.thresholds.cross_validation import FittedHead
from ood_edge.calib.thresholds.lighting_mode import LightingMode
from ood_edge.export.heads.base import ScaledHead
from ood_edge.runtime.arrays import FloatArray, Mask, Pixels
from ood_edge.runtime.backends import Backend
from ood_edge.runtime.errors import DatasetError
from ood_edge.runtime.model.file import IMAGE, SCORE
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.streaming.scene_change import has_structure

OBJECT_AREAS = 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16  # fractions of the view's area
_QUADRANTS = {
    f"{vertical} {horizontal}": (row, column)
    for (row, vertical), (column, horizontal) in product(
        enumerate(["top", "bottom"]), enumerate(["left", "right"])
    )
}
_OUTLIER_RATIO = 1.4  # to the median; the normal frames of busy views stayed below 1.3
_OBJECTS_PER_QUADRANT = 2  # a size counts only if each of them is flagged


def measure_sensitivity(
    context: FitContext,
    mode: LightingMode,
    backbone: Backend,
    pixel_mask: Mask | None,
    false_alarm_rate: float,
    progress: Progress,
) -> LightingMode:
    """Return `mode`, which was just fitted in `context`, with its `smallest_objects`.

    If a view would flag no object, its outliers are taken for anomalies, and no longer set its
    threshold.

    Raises:
        DatasetError: If a view with visible structure still misses a large, high-contrast object.
    """
    folds = [head.first_fold for head in mode.heads if head.first_fold]
    heads = [(g.feature, context.validator.open_head(ScaledHead(g))) for g, _ in folds]
    frames = [frame for frame in folds[0][1] if frame in context.frames]  # and no pose copies
    images = list(map(context.get_image, sample_uniformly(frames, _OBJECTS_PER_QUADRANT)))
    is_scored = np.ones(images[0].shape[:2], bool) if pixel_mask is None else pixel_mask

    def is_flagged(image: Pixels) -> bool:
        features = backbone.run({IMAGE: image[None]})
        distances = [head.run({name: features[name]})[SCORE] for name, head in heads]
        return bool(fuse_scores(distances, mode.calibrate_heads(false_alarm_rate))[0] > 1)

    def find_smallest_objects() -> dict[str, float | None]:
        smallest_objects = {}
        for seed, (name, quadrant) in enumerate(_QUADRANTS.items()):
            if centers := _choose_centers(is_scored, quadrant, np.random.default_rng(seed)):
                objects = [
                    partial(paste_object, images[n % len(images)], center, (seed, n))
                    for n, center in enumerate(centers)
                ]
                smallest_objects[name] = _find_smallest_area(objects, is_flagged)
        return smallest_objects

    smallest_objects = find_smallest_objects()
    if mode.is_view and not any(smallest_objects.values()):
        if any((_clip_outliers(head.held_out) < head.held_out).any() for head in mode.heads):
            mode = replace(mode, heads=tuple(map(_clip_head, mode.heads)))
            smallest_objects = find_smallest_objects()
            progress.warn(
                "Some frames differ so much from the rest that they would hide large objects, so "
                "they do not set the threshold. Review the largest outliers."
            )
        misses_all = not (
            any(smallest_objects.values()) or is_flagged(_paste_color_blocks(images[0]))
        )
        if misses_all and has_structure(images[0]):
            raise DatasetError(
                "The model would not flag even an object that covers half of the view, because the "
                "normal frames vary too much. Remove anomalies and other cameras from them, use "
                "--ignore on what varies, or raise --false-alarms."
            )
    return replace(mode, smallest_objects=smallest_objects)


def _clip_outliers(distances: FloatArray) -> FloatArray:
    return (
        distances.clip(max=_OUTLIER_RATIO * np.median(distances)) if len(distances) else distances
    )


def _clip_head(head: FittedHead) -> FittedHead:
    return replace(
        head,
        held_out=_clip_outliers(head.held_out),
        held_out_augmented=_clip_outliers(head.held_out_augmented),
    )


def _paste_color_blocks(image: Pixels) -> Pixels:
    """Return `image` with blocks of saturated colors over its central half."""
    height, width = image.shape[:2]
    pasted = image.copy()
    window = pasted[height // 7 : -height // 7, width // 7 : -width // 7]
    blocks = np.random.default_rng(1).choice(np.array([0, 255], np.uint8), (20, 20, 3))
    window[:] = cv2.resize(blocks, window.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    return pasted


def paste_object(
    image: Pixels, center: tuple[int, int], seed: tuple[int, int], area: float
) -> Pixels:
    """Return `image` with a textured disk at `center` (x, y), which covers the fraction `area`.

    The disk is as bright as the image on average, and is gray in a monochrome image.
    """
    rng, (height, width) = np.random.default_rng(seed), image.shape[:2]
    side = round(2 * np.sqrt(area * height * width / np.pi))
    is_monochrome = np.ptp(image.mean(axis=(0, 1))) < 1
    reflectance = np.exp(
        rng.normal(0, 0.5, (4, 4, 1)) + rng.normal(0, 0.3, 3) * (not is_monochrome)
    )
    texture = cv2.resize(reflectance * image.mean(), (side, side), interpolation=cv2.INTER_CUBIC)
    x, y = np.clip(np.subtract(center, side // 2), 0, np.maximum((width - side, height - side), 0))
    ys, xs = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    pasted = image.copy()
    window = pasted[y : y + side, x : x + side]
    crop = np.s_[: window.shape[0], : window.shape[1]]
    is_inside = (xs**2 + ys**2 <= 1)[crop]
    window[is_inside] = texture[crop][is_inside].clip(0, 255)
    return pasted


def _choose_centers(
    is_scored: Mask, quadrant: tuple[int, int], rng: np.random.Generator
) -> list[tuple[int, int]]:
    """Return random scored pixels (x, y) of `quadrant` (row, column), or none if it has none."""
    ys, xs = np.nonzero(is_scored)
    height, width = is_scored.shape
    indexes = np.flatnonzero((2 * ys // height == quadrant[0]) & (2 * xs // width == quadrant[1]))
    if not len(indexes):
        return []
    return [(int(xs[n]), int(ys[n])) for n in rng.choice(indexes, _OBJECTS_PER_QUADRANT)]


def _find_smallest_area(
    objects: "list[partial[Pixels]]", is_flagged: Callable[[Pixels], bool]
) -> float | None:
    index = bisect_left(
        OBJECT_AREAS, True, key=lambda area: all(is_flagged(paste(area)) for paste in objects)
    )
    return OBJECT_AREAS[index] if index < len(OBJECT_AREAS) else None
