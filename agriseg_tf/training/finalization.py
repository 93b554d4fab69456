"""The last steps of a run: selecting its checkpoint, and calibrating that model's confidence."""

import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from agriseg_tf import models
from agriseg_tf.data import Dataset
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.inference.temperature_scaling import fit_temperature
from agriseg_tf.models import SegmentationModel
from agriseg_tf.training.checkpoint_selection import (
    compute_frame_counts,
    compute_noise_margin,
    is_significantly_better,
)
from agriseg_tf.training.run_directory import RunHistory
from agriseg_tf.training.run_writer import RunWriter

_MAX_CALIBRATION_FRAMES = 64

_logger = logging.getLogger(__name__)


def finalize_run(
    writer: RunWriter,
    data: Dataset,
    history: RunHistory,
    validation_split: str | None,
    last_model: SegmentationModel | None,
) -> None:
    """Select and calibrate the best model, and warn about classes that it never predicts. Only the chief calls this.

    Args:
        writer: The run's writer.
        data: The training data.
        history: The history of the finished run.
        validation_split: The split on which to calibrate, or None to skip calibration.
        last_model: The model of the last epoch if it is not distributed, which avoids loading it.
    """
    best_epoch = _select_best_epoch(writer, data, history)
    if names := history.never_predicted.get(best_epoch):
        _logger.warning(
            "This model never predicts %s. Label more of %s, raise `epochs`, or for small objects raise `image_size`.",
            ", ".join(names),
            "them" if len(names) > 1 else "it",
        )
    is_last = best_epoch == len(history.epochs)

    def calibrate_best_model(split: str) -> None:
        model = last_model if is_last and last_model is not None else models.load(writer.run.best)
        _calibrate_temperature(model, data, split)
        # Resuming a finished run calls `fit`, which resets this.
        model.never_predicted = tuple(names or ())
        writer.replace_best(model, is_last=is_last)

    if validation_split:
        _call_outside_strategy(calibrate_best_model, validation_split)


def _call_outside_strategy[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` in a new thread, which is outside any strategy's scope, so no other worker participates."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def _select_best_epoch(writer: RunWriter, data: Dataset, history: RunHistory) -> int:
    """Return the epoch to keep. An earlier checkpoint stays the best only if it passes the significance test."""
    run, scores, best_epoch = writer.run, history.get_validation_scores(), history.best or 0
    if not scores or best_epoch == (last_epoch := max(scores)):
        return best_epoch
    margin = compute_noise_margin(data.frames("val"))
    if best_epoch in scores and scores[best_epoch] - scores[last_epoch] > margin:
        earlier, later = (
            _call_outside_strategy(compute_frame_counts, path, data) for path in (run.best, run.last)
        )
        if is_significantly_better(earlier, later, margin):
            return best_epoch
    writer.promote_last_checkpoint(last_epoch)
    return last_epoch


def _calibrate_temperature(model: SegmentationModel, data: Dataset, split: str) -> None:
    subset = dataclasses.replace(
        data, splits={split: sample_evenly(data.frames(split), _MAX_CALIBRATION_FRAMES)}
    )
    model.temperature = 1.0
    model.temperature = fit_temperature(
        pair
        for inputs, masks in model.create_frame_batches(subset, split)
        for pair in zip(model.scores(inputs), masks.numpy(), strict=True)
    )
