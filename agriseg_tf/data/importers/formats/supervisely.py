"""Supervisely: a project's `meta.json`, and `img/a.jpg` with `ann/a.jpg.json` in each of its datasets."""

import base64
import io
import math
import zlib
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from agriseg_tf.classes.colors import parse_color
from agriseg_tf.data.importers.annotations import (
    AnnotatedImage,
    JsonObject,
    ParsedDataset,
    SourceClass,
    normalize_class_name,
    pair_with_images,
    raise_unknown_shape,
    skip_invalid_json,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.geometry import get_box_vertices, get_convex_hull, rotate_vertices
from agriseg_tf.data.importers.path_heuristics import parse_context
from agriseg_tf.data.importers.rasterization import (
    NO_RUNS,
    ImageSize,
    Runs,
    Shape,
    encode_patch,
    get_bounding_box,
)
from agriseg_tf.media.images import MAX_PIXELS, open_oriented_image

_REGION_TYPES = "polygon", "multipolygon", "bitmap", "alpha_mask"
_BOX_TYPES = "rectangle", "oriented_bbox", "cuboid", "cuboid_2d"
_TYPES_WITHOUT_AREA = "point", "line", "graph"


def detect_format(index: FileIndex) -> bool:
    """Return whether any JSON file has Supervisely's keys."""
    return bool(index.find_documents("objects", "size"))


def parse_dataset(index: FileIndex) -> ParsedDataset:
    """Parse the project's classes and every annotation file."""
    classes, type_by_class, items = [], {}, []
    for path, project in index.find_documents("classes").items():
        with translate_parse_errors(path, "a Supervisely export"):
            for entry in project["classes"] if path.name == "meta.json" else ():
                index.mark_used(path)
                name = normalize_class_name(entry["title"])
                type_by_class[name] = entry.get("shape")
                if type_by_class[name] in (*_REGION_TYPES, "any"):
                    classes.append(
                        SourceClass(name, None, parse_color(entry["color"]) if "color" in entry else None)
                    )
    for path, document in index.find_documents("objects", "size").items():
        with translate_parse_errors(path, "a Supervisely export"):
            tags = tuple(
                f"{tag['name']} {tag.get('value') or ''}" if isinstance(tag, dict) else tag
                for tag in document.get("tags", ())
            )
            items.append(
                AnnotatedImage(
                    path,
                    [path.stem],
                    split=parse_context(tags).split,
                    shapes=[_parse_shape(path, entry, type_by_class) for entry in document["objects"]],
                    sizes=[(int(document["size"]["height"]), int(document["size"]["width"]))],
                    has_z_order=True,
                )
            )
    skip_invalid_json(index)
    return ParsedDataset(pair_with_images(index, items), classes)


def _parse_shape(path: Path, entry: JsonObject, type_by_class: dict[str, str]) -> Shape:
    class_name = normalize_class_name(entry["classTitle"])
    # Early projects record the geometry type only for the class.
    shape_type = entry.get("geometryType") or type_by_class.get(class_name)
    if shape_type in _TYPES_WITHOUT_AREA:
        return Shape(class_name, None)
    if shape_type not in (*_REGION_TYPES, *_BOX_TYPES):
        raise_unknown_shape(path, class_name, shape_type)
    return Shape(class_name, partial(_encode_shape, entry, shape_type), shape_type in _BOX_TYPES)


def _encode_shape(entry: JsonObject, shape_type: str, size: ImageSize) -> Runs:
    if shape_type in ("bitmap", "alpha_mask"):
        left, top = map(int, entry["bitmap"]["origin"])
        return encode_patch(top, left, _decode_bitmap(base64.b64decode(entry["bitmap"]["data"])), size)
    if shape_type in _BOX_TYPES:
        polygons = [[_get_box_outline(entry, shape_type)]]
    else:
        parts = entry.get("parts") or [entry["points"]]
        polygons = [[part["exterior"], *filter(None, part.get("interior", ()))] for part in parts]
    points = np.concatenate([np.reshape(ring, (-1, 2)) for rings in polygons for ring in rings], dtype=float)
    if not (box := get_bounding_box(points, size)):
        return NO_RUNS
    top, left, height, width = box
    pixels: np.ndarray = np.zeros((height, width), np.uint8)
    for rings in polygons:
        # Vertices are pixel indices. An outline belongs to its polygon, or to its hole.
        exterior, *holes = (
            np.rint(np.reshape(ring, (-1, 2)) - (left, top)).astype(np.int32) for ring in rings
        )
        if len(exterior) >= 3:
            pixels |= cv2.fillPoly(cv2.fillPoly(np.zeros_like(pixels), [exterior], (1,)), holes, (0,))
    return encode_patch(top, left, pixels, size)


def _get_box_outline(entry: JsonObject, shape_type: str) -> np.ndarray:
    if shape_type == "cuboid":
        return get_convex_hull(entry["points"])
    if shape_type == "cuboid_2d":
        return get_convex_hull([vertex["loc"] for vertex in entry["vertices"].values()])
    points = entry["points"]
    corners = np.reshape(points["exterior"] if isinstance(points, dict) else points, (-1, 2)).astype(float)
    vertices = get_box_vertices(*corners.min(axis=0), *corners.max(axis=0))
    return (
        rotate_vertices(vertices, math.degrees(entry["angle"])) if shape_type == "oriented_bbox" else vertices
    )


def _decode_bitmap(content: bytes) -> np.ndarray:
    """Decode a PNG file, which most writers compress again with zlib."""
    if not content.startswith(b"\x89PNG"):
        try:
            content = zlib.decompressobj().decompress(content, MAX_PIXELS)
        except zlib.error as error:
            raise ValueError(error) from error
    with open_oriented_image(io.BytesIO(content)) as bitmap:
        channel = (
            bitmap.convert("RGBA").getchannel("A") if bitmap.has_transparency_data else bitmap.convert("L")
        )
        pixels = np.asarray(channel)
    return pixels > pixels.max() // 2
