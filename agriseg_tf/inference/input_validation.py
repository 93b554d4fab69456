"""Validation of the images and masks that users pass to a model."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from agriseg_tf.classes import VOID
from agriseg_tf.errors import UsageError
from agriseg_tf.runtime.bands import BandSet

_MESSAGE_PREFIX = "agriseg: "
_SHAPE_REQUIREMENT = (
    "must be RGB of shape (B, H, W, 3). For one image pass image[None]; "
    "to drop a fourth channel, images[..., :3]."
)
# Standardized pixel values reach about 2.6. An unscaled frame this dark has only integer values.
_MAX_SCALED_VALUE = 3.0


def to_sample(inputs: Any, bands: BandSet | None = None) -> dict[str, Any]:
    """Return a model's input as named arrays. A bare batch becomes the entry "images".

    Raises:
        UsageError: If the images' static shape is not (B, H, W, 3), or with `bands`, if they do not have those.
    """
    sample = dict(inputs) if isinstance(inputs, Mapping) else {"images": inputs}
    if "images" in sample and bands:
        _check_bands(sample["images"], bands)
    elif "images" in sample:
        shape = getattr(sample["images"], "shape", None)
        if shape is None or len(shape) != 4 or shape[-1] not in (3, None):
            actual = type(inputs).__name__ if shape is None else f"of shape {tuple(shape)}"
            raise UsageError(f"Images are {actual}, but {_SHAPE_REQUIREMENT}")
    return sample


def validate_sample(inputs: Any, bands: BandSet | None = None) -> dict[str, Any]:
    """Return `to_sample(inputs, bands)`, with run-time assertions on RGB images' channel count and value range."""
    sample = to_sample(inputs, bands)
    if bands or "images" not in sample:
        return sample
    images, assertions = tf.convert_to_tensor(sample["images"]), []
    if images.shape[-1] is None:
        assertions.append(_assert_false(tf.shape(images)[-1] != 3, f"Images {_SHAPE_REQUIREMENT}"))
    if images.dtype.is_floating:
        is_scaled = tf.cond(
            tf.reduce_max(images) <= _MAX_SCALED_VALUE,
            lambda: tf.reduce_any(images != tf.round(images)),
            lambda: tf.constant(False),
        )
        message = "Images must run from 0 to 255, but these are scaled to about 1. Leave them unscaled."
        assertions.append(_assert_false(is_scaled, message))
    with tf.control_dependencies(assertions):
        return sample | {"images": tf.identity(images)}


def validate_masks(masks: tf.Tensor | None, num_classes: int) -> tf.Tensor:
    """Return the masks as int32 (B, H, W), with a run-time assertion on their values.

    Raises:
        UsageError: If the masks are missing or have the wrong rank.
    """
    if masks is not None and masks.shape.rank == 4 and masks.shape[-1] == 1:
        masks = masks[..., 0]
    if masks is None or masks.shape.rank != 3:
        actual = "are missing" if masks is None else f"have shape {masks.shape}"
        raise UsageError(f"Masks {actual}, but must be (B, H, W) class indices, with 255 as void.")
    indices = tf.cast(masks, tf.int32)
    is_invalid = (indices < 0) | ((indices >= num_classes) & (indices != VOID))
    if masks.dtype.is_floating:
        is_invalid |= masks != tf.round(masks)
    message = f"Masks must hold integer class indices from 0 to {num_classes - 1}, or 255 for void."
    with tf.control_dependencies(
        [_assert_false(tf.reduce_any(is_invalid), f"{message} Do not scale or blend them.")]
    ):
        return tf.identity(indices)


def translate_tf_errors[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a function so that this module's assertions raise `UsageError`, without TensorFlow's node trace."""

    @functools.wraps(function)
    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except tf.errors.InvalidArgumentError as error:
            if match := re.search(rf"{_MESSAGE_PREFIX}(.*?\.)\](?:\s|$)", error.message):
                raise UsageError(match[1]) from None
            raise

    return call_function


def _check_bands(images: Any, bands: BandSet) -> None:
    shape = getattr(images, "shape", None)
    if shape is None or len(shape) != 4:
        actual = type(images).__name__ if shape is None else f"of shape {tuple(shape)}"
        raise UsageError(
            f"Images are {actual}, but must be (B, H, W, {len(bands)}) for the bands {bands}. "
            "For one image pass image[None]."
        )
    dtype = np.dtype(tf.as_dtype(images.dtype).as_numpy_dtype)
    if mismatch := bands.describe_mismatch(len(bands) if shape[-1] is None else shape[-1], dtype):
        raise UsageError(f"Images are {dtype} of shape {tuple(shape)}, but {mismatch}")


def _assert_false(is_invalid: tf.Tensor, message: str) -> tf.Operation:
    # Unlike `tf.Assert`, this is a single op with no branch, and its message is the same in eager mode.
    return tf.raw_ops.Assert(condition=~is_invalid, data=[tf.constant(_MESSAGE_PREFIX + message)])
