"""Random crops of annotated images, as batches for `fit`."""

from collections.abc import Callable, Mapping, Sequence

import cv2
import numpy as np
import tensorflow as tf
from class_sets import convert_to_mask, unpack_bits
from sources import AnnotatedImage, resize_nearest

#: From a random generator to one sample's arrays by name. "mask" is the target of `fit`, and the rest its input.
type SampleFunction = Callable[[np.random.Generator], dict[str, np.ndarray]]

_GRID_SIDE = 32
_MIN_CELL_COUNT = 3
_CLASS_FOCUS_PROBABILITY = 0.6
_FREQUENCY_SAMPLE_COUNT = 400


class CropSampler:
    """Chooses an image and a position in it, with extra weight on the classes that few images contain.

    Args:
        images: The images to choose from.
        source_probabilities: The probability of each `AnnotatedImage.source`.
        class_count: The number of classes in their bit fields.
    """

    def __init__(
        self, images: Sequence[AnnotatedImage], source_probabilities: Mapping[str, float], class_count: int
    ) -> None:
        self._masks = np.stack(
            [convert_to_mask(resize_nearest(x.bits, (_GRID_SIDE,) * 2)).ravel() for x in images]
        )
        cell_counts = np.stack([(self._masks == index).sum(1) for index in range(class_count)], 1)
        has_class = cell_counts >= _MIN_CELL_COUNT
        # The joint probability of an image and the class to centre on. The last column is a uniform position.
        weights = np.zeros((len(images), class_count + 1))
        for source, probability in source_probabilities.items():
            is_member = np.array([annotated.source == source for annotated in images])
            focus = has_class[is_member] / np.sqrt(np.maximum(has_class[is_member].sum(0), 1))
            weights[is_member, :-1] = probability * _CLASS_FOCUS_PROBABILITY * focus / focus.sum()
            weights[is_member, -1] = probability * (1 - _CLASS_FOCUS_PROBABILITY) / is_member.sum()
        self._cumulative_weights, self._class_count = weights.cumsum() / weights.sum(), class_count

    def sample_position(self, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Return an image's index, and (y, x) as fractions of its size."""
        choice = int(np.searchsorted(self._cumulative_weights[:-1], rng.random(), "right"))
        image_index, class_index = divmod(choice, self._class_count + 1)
        if class_index == self._class_count:
            return image_index, rng.random(2)
        cell = rng.choice(np.flatnonzero(self._masks[image_index] == class_index))
        return image_index, (divmod(cell, _GRID_SIDE) + rng.random(2)) / _GRID_SIDE


def create_targets(bits: np.ndarray, class_count: int) -> dict[str, np.ndarray]:
    """Return a sample's "mask" and "allowed_classes" for bit fields on the model's grid."""
    return {"mask": convert_to_mask(bits), "allowed_classes": unpack_bits(bits, class_count).astype(np.uint8)}


def jitter_colors(image: np.ndarray, rng: np.random.Generator, tint: float = 0.08) -> np.ndarray:
    """Randomize saturation, exposure, gamma, and each channel's gain by up to a factor of exp(`tint`)."""
    saturation = rng.uniform(0.6, 1.3)
    color_matrix = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    gains = np.exp(rng.uniform(-0.25, 0.25) + rng.uniform(-tint, tint, (3, 1)))
    gamma_curve = 255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.35, 0.35))
    return cv2.LUT(cv2.transform(image, gains * color_matrix), gamma_curve.round().astype(np.uint8))


def estimate_class_frequencies(draw_sample: SampleFunction) -> np.ndarray:
    """Return each class's fraction of the sampled nodes. A node is divided equally among its allowed classes."""
    rng = np.random.default_rng(0)
    allowed = np.stack(
        [draw_sample(rng)["allowed_classes"][::4, ::4] for _ in range(_FREQUENCY_SAMPLE_COUNT)]
    )
    return (allowed / allowed.sum(-1, keepdims=True)).mean((0, 1, 2))


def create_batches(
    draw_sample: SampleFunction, batch_size: int, step_count: int, seed: int = 0
) -> tf.data.Dataset:
    """Return `step_count` batches for `fit`. Each depends only on `seed` and its index."""
    example = draw_sample(np.random.default_rng(0))

    def stack_samples(step: np.ndarray) -> list[np.ndarray]:
        rng = np.random.default_rng([seed, int(step)])
        samples = [draw_sample(rng) for _ in range(batch_size)]
        return [np.stack([sample[name] for sample in samples]) for name in example]

    def load_batch(step: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        tensors = tf.numpy_function(stack_samples, [step], [tf.as_dtype(x.dtype) for x in example.values()])
        batch = {
            name: tf.ensure_shape(tensor, (batch_size, *example[name].shape))
            for name, tensor in zip(example, tensors, strict=True)
        }
        masks = batch.pop("mask")
        return batch, masks

    return tf.data.Dataset.range(step_count).map(load_batch).prefetch(2)
