"""Finding the images, videos and bags among a command's inputs, and opening them as frame sources."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.media.card_layout import get_campaign_directory
from agriseg_tf.media.derived_files import SKIP_REASON, DerivedFileIndex
from agriseg_tf.media.frame_source import FrameSource
from agriseg_tf.media.images import KNOWN_IMAGE_SUFFIXES, is_image_file
from agriseg_tf.media.rosbag.paths import (
    get_bag_path,
    get_sidecar_paths,
    get_storage_format,
    list_storage_files,
)
from agriseg_tf.media.sidecars import CAMERA_FILE, METADATA_FILE, is_metadata_file
from agriseg_tf.media.video.reader import VIDEO_SUFFIXES, VideoFileSource


class MediaFiles(NamedTuple):
    """The paths of still images, and of clips: videos and bags."""

    images: list[Path]
    clips: list[Path]


def find_media(
    input_tracker: InputTracker, should_include: Callable[[Path], bool] = lambda _: True
) -> MediaFiles:
    """Classify the tracked files by suffix, or by content if they are explicit inputs, and mark the result as used.

    Files that an output manifest lists as predictions, overlays or reports are marked as skipped.

    Args:
        input_tracker: The command's inputs.
        should_include: Filters the images, videos and bags that were found in a directory.

    Returns:
        The paths in the tracker's order. A ROS 2 bag that was found in a directory appears once, as its directory.
    """
    images, clips, derived_files = list[Path](), dict[Path, None](), DerivedFileIndex()
    for file in input_tracker.files:
        suffix, is_explicit = file.suffix.lower(), input_tracker.get_source_input(file) == file
        if file in derived_files:
            input_tracker.mark_skipped(SKIP_REASON, file)
        elif get_storage_format(file):
            if is_explicit or should_include(get_bag_path(file)):
                clips[file if is_explicit else get_bag_path(file)] = None
                input_tracker.mark_used(file, *get_sidecar_paths(file))
        elif suffix in KNOWN_IMAGE_SUFFIXES or (
            is_explicit and suffix not in VIDEO_SUFFIXES and is_image_file(file)
        ):
            if is_explicit or should_include(file):
                images.append(file)
        elif is_explicit or (suffix in VIDEO_SUFFIXES and should_include(file)):
            clips[file] = None
        elif file.name == METADATA_FILE and is_metadata_file(file):
            input_tracker.mark_used(file, file.with_name(CAMERA_FILE))
    input_tracker.mark_used(*images, *clips)
    return MediaFiles(images, list(clips))


def is_top_level_input(input_tracker: InputTracker, path: Path) -> bool:
    """Return whether a file or bag is directly in an input directory, ignoring directories that a camera created."""
    input_path = input_tracker.get_source_input(
        next(file for file in list_clip_files(path) if file.is_file())
    )
    return input_path in (path, path.parent) or (
        not path.parent.is_symlink() and input_path.resolve().is_relative_to(get_campaign_directory(path))
    )


def is_bag(clip: Path) -> bool:
    """Return whether a clip from `find_media` is a bag rather than a video."""
    return clip.is_dir() or get_storage_format(clip) is not None


def list_clip_files(clip: Path) -> list[Path]:
    """Return the files that contain a clip's frames."""
    return list_storage_files(clip) if is_bag(clip) else [clip]


def open_sources(
    clips: Iterable[Path],
    topic: str | None,
    input_tracker: InputTracker,
    errors: list[str],
    bit_depth: int | None = None,
) -> dict[Path, FrameSource]:
    """Open each clip, and mark its unread tracks and topics as skipped.

    Args:
        clips: Videos and bags.
        topic: The camera topic, for bags that have several.
        input_tracker: The command's inputs.
        errors: Receives a message for each clip that cannot be opened.
        bit_depth: The number of significant bits in the bags' 16-bit images.

    Returns:
        The source of each clip that was opened.

    Raises:
        UsageError: If `topic` or `bit_depth` is invalid, or is given although no clip is a bag.
    """
    clips, sources = list(clips), {}
    for parameter, value in {"topic": topic, "bit_depth": bit_depth}.items():
        if value is not None and not any(map(is_bag, clips)):
            raise UsageError(f"`{parameter}` applies only to ROS bags, but no input is a bag. Omit it.")
    if bit_depth is not None and bit_depth not in range(8, 17):
        raise UsageError(f"`bit_depth` must be an integer from 8 to 16, not {bit_depth!r}.")
    for clip in clips:
        try:
            sources[clip] = _open_bag(clip, topic, bit_depth) if is_bag(clip) else VideoFileSource(clip)
        except DataError as error:
            errors.append(str(error))
            continue
        for description in sources[clip].unused_streams:
            input_tracker.mark_skipped("other video tracks, image topics or messages", description)
    return sources


def _open_bag(path: Path, topic: str | None, bit_depth: int | None) -> FrameSource:
    try:
        from agriseg_tf.media.rosbag.reader import BagSource
    except ModuleNotFoundError as error:
        raise DataError(
            f"{path} is a ROS bag, which needs an extra: pip install '.[bags]' in the checkout"
        ) from error
    if not all(file.is_file() for file in list_storage_files(path)):
        raise DataError(f"{path} is a pipe or a broken link, but a bag must be a regular file.")
    return BagSource(path, topic, bit_depth)
