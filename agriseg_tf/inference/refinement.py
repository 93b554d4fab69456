"""Refining any model's probabilities with a graph cut that follows the image's edges."""

import math
import numbers

import cv2
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf import ops
from agriseg_tf.classes import VOID
from agriseg_tf.errors import UsageError
from agriseg_tf.inference.input_validation import translate_tf_errors, validate_masks, validate_sample

# An image is halved until it has at most this many pixels. Regions are as accurate there, and far faster to solve.
_MAX_COARSE_NODES = 60_000
# The edge weight in uniform color, per pixel of the image's mean edge length.
_SMOOTHING = 0.12
_MIN_WEIGHT_FRACTION = 0.015  # The fraction of that weight that remains at the strongest color edge.
# The weight decays with the squared CIELAB difference, on a scale of this offset plus this multiple of the median.
_CONTRAST_OFFSET, _CONTRAST_MEDIAN_FACTOR = 5.0, 3.0
_MIN_PROBABILITY = 1e-5
_BOUNDARY_WINDOW = np.ones((5, 5), np.uint8)  # At each finer size, a boundary may move within this window.
# The maximum channel count of one `cv2.resize` call, by interpolation.
_MAX_RESIZE_CHANNELS = {cv2.INTER_AREA: 4, cv2.INTER_LINEAR: 32}


@translate_tf_errors
def refine(
    images: ArrayLike, probabilities: ArrayLike, *, known: ArrayLike | None = None, strength: float = 1.0
) -> tf.Tensor:
    """Compute labels at the images' size, without specks and with boundaries that follow color edges.

    It minimizes a contrast-sensitive Potts energy: first on a downscaled copy of each image, and then near the
    boundaries at each finer size. Less accurate models gain more.

    Args:
        images: RGB from 0 to 255, (B, H, W, 3), or (H, W, 3) for one.
        probabilities: (B, h, w, L) or (h, w, L), at any size that spans the image. With one channel, that of
            label 1 against label 0.
        known: Masks at the images' size. A pixel that is not 255 keeps its label.
        strength: A factor on the smoothing. Lower values keep more thin and low-contrast objects.

    Returns:
        int32 labels, (B, H, W) or (H, W).

    Raises:
        UsageError: If an argument has the wrong shape or range.

    Example:
        >>> image = np.zeros((32, 32, 3), np.uint8)
        >>> image[:, 19:] = 255
        >>> right = np.linspace(0.1, 0.9, 4).reshape(1, 4, 1)  # Coarse, and 0.5 at column 16.
        >>> int(refine(image, right).numpy()[0].argmax())
        19
    """
    if not (isinstance(strength, numbers.Real) and 0 <= strength <= 1e6):
        raise UsageError(f"`strength` is {strength}, but must be a number from 0 to a million.")
    if not tf.executing_eagerly():
        arrays = [tf.convert_to_tensor(x) for x in (images, probabilities, known) if x is not None]
        labels = tf.py_function(
            lambda images, probabilities, known=None: refine(
                images, probabilities, known=known, strength=strength
            ),
            arrays,
            tf.int32,
        )
        return tf.ensure_shape(labels, arrays[0].shape[:-1])
    images, probabilities = np.asarray(images), np.asarray(probabilities, np.float32)
    if images.ndim == 3 and probabilities.ndim == 3:
        masks = None if known is None else np.asarray(known)[None]
        return refine(images[None], probabilities[None], known=masks, strength=strength)[0]

    probabilities = _validate_probabilities(probabilities, images)
    validate_sample(images)
    masks = None if known is None else validate_masks(tf.constant(known), probabilities.shape[-1]).numpy()
    if masks is not None and masks.shape != images.shape[:3]:
        raise UsageError(f"`known` has shape {masks.shape}, but must match the images: {images.shape[:3]}.")
    labels = np.zeros(images.shape[:3], np.int32)
    for index in range(len(images) if labels.size else 0):
        mask = np.full(images.shape[1:3], VOID) if masks is None else masks[index]
        labels[index] = _refine_frame(
            images[index].astype(np.float32) / 255, probabilities[index], mask.astype(np.uint8), strength
        )
    return tf.constant(labels)


def _validate_probabilities(probabilities: np.ndarray, images: np.ndarray) -> np.ndarray:
    shape = probabilities.shape
    if (
        len(shape) != 4
        or shape[:1] != images.shape[:1]
        or images.ndim != 4
        or 0 in shape[1:]
        or shape[-1] > VOID
    ):
        raise UsageError(
            f"`probabilities` have shape {shape} and `images` {images.shape}, but they must be (B, h, w, L) and "
            f"(B, H, W, 3), or both without B. The classes come last, and are at most {VOID}."
        )
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise UsageError("`images` hold NaN or an infinity, but must run from 0 to 255.")
    low, high = probabilities.min(initial=0), probabilities.max(initial=0)
    if not 0 <= low <= high <= 1.001:
        raise UsageError(
            f"`probabilities` run from {low} to {high}, but must be from 0 to 1. Apply a softmax to logits."
        )
    if shape[-1] == 1:
        return np.concatenate([1 - probabilities, probabilities], -1)
    first_axis_sums, last_axis_sums = probabilities[:1, :, 0].sum(1), probabilities[:1, :, 0].sum(-1)
    if np.allclose(first_axis_sums, 1, atol=0.02) and not np.allclose(last_axis_sums, 1, atol=0.02):
        raise UsageError(
            f"`probabilities` of shape {shape} have their classes first. Move that axis to the end."
        )
    return probabilities


def _refine_frame(
    image: np.ndarray, probabilities: np.ndarray, known: np.ndarray, strength: float
) -> np.ndarray:
    height, width = known.shape
    if known.size <= _MAX_COARSE_NODES:
        costs = _compute_unary(probabilities, known, slice(None)).reshape(height, width, -1)
        return (
            ops.alpha_expansion(costs, _create_potts_table(costs), _compute_edge_weights(image, strength))
            .numpy()
            .astype(np.uint8)
        )

    half_size = (width + 1) // 2, (height + 1) // 2
    rows, columns = np.nonzero(known != VOID)
    coarse_known = np.full(half_size[::-1], VOID, np.uint8)
    coarse_known[rows // 2, columns // 2] = known[rows, columns]
    coarse_labels = _refine_frame(
        cv2.resize(image, half_size, interpolation=cv2.INTER_AREA), probabilities, coarse_known, strength
    )
    labels = np.where(known == VOID, coarse_labels.repeat(2, 0).repeat(2, 1)[:height, :width], known)

    # The nodes are the pixels near a boundary, plus a one-pixel border whose labels are fixed.
    is_free = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, _BOUNDARY_WINDOW) > 0
    pixels = np.flatnonzero(cv2.dilate(is_free.astype(np.uint8), np.ones((3, 3), np.uint8)))
    nodes = np.full((height + 1, width + 1), -1, np.int32)
    rows, columns = np.divmod(pixels, width)
    nodes[rows, columns] = node_indices = np.arange(len(pixels), dtype=np.int32)
    neighbors = np.stack([nodes[rows, columns + 1], nodes[rows + 1, columns]], 1)
    edges = np.stack([np.where(neighbors < 0, -1, node_indices[:, None]), neighbors], -1).reshape(-1, 2)
    costs = _compute_unary(probabilities, np.where(is_free, known, labels), pixels)
    weights = _compute_edge_weights(image, strength).reshape(-1, 2)[pixels].ravel()
    labels.flat[pixels] = ops.alpha_expansion(
        costs, _create_potts_table(costs), weights, edges=edges, initial=labels.flat[pixels]
    )
    return labels


def _create_potts_table(costs: np.ndarray) -> np.ndarray:
    return 1 - np.eye(costs.shape[-1], dtype=np.float32)


def _compute_unary(probabilities: np.ndarray, fixed: np.ndarray, pixels: np.ndarray | slice) -> np.ndarray:
    """Return costs (N, L) for `pixels` of an image the size of `fixed`. Non-void pixels of `fixed` allow one label."""
    is_downscaling = probabilities.shape[0] * probabilities.shape[1] > fixed.size
    interpolation, class_count = (
        cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR,
        probabilities.shape[-1],
    )
    parts = np.split(
        probabilities,
        range(_MAX_RESIZE_CHANNELS[interpolation], class_count, _MAX_RESIZE_CHANNELS[interpolation]),
        -1,
    )
    resized = (cv2.resize(part, fixed.shape[::-1], interpolation=interpolation) for part in parts)
    costs = np.concatenate([part.reshape(fixed.size, -1)[pixels] for part in resized], 1)
    costs = -np.log(np.maximum(costs, _MIN_PROBABILITY, out=costs), out=costs)
    labels = fixed.ravel()[pixels]
    (fixed_nodes,) = np.nonzero(labels != VOID)
    costs[fixed_nodes] = np.inf
    costs[fixed_nodes, labels[fixed_nodes]] = 0
    return costs


def _compute_edge_weights(image: np.ndarray, strength: float) -> np.ndarray:
    """Return edge weights (H, W, 2). They scale with the image's edge length, so the result is size-invariant."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2Lab)
    differences, channel_weights = np.zeros((*lab.shape[:2], 2), np.float32), np.ones(3, np.float32)
    differences[:, :-1, 0] = np.square(lab[:, 1:] - lab[:, :-1]) @ channel_weights
    differences[:-1, :, 1] = np.square(lab[1:] - lab[:-1]) @ channel_weights
    scale = _CONTRAST_OFFSET + _CONTRAST_MEDIAN_FACTOR * float(np.median(differences[::3, ::3]))
    edge_length = math.sqrt(lab.shape[0] * lab.shape[1])
    return float(strength) * _SMOOTHING * edge_length * (_MIN_WEIGHT_FRACTION + np.exp(differences / -scale))
