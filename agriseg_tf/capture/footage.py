"""Unlabelled videos, bags and images as a stream of frames for a teacher model to label."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from tqdm import tqdm

from agriseg_tf.camera import Camera
from agriseg_tf.capture.clip_discovery import open_clips, prepare_clips
from agriseg_tf.capture.deduplication import DuplicateFilter, create_thumbnail
from agriseg_tf.capture.footage_cache import load_or_build_entry
from agriseg_tf.capture.selection import validate_frame_count
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.dataset import Dataset, Frame
from agriseg_tf.data.frame_metadata import FrameMetadata, MetadataFinder, read_frame_metadata
from agriseg_tf.data.leakage_filter import LeakageFilter
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.discovery import find_media
from agriseg_tf.media.images import read_image, write_image

_LEAKAGE_SKIP_REASON = "images or recordings of val or test"
# Long footage is sampled at this many candidates per cached frame, since most may be near duplicates.
_CANDIDATES_PER_FRAME = 8


class _StillImage(NamedTuple):
    path: Path
    metadata: FrameMetadata
    undistortion: Camera | None
    image_key: str


class Footage:
    """An iterable of `(metadata, image)` pairs without near duplicates, deterministic and in constant memory.

    Args:
        paths: Videos, bags, images, or directories that contain them at any depth.
        camera: The model's camera, which undistorts raw frames.
        without: A dataset whose frames are excluded, as are the recordings of its val and test splits.
        rate: The frames per second to sample from a video or bag.
        topic: The camera topic, for bags that have several.
        bit_depth: The number of significant bits in the bags' 16-bit images.
        corrected: Whether the inputs are already undistorted. By default their metadata decides.

    Attributes:
        notes: Warnings about skipped inputs. Reading the frames adds one for each truncated or corrupt clip.

    Raises:
        DataError: If there is no input, or any cannot be read. The message has a line for each.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        camera: Camera | None = None,
        without: Dataset | None = None,
        rate: float = 1,
        topic: str | None = None,
        bit_depth: int | None = None,
        corrected: bool | None = None,
    ) -> None:
        input_tracker, errors = InputTracker(paths), list[str]()
        image_paths, clip_paths = find_media(input_tracker, lambda path: not _is_dataset_mask(path))
        if not image_paths and not clip_paths:
            raise DataError(
                " ".join(["The footage contains no video, bag or image.", *input_tracker.format_warnings()])
            )
        self._rate, self._camera, self._bit_depth = rate, camera, bit_depth
        self._leakage_filter = LeakageFilter(
            without.splits if without else {}, bool(without and without.has_fallback_val)
        )
        clips = open_clips(clip_paths, input_tracker, errors, topic=topic, bit_depth=bit_depth)
        self._leakage_filter.register_videos(clip.metadata for clip in clips)
        self._clips = []
        for clip in prepare_clips(clips, camera, corrected, errors):
            if self._leakage_filter.excludes_metadata(clip.metadata, clip.source.name):
                input_tracker.mark_skipped(_LEAKAGE_SKIP_REASON, clip.path)
            else:
                self._clips.append(clip)
        dataset_frames = [*without.splits.get("train", ()), *without.unlabelled_frames] if without else []
        dataset_keys = {frame.image_key for frame in dataset_frames}
        inspect_image = partial(
            self._inspect_image, MetadataFinder(), corrected, dataset_keys, input_tracker, errors
        )
        self._still_images = list(filter(None, map_in_threads(inspect_image, image_paths)))
        if errors:
            raise DataError(
                "\n  ".join(["Some of the footage cannot be read. Repair or remove it:", *sorted(errors)])
            )
        self.notes = input_tracker.format_warnings()

    def __iter__(self) -> Iterator[tuple[FrameMetadata, np.ndarray]]:
        return self._read_frames(self._rate, self._add_warning)

    def cache_frames(self, count: int, cache_directory: PathLike) -> list[Frame]:
        """Sample frames evenly from all the footage into a cache entry, or reuse an entry that is intact.

        Args:
            count: The maximum number of frames.
            cache_directory: The parent directory of the entry.

        Returns:
            Unlabelled frames that read their images from the entry.
        """
        validate_frame_count(count)
        entry = Path(cache_directory).absolute() / f"{self._compute_cache_key()}-{count}"
        paths, warnings = load_or_build_entry(entry, partial(self._write_frames, count))
        for warning in warnings:
            self._add_warning(warning)

        def load_frame(path: Path) -> Frame:
            return Frame.from_image_reader(
                str(path), partial(read_image, path), read_frame_metadata(path, {})
            )

        return list(map_in_threads(load_frame, paths))

    def _add_warning(self, warning: str) -> None:
        if warning not in self.notes:
            self.notes.append(warning)

    def _compute_cache_key(self) -> str:
        """Hash everything that determines the frames, their metadata and the warnings, which name the clips."""
        images = [(image.image_key, image.metadata, image.undistortion) for image in self._still_images]
        clips = [(clip.source.name, clip.metadata, clip.undistortion) for clip in self._clips]
        content = images, clips, self._camera, float(self._rate), self._bit_depth, self._leakage_filter.key
        return xxhash.xxh3_128_hexdigest(repr(content).encode())

    def _choose_sampling_rate(self, count: int) -> float:
        """Lower the rate if the clips would give over `_CANDIDATES_PER_FRAME` candidates for each of `count`."""

        def count_candidates(durations: Iterable[float | None]) -> int:
            rates = (min(self._rate, float(clip.source.fps)) for clip in self._clips)
            return math.ceil(
                sum((duration or 0) * rate for duration, rate in zip(durations, rates, strict=True))
            )

        limit = _CANDIDATES_PER_FRAME * count
        if count_candidates(clip.source.duration for clip in self._clips) <= limit:
            return self._rate
        # A declared duration may include a clock jump.
        candidate_count = count_candidates(clip.source.measure_duration() for clip in self._clips)
        return self._rate * min(1, limit / max(candidate_count, 1))

    def _write_frames(self, count: int, directory: Path) -> list[str]:
        """Sample in one pass: when over 2 * `count` files exist, delete every other one and double the stride."""
        warnings, paths, stride = list[str](), list[Path](), 1
        frames = self._read_frames(self._choose_sampling_rate(count), warnings.append)
        progress = tqdm(frames, "Reading the footage", leave=False, delay=1, disable=None)
        for index, (metadata, image) in enumerate(progress):
            if index % stride == 0:
                paths.append(directory / f"{index:08}.jpg")
                write_image(paths[-1], image, comment=metadata.to_jpeg_comment(), durable=False)
            if len(paths) > 2 * count:
                for path in paths[1::2]:
                    path.unlink()
                paths, stride = paths[::2], 2 * stride
        for path in set(paths) - set(sample_evenly(paths, count)):
            path.unlink()
        return warnings

    def _read_frames(
        self, rate: float, on_warning: Callable[[str], None]
    ) -> Iterator[tuple[FrameMetadata, np.ndarray]]:
        duplicate_filter = DuplicateFilter()
        for still, image in map_in_threads(
            lambda still: (still, read_image(still.path)), self._still_images, 2
        ):
            if duplicate_filter.add_if_new(create_thumbnail(image)):
                metadata = replace(still.metadata, camera=self._camera or still.metadata.camera)
                yield metadata, still.undistortion.undistort_image(image) if still.undistortion else image
        for clip in self._clips:
            for metadata, image in clip.sample_frames(rate):
                is_excluded = self._leakage_filter.excludes_metadata(
                    metadata, clip.source.name, follows_clock_jump=clip.source.has_clock_jump
                )
                if not is_excluded and duplicate_filter.add_if_new(create_thumbnail(image)):
                    yield metadata, clip.undistort_image(image)
            if clip.source.corruption_warning:
                on_warning(clip.source.corruption_warning)

    def _inspect_image(
        self,
        find_metadata: MetadataFinder,
        corrected: bool | None,
        dataset_keys: set[str],
        input_tracker: InputTracker,
        errors: list[str],
        path: Path,
    ) -> _StillImage | None:
        """Return the image at `path`, or None after recording why it is skipped or unreadable."""
        try:
            frame = Frame.from_image_reader(
                str(path), partial(read_image, path, input_tracker.mark_skipped), find_metadata(path)
            )
            if self._leakage_filter.excludes_frame(frame):
                input_tracker.mark_skipped(_LEAKAGE_SKIP_REASON, path)
            elif frame.image_key in dataset_keys:
                input_tracker.mark_skipped("frames that the dataset already contains", path)
            else:
                if undistortion := resolve_undistortion(self._camera, frame.metadata, path, corrected):
                    undistortion.check_size(frame.size, path)
                return _StillImage(path.absolute(), frame.metadata, undistortion, frame.image_key)
        except DataError as error:
            errors.append(str(error))
        return None


def _is_dataset_mask(path: Path) -> bool:
    return path.parent.name == "masks" and path.parent.with_name("images").is_dir()
