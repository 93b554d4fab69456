"""YOLO: one text file for each image, with a class id and a normalized polygon or box on each line."""

from functools import partial
from pathlib import Path

from agriseg_tf.data.importers.annotations import (
    AnnotatedImage,
    ParsedDataset,
    SourceClass,
    pair_with_images,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import MAX_ANNOTATION_BYTES, FileIndex
from agriseg_tf.data.importers.geometry import get_box_vertices
from agriseg_tf.data.importers.label_map_discovery import LABEL_MAP_NAMES, group_by_label_map
from agriseg_tf.data.importers.label_maps import read_label_map
from agriseg_tf.data.importers.path_heuristics import parse_split_name, split_words
from agriseg_tf.data.importers.rasterization import Shape, encode_polygons
from agriseg_tf.errors import DataError
from agriseg_tf.io.paths import get_normalized_stem
from agriseg_tf.io.text_files import read_text

# Coordinates are from 0 to 1, but some tools do not clip shapes to the image.
_MAX_COORDINATE = 2


def detect_format(index: FileIndex) -> bool:
    """Return whether any label file is named after an image."""
    return any(index.is_image_stem(get_normalized_stem(path)) for path in _list_label_files(index))


def parse_dataset(index: FileIndex, classes: list[SourceClass] | None = None) -> ParsedDataset:
    """Parse every label file. `classes` replaces the source's label maps."""
    for path, config in index.dataset_configs.items():
        if "kpt_shape" in config:
            raise DataError(
                f"{path} describes a pose dataset, which has keypoints and no outlines. Export polygons."
            )
    items = pair_with_images(index, (AnnotatedImage(path, [path.stem]) for path in _list_label_files(index)))
    dataset = ParsedDataset(items, omits_empty_annotations=True)
    # `yolo track save_conf` appends two numbers, and a track id of 1 alone looks like a coordinate.
    tracked_directories = {
        item.annotation_path.parent
        for item in items
        if any(
            _has_confidence_and_track_id(fields, min_track_id=2)
            for fields in _read_fields(item.annotation_path)
        )
    }
    for label_map, group in ({None: items} if classes else group_by_label_map(index, items)).items():
        entries = read_label_map(label_map) if label_map else classes or []
        name_by_id = {entry.id: entry.name for entry in entries}
        for item in group:
            path = item.annotation_path
            min_track_id = 1 if path.parent in tracked_directories else 2
            with translate_parse_errors(path, "a YOLO export"):
                item.shapes = [
                    _parse_shape(path, fields, min_track_id, name_by_id, label_map)
                    for fields in _read_fields(path)
                ]
        if not entries:
            used_ids = sorted({int(shape.class_name) for item in group for shape in item.shapes})
            entries = [SourceClass(str(class_id), class_id) for class_id in used_ids]
            dataset.notes.append(
                "There is no data.yaml, so the class names are numbers. Rename them in classes.csv."
            )
        dataset.classes += entries
    return dataset


def _list_label_files(index: FileIndex) -> list[Path]:
    """Return the text files that are in a `labels` directory or beside their image."""
    sibling_paths = {image.with_suffix(".txt") for image in index.images}
    paths = [
        path for path in index.files if path.suffix.lower() == ".txt" and path.name not in LABEL_MAP_NAMES
    ]
    label_directories = {
        directory
        for directory in {path.parent for path in paths}
        if "labels" in split_words(" ".join(index.get_directory_names(directory / "_")))
    }
    return [
        path
        for path in paths
        if path.with_suffix(".txt") in sibling_paths
        or (
            path.parent in label_directories
            and (index.is_image_stem(get_normalized_stem(path)) or not parse_split_name(path.stem))
        )
    ]


def _read_fields(path: Path) -> list[list[str]]:
    return [fields for line in read_text(path, MAX_ANNOTATION_BYTES).splitlines() if (fields := line.split())]


def _has_confidence_and_track_id(fields: list[str], min_track_id: int) -> bool:
    """Return whether a line has a class, at least four coordinates, a confidence and an integer track id."""
    is_integer = fields[-1].isdecimal() and len(fields[-1]) < 20
    return len(fields) >= 7 and len(fields) % 2 == 1 and is_integer and int(fields[-1]) >= min_track_id


def _parse_shape(
    path: Path,
    fields: list[str],
    min_track_id: int,
    name_by_id: dict[int | None, str],
    label_map: Path | None,
) -> Shape:
    first_value, *values = map(float, fields)
    class_id = int(first_value)
    if class_id != first_value or class_id < 0:
        raise DataError(
            f"{path} has a line that starts with {first_value:g}, but each must start with a class id."
        )
    if name_by_id and class_id not in name_by_id:
        raise DataError(
            f"{path} uses class {class_id}, which is not in {label_map or 'the class list'}. Add it there."
        )
    # After the box, a pose has an x, a y and a visibility of 0, 1 or 2 for each keypoint.
    if (
        len(values) > 7
        and len(values) % 3 == 1
        and {2} <= set(values[6::3]) <= {0, 1, 2}
        and 2 in values[6:-1:3]
    ):
        raise DataError(f"{path} contains pose keypoints, which are not outlines. Export polygons.")
    if _has_confidence_and_track_id(fields, min_track_id):
        values.pop()
    # A prediction ends with a confidence or a track id, which makes the count odd.
    if len(values) % 2 == 1 and (values[-1] <= _MAX_COORDINATE or values[-1].is_integer()):
        values.pop()
    if max(values, default=0) > _MAX_COORDINATE:
        raise DataError(
            f"{path} contains the coordinate {max(values):g}, but YOLO coordinates are from 0 to 1."
        )
    if is_box := len(values) == 4:
        x, y, width, height = values
        values = (
            get_box_vertices(x - width / 2, y - height / 2, x + width / 2, y + height / 2).ravel().tolist()
        )
    return Shape(
        name_by_id.get(class_id, str(class_id)), partial(encode_polygons, [values], extent=(1, 1)), is_box
    )
