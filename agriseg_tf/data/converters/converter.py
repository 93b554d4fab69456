"""`convert_dataset`: write each frame's image and annotation to a transaction directory, then commit it."""

import math
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from tqdm import tqdm

from agriseg_tf.classes import ClassSet
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.converters.coco import CocoWriter
from agriseg_tf.data.converters.cvat_mask import CvatMaskWriter
from agriseg_tf.data.converters.sources import SourceFrame, list_dataset_frames, list_predicted_frames
from agriseg_tf.data.converters.writer import ConvertedFrame, FormatWriter
from agriseg_tf.data.converters.yolo import YoloWriter
from agriseg_tf.data.frame_metadata import CAMERA_FILE, METADATA_FILE, write_metadata_file
from agriseg_tf.data.masks import read_mask
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.input_tracker import format_truncated_list, make_unique_stems
from agriseg_tf.io.output_directory import open_output
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.images import read_image, write_image

FORMATS: dict[str, type[FormatWriter[Any]]] = {
    "coco": CocoWriter,
    "cvat-mask": CvatMaskWriter,
    "yolo": YoloWriter,
}

# Everything that any format writes, so that `overwrite` leaves no files of another format.
_OUTPUT_NAMES = (
    *("annotations", "labelmap.txt", "data.yaml", "classes.csv", METADATA_FILE, CAMERA_FILE),
    *("images", "labels", "JPEGImages", "SegmentationClass", "ImageSets"),
)
_PORTABLE_FORMAT_BY_SUFFIX = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


@dataclass(frozen=True)
class ConversionResult:
    """The result of `convert_dataset`.

    Attributes:
        frames: The number of frames in each split. Predictions are in the split "default".
        notes: Warnings, and for YOLO the number of pixels that the polygons change.
    """

    frames: dict[str, int]
    notes: list[str]


def convert_dataset(
    source: PathLike,
    output: PathLike,
    *,
    format: str,
    images: PathLike | None = None,
    tolerance: float = 0,
    overwrite: bool = False,
) -> ConversionResult:
    """Write a dataset, or predictions with their images, in another tool's format. The source is not modified.

    Args:
        source: A dataset directory, or with `images`, the output directory of `predict`.
        output: The directory to write.
        format: "coco", "cvat-mask" or "yolo".
        images: The directory of the images that were predicted.
        tolerance: For "yolo", the distance in pixels by which simplification may move an outline.
        overwrite: Replaces the result of an earlier conversion in `output`.

    Returns:
        The frame counts and warnings.

    Raises:
        UsageError: If an argument is invalid, or `output` contains other files.
        DataError: If an image or mask is invalid. Nothing is written.
    """
    source, output, image_directory = Path(source), Path(output), Path(images) if images else None
    _validate_options(source, output, format, tolerance)
    classes, notes = ClassSet.read(source / "classes.csv"), list[str]()
    if image_directory:
        frames = list_predicted_frames(source, image_directory, output, notes)
    else:
        frames = list_dataset_frames(source, notes)
    stems = _assign_stems(frames)
    with open_output(output, "convert", overwrite=overwrite) as output_directory:
        output_directory.check_exclusive(*_OUTPUT_NAMES)
        with output_directory.replace_atomically(*_OUTPUT_NAMES) as directory:
            writer = (
                YoloWriter(directory, classes, tolerance)
                if tolerance
                else FORMATS[format](directory, classes)
            )
            for split in {frame.split for frame in frames}:
                writer.get_image_directory(split).mkdir(parents=True, exist_ok=True)
            dropped_bands: list[str] = []
            jobs = map_in_threads(
                lambda pair: _convert_frame(*pair, classes, writer, dropped_bands),
                zip(frames, stems, strict=True),
            )
            results = list(tqdm(jobs, "Converting", len(frames), leave=False, delay=1, disable=None))
            if errors := [str(result) for result in results if isinstance(result, DataError)]:
                raise DataError("Nothing was converted, because of these errors:\n  " + "\n  ".join(errors))
            notes += writer.write_index([result for result in results if not isinstance(result, DataError)])
            if dropped_bands:
                notes.append(f"Dropped {format_truncated_list(sorted(dropped_bands))}.")
            # These keep what the formats cannot store, so that `import` restores ids, roles and recordings.
            writer.classes.write(directory / "classes.csv")
            write_metadata_file(
                directory, {stem: frame.metadata for stem, frame in zip(stems, frames, strict=True)}
            )
    return ConversionResult(dict(Counter(frame.split for frame in frames)), notes)


def _validate_options(source: Path, output: Path, format_name: str, tolerance: float) -> None:
    if format_name not in FORMATS:
        raise UsageError(f"`format` is {format_name!r}, but must be one of: {', '.join(FORMATS)}.")
    if not 0 <= tolerance < math.inf:
        raise UsageError(f"`tolerance` is {tolerance}, but must be a number of pixels, from 0.")
    if tolerance and format_name != "yolo":
        raise UsageError(
            f'`tolerance` applies only to `format="yolo"`, because {format_name} stores exact masks.'
        )
    if not source.is_dir():
        raise DataError(
            f"{source} is not a directory. Pass a dataset, or the output directory of `agriseg predict`."
        )
    inner, outer = sorted([source.resolve(), output.resolve()], key=lambda path: -len(path.parts))
    if inner.is_relative_to(outer):
        raise UsageError(
            f"One of {source} and {output} is inside the other. Choose another output directory."
        )


def _assign_stems(frames: Sequence[SourceFrame]) -> list[str]:
    """Return the masks' stems, with the split as a prefix for those that occur in several splits."""
    return make_unique_stems([Path(frame.split, frame.mask_path.name) for frame in frames])


def _convert_frame(
    frame: SourceFrame, stem: str, classes: ClassSet, writer: FormatWriter[Any], dropped_bands: list[str]
) -> tuple[ConvertedFrame, Any] | DataError:
    try:
        image = read_image(frame.image_path, lambda reason, name: dropped_bands.append(f"{reason} ({name})"))
        mask = read_mask(frame.mask_path, classes)
        if image.shape[:2] != mask.shape:
            raise DataError(
                f"{frame.image_path} is {image.shape[0]}x{image.shape[1]} (height x width, after EXIF rotation), "
                f"but {frame.mask_path} is {mask.shape[0]}x{mask.shape[1]}."
            )
        file_name = _write_portable_image(frame, image, writer.get_image_directory(frame.split), stem)
    except DataError as error:
        return error
    record = ConvertedFrame(frame.split, stem, file_name, (mask.shape[0], mask.shape[1]))
    return record, writer.write_frame(record, mask)


def _write_portable_image(frame: SourceFrame, image: np.ndarray, directory: Path, stem: str) -> str:
    """Copy the image file if every tool decodes it to `image`, and otherwise write a PNG. Returns the file name."""
    suffix = frame.image_path.suffix.lower()
    if camera := frame.undistortion_camera:
        camera.check_size((image.shape[0], image.shape[1]), frame.image_path)
        image = camera.undistort_image(image)
    elif _is_portable(frame.image_path):
        return shutil.copyfile(frame.image_path, directory / f"{stem}{suffix}").name
    write_image(directory / f"{stem}.png", image, durable=False)
    return f"{stem}.png"


def _is_portable(path: Path) -> bool:
    """Return whether `path` is a grey or RGB JPEG or PNG file without EXIF metadata that rotates it."""
    with Image.open(path) as file:
        if file.format != _PORTABLE_FORMAT_BY_SUFFIX.get(path.suffix.lower()) or file.mode not in (
            "L",
            "RGB",
        ):
            return False
        if "exif" not in file.info:
            return True
        try:
            return file.getexif().get(ExifTags.Base.Orientation, 1) == 1
        except SyntaxError, ValueError, OSError:
            return False
