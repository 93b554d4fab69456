"""Reading the messages of a storage file in the order in which they were recorded, without its index.

`rosbags` sorts messages by timestamp, which interleaves them if the clock was set back, and rejects a file that has
no index, as a power failure leaves it. Each reader here yields the complete messages, and then raises one of
`READ_ERRORS` unless it has reached the format's end marker.
"""

import bz2
import sqlite3
import struct
from collections.abc import Iterator
from compression import zstd
from contextlib import closing
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import lz4.frame

from agriseg_tf.media.rosbag.messages import (
    CAMERA_INFO_TYPE,
    CAMERA_MESSAGE_TYPES,
    NANOSECONDS_PER_SECOND,
    SerializedMessage,
)

READ_ERRORS = (
    EOFError,
    OSError,
    ValueError,
    TypeError,
    KeyError,
    RuntimeError,
    struct.error,
    sqlite3.Error,
    zstd.ZstdError,
)

_DECOMPRESSORS: dict[bytes, Any] = {
    b"bz2": bz2.BZ2Decompressor,
    b"lz4": lz4.frame.LZ4FrameDecompressor,
    b"zstd": zstd.ZstdDecompressor,
}
_MAX_RECORD_BYTES = 1 << 29
_ROS1_MAGIC, _MCAP_MAGIC = b"#ROSBAG V2.0\n", b"\x89MCAP0\r\n"
_ROS1_MESSAGE, _ROS1_CHUNK, _ROS1_CONNECTION = b"\2", b"\5", b"\7"
_MCAP_SCHEMA, _MCAP_CHANNEL, _MCAP_MESSAGE, _MCAP_CHUNK, _MCAP_DATA_END = 3, 4, 5, 6, 15
# The start time, end time, uncompressed size and CRC.
_MCAP_CHUNK_HEADER_BYTES = 28


def read_ros1(path: Path) -> Iterator[SerializedMessage]:
    """Yield the messages of a ROS 1 bag. The format has no end marker, so this always ends with `EOFError`."""
    with path.open("rb") as file:
        if file.read(len(_ROS1_MAGIC)) != _ROS1_MAGIC:
            raise ValueError("not a ROS 1 bag")
        yield from _read_ros1_records(file, {})


def read_mcap(path: Path) -> Iterator[SerializedMessage]:
    """Yield the messages of an MCAP file."""
    with path.open("rb") as file:
        if file.read(len(_MCAP_MAGIC)) != _MCAP_MAGIC:
            raise ValueError("not an MCAP file")
        yield from _read_mcap_records(file, {}, {})


def read_sqlite(path: Path) -> Iterator[SerializedMessage]:
    """Yield the camera messages of a ROS 2 SQLite file, including those in its write-ahead log."""
    mode = "mode=ro" if has_write_ahead_log(path) else "immutable=1"
    uri = f"{path.resolve().as_uri()}?{mode}"
    with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
        # This makes SQLite accept a file that is shorter than its header declares. Nothing is written.
        database.execute("PRAGMA writable_schema = ON")
        topics = {
            int(topic_id): (str(name), type_name)
            for topic_id, name, type_name in database.execute("SELECT id, name, type FROM topics")
            if type_name in (*CAMERA_MESSAGE_TYPES, CAMERA_INFO_TYPE)
        }
        query = (
            "SELECT topic_id, timestamp, data FROM messages NOT INDEXED "
            f"WHERE topic_id IN ({', '.join('?' * len(topics))}) ORDER BY id"
        )
        has_invalid_row = False
        for topic_id, receive_time_ns, data in database.execute(query, list(topics)):
            message = SerializedMessage(*topics[topic_id], False, receive_time_ns, data)
            if message.is_valid:
                yield message
            else:
                has_invalid_row = True
    if has_invalid_row:
        raise ValueError("a row is corrupt")


def has_write_ahead_log(database: Path) -> bool:
    """Return whether a recorder that was killed left its last messages in a log beside `database`."""
    log = database.with_name(f"{database.name}-wal")
    return log.is_file() and log.stat().st_size > 0


def _read_ros1_records(
    file: IO[bytes], connections: dict[bytes, tuple[str, str]]
) -> Iterator[SerializedMessage]:
    while not _is_end_of_chunk(file):
        fields, [size] = _parse_ros1_header(_read_length_prefixed(file)), _read_struct(file, "<I")
        if fields[b"op"] == _ROS1_CHUNK:
            # The records of an uncompressed chunk are read inline, since the last chunk's size may still be 0.
            if fields[b"compression"] != b"none":
                yield from _read_ros1_records(
                    _decompress_chunk(file, fields[b"compression"], size), connections
                )
            continue
        data = _read_exactly(file, size)
        if fields[b"op"] == _ROS1_CONNECTION:
            type_name = _normalize_type_name(_parse_ros1_header(data)[b"type"])
            connections[fields[b"conn"]] = fields[b"topic"].decode(), type_name
        elif fields[b"op"] == _ROS1_MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", fields[b"time"])
            receive_time_ns = seconds * NANOSECONDS_PER_SECOND + nanoseconds
            yield SerializedMessage(*connections[fields[b"conn"]], True, receive_time_ns, data)


def _parse_ros1_header(header: bytes) -> dict[bytes, bytes]:
    position, fields = 0, {}
    while position < len(header):
        end = position + 4 + int.from_bytes(header[position : position + 4], "little")
        name, _, value = header[position + 4 : end].partition(b"=")
        fields[name], position = value, end
    return fields


def _read_mcap_records(
    file: IO[bytes], type_names: dict[int, str], channels: dict[int, tuple[str, str, bool]]
) -> Iterator[SerializedMessage]:
    while not _is_end_of_chunk(file):
        opcode, size = _read_struct(file, "<BQ")
        if opcode == _MCAP_DATA_END:
            return
        if opcode == _MCAP_CHUNK:
            _read_exactly(file, _MCAP_CHUNK_HEADER_BYTES)
            compression, [size] = _read_length_prefixed(file), _read_struct(file, "<Q")
            if compression:
                yield from _read_mcap_records(
                    _decompress_chunk(file, compression, size), type_names, channels
                )
            continue
        record = BytesIO(_read_exactly(file, size))
        if opcode == _MCAP_SCHEMA:
            [schema_id] = _read_struct(record, "<H")
            type_names[schema_id] = _normalize_type_name(_read_length_prefixed(record))
        elif opcode == _MCAP_CHANNEL:
            channel_id, schema_id = _read_struct(record, "<HH")
            topic, encoding = _read_length_prefixed(record).decode(), _read_length_prefixed(record)
            channels[channel_id] = topic, type_names.get(schema_id, ""), encoding == b"ros1"
        elif opcode == _MCAP_MESSAGE:
            channel_id, _, receive_time_ns, _ = _read_struct(record, "<HIQQ")
            yield SerializedMessage(*channels[channel_id], receive_time_ns, record.read())


def _normalize_type_name(name: bytes) -> str:
    """Convert ROS 1's sensor_msgs/Image to ROS 2's sensor_msgs/msg/Image."""
    parts = name.decode().split("/")
    return f"{parts[0]}/msg/{parts[-1]}"


class _ChunkBuffer(BytesIO):
    """A decompressed chunk, which unlike a file may end after any record."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.size = len(content)


def _is_end_of_chunk(file: IO[bytes]) -> bool:
    return isinstance(file, _ChunkBuffer) and file.tell() == file.size


def _decompress_chunk(file: IO[bytes], compression: bytes, size: int) -> _ChunkBuffer:
    """Decompress a chunk, or as much of it as a truncated file contains."""
    compressed = file.read(min(size or _MAX_RECORD_BYTES, _MAX_RECORD_BYTES))
    return _ChunkBuffer(_DECOMPRESSORS[compression]().decompress(compressed, _MAX_RECORD_BYTES))


def _read_length_prefixed(file: IO[bytes]) -> bytes:
    return _read_exactly(file, *_read_struct(file, "<I"))


def _read_struct(file: IO[bytes], struct_format: str) -> tuple[int, ...]:
    return struct.unpack(struct_format, _read_exactly(file, struct.calcsize(struct_format)))


def _read_exactly(file: IO[bytes], size: int) -> bytes:
    if size > _MAX_RECORD_BYTES or len(content := file.read(size)) < size:
        raise EOFError
    return content
