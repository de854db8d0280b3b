"""Similarity measures between normal frames, which determine the scene."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, pairwise

import cv2
import numpy as np

from ood_edge.calib.data.dataset import MIN_FRAMES, Dataset
from ood_edge.calib.data.feature_store import sample_uniformly
from ood_edge.calib.thresholds.order_statistics import MIN_MEASURED_COUNT
from ood_edge.export.heads.layout import LAYOUT, extract_edge_features
from ood_edge.export.heads.patches import PATCHES
from ood_edge.export.heads.pooled import POOLED
from ood_edge.runtime.arrays import Arrays, FloatArray, Pixels
from ood_edge.runtime.model.card import Scene, SceneCard
from ood_edge.runtime.streaming.scene_change import (
    apply_high_pass,
    compute_lighting_descriptor,
    find_textured_tiles,
    split_tiles,
)

# Correlation of high-pass images: above 0.7 for one view, and near 0.1 for unrelated images.
MIN_VIEW_CORRELATION = 0.7
MIN_ALIGNED_CORRELATION = 0.3  # twice that of centered parts in random orientations
# In a sequence, consecutive images are at most this fraction as far apart as random pairs. For
# separate parts, however well aligned, the ratio is near 1.
MAX_SEQUENCE_DISTANCE_RATIO = 0.6
_CUT_DISTANCE_RATIO = 0.9
# Sensor noise and compression alone keep 1 − correlation below this.
IDENTICAL_EDGE_DISTANCE = 0.002
# Cosine similarity of pooled features: up to 0.7 for photographs of one class, and 0.9 for parts.
MIN_CLASS_COSINE = 0.8
MIN_PART_COSINE = 0.9
# Correlation of edge layouts: up to about 0.3 for photographs of one class, and near 0.5 for
# garments laid flat.
MIN_POSE_CORRELATION = 0.4
MIN_MOTION_PX = 0.8  # at the graph's input
MIN_MOVING_TILE_FRACTION = 0.8  # water or a conveyor may fill most of a fixed view
# A fixed camera's background shifts by about 0.02 pixels, and a part in a jig by tenths or more.
MAX_STATIC_SHIFT_PX = 0.1
_EDGE_SIDE_PX = 56
_SEQUENCE_SAMPLE_COUNT = 64
_TIME_LAPSE_SAMPLE_COUNT = 600
_MIN_DAILY_RANGE = 0.4  # of either lighting descriptor; a lit station varies far less
# The autocorrelation of the light falls below minus this within a day, and then rises above it.
_MIN_DAILY_CORRELATION = 0.5
_MIN_OPPOSITE_LAG = 3  # in images; a station may alternate its lamps from one image to the next

# These thresholds depend on the features' sign: ReLU outputs are all positive, and so more similar
# to each other than a transformer's. The squared norm of an image's mean patch is above this for
# wood, grass and tiles, and below it for objects.
_MIN_SURFACE_SQUARED_NORM = {"signed": 0.45, "positive": 0.68}
# Cosine distance of mean patches: below this at night or after a bump, above for another location.
_MAX_CAMERA_DISTANCE = {"signed": 0.15, "positive": 0.11}


def is_temporal_sequence(dataset: Dataset) -> bool:
    """Return whether `dataset` has video, or images that are frames of a video or a time-lapse."""
    samples = dataset.list_samples()
    if any(sample.time_s is not None for sample in samples):
        return True
    if len(samples) < MIN_FRAMES:
        return False
    if _shows_days_and_nights(dataset):
        return True
    middle = samples[max(len(samples) - _SEQUENCE_SAMPLE_COUNT, 0) // 2 :][:_SEQUENCE_SAMPLE_COUNT]
    spaced = sample_uniformly(samples, _SEQUENCE_SAMPLE_COUNT)
    consecutive, spread = (
        compute_edge_vectors(map(dataset.get_image, subset), len(subset))
        for subset in (middle, spaced)
    )
    typical_distance = np.median(1 - spread @ spread.T)
    # Steps are measured from the last distinct image, since copies of a file sort next to it.
    steps, previous = [], consecutive[0]
    for vector in consecutive:
        if (distance := 1 - vector @ previous) > IDENTICAL_EDGE_DISTANCE:
            steps.append(distance)
            previous = vector
    if not steps or typical_distance <= IDENTICAL_EDGE_DISTANCE:
        return True
    max_step = max(MAX_SEQUENCE_DISTANCE_RATIO * typical_distance, 2 * IDENTICAL_EDGE_DISTANCE)
    # Recompressed copies also make most steps small, but the others are as large as any.
    has_cuts = np.quantile(steps, 0.8) > max(_CUT_DISTANCE_RATIO * typical_distance, max_step)
    return bool(np.median(steps) <= min(max_step, 1 - MIN_VIEW_CORRELATION) and not has_cuts)


def build_default_scene_card(dataset: Dataset, is_temporal: bool) -> SceneCard:
    """Build the scene card for a method whose score does not depend on the scene."""
    samples = dataset.list_samples()
    if not is_temporal:
        return SceneCard("photos", "the images are stills", samples[0].size, 0)
    is_video = any(sample.time_s is not None for sample in samples)
    reason = "it is video" if is_video else "the images are a sequence from one camera"
    return SceneCard("view", reason, samples[0].size, 0)


def choose_scene(
    images: Sequence[Pixels], outputs: Sequence[Arrays], allows_view: bool = True
) -> tuple[Scene, str]:
    """Return the scene of a set of images, and the reason for the choice.

    Args:
        images: A small uniform sample of the set.
        outputs: The backbone's outputs for each of `images`.
        allows_view: Whether the set is large enough for the `view` scene.
    """
    view_correlation = _compute_nearest_cosine(compute_edge_vectors(images, len(images)))
    if allows_view and view_correlation >= MIN_VIEW_CORRELATION and _has_static_background(images):
        return (
            "view",
            f"the images are of one fixed view (their edges correlate at {view_correlation:.2f})",
        )
    cosine = _compute_nearest_cosine(np.concatenate([output[POOLED.name] for output in outputs]))
    reason = f"the images show one kind of thing (cosine {cosine:.2f} to their nearest)"
    if is_few := len(images) < MIN_MEASURED_COUNT:
        reason = f"there are fewer than {MIN_MEASURED_COUNT} distinct images"
    if (is_few or cosine >= MIN_CLASS_COSINE) and PATCHES.name in outputs[0]:
        means = np.concatenate([output[PATCHES.name].mean(axis=(1, 2)) for output in outputs])
        if np.median((means**2).sum(axis=1)) >= _MIN_SURFACE_SQUARED_NORM[_classify_sign(means)]:
            return "surfaces", f"{reason}, and one surface fills each"
    if is_few:
        return "parts", reason
    pose_correlation = _compute_pose_correlation(
        np.concatenate([output[LAYOUT.name] for output in outputs])
    )
    if cosine < MIN_PART_COSINE and pose_correlation >= MIN_POSE_CORRELATION:
        return "catalogue", (
            f"the images show different things (cosine {cosine:.2f} to their nearest) in one pose "
            f"(their layouts correlate at {pose_correlation:.2f})"
        )
    if cosine < MIN_CLASS_COSINE:
        return "photos", f"the images are varied (cosine {cosine:.2f} to their nearest)"
    return "parts", reason


def is_aligned(images: Sequence[Pixels]) -> bool:
    """Return whether `images` show their parts in one pose. One image does not show that."""
    vectors = compute_edge_vectors(images, len(images))
    correlations = (vectors @ vectors.T)[np.triu_indices(len(images), 1)]
    return len(images) > 1 and bool(np.median(correlations) >= MIN_ALIGNED_CORRELATION)


def is_moving(images: Sequence[Pixels]) -> bool:
    """Return whether nearly all textured tiles shift between `images`, as when the camera moves."""
    motion_flags = []
    for a, b in combinations(
        [split_tiles(apply_high_pass(image, 224)) for image in sample_uniformly(images, 4)], 2
    ):
        window = cv2.createHanningWindow(a.shape[1:], cv2.CV_32F)
        is_textured = find_textured_tiles(a) & find_textured_tiles(b)
        shifts = [
            cv2.phaseCorrelate(x, y, window)[0]
            for x, y in zip(a[is_textured], b[is_textured], strict=True)
        ]
        motion_flags.append(
            len(shifts) > 0
            and np.mean(np.hypot(*np.transpose(shifts)) > MIN_MOTION_PX) > MIN_MOVING_TILE_FRACTION
        )
    return bool(sum(motion_flags) >= 2)


def is_moving_sequence(
    frames: Sequence[int], get_image: Callable[[int], Pixels], is_video: bool
) -> bool:
    """Return whether the camera moves during `frames`, which are in time order."""
    if is_video:
        return is_moving([get_image(frame) for frame in sample_uniformly(frames, 4)])
    # Images can be days apart, and their shadows then shift as if the camera had moved.
    starts = sample_uniformly(range(max(len(frames) - 3, 1)), 5)
    flags = [is_moving([get_image(frame) for frame in frames[n : n + 4]]) for n in starts]
    return sum(flags) > len(flags) / 2


def is_other_camera(known: FloatArray, new: FloatArray) -> bool:
    """Return whether the mean feature `new` (D,) is far from each mode's in `known` (K, D)."""
    cosines = known @ new / (np.linalg.norm(known, axis=1) * np.linalg.norm(new) + 1e-12)
    return bool(1 - cosines.max() > _MAX_CAMERA_DISTANCE[_classify_sign(known)])


def compute_edge_vectors(images: Iterable[Pixels], count: int) -> FloatArray:
    """Return a unit vector for each of `count` images. Their products are edge correlations."""
    return np.fromiter(map(_compute_edge_vector, images), (np.float32, _EDGE_SIDE_PX**2), count)


def _shows_days_and_nights(dataset: Dataset) -> bool:
    """Return whether the light alternates widely and periodically, as in a time-lapse."""
    samples = sample_uniformly(dataset.list_samples(), _TIME_LAPSE_SAMPLE_COUNT)
    lighting = np.array([compute_lighting_descriptor(dataset.get_image(s)) for s in samples])
    for values in lighting.T[
        np.ptp(np.quantile(lighting, [0.1, 0.9], axis=0), axis=0) > _MIN_DAILY_RANGE
    ]:
        centered = (values - values.mean()) / values.std()
        lags = np.arange(1, len(values) * 2 // 3)
        autocorrelation = np.array([np.mean(centered[lag:] * centered[:-lag]) for lag in lags])
        is_opposite = autocorrelation < -_MIN_DAILY_CORRELATION
        half_day = int(is_opposite.argmax())
        if (
            half_day >= _MIN_OPPOSITE_LAG
            and autocorrelation[half_day:].max() > _MIN_DAILY_CORRELATION
        ):
            return True
    return False


def _has_static_background(images: Sequence[Pixels]) -> bool:
    """Return whether at least 15% of the textured tiles stay in position between `images`."""
    pairs = sample_uniformly(list(pairwise(images)), 8)  # neighbors have the most similar lighting
    all_shifts = (_track_tiles(*(apply_high_pass(image, 224) for image in pair)) for pair in pairs)
    flags = [
        np.quantile(shifts, 0.15) < MAX_STATIC_SHIFT_PX for shifts in all_shifts if len(shifts)
    ]
    return not flags or bool(sum(flags) > len(flags) / 2)  # dark frames have no textured tile


def _track_tiles(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return the shift in pixels of each textured tile between two high-pass images.

    Lucas-Kanade tracking averages out sensor noise, which phase correlation would amplify.
    """
    a_tiles, b_tiles = split_tiles(a), split_tiles(b)
    tile_side = a_tiles.shape[1]
    axis = np.arange(tile_side / 2, len(a), tile_side, dtype=np.float32)
    centers = np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2)
    first, second = (
        cv2.convertScaleAbs(x.clip(-3 * x.std(), 3 * x.std()) / (x.std() + 1e-6), None, 40, 128)
        for x in (a, b)
    )
    tracked, *_ = cv2.calcOpticalFlowPyrLK(
        first,
        second,
        centers,
        centers.copy(),
        winSize=(tile_side, tile_side),
        maxLevel=1,
        minEigThreshold=0,
    )
    is_textured = find_textured_tiles(a_tiles) & find_textured_tiles(b_tiles)
    return np.asarray(np.linalg.norm(tracked - centers, axis=1)[is_textured])


def _classify_sign(features: FloatArray) -> str:
    return "signed" if features.min() < 0 else "positive"


def _compute_edge_vector(image: Pixels) -> FloatArray:
    """Return the high-pass image as a unit vector, which is invariant to exposure."""
    edges = apply_high_pass(image, _EDGE_SIDE_PX).ravel() + 1e-3  # so that blank images are similar
    return np.asarray(edges / np.linalg.norm(edges))


def _compute_pose_correlation(layouts: FloatArray) -> float:
    """Return the mean pairwise correlation of the edge layouts."""
    edges = extract_edge_features(layouts)
    if not edges.size:
        return 0
    rows = (edges - edges.mean(axis=2, keepdims=True)).reshape(len(edges), -1)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6
    return float((rows @ rows.T)[np.triu_indices(len(rows), 1)].mean())


def _compute_nearest_cosine(vectors: FloatArray) -> float:
    """Return the median cosine similarity of unit `vectors` to their nearest neighbors."""
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, -1)
    return float(np.median(cosines.max(axis=1)))
