"""The interface of a fitted head's subgraph."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ood_edge.export.graph import GraphBuilder
from ood_edge.runtime.arrays import FloatArray

# A tensor with this suffix has a row for each patch. The partial pass caches those rows.
PER_PATCH_SUFFIX = "/per_patch"
# A constant with this suffix has a row for each patch. The partial pass selects its rows.
BY_POSITION_SUFFIX = "/by_position"


class HeadTensors(NamedTuple):
    """The names of a head's outputs, as squared distances from normal."""

    frame: str  # (1,)
    patches: str | None = None  # (patch_count,), for a head that gives a heatmap


class HeadGraph(Protocol):
    """A fitted head that can add its computation to a graph."""

    @property
    def feature(self) -> str:
        """The name of its input tensor."""

    @property
    def center(self) -> FloatArray:
        """The mean normal feature, shape (D,). A frame takes the nearest lighting mode's heads."""

    def add_to_graph(self, graph: GraphBuilder, scope: str) -> HeadTensors:
        """Add its nodes for one frame. `scope` is a unique prefix for tensors that it names."""


@dataclass(frozen=True)
class ScaledHead:
    """A head that scores (distance / threshold) ** power.

    A frame's score is the maximum of the averaged heads' geometric mean, and of each head's score
    times its `solo_factor`.
    """

    graph: HeadGraph
    threshold: float = 1.0
    power: float = 1.0
    solo_factor: float = 1.0
    is_averaged: bool = False
