"""COCO: polygons, compressed and uncompressed RLE, and panoptic PNG files."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from agriseg_tf.classes.colors import to_color
from agriseg_tf.data.importers.annotations import (
    MISSING_IMAGE,
    AnnotatedImage,
    ClassRaster,
    JsonObject,
    ParsedDataset,
    SourceClass,
    normalize_class_name,
    pair_with_images,
    raise_if_invalid_json,
    raise_unknown_shape,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.geometry import get_box_vertices
from agriseg_tf.data.importers.path_heuristics import parse_split_name
from agriseg_tf.data.importers.rasterization import ImageSize, Runs, Shape, decode_coco_rle, encode_polygons
from agriseg_tf.data.importers.split_definitions import select_split
from agriseg_tf.errors import DataError
from agriseg_tf.media.images import read_image

#: The entry of "info" by which `convert` records that uncovered pixels are void.
VOID_INFO = {"unlabelled": "void"}

_REQUIRED_KEYS = "images", "annotations", "categories"


def detect_format(index: FileIndex) -> bool:
    """Return whether any JSON file has COCO's three lists."""
    return bool(_find_documents(index))


def parse_dataset(index: FileIndex) -> ParsedDataset:
    """Parse every COCO file, and merge the annotations that several files have for one image."""
    raise_if_invalid_json(index)
    documents, dataset = _find_documents(index), ParsedDataset([])
    skipped_paths = panoptic_paths = {path for path, document in documents.items() if _is_panoptic(document)}
    reason = "panoptic files without their directory of PNG files"
    if panoptic_paths and all(_get_panoptic_directory(path).is_dir() for path in panoptic_paths):
        # Panoptic files include the other files' annotations, and define uncovered pixels as void.
        dataset.uncovered_name = "void"
        skipped_paths, reason = documents.keys() - panoptic_paths, "files that a panoptic file supersedes"
    elif all(map(_declares_void, documents.values())):
        dataset.uncovered_name = "void"
    for path, document in documents.items():
        if path in skipped_paths:
            index.mark_skipped(reason, path)
        else:
            with translate_parse_errors(path, "a COCO export"):
                _parse_document(index, path, document, dataset)

    # "Things" may be in one file and "stuff" in another.
    item_by_image: dict[Path, AnnotatedImage] = {}
    for item in pair_with_images(index, dataset.items):
        if (first := item_by_image.setdefault(item.image_path, item)) is not item:
            first.shapes += item.shapes
            first.split = select_split(first.split, item.split)
    dataset.items = list(item_by_image.values())
    return dataset


def _find_documents(index: FileIndex) -> dict[Path, JsonObject]:
    return {
        path: document
        for path, document in index.find_documents(*_REQUIRED_KEYS).items()
        if all(isinstance(document[key], list) for key in _REQUIRED_KEYS)
    }


def _is_panoptic(document: JsonObject) -> bool:
    return any(isinstance(entry, dict) and "segments_info" in entry for entry in document["annotations"][:1])


def _declares_void(document: JsonObject) -> bool:
    return isinstance(info := document.get("info"), dict) and VOID_INFO.items() <= info.items()


def _get_panoptic_directory(path: Path) -> Path:
    return path.with_suffix("")


def _parse_document(index: FileIndex, path: Path, document: JsonObject, dataset: ParsedDataset) -> None:
    # Ids are compared as strings, because some tools write 7 in one list and "7" in another.
    name_by_id = _index_by_id(path, document["categories"], "name")
    _index_by_id(path, document["images"], "file_name")
    annotations_by_image = defaultdict(list)
    for annotation in document["annotations"]:
        annotations_by_image[str(annotation["image_id"])].append(annotation)
    used_ids = {str(annotation.get("category_id")) for annotation in document["annotations"]}
    supercategories = {category.get("supercategory") for category in document["categories"]}
    for category in document["categories"]:
        key, color = str(category["id"]), category.get("color")
        # Roboflow lists the project as category 0, the supercategory of the real classes.
        if not (key == "0" and key not in used_ids and category["name"] in supercategories):
            rgb = to_color(color) if isinstance(color, list) and len(color) == 3 else None
            dataset.classes.append(SourceClass(name_by_id[key], int(key) if key.isdecimal() else None, rgb))

    def get_class_name(annotation: JsonObject) -> str:
        if (key := str(annotation["category_id"])) not in name_by_id:
            raise DataError(f'{path} uses category {key}, which is not in its "categories". Add it there.')
        return name_by_id[key]

    # Label Studio scales its percentages by the stored image size, although they refer to the rotated image.
    is_label_studio = "Label Studio" in str(document.get("info"))
    file_split = index.get_file_split(path)
    for entry in document["images"]:
        split = (parse_split_name(entry["split"]) if "split" in entry else None) or file_split
        item = AnnotatedImage(path, [str(entry["file_name"])], split=split)
        size = (
            (int(entry["height"]), int(entry["width"]))
            if entry.get("height") and entry.get("width")
            else None
        )
        if size:
            item.sizes = [size, size[::-1]] if is_label_studio else [size]
        for annotation in annotations_by_image.pop(str(entry["id"]), []):
            if "segments_info" in annotation:
                segments = {
                    int(segment["id"]): get_class_name(segment) for segment in annotation["segments_info"]
                }
                mask_path = _get_panoptic_directory(path) / annotation["file_name"]
                item.read_raster = partial(_read_panoptic_mask, mask_path, segments)
                index.mark_used(mask_path)
            else:
                extent = size if is_label_studio else None
                item.shapes.append(_parse_shape(path, get_class_name(annotation), annotation, extent))
        dataset.items.append(item)
    for image_id in annotations_by_image:
        index.mark_skipped(MISSING_IMAGE, f"image id {image_id} in {path}")


def _index_by_id(path: Path, entries: list[JsonObject], key: str) -> dict[str, str]:
    """Map each entry's id to its `key`. Manually merged files reuse ids, which would misassign annotations."""
    values: dict[str, str] = {}
    for entry in entries:
        first_value = values.setdefault(str(entry["id"]), value := normalize_class_name(entry[key]))
        if first_value != value:
            raise DataError(
                f"{path} assigns the id {entry['id']} to both '{first_value}' and '{value}'. Change one."
            )
    return values


def _parse_shape(path: Path, class_name: str, annotation: JsonObject, extent: ImageSize | None) -> Shape:
    if segmentation := annotation.get("segmentation"):
        if isinstance(segmentation, dict) and "counts" in segmentation:
            return Shape(class_name, partial(_decode_rle, segmentation))
        if not isinstance(segmentation, list) or isinstance(segmentation[0], dict):
            raise_unknown_shape(path, class_name, segmentation)
        # Some tools write one polygon without the outer list, or write vertices as (x, y) pairs.
        is_one_ring = not isinstance(segmentation[0], list) or all(len(ring) == 2 for ring in segmentation)
        rings = [segmentation] if is_one_ring else segmentation
        if any(len(ring) >= 6 or np.size(ring) >= 6 for ring in rings):
            return Shape(class_name, partial(encode_polygons, rings, extent=extent))
    if annotation.get("bbox"):
        left, top, width, height = map(float, annotation["bbox"])
        vertices = get_box_vertices(left, top, left + width, top + height)
        return Shape(class_name, partial(encode_polygons, [vertices], extent=extent), is_box=True)
    if annotation.keys().isdisjoint({"segmentation", "bbox", "keypoints", "caption"}):
        raise_unknown_shape(path, class_name, sorted(annotation))
    return Shape(class_name, None)


def _decode_rle(rle: JsonObject, size: ImageSize) -> Runs:
    if tuple(map(int, rle["size"])) != size:
        raise ValueError(f"The RLE has the size {rle['size']}, but the image has {size}.")
    return decode_coco_rle(rle["counts"] if isinstance(rle["counts"], list) else rle["counts"].encode(), size)


def _read_panoptic_mask(path: Path, name_by_segment: dict[int, str]) -> ClassRaster:
    segment_ids, codes = np.unique(
        read_image(path) @ np.array([1, 256, 256**2], np.int32), return_inverse=True
    )
    return ClassRaster(codes, [name_by_segment.get(segment_id) for segment_id in segment_ids.tolist()])
