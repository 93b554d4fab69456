"""`report.html`: one file with the page's code, every score and a bounded number of thumbnails."""

import json
import math
import string
import zlib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.layout import index_images_by_stem
from agriseg_tf.data.unlabelled_index import get_index_key
from agriseg_tf.evaluation.class_matching import NO_MATCH
from agriseg_tf.evaluation.evaluator import Evaluation
from agriseg_tf.evaluation.thumbnails import ThumbnailRenderer
from agriseg_tf.io.paths import get_normalized_stem
from agriseg_tf.metrics.bootstrap import group_indices
from agriseg_tf.metrics.frame_metrics import FrameScores
from agriseg_tf.metrics.report import GroupScores
from agriseg_tf.plot.overlay import SATURATION

_STATIC_FILES = "index.html", "style.css", "components.js", "sections.js"
# Limits on the thumbnails, which bound the page's size and rendering time for any split.
_MAX_WORST_FRAMES = 24
_MAX_SUSPECTS = 40
_MAX_CHANGED_FRAMES = 8
_MAX_CROPS_PER_CLASS = 6
_MAX_CROPS = 144
_MAX_FRAMES_BY_CLASS = 24


def render_html_report(report: Evaluation) -> str:
    """Render a report as a self-contained HTML page."""
    static_directory = resources.files(__package__) / "static"
    sources = {name.replace(".", "_"): (static_directory / name).read_text("utf-8") for name in _STATIC_FILES}
    # Escaping "<" prevents a name from closing the script element that contains it.
    page_data = json.dumps(_round_floats(_build_page_data(report)), separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    return string.Template(sources.pop("index_html")).substitute(
        sources, page_data=page_data, saturation=SATURATION
    )


def _build_page_data(report: Evaluation) -> dict[str, Any]:
    scores, galleries = report.to_dict(), _select_galleries(report)
    del scores["by_frame"], scores["by_recording"]
    changes = [None] * report.frames
    if report.against:
        changes = [frame["change"] for frame in scores["against"].pop("by_frame")]
    rendered_indices = {index for gallery in galleries.values() for index in gallery}
    thumbnails, crops = _render_thumbnails(report, rendered_indices | _select_worst_frames_by_class(report))
    recording_indices = {name: index for index, name in enumerate(report.by_recording)}
    root = report.data.root
    return scores | {
        "model": report.model_name,
        "dataset": str(root or "frames in memory"),
        "dataset_path": root and str(Path(root).resolve()),
        "dataset_warnings": list(report.data.notes),
        # Lists rather than objects, because JavaScript reorders numeric keys.
        "classes": [
            {"name": name, "color": color, "is_scored": name != NO_MATCH, **class_scores}
            for (name, class_scores), color in zip(
                scores["classes"].items(), report.classes.colors.tolist(), strict=True
            )
        ],
        "recordings": [_serialize_recording(name, group) for name, group in report.by_recording.items()],
        "frame_rows": [
            [
                Path(frame.name).name,
                recording_indices.get(frame.recording or ""),
                frame.mean_iou,
                frame.pixel_accuracy,
                frame.suspicion,
                change,
                _serialize_class_errors(frame),
                root and _get_labelling_name(Path(root), Path(frame.name)),
            ]
            for frame, change in zip(report.by_frame, changes, strict=True)
        ],
        "reasons": {index: frame.cause.reason for index, frame in enumerate(report.by_frame) if frame.cause},
        "repairs": _serialize_repairs(report) if root else {},
        "galleries": galleries,
        "thumbnails": thumbnails,
        "crops": crops,
    }


def _select_galleries(report: Evaluation) -> dict[str, list[int]]:
    """Select the frame indices of each gallery."""
    index_by_frame = {frame: index for index, frame in enumerate(report.by_frame)}
    galleries = {
        "worst": [index_by_frame[frame] for frame in report.get_worst_frames()[:_MAX_WORST_FRAMES]],
        "suspects": [index_by_frame[frame] for frame in report.suspects[:_MAX_SUSPECTS]],
    }
    if report.against:
        for name, gains in (("better", report.against.by_frame), ("worse", -report.against.by_frame)):
            galleries[name] = [
                index for index in np.argsort(-gains)[:_MAX_CHANGED_FRAMES].tolist() if gains[index] > 0
            ]
    return galleries


def _select_worst_frames_by_class(report: Evaluation) -> set[int]:
    """Select the frames that come first when the frame table is filtered by a class."""
    true_positives, true, predicted = np.stack([frame.pixel_counts for frame in report.by_frame], 1)
    error_counts = true + predicted - 2 * true_positives
    # The worst frame of every class, then the second worst, and so on.
    ranking = np.argsort(-error_counts, 0, kind="stable")[:_MAX_CROPS_PER_CLASS]
    has_errors = np.take_along_axis(error_counts, ranking, 0) > 0
    return set(list(dict.fromkeys(ranking[has_errors].tolist()))[:_MAX_FRAMES_BY_CLASS])


def _serialize_recording(name: str, scores: GroupScores) -> list[Any]:
    class_scores = {
        index: [iou, *scores.iou_intervals[index].tolist()]
        for index, iou in enumerate(scores.iou.tolist())
        if iou >= 0
    }
    return [name, scores.frames, [scores.mean_iou, *scores.mean_iou_interval.tolist()], class_scores]


def _serialize_class_errors(frame: FrameScores) -> dict[int, list[int]]:
    """Return the true-positive, false-negative and false-positive pixels of each class that has errors."""
    return {
        index: [true_positives, true - true_positives, predicted - true_positives]
        for index, (true_positives, true, predicted) in enumerate(frame.pixel_counts.T.tolist())
        if true + predicted > 2 * true_positives
    }


def _get_labelling_name(root: Path, image_path: Path) -> str:
    """Return the frame's name in `agriseg label`."""
    return get_index_key(root, image_path.parent.parent, get_normalized_stem(image_path))


def _serialize_repairs(report: Evaluation) -> dict[int, dict[str, Any]]:
    """Return the link parameters of each repair.

    They include a checksum of the mask file, so that the labelling page does not repair a mask twice.
    """
    index_masks = cache(lambda split_directory: index_images_by_stem(split_directory / "masks", []))
    repairs = {}
    for index, frame in enumerate(report.by_frame):
        if frame.cause and frame.cause.repair:
            image_path, parameters = Path(frame.name), dict(frame.cause.repair)
            if mask_path := index_masks(image_path.parent.parent).get(get_normalized_stem(image_path)):
                action = parameters.pop("action")
                repairs[index] = {"repair": action, **parameters, "mask": zlib.crc32(mask_path.read_bytes())}
    return repairs


def _render_thumbnails(
    report: Evaluation, frame_indices: set[int]
) -> tuple[dict[int, Any], list[dict[str, Any]]]:
    """Render the frames at `frame_indices`, and crops of each class's largest missed and false-positive objects."""
    crops = _select_largest_errors(report)
    crops_by_frame = group_indices([crop["frame"] for crop in crops])

    def render_frame(index: Any) -> tuple[int, dict[str, Any] | None]:
        renderer = ThumbnailRenderer(report, index)
        for crop_index in crops_by_frame.get(index, ()):
            crops[crop_index] |= renderer.render_object_crop(crops[crop_index]["box"])
        if index not in frame_indices:
            return index, None
        return index, renderer.render_frame() | {"confusions": report.by_frame[index].confusions}

    results = map_in_threads(render_frame, {*frame_indices, *crops_by_frame})
    return {index: thumbnails for index, thumbnails in results if thumbnails}, crops


def _select_largest_errors(report: Evaluation) -> list[dict[str, Any]]:
    """Select the objects to crop. Those of suspect masks come last, because they may not be model errors."""
    candidates: dict[tuple[str, int], list[Any]] = {}
    for frame_index, frame in enumerate(report.by_frame):
        for kind, errors in (
            ("missed", frame.largest_missed),
            ("false-positive", frame.largest_false_positives),
        ):
            for class_index, error in errors.items():
                candidates.setdefault((kind, class_index), []).append((not frame.cause, error, frame_index))
    max_count = min(_MAX_CROPS_PER_CLASS, math.ceil(_MAX_CROPS / max(1, len(candidates))))
    return [
        {"kind": kind, "class": class_index, "frame": frame_index, **error._asdict()}
        for (kind, class_index), entries in candidates.items()
        for _, error, frame_index in sorted(entries, reverse=True)[:max_count]
    ]


def _round_floats(value: Any) -> Any:
    """Round every nested float to the precision that the page needs, and replace NaN with None."""
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_round_floats, value))
    if isinstance(value, float):
        return None if math.isnan(value) else round(value, 5)
    return value
