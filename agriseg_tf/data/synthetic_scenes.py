"""Random synthetic farm scenes for the demo and for tests. Scores on them do not indicate real accuracy."""

import cv2
import numpy as np

from agriseg_tf.classes import FARM, ClassSet
from agriseg_tf.data.dataset import Dataset

# The mean RGB colour and the texture amplitude of each class.
_CLASS_APPEARANCE = {
    "person": ((225, 80, 50), 8),
    "tractor": ((40, 70, 160), 8),
    "tree/shrubbery": ((40, 85, 45), 22),
    "farm road": ((170, 160, 145), 10),
    "unharvested area": ((195, 170, 70), 22),
    "tilled area": ((105, 75, 50), 18),
    "building": ((160, 70, 65), 6),
    "sky": ((150, 195, 240), 3),
}
_CLASSES = ClassSet(row for row in FARM.entries if row.name in _CLASS_APPEARANCE)


def synthetic(
    train: int = 96, val: int = 16, test: int = 16, *, size: tuple[int, int] = (160, 320), seed: int = 0
) -> Dataset:
    """Generate a dataset of synthetic scenes with 8 of the farm classes. Nothing is downloaded.

    Args:
        train, val, test: The frame count of each split.
        size: The frames' (height, width).
        seed: The random seed.

    Returns:
        A dataset in memory.

    Example:
        >>> synthetic(4, 2, 2)
        Dataset(8 classes; 4 train, 2 val, 2 test)
    """
    splits = {}
    for split_index, (split, count) in enumerate({"train": train, "val": val, "test": test}.items()):
        scenes = [
            _SyntheticScene(size, np.random.default_rng([seed, split_index, index])) for index in range(count)
        ]
        if scenes:
            splits[split] = [scene.render_image() for scene in scenes], [scene.mask for scene in scenes]
    return Dataset.from_arrays(_CLASSES, bands=None, **splits)


class _SyntheticScene:
    """Shapes drawn from back to front, in normalized coordinates from 0 to 1."""

    def __init__(self, size: tuple[int, int], rng: np.random.Generator) -> None:
        self.rng = rng
        self.mask = np.zeros(size, np.uint8)
        self.image = np.zeros((*size, 3), np.float32)
        self.texture_noise = cv2.GaussianBlur(rng.normal(0, 2.5, size).astype(np.float32), (0, 0), 0.8)[
            ..., None
        ]
        horizon = rng.uniform(0.3, 0.5)
        self._draw_terrain(horizon)
        for _ in range(rng.integers(3, 9)):
            self._draw_ellipse("tree/shrubbery", rng.random(), horizon - 0.04, *rng.uniform(0.03, 0.1, 2))
        for _ in range(rng.integers(0, 3)):
            x, half_width, top = rng.random(), rng.uniform(0.04, 0.08), horizon - rng.uniform(0.08, 0.14)
            wall = [
                (x - half_width, top),
                (x - half_width, horizon + 0.03),
                (x + half_width, horizon + 0.03),
                (x + half_width, top),
            ]
            self._draw_polygon("building", [*wall, (x, top - 0.07)])
        for depth in np.sort(rng.uniform(0.2, 0.9, rng.integers(2, 5))):
            draw_object = self._draw_tractor if rng.random() < 0.4 else self._draw_person
            draw_object(rng.uniform(0.05, 0.95), horizon + depth * (1 - horizon), 0.12 + 0.3 * depth)

    def render_image(self) -> np.ndarray:
        exposed = cv2.GaussianBlur(self.image, (0, 0), 0.6) * self.rng.uniform(0.75, 1.15)
        return np.clip(exposed + self.rng.normal(0, 4, exposed.shape), 0, 255).astype(np.uint8)

    def _draw_terrain(self, horizon: float) -> None:
        self._draw_box("sky", 0, 0, 1, 1)
        far_x, near_x, width = self.rng.uniform(0.3, 0.7), self.rng.random(), self.rng.uniform(0.1, 0.25)
        for edge_x in (0, 1):
            field = ("unharvested area", "tilled area")[self.rng.integers(2)]
            self._draw_polygon(field, [(edge_x, horizon), (far_x, horizon), (near_x, 1), (edge_x, 1)])
        road = [(far_x - 0.01, horizon), (far_x + 0.01, horizon), (near_x + width, 1), (near_x - width, 1)]
        self._draw_polygon("farm road", road)

    def _draw_tractor(self, x: float, bottom: float, height: float) -> None:
        width = height * self.rng.choice([-0.5, 0.5])
        self._draw_box(
            "tractor", x - 0.5 * width, bottom - 0.6 * height, x + 0.7 * width, bottom - 0.25 * height
        )
        self._draw_box("tractor", x - 0.5 * width, bottom - height, x, bottom - 0.5 * height)
        for offset, radius in ((-0.35, 0.28), (0.5, 0.18)):
            radius_y = radius * height
            self._draw_ellipse(
                "tractor", x + offset * width, bottom - radius_y, radius_y / 2, radius_y, color=(25, 25, 35)
            )

    def _draw_person(self, x: float, bottom: float, height: float) -> None:
        self._draw_box("person", x - 0.05 * height, bottom - 0.8 * height, x + 0.05 * height, bottom)
        self._draw_ellipse(
            "person", x, bottom - 0.9 * height, 0.045 * height, 0.1 * height, color=(235, 175, 150)
        )

    def _draw_box(self, name: str, left: float, top: float, right: float, bottom: float) -> None:
        self._draw_polygon(name, [(left, top), (right, top), (right, bottom), (left, bottom)])

    def _draw_ellipse(
        self, name: str, x: float, y: float, width: float, height: float, color: tuple[int, ...] | None = None
    ) -> None:
        angles = np.linspace(0, 2 * np.pi, 24)
        self._draw_polygon(
            name, list(zip(x + width * np.cos(angles), y + height * np.sin(angles), strict=True)), color
        )

    def _draw_polygon(
        self, name: str, points: list[tuple[float, float]], color: tuple[int, ...] | None = None
    ) -> None:
        corners = np.round(np.multiply(points, self.mask.shape[::-1])).astype(np.int32)
        is_inside = cv2.fillPoly(np.zeros_like(self.mask), [corners], (1,)).astype(bool)
        mean_color, texture = _CLASS_APPEARANCE[name]
        self.mask[is_inside] = _CLASSES.names.index(name)
        self.image[is_inside] = (
            self.rng.normal(color or mean_color, 9) + texture * self.texture_noise[is_inside]
        )
