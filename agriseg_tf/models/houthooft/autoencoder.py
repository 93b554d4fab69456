"""Houthooft's end-to-end convolutional autoencoder, layer for layer."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf import layers
from agriseg_tf.classes import ClassSet
from agriseg_tf.errors import UsageError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.models.base import Outputs
from agriseg_tf.models.grid_model import GridModel
from agriseg_tf.models.houthooft.hourglass import Hourglass
from agriseg_tf.models.houthooft.transfer import add_transfer_stage
from agriseg_tf.models.presets.config import GridLoss, ModelPreset, Tensors, create_resize_stages
from agriseg_tf.pipeline import augmentation
from agriseg_tf.pipeline.crop_sampler import SamplingConfig
from agriseg_tf.pipeline.transforms import TEACHER, Sample
from agriseg_tf.resizing import WorkingSize, get_spatial_size

# The first dense layer has 256 weights for every pixel.
MAX_PIXELS = 480 * 960
_L2 = 1e-5
# The stride of the bottleneck in pixels, and the (rows, columns) of bottleneck cells that a training step decodes.
_CELL = 16
_WINDOW = 10, 16


@keras.saving.register_keras_serializable(package="agriseg_tf")
class Autoencoder(GridModel):
    """Four convolutions, a dense bottleneck and four transposed convolutions, with skip connections between them.

    It classifies each pixel independently, and trains by weighted cross-entropy with an L2 penalty. Calling the model
    returns {"unary": the negated logits}. It does not need the compiled op.

    Args:
        classes, class_frequencies: As for `DeepSSVM`.
        image_size: The (height, width) to which every image is resized: (320, 640) by default, and rounded to
            multiples of 16. The weight count, 57 million at that size, grows with the area.
        weights: For the ImageNet classifier: "pretrained", a hub model's name, a local directory, or None.
        transfer: Concatenates that classifier's outputs for a grid of windows to the bottleneck.

    Raises:
        UsageError: If an argument is invalid, or the area of `image_size` exceeds that of 480×960.

    Example:
        >>> from agriseg_tf.data import synthetic
        >>> data = synthetic(4, 1, 1)
        >>> model = Autoencoder(data.classes, data.class_frequencies(), image_size=(32, 64))
        >>> model.predictor(data.frames("test")[0].image()[None]).labels.shape
        (1, 160, 320)
    """

    family = "autoencoder"

    def __init__(
        self,
        classes: ClassSet,
        class_frequencies: ArrayLike | None = None,
        *,
        image_size: tuple[int, int] | None = None,
        weights: PathLike | None = "pretrained",
        transfer: bool = False,
        name: str | None = None,
    ) -> None:
        network = AutoencoderNetwork()
        preset = ModelPreset(
            size=WorkingSize(320 * 640, _CELL, fixed=(320, 640)),
            create_stages=create_resize_stages,
            build_network=network,
            build_pairwise_terms=None,
            sampling=SamplingConfig(postprocess=_add_decoding_window),
            loss=GridLoss(weight_power=0.5),
            batch_size=4,
            learning_rate=1.5e-3,
            steps=550,
            has_size_dependent_weights=True,
        )
        preset = add_transfer_stage(preset, _CELL) if transfer else preset
        preset = replace(preset, size=preset.size.with_fixed_size(image_size))
        super().__init__(classes, class_frequencies, preset, weights, name)
        self.transfer, self._network = transfer, network

    def run_network(self, sample: Tensors, training: bool | None) -> Outputs:
        if "corner" not in sample:
            return super().run_network(sample, training)
        return {"unary": self._network.compute_window_unary(sample)}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"transfer": self.transfer}


class AutoencoderNetwork:
    """The autoencoder's network. It keeps its layers, so that training can decode one window of each frame.

    The dense layers need full frames, but decoding is most of the cost and neighbouring pixels give similar gradients.
    """

    def __call__(self, inputs: Tensors, num_classes: int, size: WorkingSize) -> tuple[keras.KerasTensor, ...]:
        height, width = self._size = size((1, 1))
        if height * width > MAX_PIXELS:
            raise UsageError(
                f"The image size is {height}x{width}, but the autoencoder's dense layers grow with "
                "it, so its area must be at most that of 480x960. Images of any size are resized to it."
            )
        penalty = {"kernel_regularizer": _SquaredNorm(_L2)}
        # Adam updates all 102,400 weights of a unit at once, which without this gain would saturate it in one step.
        gain = min(1.0, 4 * _CELL**2 / (height * width))
        self._hourglass = Hourglass(self._size, (16, 32, 64, 128), (128, 64, 32, 16), gain, **penalty)
        self._last = keras.layers.Conv2D(16, 3, padding="same", activation="elu", name="last", **penalty)
        self._scores = layers.ClassScores(num_classes, name="unary")
        x = self._last(
            self._hourglass.decode_levels(
                *self._hourglass.encode_pixels(inputs["pixels"], inputs.get("imagenet"))
            )
        )
        return self._scores(x), x

    def compute_window_unary(self, sample: Tensors) -> tf.Tensor:
        """Return the unaries of the window of each frame that starts at the sample's "corner"."""
        span, windows = get_spatial_size(sample["images"]), []
        for level in self._hourglass.encode_pixels(sample["pixels"], sample.get("imagenet")):
            stride = self._size[0] // level.shape[1]
            windows.append(
                _crop_windows(level, sample["corner"] // stride, (span[0] // stride, span[1] // stride))
            )
        return self._scores(self._last(self._hourglass.decode_levels(*windows)))


def _add_decoding_window(
    sample: Sample, class_weights: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Crop the sample's "images" and targets to one random window, and record its origin as "corner"."""
    span = np.minimum(sample["mask"].shape, np.multiply(_WINDOW, _CELL))
    corner = (
        np.round(
            augmentation.sample_crop_corner(sample["mask"], tuple(span), class_weights, rng) / _CELL
        ).astype(np.int32)
        * _CELL
    )
    window = tuple(map(slice, corner, corner + span))
    targets = {name: sample[name][window] for name in ("mask", TEACHER) if name in sample}
    return sample | {"corner": corner, "images": sample["pixels"][window], **targets}


def _crop_windows(feature_maps: tf.Tensor, corners: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Crop a window of `size` from each feature map of (B, H, W, C), at that map's entry in `corners`."""
    offsets = np.pad(np.moveaxis(np.indices(size, np.int32), 0, -1), [(0, 0), (0, 0), (1, 0)])
    starts = tf.concat([tf.range(tf.shape(feature_maps)[0])[:, None], corners], 1)
    return tf.gather_nd(feature_maps, starts[:, None, None] + offsets)


class _SquaredNorm(keras.regularizers.L2):
    """Keras's L2 penalty, computed in one pass over the 57 million weights instead of three."""

    def __call__(self, weights: tf.Tensor) -> tf.Tensor:
        return 2 * self.l2 * tf.nn.l2_loss(weights)
