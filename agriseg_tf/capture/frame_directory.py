"""The output directory of `extract_frames`, which may already contain frames and their masks."""

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from agriseg_tf.camera import Camera
from agriseg_tf.capture.clip_discovery import Clip
from agriseg_tf.data.frame_metadata import (
    FrameMetadata,
    get_common_camera,
    read_frame_metadata,
    read_metadata_file,
    write_metadata_file,
)
from agriseg_tf.data.layout import find_split_directories
from agriseg_tf.data.unlabelled_index import (
    UNLABELLED_INDEX_FILE,
    get_index_key,
    read_unlabelled_index,
    write_unlabelled_index,
)
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.output_directory import OutputDirectory, open_output
from agriseg_tf.io.paths import get_normalized_stem, list_files
from agriseg_tf.media.images import IMAGE_SUFFIXES
from agriseg_tf.media.sidecars import CAMERA_FILE, METADATA_FILE


@contextmanager
def open_frame_directory(path: Path, camera: Camera | None, overwrite: bool) -> Iterator[FrameDirectory]:
    """Lock `path` for adding frames.

    Args:
        path: The directory, which is created if necessary.
        camera: The camera that undistorts the new frames, if any.
        overwrite: Allows replacing the unlabelled frames of a clip that is sampled again.

    Raises:
        UsageError: If `path` is a file, or a dataset with splits.
    """
    if path.is_file() or find_split_directories(path).get("train", path) != path:
        raise UsageError(
            f"{path} is a file, or a dataset with splits. Write the frames to a separate directory, "
            "label them, and add them with `agriseg import --append`."
        )
    with open_output(path, "frames", overwrite=overwrite) as output:
        yield FrameDirectory(output, camera)


class FrameDirectory:
    """A locked directory of frames.

    Attributes:
        metadata_by_image: The metadata of each file in `images/`.
    """

    def __init__(self, output: OutputDirectory, camera: Camera | None) -> None:
        self._output, self._path, self._camera = output, output.path, camera
        self._listed_metadata = read_metadata_file(self._path)
        self.metadata_by_image = {
            image: read_frame_metadata(image, self._listed_metadata)
            for image in _list_images(self._path / "images")
        }

    def check_can_add(self, clips: Sequence[Clip]) -> None:
        """Raise now any error that `add_frames` would raise for `clips`, before they are decoded."""
        digests = {clip.metadata.digest for clip in clips}
        if not self._output.overwrite and (existing_images := self._list_clip_images(digests)):
            # frames.json is written after the images.
            is_complete = all(
                get_normalized_stem(image) in self._listed_metadata for image in existing_images
            )
            raise UsageError(
                f"{self._path} already contains frames of {self.metadata_by_image[existing_images[0]].video}"
                f"{'' if is_complete else ', from an interrupted run'}. Choose another directory, or pass "
                "`overwrite=True` to replace those that have no mask."
            )
        replaced = self._find_replaceable_images(digests)
        self._output.check_replaceable(*replaced.values())
        retained = {
            str(image): metadata
            for image, metadata in self.metadata_by_image.items()
            if image not in replaced
        }
        get_common_camera(retained | {"the new frames": FrameMetadata(camera=self._camera)})
        if self._camera and not self._output.owns_file(CAMERA_FILE) and not self._has_same_camera_file():
            self._output.check_replaceable(CAMERA_FILE)

    def assign_prefixes(self, clips: Sequence[Clip]) -> dict[Clip, str]:
        """Return each clip's file name prefix: its stem, followed by its digest if another clip uses that stem."""
        digests_by_stem = {
            _fold_stem(image.stem.rpartition("_")[0]): metadata.digest
            for image, metadata in self.metadata_by_image.items()
        }
        prefixes = {}
        for clip in clips:
            stem, digest = (
                unicodedata.normalize("NFC", clip.source.stem.lstrip(".")),
                clip.metadata.digest or "",
            )
            is_available = digests_by_stem.setdefault(_fold_stem(stem), digest) == digest
            prefixes[clip] = stem if is_available else f"{stem}-{digest[:6]}"
        return prefixes

    def filter_unlabelled(self, images: Collection[Path]) -> list[Path]:
        """Drop the images whose stem has a mask here. The masks are listed anew, as labelling may be under way."""
        labelled_stems = {_fold_stem(mask.stem) for mask in _list_images(self._path / "masks")}
        labelled_stems &= {_fold_stem(image.stem) for image in self.metadata_by_image}
        return [image for image in images if _fold_stem(image.stem) not in labelled_stems]

    def add_frames(
        self, frames: dict[Path, FrameMetadata], clip_digests: set[str | None]
    ) -> dict[Path, FrameMetadata]:
        """Move `frames` into `images/`, replacing the unlabelled frames of the clips in `clip_digests`.

        Returns:
            The metadata of the added frames, by their new paths.
        """
        frames = {path: frames[path] for path in self.filter_unlabelled(frames)}
        replaced = self._find_replaceable_images(clip_digests)
        # With a class list the directory is a dataset, in which only indexed frames may lack a mask.
        if (self._path / "classes.csv").exists():
            index_keys = {get_index_key(self._path, self._path, path.stem) for path in frames}
            with self._output.update_in_place(UNLABELLED_INDEX_FILE):
                write_unlabelled_index(self._path, read_unlabelled_index(self._path) | index_keys)
        with self._output.replace_atomically(*replaced.values()) as staging_directory:
            (staging_directory / "images").mkdir()
            for path in frames:
                path.rename(staging_directory / "images" / path.name)
        added = {self._path / "images" / path.name: metadata for path, metadata in frames.items()}
        self.metadata_by_image = {
            image: metadata for image, metadata in self.metadata_by_image.items() if image not in replaced
        } | added
        # Frames of another camera are about to be replaced too. Until then, their JPEG comments describe them.
        listed = {
            image.stem: metadata
            for image, metadata in self.metadata_by_image.items()
            if metadata.camera == self._camera
        }
        with self._output.update_in_place(METADATA_FILE, CAMERA_FILE):
            write_metadata_file(self._path, dict(sorted(listed.items())))
        if self._camera is None and self._output.owns_file(CAMERA_FILE):
            (self._path / CAMERA_FILE).unlink()
        return added

    def _list_clip_images(self, clip_digests: set[str | None]) -> list[Path]:
        return [
            image for image, metadata in self.metadata_by_image.items() if metadata.digest in clip_digests
        ]

    def _find_replaceable_images(self, clip_digests: set[str | None]) -> dict[Path, str]:
        """Return the clips' unlabelled images, each with its name in the manifest."""
        images = self.filter_unlabelled(self._list_clip_images(clip_digests))
        return {image: f"images/{image.name}" for image in images}

    def _has_same_camera_file(self) -> bool:
        with suppress(DataError):
            return Camera.read_file(self._path / CAMERA_FILE) == self._camera
        return False


def _list_images(directory: Path) -> list[Path]:
    return list_files(directory, IMAGE_SUFFIXES) if directory.is_dir() else []


def _fold_stem(stem: str) -> str:
    """Return `stem` as a file system that ignores case and Unicode normalization compares it."""
    return unicodedata.normalize("NFC", stem).casefold()
