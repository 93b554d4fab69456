"""Keras callbacks for the package's models."""

from agriseg_tf.callbacks.tensorboard import TensorBoard

__all__ = ["TensorBoard"]
