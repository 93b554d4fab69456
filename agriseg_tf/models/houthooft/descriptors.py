"""Dense local descriptors and bags of visual words, in built-in TensorFlow ops."""

import math
import warnings
from collections.abc import Iterable

import keras
import numpy as np
import tensorflow as tf
from scipy.cluster.vq import kmeans2

from agriseg_tf.layers.superpixels import count_region_values

#: The stride between descriptors in pixels, which is also the size of a SIFT cell.
STEP = 4
_ORIENTATIONS, _CELLS = 8, 4
_GRADIENT_WORDS, _COLOR_WORDS = 300, 150
WORD_COUNT = _GRADIENT_WORDS + _COLOR_WORDS
# Added to a descriptor's total gradient, so that noise in a flat area is not normalised into texture.
_GRADIENT_EPSILON = 16.0
_KMEANS_POINTS, _KMEANS_ROUNDS = 30_000, 10


def compute_gradient_descriptors(images: tf.Tensor) -> tf.Tensor:
    """Compute upright RootSIFT on a grid: float RGB (B, H, W, 3), from 0 to 255, to (B, H / 4, W / 4, 128).

    Each holds 4×4 cells of 8 orientations, and has a length of nearly 1 unless its patch is flat.

    Reference:
        Arandjelović and Zisserman, "Three things everyone should know to improve object retrieval", 2012.
    """
    angles = np.arange(_ORIENTATIONS) * 2 * math.pi / _ORIENTATIONS
    slope = np.outer([1, 2, 1], [-1, 0, 1]) / 8
    kernel = slope[..., None] * np.cos(angles) + slope.T[..., None] * np.sin(angles)
    gray = tf.pad(tf.reduce_mean(images, -1), [[0, 0], [1, 1], [1, 1]], "SYMMETRIC")[..., None]
    gradients = tf.nn.relu(tf.nn.conv2d(gray, kernel[:, :, None].astype(np.float32), 1, "VALID"))
    cells = tf.nn.avg_pool2d(gradients, STEP, STEP, "VALID")
    patches = tf.image.extract_patches(cells, [1, _CELLS, _CELLS, 1], [1] * 4, [1] * 4, "SAME")
    return tf.sqrt(patches / (tf.reduce_sum(patches, -1, keepdims=True) + _GRADIENT_EPSILON))


def compute_color_descriptors(images: tf.Tensor) -> tf.Tensor:
    """Compute brightness and two opponent colours on the same grid: (B, H / 4, W / 4, 3)."""
    # Outdoor colours vary far more in brightness than in hue, so hue is scaled up to get enough codewords.
    opponents = tf.constant([[1 / 3, 1, 1], [1 / 3, -1, 1], [1 / 3, 0, -2]]) * [1, 2, 1]
    return tf.nn.avg_pool2d(images, STEP, STEP, "VALID") @ (opponents / 255)


class BagOfWords(keras.layers.Layer):
    """Maps images and their regions to each region's histograms of gradient and colour words, (B, count, 450).

    Each of the two histograms sums to 1. The codebooks are weights, which `fit_codebooks` sets.
    """

    def __init__(self, count: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self.count = count
        shapes = {"gradients": (_GRADIENT_WORDS, _ORIENTATIONS * _CELLS**2), "colors": (_COLOR_WORDS, 3)}
        self.codebooks = [
            self.add_weight(shapes[kind], "zeros", trainable=False, name=kind) for kind in shapes
        ]
        self.built = True

    @property
    def is_fitted(self) -> bool:
        return any(codebook.numpy().any() for codebook in self.codebooks)

    def fit_codebooks(self, images: Iterable[tf.Tensor], image_count: int, rng: np.random.Generator) -> None:
        """Run k-means on descriptors sampled equally from `image_count` images of shape (1, H, W, 3)."""
        points_per_image = math.ceil(_KMEANS_POINTS / image_count)
        samples = [
            [
                rng.choice(np.reshape(grid, (-1, grid.shape[-1])), points_per_image)
                for grid in _compute_descriptors(image)
            ]
            for image in images
        ]
        for codebook, points in zip(self.codebooks, zip(*samples, strict=True), strict=True):
            distinct = np.unique(np.concatenate(points), axis=0)
            initial_centroids = np.resize(rng.permutation(distinct), codebook.shape)
            with warnings.catch_warnings():
                # Images with little texture have fewer distinct descriptors than there are words.
                warnings.filterwarnings("ignore", "One of the clusters is empty")
                codebook.assign(kmeans2(distinct, initial_centroids, _KMEANS_ROUNDS, minit="matrix")[0])

    def call(self, images: tf.Tensor, regions: tf.Tensor) -> tf.Tensor:
        sampled, histograms = regions[:, STEP // 2 :: STEP, STEP // 2 :: STEP], []
        for grid, codebook in zip(_compute_descriptors(images), self.codebooks, strict=True):
            # The nearest word has the greatest x·w - |w|²/2.
            products = tf.nn.conv2d(grid, tf.transpose(codebook)[None, None], 1, "VALID")
            similarity = tf.nn.bias_add(products, -tf.reduce_sum(tf.square(codebook), 1) / 2)
            words = tf.argmax(similarity, -1, output_type=tf.int32)
            counts = count_region_values(sampled, words, self.count, codebook.shape[0])
            histograms.append(counts / tf.maximum(tf.reduce_sum(counts, -1, keepdims=True), 1))
        return tf.concat(histograms, -1)

    def compute_output_shape(self, images_shape: tuple, regions_shape: tuple) -> tuple:
        return images_shape[0], self.count, WORD_COUNT


def _compute_descriptors(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return compute_gradient_descriptors(images), compute_color_descriptors(images)
