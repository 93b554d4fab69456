import math
import resource
from contextlib import ExitStack, suppress
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorTrc

from agriseg_tf.errors import DataError
from agriseg_tf.media.video.packet_filter import filter_packets
from agriseg_tf.media.video.reader import VideoFileSource
from agriseg_tf.media.video.writer import open_video_writer
from tests.helpers.fuzzing import get_fuzz_iterations, mutate_bytes
from tests.helpers.video_factory import create_video, read_frame_index

GREEN = 60, 160, 40
ENCODINGS = {
    "b-frames.mp4": {"options": {"x264-params": "keyint=7:bframes=3:b-adapt=0"}},
    "no-b-frames.mov": {"options": {"x264-params": "keyint=6:bframes=0"}},
    "open-gop.mp4": {"options": {"x264-params": "keyint=9:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}},
    "refresh.mp4": {"options": {"x264-params": "keyint=9:intra-refresh=1"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=7:open-gop=0:log-level=none"}},
    "hevc-open.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=7:log-level=none"}},
    "matroska.mkv": {},
    "stream.ts": {},
    "h264.avi": {},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"b": "1M"}},
}


def read_first_image(path):
    return next(VideoFileSource(path).read_frames()).image


def read_indices(source, rate=None):
    return [read_frame_index(image) for _, image in source.read_frames(rate)]


def read_times_and_indices(source, rate=None):
    return [(time, read_frame_index(image)) for time, image in source.read_frames(rate)]


def decode_uniform_frame(path, plane_values, size=(72, 128), pixel_format="yuv444p", **tags):
    """Encode one frame with constant Y, U and V planes, and return the RGB value that it is read as."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0", "preset": "ultrafast"})
        codec = stream.codec_context
        (codec.height, codec.width), codec.pix_fmt = size, pixel_format
        frame = av.VideoFrame(*size[::-1], pixel_format)
        for plane, value in zip(frame.planes, plane_values, strict=True):
            np.frombuffer(plane, "<u2" if "10" in pixel_format else "u1")[:] = round(value)
        for name, value in tags.items():
            setattr(codec, name, value)
            setattr(frame, name, value)
        container.mux(stream.encode(frame) + stream.encode())
    return read_first_image(path)[5, 5]


def convert_to_yuv(rgb, red_weight, blue_weight, scale=1):
    luma = np.dot(rgb, (red_weight, 1 - red_weight - blue_weight, blue_weight))
    chroma = (rgb[2] - luma) / (2 - 2 * blue_weight), (rgb[0] - luma) / (2 - 2 * red_weight)
    return scale * np.array([16 + 219 * luma, *(128 + 224 * component for component in chroma)])


@pytest.mark.parametrize("name", ENCODINGS)
def test_sampled_frames_equal_those_of_a_full_decode(tmp_path, name):
    source = VideoFileSource(create_video(tmp_path / name, 60, fps=Fraction(30000, 1001), **ENCODINGS[name]))
    all_frames = list(source.read_frames())
    assert [read_frame_index(image) for _, image in all_frames] == list(range(60))
    assert [time for time, _ in all_frames] == pytest.approx(np.arange(60) * 1.001 / 30, abs=0.001)
    for rate in (1, 1.3, 7, 100):
        expected = {}
        for time, image in all_frames:
            expected.setdefault(math.floor(time * rate + 1e-9), image)
        np.testing.assert_array_equal(
            [image for _, image in source.read_frames(rate)], list(expected.values())
        )
        assert source.corruption_warning is None


def test_packet_filter_drops_most_packets(tmp_path):
    with av.open(create_video(tmp_path / "a.mp4", 90, fps=30)) as container:
        stream = container.streams.video[0]
        packets = [packet for packet in container.demux(stream) if packet.size]
        filtered = list(filter_packets(packets, stream, lambda pts: int(pts * stream.time_base)))
    assert 3 <= len(filtered) <= 24


def test_variable_frame_rate_is_sampled_by_timestamp(tmp_path):
    source = VideoFileSource(
        create_video(tmp_path / "a.mp4", times=[0, 0.1, 0.2, 0.3, 1.2, 1.3, 4.5, 4.6, 5.0])
    )
    assert read_times_and_indices(source, 1) == [(0, 0), (1.2, 4), (4.5, 6), (5, 8)]
    assert source.corruption_warning is None


@pytest.mark.parametrize("b_frame_count", [0, 2])
@pytest.mark.parametrize(
    ("name", "jump"), [("a.mkv", 10**8), ("a.mp4", 7200), ("a.ts", 7200), ("a.flv", 600)]
)
def test_forward_clock_jump_between_key_frames_lasts_one_frame(tmp_path, name, jump, b_frame_count):
    ticks = [*range(13), *range(10 * jump, 10 * jump + 27)]
    options = {"x264-params": f"keyint=20:scenecut=0:b-adapt=0:bframes={b_frame_count}"}
    source = VideoFileSource(create_video(tmp_path / name, ticks=ticks, options=options))
    times, indices = zip(*read_times_and_indices(source), strict=True)
    assert indices == tuple(range(40)) and source.corruption_warning is None
    assert (np.diff(times) > 0).all()
    assert times == pytest.approx(np.arange(40) / 10, abs=0.1 * b_frame_count + 1e-6)
    assert len(read_indices(source, 1)) == 4
    assert source.measure_duration() in (None, pytest.approx(4, abs=0.3))


def test_pauses_and_time_lapse_intervals_are_not_clock_jumps(tmp_path):
    for name, times in (("pause.mkv", [0, 0.1, 0.2, 45, 45.1]), ("lapse.mp4", [0, 120, 240, 360])):
        source = VideoFileSource(create_video(tmp_path / name, times=times, options={"bf": "0"}))
        assert [time for time, _ in source.read_frames()] == pytest.approx(times)


@pytest.mark.parametrize(
    ("name", "second_start"), [("a.ts", 0), ("a.ts", 5000), ("a.mkv", 0), ("a.mkv", 5000), ("a.h264", 0)]
)
def test_concatenated_files_have_one_continuous_timeline(tmp_path, name, second_start):
    path = tmp_path / name
    first_part = create_video(path, 20).read_bytes()
    second_part = create_video(
        path, first_index=20, ticks=range(second_start, second_start + 20)
    ).read_bytes()
    path.write_bytes(first_part + second_part)
    source = VideoFileSource(path)
    assert read_times_and_indices(source, 1) == [(second, 10 * second) for second in range(4)]
    assert read_indices(source) == list(range(40)) and source.corruption_warning is None


def test_concatenated_mp4_files_cause_a_warning(tmp_path):
    path = create_video(tmp_path / "a.mp4", 5)
    path.write_bytes(2 * path.read_bytes())
    source = VideoFileSource(path)
    assert len(read_indices(source)) == 5 and "concatenation" in source.corruption_warning


@pytest.mark.parametrize("b_frame_count", [0, 2])
def test_dropped_frames_in_avi_leave_a_gap(tmp_path, b_frame_count):
    ticks, options = [*range(10), *range(30, 45)], {"bf": str(b_frame_count), "b": "1M"}
    source = VideoFileSource(create_video(tmp_path / "a.avi", ticks=ticks, codec="mpeg4", options=options))
    times, indices = zip(*read_times_and_indices(source), strict=True)
    assert indices == tuple(range(25)) and source.corruption_warning is None
    # With B-frames, the muxer itself places the gap late.
    actual = [times[index] for index in (0, 8, 12, 24)]
    assert actual == pytest.approx([0, 0.8, 3.2, 4.4], abs=0.101 * b_frame_count + 1e-6)


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_rotation_matches_opencv(tmp_path, rotation):
    path = create_video(tmp_path / "a.mp4", 2, rotation=rotation)
    actual, expected = read_first_image(path), cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    assert actual.shape == ((72, 128, 3) if rotation == 180 else (128, 72, 3))
    assert np.abs(actual.astype(int) - expected).mean() < 3


def test_mirroring_is_distinguished_from_rotation(tmp_path):
    original = read_first_image(create_video(tmp_path / "a.mp4", 2))
    mirrored = read_first_image(create_video(tmp_path / "b.mp4", 2, rotation=0, mirror=True))
    np.testing.assert_array_equal(mirrored, original[:, ::-1])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_video_yields_its_frames_with_a_warning(tmp_path, name):
    path = create_video(tmp_path / name, 100, faststart=name == "a.mp4")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    source = VideoFileSource(path)
    indices = read_indices(source, 1)
    assert 4 <= len(indices) <= 7 and indices == list(range(0, 10 * len(indices), 10))
    assert "truncated" in source.corruption_warning


def test_frames_that_reference_a_corrupt_packet_are_dropped(tmp_path):
    path = create_video(tmp_path / "a.mp4", 60, options={"x264-params": "keyint=20:scenecut=0:bframes=0"})
    expected = dict(VideoFileSource(path).read_frames())
    content = bytearray(path.read_bytes())
    with av.open(path) as container:
        packet = list(container.demux())[25]
        content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)
    source = VideoFileSource(path)
    frames = dict(source.read_frames())
    assert "corrupt" in source.corruption_warning and 35 <= len(frames) <= 45
    assert all((image == expected[time]).all() for time, image in frames.items())


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264", "a.flv"])
def test_fuzzed_video_is_read_or_rejected(tmp_path, name):
    path = create_video(tmp_path / name, 4, size=(32, 32))
    assert read_indices(VideoFileSource(path), 5) == [0, 2]
    content = path.read_bytes()
    for rng in get_fuzz_iterations(15):
        path.write_bytes(mutate_bytes(content, rng))
        with suppress(DataError):
            assert all(image.shape[2] == 3 for _, image in VideoFileSource(path).read_frames(5))


def test_unreadable_file_is_named_in_the_error(tmp_path):
    content = create_video(tmp_path / "intact.mp4").read_bytes()
    (tmp_path / "no-index.mp4").write_bytes(content[: len(content) // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile intact.mp4\n")
    for name in ("no-index.mp4", "empty.mp4", "playlist.mp4", "missing.mp4"):
        with pytest.raises(DataError, match=name):
            VideoFileSource(tmp_path / name)


def test_metadata_that_is_not_utf_8_is_tolerated(tmp_path):
    path = create_video(tmp_path / "a.mkv", 5)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Maïs".encode("latin-1")))
    assert read_indices(VideoFileSource(path)) == list(range(5))


@pytest.mark.parametrize(
    ("size", "luma_weights", "tags"),
    [
        ((720, 1280), (0.2126, 0.0722), {}),
        ((480, 640), (0.299, 0.114), {}),
        ((720, 1280), (0.299, 0.114), {"colorspace": 6}),
        ((72, 128), (0.2126, 0.0722), {"colorspace": 1}),
    ],
)
def test_color_matrix_follows_the_tag_or_else_the_size(tmp_path, size, luma_weights, tags):
    plane_values = convert_to_yuv(np.divide(GREEN, 255), *luma_weights)
    np.testing.assert_allclose(
        decode_uniform_frame(tmp_path / "a.mp4", plane_values, size, **tags), GREEN, atol=2
    )


@pytest.mark.parametrize("transfer", [ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67, ColorTrc.BT2020_10])
def test_hdr_and_wide_gamut_convert_to_standard_range(tmp_path, transfer):
    bt709_to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    linear = bt709_to_bt2020 @ np.divide(GREEN, 255) ** 2.4
    if transfer == ColorTrc.SMPTE2084:
        power = (linear * 0.0203) ** (2610 / 16384)
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    elif transfer == ColorTrc.ARIB_STD_B67:
        scene = 0.203 * linear * (0.203 * linear @ (0.2627, 0.678, 0.0593)) ** (-1 / 6)
        logarithmic = 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    else:
        signal = linear ** (1 / 2.4)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    plane_values = convert_to_yuv(signal, 0.2627, 0.0593, 4)
    actual = decode_uniform_frame(tmp_path / "a.mp4", plane_values, pixel_format="yuv444p10le", **tags)
    np.testing.assert_allclose(actual, GREEN, atol=4)


def test_ycgco_is_converted_and_an_unsupported_matrix_is_rejected(tmp_path):
    actual = decode_uniform_frame(tmp_path / "a.mp4", (105, 183, 138), colorspace=8, color_range=2)
    np.testing.assert_allclose(actual, GREEN, atol=1)
    with pytest.raises(DataError, match=r"b\.mp4 has a color space"):
        decode_uniform_frame(tmp_path / "b.mp4", (105, 183, 138), colorspace=14)


def test_written_video_preserves_times_and_colors(tmp_path):
    path, colors, times = tmp_path / "é: 1.mp4", [(250, 20, 20), (20, 200, 40), (30, 40, 220)], [0, 0.04, 0.5]
    with open_video_writer(path, 25) as write_frame:
        for color, time in zip(colors, times, strict=True):
            write_frame(np.full((35, 51, 3), color, np.uint8), time)
    frames = list(VideoFileSource(path).read_frames())
    assert [time for time, _ in frames] == pytest.approx(times)
    np.testing.assert_allclose([image[10, 10] for _, image in frames], colors, atol=4)
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.height, codec.width) == ("h264", "yuv420p", 36, 52)


def test_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(KeyError), open_video_writer(tmp_path / "a.mp4", 25) as write_frame:
        write_frame(np.zeros((32, 32, 3), np.uint8))
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_full_disk_error_names_the_video(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large") as raised, ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with open_video_writer(tmp_path / "a.mp4", 25) as write_frame:
            write_frame(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    assert raised.value.filename == str(tmp_path / "a.mp4") and not list(tmp_path.iterdir())
