"""Label Studio's JSON and JSON-MIN exports, and the files that it writes to target storage."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from agriseg_tf.data.importers.annotations import (
    AnnotatedImage,
    JsonObject,
    ParsedDataset,
    pair_with_images,
    raise_if_invalid_json,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.formats.label_studio_regions import parse_regions
from agriseg_tf.data.importers.path_heuristics import parse_split_name
from agriseg_tf.data.recording_ids import get_original_stem
from agriseg_tf.errors import DataError
from agriseg_tf.media.images import IMAGE_SUFFIXES


class _TaskAnnotation(NamedTuple):
    """One annotation of a task. `regions` is None if the task is unlabelled or the annotation was cancelled."""

    path: Path
    task_id: str
    task_data: JsonObject
    image: PurePosixPath
    annotation_id: object
    priority: tuple[bool, str, int]
    regions: list[JsonObject] | None


def detect_format(index: FileIndex) -> bool:
    """Return whether any JSON file contains Label Studio tasks or annotations."""
    return any(map(_list_records, index.documents.values()))


def parse_dataset(index: FileIndex) -> ParsedDataset:
    """Parse each task's ground-truth annotation, or else its latest one."""
    raise_if_invalid_json(index)
    annotations_by_task = defaultdict(list)
    for path, document in index.documents.items():
        with translate_parse_errors(path, "a Label Studio export"):
            for record in _list_records(document):
                index.mark_used(path)
                for annotation in _parse_record(path, record):
                    annotations_by_task[path.parent, annotation.task_id, annotation.image].append(annotation)
    items = []
    for annotations in annotations_by_task.values():
        completed = [annotation for annotation in annotations if annotation.regions is not None]
        if not completed:
            index.mark_skipped("unlabelled tasks", f"{annotations[0].image} in {annotations[0].path}")
            continue
        *superseded, selected = sorted(completed, key=lambda annotation: annotation.priority)
        for annotation in superseded:
            description = f"id {annotation.annotation_id} of {annotation.image} in {annotation.path}"
            index.mark_skipped("superseded annotations", description)
        with translate_parse_errors(selected.path, "a Label Studio export"):
            items.append(_create_item(selected))
    return ParsedDataset(pair_with_images(index, items))


def _list_records(document: Any) -> list[JsonObject]:
    """Return the records of a Label Studio document, or [] for any other document."""
    records = document if isinstance(document, list) else [document]
    is_label_studio = any(
        isinstance(record, dict)
        and (
            _is_stored_annotation(record)
            or "annotation_id" in record
            or (isinstance(record.get("data"), dict) and ("completions" in record or "annotations" in record))
        )
        for record in records
    )
    return records if is_label_studio else []


def _is_stored_annotation(record: JsonObject) -> bool:
    return "result" in record and isinstance(record.get("task"), dict)


def _parse_record(path: Path, record: JsonObject) -> Iterator[_TaskAnnotation]:
    """Parse a task (JSON), an annotation with its task (storage), or a flattened annotation (JSON-MIN)."""
    is_flattened = False
    if _is_stored_annotation(record):
        task, data, entries = record["task"], record["task"]["data"], [record]
    elif isinstance(record.get("data"), dict):
        task, data, entries = (
            record,
            record["data"],
            record.get("annotations") or record.get("completions") or [],
        )
    else:
        is_flattened, task, data = True, record, record
        is_annotated = record.get("annotation_id") not in (None, "")
        entries = [record | {"id": record["annotation_id"]}] if is_annotated else []
    images = {
        image for value in data.values() if isinstance(value, str) and (image := _parse_image_url(value))
    }
    if len(images) != 1:
        raise DataError(
            f"{path}: task {task.get('id')} refers to {len(images)} images, but must refer to one."
        )
    [image] = images
    for entry in entries or [{"was_cancelled": True}]:
        if entry.get("was_cancelled") or entry.get("skipped"):
            regions = None
        elif is_flattened:
            controls = (value for value in entry.values() if isinstance(value, list))
            regions = [region for control in controls for region in control if isinstance(region, dict)]
        else:
            regions = [result | result["value"] for result in entry["result"] if "value" in result]
        annotation_id, timestamp = entry.get("id"), entry.get("updated_at") or entry.get("created_at") or ""
        priority = (
            bool(entry.get("ground_truth")),
            str(timestamp),
            annotation_id if type(annotation_id) is int else 0,
        )
        yield _TaskAnnotation(path, str(task.get("id")), data, image, annotation_id, priority, regions)


def _create_item(annotation: _TaskAnnotation) -> AnnotatedImage:
    image, regions = annotation.image, annotation.regions or []
    # Label Studio prefixes an uploaded file's name with a hash, which the user's copy lacks.
    names = dict.fromkeys([str(image), str(image.with_stem(get_original_stem(image.stem) or image.stem))])
    sizes = [
        (int(region["original_height"]), int(region["original_width"]))
        for region in regions
        if region.get("original_width")
    ]
    return AnnotatedImage(
        annotation.path,
        list(names),
        split=parse_split_name(annotation.task_data.get("split")),
        shapes=parse_regions(annotation.path, regions),
        sizes=sizes[:1],
        has_z_order=True,
    )


def _parse_image_url(url: str) -> PurePosixPath | None:
    """Return the path in the URL of an upload, a local file or a bucket object, if it has an image suffix."""
    parts = urlsplit(url) if re.match(r"/data/|[\w-]+://", url) else None
    name = parse_qs(parts.query).get("d", [unquote(parts.path)])[0] if parts else url
    path = PurePosixPath(re.sub(r"^/data/upload/([0-9]+/)?", "", name))
    return path if path.suffix.lower() in IMAGE_SUFFIXES else None
