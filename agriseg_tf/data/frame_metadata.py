"""Frame metadata: the source video, time and recording, and the camera with which a frame was undistorted.

A directory lists it by stem in `frames.json`, with the camera in `camera.json`. A frame from `agriseg frames` also
stores it in a JPEG comment, so it survives copying and renaming.
"""

import json
import math
import statistics
import unicodedata
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from agriseg_tf.camera import Camera
from agriseg_tf.data.recording_ids import get_original_stem, parse_recording_id
from agriseg_tf.errors import DataError, prefix_errors
from agriseg_tf.io.json_files import check_format_version, read_json_record, write_json
from agriseg_tf.io.paths import get_normalized_stem
from agriseg_tf.media.images import read_jpeg_comment
from agriseg_tf.media.sidecars import CAMERA_FILE, METADATA_FILE, is_metadata_file

VERSION = 1

_COMMENT_PREFIX = b"agriseg "
# The most distant file that can list DATA/train/images/a.png is DATA/frames.json.
_SEARCH_DEPTH = 3


@dataclass(frozen=True)
class FrameMetadata:
    """What is known about one frame. Any field may be None.

    Attributes:
        video: The video's campaign and file name, such as `styria/GH021234.MP4`.
        time: Seconds from the start of that file.
        recording: An id that is shared by all frames which must stay in one split.
        digest: A digest of the video's content, which distinguishes videos of the same name.
        camera: The camera with which the frame was undistorted, or None if it is raw.
        ground_resolution: The metres per pixel of a tile that was cut from a GeoTIFF.
    """

    video: str | None = None
    time: float | None = None
    recording: str | None = None
    digest: str | None = None
    camera: Camera | None = None
    ground_resolution: float | None = None

    def to_jpeg_comment(self) -> bytes:
        """Serialize this as the JPEG comment that `read_frame_metadata` reads."""
        camera = self.camera and self.camera.get_config()
        content = json.dumps({"version": VERSION, **self._get_known_fields(), "camera": camera})
        return _COMMENT_PREFIX + content.encode()

    def _get_known_fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "camera" and value is not None}


class _MetadataEntry(msgspec.Struct):
    # Users write `frames.json` by hand too, and may number their videos and recordings.
    video: str | int | float | None = None
    time: float | None = None
    recording: str | int | float | None = None
    digest: str | int | None = None
    corrected: bool | int | None = None
    camera: dict[str, Any] | None = None
    ground_resolution: Annotated[float, msgspec.Meta(gt=0, le=1e30)] | None = None

    def __post_init__(self) -> None:
        if self.time is not None and not math.isfinite(self.time):
            raise ValueError(f"`time` must be finite, not {self.time}")

    def to_metadata(self, camera: Camera | None) -> FrameMetadata:
        video, recording, digest = (
            None if value is None else str(value) for value in (self.video, self.recording, self.digest)
        )
        return FrameMetadata(video, self.time, recording or video, digest, camera, self.ground_resolution)


class _MetadataFile(msgspec.Struct):
    frames: dict[str, _MetadataEntry]


def format_frame_stem(video_stem: str, seconds: float) -> str:
    """Return the file stem of a video's frame: the video's stem and the time in milliseconds."""
    return f"{video_stem}_{round(1000 * seconds):08}"


class MetadataFinder:
    """Finds the metadata of any image file, including that in nearby `frames.json` files, each read once."""

    def __init__(self) -> None:
        self._read_file = cache(read_metadata_file)
        self._read_nearby = cache(self._read_nearby_metadata)

    def __call__(self, image: Path) -> FrameMetadata:
        """Return the metadata of the file `image`. Raises `DataError` as `read_frame_metadata` does."""
        return read_frame_metadata(image, self._read_nearby(image.parent))

    def _read_nearby_metadata(self, directory: Path) -> Mapping[str, FrameMetadata]:
        directory = directory.resolve()
        candidates = (directory, *directory.parents)[:_SEARCH_DEPTH]
        # Another tool's frames.json is ignored.
        return ChainMap(
            *(self._read_file(path) for path in candidates if is_metadata_file(path / METADATA_FILE))
        )


def read_frame_metadata(image: Path, listed: Mapping[str, FrameMetadata]) -> FrameMetadata:
    """Read the metadata of an image file.

    Args:
        image: The file.
        listed: Metadata by stem, from `read_metadata_file`.

    Returns:
        The metadata in its JPEG comment, or else its entry in `listed`, or else the recording id in its name.

    Raises:
        DataError: If the comment is corrupt or has a newer format version.
    """
    comment = read_jpeg_comment(image)
    if comment.startswith(_COMMENT_PREFIX):
        try:
            content = json.loads(comment.removeprefix(_COMMENT_PREFIX))
            check_format_version(image, content["version"], VERSION)
            entry = msgspec.convert(content, _MetadataEntry)
            with prefix_errors(image):
                return entry.to_metadata(
                    None if content["camera"] is None else Camera.from_config(content["camera"])
                )
        except DataError:
            raise
        except (
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            RecursionError,
            msgspec.ValidationError,
        ) as error:
            raise DataError(f"{image} has corrupt metadata in its JPEG comment. Copy it again.") from error
    stem = get_normalized_stem(image)
    for name in (stem, stem + image.suffix, get_original_stem(stem)):
        if name in listed:
            return listed[name]
    return FrameMetadata(recording=parse_recording_id(stem))


def read_metadata_file(directory: Path) -> dict[str, FrameMetadata]:
    """Read the `frames.json` of `directory`.

    Returns:
        The metadata by stem. It is empty if the file does not exist.

    Raises:
        DataError: If that file, or the `camera.json` that it requires, is invalid.
    """
    path = directory / METADATA_FILE
    if not path.exists():
        return {}
    entries = read_json_record(path, _MetadataFile, VERSION).frames
    has_camera = any(entry.corrected for entry in entries.values())
    camera = Camera.read_file(directory / CAMERA_FILE) if has_camera else None
    return {
        unicodedata.normalize("NFC", stem): entry.to_metadata(camera if entry.corrected else None)
        for stem, entry in entries.items()
    }


def write_metadata_file(directory: Path, metadata_by_stem: Mapping[str, FrameMetadata]) -> None:
    """Write `frames.json`, and `camera.json` if the frames are undistorted. Frames without metadata are omitted.

    Raises:
        DataError: If the frames do not share one camera.
    """
    if camera := get_common_camera(metadata_by_stem):
        camera.write_file(directory / CAMERA_FILE)
    entries = {
        stem: {**metadata._get_known_fields(), "corrected": metadata.camera is not None}
        for stem, metadata in metadata_by_stem.items()
        if metadata != FrameMetadata()
    }
    if entries or (directory / METADATA_FILE).exists():
        write_json(directory / METADATA_FILE, {"frames": entries}, version=VERSION)


def get_median_ground_resolution(metadata: Iterable[FrameMetadata]) -> float | None:
    """Return the median `ground_resolution` of the frames that record one, or None if none does."""
    resolutions = [entry.ground_resolution for entry in metadata if entry.ground_resolution]
    return statistics.median_low(resolutions) if resolutions else None


def get_common_camera(metadata_by_name: Mapping[str, FrameMetadata]) -> Camera | None:
    """Return the camera with which all of the frames were undistorted, or None if all are raw.

    Raises:
        DataError: If the frames have different cameras, or only some have one.
    """
    names_by_camera: dict[Camera | None, list[str]] = {}
    for name, metadata in metadata_by_name.items():
        names_by_camera.setdefault(metadata.camera, []).append(name)
    if len(names_by_camera) < 2:
        return next(iter(names_by_camera), None)
    first, second, *_ = (
        names[0] + f" and {len(names) - 1} more" * (len(names) > 1) for names in names_by_camera.values()
    )
    first_camera, second_camera, *_ = names_by_camera
    if first_camera and second_camera:
        conflict = f"Frames corrected with one camera ({first}) are mixed with those of another ({second})"
    else:
        undistorted, raw = (first, second) if first_camera else (second, first)
        conflict = f"Corrected frames ({undistorted}) are mixed with raw ones ({raw})"
    raise DataError(
        f"{conflict}, but a model applies the same lens correction to all of its input. "
        "Extract them all with the same `camera`, or keep them in separate datasets."
    )
