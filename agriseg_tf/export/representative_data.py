"""The sample frames on which an export is verified."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from agriseg_tf import data
from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data.frame_metadata import FrameMetadata, MetadataFinder
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.paths import PathLike, list_files
from agriseg_tf.media.band_files import find_input_frames, read_band_image
from agriseg_tf.media.derived_files import DerivedFileIndex
from agriseg_tf.media.images import IMAGE_SUFFIXES, write_image
from agriseg_tf.runtime.bands import BandSet
from agriseg_tf.runtime.resizing import resize_channels

#: A dataset or its directory, a directory of images, or arrays: uint8 RGB, or the raw values of a model's bands.
Samples = data.Dataset | PathLike | Sequence[np.ndarray] | np.ndarray

SAMPLE_COUNT = 8
_SYNTHETIC_SIZE = 320, 640


class ExportSample(NamedTuple):
    """One frame for verification.

    Attributes:
        image: uint8 RGB or float32 bands as the export takes them, which is raw if the export undistorts.
        mask: The model's class indices, aligned with the export's labels, or None.
    """

    image: np.ndarray
    mask: np.ndarray | None = None

    def resize_to(self, size: tuple[int, int]) -> ExportSample:
        """Return this sample at `size` (height, width)."""
        image = resize_channels(self.image, size, cv2.INTER_AREA)
        if self.mask is None:
            return ExportSample(image)
        return ExportSample(image, cv2.resize(self.mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT))


def sample_frames(dataset: data.Dataset) -> list[np.ndarray]:
    """Return the images of `load_samples`, unchanged."""
    return [sample.image for sample in load_samples(dataset, bands=dataset.bands)]


def write_sample_image(directory: Path, index: int, image: np.ndarray) -> None:
    """Write a result of `sample_frames` into a directory that `load_samples` reads."""
    if image.dtype == np.uint8:
        write_image(directory / f"{index}.jpg", image)
        return
    with write_atomically(directory / f"{index}.npz") as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, image=image)


def load_samples(
    samples: Samples,
    classes: ClassSet | None = None,
    camera: Camera | None = None,
    *,
    corrected: bool = False,
    count: int = SAMPLE_COUNT,
    bands: BandSet | None = None,
) -> list[ExportSample]:
    """Load evenly spaced frames.

    Args:
        samples: Their source. A dataset's come from "val" if it has that split.
        classes: If given, a dataset's masks are loaded too. Classes match by name, and the others become void.
        camera: If given, the images are returned raw. Those that are already undistorted are distorted again.
        corrected: Treat all images as undistorted, whatever their metadata says.
        count: The maximum number of frames.
        bands: The model's bands, or None for RGB.

    Raises:
        DataError: If `samples` is a path with no images, or an image has other bands or another aspect ratio than
            the model.
        UsageError: If `samples` holds arrays that are not uint8 RGB, or do not have `bands`.
    """
    loaded = []
    for (image, mask), metadata, name in _read_samples(samples, classes, count, bands):
        if camera and resolve_undistortion(camera, metadata, name, corrected):
            mask = None if mask is None else camera.undistort_mask(mask)
        elif camera:
            image = camera.distort_image(image).reshape(image.shape)
        loaded.append(ExportSample(image, mask))
    return loaded


def generate_samples(size: tuple[int, int] | None, bands: BandSet | None = None) -> list[ExportSample]:
    """Return a few synthetic frames of `size`, for a model that has no real ones."""
    frames = data.synthetic(SAMPLE_COUNT // 2, 1, 1, size=_SYNTHETIC_SIZE).frames("train")
    images = [cv2.resize(frame.image(), (size or _SYNTHETIC_SIZE)[::-1]) for frame in frames]
    if bands:
        (low, high), channels = np.transpose(bands.ranges), np.arange(len(bands)) % 3
        images = [(low + image.take(channels, 2) / 255 * (high - low)).astype(np.float32) for image in images]
    return list(map(ExportSample, images))


def _read_samples(
    samples: Samples, classes: ClassSet | None, count: int, bands: BandSet | None
) -> Iterator[tuple[ExportSample, FrameMetadata, object]]:
    """Yield each sample with its metadata and its name for messages."""
    if isinstance(samples, str | os.PathLike) and (Path(samples) / "classes.csv").is_file():
        samples = data.load(samples, record=False)
    if bands and isinstance(samples, str | os.PathLike) and Path(samples).is_dir():
        samples = list(map(_read_sample_array, list_files(Path(samples), {".npz"}))) or samples
    if isinstance(samples, str | os.PathLike):
        directory, find_metadata = Path(samples), MetadataFinder()
        directory = directory / "images" if (directory / "images").is_dir() else directory
        paths, derived_files = (
            list_files(directory, IMAGE_SUFFIXES) if directory.is_dir() else [],
            DerivedFileIndex(),
        )
        # Label images and overlays that `predict` wrote there are not camera frames.
        if not (paths := [path for path in paths if path not in derived_files]):
            raise DataError(f"`samples` is {samples}, but must be a dataset or a directory of images.")
        errors: list[str] = []
        files_by_path = find_input_frames(paths, bands, errors) if bands else {}
        if errors:
            raise DataError(errors[0])
        for path in sample_evenly(list(files_by_path) or paths, count):
            image = read_band_image(files_by_path[path], bands) if bands else data.read_image(path)
            yield ExportSample(image), find_metadata(path), path
    elif isinstance(samples, data.Dataset):
        frames = samples.splits.get("val") or [frame for split in samples.splits.values() for frame in split]
        lookup_table = np.full(VOID + 1, VOID, np.uint8)
        for index, name in enumerate(samples.classes.names):
            if classes and name in classes.names:
                lookup_table[index] = classes.names.index(name)
        for frame in sample_evenly(frames, count):
            mask = lookup_table[frame.mask()] if classes and frame.has_mask else None
            yield ExportSample(frame.select_bands(bands).image(), mask), frame.metadata, frame.name
    else:
        images, invalid = list(map(np.asarray, sample_evenly(samples, count))), []
        if bands:
            images = [_convert_band_array(image, bands) for image in images]
        else:
            invalid = [image for image in images if image.dtype != np.uint8 or image.shape[2:] != (3,)]
        if invalid or not images:
            actual = f"{invalid[0].dtype} of shape {invalid[0].shape}" if invalid else "nothing"
            raise UsageError(f"`samples` holds {actual}, but must hold uint8 images of shape (H, W, 3).")
        yield from ((ExportSample(image), FrameMetadata(), "A sample") for image in images)


def _read_sample_array(path: Path) -> np.ndarray:
    try:
        with np.load(path) as arrays:
            return arrays["image"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} cannot be read ({error}). Pass a dataset as `samples`.") from error


def _convert_band_array(image: np.ndarray, bands: BandSet) -> np.ndarray:
    if mismatch := bands.describe_mismatch(image.shape[2] if image.ndim == 3 else None, image.dtype):
        raise UsageError(f"An image of `samples` is {image.dtype} of shape {image.shape}, but {mismatch}")
    return image.astype(np.float32)
