"""The full evaluation of a set of frames."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from agriseg_tf.classes import ClassSet
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.errors import DataError
from agriseg_tf.metrics import formatting, label_errors, object_metrics
from agriseg_tf.metrics.bootstrap import (
    compute_difference_intervals,
    compute_finite_mean,
    compute_iou,
    compute_iou_intervals,
    group_indices,
)
from agriseg_tf.metrics.confusion import compute_class_scores, compute_overall_scores
from agriseg_tf.metrics.frame_metrics import (
    AggregateCounts,
    FrameScores,
    ScoringInput,
    compute_pixel_accuracy,
    score_frame,
)

#: The key in `by_recording` for frames of unknown recording, if other frames have one.
UNKNOWN_RECORDING = "(unknown)"


class GroupScores(NamedTuple):
    """The scores of a group of frames. Intervals have their lower and upper limit on the last axis."""

    frames: int
    mean_iou: float
    mean_iou_interval: np.ndarray
    pixel_accuracy: float
    iou: np.ndarray
    iou_intervals: np.ndarray

    @classmethod
    def from_frames(cls, frames: Sequence[FrameScores]) -> GroupScores:
        pixel_counts = np.stack([frame.pixel_counts for frame in frames])
        iou = compute_iou(pixel_counts.sum(0))
        intervals = compute_iou_intervals(pixel_counts, [frame.recording for frame in frames])
        return cls(
            len(frames),
            float(compute_finite_mean(iou)),
            intervals[-1],
            compute_pixel_accuracy(pixel_counts.sum(0)),
            iou,
            intervals[:-1],
        )


class IouDifference(NamedTuple):
    """Two models' IoU, and the interval of the first minus the second."""

    iou: float
    other_iou: float
    interval: np.ndarray

    @property
    def change(self) -> float:
        return self.iou - self.other_iou

    @property
    def verdict(self) -> str | None:
        """One of "better", "worse" and "within noise", or None where there is no score."""
        if math.isnan(self.iou):
            return None
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "within noise"


class ModelComparison:
    """The differences between `report` and the baseline `other`, which score the same frames.

    Attributes:
        name: The name of the baseline model.
        mean, by_class: The `IouDifference` of the mIoU, and of each class's IoU.
        by_frame: The difference in each frame's mIoU, (N,).
    """

    def __init__(self, report: Report, other: Report, name: str) -> None:
        self.other, self.name = other, name
        pixel_counts = np.array(
            [[frame.pixel_counts for frame in model_report.by_frame] for model_report in (report, other)]
        )
        iou, other_iou = (
            np.append(model_report.per_class["iou"], model_report.mean_iou)
            for model_report in (report, other)
        )
        intervals = compute_difference_intervals(
            pixel_counts[0], pixel_counts[1], [frame.recording for frame in report.by_frame]
        )
        *self.by_class, self.mean = map(IouDifference, iou.tolist(), other_iou.tolist(), intervals)
        self.by_frame = np.subtract(*compute_finite_mean(compute_iou(pixel_counts)))

    def to_dict(self) -> dict[str, Any]:
        def serialize_difference(change: IouDifference) -> dict[str, Any]:
            return {
                "change": _to_json_value(change.change),
                "interval": _to_json_value(change.interval),
                "verdict": change.verdict,
            }

        return {
            "model": self.name,
            "mean_iou": self.mean.other_iou,
            **serialize_difference(self.mean),
            "classes": {
                name: {"iou": _to_json_value(change.other_iou), **serialize_difference(change)}
                for name, change in zip(self.other.classes.names, self.by_class, strict=True)
            },
            "by_frame": [
                {
                    "name": frame.name,
                    "mean_iou": _to_json_value(frame.mean_iou),
                    "change": _to_json_value(change),
                }
                for frame, change in zip(self.other.by_frame, self.by_frame, strict=True)
            ],
        }


class Report:
    """Scores of predicted labels against masks. It prints as a table, also in a notebook.

    A class that is in no mask has no scores, and is excluded from the means.

    Args:
        classes: The classes that masks and labels index.
        pairs: For each frame a (mask, labels) pair of (H, W) class indices, or a `ScoringInput`.
        split: The name of the split, for messages.

    Raises:
        DataError: If every mask is void.
        UsageError: If a mask and its labels differ in shape, or a label is out of range.

    Attributes:
        mean_iou, mean_precision, mean_recall, pixel_accuracy, boundary_f: Fractions.
        mean_iou_interval, iou_intervals: 95% intervals, (2,) and (L, 2).
        false_specks: The number of small, mostly misclassified predicted regions per frame.
        confusion: Pixels by true class (row) and predicted class (column).
        per_class: Arrays (L,) under "iou", "precision", "recall" and "boundary_f".
        objects: (L, 3, 2): for small, medium and large objects, how many there are and how many were found.
        made_up: (L, 3): the number of false-positive objects of those sizes.
        by_frame: The `FrameScores` of each frame, in order.
        by_recording: The `GroupScores` of each recording, if any frame's recording is known.
        suspects: The frames whose masks seem incorrect, in descending order of suspicion.
        weak_model_warning: An explanation if the model is too weak to judge the masks, or else None.
        against: A `ModelComparison` with another model, if one was made.
        notes: Warnings about the scores, such as excluded frames and classes.
    """

    def __init__(
        self,
        classes: ClassSet,
        pairs: Iterable[tuple[np.ndarray, np.ndarray] | ScoringInput],
        split: str | None = None,
    ) -> None:
        self.classes, self.split = classes, split
        self.by_frame: list[FrameScores] = []
        self.against: ModelComparison | None = None
        self.notes: list[str] = []
        totals, label_error_features = None, []
        inputs = (ScoringInput(*pair) for pair in pairs)
        named_inputs = (frame._replace(name=frame.name or str(n)) for n, frame in enumerate(inputs))
        # A frame is scored while `pairs` predicts the next.
        for frame, counts, features in map_in_threads(
            lambda frame_input: score_frame(frame_input, len(classes)), named_inputs, 1
        ):
            self.by_frame.append(frame)
            label_error_features.append(features)
            totals = AggregateCounts(*map(operator.add, totals, counts)) if totals else counts
        if totals is None or not totals.confusion.any():
            raise DataError(f"There is nothing to score: every {split or 'provided'} mask is void.")
        self.frames = len(self.by_frame)
        self._set_aggregate_scores(totals)

        overall = GroupScores.from_frames(self.by_frame)
        self.mean_iou_interval, self.iou_intervals = overall.mean_iou_interval, overall.iou_intervals
        groups = group_indices([frame.recording for frame in self.by_frame])
        self.by_recording = {
            str(name or UNKNOWN_RECORDING): GroupScores.from_frames(
                [self.by_frame[index] for index in members]
            )
            for name, members in groups.items()
            if any(groups)
        }
        for frame, detection in zip(
            self.by_frame, label_errors.detect_label_errors(label_error_features, classes.names), strict=True
        ):
            frame.suspicion, frame.cause = detection
        self.weak_model_warning = label_errors.describe_weak_model(label_error_features)
        self.suspects = sorted((f for f in self.by_frame if f.cause), key=lambda frame: -frame.suspicion)

    def _set_aggregate_scores(self, totals: AggregateCounts) -> None:
        self.confusion = totals.confusion
        overall = {name: float(score) for name, score in compute_overall_scores(self.confusion).items()}
        self.mean_iou, self.pixel_accuracy = overall["mean_iou"], overall["pixel_accuracy"]
        self.mean_precision, self.mean_recall = overall["mean_precision"], overall["mean_recall"]
        self.per_class = {
            name: scores.numpy() for name, scores in compute_class_scores(self.confusion).items()
        }
        recall, precision = (totals.boundaries[:, 1::2] / np.maximum(totals.boundaries[:, ::2], 1)).T
        f_scores = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
        self.per_class["boundary_f"] = np.where(totals.boundaries[:, 0] > 0, f_scores, np.nan)
        self.boundary_f = float(compute_finite_mean(self.per_class["boundary_f"]))
        self.false_specks = int(totals.specks) / max(1, sum(not f.is_sparse for f in self.by_frame))
        count, missed = np.moveaxis(totals.objects, -1, 0)
        self.objects, self.made_up = np.stack([count, count - missed], -1), totals.predicted_objects[..., 1]

    def get_worst_frames(self) -> list[FrameScores]:
        """Return the frames in ascending order of mIoU. Sparse masks come last, because their mIoU is unreliable."""
        scored_frames = (frame for frame in self.by_frame if frame.pixel_counts.any())
        return sorted(scored_frames, key=lambda frame: (frame.is_sparse, frame.mean_iou))

    def to_dict(self) -> dict[str, Any]:
        """Return all results as JSON values, with None for an undefined score."""

        def serialize_by_size(objects: np.ndarray, made_up: np.ndarray) -> dict[str, dict[str, int]]:
            rows = zip(object_metrics.OBJECT_SIZES, objects.tolist(), made_up.tolist(), strict=True)
            return {
                size: {"count": n, "found": found, "made_up": false_positives}
                for size, (n, found), false_positives in rows
            }

        means = "mean_iou", "mean_iou_interval", "pixel_accuracy", "mean_precision", "mean_recall"
        return {
            "split": self.split,
            "frames": self.frames,
            **{name: _to_json_value(getattr(self, name)) for name in (*means, "boundary_f", "false_specks")},
            "objects": serialize_by_size(self.objects.sum(0), self.made_up.sum(0)),
            "classes": {
                name: {
                    **{column: _to_json_value(scores[index]) for column, scores in self.per_class.items()},
                    "iou_interval": _to_json_value(self.iou_intervals[index]),
                    "pixels": int(self.confusion[index].sum()),
                    "objects": serialize_by_size(self.objects[index], self.made_up[index]),
                }
                for index, name in enumerate(self.classes.names)
            },
            "confusion": self.confusion.tolist(),
            "notes": self.notes,
            "weak_model_warning": self.weak_model_warning,
            "by_recording": {
                name: self._serialize_recording(scores) for name, scores in self.by_recording.items()
            },
            "by_frame": list(map(self._serialize_frame, self.by_frame)),
            "against": self.against and self.against.to_dict(),
        }

    def _serialize_recording(self, scores: GroupScores) -> dict[str, Any]:
        return {
            "frames": scores.frames,
            **{
                n: _to_json_value(getattr(scores, n))
                for n in ("mean_iou", "mean_iou_interval", "pixel_accuracy")
            },
            "classes": {
                name: {"iou": _to_json_value(iou), "iou_interval": _to_json_value(interval)}
                for name, iou, interval in zip(
                    self.classes.names, scores.iou, scores.iou_intervals, strict=True
                )
            },
        }

    def _serialize_frame(self, frame: FrameScores) -> dict[str, Any]:
        names = self.classes.names
        return {
            "name": frame.name,
            "recording": frame.recording,
            "mean_iou": _to_json_value(frame.mean_iou),
            "pixel_accuracy": _to_json_value(frame.pixel_accuracy),
            "iou": {name: iou for name, iou in zip(names, frame.iou.tolist(), strict=True) if iou >= 0},
            "missed": {names[index]: count for index, count in frame.missed.items()},
            "made_up": {names[index]: count for index, count in frame.false_positives.items()},
            "suspicion": frame.suspicion,
            "cause": frame.cause and frame.cause.kind,
            "reason": frame.cause and frame.cause.reason,
            "repair": frame.cause and frame.cause.repair,
        }

    def __repr__(self) -> str:
        return formatting.format_text(formatting.build_blocks(self))

    def _repr_html_(self) -> str:
        return formatting.format_html(formatting.build_blocks(self))


def _to_json_value(scores: float | np.ndarray) -> Any:
    return None if np.isnan(scores).any() else np.asarray(scores).tolist()
