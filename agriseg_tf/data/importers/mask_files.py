"""Shared code for formats with one mask file per image: determine the classes, and decode masks with them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from agriseg_tf.classes import MAX_CLASSES, MAX_ID, VOID, ClassEntry, ClassSet
from agriseg_tf.classes.colors import Color, format_hex_color
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.importers.annotations import AnnotatedImage, ClassRaster, ParsedDataset, SourceClass
from agriseg_tf.data.importers.file_index import YAML_SUFFIXES, FileIndex
from agriseg_tf.data.importers.label_map_discovery import TOOL_LABEL_MAP_NAMES, group_by_label_map
from agriseg_tf.data.importers.label_maps import read_label_map
from agriseg_tf.data.masks import MaskFile
from agriseg_tf.errors import DataError, prefix_errors
from agriseg_tf.media.images import read_image

_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)


def parse_mask_dataset(
    index: FileIndex,
    items: Sequence[AnnotatedImage],
    classes: list[SourceClass] | None,
    *,
    default_classes: list[SourceClass] | None = None,
) -> ParsedDataset:
    """Determine the classes of mask files, and set each item's `read_raster`.

    Args:
        index: The source's files.
        items: Paired items whose `annotation_path` is a mask.
        classes: The user's class list. If None, each mask's nearest label map applies.
        default_classes: The classes of masks without a label map. If None, each mask value becomes a class.

    Returns:
        The parsed dataset.

    Raises:
        DataError: If an image has two masks, or a label map is invalid.
    """
    dataset, mask_by_image = ParsedDataset(list(items), uncovered_name="void"), dict[Path, Path]()
    for item in items:
        if (
            first_mask := mask_by_image.setdefault(item.image_path, item.annotation_path)
        ) != item.annotation_path:
            raise DataError(
                f"{first_mask} and {item.annotation_path} are both masks of {item.image_path}. "
                "Pass the mask directory as `masks`, or remove one."
            )
    for label_map, group in ({None: items} if classes else group_by_label_map(index, items)).items():
        paths = [item.annotation_path for item in group]
        entries = (
            read_label_map(label_map)
            if label_map
            else classes or default_classes or _discover_classes(paths, dataset)
        )
        if label_map and label_map.suffix in YAML_SUFFIXES and entries == [SourceClass(entries[0].name, 0)]:
            # Ultralytics lists only the foreground class of a binary mask.
            entries = [SourceClass("background", 0), SourceClass(entries[0].name, 1)]
        for entry in entries if label_map and label_map.name.lower() in TOOL_LABEL_MAP_NAMES else ():
            if entry.name.strip("_") == "background" and not any(entry.color or [entry.id]):
                dataset.background_name = entry.name
        with prefix_errors(label_map or "The class list"):
            lookup_classes = _build_lookup_classes(entries, paths)
        if len(lookup_classes) == 1 and any(_open_mask(path).transparent is not None for path in paths):
            # With a single class, `load` cannot distinguish an unlisted 255 from a second class.
            entries = [*entries, SourceClass("void")]
        dataset.classes += entries
        for item in group:
            item.read_raster = partial(_read_raster, item.annotation_path, lookup_classes)
    return dataset


def get_voc_color(class_id: int) -> Color:
    """Return Pascal VOC's colour for `class_id`, whose bits fill the three channels from their top bits."""
    red, green, blue = (
        sum((class_id >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3)
    )
    return red, green, blue


def _build_lookup_classes(classes: Sequence[SourceClass], paths: Iterable[Path]) -> ClassSet:
    """Return the class set that decodes the masks. A missing id gets an unused one, and a missing colour VOC's."""
    entries, unused_ids = [], count(MAX_ID, -1)
    for source_class in classes:
        encodings = [(source_class.id, source_class.color)]
        if source_class.values is not None:
            encodings = [
                (None, value) if isinstance(value, tuple) else (value, None) for value in source_class.values
            ]
        for class_id, color in encodings:
            class_id = next(unused_ids) if class_id is None else class_id
            # Cityscapes' tables list a class with the id -1, which no mask can contain.
            if class_id >= 0:
                entries.append(ClassEntry(class_id, source_class.name, color or get_voc_color(class_id)))
    lookup_classes = ClassSet(entries)
    white_name = next((entry.name for entry in entries if entry.color == _WHITE), None)
    valid_colors = set(lookup_classes.index_by_color)
    if not white_name and len(lookup_classes) == 2 and 0 in lookup_classes.ids:
        white_name, valid_colors = lookup_classes.names[not lookup_classes.ids.index(0)], {_BLACK, _WHITE}
    if not white_name or any(entry.id == VOID for entry in entries):
        return lookup_classes
    # In a greyscale mask, 255 is either void or white. It is white if every value in every mask is a class colour.
    with suppress(DataError):
        if all(
            color in valid_colors for path in paths for _, color in _open_mask(path).get_displayed_values()
        ):
            return ClassSet([*entries, ClassEntry(VOID, white_name, _WHITE)])
    return ClassSet([*entries, ClassEntry(VOID, "void", get_voc_color(VOID))])


def _read_raster(path: Path, classes: ClassSet) -> ClassRaster:
    mask = _open_mask(path) if len(classes) <= 2 else MaskFile.read(path)
    names = [*classes.names, None, *["void"] * VOID][:VOID]
    return ClassRaster(mask.to_class_indices(classes, transparent_label=len(classes)), [*names, "void"])


def _open_mask(path: Path) -> MaskFile:
    """Read a mask, and accept a JPEG if it is binary."""
    with path.open("rb") as file:
        is_jpeg = file.read(2) == b"\xff\xd8"
    binary_mask = _binarize_jpeg(read_image(path)) if is_jpeg else None
    return (
        MaskFile.read(path)
        if binary_mask is None
        else MaskFile.from_image(path, Image.fromarray(binary_mask))
    )


def _binarize_jpeg(image: np.ndarray) -> np.ndarray | None:
    """Return the white pixels, or None unless the JPEG was black and white before compression."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    is_white = grey > 127
    is_extreme = cv2.bitwise_or(cv2.inRange(image, _BLACK, (63,) * 3), cv2.inRange(image, (192,) * 3, _WHITE))
    # Compression affects only the blocks on an edge. Other values far from edges are ids, such as 0 and 1.
    is_interior = (
        cv2.morphologyEx(is_white.view(np.uint8), cv2.MORPH_GRADIENT, np.ones((33, 33), np.uint8)) == 0
    )
    histogram = np.bincount(grey[is_interior], minlength=256)
    outlier_count = histogram.sum() - histogram[:8].max() - histogram[-8:].max()
    is_binary = outlier_count <= (0.01 * histogram.sum() if is_white.any() else 0)
    return is_white if is_binary and cv2.dilate(is_extreme, np.ones((5, 5), np.uint8)).all() else None


def _discover_classes(paths: Sequence[Path], dataset: ParsedDataset) -> list[SourceClass]:
    """Create a class for each distinct value in the masks."""
    values: set[tuple[int | None, Color]] = set()
    values_by_mask = map_in_threads(lambda path: _open_mask(path).get_displayed_values(), paths)
    for path, mask_values in zip(paths, values_by_mask, strict=True):
        values.update(mask_values)
        if len({color for _, color in values}) > MAX_CLASSES:
            raise DataError(
                f"The masks up to {path} contain over {MAX_CLASSES} distinct values, probably from interpolation. "
                "Export them again as PNG, without resizing."
            )
    if not values:
        raise DataError(f"{paths[0]} and every other mask is completely transparent. Export them again.")
    dataset.notes.append(
        "There is no class list, so each value in the masks became a class. Rename them in classes.csv, "
        "where the name 'void' ignores one, or import again with `classes`."
    )
    color_by_id = {class_id: color for class_id, color in values if class_id is not None}
    # A PNG optimizer gives each file a different palette, and then only the colours identify classes.
    if len(color_by_id) < len(values):
        colors = sorted({color for _, color in values})
        return [SourceClass(f"class {format_hex_color(color)}", None, color) for color in colors]
    # 255 is void by convention, except in binary masks.
    return [
        SourceClass(f"class {class_id}", class_id, color if len(set(color)) > 1 else None)
        for class_id, color in sorted(color_by_id.items())
        if class_id != VOID or len(color_by_id) <= 2
    ]
