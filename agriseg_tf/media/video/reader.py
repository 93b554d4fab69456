"""Video files as frame sources."""

import struct
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import av

from agriseg_tf.concurrency import get_cpu_count
from agriseg_tf.errors import DataError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.frame_source import FrameSource, VideoFrame
from agriseg_tf.media.video.color_conversion import RgbConverter
from agriseg_tf.media.video.decoder import TrackDecoder

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".mov", ".m4v", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".mxf", ".ogv"}
    | {".mts", ".m2ts", ".m2t", ".ts", ".mpg", ".mpeg", ".m2v", ".vob", ".dv", ".dav", ".nut", ".ivf", ".y4m"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"}
)
#: FFmpeg picks a demuxer by content, and its playlist demuxers would open other files or network addresses.
ALLOWED_DEMUXERS = (
    "mov,matroska,avi,asf,flv,live_flv,mxf,ogg,mpegts,mpeg,mpegvideo,dv,dhav,nut,ivf,yuv4mpegpipe,"
    "h264,hevc,m4v,mjpeg,mpjpeg,jpeg_pipe"
)

_MAX_MP4_BOXES = 100
_MAX_DECODER_THREADS = 16


class VideoFileSource(FrameSource):
    """The best video track of a file.

    Args:
        path: The video file.

    Raises:
        DataError: If the file cannot be opened as a video.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.name, self.stem = str(path), self.path.stem
        with self._open_decoder() as decoder:
            stream = decoder.stream
            self.fps = decoder.fps
            self.duration = _get_declared_duration(stream) if decoder.has_timestamps else None
            self._indexed_duration = stream.frames / float(stream.guessed_rate or self.fps)
            if decoder.format_name == "mpegts" and stream.start_time and stream.time_base:
                start_time = float(stream.start_time * stream.time_base)
                self.clock_range = start_time, start_time + (self.duration or 0)
            self.unused_streams = tuple(
                f"track {other.index} of {path}"
                for other in decoder.container.streams.video
                if other is not stream and av.stream.Disposition.attached_pic not in other.disposition
            )

    def read_frames(self, rate: float | None = None) -> Generator[VideoFrame]:
        self.corruption_warning, converter = None, None
        with self._open_decoder() as decoder:
            codec = decoder.stream.codec_context
            codec.thread_type, codec.thread_count = "AUTO", min(get_cpu_count() + 1, _MAX_DECODER_THREADS)
            for time, frame in decoder.decode_frames(rate):
                converter = converter or RgbConverter(frame, decoder.stream.sample_aspect_ratio, self.name)
                self.has_clock_jump = decoder.timeline.has_discontinuity
                yield VideoFrame(float(time), converter(frame))
            self.corruption_warning = self._describe_corruption(decoder)
        if converter is None:
            raise DataError(f"{self.path} has no frame that can be decoded. Copy it again.")

    def measure_duration(self) -> float | None:
        # If the index's frame count accounts for the duration, there is no need to demux the file.
        if self.duration is None or self.duration <= 2 * self._indexed_duration:
            return self.duration
        with self._open_decoder() as decoder:
            deque(decoder.read_packets(), maxlen=0)
            return float(decoder.timeline.end_time) if decoder.timeline.has_discontinuity else self.duration

    @contextmanager
    def _open_decoder(self) -> Iterator[TrackDecoder]:
        if self.path.exists() and not self.path.is_file():
            raise DataError(f"{self.path} is a pipe, a device or a directory, but must be a video file.")
        try:
            container = av.open(
                str(self.path.absolute()), container_options={"format_whitelist": ALLOWED_DEMUXERS}
            )
        except OSError as error:
            raise DataError(f"{self.path} cannot be read: {error.strerror}.") from error
        except av.FFmpegError as error:
            if _count_ftyp_boxes(self.path):
                raise DataError(
                    f"{self.path} is truncated before its index, which cameras write last. "
                    "Copy it again, or put the card back in the camera, which may repair it."
                ) from error
            raise DataError(f"{self.path} is not in a supported video format. Convert it to MP4.") from error
        with container:
            yield TrackDecoder(container, self.name)

    def _describe_corruption(self, decoder: TrackDecoder) -> str | None:
        if decoder.format_name.startswith("mov") and _count_ftyp_boxes(self.path) > 1:
            return (
                f"{self.path} is a concatenation of MP4 files, of which only the first can be read. "
                "Pass them as separate files."
            )
        end_time = decoder.timeline.end_time
        ends_early = self.duration and end_time < self.duration - 2.5 / self.fps
        if (
            ends_early
            and not decoder.timeline.has_discontinuity
            and decoder.packet_count != decoder.stream.frames
        ):
            return f"{self.path} is truncated: it contains {float(end_time):.1f} s of {self.duration:.1f} s."
        if decoder.is_corrupt:
            return f"{self.path} is corrupt or truncated: some frames cannot be decoded."
        return None


def _count_ftyp_boxes(path: Path) -> int:
    """Count the top-level `ftyp` boxes. Each MP4 file starts with one."""
    count, position, file_size = 0, 0, path.stat().st_size
    with path.open("rb") as file:
        for _ in range(_MAX_MP4_BOXES):
            file.seek(position)
            size, box_type, large_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
            count += box_type == b"ftyp"
            position += large_size if size == 1 else size
            if not size or not 0 < position < file_size:
                break
    return count


def _get_declared_duration(stream: av.VideoStream) -> float | None:
    if stream.container.format.name == "avi" and stream.frames and stream.time_base:
        return float(stream.frames * stream.time_base)
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    try:
        # Matroska stores the track's end time in a tag, as hours:minutes:seconds.
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
    except KeyError, ValueError:
        return None
    return 3600 * hours + 60 * minutes + seconds - float((stream.start_time or 0) * (stream.time_base or 0))
