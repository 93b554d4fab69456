"""CVAT's XML formats, for images and for video."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from agriseg_tf.classes.colors import parse_color
from agriseg_tf.data.importers.annotations import (
    AnnotatedImage,
    ParsedDataset,
    SourceClass,
    normalize_class_name,
    pair_with_images,
    raise_unknown_shape,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import MAX_ANNOTATION_BYTES, FileIndex
from agriseg_tf.data.importers.geometry import (
    get_box_vertices,
    get_convex_hull,
    get_ellipse_vertices,
    rotate_vertices,
)
from agriseg_tf.data.importers.path_heuristics import parse_split_name
from agriseg_tf.data.importers.rasterization import Encoding, ImageSize, Shape, encode_patch, encode_polygons
from agriseg_tf.io.text_files import read_bytes
from agriseg_tf.media.images import MAX_PIXELS

_REGION_TYPES = "polygon", "mask", "ellipse"
_BOX_TYPES = "box", "cuboid"
_TYPES_WITHOUT_AREA = "polyline", "points", "skeleton"


def detect_format(index: FileIndex) -> bool:
    """Return whether any XML file starts with CVAT's root element."""
    return any(map(_is_cvat_file, index.list_annotation_files(".xml")))


def parse_dataset(index: FileIndex) -> ParsedDataset:
    """Parse the images and tracks of every CVAT file."""
    dataset = ParsedDataset([])
    for path in filter(_is_cvat_file, index.list_annotation_files(".xml")):
        with translate_parse_errors(path, "a CVAT export"):
            root = ElementTree.fromstring(read_bytes(path, MAX_ANNOTATION_BYTES))
            for label in root.iterfind("meta//labels/label"):
                if label.findtext("type", "any") in ("any", *_REGION_TYPES):
                    name, color = normalize_class_name(label.findtext("name")), label.findtext("color")
                    dataset.classes.append(SourceClass(name, None, parse_color(color) if color else None))
            video_frames = list(_convert_tracks_to_frames(root))
            dataset.omits_empty_annotations |= bool(video_frames)
            # The export of a task or job records its subset once, not for each image.
            subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset")
            dataset.items += [
                _parse_frame(path, frame, subset) for frame in (*root.iterfind("image"), *video_frames)
            ]
    dataset.items = pair_with_images(index, dataset.items)
    return dataset


def _is_cvat_file(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<annotations>" in file.read(1024)


def _convert_tracks_to_frames(root: Element) -> Iterator[Element]:
    """Regroup the video format's tracks as the image format's `<image>` elements."""
    shapes_by_frame = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            if shape.get("outside") != "1":
                shape.set("label", track.attrib["label"])
                shapes_by_frame[track.get("subset", ""), int(shape.attrib["frame"])].append(shape)
    for (subset, frame_number), shapes in sorted(shapes_by_frame.items()):
        frame = Element("image", name=f"frame_{frame_number:06}", subset=subset)
        frame.extend(shapes)
        yield frame


def _parse_frame(path: Path, frame: Element, task_subset: str | None) -> AnnotatedImage:
    name, subset = frame.attrib["name"], frame.get("subset", "")
    elements = [element for element in frame if element.tag != "tag"]
    elements.sort(key=lambda element: int(element.get("z_order", 0)))
    return AnnotatedImage(
        path,
        [f"images/{subset}/{name}" if subset else f"images/{name}"],
        split=parse_split_name(subset or task_subset),
        shapes=[_parse_shape(path, element) for element in elements],
        sizes=[(int(frame.attrib["height"]), int(frame.attrib["width"]))] if "height" in frame.attrib else [],
        has_z_order=True,
    )


def _parse_shape(path: Path, element: Element) -> Shape:
    class_name = normalize_class_name(element.attrib["label"])
    if element.tag in _TYPES_WITHOUT_AREA:
        return Shape(class_name, None)
    if element.tag not in (*_REGION_TYPES, *_BOX_TYPES):
        raise_unknown_shape(path, class_name, element.tag)
    return Shape(class_name, partial(_encode_shape, element), element.tag in _BOX_TYPES)


def _encode_shape(element: Element, size: ImageSize) -> Encoding:
    def get_numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    if element.tag == "polygon":
        return encode_polygons([re.findall("[^,;]+", element.attrib["points"])], size)
    if element.tag == "mask":
        top, left, height, width = map(int, get_numbers("top", "left", "height", "width"))
        lengths = [int(length) for length in element.attrib["rle"].split(",")]
        # Early CVAT releases wrote a height and width that were each one too small.
        if sum(lengths) == (height + 1) * (width + 1):
            height, width = height + 1, width + 1
        if sum(lengths) != height * width or min(height, width) < 0 or height * width > MAX_PIXELS:
            raise ValueError(f"The run lengths do not sum to {height}x{width} pixels.")
        pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)
        return encode_patch(top, left, pixels, size)
    if element.tag == "cuboid":
        names = [
            f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"
        ]
        return encode_polygons([get_convex_hull(get_numbers(*names))], size)
    if element.tag == "box":
        vertices = get_box_vertices(*get_numbers("xtl", "ytl", "xbr", "ybr"))
    else:
        vertices = get_ellipse_vertices(*get_numbers("cx", "cy", "rx", "ry"))
    return encode_polygons([rotate_vertices(vertices, float(element.get("rotation", 0)))], size)
