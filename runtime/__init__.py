"""The inference runtime: model files, backends, sources and streams."""

from importlib import import_module
from typing import TYPE_CHECKING

from ood_edge.runtime.errors import OodEdgeError

if TYPE_CHECKING:
    from ood_edge.runtime.detector import Detector
    from ood_edge.runtime.results import Event, Region, Result
    from ood_edge.runtime.streaming.stream import Stream

__all__ = ["Detector", "Event", "OodEdgeError", "Region", "Result", "Stream"]

_SUBMODULE_BY_NAME = {
    "Detector": "detector",
    "Event": "results",
    "Region": "results",
    "Result": "results",
    "Stream": "streaming.stream",
}


def __getattr__(name: str) -> object:
    # Import lazily, so that `ood-edge --help` loads no inference library.
    if name not in _SUBMODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SUBMODULE_BY_NAME[name]}"), name)
