"""Procedural drawings of people and quadrupeds, with random poses and colours."""

from collections.abc import Sequence

import cv2
import numpy as np

#: The height and width of a drawing, in pixels. It is RGBA, and the object touches its bottom edge.
CANVAS_SIZE = 192

_SKIN_COLOR_RANGE = np.array([(245, 205, 180), (80, 50, 35)])
_HAIR_COLOR_RANGE = np.array([(25, 20, 18), (150, 115, 70)])
_COAT_COLORS = np.array(
    [(30, 28, 28), (225, 220, 210), (175, 160, 130), (125, 75, 45), (75, 50, 35), (125, 120, 115)]
)


def draw_person(rng: np.random.Generator) -> np.ndarray:
    """Return an RGBA drawing of a person who is standing, walking, bending, crouching or occasionally lying."""
    canvas, crouch = _ObjectCanvas(rng), rng.random() ** 3
    skin, hair = (
        color_range[0] + rng.random() * (color_range[1] - color_range[0])
        for color_range in (_SKIN_COLOR_RANGE, _HAIR_COLOR_RANGE)
    )
    shirt, trousers, shoes = (_sample_clothing_color(rng) for _ in range(3))
    width_scale = rng.uniform(0.8, 1.35)
    neck = 0.3 * _make_direction(np.pi + rng.normal(0, 0.08) - crouch * rng.uniform(0, 1.3))
    for sign in (-1, 1):
        hip, thigh = _make_vector(0.045 * sign, 0), sign * rng.uniform(0, 0.35) + 1.5 * crouch
        knee = hip + 0.24 * _make_direction(thigh)
        foot = knee + 0.23 * _make_direction(thigh - rng.uniform(0, 0.3) - 2.4 * crouch)
        canvas.draw_limb([hip, knee], 0.1 * width_scale, trousers)
        canvas.draw_limb([knee, foot], 0.075 * width_scale, skin if rng.random() < 0.15 else trousers)
        canvas.draw_limb([foot, foot + _make_vector(0.05, 0.01)], 0.045, shoes)
    canvas.draw_limb([0.15 * neck, 0.8 * neck], 0.2 * width_scale, shirt)
    has_short_sleeves = rng.random() < 0.4
    for sign in (-1, 1):
        shoulder, arm = (
            0.92 * neck + _make_vector(0.085 * sign * width_scale, 0),
            sign * rng.uniform(0, 1) ** 2 * 1.2,
        )
        elbow = shoulder + 0.16 * _make_direction(arm)
        hand = elbow + 0.15 * _make_direction(arm + rng.normal(0, 0.8))
        canvas.draw_limb([shoulder, elbow], 0.065 * width_scale, shirt)
        canvas.draw_limb([elbow, hand], 0.05, skin if has_short_sleeves else shirt)
        canvas.draw_limb([hand, hand], 0.05, skin)
    head = 1.3 * neck
    canvas.draw_limb(
        [head - _make_vector(0, 0.02), head],
        0.115,
        hair if rng.random() < 0.7 else _sample_clothing_color(rng),
    )
    if rng.random() < 0.7:
        canvas.draw_limb(
            [head + _make_vector(rng.normal(0, 0.01), 0.015), head + _make_vector(0, 0.03)], 0.09, skin
        )
    return canvas.render_rgba(rng.uniform(-90, 90) if rng.random() < 0.1 else 0)


def draw_animal(rng: np.random.Generator) -> np.ndarray:
    """Return an RGBA drawing of a quadruped in lateral or frontal view: grazing, standing or lying."""
    canvas, (coat, accent_color) = (
        _ObjectCanvas(rng),
        rng.choice(_COAT_COLORS, 2) * rng.uniform(0.8, 1.15, (2, 1)),
    )
    half_length, depth, leg_length = 0.2 * rng.random() ** 0.4, rng.uniform(0.24, 0.36), rng.uniform(0.2, 0.4)
    rump, chest = _make_vector(-half_length, 0), _make_vector(half_length, 0)
    for top in (rump, chest) * 2 * (rng.random() < 0.85):
        top = top + _make_vector(rng.normal(0, 0.04), 0)
        knee = top + (depth / 2 + leg_length / 3) * _make_direction(rng.normal(0, 0.15))
        canvas.draw_limb([top, knee], 0.09, 0.85 * coat)
        canvas.draw_limb(
            [knee, knee + leg_length / 2 * _make_direction(rng.normal(0, 0.15))], 0.05, 0.8 * coat
        )
    canvas.draw_limb(
        [rump - _make_vector(depth / 2, 0.05), rump + _make_vector(-depth / 2 - 0.04, 0.2)],
        0.03,
        accent_color,
    )
    canvas.draw_limb([rump, chest], depth, coat)
    for _ in range(rng.integers(6) * (rng.random() < 0.3)):
        patch = rump + (chest - rump) * rng.random() + rng.uniform(-0.25, 0.25, 2) * depth
        canvas.draw_limb([patch, patch + rng.normal(0, 0.02, 2)], 0.3 * depth, accent_color)
    head = chest + rng.uniform(0.18, 0.28) * _make_direction(rng.uniform(0.8, 2.6))
    face = accent_color if rng.random() < 0.4 else coat
    canvas.draw_limb([chest, head], 0.5 * depth, coat)
    canvas.draw_limb([head, head + 0.11 * _make_direction(rng.uniform(0, 1.2))], 0.11, face)
    canvas.draw_limb([head + _make_vector(-0.07, -0.07), head, head + _make_vector(0.07, -0.07)], 0.03, face)
    return canvas.render_rgba(0)


def _make_vector(right: float, down: float) -> np.ndarray:
    return np.array([right, down])


def _make_direction(angle: float) -> np.ndarray:
    """Return the unit vector at `angle` radians, where 0 points down."""
    return _make_vector(np.sin(angle), np.cos(angle))


def _sample_clothing_color(rng: np.random.Generator) -> np.ndarray:
    """Return an RGB color, biased towards low saturation and brightness."""
    return 255 * rng.random() ** 1.5 * (1 - rng.random() ** 2 * rng.random(3)) + 10


class _ObjectCanvas:
    """A canvas with its origin at the centre, and a person's height as the unit of length."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._colors = rng, np.zeros((CANVAS_SIZE, CANVAS_SIZE, 3), np.uint8)
        self._alpha = np.zeros((CANVAS_SIZE, CANVAS_SIZE), np.uint8)

    def draw_limb(self, joints: Sequence[np.ndarray], width: float, color: np.ndarray) -> None:
        points = [((np.array(joints) * 0.85 + 0.5) * CANVAS_SIZE).astype(np.int32)]
        shaded_color, thickness = self._rng.uniform(0.85, 1.1) * color, round(0.85 * width * CANVAS_SIZE)
        cv2.polylines(self._colors, points, False, shaded_color.tolist(), thickness)
        cv2.polylines(self._alpha, points, False, (255,), thickness)

    def render_rgba(self, degrees: float) -> np.ndarray:
        """Return the drawing rotated by `degrees`, with texture noise, directional shading and a perturbed outline."""
        rng, depth = self._rng, cv2.GaussianBlur(self._alpha / np.float32(255), (0, 0), 5)
        log_gain = sum(rng.uniform(0.03, 0.2) * self._sample_noise(cell_count) for cell_count in (6, 20, 64))
        log_gain += rng.random() * (depth - np.roll(depth, (3, rng.integers(-5, 6)), (0, 1)))
        shaded = (
            np.dstack([self._colors * np.exp(log_gain)[..., None], self._alpha]).clip(0, 255).astype(np.uint8)
        )
        rotation = cv2.getRotationMatrix2D((CANVAS_SIZE / 2, CANVAS_SIZE / 2), degrees, 1)
        coordinates = (
            np.dstack([*np.indices((CANVAS_SIZE, CANVAS_SIZE))[::-1], np.ones((CANVAS_SIZE, CANVAS_SIZE))])
            @ rotation.T
        )
        coordinates += rng.random() * np.dstack(
            [1.5 * self._sample_noise(14) + 0.7 * self._sample_noise(48) for _ in range(2)]
        )
        columns, rows = coordinates.round().astype(int).clip(0, CANVAS_SIZE - 1).transpose(2, 0, 1)
        rgba = shaded[rows, columns]
        bottom_row = np.flatnonzero(rgba[..., 3].any(1))[-1]
        return np.roll(rgba, CANVAS_SIZE - 1 - bottom_row, 0)[:, :: rng.choice([-1, 1])]

    def _sample_noise(self, cell_count: int) -> np.ndarray:
        return cv2.resize(
            self._rng.normal(size=(cell_count, cell_count)),
            (CANVAS_SIZE, CANVAS_SIZE),
            interpolation=cv2.INTER_CUBIC,
        )
