"""Rendering of the reports' templates and embedded images."""

import base64
from pathlib import Path

import jinja2

from ood_edge.pipelines.writers.drawing import encode_jpeg, render_snapshot
from ood_edge.pipelines.writers.text import escape_control_characters
from ood_edge.runtime.files import write_atomically
from ood_edge.runtime.results import Box, Snapshot
from ood_edge.runtime.times import format_time

MAX_IMAGE_COUNT = 200  # about 30 kB each
IMAGE_WIDTH = 480


def encode_images(snapshot: Snapshot, box: Box | None) -> list[str]:
    """Return the frame as a base64 JPEG, and again with its heatmap if it has one."""
    canvases = (
        render_snapshot(snapshot, box, include_heatmap=include_heatmap, max_width=IMAGE_WIDTH)
        for include_heatmap in (False, True)[: 1 + (snapshot.heatmap is not None)]
    )
    return [base64.b64encode(encode_jpeg(canvas, 75)).decode() for canvas in canvases]


def write_page(path: Path, template_name: str, title: str, **variables: object) -> None:
    """Render the template `template_name` with `variables`, and write it to `path` atomically."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(time=format_time, printable=escape_control_characters)
    page = environment.get_template(template_name).render(title=title, **variables)
    write_atomically(path, page.encode())
