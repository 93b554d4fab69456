"""Size-limited reads of small files, and atomic writes of text."""

import os
import re
from pathlib import Path

from agriseg_tf.errors import DataError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.paths import PathLike


def read_bytes(path: PathLike, limit: int) -> bytes:
    """Return the content of a file of at most `limit` bytes.

    Raises:
        DataError: If the file is larger. It is then not read.
    """
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe reports a size of 0.
        content = b"" if size > limit else file.read(size or limit + 1)
    if max(size, len(content)) > limit:
        raise DataError(f"{path} is over the limit of {limit >> 20} MB for such a file. Split or shorten it.")
    return content


def read_text(path: PathLike, limit: int) -> str:
    """Return the text of a UTF-8 file of at most `limit` bytes, with line endings normalized to newlines.

    Raises:
        DataError: If the file is larger, or is not UTF-8.
    """
    try:
        return re.sub("\r\n?", "\n", read_bytes(path, limit).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or from a spreadsheet as 'CSV UTF-8'."
        ) from error


def write_text(path: PathLike, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        # A file name in another encoding contains lone surrogates, whose backslash escapes are valid JSON.
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
