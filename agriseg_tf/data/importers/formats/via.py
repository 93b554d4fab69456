"""VGG Image Annotator (VIA) 1 and 2: JSON and CSV exports, and project files."""

import csv
import io
import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from agriseg_tf.data.importers.annotations import (
    AnnotatedImage,
    JsonObject,
    ParsedDataset,
    normalize_class_name,
    pair_with_images,
    raise_if_invalid_json,
    raise_unknown_shape,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import MAX_ANNOTATION_BYTES, FileIndex
from agriseg_tf.data.importers.geometry import get_box_vertices, get_ellipse_vertices, rotate_vertices
from agriseg_tf.data.importers.rasterization import Encoding, ImageSize, Shape, encode_polygons
from agriseg_tf.errors import DataError
from agriseg_tf.io.text_files import read_text

# VIA has no class field, only user-defined attributes. If regions have several, the first of these is the class.
_CLASS_ATTRIBUTES = "class", "class_name", "label", "category", "type", "name"
_DEFAULT_CLASS_NAME = "object"
_SHAPE_TYPES = "polygon", "polyline", "rect", "circle", "ellipse", "point"


def detect_format(index: FileIndex) -> bool:
    """Return whether any JSON or CSV file contains VIA regions."""
    return any(map(_list_json_entries, index.documents.values())) or bool(_find_csv_files(index))


def parse_dataset(index: FileIndex) -> ParsedDataset:
    """Parse every VIA file. Images without regions are skipped, because VIA also lists unvisited images."""
    raise_if_invalid_json(index)
    entries_by_path = {path: _list_json_entries(document) for path, document in index.documents.items()}
    for path in _find_csv_files(index):
        with translate_parse_errors(path, "a VIA export"):
            entries_by_path[path] = _read_csv_entries(path)
    dataset = ParsedDataset([])
    for path, entries in entries_by_path.items():
        if entries:
            index.mark_used(path)
            with translate_parse_errors(path, "a VIA export"):
                _parse_entries(index, path, entries, dataset)
    dataset.items = pair_with_images(index, dataset.items)
    return dataset


def _list_json_entries(document: Any) -> list[JsonObject]:
    """Return the image entries of a VIA document, or [] for any other document."""
    if isinstance(document, dict):
        document = document.get("_via_img_metadata", document)
    entries = list(document.values()) if isinstance(document, dict) else document
    if not isinstance(entries, list):
        return []
    is_via = any(isinstance(entry, dict) and {"filename", "regions"} <= entry.keys() for entry in entries)
    return entries if is_via else []


def _find_csv_files(index: FileIndex) -> list[Path]:
    paths = []
    for path in index.list_annotation_files(".csv"):
        with path.open("rb") as file:
            if b"region_shape_attributes" in file.readline(1024):
                paths.append(path)
    return paths


def _read_csv_entries(path: Path) -> list[JsonObject]:
    """Convert a table with a row for each region to the entries of the JSON export."""
    entries: dict[str, JsonObject] = {}
    try:
        # VIA 1 starts the header with "#".
        rows = list(csv.DictReader(io.StringIO(read_text(path, MAX_ANNOTATION_BYTES).removeprefix("#"))))
    except csv.Error as error:
        raise ValueError(error) from error
    for row in rows:
        entry = entries.setdefault(row["filename"], {"filename": row["filename"], "regions": []})
        if shape := json.loads(row["region_shape_attributes"]):
            entry["regions"].append(
                {"shape_attributes": shape, "region_attributes": json.loads(row["region_attributes"])}
            )
    return list(entries.values())


def _parse_entries(index: FileIndex, path: Path, entries: list[JsonObject], dataset: ParsedDataset) -> None:
    # VIA 1 stores the regions in a dict, and VIA 2 in a list.
    regions_by_entry = [
        list(filter(None, regions.values() if isinstance(regions := entry["regions"], dict) else regions))
        for entry in entries
    ]
    attribute = _select_class_attribute(path, [region for regions in regions_by_entry for region in regions])
    if attribute is None:
        dataset.notes.append(
            f"The regions in {path} have no attributes, so their class is '{_DEFAULT_CLASS_NAME}'."
        )
    for entry, regions in zip(entries, regions_by_entry, strict=True):
        description = f"{entry['filename']} in {path}"
        if not regions:
            index.mark_skipped("images without regions", description)
            continue
        item = AnnotatedImage(path, [entry["filename"]], split=index.get_file_split(path))
        for region in regions:
            names = (
                _list_values(region.get("region_attributes", {}).get(attribute))
                if attribute
                else [_DEFAULT_CLASS_NAME]
            )
            if len(names) != 1:
                index.mark_skipped(
                    f"regions without exactly one '{attribute}', which became void", description
                )
            item.shapes.append(
                _parse_shape(path, names[0] if len(names) == 1 else "void", region["shape_attributes"])
            )
        dataset.items.append(item)


def _list_values(value: Any) -> list[str]:
    """Return the values of an attribute. A checkbox attribute is a dict of its selected options."""
    values = (
        [option for option, is_selected in value.items() if is_selected]
        if isinstance(value, dict)
        else [value]
    )
    return [name for value in values if value is not None and (name := normalize_class_name(value))]


def _select_class_attribute(path: Path, regions: list[JsonObject]) -> str | None:
    attributes = {
        attribute
        for region in regions
        for attribute, value in region.get("region_attributes", {}).items()
        if _list_values(value)
    }
    if len(attributes) < 2:
        return next(iter(attributes), None)
    for preferred in _CLASS_ATTRIBUTES:
        for attribute in sorted(attributes):
            if attribute.lower() == preferred:
                return attribute
    raise DataError(
        f"The regions in {path} have the attributes {', '.join(sorted(attributes))}, and any may be the class. "
        "Rename the correct one 'class'."
    )


def _parse_shape(path: Path, class_name: str, shape: JsonObject) -> Shape:
    if shape["name"] not in _SHAPE_TYPES:
        raise_unknown_shape(path, class_name, shape["name"])
    if shape["name"] == "point" or (shape["name"] == "polyline" and not _is_closed(shape)):
        return Shape(class_name, None)
    return Shape(class_name, partial(_encode_shape, shape), is_box=shape["name"] == "rect")


def _is_closed(polyline: JsonObject) -> bool:
    """Return whether a polyline ends near its start, as when it was used to outline an object."""
    points = list(zip(polyline["all_points_x"], polyline["all_points_y"], strict=True))
    segment_lengths = list(map(math.dist, points, points[1:]))
    return len(points) > 3 and math.dist(points[0], points[-1]) <= 0.1 * sum(segment_lengths)


def _encode_shape(shape: JsonObject, size: ImageSize) -> Encoding:
    if shape["name"] == "rect":
        vertices = get_box_vertices(
            shape["x"], shape["y"], shape["x"] + shape["width"], shape["y"] + shape["height"]
        )
    elif shape["name"] == "circle":
        vertices = get_ellipse_vertices(shape["cx"], shape["cy"], shape["r"], shape["r"])
    elif shape["name"] == "ellipse":
        vertices = get_ellipse_vertices(shape["cx"], shape["cy"], shape["rx"], shape["ry"])
        vertices = rotate_vertices(vertices, math.degrees(shape.get("theta", 0)))
    else:
        vertices = np.array([shape["all_points_x"], shape["all_points_y"]], float).T
    return encode_polygons([vertices], size)
