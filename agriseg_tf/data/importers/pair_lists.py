"""Read explicit image and mask pairs from list files, tables and JSON documents."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from agriseg_tf.data.importers.annotations import AnnotatedImage
from agriseg_tf.data.importers.file_index import LIST_SUFFIXES, MAX_ANNOTATION_BYTES, FileIndex
from agriseg_tf.data.importers.path_heuristics import classify_directory, parse_context, strip_mask_affixes
from agriseg_tf.data.importers.split_definitions import IMAGE_PATH_PATTERN, select_split
from agriseg_tf.errors import DataError
from agriseg_tf.io.text_files import read_text

# No path is this long, and `IMAGE_PATH_PATTERN` takes quadratic time on text that it does not match.
_MAX_CELL_LENGTH = 1024


def read_listed_pairs(index: FileIndex) -> list[AnnotatedImage]:
    """Find the records that name both an image and its mask, as in SegNet's `train.txt`.

    Args:
        index: The source's files. Each file that lists a pair is added to `index.pair_lists`.

    Returns:
        An item for each distinct pair, with `image_path` set.
    """
    records = list(_iterate_records(index))
    if not records:
        return []
    files_by_name = defaultdict(list)
    for path in index.raster_files:
        files_by_name[unicodedata.normalize("NFC", path.name)].append(path)
    images, masks = set(index.images), set(index.masks)
    items: dict[tuple[Path, Path], AnnotatedImage] = {}
    for list_path, references, split in records:
        candidates = [_resolve_reference(reference, list_path, files_by_name) for reference in references]
        if pair := _select_pair(index, candidates, images, masks):
            item = items.setdefault(pair, AnnotatedImage(pair[1], image_path=pair[0]))
            item.split = select_split(item.split, split)
            index.pair_lists.add(list_path)
    return list(items.values())


def _iterate_records(index: FileIndex) -> Iterator[tuple[Path, list[str], str | None]]:
    """Yield (file, image references, split) for each line or JSON record with two or more references."""
    for path in index.files:
        # A text file named after an image is its YOLO annotation.
        if path.suffix.lower() in LIST_SUFFIXES and not index.is_image_stem(path.stem):
            # A file that is not text is reported as unused.
            with suppress(DataError):
                for line in read_text(path, MAX_ANNOTATION_BYTES).splitlines():
                    if len(references := _find_references(re.split(r"[,;\t]", line))) > 1:
                        yield path, references, None
    for path, document in index.documents.items():
        sections = document.items() if isinstance(document, dict) else [(path.stem, document)]
        for key, section in sections:
            for record in section if isinstance(section, list) else ():
                values = list(record.values()) if isinstance(record, dict) else record
                if isinstance(values, list) and len(references := _find_references(values)) > 1:
                    record_split = record.get("split") if isinstance(record, dict) else None
                    yield path, references, parse_context((path.stem, key, str(record_split))).split


def _find_references(cells: Sequence[Any]) -> list[str]:
    references = []
    for cell in cells:
        remainder = cell.strip(' "') if isinstance(cell, str) and len(cell) <= _MAX_CELL_LENGTH else ""
        while match := IMAGE_PATH_PATTERN.match(remainder):
            references.append(match[1])
            remainder = remainder[match.end() :].lstrip(' "')
    return references


def _resolve_reference(reference: str, list_path: Path, files_by_name: dict[str, list[Path]]) -> list[Path]:
    """Return the files that match the most trailing components of `reference`, which may be from another computer."""
    windows_path = PureWindowsPath(unicodedata.normalize("NFC", reference))
    parts = [part for part in windows_path.parts[bool(windows_path.anchor) :] if part != ".."]
    matches = defaultdict(list)
    for path in files_by_name.get(windows_path.name, ()):
        path_parts, length = path.parts, 1
        while length < min(len(parts), len(path_parts)) and parts[-1 - length] == path_parts[-1 - length]:
            length += 1
        is_relative_to_list = list_path.parts[: len(path_parts) - length] == path_parts[:-length]
        # A partial match must start at a directory above the list, or else it is another directory's file.
        if length == len(parts) or (is_relative_to_list and (length > 1 or windows_path.anchor)):
            matches[length, is_relative_to_list and len(path_parts)].append(path)
    return matches[max(matches)] if matches else []


def _select_pair(
    index: FileIndex, candidates: Sequence[list[Path]], images: set[Path], masks: set[Path]
) -> tuple[Path, Path] | None:
    """Return the (image, mask) of a record with these `candidates` for each reference, if it is unambiguous."""
    mask_matches = [[path for path in paths if path in masks] for paths in candidates]
    image_matches = [[path for path in paths if path in images] for paths in candidates]
    image_position = next((position for position, paths in enumerate(image_matches) if paths), None)
    if image_position is None or len(image_matches[image_position]) > 1:
        return None
    [image] = image_matches[image_position]
    del mask_matches[image_position]
    if mask_paths := next(filter(None, mask_matches), None):
        return (image, mask_paths[0]) if len(mask_paths) == 1 else None
    # If no directory name identifies masks, take the last file, unless it is another view or band of the image.
    if masks or image_position > 0 or len(image_matches[-1]) != 1:
        return None
    [mask] = image_matches[-1]
    if mask.parent == image.parent:
        is_mask = mask.suffix != image.suffix or strip_mask_affixes(mask.stem) != mask.stem
    else:
        is_mask = classify_directory(index.get_directory_names(mask)[-1:]) is None
    return (
        (image, mask) if is_mask and mask != image and mask.suffix.lower() not in (".jpg", ".jpeg") else None
    )
