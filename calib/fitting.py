"""`fit`: fits a model on normal frames and saves it."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ood_edge.calib import updater
from ood_edge.calib.backbone import create_resize_config
from ood_edge.calib.backups import replace_with_backup
from ood_edge.calib.data.dataset import (
    MAX_IMAGES,
    MAX_RECIPE_IMAGES,
    Dataset,
    DatasetInput,
    load_dataset,
)
from ood_edge.calib.data.outliers import Outlier
from ood_edge.calib.data.tiled_dataset import TiledDataset
from ood_edge.calib.initial_fit import fit_model
from ood_edge.calib.options import FitKeywords, FitOptions
from ood_edge.calib.recipes.xiao2021 import fit_xiao2021
from ood_edge.calib.thresholds.false_alarms import parse_false_alarms
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.model.card import ModelCard
from ood_edge.runtime.model.file import read_model
from ood_edge.runtime.output_kinds import MODEL, check_outputs
from ood_edge.runtime.preprocessing.regions import Regions
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.times import FULL_RANGE, Time, TimeRange

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class FitReport:
    """The result of `fit`."""

    card: ModelCard
    frames: int  # all that were read; a fit keeps a bounded sample of them
    unreadable: tuple[str, ...]  # a message for each file that was partly or wholly unreadable
    unusual: tuple[Outlier, ...] = ()  # of a new model's dataset, highest score first
    backup: Path | None = None  # of the model that an update replaced


def fit(
    normal: DatasetInput,
    output: str | os.PathLike[str],
    *,
    start: Time | None = None,
    end: Time | None = None,
    odd: DatasetInput | None = None,
    update: str | os.PathLike[str] | None = None,
    same_camera: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    **keywords: "Unpack[FitKeywords]",
) -> FitReport:
    """Fit a model on normal frames, and save it.

    Args:
        normal: Videos, images, directories, globs or arrays.
        output: The model's path. An existing model is replaced atomically, and is backed up if it
            is `update`.
        start: Start time in each normal video.
        end: End time in each normal video.
        odd: Known anomalous frames, which guide the head selection and measure the recall.
        update: A model to add the frames to.
        same_camera: Whether to skip the check that the frames are from the camera of `update`.
        overwrite: Whether to replace a file at `output` that is not a model.
        progress: Receives stages and warnings.
        **keywords: The fields of `FitOptions`.

    Raises:
        OodEdgeError: If an option or a source is invalid, or `output` cannot be written.
    """
    options = FitOptions.from_keywords(keywords)
    time_range = TimeRange.parse(start, end)
    path = Path(output)
    progress = progress or Progress()
    regions = Regions.parse(options.roi, options.ignore)
    is_in_place = update is not None and path.resolve() == Path(update).resolve()
    check_output = partial(check_outputs, [(path, MODEL)], overwrite=overwrite or is_in_place)
    items = normal if isinstance(normal, list | tuple) else [normal]
    named_paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    check_output([options.weights_path, *regions.files, *named_paths])
    if update is not None and (odd is not None or set(keywords) - {"threads", "false_alarms"}):
        raise OptionError(
            "--update keeps the model's backbone, heads and regions. To change them, fit again."
        )
    if options.recipe and odd is not None:
        raise OptionError("--recipe reproduces a published method, which has no --odd. Omit one.")
    if options.recall is not None and odd is None:
        raise OptionError("--recall is measured on known anomalies. Give them with --odd.")
    base_model = None if update is None else read_model(Path(update))
    if base_model and (base_model.card.recipe or base_model.card.training):
        raise OptionError(
            f"{update} uses a published method, which has no update. Create a new model from all "
            "the frames."
        )

    with ExitStack() as stack:
        resize = base_model.card.resize if base_model else create_resize_config(options)
        if base_model is None and options.allows_tiling:
            dataset: Dataset = TiledDataset(resize, regions)
        else:
            dataset = Dataset(resize, regions, MAX_RECIPE_IMAGES if options.recipe else MAX_IMAGES)
        stack.callback(dataset.close)
        check_output(load_dataset(normal, time_range, dataset, progress))
        anomalous = None
        if odd is not None:
            anomalous = stack.enter_context(closing(dataset.create_empty_copy()))
            check_output(load_dataset(odd, FULL_RANGE, anomalous, progress))
            anomalous.list_samples()
        if base_model:
            requested = parse_false_alarms(
                options.false_alarms or base_model.card.threshold.requested
            )
            fit_result = updater.update_model(
                base_model, dataset, requested, same_camera, options.threads, progress
            )
        elif options.recipe:
            for message in dataset.list_sampling_warnings():
                progress.warn(message)
            fit_result = fit_xiao2021(dataset, options, progress)
        else:
            fit_result = fit_model(dataset, options, progress, anomalous=anomalous)
    backup = None
    if is_in_place:
        backup = replace_with_backup(path, fit_result.model)
    else:
        fit_result.model.write(path)

    unreadable = dataset.unreadable | (anomalous.unreadable if anomalous else {})
    for message in unreadable.values():
        progress.warn(message)
    if warning := fit_result.model.card.threshold.warning:
        progress.warn(warning)
    return FitReport(
        fit_result.model.card,
        dataset.frame_count,
        tuple(unreadable.values()),
        fit_result.outliers,
        backup,
    )
