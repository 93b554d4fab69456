"""Cached DINOv2 features of the training images, and pseudo-labels that a `farm` model computes from them."""

import math
from dataclasses import replace

import cv2
import numpy as np
import tensorflow as tf
from class_sets import FARM, pack_bits, unpack_bits
from scipy import special
from sources import AnnotatedImage, resize_nearest

import agriseg_tf as ag
from agriseg_tf.backbones.dinov2 import PATCH_SIZE
from agriseg_tf.concurrency import has_native_bfloat16
from agriseg_tf.data.dataset import hash_array
from agriseg_tf.pipeline.cache import load_or_compute

#: The decoder's input pixels and output nodes along one side of a patch.
PIXELS_PER_PATCH, NODES_PER_PATCH = 12, 6
#: The smallest side of an encoded image, in patches.
MIN_GRID_SIDE = 10

# The number of patches at which each dataset is pseudo-labelled. No image is enlarged more than `_MAX_SCALE` times.
_PATCH_COUNTS = {"outdoor": 1000, "fields": 1728, "ycor": 500, "soy": 400, "vegann": 256}
_MAX_SCALE = 1.7
# A class stays allowed if its probability is at least this fraction of the most probable allowed class's.
_MIN_PROBABILITY_RATIO = 0.3
# A teacher without `stubble` has also seen no crop but soy. It scores these classes by those that it confuses them
# with, times a factor. Under `_MIN_PROBABILITY_RATIO`, the factor yields to that class wherever both are allowed.
_SUBSTITUTES = {
    "crop": {"grass": 1.0, "tree": 0.2, "soil": 0.2, "rock": 0.2},
    "stubble": {"grass": 1.0, "soil": 1.0, "paving": 0.2, "rock": 0.2, "tree": 0.2},
}


class ImageEncoder:
    """Computes the decoder's inputs with the frozen encoder of `model`, and caches the features on disk."""

    def __init__(self, model: ag.models.SegmentationModel) -> None:
        self._precision = "bfloat16" if has_native_bfloat16() else "float32"
        encoder = model.get_layer("dinov2")
        self._compute_features = tf.function(
            lambda images: tf.cast(encoder(images, precision=self._precision), tf.float16),
            input_signature=[tf.TensorSpec((1, None, None, 3))],
        )

    def encode_image(self, image: np.ndarray, patch_count: int) -> dict[str, np.ndarray]:
        """Return "pixels" and "features" of `image`, resized to about `patch_count` patches."""
        scale = math.sqrt(patch_count / (image.shape[0] * image.shape[1]))
        grid = np.maximum(np.round(np.multiply(image.shape[:2], scale)).astype(int), MIN_GRID_SIDE)
        resized = _resize_image(image, grid * PATCH_SIZE)
        features = load_or_compute(
            ("bundled features", hash_array(resized), self._precision),
            lambda: self._compute_features(np.float32(resized[None]))[0].numpy(),
        )
        return {"pixels": _resize_image(image, grid * PIXELS_PER_PATCH), "features": features}


def get_patch_count(annotated: AnnotatedImage) -> int:
    """Return the number of patches at which `annotated` is pseudo-labelled."""
    pixel_count = annotated.image.shape[0] * annotated.image.shape[1]
    return min(_PATCH_COUNTS[annotated.source], round(pixel_count * (_MAX_SCALE / PATCH_SIZE) ** 2))


class PseudoLabeler:
    """Removes from each pixel's set the classes that `teacher`, any release of `farm`, finds improbable."""

    def __init__(self, teacher: ag.models.SegmentationModel) -> None:
        self.encoder = ImageEncoder(teacher)
        self._teacher_names = teacher.classes.names
        network = teacher.get_layer("network")
        self._compute_unary = tf.function(lambda inputs: network(inputs)["unary"], reduce_retracing=True)

    def narrow_classes(self, annotated: AnnotatedImage) -> AnnotatedImage:
        """Return `annotated` with subsets of its allowed classes, on the teacher's grid."""
        # These masks are more exact than the teacher's predictions.
        if annotated.source in ("soy", "vegann"):
            return annotated
        inputs = self.encoder.encode_image(annotated.image, get_patch_count(annotated))
        batch = {"pixels": np.float32(inputs["pixels"][None]), "features": np.array(inputs["features"][None])}
        unary = self._compute_unary(tf.nest.map_structure(tf.constant, batch))[0].numpy()
        scores = self._extend_scores(special.softmax(-unary, -1))
        allowed = unpack_bits(resize_nearest(annotated.bits, unary.shape), len(FARM))
        scores *= allowed
        is_probable = scores >= _MIN_PROBABILITY_RATIO * scores.max(-1, keepdims=True)
        return replace(annotated, bits=pack_bits(allowed & is_probable))

    def _extend_scores(self, scores: np.ndarray) -> np.ndarray:
        if self._teacher_names == FARM.names:
            return scores
        extended = np.pad(scores, [(0, 0), (0, 0), (0, len(FARM) - scores.shape[-1])])
        for name, factors in _SUBSTITUTES.items():
            extended[..., FARM.names.index(name)] += sum(
                factor * scores[..., self._teacher_names.index(other)] for other, factor in factors.items()
            )
        return extended


def _resize_image(image: np.ndarray, size: np.ndarray) -> np.ndarray:
    # Like the model's own resizing, this filters only an image that shrinks by more than half.
    interpolation = cv2.INTER_AREA if image.shape[0] * image.shape[1] > 4 * size.prod() else cv2.INTER_LINEAR
    return cv2.resize(image, size[::-1].tolist(), interpolation=interpolation)
