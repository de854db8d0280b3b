"""The reference image of a camera's stream, which lets it correct its view after a restart."""

import math
import time
from pathlib import Path

import cv2
import numpy as np

from ood_edge.runtime.arrays import Pixels
from ood_edge.runtime.files import write_atomically

REFERENCE_FILE = "reference.png"
_SAVE_INTERVAL_S = 600


class ReferenceStore:
    """Keeps one reference image in `directory`. With no directory, it keeps nothing."""

    def __init__(self, directory: Path | None) -> None:
        self._path = directory and directory / REFERENCE_FILE
        self._saved: Pixels | None = None
        self._attempt_s = -math.inf

    @property
    def is_deleted(self) -> bool:
        """Whether the file was deleted since it was last read or written."""
        return self._path is not None and self._saved is not None and not self._path.exists()

    def load(self) -> Pixels | None:
        """Return the stored reference, unless it is missing or damaged."""
        self._saved, self._attempt_s = None, -math.inf
        if self._path is not None and self._path.is_file():
            image = cv2.imread(str(self._path), cv2.IMREAD_COLOR)
            self._saved = None if image is None else np.array(image[..., ::-1], np.uint8, order="C")
        return self._saved

    def save(self, reference: Pixels | None) -> None:
        """Store a new `reference`, at most every _SAVE_INTERVAL_S, or raise OutputError."""
        is_due = time.monotonic() - self._attempt_s >= _SAVE_INTERVAL_S
        if self._path and reference is not None and reference is not self._saved and is_due:
            self._attempt_s = time.monotonic()
            write_atomically(self._path, cv2.imencode(".png", reference[..., ::-1])[1].tobytes())
            self._saved = reference
