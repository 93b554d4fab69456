"""Path types, natural ordering and directory listings."""

import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

PathLike = str | os.PathLike[str]


def list_files(directory: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """List the files directly in `directory`, in natural order (2 before 10).

    Args:
        directory: The directory to list. Hidden files such as `.DS_Store` are excluded.
        suffixes: The lower-case suffixes to include, or None for all.

    Returns:
        The paths of the files.
    """
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if not entry.name.startswith(".") and not entry.is_dir()]
    # The inner sort breaks ties such as 01 and 1 identically on every file system.
    paths = (directory / name for name in sorted(sorted(names), key=get_natural_sort_key))
    return [path for path in paths if suffixes is None or path.suffix.lower() in suffixes]


def get_normalized_stem(path: Path) -> str:
    """Return the stem of `path` in Unicode NFC. macOS decomposes accents, and other systems do not."""
    return unicodedata.normalize("NFC", path.stem)


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that compares the runs of digits in `name` as integers."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
