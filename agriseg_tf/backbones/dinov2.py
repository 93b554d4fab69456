"""DINOv2, frozen. Oquab et al., "DINOv2: Learning robust visual features without supervision", 2024."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf.backbones.hub import standardize_images
from agriseg_tf.backbones.registry import ENCODERS
from agriseg_tf.backbones.windowed_attention import AttentionTiles
from agriseg_tf.io.paths import PathLike
from agriseg_tf.resizing import get_spatial_size

PATCH_SIZE = 14
NORMALIZATION_EPSILON = 1e-6
_DEPTH = 12
_PRETRAINED_GRID_SIZE = 37


class _HubBackedLayer(keras.layers.Layer):
    """A frozen layer whose weights can be excluded from a saved file and loaded from the hub instead."""

    is_serialized = True

    def save_own_variables(self, store: Any) -> None:
        if self.is_serialized:
            super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        if self.is_serialized:
            super().load_own_variables(store)
        self.is_serialized = True


class DinoV2(_HubBackedLayer):
    """RGB images (B, 14h, 14w, 3) to patch features (B, h, w, `width` × `len(taps)`).

    The features are the outputs of the selected blocks, each normalised to zero mean and unit variance per patch.

    Args:
        taps: The blocks whose outputs are returned, numbered from 1 to 12.
        encoder: A key of `ENCODERS`.
        tiled: Computes attention in tiles, which is faster and approximate. See `windowed_attention`.
    """

    def __init__(
        self,
        taps: Sequence[int] = (_DEPTH,),
        name: str = "dinov2",
        *,
        encoder: str = "dinov2-small",
        tiled: bool = False,
    ) -> None:
        super().__init__(name=name, trainable=False)
        self.taps, self.spec, self.tiled = tuple(taps), ENCODERS[encoder], tiled
        self.width = width = self.spec.width
        self.patch_kernel = self.add_weight((PATCH_SIZE * PATCH_SIZE * 3, width), "zeros", trainable=False)
        self.positions = self.add_weight(
            (_PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE, width), "zeros", trainable=False
        )
        self.class_token = self.add_weight((1, width), "zeros", trainable=False)
        self.blocks = [_Block(width, self.spec.heads) for _ in range(max(self.taps))]
        self.built = True

    @classmethod
    def pretrained(cls, taps: Sequence[int] = (_DEPTH,), source: PathLike | None = None) -> DinoV2:
        """Return a ViT-S/14 with the weights of `source`. See `load`."""
        encoder = cls(taps)
        encoder.load(source)
        return encoder

    def load(self, source: PathLike | None = None) -> None:
        """Load the weights of a hub model or local directory in the layout of `transformers`.

        Args:
            source: The hub name or path. By default the pinned revision of `spec`.

        Raises:
            DataError: If the weights cannot be downloaded or belong to another architecture.
        """
        with self.spec.open_checkpoint(source) as arrays:
            patch_prefix = "embeddings.patch_embeddings.projection."
            positions = arrays["embeddings.position_embeddings"][0]
            self.patch_kernel.assign(
                arrays[patch_prefix + "weight"].transpose(2, 3, 1, 0).reshape(-1, self.width)
            )
            self.positions.assign(positions[1:].reshape(self.positions.shape) + arrays[patch_prefix + "bias"])
            self.class_token.assign(arrays["embeddings.cls_token"][0] + positions[:1])
            for number, block in enumerate(self.blocks):
                prefix = f"encoder.layer.{number}."
                block.load_weights_from({key.removeprefix(prefix): array for key, array in arrays.items()})

    def exclude_from_serialization(self) -> None:
        """Exclude these weights from the next file that is saved or loaded."""
        for layer in (self, *self.blocks):
            layer.is_serialized = False

    def call(self, images: tf.Tensor, precision: str = "float32") -> tf.Tensor:
        """`precision` is the dtype of the matrix products in the blocks. The residual stream stays float32."""
        if images.shape[0] == 1:
            return self._encode_image(images, precision)[None]
        # One image at a time, so that attention stays in the CPU cache and memory does not grow with the batch.
        features = tf.map_fn(
            lambda image: self._encode_image(image[None], precision), images, parallel_iterations=1
        )
        return tf.ensure_shape(features, self.compute_output_shape(tuple(images.shape)))

    def _encode_image(self, image: tf.Tensor, precision: str) -> tf.Tensor:
        return self.assemble_features(self.run_blocks(self.embed_patches(image), precision))

    def embed_patches(self, image: tf.Tensor) -> tf.Tensor:
        """Map one image (1, 14h, 14w, 3) to its patch tokens (h, w, `width`), with position embeddings added."""
        size = get_spatial_size(image)
        rows, columns = size[0] // PATCH_SIZE, size[1] // PATCH_SIZE
        patches = tf.nn.space_to_depth(standardize_images(image), PATCH_SIZE)
        tokens = tf.matmul(tf.reshape(patches, [-1, PATCH_SIZE * PATCH_SIZE * 3]), self.patch_kernel)
        positions = _create_bicubic_matrix(rows) @ tf.reshape(self.positions, [_PRETRAINED_GRID_SIZE, -1])
        positions = tf.reshape(positions, [rows, _PRETRAINED_GRID_SIZE, self.width])
        return tf.reshape(tokens, [rows, columns, self.width]) + _create_bicubic_matrix(columns) @ positions

    def run_blocks(self, patch_grid: tf.Tensor, precision: str = "float32") -> list[tf.Tensor]:
        """Run the transformer on patch tokens (h, w, `width`), and return each tap's output in that shape."""
        size = get_spatial_size(patch_grid[None])
        rows, columns = size[0], size[1]
        tiles = AttentionTiles(rows, columns) if self.tiled else None
        if tiles:
            tokens = tiles.split_grid(patch_grid, self.class_token.value)
        else:
            tokens = tf.concat([self.class_token, tf.reshape(patch_grid, [-1, self.width])], 0)
        outputs = []
        for number, block in enumerate(self.blocks, 1):
            tokens = block.transform_tokens(tokens, tiles, precision)
            if number in self.taps:
                patch_tokens = tiles.merge_tiles(tokens) if tiles else tokens[1:]
                outputs.append(tf.reshape(patch_tokens, [rows, columns, self.width]))
        return outputs

    def assemble_features(self, block_outputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Normalise the results of `run_blocks` and concatenate their channels."""
        return tf.concat([_normalize_tokens(tokens) for tokens in block_outputs], -1)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (
            shape[0],
            *(length and length // PATCH_SIZE for length in shape[1:3]),
            self.width * len(self.taps),
        )


class _Block(_HubBackedLayer):
    """A transformer block as four dense layers, with its normalisation and layer scales folded into them."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(trainable=False)
        self.width, self.heads = width, heads
        shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.kernels = [self.add_weight(shape, "zeros", trainable=False) for shape in shapes]
        self.biases = [self.add_weight(shape[1:], "zeros", trainable=False) for shape in shapes]
        self.built = True

    def load_weights_from(self, arrays: dict[str, np.ndarray]) -> None:
        def fold_dense(
            name: str, norm: str | None = None, gain: np.ndarray | float = 1.0
        ) -> list[np.ndarray]:
            kernel, bias = arrays[f"{name}.weight"].T, arrays[f"{name}.bias"]
            if norm:
                bias = bias + arrays[f"{norm}.bias"] @ kernel
                kernel = arrays[f"{norm}.weight"][:, None] * kernel
            return [kernel * gain, bias * gain]

        gains = {"query": (self.width // self.heads) ** -0.5, "key": 1.0, "value": 1.0}
        parts = [fold_dense(f"attention.attention.{name}", "norm1", gain) for name, gain in gains.items()]
        layers = [
            [np.concatenate(joined, -1) for joined in zip(*parts, strict=True)],
            fold_dense("attention.output.dense", gain=arrays["layer_scale1.lambda1"]),
            fold_dense("mlp.fc1", "norm2"),
            fold_dense("mlp.fc2", gain=arrays["layer_scale2.lambda1"]),
        ]
        for kernel, bias, values in zip(self.kernels, self.biases, layers, strict=True):
            kernel.assign(values[0])
            bias.assign(values[1])

    def transform_tokens(self, tokens: tf.Tensor, tiles: AttentionTiles | None, precision: str) -> tf.Tensor:
        def apply_dense(index: int, x: tf.Tensor) -> tf.Tensor:
            x, kernel, bias = (tf.cast(y, precision) for y in (x, self.kernels[index], self.biases[index]))
            return tf.nn.bias_add(tf.matmul(x, kernel), bias)

        projected = apply_dense(0, _normalize_tokens(tokens))
        parts = tf.split(tiles.group_by_tile(projected) if tiles else projected, 3 * self.heads, axis=-1)
        heads = []
        # One head at a time, so that each attention matrix is still in the CPU cache when it is used.
        for query, key, value in (parts[head :: self.heads] for head in range(self.heads)):
            if tiles:
                logits = tf.matmul(query, tiles.append_pooled_tokens(key), transpose_b=True) + tf.cast(
                    tiles.bias, precision
                )
                heads.append(tf.nn.softmax(logits) @ tiles.append_pooled_tokens(value))
            else:
                heads.append(tf.nn.softmax(tf.matmul(query, key, transpose_b=True)) @ value)
        tokens += tf.cast(apply_dense(1, tf.reshape(tf.concat(heads, -1), [-1, self.width])), tf.float32)
        hidden = apply_dense(2, _normalize_tokens(tokens))
        # GELU, in the form that oneDNN fuses with the dense layer.
        return tokens + tf.cast(
            apply_dense(3, 0.5 * hidden * (1.0 + tf.math.erf(hidden * 0.5**0.5))), tf.float32
        )


def _normalize_tokens(tokens: tf.Tensor) -> tf.Tensor:
    centered = tokens - tf.reduce_mean(tokens, -1, keepdims=True)
    return centered * tf.math.rsqrt(
        tf.reduce_mean(tf.square(centered), -1, keepdims=True) + NORMALIZATION_EPSILON
    )


def _create_bicubic_matrix(length: int | tf.Tensor) -> tf.Tensor:
    """Return the (length, 37) matrix of PyTorch's bicubic resizing, whose kernel is sharper than TensorFlow's."""
    count = tf.cast(length, tf.float32)
    centers = (tf.range(count) + 0.5) * (_PRETRAINED_GRID_SIZE / count) - 0.5
    sources = np.arange(-2, _PRETRAINED_GRID_SIZE + 2)
    distance = tf.minimum(tf.abs(centers[:, None] - sources.astype(np.float32)), 2.0)
    weights = tf.where(
        distance <= 1,
        (1.25 * distance - 2.25) * distance * distance + 1,
        -0.75 * (((distance - 5) * distance + 8) * distance - 4),
    )
    return (
        weights
        @ np.eye(_PRETRAINED_GRID_SIZE, dtype=np.float32)[np.clip(sources, 0, _PRETRAINED_GRID_SIZE - 1)]
    )
