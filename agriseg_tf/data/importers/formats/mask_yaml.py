"""Masks that an Ultralytics or LightlyTrain dataset config describes."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from agriseg_tf.data.importers.annotations import (
    AnnotatedImage,
    ParsedDataset,
    SourceClass,
    pair_with_images,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.mask_files import parse_mask_dataset
from agriseg_tf.data.importers.split_definitions import (
    get_config_splits,
    list_images_under,
    resolve_config_path,
)

# LightlyTrain formats a mask path from the image's path. Only these replacement fields are allowed.
_FORMAT_FIELD = re.compile(r"\{image_path(\.parent)*(\.stem|\.name|\.suffix)?\}")


def detect_format(index: FileIndex) -> bool:
    """Return whether a dataset config refers to any existing mask."""
    return any(_iterate_items(index))


def parse_dataset(index: FileIndex, classes: list[SourceClass] | None = None) -> ParsedDataset:
    """Pair the images of every dataset config with their masks. `classes` replaces the configs' classes."""
    items = {(item.image_path, item.annotation_path): item for item in _iterate_items(index)}
    return parse_mask_dataset(index, pair_with_images(index, items.values()), classes)


def _iterate_items(index: FileIndex) -> Iterator[AnnotatedImage]:
    # Both libraries prefer a PNG file to other files with the same stem.
    paths = sorted(
        index.raster_files if index.dataset_configs else (), key=lambda path: path.suffix == ".png"
    )
    file_by_base_path = {path.with_suffix(""): path for path in paths}
    for path, config in index.dataset_configs.items():
        iterate_pairs = _iterate_ultralytics_pairs if "names" in config else _iterate_lightly_pairs
        with translate_parse_errors(path, "a dataset config"):
            for image, expected_mask in iterate_pairs(index, path, config):
                if (mask := file_by_base_path.get(expected_mask.with_suffix(""))) and mask != image:
                    yield AnnotatedImage(mask, image_path=image)


def _iterate_ultralytics_pairs(
    index: FileIndex, path: Path, config: Mapping[str, Any]
) -> Iterator[tuple[Path, Path]]:
    """`masks_dir` replaces the innermost directory named `images` in each image's path."""
    for image in sorted(set().union(*get_config_splits(index, path, config).values())):
        if directory := next((parent for parent in image.parents if parent.name == "images"), None):
            yield (
                image,
                directory.parent / (config.get("masks_dir") or "masks") / image.relative_to(directory),
            )


def _iterate_lightly_pairs(
    index: FileIndex, path: Path, config: Mapping[str, Any]
) -> Iterator[tuple[Path, Path]]:
    """Each split has `images`, and `masks`, which is a directory or a format string."""
    for section in config.values():
        if not isinstance(section, dict) or "masks" not in section:
            continue
        image_directory, mask_directory = (
            resolve_config_path(section[key], path, config, index) for key in ("images", "masks")
        )
        if "{" in _FORMAT_FIELD.sub("", section["masks"]):
            raise ValueError(
                f"{section['masks']} may contain only the parent, stem, name and suffix of image_path"
            )
        if not image_directory:
            continue
        for image in list_images_under(index, image_directory):
            if mask_directory:
                yield image, mask_directory / image.relative_to(image_directory)
            elif "{" in section["masks"]:
                yield image, path.parent / section["masks"].format(image_path=image)
