import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from agriseg_cli.main import main
from agriseg_tf.camera import Camera
from agriseg_tf.capture import extract_frames
from agriseg_tf.classes import ClassSet
from agriseg_tf.data import load, read_image, write_image, write_mask
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.data.splits import split_held_out
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.media.video.reader import VideoFileSource
from tests.helpers.video_factory import create_video, read_frame_index

GOPRO = Camera.load("gopro-hero3")
CLASSES = ClassSet.from_names(["soil", "crop"])


def write_masks(directory, images=None):
    CLASSES.write(directory / "classes.csv")
    for image in images or (directory / "images").iterdir():
        write_mask(directory / "masks" / f"{image.stem}.png", np.eye(72, 128, dtype=np.uint8), CLASSES)
    return directory


def list_image_names(directory):
    return sorted(path.name for path in (directory / "images").iterdir())


def test_frames_are_recorded_with_their_video_and_time(tmp_path):
    video = create_video(tmp_path / "styria" / "é 1.5.MP4", 25)
    assert main(["frames", str(video), "-o", str(tmp_path / "out")]) == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".agriseg", "frames.json", "images"]
    entries = json.loads((tmp_path / "out" / "frames.json").read_bytes())["frames"]
    actual = [
        (
            entry["video"],
            entry["time"],
            read_frame_index(read_image(tmp_path / "out" / "images" / f"{stem}.jpg")),
        )
        for stem, entry in entries.items()
    ]
    assert actual == [("styria/é 1.5.MP4", second, 10 * second) for second in range(3)]


@pytest.mark.slow
def test_commands_do_not_import_tensorflow(tmp_path):
    create_video(tmp_path / "a.mp4", 5)
    script = """
import sys
from agriseg_cli.main import main
assert main(["frames", "a.mp4", "-o", "out", "--camera", "gopro-hero3"]) == 0
assert main(["calibrate", "out/images", "--board", "9x6", "-o", "camera.json"]) == 1
assert main(["import", "out", "-o", "data"]) == 1
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    script = f"import os; os.chdir({str(tmp_path)!r}); import sys; sys.path[:0] = {sys.path!r}" + script
    subprocess.run([sys.executable, "-c", script], check=True)


def test_camera_is_preserved_by_import_and_save(tmp_path):
    video = create_video(tmp_path / "a.mp4")
    first_path = next(iter(extract_frames(video, tmp_path / "out", camera=GOPRO).frames))
    expected = GOPRO.undistort_image(next(VideoFileSource(video).read_frames()).image)
    assert np.abs(read_image(first_path).astype(int) - expected).mean() < 3
    assert load(write_masks(tmp_path / "out")).camera == GOPRO

    import_dataset(tmp_path / "out", tmp_path / "imported")
    load(tmp_path / "imported").save(tmp_path / "saved")
    import_dataset(tmp_path / "saved", tmp_path / "again")
    reimported = load(tmp_path / "again")
    assert reimported.camera == GOPRO
    assert [frame.metadata.time for frame in reimported.frames("train")] == [0, 1]


@pytest.mark.parametrize("other_camera", [None, Camera.from_field_of_view((72, 128), (60, 100, 112))])
def test_frames_of_different_cameras_cannot_be_mixed(tmp_path, capsys, other_camera):
    extract_frames(create_video(tmp_path / "a.mp4"), tmp_path / "a", camera=GOPRO)
    extract_frames(create_video(tmp_path / "b.mp4", first_index=50), tmp_path / "b", camera=other_camera)
    with pytest.raises(DataError, match="mixed"):
        extract_frames(tmp_path / "b.mp4", tmp_path / "a", camera=other_camera)
    with pytest.raises(DataError, match="mixed"):
        import_dataset(write_masks(tmp_path / "b"), write_masks(tmp_path / "a"), append=True)

    shutil.copy(tmp_path / "a" / "images" / "a_00000000.jpg", tmp_path / "b" / "images" / "renamed.jpg")
    assert main(["check", str(write_masks(tmp_path / "b"))]) == 1
    assert "renamed.jpg" in capsys.readouterr().err


def test_raw_image_among_undistorted_frames_is_rejected(tmp_path):
    extract_frames(create_video(tmp_path / "a.mp4"), tmp_path / "a", camera=GOPRO)
    write_image(tmp_path / "a" / "images" / "raw.jpg", np.zeros((72, 128, 3), np.uint8))
    with pytest.raises(DataError, match=r"raw.*raw.jpg"):
        load(write_masks(tmp_path / "a"))


def test_camera_of_another_aspect_ratio_is_rejected_before_writing(tmp_path):
    videos = [create_video(tmp_path / "a.mp4"), create_video(tmp_path / "portrait.mp4", rotation=90)]
    with pytest.raises(DataError, match=r"portrait\.mp4 is 128x72"):
        extract_frames(videos, tmp_path / "out", camera=GOPRO)
    assert not (tmp_path / "out").exists()


def test_overwrite_replaces_only_unlabelled_frames_of_the_same_video(tmp_path):
    video, output_directory = create_video(tmp_path / "a.mp4", 20), tmp_path / "out"
    extract_frames(video, output_directory, rate=2)
    extract_frames(create_video(tmp_path / "b.mp4", 5), output_directory)
    write_masks(output_directory, [output_directory / "images" / "a_00000500.jpg"])
    with pytest.raises(UsageError, match="overwrite=True"):
        extract_frames(video, output_directory)
    extract_frames(video, output_directory, overwrite=True)
    assert list_image_names(output_directory) == [
        "a_00000000.jpg",
        "a_00000500.jpg",
        "a_00001000.jpg",
        "b_00000000.jpg",
    ]
    assert len(json.loads((output_directory / "frames.json").read_bytes())["frames"]) == 4


def test_overwrite_can_change_the_camera(tmp_path):
    video, output_directory = create_video(tmp_path / "a.mp4"), tmp_path / "out"
    extract_frames(video, output_directory, camera=GOPRO)
    extract_frames(video, output_directory, overwrite=True)
    assert load(write_masks(output_directory)).camera is None
    assert not (output_directory / "camera.json").exists()


def test_videos_with_the_same_name_are_kept_apart_and_a_copy_is_skipped(tmp_path):
    create_video(tmp_path / "cards" / "a" / "DCIM" / "100GOPRO" / "GOPR0001.MP4", 10)
    second_video = create_video(
        tmp_path / "cards" / "b" / "DCIM" / "100GOPRO" / "GOPR0001.MP4", 10, first_index=20
    )
    shutil.copy(second_video, second_video.with_name("copy.mp4"))
    second_video.with_name("._GOPR0001.MP4").write_bytes(b"\0")
    result = extract_frames(tmp_path / "cards", tmp_path / "out")
    assert [metadata.recording for metadata in result.frames.values()] == ["a/GOPR0001", "b/GOPR0001"]
    assert len(list_image_names(tmp_path / "out")) == 2
    assert "same video" in result.notes[0]


def test_unreadable_video_does_not_stop_the_others(tmp_path, capsys):
    truncated_video = create_video(tmp_path / "card" / "partial.mp4", 100, faststart=True)
    truncated_video.write_bytes(truncated_video.read_bytes()[: truncated_video.stat().st_size // 2])
    assert main(["frames", str(truncated_video), "-o", str(tmp_path / "one")]) == 0
    assert "partial.mp4 is truncated" in capsys.readouterr().out
    (tmp_path / "card" / "bad.mp4").write_bytes(b"nothing")
    assert main(["frames", str(truncated_video.parent), "-o", str(tmp_path / "two")]) == 1
    assert "bad.mp4" in capsys.readouterr().err
    assert list_image_names(tmp_path / "two") == list_image_names(tmp_path / "one") != []


@pytest.mark.parametrize(
    "files",
    [("GOPR0001", "GP010001", "GOPR0002", "GP010002"), ("GH010001", "GH020001", "GH010002", "GH020002")],
)
def test_chapters_of_a_recording_stay_in_one_split(tmp_path, files):
    for index, name in enumerate(files):
        create_video(tmp_path / "DCIM" / f"10{index % 2}GOPRO" / f"{name}.MP4", first_index=40 * index)
    extract_frames(tmp_path / "DCIM", tmp_path / "out")
    data = load(write_masks(tmp_path / "out"))
    videos = {split: {frame.metadata.video[-12:-4] for frame in data.frames(split)} for split in data.splits}
    assert videos == {"train": set(files[:2]), "val": set(files[2:])}


def test_unused_and_unreadable_files_are_named(tmp_path, capsys):
    card = tmp_path / "card"
    for index, name in enumerate(("a.3gp", "b.h264", "deep/c.MP4")):
        create_video(card / name, 15, first_index=index)
    for name in ("d.HEIC", "e.lrv", "f.mp4"):
        (card / name).write_text("no video")
    assert main(["frames", str(card), "-o", str(card / "out")]) == 1
    printed = "".join(capsys.readouterr())
    assert all(name in printed for name in ("d.HEIC", "e.lrv", "f.mp4")) and "truncated" not in printed
    assert [name[:-4] for name in list_image_names(card / "out")] == [
        f"{stem}_0000{second}000" for stem in "abc" for second in "01"
    ]


def test_recordings_are_grouped_by_clock_and_numbered_across_cards(tmp_path):
    stream_directory, output_directory = tmp_path / "card/PRIVATE/AVCHD/BDMV/STREAM", tmp_path / "out"
    for index, start in enumerate((10, 30, 10)):
        create_video(stream_directory / f"0000{index}.MTS", ticks=range(start, start + 20), first_index=index)
    actual = [
        metadata.recording for metadata in extract_frames(tmp_path / "card", output_directory).frames.values()
    ]
    assert actual == ["card/00000"] * 4 + ["card/00002"] * 2
    second_video = create_video(stream_directory / "00000.MTS", 5, first_index=9)
    for _ in range(2):
        assert [
            metadata.recording
            for metadata in extract_frames(second_video, output_directory, overwrite=True).frames.values()
        ] == ["card/00000 (2)"]


def test_overwrite_preserves_files_that_the_user_wrote_or_edited(tmp_path):
    video, output_directory = create_video(tmp_path / "a.mp4"), tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "camera.json").write_text("{}")
    with pytest.raises(UsageError, match=r"camera\.json, which it did not write"):
        extract_frames(video, output_directory, camera=GOPRO, overwrite=True)
    extract_frames(video, output_directory, rate=2)
    extract_frames(video, output_directory, overwrite=True)
    assert (
        len(list_image_names(output_directory)) == 3
        and (output_directory / "camera.json").read_text() == "{}"
    )
    with (output_directory / "images/a_00000000.jpg").open("ab") as edited_file:
        edited_file.write(b"!")
    with pytest.raises(UsageError, match="has been changed"):
        extract_frames(video, output_directory, overwrite=True)


def test_held_out_split_is_deterministic_and_keeps_recordings_together():
    rng = np.random.default_rng(0)
    for _ in range(200):
        recordings = [None if value == 0 else str(value) for value in rng.integers(0, 6, rng.integers(2, 60))]
        train_indices, val_indices = split_held_out(range(len(recordings)), recordings)
        assert (
            train_indices
            and val_indices
            and sorted(train_indices + val_indices) == list(range(len(recordings)))
        )
        if len(set(recordings)) > 1:
            assert not {recordings[index] for index in train_indices} & {
                recordings[index] for index in val_indices
            } - {None}
    assert split_held_out(range(20))[1] == split_held_out(range(20), ["a"] * 20)[1] == [17, 18, 19]
    assert split_held_out(range(100), ["a"] * 60 + ["b"] * 14 + ["c"] * 26)[1] == list(range(60, 74))
