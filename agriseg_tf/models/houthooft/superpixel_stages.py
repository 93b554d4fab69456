"""The stages of `SuperpixelSSVM` that come before its SSVM: superpixels, their features, and the unary CNN."""

import math
import random
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from agriseg_tf import layers, ops
from agriseg_tf.classes import VOID
from agriseg_tf.data import Frame
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.errors import DataError
from agriseg_tf.layers.superpixels import (
    compute_majority_labels,
    compute_median_centers,
    compute_region_means,
)
from agriseg_tf.models.houthooft.descriptors import BagOfWords
from agriseg_tf.models.houthooft.transfer import create_imagenet_stage
from agriseg_tf.models.houthooft.unary_cnn import BATCH_SIZE, SuperpixelClassifier, Tensors
from agriseg_tf.pipeline.cached_reader import StageReader, read_resized
from agriseg_tf.pipeline.preprocessing import Stage

#: Each pixel's superpixel (B, H, W), and each superpixel's class probabilities (B, count, L).
ENTRIES = "regions", "probabilities"

# One ImageNet window for each square of this many pixels per axis, as in the autoencoder.
_CELL = 16
# The CNN's default number of steps is for this many superpixels.
_STEPS, _REFERENCE_NODE_COUNT = 4000, 300 * 600
_MAX_STEPS = 2 * _STEPS
_CODEBOOK_FRAMES = 60
# The CNN's training frames are kept in memory, up to about 1 GB.
_MAX_PIXELS_IN_MEMORY = 330_000_000


class SuperpixelStages:
    """The layers that compute `ENTRIES`, the `stages` that run them, and their training."""

    def __init__(self, num_classes: int, size: tuple[int, int], count: int, transfer: bool) -> None:
        self.num_classes, self.size, self.count = num_classes, size, count
        self.words = BagOfWords(count, name="bag_of_words")
        self.classifier = SuperpixelClassifier(num_classes, transfer, name="superpixel_classifier")
        self._resize = layers.ResizeImages(lambda _: size, name="resize")
        self._slic = _Slic(count, name="slic")
        self._means = _RegionMeans(count, name="imagenet_means")
        self._transfer_entries = ("imagenet",) if transfer else ()
        trained_layers, input_names = (self.words, self.classifier), ("images", *self._transfer_entries)
        self.stages = [
            *([create_imagenet_stage(size, _CELL)] if transfer else []),
            Stage(
                ENTRIES,
                self._classify_superpixels,
                input_names,
                (size, count),
                trained_layers,
                is_cached=True,
                dynamic_shape=True,
            ),
        ]

    def _classify_superpixels(
        self, images: keras.KerasTensor, imagenet: keras.KerasTensor | None = None
    ) -> Tensors:
        pixels = self._resize(images)
        regions, nodes = self._describe_superpixels(pixels, imagenet)
        return {"regions": regions, "probabilities": self.classifier({"pixels": pixels, **nodes})}

    def _describe_superpixels(
        self, pixels: keras.KerasTensor, imagenet: keras.KerasTensor | None
    ) -> tuple[tf.Tensor, Tensors]:
        regions, centers = self._slic(pixels)
        nodes = {"centre": centers, "words": self.words(pixels, regions)}
        return regions, nodes | ({} if imagenet is None else {"imagenet": self._means(regions, imagenet)})

    def fit_stages(self, frames: Sequence[Frame], class_weights: np.ndarray, steps: int | None) -> None:
        """Fit the codebooks, unless they were inherited, and then train the CNN."""
        # Keras seeds Python's generator, so `keras.utils.set_random_seed` makes this repeatable.
        rng = np.random.default_rng(random.getrandbits(64))
        if not self.words.is_fitted:
            codebook_frames = sample_evenly(frames, _CODEBOOK_FRAMES)
            self.words.fit_codebooks(
                (np.float32(read_resized(frame, self.size)["pixels"][None]) for frame in codebook_frames),
                len(codebook_frames),
                rng,
            )
        steps = steps or min(
            _MAX_STEPS, math.ceil(_STEPS * math.sqrt(len(frames) * self.count / _REFERENCE_NODE_COUNT))
        )
        frames = sample_evenly(frames, _MAX_PIXELS_IN_MEMORY // (self.size[0] * self.size[1]))
        pixels, nodes = self._sample_superpixels(frames, class_weights, steps * BATCH_SIZE, rng)

        def generate_batches() -> Iterator[Tensors]:
            for indices in np.resize(rng.permutation(len(nodes["label"])), (steps, BATCH_SIZE)):
                yield {name: x[indices] for name, x in nodes.items()} | {
                    "mirror": rng.random(BATCH_SIZE) < 0.5
                }

        self.classifier.fit_cnn(tf.constant(pixels), generate_batches(), steps)

    def _sample_superpixels(
        self, frames: Sequence[Frame], class_weights: np.ndarray, sample_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Tensors]:
        """Return the frames' pixels and about `sample_count` superpixels, sampled in proportion to `class_weights`.

        In expectation that gives the gradient of the weighted cross-entropy, with more samples of the rare classes.
        """
        weight_table = np.zeros(VOID + 1)
        weight_table[: self.num_classes] = class_weights
        rate = (
            sample_count
            / self.count
            / sum(weight_table @ frame.pixel_counts / frame.pixel_counts.sum() for frame in frames)
        )
        reader = StageReader(self.stages)

        @tf.function
        def describe_frame(image: tf.Tensor, mask: tf.Tensor, grid: tf.Tensor | None = None) -> Tensors:
            regions, nodes = self._describe_superpixels(tf.cast(image, tf.float32), grid)
            labels = compute_majority_labels(regions, tf.cast(mask, tf.int32), self.count, self.num_classes)
            return {name: x[0] for name, x in (nodes | {"label": labels}).items()}

        pixels, samples = np.empty((len(frames), *self.size, 3), np.uint8), []
        for index, frame in enumerate(tqdm(frames, "Superpixels", leave=False, disable=None, unit="frame")):
            sample = read_resized(frame, self.size) | reader(frame, self._transfer_entries)
            pixels[index] = sample["pixels"]
            nodes = describe_frame(
                *(sample[name][None] for name in ("pixels", "mask", *self._transfer_entries))
            )
            # Stochastic rounding.
            repeats = (rate * weight_table[nodes["label"].numpy()] + rng.random(self.count)).astype(int)
            nodes["frame"] = np.full(self.count, index, np.int32)
            samples.append({name: np.repeat(x, repeats, 0) for name, x in nodes.items()})
        nodes = {name: np.concatenate([part.pop(name) for part in samples]) for name in list(samples[0])}
        if not len(nodes["label"]):
            raise DataError(
                f"At {self.size[0]}x{self.size[1]} the training masks have no labelled pixel left. "
                "Label larger areas, or pass a larger `image_size`."
            )
        return pixels, nodes


class _RegionLayer(keras.layers.Layer):
    def __init__(self, count: int, name: str) -> None:
        super().__init__(name=name)
        self.count = count


class _Slic(_RegionLayer):
    """Maps pixels to their superpixels, and to the median center of each."""

    def call(self, pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        regions = tf.ensure_shape(ops.superpixels(pixels, self.count), pixels.shape[:3])
        return regions, compute_median_centers(regions, self.count)

    def compute_output_spec(self, pixels: keras.KerasTensor) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        return keras.KerasTensor(pixels.shape[:3], "int32"), keras.KerasTensor((None, self.count, 2))


class _RegionMeans(_RegionLayer):
    def call(self, regions: tf.Tensor, grid: tf.Tensor) -> tf.Tensor:
        return compute_region_means(regions, tf.cast(grid, tf.float32), self.count)

    def compute_output_shape(self, regions_shape: tuple, grid_shape: tuple) -> tuple:
        return regions_shape[0], self.count, grid_shape[-1]
