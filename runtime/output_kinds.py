"""The kinds of file that ood-edge writes, identified by content, and the overwrite check."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ood_edge.runtime.errors import OutputError
from ood_edge.runtime.files import has_content, translate_write_errors

# Media files carry one of these in their metadata.
ANNOTATED_VIDEO_TAG = "ood-edge annotated video"
DEMO_CLIP_TAG = "ood-edge demo clip"
MASK_TAG = "ood-edge mask"
PLOT_TAG = "ood-edge plot"
SNAPSHOT_TAG = "ood-edge snapshot"

MASK_SUFFIX = "_mask.png"

# The files in a camera's state directory.
LOCK_FILE, STATE_FILE, MODEL_FILE, EVENTS_FILE = "lock", "state.json", "model.onnx", "events.jsonl"

_SAMPLE_BYTES = 16_384  # the first record contains a path of up to 4,096 bytes before escaping


@dataclass(frozen=True)
class OutputKind:
    """A type of output file, recognized by a signature in its content."""

    description: str
    signature: str  # a regular expression for the file's first bytes
    in_trailer: bool = False  # whether the last bytes are searched too

    def matches(self, path: Path) -> bool:
        """Return whether the regular file at `path` matches the signature."""
        with path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES)
            if self.in_trailer:
                file.seek(max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0))
                sample += file.read()
        return re.match(self.signature.encode(), sample, re.DOTALL) is not None


_CSV_HEADER = "source,frame,time,score,status"
_JSON_RECORD = r'\{"source": [^\n]*"status": "\w+"'
_JSON_EVENT = r'\{"id": \d+, "kind": '
_TABLE = r"No events\.|No \w+ images\.|Nothing found in |event +kind +start|score +box +\w+ image"

MODEL = OutputKind("an ood-edge model", r"\x08.\x12\x08ood-edge")  # ONNX's producer_name
CHECKPOINT = OutputKind("a training checkpoint", r'.{8}\{"__metadata__":\{[^}]*"steps"')
RECORDS = OutputKind(
    "the scores of recordings", rf'{_CSV_HEADER}(?!,utc)|{_JSON_RECORD}(?!, "utc")|{_TABLE}'
)
EVENTS = OutputKind("the events of recordings", rf'{_JSON_EVENT}(?![^\n]*"start_utc")')
# A camera's logs are appended to, so each format is a separate kind.
CAMERA_RECORDS = {
    "csv": OutputKind("a camera's records in CSV", f"{_CSV_HEADER},utc"),
    "jsonl": OutputKind("a camera's records in JSON Lines", f'{_JSON_RECORD}, "utc"'),
    "table": OutputKind("a camera's table of events", r"[\d-]{10} [\d:]{8}  [^\n]*  event \d+ \("),
}
CAMERA_EVENTS = OutputKind("a camera's events", rf'{_JSON_EVENT}[^\n]*"start_utc"')
REPORT = OutputKind("an ood-edge report", "<!doctype html>.{,600}<title>ood-edge: ")
ANNOTATED_VIDEO = OutputKind("an annotated video", f".{{4}}ftyp.{{,1000}}{ANNOTATED_VIDEO_TAG}")
DEMO_CLIP = OutputKind("the demo's clip", f".{{4}}ftyp.{{,1000}}{DEMO_CLIP_TAG}")
SNAPSHOT = OutputKind("a snapshot", rf"\xff\xd8.{{,100}}{SNAPSHOT_TAG}")
MASK = OutputKind("an ood-edge mask", f".PNG.{{,100}}{MASK_TAG}")
PLOT = OutputKind("an ood-edge plot", rf"(.PNG|%PDF|<\?xml).*{PLOT_TAG}", in_trailer=True)
EVALUATION = OutputKind(
    "an evaluation",
    r'\{\s+"(normal_frames|categories)": |(AUROC|false alarms|detected) {3,}\d|category +AUROC ',
)
BENCHMARK = OutputKind("a benchmark", r'\{\s+"machine": .*"rows": |[^\n]*\n\n[^\n]*\n  ms +p50 ')


def check_outputs(
    outputs: Iterable[tuple[Path | None, OutputKind]],
    inputs: Iterable[Path | None] = (),
    *,
    overwrite: bool,
) -> None:
    """Reject, before any processing, outputs that cannot be written or that would destroy data.

    Args:
        outputs: Each path with the kind of file that will be written there. None is skipped.
        inputs: Files that no output may replace, even with `overwrite`.
        overwrite: Whether an output may replace a file of another kind, or a camera's state.

    Raises:
        OutputError: For the first output that is rejected.
    """
    kind_by_path: dict[Path, OutputKind] = {}
    path_by_identity: dict[tuple[int, int] | str, Path] = {}
    for path, kind in outputs:
        if path is None or not _is_file_output(path):
            continue
        if (identity := _get_identity(path)) in path_by_identity:
            raise OutputError(f"{path} is also another output. Choose another name.")
        path_by_identity[identity], kind_by_path[path] = path, kind
    for identity in map(_get_identity, filter(None, inputs if path_by_identity else ())):
        if identity in path_by_identity:
            raise OutputError(
                f"{path_by_identity[identity]} is also an input. Choose another name."
            )
    for path, kind in () if overwrite else kind_by_path.items():
        if _is_camera_state(path) and kind is not CAMERA_EVENTS:
            problem = "belongs to a camera's state directory"
        elif is_other_kind(path, kind):
            problem = f"exists, and is not {kind.description}"
        else:
            continue
        raise OutputError(f"{path} {problem}. Choose another name, or pass --overwrite.")


def is_other_kind(path: Path, kind: OutputKind) -> bool:
    """Return whether `path` is a non-empty regular file that does not match `kind`."""
    with translate_write_errors(path):
        return has_content(path) and not kind.matches(path)


def _is_file_output(path: Path) -> bool:
    """Validate `path`. Return False for a device such as /dev/null, which outputs may share."""
    with translate_write_errors(path):
        if path.is_dir():
            raise OutputError(f"{path} is a directory. Name a file to write.")
        if not path.parent.is_dir():
            raise OutputError(
                f"Cannot write {path}: its directory does not exist. Create it first."
            )
        return not path.is_char_device()


def _is_camera_state(path: Path) -> bool:
    path = path.resolve()
    is_reserved = path.name in (LOCK_FILE, STATE_FILE, MODEL_FILE, EVENTS_FILE)
    return is_reserved and path.with_name(LOCK_FILE).is_file()


def _get_identity(path: Path) -> tuple[int, int] | str:
    try:
        file_stat = path.stat()
    except OSError:
        return os.path.realpath(path)
    return file_stat.st_dev, file_stat.st_ino
