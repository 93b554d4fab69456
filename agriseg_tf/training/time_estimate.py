"""Estimating a run's duration by timing a few frames and training steps on this machine."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf.data import Dataset, Frame
from agriseg_tf.data.sample import ArrayRole, TrainingTarget
from agriseg_tf.models import SegmentationModel
from agriseg_tf.pipeline.cache import PendingTasks
from agriseg_tf.pipeline.transforms import TEACHER

# The first task or step includes tracing, so it is not timed.
_TIMED_TASKS, _TIMED_STEPS = 2, 3
# The time to validate a frame, relative to the time to train on crops of the same total area.
_VALIDATION_COST = 0.5


def estimate_task_seconds(tasks: PendingTasks) -> float:
    """Run the first few of `tasks`, whose results stay in the cache, and return the estimated time for the rest."""
    durations = []
    for run_task in list(tasks.values())[: _TIMED_TASKS + 1]:
        start = time.perf_counter()
        run_task()
        durations.append(time.perf_counter() - start)
    return (len(tasks) - len(durations)) * min(durations, default=0)


def measure_step_seconds(model: SegmentationModel, batches: tf.data.Dataset) -> float:
    """Time a few training steps on one of `batches`, then restore the state of `model` and its optimizer."""
    with model.distribute_strategy.scope():
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
    saved_state = [
        (variable, variable.numpy())
        for variable in (
            *model.trainable_variables,
            *model.non_trainable_variables,
            *model.optimizer.variables,
        )
    ]
    timestamps: list[float] = []
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: timestamps.append(time.perf_counter())
    )
    # The batch has the same signature as the real ones, so the real `fit` reuses this trace.
    repeated_batch = tf.data.Dataset.from_tensors(next(iter(batches))).repeat(_TIMED_STEPS + 2)
    model.fit(repeated_batch, shuffle=False, verbose=0, callbacks=[timer])
    for variable, value in saved_state:
        variable.assign(value)
    return statistics.median(np.diff(timestamps[1:]).tolist())


def estimate_fit_seconds(
    model: SegmentationModel,
    data: Dataset,
    batches: tf.data.Dataset,
    validation_split: str | None,
    epoch_count: int,
    validation_count: int,
    excluded_tasks: PendingTasks | None = None,
) -> float:
    """Estimate the duration of `fit`, including the frozen stages whose outputs are not cached yet.

    Args:
        model: The model. Its state is unchanged afterwards.
        data: The training data.
        batches: The model's training batches of `data`.
        validation_split: The split on which the run validates, if any.
        epoch_count, validation_count: The numbers of remaining epochs and validation passes.
        excluded_tasks: Tasks whose time is counted elsewhere.

    Returns:
        The time in seconds.
    """
    epoch_seconds, seconds = measure_step_seconds(model, batches) * len(batches), 0.0
    for split in filter(None, ("train", validation_split)):
        tasks = model.data_loader.list_pending_tasks(data, split)
        seconds += estimate_task_seconds(
            {key: tasks[key] for key in tasks if key not in (excluded_tasks or ())}
        )
    size_ratio = len(data.splits.get(validation_split or "", ())) / len(data.frames("train"))
    return seconds + epoch_seconds * (epoch_count + _VALIDATION_COST * size_ratio * validation_count)


def add_placeholder_labels(frames: Sequence[Frame], num_classes: int) -> list[Frame]:
    """Return `frames` with constant labels where a teacher or the fill will add real ones, to time training early."""
    scores = np.full((1, 1, num_classes), 1 / num_classes, np.float16)
    targets = {TEACHER: TrainingTarget(ArrayRole.SOFT_LABELS, lambda: scores)}

    def add_labels(frame: Frame) -> Frame:
        if frame.coverage == "dense":
            return replace(frame, targets=targets)
        return replace(
            frame,
            mask=partial(np.zeros, frame.size, np.uint8),
            mask_key="placeholder",
            pixel_counts=np.bincount([0], [frame.size[0] * frame.size[1]], 256),
            read_unlabelled=None,
            targets=targets,
        )

    return list(map(add_labels, frames))


def format_duration(seconds: float) -> str:
    """Format an estimate at a precision that matches its accuracy.

    Example:
        >>> [format_duration(seconds) for seconds in (20, 130, 2000, 9000)]
        ['under 1 minute', 'about 2 minutes', 'about 35 minutes', 'about 2.5 hours']
    """
    minutes = seconds / 60
    if minutes < 1:
        return "under 1 minute"
    if minutes >= 90:
        return f"about {minutes / 60:.1f} hours"
    rounded = round(minutes) if minutes < 20 else 5 * round(minutes / 5)
    return f"about {rounded} minute{'s' * (rounded > 1)}"
