"""Distribution of files to workers, with results yielded in input order."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from importlib.metadata import version
from itertools import count, groupby, islice
from pathlib import Path

from ood_edge.pipelines.archive.pools import open_dask_pool, open_local_pool
from ood_edge.pipelines.archive.resume_cache import compute_file_key, open_resume_cache
from ood_edge.pipelines.archive.serialization import SerializedResults, deserialize_results
from ood_edge.pipelines.archive.task import JobSettings, Task, run_task
from ood_edge.pipelines.interrupts import INTERRUPTS
from ood_edge.pipelines.request import ScoreRequest
from ood_edge.pipelines.writers.summary import Summary
from ood_edge.runtime.backends.onnx_runtime import count_usable_cpus
from ood_edge.runtime.model.file import read_model
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.results import Result
from ood_edge.runtime.sources.files.discovery import is_image

IMAGES_PER_TASK = 32


def score_distributed(
    files: Sequence[Path], request: ScoreRequest, summary: Summary, progress: Progress
) -> Generator[tuple[Result, PreprocessedFrame | None], None, None]:
    """Score `files` on a worker pool, and yield the results in the order of a serial run.

    Files that an interrupted run finished are read from the resume cache.
    """
    assert request.model is not None
    include_snapshots = bool(request.report or request.snapshots)
    model_file = read_model(request.model)
    summary.backend = "Dask workers" if request.scheduler else "worker processes"
    summary.is_distributed, summary.has_labels = True, bool(model_file.card.classes)
    settings = JobSettings(
        version("ood-edge"),
        model_file.checksum,
        request.device,
        request.time_range,
        request.exact,
        request.settings,
        tuple(map(compute_file_key, request.settings.mask_paths)),
        include_snapshots,
        include_heatmaps=request.masks is not None,
    )
    del model_file  # only the workers need its weights
    if request.scheduler is not None:
        pool_context, threads = open_dask_pool(request.scheduler, progress), 1
    else:
        pool_context = open_local_pool(request.workers or 1)
        threads = max(1, count_usable_cpus() // (request.workers or 1))
    threads = request.fit.threads or threads
    model_path, event_ids = request.model.absolute(), count(1)

    with open_resume_cache(settings, request.sources) as cache, pool_context as pool:
        keys = {path: compute_file_key(path) for path in files}
        pending_paths = [path for path, key in keys.items() if not cache.is_finished(key)]
        if len(pending_paths) < len(keys):
            progress.warn(
                f"Resuming an interrupted run: {len(keys) - len(pending_paths):,} files are cached."
            )
        unfinished, batches = set(pending_paths), _batch_files(pending_paths)
        running: dict[Future[list[SerializedResults]], list[Path]] = {}
        for path in files:
            while path in unfinished:
                # Queue one extra task per worker, so that no worker idles between tasks.
                free_slot_count = max(2 * max(pool.get_capacity(), 1) - len(running), 0)
                for batch in islice(batches, free_slot_count):
                    task = Task(settings, model_path, threads, [item.absolute() for item in batch])
                    running[pool.executor.submit(run_task, task)] = batch
                for future in wait(running, 1, FIRST_COMPLETED).done:
                    batch = running.pop(future)
                    cache.store_results(
                        zip(map(keys.__getitem__, batch), future.result(), strict=True)
                    )
                    unfinished.difference_update(batch)
                progress.update("Scoring", len(keys) - len(unfinished), len(keys))
            with INTERRUPTS.defer_signals():  # write all of a file's events before stopping
                yield from deserialize_results(cache.load_results(keys[path]), str(path), event_ids)
            if INTERRUPTS.received:
                raise INTERRUPTS.received


def _batch_files(files: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield each video alone, and consecutive images in batches of up to `IMAGES_PER_TASK`."""
    for are_images, group in groupby(files, is_image):
        while batch := list(islice(group, IMAGES_PER_TASK if are_images else 1)):
            yield batch
