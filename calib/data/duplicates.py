"""Grouping of duplicate images, which must not be held out from each other."""

from collections.abc import Iterable

import numpy as np

from ood_edge.calib.data.similarity import IDENTICAL_EDGE_DISTANCE, compute_edge_vectors
from ood_edge.runtime.arrays import IntArray, Pixels

# Two images are duplicates if their edge distance (1 − correlation) is below both of these. The
# relative limit keeps aligned parts, which are all similar, from counting as duplicates.
_MAX_EDGE_DISTANCE = 0.04
_MAX_FRACTION_OF_MEDIAN_DISTANCE = 0.1
_BLOCK_SIZE = 256


def group_duplicates(images: Iterable[Pixels], count: int) -> IntArray:
    """Return, for each of `count` images, the index of the first image of its group.

    Copies are found after recompression, resizing or a change of exposure, as are repeated
    captures of a part that did not move.
    """
    vectors = compute_edge_vectors(images, count)
    sample = vectors[:: -(-count // _BLOCK_SIZE)]
    relative_limit = _MAX_FRACTION_OF_MEDIAN_DISTANCE * np.median(1 - sample @ sample.T)
    limit = np.clip(relative_limit, IDENTICAL_EDGE_DISTANCE, _MAX_EDGE_DISTANCE)
    groups = np.arange(count)
    for start in range(0, count, _BLOCK_SIZE):
        end = start + _BLOCK_SIZE
        for index, is_near in enumerate(vectors[start:end] @ vectors[:end].T > 1 - limit, start):
            groups[index] = groups[is_near.argmax()]  # the earliest match, or itself
    return groups
