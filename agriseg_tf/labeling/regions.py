"""Superpixels: the coarse regions that the user clicks, and the finer graph on which labels are proposed."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import sparse

from agriseg_tf import ops

#: The number of clickable regions in a frame, unless the user chooses another size.
DEFAULT_REGION_COUNT = 300
MAX_REGION_COUNT = 20_000

_GRAPH_NODE_COUNT = 2000
# Larger frames are downscaled to this area, so that no step takes longer than at 1080p.
_MAX_AREA = 1080 * 1920


def resize_rgb_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `image` to `size` (height, width), with area averaging when it shrinks."""
    is_downscale = size[0] < image.shape[0]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR)


def resize_label_map(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize `values` to `size` (height, width) by nearest neighbor. At that size already, it is not copied."""
    if values.shape == size:
        return values
    return cv2.resize(values, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def limit_image_area(image: np.ndarray) -> np.ndarray:
    """Return `image`, downscaled to the area of 1080p if it is larger."""
    height, width = image.shape[:2]
    scale = (_MAX_AREA / (height * width)) ** 0.5
    if scale >= 1:
        return image
    return resize_rgb_image(image, (max(1, int(height * scale)), max(1, int(width * scale))))


def compute_superpixels(image: np.ndarray, count: int) -> np.ndarray:
    """Divide `image` into about `count` superpixels, and return each pixel's index as (H, W) uint16."""
    regions = ops.superpixels(limit_image_area(image)[None], count).numpy()[0]
    return resize_label_map(regions.astype(np.uint16), image.shape[:2])


@dataclass(frozen=True)
class RegionGraph:
    """The adjacency graph of a frame's superpixels.

    Attributes:
        nodes: The node index of each pixel, (H, W).
        node_count: N.
        stride: Statistics sample every `stride`-th pixel of every `stride`-th row.
        edges: The (E, 2) pairs of adjacent nodes.
        border_lengths: The (E,) lengths of their borders, in units of the mean node width.
    """

    nodes: np.ndarray
    node_count: int
    stride: int
    edges: np.ndarray
    border_lengths: np.ndarray

    @classmethod
    def from_image(cls, image: np.ndarray) -> RegionGraph:
        """Build the graph of an RGB `image`."""
        nodes = compute_superpixels(image, _GRAPH_NODE_COUNT)
        node_count = int(nodes.max()) + 1
        stride = max(1, int(min((nodes.size / node_count) ** 0.5 / 8, min(nodes.shape) / 50)))
        sampled = nodes[::stride, ::stride].astype(np.int32)
        pair_codes = []
        for first, second in ((sampled[:-1], sampled[1:]), (sampled[:, :-1], sampled[:, 1:])):
            is_border = first != second
            first, second = first[is_border], second[is_border]
            pair_codes.append(np.minimum(first, second) * node_count + np.maximum(first, second))
        codes, pixel_lengths = np.unique(np.concatenate(pair_codes), return_counts=True)
        border_lengths = (pixel_lengths / (sampled.size / node_count) ** 0.5).astype(np.float32)
        return cls(nodes, node_count, stride, np.stack(np.divmod(codes, node_count), 1), border_lengths)

    def compute_label_fractions(self, labels: np.ndarray, label_count: int) -> np.ndarray:
        """Return the (N, label_count) fraction of each node's pixels that has each of `labels` below `label_count`."""
        bin_count, bins = label_count + 1, np.minimum(self._subsample_pixels(labels), label_count)
        codes = self._subsample_pixels(self.nodes).astype(np.int32) * bin_count + bins
        counts = np.bincount(codes.ravel(), minlength=self.node_count * bin_count).reshape(-1, bin_count)
        return (counts[:, :label_count] / np.maximum(counts.sum(1, keepdims=True), 1)).astype(np.float32)

    def compute_means(self, grid: np.ndarray) -> np.ndarray:
        """Return the (N, C) node means of an (h, w, C) `grid` that spans the frame, interpolated bilinearly."""
        sampled = self._subsample_pixels(self.nodes).ravel()
        membership = sparse.csr_array(
            (np.ones(sampled.size, np.float32), (sampled, np.arange(sampled.size))),
            (self.node_count, sampled.size),
        )
        axis_weights = [self._compute_bilinear_weights(axis, grid.shape[axis]) for axis in (0, 1)]
        weights = membership @ sparse.kron(*axis_weights, format="csr")
        sums = weights @ grid.reshape(-1, grid.shape[2]).astype(np.float32)
        return sums / np.maximum(membership.sum(1), 1)[:, None]

    def _subsample_pixels(self, values: np.ndarray) -> np.ndarray:
        return values[:: self.stride, :: self.stride]

    def _compute_bilinear_weights(self, axis: int, cell_count: int) -> sparse.csr_array:
        """Return the weight of each of `cell_count` grid cells, for each sampled pixel along `axis`."""
        length = self.nodes.shape[axis]
        positions = np.clip(
            (np.arange(0, length, self.stride) + 0.5) * cell_count / length - 0.5, 0, cell_count - 1
        )
        weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(cell_count)), 0)
        return sparse.csr_array(weights.astype(np.float32))
