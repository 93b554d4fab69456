"""The registry of annotation formats, and format detection."""

from collections.abc import Callable
from typing import NamedTuple

from agriseg_tf.data.importers.annotations import ParsedDataset, SourceClass
from agriseg_tf.data.importers.file_index import YAML_SUFFIXES, FileIndex
from agriseg_tf.data.importers.formats import (
    cityscapes,
    coco,
    cvat,
    image_mask_pairs,
    label_studio,
    labelme,
    mask_yaml,
    supervisely,
    via,
    voc,
    yolo,
)
from agriseg_tf.data.importers.label_map_discovery import read_dataset_classes
from agriseg_tf.errors import DataError, UsageError


class AnnotationFormat(NamedTuple):
    """The functions that read one format.

    Attributes:
        detect: Returns whether a source has this format.
        parse: Takes the file index, and also the user's class list unless `has_class_names` is set.
        requirement: What `detect` looks for, for error messages.
        suffixes: The suffixes of files that can be imported alone.
        has_class_names: Whether annotations contain class names, rather than ids or colours.
    """

    detect: Callable[[FileIndex], bool]
    parse: Callable[..., ParsedDataset]
    requirement: str
    suffixes: tuple[str, ...] = ()
    has_class_names: bool = False


_JSON = (".json",)
#: In detection order, with the most specific format first.
FORMATS = {
    "cityscapes": AnnotationFormat(
        cityscapes.detect_format, cityscapes.parse_dataset, "*_gtFine_labelIds.png or labelTrainIds files"
    ),
    "roboflow": AnnotationFormat(
        image_mask_pairs.detect_roboflow, image_mask_pairs.parse_dataset, "_classes.csv and *_mask.png files"
    ),
    "labelme": AnnotationFormat(
        labelme.detect_format, labelme.parse_dataset, 'JSON files with "shapes"', _JSON, True
    ),
    "coco": AnnotationFormat(
        coco.detect_format, coco.parse_dataset, 'a JSON file with "images" and "annotations"', _JSON, True
    ),
    "label-studio": AnnotationFormat(
        label_studio.detect_format,
        label_studio.parse_dataset,
        "JSON files of tasks or annotations",
        _JSON,
        True,
    ),
    "supervisely": AnnotationFormat(
        supervisely.detect_format, supervisely.parse_dataset, 'ann/*.json files with "objects"', (), True
    ),
    "via": AnnotationFormat(
        via.detect_format,
        via.parse_dataset,
        'a JSON or CSV file with "filename" and regions',
        (".json", ".csv"),
        True,
    ),
    "cvat": AnnotationFormat(
        cvat.detect_format, cvat.parse_dataset, "an XML file of <annotations>", (".xml",), True
    ),
    "cvat-mask": AnnotationFormat(
        voc.detect_cvat_mask, voc.parse_dataset, "labelmap.txt and SegmentationClass/"
    ),
    "voc": AnnotationFormat(voc.detect_format, voc.parse_dataset, "JPEGImages/ and SegmentationClass/"),
    "mask-yaml": AnnotationFormat(
        mask_yaml.detect_format, mask_yaml.parse_dataset, "a YAML file that refers to masks", YAML_SUFFIXES
    ),
    "folders": AnnotationFormat(
        image_mask_pairs.detect_format,
        image_mask_pairs.parse_dataset,
        "directories such as images/ and masks/, a list of pairs, or `images` and `masks`",
    ),
    "yolo": AnnotationFormat(
        yolo.detect_format, yolo.parse_dataset, "labels/*.txt named after the images", YAML_SUFFIXES
    ),
}


def parse_source(
    index: FileIndex, format_name: str | None, classes: list[SourceClass] | None, display_name: object
) -> tuple[str, ParsedDataset]:
    """Detect a source's format, and parse it.

    Args:
        index: The source's files.
        format_name: A key of `FORMATS`, or None to detect the format.
        classes: The user's class list, if any.
        display_name: The source's name in error messages.

    Returns:
        The format's name and the parsed source.

    Raises:
        UsageError: If `format_name` is unknown.
        DataError: If no format matches, or the annotations are invalid.
    """
    if format_name is not None and format_name not in FORMATS:
        raise UsageError(f"`format` is '{format_name}', but must be one of: {', '.join(FORMATS)}.")
    if format_name:
        candidates = [format_name]
    elif index.mask_directory:
        candidates = ["cityscapes", "folders"]
    elif index.annotation_file:
        suffix = index.annotation_file.suffix.lower()
        candidates = [name for name in FORMATS if suffix in FORMATS[name].suffixes] or ["yolo"]
    else:
        candidates = list(FORMATS)
    detected_name = next((name for name in candidates if FORMATS[name].detect(index)), None)
    if detected_name is None:
        if index.mask_directory:
            image, mask = (next(iter(paths), "none") for paths in (index.images, index.masks))
            lines = [
                f"No mask is named after an image. The first image is {image}, and the first mask is {mask}."
            ]
        else:
            lines = [f"{path} cannot be read as JSON: {error}." for path, error in index.json_errors.items()]
            lines += [f"{name} needs {FORMATS[name].requirement}." for name in candidates]
        raise DataError(
            f"{display_name} contains no annotations that can be imported:\n  " + "\n  ".join(lines)
        )
    annotation_format = FORMATS[detected_name]
    if annotation_format.has_class_names:
        parsed = annotation_format.parse(index)
        parsed.classes[:0] = classes or read_dataset_classes(index)
        return detected_name, parsed
    parsed = annotation_format.parse(index, classes)
    if not any(entry.role for entry in parsed.classes):
        # The label map that defines the ids, such as `data.yaml`, may be unable to store roles.
        dataset_classes = [] if classes else read_dataset_classes(index)
        roles = {entry.name.casefold(): entry.role for entry in dataset_classes}
        parsed.classes = [entry._replace(role=roles.get(entry.name.casefold())) for entry in parsed.classes]
    return detected_name, parsed
