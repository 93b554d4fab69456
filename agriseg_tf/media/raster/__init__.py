"""GeoTIFF files, through rasterio, which is the extra `geo`. This module itself works without it."""

import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from PIL import TiffImagePlugin

from agriseg_tf.errors import DataError
from agriseg_tf.io.paths import PathLike

if TYPE_CHECKING:
    from agriseg_tf.media.raster.reader import RasterReader

# ModelPixelScale, ModelTiepoint, ModelTransformation and GeoKeyDirectory.
_GEOREFERENCING_TAGS = frozenset({33550, 33922, 34264, 34735})
_NODATA_TAG = 42113
_WORLD_FILE_SUFFIXES = ".tfw", ".TFW", ".tifw", ".wld"
_BIGTIFF_PREFIX = b"II+"


def is_geotiff(path: object) -> bool:
    """Return whether `path` is a TIFF file that is georeferenced, by its tags or by a world file."""
    tags = _read_tags(path)
    return bool(
        tags.keys() & _GEOREFERENCING_TAGS or (tags and any(map(Path.is_file, _list_world_files(path))))
    )


def needs_gdal(path: object) -> TypeGuard[PathLike]:
    """Return whether `path` is a TIFF file with what Pillow misreads: GDAL's tags, or separate planes of bands."""
    tags = _read_tags(path)
    has_band_planes = (
        tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 1
        and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) != 1
    )
    return has_band_planes or bool(tags.keys() & {*_GEOREFERENCING_TAGS, _NODATA_TAG})


def count_tiff_bands(path: Path) -> int:
    """Return the number of bands that a TIFF file declares, or 0 for any other file."""
    tags = _read_tags(path)
    count = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) if tags else 0
    return count if isinstance(count, int) else 0


def list_raster_sidecars(path: Path) -> list[Path]:
    """Return the paths at which GDAL looks for the georeferencing, mask and overviews of `path`."""
    return [*_list_world_files(path), *(Path(f"{path}{suffix}") for suffix in (".aux.xml", ".msk", ".ovr"))]


def open_raster(path: PathLike, grid: RasterReader | None = None) -> RasterReader:
    """Open a TIFF file with GDAL. Use the result as a context manager. `RasterReader` describes `grid`.

    Raises:
        DataError: If rasterio is not installed, or the file cannot be read.
    """
    try:
        from agriseg_tf.media.raster.reader import RasterReader
    except ModuleNotFoundError as error:
        raise DataError(
            f"{path} is a GeoTIFF or a multi-band TIFF, which needs an extra: pip install '.[geo]' in the checkout"
        ) from error
    return RasterReader(Path(path), grid)


def _list_world_files(path: object) -> list[Path]:
    return [Path(str(path)).with_suffix(suffix) for suffix in _WORLD_FILE_SUFFIXES]


def _read_tags(path: object) -> Mapping[int, Any]:
    """Return the tags of a TIFF file's first image, or none for any other file, including a corrupt one."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".tif", ".tiff"):
        return {}
    try:
        if not Path(path).is_file():
            return {}
        # `Image.open` rejects the band counts, codecs and sizes that Pillow cannot decode.
        with Path(path).open("rb") as file:
            header = file.read(16)
            tags = TiffImagePlugin.ImageFileDirectory_v2(header[: 16 if header[:3] == _BIGTIFF_PREFIX else 8])
            file.seek(tags.next)
            tags.load(file)
            return tags
    except OSError, SyntaxError, ValueError, OverflowError, struct.error:
        return {}
