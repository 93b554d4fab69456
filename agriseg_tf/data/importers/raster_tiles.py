"""Cutting a GeoTIFF and its annotation into directories of images and masks, which are then imported as usual."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from agriseg_tf.classes import MAX_ID
from agriseg_tf.data.bands import BANDS_FILE, create_band_set
from agriseg_tf.data.dataset import Dataset
from agriseg_tf.data.frame_metadata import FrameMetadata, write_metadata_file
from agriseg_tf.data.importers.annotations import SourceClass, normalize_class_name
from agriseg_tf.data.splits import HELD_OUT_FRACTION, SPLITS
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.paths import PathLike, list_files
from agriseg_tf.media.band_files import read_raster_bands
from agriseg_tf.media.images import KNOWN_IMAGE_SUFFIXES, write_image
from agriseg_tf.media.raster import is_geotiff, open_raster
from agriseg_tf.media.raster.nodata import fill_invalid_pixels
from agriseg_tf.runtime.bands import COLOR_NAMES, BandSet

if TYPE_CHECKING:
    from agriseg_tf.data.importers.raster_annotations import MaskAnnotation, PolygonAnnotation
    from agriseg_tf.media.raster.reader import Region

#: `ImportResult.format` for a GeoTIFF.
RASTER_FORMAT = "geotiff"

_GEOJSON_SUFFIXES = ".geojson", ".json"
_DEFAULT_TILE_LENGTHS = 512, 256, 128
_MIN_TILE_LENGTH, _MAX_TILE_LENGTH = 32, 4096
_GAP_FRACTION = 1 / 8
_OVERVIEW_LENGTH = 2048

type _PixelReader = Callable[..., tuple[np.ndarray, np.ndarray]]


class RasterSource(NamedTuple):
    """A GeoTIFF, and its mask or GeoJSON file."""

    image: Path
    annotation: Path


def find_raster_source(source: Path, images: PathLike | None, masks: PathLike | None) -> RasterSource | None:
    """Return the GeoTIFF and annotation that `import_dataset`'s arguments name, or None for any other source.

    A directory qualifies if it contains only a GeoTIFF and either a GeoJSON file or a single-band GeoTIFF.

    Raises:
        UsageError: If `source` is a GeoTIFF, and there is no annotation file.
    """
    if images and is_geotiff(images) and source.is_file():
        return RasterSource(Path(images), source)
    if is_geotiff(source):
        if not masks or not Path(masks).is_file():
            raise UsageError(
                f"{source} is a GeoTIFF, so `masks` must be its mask file or its GeoJSON polygons."
            )
        return RasterSource(source, Path(masks))
    if not source.is_dir() or images or masks:
        return None
    paths = list_files(source, KNOWN_IMAGE_SUFFIXES | {".geojson"})
    rasters = [path for path in paths if is_geotiff(path)] if len(paths) == 2 else []
    for annotation in paths if rasters else ():
        [image] = set(paths) - {annotation}
        if image in rasters and (
            annotation.suffix.lower() == ".geojson"
            or (annotation in rasters and _count_bands(annotation) == 1 < _count_bands(image))
        ):
            return RasterSource(image, annotation)
    return None


def select_raster_bands(path: Path, existing: Dataset | None) -> BandSet | None:
    """Return the bands to import from the raster `path`, or None for 8-bit RGB.

    They are those of the `existing` dataset if there is one. Otherwise they are all but alpha.

    Raises:
        DataError: If `existing` has a file for each band.
    """
    if existing:
        if existing.bands and any(existing.bands.patterns):
            raise DataError(f"{existing.root} has a file for each band, so {path} cannot be added to it.")
        return existing.bands
    with open_raster(path) as raster:
        names, is_8_bit = raster.band_names, raster.dtype == np.uint8
    names = list(COLOR_NAMES) if names == [None] * 3 else names
    if is_8_bit and (len(names) == 1 or sorted(map(str, names)) == sorted(COLOR_NAMES)):
        return None
    unique_names = [
        name if name and names.count(name) == 1 else f"band_{number}" for number, name in enumerate(names, 1)
    ]
    return create_band_set(unique_names)


def cut_raster(
    source: RasterSource,
    directory: Path,
    notes: list[str],
    *,
    bands: BandSet | None,
    classes: list[SourceClass] | None,
    unlabelled: str | None,
    split: str | None,
    tile_size: int | None,
    class_property: str | None,
) -> list[SourceClass] | None:
    """Write each tile that has labelled pixels to `SPLIT/images` and `SPLIT/masks` in `directory`.

    Args:
        notes: Receives warnings.
        bands: The result of `select_raster_bands`.
        classes: The user's class list.
        unlabelled, split, tile_size, class_property: As for `import_dataset`.

    Returns:
        The classes of the masks, or None if they have no class list.

    Raises:
        UsageError: If an option is invalid, or does not apply to the annotation.
        DataError: If a file is invalid, or the labelled area is empty or too small to split.
    """
    if tile_size is not None and not _MIN_TILE_LENGTH <= tile_size <= _MAX_TILE_LENGTH:
        raise UsageError(
            f"`tile_size` is {tile_size}, but must be from {_MIN_TILE_LENGTH} to {_MAX_TILE_LENGTH}."
        )
    unlabelled = unlabelled and normalize_class_name(unlabelled)
    with open_raster(source.image) as raster, ExitStack() as stack:
        from agriseg_tf.data.importers.raster_annotations import MaskAnnotation, PolygonAnnotation

        annotation: MaskAnnotation | PolygonAnnotation
        has_polygons = source.annotation.suffix.lower() in _GEOJSON_SUFFIXES
        if has_polygons:
            annotation = PolygonAnnotation(
                source.annotation, raster, classes, class_property, unlabelled, notes
            )
        elif class_property or (unlabelled or "void").lower() != "void":
            raise UsageError(
                f"`class_property` and `unlabelled` apply to polygons, but {source.annotation} is a mask."
            )
        else:
            annotation = MaskAnnotation(stack.enter_context(open_raster(source.annotation, raster)), classes)
        read_pixels: _PixelReader = raster.read_rgb
        if bands:
            read_pixels = partial(read_raster_bands, {"": raster}, bands)
            notes.append(f"The dataset has the bands {', '.join(bands.names)}. {BANDS_FILE} names them.")
        else:
            raster.report_unused_bands(
                lambda reason, description: notes.append(f"Skipped {reason}: {description}.")
            )

        extent, size = (
            (slice(0, raster.size[0]), slice(0, raster.size[1])),
            raster.get_reduced_size(_OVERVIEW_LENGTH),
        )
        is_valid, is_labeled = read_pixels(extent, size)[1], annotation.read_region(extent, size)[1]
        if not (is_valid & is_labeled).any():
            raise DataError(
                f"{source.annotation} labels no valid pixel of {source.image}. Check that they overlap."
            )
        if has_polygons and not unlabelled and (is_valid & ~is_labeled).any():
            raise UsageError(
                f'The polygons leave part of {source.image} uncovered. Pass `unlabelled="void"` to ignore it, or a '
                'class name, as in `unlabelled="soil"`, if every object was annotated.'
            )
        tile_size = tile_size or _select_tile_length(raster.size)
        blocks = (
            {split: extent}
            if split in SPLITS
            else split_ground(
                is_valid & is_labeled, raster.size, round(tile_size * _GAP_FRACTION), source.image
            )
        )
        tiles = [(name, tile) for name, block in blocks.items() for tile in _list_tiles(block, tile_size)]
        metadata = {}
        for name, tile in tqdm(tiles, "Cutting", leave=False, delay=1, disable=None):
            stem = f"{source.image.stem}_y{tile[0].start}_x{tile[1].start}"
            if _write_tile(
                read_pixels,
                raster.dtype if bands else None,
                annotation,
                tile,
                tile_size,
                directory / name,
                stem,
            ):
                metadata[stem] = FrameMetadata(ground_resolution=raster.ground_resolution)
        write_metadata_file(directory, metadata)
        return annotation.classes


def split_ground(is_labeled: np.ndarray, size: tuple[int, int], gap: int, name: object) -> dict[str, Region]:
    """Divide a raster into a block for each split, across the longer side of its labelled area.

    Args:
        is_labeled: A subsampled bool array of the labelled pixels. Val and test each get about 15% of them.
        size: The raster's (height, width).
        gap: The number of unused pixels between two blocks.
        name: Identifies the raster in the error.

    Raises:
        DataError: If a block would be empty.
    """
    profiles = is_labeled.sum(1), is_labeled.sum(0)
    axis = int(
        np.argmax(
            [
                np.count_nonzero(counts) * length / len(counts)
                for counts, length in zip(profiles, size, strict=True)
            ]
        )
    )
    fractions = np.cumsum(profiles[axis]) / profiles[axis].sum()
    quantiles = np.searchsorted(fractions, [1 - 2 * HELD_OUT_FRACTION, 1 - HELD_OUT_FRACTION]) + 1
    first_cut, second_cut = (quantiles * size[axis] // len(fractions)).tolist()
    # Train gives up the first gap, and val and test share the second.
    spans = {
        "train": slice(0, first_cut - gap),
        "val": slice(first_cut, second_cut - gap // 2),
        "test": slice(second_cut - gap // 2 + gap, size[axis]),
    }
    if any(span.stop <= span.start for span in spans.values()):
        raise DataError(
            f'The labelled area of {name} is too small to split. Pass `split="train"`, or a smaller `tile_size`.'
        )
    return {
        split: (slice(0, size[0]), span) if axis else (span, slice(0, size[1]))
        for split, span in spans.items()
    }


def _count_bands(path: Path) -> int:
    with open_raster(path) as raster:
        return len(raster.data_bands)


def _select_tile_length(size: tuple[int, int]) -> int:
    lengths = (length for length in _DEFAULT_TILE_LENGTHS if length <= min(*size, max(size) / 4))
    return next(lengths, _DEFAULT_TILE_LENGTHS[-1])


def _list_tiles(block: Region, length: int) -> Iterator[Region]:
    rows, columns = block
    for top in range(rows.start, rows.stop, length):
        for left in range(columns.start, columns.stop, length):
            yield slice(top, min(top + length, rows.stop)), slice(left, min(left + length, columns.stop))


def _write_tile(
    read_pixels: _PixelReader,
    band_dtype: np.dtype | None,
    annotation: MaskAnnotation | PolygonAnnotation,
    tile: Region,
    length: int,
    directory: Path,
    stem: str,
) -> bool:
    """Write a tile, padded with void to `length` so that all have one scale. Return False if it has no labels."""
    from agriseg_tf.media.raster.writer import write_tiff

    def pad_tile(array: np.ndarray) -> np.ndarray:
        return np.pad(
            array, [(0, length - array.shape[0]), (0, length - array.shape[1]), (0, 0)][: array.ndim]
        )

    values, is_labeled = annotation.read_region(tile)
    if not is_labeled.any():
        return False
    pixels, is_valid = map(pad_tile, read_pixels(tile))
    values, is_labeled = pad_tile(values), pad_tile(is_labeled) & is_valid
    if not is_labeled.any():
        return False
    for kind in ("images", "masks"):
        (directory / kind).mkdir(parents=True, exist_ok=True)
    pixels = fill_invalid_pixels(pixels, is_valid)
    if band_dtype is None:
        write_image(directory / f"images/{stem}.png", pixels, durable=False)
    else:
        write_tiff(
            directory / f"images/{stem}.tif", pixels if band_dtype.kind == "f" else pixels.astype(band_dtype)
        )
    if values.shape[2] == 3:
        write_image(
            directory / f"masks/{stem}.png", np.dstack([values, is_labeled * np.uint8(255)]), durable=False
        )
    else:
        ids = np.where(is_labeled[..., None], values, np.uint16(MAX_ID)).astype(np.uint16)
        write_tiff(directory / f"masks/{stem}.tif", ids, nodata=MAX_ID)
    return True
