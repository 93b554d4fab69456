"""A camera, URL or pipe as a frame source, which drops frames rather than queue them for a slow consumer."""

import os
import threading
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import av

from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.frame_source import FrameSource, FrameStamp, VideoFrame
from agriseg_tf.media.live_input import (
    POLL_INTERVAL_SECONDS,
    TIMEOUT_FAILURE,
    URL_PATTERN,
    ConnectionFailure,
    LiveInput,
)
from agriseg_tf.media.video.color_conversion import RgbConverter
from agriseg_tf.media.video.decoder import TrackDecoder

#: How long the first connection is retried.
CONNECT_TIMEOUT_SECONDS = 20
#: How long a URL or camera may send nothing before it is reopened.
READ_TIMEOUT_SECONDS = 5
#: How long a lost connection is retried.
RECONNECT_TIMEOUT_SECONDS = 60
RETRY_INTERVAL_SECONDS = 0.5

# HLS delivers one segment of several seconds at a time.
_HLS_READ_TIMEOUT_SECONDS = 20
# FFmpeg's timeouts expire this much later than the watchdog's, and only release an abandoned connection.
_FFMPEG_TIMEOUT_MARGIN_SECONDS = 1
_SHUTDOWN_TIMEOUT_SECONDS = 0.5


def is_live_address(address: PathLike) -> bool:
    """Return whether `address` is a URL, a character device, a named pipe, or "-" for standard input."""
    text = os.fspath(address)
    return text == "-" or bool(URL_PATTERN.match(text)) or Path(text).is_fifo() or Path(text).is_char_device()


class _ReceivedFrame(NamedTuple):
    time: float
    monotonic_time: float
    stamp: FrameStamp
    frame: av.VideoFrame
    converter: RgbConverter


@dataclass
class _Connection:
    """The state that one connection's thread shares with the watchdog."""

    decoder: TrackDecoder | None = None
    failure: ConnectionFailure | None = None
    error: Exception | None = None
    lost_frame_count: int = 0
    is_corrupt: bool = False
    is_waiting_for_consumer: bool = False
    is_abandoned: bool = False


class LiveSource(FrameSource):
    """Decodes continuously in a thread, keeps only the newest frame, and reconnects to a URL or camera.

    Args:
        address: A URL, a V4L2 device, a named pipe, or "-" for standard input.
        on_status: Receives a message when the source is unavailable, lost or restored.
        input_options: FFmpeg input options, such as `{"video_size": "1280x720", "input_format": "mjpeg"}`.

    Attributes:
        dropped_frame_count: The frames that a newer one replaced before the consumer took them.
        lost_frame_count: The frames that were corrupt or never arrived, once `read_frames` is exhausted.
        receiver_thread: `read_frames` starts it, and so can be called only once.
    """

    def __init__(
        self,
        address: PathLike,
        on_status: Callable[[str], None] = lambda _: None,
        input_options: Mapping[str, str] | None = None,
    ) -> None:
        self._input, self._on_status = LiveInput(address, input_options or {}), on_status
        self.name, self.stem = self._input.name, self._input.stem
        self.dropped_frame_count = self.lost_frame_count = 0
        self.receiver_thread = threading.Thread(target=self._run_receiver, daemon=True)
        self._condition = threading.Condition()
        self._is_stopping = self._is_corrupt = self._is_lost = False
        self._pending_frame: _ReceivedFrame | None = None
        self._last_frame: _ReceivedFrame | None = None
        self._error: Exception | None = None

    def stop(self) -> None:
        """End `read_frames`. This takes no lock, so a signal handler may call it."""
        self._is_stopping = True

    def read_frames(self, rate: float | None = None) -> Generator[VideoFrame]:
        if rate is not None:
            raise UsageError(f"{self.name} is a live source, so `rate` must be None, not {rate}.")
        thread = self.receiver_thread
        thread.start()
        try:
            while not self._is_stopping:
                has_ended = not thread.is_alive()
                with self._condition:
                    self._condition.wait_for(
                        lambda: self._pending_frame or not thread.is_alive(), POLL_INTERVAL_SECONDS
                    )
                    received, self._pending_frame = self._pending_frame, None
                    self._condition.notify_all()
                if received:
                    yield VideoFrame(received.time, received.converter(received.frame), received.stamp)
                elif has_ended:
                    break
        finally:
            self.stop()
            thread.join(2 * _SHUTDOWN_TIMEOUT_SECONDS)
        if self._error:
            raise self._error

    def _run_receiver(self) -> None:
        try:
            self._connect_with_retries()
            self._report_lost_frames()
        except Exception as error:
            self._error = error

    def _connect_with_retries(self) -> None:
        deadline, is_first_attempt = time.monotonic() + CONNECT_TIMEOUT_SECONDS, True
        while not self._is_stopping:
            previous_frame = self._last_frame
            read_timeout = _HLS_READ_TIMEOUT_SECONDS if self._input.is_hls else READ_TIMEOUT_SECONDS
            open_timeout = read_timeout if previous_frame else deadline - time.monotonic()
            failure = self._supervise_connection(open_timeout, read_timeout)
            if self._is_stopping or (failure is None and self._last_frame):
                return
            failure = failure or ConnectionFailure("it has no frame that can be decoded", is_permanent=True)
            # Leave the last attempt time to connect, so that its timeout does not hide the real reason.
            is_expired = time.monotonic() + 2 * RETRY_INTERVAL_SECONDS > deadline
            if self._last_frame is None:
                if is_expired or failure.is_permanent or self._input.is_pipe:
                    raise DataError(f"{self.name} gave no frame: {failure.reason}.")
                if is_first_attempt:
                    self._on_status(
                        f"{self.name} is unavailable: {failure.reason}. Retrying for {CONNECT_TIMEOUT_SECONDS} s."
                    )
            elif self._input.is_pipe:
                return
            elif self._last_frame is not previous_frame:
                deadline, self._is_lost = time.monotonic() + RECONNECT_TIMEOUT_SECONDS, True
                self._on_status(
                    f"{self.name} was lost: {failure.reason}. Retrying for {RECONNECT_TIMEOUT_SECONDS} s; "
                    "press Ctrl+C to stop."
                )
            elif is_expired:
                self.corruption_warning = (
                    f"{self.name} was lost, and did not reconnect within {RECONNECT_TIMEOUT_SECONDS} s."
                )
                return
            is_first_attempt = False
            time.sleep(RETRY_INTERVAL_SECONDS)

    def _supervise_connection(self, open_timeout: float, read_timeout: float) -> ConnectionFailure | None:
        """Run one connection under a watchdog. Return why it failed, or None at the end of a file or pipe.

        FFmpeg's timeouts are not enough: it swallows the first one to flush its parser, and never interrupts a
        blocking V4L2 read. A connection that stalls is abandoned, and closes itself when its read returns.
        """
        connection, packet_count = _Connection(), None
        thread = threading.Thread(
            target=self._run_connection, args=(connection, open_timeout, read_timeout), daemon=True
        )
        thread.start()
        deadline = time.monotonic() + open_timeout
        while thread.is_alive() and not self._is_stopping:
            thread.join(POLL_INTERVAL_SECONDS)
            decoder = connection.decoder
            if decoder and (decoder.packet_count != packet_count or connection.is_waiting_for_consumer):
                packet_count, deadline = decoder.packet_count, time.monotonic() + read_timeout
            elif time.monotonic() > deadline and not self._input.is_pipe:
                break
        if self._is_stopping:
            thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        with self._condition:
            connection.is_abandoned = thread.is_alive()
        self.lost_frame_count += connection.lost_frame_count
        self._is_corrupt |= connection.is_corrupt
        if connection.error:
            raise connection.error
        return TIMEOUT_FAILURE if connection.is_abandoned else connection.failure

    def _run_connection(self, connection: _Connection, open_timeout: float, read_timeout: float) -> None:
        margin = 0 if self._input.is_pipe else _FFMPEG_TIMEOUT_MARGIN_SECONDS
        start_time = time.monotonic()
        try:
            with self._input.open_container(
                open_timeout + margin, read_timeout + margin, lambda: self._is_stopping
            ) as container:
                self._read_container(connection, container, start_time)
        except (av.FFmpegError, OSError) as error:
            if not connection.is_abandoned:
                connection.failure = self._input.describe_error(error)
        except Exception as error:
            if isinstance(error, DataError) and self._last_frame:
                connection.failure = ConnectionFailure("it sent no video")
            else:
                connection.error = error

    def _read_container(
        self, connection: _Connection, container: av.container.InputContainer, start_time: float
    ) -> None:
        decoder = connection.decoder = TrackDecoder(container, self.name)
        # Frame threading would add one frame of latency per thread.
        decoder.stream.codec_context.thread_type, self.fps = "SLICE", decoder.fps
        # The size of an HLS source is that of its playlist.
        has_size = self._input.is_url and not self._input.is_hls and (container.size or 0) > 0
        duration = (container.duration or 0) / av.time_base
        converter, time_offset, initial_lost_count = None, 0.0, 0

        def record_losses() -> None:
            connection.lost_frame_count = max(decoder.count_lost_frames() - initial_lost_count, 0)
            connection.is_corrupt = decoder.is_corrupt

        for stream_time, frame in decoder.decode_frames():
            if self._is_stopping or connection.is_abandoned:
                return
            last_frame = self._last_frame
            clock_time = (
                last_frame.time + max(time.monotonic() - last_frame.monotonic_time, 1e-6) if last_frame else 0
            )
            if converter is None:
                converter = RgbConverter(frame, decoder.stream.sample_aspect_ratio, self.name)
                time_offset = clock_time - float(stream_time)
                if not self._input.is_pipe:
                    # A network stream is usually joined between key frames, which is not corruption.
                    initial_lost_count, decoder.is_corrupt = decoder.count_lost_frames(), False
                if self._is_lost:
                    self._is_lost = False
                    self._on_status(f"{self.name} reconnected.")
            record_losses()
            frame_time = float(stream_time) + time_offset if decoder.has_timestamps else clock_time
            # A file downloads faster than it plays, so the consumer may take each frame until the next is due.
            due_time = start_time + stream_time if has_size or duration else 0
            self._publish_frame(connection, frame, converter, frame_time, due_time)

        end_time = decoder.timeline.end_time
        is_complete = (has_size and not decoder.has_read_error) or (duration and abs(end_time - duration) < 1)
        if not is_complete and not self._input.is_pipe:
            connection.failure = ConnectionFailure("it stopped sending")
        elif not self._is_stopping:
            record_losses()

    def _publish_frame(
        self,
        connection: _Connection,
        frame: av.VideoFrame,
        converter: RgbConverter,
        frame_time: float,
        due_time: float,
    ) -> None:
        """Make `frame` the pending frame. An unread one is replaced no earlier than the monotonic `due_time`."""
        with self._condition:
            connection.is_waiting_for_consumer = True
            self._condition.wait_for(
                lambda: self._pending_frame is None or self._is_stopping, max(due_time - time.monotonic(), 0)
            )
            connection.is_waiting_for_consumer = False
            if not connection.is_abandoned:
                self.dropped_frame_count += self._pending_frame is not None
                now_ns = time.time_ns()
                self._pending_frame = self._last_frame = _ReceivedFrame(
                    frame_time, time.monotonic(), FrameStamp(now_ns, now_ns), frame, converter
                )
                self._condition.notify_all()

    def _report_lost_frames(self) -> None:
        if self._is_corrupt and self.lost_frame_count:
            warning = (
                f"{self.name} sent corrupt data: {self.lost_frame_count} of its frames could not be decoded."
            )
            self.corruption_warning = " ".join(filter(None, [warning, self.corruption_warning]))
        elif self.lost_frame_count:
            self._on_status(
                f"{self.name} has timestamp gaps: {self.lost_frame_count} of its frames are missing."
            )
