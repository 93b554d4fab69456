"""Starting and resuming a training run."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf import distributed, models
from agriseg_tf.callbacks import TensorBoard
from agriseg_tf.data import Dataset
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.export.representative_data import sample_frames
from agriseg_tf.io.output_directory import open_output
from agriseg_tf.io.paths import PathLike
from agriseg_tf.models import SegmentationModel
from agriseg_tf.teaching.soft_labels import AGREEMENT, MAX_TEACHER_FRAMES, NO_LIVING_CLASS_WARNING
from agriseg_tf.training import time_estimate
from agriseg_tf.training.callbacks import (
    AdaptiveLengthCallback,
    CheckpointCallback,
    ProgressBarCallback,
    TeacherAgreementCallback,
    create_divergence_error,
)
from agriseg_tf.training.checkpoint_selection import compute_noise_margin
from agriseg_tf.training.devices import describe_devices
from agriseg_tf.training.finalization import finalize_run
from agriseg_tf.training.model_factory import create_model
from agriseg_tf.training.run_directory import RunFolder, hash_dataset
from agriseg_tf.training.run_writer import RunWriter
from agriseg_tf.training.schedule import find_final_epoch, list_validation_epochs
from agriseg_tf.training.settings import (
    DATA_VERSION,
    RunRecord,
    Settings,
    merge_resumed_settings,
    normalize_settings,
)
from agriseg_tf.training.training_data import TrainingDataPlan, plan_training_data
from agriseg_tf.training.v2_migration import can_resume_with_updated_teacher

# If deriving the labels takes longer than this, a temporary model is timed first, for an estimate of the whole run.
_SLOW_STAGE_SECONDS = 30

_logger = logging.getLogger(__name__)


def train(
    data: Dataset,
    folder: PathLike,
    settings: Settings | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    strategy: tf.distribute.Strategy | None = None,
) -> RunFolder:
    """Train a model as `agriseg train` does. `models.load(folder)` then opens the best model.

    Args:
        data: The dataset.
        folder: The run directory.
        settings: The options. By default all follow from the data.
        resume: Continue from the directory's last checkpoint, to the same model as an uninterrupted run. Only
            `settings.epochs` may change. If the directory contains no run, one is started.
        overwrite: Replace an earlier run. It stays intact until this run's first epoch ends.
        callbacks: Additional Keras callbacks.
        strategy: Each batch is split among its replicas. By default all GPUs, or the cluster in `TF_CONFIG`.

    Returns:
        The run directory.

    Raises:
        UsageError: If the options are invalid or conflict with the stored run, or the directory may not be written.
        DataError: If the data is unusable or has changed since the run started, or training diverges.
        ConnectionError: If a worker of the cluster is lost.
    """
    if resume and overwrite:
        raise UsageError("`resume=True` continues a run and `overwrite=True` replaces it. Pass only one.")
    strategy = strategy or distributed.get_default_strategy()
    run = RunFolder(folder)
    with ExitStack() as exit_stack:
        output = None
        if distributed.is_chief(strategy):
            # Waiting for another run's lock could take hours, and would end in a refusal or in replacing its model.
            output = exit_stack.enter_context(open_output(folder, "train", overwrite=overwrite, wait=False))
        resume = resume and run.has_started()
        writer = RunWriter(output, resume=resume) if output else None
        try:
            run_training(run, writer, data, settings or Settings(), resume, callbacks, strategy)
        except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
            if distributed.is_multi_worker(strategy):
                raise ConnectionError("A worker was lost. Restart all workers with `resume=True`.") from error
            raise
    return run


def run_training(
    run: RunFolder,
    writer: RunWriter | None,
    data: Dataset,
    settings: Settings,
    resume: bool = False,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    strategy: tf.distribute.Strategy | None = None,
) -> None:
    """Do the work of `train`, for a caller that has locked the directory. Only the chief worker has a `writer`."""
    strategy, settings = strategy or distributed.get_default_strategy(), normalize_settings(settings)
    stored = run.read_record() if resume else None
    adaptive_length = settings.epochs is None and (stored is None or stored.adaptive_length)
    if stored:
        settings = merge_resumed_settings(stored.to_settings(), settings, run.path)
    _logger.info("%s", describe_devices(strategy))
    data, data_key = _derive_training_data(run, stored, data, settings, strategy)
    # This also keeps the chief from writing until every worker has read the directory.
    if not distributed.is_equal_across_workers(strategy, (data_key, settings, resume and run.last.exists())):
        raise UsageError(
            "The workers differ in their data, their options or their checkpoint. Give each the same command "
            f"and dataset. To resume, each must see the chief's {run.path}: share that directory or copy it."
        )
    with strategy.scope():
        if resume and run.last.exists():
            model = models.load(run.last)
        else:
            model = create_model(data, settings)
            if not model.is_prepared:
                _logger.info("Training the earlier stages. The time estimate follows them.")
            model.prepare(data)
    if not settings.teacher and not model.classes.get_role_indices("living"):
        _logger.warning(NO_LIVING_CLASS_WARNING)
    batches = model.batches(data, "train", batch_size=settings.batch_size, seed=settings.seed or 0)
    record = RunRecord(
        **dataclasses.asdict(_resolve_defaults(settings, model, data, batches)),
        data_key=data_key,
        data_version=stored.data_version if stored else DATA_VERSION,
        adaptive_length=adaptive_length,
    )
    completed_epochs = int(model.optimizer.iterations.numpy()) // len(batches)
    if completed_epochs > (record.epochs or 0):
        raise UsageError(
            f"{run.path} has trained for {completed_epochs} epochs already, which exceeds `epochs={record.epochs}`."
        )
    if not distributed.is_equal_across_workers(strategy, completed_epochs):
        raise UsageError(f"The workers' copies of {run.last} differ. Give each the chief's.")
    if writer:
        samples = [] if resume else sample_frames(data)
        writer.start_run(lambda target: target.write_initial_files(record, samples, _list_frame_names(data)))
    checkpoints = _fit_model(run, writer, record, model, data, batches, completed_epochs, callbacks)
    if writer:
        last_model = model if strategy.num_replicas_in_sync == 1 else None
        finalize_run(writer, data, checkpoints.history, _get_validation_split(data), last_model)
    # A worker that exited earlier would appear lost to the chief.
    distributed.is_equal_across_workers(strategy, None)


def _derive_training_data(
    run: RunFolder,
    stored: RunRecord | None,
    data: Dataset,
    settings: Settings,
    strategy: tf.distribute.Strategy,
) -> tuple[Dataset, str]:
    """Return the data with its derived labels, and its digest. For a resumed run, verify that digest."""
    # Release 0.1.0 hashed the masks before they were filled in, and may have chosen another validation set.
    restored = run.restore_splits(data) if stored and not settings.teacher else None
    if restored:
        data = dataclasses.replace(restored, has_fallback_val=False)
    plan = plan_training_data(data, settings, stored.data_version if stored else DATA_VERSION)
    stage_seconds = time_estimate.estimate_task_seconds(plan.tasks)
    if stage_seconds > _SLOW_STAGE_SECONDS:
        _log_early_estimate(
            plan, settings, stage_seconds, can_time_model=not stored and strategy.num_replicas_in_sync == 1
        )
    data = plan.run()
    data_key = hash_dataset(restored or data)
    if stored and stored.data_key != data_key:
        if stored.data_version == DATA_VERSION or not can_resume_with_updated_teacher(
            run, data, plan.source_frames
        ):
            raise DataError(
                f"The data {'or the teacher ' * bool(settings.teacher)}has changed since {run.path} started, so it "
                f"cannot resume. To continue with the new data, train into another directory with `init={run.path}`."
            )
        _logger.warning(
            "%s started with an earlier release of the teacher %s. It resumes on the same images with the current "
            "teacher's labels and the current masks.",
            run.path,
            settings.teacher,
        )
    return data, data_key


def _log_early_estimate(
    plan: TrainingDataPlan, settings: Settings, stage_seconds: float, *, can_time_model: bool
) -> None:
    """Log the duration of the whole run, by timing a temporary model on placeholder labels."""
    stage_text = f"{time_estimate.format_duration(stage_seconds)} to label the frames"
    frames = time_estimate.add_placeholder_labels(plan.preview.frames("train"), len(plan.preview.classes))
    data = dataclasses.replace(
        plan.preview, splits={**plan.preview.splits, "train": frames}, has_fallback_val=False
    )
    model = create_model(data, settings, verbose=False) if can_time_model else None
    if model is None or not model.is_prepared:
        _logger.info("Estimated time: %s. The estimate for training follows.", stage_text)
        return
    batches = model.batches(data, "train", batch_size=settings.batch_size)
    epoch_count = settings.epochs or model.get_default_epoch_count(data, len(batches))
    validation_count = len(list_validation_epochs(epoch_count, len(batches)))
    fit_seconds = time_estimate.estimate_fit_seconds(
        model, data, batches, _get_validation_split(data), epoch_count, validation_count, plan.tasks
    )
    total_text = time_estimate.format_duration(stage_seconds + fit_seconds)
    _logger.info("Estimated time: %s in total, including %s.", total_text, stage_text)


def _fit_model(
    run: RunFolder,
    writer: RunWriter | None,
    record: RunRecord,
    model: SegmentationModel,
    data: Dataset,
    batches: tf.data.Dataset,
    completed_epochs: int,
    callbacks: Sequence[keras.callbacks.Callback],
) -> CheckpointCallback:
    """Train the remaining epochs, and return the callback that has the run's history."""
    validation_split, step_count = _get_validation_split(data), len(batches)
    validation_epochs = list_validation_epochs(record.epochs or 0, step_count)
    # The first epoch is always saved, because its checkpoint replaces any earlier run in the directory.
    checkpoints = CheckpointCallback(
        run,
        writer,
        completed_epochs,
        {1, *validation_epochs},
        compute_noise_margin(data.splits.get("val", ())),
    )
    monitored_classes = _list_monitored_classes(data, validation_split) if record.adaptive_length else None

    def get_final_epoch() -> int:
        if not monitored_classes:
            return validation_epochs[-1]
        return find_final_epoch(checkpoints.history, validation_epochs, monitored_classes)

    final_epoch = get_final_epoch()
    _logger.info(
        "Training %s on %s: %s%d epoch%s of %d step%s, %d done.",
        f"{model.family} ({record.backbone})" if record.backbone else model.family,
        data,
        "up to " if monitored_classes else "",
        final_epoch,
        "s" * (final_epoch != 1),
        step_count,
        "s" * (step_count != 1),
        completed_epochs,
    )
    try:
        if completed_epochs < final_epoch:
            validation_count = sum(completed_epochs < epoch <= final_epoch for epoch in validation_epochs)
            seconds = time_estimate.estimate_fit_seconds(
                model, data, batches, validation_split, final_epoch - completed_epochs, validation_count
            )
            _logger.info("Estimated time: %s until the run ends.", time_estimate.format_duration(seconds))
        model.optimizer.set_schedule(final_epoch * step_count, start=0)
        model.fit(
            batches,
            validation_data=model.batches(data, validation_split) if validation_split else None,
            validation_freq=validation_epochs,
            initial_epoch=completed_epochs,
            epochs=final_epoch,
            shuffle=False,
            verbose=0,
            callbacks=[
                *([TeacherAgreementCallback()] if validation_split == AGREEMENT else []),
                ProgressBarCallback(get_final_epoch),
                checkpoints,
                AdaptiveLengthCallback(get_final_epoch),
                TensorBoard(run.logs),
                *callbacks,
            ],
        )
    except tf.errors.InvalidArgumentError as error:
        # The op rejects non-finite energies before any loss is logged.
        if "AgrisegAlphaExpansion" in error.message:
            raise create_divergence_error(run, checkpoints.history.best) from error
        raise
    return checkpoints


def _get_validation_split(data: Dataset) -> str | None:
    return next((split for split in ("val", AGREEMENT) if data.splits.get(split)), None)


def _list_monitored_classes(data: Dataset, validation_split: str | None) -> list[str] | None:
    """Return the classes of the training masks, or None unless the validation split measures all of them."""
    is_trained = data.class_frequencies() > 0
    if not validation_split or not data.class_frequencies(validation_split)[is_trained].all():
        return None
    return [data.classes.names[index] for index in np.flatnonzero(is_trained)]


def _resolve_defaults(
    settings: Settings, model: SegmentationModel, data: Dataset, batches: tf.data.Dataset
) -> Settings:
    """Make the defaults explicit, so that the run resumes identically under a release with other defaults."""
    config, parameters = model.get_config(), inspect.signature(type(model)).parameters
    options = {
        name: config.get(name) for name in ("backbone", "image_size", "transfer") if name in parameters
    }
    defaults = Settings(
        model=model.family,
        epochs=model.get_default_epoch_count(data, len(batches)),
        batch_size=batches.element_spec[1].shape[0],
        # The shortest decimal that rounds to the same float32.
        learning_rate=float(str(np.float32(model.optimizer.learning_rate))),
        seed=0,
        teacher_frames=MAX_TEACHER_FRAMES if settings.teacher else None,
        **options,
    )
    return dataclasses.replace(defaults, **settings.get_explicit_values())


def _list_frame_names(data: Dataset) -> dict[str, list[str]]:
    prefix = f"{data.root}{os.sep}" if data.root else ""
    return {
        split: [frame.name.removeprefix(prefix) for frame in data.splits.get(split, ())]
        for split in ("train", "val")
    }
