"""Drawing augmented training samples from frames."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from agriseg_tf.data.dataset import Dataset, Frame
from agriseg_tf.data.sample import Sample
from agriseg_tf.pipeline import augmentation
from agriseg_tf.pipeline.cached_reader import StageReader, extract_view, read_resized
from agriseg_tf.pipeline.transforms import NEUTRAL_VALUES, crop_array, flip_horizontally
from agriseg_tf.resizing import WorkingSize

# A small dataset gets several views of each frame, up to about this many views in total.
_VIEW_BUDGET = 300
_MAX_REPEAT_FACTOR = 8
_MIN_GROUND_TRUTH_FRACTION = 1 / 3


@dataclass(frozen=True)
class SamplingConfig:
    """How a model's training samples are drawn.

    Attributes:
        entries: The outputs of cached stages that each sample includes.
        crop_size: The size of a sample's "pixels", or None for entire frames, all resized to one size.
        stride: The distance in pixels between adjacent nodes of a crop's mask.
        zoom_range: The minimum and maximum zoom. If None, crops are aligned to the working size's cells.
        max_views: The maximum number of views of a frame. See `extract_view`.
        color_jitter, random_flip: Whether to apply those augmentations.
        select_frames: Returns the frames of an epoch. By default they are all of "train".
        postprocess: Maps a sample, the classes' sampling weights and a random generator to the final arrays.
    """

    entries: tuple[str, ...] = ()
    crop_size: tuple[int, int] | None = None
    stride: int = 1
    zoom_range: tuple[float, float] | None = None
    max_views: int = 1
    color_jitter: bool = False
    random_flip: bool = True
    select_frames: Callable[[Dataset], Sequence[Frame]] | None = None
    postprocess: Callable[[Sample, np.ndarray, np.random.Generator], Mapping[str, np.ndarray]] | None = None


class CropSampler:
    """Draws samples from one dataset as a `SamplingConfig` specifies. All samples have the same entries and shapes.

    Attributes:
        pool: The frames to draw from, each repeated according to its sampling weight.
        samples_per_epoch: The number of samples that cover the frames' area once.
        view_count: The number of views of each frame.
    """

    def __init__(self, config: SamplingConfig, size: WorkingSize, reader: StageReader, data: Dataset) -> None:
        self._config, self._reader, self._cell_size = config, reader, size.cell or size.multiple
        self._get_input_size = functools.cache(
            lambda frame_size: np.array(size.get_network_input_size(frame_size))
        )
        self._common_size = self._get_input_size(data.get_most_common_size())
        self._crop_size = np.minimum(self._common_size, config.crop_size or self._common_size)
        self._class_weights = np.maximum(data.class_frequencies(), 1e-3) ** -0.5
        frames = config.select_frames(data) if config.select_frames else data.frames("train")
        self.view_count = int(
            np.clip(round(_VIEW_BUDGET / size.area_ratio / len(frames)), 1, config.max_views)
        )
        repeats = (
            compute_repeat_factors(frames, len(data.classes))
            if config.crop_size
            else np.ones(len(frames), int)
        )
        # Frames with ground truth keep a minimum fraction of the pool, however many a teacher has labelled.
        has_mask = np.array([frame.has_mask for frame in frames])
        odds = _MIN_GROUND_TRUTH_FRACTION / (1 - _MIN_GROUND_TRUTH_FRACTION)
        oversampling = odds * repeats[~has_mask].sum() / max(repeats[has_mask].sum(), 1)
        repeats = np.where(has_mask, repeats * max(1, round(oversampling)), repeats)
        self.pool = [frame for frame, count in zip(frames, repeats, strict=True) for _ in range(count)]
        self.samples_per_epoch = len(frames) * round(self._common_size.prod() / self._crop_size.prod())
        # A frame that lacks a target which other frames have gets a neutral array in its place.
        self._neutral_targets = Sample()
        for name, target in {
            name: target for frame in frames for name, target in frame.targets.items()
        }.items():
            neutral = np.full_like(target.read()[:1, :1], NEUTRAL_VALUES[target.role], subok=False)
            self._neutral_targets.add_array(name, neutral, target.role)

    def draw_sample(self, frame: Frame, rng: np.random.Generator) -> Mapping[str, np.ndarray]:
        """Return a random augmented sample of `frame`, which depends only on the state of `rng`."""
        config, view = self._config, int(rng.integers(self.view_count))
        size = self._get_input_size(frame.size) if config.crop_size else self._common_size
        # The cached copy has the resolution that the maximum zoom needs.
        cached_size = (
            np.minimum(frame.size, config.zoom_range[1] * size).astype(int) if config.zoom_range else size
        )
        sample = read_resized(frame, tuple(cached_size.tolist()), view)
        sample.add_sample(self._reader(frame, config.entries, view))
        corner, extent = np.zeros(2), np.ones(2)
        if config.crop_size:
            corner, extent = self._sample_window(sample["mask"], size, rng)
            sample = self._crop_sample(sample, corner, extent, size, rng)
        for name, role in self._neutral_targets.roles.items():
            array = frame.targets[name].read() if name in frame.targets else self._neutral_targets[name]
            array = extract_view(array, role, frame, view)
            sample.add_array(
                name, crop_array(array, role, corner, extent, np.array(sample["mask"].shape)), role
            )
        if config.color_jitter:
            sample["pixels"] = augmentation.jitter_colors(np.ascontiguousarray(sample["pixels"]), rng)
        # Flipped features approximate the features of the flipped frame at no cost.
        if config.random_flip and rng.random() < 0.5:
            sample = flip_horizontally(sample)
        return config.postprocess(sample, self._class_weights, rng) if config.postprocess else sample

    def _sample_window(
        self, mask: np.ndarray, size: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a crop's corner and extent, as fractions of the frame."""
        zoom_range, subsampled = self._config.zoom_range, mask[::2, ::2]
        extent = self._crop_size / size / (np.exp(rng.uniform(*np.log(zoom_range))) if zoom_range else 1)
        corner = augmentation.sample_crop_corner(
            subsampled, tuple(extent * subsampled.shape), self._class_weights, rng
        )
        corner = corner / subsampled.shape
        if not zoom_range:
            corner = np.maximum(np.round(corner * size / self._cell_size), 0) * self._cell_size / size
        return corner, extent

    def _crop_sample(
        self,
        sample: Sample,
        corner: np.ndarray,
        extent: np.ndarray,
        size: np.ndarray,
        rng: np.random.Generator,
    ) -> Sample:
        # A mask node that lies between two pixels takes either at random, so it is centred on average.
        mask_offset = rng.uniform(-0.25, 0.25, 2) / sample["mask"].shape
        shapes = {name: self._crop_size * sample[name].shape[:2] // size for name in self._config.entries}
        shapes |= {"pixels": self._crop_size, "mask": self._crop_size // self._config.stride}
        cropped = Sample()
        for name, shape in shapes.items():
            role, start = sample.roles[name], corner + mask_offset if name == "mask" else corner
            cropped.add_array(name, crop_array(sample[name], role, start, extent, shape), role)
        return cropped


def compute_repeat_factors(frames: Sequence[Frame], num_classes: int) -> np.ndarray:
    """Return how often to draw each frame, from 1 to 8. Frames that contain a rare class are drawn more often.

    This is the repeat factor of Gupta et al., "LVIS: A dataset for large vocabulary instance segmentation", 2019.
    """
    has_class = np.array([frame.pixel_counts[:num_classes] > 0 for frame in frames])
    class_factors = np.sqrt(len(has_class) / np.maximum(has_class.sum(0), 1))
    return np.clip((has_class * class_factors).max(1).round(), 1, _MAX_REPEAT_FACTOR).astype(int)
