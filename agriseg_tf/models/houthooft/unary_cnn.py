"""Houthooft's CNN that classifies one superpixel from the window around it, and how it is trained."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from agriseg_tf import layers
from agriseg_tf.backbones.classifier import IMAGENET_CLASSES
from agriseg_tf.layers.convolution import ConvNorm
from agriseg_tf.models.houthooft.descriptors import WORD_COUNT
from agriseg_tf.models.optimizers import AnnealedAdam

Tensors = dict[str, Any]

WINDOW, PATCH = 84, 64
BATCH_SIZE = 32
LABEL_SMOOTHING = 0.0003
_LEARNING_RATE = 1e-3
_GRAY = 128
# The other features are concatenated to 4096 of unit variance, which would dominate them without this gain.
_GAIN = 6.0
# Windows are classified this many at a time, which bounds memory for any batch size.
CHUNK_SIZE = 100


def build_unary_cnn(num_classes: int, transfer: bool) -> keras.Model:
    """Build the network from a dict of B superpixels to their class probabilities (B, L).

    It takes "windows" (B, 64, 64, 3) from 0 to 255, "position" (B, 2) from -1 to 1, "words" (B, 450) and, with
    `transfer`, "imagenet" (B, 1000).
    """
    shapes = {"windows": (PATCH, PATCH, 3), "position": (2,), "words": (WORD_COUNT,)}
    shapes |= {"imagenet": (IMAGENET_CLASSES,)} if transfer else {}
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    x = keras.layers.Rescaling(1 / 64, -2)(inputs["windows"])
    for number, (filters, size) in enumerate(((16, 5), (32, 3), (64, 3)), 1):
        x = ConvNorm(filters, size, relu=False, name=f"cnn_conv{number}")(x)
        # ELU is monotonic, so applying it after the pooling gives the same result for a quarter of the work.
        x = keras.layers.ELU()(keras.layers.MaxPooling2D(name=f"cnn_pool{number}")(x))
    extra_features = [
        inputs["position"],
        keras.ops.sqrt(inputs["words"]),
        *([inputs["imagenet"]] if transfer else []),
    ]
    x = keras.layers.Concatenate(name="cnn_features")(
        [keras.layers.Flatten()(x), *(_GAIN * features for features in extra_features)]
    )
    for number in (1, 2):
        x = keras.layers.Dense(1024, use_bias=False, name=f"cnn_dense{number}")(x)
        x = keras.layers.BatchNormalization(momentum=0.95, name=f"cnn_norm{number}")(x)
        x = keras.layers.Dropout(0.5, name=f"cnn_dropout{number}")(keras.layers.ELU()(x))
    return keras.Model(inputs, _Scores(num_classes, "softmax", name="cnn_scores")(x), name="unary_cnn")


def create_cnn_inputs(pixels: tf.Tensor, nodes: Tensors) -> Tensors:
    """Return the CNN's inputs for M superpixels of the frames `pixels` (F, H, W, 3).

    Args:
        nodes: Each superpixel's "frame" (M,) and "centre" (M, 2), and its other features under the CNN's names.
    """
    max_coordinates = np.float32(pixels.shape[1:3]) - 1
    center, radius = nodes["centre"] / max_coordinates, (PATCH - 1) / 2 * WINDOW / PATCH / max_coordinates
    boxes = tf.concat([center - radius, center + radius], 1)
    windows = tf.image.crop_and_resize(
        pixels, boxes, nodes["frame"], (PATCH, PATCH), extrapolation_value=_GRAY
    )
    features: Tensors = {
        name: tf.cast(nodes[name], tf.float32) for name in ("words", "imagenet") if name in nodes
    }
    return {"windows": windows, "position": 2 * center - 1, **features}


def mirror_inputs(inputs: Tensors, is_mirrored: tf.Tensor) -> Tensors:
    """Flip the windows and positions horizontally where `is_mirrored` (M,) is true."""
    flips = {"windows": tf.reverse(inputs["windows"], [2]), "position": inputs["position"] * [1, -1]}
    return inputs | {name: tf.compat.v1.where(is_mirrored, flips[name], inputs[name]) for name in flips}


class SuperpixelClassifier(keras.Model):
    """Runs the frozen CNN on every superpixel of a batch of frames, and returns probabilities (B, N, L).

    Attributes:
        cnn: See `build_unary_cnn`.
        steps: The number of steps that `fit_cnn` has trained it for.
    """

    def __init__(self, num_classes: int, transfer: bool, name: str | None = None) -> None:
        super().__init__(name=name)
        self.num_classes, self.transfer = num_classes, transfer
        self.cnn = build_unary_cnn(num_classes, transfer)
        self.steps = self.add_weight((), "zeros", trainable=False, name="steps")
        self.built, self.trainable = True, False

    def call(self, inputs: Tensors) -> tf.Tensor:
        pixels, count = inputs["pixels"], inputs["centre"].shape[1]
        nodes = {name: x for name, x in inputs.items() if name != "pixels"}
        nodes["frame"] = tf.repeat(tf.range(tf.shape(pixels)[0])[:, None], count, 1)
        # Equal chunks within a frame, so that its labels do not depend on the rest of the batch.
        chunk_count = math.ceil(count / CHUNK_SIZE)
        chunk_size = math.ceil(count / chunk_count)
        order = np.arange(chunk_count * chunk_size) % count
        parts = {
            name: tf.reshape(tf.gather(x, order, axis=1), (-1, chunk_size, *x.shape[2:]))
            for name, x in nodes.items()
        }
        probabilities = tf.map_fn(
            lambda part: self.cnn(create_cnn_inputs(pixels, part), training=False),
            parts,
            fn_output_signature=tf.float32,
            parallel_iterations=1 if tf.executing_eagerly() else 2,
        )
        return tf.reshape(probabilities, (-1, chunk_count * chunk_size, self.num_classes))[:, :count]

    def compute_output_shape(self, shapes: dict[str, tuple]) -> tuple:
        return *shapes["centre"][:2], self.num_classes

    def fit_cnn(self, pixels: tf.Tensor, batches: Iterable[Tensors], steps: int) -> None:
        """Train the CNN on `steps` batches of nodes as `create_cnn_inputs` takes them, with "label" and "mirror"."""
        # A copy is trained, so that the CNN is never among the model's trainable variables.
        trainable_cnn, optimizer = (
            build_unary_cnn(self.num_classes, self.transfer),
            AnnealedAdam(_LEARNING_RATE),
        )
        trainable_cnn.set_weights(self.cnn.get_weights())
        optimizer.build(trainable_cnn.trainable_variables)
        optimizer.set_schedule(steps)

        def train_step(pixels: tf.Tensor, nodes: Tensors) -> None:
            inputs = mirror_inputs(create_cnn_inputs(pixels, nodes), nodes["mirror"])
            targets = tf.one_hot(nodes["label"], self.num_classes)
            with tf.GradientTape() as tape:
                probabilities = trainable_cnn(inputs, training=True)
                loss = keras.losses.categorical_crossentropy(
                    targets, probabilities, label_smoothing=LABEL_SMOOTHING
                )
            optimizer.apply(
                tape.gradient(loss, trainable_cnn.trainable_variables), trainable_cnn.trainable_variables
            )

        strategy = tf.distribute.get_strategy()
        step = tf.function(lambda *arguments: strategy.run(train_step, arguments), autograph=False)
        for nodes in tqdm(batches, "Unary CNN", steps, leave=False, disable=None, unit="step"):
            step(pixels, nodes)
        self.cnn.set_weights(trainable_cnn.get_weights())
        self.steps.assign(self.steps + steps)


class _Scores(keras.layers.Dense):
    copy_class_weights = layers.ClassScores.copy_class_weights
