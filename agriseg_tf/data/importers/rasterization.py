"""Rasterize polygons, masks and boxes into one label image.

A shape is encoded as `Runs`: the alternating start and end offsets of the pixels that it covers, in column-major
order as in COCO's RLE. Time and memory are then proportional to the length of outlines, not to the enclosed area.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from agriseg_tf.data.importers.polygon_fill import fill_polygons

type ImageSize = tuple[int, int]
type Runs = np.ndarray
#: `Runs`, or the vertices of polygons to unite. All polygons of an image are filled together, which is faster.
type Encoding = Runs | list[np.ndarray]

NO_RUNS = np.zeros(0, np.int32)

# A shape with this fraction of its pixels under a later, larger shape is nested in it, and stays visible.
_NESTED_FRACTION = 0.9
# Filling a polygon takes about 100 bytes of memory for each pixel of its outline.
_MAX_OUTLINE_PIXELS = 5_000_000
# A coordinate beyond this multiple of the image's longer dimension is invalid.
_MAX_COORDINATE_FACTOR = 20
# The number of (shape, interval) pairs that one vectorized step paints, which bounds its memory.
_MAX_BATCH_INTERVALS = 1 << 15
# Each number is up to six continuation characters and one final character.
_COMPRESSED_COUNTS = re.compile(b"(?:[P-o]{0,6}[0-O])++")


class Shape(NamedTuple):
    """One annotated region.

    Attributes:
        encode: Returns the covered pixels for an image size, and raises for invalid geometry. It is None for a
            shape type without area, such as a keypoint.
        is_box: Whether the shape only bounds its object.
    """

    class_name: str
    encode: Callable[[ImageSize], Encoding] | None
    is_box: bool = False


class ShapeRaster(NamedTuple):
    """The result of `rasterize_shapes`.

    Attributes:
        codes: For each pixel, 1 plus an index into `shapes`, or 0 if no shape covers it.
        empty_shapes: Shapes that cover no pixel.
        invalid_shapes: Shapes whose geometry cannot be decoded.
    """

    codes: np.ndarray
    shapes: list[Shape]
    empty_shapes: list[Shape]
    invalid_shapes: list[Shape]


def rasterize_shapes(shapes: Sequence[Shape], size: ImageSize, *, has_z_order: bool) -> ShapeRaster:
    """Composite `shapes` so that no shape hides one that is nested in it.

    A box covers larger shapes but no smaller one, because its object is only somewhere inside it.

    Args:
        shapes: The shapes of one image.
        size: The image's (height, width).
        has_z_order: If True, later shapes are above earlier ones. Otherwise smaller ones are above larger ones.

    Returns:
        The label image, and the shapes that it omits.
    """
    valid_shapes, invalid_shapes, encodings = [], [], []
    for shape in shapes:
        try:
            encodings.append(shape.encode(size) if shape.encode else NO_RUNS)
            valid_shapes.append(shape)
        except ValueError, TypeError, LookupError, AttributeError, OverflowError:
            invalid_shapes.append(shape)
    all_runs = _convert_to_runs(encodings, size)
    areas = _compute_areas(all_runs)
    empty_shapes = [shape for shape, area in zip(valid_shapes, areas, strict=True) if not area]
    order = [position for position, area in enumerate(areas) if area]
    order.sort(key=lambda position: (valid_shapes[position].is_box, 0 if has_z_order else -areas[position]))
    ordered_shapes = [valid_shapes[position] for position in order]
    column_major_codes = _composite_runs(
        [all_runs[position] for position in order],
        [areas[position] for position in order],
        [shape.is_box for shape in ordered_shapes],
        math.prod(size),
    )
    codes = cv2.transpose(column_major_codes.reshape(size[::-1]))
    return ShapeRaster(codes, ordered_shapes, empty_shapes, invalid_shapes)


def _convert_to_runs(encodings: Sequence[Encoding], size: ImageSize) -> list[Runs]:
    polygons = [vertices for encoding in encodings if isinstance(encoding, list) for vertices in encoding]
    filled = iter(fill_polygons(polygons, size))
    return [
        _unite_runs([next(filled) for _ in encoding])
        if isinstance(encoding, list)
        else encoding.astype(np.int32)
        for encoding in encodings
    ]


def _unite_runs(parts: Sequence[Runs]) -> Runs:
    if len(parts) == 1:
        return parts[0]
    offsets = np.concatenate(parts)
    starts, ends = np.sort(offsets[::2]), np.sort(offsets[1::2])
    # With both sorted, a gap follows an end only if the next start is beyond it.
    is_boundary = np.ones(len(offsets), bool)
    is_boundary[1:-1] = (starts[1:] > ends[:-1]).repeat(2)
    return np.stack([starts, ends], axis=1).ravel()[is_boundary]


def _compute_areas(all_runs: Sequence[Runs]) -> list[int]:
    offsets = np.concatenate([NO_RUNS, *all_runs])
    cumulative_areas = np.concatenate([[0], (offsets[1::2] - offsets[::2]).cumsum()])
    return np.diff(cumulative_areas[np.cumsum([0, *(len(runs) // 2 for runs in all_runs)])]).tolist()


def _composite_runs(
    all_runs: Sequence[Runs], areas: Sequence[int], is_box: Sequence[bool], pixel_count: int
) -> np.ndarray:
    """Return the 1-based index of the visible shape at each pixel. The shapes are ordered from the bottom."""
    # No run starts or ends inside an interval between two boundaries, so each interval has one visible shape.
    offsets = np.concatenate([np.array([0, pixel_count], np.int32), *all_runs])
    boundaries = np.sort(offsets)
    lengths = np.diff(boundaries)
    codes: np.ndarray = np.zeros(len(lengths), np.uint8 if len(areas) < 256 else np.int32)
    interval_bounds = boundaries.searchsorted(offsets[2:]).astype(np.int32)
    run_ends, interval_counts = interval_bounds[1::2], interval_bounds[1::2] - interval_bounds[::2]
    run_counts = [len(runs) // 2 for runs in all_runs]
    first_runs = np.cumsum([0, *run_counts])

    def list_intervals(first_run: int, end_run: int) -> np.ndarray:
        counts = interval_counts[first_run:end_run]
        intervals = (run_ends[first_run:end_run] - counts.cumsum()).repeat(counts)
        return intervals + np.arange(len(intervals))

    # A shape that is no larger than every earlier one cannot enclose any, so these are painted together.
    simple_count = next(
        (n for n in range(len(areas)) if is_box[n] or (n and areas[n] > areas[n - 1])), len(areas)
    )
    run_codes = np.arange(1, simple_count + 1, dtype=codes.dtype).repeat(run_counts[:simple_count])
    cumulative_counts = interval_counts[: len(run_codes)].cumsum()
    first_run = 0
    while first_run < len(run_codes):
        limit = cumulative_counts[first_run] + _MAX_BATCH_INTERVALS
        end_run = int(cumulative_counts.searchsorted(limit, "right"))
        batch_codes = run_codes[first_run:end_run].repeat(interval_counts[first_run:end_run])
        np.maximum.at(codes, list_intervals(first_run, end_run), batch_codes)
        first_run = end_run
    if simple_count == len(areas):
        return codes.repeat(lengths)

    area_by_code = np.array([math.inf, *areas])
    visible_areas = np.bincount(codes, lengths, len(area_by_code))
    for position in range(simple_count, len(areas)):
        intervals, area = list_intervals(first_runs[position], first_runs[position + 1]), areas[position]
        codes_below = codes[intervals]
        if codes_below.any():
            covered_areas = np.bincount(codes_below, lengths[intervals], len(area_by_code))
            if is_box[position]:
                stays_visible = area_by_code <= area
            else:
                stays_visible = (area_by_code < area) & (covered_areas >= _NESTED_FRACTION * visible_areas)
            covered_areas[stays_visible] = 0
            visible_areas -= covered_areas
            intervals, area = intervals[~stays_visible[codes_below]], covered_areas.sum()
        codes[intervals], visible_areas[position + 1] = position + 1, area
    return codes.repeat(lengths)


def encode_polygons(
    rings: Sequence[Any], size: ImageSize, *, extent: tuple[float, float] | None = None
) -> Encoding:
    """Encode the union of polygons, filled as COCO fills them.

    Args:
        rings: The vertices of each polygon as x, y, x, y, ... or as (x, y) pairs.
        size: The image's (height, width).
        extent: The image's (height, width) in the units of `rings`, if those are not pixels.

    Returns:
        The covered pixels. A ring with fewer than three vertices covers none.

    Raises:
        ValueError: If a coordinate is not finite or far outside the image, or the outline is too long.
    """
    polygons = []
    for ring in rings:
        vertices = np.asarray(ring, float).reshape(-1, 2)
        if len(vertices) >= 3:
            polygons.append(vertices * (size[1] / extent[1], size[0] / extent[0]) if extent else vertices)
            if not np.abs(polygons[-1]).max() < _MAX_COORDINATE_FACTOR * max(size):
                raise ValueError("A vertex is far outside the image.")
    if not polygons:
        return NO_RUNS
    # Measuring an outline takes longer than filling a small polygon, so use an upper bound first.
    max_length = sum(map(len, polygons)) * 4 * _MAX_COORDINATE_FACTOR * max(size)
    if max_length > _MAX_OUTLINE_PIXELS and (
        sum(np.abs(vertices[1:] - vertices[:-1]).sum() for vertices in polygons) > _MAX_OUTLINE_PIXELS
    ):
        raise ValueError(f"The outline is longer than {_MAX_OUTLINE_PIXELS:,} pixels.")
    return polygons


def decode_coco_rle(counts: bytes | Sequence[int], size: ImageSize) -> Runs:
    """Decode and validate a COCO RLE.

    Args:
        counts: The alternating lengths of uncovered and covered runs, as a list or a compressed string.
        size: The image's (height, width).

    Returns:
        The covered pixels.

    Raises:
        ValueError: If `counts` is corrupt or does not sum to the pixel count.
    """
    if not isinstance(counts, bytes):
        offsets = np.array(counts, np.int64).cumsum(axis=0)
    elif _COMPRESSED_COUNTS.fullmatch(counts):
        offsets = _decompress_counts(counts).cumsum()
    else:
        raise ValueError("The RLE string is corrupt.")
    pixel_count = math.prod(size)
    is_in_range = offsets.ndim == 1 and offsets.min() >= 0 and offsets.max() == offsets[-1] == pixel_count
    if not is_in_range or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"The run lengths do not sum to {pixel_count} pixels.")
    return offsets[: len(offsets) // 2 * 2]


def _decompress_counts(text: bytes) -> np.ndarray:
    """Decode signed numbers with five bits in each character. From the fourth on, each adds to the one two earlier."""
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    last_digits = np.flatnonzero(digits < 32)
    first_digits = np.concatenate([[0], last_digits[:-1] + 1])
    digits &= 31
    digits[last_digits] -= (digits[last_digits] & 16) << 1
    positions = np.arange(len(digits)) - first_digits.repeat(last_digits - first_digits + 1)
    counts = np.add.reduceat(digits << 5 * positions, first_digits)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def encode_patch(top: int, left: int, pixels: np.ndarray, size: ImageSize) -> Runs:
    """Encode a boolean patch whose first pixel is at (`top`, `left`), clipped to an image of `size`."""
    pixels = pixels[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
    if not pixels.size:
        return NO_RUNS
    columns = cv2.copyMakeBorder(cv2.transpose(pixels.astype(np.uint8)), 0, 0, 1, 1, cv2.BORDER_CONSTANT)
    x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), len(pixels) + 1)
    return (x + max(left, 0)) * size[0] + y + max(top, 0)


def get_bounding_box(
    points: np.ndarray, size: ImageSize, margin: int = 1
) -> tuple[int, int, int, int] | None:
    """Bound (x, y) `points` with a `margin` in pixels, clipped to an image of `size`.

    Returns:
        The (top, left, height, width), or None if there are no points or the box is outside the image.

    Raises:
        ValueError: If a coordinate is not finite or far outside the image.
    """
    if not len(points):
        return None
    # NumPy's reductions are many times slower along the first axis of an (N, 2) array.
    coordinates = np.ascontiguousarray(points.T)
    (left, top), (right, bottom) = coordinates.min(axis=1).tolist(), coordinates.max(axis=1).tolist()
    if not all(abs(edge) < _MAX_COORDINATE_FACTOR * max(size) for edge in (left, top, right, bottom)):
        raise ValueError("A point is far outside the image.")
    left, top = max(math.floor(left) - margin, 0), max(math.floor(top) - margin, 0)
    right, bottom = min(math.ceil(right) + margin, size[1]), min(math.ceil(bottom) + margin, size[0])
    return (top, left, bottom - top, right - left) if right > left and bottom > top else None
