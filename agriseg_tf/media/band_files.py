"""Grouping, reading and writing the files that hold the bands of a frame."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from agriseg_tf.errors import DataError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.media.images import open_oriented_image, read_16_bit_color
from agriseg_tf.media.raster import count_tiff_bands, needs_gdal, open_raster
from agriseg_tf.runtime.bands import NODATA_MAGNITUDE, BandSet, get_sample_type

if TYPE_CHECKING:
    from agriseg_tf.media.raster.reader import RasterReader, Region

#: The files of one frame, by their pattern in `BandSet.patterns`. A single file under "" holds all bands.
type BandFiles = Mapping[str, Path]

# Descriptions that GIS software generates, and that do not identify a band.
_GENERIC_DESCRIPTION = re.compile(r"(band|layer|channel|b)?[ _]?[0-9]*")
_STORAGE_DTYPES: dict[str, type] = {"8-bit": np.uint8, "16-bit": np.uint16, "floating-point": np.float32}


def group_band_files(
    paths: Iterable[Path], bands: BandSet, errors: list[str]
) -> tuple[dict[Path, BandFiles], list[Path]]:
    """Group image files into frames.

    A frame's stem is the text that the wildcards of a pattern match, joined by underscores.

    Args:
        paths: The files. Those of one frame are in one directory.
        bands: Supplies the patterns.
        errors: Receives a message for each frame that lacks a band or has one twice.

    Returns:
        The files of each complete frame by the frame's path, which has its stem and need not exist. And the files
        that match no pattern.
    """
    # The most specific pattern takes a file that several match.
    patterns = sorted(dict.fromkeys(bands.patterns), key=len, reverse=True)
    expressions = {pattern: _compile_pattern(pattern) for pattern in patterns}
    groups: dict[Path, dict[str, Path]] = defaultdict(dict)
    unmatched_paths = []
    for path in paths:
        name = unicodedata.normalize("NFC", path.name)
        matches = ((pattern, expression.fullmatch(name)) for pattern, expression in expressions.items())
        pattern, match = next((pair for pair in matches if pair[1]), ("", None))
        if not match:
            unmatched_paths.append(path)
        elif (first := groups[path.parent / "_".join(match.groups())].setdefault(pattern, path)) != path:
            errors.append(f"{first} and {path} hold the same bands of one frame. Rename or remove one.")
    frames: dict[Path, BandFiles] = {}
    for base, files in groups.items():
        if missing := [
            pair for pair in zip(bands.names, bands.patterns, strict=True) if pair[1] not in files
        ]:
            listed = ", ".join(f"{name} ({pattern or base.name + '.*'})" for name, pattern in missing)
            errors.append(f"The frame of {next(iter(files.values()))} has no file for the bands: {listed}.")
        else:
            first = files[bands.patterns[0]]
            frames[files.get("") or first.with_name(base.name + first.suffix)] = files
    return frames, unmatched_paths


def find_input_frames(
    paths: Iterable[Path], bands: BandSet, errors: list[str], skip: Callable[[str, Path], None] | None = None
) -> dict[Path, BandFiles]:
    """Group the input files of a model, as `group_band_files` does.

    A file that matches no pattern is taken to hold all bands, as an orthomosaic does. Beside files that do match,
    that applies only to a TIFF file with several bands, and any other is passed to `skip` with a reason.
    """
    frames, unmatched_paths = group_band_files(paths, bands, errors)
    camera_directories = {path.parent for path in frames}
    for path in unmatched_paths:
        if path.parent not in camera_directories or count_tiff_bands(path) > 1:
            frames[path] = {"": path}
        elif skip:
            skip("files that match no band of the model", path)
    return frames


def read_band_image(files: BandFiles, bands: BandSet) -> np.ndarray:
    """Read a frame's raw values.

    Returns:
        float32 of shape (H, W, `len(bands)`), with NaN as nodata.

    Raises:
        DataError: If a file is unreadable, or has other bands, another sample type or another size.
    """
    planes = _read_planes(files, bands)
    first_path, first_plane, _ = planes[0]
    for index, (path, plane, sample_type) in enumerate(planes):
        _check_sample_type(path, sample_type, bands, index)
        if plane.shape != first_plane.shape:
            raise DataError(
                f"{path} is {plane.shape[0]}x{plane.shape[1]} (height x width), but {first_path} is "
                f"{first_plane.shape[0]}x{first_plane.shape[1]}. Align the bands of a frame to one grid."
            )
    return np.stack([plane for _, plane, _ in planes], -1)


def read_sample_types(files: BandFiles, bands: BandSet) -> BandSet:
    """Return `bands` with the sample types of one frame's `files`. Errors are as for `read_band_image`."""
    return replace(bands, sample_types=tuple(sample_type for *_, sample_type in _read_planes(files, bands)))


def read_raster_bands(
    rasters: Mapping[str, RasterReader],
    bands: BandSet,
    region: Region | None = None,
    size: tuple[int, int] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Read part of a frame whose files are too large to read at once.

    Args:
        rasters: The open files, with the keys of `BandFiles`.
        bands: The bands to read.
        region, size: As for `RasterReader.read_bands`.

    Returns:
        The raw float32 values (H, W, C), and a bool array (H, W) that is True where every file has data.

    Raises:
        DataError: If a file has other bands, another sample type or another grid.
    """
    first, planes, validity = next(iter(rasters.values())), dict[str, np.ndarray](), []
    for pattern, raster in rasters.items():
        is_aligned = raster.size == first.size and raster.dataset.crs == first.dataset.crs
        if not is_aligned or raster.dataset.transform != first.dataset.transform:
            raise DataError(f"{raster.path} is not on the grid of {first.path}. Align the bands to one grid.")
        names = _list_file_bands(bands, pattern, len(rasters))
        for name in names:
            _check_sample_type(raster.path, get_sample_type(raster.dtype), bands, bands.names.index(name))
        values, is_valid = _read_raster_samples(raster, names, region, size)
        if len(rasters) == 1:
            return values, is_valid
        planes |= {name: values[..., index] for index, name in enumerate(names)}
        validity.append(is_valid)
    return np.stack([planes[name] for name in bands.names], -1), np.all(validity, 0)


def write_band_image(base: Path, image: np.ndarray, bands: BandSet) -> None:
    """Write each band of `image` as the TIFF file `BASE_INDEX.tif`, in its sample type.

    Integer types cannot hold NaN, so their nodata gets the value that the normalization maps to 0.
    """
    for index, (sample_type, (low, _)) in enumerate(zip(bands.sample_types, bands.ranges, strict=True)):
        plane, dtype = image[..., index], _STORAGE_DTYPES[sample_type]
        if dtype != np.float32:
            plane = np.rint(np.nan_to_num(plane, nan=low))
            dtype = dtype if 0 <= plane.min() <= plane.max() <= np.iinfo(dtype).max else np.int32
        with write_atomically(base.with_name(f"{base.name}_{index}.tif")) as temporary_path:
            Image.fromarray(plane.astype(dtype)).save(
                temporary_path, "TIFF", compression="tiff_adobe_deflate"
            )


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    expression = "(.+)".join(map(re.escape, pattern.split("*"))) if pattern else r"(.+)\.[^.]+"
    return re.compile(expression, re.IGNORECASE)


def _list_file_bands(bands: BandSet, pattern: str, file_count: int) -> list[str]:
    """Return the names of the bands in a frame's file of `pattern`."""
    return [
        name
        for name, other in zip(bands.names, bands.patterns, strict=True)
        if other == pattern or file_count == 1
    ]


def _read_planes(files: BandFiles, bands: BandSet) -> list[tuple[Path, np.ndarray, str]]:
    """Return the file, the float32 values and the sample type of each band."""
    planes: dict[str, tuple[Path, np.ndarray, str]] = {}
    for pattern, path in files.items():
        names = _list_file_bands(bands, pattern, len(files))
        samples, sample_type = _read_file(path, names)
        planes |= {name: (path, samples[..., index], sample_type) for index, name in enumerate(names)}
    return [planes[name] for name in bands.names]


def _read_file(path: Path, names: Sequence[str]) -> tuple[np.ndarray, str]:
    if needs_gdal(path) or count_tiff_bands(path) > 1:
        with open_raster(path) as raster:
            return _read_raster_samples(raster, names)[0], get_sample_type(raster.dtype)
    with open_oriented_image(path) as image:
        is_decoded = image.mode in ("L", "LA", "RGB", "RGBA", "F") or image.mode.startswith("I")
        samples = np.atleast_3d(np.asarray(image if is_decoded else image.convert("RGB")))
    if samples.shape[2] > 1 and (wide_samples := read_16_bit_color(path)) is not None:
        samples = wide_samples
    values = samples.astype(np.float32)
    if samples.shape[2] in (2, 4) and len(names) != samples.shape[2]:
        values = np.where(samples[..., -1:] > 0, values[..., :-1], np.nan)
    # Many programs save a single band as gray RGB.
    if len(names) == 1 and values.shape[2] == 3 and (samples[..., :3] == samples[..., :1]).all():
        values = values[..., :1]
    if values.shape[2] != len(names):
        raise _create_mismatch_error(path, str(values.shape[2]), names)
    values[np.abs(values) >= NODATA_MAGNITUDE] = np.nan
    return values, get_sample_type(samples.dtype)


def _read_raster_samples(
    raster: RasterReader,
    names: Sequence[str],
    region: Region | None = None,
    size: tuple[int, int] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    numbers = _select_raster_bands(raster, names)
    samples, is_valid = raster.read_bands(numbers, region, size)
    values = samples.astype(np.float32)
    values[~is_valid] = np.nan
    return values, is_valid


def _select_raster_bands(raster: RasterReader, names: Sequence[str]) -> list[int]:
    """Return the number of each of `names`: by the file's descriptions if it has them, and otherwise by position."""
    # Color interpretations are not compared, because GDAL declares any 3 or 4 bands of 8 bits as RGB and alpha.
    descriptions = [(text or "").strip().lower() for text in raster.dataset.descriptions]
    if set(names) <= set(descriptions):
        return [descriptions.index(name) + 1 for name in names]
    numbers = list(raster.dataset.indexes) if len(names) == len(descriptions) else raster.data_bands
    actual_names = [descriptions[number - 1] for number in numbers]
    has_conflict = len(numbers) > 1 and any(
        actual != expected and not _GENERIC_DESCRIPTION.fullmatch(actual)
        for actual, expected in zip(actual_names, names, strict=False)
    )
    if has_conflict or len(numbers) != len(names):
        listed = f" ({', '.join(name or 'unnamed' for name in actual_names)})" if any(actual_names) else ""
        raise _create_mismatch_error(raster.path, f"{len(numbers)}{listed}", names)
    return numbers


def _create_mismatch_error(path: Path, actual: str, names: Sequence[str]) -> DataError:
    return DataError(
        f"{path} has the wrong bands: it has {actual}, but must have {len(names)} ({', '.join(names)}). "
        "Use a file from the same sensor."
    )


def _check_sample_type(path: Path, sample_type: str, bands: BandSet, index: int) -> None:
    if bands.sample_types and sample_type != bands.sample_types[index]:
        raise DataError(
            f"{path} has {sample_type} samples, but the band {bands.names[index]} is {bands.sample_types[index]} in "
            "the training frames, so their normalization does not apply. Save all frames in one format and scale."
        )
