"""One camera topic of a ROS 1 or ROS 2 bag as a frame source."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from agriseg_tf.camera import Camera
from agriseg_tf.classes import ClassSet
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.io.text_files import read_bytes
from agriseg_tf.media.frame_source import FrameSource, FrameStamp, RateSampler, VideoFrame
from agriseg_tf.media.rosbag.camera_info import find_camera
from agriseg_tf.media.rosbag.image_messages import decode_image_message, is_depth_message
from agriseg_tf.media.rosbag.messages import (
    NANOSECONDS_PER_SECOND,
    CameraMessage,
    SerializedMessage,
    deserialize_message,
)
from agriseg_tf.media.rosbag.paths import METADATA_FILE, get_bag_stem, list_storage_files
from agriseg_tf.media.rosbag.storage import BagFile
from agriseg_tf.media.rosbag.timeline import MessageTimeline, estimate_frame_period_ns
from agriseg_tf.media.rosbag.video_messages import VideoMessageDecoder, get_decoder_name
from agriseg_tf.media.rosbag.writer import open_bag_writer
from agriseg_tf.media.video.color_conversion import RgbConverter
from agriseg_tf.runtime.measurement import FrameMeasurer

_MAX_METADATA_BYTES = 16 << 20
_PART_NUMBER_PATTERN = re.compile(r"_([0-9]+)\.(?:mcap|db3)")
# A bag may start and end this much before and after its camera topic, in total.
_DURATION_TOLERANCE_SECONDS = 60

type _ImageLoader = Callable[[], np.ndarray]


class BagSource(FrameSource):
    """The images of one topic, in recording order.

    Args:
        path: A `.bag`, `.mcap` or `.db3` file, or a ROS 2 bag directory.
        topic: The camera topic. Required if there are several.
        bit_depth: The number of significant bits in 16-bit images.

    Raises:
        DataError: If the bag has no camera topic, or a video topic has no frame that can be decoded.
        UsageError: If `topic` does not select one camera. The message lists the topics.
    """

    def __init__(self, path: PathLike, topic: str | None = None, bit_depth: int | None = None) -> None:
        self.path, self._bit_depth = Path(path), bit_depth
        self.files = [BagFile(file) for file in list_storage_files(self.path)]
        counts, times_ns = Counter[str](), list[int]()
        first_serialized: dict[str, list[SerializedMessage]] = {}
        for file in self.files:
            summary = file.read_summary()
            counts += summary.message_counts
            times_ns += summary.time_range_ns
            first_serialized = summary.first_messages | first_serialized
        first_messages = {
            name: list(filter(None, map(deserialize_message, first_serialized[name])))
            for name in sorted(counts)
        }
        camera_counts = {
            name: counts[name]
            for name, messages in first_messages.items()
            if not (messages and is_depth_message(messages[0], name))
        }
        self.topic = self._select_topic(topic, camera_counts)
        self.name, self.stem = f"{path} ({self.topic})", get_bag_stem(self.path)
        if len(camera_counts) > 1:
            self.stem += "_" + re.sub(r"\W+", "_", self.topic.strip("/"))
        self.unused_streams = tuple(f"{name} of {path}" for name in first_messages if name != self.topic)

        messages = first_messages[self.topic]
        self._frame_period_ns = estimate_frame_period_ns([message.stamp for message in messages])
        self._set_timing(counts[self.topic], min(times_ns), max(times_ns))
        self._decoder_name = get_decoder_name(messages[0]) if messages else None
        if self._decoder_name and (leading_count := self._count_leading_messages(self._decoder_name)):
            self.unused_streams += (
                f"the {leading_count} messages before the first key frame of {self.name}",
            )

    def read_frames(self, rate: float | None = None) -> Generator[VideoFrame]:
        errors: list[str] = []
        has_frames = False
        for time, stamp, image in self._sample_images(RateSampler(rate), errors):
            has_frames = True
            yield VideoFrame(float(time), image, stamp)
        if not has_frames:
            raise DataError(
                errors[0] if errors else f"{self.name} has no frame that can be decoded. Copy it again."
            )
        warnings = [f"{file.path} is truncated or corrupt." for file in self.files if file.is_corrupt]
        self.corruption_warning = " ".join([*warnings, *self._describe_missing_files(), *errors[:1]]) or None

    def read_camera(self, is_rectified: bool) -> Camera | None:
        """Return the camera that the bag's CameraInfo gives for the topic, or None. See `find_camera`."""
        with closing(self.files[0].read_all_messages()) as messages:
            return find_camera(messages, self.topic, is_rectified)

    def open_label_writer(
        self, directory: Path, classes: ClassSet, measurer: FrameMeasurer | None = None
    ) -> AbstractContextManager[Callable[..., None]]:
        """Call `open_bag_writer` with a storage format that the ROS 2 release which recorded this bag can read."""
        return open_bag_writer(
            directory, classes, sqlite=self.files[0].storage_format == "db3", measurer=measurer
        )

    def _select_topic(self, topic: str | None, camera_counts: dict[str, int]) -> str:
        if not camera_counts:
            if any(file.is_corrupt for file in self.files):
                raise DataError(
                    f"{self.path} is not a bag, or is truncated before its first image. Copy it again."
                )
            raise DataError(
                f"{self.path} has no camera topic of type Image, CompressedImage, FFMPEGPacket or CompressedVideo."
            )
        matches = [name for name in camera_counts if topic is None or name.strip("/") == topic.strip("/")]
        if len(matches) != 1:
            problem = "has several camera topics" if topic is None else f"has no camera topic {topic}"
            choices = "".join(f"\n  {name} ({count} frames)" for name, count in camera_counts.items())
            raise UsageError(f"{self.path} {problem}. Pass `topic` with one of:{choices}")
        return matches[0]

    def _set_timing(self, message_count: int, start_ns: int, end_ns: int) -> None:
        """Use the bag's time range if the message count agrees with it, which a clock jump prevents."""
        time_range = (end_ns - start_ns) / NANOSECONDS_PER_SECOND
        estimate = (message_count - 1) * self._frame_period_ns / NANOSECONDS_PER_SECOND
        if estimate / 2 <= time_range <= 2 * estimate + _DURATION_TOLERANCE_SECONDS:
            self.duration = time_range
        else:
            self.duration = estimate
        self.clock_range = start_ns / NANOSECONDS_PER_SECOND, end_ns / NANOSECONDS_PER_SECOND
        if message_count > 1:
            fps = min(max((message_count - 1) / self.duration, 0.01), 1000)
            self.fps = Fraction(fps).limit_denominator(1001)

    def _sample_images(
        self, sampler: RateSampler, errors: list[str]
    ) -> Iterator[tuple[Fraction, FrameStamp, np.ndarray]]:
        """Decode the sampled images, and at least one between any two discontinuities, such as a short burst."""

        def decode_sample(
            time: Fraction, stamp: FrameStamp, load_image: _ImageLoader
        ) -> list[tuple[Fraction, FrameStamp, np.ndarray]]:
            try:
                image = load_image()
            except DataError as error:
                errors[:] = errors or [str(error)]
                return []
            sampler.mark_sampled(time)
            return [(time, stamp, image)]

        timeline, self.has_clock_jump = MessageTimeline(self._frame_period_ns), False
        # The first frame after the latest discontinuity, until a frame after that discontinuity is sampled.
        fallback = None
        for stamp, load_image in self._read_image_loaders(errors):
            time = timeline.advance_to(stamp)
            if timeline.is_discontinuity:
                self.has_clock_jump = True
                yield from decode_sample(*fallback) if fallback else ()
                fallback = time, stamp, load_image
            if sampler.should_sample(time):
                fallback = None
                yield from decode_sample(time, stamp, load_image)
        yield from decode_sample(*fallback) if fallback else ()

    def _read_image_loaders(self, errors: list[str]) -> Iterator[tuple[FrameStamp, _ImageLoader]]:
        """Yield each frame's stamp, and a function that converts it to RGB if it is sampled."""
        if self._decoder_name is None:
            for message in self._read_messages():
                if message:
                    yield message.stamp, partial(decode_image_message, message, self.name, self._bit_depth)
                else:
                    errors[:] = errors or [f"{self.name} has corrupt messages."]
            return
        decoder, converter = VideoMessageDecoder(self._decoder_name), None
        for stamp, frame in decoder.decode_messages(self._read_messages()):
            # ROS publishers convert with libswscale's default matrix, BT.601, and do not tag the stream.
            converter = converter or RgbConverter(frame, None, self.name, assume_bt601=True)
            yield stamp, partial(converter, frame)
        if decoder.is_corrupt:
            errors.append(f"{self.name} has corrupt or missing video packets: some frames cannot be decoded.")

    def _read_messages(self) -> Generator[CameraMessage | None]:
        for file in self.files:
            yield from map(deserialize_message, file.read_messages(self.topic))

    def _count_leading_messages(self, decoder_name: str) -> int:
        decoder = VideoMessageDecoder(decoder_name)
        with closing(self._read_messages()) as messages:
            if next(decoder.decode_messages(messages), None) is None:
                raise DataError(
                    f"{self.name} is a video stream with no key frame that can be decoded. Start the recorder "
                    "before the camera, or make the encoder repeat its parameter sets at each key frame."
                )
        return decoder.leading_message_count

    def _describe_missing_files(self) -> list[str]:
        metadata_path = self.path / METADATA_FILE
        if not metadata_path.is_file():
            return []
        metadata = read_bytes(metadata_path, _MAX_METADATA_BYTES).decode(errors="replace")
        present = {number for file in self.files for number in _PART_NUMBER_PATTERN.findall(file.path.name)}
        missing = set(_PART_NUMBER_PATTERN.findall(metadata)) - present
        return [
            f"{self.path} is missing its storage file number {number}." for number in sorted(missing, key=int)
        ]
