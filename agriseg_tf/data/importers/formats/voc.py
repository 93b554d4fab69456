"""Pascal VOC's layout, which CVAT's "Segmentation mask" format and LabelMe's converter also use."""

import re
from pathlib import Path

from agriseg_tf.data.importers.annotations import AnnotatedImage, ParsedDataset, SourceClass, pair_with_images
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.mask_files import get_voc_color, parse_mask_dataset

_MASK_DIRECTORIES = {"SegmentationClass", "SegmentationClassPNG"}
_CLASS_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)


def detect_format(index: FileIndex) -> bool:
    """Return whether the source has a VOC mask directory."""
    return bool(_list_masks(index))


def detect_cvat_mask(index: FileIndex) -> bool:
    """Return whether the source has a VOC mask directory and CVAT's label map."""
    return bool(index.find_by_name("labelmap.txt")) and detect_format(index)


def parse_dataset(index: FileIndex, classes: list[SourceClass] | None = None) -> ParsedDataset:
    """Pair the masks with their images. `classes` replaces the source's label map."""
    masks = _list_masks(index)
    # Many datasets use this layout, so VOC's classes apply only to files that are named as VOC's are.
    is_original_voc = all(re.fullmatch(r"(20[01][0-9]_)?[0-9]{6}", mask.stem) for mask in masks) and (
        any("_" in mask.stem for mask in masks) or "VOC2007" in str(masks[0].resolve())
    )
    voc_classes = [
        SourceClass(name, class_id, get_voc_color(class_id))
        for class_id, name in (*enumerate(_CLASS_NAMES), (255, "void"))
    ]
    items = pair_with_images(
        index, (AnnotatedImage(mask, [mask.stem]) for mask in masks), check_conflicts=False
    )
    return parse_mask_dataset(index, items, classes, default_classes=voc_classes if is_original_voc else None)


def _list_masks(index: FileIndex) -> list[Path]:
    paths = index.masks if index.mask_directory else index.raster_files
    return [
        path
        for path in paths
        if _MASK_DIRECTORIES & set(path.parts[-len(index.get_directory_names(path)) - 2 :])
    ]
