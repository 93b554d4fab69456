"""Validate the class names that a user types, and write a changed class list to `classes.csv`."""

from collections.abc import Iterable
from pathlib import Path

from agriseg_tf.classes import MAX_FILE_BYTES, MAX_ID, ClassEntry, ClassSet
from agriseg_tf.classes.colors import choose_colors
from agriseg_tf.errors import UsageError
from agriseg_tf.io.csv_tables import escape_formula, find_table, format_table_row, normalize_text
from agriseg_tf.io.text_files import read_text, write_text

_KEY_COLUMNS = "id", "name"
_BLACK = 0, 0, 0


def validate_class_names(names: Iterable[str], existing_names: Iterable[str] = ()) -> None:
    """Raise `UsageError` if one of `names` is blank, is "void", or repeats another name regardless of case."""
    used_names = {name.casefold() for name in existing_names}
    for name in map(normalize_text, names):
        if not name:
            raise UsageError("A class needs a name. Type one.")
        if name.lower() == "void":
            raise UsageError(
                "The name 'void' is reserved for pixels that training ignores. Choose another name."
            )
        if name.casefold() in used_names:
            raise UsageError(f"There is already a class named '{name}'. Choose another name.")
        used_names.add(name.casefold())


def add_void_entry(classes: ClassSet) -> ClassSet:
    """Return `classes` with an explicit void entry. An unlisted 255 is ambiguous in a mask with a single class."""
    if any(entry.name.lower() == "void" for entry in classes.entries):
        return classes
    used_ids, used_colors = (
        {entry.id for entry in classes.entries},
        [entry.color for entry in classes.entries],
    )
    candidate_ids = *range(255, -1, -1), *range(256, MAX_ID + 1)
    void_id = next(class_id for class_id in candidate_ids if class_id not in used_ids)
    color = choose_colors(["void"], used_colors)[0] if _BLACK in used_colors else _BLACK
    return ClassSet([*classes.entries, ClassEntry(void_id, "void", color)])


def rewrite_class_file(path: Path, classes: ClassSet) -> None:
    """Write a class list atomically. An existing file keeps its title lines, delimiter and additional columns.

    Args:
        path: The `classes.csv` to create or replace. If it exists, it must be valid.
        classes: The new list. Each entry keeps the additional cells of the row with its id.
    """
    if not path.exists():
        classes.write(path)
        return
    text = read_text(path, MAX_FILE_BYTES)
    cells_by_id = {row.parse_integer("id"): row.cells for row in find_table(text, _KEY_COLUMNS) or []}
    lines = text.splitlines()
    header_index = next(
        index for index, line in enumerate(lines) if find_table(line, _KEY_COLUMNS) is not None
    )
    header = lines[header_index]
    if any(classes.roles) and find_table(header, ["role"]) is None:
        delimiter = format_table_row(header, _KEY_COLUMNS, {})[0]
        header += f"{delimiter}role"
    rows = []
    for entry in classes.get_config():
        cells = cells_by_id.get(entry["id"], {}) | {"role": ""} | entry
        escaped_cells = {column: escape_formula(str(cell)) for column, cell in cells.items()}
        rows.append(format_table_row(header, _KEY_COLUMNS, escaped_cells))
    write_text(path, "\n".join([*lines[:header_index], header, *rows, ""]))
