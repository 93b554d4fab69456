"""Find the label map that applies to each annotation of a source."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from agriseg_tf.classes import MAX_FILE_BYTES
from agriseg_tf.data.importers.annotations import AnnotatedImage, SourceClass
from agriseg_tf.data.importers.file_index import CLASSES_FILE, FileIndex, get_common_prefix_length
from agriseg_tf.data.importers.label_maps import read_label_map
from agriseg_tf.data.importers.path_heuristics import split_words
from agriseg_tf.data.importers.split_definitions import IMAGE_PATH_PATTERN, get_config_splits
from agriseg_tf.errors import DataError, prefix_errors
from agriseg_tf.io.csv_tables import find_table
from agriseg_tf.io.text_files import read_text

#: The label maps of CVAT, Roboflow and LabelMe, which add a background class for uncovered pixels.
TOOL_LABEL_MAP_NAMES = (
    "labelmap.txt",
    "label_colors.txt",
    "_classes.csv",
    "class_names.txt",
    "label_names.txt",
)
#: The conventional names of label maps, other than dataset configs.
LABEL_MAP_NAMES = (
    *TOOL_LABEL_MAP_NAMES,
    *(CLASSES_FILE, "class_dict.csv", "label_class_dict.csv", "classes.txt", "labels.txt", "obj.names"),
    *("classes.json", "id2label.json"),
)

_LABEL_MAP_WORDS = frozenset({"class", "classes", "label", "labels", "labelmap", "categories", "colormap"})


def group_by_label_map(
    index: FileIndex, items: Sequence[AnnotatedImage]
) -> dict[Path | None, list[AnnotatedImage]]:
    """Group `items` by label map: the dataset config that lists the image, or else the nearest one in scope.

    Returns:
        The items of each label map. The only key is None if the source has no label map.

    Raises:
        DataError: If only some items have a label map, or two equally near label maps conflict.
    """
    images_by_config = {
        path: set().union(*get_config_splits(index, path, config).values())
        for path, config in index.dataset_configs.items()
        if isinstance(names := config.get("names", config.get("classes")), list | dict)
        or str(names).endswith(".json")
    }
    directories = {item.annotation_path.parent for item in items}
    annotated_directories = directories.union(*(directory.parents for directory in directories))
    label_maps_by_scope = defaultdict(list)
    for path in [*images_by_config, *index.find_by_name(*LABEL_MAP_NAMES)] or _find_class_tables(index):
        label_maps_by_scope[_get_scope(index, path, annotated_directories)].append(path)

    @cache
    def find_nearest(directory: Path, configs: tuple[Path, ...]) -> Path | None:
        scopes = dict.fromkeys((index.root, directory, *directory.parents))
        candidates = configs or [path for scope in scopes for path in label_maps_by_scope.get(scope, ())]
        depths = {path: get_common_prefix_length([path.parent.parts, directory.parts]) for path in candidates}
        nearest = [path for path in depths if depths[path] == max(depths.values())]
        # They are all used: `_select_label_map` verifies that they agree.
        index.mark_used(*nearest)
        return _select_label_map(nearest, directory)

    groups: dict[Path | None, list[AnnotatedImage]] = {}
    for item in items:
        configs = tuple(path for path, images in images_by_config.items() if item.image_path in images)
        groups.setdefault(find_nearest(item.annotation_path.parent, configs), []).append(item)
    if None in groups and len(groups) > 1:
        raise DataError(
            f"{next(filter(None, groups))} applies only to its directory, and {groups[None][0].annotation_path.parent} "
            "has no class list. Add one there, or pass one for the entire source as `classes`."
        )
    return groups


def read_dataset_classes(index: FileIndex) -> list[SourceClass]:
    """Read the `classes.csv` in the source's root, if it has the columns of a dataset's.

    It supplies the ids, colours and roles that the annotation format cannot store.

    Returns:
        Its classes, or [] if there is no such file.
    """
    path = index.root / CLASSES_FILE
    if not path.is_file():
        return []
    with prefix_errors(path):
        if not find_table(read_text(path, MAX_FILE_BYTES), ("id", "name")):
            return []
    index.mark_used(path)
    return read_label_map(path)


def _find_class_tables(index: FileIndex) -> list[Path]:
    """Return CSV files such as `goose_label_mapping.csv` that list each class once, with a colour or id."""
    paths = []
    for path in index.files:
        if path.suffix.lower() != ".csv" or _LABEL_MAP_WORDS.isdisjoint(split_words(path.stem)):
            continue
        # The name is only a hint: the file may be a class mapping, or a table of per-image labels.
        with suppress(DataError):
            text, classes = read_text(path, MAX_FILE_BYTES), read_label_map(path)
            cells = re.split(r"[,;\t\r\n]", text)
            is_unique = len({entry.name for entry in classes}) == len(classes)
            has_encoding = any(cell.strip().isdecimal() for cell in cells) or any(
                entry.color for entry in classes
            )
            if is_unique and has_encoding and not any(map(IMAGE_PATH_PATTERN.fullmatch, cells)):
                paths.append(path)
    return paths


def _get_scope(index: FileIndex, label_map: Path, annotated_directories: set[Path]) -> Path:
    """Return the directory that a label map applies to: `june/` for one in it, but the root for one in `meta/`."""
    for ancestor in label_map.parents[: len(index.get_directory_names(label_map))]:
        adds_subject = index.get_directory_context(ancestor).subjects != index.get_context(ancestor).subjects
        if adds_subject and ancestor in annotated_directories:
            return ancestor
    return index.root if index.root in label_map.parents else label_map.parent


def _select_label_map(paths: list[Path], directory: Path) -> Path | None:
    """Return the most complete of equally near label maps. Raises `DataError` if they conflict."""
    if len(paths) < 2:
        return next(iter(paths), None)
    label_maps = {path: read_label_map(path) for path in paths}
    for path, classes in label_maps.items():
        others = [label_maps[other] for other in paths if other != path]
        if path.name == CLASSES_FILE and all(_is_equivalent_by_color(classes, other) for other in others):
            return path
    best = max(
        paths, key=lambda path: (len(label_maps[path]), sum(bool(entry.color) for entry in label_maps[path]))
    )
    name_by_id = {entry.id: entry.name.casefold() for entry in label_maps[best]}
    for path, classes in label_maps.items():
        if any(name_by_id.get(entry.id) != entry.name.casefold() for entry in classes):
            raise DataError(
                f"{best} and {path} list different classes for {directory}. Pass one as `classes`."
            )
    return best


def _is_equivalent_by_color(classes: Sequence[SourceClass], tool_classes: Sequence[SourceClass]) -> bool:
    """Return whether `classes` gives each colour in a tool's label map the same name, as after `convert`.

    The tool's format may have required other punctuation in a name, or `background` for void.
    """

    def strip_punctuation(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    name_by_color = {entry.color: strip_punctuation(entry.name) for entry in classes if entry.color}
    return all(
        name_by_color.get(entry.color)
        in (strip_punctuation(entry.name), "void" if entry.name == "background" else "")
        for entry in tool_classes
        if entry.color
    ) and all(entry.color for entry in tool_classes)
