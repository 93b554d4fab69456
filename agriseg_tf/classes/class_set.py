"""`ClassSet`, and its stored forms: `classes.csv` and the entry in a model's config."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from agriseg_tf.classes.colors import Color, choose_colors, format_hex_color, parse_color, to_color
from agriseg_tf.classes.roles import ROLES
from agriseg_tf.errors import DataError, UsageError, prefix_errors
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.csv_tables import CsvRow, escape_formula, find_table, format_table_row, normalize_text
from agriseg_tf.io.paths import PathLike
from agriseg_tf.io.text_files import read_bytes, read_text, write_text

VOID = 255
MAX_CLASSES = 255
MAX_ID = 65535
MAX_FILE_BYTES = 4 << 20

_REQUIRED_COLUMNS = "id", "name"
_BLACK = 0, 0, 0
# Class names come from untrusted files and are printed, and a terminal interprets these characters.
_CONTROL_CHARACTERS = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\ud800-\\udfff]")


class ClassEntry(NamedTuple):
    """One row of `classes.csv`. `role` is one of `ROLES`, or None."""

    id: int
    name: str
    color: Color
    role: str | None = None


class ClassSet:
    """The classes of a dataset or model, in index order.

    Entries with the same name form one class, which takes the id and colour of the first. Entries named "void"
    are not classes: their pixels are excluded from every loss and metric.

    Equality and hashing ignore roles, because roles do not change how a mask is encoded.

    Args:
        entries: `ClassEntry` values, or tuples with the same fields.

    Raises:
        DataError: If a name, id or role is invalid or contradicts another entry, or the class count is not
            from 1 to `MAX_CLASSES`.

    Attributes:
        entries: Every entry, including void and repeated names.
        names, ids, colors, roles: One value for each class. `colors` is uint8 of shape (L, 3). A role is
            "drivable", "crop", "living", "obstacle", "sky" or None.
        index_by_id: The class index of each id that a mask may contain, with 255 for void.
        index_by_color: The class index of each colour, except colours that two classes share.

    Example:
        >>> classes = ClassSet.from_names(["soil", "wheat"], ["drivable", "crop"])
        >>> classes.names, classes.get_role_indices("crop")
        (('soil', 'wheat'), [1])
    """

    def __init__(self, entries: Iterable[ClassEntry]) -> None:
        self.entries = tuple(
            ClassEntry(int(class_id), name, to_color(color), *role)
            for class_id, name, color, *role in entries
        )
        first_entries: dict[str, ClassEntry] = {}
        name_by_id: dict[int, str] = {}
        role_by_name: dict[str, str] = {}
        for entry in self.entries:
            _validate_entry(entry)
            if name_by_id.setdefault(entry.id, entry.name) != entry.name:
                raise DataError(
                    f"Id {entry.id} names both '{name_by_id[entry.id]}' and '{entry.name}'. Change one id."
                )
            if entry.role and role_by_name.setdefault(entry.name, entry.role) != entry.role:
                raise DataError(
                    f"Class '{entry.name}' has both the roles '{role_by_name[entry.name]}' and '{entry.role}'. "
                    "Keep one role."
                )
            if entry.name.lower() != "void":
                first_entries.setdefault(entry.name, entry)
        if not 1 <= len(first_entries) <= MAX_CLASSES:
            raise DataError(
                f"There are {len(first_entries)} classes besides void, but there must be 1 to {MAX_CLASSES}."
            )
        self.names = tuple(first_entries)
        self.ids = tuple(entry.id for entry in first_entries.values())
        self.colors = np.array([entry.color for entry in first_entries.values()], np.uint8)
        self.roles = tuple(map(role_by_name.get, self.names))

        index_by_name = {name: index for index, name in enumerate(self.names)}
        self.index_by_id = {255: VOID} | {
            entry.id: index_by_name.get(entry.name, VOID) for entry in self.entries
        }
        indices_by_color: dict[Color, set[int]] = {}
        for entry in self.entries:
            indices_by_color.setdefault(entry.color, set()).add(self.index_by_id[entry.id])
        self.index_by_color = {
            color: min(indices) for color, indices in indices_by_color.items() if len(indices) == 1
        }
        self._encoding = tuple((entry.id, entry.name, entry.color) for entry in self.entries)

    @classmethod
    def from_names(cls, names: Sequence[str], roles: Sequence[str | None] | None = None) -> ClassSet:
        """Create classes with ids from 0, and distinct colours that suit their names.

        Args:
            names: The class names.
            roles: A role or None for each name. By default no class has a role.

        Returns:
            The class set.

        Raises:
            UsageError: If `roles` and `names` differ in length.
            DataError: If a name or role is invalid.
        """
        if roles is None:
            roles = [None] * len(names)
        if isinstance(roles, Mapping) or len(roles) != len(names):
            raise UsageError(
                f"`roles` must be a list with a role or None for each of the {len(names)} names. "
                f"Received {roles!r:.200}."
            )
        entries = assign_colors([(index, name, None) for index, name in enumerate(names)])
        return cls(entry._replace(role=role) for entry, role in zip(entries, roles, strict=True))

    @classmethod
    def read(cls, path: PathLike) -> ClassSet:
        """Read a `classes.csv`.

        Args:
            path: A UTF-8 table with the columns id and name, and optionally color and role.

        Returns:
            The class set.

        Raises:
            DataError: If the file is unreadable or invalid. The message names the file.
        """
        try:
            text = read_text(path, MAX_FILE_BYTES)
        except OSError as error:
            raise DataError(
                f"{path}: {error.strerror}. It must list the classes as id,name,color."
            ) from error
        with prefix_errors(path):
            if (rows := find_table(text, _REQUIRED_COLUMNS)) is None:
                raise DataError(
                    "No header line has the columns id and name. Start the file with: id,name,color"
                )
            entries = assign_colors(list(map(_parse_row, rows)))
            return cls(
                entry._replace(role=row.cells.get("role", "").lower() or None)
                for entry, row in zip(entries, rows, strict=True)
            )

    def write(self, path: PathLike) -> None:
        """Write a `classes.csv` atomically. It has the `role` column if any class has a role.

        Args:
            path: The file to create or replace.
        """
        text = io.StringIO()
        columns = ClassEntry._fields if any(self.roles) else ClassEntry._fields[:-1]
        writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(_format_cells, self.entries))
        write_text(path, text.getvalue())

    def get_role_indices(self, *roles: str) -> list[int]:
        """Find the classes that have any of `roles`.

        Args:
            roles: Members of `ROLES`.

        Returns:
            The class indices, in ascending order.

        Raises:
            UsageError: If a role is not in `ROLES`.
        """
        if not set(roles) <= set(ROLES):
            raise UsageError(f"`roles` must be among {', '.join(ROLES)}. Received {roles}.")
        return [index for index, role in enumerate(self.roles) if role in roles]

    def with_roles(self, roles: Mapping[str, str | None]) -> ClassSet:
        """Return a copy with other roles.

        Args:
            roles: The new role of each named class, or None to remove its role. Other classes keep theirs.

        Returns:
            The new class set.

        Raises:
            UsageError: If `roles` names a class that does not exist.
            DataError: If a role is not in `ROLES`.
        """
        if unknown_names := [name for name in roles if name not in self.names]:
            raise UsageError(f"`roles` names {unknown_names}, but the classes are {list(self.names)}.")
        return ClassSet(entry._replace(role=roles.get(entry.name, entry.role)) for entry in self.entries)

    @property
    def void_id(self) -> int:
        """The id of void in a mask file: that of the first void entry, or else 255.

        Raises:
            DataError: If there is no void entry and a class has the id 255.
        """
        for class_id in (*(entry.id for entry in self.entries), 255):
            if self.index_by_id[class_id] == VOID:
                return class_id
        raise DataError("Id 255 is a class, so void has no id. Add a row named 'void' to the class list.")

    def get_config(self) -> list[dict[str, Any]]:
        """Return the entries as JSON values. An entry without a role has no "role" key."""
        return [
            {"id": entry.id, "name": entry.name, "color": format_hex_color(entry.color)}
            | ({"role": entry.role} if entry.role else {})
            for entry in self.entries
        ]

    @classmethod
    def from_config(cls, config: Iterable[dict[str, Any]]) -> ClassSet:
        """Create a class set from the result of `get_config`."""
        return cls(
            ClassEntry(entry["id"], entry["name"], parse_color(entry["color"]), entry.get("role"))
            for entry in config
        )

    def __len__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClassSet) and self._encoding == other._encoding

    def __hash__(self) -> int:
        return hash(self._encoding)

    def __repr__(self) -> str:
        return f"ClassSet({list(self.names)})"


def assign_colors(
    rows: Sequence[tuple[int, str, Color | None]], used_colors: Iterable[Color] = ()
) -> list[ClassEntry]:
    """Choose a colour for each name that has none. Void is black.

    Args:
        rows: The id, name and optional colour of each entry.
        used_colors: Further colours that the chosen ones must differ from.

    Returns:
        An entry for each row, without a role.
    """
    colors = {"void": _BLACK} | {name: color for _, name, color in reversed(rows) if color}
    uncolored_names = list(
        dict.fromkeys(name for _, name, _ in rows if name not in colors and name.lower() != "void")
    )
    # `ClassSet` rejects a longer list, so no time is spent on its colours.
    if 0 < len(uncolored_names) <= MAX_CLASSES:
        excluded_colors = list({*used_colors, *colors.values()})[: MAX_CLASSES * 4]
        chosen_colors = choose_colors(list(map(str, uncolored_names)), excluded_colors)
        colors |= zip(uncolored_names, chosen_colors, strict=True)
    return [ClassEntry(class_id, name, color or colors.get(name, _BLACK)) for class_id, name, color in rows]


def append_class(path: PathLike, name: str, color: Color | None = None, role: str | None = None) -> ClassSet:
    """Append a class with an unused id to a `classes.csv`, preserving its delimiter and other columns.

    Args:
        path: The file.
        name: The class name.
        color: The class colour. By default one is chosen.
        role: The class role. The file gains a `role` column if it needs one.

    Returns:
        The classes that the file now lists.

    Raises:
        DataError: If the file is invalid or already lists `name`, or if `name` or `role` is invalid.
    """
    existing, name = ClassSet.read(path), normalize_text(name)
    if any(name.casefold() == entry.name.casefold() for entry in existing.entries):
        raise DataError(f"{path} already lists '{name}'. Choose another name.")
    class_id = next(class_id for class_id in count() if class_id not in existing.index_by_id)
    (entry,) = assign_colors([(class_id, name, color)], [entry.color for entry in existing.entries])
    entry = entry._replace(role=role)
    with prefix_errors(path):
        ClassSet([*existing.entries, entry])
    text, content = read_text(path, MAX_FILE_BYTES), read_bytes(path, MAX_FILE_BYTES)
    if role and find_table(text, (*_REQUIRED_COLUMNS, "role")) is None:
        header = next(line for line in text.splitlines() if find_table(line, _REQUIRED_COLUMNS) is not None)
        delimiter = format_table_row(header, _REQUIRED_COLUMNS, {})[0]
        text = f"{header}{delimiter}role"
        content = content.replace(header.encode(), text.encode(), 1)
    row = format_table_row(text, _REQUIRED_COLUMNS, _format_cells(entry))
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.rstrip(b"\r\n") + newline + row.encode() + newline)
    return ClassSet.read(path)


def _validate_entry(entry: ClassEntry) -> None:
    if not entry.name:
        raise DataError(f"Id {entry.id} has no name. Name it, or name it 'void' to ignore its pixels.")
    if not isinstance(entry.name, str) or _CONTROL_CHARACTERS.search(entry.name):
        raise DataError(f"Id {entry.id} has the name {entry.name!r}, but a name must be printable text.")
    if not 0 <= entry.id <= MAX_ID:
        raise DataError(f"Class '{entry.name}' has id {entry.id}, but ids must be from 0 to {MAX_ID}.")
    if entry.role not in (*ROLES, None):
        raise DataError(
            f"Class '{entry.name}' has the unknown role {entry.role!r:.50}. "
            f"Use one of {', '.join(ROLES)}, or leave the role empty."
        )
    if entry.role and entry.name.lower() == "void":
        raise DataError(f"Id {entry.id} is void, so it cannot have the role '{entry.role}'. Remove the role.")


def _parse_row(row: CsvRow) -> tuple[int, str, Color | None]:
    if row.extra:
        raise DataError(
            f"Line {row.number} has more cells than the header. Quote any cell that contains the delimiter."
        )
    class_id, color_text = row.parse_integer("id"), row.cells.get("color")
    try:
        color = parse_color(color_text) if color_text else None
    except ValueError as error:
        raise DataError(
            f"Line {row.number} has the color {color_text!r:.50}. Write it as #rrggbb."
        ) from error
    return class_id, row.cells["name"], color


def _format_cells(entry: ClassEntry) -> dict[str, str]:
    return {
        "id": str(entry.id),
        "name": escape_formula(entry.name),
        "color": format_hex_color(entry.color),
        "role": entry.role or "",
    }
