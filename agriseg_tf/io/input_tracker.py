"""Tracking of a command's input files, so that every one is either used or reported."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from agriseg_tf.errors import DataError
from agriseg_tf.io.paths import PathLike, get_natural_sort_key, get_normalized_stem

MAX_FILES = 2_000_000

# Files that operating systems create on disks and in archives, besides hidden files.
_SYSTEM_FILES = frozenset(
    {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
    | {"thumbs.db", "desktop.ini"}
)
_MAX_EXAMPLES = 3


class InputTracker:
    """Lists the files under `inputs` recursively, and records which ones a command used.

    A command calls `mark_used` for the files that it reads, and `mark_skipped` for those that it excludes.
    `format_warnings` names the skipped files and all unmarked ones, so that no input is ignored silently.

    Args:
        inputs: Files and directories.
        excluded_directories: Directories not to enter, such as the command's own output.

    Attributes:
        files: In the order of `inputs`, and in natural order within each. Hidden files are excluded.
        skipped: The items passed to `mark_skipped`, by reason.

    Raises:
        DataError: If an input does not exist, or contains over `MAX_FILES` files.
    """

    def __init__(
        self, inputs: PathLike | Iterable[PathLike], *, excluded_directories: Iterable[PathLike] = ()
    ) -> None:
        self.inputs = to_path_list(inputs)
        self.files: list[Path] = []
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self._input_by_file: dict[str, Path] = {}
        self._reported_files: set[str] = set()
        self._visited_directories = {Path(directory).resolve() for directory in excluded_directories} - {
            p.resolve() for p in self.inputs
        }
        for source in self.inputs:
            if not source.exists():
                # A URL may contain a password.
                is_url = re.match(r"[a-z][a-z0-9+.-]+:/", str(source), re.IGNORECASE)
                raise DataError(
                    "Only `agriseg predict` takes a URL." if is_url else f"{source} does not exist."
                )
            for path in self._walk_directory(source) if source.is_dir() else [source]:
                if _get_path_key(path) not in self._input_by_file:
                    self._input_by_file[_get_path_key(path)] = source
                    self.files.append(path)
                if len(self.files) > MAX_FILES:
                    raise DataError(f"{source} contains over {MAX_FILES:,} files. Pass a subdirectory.")

    def get_source_input(self, file: Path) -> Path:
        """Return the entry of `inputs` that is or contains `file`."""
        return self._input_by_file[_get_path_key(file)]

    def mark_used(self, *files: PathLike) -> None:
        """Record that the command read `files`."""
        self._reported_files.update(map(_get_path_key, files))

    def mark_skipped(self, reason: str, item: PathLike) -> None:
        """Record that the command excluded an item.

        Args:
            reason: A plural noun phrase, such as "masks without an image". Items are grouped by it.
            item: A file, or a description of part of one, such as a band or a class id.
        """
        self.skipped[reason].append(str(item))
        self.mark_used(item)

    def list_unused(self) -> list[Path]:
        """Return the files that are marked neither used nor skipped."""
        return [path for path in self.files if _get_path_key(path) not in self._reported_files]

    def format_warnings(self) -> list[str]:
        """Return a warning for each skip reason, and for each directory that contains unused files."""
        warnings = [
            f"Left out {reason}: {format_truncated_list(item)}." for reason, item in self.skipped.items()
        ]
        return warnings + [
            f"Not used: {format_truncated_list(files)}."
            if len(files) == 1
            else f"Not used in {directory}: {_format_files_by_suffix(directory, files)}."
            for directory, files in self.group_unused_by_directory().items()
        ]

    def group_unused_by_directory(self) -> dict[Path, list[Path]]:
        """Group the unused files by their topmost entirely unused directory, or else by their parent."""
        used_directories = {path.parent for path in self.files if _get_path_key(path) in self._reported_files}
        used_directories |= {ancestor for directory in used_directories for ancestor in directory.parents}
        groups = defaultdict(list)
        for path in self.list_unused():
            directory, input_path = path.parent, self.get_source_input(path)
            while (
                path != input_path
                and directory != input_path
                and directory.parent != input_path
                and directory.parent not in used_directories
            ):
                directory = directory.parent
            groups[directory].append(path)
        return groups

    def _walk_directory(self, directory: Path) -> Iterator[Path]:
        """Yield files recursively. Links are followed, but no directory is entered twice."""
        if (resolved_path := directory.resolve()) in self._visited_directories:
            return
        self._visited_directories.add(resolved_path)
        try:
            with os.scandir(directory) as listing:
                entries = [
                    entry
                    for entry in listing
                    if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_FILES
                ]
        except OSError as error:
            self.mark_skipped("directories that cannot be opened", f"{directory} ({error.strerror})")
            return
        # The name breaks ties such as 01 and 1 identically on every file system.
        for entry in sorted(entries, key=lambda entry: (get_natural_sort_key(entry.name), entry.name)):
            if entry.is_dir():
                yield from self._walk_directory(directory / entry.name)
            elif entry.is_file():
                yield directory / entry.name
            else:
                # Opening a pipe would block indefinitely.
                self.mark_skipped("broken links, pipes or devices", directory / entry.name)


def to_path_list(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return one path or several as a list of `Path`."""
    return [Path(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


def format_truncated_list(items: Sequence[object], max_items: int = _MAX_EXAMPLES) -> str:
    """Return the first `max_items` items and a count of the rest, as in "a, b, c and 4 more"."""
    return ", ".join(map(str, items[:max_items])) + f" and {len(items) - max_items:,} more" * (
        len(items) > max_items
    )


def make_unique_stems(files: Sequence[Path]) -> list[str]:
    """Return a stem for each file that is unique ignoring case. Duplicates get their directory's name as prefix."""
    stems = Counter(get_normalized_stem(file).casefold() for file in files)
    used_stems = {stem for stem, count in stems.items() if count == 1}
    names, repeats = [], Counter[str]()
    for file in files:
        name = file.stem
        if stems[get_normalized_stem(file).casefold()] > 1:
            name = base = unicodedata.normalize("NFC", f"{file.absolute().parent.name}_{file.stem}")
            while name.casefold() in used_stems:
                repeats[base] += 1
                name = f"{base}_{repeats[base] + 1}"
            used_stems.add(name.casefold())
        names.append(name)
    return names


def _format_files_by_suffix(directory: Path, files: Sequence[Path]) -> str:
    """Name examples of every suffix, so that one video among a thousand thumbnails is still reported."""
    counts = Counter(path.suffix.lower() for path in files)
    examples: dict[str, list[str]] = defaultdict(list)
    for path in files:
        if len(suffix_examples := examples[path.suffix.lower()]) < _MAX_EXAMPLES:
            suffix_examples.append(str(path.relative_to(directory)))
    return "; ".join(
        ", ".join(suffix_examples)
        + f" and {counts[suffix] - len(suffix_examples):,} more" * (counts[suffix] > len(suffix_examples))
        for suffix, suffix_examples in examples.items()
    )


def _get_path_key(path: PathLike) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (unlike `resolve`, it keeps two links to one file apart)
