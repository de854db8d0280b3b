"""PNG masks of the anomalous regions, at the source's resolution."""

import io
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.files import translate_write_errors, write_atomically
from ood_edge.runtime.output_kinds import MASK, MASK_SUFFIX, MASK_TAG, check_outputs
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import Result
from ood_edge.runtime.streaming.regions import render_mask


class MaskWriter:
    """Saves a mask for each scored image, and for each video frame that has a region.

    Masks mirror the paths of `files` below their common directory, so that no two have one name.
    """

    def __init__(self, directory: Path, files: Sequence[Path], overwrite: bool) -> None:
        self._directory, self._overwrite = directory, overwrite
        paths = {os.path.abspath(path) for path in files}  # noqa: PTH100 (keeps symbolic links)
        self._root = os.path.commonpath({str(Path(path).parent) for path in paths})
        stem_counts = Counter(Path(path).with_suffix("") for path in paths)
        self._ambiguous_stems = {stem for stem, count in stem_counts.items() if count > 1}
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Save the mask of `result`: 255 in its regions, and 0 elsewhere.

        Raises:
            OptionError: If the model has no heatmap.
            OutputError: If the mask would replace a file that is not an ood-edge mask.
        """
        if result.score is None or preprocessed is None:
            return
        if result.heatmap is None:
            raise OptionError(
                "--masks needs a heatmap, which this model lacks. Fit it with --scene parts."
            )
        if result.time_s is not None and not result.regions:
            return
        mask = np.zeros(preprocessed.size[::-1], bool)
        if result.regions:
            mask = render_mask(result.heatmap, preprocessed.area, preprocessed.size)
        path = self._build_path(result)
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        check_outputs([(path, MASK)], overwrite=self._overwrite)
        metadata, content = PngImagePlugin.PngInfo(), io.BytesIO()
        metadata.add_text("Software", MASK_TAG)
        Image.fromarray(mask * np.uint8(255)).save(content, "PNG", pnginfo=metadata)
        write_atomically(path, content.getvalue())

    def close(self) -> None:
        """Do nothing: no file stays open."""

    def _build_path(self, result: Result) -> Path:
        source = Path(os.path.abspath(result.source or ""))  # noqa: PTH100
        stem = source if source.with_suffix("") in self._ambiguous_stems else source.with_suffix("")
        frame_suffix = "" if result.time_s is None else f"-frame{result.frame:06}"
        return self._directory / f"{stem.relative_to(self._root)}{frame_suffix}{MASK_SUFFIX}"
