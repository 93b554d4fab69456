"""DINOv2's transformer blocks with static int8 quantization, for ONNX Runtime on a CPU.

The dense layers and the attention logits are int8 products. An activation has a single scale in such a product,
but a few of its channels have far wider ranges than the rest. So each channel is centered and rescaled first, by
folding that into the preceding layer and its inverse into the next, as in Xiao et al., "SmoothQuant", 2023.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agriseg_tf.backbones import DinoV2
from agriseg_tf.export.onnx_builder import CONTRIB_DOMAIN
from agriseg_tf.export.onnx_transformer import (
    HEADS_FIRST,
    HEADS_FIRST_TRANSPOSED,
    BlockWeights,
    DenseWeights,
    TransformerBuilder,
)
from agriseg_tf.export.quantization import ChannelStats

# Without VNNI, x86 sums two uint8 × int8 products in 16 bits, which 7-bit signed operands cannot overflow.
_MAX_SIGNED = 63
_MAX_UNSIGNED, _ZERO_POINT = 255, 128
_MAX_CENTERED = _MAX_UNSIGNED - _ZERO_POINT
_GELU_MINIMUM = -0.17
_EPSILON = 1e-6


class _QuantizedTensor(NamedTuple):
    """A uint8 tensor that represents `(tensor - zero_point) * scale + offset`, whose calibrated mean is `mean`."""

    name: str
    scale: np.ndarray
    offset: np.ndarray
    mean: np.ndarray
    zero_point: int = _ZERO_POINT


class Int8TransformerBuilder(TransformerBuilder):
    """Builds the blocks in int8.

    Args:
        encoder: The encoder whose weights are quantized.
        stats: The calibration of each of `TransformerBuilder.activations`.
    """

    def __init__(self, encoder: DinoV2, stats: Mapping[tuple[int, str], ChannelStats]) -> None:
        super().__init__(encoder)
        self._stats = stats

    def _add_attention(self, tokens: str, weights: BlockWeights, index: int) -> str:
        kernel = np.concatenate([dense.kernel for dense in weights[:3]], 1)
        inputs = self._add_quantized_normalization(tokens, self._stats[index, "attention_input"], kernel)
        probabilities = self._add_softmax(self._add_logits(inputs, weights, index))

        # The product with the values stays in float32. In int8 it is no faster, since the probabilities need a
        # conversion, and those below 1/510 round to 0. The values are scaled so that the product needs no rescaling.
        stats = self._stats[index, "context"]
        scale = _compute_smoothing_scale(stats, weights.projection.kernel)
        values = self._append_pooled_tokens(self._add_int8_dense(inputs, weights.value, scale, stats.center))
        context = self.add_node("MatMul", probabilities, self._split_heads(values, HEADS_FIRST))
        context = self._merge_heads(self._add_quantization(context, np.uint8(_ZERO_POINT)))
        return self._add_int8_dense(
            _QuantizedTensor(context, scale, stats.center, stats.mean), weights.projection
        )

    def _add_logits(self, inputs: _QuantizedTensor, weights: BlockWeights, index: int) -> str:
        query_stats, key_stats = self._stats[index, "query"], self._stats[index, "key"]
        query_extent = np.maximum(np.maximum(query_stats.maximum, -query_stats.minimum), _EPSILON)
        # Moving a factor between a query channel and its key channel leaves the logits unchanged.
        balance = np.sqrt(np.maximum(key_stats.radius, _EPSILON) / query_extent)
        extent = (query_extent * balance).max()
        query_step, key_step = extent / _MAX_CENTERED, extent / _MAX_SIGNED
        queries = self._add_int8_dense(inputs, weights.query, query_step / balance)
        # Centering the keys adds a constant to each row of logits, which softmax ignores.
        keys = self._add_int8_dense(inputs, weights.key, key_step * balance, key_stats.center)
        return self._add_int8_product(
            self._split_heads(self._add_quantization(queries, np.uint8(_ZERO_POINT)), HEADS_FIRST),
            self._split_heads(
                self._add_quantization(self._append_pooled_tokens(keys), np.int8(0)), HEADS_FIRST_TRANSPOSED
            ),
            np.float32(query_step * key_step),
            _ZERO_POINT,
        )

    def _add_mlp(self, tokens: str, weights: BlockWeights, index: int) -> str:
        inputs = self._add_quantized_normalization(
            tokens, self._stats[index, "mlp_input"], weights.expansion.kernel
        )
        hidden = self._add_gelu(self._add_int8_dense(inputs, weights.expansion))
        # Per-channel factors cannot be folded through GELU, so all of its channels share one scale.
        stats = self._stats[index, "hidden"]
        step = (max(stats.maximum.max(), 0) - _GELU_MINIMUM) / (_MAX_UNSIGNED - 1)
        zero_point = int(np.ceil(-_GELU_MINIMUM / step))
        hidden = self._add_quantization(hidden, np.uint8(zero_point), step)
        scale, offset = np.full_like(stats.mean, step), np.zeros_like(stats.mean)
        return self._add_int8_dense(
            _QuantizedTensor(hidden, scale, offset, stats.mean, zero_point), weights.contraction
        )

    def _add_quantized_normalization(
        self, tokens: str, stats: ChannelStats, next_kernel: np.ndarray
    ) -> _QuantizedTensor:
        scale = _compute_smoothing_scale(stats, next_kernel)
        normalized = self._add_normalization(tokens, 1 / scale, -stats.center / scale)
        return _QuantizedTensor(
            self._add_quantization(normalized, np.uint8(_ZERO_POINT)), scale, stats.center, stats.mean
        )

    def _add_int8_dense(
        self,
        inputs: _QuantizedTensor,
        weights: DenseWeights,
        output_scale: np.ndarray | float = 1.0,
        output_offset: np.ndarray | float = 0.0,
    ) -> str:
        """Return float32 `(inputs @ kernel + bias - output_offset) / output_scale`."""
        kernel = inputs.scale[:, None] * weights.kernel
        kernel_scale = np.maximum(np.abs(kernel).max(0), _EPSILON**2) / _MAX_SIGNED
        quantized_kernel = np.round(kernel / kernel_scale)
        # The bias absorbs the mean effect of the kernel's rounding error.
        rounding_bias = (
            (inputs.mean - inputs.offset) / inputs.scale @ (kernel - quantized_kernel * kernel_scale)
        )
        bias = weights.bias + inputs.offset @ weights.kernel + rounding_bias
        return self._add_int8_product(
            inputs.name,
            quantized_kernel.astype(np.int8),
            kernel_scale / output_scale,
            inputs.zero_point,
            (bias - output_offset) / output_scale,
        )

    def _add_int8_product(
        self,
        left: str,
        right: str | np.ndarray,
        scale: np.ndarray | np.float32,
        left_zero_point: int,
        bias: np.ndarray | str = "",
    ) -> str:
        """Return float32 `(left - left_zero_point) @ right * scale + bias`, for uint8 `left` and int8 `right`."""
        operands = left, right, np.float32(1), scale, np.uint8(left_zero_point), "", bias
        return self.add_node("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN)

    def _add_quantization(self, values: str, zero_point: np.generic, step: float = 1.0) -> str:
        return self.add_node("QuantizeLinear", values, np.float32(step), zero_point)


def _compute_smoothing_scale(stats: ChannelStats, next_kernel: np.ndarray) -> np.ndarray:
    """Return each channel's quantization step, which splits its range evenly between it and `next_kernel`'s row."""
    radius = np.maximum(stats.radius, _EPSILON)
    scale = np.sqrt(radius / np.maximum(np.abs(next_kernel).max(1), _EPSILON))
    return scale * (radius / scale).max() / _MAX_CENTERED
