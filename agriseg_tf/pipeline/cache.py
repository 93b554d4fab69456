"""A disk cache of arrays that are expensive to compute. Entries are memory-mapped, and verified by a checksum.

An entry is a `.npy` file followed by a 16-byte checksum of its file name and content.
"""

import atexit
import functools
import hashlib
import io
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import xxhash

from agriseg_tf.data.dataset import hash_array
from agriseg_tf.io.atomic_write import write_atomically

#: Functions that each compute and store missing cache entries, by a key that identifies those entries.
type PendingTasks = dict[str, Callable[[], object]]

MAX_BYTES = 50 << 30
#: The subdirectory for frames that are extracted from footage.
FOOTAGE_DIRECTORY = "footage"

_ARRAYS_DIRECTORY = "arrays"
# Below this much free disk space nothing is cached, so that the run can still write its checkpoints.
_MIN_FREE_BYTES = 2 << 30
_VERSION = 2
_CHECKSUM_BYTES = 16
# An evicted array is recomputed, but a running process cannot recover evicted footage frames.
_FOOTAGE_RETENTION_SECONDS = 7 * 24 * 3600

_logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return `$AGRISEG_CACHE`, or else the user's cache directory. It may not exist."""
    return Path(os.environ.get("AGRISEG_CACHE") or platformdirs.user_cache_dir("agriseg"))


def get_writable_cache_directory() -> Path:
    """Return the cache directory, or if it is not writable, a temporary directory that is deleted on exit."""
    return _prepare_directory(get_cache_directory())


@functools.cache
def _prepare_directory(directory: Path) -> Path:
    try:
        for name in (_ARRAYS_DIRECTORY, FOOTAGE_DIRECTORY):
            (directory / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory / name).close()
    except OSError as error:
        # Without any cache, every epoch would run the encoder and the teacher again.
        temporary_directory = Path(tempfile.mkdtemp(prefix="agriseg-cache-"))
        atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
        _logger.warning(
            "The cache %s is not writable (%s), so this process uses %s and deletes it on exit. "
            "Set AGRISEG_CACHE to a writable directory.",
            directory,
            error.strerror,
            temporary_directory,
        )
        return temporary_directory
    return directory


def load_or_compute(key: tuple, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the cached array for `key`, computing it if the entry is missing or fails verification.

    Args:
        key: Values with a stable `repr` that determine the result completely.
        compute: Returns the array.

    Returns:
        The array, which may be a read-only memory map. A failure to store it is not an error.
    """
    path = _get_entry_path(key)
    with suppress(OSError, ValueError):
        status = path.stat()
        _verify_entry(path, (status.st_ino, status.st_size, status.st_mtime_ns))
        # With a memory map, a crop reads only its own rows.
        return np.load(path, mmap_mode="r")
    array = compute()
    with suppress(OSError):
        _write_entry(path, array)
    return array


def is_cached(key: tuple) -> bool:
    """Return whether `key` has an entry, without verifying it."""
    return os.path.exists(_get_entry_path(key))  # noqa: PTH110 (also False if the directory is unreadable)


def _get_entry_path(key: tuple) -> Path:
    name = hashlib.sha256(repr((_VERSION, key)).encode()).hexdigest()[:40]
    return get_writable_cache_directory() / _ARRAYS_DIRECTORY / f"{name}.npy"


def _compute_checksum(path: Path, content: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(content)
    return checksum.digest()


@functools.lru_cache(1 << 16)
def _verify_entry(path: Path, file_identity: tuple[int, ...]) -> None:
    """Raise `ValueError` if the entry is corrupt. Success is memoized until `file_identity` changes."""
    content = memoryview(path.read_bytes())
    if _compute_checksum(path, content[:-_CHECKSUM_BYTES]) != content[-_CHECKSUM_BYTES:]:
        raise ValueError(f"{path} does not match its checksum.")
    # The access time orders eviction. The modification time is part of `file_identity`, so it must not change.
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), file_identity[-1]))


def _write_entry(path: Path, array: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(path.parent).free <= _MIN_FREE_BYTES:
        return
    buffer = io.BytesIO()
    np.save(buffer, array)
    buffer.write(_compute_checksum(path, buffer.getbuffer()))
    # The checksum detects a write that a power failure interrupted, so no fsync is needed.
    with write_atomically(path, durable=False) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def hash_weights(layer: Any) -> str:
    """Return a digest of a Keras layer's weights, for the cache key of its output."""
    return hash_array(np.array([hash_array(weight.numpy()) for weight in layer.weights], "S32"))


def trim_cache(max_bytes: int = MAX_BYTES) -> None:
    """Evict the least recently used arrays and footage directories until the remainder fits in `max_bytes`."""
    root, entries = get_writable_cache_directory(), []
    for path in [*(root / _ARRAYS_DIRECTORY).glob("*.npy"), *(root / FOOTAGE_DIRECTORY).glob("[0-9a-f]*-*")]:
        with suppress(OSError):
            status = path.stat()
            if path.is_dir():
                # Listing a directory can update its access time.
                entries.append((status.st_mtime, sum(file.stat().st_size for file in path.iterdir()), path))
            else:
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for last_used, size, path in sorted(entries, reverse=True):
        max_bytes -= size
        if max_bytes < 0 and not path.is_dir():
            with suppress(OSError):
                path.unlink()
        elif max_bytes < 0 and time.time() - last_used > _FOOTAGE_RETENTION_SECONDS:
            shutil.rmtree(path, ignore_errors=True)
