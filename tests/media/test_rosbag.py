import shutil
import sqlite3
import struct
import subprocess
from contextlib import closing, suppress

import cv2
import numpy as np
import pytest

from agriseg_cli.main import main
from agriseg_tf.capture import extract_frames
from agriseg_tf.data import read_image
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.media.rosbag.reader import BagSource
from tests.helpers.fuzzing import get_fuzz_iterations, mutate_bytes
from tests.helpers.rosbag_factory import (
    BAG_FORMATS,
    START_TIME_NS,
    create_compressed_message,
    create_image_message,
    create_video_messages,
    write_bag,
)
from tests.helpers.video_factory import create_indexed_image, read_frame_index

GREEN = np.full((8, 12, 3), (60, 160, 40), np.uint8)
GRAY = np.full((8, 12, 3), 77, np.uint8)
SYSTEM_PYTHON = "/usr/bin/python3"
ROS1_WRITER_SCRIPT = """
import sys
import genpy, rosbag
from sensor_msgs.msg import Image
from std_msgs.msg import String

with rosbag.Bag(sys.argv[1], "w", sys.argv[2], chunk_threshold=1000) as bag:
    for index in range(12):
        image = Image(height=8, width=12, encoding="bgr8", step=36, data=bytes([40, 160, index]) * 96)
        image.header.stamp = genpy.Time(1700000000 + index - 1000 * (index > 7))
        bag.write("/log", String("text"), image.header.stamp)
        bag.write("/camera/image_raw", image, image.header.stamp)
"""


def create_noise_messages(count, size=(8, 12)):
    """Return incompressible images, each with its index in its first sample."""
    images = np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)
    images[:, 0, 0, 0] = range(count)
    return [create_image_message(image, "rgb8") for image in images]


def read_noise_indices(source, rate=None):
    return [int(image[0, 0, 0]) for _, image in source.read_frames(rate)]


def read_video_indices(source, rate=None):
    return [read_frame_index(image) for _, image in source.read_frames(rate)]


def create_bayer_mosaic(pattern):
    return np.tile(np.reshape([GREEN[0, 0, "rgb".index(band)] for band in pattern], (2, 2)), (4, 6))


def assert_messages_decode_to(path, messages, expected, **options):
    path = write_bag(path, {f"/camera{index}": [message] for index, message in enumerate(messages)})
    for index, message in enumerate(messages):
        [frame] = BagSource(path, f"camera{index}", **options).read_frames()
        encoding = message.get("encoding") or message["format"]
        np.testing.assert_allclose(frame.image, expected, atol=4, err_msg=encoding)


def test_raw_encodings_decode_to_the_same_image(tmp_path):
    y, u, v = cv2.cvtColor(GREEN, cv2.COLOR_RGB2YUV_I420).ravel()[[0, 96, 120]]
    bgr, alpha = GREEN[..., ::-1], GRAY[..., :1]
    pixels_by_encoding = {
        "bgr8": bgr,
        "8UC3": bgr,
        "rgba8": np.dstack([GREEN, alpha]),
        "bgra8": np.dstack([bgr, alpha]),
        "bgr16": (bgr.astype("u2") << 8).astype(">u2"),
        **{f"bayer_{pattern}8": create_bayer_mosaic(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")},
        "bayer_grbg16": create_bayer_mosaic("grbg").astype("u2") << 8,
        "yuv422": np.tile([[u, y], [v, y]], (8, 6, 1)),
        "yuv422_yuy2": np.tile([[y, u], [y, v]], (8, 6, 1)),
    }
    messages = [create_image_message(pixels, encoding) for encoding, pixels in pixels_by_encoding.items()]
    nv21 = np.vstack([np.full((8, 12), y), np.tile([v, u], (4, 6))])
    messages += [
        create_image_message(GREEN, "rgb8", padding=5),
        create_image_message(nv21, "nv21") | {"height": 8},
    ]
    messages.append(create_image_message(bgr, "MJPEG") | {"data": cv2.imencode(".jpg", bgr)[1].ravel()})
    assert_messages_decode_to(tmp_path / "color", messages, GREEN)
    mono = GRAY[..., 0]
    messages = [create_image_message(mono, "mono8"), create_image_message(mono.astype("u2") * 257, "mono16")]
    assert_messages_decode_to(tmp_path / "gray", messages, GRAY)


def test_compressed_image_transport_formats_decode_to_the_same_image(tmp_path):
    bgr, alpha = GREEN[..., ::-1], np.full((8, 12, 1), 255, np.uint8)
    pixels_by_format = {
        "jpeg": bgr,
        "rgb8; jpeg compressed bgr8": bgr,
        "rgba8; png compressed bgra8": np.dstack([bgr, alpha]),
        "rgb16; png compressed bgr16": bgr.astype("u2") * 257,
        "rgb8; png compressed rgb8": GREEN,
        "rgb8; tiff compressed ": GREEN,
        "rgba8; tiff compressed": np.dstack([GREEN, alpha]),
        "rgb16; tiff compressed ": GREEN.astype("u2") * 257,
        "bgr8; tiff compressed ": bgr,
        "bayer_rggb8; png compressed ": create_bayer_mosaic("rggb"),
        "bayer_gbrg8; jpeg compressed bayer_gbrg8": create_bayer_mosaic("gbrg"),
        "bayer_bggr16; tiff compressed ": create_bayer_mosaic("bggr").astype("u2") * 257,
    }
    messages = [create_compressed_message(pixels, name) for name, pixels in pixels_by_format.items()]
    assert_messages_decode_to(tmp_path / "color", messages, GREEN)
    # The publisher has already demosaiced these. Demosaicing the stripes again would color them.
    stripes = np.tile(np.uint8([[90], [150]]), (4, 12))
    formats = "bayer_rggb8; jpeg compressed mono8", "bayer_grbg16; jpeg compressed mono8"
    messages = [create_compressed_message(stripes, name) for name in formats]
    assert_messages_decode_to(tmp_path / "gray", messages, np.dstack([stripes] * 3))


def test_bit_depth_scales_12_bit_images(tmp_path, capsys):
    mosaic, bgr = create_bayer_mosaic("rggb").astype("u2") << 4 | 5, GREEN[..., ::-1].astype("u2") << 4 | 5
    messages = [
        create_image_message(mosaic, "bayer_rggb16"),
        create_compressed_message(mosaic, "bayer_rggb16; png compressed "),
        create_compressed_message(bgr, "rgb16; png compressed bgr16"),
    ]
    assert_messages_decode_to(tmp_path / "all", messages, GREEN, bit_depth=12)
    command = [
        "frames",
        str(write_bag(tmp_path / "raw", {"/camera": messages[:1]})),
        "-o",
        str(tmp_path / "out"),
    ]
    for options, exit_status, message in [
        ([], 1, "Pass --bit-depth"),
        (["--bit-depth", "10"], 1, "do not fit"),
        (["--bit-depth", "17"], 2, "from 8 to 16"),
    ]:
        assert main(command + options) == exit_status and message in capsys.readouterr().err
    assert main([*command, "--bit-depth", "12"]) == 0
    np.testing.assert_allclose(read_image(next(tmp_path.glob("out/images/*"))), GREEN, atol=3)


@pytest.mark.slow
@pytest.mark.parametrize("bag_format", BAG_FORMATS)
def test_each_storage_format_is_read_intact_and_truncated(tmp_path, bag_format):
    path = write_bag(tmp_path / "drive", {"/camera": create_noise_messages(30, (120, 160))}, bag_format)
    source = BagSource(path)
    assert read_noise_indices(source) == list(range(30)) and read_noise_indices(source, 1) == [0, 10, 20]
    assert source.corruption_warning is None
    frame = list(source.read_frames())[1]
    assert (frame.time, frame.stamp.capture_time_ns, frame.stamp.frame_id) == (
        0.1,
        START_TIME_NS + 10**8,
        "optical",
    )

    [file] = [bag_file.path for bag_file in source.files]
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 4 // 5])
    (file.parent / "metadata.yaml").unlink(missing_ok=True)
    indices = read_noise_indices(source := BagSource(path))
    assert indices == list(range(len(indices))) and 13 <= len(indices) < 25
    assert "truncated" in source.corruption_warning


@pytest.mark.parametrize("bag_format", ["ros1", "mcap", "sqlite"])
@pytest.mark.parametrize("jump", [10**8, 3600, -1.25, -3600, -(10**8)])
def test_clock_jump_lasts_one_frame_and_preserves_the_order(tmp_path, bag_format, jump):
    seconds = [index / 10 + jump * (index > 2) for index in range(40)]
    messages = create_noise_messages(40)
    source = BagSource(write_bag(tmp_path / "a", {"/camera": messages}, bag_format, seconds=seconds))
    assert read_noise_indices(source) == list(range(40)) and source.corruption_warning is None
    assert [time for time, _ in source.read_frames()] == pytest.approx(np.arange(40) / 10)
    assert read_noise_indices(source, 1) == [0, 10, 20, 30]
    assert source.duration == pytest.approx(3.9, abs=0.4) and source.fps == pytest.approx(10, abs=1)


def test_pauses_keep_their_duration_and_each_short_burst_is_sampled(tmp_path):
    topics = {"/camera": create_noise_messages(12)}
    for name, seconds in {"lapse": 300 * np.arange(12), "pause": [*range(6), *range(50, 56)]}.items():
        source = BagSource(write_bag(tmp_path / name, topics, seconds=seconds))
        assert [time for time, _ in source.read_frames(1)] == list(seconds)
    seconds = [600 * burst + index / 10 for burst in range(4) for index in range(3)]
    assert read_noise_indices(BagSource(write_bag(tmp_path / "bursts", topics, seconds=seconds)), 1) == [
        0,
        3,
        6,
        10,
    ]


@pytest.mark.parametrize(
    ("publisher", "encoder", "b_frame_count"),
    [("isaac", "libx264", 0), ("ffmpeg", "libx264", 2), ("ffmpeg", "libx265", 0), ("foxglove", "libx264", 0)],
)
def test_video_topic_is_decoded_in_presentation_order(tmp_path, publisher, encoder, b_frame_count):
    images = [create_indexed_image(index) for index in range(15)]
    messages = create_video_messages(images, publisher, encoder, b_frame_count)
    source = BagSource(write_bag(tmp_path / "a", {"/camera": messages}))
    assert read_video_indices(source) == list(range(15)) and read_video_indices(source, 2.5) == [0, 4, 8, 12]
    assert [time for time, _ in source.read_frames()] == pytest.approx(np.arange(15) / 10)
    assert source.corruption_warning is None and not source.unused_streams


def test_high_definition_video_topic_keeps_its_colors(tmp_path):
    messages = create_video_messages([np.full((720, 1280, 3), (200, 60, 20), np.uint8)])
    [frame] = BagSource(write_bag(tmp_path / "a", {"/camera": messages})).read_frames()
    np.testing.assert_allclose(frame.image[9, 9], (200, 60, 20), atol=3)


def test_undecodable_video_packets_are_reported(tmp_path):
    messages = create_video_messages([create_indexed_image(index) for index in range(15)])
    source = BagSource(write_bag(tmp_path / "late", {"/camera": messages[2:]}))
    assert read_video_indices(source) == list(range(5, 15)) and source.corruption_warning is None
    assert "3 messages before the first key frame" in source.unused_streams[0]
    with pytest.raises(DataError, match="no key frame"):
        BagSource(write_bag(tmp_path / "keyless", {"/camera": messages[1:4]}))
    for name, data in {"garbage": np.full(50, 7, np.uint8), "short": messages[7]["data"][:20]}.items():
        corrupt_messages = [*messages[:7], messages[7] | {"data": data}, *messages[8:]]
        source = BagSource(write_bag(tmp_path / name, {"/camera": corrupt_messages}))
        assert (
            read_video_indices(source) == [*range(7), *range(10, 15)]
            and "corrupt" in source.corruption_warning
        )


def test_parameter_sets_in_a_separate_message_are_used(tmp_path):
    first, *others = create_video_messages([create_indexed_image(index) for index in range(3)])
    parts = np.split(first["data"], [first["data"].tobytes().index(b"\0\0\1\x65")])
    source = BagSource(
        write_bag(tmp_path / "a", {"/camera": [first | {"data": part} for part in parts] + others})
    )
    assert read_video_indices(source) == [0, 1, 2] and source.corruption_warning is None


def test_realsense_trailer_and_depth_topic_are_recognized(tmp_path):
    topics = {
        "/device_0/sensor_0/Depth_0/image/data": [
            create_image_message(np.full((8, 12), 1500, "u2"), "mono16")
        ],
        "/device_0/sensor_1/Color_0/image/data": create_noise_messages(4),
    }
    source = BagSource(write_bag(tmp_path / "a", topics, "ros1 LZ4", trailer=struct.pack("<f", 0.001)))
    assert read_noise_indices(source) == [0, 1, 2, 3] and source.corruption_warning is None


def test_bag_written_by_librealsense(real_data):
    frames = BagSource(real_data / "media/realsense.bag").read_frames(1)
    assert [image[0, 0].tolist() for _, image in frames] == [[200, 60 + 30 * index, 20] for index in range(4)]


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "bz2", "lz4"])
def test_bag_written_by_ros1_rosbag(tmp_path, compression):
    if subprocess.run([SYSTEM_PYTHON, "-Ic", "import rosbag, sensor_msgs"], capture_output=True).returncode:
        pytest.skip("install python3-rosbag and python3-sensor-msgs")
    subprocess.run([SYSTEM_PYTHON, "-Ic", ROS1_WRITER_SCRIPT, tmp_path / "a.bag", compression], check=True)
    source = BagSource(tmp_path / "a.bag")
    actual = [(time, image[0, 0].tolist()) for time, image in source.read_frames()]
    assert actual == [(index, [index, 160, 40]) for index in range(12)] and source.corruption_warning is None


def test_recorded_ros1_bag_is_read_with_and_without_its_index(real_data, tmp_path):
    path = real_data / "media/ros1_camera.bag"
    [image_path] = extract_frames(path, tmp_path / "out").frames
    (tmp_path / "a.bag.active").write_bytes(path.read_bytes()[:-300])
    [recovered] = BagSource(tmp_path / "a.bag.active").read_frames()
    assert np.abs(read_image(image_path).astype(int) - recovered.image).mean() < 2 < recovered.image.std()


def test_messages_in_the_write_ahead_log_are_read(tmp_path):
    path = write_bag(tmp_path / "drive", {"/camera": create_noise_messages(2)}, "sqlite")
    with closing(sqlite3.connect(next(path.glob("*.db3")))) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(
            "INSERT INTO messages SELECT id + 2, topic_id, timestamp + ?, data FROM messages", [10**9]
        )
        database.commit()
        snapshot = shutil.copytree(path, tmp_path / "snapshot")
    assert [time for time, _ in BagSource(snapshot).read_frames()] == pytest.approx([0, 0.1, 1, 1.1])


def test_corrupt_record_of_another_topic_loses_no_frame(tmp_path):
    topics = {"/other": create_noise_messages(7), "/camera": create_noise_messages(3)}
    path = write_bag(tmp_path / "a", topics, "ros1")
    # Corrupt only the seventh record.
    path.write_bytes(path.read_bytes().replace(b"op=\2", b"xx=\2", 7).replace(b"xx=\2", b"op=\2", 6))
    source = BagSource(path, "/camera")
    assert read_noise_indices(source) == [0, 1, 2] and "corrupt" in source.corruption_warning


def test_several_cameras_require_a_topic_but_depth_does_not(tmp_path, capsys):
    depth_messages = [create_image_message(np.ones((8, 12), "u2"), "16UC1")]
    rgbd_bag = write_bag(tmp_path / "rgbd", {"/color": create_noise_messages(11), "/depth": depth_messages})
    result = extract_frames(rgbd_bag, tmp_path / "a")
    assert len(result.frames) == 2 and len(result.notes) == 1 and "/depth" in result.notes[0]

    topics = {"/left/image": create_noise_messages(2), "/right/image": create_noise_messages(3)}
    stereo_bag = write_bag(tmp_path / "card/stereo", topics)
    command = ["frames", str(stereo_bag.parent), "-o", str(tmp_path / "b")]
    assert main(command) == main([*command, "--topic", "/rear"]) == 2
    assert (
        "--topic with one of:\n  /left/image (2 frames)\n  /right/image (3 frames)" in capsys.readouterr().err
    )
    for topic in topics:
        [metadata] = extract_frames(stereo_bag, tmp_path / "b", topic=topic).frames.values()
        assert metadata.recording == "card/stereo"
    assert len(list((tmp_path / "b/images").iterdir())) == 2


def test_parts_of_a_split_bag_are_one_recording(tmp_path):
    (tmp_path / "run").mkdir()
    for index in range(2):
        topics, start = {"/camera": create_noise_messages(12)}, START_TIME_NS + index * 12 * 10**8
        write_bag(tmp_path / f"ros1/run_{index}", topics, "ros1", start)
        part = write_bag(tmp_path / f"parts/{index}", topics, "mcap", start)
        next(part.glob("*.mcap")).rename(tmp_path / f"run/run_{index}.mcap")
    for name, frame_count in (("ros1", 4), ("run", 3)):
        frames = extract_frames(tmp_path / name, tmp_path / f"{name}_frames").frames
        assert len(frames) == frame_count and len({metadata.recording for metadata in frames.values()}) == 1


@pytest.mark.parametrize(
    ("topic", "is_rectified"),
    [
        ("/camera/image_rect_color", True),
        ("/zed/zed_node/rgb/color/rect/image", True),
        ("/zed/zed_node/left/gray/rect/image/compressed", True),
        ("/stereo/rectified_left/image", True),
        ("/zed/zed_node/rgb/color/raw/image", False),
        ("/direct/image_unrectified", False),
    ],
)
def test_rectified_topic_is_not_undistorted_again_by_default(tmp_path, topic, is_rectified):
    path = write_bag(tmp_path / "a", {topic: create_noise_messages(1, (9, 16))})
    command = ["frames", str(path), "-o", str(tmp_path / "out"), "--camera", "gopro-hero3", "--overwrite"]
    assert (main(command), main([*command, "--corrected"])) == (2 if is_rectified else 0, 0)


@pytest.mark.parametrize("bag_format", ["ros1", "mcap", "sqlite"])
@pytest.mark.parametrize("is_video", [False, True])
def test_fuzzed_bag_is_read_or_rejected(tmp_path, bag_format, is_video):
    images = [create_indexed_image(index, (32, 32)) for index in range(3)]
    messages = create_video_messages(images) if is_video else create_noise_messages(3, (2, 2))
    source = BagSource(path := write_bag(tmp_path / "a", {"/camera": messages}, bag_format))
    assert len(list(source.read_frames())) == 3 and source.corruption_warning is None
    file = source.files[0].path
    content = file.read_bytes()
    for rng in get_fuzz_iterations(30):
        file.write_bytes(mutate_bytes(content, rng))
        with suppress(DataError, UsageError):
            assert all(image.shape[2] == 3 for _, image in BagSource(path).read_frames())


@pytest.mark.parametrize("assignment", ["timestamp = 'x'", "timestamp = 0.5", "data = 7"])
def test_sqlite_value_of_the_wrong_type_loses_one_frame(tmp_path, assignment):
    path = write_bag(tmp_path / "a", {"/camera": create_noise_messages(3, (2, 2))}, "sqlite")
    with closing(sqlite3.connect(next(path.glob("*.db3")))) as database, database:
        database.execute(f"UPDATE messages SET {assignment} WHERE id = 2")
    source = BagSource(path)
    assert read_noise_indices(source) == [0, 2] and "corrupt" in source.corruption_warning
