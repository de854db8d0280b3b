"""Alarms on video with simulated incidents: small objects, disturbed cameras and whole days."""

from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from labelled import Clip, load_fixed_camera_clips, write_clip
from simulated_days import IMAGES_PER_DAY, extract_cutout, illuminate_frame

from ood_edge.calib import fit
from ood_edge.runtime import Detector, Event
from ood_edge.runtime.arrays import Pixels
from ood_edge.runtime.sources import read_file

_RNG = np.random.default_rng(0)


def add_noise(rgb: Pixels, deviation: float) -> Pixels:
    """Add Gaussian luminance noise of `deviation` gray levels."""
    noise = deviation * _RNG.standard_normal((*rgb.shape[:2], 1), np.float32)
    return np.clip(rgb + noise, 0, 255).astype(np.uint8)


def apply_nudge(rgb: Pixels) -> Pixels:
    """Shift the view by 4% of its width, and rotate it by 2 degrees."""
    height, width = rgb.shape[:2]
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), 2, 1)
    warp[:, 2] += 0.04 * width, -0.02 * height
    return cv2.warpAffine(rgb, warp, (width, height), borderMode=cv2.BORDER_REFLECT)


def apply_exposure(rgb: Pixels) -> Pixels:
    """Halve the pixel values, as automatic exposure does for a bright vehicle."""
    return rgb // 2


def apply_dimming(rgb: Pixels) -> Pixels:
    """Reduce the pixel values to a fifth, with sensor noise."""
    return add_noise(rgb // 5, 2)


def apply_infrared(rgb: Pixels) -> Pixels:
    """Simulate an infrared lamp: no color, other reflectances, dark corners and noise."""
    ys, xs = np.ogrid[-1 : 1 : rgb.shape[0] * 1j, -1 : 1 : rgb.shape[1] * 1j]
    gray = (rgb @ np.float32([0.8, 0.5, -0.3])).clip(0) / (1 + 0.6 * (xs**2 + ys**2))
    return add_noise(np.dstack([gray] * 3), 5)


def list_events(detector: Detector, path: Path) -> list[tuple[Event, float]]:
    """Return each closed event of the video `path`, with the time at which it was opened."""
    opened_s, events = {}, []
    for result in detector.scan(path):
        for event in result.events:
            opened_s.setdefault(event.id, result.time_s)
            events += [(event, opened_s[event.id])] * (event.end is not None)
    return events


def load_frames(clip: Clip, start: int, end: int, step: int = 1) -> list[Pixels]:
    """Return the frames of the clip's video with the indexes `range(start, end, step)`."""
    return [frame.load() for frame in islice(read_file(clip.train_path), start, end, step)]


def evaluate_recovery(data_directory: Path, model_path: Path) -> None:
    """Disturb each camera after 3 s of normal frames, and show an anomaly 5 s later, for 4 s."""
    clips = load_fixed_camera_clips(data_directory)
    disturbances = apply_nudge, apply_exposure, apply_dimming, apply_infrared
    for name, normal_range, anomaly_range in (
        ("room", (10, 50), (70, 110)),
        ("bottles", (30, 150, 3), (230, 350, 3)),
        ("plaza", (405, 485), (560, 600)),
        ("canoe", (400, 640, 3), (900, 1020, 3)),
    ):
        detector = Detector(clips[name].fit_model(model_path.parent))
        normal = load_frames(clips[name], *normal_range)
        frames = (normal + normal[::-1])[:80] + load_frames(clips[name], *anomaly_range)
        for disturb in disturbances:
            path = model_path.with_name("disturbed.mp4")
            write_clip(path, [*frames[:30], *map(disturb, frames[30:])])
            events = list_events(detector, path)
            before = [f"{event.kind}/{event.head}" for event, at_s in events if at_s < 8]
            delays = [at_s - 8 for event, at_s in events if at_s >= 8 and event.kind == "ood"]
            print(
                f"{name}, {disturb.__name__.removeprefix('apply_')}: the change gave {before}; "
                + (f"anomaly after {min(delays):.1f} s" if delays else "anomaly missed"),
                flush=True,
            )


def evaluate_small_objects(data_directory: Path, model_path: Path) -> None:
    """Leave or remove an object of 0.5% of the frame, or show it in single frames, as an insect."""
    clips = load_fixed_camera_clips(data_directory)
    source = load_frames(clips["room"], 300, 301)[0]
    cutout = extract_cutout(source, load_frames(clips["room"], 10, 11)[0])
    rng, path = np.random.default_rng(0), model_path.with_name("objects.mp4")
    for name, frame_range in (("room", (0, 50)), ("bottles", (0, 150, 3)), ("plaza", (400, 450))):
        frames = load_frames(clips[name], *frame_range)
        height, width = frames[0].shape[:2]
        side = round(np.sqrt(0.005 * height * width))
        torso = cutout.rgb[len(cutout.rgb) // 4 : len(cutout.rgb) // 2]
        patch = cv2.resize(torso, (side, side), interpolation=cv2.INTER_AREA)
        corners = rng.integers(0, (height - side, width - side), (6, 2))

        def paste(rgb: Pixels, some_corners: Iterable[tuple[int, int]], patch=patch) -> Pixels:
            pasted = rgb.copy()
            for y, x in some_corners:
                pasted[y : y + len(patch), x : x + len(patch)] = patch
            return pasted

        def measure_delays(
            detector: Detector, before: Iterable, list_after: Callable, frames=frames
        ) -> str:
            delays = []
            for index in range(6):
                edited = [
                    paste(f, before if n < 15 else list_after(index)) for n, f in enumerate(frames)
                ]
                write_clip(path, edited)
                delays += [at_s - 1.5 for _, at_s in list_events(detector, path)][:1]
            return f"{len(delays)} of 6, after {np.round(delays, 1).tolist()} s"

        detector = Detector(clips[name].fit_model(model_path.parent))
        left = measure_delays(detector, [], lambda index, c=corners: c[index : index + 1])
        write_clip(path, [paste(f, corners[: 6 * (n % 12 == 6)]) for n, f in enumerate(frames)])
        insect_count = len(list_events(detector, path))
        write_clip(path, [paste(frame, corners) for frame in frames])
        fit(path, model_path)
        removed = measure_delays(
            Detector(model_path), corners, lambda index, c=corners: np.delete(c, index, axis=0)
        )
        print(f"{name}: left {left}; removed {removed}; insects {insect_count} events", flush=True)


def evaluate_days(data_directory: Path, model_path: Path) -> None:
    """Fit on three simulated days of one image every 20 minutes, and screen eight more."""
    clips = load_fixed_camera_clips(data_directory)
    empty_room = load_frames(clips["room"], 10, 11)[0]
    people = [extract_cutout(f, empty_room) for f in load_frames(clips["room"], 100, 801, 500)]
    plaza = np.median(load_frames(clips["plaza"], 0, 500, 10), axis=0).astype(np.uint8)
    rng, fit_count, day_count = np.random.default_rng(0), 3 * IMAGES_PER_DAY, 8
    for name, views in (
        ("plaza", [cv2.resize(plaza, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)]),
        ("canoe", load_frames(clips["canoe"], 0, 830, 2)),
    ):

        def render(index: int, has_person: bool = False, views=views) -> Pixels:
            view = views[37 * index % len(views)]
            if has_person:
                view = people[index % len(people)].paste(view, len(view) // 4, rng)
            return illuminate_frame(view, index)

        fit(map(render, range(fit_count)), model_path)
        detector = Detector(model_path)
        stream, indexes = (
            detector.stream(),
            range(fit_count, fit_count + day_count * IMAGES_PER_DAY),
        )
        results = [stream.push(render(index), 1200 * index) for index in indexes]
        event_count = sum(event.end is None for result in results for event in result.events)
        flagged = np.mean([result.status == "ood" for result in results])
        print(f"{name}: {event_count} false events in {day_count} days; {flagged:.1%} flagged")
        for time_of_day, step in (("noon", IMAGES_PER_DAY // 2), ("night", 3)):
            moments = [index + step + n for index in indexes[::IMAGES_PER_DAY] for n in range(3)]
            covered = [add_noise(render(index) // 40 + 10, 3) for index in moments]
            person_count, cover_count = (
                sum(detector.score(rgb).status == "ood" for rgb in images)
                for images in ([render(index, has_person=True) for index in moments], covered)
            )
            print(
                f"  {time_of_day}: person {person_count} and covered lens {cover_count} "
                f"of {len(moments)}",
                flush=True,
            )
