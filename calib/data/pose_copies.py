"""Rotated and shifted copies, which stand in for the poses that a small dataset lacks."""

import numpy as np

from ood_edge.calib.data.augmentations import perturb_pose
from ood_edge.calib.fit_context import FitContext
from ood_edge.calib.thresholds.order_statistics import MIN_MEASURED_COUNT
from ood_edge.runtime.model.card import HeadCard, Scene

TARGET_IMAGE_COUNT = 100  # of images and copies together
ALIGNED_MAX_ANGLE_DEG = 3.0  # more would teach the heads to accept a rotated part
# Copies also have artificial corners, so they are kept only if they reduce the median held-out
# distance of the real images by this factor.
_MAX_DISTANCE_RATIO = 0.95


def add_pose_copies(context: FitContext, scene: Scene, aligned: bool, head: HeadCard) -> None:
    """Add copies to `context` if it has few images, and if they improve `head` or are needed.

    Fewer than MIN_MEASURED_COUNT images need them, to calibrate the threshold.
    """
    frames = context.list_distinct(context.frames)
    originals = np.resize(frames, max(TARGET_IMAGE_COUNT - len(frames), 0)).tolist()
    if not originals:
        return
    rng = np.random.default_rng(0)
    # One image does not show whether the pose varies, so its copies cover both cases.
    angles = [ALIGNED_MAX_ANGLE_DEG] if aligned else [180.0]
    angles += [180.0, ALIGNED_MAX_ANGLE_DEG] * (len(frames) == 1)
    copies = (
        perturb_pose(
            context.get_image(frame),
            rng,
            angles[index % len(angles)],
            reflect_border=scene != "parts",
        )
        for index, frame in enumerate(originals)
    )
    slots = context.extractor.extract_frames(copies, len(originals), "Augmenting poses")
    copy_originals = dict(zip(slots, originals, strict=True))
    if len(frames) < MIN_MEASURED_COUNT:
        context.pose_copies = copy_originals
        return
    baseline = np.median(context.fit_head(head, context.frames).held_out)
    context.pose_copies = copy_originals
    if np.median(context.fit_head(head, context.frames).held_out) > _MAX_DISTANCE_RATIO * baseline:
        context.pose_copies = {}
