import os

import pytest

from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import InputTracker


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_skipped_and_unused_inputs_are_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_files(
        tmp_path / "card", "10.jpg", "2.jpg", "odd.heic", "Test/images/a.jpg", "Test/masks/a.png", "out/b.png"
    )
    create_files(
        tmp_path / "card", ".DS_Store", "Thumbs.db", "__MACOSX/2.jpg", *(f"{n}.thm" for n in range(11, 20))
    )
    os.mkfifo("card/pipe.jpg")
    (tmp_path / "card/loop").symlink_to(tmp_path / "card")
    tracker = InputTracker(["card", "card/2.jpg"], excluded_directories=["card/out"])
    assert [path.name for path in tracker.files[:2]] == ["2.jpg", "10.jpg"]
    tracker.mark_used(tmp_path / "card/2.jpg")
    tracker.mark_skipped("blurred images", tracker.files[1])
    assert tracker.format_warnings() == [
        "Left out broken links, pipes or devices: card/pipe.jpg.",
        "Left out blurred images: card/10.jpg.",
        "Not used in card: 11.thm, 12.thm, 13.thm and 6 more; odd.heic.",
        "Not used in card/Test: images/a.jpg; masks/a.png.",
    ]
    with pytest.raises(DataError, match="nowhere does not exist"):
        InputTracker("nowhere")
