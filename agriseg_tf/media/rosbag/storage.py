"""The camera messages in one storage file of a bag, whether or not the recorder closed it."""

import shutil
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rosbags import rosbag1, rosbag2

from agriseg_tf.media.rosbag import sequential
from agriseg_tf.media.rosbag.messages import CAMERA_INFO_TYPE, CAMERA_MESSAGE_TYPES, SerializedMessage
from agriseg_tf.media.rosbag.paths import get_storage_format

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SEQUENTIAL_READERS = {
    "bag": sequential.read_ros1,
    "mcap": sequential.read_mcap,
    "db3": sequential.read_sqlite,
}
# Enough for the median of their time steps to withstand a clock jump.
_SUMMARY_MESSAGE_COUNT = 5


class BagSummary(NamedTuple):
    """The camera topics of a storage file.

    Attributes:
        message_counts: The number of messages on each topic.
        first_messages: The first few messages on each topic.
        time_range_ns: The earliest and latest receive times, or no values if there is no camera message.
    """

    message_counts: Counter[str]
    first_messages: dict[str, list[SerializedMessage]]
    time_range_ns: list[int]


class BagFile:
    """One `.bag`, `.mcap` or `.db3` file, optionally compressed with zstd.

    Attributes:
        is_corrupt: Whether truncation or corruption has been found so far.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.storage_format, self.is_corrupt = path, get_storage_format(path) or "bag", False
        self._indexed_counts = Counter[str]()

    def read_summary(self) -> BagSummary:
        """Summarize the file from its index, or by scanning it if the index is missing or corrupt."""
        with self._decompress_file() as path:
            # For a corrupt file, `rosbags` propagates any exception of its parsers and their libraries.
            with suppress(Exception), self._open_indexed_reader(path) as reader:
                counts = Counter[str]()
                for connection in _list_camera_connections(reader):
                    counts[connection.topic] += connection.msgcount
                self._indexed_counts = counts = +counts
                first_messages = {
                    topic: list(islice(self._read_by_index(reader, topic), _SUMMARY_MESSAGE_COUNT))
                    for topic in counts
                }
                return BagSummary(
                    counts, first_messages, [reader.start_time, reader.end_time] if counts else []
                )
            summary = BagSummary(Counter(), {}, [])
            for message in self._read_sequentially(path):
                summary.message_counts[message.topic] += 1
                if summary.message_counts[message.topic] <= _SUMMARY_MESSAGE_COUNT:
                    summary.first_messages.setdefault(message.topic, []).append(message)
                times = [*summary.time_range_ns, message.receive_time_ns]
                summary.time_range_ns[:] = min(times), max(times)
            return summary

    def read_messages(self, topic: str) -> Iterator[SerializedMessage]:
        """Yield the messages on `topic` in recording order. Call `read_summary` first."""
        indexed_count, message_count, last_time_ns = self._indexed_counts[topic], 0, -1
        if self._indexed_counts and not indexed_count:
            return
        with self._decompress_file() as path:
            for message in self._read_sequentially(path, topic):
                message_count, last_time_ns = message_count + 1, message.receive_time_ns
                yield message
                if message_count == indexed_count:
                    return
            if indexed_count:
                # The index can still locate the messages after a corrupt record.
                self.is_corrupt = True
                with suppress(Exception), self._open_indexed_reader(path) as reader:
                    yield from self._read_by_index(reader, topic, last_time_ns + 1)

    def read_all_messages(self) -> Generator[SerializedMessage]:
        """Yield the images and the CameraInfo messages of all topics, in recording order."""
        with self._decompress_file() as path:
            yield from self._read_sequentially(path, type_names=(*CAMERA_MESSAGE_TYPES, CAMERA_INFO_TYPE))

    @contextmanager
    def _decompress_file(self) -> Iterator[Path]:
        with ExitStack() as stack:
            path = self.path
            if path.suffix.lower() == ".zstd":
                path = Path(stack.enter_context(TemporaryDirectory()), f"bag.{self.storage_format}")
                with zstd.open(self.path) as source, path.open("wb") as target:
                    try:
                        shutil.copyfileobj(source, target)
                    except EOFError, zstd.ZstdError:
                        self.is_corrupt = True
            yield path

    def _open_indexed_reader(self, path: Path) -> Any:
        if sequential.has_write_ahead_log(path):
            raise ValueError("rosbags ignores the write-ahead log")
        return rosbag1.Reader(path) if self.storage_format == "bag" else rosbag2.Reader(path)

    def _read_by_index(
        self, reader: Any, topic: str, start_ns: int | None = None
    ) -> Iterator[SerializedMessage]:
        connections = [
            connection for connection in _list_camera_connections(reader) if connection.topic == topic
        ]
        is_ros1 = self.storage_format == "bag"
        for connection, receive_time_ns, data in reader.messages(connections, start_ns):
            yield _decompress_message(
                SerializedMessage(topic, connection.msgtype, is_ros1, receive_time_ns, data)
            )

    def _read_sequentially(
        self, path: Path, topic: str | None = None, type_names: Sequence[str] = CAMERA_MESSAGE_TYPES
    ) -> Iterator[SerializedMessage]:
        try:
            for message in _SEQUENTIAL_READERS[self.storage_format](path):
                if message.type_name in type_names and topic in (None, message.topic):
                    yield _decompress_message(message)
        except sequential.READ_ERRORS:
            self.is_corrupt = True


def _list_camera_connections(reader: Any) -> list[Any]:
    return [connection for connection in reader.connections if connection.msgtype in CAMERA_MESSAGE_TYPES]


def _decompress_message(message: SerializedMessage) -> SerializedMessage:
    """Undo ROS 2's per-message compression. An uncompressed CDR message starts with a zero byte."""
    if not message.is_valid:
        raise ValueError("a message is corrupt")
    is_compressed = not message.is_ros1 and message.data[:4] == _ZSTD_MAGIC
    return message._replace(data=zstd.decompress(message.data)) if is_compressed else message
