"""Parse label maps (class lists) in the formats that tools and dataset authors write."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agriseg_tf.classes import MAX_FILE_BYTES, ROLES, VOID
from agriseg_tf.classes.colors import Color, parse_color, to_color
from agriseg_tf.data.importers.annotations import (
    NO_ROLE,
    SourceClass,
    normalize_class_name,
    translate_parse_errors,
)
from agriseg_tf.data.importers.file_index import YAML_SUFFIXES, read_dataset_config
from agriseg_tf.data.importers.split_definitions import resolve_config_path
from agriseg_tf.errors import DataError, prefix_errors
from agriseg_tf.io.csv_tables import CsvRow, find_table
from agriseg_tf.io.text_files import read_text

_NAME_COLUMNS = "name", "class name", "label name", "class names", "class", "label", "category"
_ID_COLUMNS = "id", "class id", "label id", "label key", "pixel value", "value", "index", "idx"
_CHANNEL_COLUMNS = ("r", "g", "b"), ("red", "green", "blue")
_HEADER_WORDS = {*" ".join((*_NAME_COLUMNS, *_ID_COLUMNS)).split(), "classes", "color", "r", "g", "b"}
_INTEGER = re.compile(r"-?\d+([.,]00?)?")
_RGB, _SEPARATOR = r"[(\[]?(?P<color>\d+[\s,]+\d+[\s,]+\d+|#[0-9a-fA-F]{6})[)\]]?", r"[\s:,;=]+"
_ID, _NAME = r"(?P<id>\d+)", r"(?P<name>[^\s:,;=].*?)"
_FIELD_ORDERS = (
    (_ID, _RGB, _NAME),
    (_RGB, _NAME),
    (_ID, _NAME, _RGB),
    (_NAME, _RGB),
    (_ID, _NAME),
    (_NAME, _ID),
)
# In a list without a header, one of these matches every line, or else each line is a name. The first is CVAT's.
_LINE_PATTERNS = [
    re.compile(pattern)
    for pattern in (rf"(?P<name>.+?):(?:{_RGB})?:.*:.*", *map(_SEPARATOR.join, _FIELD_ORDERS))
]


def read_label_map(path: Path) -> list[SourceClass]:
    """Read a label map in any of the formats that docs/importing.md lists.

    Returns:
        Its classes. One without an id gets its position, from 0.

    Raises:
        DataError: If the file is invalid, ambiguous or empty.
    """
    with translate_parse_errors(path, "a class list"):
        if path.suffix.lower() in YAML_SUFFIXES:
            classes = _parse_config_classes(path, read_dataset_config(path) or {})
        elif path.suffix.lower() == ".json":
            classes = _parse_json_classes(json.loads(read_text(path, MAX_FILE_BYTES)))
        else:
            text = read_text(path, MAX_FILE_BYTES)
            with prefix_errors(path):
                classes = _parse_table(text) or _parse_lines(text)
    # LabelMe's lists start at -1, with the class to ignore.
    classes = classes[1:] if classes[:1] == [SourceClass("__ignore__")] else classes
    if not classes:
        raise DataError(f"{path} lists no classes. Add them, or remove the file.")
    if any(entry.role for entry in classes):
        classes = [entry._replace(role=entry.role or NO_ROLE) for entry in classes]
    return _fill_missing_ids(classes)


def _fill_missing_ids(classes: list[SourceClass]) -> list[SourceClass]:
    return [
        entry._replace(id=position) if entry.id is None else entry for position, entry in enumerate(classes)
    ]


def _parse_table(text: str) -> list[SourceClass]:
    """Parse a table with a header, whose columns may be in any order. Returns [] for any other text."""
    rows = next(filter(None, (find_table(text, [column]) for column in (*_NAME_COLUMNS, "r"))), None)
    if not rows or len(columns := list(rows[0].cells)) < 2:
        return []
    channels = next((channels for channels in _CHANNEL_COLUMNS if set(channels) <= set(columns)), ())
    other_columns = [column for column in columns if column not in (*channels, "role")]
    numeric_columns = [
        column
        for column in other_columns
        if 2 * sum(bool(_INTEGER.fullmatch(row.cells[column])) for row in rows) > len(rows)
    ]
    id_columns = [column for column in _ID_COLUMNS if column in other_columns][:1] or numeric_columns
    if len(id_columns) > 1:
        raise DataError(
            f"The ids may be in the column '{id_columns[0]}' or '{id_columns[1]}'. Rename the correct one 'id'."
        )
    text_columns = [column for column in other_columns if column not in id_columns]
    name_column = next((column for column in (*_NAME_COLUMNS, *text_columns) if column in text_columns), None)
    if name_column is None:
        raise DataError("No column contains the class names. Add a column 'name'.")

    def parse_row(row: CsvRow) -> SourceClass:
        # Roboflow does not quote a name that contains a comma.
        if row.extra and columns != ["pixel value", name_column]:
            raise DataError(
                f"Line {row.number} has more cells than the header. Quote any cell that contains a separator."
            )
        color_text = next(filter(None, map(row.cells.get, ("color", "rgb", "hex"))), None)
        return SourceClass(
            ", ".join([row.cells[name_column], *row.extra]),
            row.parse_integer(*id_columns) if id_columns else None,
            to_color(map(row.parse_integer, channels)) if channels else _parse_optional_color(color_text),
            role=_parse_role(row.cells.get("role")),
        )

    return list(map(parse_row, rows))


def _parse_lines(text: str) -> list[SourceClass]:
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;") and not line.startswith("#")]
    first_words = set(re.split(f"{_SEPARATOR}|_", lines[0].lower().rstrip(",;"))) if lines else set()
    if first_words <= _HEADER_WORDS and first_words & {*_NAME_COLUMNS, "names", "classes"}:
        lines = lines[1:]
    for pattern in _LINE_PATTERNS:
        rows = [match.groupdict() for line in lines if (match := pattern.fullmatch(line.rstrip(" \t,;")))]
        has_trailing_id = pattern is _LINE_PATTERNS[-1]
        # The numbers in "weed 1" and "weed 2" are part of the names.
        if has_trailing_id and len({row["name"] for row in rows}) < len(rows):
            break
        if len(rows) == len(lines):
            return [
                SourceClass(
                    normalize_class_name(row["name"].strip('"')),
                    _parse_id(row.get("id")),
                    _parse_optional_color(row.get("color")),
                )
                for row in rows
            ]
        if 2 * len(rows) > len(lines) and not has_trailing_id:
            invalid_line = next(line for line in lines if not pattern.fullmatch(line.rstrip(" \t,;")))
            raise DataError(f"The line {invalid_line!r:.80} does not have the same format as the others.")
    return [SourceClass(normalize_class_name(line)) for line in lines]


def _parse_json_classes(content: Any) -> list[SourceClass]:
    """Parse a list of names or objects, a dict from ids to those, or a dict from names to ids or colours."""
    if isinstance(content, dict):
        nested = (content.get(key) for key in ("classes", "names", "id2label", "categories", "labels"))
        content = next((value for value in nested if isinstance(value, list | dict)), content)
    classes = []
    for key, entry in [(None, entry) for entry in content] if isinstance(content, list) else content.items():
        if key is not None and not re.fullmatch(r"-?\d+", key):
            id_and_color = (
                (int(entry), None) if str(entry).isdecimal() else (None, _parse_optional_color(entry))
            )
            classes.append(SourceClass(normalize_class_name(key), *id_and_color))
        elif isinstance(entry, dict):
            values = entry.get("labels", entry.get("values"))
            values = values and tuple(
                to_color(value) if isinstance(value, list) else int(value) for value in values
            )
            value_color = next((value for value in values or () if isinstance(value, tuple)), None)
            classes.append(
                SourceClass(
                    normalize_class_name(entry["name"]),
                    _parse_id(entry.get("id", key)),
                    _parse_optional_color(entry.get("color")) or value_color,
                    values,
                    _parse_role(entry.get("role")),
                )
            )
        else:
            classes.append(SourceClass(normalize_class_name(entry), _parse_id(key)))
    return classes


def _parse_config_classes(path: Path, config: Mapping[str, Any]) -> list[SourceClass]:
    """Parse Ultralytics' `names` and `label_mapping`, or LightlyTrain's `classes` and `ignore_classes`."""
    content = config["names" if "names" in config else "classes"]
    if not isinstance(content, str):
        classes = _fill_missing_ids(_parse_json_classes(content))
    elif (class_file := resolve_config_path(content, path, config)) and class_file.suffix == ".json":
        classes = read_label_map(class_file)
    else:
        raise DataError(f"{path} takes its classes from {content}, which is missing.")
    if isinstance(ignored_ids := config.get("ignore_classes"), list):
        classes = [
            entry._replace(name="void") if str(entry.id) in ignored_ids else entry for entry in classes
        ]
    if not isinstance(label_mapping := config.get("label_mapping"), dict):
        return classes
    id_by_value = {entry.id: entry.id for entry in classes if entry.id is not None}
    for value, class_id in label_mapping.items():
        if int(value) >= 0:
            id_by_value[int(value)] = int(class_id) if class_id.isdecimal() else VOID
    return [
        entry._replace(values=tuple(value for value, class_id in id_by_value.items() if class_id == entry.id))
        for entry in (*classes, SourceClass("void", VOID))
    ]


def _parse_id(value: Any) -> int | None:
    return None if value is None else int(value)


def _parse_optional_color(value: Any) -> Color | None:
    if not value:
        return None
    return parse_color(" ".join(value.split())) if isinstance(value, str) else to_color(value)


def _parse_role(value: Any) -> str | None:
    if value and str(value).lower() not in ROLES:
        raise ValueError(f"the role {value!r:.50} is not one of {', '.join(ROLES)}")
    return value.lower() if value else None
