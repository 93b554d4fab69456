"""The annotation of a GeoTIFF, from a mask raster or from GeoJSON polygons, as regions on the GeoTIFF's grid."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import rasterio.features
import rasterio.warp
from rasterio import Affine

from agriseg_tf.classes import MAX_ID, VOID
from agriseg_tf.data.importers.annotations import SourceClass, normalize_class_name, translate_parse_errors
from agriseg_tf.data.importers.file_index import CLASSES_FILE
from agriseg_tf.data.importers.label_maps import read_label_map
from agriseg_tf.data.masks import check_mask_ids
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.text_files import read_text
from agriseg_tf.media.raster.reader import RasterReader, Region

_MAX_GEOJSON_BYTES = 256 << 20
_CLASS_PROPERTIES = "class", "class_name", "classname", "label", "category", "class_id", "name"
_LONGITUDE_LATITUDE = "OGC:CRS84"


class MaskAnnotation:
    """A mask raster that is already on the image's grid.

    Attributes:
        classes: The user's list, or else the `classes.csv` beside the mask, or else None.
    """

    def __init__(self, mask: RasterReader, classes: list[SourceClass] | None) -> None:
        mask.check_lossless()
        self._mask, class_file = mask, mask.path.with_name(CLASSES_FILE)
        self.classes = classes or (read_label_map(class_file) if class_file.is_file() else None)

    def read_region(
        self, region: Region, size: tuple[int, int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ids (H, W, 1) or colours (H, W, 3), and which pixels are labelled, as `read_bands` does."""
        if len(self._mask.color_bands) == 3:
            return self._mask.read_rgb(region, size)
        ids, is_labeled = self._mask.read_bands(self._mask.color_bands, region, size)
        check_mask_ids(self._mask.path, ids[is_labeled])
        return ids, is_labeled


class PolygonAnnotation:
    """The polygons of a GeoJSON file. Where they overlap, the one with the smaller bounding box is on top.

    Args:
        path: The file. Its coordinates are longitude and latitude, unless its `crs` member has an EPSG code.
        raster: The image.
        classes: The user's list, which supplies ids, colours and roles, and names numeric classes.
        class_property: The property that holds each feature's class. By default it is detected.
        unlabelled: "void", or the class of the pixels that no polygon covers.
        notes: Receives a message about the features that are not used.

    Attributes:
        classes: The classes of the ids that `read_region` returns.

    Raises:
        DataError: If the file is invalid, or no polygon is within the raster.
        UsageError: If the class property is not identified.
    """

    def __init__(
        self,
        path: Path,
        raster: RasterReader,
        classes: list[SourceClass] | None,
        class_property: str | None,
        unlabelled: str | None,
        notes: list[str],
    ) -> None:
        if not raster.dataset.crs:
            raise DataError(f"{raster.path} has no CRS, so {path} cannot be placed on it. Assign its CRS.")
        with translate_parse_errors(path, "GeoJSON"):
            content = json.loads(read_text(path, _MAX_GEOJSON_BYTES))
            all_features = [content] if content["type"] == "Feature" else content["features"]
            features = [
                feature
                for feature in all_features
                if (feature["geometry"] or {}).get("type") in ("Polygon", "MultiPolygon")
            ]
            if not features:
                raise DataError(f"{path} has no Polygon or MultiPolygon feature.")
            properties = [dict(feature.get("properties") or {}) for feature in features]
            crs = _parse_crs(path, content)
            geometries = [_project_to_pixels(feature["geometry"], crs, raster) for feature in features]
            bounds = np.array([rasterio.features.bounds(geometry) for geometry in geometries])
        names = _read_class_names(path, properties, class_property, classes or [])
        order = np.argsort(-np.prod(bounds[:, 2:] - bounds[:, :2], 1), kind="stable")
        self._bounds = bounds[order]
        inside_count = len(self._find_polygons((slice(0, raster.size[0]), slice(0, raster.size[1]))))
        if not inside_count:
            raise DataError(
                f"No polygon of {path}, read as {crs}, is within {raster.path}. Check the CRS of both."
            )
        if inside_count < len(all_features):
            notes.append(
                f"Skipped features of {path}: {len(all_features) - len(features)} that are not polygons, and "
                f"{len(features) - inside_count} outside the raster."
            )
        id_by_name = {entry.name: entry.id for entry in reversed(classes or [])}
        self.classes, used_ids = list(classes or []), {entry.id for entry in classes or []} | {VOID}
        unused_ids = (class_id for class_id in range(MAX_ID) if class_id not in used_ids)
        for name in [*filter(None, [unlabelled]), *sorted(set(names))]:
            if name not in id_by_name and name.lower() != "void":
                id_by_name[name] = next(unused_ids)
                self.classes.append(SourceClass(name, id_by_name[name]))
        self._shapes = [(geometries[index], id_by_name.get(names[index], MAX_ID)) for index in order]
        self._uncovered_id = id_by_name.get(unlabelled or "void", MAX_ID)

    def read_region(
        self, region: Region, size: tuple[int, int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ids (H, W, 1), and which pixels are labelled. Subsampling to `size` keeps even tiny polygons."""
        height, width = (span.stop - span.start for span in region)
        ids = np.full(size or (height, width), self._uncovered_id, np.uint16)
        if shapes := [self._shapes[index] for index in self._find_polygons(region)]:
            transform = Affine(
                width / ids.shape[1], 0, region[1].start, 0, height / ids.shape[0], region[0].start
            )
            rasterio.features.rasterize(shapes, out=ids, transform=transform, all_touched=size is not None)
        return ids[..., None], ids != MAX_ID

    def _find_polygons(self, region: Region) -> np.ndarray:
        (left, top, right, bottom), (rows, columns) = self._bounds.T, region
        return np.flatnonzero(
            (left < columns.stop) & (right > columns.start) & (top < rows.stop) & (bottom > rows.start)
        )


def _read_class_names(
    path: Path, properties: list[dict[str, Any]], class_property: str | None, classes: list[SourceClass]
) -> list[str]:
    keys = sorted({key for entry in properties for key in entry})
    known_keys = [key for name in _CLASS_PROPERTIES for key in keys if key.lower() == name]
    key = class_property or next(iter(known_keys or (keys if len(keys) == 1 else [])), None)
    if key not in keys:
        raise UsageError(
            f"Pass the property of {path} that holds the class as `class_property`. Its properties are: "
            f"{', '.join(keys) or 'none'}."
        )
    names = [
        normalize_class_name(entry[key]) if isinstance(entry.get(key), str | int | float) else ""
        for entry in properties
    ]
    if "" in names:
        raise DataError(
            f"Polygon {names.index('') + 1} of {path} has no '{key}'. Set its class, or delete it."
        )
    name_by_id = {str(entry.id): entry.name for entry in classes}
    return [name_by_id.get(name, name) for name in names]


def _parse_crs(path: Path, content: dict[str, Any]) -> str:
    """Return the CRS of the 2008 specification's `crs` member. GDAL would also accept a path or URL as its name."""
    name = content["crs"]["properties"]["name"] if content.get("crs") else _LONGITUDE_LATITUDE
    if name.endswith("CRS84"):
        return _LONGITUDE_LATITUDE
    if match := re.search(r"EPSG.*?([0-9]+)$", name):
        return f"EPSG:{match[1]}"
    raise DataError(
        f"{path} has the CRS {name!r:.80}. Export it with an EPSG code, or in longitude and latitude."
    )


def _project_to_pixels(geometry: dict[str, Any], crs: str, raster: RasterReader) -> dict[str, Any]:
    """Return a MultiPolygon in the raster's (column, row) coordinates."""

    def project_ring(ring: list[list[float]]) -> list[list[float]]:
        xs, ys = np.array([point[:2] for point in ring], float).T
        if len(ring) < 4 or not np.isfinite([xs, ys]).all():
            raise ValueError("a ring has fewer than 4 points, or a coordinate that is not finite")
        try:
            xs, ys = rasterio.warp.transform(crs, raster.dataset.crs, xs, ys)
        except rasterio._err.CPLE_BaseError as error:
            raise ValueError(f"its coordinates are not in {crs} ({error})") from error
        return (np.reshape(~raster.dataset.transform, (3, 3))[:2] @ [xs, ys, np.ones(len(xs))]).T.tolist()

    polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    return {"type": "MultiPolygon", "coordinates": [list(map(project_ring, rings)) for rings in polygons]}
