"""Versioned JSON files, validated against a schema by msgspec."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from agriseg_tf.errors import DataError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.io.text_files import read_bytes, write_text

MAX_JSON_BYTES = 512 << 20


class _FrameList(msgspec.Struct):
    frames: list[str]


def write_json(path: PathLike, content: Mapping[str, Any] | msgspec.Struct, *, version: int) -> None:
    """Write the fields of `content` atomically as a JSON object whose first key is `version`."""
    fields = msgspec.to_builtins(content) if isinstance(content, msgspec.Struct) else content
    write_text(path, json.dumps({"version": version, **fields}, indent=2, ensure_ascii=False) + "\n")


def read_json(path: PathLike, *, version: int) -> dict[str, Any]:
    """Read a file that `write_json` wrote, without validating its fields.

    Args:
        path: The file.
        version: The newest format version that the caller supports.

    Returns:
        The object without its `version` key.

    Raises:
        DataError: If the file is unreadable, is not JSON, has no version or has a newer one.
    """
    try:
        # msgspec's own decoder rejects the lone surrogates of file names in other encodings, and NaN.
        content = json.loads(read_bytes(path, MAX_JSON_BYTES))
    except DataError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict) or not isinstance(content.get("version"), int):
        raise DataError(f'{path} has no "version" number. It must start as {{"version": {version}, ...}}.')
    check_format_version(path, content.pop("version"), version)
    return content


def read_json_record[Record](path: PathLike, record_type: type[Record], max_version: int) -> Record:
    """Read a file that `write_json` wrote, and validate it.

    Args:
        path: The file.
        record_type: The schema: a `msgspec.Struct`, a dataclass or any other type that msgspec supports.
        max_version: The newest format version that the caller supports.

    Returns:
        An instance of `record_type`.

    Raises:
        DataError: As `read_json` does, or if a field is missing or invalid. The message names the field.
    """
    content = read_json(path, version=max_version)
    try:
        return msgspec.convert(content, record_type)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise DataError(f"{path} is invalid: {error}. Correct or remove the file.") from error


def read_frame_list(path: Path) -> set[str]:
    """Return the names that `write_frame_list` wrote, or an empty set if `path` does not exist."""
    return set(read_json_record(path, _FrameList, 1).frames) if path.exists() else set()


def write_frame_list(path: Path, names: Iterable[str]) -> None:
    """Write frame names to `path` in sorted order."""
    write_json(path, _FrameList(sorted(names)), version=1)


def check_format_version(source: PathLike, version: int, max_version: int) -> None:
    """Raise a `DataError` that names `source` if `version` is newer than `max_version`."""
    if version > max_version:
        raise DataError(
            f"{source} has format version {version}, but this release reads up to {max_version}. "
            "Upgrade agriseg."
        )
