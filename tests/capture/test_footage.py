import shutil
from dataclasses import replace

import numpy as np
import pytest

from agriseg_tf.camera import Camera
from agriseg_tf.capture import Footage, extract_frames
from agriseg_tf.classes import ClassSet
from agriseg_tf.data import load, write_image, write_mask
from agriseg_tf.errors import DataError
from agriseg_tf.media.video.writer import open_video_writer
from tests.helpers.rosbag_factory import create_image_message, write_bag
from tests.helpers.video_factory import create_video

CLASSES = ClassSet.from_names(["soil", "crop"])
CACHE_CORRUPTIONS = {
    "all files deleted": lambda entry: [path.unlink() for path in entry.iterdir()],
    "one frame deleted": lambda entry: next(entry.glob("*.jpg")).unlink(),
    "empty frame": lambda entry: next(entry.glob("*.jpg")).write_bytes(b""),
    "replaced frame": lambda entry: write_image(next(entry.glob("*.jpg")), create_scene(99)),
    "extra frame": lambda entry: write_image(entry / "extra.jpg", create_scene(99)),
    "no index": lambda entry: (entry / ".index.json").unlink(),
    "truncated index": lambda entry: (entry / ".index.json").write_text('{"version": 1, "dig'),
    "entry is a file": lambda entry: (shutil.rmtree(entry), entry.touch()),
}


def create_scene(seed):
    return np.random.default_rng(seed).integers(0, 256, (9, 16, 3), np.uint8).repeat(4, 0).repeat(4, 1)


def write_scene_video(path, seeds):
    with open_video_writer(path, 1) as write_frame:
        for seed in seeds:
            write_frame(create_scene(seed))
    return path


def label_and_load(directory, stride=1):
    CLASSES.write(directory / "classes.csv")
    for image in sorted((directory / "images").iterdir())[::stride]:
        write_mask(
            directory / "masks" / f"{image.stem}.png", np.eye(36, 64, dtype=np.uint8), CLASSES, durable=False
        )
    return load(directory, classes=CLASSES)


def test_images_and_videos_are_undistorted_and_deduplicated(tmp_path):
    write_scene_video(tmp_path / "north/a.mp4", [1, 2, 2, 2, 3, 1])
    for name, seed in (("images/a.png", 7), ("images/b.png", 7), ("masks/a.png", 8)):
        write_image(tmp_path / name, create_scene(seed))
    camera = Camera.load("gopro-hero3")
    footage = Footage(tmp_path, camera=camera)
    all_metadata, images = zip(*footage, strict=True)
    expected = [(None, None), *(("north/a.mp4", time) for time in (0, 1, 4))]
    assert [(metadata.video, metadata.time) for metadata in all_metadata] == expected
    assert {metadata.camera for metadata in all_metadata} == {camera} and "masks" in footage.notes[0]
    np.testing.assert_array_equal(images[0], camera.undistort_image(create_scene(7)))


def test_constructor_names_every_unreadable_input(tmp_path):
    write_scene_video(tmp_path / "a.mp4", [1])
    for name in ("b.mp4", "c.jpg", "d.heic", "e.bag"):
        (tmp_path / name).write_text("corrupt")
    with pytest.raises(DataError, match=r"(?s)b\.mp4.*c\.jpg.*d\.heic.*e\.bag"):
        Footage(tmp_path)


def test_all_chapters_of_a_validation_recording_are_excluded_after_a_move(tmp_path):
    train_video = write_scene_video(tmp_path / "card/GH010001.MP4", range(6))
    val_video = write_scene_video(tmp_path / "card/GH010002.MP4", [10])
    extract_frames([train_video, val_video], tmp_path / "data")
    write_scene_video(tmp_path / "card/GH020002.MP4", [11])
    footage = Footage(
        shutil.move(tmp_path / "card", tmp_path / "moved"), without=label_and_load(tmp_path / "data")
    )
    assert {metadata.video for metadata, _ in footage} == {"moved/GH010001.MP4"}
    assert "GH020002" in footage.notes[0]


def test_validation_interval_of_the_only_recording_is_excluded(tmp_path):
    extract_frames(video := write_scene_video(tmp_path / "a.mp4", range(20)), tmp_path / "data")
    dataset = label_and_load(tmp_path / "data", stride=5)
    assert [frame.metadata.time for frame in dataset.frames("val")] == [15]
    assert [metadata.time for metadata, _ in Footage(video, without=dataset)] == [*range(12), 19]
    assert [frame.metadata.time for frame in dataset.unlabelled_frames] == [1, 2, 3, 4, 6, 7, 8, 9, 11, 19]


def test_frames_after_a_pause_do_not_leak_a_validation_interval_that_counted_it(tmp_path):
    messages = [create_image_message(create_scene(seed), "rgb8") for seed in range(20)]
    seconds = [1 + index + 100 * (index >= 10) for index in range(20)]
    write_bag(tmp_path / "drive", {"/camera": messages}, start=0, seconds=seconds)
    extract_frames(tmp_path / "drive", tmp_path / "data")
    dataset = label_and_load(tmp_path / "data", stride=5)
    [frame] = dataset.frames("val")
    stored_frame = replace(frame, metadata=replace(frame.metadata, time=115))
    dataset = replace(dataset, splits={**dataset.splits, "val": [stored_frame]})
    times = [metadata.time for metadata, _ in Footage(tmp_path / "drive", without=dataset)]
    assert times == list(range(10))


def test_cached_frames_are_evenly_spaced_and_reused(tmp_path):
    footage = Footage(write_scene_video(tmp_path / "a.mp4", range(25)))
    assert [frame.metadata.time for frame in footage.cache_frames(4, tmp_path / "cache")] == [0, 8, 16, 24]
    (tmp_path / "a.mp4").unlink()
    assert len(footage.cache_frames(4, tmp_path / "cache")) == len(list(tmp_path.glob("cache/*/*.jpg"))) == 4


@pytest.mark.parametrize("corruption", CACHE_CORRUPTIONS)
def test_corrupt_cache_entry_is_rebuilt(tmp_path, corruption):
    video, cache = write_scene_video(tmp_path / "a.mp4", range(3)), tmp_path / "cache"
    expected = [frame.image_key for frame in Footage(video).cache_frames(3, cache)]
    [entry] = cache.iterdir()
    CACHE_CORRUPTIONS[corruption](entry)
    assert [frame.image_key for frame in Footage(video).cache_frames(3, cache)] == expected
    assert len(expected) == 3 and list(cache.iterdir()) == [entry]


def test_cache_hit_repeats_the_warnings(tmp_path):
    video = create_video(tmp_path / "a.mp4", 60, faststart=True)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    first, second = Footage(video), Footage(video)
    first.cache_frames(3, tmp_path / "cache")
    video.unlink()
    second.cache_frames(3, tmp_path / "cache")
    assert second.notes == first.notes and "a.mp4 is truncated" in second.notes[0]


def test_clock_jumps_do_not_reduce_the_sampling_rate(tmp_path):
    messages = [create_image_message(create_scene(seed), "rgb8") for seed in range(20)]
    seconds = [1 + index + 1_700_000_000 * (index > 2) for index in range(20)]
    write_bag(tmp_path / "in/drive", {"/camera": messages}, start=0, seconds=seconds)
    write_scene_video(tmp_path / "in/other.mp4", range(20, 25))
    create_video(tmp_path / "in/jump.mkv", ticks=[*range(15), *range(10**8, 10**8 + 15)], options={"bf": "0"})
    assert len(Footage(tmp_path / "in").cache_frames(100, tmp_path / "cache")) == 20 + 5 + 3
