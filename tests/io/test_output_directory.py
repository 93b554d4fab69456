"""A command replaces only the files that it wrote, atomically, and a directory has one writer at a time."""

import errno
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.manifest import MANIFEST_PATH
from agriseg_tf.io.output_directory import open_output
from agriseg_tf.io.text_files import write_text

NAMES = "list.csv", "train", "extra.txt"
OLD = {"list.csv": "old", "train/a.png": "old a", "train/b.png": "old b", "extra.txt": "old"}
NEW = {"list.csv": "new", "train/c.png": "new c"}


def write_files(directory, files):
    for name, text in files.items():
        write_text(directory / name, text)


def read_visible_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path.as_posix(): (directory / path).read_text() for path in paths if path.parts[0] != ".agriseg"}


def write_output(directory, files, command="import", **options):
    with open_output(directory, command, **options) as output:
        output.check_exclusive(*NAMES)
        with output.replace_atomically(*NAMES) as staging_directory:
            write_files(staging_directory, files)


@pytest.fixture
def directory(tmp_path):
    write_output(tmp_path / "out", OLD)
    return tmp_path / "out"


def test_overwrite_replaces_all_the_earlier_output_and_nothing_else(directory, tmp_path):
    write_files(directory, {"notes.txt": "mine", "train/.DS_Store": ""})
    with pytest.raises(UsageError, match=r"list\.csv already exists.*overwrite=True"):
        write_output(directory, NEW)
    copy = shutil.copytree(directory, tmp_path / "copy", copy_function=shutil.copyfile)
    write_output(copy, NEW, overwrite=True)
    assert read_visible_files(copy) == NEW | {"notes.txt": "mine"}
    assert [path.name for path in (copy / ".agriseg").iterdir()] == [MANIFEST_PATH.name]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda directory: write_files(directory, {"train/mine.txt": ""}),
            r"mine\.txt, which it did not write",
        ),
        (
            lambda directory: write_files(directory, {"train/a.png": "old A"}),
            r"a\.png, which has been changed",
        ),
        (
            lambda directory: (directory / "train/link").symlink_to(directory.parent),
            "link, which it did not write",
        ),
        (lambda directory: os.mkfifo(directory / "train/pipe"), "pipe, which it did not write"),
        (
            lambda directory: (directory / MANIFEST_PATH).write_bytes(b'["list.csv", \xff'),
            "did not write.*and 1 more",
        ),
    ],
)
def test_user_files_are_rejected_without_suggesting_overwrite(directory, change, reason, overwrite):
    change(directory)
    before = read_visible_files(directory)
    with pytest.raises(UsageError, match=reason) as error:
        write_output(directory, NEW, overwrite=overwrite)
    assert "overwrite=" not in str(error.value)
    assert read_visible_files(directory) == before


def test_another_commands_output_is_rejected(directory):
    with pytest.raises(UsageError, match="which import wrote"):
        write_output(directory, NEW, "demo", overwrite=True)


def test_file_created_during_the_transaction_is_kept(directory):
    with (
        pytest.raises(UsageError, match="late"),
        open_output(directory, "import", overwrite=True) as output,
        output.replace_atomically(*NAMES),
    ):
        write_files(directory, {"train/late.txt": ""})
    assert read_visible_files(directory) == OLD | {"train/late.txt": ""}


def test_rejected_or_failed_write_creates_nothing(tmp_path):
    write_files(tmp_path, {"notes.txt": ""})
    with pytest.raises(UsageError, match="They will stay"):
        write_output(tmp_path, NEW)
    with (
        pytest.raises(OSError) as disk_full,
        open_output(tmp_path / "a/b", "import") as output,
        output.replace_atomically(),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert disk_full.value.filename == str(tmp_path / "a/b")
    assert os.listdir(tmp_path) == ["notes.txt"]  # noqa: PTH208


def test_transaction_adds_files_to_unnamed_directories(directory):
    with open_output(directory, "import") as output:
        with output.replace_atomically() as staging_directory:
            write_files(staging_directory, {"train/c.png": "c"})
        with (
            pytest.raises(UsageError, match=r"a\.png already exists"),
            output.replace_atomically() as staging_directory,
        ):
            write_files(staging_directory, {"train/a.png": "again", "train/d.png": "d"})
    assert read_visible_files(directory) == OLD | {"train/c.png": "c"}
    write_output(directory, NEW, overwrite=True)


def test_in_place_update_keeps_the_owner(directory):
    write_files(directory, {"extra.txt": "edited"})
    names = "list.csv", "extra.txt", "log.txt"
    with open_output(directory, "import") as output, output.update_in_place(*names):
        write_files(directory, dict.fromkeys(names, "longer"))
    with open_output(directory, "import") as output:
        assert [output.owns_file(name) for name in names] == [True, False, True]
        write_files(directory, {"log.txt": "edited"})
        assert not output.owns_file("log.txt")


def test_adopt_skips_files_in_an_ancestors_manifest(directory):
    write_files(directory, {"train/events": ""})
    with open_output(directory / "train", "predict") as output:
        output.adopt_files(output.path / name for name in ("a.png", "events"))
        assert output.owns_file("events") and not output.owns_file("a.png")


def test_crash_at_any_move_leaves_the_old_or_the_new_output(directory, tmp_path, monkeypatch):
    rename, copies, outcomes = os.rename, [], []

    def make_failing_rename(step):
        def move(*paths):
            moves.append(paths)
            copies.append(shutil.copytree(directory, tmp_path / f"killed{len(copies)}"))
            if len(moves) == step:
                raise OSError(errno.EBUSY, "Device or resource busy")
            rename(*paths)

        moves = []
        return move

    for step in range(1, 7):
        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(os, "rename", make_failing_rename(step))
            write_output(directory, NEW, overwrite=True)
        assert read_visible_files(directory) == OLD
    for copy in copies:
        assert read_visible_files(copy) in (OLD, NEW) or "list.csv" not in read_visible_files(copy)
        with open_output(copy, "import"):
            outcomes.append(read_visible_files(copy))
        write_output(copy, NEW, overwrite=True)
    assert all(outcome in (OLD, NEW) for outcome in outcomes)
    assert OLD in outcomes and NEW in outcomes


@pytest.mark.parametrize("step", range(1, 7))
def test_interrupt_after_any_move_rolls_back(directory, monkeypatch, step):
    rename, moves = os.rename, itertools.count(1)

    def move(*paths):
        rename(*paths)
        if next(moves) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "rename", move)
    with pytest.raises(KeyboardInterrupt):
        write_output(directory, NEW, overwrite=True)
    assert read_visible_files(directory) == OLD


def test_a_second_writer_waits_or_is_rejected(tmp_path, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr("agriseg_tf.io.locks.time.sleep", lambda _: waiting.set())
    with ThreadPoolExecutor(1) as executor:
        with open_output(tmp_path / "out", "train"):
            with pytest.raises(UsageError, match="Another agriseg command"):
                executor.submit(write_output, tmp_path / "out", NEW, wait=False).result()
            with pytest.raises(UsageError, match="Another agriseg command"):
                write_output(tmp_path / "out", NEW)
            second = executor.submit(write_output, tmp_path / "out", NEW)
            assert waiting.wait(60) and not second.done()
        second.result()
    assert read_visible_files(tmp_path / "out") == NEW


def test_concurrent_writers_are_mutually_exclusive(tmp_path, monkeypatch):
    monkeypatch.setattr("agriseg_tf.io.locks._POLL_SECONDS", 0.001)

    def enter_directory(_):
        with open_output(tmp_path / "out", "import"):
            (tmp_path / "inside").touch(exist_ok=False)
            (tmp_path / "inside").unlink()

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(enter_directory, range(200)))) == 200


def test_newer_manifest_version_is_rejected(directory):
    (directory / MANIFEST_PATH).write_text('{"version": 2}\n')
    with pytest.raises(DataError, match="Upgrade"):
        write_output(directory, NEW, overwrite=True)
