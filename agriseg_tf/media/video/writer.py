"""Streaming H.264 encoding to MP4 files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from agriseg_tf.errors import DataError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.paths import PathLike

_TIME_BASE = Fraction(1, 90_000)
# A source may declare its clock rate as its frame rate, or average its rate over a clock jump.
_MIN_FPS, _MAX_FPS = 0.001, 240


@contextmanager
def open_video_writer(path: PathLike, fps: float | Fraction) -> Iterator[Callable[..., None]]:
    """Encode RGB frames as H.264 (yuv420p, BT.709) in an MP4 file, which appears when the block succeeds.

    An odd height or width is padded by one pixel.

    Args:
        path: The output file.
        fps: The nominal frame rate.

    Yields:
        `write_frame(image, time=None)`. `time` is in seconds, and defaults to the frame index divided by `fps`.

    Raises:
        DataError: If no frame was written.
    """
    with (
        write_atomically(path) as temporary_path,
        _translate_ffmpeg_errors(),
        av.open(str(temporary_path), "w", "mp4", {"movflags": "+faststart"}) as container,
    ):
        rate = Fraction(max(min(fps, _MAX_FPS), _MIN_FPS)).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"preset": "superfast", "crf": "21"})
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.time_base, codec.pix_fmt, codec.thread_type = _TIME_BASE, "yuv420p", "AUTO"
        codec.colorspace = codec.color_primaries = codec.color_trc = Colorspace.ITU709
        codec.color_range = ColorRange.MPEG
        reformatter, frame_count, last_pts = VideoReformatter(), 0, -1

        def encode_frame(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = round(1 / rate / _TIME_BASE)
                container.mux(packet)

        def write_frame(image: np.ndarray, time: float | None = None) -> None:
            nonlocal frame_count, last_pts
            height, width = image.shape[:2]
            if height % 2 or width % 2:
                image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            if not frame_count:
                codec.height, codec.width = image.shape[:2]
            frame = reformatter.reformat(
                av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "rgb24"),
                codec.width,
                codec.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                threads=1,
            )
            last_pts = max(last_pts + 1, round((frame_count / rate if time is None else time) / _TIME_BASE))
            frame.pts, frame.time_base = last_pts, _TIME_BASE
            frame_count += 1
            encode_frame(frame)

        yield write_frame
        if not frame_count:
            raise DataError(f"No frames were written to {path}.")
        encode_frame(None)


@contextmanager
def _translate_ffmpeg_errors() -> Iterator[None]:
    """Convert PyAV's errors to plain `OSError`s, whose `filename` `write_atomically` can set."""
    try:
        yield
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from error
