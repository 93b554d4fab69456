"""The energies on which benchmarks/solver.py times α-expansion."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import skimage


@dataclass
class BenchmarkProblem:
    """A batch of energies, in the arguments of `ops.alpha_expansion`."""

    name: str
    unary: np.ndarray
    tables: np.ndarray
    weights: np.ndarray | None = None
    edges: np.ndarray | None = None
    present: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.unary, self.tables = np.float32(self.unary), np.float32(self.tables)
        self.weights = None if self.weights is None else np.float32(self.weights)

    def describe(self) -> str:
        batch, *nodes, labels = self.unary.shape
        size = f"{nodes[1]}×{nodes[0]}" if self.present is None else f"{self.present.sum() // batch} nodes"
        return f"{self.name}, {size}, {labels} labels" + (f", batch of {batch}" if batch > 1 else "")


def make_potts_table(labels: int) -> np.ndarray:
    return 1 - np.eye(labels)[None]


def resize_array(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(np.float32(array), size[::-1])


def compute_squared_color_differences(image: np.ndarray) -> np.ndarray:
    """(H, W, 2): the squared colour distance to the pixel on the right and to the one below."""
    image = np.float32(image)
    steps = np.diff(image, axis=1, append=image[:, -1:]), np.diff(image, axis=0, append=image[-1:])
    return np.stack([(step**2).sum(-1) for step in steps], -1)


def compute_contrast_weights(squared_distances: np.ndarray) -> np.ndarray:
    """The standard contrast-sensitive weight: 2 between equal colours, falling to 0.5 across a strong edge."""
    return 0.5 + 1.5 * np.exp(-squared_distances / (2 * squared_distances.mean()))


def build_potts_problem(
    name: str, unaries: list[np.ndarray], images: list[np.ndarray], size: tuple[int, int], scale: float = 1
) -> BenchmarkProblem:
    """A network's unaries, resized, under a contrast-sensitive Potts model."""
    unary = np.stack([resize_array(unary, size) for unary in unaries])
    weights = np.stack(
        [
            scale * compute_contrast_weights(compute_squared_color_differences(resize_array(image, size)))
            for image in images
        ]
    )
    return BenchmarkProblem(name, unary, make_potts_table(unary.shape[-1]), weights[..., None])


def build_mixed_problem(
    name: str, unary: np.ndarray, image: np.ndarray, size: tuple[int, int], labels: int, count: int
) -> BenchmarkProblem:
    """A random mix of random metrics. Further labels take the network's unaries mirrored, at a higher cost."""
    rng = np.random.default_rng(0)
    unary = np.concatenate([unary, unary[:, ::-1] + 2, unary[::-1] + 2], -1)[..., :labels]
    potts_model = build_potts_problem(name, [unary], [image], size)
    halves = rng.uniform(0.5, 1, (count, labels, labels))
    tables = (halves + halves.transpose(0, 2, 1)) * make_potts_table(labels)
    mix = rng.random((1, *size, 2, count), np.float32) * (4 / 3 / count)  # As strong as Potts on average.
    return BenchmarkProblem(name, potts_model.unary, tables, potts_model.weights * mix)


def build_superpixel_problem(
    name: str, unaries: list[np.ndarray], images: list[np.ndarray], nodes: int
) -> BenchmarkProblem:
    """One SLIC graph per frame, with a network's mean unaries and weights from mean colours."""
    graphs = []
    for unary, image in zip(unaries, images, strict=True):
        segments = skimage.segmentation.slic(image, nodes, compactness=20, max_num_iter=4, start_label=0)
        flat, area = segments.ravel(), np.bincount(segments.ravel())
        costs, colours = (
            np.stack([np.bincount(flat, plane.ravel()) / area for plane in np.moveaxis(values, -1, 0)], -1)
            for values in (resize_array(unary, segments.shape), image)
        )
        first = np.concatenate([segments[:, :-1].ravel(), segments[:-1].ravel()])
        second = np.concatenate([segments[:, 1:].ravel(), segments[1:].ravel()])
        codes = np.minimum(first, second) * len(area) + np.maximum(first, second)
        edges = np.stack(np.divmod(np.unique(codes[first != second]), len(area)), -1)
        weights = 0.3 * compute_contrast_weights(((colours[edges[:, 0]] - colours[edges[:, 1]]) ** 2).sum(-1))
        graphs.append((costs, weights[:, None], np.int32(edges), np.ones(len(area), bool)))

    def pad_to_batch(arrays: tuple[np.ndarray, ...], fill: int) -> np.ndarray:
        batch = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), fill, arrays[0].dtype)
        for row, array in zip(batch, arrays, strict=True):
            row[: len(array)] = array
        return batch

    costs, weights, edges, present = zip(*graphs, strict=True)
    tables = make_potts_table(costs[0].shape[-1])
    return BenchmarkProblem(
        name,
        pad_to_batch(costs, 0),
        tables,
        pad_to_batch(weights, 0),
        pad_to_batch(edges, -1),
        pad_to_batch(present, 0),
    )


def build_stereo_problem(name: str, left: np.ndarray, right: np.ndarray, labels: int) -> BenchmarkProblem:
    """Birchfield–Tomasi matching costs and a truncated linear table, as in the Middlebury MRF benchmark."""

    def compute_value_range(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = np.pad(image, ((0, 0), (1, 1), (0, 0)), "edge")
        values = np.stack([image, (image + padded[:, :-2]) // 2, (image + padded[:, 2:]) // 2])
        return values.min(0), values.max(0)

    def compute_range_distance(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.maximum(0, np.maximum(low - value, value - high))

    left, right = np.int16(left), np.int16(right)
    left_range, right_range = compute_value_range(left), compute_value_range(right)
    height, width = left.shape[:2]
    unary = np.full((height, width, labels), 765)
    for d in range(labels):
        left_columns, right_columns = np.s_[:, d:], np.s_[:, : width - d]
        unary[:, d:, d] = np.minimum(
            compute_range_distance(left[left_columns], *(bound[right_columns] for bound in right_range)),
            compute_range_distance(right[right_columns], *(bound[left_columns] for bound in left_range)),
        ).sum(-1)
    table = 20 * np.minimum(abs(np.arange(labels)[:, None] - np.arange(labels)), 2)
    weights = np.where(compute_squared_color_differences(left) < 192, 2, 1)
    return BenchmarkProblem(name, unary[None], table[None], weights[None, ..., None])


def load_stereo_problems(data_directory: Path) -> list[BenchmarkProblem]:
    tsukuba = [
        skimage.io.imread(data_directory / "middlebury" / f"tsukuba-im{view}.png")[..., :3] for view in "LR"
    ]
    motorcycle = skimage.data.stereo_motorcycle()[:2]
    halved = [cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for image in motorcycle]
    return [
        build_stereo_problem("Tsukuba", *tsukuba, 16),
        build_stereo_problem("Motorcycle at half size", *halved, 32),
        build_stereo_problem("Motorcycle, middle rows", *(image[190:310] for image in motorcycle), 60),
    ]


def build_noise_problem(name: str, size: tuple[int, int], labels: int, weight: float) -> BenchmarkProblem:
    unary = np.random.default_rng(0).normal(size=(1, *size, labels))
    return BenchmarkProblem(name, unary, make_potts_table(labels), np.full((1, *size, 2, 1), weight))


def build_random_table_problem(
    size: tuple[int, int], labels: int, deviation: float, shared: bool = False, seed: int = 0
) -> BenchmarkProblem:
    """Standard normal unaries, and normal tables: one for each edge, or one for each of the two directions."""
    rng = np.random.default_rng(seed)
    unary = rng.normal(size=(1, *size, labels))
    if shared:
        weights = np.broadcast_to(np.eye(2), (1, *size, 2, 2))
        return BenchmarkProblem(
            f"two random tables, σ {deviation:g}",
            unary,
            rng.normal(0, deviation, (2, labels, labels)),
            weights,
        )
    return BenchmarkProblem(
        f"random tables, σ {deviation:g}", unary, rng.normal(0, deviation, (1, *size, 2, labels, labels))
    )


def build_denoising_problem(size: tuple[int, int], labels: int) -> BenchmarkProblem:
    """A noisy image under a truncated quadratic table, which is not a metric."""
    grey = resize_array(skimage.data.camera(), size) * (labels - 1) / 255 + np.random.default_rng(0).normal(
        0, 2, size
    )
    steps = np.arange(labels)
    table = np.minimum((steps[:, None] - steps) ** 2, 12)
    return BenchmarkProblem(
        "truncated quadratic", (grey[None, ..., None] - steps) ** 2, table[None], np.ones((1, *size, 2, 1))
    )
