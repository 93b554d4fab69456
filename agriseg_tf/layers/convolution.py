"""The convolution block that the fine-tuned encoders and the decoders use."""

import keras
import tensorflow as tf

from agriseg_tf.distributed import apply_synchronized_batch_norm, is_replicated

_EPSILON = 1e-5
_MOMENTUM = 0.9


class ConvNorm(keras.layers.Layer):
    """Convolution, batch normalisation and ReLU.

    Training uses TensorFlow's fused batch normalisation. Inference folds the normalisation into the kernel.

    Args:
        filters: The number of output channels, or None for a depthwise convolution.
        size, stride: Of the square kernel. Padding is symmetric, as in PyTorch.
        relu: Whether to apply the ReLU.
    """

    def __init__(
        self,
        filters: int | None,
        size: int = 3,
        stride: int = 1,
        *,
        relu: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.filters, self.size, self.stride, self.relu = filters, size, stride, relu
        self.learning_rate_multiplier: float | None = None

    def build(self, shape: tuple) -> None:
        self.kernel = self.add_weight((self.size, self.size, shape[-1], self.filters or 1), name="kernel")
        channels = (self.filters or shape[-1],)
        self.scale = self.add_weight(channels, "ones", name="scale")
        self.offset = self.add_weight(channels, "zeros", name="offset")
        self.mean = self.add_weight(channels, "zeros", trainable=False, aggregation="mean", name="mean")
        self.variance = self.add_weight(
            channels, "ones", trainable=False, aggregation="mean", name="variance"
        )

    def enable_fine_tuning(self, learning_rate_multiplier: float) -> None:
        """Scale this layer's updates by `learning_rate_multiplier`, and freeze its normalisation statistics.

        The statistics of a few crops differ too much from ImageNet's, and from those of a full frame.
        """
        self.learning_rate_multiplier = learning_rate_multiplier

    def get_update_multipliers(self) -> list[tuple[keras.Variable, float]]:
        """Return each weight whose optimizer updates are scaled, paired with its multiplier."""
        if self.learning_rate_multiplier is None or not self.trainable:
            return []
        norm_multiplier = min(1.0, 5 * self.learning_rate_multiplier)
        return [
            (self.kernel, self.learning_rate_multiplier),
            (self.scale, norm_multiplier),
            (self.offset, norm_multiplier),
        ]

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if training and self.trainable and self.learning_rate_multiplier is None:
            normalize = apply_synchronized_batch_norm if is_replicated() else tf.compat.v1.nn.fused_batch_norm
            x, mean, variance = normalize(
                self._apply_convolution(x, self.kernel, training=True),
                *(weight.value for weight in (self.scale, self.offset, self.mean, self.variance)),
                epsilon=_EPSILON,
                exponential_avg_factor=1 - _MOMENTUM,
            )
            self.mean.assign(mean)
            self.variance.assign(variance)
        else:
            gain = self.scale * tf.math.rsqrt(self.variance + _EPSILON)
            if training and self._is_large_depthwise:
                # If a bias followed, oneDNN would fuse it with this convolution and abort on the explicit padding.
                x = self._apply_convolution(x, self.kernel, training) * gain
            else:
                x = self._apply_convolution(
                    x, self.kernel * (gain if self.filters else gain[:, None]), training
                )
            x = tf.nn.bias_add(x, self.offset - self.mean * gain)
        return tf.nn.relu(x) if self.relu else x

    @property
    def _is_large_depthwise(self) -> bool:
        return not self.filters and self.size > 3

    def _apply_convolution(self, x: tf.Tensor, kernel: tf.Tensor, training: bool = False) -> tf.Tensor:
        convolve = tf.nn.conv2d if self.filters else tf.compat.v1.nn.depthwise_conv2d_native
        strides = [1, self.stride, self.stride, 1]
        padding = [[0, 0], [self.size // 2] * 2, [self.size // 2] * 2, [0, 0]]
        # Explicit padding avoids a padded copy, but its gradient does not use oneDNN. That is slower, except for
        # large depthwise kernels, where oneDNN's gradient takes eight times as long.
        if self._is_large_depthwise if training else self.filters and self.stride > 1:
            return convolve(x, kernel, strides, padding)
        if self.stride > 1:
            return convolve(tf.pad(x, padding), kernel, strides, "VALID")
        return convolve(x, kernel, strides, "SAME")

    def compute_output_shape(self, shape: tuple) -> tuple:
        lengths = (length and -(-length // self.stride) for length in shape[1:3])
        return shape[0], *lengths, self.filters or shape[-1]
