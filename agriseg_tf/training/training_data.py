"""Deriving a run's training data from a dataset: a teacher's labels and filled-in masks."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from agriseg_tf import models
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.data.scribbles import get_scribble_warnings
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.errors import UsageError
from agriseg_tf.pipeline.cache import PendingTasks
from agriseg_tf.teaching.copy_paste import find_scarce_classes, get_pasted_frame_count
from agriseg_tf.teaching.label_propagation import filled_in, list_probe_frames, merge_sparse_fallback_val
from agriseg_tf.teaching.linear_probe import create_feature_reader
from agriseg_tf.teaching.soft_labels import MAX_TEACHER_FRAMES, plan_teaching, run_teaching
from agriseg_tf.teaching.starting_model import read_starting_model
from agriseg_tf.training.settings import DATA_VERSION, Settings
from agriseg_tf.training.v2_migration import apply_v2_fill_rule, select_v2_drawers

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingDataPlan:
    """The work that derives a run's training data, before its slow part has run.

    Attributes:
        preview: A dataset with about the frames of the result, but without the derived labels.
        source_frames: The training frames of the result, except the copies with synthetic objects.
        tasks: The uncached encoder and teacher work.
        run: Does the work, and returns the training data.
    """

    preview: Dataset
    source_frames: Sequence[Frame]
    tasks: PendingTasks
    run: Callable[[], Dataset]


def plan_training_data(
    data: Dataset, settings: Settings, data_version: int = DATA_VERSION
) -> TrainingDataPlan:
    """Validate a run's inputs and select its frames.

    Args:
        data: The user's dataset.
        settings: The run's options.
        data_version: The version of the rules to apply.

    Returns:
        The plan.

    Raises:
        UsageError: If an option requires `teacher` or `init`, and that is missing.
        DataError: As `taught` does.
    """
    if data_version < DATA_VERSION:
        data = data.map_training_frames(apply_v2_fill_rule)
    elif settings.fill_void:
        data = data.map_training_frames(Frame.mark_void_as_unlabelled)
    else:
        _log_warnings(get_scribble_warnings(data))
    if settings.teacher:
        return _plan_with_teacher(data, settings, is_v2=data_version < DATA_VERSION)
    for name in ("footage", "topic", "corrected", "bit_depth", "teacher_frames"):
        if getattr(settings, name) not in (None, "", (), []):
            raise UsageError(f"`{name}` applies only with a `teacher`, such as farm or an earlier run.")
    if settings.mapping and not settings.init:
        raise UsageError(
            "`mapping` matches another model's classes to the dataset's. Pass `init` or `teacher`."
        )
    data = merge_sparse_fallback_val(data)
    frames = data.splits.get("train", ())
    has_prior = data.root is not None and read_starting_model(data.root) is not None
    if not (probe_frames := list_probe_frames(frames, has_prior=has_prior)):
        if any(frame.coverage == "sparse" for frame in frames):
            _logger.warning(
                "The labels contain only one class, so no mask is filled in. Label a second class."
            )
        return TrainingDataPlan(data, frames, {}, lambda: data)
    has_default_encoder = settings.backbone in (None, "accurate") and settings.weights != "none"
    features = create_feature_reader(settings.weights if has_default_encoder else None)
    tasks = features.list_pending_tasks(probe_frames)
    return TrainingDataPlan(data, frames, tasks, partial(filled_in, data, features=features))


def _plan_with_teacher(data: Dataset, settings: Settings, *, is_v2: bool) -> TrainingDataPlan:
    assert settings.teacher
    plan = plan_teaching(
        data,
        models.load(settings.teacher),
        settings.footage or (),
        mapping=settings.mapping,
        topic=settings.topic,
        corrected=settings.corrected,
        bit_depth=settings.bit_depth,
        teacher_frames=MAX_TEACHER_FRAMES if settings.teacher_frames is None else settings.teacher_frames,
        limit_footage_only=is_v2,
    )
    _log_warnings(plan.data.notes)

    def run_teacher() -> Dataset:
        result = run_teaching(plan, select_v2_drawers if is_v2 else find_scarce_classes)
        _log_warnings(result.notes[len(plan.data.notes) :])
        return result

    # Whether living classes are scarce is unknown until the teacher has run. In farm footage they usually are.
    frames = plan.splits["train"]
    pasted_count = get_pasted_frame_count(len(frames)) if plan.data.classes.get_role_indices("living") else 0
    copies = [replace(frame, has_mask=False) for frame in sample_evenly(frames, pasted_count)]
    preview = replace(plan.data, splits={**plan.splits, "train": [*frames, *copies]})
    return TrainingDataPlan(preview, frames, plan.scorer.list_pending_tasks(plan.scored_frames), run_teacher)


def _log_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        _logger.warning("%s", warning)
