"""Labeling an image of any size in overlapping tiles, in bounded memory.

The image is scaled to the network's resolution, where neighboring tiles overlap. Their energy terms are
cross-faded in the overlap, so the energy is continuous. The solver then runs on one block for each tile, with a
margin of context that is discarded. Blocks are shifted up and left by that margin, so a block depends only on its
own tile and on the three before it.

Rows of tiles are processed from the top, and only the previous row's terms are kept. A wide image is divided into
vertical stripes, each of which recomputes one column of tiles.
"""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Protocol

import cv2
import numpy as np

from agriseg_tf.classes import VOID
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.media.raster.nodata import fill_invalid_pixels

type Region = tuple[slice, slice]
type Terms = dict[str, np.ndarray]
#: Returns a region's pixels (h, w, C), and a bool array (h, w) of those that hold data.
type RegionReader = Callable[[Region], tuple[np.ndarray, np.ndarray]]

_OVERLAP_FRACTION, _MAX_OVERLAP_PIXELS = 1 / 14, 64
_CONTEXT_PIXELS = 28
# The limits for one row of a stripe. Up to three rows of pixels are in memory, and one of terms.
_MAX_ROW_PIXEL_BYTES = 80 << 20
_MAX_ROW_TERM_BYTES = 256 << 20


class TileNetwork(Protocol):
    """A network and solver for tiles of one size.

    Attributes:
        tile_size: The (height, width) of a tile, in multiples of `cell_size`.
        cell_size: Tiles start at multiples of this many pixels, which span a whole number of nodes.
        term_bytes: The approximate size of a tile's terms.
    """

    tile_size: tuple[int, int]
    cell_size: int
    term_bytes: int

    def compute_terms(self, tile: np.ndarray) -> Terms:
        """Return the energy terms of a tile (H, W, C), each of shape (h, w, ...) on one grid of nodes."""

    def solve_labels(self, terms: Terms, size: tuple[int, int]) -> np.ndarray:
        """Minimize `terms` on a grid of any size, and return uint8 labels of `size` pixels."""


@dataclass(frozen=True)
class TileAxis:
    """The tiles along one axis. Positions are in scaled pixels, unless they are called source positions."""

    source_length: int
    scale: float
    tile_length: int
    cell_size: int

    @property
    def length(self) -> int:
        return max(1, round(self.source_length * self.scale))

    @property
    def overlap(self) -> int:
        pixel_count = min(self.tile_length * _OVERLAP_FRACTION, _MAX_OVERLAP_PIXELS)
        return max(1, round(pixel_count / self.cell_size)) * self.cell_size

    @property
    def step(self) -> int:
        return self.tile_length - self.overlap

    @property
    def tile_count(self) -> int:
        return max(1, math.ceil((self.length - self.overlap) / self.step))

    @property
    def margin(self) -> int:
        """The solver's context on each side of a block. It never reaches the tile before the previous one."""
        cell_count = min(
            math.ceil(_CONTEXT_PIXELS / self.cell_size), (self.step - self.overlap) // (2 * self.cell_size)
        )
        return cell_count * self.cell_size

    def get_balanced_tile_length(self) -> int:
        """Return the shortest tile length that needs no more tiles, which minimizes the padding of the last."""
        step = math.ceil((self.length - self.overlap) / self.tile_count / self.cell_size) * self.cell_size
        return step + self.overlap

    def get_tile_span(self, index: int) -> slice:
        return slice(index * self.step, index * self.step + self.tile_length)

    def get_block_span(self, index: int) -> slice:
        stop = self.length if index == self.tile_count - 1 else (index + 1) * self.step - self.margin
        return slice(max(0, index * self.step - self.margin), stop)

    def get_context_span(self, index: int) -> slice:
        """Return the block's span with its margins, in whole cells."""
        stop = self.length if index == self.tile_count - 1 else (index + 1) * self.step
        return slice(
            max(0, index * self.step - 2 * self.margin), math.ceil(stop / self.cell_size) * self.cell_size
        )

    def to_source(self, span: slice) -> slice:
        """Return the source pixels of `span`, clipped to the image. Adjacent spans stay adjacent."""
        ratio = self.source_length / self.length
        return slice(*(round(min(position, self.length) * ratio) for position in (span.start, span.stop)))

    def get_source_extent(self, indices: range) -> slice:
        """Return the source pixels that the tiles and blocks `indices` cover."""
        return self.to_source(
            slice(self.get_block_span(indices[0]).start, self.get_tile_span(indices[-1]).stop)
        )


class TiledLabeler:
    """Labels one image.

    Args:
        network: The network and solver.
        size: The image's (height, width).
        scale: The network's pixels per image pixel, along each axis.
        pixel_bytes: The size of one pixel of the image, with all its bands.
    """

    def __init__(
        self, network: TileNetwork, size: tuple[int, int], scale: float = 1.0, pixel_bytes: int = 3
    ) -> None:
        self._network = network
        self._rows, self._columns = (
            TileAxis(size[axis], scale, network.tile_size[axis], network.cell_size) for axis in (0, 1)
        )
        self._axes = self._rows, self._columns
        tile_bytes = math.prod(network.tile_size) / scale**2 * (pixel_bytes + 1)
        max_count = max(
            2, int(min(_MAX_ROW_PIXEL_BYTES / tile_bytes, _MAX_ROW_TERM_BYTES / network.term_bytes))
        )
        column_count = self._columns.tile_count
        self._stripe_tile_count = math.ceil(column_count / math.ceil(column_count / max_count))

    def label_regions(self, read_region: RegionReader) -> Generator[tuple[Region, np.ndarray]]:
        """Yield disjoint regions that cover the image, each with uint8 labels that are 255 where it has no data.

        `read_region` runs in another thread. The network skips tiles without data.
        """
        all_columns, count = range(self._columns.tile_count), self._stripe_tile_count
        stripes = [all_columns[start : start + count] for start in all_columns[::count]]

        def read_row(item: tuple[range, int]) -> tuple[range, int, Region, np.ndarray, np.ndarray]:
            stripe, row = item
            extent = (
                self._rows.get_source_extent(range(row, row + 1)),
                self._columns.get_source_extent(_include_previous(stripe)),
            )
            return stripe, row, extent, *read_region(extent)

        terms: dict[tuple[int, int], Terms] = {}
        items = product(stripes, range(self._rows.tile_count))
        for stripe, row, extent, pixels, is_valid in map_in_threads(read_row, items, 1, items_per_worker=1):
            if row == 0:
                terms.clear()
            yield self._label_row(stripe, row, extent, pixels, is_valid, terms)

    def label_array(self, image: np.ndarray) -> np.ndarray:
        """Return the uint8 labels (H, W) of an image (H, W, C) in memory."""
        labels = np.empty(image.shape[:2], np.uint8)
        for region, region_labels in self.label_regions(
            lambda region: (image[region], np.ones(labels[region].shape, bool))
        ):
            labels[region] = region_labels
        return labels

    def _label_row(
        self,
        stripe: range,
        row: int,
        extent: Region,
        pixels: np.ndarray,
        is_valid: np.ndarray,
        terms: dict[tuple[int, int], Terms],
    ) -> tuple[Region, np.ndarray]:
        """Label one row of a stripe from the `pixels` of `extent`, and replace the previous row in `terms`."""
        columns = self._columns
        stripe_span = slice(columns.get_block_span(stripe[0]).start, columns.get_block_span(stripe[-1]).stop)
        region = self._to_source((self._rows.get_block_span(row), stripe_span))
        labels = np.full(_get_size(region), VOID, np.uint8)

        def compute_tile_terms(column: int) -> tuple[int, Terms]:
            tile = self._rows.get_tile_span(row), columns.get_tile_span(column)
            tile_part = _make_relative(self._to_source(tile), extent)
            if not is_valid[tile_part].any():
                return column, {}
            image = self._prepare_tile(pixels[tile_part], is_valid[tile_part], tile)
            return column, self._fade_terms(self._network.compute_terms(image), (row, column))

        # The solver uses one core, so the network runs on the next tile at the same time.
        for column, tile_terms in map_in_threads(
            compute_tile_terms, _include_previous(stripe), 1, items_per_worker=1
        ):
            terms[row, column] = tile_terms
            if column in stripe:
                block = self._to_source((self._rows.get_block_span(row), columns.get_block_span(column)))
                if (is_block_valid := is_valid[_make_relative(block, extent)]).any():
                    block_labels = self._solve_block(row, column, terms, block)
                    np.copyto(labels[_make_relative(block, region)], block_labels, where=is_block_valid)
            terms.pop((row - 1, column - 1), None)
        terms.pop((row - 1, stripe[-1]), None)
        return region, labels

    def _to_source(self, region: Region) -> Region:
        return self._rows.to_source(region[0]), self._columns.to_source(region[1])

    def _prepare_tile(self, pixels: np.ndarray, is_valid: np.ndarray, tile: Region) -> np.ndarray:
        """Fill, scale and pad the source pixels of `tile`."""
        pixels = fill_invalid_pixels(pixels, is_valid)
        height, width = (
            min(span.stop, axis.length) - span.start for span, axis in zip(tile, self._axes, strict=True)
        )
        if pixels.shape[:2] != (height, width):
            interpolation = cv2.INTER_AREA if self._rows.scale < 1 else cv2.INTER_LINEAR
            planes = [
                cv2.resize(plane, (width, height), interpolation=interpolation) for plane in cv2.split(pixels)
            ]
            pixels = cv2.merge(planes).reshape(height, width, -1)
        padding = (0, self._rows.tile_length - height), (0, self._columns.tile_length - width), (0, 0)
        return np.pad(pixels, padding, "symmetric") if np.any(padding) else pixels

    def _fade_terms(self, terms: Terms, indices: tuple[int, int]) -> Terms:
        """Weight a tile's terms in place, so that the weights of all tiles sum to 1 at each node."""
        for values, (dimension, axis) in product(terms.values(), enumerate(self._axes)):
            lines = np.moveaxis(values, dimension, 0)
            count = axis.overlap * len(lines) // axis.tile_length
            # A raised cosine gives almost no weight to the outermost nodes, which have the least context.
            ramp = np.sin((np.arange(count, dtype=np.float32) + 0.5) * (np.pi / 2 / count)) ** 2
            ramp = ramp.reshape(-1, *[1] * (values.ndim - 1))
            if indices[dimension] > 0:
                lines[:count] *= ramp
            if indices[dimension] < axis.tile_count - 1:
                lines[-count:] *= 1 - ramp
        return terms

    def _solve_block(
        self, row: int, column: int, terms: Mapping[tuple[int, int], Terms], block: Region
    ) -> np.ndarray:
        """Sum the faded terms around a block, solve them, and return the labels of its source pixels `block`."""
        context = self._rows.get_context_span(row), self._columns.get_context_span(column)
        blended: Terms = {}
        for indices in product((row - 1, row), (column - 1, column)):
            for name, values in terms.get(indices, {}).items():
                tile = self._rows.get_tile_span(indices[0]), self._columns.get_tile_span(indices[1])
                tile_nodes, context_nodes = (
                    self._to_nodes(region, len(values)) for region in (tile, context)
                )
                common_nodes = _intersect_regions(tile_nodes, context_nodes)
                if name not in blended:
                    blended[name] = np.zeros((*_get_size(context_nodes), *values.shape[2:]), np.float32)
                blended[name][_make_relative(common_nodes, context_nodes)] += values[
                    _make_relative(common_nodes, tile_nodes)
                ]
        labels = self._network.solve_labels(blended, _get_size(context))
        if all(axis.length == axis.source_length for axis in self._axes):
            return labels[_make_relative(block, context)]
        for dimension, (axis, span, context_span) in enumerate(zip(self._axes, block, context, strict=True)):
            centers = (np.arange(span.start, span.stop) + 0.5) * (axis.length / axis.source_length)
            labels = labels.take(centers.astype(int) - context_span.start, dimension, mode="clip")
        return labels

    def _to_nodes(self, region: Region, nodes_per_tile: int) -> Region:
        rows, columns = (
            slice(
                *(position * nodes_per_tile // self._rows.tile_length for position in (span.start, span.stop))
            )
            for span in region
        )
        return rows, columns


def _include_previous(indices: range) -> range:
    return range(max(0, indices.start - 1), indices.stop)


def _get_size(region: Region) -> tuple[int, int]:
    return region[0].stop - region[0].start, region[1].stop - region[1].start


def _intersect_regions(first: Region, second: Region) -> Region:
    rows, columns = (
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )
    return rows, columns


def _make_relative(region: Region, origin: Region) -> Region:
    rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, origin, strict=True))
    return rows, columns
