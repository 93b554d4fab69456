"""Resizing in built-in TensorFlow ops, shared by training, prediction and exports. `runtime.resizing` has the rules."""

import math
from dataclasses import dataclass, replace

import keras
import tensorflow as tf

from agriseg_tf.errors import UsageError
from agriseg_tf.runtime.resizing import SUPERSAMPLING_FACTOR, count_cells, needs_supersampling

#: (height, width): Python integers where they are known at trace time, which keeps shapes static.
type Size = tuple[int, int] | tf.Tensor

MAX_WORKING_PIXELS = 2_100_000


@dataclass(frozen=True)
class WorkingSize:
    """The rule for the size to which a model resizes images. Call it with an image's size.

    Attributes:
        area: Each image keeps its aspect ratio, and is resized to about this many pixels.
        multiple: Both dimensions are multiples of this.
        cell: If set, the encoder takes the working size, and the network takes `cell` pixels per `multiple`.
        fixed: One size for all images, which overrides `area`.
    """

    area: int
    multiple: int
    cell: int | None = None
    fixed: tuple[int, int] | None = None

    def __call__(self, size: Size) -> Size:
        return self.fixed or fit_size_to_area(size, self.area, self.multiple)

    def get_network_input_size(self, size: Size) -> Size:
        """Return the size of a sample's "pixels" for an image of `size`."""
        working_size, cell = self(size), self.cell or self.multiple
        if isinstance(working_size, tuple):
            return working_size[0] // self.multiple * cell, working_size[1] // self.multiple * cell
        return working_size // self.multiple * cell

    def with_fixed_size(self, image_size: tuple[int, int] | None) -> WorkingSize:
        """Return this rule fixed at `image_size`, with each dimension rounded to at least two times `multiple`.

        Raises:
            UsageError: If a dimension is not positive, or the area exceeds `MAX_WORKING_PIXELS`.
        """
        if image_size is None:
            return self
        height, width = (max(2, round(length / self.multiple)) * self.multiple for length in image_size)
        if min(image_size) < 1 or height * width > MAX_WORKING_PIXELS:
            raise UsageError(
                f"`image_size` is {image_size[0]}x{image_size[1]}, but its dimensions must be positive and its "
                "area at most that of 1080x1920. Images of any size are resized to it."
            )
        return replace(self, fixed=(height, width))

    @property
    def area_ratio(self) -> float:
        """The fixed size's area divided by the default `area`, and at least 1."""
        return max(1.0, math.prod(self.fixed or (0,)) / self.area)


def get_spatial_size(images: tf.Tensor) -> Size:
    """Return the (height, width) of a batch (B, H, W, ...): a tuple if it is static, and otherwise a tensor."""
    static_size = tuple(images.shape[1:3])
    return tf.shape(images)[1:3] if None in static_size else static_size


def fit_size_to_area(size: Size, area: int, multiple: int) -> Size:
    """Return the size of about `area` pixels with the aspect ratio of `size`, in multiples of `multiple`."""
    if isinstance(size, tuple):
        return tuple((count_cells(size, area, multiple) * multiple).tolist())
    return count_cells(size, area, multiple, keras.ops) * multiple


def resize_images(images: tf.Tensor, size: Size) -> tf.Tensor:
    """Resize (B, H, W, C) bilinearly to float32 (B, *size, C), with supersampling for a large reduction."""

    def resize_directly() -> tf.Tensor:
        return tf.image.resize(images, size)

    def resize_with_supersampling() -> tf.Tensor:
        factor = SUPERSAMPLING_FACTOR
        samples = tf.image.resize(images, (factor * size[0], factor * size[1]))
        return tf.nn.avg_pool2d(samples, factor, factor, "VALID")

    should_supersample = needs_supersampling(get_spatial_size(images), size)
    if isinstance(should_supersample, bool):
        return resize_with_supersampling() if should_supersample else resize_directly()
    resized = tf.cond(should_supersample, resize_with_supersampling, resize_directly)
    return tf.ensure_shape(resized, (images.shape[0], *_get_static_size(size), images.shape[3]))


def resize_labels(labels: tf.Tensor, size: Size) -> tf.Tensor:
    """Resize integers (B, H, W) to (B, *size) by nearest neighbor."""
    # Two gathers are several times faster than `tf.image.resize`, which copies pixel by pixel.
    source_size = get_spatial_size(labels)
    for axis in (1, 0):
        numerators = (2 * tf.range(size[axis], dtype=tf.int64) + 1) * tf.cast(source_size[axis], tf.int64)
        indices = tf.cast(numerators // tf.cast(2 * size[axis], tf.int64), tf.int32)
        labels = tf.gather(labels, indices, axis=axis + 1)
    return tf.ensure_shape(labels, (labels.shape[0], *_get_static_size(size)))


def _get_static_size(size: Size) -> tuple[int | None, int | None]:
    return size if isinstance(size, tuple) else (None, None)
