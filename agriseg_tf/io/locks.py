"""Directory locks that admit one writer at a time, across processes and threads, and end if their holder is killed."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from agriseg_tf.errors import UsageError

#: The hidden subdirectory for locks, the manifest and transactions.
METADATA_DIRECTORY = ".agriseg"

_POLL_SECONDS = 0.1
_MAX_CONSECUTIVE_RACES = 20
_MAX_DESCRIPTION_LENGTH = 300

_logger = logging.getLogger(__name__)
_holder_threads: dict[Path, int] = {}


@contextmanager
def lock_directory(
    directory: Path, name: str = "writer", *, wait: bool = True, indefinite_holder: str | None = None
) -> Iterator[None]:
    """Hold a lock on a directory. Afterwards no file remains, nor `directory` if it is new and still empty.

    Args:
        directory: The directory to lock.
        name: Which of its locks to take.
        wait: Whether to wait for another holder.
        indefinite_holder: A description of the caller, if it may hold the lock for an unbounded time. Others then
            do not wait, and their error includes this description.

    Raises:
        UsageError: If the lock is held, and either `wait` is False or its holder is indefinite.
    """
    path = directory.resolve() / METADATA_DIRECTORY / f"{name}.lock"
    created_directories = {path.parent} | {parent for parent in path.parents if not parent.exists()}
    # A thread that waited for itself would deadlock.
    lock = _acquire_lock(path, directory, wait and _holder_threads.get(path) != threading.get_ident())
    _holder_threads[path] = threading.get_ident()
    holder_path = _get_holder_path(path)
    try:
        # A killed holder leaves its description behind.
        holder_path.unlink(missing_ok=True)
        if indefinite_holder:
            holder_path.write_text(indefinite_holder, "utf-8", "backslashreplace")
        yield
    finally:
        del _holder_threads[path]
        # filelock retries if the file that it has just locked was removed.
        for file in (holder_path, path):
            with suppress(OSError):
                file.unlink()
        lock.release()
        with suppress(OSError):
            for parent in sorted(created_directories, reverse=True):
                parent.rmdir()


def _acquire_lock(path: Path, directory: Path, wait: bool) -> FileLock:
    lock, busy_message = (
        FileLock(path, thread_local=False),
        f"Another agriseg command is writing to {directory}",
    )
    is_waiting, race_count = False, 0
    while True:
        try:
            lock.acquire(blocking=False)
            return lock
        except Timeout:
            if holder := _read_indefinite_holder(path):
                raise UsageError(
                    f"{busy_message} until it is stopped: {holder}. Stop it, or choose another output directory."
                ) from None
            if not wait:
                raise UsageError(f"{busy_message}. Let it end, or choose another output directory.") from None
            if not is_waiting:
                _logger.info("%s. Waiting for it to end.", busy_message)
            is_waiting, race_count = True, 0
        except OSError as error:
            # The previous holder may have just removed the lock's directory.
            race_count += 1
            if (
                not isinstance(error, FileNotFoundError | FileExistsError)
                or race_count > _MAX_CONSECUTIVE_RACES
            ):
                raise OSError(error.errno, error.strerror, str(directory)) from error
        time.sleep(_POLL_SECONDS)


def _get_holder_path(lock_path: Path) -> Path:
    return lock_path.with_suffix(".holder")


def _read_indefinite_holder(lock_path: Path) -> str:
    try:
        with _get_holder_path(lock_path).open(encoding="utf-8", errors="replace") as file:
            return "".join(filter(str.isprintable, file.read(_MAX_DESCRIPTION_LENGTH)))
    except OSError:
        return ""
