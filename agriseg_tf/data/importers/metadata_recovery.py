"""Recover the metadata of frames that an annotation tool has renamed or re-encoded."""

from collections.abc import Sequence
from pathlib import Path

from agriseg_tf.data.dataset import Dataset
from agriseg_tf.data.frame_metadata import (
    CAMERA_FILE,
    METADATA_FILE,
    MetadataFinder,
    get_common_camera,
    read_metadata_file,
)
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.staging import StagedImage
from agriseg_tf.data.recording_ids import get_original_stem
from agriseg_tf.data.undistortion_policy import has_lost_metadata
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.input_tracker import format_truncated_list


def recover_frame_metadata(
    frames: Sequence[StagedImage],
    index: FileIndex,
    existing: Dataset | None,
    frames_directory: Path | None,
    raw: bool,
    notes: list[str],
) -> None:
    """Set each frame's `metadata`.

    Args:
        frames: The staged frames.
        index: The source's files.
        existing: The dataset to append to, if any.
        frames_directory: The directory that `agriseg frames` wrote the images to, if the user specified it.
        raw: Whether the user declared that frames without metadata are not undistorted.
        notes: Receives warnings.

    Raises:
        UsageError: If a renamed frame has lost its metadata and `raw` is False.
        DataError: If the frames were not all undistorted with the same camera, or all raw.
    """
    find_metadata, images_without_metadata = MetadataFinder(), []
    for path in index.find_by_name(METADATA_FILE):
        index.mark_used(path, path.with_name(CAMERA_FILE))
    metadata_by_stem = read_metadata_file(existing.root) if existing and existing.root else {}
    metadata_by_stem |= read_metadata_file(frames_directory) if frames_directory else {}
    for frame in frames:
        image = frame.item.image_path
        frame.metadata = find_metadata(image)
        if has_lost_metadata(frame.metadata, image):
            frame.metadata = metadata_by_stem.get(get_original_stem(image.stem), frame.metadata)
            if has_lost_metadata(frame.metadata, image) and not raw:
                images_without_metadata.append(image)
    problem = (
        f"{format_truncated_list(images_without_metadata)} seem to be named by `agriseg frames`, but the metadata "
        "that records whether they were undistorted is missing"
    )
    # Other programs use the same naming scheme, so the name alone justifies only a warning.
    if any(
        frames_directory or get_original_stem(image.stem) != image.stem for image in images_without_metadata
    ):
        raise UsageError(f"{problem}. Pass its output directory as `frames`, or `raw=True` if they are raw.")
    if images_without_metadata:
        notes.append(
            f"{problem}, so they are treated as raw. Otherwise import again with its output directory as `frames`."
        )
    _raise_if_masks_are_undistorted(frames, index)
    existing_splits = existing.splits.values() if existing else ()
    get_common_camera(
        {frame.name: frame.metadata for split_frames in existing_splits for frame in split_frames}
        | {str(frame.item.image_path): frame.metadata for frame in frames}
    )


def _raise_if_masks_are_undistorted(frames: Sequence[StagedImage], index: FileIndex) -> None:
    """Reject raw images for predictions that are aligned with undistorted ones, which `predict` records."""
    if not index.mask_directory or not (index.mask_directory / CAMERA_FILE).is_file():
        return
    for frame in frames:
        if frame.item.annotation_path.parent == index.mask_directory and frame.metadata.camera is None:
            raise DataError(
                f"{index.mask_directory / CAMERA_FILE} shows that the masks are aligned with undistorted images, but "
                f"{frame.item.image_path} is raw. Import the output of `agriseg convert`, which undistorts it."
            )
