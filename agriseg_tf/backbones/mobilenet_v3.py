"""MobileNetV3-Large. Howard et al., "Searching for MobileNetV3", 2019."""

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf.backbones.mobilenet_v4 import Standardize, assign_convolution
from agriseg_tf.backbones.registry import ENCODERS
from agriseg_tf.io.paths import PathLike
from agriseg_tf.layers.convolution import ConvNorm

# Stages 1 to 5, as the stride of the first block and each block's
# (expanded width, depthwise kernel, width of the excitation or 0, output width).
_STAGES = [
    (2, [(64, 3, 0, 24), (72, 3, 0, 24)]),
    (2, [(72, 5, 24, 40), *[(120, 5, 32, 40)] * 2]),
    (2, [(240, 3, 0, 80), (200, 3, 0, 80), *[(184, 3, 0, 80)] * 2]),
    (1, [(480, 3, 120, 112), (672, 3, 168, 112)]),
    (2, [(672, 5, 168, 160), *[(960, 5, 240, 160)] * 2]),
]
_FIRST_WITH_SWISH = 3
_NORMS = {"conv_pw": "bn1", "conv_dw": "bn2", "conv_pwl": "bn3"}
_FIRST_NORMS = {
    "conv_stem": "bn1",
    "blocks.0.0.conv_dw": "blocks.0.0.bn1",
    "blocks.0.0.conv_pw": "blocks.0.0.bn2",
}


class MobileNetV3(keras.Model):
    """RGB images (B, H, W, 3), from 0 to 255, to five feature maps at strides 2, 4, 8, 16 and 32."""

    spec = ENCODERS["mobilenetv3-large"]

    def __init__(self, name: str = "mobilenet_v3") -> None:
        images = keras.Input((None, None, 3))
        x = _HardSwish()(ConvNorm(16, 3, 2, relu=False, name="conv_stem")(Standardize()(images)))
        x += ConvNorm(16, 1, relu=False, name="blocks.0.0.conv_pw")(
            ConvNorm(None, name="blocks.0.0.conv_dw")(x)
        )
        levels = []
        for stage, (stride, blocks) in enumerate(_STAGES, 1):
            levels += [x] * (stride > 1)
            for number, block in enumerate(blocks):
                output = _build_block(
                    x, *block, 1 if number else stride, stage >= _FIRST_WITH_SWISH, f"blocks.{stage}.{number}"
                )
                x = output + x if number else output
        super().__init__(images, [*levels, x], name=name)

    def load(self, source: PathLike | None = None) -> None:
        """Load the weights of a hub model or local directory in the layout of `timm`.

        Args:
            source: The hub name or path. By default the pinned revision of `spec`.

        Raises:
            DataError: If the weights cannot be downloaded or belong to another architecture.
        """
        with self.spec.open_checkpoint(source) as arrays:
            for layer in self.layers:
                if isinstance(layer, _Excitation):
                    layer.load_weights_from(arrays)
                elif isinstance(layer, ConvNorm):
                    block, _, convolution = layer.name.rpartition(".")
                    norm = _FIRST_NORMS.get(layer.name) or f"{block}.{_NORMS[convolution]}"
                    assign_convolution(layer, arrays, layer.name, norm)


def _build_block(
    x: keras.KerasTensor,
    expanded_channels: int,
    kernel_size: int,
    squeezed: int,
    filters: int,
    stride: int,
    use_swish: bool,
    name: str,
) -> keras.KerasTensor:
    for layer in (
        ConvNorm(expanded_channels, 1, relu=not use_swish, name=f"{name}.conv_pw"),
        ConvNorm(None, kernel_size, stride, relu=not use_swish, name=f"{name}.conv_dw"),
    ):
        x = _HardSwish()(layer(x)) if use_swish else layer(x)
    if squeezed:
        x = _Excitation(squeezed, f"{name}.se")(x)
    return ConvNorm(filters, 1, relu=False, name=f"{name}.conv_pwl")(x)


class _HardSwish(keras.layers.Layer):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        # In the form that oneDNN fuses with a convolution.
        return x * (1 / 6) * tf.nn.relu6(x + 3.0)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape


class _Excitation(keras.layers.Layer):
    """A frozen squeeze-and-excitation block. No gradient flows through its channel gates."""

    def __init__(self, squeezed: int, name: str) -> None:
        super().__init__(name=name, trainable=False)
        self.squeezed = squeezed

    def build(self, shape: tuple) -> None:
        kernel_shapes = (shape[-1], self.squeezed), (self.squeezed, shape[-1])
        self.kernels = [self.add_weight((1, 1, *pair), trainable=False) for pair in kernel_shapes]
        self.biases = [self.add_weight(pair[1:], "zeros", trainable=False) for pair in kernel_shapes]

    def load_weights_from(self, arrays: dict[str, np.ndarray]) -> None:
        for part, kernel, bias in zip(("reduce", "expand"), self.kernels, self.biases, strict=True):
            kernel.assign(arrays[f"{self.name}.conv_{part}.weight"].transpose(2, 3, 1, 0))
            bias.assign(arrays[f"{self.name}.conv_{part}.bias"])

    def call(self, x: tf.Tensor) -> tf.Tensor:
        def apply_dense(index: int, means: tf.Tensor) -> tf.Tensor:
            return tf.nn.bias_add(tf.nn.conv2d(means, self.kernels[index], 1, "VALID"), self.biases[index])

        gates = apply_dense(1, tf.nn.relu(apply_dense(0, tf.reduce_mean(x, (1, 2), keepdims=True))))
        return x * tf.stop_gradient(tf.nn.relu6(gates + 3.0) * (1 / 6))

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape
