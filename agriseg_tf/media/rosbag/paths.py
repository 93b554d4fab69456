"""The files that make up a bag."""

import re
from pathlib import Path

from agriseg_tf.io.paths import list_files

METADATA_FILE = "metadata.yaml"

# A ROS 1 bag has the suffix .active until the recorder closes it. ROS 2 can compress each file with zstd.
_STORAGE_FILE_PATTERN = re.compile(r"(.+?)\.(bag|mcap|db3)(\.active|\.zstd)?", re.IGNORECASE)


def get_storage_format(file: Path) -> str | None:
    """Return "bag" (ROS 1), "mcap" or "db3" (ROS 2) according to the file name, or None for any other file."""
    return match[2].lower() if (match := _STORAGE_FILE_PATTERN.fullmatch(file.name)) else None


def get_bag_stem(bag: Path) -> str:
    """Return the name of a bag file without its suffixes, or the name of a bag directory."""
    return match[1] if (match := _STORAGE_FILE_PATTERN.fullmatch(bag.name)) else bag.resolve().name


def get_bag_path(file: Path) -> Path:
    """Return the ROS 2 bag directory that contains `file`, or `file` if it is a standalone bag."""
    # A recorder that was killed leaves numbered files but no metadata.
    is_numbered = re.fullmatch(re.escape(file.resolve().parent.name) + "_[0-9]+", get_bag_stem(file))
    is_part = get_storage_format(file) != "bag" and (is_numbered or (file.parent / METADATA_FILE).is_file())
    return file.parent if is_part else file


def list_storage_files(bag: Path) -> list[Path]:
    """Return the files that contain the messages of `bag`, in recording order."""
    if not bag.is_dir():
        return [bag]
    return [file for file in list_files(bag) if get_storage_format(file) in ("mcap", "db3")]


def get_sidecar_paths(file: Path) -> list[Path]:
    """Return the paths of the metadata file and SQLite journal files that may accompany a storage file."""
    return [file.parent / name for name in (METADATA_FILE, f"{file.name}-wal", f"{file.name}-shm")]
