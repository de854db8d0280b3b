"""Registration of a frame to a reference image.

A warp has the shape (2, 3), and maps the reference's pixel coordinates to the frame's.
"""

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Mask, Pixels

IDENTITY_WARP = np.eye(2, 3)
MAX_SHIFT = 0.25  # of any corner, as a fraction of the side; beyond it, the view is another one
_MAX_CORNER_COUNT = 200
_MIN_INLIER_COUNT, _MIN_INLIER_FRACTION = 12, 0.1
_MIN_INLIER_SPREAD = 0.6  # relative to all corners', so that one moving object is no warp


def estimate_warp(reference: Pixels, image: Pixels, pixel_aspect: float = 1) -> FloatArray | None:
    """Return the warp from `reference` to `image`, or None if they do not show the same view.

    In the source frame, the warp is a shift, a rotation and a zoom, which moved objects rarely fit.
    `pixel_aspect` is the width of one pixel of the images there, divided by its height.
    """
    fixed, moved = _normalize_contrast(reference), _normalize_contrast(image)
    corners = cv2.goodFeaturesToTrack(fixed, _MAX_CORNER_COUNT, 0.05, len(fixed) / 24)
    if corners is None or len(corners) < _MIN_INLIER_COUNT:
        return None
    to_source = np.diag([pixel_aspect, 1, 1])

    def refine_warp(warp: FloatArray) -> tuple[FloatArray, Mask]:
        tracked, _, _ = cv2.calcOpticalFlowPyrLK(
            fixed,
            moved,
            corners,
            cv2.transform(corners, warp),
            winSize=(15, 15),
            maxLevel=2,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        )
        start, end = (cv2.transform(points, to_source[:2]) for points in (corners, tracked))
        estimate, flags = cv2.estimateAffinePartial2D(start, end, ransacReprojThreshold=1.2)
        if estimate is None:
            return warp, np.zeros(len(corners), bool)
        return np.linalg.inv(to_source[:2, :2]) @ estimate @ to_source, flags.ravel() > 0

    window = cv2.createHanningWindow(fixed.shape[::-1], cv2.CV_32F)
    shift, _ = cv2.phaseCorrelate(fixed - np.float32(128), moved - np.float32(128), window)
    # Water misleads the phase correlation. A second pass reaches more corners after a rotation.
    candidates = map(refine_warp, (np.column_stack([np.eye(2), shift]), IDENTITY_WARP))
    warp, is_inlier = refine_warp(max(candidates, key=lambda candidate: candidate[1].sum())[0])
    is_supported = (
        is_inlier.sum() >= max(_MIN_INLIER_COUNT, _MIN_INLIER_FRACTION * len(corners))
        and (corners[is_inlier].std(axis=0) >= _MIN_INLIER_SPREAD * corners.std(axis=0)).any()
    )
    return warp if is_supported and compare_warps(warp, IDENTITY_WARP, image) <= MAX_SHIFT else None


def compare_warps(first: FloatArray, second: FloatArray, image: Pixels) -> float:
    """Return the largest distance between the warped corners of `image`, relative to its side."""
    height, width = image.shape[:2]
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    return float(np.hypot(*((first - second) @ corners / [[width], [height]])).max())


def warp_to_reference(image: Pixels, warp: FloatArray) -> Pixels:
    """Return `image` in the reference's coordinates."""
    flags, size = cv2.WARP_INVERSE_MAP | cv2.INTER_CUBIC, image.shape[1::-1]
    warped = cv2.warpAffine(image, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(warped, np.uint8)


def find_hidden_pixels(image: Pixels, warp: FloatArray) -> Pixels:
    """Return 1 for each pixel of the reference well outside `image`, and 0 for the others."""
    zeros, size = np.zeros(image.shape[:2], np.uint8), image.shape[1::-1]
    is_hidden = cv2.warpAffine(zeros, warp, size, flags=cv2.WARP_INVERSE_MAP, borderValue=(1,))
    # A repeated border stands in for a few pixels better than the reference does.
    return np.asarray(cv2.erode(is_hidden, np.ones((7, 7), np.uint8)), np.uint8)


def warp_heatmap(heatmap: FloatArray, warp: FloatArray, image: Pixels) -> FloatArray:
    """Move `heatmap` from the reference's coordinates to those of `image`, by whole cells."""
    cell_size = np.divide(image.shape[1::-1], heatmap.shape[::-1])
    to_pixels = np.vstack([np.column_stack([np.diag(cell_size), cell_size / 2]), [0, 0, 1]])
    cell_warp = (np.linalg.inv(to_pixels) @ np.vstack([warp, [0, 0, 1]]) @ to_pixels)[:2]
    moved = cv2.warpAffine(
        heatmap,
        cell_warp,
        heatmap.shape[::-1],
        flags=cv2.INTER_NEAREST,
        borderValue=(float(np.median(heatmap)),),
    )
    return np.asarray(moved, np.float32)


def _normalize_contrast(image: Pixels) -> Pixels:
    """Return a gray image of local contrast, which depends little on the light."""
    gray = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32), (5, 5), 1)
    detail = gray - cv2.blur(gray, (13, 13))
    deviation = cv2.blur(np.abs(detail), (25, 25))
    return np.asarray(
        np.clip(128 + 60 * detail / (deviation + deviation.mean() + 0.1), 0, 255), np.uint8
    )
