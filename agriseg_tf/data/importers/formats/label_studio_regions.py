"""Convert Label Studio's regions, whose coordinates are percentages of the image size, to shapes."""

import base64
import io
from functools import partial
from pathlib import Path

import numpy as np

from agriseg_tf.data.importers.annotations import JsonObject, normalize_class_name, raise_unknown_shape
from agriseg_tf.data.importers.geometry import (
    get_bezier_vertices,
    get_box_vertices,
    get_ellipse_vertices,
    rotate_vertices,
)
from agriseg_tf.data.importers.rasterization import Encoding, ImageSize, Shape, encode_patch, encode_polygons
from agriseg_tf.media.images import open_oriented_image

_GEOMETRY_KEYS = "points", "rle", "imageDataURL", "x", "y", "vertices", "shape"
# A control's type is one of these, optionally followed by "labels". The empty name gives the `Labels` control.
_IMAGE_CONTROLS = frozenset(
    {"", "polygon", "brush", "bitmask", "magicwand", "ellipse", "rectangle", "keypoint", "vector"}
)
# These controls classify a task or a region, or annotate another medium in the same task.
_OTHER_CONTROLS = frozenset(
    {"choices", "textarea", "rating", "taxonomy", "number", "datetime", "pairwise", "ranker"}
    | {"hypertext", "paragraph", "timeseries", "timeline"}
)
_PERCENT_EXTENT = 100, 100
# If only one end of a segment has a control point, the editor puts the other this far along the chord.
_IMPLICIT_CONTROL_FRACTION = 0.3


def parse_regions(path: Path, regions: list[JsonObject]) -> list[Shape]:
    """Convert the results of one annotation to shapes.

    Args:
        path: The export file, for error messages.
        regions: Each result merged with its "value". A region has one result for each control that describes it.

    Returns:
        The shapes, in drawing order. A region without a class is void.

    Raises:
        DataError: If a region has an unknown type.
    """
    merged_regions: dict[str, JsonObject] = {}
    for region in regions:
        geometry = [region[key] for key in _GEOMETRY_KEYS if key in region]
        types = [key for key in region if key.endswith("labels")]
        if "value" in region and "type" in region:
            types.append(region["type"])
        for control_type in types:
            if control_type.removesuffix("labels") not in _IMAGE_CONTROLS | _OTHER_CONTROLS:
                raise_unknown_shape(path, _get_class_name(region), control_type)
        controls = {control_type.removesuffix("labels") for control_type in types}
        if geometry:
            merged_regions.setdefault(str(region.get("id") or geometry), {}).update(region)
        elif controls & _IMAGE_CONTROLS - {""}:
            raise_unknown_shape(path, _get_class_name(region), sorted(region.get("value", region)))
        elif "id" in region and controls == {""} and str(region["id"]) in merged_regions:
            merged_regions[str(region["id"])].update(region)
    return [_parse_region(path, region) for region in merged_regions.values()]


def _get_class_name(region: JsonObject) -> str:
    names = next((value for key, value in region.items() if key.endswith("labels") and value), ["void"])
    return normalize_class_name(names[0])


def _parse_region(path: Path, region: JsonObject) -> Shape:
    class_name = _get_class_name(region)
    if region.keys() & {"points", "rle", "imageDataURL", "radiusX"}:
        return Shape(class_name, partial(_encode_region, region))
    if region.keys() & {"vertices", "shape"}:
        vertices = region["vertices" if "vertices" in region else "shape"]
        return Shape(class_name, partial(_encode_vector, vertices) if region.get("closed") else None)
    if "height" in region and "width" in region:
        return Shape(class_name, partial(_encode_region, region), is_box=True)
    if not {"x", "y"} <= region.keys():
        raise_unknown_shape(path, class_name, sorted(region.get("value", region)))
    return Shape(class_name, None)


def _encode_region(region: JsonObject, size: ImageSize) -> Encoding:
    if "points" in region:
        return encode_polygons([region["points"]], size, extent=_PERCENT_EXTENT)
    if "rle" in region:
        rgba = _decode_brush_rle(bytes(region["rle"]), 4 * size[0] * size[1])
        alpha = np.frombuffer(rgba, np.uint8)[3::4].reshape(size)
        return encode_patch(0, 0, alpha > alpha.max() // 2, size)
    if "imageDataURL" in region:
        content = base64.b64decode(region["imageDataURL"].partition(",")[2])
        with open_oriented_image(io.BytesIO(content)) as bitmask:
            return encode_patch(0, 0, np.asarray(bitmask.convert("RGBA").getchannel("A")) > 127, size)
    x, y, scale = region["x"], region["y"], np.divide(size[::-1], 100)
    if "radiusX" in region:
        vertices = get_ellipse_vertices(x, y, region["radiusX"], region["radiusY"])
    else:
        vertices = get_box_vertices(x, y, x + region["width"], y + region["height"])
    return encode_polygons(
        [rotate_vertices(vertices * scale, region.get("rotation", 0), scale * (x, y))], size
    )


def _encode_vector(vertices: list[JsonObject], size: ImageSize) -> Encoding:
    """Encode a closed path of straight and Bézier segments."""

    def get_position(point: JsonObject) -> np.ndarray:
        return np.array([point["x"], point["y"]], float)

    vertices, points = _order_vertices(vertices), list[np.ndarray]()
    for first, second in zip(vertices, vertices[1:] + vertices[:1], strict=True):
        start, end = get_position(first), get_position(second)
        outgoing = first.get("isBezier") and first.get("controlPoint2")
        incoming = second.get("isBezier") and second.get("controlPoint1")
        if outgoing or incoming:
            offset = _IMPLICIT_CONTROL_FRACTION * (end - start)
            start_control = get_position(outgoing) if outgoing else start + offset
            end_control = get_position(incoming) if incoming else end - offset
            points.extend(get_bezier_vertices([start, start_control, end_control, end]))
        else:
            points.append(start)
    return encode_polygons([points], size, extent=_PERCENT_EXTENT)


def _order_vertices(vertices: list[JsonObject]) -> list[JsonObject]:
    """Order a path by its "prevPointId" links, because a vertex that was inserted later may be listed last."""
    successors = {vertex["prevPointId"]: vertex for vertex in vertices if vertex.get("prevPointId")}
    if not successors:
        return vertices
    ordered = [next((vertex for vertex in vertices if not vertex.get("prevPointId")), vertices[0])]
    while len(ordered) < len(vertices):
        # A branched or broken path raises `KeyError`, which marks its geometry as invalid.
        ordered.append(successors.pop(ordered[-1]["id"]))
    return ordered


def _decode_brush_rle(content: bytes, byte_count: int) -> bytearray:
    """Decode a brush's RGBA bytes. Each run has a repeat flag, and a length in one of four bit widths."""
    bits = io.StringIO(f"{int.from_bytes(content):0{8 * len(content)}b}")

    def read_bits(bit_count: int) -> int:
        return int(bits.read(bit_count), 2)

    if (read_bits(32), read_bits(5) + 1) != (byte_count, 8):
        raise ValueError(f"The brush does not contain {byte_count} bytes.")
    length_widths, values = [read_bits(4) + 1 for _ in range(4)], bytearray()
    while len(values) < byte_count:
        is_repeat, length = read_bits(1), read_bits(length_widths[read_bits(2)]) + 1
        values += read_bits(8).to_bytes() * length if is_repeat else read_bits(8 * length).to_bytes(length)
    return values
