"""The correction that takes a frame back to the reference's geometry and light."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Mask, Pixels
from ood_edge.runtime.preprocessing.regions import compute_coverage
from ood_edge.runtime.results import Adaptation, Box, Result
from ood_edge.runtime.streaming.heatmap import dilate_mask, replace_heatmap
from ood_edge.runtime.streaming.recovery.registration import (
    IDENTITY_WARP,
    find_hidden_pixels,
    warp_to_reference,
)
from ood_edge.runtime.streaming.recovery.relighting import Relighting, average_locally, shrink_plane

_FILL_SIZE, _FILL_SIGMA_PX = (28, 28), 2.0
_SEAM_FACTOR = 0.7
_REPORTED_GAIN = 3.0  # a smaller change is ordinary automatic exposure


@dataclass(frozen=True, eq=False)
class Correction:
    """A warp, and then a gain or a relighting. The default changes nothing."""

    warp: FloatArray | None = None
    gain: float = 1.0
    relighting: Relighting | None = None
    is_provisional: bool = False  # whether the view was recognized in a light that is unlearned
    tolerance: float = 1.0  # scores are divided by it

    @property
    def changes_light(self) -> bool:
        """Whether it has a gain, or is for an unlearned light."""
        return self.gain != 1 or self.is_provisional

    @property
    def is_identity(self) -> bool:
        """Whether it changes nothing."""
        return self.warp is None and not self.changes_light

    @property
    def has_unknown_light(self) -> bool:
        """Whether it changes the light by more than automatic exposure explains."""
        return self.is_provisional or abs(math.log(self.gain)) > math.log(_REPORTED_GAIN)

    def apply(self, image: Pixels, reference: Pixels | None, ignored: Mask | None) -> Pixels:
        """Return the corrected `image`, in which `ignored` pixels are those of `reference`."""
        if self.gain != 1:
            image = np.asarray(cv2.convertScaleAbs(image, alpha=self.gain), np.uint8)
        if reference is None:
            return image if self.warp is None else warp_to_reference(image, self.warp)
        is_replaced = None if ignored is None else ignored.view(np.uint8)
        if self.warp is not None:
            image, is_hidden = (
                warp_to_reference(image, self.warp),
                find_hidden_pixels(image, self.warp),
            )
            is_replaced = is_hidden if is_replaced is None else is_hidden | is_replaced
        if self.relighting is not None:
            image = self.relighting.apply(image, reference)
        if is_replaced is None:
            return image
        return _fill_from_reference(image, reference, is_replaced)

    def adjust_result(self, result: Result, image: Pixels) -> Result:
        """Lower the scores that the correction of `image` inflates.

        Unknown light may raise every patch, and the filled border may cut an object.
        """
        heatmap = result.heatmap
        if heatmap is None or (self.warp is None and self.tolerance == 1):
            return result
        heatmap = heatmap / self.tolerance
        if self.warp is not None:
            coverage = compute_coverage(find_hidden_pixels(image, self.warp) > 0, heatmap.shape)
            is_seam = dilate_mask(coverage > 0, 1)
            heatmap = np.where(is_seam, _SEAM_FACTOR * heatmap, heatmap)
        return replace_heatmap(result, heatmap)

    def describe(self, image: Pixels, area: Box) -> Adaptation | None:
        """Return the public form, for an `image` that covers `area` of its source frame."""
        if self.is_identity:
            return None
        size = np.array(image.shape[1::-1])
        offset = 0 * IDENTITY_WARP if self.warp is None else self.warp - IDENTITY_WARP
        x, y = (offset @ (*size / 2, 1) / size * (area.width, area.height)).round(1).tolist()
        return Adaptation((x, y), round(self.gain, 2), self.is_provisional)


def _fill_from_reference(image: Pixels, reference: Pixels, is_replaced: Pixels) -> Pixels:
    """Replace pixels with the reference's, offset to the light around them to hide the seam."""
    is_visible = shrink_plane(255 * is_replaced, _FILL_SIZE)[..., None] == 0
    differences = (
        shrink_plane(image, _FILL_SIZE) - shrink_plane(reference, _FILL_SIZE)
    ) * is_visible
    offsets = average_locally(differences, is_visible + np.float32(1e-3), _FILL_SIGMA_PX)
    fill = cv2.add(reference, cv2.resize(offsets, image.shape[1::-1]), dtype=cv2.CV_8U)
    return np.asarray(cv2.copyTo(fill, is_replaced, image.copy()), np.uint8)
