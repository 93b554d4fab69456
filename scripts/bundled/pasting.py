"""Copy-paste augmentation for `offroad`, whose terrain frames contain almost no people, animals or vehicles."""

from collections.abc import Sequence

import cv2
import numpy as np
from class_sets import OFFROAD, encode_names
from sampling import jitter_colors
from sources import AnnotatedImage, resize_nearest

from agriseg_tf.teaching.synthetic_objects import draw_animal, draw_person

_CLASS_PROBABILITIES = {"person": 0.55, "animal": 0.25, "vehicle": 0.1, "obstacle": 0.1}
_MIN_CUTOUT_PIXELS, _MAX_CUTOUT_SIDE = 1500, 160
# Photos seldom show a complete body, as a distant person appears, so drawings are added with this weight.
_DRAWING_COUNT, _DRAWING_WEIGHT = 150, 0.4
# The range of a pasted object's longer side, as a fraction of the crop's height.
_OBJECT_SIZES = 0.08, 1.0
# Some outlines are filled with other terrain, or the network would learn that anything pasted is an object.
_DECOY_PROBABILITY = 0.25


class ObjectPaster:
    """Pastes objects that are cut out of `images`, whose bit fields are over the classes of `offroad`."""

    def __init__(self, images: Sequence[AnnotatedImage]) -> None:
        rng, weights = np.random.default_rng(0), []
        self._cutouts: list[tuple[np.ndarray, int]] = []
        for name, probability in _CLASS_PROBABILITIES.items():
            bit = encode_names(OFFROAD, [name])
            found = [cutout for annotated in images for cutout in _extract_cutouts(annotated, bit)]
            if draw := {"person": draw_person, "animal": draw_animal}.get(name):
                weight = _DRAWING_WEIGHT * sum(weight for _, weight in found) / _DRAWING_COUNT
                found += [(np.ascontiguousarray(draw(rng)), weight) for _ in range(_DRAWING_COUNT)]
            self._cutouts += [(rgba, bit) for rgba, _ in found]
            class_weights = np.array([weight for _, weight in found])
            weights.append(probability * class_weights / class_weights.sum())
        self._probabilities = np.concatenate(weights)

    def paste_object(self, pixels: np.ndarray, bits: np.ndarray, rng: np.random.Generator) -> None:
        """Paste one random object into a crop's `pixels` and `bits`, which have the same size, in place."""
        rgba, object_bits = self._cutouts[rng.choice(len(self._cutouts), p=self._probabilities)]
        height, width = bits.shape
        scale = height * np.exp(rng.uniform(*np.log(_OBJECT_SIZES))) / max(rgba.shape[:2])
        # The working size stretches most photos horizontally.
        size = np.maximum(np.multiply(rgba.shape[1::-1], scale * np.array([rng.uniform(0.85, 1.5), 1])), 2)
        rgba = cv2.resize(
            rgba[:, :: rng.choice([1, -1])], size.astype(int).tolist(), interpolation=cv2.INTER_AREA
        )
        # One object in ten lies at any angle, as a person who has fallen might.
        angle = rng.uniform(-1, 1) * (90 if rng.random() < 0.1 else 9)
        matrix = cv2.getRotationMatrix2D((size / 2).tolist(), angle, 1)
        matrix[:, 2] += (width * rng.random(), height * rng.uniform(0.25, 0.95)) - size / 2
        opacity = cv2.warpAffine(rgba[..., 3], matrix, (width, height)) / np.float32(255)
        if rng.random() < _DECOY_PROBABILITY:
            colors, object_bits = pixels[::-1, ::-1].copy(), bits[::-1, ::-1].copy()
        else:
            colors = jitter_colors(np.ascontiguousarray(rgba[..., :3]), rng, tint=0.15)
            # Match most of the scene's brightness.
            colors = cv2.convertScaleAbs(colors, alpha=(pixels[::8, ::8].mean() / 115) ** 0.6)
            colors = cv2.warpAffine(colors, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
        pixels[:] = cv2.blendLinear(colors, pixels, opacity, 1 - opacity)
        np.copyto(bits, object_bits, where=opacity > 0.5)


def _extract_cutouts(annotated: AnnotatedImage, bit: int) -> list[tuple[np.ndarray, float]]:
    """Return each large region of one class as RGBA, with a weight that is lower if the image's border cuts it."""
    height, width = annotated.image.shape[:2]
    is_class = resize_nearest((annotated.bits == bit).astype(np.uint8), (height, width))
    if not is_class.any():
        return []
    _, components, statistics, _ = cv2.connectedComponentsWithStats(is_class)
    cutouts = []
    for index, (left, top, box_width, box_height, area) in enumerate(statistics[1:].tolist(), 1):
        if area >= _MIN_CUTOUT_PIXELS:
            box = np.s_[top : top + box_height, left : left + box_width]
            rgba = np.dstack([annotated.image[box], np.uint8(255) * (components[box] == index)])
            scale = min(1, _MAX_CUTOUT_SIDE / max(box_width, box_height))
            size = max(2, round(box_width * scale)), max(2, round(box_height * scale))
            margins = left, top, width - left - box_width, height - top - box_height
            weight = 0.4 ** sum(margin < 4 for margin in margins)
            cutouts.append((cv2.resize(rgba, size, interpolation=cv2.INTER_AREA), weight))
    return cutouts
