"""Cache entries of frames sampled from footage, each verified against its index before use."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from agriseg_tf.errors import DataError
from agriseg_tf.io.atomic_write import open_temporary_directory
from agriseg_tf.io.json_files import read_json_record, write_json
from agriseg_tf.io.manifest import hash_file
from agriseg_tf.io.paths import list_files

_INDEX_FILE = ".index.json"
_INDEX_VERSION = 1


class _CacheIndex(msgspec.Struct):
    digests: dict[str, str | None]
    warnings: list[str]


def load_or_build_entry(
    directory: Path, write_frames: Callable[[Path], list[str]]
) -> tuple[list[Path], list[str]]:
    """Use the entry at `directory` if it is intact, and otherwise rebuild it.

    Args:
        directory: The entry, whose name must identify its content.
        write_frames: Writes the frames into an empty directory, and returns the warnings that this caused.

    Returns:
        The frame files in order, and the warnings of the call that wrote them.
    """
    if (index := _read_verified_index(directory)) is None:
        with open_temporary_directory(directory.parent) as temporary_directory:
            new_entry = temporary_directory / "new"
            new_entry.mkdir()
            warnings = write_frames(new_entry)
            index = _CacheIndex(_hash_frames(new_entry), warnings)
            write_json(new_entry / _INDEX_FILE, index, version=_INDEX_VERSION)
            _install_entry(new_entry, directory)
    # Eviction goes by modification time. An intact entry in a read-only cache is still usable.
    with suppress(OSError):
        os.utime(directory)
    return [directory / name for name in index.digests], index.warnings


def _read_verified_index(directory: Path) -> _CacheIndex | None:
    with suppress(DataError, OSError):
        index = read_json_record(directory / _INDEX_FILE, _CacheIndex, _INDEX_VERSION)
        if index.digests == _hash_frames(directory):
            return index
    return None


def _hash_frames(directory: Path) -> dict[str, str | None]:
    return {path.name: hash_file(path) for path in list_files(directory)}


def _install_entry(new_entry: Path, directory: Path) -> None:
    """Replace `directory`, unless another process has built it meanwhile and may be reading it."""
    if _read_verified_index(directory) is None:
        with suppress(FileNotFoundError):
            directory.rename(new_entry.with_name("old"))
        try:
            new_entry.rename(directory)
        except OSError:
            if _read_verified_index(directory) is None:
                raise
