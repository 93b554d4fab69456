"""A command that is killed at any step loses nothing, and a rerun gives the output of an uninterrupted run."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from agriseg_cli.main import main
from agriseg_tf import data
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError
from agriseg_tf.io import atomic_write
from agriseg_tf.io.text_files import write_text
from agriseg_tf.media.video.writer import open_video_writer


def read_contents(root):
    paths = (path for path in root.rglob("*") if path.is_file() and path.name != "skipped.txt")
    return {str(path.relative_to(root)): path.read_bytes() for path in paths if ".agriseg" not in path.parts}


def list_image_keys(root):
    return sorted(frame.image_key for frames in data.load(root).splits.values() for frame in frames)


@pytest.fixture
def simulate_crashes(tmp_path, monkeypatch):
    """Run a job, and return a snapshot of its directory from before each rename."""

    def run(job, directory):
        copies = []

        def snapshot_before(move):
            def copy_and_move(*paths):
                if threading.active_count() == threads:
                    copies.append(shutil.copytree(directory, tmp_path / f"killed{len(copies)}"))
                move(*paths)

            return copy_and_move

        threads = threading.active_count()
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, snapshot_before(getattr(os, name)))
            job(directory)
        # Only the snapshots' files are abandoned, not those of the next command's threads.
        temporary_names = {path.name for copy in copies for path in copy.rglob(".partial-*")}
        monkeypatch.setattr(atomic_write, "_is_abandoned", lambda path, *_: path.name in temporary_names)
        assert len(copies) > 1
        return copies

    return run


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Two exports, the first of which is imported as `out`."""
    # The monitor thread would change the thread count.
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    for seed, name in enumerate("ab"):
        data.synthetic(2, 1, 1, size=(16, 24), seed=seed).save(tmp_path / name)
    for path in list((tmp_path / "b").glob("*/*/*.png")):
        path.rename(path.with_stem("b" + path.stem))
    import_dataset(tmp_path / "a", tmp_path / "out")
    return tmp_path / "a", tmp_path / "b", tmp_path / "out"


def test_interrupted_import_loads_completely_or_not_at_all(sources, simulate_crashes):
    first, second, output_directory = sources
    for copy in simulate_crashes(
        lambda directory: import_dataset(second, directory, overwrite=True), output_directory
    ):
        if (copy / "classes.csv").exists():
            assert list_image_keys(copy) in (list_image_keys(first), list_image_keys(second))
        import_dataset(second, copy, overwrite=True)
        assert read_contents(copy) == read_contents(output_directory)


def test_interrupted_append_is_completed_by_a_rerun(sources, simulate_crashes):
    first, second, output_directory = sources
    for copy in simulate_crashes(
        lambda directory: import_dataset(second, directory, append=True), output_directory
    ):
        assert set(list_image_keys(copy)) >= set(list_image_keys(first))
        import_dataset(second, copy, append=True)
        assert read_contents(copy) == read_contents(output_directory)


def test_failed_import_restores_the_old_dataset(sources, monkeypatch):
    _, second, output_directory = sources
    before, rename = read_contents(output_directory), os.rename

    def fail_for_val(origin, target):
        if Path(origin) == output_directory / "val":
            raise OSError(errno.EBUSY, "Device or resource busy")
        rename(origin, target)

    monkeypatch.setattr(os, "rename", fail_for_val)
    assert main(["import", str(second), "-o", str(output_directory), "--overwrite"]) == 1
    assert read_contents(output_directory) == before


def test_interrupted_extraction_is_detected(scenes, tmp_path, simulate_crashes, capsys, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    with open_video_writer(tmp_path / "drive.mp4", 1) as write:
        for frame in scenes.frames("val"):
            write(frame.image())

    def extract_frames(directory, *options):
        return main(["frames", str(tmp_path / "drive.mp4"), "-o", str(directory), *options])

    for copy in simulate_crashes(extract_frames, tmp_path / "out"):
        if read_contents(copy) != read_contents(tmp_path / "out") and extract_frames(copy):
            assert "interrupted run" in capsys.readouterr().err
            assert extract_frames(copy, "--overwrite") == 0
        assert read_contents(copy) == read_contents(tmp_path / "out")


def test_only_temporary_files_of_dead_processes_are_removed(tmp_path):
    code = (
        "import sys, pathlib; from agriseg_tf.io.atomic_write import *; root = pathlib.Path(sys.argv[1])\n"
        "with open_temporary_directory(root), write_atomically(root / 'a.txt') as partial:\n"
        "    partial.touch(); print(flush=True); input()"
    )
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": os.environ | {"AGRISEG_LAZY_IMPORT": "1"},
    }
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **options) as process:
        process.stdout.readline()
        atomic_write.remove_abandoned_files(tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        process.kill()
    write_text(tmp_path / "b.txt", "")
    assert [path.name for path in tmp_path.iterdir()] == ["b.txt"]


@pytest.mark.parametrize("name", ["classes.csv", "a.json", "a.xml", "frames.json"])
def test_oversized_file_is_rejected_unread(sources, name):
    first, _, output_directory = sources
    with (first / name).open("wb") as sparse:
        sparse.write(b"<annotations>")
        sparse.truncate(1 << 40)
    with pytest.raises(DataError, match=rf"{name} is over the limit"):
        import_dataset(first / name if name.startswith("a.") else first, output_directory, overwrite=True)
    (first / name).unlink()
