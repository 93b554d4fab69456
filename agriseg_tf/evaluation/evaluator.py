"""Evaluation of a model on a dataset: selecting the frames and classes to score, and predicting them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from agriseg_tf.classes import VOID
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.data.recording_ids import guess_recording_ids
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.evaluation.class_matching import ClassMatch, match_classes
from agriseg_tf.io.input_tracker import format_truncated_list
from agriseg_tf.mapping import MappingLike
from agriseg_tf.metrics import ModelComparison, Report, ScoringInput
from agriseg_tf.metrics.mask_transforms import MaskRepair
from agriseg_tf.models import SegmentationModel
from agriseg_tf.runtime.bands import COLOR_NAMES


class Evaluation(Report):
    """A `Report` that refers to its frames, so that `evaluation.save` can render them.

    Attributes:
        data: The frames as they were scored, after any undistortion and class mapping.
        model_name: The name of the model in the HTML report.
        left_out: The names of the frames that were excluded because a model was trained on them.
    """

    split: str

    def __init__(self, data: Dataset, split: str, frames: Iterable[ScoringInput], model_name: str) -> None:
        super().__init__(data.classes, frames, split)
        self.data, self.model_name = data, model_name
        self.left_out: list[str] = []

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"left_out": self.left_out}


def evaluate(
    model: SegmentationModel,
    data: Dataset,
    split: str = "test",
    *,
    against: SegmentationModel | None = None,
    mapping: MappingLike | None = None,
    corrected: bool | None = None,
) -> Evaluation:
    """Compute every metric on a split, at the masks' resolution, as `agriseg evaluate` does.

    Frames that a model was trained on are excluded, unless `split` is "train". So are classes that a model lacks.
    The report's `notes` name both. To score another working size, pass `model.with_image_size(size)`.

    Args:
        model: The model to score.
        data: The dataset.
        split: "train", "val" or "test".
        against: A baseline model, to compare with on the same frames.
        mapping: New names for the classes of the dataset and the models, as a dict or a CSV file of source,group.
        corrected: For a model with a camera, whether frames without metadata are already undistorted.

    Returns:
        The report.

    Raises:
        DataError: If the split does not exist, or no frame or class is left to score.
        UsageError: If the two models have different cameras and `corrected` is not True.
    """
    models = {"the model": model} if against is None else {"the model": model, "the baseline model": against}
    if against is not None and against.camera != model.camera and not corrected:
        raise UsageError(
            "The two models undistort their frames with different cameras, so their labels are not aligned. "
            "Evaluate each separately, or pass `corrected=True` to give both the frames unchanged."
        )
    match = match_classes(data, {owner: member.classes.names for owner, member in models.items()}, mapping)
    for member in models.values():
        member.data_loader.check_bands(data)
    stored_frames = data.frames(split)
    adapted_data = replace(data, splits={split: stored_frames}).adapt_to_camera(model.camera, corrected)
    stored_by_frame = dict(zip(adapted_data.frames(split), stored_frames, strict=True))
    undistorted_frames = {frame for frame, stored in stored_by_frame.items() if frame is not stored}
    warnings = list(match.warnings)
    if data.bands:
        warnings.append(data.bands.describe_view())
        for owner, member in models.items():
            model_names = member.bands.names if member.bands else COLOR_NAMES
            if unused_names := [name for name in data.bands.names if name not in model_names]:
                warnings.append(f"Bands that {owner} does not take: {', '.join(unused_names)}.")
    if undistorted_frames:
        warnings.append(
            f"Raw frames and masks undistorted with the model's camera: {len(undistorted_frames)}."
        )
    training_frames = (
        [] if split == "train" else _find_training_frames(stored_by_frame, models, split, warnings)
    )
    excluded_frames = set(training_frames)
    frames = [frame for frame in adapted_data.frames(split) if frame not in excluded_frames]
    frames = _filter_scorable_frames(frames, match, warnings)

    scored_data = replace(
        adapted_data, classes=match.classes, splits={split: list(map(match.remap_frame, frames))}
    )
    report, *baselines = (
        Evaluation(
            scored_data, split, _predict_frames(member, adapted_data, frames, match, table), member.name
        )
        for member, table in zip(models.values(), match.label_lookup_tables, strict=True)
    )
    report.notes, report.left_out = warnings, list(map(_get_printable_name, training_frames))
    for frame, scores in zip(frames, report.by_frame, strict=True):
        if scores.cause and scores.cause.repair:
            repair = _convert_repair(scores.cause.repair, match, frame in undistorted_frames)
            scores.cause = scores.cause._replace(repair=repair)
    for baseline in baselines:
        report.against = ModelComparison(report, baseline, baseline.model_name)
    return report


def _convert_repair(repair: MaskRepair, match: ClassMatch, is_undistorted: bool) -> MaskRepair | None:
    """Convert a repair of the scored mask to one of the stored mask, or return None if there is no equivalent."""
    if repair["action"] == "swap":
        first, second = (match.dataset_names.get(str(repair[key])) for key in ("first", "second"))
        return repair | {"first": first, "second": second} if first and second else None
    return None if repair["action"] == "shift" and is_undistorted else repair


def _find_training_frames(
    stored_by_frame: Mapping[Frame, Frame],
    models: Mapping[str, SegmentationModel],
    split: str,
    warnings: list[str],
) -> list[Frame]:
    """Find the frames that any model was trained on, either as they are scored or as they are stored."""
    warnings.extend(
        f"It is not known which frames {owner} was trained on, so none were excluded. If this split contains any, "
        "the scores are too high."
        for owner, model in models.items()
        if model.trained_on is None
    )
    training_keys = {key for model in models.values() for key in model.trained_on or ()}
    training_frames = [
        frame
        for frame, stored in stored_by_frame.items()
        if {frame.image_key, stored.image_key} & training_keys
    ]
    owners = " or ".join(owner for owner, model in models.items() if model.trained_on)
    if len(training_frames) == len(stored_by_frame):
        raise DataError(
            f"Every {split} frame is excluded, because {owners} was trained on it: {_format_names(training_frames)}. "
            'Score frames that it has not seen, or pass `split="train"`.'
        )
    if training_frames:
        warnings.append(
            f"Excluded {len(training_frames)} of {len(stored_by_frame)} {split} frames, which {owners} was trained "
            f"on: {_format_names(training_frames)}."
        )
    return training_frames


def _filter_scorable_frames(frames: list[Frame], match: ClassMatch, warnings: list[str]) -> list[Frame]:
    """Remove the frames whose masks contain only unscored classes, which would be reported as empty masks."""
    is_scored = match.mask_lookup_table != VOID
    scorable_frames: list[Frame] = []
    unscorable_frames: list[Frame] = []
    for frame in frames:
        is_unscorable = frame.pixel_counts[:VOID].any() and not frame.pixel_counts[is_scored].any()
        (unscorable_frames if is_unscorable else scorable_frames).append(frame)
    if not scorable_frames:
        raise DataError(
            " ".join(["There is nothing to score: no mask contains a class of the model.", *match.warnings])
        )
    if unscorable_frames:
        warnings.append(
            f"Excluded, because their masks contain no scored class: {_format_names(unscorable_frames)}."
        )
    return scorable_frames


def _predict_frames(
    model: SegmentationModel, data: Dataset, frames: list[Frame], match: ClassMatch, lookup_table: np.ndarray
) -> Iterator[ScoringInput]:
    # The data loader passes masks through unchanged, so they need not use the model's classes.
    batches = model.create_frame_batches(
        replace(data, classes=model.classes, splits={"test": frames}), "test"
    )
    stems = [Path(_get_printable_name(frame)).stem for frame in frames]
    recordings = guess_recording_ids(stems, [frame.metadata.recording for frame in frames])
    remaining = zip(frames, recordings, strict=True)
    group_matrix = np.eye(256, dtype=np.float32)[lookup_table[: len(model.classes)], : len(match.classes)]
    for inputs, masks in tqdm(batches, "Scoring", leave=False, delay=2, disable=None):
        predictions = model.predictor.predict_with_grid_scores(inputs)
        for mask, labels, scores in zip(masks.numpy(), *predictions, strict=True):
            frame, recording = next(remaining)
            yield ScoringInput(
                match.mask_lookup_table.take(mask),
                lookup_table.take(labels),
                scores @ group_matrix,
                _get_printable_name(frame),
                recording,
                is_sparse=frame.coverage == "sparse",
            )


def _format_names(frames: Sequence[Frame]) -> str:
    return format_truncated_list(list(map(_get_printable_name, frames)))


def _get_printable_name(frame: Frame) -> str:
    """Replace the undecodable bytes that a file name may contain, because a report must be valid UTF-8."""
    return frame.name.encode(errors="replace").decode()
