"""Frames as `tf.data` batches, which a background thread prepares while the model runs.

`tf.data.Dataset.from_generator` is avoided deliberately: it configures the process's allocator to release memory
immediately, after which every large tensor incurs page faults.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from agriseg_tf.classes import ClassSet
from agriseg_tf.data.bands import find_band_indices
from agriseg_tf.data.dataset import Dataset, Frame
from agriseg_tf.data.frame_metadata import get_median_ground_resolution
from agriseg_tf.data.sample import ArrayRole, Sample
from agriseg_tf.errors import DataError
from agriseg_tf.pipeline.cache import PendingTasks, trim_cache
from agriseg_tf.pipeline.cached_reader import StageReader
from agriseg_tf.pipeline.crop_sampler import CropSampler, SamplingConfig
from agriseg_tf.pipeline.preprocessing import Stage
from agriseg_tf.pipeline.provenance import Provenance, attach_provenance
from agriseg_tf.resizing import WorkingSize
from agriseg_tf.runtime.bands import BandSet

type _Arrays = Mapping[str, np.ndarray]

# A batch of entire frames is reduced from the default size to stay within the pixel limit.
_DEFAULT_FRAME_BATCH_SIZE = 4
_MAX_BATCH_PIXELS = 4_000_000


@dataclass(frozen=True)
class DataLoader:
    """Builds one model's batches. Each batch is a pair: a dict of inputs, and the masks.

    Attributes:
        classes: The model's classes.
        stages: The model's frozen stages.
        entries: The outputs of cached stages that a batch of entire frames includes.
        size, sampling, batch_size: The working size, sampling and default batch size for training.
        bands: The model's bands, or None for 8-bit RGB.
    """

    classes: ClassSet
    stages: Sequence[Stage]
    entries: tuple[str, ...]
    size: WorkingSize
    sampling: SamplingConfig
    batch_size: int
    bands: BandSet | None = None

    def build_training_batches(
        self, data: Dataset, batch_size: int | None, get_seed: Callable[[], Sequence[int]]
    ) -> tf.data.Dataset:
        """Build one epoch of augmented samples of the "train" split.

        Args:
            data: The dataset.
            batch_size: The number of samples per batch, or None for the model's default.
            get_seed: Returns the random seed. It is called at the start of each iteration.

        Returns:
            Batches of a fixed shape and a known count.

        Raises:
            DataError: If the dataset's classes or bands differ from the model's.
        """
        self.check_classes(data)
        data = self._adopt_bands(data)
        trim_cache()
        sampler = CropSampler(self.sampling, self.size, StageReader(self.stages, for_training=True), data)
        batches = build_shuffled_batches(
            sampler.pool,
            sampler.draw_sample,
            sampler.samples_per_epoch,
            batch_size or self.batch_size,
            get_seed,
        )
        return _finalize_batches(batches, data, "train")

    def build_frame_batches(self, data: Dataset, split: str, batch_size: int | None) -> tf.data.Dataset:
        """Build batches with each frame of `split` once, in order, without augmentation or resizing.

        Raises:
            DataError: If the dataset's classes differ from the model's, or it lacks one of the model's bands.
        """
        self.check_classes(data)
        self.check_bands(data)
        reader = StageReader(self.stages)

        def read_sample(frame: Frame) -> Sample:
            sample = reader(frame.select_bands(self.bands), ("images", *self.entries))
            return sample.add_array("mask", frame.mask(), ArrayRole.MASK)

        batches = build_ordered_batches(
            data.frames(split), read_sample, batch_size or _DEFAULT_FRAME_BATCH_SIZE
        )
        return _finalize_batches(batches, data, split)

    def list_pending_tasks(self, data: Dataset, split: str) -> PendingTasks:
        """Return the tasks that compute the uncached stage outputs which the batches of `split` need."""
        reader = StageReader(self.stages, for_training=split == "train")
        names, view_count = self.entries, 1
        if split == "train":
            names = self.sampling.entries
            view_count = CropSampler(self.sampling, self.size, reader, data).view_count
        frames = (frame.select_bands(self.bands) for frame in data.splits.get(split, ()))
        return reader.list_pending_tasks(frames, names, view_count)

    def check_bands(self, data: Dataset) -> None:
        """Raise `DataError` unless `data` has each of the model's bands."""
        find_band_indices(data.bands, self.bands, data.root or "The dataset")

    def _adopt_bands(self, data: Dataset) -> Dataset:
        """Return training data with the model's normalization. Unlike evaluation, training drops no band."""
        if (data.bands and data.bands.names) != (self.bands and self.bands.names):
            raise DataError(
                f"{data.root or 'The dataset'} has the bands {data.bands or 'of 8-bit RGB'}, but the model has "
                f"{self.bands or 'those of 8-bit RGB'}. Create a deep-ssvm or softmax model with `bands=data.bands`."
            )
        self.check_bands(data)
        return data.with_bands(self.bands) if self.bands else data

    def check_classes(self, data: Dataset) -> None:
        """Raise `DataError` unless `data` has the model's class names in the same order."""
        if data.classes.names != self.classes.names:
            raise DataError(
                f"{data.root or 'The dataset'} has the classes {list(data.classes.names)}, but the model has "
                f"{list(self.classes.names)}. List the same names in the same order, or fine-tune it with `init`."
            )


def build_shuffled_batches(
    pool: Sequence[Frame],
    draw_sample: Callable[[Frame, np.random.Generator], _Arrays],
    sample_count: int,
    batch_size: int,
    get_seed: Callable[[], Sequence[int]],
) -> tf.data.Dataset:
    """Build batches of random samples, iterating over successive random permutations of `pool`.

    Args:
        pool: The frames to draw from.
        draw_sample: Returns a frame's arrays, including "mask", always with the same shapes.
        sample_count: The number of samples, which is rounded up to a multiple of `batch_size`.
        batch_size: The number of samples per batch.
        get_seed: Returns the random seed. It is called at the start of each iteration.

    Returns:
        A dataset of (inputs, masks).
    """
    # A final batch of a single crop would destabilize batch normalization.
    step_count = -(-sample_count // batch_size)

    def draw_batch(seed: np.ndarray, step: int) -> list[_Arrays]:
        samples = []
        for position in range(step * batch_size, (step + 1) * batch_size):
            cycle, offset = divmod(position, len(pool))
            index = np.random.default_rng([*seed, 0, cycle]).permutation(len(pool))[offset]
            samples.append(draw_sample(pool[index], np.random.default_rng([*seed, 1, position])))
        return samples

    example = draw_sample(pool[0], np.random.default_rng(0))
    specs = {name: tf.TensorSpec((batch_size, *array.shape), array.dtype) for name, array in example.items()}
    load_batch = _wrap_batch_loader(draw_batch, specs)
    seeds = tf.data.Dataset.range(1).map(
        lambda _: tf.numpy_function(lambda: np.array(get_seed(), np.int64), [], tf.int64)
    )
    batches = seeds.flat_map(
        lambda seed: tf.data.Dataset.range(step_count).map(lambda step: load_batch(seed, step))
    )
    return batches.apply(tf.data.experimental.assert_cardinality(step_count))


def build_ordered_batches(
    frames: Sequence[Frame], read_sample: Callable[[Frame], _Arrays], batch_size: int
) -> tf.data.Dataset:
    """Build batches with each frame once, in order and at its own size. A batch ends where the size changes.

    Args:
        frames: The frames.
        read_sample: Returns a frame's arrays, including "mask".
        batch_size: The maximum number of frames per batch.

    Returns:
        A dataset of (inputs, masks).
    """
    groups: list[tuple[Frame, ...]] = []
    for size, group in itertools.groupby(frames, lambda frame: frame.size):
        max_count = min(batch_size, max(1, _MAX_BATCH_PIXELS // (size[0] * size[1])))
        groups += itertools.batched(group, max_count, strict=False)
    has_uniform_size = len({frame.size for frame in frames}) == 1

    def create_spec(array: np.ndarray) -> tf.TensorSpec:
        spatial_shape = array.shape[:2] if has_uniform_size else (None, None)
        return tf.TensorSpec((None, *spatial_shape, *array.shape[2:]), array.dtype)

    specs = {name: create_spec(array) for name, array in read_sample(frames[0]).items()}
    load_batch = _wrap_batch_loader(lambda index: list(map(read_sample, groups[index])), specs)
    return tf.data.Dataset.range(len(groups)).map(load_batch)


def _finalize_batches(batches: tf.data.Dataset, data: Dataset, split: str) -> tf.data.Dataset:
    image_keys = frozenset(frame.image_key for frame in data.frames(split))
    provenance = Provenance(
        image_keys,
        data.camera,
        frame_size=data.get_most_common_size(split),
        ground_resolution=get_median_ground_resolution(frame.metadata for frame in data.frames(split)),
    )
    return attach_provenance(batches, provenance).prefetch(2)


def _wrap_batch_loader(
    load_samples: Callable[..., list[_Arrays]], specs: dict[str, tf.TensorSpec]
) -> Callable[..., tuple]:
    """Return a graph function that calls `load_samples` and stacks the result into (inputs, masks)."""

    def stack_samples(*arguments: np.ndarray) -> list[np.ndarray]:
        samples = load_samples(*arguments)
        return [np.stack([sample[name] for sample in samples]) for name in specs]

    def load_batch(*arguments: tf.Tensor) -> tuple:
        tensors = tf.numpy_function(stack_samples, arguments, [spec.dtype for spec in specs.values()])
        inputs = {
            name: tf.ensure_shape(tensor, specs[name].shape)
            for name, tensor in zip(specs, tensors, strict=True)
        }
        masks = inputs.pop("mask")
        return inputs, masks

    return load_batch
