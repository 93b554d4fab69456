"""Reading and writing `to_label.json`. An image without a mask is an error unless that index lists it."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from agriseg_tf.io.json_files import read_frame_list, write_frame_list

UNLABELLED_INDEX_FILE = "to_label.json"
LABELLING_DIRECTORY = ".labelling"


def get_index_key(root: Path, split_directory: Path, stem: str) -> str:
    """Return a frame's key in the index of the dataset at `root`, such as `val/north_0012`."""
    return unicodedata.normalize("NFC", (split_directory.relative_to(root) / stem).as_posix())


def read_unlabelled_index(root: Path) -> set[str]:
    """Read the index of the dataset at `root`.

    Returns:
        The keys of the unlabelled frames. It is empty if the file does not exist.

    Raises:
        DataError: If the file is invalid or has a newer format version.
    """
    return read_frame_list(root / UNLABELLED_INDEX_FILE)


def write_unlabelled_index(root: Path, keys: Iterable[str]) -> None:
    """Replace the index of the dataset at `root` with `keys`."""
    write_frame_list(root / UNLABELLED_INDEX_FILE, keys)
