"""Reading a frame's resized arrays and stage outputs through the cache."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from agriseg_tf.data.dataset import Frame
from agriseg_tf.data.sample import ArrayRole, Sample
from agriseg_tf.pipeline.cache import PendingTasks, hash_weights, is_cached, load_or_compute
from agriseg_tf.pipeline.preprocessing import Stage, find_producer_stage
from agriseg_tf.pipeline.transforms import crop_array
from agriseg_tf.resizing import resize_images, resize_labels

# The side of a zoomed view, as a fraction of the frame's.
_VIEW_SCALES = 0.8, 0.62


class StageReader:
    """Computes or loads the outputs of stages for a frame. Create a new reader after their weights change.

    Args:
        stages: A model's frozen stages.
        for_training: Whether `Stage.low_precision` may be used.
    """

    def __init__(self, stages: Sequence[Stage], *, for_training: bool = False) -> None:
        self._stages = [
            stage.low_precision if for_training and stage.low_precision else stage for stage in stages
        ]
        self._cache_keys: dict[str, tuple] = {}

    def __call__(self, frame: Frame, names: Sequence[str], view: int = 0) -> Sample:
        """Return the entries `names` for a `view` of `frame` (see `extract_view`). "images" is the view itself."""

        @functools.cache
        def run_stage(stage: Stage) -> dict[str, np.ndarray]:
            return stage.run_unbatched(*map(read_entry, stage.inputs))

        @functools.cache
        def read_entry(name: str) -> np.ndarray:
            if name == "images":
                return extract_view(frame.image(), ArrayRole.IMAGE, frame, view)
            stage = find_producer_stage(self._stages, name)
            if not stage.is_cached:
                return run_stage(stage)[name]
            return load_or_compute(
                (self._get_cache_key(name), frame.image_key, view), lambda: run_stage(stage)[name]
            )

        sample = Sample()
        for name in names:
            sample.add_array(
                name, read_entry(name), ArrayRole.IMAGE if name == "images" else ArrayRole.FEATURES
            )
        # The two closures form a reference cycle, which would retain their arrays until garbage collection.
        run_stage.cache_clear()
        read_entry.cache_clear()
        return sample

    def list_pending_tasks(
        self, frames: Iterable[Frame], names: Sequence[str], view_count: int = 1
    ) -> PendingTasks:
        """Return a task for each of the first `view_count` views of `frames` whose outputs `names` are not cached."""
        tasks: PendingTasks = {}
        for frame, view in itertools.product(frames, range(view_count)):
            keys = tuple((self._get_cache_key(name), frame.image_key, view) for name in names)
            if not all(map(is_cached, keys)):
                tasks[repr(keys)] = functools.partial(self, frame, names, view)
        return tasks

    def _get_cache_key(self, name: str) -> tuple:
        if name not in self._cache_keys and name != "images":
            stage = find_producer_stage(self._stages, name)
            stage_key = name, stage.settings, *map(hash_weights, stage.layers)
            self._cache_keys[name] = (*stage_key, *map(self._get_cache_key, stage.inputs))
        return self._cache_keys.get(name, ())


def read_resized(frame: Frame, size: tuple[int, int], view: int = 0) -> Sample:
    """Read a frame at a model's input size. The cache avoids decoding a large image in every epoch.

    Args:
        frame: The frame to read.
        size: The (height, width) of the result.
        view: See `extract_view`.

    Returns:
        A sample with "pixels", which is the image in its dtype or the normalized channels of its bands, and "mask".
    """

    def compute_pixels() -> np.ndarray:
        image = extract_view(frame.image(), ArrayRole.IMAGE, frame, view)
        image = frame.bands.normalize_image(image) if frame.bands else image
        resized = resize_images(tf.constant(image[None]), size)[0].numpy()
        return (resized.round() if np.issubdtype(image.dtype, np.integer) else resized).astype(image.dtype)

    def compute_mask() -> np.ndarray:
        mask = extract_view(frame.mask(), ArrayRole.MASK, frame, view)
        return resize_labels(tf.constant(mask[None]), size)[0].numpy()

    image_key = (frame.image_key, frame.bands) if frame.bands else frame.image_key
    pixels = load_or_compute(("pixels", image_key, size, view), compute_pixels)
    mask = load_or_compute(("mask", frame.image_key, frame.mask_key, size, view), compute_mask)
    return Sample().add_array("pixels", pixels, ArrayRole.IMAGE).add_array("mask", mask, ArrayRole.MASK)


def extract_view(array: np.ndarray, role: ArrayRole, frame: Frame, view: int) -> np.ndarray:
    """Apply one of a few deterministic augmentations, for stages that are too slow to process each random crop.

    Args:
        array: Any array that covers `frame`.
        role: What `array` represents.
        frame: Its digest seeds the position of the zoomed views.
        view: 0 is the entire frame. Odd views are flipped horizontally, and views from 2 on are zoomed in.

    Returns:
        The view, at the resolution of `array`.
    """
    if view >= 2:
        extent = np.ceil(np.multiply(frame.size, _VIEW_SCALES[view // 2 % 2 - 1])).astype(int)
        corner = np.random.default_rng([int(frame.image_key, 16), view]).integers(frame.size - extent + 1)
        array = crop_array(array, role, corner / frame.size, extent / frame.size)
    return np.ascontiguousarray(array[:, ::-1]) if view % 2 else array
