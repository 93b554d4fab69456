"""Writing labels as a GeoTIFF on the grid of their input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
import rasterio
from rasterio.windows import Window

from agriseg_tf.classes import MAX_ID, VOID, ClassSet
from agriseg_tf.media.raster.reader import RasterReader, Region


@contextmanager
def open_label_raster(
    path: Path, source: RasterReader, classes: ClassSet
) -> Iterator[Callable[[Region, np.ndarray], None]]:
    """Create a tiled, compressed GeoTIFF of class ids, and `PATH.aux.xml` with GDAL's category names.

    Args:
        path: The file. It is complete only after the block, so it should be in a staging directory.
        source: Supplies the size and georeferencing.
        classes: Defines the ids, names and colours.

    Yields:
        A function that writes uint8 class indices, with 255 for void, to a region. All other pixels are nodata.

    Raises:
        OSError: If the file cannot be written.
    """
    nodata = VOID if VOID not in classes.ids else max(set(range(MAX_ID + 1)) - set(classes.ids))
    ids = np.full(256, nodata, np.min_scalar_type(max(nodata, *classes.ids)))
    ids[: len(classes)] = classes.ids
    control_points, control_crs = source.dataset.gcps
    georeferencing = (
        {"gcps": control_points, "crs": control_crs}
        if control_points
        else {"transform": source.dataset.transform, "crs": source.dataset.crs}
    )
    with _create_tiff(
        path, source.size, 1, ids.dtype, nodata=nodata, tiled=True, **georeferencing
    ) as dataset:
        dataset.write_colormap(1, dict(zip(classes.ids, map(tuple, classes.colors.tolist()), strict=True)))
        dataset.set_band_description(1, "class")
        names = dict(zip(classes.ids, classes.names, strict=True))
        dataset.update_tags(1, **{f"CLASS_{class_id}": name for class_id, name in names.items()})
        yield lambda region, labels: dataset.write(
            cv2.LUT(labels, ids)[None], window=Window.from_slices(*region)
        )
    _verify_blocks(path)
    _write_category_names(Path(f"{path}.aux.xml"), names)


def write_tiff(path: Path, samples: np.ndarray, nodata: float | None = None) -> None:
    """Write `samples` (H, W, C) as a losslessly compressed TIFF file of the same type."""
    with _create_tiff(
        path, samples.shape[:2], samples.shape[2], samples.dtype, photometric="minisblack", nodata=nodata
    ) as file:
        file.write(samples.transpose(2, 0, 1))


def _create_tiff(path: Path, size: tuple[int, ...], band_count: int, dtype: np.dtype, **options: Any) -> Any:
    options |= {"compress": "deflate", "zlevel": 1, "bigtiff": "if_safer", "dtype": dtype}
    return rasterio.open(path.absolute(), "w", "GTiff", size[1], size[0], band_count, **options)


def _verify_blocks(path: Path) -> None:
    """Raise `OSError` if a block is missing. rasterio only logs the errors of the last flush, such as a full disk."""
    file_size = path.stat().st_size
    with RasterReader(path) as reader:
        for (row, column), _ in reader.dataset.block_windows(1):
            offset, size = (
                int(reader.dataset.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", bidx=1) or 0)
                for item in ("OFFSET", "SIZE")
            )
            if not size or offset + size > file_size:
                raise OSError(f"{path.name} could not be written completely. Check the free disk space.")


def _write_category_names(path: Path, names: dict[int, str]) -> None:
    """GDAL keeps a GeoTIFF's category names in this sidecar, and rasterio has no method to set them."""
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for class_id in range(max(names) + 1):
        ElementTree.SubElement(categories, "Category").text = names.get(class_id, "")
    ElementTree.ElementTree(root).write(path, "utf-8")
