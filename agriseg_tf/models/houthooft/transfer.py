"""Houthooft's transfer learning: an ImageNet classifier's outputs for a grid of windows over the image."""

from dataclasses import replace

import keras
import tensorflow as tf

from agriseg_tf import layers
from agriseg_tf.backbones.classifier import STRIDE, ImageNetClassifier
from agriseg_tf.errors import UsageError
from agriseg_tf.models.presets.config import ModelPreset
from agriseg_tf.pipeline.preprocessing import Stage

MAX_CELLS = 40 * 80
_POOL = 3
# 1000 channels are concatenated to a few dozen. Without this gain they would make Adam's updates far too large.
_GAIN = 0.1


def add_transfer_stage(preset: ModelPreset, stride: int) -> ModelPreset:
    """Return `preset` with the additional network input "imagenet", for a window every `stride` pixels."""
    return replace(
        preset,
        create_stages=lambda size: [*preset.create_stages(size), create_imagenet_stage(size((1, 1)), stride)],
        sampling=replace(preset.sampling, entries=("imagenet",)),
    )


def create_imagenet_stage(size: tuple[int, int], stride: int) -> Stage:
    """Return the stage for "imagenet": each window's 1000 log-probabilities, centered and scaled."""
    grid = size[0] // stride, size[1] // stride
    if grid[0] * grid[1] > MAX_CELLS:
        raise UsageError(
            f"At this image size, `transfer=True` would classify {grid[0]}x{grid[1]} windows of each frame, but "
            f"the limit is {MAX_CELLS}. Pass a smaller `image_size`."
        )
    classifier = ImageNetClassifier(_POOL)
    resize = layers.ResizeImages(lambda _: (grid[0] * STRIDE, grid[1] * STRIDE), name="resize_for_classifier")

    def classify_windows(images: tf.Tensor) -> tf.Tensor:
        log_probabilities = classifier(resize(images))
        centered = log_probabilities - keras.ops.mean(log_probabilities, -1, keepdims=True)
        # float16 halves the cache. Rounding in the stage itself makes cached and recomputed features identical.
        return keras.ops.cast(
            keras.ops.reshape(_GAIN * centered, (-1, *grid, log_probabilities.shape[-1])), "float16"
        )

    settings = _POOL, _GAIN, grid
    return Stage(
        ("imagenet",),
        classify_windows,
        settings=settings,
        layers=(classifier,),
        is_cached=True,
        dynamic_shape=True,
    )
