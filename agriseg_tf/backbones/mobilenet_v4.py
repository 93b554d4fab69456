"""MobileNetV4-Conv-Small. Qin et al., "MobileNetV4: Universal models for the mobile ecosystem", 2024."""

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf.backbones.hub import standardize_images
from agriseg_tf.backbones.registry import ENCODERS
from agriseg_tf.io.paths import PathLike
from agriseg_tf.layers.convolution import ConvNorm

# Stages 0 and 1 are standard convolutions: (filters, kernel, stride).
_CONVOLUTION_STAGES = [[(32, 3, 2), (32, 1, 1)], [(96, 3, 2), (64, 1, 1)]]
# Stages 2 and 3 are inverted bottlenecks, the first of each with stride 2:
# (depthwise kernel before the expansion, expanded width, depthwise kernel after it, output width).
_BOTTLENECK_STAGES = [
    [(5, 192, 5, 96), *[(0, 192, 3, 96)] * 4, (3, 384, 0, 96)],
    [(3, 576, 3, 128), (5, 512, 5, 128), (0, 512, 5, 128), (0, 384, 5, 128), *[(0, 512, 3, 128)] * 2],
]
_STEM_AND_HEAD_PREFIXES = {"stem": ("conv_stem", "bn1"), "head": ("conv_head", "norm_head")}


class MobileNet(keras.Model):
    """RGB images (B, H, W, 3), from 0 to 255, to five feature maps at strides 2, 4, 8, 16 and 32."""

    spec = ENCODERS["mobilenetv4-small"]

    def __init__(self, name: str = "mobilenet") -> None:
        images = keras.Input((None, None, 3))
        x = ConvNorm(32, 3, 2, name="stem")(Standardize()(images))
        levels = [x]
        for stage, convolutions in enumerate(_CONVOLUTION_STAGES):
            for number, shape in enumerate(convolutions):
                x = ConvNorm(*shape, name=f"blocks.{stage}.{number}")(x)
            levels.append(x)
        for stage, blocks in enumerate(_BOTTLENECK_STAGES, len(_CONVOLUTION_STAGES)):
            for number, block in enumerate(blocks):
                x = _build_inverted_bottleneck(
                    x, *block, stride=1 if number else 2, name=f"blocks.{stage}.{number}"
                )
            levels.append(x)
        super().__init__(images, levels, name=name)

    @classmethod
    def pretrained(cls, source: PathLike | None = None) -> MobileNet:
        """Return the encoder with the weights of `source`. See `load`."""
        encoder = cls()
        encoder.load(source)
        return encoder

    def load(self, source: PathLike | None = None) -> None:
        """Load the weights of a hub model or local directory in the layout of `timm`.

        Args:
            source: The hub name or path. By default the pinned revision of `spec`.

        Raises:
            DataError: If the weights cannot be downloaded or belong to another architecture.
        """
        with self.spec.open_checkpoint(source) as arrays:
            assign_from_timm(self, arrays)


def assign_from_timm(model: keras.Model, arrays: dict[str, np.ndarray]) -> None:
    """Assign `arrays` to the model's `ConvNorm` layers, whose names are those of the blocks in `timm`."""
    for layer in model.layers:
        if isinstance(layer, ConvNorm):
            name = layer.name
            norm = f"{name}.bn" if f"{name}.bn.bias" in arrays else f"{name}.bn1"
            assign_convolution(layer, arrays, *_STEM_AND_HEAD_PREFIXES.get(name, (f"{name}.conv", norm)))


def assign_convolution(layer: ConvNorm, arrays: dict[str, np.ndarray], convolution: str, norm: str) -> None:
    """Assign the PyTorch arrays with the prefixes `convolution` and `norm` to `layer`."""
    kernel = arrays[f"{convolution}.weight"]
    layer.kernel.assign(kernel.transpose((2, 3, 1, 0) if layer.filters else (2, 3, 0, 1)))
    layer.scale.assign(arrays[f"{norm}.weight"])
    layer.offset.assign(arrays[f"{norm}.bias"])
    layer.mean.assign(arrays[f"{norm}.running_mean"])
    layer.variance.assign(arrays[f"{norm}.running_var"])


def _build_inverted_bottleneck(
    inputs: keras.KerasTensor,
    first_kernel_size: int,
    expanded_channels: int,
    second_kernel_size: int,
    filters: int,
    *,
    stride: int,
    name: str,
) -> keras.KerasTensor:
    x = (
        ConvNorm(None, first_kernel_size, relu=False, name=f"{name}.dw_start")(inputs)
        if first_kernel_size
        else inputs
    )
    x = ConvNorm(expanded_channels, 1, name=f"{name}.pw_exp")(x)
    if second_kernel_size:
        x = ConvNorm(None, second_kernel_size, stride, name=f"{name}.dw_mid")(x)
    x = ConvNorm(filters, 1, relu=False, name=f"{name}.pw_proj")(x)
    return x if stride > 1 else x + inputs


class Standardize(keras.layers.Layer):
    """Applies `standardize_images`."""

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return standardize_images(images)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape
