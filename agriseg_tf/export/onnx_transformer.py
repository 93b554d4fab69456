"""DINOv2's transformer blocks as ONNX nodes.

The Keras layer computes attention one head at a time and normalizes in elementary ops, which suits oneDNN but converts
to thousands of nodes that no runtime fuses. These nodes compute the same function with fused operators.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from agriseg_tf.backbones import DinoV2
from agriseg_tf.backbones.dinov2 import NORMALIZATION_EPSILON
from agriseg_tf.backbones.windowed_attention import AttentionTiles
from agriseg_tf.export.onnx_builder import CONTRIB_DOMAIN, OnnxGraphBuilder
from agriseg_tf.inference.graph import Tensors
from agriseg_tf.resizing import get_spatial_size

_TOKENS, _PATCH_INDICES = "encoder_tokens", "encoder_patch_indices"
_POOLING_MATRIX, _ATTENTION_BIAS = "encoder_pooling_matrix", "encoder_attention_bias"

# Transpositions of (tiles, tokens, heads, channels).
HEADS_FIRST, HEADS_FIRST_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)


class DenseWeights(NamedTuple):
    """The kernel (inputs, outputs) and bias of a dense layer."""

    kernel: np.ndarray
    bias: np.ndarray


class BlockWeights(NamedTuple):
    """The dense layers of one transformer block, with its normalization and attention scales folded in."""

    query: DenseWeights
    key: DenseWeights
    value: DenseWeights
    projection: DenseWeights
    expansion: DenseWeights
    contraction: DenseWeights


def compute_transformer_inputs(encoder: DinoV2, patch_grid: tf.Tensor) -> Tensors:
    """Build the tensors that `TransformerBuilder`'s nodes read, from the result of `encoder.embed_patches`."""
    size = get_spatial_size(patch_grid[None])
    if not encoder.tiled:
        tokens = tf.concat([encoder.class_token, tf.reshape(patch_grid, [-1, encoder.width])], 0)
        return {_TOKENS: tokens[None], _PATCH_INDICES: tf.range(1, size[0] * size[1] + 1)}
    tiles = AttentionTiles(size[0], size[1])
    tokens = tiles.split_grid(patch_grid, encoder.class_token.value)
    return {
        _TOKENS: tiles.group_by_tile(tokens),
        _PATCH_INDICES: tf.reshape(tiles.merge_tiles(tf.range(tf.shape(tokens)[0])), [-1]),
        _POOLING_MATRIX: tiles.pooling_matrix,
        _ATTENTION_BIAS: tiles.bias[:, None],
    }


class TransformerBuilder(OnnxGraphBuilder):
    """Builds the blocks in float32. Tokens have the shape (tiles, tokens, channels).

    Args:
        encoder: The encoder whose weights are used.
        use_contrib_ops: Use ONNX Runtime's fused attention, which never stores the entire attention matrix.

    Attributes:
        activations: The tensors whose ranges quantization needs, by block index and name.
    """

    def __init__(self, encoder: DinoV2, use_contrib_ops: bool = False) -> None:
        super().__init__("encoder")
        self._encoder, self._use_contrib_ops = encoder, use_contrib_ops
        self.activations: dict[tuple[int, str], str] = {}

    def add_blocks(self) -> str:
        """Add all blocks, and return the patches' features (patches, channels), as `assemble_features` does."""
        encoder, tokens, features = self._encoder, _TOKENS, []
        for index, block in enumerate(encoder.blocks):
            kernels, biases = (
                [variable.numpy() for variable in group] for group in (block.kernels, block.biases)
            )
            weights = BlockWeights(
                *map(DenseWeights, np.split(kernels[0], 3, 1), np.split(biases[0], 3)),
                *map(DenseWeights, kernels[1:], biases[1:]),
            )
            tokens = self.add_node("Add", tokens, self._add_attention(tokens, weights, index))
            tokens = self.add_node("Add", tokens, self._add_mlp(tokens, weights, index))
            if index + 1 in encoder.taps:
                flat_tokens = self.add_node("Reshape", tokens, np.array([-1, encoder.width]))
                features.append(self._add_normalization(self.add_node("Gather", flat_tokens, _PATCH_INDICES)))
        return self.add_node("Concat", *features, axis=1)

    def _add_attention(self, tokens: str, weights: BlockWeights, index: int) -> str:
        normalized = self._add_normalization(tokens)
        query, key, value = (self._add_dense(normalized, dense) for dense in weights[:3])
        context = self._add_context(query, key, value)
        self._record_activations(index, attention_input=normalized, query=query, key=key, context=context)
        return self._add_dense(context, weights.projection)

    def _add_context(self, query: str, key: str, value: str) -> str:
        if self._use_contrib_ops and not self._encoder.tiled:
            options = {"num_heads": self._encoder.spec.heads, "scale": 1.0}
            return self.add_node("MultiHeadAttention", query, key, value, domain=CONTRIB_DOMAIN, **options)
        logits = self.add_node(
            "MatMul",
            self._split_heads(query, HEADS_FIRST),
            self._split_heads(self._append_pooled_tokens(key), HEADS_FIRST_TRANSPOSED),
        )
        values = self._split_heads(self._append_pooled_tokens(value), HEADS_FIRST)
        return self._merge_heads(self.add_node("MatMul", self._add_softmax(logits), values))

    def _add_mlp(self, tokens: str, weights: BlockWeights, index: int) -> str:
        normalized = self._add_normalization(tokens)
        hidden = self._add_gelu(self._add_dense(normalized, weights.expansion))
        self._record_activations(index, mlp_input=normalized, hidden=hidden)
        return self._add_dense(hidden, weights.contraction)

    def _record_activations(self, index: int, **tensors: str) -> None:
        self.activations |= {(index, name): tensor for name, tensor in tensors.items()}

    def _add_dense(self, inputs: str, weights: DenseWeights) -> str:
        return self.add_node("Add", self.add_node("MatMul", inputs, weights.kernel), weights.bias)

    def _add_normalization(self, tokens: str, *gain_and_offset: np.ndarray) -> str:
        parameters = gain_and_offset or (np.ones(self._encoder.width),)
        return self.add_node("LayerNormalization", tokens, *parameters, epsilon=NORMALIZATION_EPSILON)

    def _add_gelu(self, inputs: str) -> str:
        # The pattern that ONNX Runtime and TensorRT fuse. ONNX has its own Gelu only from opset 20.
        erf = self.add_node("Erf", self.add_node("Div", inputs, np.sqrt(np.float32(2))))
        product = self.add_node("Mul", inputs, self.add_node("Add", erf, np.float32(1)))
        return self.add_node("Mul", product, np.float32(0.5))

    def _add_softmax(self, logits: str) -> str:
        return self.add_node(
            "Softmax", self.add_node("Add", logits, _ATTENTION_BIAS) if self._encoder.tiled else logits
        )

    def _append_pooled_tokens(self, keys: str) -> str:
        """Do what `AttentionTiles.append_pooled_tokens` does, if the encoder is tiled."""
        if not self._encoder.tiled:
            return keys
        pooled = self.add_node("MatMul", _POOLING_MATRIX, keys)
        pooled = self.add_node("Reshape", pooled, np.array([1, -1, self._encoder.width]))
        repeats = self.add_node("Concat", self.add_node("Shape", keys, end=1), np.array([1, 1]), axis=0)
        return self.add_node("Concat", keys, self.add_node("Tile", pooled, repeats), axis=1)

    def _split_heads(self, tokens: str, permutation: tuple[int, ...]) -> str:
        heads = self.add_node("Reshape", tokens, np.array([0, 0, self._encoder.spec.heads, -1]))
        return self.add_node("Transpose", heads, perm=permutation)

    def _merge_heads(self, heads: str) -> str:
        return self.add_node(
            "Reshape", self.add_node("Transpose", heads, perm=HEADS_FIRST), np.array([0, 0, -1])
        )
