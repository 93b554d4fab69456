"""Output directories, in which a command replaces only the files that its manifest lists, in one transaction."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from agriseg_tf.errors import UsageError
from agriseg_tf.io.locks import METADATA_DIRECTORY, lock_directory
from agriseg_tf.io.manifest import ANY_CONTENT, MANIFEST_PATH, OutputManifest, hash_file
from agriseg_tf.io.paths import PathLike

_TRANSACTION_PREFIX = "draft-"
# Files of file managers and of crashed writers, which hold no user data.
_IGNORED_NAMES = METADATA_DIRECTORY, ".DS_Store", "Thumbs.db", "desktop.ini"
_IGNORED_PREFIXES = "._", ".partial-"
_MAX_LISTED_FILES = 3
_DEFAULT_ADVICE = "Choose another output directory"


@contextmanager
def open_output(
    directory: PathLike,
    command: str,
    *,
    overwrite: bool = False,
    wait: bool = True,
    indefinite_holder: str | None = None,
) -> Iterator[OutputDirectory]:
    """Lock an output directory for one writer, and recover any interrupted transaction in it.

    Args:
        directory: The directory. It is left unchanged if the block writes nothing.
        command: The writer's name in the manifest and in messages, such as "import" or "Dataset.save".
        overwrite: Whether the command may replace the files that it wrote earlier.
        wait: Whether to wait for another writer's lock.
        indefinite_holder: See `lock_directory`.

    Yields:
        The locked directory.

    Raises:
        UsageError: If `directory` is a file, or if it is locked and `lock_directory` does not wait.
    """
    directory = Path(directory)
    # One system call only: another writer may remove an empty directory between two.
    if directory.is_file():
        raise UsageError(f"{directory} is a file, but {command} writes to a directory. {_DEFAULT_ADVICE}.")
    with lock_directory(directory, wait=wait, indefinite_holder=indefinite_holder):
        for transaction in (directory / METADATA_DIRECTORY).glob(f"{_TRANSACTION_PREFIX}*"):
            _finish_transaction(transaction, directory)
        manifest = OutputManifest(directory)
        try:
            yield OutputDirectory(directory, command, overwrite, manifest)
        finally:
            # The uncompacted manifest is equivalent, so a full disk is not an error here.
            with suppress(OSError):
                manifest.compact()


class OutputDirectory:
    """A directory that `open_output` has locked. Names are relative POSIX paths, such as "images/a.jpg"."""

    def __init__(self, path: Path, command: str, overwrite: bool, manifest: OutputManifest) -> None:
        self.path, self.command, self.overwrite, self._manifest = path, command, overwrite, manifest

    def owns_file(self, name: str) -> bool:
        """Return whether this command wrote the current content of the file `name`."""
        return self._manifest.get_writer(name) == self.command

    def lists_file(self, name: str) -> bool:
        """Return whether the manifest has an entry for `name`, whatever its current content."""
        return name in self._manifest.entries

    def check_replaceable(self, *names: str, advice: str = _DEFAULT_ADVICE) -> None:
        """Verify that `names` may be replaced, so that a command can fail before it does its work.

        Args:
            names: Files or directories.
            advice: The fix that the error suggests. `overwrite=True` is added only if it would succeed.

        Raises:
            UsageError: If a file under `names` is not this command's, or exists while `overwrite` is False.
        """
        existing_files = [file for name in names for file in _walk_files(self.path, name)]
        if foreign_files := [file for file in existing_files if not self.owns_file(file)]:
            reasons = [self._describe_foreign_file(file) for file in foreign_files[:_MAX_LISTED_FILES]]
            if unlisted_count := len(foreign_files) - len(reasons):
                reasons.append(f"and {unlisted_count} more")
            raise UsageError(
                f"{self.command} replaces only its own output, and cannot replace {'; '.join(reasons)}. "
                f"{advice}, or move them."
            )
        if existing_files and not self.overwrite:
            existing_name = next(name for name in names if any(_walk_files(self.path, name)))
            raise UsageError(
                f"{self.path / existing_name} already exists. {advice}, or pass `overwrite=True` to replace it."
            )

    def check_exclusive(self, *names: str, advice: str = _DEFAULT_ADVICE) -> None:
        """Do `check_replaceable`, and without `overwrite` also reject a directory that contains other files."""
        self.check_replaceable(*names, advice=advice)
        visible_names = (path.name for path in self.path.iterdir() if not path.name.startswith("."))
        if not self.overwrite and any(any(_walk_files(self.path, name)) for name in visible_names):
            raise UsageError(
                f"{self.path} already exists, with other files in it. {advice}, or pass `overwrite=True` to "
                "write beside them. They will stay."
            )

    @contextmanager
    def replace_atomically(self, *names: str) -> Iterator[Path]:
        """Provide a staging directory. If the block succeeds, remove `names` and move the staged files in.

        The next writer commits or rolls back a transaction that a crash interrupted.

        Args:
            names: The files and directories to replace. The first is removed first and restored last, so it
                should be the one without which readers ignore the rest.

        Yields:
            The empty staging directory.

        Raises:
            UsageError: If `check_replaceable` rejects `names` or a staged file at commit time.
        """
        transaction = Path(tempfile.mkdtemp(prefix=_TRANSACTION_PREFIX, dir=self.path / METADATA_DIRECTORY))
        staging_directory = transaction / "new"
        try:
            staging_directory.mkdir()
            yield staging_directory
            staged_files, name_set = list(_walk_files(staging_directory, "")), set(names)
            added_files = [file for file in staged_files if name_set.isdisjoint(_list_ancestors(file))]
            all_names = list(dict.fromkeys([*names, *added_files]))
            self.check_replaceable(*all_names)
            digests = ((file, hash_file(staging_directory / file)) for file in staged_files)
            self._manifest.record_files(self.command, digests)
            self._manifest.save()
            _commit_transaction(transaction, self.path, all_names)
        except OSError as error:
            if error.errno is not None and (
                error.filename is None or transaction.name in str(error.filename)
            ):
                error.filename = str(self.path)
            raise
        finally:
            _finish_transaction(transaction, self.path)

    @contextmanager
    def update_in_place(self, *names: str) -> Iterator[None]:
        """Record files that the block updates itself, such as a growing list. It rejects nothing.

        Files that were missing or the command's are the command's afterwards. Other files stay the user's.
        """
        owned_names = [
            name for name in names if not os.path.lexists(self.path / name) or self.owns_file(name)
        ]
        self._manifest.record_files(self.command, ((name, ANY_CONTENT) for name in owned_names))
        self._manifest.save()
        try:
            yield
        finally:
            digests = ((name, hash_file(self.path / name)) for name in owned_names)
            self._manifest.record_files(self.command, digests)
            with suppress(OSError):
                self._manifest.save()

    def adopt_files(self, paths: Iterable[Path]) -> None:
        """Record `paths` as this command's, except those in the manifest of this directory or an ancestor.

        This is for files that a library writes on the command's behalf, such as TensorBoard's event files.
        """
        if not (names := [path.relative_to(self.path).as_posix() for path in paths]):
            return
        resolved_path, listed_names = self.path.resolve(), set(self._manifest.entries)
        for ancestor in resolved_path.parents:
            if os.access(ancestor / MANIFEST_PATH, os.R_OK):
                prefix = f"{resolved_path.relative_to(ancestor).as_posix()}/"
                entries = OutputManifest(ancestor).entries
                listed_names |= {name.removeprefix(prefix) for name in entries if name.startswith(prefix)}
        digests = ((name, hash_file(self.path / name)) for name in names if name not in listed_names)
        self._manifest.record_files(self.command, digests)

    def _describe_foreign_file(self, name: str) -> str:
        if writer := self._manifest.get_writer(name):
            return f"{self.path / name}, which {writer} wrote"
        reason = "has been changed since it was written" if self.lists_file(name) else "it did not write"
        return f"{self.path / name}, which {reason}"


def _walk_files(root: Path, name: str) -> Iterator[str]:
    """Yield the names at or under `name`, except directories and ignored files. Links are not followed."""
    path = root / name
    if path.is_dir() and not path.is_symlink():
        for child in sorted(os.listdir(path)):  # noqa: PTH208 (constructing thousands of paths is slow)
            if child not in _IGNORED_NAMES and not child.startswith(_IGNORED_PREFIXES):
                yield from _walk_files(root, f"{name}/{child}" if name else child)
    elif os.path.lexists(path):
        yield name


def _list_ancestors(name: str) -> list[str]:
    """Return `name` and its parent directories."""
    return [name, *map(str, PurePosixPath(name).parents)]


def _commit_transaction(transaction: Path, directory: Path, names: list[str]) -> None:
    """Move `names` to `old`, rename `new` to `ready`, and move its files in. Undo all if any move fails."""
    new, ready = transaction / "new", transaction / "ready"
    moves = [
        (directory / name, transaction / "old" / name) for name in names if os.path.lexists(directory / name)
    ]
    moves.append((new, ready))
    moves += [(ready / name, directory / name) for name in reversed(names) if (new / name).exists()]
    with ExitStack() as rollback:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            # Registered first, since KeyboardInterrupt can be raised immediately after the rename.
            rollback.callback(_undo_move, source, target)
            source.rename(target)
        rollback.pop_all()


def _undo_move(source: Path, target: Path) -> None:
    if os.path.lexists(target) and not os.path.lexists(source):
        target.rename(source)


def _finish_transaction(transaction: Path, directory: Path) -> None:
    """Roll forward from `ready` if it exists, otherwise roll back from `old`, and remove the transaction."""
    if not transaction.is_symlink():
        _move_missing_files(transaction / ("ready" if (transaction / "ready").exists() else "old"), directory)
        # `ready` must outlive `old`, or a crash here would roll back part of a committed transaction.
        shutil.rmtree(transaction / "old", ignore_errors=True)
        shutil.rmtree(transaction, ignore_errors=True)


def _move_missing_files(source: Path, target: Path) -> None:
    """Move each file under `source` to the same relative path under `target`, unless it exists there."""
    for path in source.iterdir() if source.is_dir() and not source.is_symlink() else ():
        if not os.path.lexists(target / path.name):
            path.rename(target / path.name)
        elif (target / path.name).is_dir():
            _move_missing_files(path, target / path.name)
