"""Python wrapper of the compiled SLIC op."""

import tensorflow as tf

from agriseg_tf.ops import library
from agriseg_tf.ops.argument_conversion import TensorLike, to_float_tensor, to_index_tensor

tf.no_gradient("AgrisegSuperpixels")


def superpixels(
    images: TensorLike, count: TensorLike, *, compactness: float = 10.0, iterations: int = 10
) -> tf.Tensor:
    """Segment each image of a batch into at most `count` regions of similar size and uniform colour, by SLIC.

    Every region is 4-connected. A frame's ids are consecutive from 0 in raster order, so all are below `count`.
    They depend on neither the rest of the batch nor the number of threads.

    Args:
        images: RGB from 0 to 255, (B, H, W, 3). Values are rounded, and clipped to that range.
        count: The maximum number of regions per frame, as a number or a scalar tensor. A natural image gets
            nearly that many.
        compactness: The CIELAB distance that is equivalent to one region's width. Higher values give squarer
            regions, and lower values follow weaker edges.
        iterations: The number of k-means iterations.

    Returns:
        int32 ids, (B, H, W).

    Raises:
        tf.errors.InvalidArgumentError: If `images` has another shape or a value that is not finite, or if an
            option is not above 0.

    Example:
        >>> image = [[[0, 0, 0]] * 3 + [[255, 255, 255]] * 5]  # One row of eight pixels.
        >>> superpixels([image], 2).numpy().tolist()
        [[[0, 0, 0, 1, 1, 1, 1, 1]]]

    Reference:
        Achanta et al., "SLIC superpixels compared to state-of-the-art superpixel methods", PAMI 2012.
    """
    with library.clean_op_errors():
        return library.load_op_library().agriseg_superpixels(
            to_float_tensor(images, "images"),
            to_index_tensor("count", count),
            compactness=compactness,
            iterations=iterations,
            threads=library.get_thread_limit(),
        )
