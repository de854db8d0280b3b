"""A dataset that keeps its images at two sizes, since the scene determines which is needed."""

from dataclasses import replace
from functools import cache

import numpy as np
from msgspec import structs

from ood_edge.calib.data.dataset import Dataset
from ood_edge.calib.data.input_size import choose_tiling
from ood_edge.export.backbones.tiling import Tiling
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.preprocessing.regions import NO_REGIONS, Regions
from ood_edge.runtime.preprocessing.resize import compute_crop_box
from ood_edge.runtime.sources.frame import Frame

MAX_TILED_PIXELS = 300_000_000  # in all images: 0.9 GB on disk, and up to 3.5 GB of features
MAX_TILED_COUNT = 1500


class TiledDataset(Dataset):
    """If its first frame is a large image, it also adds every frame to `tiled`, at a tiled size."""

    def __init__(self, resize: ResizeConfig, regions: Regions = NO_REGIONS) -> None:
        super().__init__(resize, regions)
        self.tiled: Dataset | None = None
        self._tiling: Tiling | None = None
        self._may_choose_tiling = True
        self._max_tiled_count = 0

    def add_frame(self, frame: Frame) -> None:
        """Add `frame` at both sizes. It is decoded once."""
        frame = replace(frame, load=cache(frame.load))
        super().add_frame(frame)
        if self._may_choose_tiling and self.frame_count:  # the first readable frame
            self._may_choose_tiling = False
            if frame.time_s is None:
                self._tiling = self._choose_tiling(*frame.load().shape[1::-1])
            if self._tiling:
                height, width = self._tiling.size
                resize = structs.replace(self.resize, width=width, height=height, white=None)
                self._max_tiled_count = min(MAX_TILED_PIXELS // (height * width), MAX_TILED_COUNT)
                self.tiled = Dataset(resize, self._regions, self._max_tiled_count)
        if self.tiled:
            self.tiled.add_frame(frame)

    def create_empty_copy(self) -> "TiledDataset":
        """Return an empty dataset with the same two resizes, for the anomalous frames."""
        copy = TiledDataset(self.resize)
        copy.tiled = self.tiled and Dataset(self.tiled.resize, max_images=self._max_tiled_count)
        copy._may_choose_tiling = False
        return copy

    def get_tiling(self) -> Tiling | None:
        """Return the tiling of `tiled`, or None if the typical image is too small to need one."""
        width, height = np.median([sample.size for sample in self.list_samples()], axis=0)
        return self._choose_tiling(int(width), int(height)) and self._tiling

    def close(self) -> None:
        """Delete the temporary files of both sizes."""
        super().close()
        if self.tiled:
            self.tiled.close()

    def _choose_tiling(self, width: int, height: int) -> Tiling | None:
        crop = compute_crop_box(self.resize, width, height)
        return choose_tiling(crop.width, crop.height)
