"""Make a model's training defaults hold under any optimizer, callback list or dtype policy."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from agriseg_tf.models.optimizers import AnnealedAdam

_MAXIMIZED_METRICS = "mean_iou", "pixel_accuracy"


@contextmanager
def use_float32_policy() -> Iterator[None]:
    """Build layers in float32 under any global dtype policy, as the solver and the losses require."""
    policy = keras.config.dtype_policy()
    if policy.name != "float32":
        warnings.warn(
            f"agriseg's models compute in float32, so they ignore the dtype policy {policy.name}.",
            stacklevel=4,
        )
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


@contextmanager
def scale_updates(multipliers: Sequence[tuple[keras.Variable, float]]) -> Iterator[None]:
    """Scale the block's update of each variable, which gives it a lower learning rate under any optimizer.

    Args:
        multipliers: Pairs of a variable and a multiplier. On exit, `variable = old + multiplier * (new - old)`.
    """
    old_values = [tf.identity(variable.value) for variable, _ in multipliers]
    yield
    for (variable, multiplier), old_value in zip(multipliers, old_values, strict=True):
        # An update through the handle changes only this replica's copy, with no aggregation.
        tf.raw_ops.ResourceApplyGradientDescent(
            var=variable.value.handle, alpha=1 - multiplier, delta=variable.value - old_value
        )


def add_default_callbacks(callbacks: Any) -> list[keras.callbacks.Callback]:
    """Return `callbacks` as a list, preceded by the callback that sets the learning rate schedule.

    A callback that monitors one of the model's metrics in mode "auto" is set to mode "max", since Keras cannot
    infer the direction from these names.
    """
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    callbacks = tf.nest.flatten(callbacks or [])
    for callback in callbacks:
        is_maximized = str(getattr(callback, "monitor", "")).endswith(_MAXIMIZED_METRICS)
        if is_maximized and getattr(callback, "mode", "") == "auto":
            callback.mode = "max"
    return [_ScheduleInitializer(), *callbacks]


class _ScheduleInitializer(keras.callbacks.Callback):
    """Spreads the default optimizer's schedule over all steps of this call of `fit`."""

    def on_train_begin(self, logs: Any = None) -> None:
        if isinstance(self.model.optimizer, AnnealedAdam):
            self.model.optimizer.set_schedule(self.params["epochs"] * (self.params["steps"] or 0))
