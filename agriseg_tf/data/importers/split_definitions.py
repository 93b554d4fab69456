"""Read the splits that a source declares outside its annotations: in YAML or JSON files, lists and tables."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from agriseg_tf.data.importers.annotations import translate_parse_errors
from agriseg_tf.data.importers.file_index import (
    LIST_SUFFIXES,
    MAX_ANNOTATION_BYTES,
    FileIndex,
    read_dataset_config,
)
from agriseg_tf.data.importers.path_heuristics import classify_directory, parse_context, parse_split_name
from agriseg_tf.data.splits import HELD_OUT_FILE, read_held_out
from agriseg_tf.errors import DataError, prefix_errors
from agriseg_tf.io.csv_tables import find_table
from agriseg_tf.io.input_tracker import format_truncated_list
from agriseg_tf.io.text_files import read_bytes, read_text
from agriseg_tf.media.images import IMAGE_SUFFIXES

type SplitImages = dict[str, set[Path]]

#: An image in two splits stays in the earlier of these, so that scores remain comparable with the source's.
SPLIT_PRECEDENCE = "test", "val", "train"
#: Matches a path, which may contain spaces, up to the first image suffix that a delimiter follows.
IMAGE_PATH_PATTERN = re.compile(
    rf""""?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))(?=["\s,;]|$)""", re.IGNORECASE
)

_UNRESOLVED_ENTRIES = "split entries that match no image"
_SPLIT_COLUMN = re.compile(rb'(?im)(?:^|[,;\t]|\xbf) *"?(split|subset|set)"? *(?:[,;\t]|\r?$)')


def select_split(*splits: str | None) -> str | None:
    """Return the member of `splits` that comes first in `SPLIT_PRECEDENCE`, or None."""
    return next((split for split in SPLIT_PRECEDENCE if split in splits), None)


def read_declared_splits(index: FileIndex) -> dict[Path, str]:
    """Read every split declaration in a source. Dataset configs take precedence over list files.

    Returns:
        The split of each declared image.

    Raises:
        DataError: If two declarations of equal precedence assign an image to different splits.
    """
    config_splits = {path: get_config_splits(index, path, config) for path, config in _iterate_configs(index)}
    splits = _merge_declarations(config_splits, {})
    return splits | _merge_declarations(_read_split_lists(index), splits)


def get_config_splits(index: FileIndex, path: Path, config: Mapping[str, Any]) -> SplitImages:
    """Resolve the split keys of a dataset config.

    Args:
        index: The source's files.
        path: The config file.
        config: Its content. A split's value is a directory, a list file, or a list of those or of images.

    Returns:
        The images of each split.
    """
    if path in index.config_splits:
        return index.config_splits[path]
    split_images: SplitImages = defaultdict(set)
    image_names = defaultdict(list)
    for split, entry, is_list_item in _iterate_split_entries(config, "images"):
        target = resolve_config_path(entry, path, config, index)
        if target and target.is_dir():
            split_images[split].update(list_images_under(index, target))
        elif target and target.suffix.lower() in LIST_SUFFIXES:
            split_images[split].update(_resolve_listed_images(index, target, _read_lines(target)))
        elif is_list_item:
            image_names[split].append(entry)
        elif "/" in entry or "\\" in entry or Path(entry).suffix in LIST_SUFFIXES:
            index.mark_skipped(_UNRESOLVED_ENTRIES, f"{path}: {entry}")
    for split, names in image_names.items():
        split_images[split].update(_resolve_listed_images(index, path, names))
    if any(split_images.values()):
        index.mark_used(path)
    return index.config_splits.setdefault(path, split_images)


def _iterate_split_entries(config: Mapping[str, Any], *nested_keys: str) -> Iterator[tuple[str, str, bool]]:
    """Yield (split, entry, whether the entry is a list item). A dict value supplies its `nested_keys`."""
    for key, value in config.items():
        if split := parse_context((str(key),)).split:
            entries = list(map(value.get, nested_keys)) if isinstance(value, dict) else value
            for entry in entries if isinstance(entries, list) else [entries]:
                if isinstance(entry, str | int):
                    yield split, str(entry), isinstance(value, list)


def resolve_config_path(
    entry: str, path: Path, config: Mapping[str, Any], index: FileIndex | None = None
) -> Path | None:
    """Resolve a path in a dataset config, even if the dataset has moved since the config was written.

    Args:
        entry: The path to resolve.
        path: The config file.
        config: Its content, whose `path` key may give the base directory.
        index: If provided, only paths inside it match.

    Returns:
        The existing file or directory, or None.
    """
    if not entry.strip():
        return None
    reference = PureWindowsPath(entry)
    parts = reference.parts[bool(reference.anchor) :]
    if reference.anchor:
        # Only the tail of another computer's path may exist here. `images` alone does not match `val/images`.
        min_length = 2 if classify_directory(parts[-2:-1]) or parse_context(parts[-2:-1]).split else 1
        tails = [(entry,), *(parts[start:] for start in range(len(parts) - min_length + 1))]
    else:
        # Roboflow's `../train/images` is beside its YAML file.
        tails = [parts[parts[:1] == ("..",) :], parts]
    bases = (
        [path.parent / config["path"], path.parent] if isinstance(config.get("path"), str) else [path.parent]
    )
    if index and not index.contains_images(path.parent):
        bases.append(index.root)
    candidates = (Path(os.path.normpath(base.joinpath(*tail))) for tail in tails for base in bases)
    # `Path.exists` raises for a name that is too long for the file system.
    existing = filter(os.path.exists, candidates)
    return next((candidate for candidate in existing if not index or index.contains_path(candidate)), None)


def list_config_directories(path: Path) -> list[Path]:
    """Return the directories that contain the images and labels of the dataset config at `path`."""
    config, directories = read_dataset_config(path) or {}, []
    for _, entry, _ in _iterate_split_entries(config, "images", "masks"):
        if target := resolve_config_path(entry, path, config):
            # The labels are beside the innermost directory named `images`.
            roots = (ancestor.parent for ancestor in (target, *target.parents) if ancestor.name == "images")
            directories.append(next(roots, target if target.is_dir() else target.parent))
    return list(dict.fromkeys(directories))


def list_images_under(index: FileIndex, directory: Path) -> list[Path]:
    """Return the indexed images at any depth in `directory`."""
    parts = directory.parts
    return [image for image in index.images if image.parts[: len(parts)] == parts]


def _iterate_configs(index: FileIndex) -> Iterator[tuple[Path, dict[str, Any]]]:
    yield from index.dataset_configs.items()
    for path in index.find_by_name(HELD_OUT_FILE):
        yield path, {"val": sorted(read_held_out(path.parent))}
    for path in index.files:
        if path.suffix.lower() == ".json" and "split" in path.stem.lower():
            with translate_parse_errors(path, "a list of splits"):
                content = json.loads(read_bytes(path, MAX_ANNOTATION_BYTES))
            if isinstance(content, dict):
                yield path, content


def _read_split_lists(index: FileIndex) -> dict[Path, SplitImages]:
    """Read the files named after a split and the tables with a split column, grouped into declarations."""
    declarations: dict[Path, SplitImages] = defaultdict(lambda: defaultdict(set))
    candidates = (*index.list_unused(), *sorted(index.pair_lists))
    paths = [path for path in candidates if path.suffix.lower() in LIST_SUFFIXES]
    # Pascal VOC stores other tasks' lists beside those for segmentation.
    voc_directories = {path.parent.parent for path in paths if path.parent.name == "Segmentation"}
    for path in paths:
        if path.parent.parent in voc_directories and path.parent.name != "Segmentation":
            continue
        if split := index.get_file_split(path):
            # `train_fold1.txt` and `train_fold2.txt` are alternatives, so each is a separate declaration.
            is_qualified = not parse_split_name(path.stem)
            qualifier = parse_context((path.stem,), frozenset({path.stem})).subjects if is_qualified else ()
            scope = path.parent.joinpath(*(f"*{words}*" for words in qualifier))
            declarations[scope][split].update(_resolve_listed_images(index, path, _read_lines(path), split))
        elif path.suffix.lower() in (".csv", ".tsv"):
            for split, names in _read_split_table(index, path).items():
                declarations[path.parent][split].update(_resolve_listed_images(index, path, names, split))
    return declarations


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path, MAX_ANNOTATION_BYTES).splitlines() if line.strip()]


def _read_split_table(index: FileIndex, path: Path) -> dict[str, list[str]]:
    with path.open("rb") as file:
        if not (match := _SPLIT_COLUMN.search(file.read(4096))):
            return {}
    text, split_column = read_text(path, MAX_ANNOTATION_BYTES), match[1].decode().lower()
    with prefix_errors(path):
        rows = find_table(text, [split_column]) or []
    names_by_split = defaultdict(list)
    for row in rows:
        cells = [cell for column, cell in row.cells.items() if column and column != split_column]
        names = [*filter(IMAGE_PATH_PATTERN.fullmatch, cells), *filter(index.is_image_stem, cells)]
        if names and (split := parse_split_name(row.cells[split_column])):
            names_by_split[split].append(names[0])
    return names_by_split


def _resolve_listed_images(
    index: FileIndex, path: Path, lines: Iterable[str], split: str | None = None
) -> set[Path]:
    # A list's directory, such as `ImageSets/Segmentation`, gives no information about its images.
    directory = next((parent for parent in path.parents if index.contains_images(parent)), path.parent)
    images, unresolved_lines = set(), []
    for line in lines:
        first_path = IMAGE_PATH_PATTERN.match(line)
        names = [first_path[1]] if first_path else [line, re.split(r"[\s,;]", line)[0].strip('"')]
        if match := next(filter(None, (index.find_image(name, directory, split) for name in names)), None):
            images.add(match.path)
        else:
            unresolved_lines.append(line)
    if images:
        index.mark_used(path)
    if images and unresolved_lines:
        index.mark_skipped(_UNRESOLVED_ENTRIES, f"{path}: {format_truncated_list(unresolved_lines)}")
    return images


def _merge_declarations(
    declarations: Mapping[Path, SplitImages], assigned: Mapping[Path, str]
) -> dict[Path, str]:
    """Return the split of each image that is not in `assigned`."""
    assignments: dict[Path, tuple[str, Path]] = {}
    for path, split_images in declarations.items():
        # Configs often repeat the training images as val to satisfy a trainer, which declares nothing.
        equal_to_train = [split for split in split_images if split_images[split] == split_images.get("train")]
        splits = {
            image: split
            for split in reversed(SPLIT_PRECEDENCE)
            if split not in equal_to_train or len(equal_to_train) == 1
            for image in split_images.get(split, ())
            if image not in assigned
        }
        for image, split in sorted(splits.items()):
            first_split, first_path = assignments.setdefault(image, (split, path))
            if first_split != split:
                raise DataError(
                    f"{first_path} assigns {image} to {first_split}, but {path} assigns it to {split}. "
                    "Import one YAML file, remove one declaration, or pass `split`."
                )
    return {image: split for image, (split, _) in assignments.items()}
