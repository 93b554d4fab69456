"""Attention in tiles, whose cost is linear in a frame's area.

A patch attends to every patch of its tile, and to the rest of the image through about a hundred average-pooled
tokens. A pooled token's attention weight is multiplied by the number of patches that it averages. For an image of one
tile, the result equals global attention.
"""

import tensorflow as tf

# As (rows, columns): the maximum tile size in patches, and the approximate number of pooled tokens per image.
_MAX_TILE_SIZE = 12, 16
_POOLED_GRID_SIZE = 9, 12
_MASKED_LOGIT = -1e4


class AttentionTiles:
    """The tiling of a patch grid. Each tile has a separate class token, which precedes its patches."""

    def __init__(self, rows: int | tf.Tensor, columns: int | tf.Tensor) -> None:
        self._axes = row_axis, column_axis = (
            _TileAxis(rows, _MAX_TILE_SIZE[0], _POOLED_GRID_SIZE[0]),
            _TileAxis(columns, _MAX_TILE_SIZE[1], _POOLED_GRID_SIZE[1]),
        )
        self._tile_count, self._patches_per_tile = (
            row_axis.count * column_axis.count,
            row_axis.tile_length * column_axis.tile_length,
        )
        pooled_count = row_axis.pooled_count * column_axis.pooled_count
        averaging = tf.reshape(
            row_axis.averaging[:, None, :, None] * column_axis.averaging[:, None], [pooled_count, -1]
        )
        #: Averages one tile's tokens (n, C) into its pooled tokens.
        self.pooling_matrix = tf.pad(averaging, [[0, 0], [1, 0]])
        is_same_tile = (
            tf.range(self._tile_count)[:, None] == tf.range(self._tile_count * pooled_count) // pooled_count
        )
        bias = tf.where(
            is_same_tile,
            _MASKED_LOGIT,
            tf.math.log(tf.cast(self._patches_per_tile / pooled_count, tf.float32)),
        )
        #: Added to each tile's attention logits. It masks the tokens that were pooled from the tile itself.
        self.bias = tf.pad(bias, [[0, 0], [self._patches_per_tile + 1, 0]])[:, None]

    def split_grid(self, grid: tf.Tensor, class_token: tf.Tensor) -> tf.Tensor:
        """Map a grid (rows, columns, C) to the concatenated tokens of all tiles, (N, C)."""
        (row_axis, column_axis), width = self._axes, grid.shape[-1]
        indices = row_axis.indices[:, None, :, None] * column_axis.length + column_axis.indices[:, None]
        patches = tf.gather(tf.reshape(grid, [-1, width]), tf.reshape(indices, [self._tile_count, -1]))
        return tf.reshape(
            tf.concat([tf.tile(class_token[None], [self._tile_count, 1, 1]), patches], 1), [-1, width]
        )

    def group_by_tile(self, tokens: tf.Tensor) -> tf.Tensor:
        """Reshape tokens (N, C) to (tile count, tokens per tile, C)."""
        return tf.reshape(tokens, [self._tile_count, self._patches_per_tile + 1, tokens.shape[-1]])

    def append_pooled_tokens(self, keys: tf.Tensor) -> tf.Tensor:
        """Append the pooled tokens of all tiles to each tile's keys or values (T, n, C)."""
        pooled = tf.reshape(tf.cast(self.pooling_matrix, keys.dtype) @ keys, [1, -1, keys.shape[-1]])
        return tf.concat([keys, tf.tile(pooled, [self._tile_count, 1, 1])], 1)

    def merge_tiles(self, tokens: tf.Tensor) -> tf.Tensor:
        """Invert `split_grid`, and drop the class tokens."""
        row_axis, column_axis = self._axes
        tile = row_axis.tile_index[:, None] * column_axis.count + column_axis.tile_index
        return tf.gather(
            tokens,
            tile * (self._patches_per_tile + 1)
            + 1
            + row_axis.offset[:, None] * column_axis.tile_length
            + column_axis.offset,
        )


class _TileAxis:
    """Tiles of equal length along one axis. The last overlaps its neighbour if they do not divide the axis."""

    def __init__(self, length: int | tf.Tensor, max_tile_length: int, pooled_count: int) -> None:
        self.length, self.count = length, (length + max_tile_length - 1) // max_tile_length
        self.tile_length = (length + self.count - 1) // self.count
        minimum = min if isinstance(length, int) else tf.minimum
        self.pooled_count = minimum((pooled_count + self.count - 1) // self.count, self.tile_length)
        starts = tf.minimum(tf.range(self.count) * self.tile_length, length - self.tile_length)
        self.indices = starts[:, None] + tf.range(self.tile_length)
        self.tile_index = tf.range(length) // self.tile_length
        self.offset = tf.range(length) - tf.gather(starts, self.tile_index)
        members = tf.cast(
            tf.range(self.pooled_count)[:, None]
            == tf.range(self.tile_length) * self.pooled_count // self.tile_length,
            tf.float32,
        )
        self.averaging = members / tf.reduce_sum(members, 1, keepdims=True)
