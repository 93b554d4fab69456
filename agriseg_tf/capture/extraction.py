"""Sampling videos and bags into a directory of frames to label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from agriseg_tf.camera import Camera
from agriseg_tf.capture.clip_discovery import Clip, open_clips, prepare_clips
from agriseg_tf.capture.frame_directory import open_frame_directory
from agriseg_tf.capture.selection import select_frames, validate_frame_count
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.frame_metadata import FrameMetadata, format_frame_stem
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.atomic_write import open_temporary_directory
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.discovery import find_media
from agriseg_tf.media.images import read_image, write_image

_MAX_ENCODER_THREADS = 4


@dataclass
class ExtractionResult:
    """The result of `extract_frames`.

    Attributes:
        camera: The camera that undistorted the frames, if any.
        frames: The metadata of each image that was written, by path.
        sampled: The number of frames sampled, before selection.
        notes: Warnings about unused files, and about truncated or corrupt videos.
        failures: An error message for each video that gave no frame.
    """

    camera: Camera | None
    frames: dict[Path, FrameMetadata] = field(default_factory=dict)
    sampled: int = 0
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def extract_frames(
    videos: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    rate: float = 1,
    camera: Camera | None = None,
    select: int | None = None,
    model: Any = None,
    topic: str | None = None,
    bit_depth: int | None = None,
    corrected: bool | None = None,
    overwrite: bool = False,
) -> ExtractionResult:
    """Add frames to `output/images`, and record each one's video and time in `output/frames.json`.

    Args:
        videos: Videos, ROS bags, or directories that contain them at any depth. The videos of one directory
            are a campaign.
        output: The frame directory, which may already contain frames and masks.
        rate: The frames per second to sample, by the videos' timestamps.
        camera: Undistorts the frames. Defaults to the camera of `model`.
        select: Keep only this many frames of each campaign, chosen by `select_frames`.
        model: With `select`, prefer the frames that this model is least certain of.
        topic: The camera topic, for bags that have several.
        bit_depth: The number of significant bits in the bags' 16-bit images.
        corrected: Whether the videos are already undistorted with `camera`.
        overwrite: Replace earlier frames of the same videos, except those that have a mask.

    Returns:
        The frames that were written, the warnings, and the errors of any videos that failed.

    Raises:
        DataError: If no video gives a frame.
        UsageError: If an argument is invalid, or `output` has frames of these videos and `overwrite` is False.
    """
    if select is not None:
        validate_frame_count(select)
    elif model is not None:
        raise UsageError("`model` only guides the selection. Also pass `select`, with the number of frames.")
    if bands := getattr(model, "bands", None):
        raise UsageError(
            f"`model` takes the bands {bands}, but frames are extracted as 8-bit RGB. Omit `model`."
        )
    camera = camera or getattr(model, "camera", None)
    output, result = Path(output), ExtractionResult(camera)
    input_tracker = InputTracker(videos, excluded_directories=[output, output / "images", output / "masks"])
    image_paths, clip_paths = find_media(input_tracker)
    for path in image_paths:
        input_tracker.mark_skipped("still images, which `agriseg label` accepts directly", path)

    with open_frame_directory(output, camera, overwrite) as directory:
        clips = open_clips(
            clip_paths,
            input_tracker,
            result.failures,
            topic=topic,
            bit_depth=bit_depth,
            existing_metadata=directory.metadata_by_image.values(),
        )
        clips = prepare_clips(clips, camera, corrected, result.failures)
        result.notes = input_tracker.format_warnings()
        directory.check_can_add(clips)
        prefixes = directory.assign_prefixes(clips)
        for _, campaign_clips in groupby(clips, lambda clip: clip.campaign_directory):
            with open_temporary_directory(output) as temporary_directory:
                frames: dict[Path, FrameMetadata] = {}
                for clip in campaign_clips:
                    try:
                        frames |= _write_sampled_frames(clip, temporary_directory, prefixes[clip], rate)
                    except DataError as error:
                        result.failures.append(str(error))
                    else:
                        result.notes += filter(None, [clip.source.corruption_warning])
                result.sampled += len(frames)
                paths = directory.filter_unlabelled(frames)
                if select:
                    readers = [partial(read_image, path) for path in paths]
                    paths = [paths[index] for index in select_frames(readers, select, model)]
                clip_digests = {metadata.digest for metadata in frames.values()}
                result.frames |= directory.add_frames({path: frames[path] for path in paths}, clip_digests)
    if not result.sampled:
        inputs = ", ".join(map(str, input_tracker.inputs))
        raise DataError(
            "\n".join((result.failures or [f"There is no video or bag in {inputs}."]) + result.notes)
        )
    return result


def _write_sampled_frames(clip: Clip, directory: Path, prefix: str, rate: float) -> dict[Path, FrameMetadata]:
    def write_frame(frame: tuple[FrameMetadata, np.ndarray]) -> tuple[Path, FrameMetadata]:
        metadata, image = frame
        path = directory / f"{format_frame_stem(prefix, metadata.time or 0)}.jpg"
        write_image(path, clip.undistort_image(image), comment=metadata.to_jpeg_comment(), durable=False)
        return path, metadata

    expected_count = clip.source.duration and math.ceil(
        clip.source.duration * min(rate, float(clip.source.fps))
    )
    written = map_in_threads(write_frame, clip.sample_frames(rate), _MAX_ENCODER_THREADS)
    return dict(iter(tqdm(written, clip.path.name, expected_count, leave=False, delay=1, disable=None)))
