"""Conversion of op arguments to tensors of the dtypes that the ops compute in."""

from typing import Any

import tensorflow as tf

# A tensor, a variable, a NumPy array or nested lists.
TensorLike = Any


def create_argument_error(message: str) -> tf.errors.InvalidArgumentError:
    """Create the error that the compiled ops raise, for an invalid argument that is detected before they run."""
    return tf.errors.InvalidArgumentError(None, None, message)


def assert_condition(condition: tf.Tensor, *parts: str | tf.Tensor) -> tf.Operation | None:
    """Raise `InvalidArgumentError` with `parts` as its message unless `condition` holds, eagerly or in a graph."""
    if not tf.executing_eagerly():
        return tf.Assert(condition, parts, summarize=8)
    if not condition:
        raise create_argument_error(
            " ".join(part if isinstance(part, str) else str(part.numpy()) for part in parts) + "."
        )
    return None


def to_float_tensor(value: TensorLike, name: str = "A cost") -> tf.Tensor:
    """Convert the numeric argument `name` to float32."""
    tensor = _to_numeric_tensor(name, value)
    return tensor if tensor.dtype == tf.float32 else tf.cast(tensor, tf.float32)


def to_lossless_tensor(value: TensorLike, name: str) -> tf.Tensor:
    """Convert to float32 if that represents every value of the input dtype, or else to float64 or int64."""
    tensor = _to_numeric_tensor(name, value, tf.float64 if isinstance(value, list | tuple) else None)
    if tensor.dtype in (tf.float32, tf.float64, tf.int64):
        return tensor
    return tf.cast(tensor, tf.float32 if tensor.dtype.size < 4 else tf.float64)


def to_index_tensor(name: str, value: TensorLike) -> tf.Tensor:
    """Convert the integer argument `name` to int32, saturating values that do not fit."""
    tensor = _to_tensor(name, value)
    if tensor.dtype == tf.int32:
        return tensor
    if not tensor.dtype.is_integer:
        raise create_argument_error(
            f"{name} has type {tensor.dtype.name}, but must hold integers. Cast it to int32."
        )
    if tensor.dtype == tf.uint32:  # TensorFlow cannot clip this type.
        tensor = tf.cast(tensor, tf.int64)
    # A non-saturating cast could wrap an out-of-range index into range.
    return tf.saturate_cast(tensor, tf.int32)


def to_bool_tensor(name: str, value: TensorLike) -> tf.Tensor:
    """Convert the boolean or integer argument `name` to bool."""
    tensor = _to_tensor(name, value)
    if not (tensor.dtype.is_bool or tensor.dtype.is_integer):
        raise create_argument_error(
            f"{name} has type {tensor.dtype.name}, but must hold booleans. Compare it to a threshold."
        )
    return tensor if tensor.dtype.is_bool else tf.cast(tensor, tf.bool)


def _to_numeric_tensor(name: str, value: TensorLike, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    tensor = _to_tensor(name, value, dtype_hint)
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise create_argument_error(
            f"{name} has type {tensor.dtype.name}, but must hold real numbers. Cast it to float32."
        )
    return tensor


def _to_tensor(name: str, value: TensorLike, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(value, dtype_hint=dtype_hint)
    except (TypeError, ValueError) as error:
        raise create_argument_error(
            f"{name} is a {type(value).__name__} that is not a dense, rectangular array of numbers. "
            f"Pass a tensor or a NumPy array. TensorFlow reports: {str(error)[:200]}"
        ) from error
