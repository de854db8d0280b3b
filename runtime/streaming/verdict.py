"""Application of a stream's `AlarmSettings` to the result of one frame."""

from dataclasses import replace

import numpy as np

from ood_edge.runtime.arrays import Mask
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.preprocessing.regions import Regions, compute_coverage
from ood_edge.runtime.preprocessing.resize import compute_crop_box
from ood_edge.runtime.results import Result
from ood_edge.runtime.settings import AlarmSettings
from ood_edge.runtime.streaming.heatmap import replace_heatmap
from ood_edge.runtime.streaming.regions import find_regions

_MIN_IGNORED_COVERAGE = 0.2  # of a heatmap cell


class VerdictRule:
    """Masks the ignored regions, and decides whether a frame is anomalous."""

    def __init__(
        self, settings: AlarmSettings, resize: ResizeConfig, heatmap_shape: tuple[int, ...] | None
    ) -> None:
        """Raise OptionError if `settings` need a heatmap, and the model has none."""
        if (settings.min_area or settings.ignored) and heatmap_shape is None:
            raise OptionError("--min-area and --ignore need a heatmap, which this model lacks.")
        self.settings, self._resize, self._heatmap_shape = settings, resize, heatmap_shape or ()
        self._masks_by_size: dict[tuple[int, int], tuple[Mask, Mask]] = {}  # pixels and cells

    def check_frame_size(self, size: tuple[int, int]) -> None:
        """Raise OptionError if the settings do not suit frames of `size` (width, height)."""
        masks = self._get_masks(size)
        scored_fraction = 1 if masks is None else 1 - float(masks[1].mean())
        if not scored_fraction:
            raise OptionError("--ignore leaves no patch of the whole frame. Give a smaller region.")
        if self.settings.min_area:
            crop = compute_crop_box(self._resize, *size)
            pixel_count = round(scored_fraction * crop.width * crop.height)
            if self.settings.compute_min_pixel_count(size) >= pixel_count:
                raise OptionError(
                    f"--min-area must be less than the {pixel_count:,} scored pixels."
                )

    def get_ignored_pixels(self, size: tuple[int, int]) -> Mask | None:
        """Return the ignored pixels of the graph's input, for frames of `size` (width, height)."""
        masks = self._get_masks(size)
        return masks[0] if masks else None

    def _get_masks(self, size: tuple[int, int]) -> tuple[Mask, Mask] | None:
        if self.settings.ignored and size not in self._masks_by_size:
            pixels = Regions(ignored=self.settings.ignored).render_ignored(size, self._resize)
            cells = compute_coverage(pixels, self._heatmap_shape) >= _MIN_IGNORED_COVERAGE
            self._masks_by_size = {size: (pixels, cells)}
        return self._masks_by_size.get(size)

    def mask_result(self, result: Result, size: tuple[int, int]) -> Result:
        """Mask the heatmap of `result`, and lower its score as that lowers the power mean."""
        if (masks := self._get_masks(size)) is None or result.heatmap is None:
            return result
        return replace_heatmap(result, np.where(masks[1], np.float32(0), result.heatmap))

    def decide(self, result: Result, preprocessed: PreprocessedFrame) -> Result:
        """Set the status and the regions of `result`, and scale its heatmap by the threshold."""
        assert result.score is not None
        threshold, regions = self.settings.threshold, result.regions[:0]
        heatmap = None if result.heatmap is None else result.heatmap / np.float32(threshold)
        is_anomalous = result.score > threshold
        if is_anomalous and heatmap is not None:
            regions = find_regions(heatmap, preprocessed.area)
            largest_area = max((region.area for region in regions), default=0)
            is_anomalous = largest_area >= self.settings.compute_min_pixel_count(preprocessed.size)
        regions = regions if is_anomalous else ()
        return replace(
            result,
            status="ood" if is_anomalous else "normal",
            heatmap=heatmap,
            box=regions[0].box if regions else None,
            regions=regions,
        )
