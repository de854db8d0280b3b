"""The interface of a head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from ood_edge.calib.data.feature_store import FeatureStore
from ood_edge.export.backbone_graph import Feature
from ood_edge.export.heads.base import HeadGraph
from ood_edge.runtime.arrays import Arrays, FloatArray, IntArray
from ood_edge.runtime.model.card import HeadCard, Scene

S = TypeVar("S", bound="HeadStatistics")


class HeadStatistics(Protocol):
    """A head's sufficient statistics. Cross-validation and updates merge them without frames."""

    def __add__(self: S, other: S) -> S:
        """Return the statistics of the union of both sets of frames."""

    def pack(self, prefix: str) -> Arrays:
        """Return arrays for the model file, with names that start with `prefix`."""


@dataclass(frozen=True)
class Accumulator(Generic[S]):
    """A prior, and a function that computes statistics that can be merged with it."""

    prior: S  # empty for a new model
    compute: Callable[[Sequence[int]], S]  # of the frames with these indexes


@dataclass(frozen=True)
class NovelRows:
    """The high-scoring rows of one frame of an update."""

    rows: FloatArray  # (row_count, D)
    distance_ratio: float  # the frame's distance before the update, divided by the threshold
    threshold: float  # the head's, as a distance
    positions: IntArray | None  # each row's index in the frame; None if the view moves


@dataclass(frozen=True)
class Placement:
    """A head's rank and parameters in one scene."""

    rank: int  # the head of rank 0 sets the scale of the score
    card: HeadCard


class Head(Protocol[S]):
    """A method of scoring one feature, with statistics of type `S`."""

    @property
    def feature(self) -> Feature:
        """The head's input. The feature's name is also the head's."""

    @property
    def description(self) -> str:
        """What it detects, for `ood-edge info`."""

    @property
    def placements(self) -> Mapping[Scene, Placement]:
        """The scenes that use it."""

    @property
    def storage_dtype(self) -> type[np.floating[Any]]:
        """The type in which a fit stores its feature on disk."""

    def start_fit(
        self, card: HeadCard, store: FeatureStore, frames: Sequence[int]
    ) -> Accumulator[S]:
        """Prepare to fit on `frames`, whose features are in `store`."""

    def start_update(
        self, store: FeatureStore, prior: S, novel_rows: Mapping[int, NovelRows]
    ) -> Accumulator[S]:
        """Prepare to add frames to `prior`. `novel_rows` has an entry for each, by its index."""

    def build_graph(self, card: HeadCard, statistics: S) -> HeadGraph:
        """Build the subgraph that scores held-out features during a fit, and frames afterwards."""

    def unpack_statistics(self, card: HeadCard, arrays: Arrays, prefix: str) -> S:
        """Restore the statistics that `HeadStatistics.pack` stored under `prefix`."""
