"""The manifest of an output directory: which command wrote each file, and with what content."""

import json
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from agriseg_tf.io.json_files import check_format_version
from agriseg_tf.io.locks import METADATA_DIRECTORY
from agriseg_tf.io.text_files import write_text

MANIFEST_PATH = Path(METADATA_DIRECTORY, "written.jsonl")
# The digest of a file during an in-place update, so that the command still owns it after a crash.
ANY_CONTENT = "*"

_VERSION = 1
_HEADER = json.dumps({"version": _VERSION}) + "\n"
_BLOCK_BYTES = 1 << 20


def hash_file(path: Path) -> str | None:
    """Return the digest of a regular file's content, or None for a missing path, link, pipe or directory."""
    if not os.path.lexists(path) or not stat.S_ISREG(path.lstat().st_mode):
        return None
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


class OutputManifest:
    """A write-ahead log. An entry is appended before its file changes, so both contents are known after a crash.

    Args:
        directory: The output directory. Without a manifest file, the manifest is empty.

    Attributes:
        entries: The recorded (command, digest) pairs of each file, by its POSIX path relative to `directory`.

    Raises:
        DataError: If a later release wrote the manifest.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.path = directory, directory / MANIFEST_PATH
        self.entries: dict[str, list[tuple[str, str]]] = {}
        self._unsaved_lines: list[str] = []
        self._needs_compaction = False
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            row = None
            # A truncated line makes its file count as the user's, which loses no data.
            with suppress(ValueError, RecursionError):
                row = json.loads(line)
            match row:
                case {"version": int(version)}:
                    check_format_version(self.path, version, _VERSION)
                case [str(name), str(command), str(digest)]:
                    self.entries.setdefault(name, []).append((command, digest))

    def get_writer(self, name: str) -> str | None:
        """Return the command that wrote the current content of the file `name`, or None."""
        return entry[0] if (entry := self._find_current_entry(name)) else None

    def record_files(self, command: str, digests: Iterable[tuple[str, str | None]]) -> None:
        """Add an entry for each (name, digest) pair that has a digest. `save` writes them to disk."""
        for name, digest in digests:
            if digest:
                self.entries.setdefault(name, []).append((command, digest))
                self._unsaved_lines.append(_format_line(name, command, digest))

    def save(self) -> None:
        """Append the unsaved entries to the manifest file."""
        lines, self._unsaved_lines, self._needs_compaction = self._unsaved_lines, [], True
        with self.path.open("a", encoding="ascii") as file:
            # The newline terminates a truncated last line.
            file.write(("\n" if file.tell() else _HEADER) + "".join(lines))

    def compact(self) -> None:
        """Rewrite the manifest with one line for each existing file, if `save` was called."""
        if not self._needs_compaction:
            return
        lines = []
        for name, entries in sorted(self.entries.items()):
            hashed_entries = [entry for entry in entries if entry[1] != ANY_CONTENT]
            # Only ambiguous files are hashed, so that the cost does not grow with the directory.
            if len(set(entries)) > 1 or not hashed_entries:
                hashed_entries += filter(None, [self._find_current_entry(name)])
            if hashed_entries and os.path.lexists(self.directory / name):
                lines.append(_format_line(name, *hashed_entries[-1]))
        if lines:
            write_text(self.path, _HEADER + "".join(lines))
        else:
            self.path.unlink()

    def _find_current_entry(self, name: str) -> tuple[str, str] | None:
        if name in self.entries and (digest := hash_file(self.directory / name)):
            entries = self.entries[name]
            for entry in reversed(entries):
                if entry[1] == digest or (entry[1] == ANY_CONTENT and entry is entries[-1]):
                    return entry[0], digest
        return None


def _format_line(*fields: str) -> str:
    return json.dumps(fields) + "\n"
