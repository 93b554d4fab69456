"""A teacher's cached class scores, mapped to a student's classes, and the labels that follow from them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf
import xxhash

from agriseg_tf.classes import VOID
from agriseg_tf.data import Frame
from agriseg_tf.data.masks import count_values
from agriseg_tf.data.sample import ArrayRole, TrainingTarget
from agriseg_tf.mapping import ClassMapping
from agriseg_tf.models import SegmentationModel
from agriseg_tf.pipeline.cache import PendingTasks, hash_weights, is_cached, load_or_compute
from agriseg_tf.pipeline.cached_reader import StageReader
from agriseg_tf.pipeline.transforms import MIN_TEACHER_SCORE, TEACHER
from agriseg_tf.resizing import fit_size_to_area, resize_labels

# The approximate maximum areas of the stored score grid, and of the grid on which hard labels are derived from it.
_MAX_SCORE_NODES, _MAX_LABEL_NODES = 64_000, 500_000
# The keys of a model's config in format version 2, in their order, and "bands". Stored runs depend on their digest.
_DIGEST_KEYS = (
    *(
        "version",
        "name",
        "classes",
        "class_frequencies",
        "camera",
        "trained_on",
        "temperature",
        "needs_plain_moves",
    ),
    *("notice", "weights", "image_size", "superpixels", "backbone", "transfer", "tiled", "bands"),
)


class TeacherScorer:
    """Computes a teacher's scores for the student's classes. They are all 0 where it predicts an unmatched class.

    Args:
        teacher: The model.
        class_mapping: From the teacher's classes to the student's.

    Attributes:
        cache_key: A digest of the teacher and the mapping.
    """

    def __init__(self, teacher: SegmentationModel, class_mapping: ClassMapping) -> None:
        self._teacher, self._matrix = teacher, class_mapping.matrix
        self._reader = StageReader(teacher.data_loader.stages, for_training=True)
        weights_key, lookup_table = hash_weights(teacher), class_mapping.lookup_table.tolist()
        config = teacher.get_config() | {"name": None, "trained_on": None}
        self.cache_key = xxhash.xxh3_128_hexdigest(repr((weights_key, config, lookup_table)).encode())
        classes = teacher.classes.with_roles(dict.fromkeys(teacher.classes.names)).get_config()
        config = {name: config[name] for name in _DIGEST_KEYS if name in config}
        config |= {"version": 2, "classes": classes}
        self._mask_key = xxhash.xxh3_128_hexdigest(repr((weights_key, config, lookup_table)).encode())

    def __call__(self, frame: Frame) -> np.ndarray:
        """Return the float16 scores for `frame`, shape (h, w, L)."""
        frame = frame.select_bands(self._teacher.bands)
        return load_or_compute(self._get_cache_key(frame), lambda: self._compute_scores(frame))

    def list_pending_tasks(self, frames: Iterable[Frame]) -> PendingTasks:
        """Return a task for each of `frames` whose scores are not cached."""
        tasks: PendingTasks = {}
        for frame in (frame.select_bands(self._teacher.bands) for frame in frames):
            if not is_cached(key := self._get_cache_key(frame)):
                # The task also caches the teacher's features, so it takes their key: a student may share them.
                feature_keys = self._reader.list_pending_tasks([frame], self._teacher.data_loader.entries)
                tasks[next(iter(feature_keys), repr(key))] = partial(self, frame)
        return tasks

    def attach_scores(self, frame: Frame) -> Frame:
        """Return `frame` with the scores as soft labels, and the top-scoring classes as its mask if it has none."""
        scores = self(frame)
        targets = {**frame.targets, TEACHER: TrainingTarget(ArrayRole.SOFT_LABELS, partial(self, frame))}
        if frame.has_mask:
            return replace(frame, targets=targets)
        fractions = count_values(_select_top_class(scores)) / (scores.shape[0] * scores.shape[1])
        return replace(
            frame,
            mask=partial(self._compute_hard_labels, frame),
            mask_key=self._mask_key,
            pixel_counts=np.ceil(fractions * frame.size[0] * frame.size[1]).astype(np.int64),
            targets=targets,
        )

    def _get_cache_key(self, frame: Frame) -> tuple:
        return TEACHER, self.cache_key, frame.image_key, frame.coverage == "dense"

    def _compute_scores(self, frame: Frame) -> np.ndarray:
        sample = self._reader(frame, ("images", *self._teacher.data_loader.entries))
        scores = self._teacher.scores({name: array[None] for name, array in sample.items()})[0]
        if scores.shape[0] * scores.shape[1] > _MAX_SCORE_NODES:
            size = fit_size_to_area(scores.shape[:2], _MAX_SCORE_NODES, 1)
            scores = tf.image.resize(scores, size, "area").numpy()
        is_matched = self._matrix.sum(1)[scores.argmax(-1), None]
        mapped_scores = np.maximum(scores, MIN_TEACHER_SCORE) @ self._matrix * is_matched
        # A dense mask is evidence against the classes that the teacher lacks too, so none of them may score 0.
        return np.maximum(mapped_scores, MIN_TEACHER_SCORE * (frame.coverage == "dense")).astype(np.float16)

    def _compute_hard_labels(self, frame: Frame) -> np.ndarray:
        is_large = frame.size[0] * frame.size[1] > _MAX_LABEL_NODES
        size = fit_size_to_area(frame.size, _MAX_LABEL_NODES, 1) if is_large else frame.size
        labels = _select_top_class(tf.image.resize(self(frame), size).numpy())
        return resize_labels(tf.constant(labels[None]), frame.size)[0].numpy()


def _select_top_class(scores: np.ndarray) -> np.ndarray:
    return np.where(scores.any(-1), scores.argmax(-1), VOID).astype(np.uint8)
