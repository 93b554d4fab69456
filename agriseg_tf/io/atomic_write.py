"""Atomic file writes: a crash or a full disk never leaves a truncated file under its final name."""

import functools
import os
import platform
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agriseg_tf.io.paths import PathLike

# A temporary name encodes the host and the process id, which identify the files of a dead process.
_TEMPORARY_NAME = re.compile(r"\.partial-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8}(\..*)?")
_HOST_HASH = f"{zlib.crc32(platform.node().encode()):08x}"
_ABANDONED_AFTER_SECONDS = 24 * 3600


@contextmanager
def write_atomically(path: PathLike, *, durable: bool = True) -> Iterator[Path]:
    """Provide a temporary path that is renamed to `path` if the block succeeds.

    Args:
        path: The destination. Missing parent directories are created.
        durable: Whether to `fsync` before the rename. Pass False for files that can be regenerated.

    Yields:
        A hidden path with the directory and the suffix of `path`.

    Raises:
        OSError: If the write fails. Its `filename` is `path`, not the temporary name.
    """
    path = Path(path)
    _remove_abandoned_files_once(path.parent)
    temporary_path = _make_temporary_path(path.parent, path.suffix)
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_temporary_directory(parent: Path) -> Iterator[Path]:
    """Provide an empty hidden directory in `parent`, which is removed on exit.

    If this process is killed, the next process that writes to `parent` removes it.

    Yields:
        The path of the directory.
    """
    remove_abandoned_files(parent)
    directory = _make_temporary_path(parent)
    try:
        directory.mkdir()
        yield directory
    except OSError as error:
        if error.errno is not None and (error.filename is None or directory.name in str(error.filename)):
            error.filename = str(parent)
        raise
    finally:
        _remove_path(directory)


def remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files and directories that dead processes left in `directory`."""
    for path in directory.glob(".partial-*"):
        with suppress(OSError):
            if (match := _TEMPORARY_NAME.fullmatch(path.name)) and _is_abandoned(
                path, match[1], int(match[2])
            ):
                _remove_path(path)


# Listing a directory before every write to it would take quadratic time.
_remove_abandoned_files_once = functools.lru_cache(256)(remove_abandoned_files)


def _make_temporary_path(directory: Path, suffix: str = "") -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f".partial-{_HOST_HASH}-{os.getpid()}-{secrets.token_hex(4)}{suffix}"


def _is_abandoned(path: Path, host_hash: str, process_id: int) -> bool:
    if host_hash != _HOST_HASH or os.name != "posix":
        return time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS
    try:
        # Signal 0 only tests whether the process exists.
        os.kill(process_id, 0)
    except ProcessLookupError:
        return True
    return False


def _remove_path(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    else:
        shutil.rmtree(path, ignore_errors=True)
