"""A dataset's `bands.csv`, and measuring the normalization of its bands."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.errors import DataError, prefix_errors
from agriseg_tf.io.csv_tables import escape_formula, find_table
from agriseg_tf.io.text_files import read_text, write_text
from agriseg_tf.runtime.bands import COLOR_NAMES, NODATA_MAGNITUDE, BandSet

BANDS_FILE = "bands.csv"

_MAX_FILE_BYTES = 1 << 20
_MAX_WILDCARDS = 3
# The normalization is measured on a subsample of evenly spaced frames.
_MAX_MEASURED_FRAMES, _MAX_PIXELS_PER_FRAME = 32, 30_000
_PERCENTILES = 0.1, 99.9


def read_band_table(root: Path) -> BandSet | None:
    """Read the `bands.csv` of a dataset directory.

    Returns:
        The names and patterns, or None if there is no such file.

    Raises:
        DataError: If the file is unreadable or invalid.
    """
    if not (path := root / BANDS_FILE).exists():
        return None
    try:
        text = read_text(path, _MAX_FILE_BYTES)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    with prefix_errors(path):
        if not (rows := find_table(text, ["name"])):
            raise DataError("It must have the header name,pattern and a row for each band.")
        for row in rows:
            if row.extra:
                raise DataError(
                    f"Line {row.number} has more cells than the header, which must be name,pattern."
                )
        return create_band_set(
            [row.cells["name"] for row in rows], [row.cells.get("pattern", "") for row in rows]
        )


def write_band_table(root: Path, names: Sequence[str], patterns: Sequence[str]) -> None:
    """Write the `bands.csv` of a dataset directory."""
    text = io.StringIO()
    rows = (map(escape_formula, row) for row in zip(names, patterns, strict=True))
    csv.writer(text, lineterminator="\n").writerows([("name", "pattern"), *rows])
    write_text(root / BANDS_FILE, text.getvalue())


def create_band_set(names: Sequence[str], patterns: Sequence[str] | None = None) -> BandSet:
    """Return unmeasured bands with `names` in lower case. By default, one file holds them all.

    Raises:
        DataError: If a name is empty or repeated, or a pattern is invalid.
    """
    names, patterns = tuple(name.lower() for name in names), tuple(patterns or [""] * len(names))
    if not names or not all(names) or len(set(names)) < len(names):
        raise DataError(f"The band names are {list(names)}, but must be distinct and not empty.")
    for name, pattern in zip(names, patterns, strict=True):
        if pattern and (not 1 <= pattern.count("*") <= _MAX_WILDCARDS or "/" in pattern or "\\" in pattern):
            raise DataError(
                f"The pattern of the band {name} is {pattern!r:.80}, but must be empty, or a file name with 1 to "
                f"{_MAX_WILDCARDS} wildcards and no directory, such as *_nir.png."
            )
    return BandSet(names, patterns)


def measure_ranges(bands: BandSet, readers: Sequence[Callable[[], np.ndarray]]) -> BandSet:
    """Measure the range of each band, between its 0.1th and 99.9th percentile.

    Red, green and blue share one range, which preserves the hues that a pretrained encoder knows. If all three
    have 8 bits, that range is 0 to 255, as for an RGB dataset.

    Args:
        bands: The bands, with their sample types.
        readers: Each returns the raw image of a training frame.

    Returns:
        `bands` with their ranges.

    Raises:
        DataError: If a frame is unreadable, or a band has only nodata.
    """

    def sample_pixels(read_image: Callable[[], np.ndarray]) -> np.ndarray:
        image = read_image()
        step = math.ceil(math.sqrt(image.shape[0] * image.shape[1] / _MAX_PIXELS_PER_FRAME))
        return image[::step, ::step].reshape(-1, len(bands)).astype(np.float32)

    pixels = np.concatenate(list(map_in_threads(sample_pixels, sample_evenly(readers, _MAX_MEASURED_FRAMES))))
    ranges = np.empty((len(bands), 2))
    for index, values in enumerate(pixels.T):
        if not (values := values[np.abs(values) < NODATA_MAGNITUDE]).size:
            raise DataError(
                f"The band {bands.names[index]} has only nodata in the training frames. Remove it."
            )
        low, high = np.percentile(values, _PERCENTILES, method="nearest")
        # A band can be constant in all but a few pixels, or in all.
        low, high = (low, high) if low < high else (values.min(), values.max())
        ranges[index] = low, high if low < high else low + max(1, abs(low))
    color_indices = [index for index, name in enumerate(bands.names) if name in COLOR_NAMES]
    color_types = {bands.sample_types[index] for index in color_indices}
    if bands.has_color and color_types == {"8-bit"}:
        ranges[color_indices] = 0, 255
    elif len(color_types) == 1:
        ranges[color_indices] = ranges[color_indices].min(), ranges[color_indices].max()
    return replace(bands, ranges=tuple((low, high) for low, high in ranges.tolist()))


def find_band_indices(available: BandSet | None, required: BandSet | None, name: object) -> list[int]:
    """Return the index among the `available` bands of each that a model requires. None means 8-bit RGB.

    Raises:
        DataError: If the frame or dataset `name` lacks one of them, or has it in another sample type.
    """
    names, required_names = (bands.names if bands else COLOR_NAMES for bands in (available, required))
    if missing := [band for band in required_names if band not in names]:
        raise DataError(
            f"{name} has the bands {', '.join(names)}, but the model takes {', '.join(required_names)}. "
            f"Add {', '.join(missing)} and list the bands in {BANDS_FILE}, or use a model of these bands."
        )
    indices = [names.index(band) for band in required_names]
    for index, required_type in zip(indices, required.sample_types if required else (), strict=False):
        if (sample_type := available.sample_types[index] if available else "8-bit") != required_type:
            raise DataError(
                f"{name} has {sample_type} samples in the band {names[index]}, but the model was trained on "
                f"{required_type} samples. Save the frames in that format and scale."
            )
    return indices
