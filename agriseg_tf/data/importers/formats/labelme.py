"""LabelMe: one JSON file for each image."""

import base64
import io
import json
import math
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
from PIL import Image, ImageDraw

from agriseg_tf.data.importers.annotations import (
    AnnotatedImage,
    JsonObject,
    ParsedDataset,
    normalize_class_name,
    pair_with_images,
    raise_unknown_shape,
    skip_invalid_json,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.geometry import get_convex_hull
from agriseg_tf.data.importers.label_maps import read_label_map
from agriseg_tf.data.importers.rasterization import (
    NO_RUNS,
    ImageSize,
    Runs,
    Shape,
    encode_patch,
    get_bounding_box,
)
from agriseg_tf.media.images import read_image

# LabelMe's exporter draws lines with this width, and points with this diameter.
_STROKE_WIDTH = 10
_REGION_TYPES = "polygon", "circle", "mask", "line", "linestrip", "point"
_BOX_TYPES = "rectangle", "rotation", "oriented_rectangle", "cuboid"


def detect_format(index: FileIndex) -> bool:
    """Return whether any JSON file has LabelMe's keys."""
    return bool(index.find_documents("shapes", "imagePath"))


def parse_dataset(index: FileIndex) -> ParsedDataset:
    """Parse every LabelMe file, and `labels.txt` if there is one."""
    items, raster_files = [], set(index.raster_files)
    image_by_annotation = {path.with_suffix(".json"): path for path in index.raster_files}
    for path, document in index.find_documents("shapes", "imagePath").items():
        with translate_parse_errors(path, "a LabelMe export"):
            item = AnnotatedImage(path, has_z_order=True)
            item.shapes = [_parse_shape(path, shape) for shape in document["shapes"]]
            if document.get("imageHeight") and document.get("imageWidth"):
                item.sizes = [(int(document["imageHeight"]), int(document["imageWidth"]))]
            # An image and its JSON file are often renamed together, which leaves "imagePath" stale.
            name = document["imagePath"] or ""
            reference = PureWindowsPath(name)
            if (sibling := path.with_name(path.stem + reference.suffix)) in raster_files:
                item.image_path = sibling
            elif document.get("imageData"):
                # The embedded image is the one that was annotated, so it takes precedence over other files.
                item.image_path, item.read_embedded_image = path, partial(_read_embedded_image, path)
                index.mark_used(image_by_annotation.get(path, path))
            else:
                item.image_names = [name] if reference.stem == path.stem else [path.stem, name]
        items.append(item)
    skip_invalid_json(index)
    label_maps = index.find_by_name("labels.txt")[:1]
    index.mark_used(*label_maps)
    classes = read_label_map(*label_maps) if label_maps else []
    return ParsedDataset(pair_with_images(index, items), classes, background_name="_background_")


def _read_embedded_image(path: Path) -> bytes:
    with translate_parse_errors(path, "a LabelMe export"):
        return base64.b64decode(json.loads(path.read_bytes())["imageData"])


def _parse_shape(path: Path, shape: JsonObject) -> Shape:
    class_name, shape_type = normalize_class_name(shape["label"]), shape.get("shape_type") or "polygon"
    if shape_type == "points":
        return Shape(class_name, None)
    if shape_type not in (*_REGION_TYPES, *_BOX_TYPES):
        raise_unknown_shape(path, class_name, shape_type)
    return Shape(class_name, partial(_encode_shape, shape, shape_type), shape_type in _BOX_TYPES)


def _encode_shape(shape: JsonObject, shape_type: str, size: ImageSize) -> Runs:
    points = np.array(shape["points"], float).reshape(-1, 2)
    if shape_type == "mask":
        pixels = read_image(io.BytesIO(base64.b64decode(shape["mask"])))[..., 0] > 0
        return encode_patch(int(points[0, 1]), int(points[0, 0]), pixels, size)
    if shape_type == "circle":
        points = points[0] + np.array([[-1], [1]]) * math.dist(*points)
    elif shape_type == "cuboid":
        points = get_convex_hull(points)
    if not (box := get_bounding_box(points, size, _STROKE_WIDTH)):
        return NO_RUNS
    top, left, height, width = box
    points -= (left, top)
    patch = Image.new("1", (width, height))
    draw = ImageDraw.Draw(patch)
    if shape_type == "circle":
        draw.ellipse(points.ravel().tolist(), fill=1, outline=1)
    elif shape_type == "rectangle":
        draw.rectangle([*points.min(axis=0), *points.max(axis=0)], fill=1, outline=1)
    elif shape_type in ("line", "linestrip"):
        draw.line(points.ravel().tolist(), fill=1, width=_STROKE_WIDTH)
    elif shape_type == "point":
        draw.circle(points[0].tolist(), _STROKE_WIDTH / 2, fill=1, outline=1)
    elif len(points) >= 3:
        draw.polygon(points.ravel().tolist(), fill=1, outline=1)
    return encode_patch(top, left, np.asarray(patch), size)
