import os
import shutil
import socket
import threading
import time
from contextlib import closing, contextmanager
from itertools import islice

import av
import pytest

from agriseg_tf.errors import DataError
from agriseg_tf.media import live_source
from agriseg_tf.media.live_source import LiveSource, is_live_address
from tests.helpers.media_server import HOST, create_certificate, publish_stream, run_media_server, wait_until
from tests.helpers.video_factory import create_video, read_frame_index

NO_B_FRAMES = {"x264-params": "keyint=5:scenecut=0:bframes=0"}


@pytest.fixture(autouse=True)
def disable_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)


@pytest.fixture(scope="module")
def media_server(tmp_path_factory):
    """Yield the ports of a running mediamtx, and the path of its certificate."""
    if not shutil.which("mediamtx"):
        pytest.skip("install mediamtx to test RTSP and HLS")
    directory = tmp_path_factory.mktemp("mediamtx")
    certificate, key = create_certificate(directory)
    with run_media_server(directory, certificate, key) as ports:
        yield ports, certificate


@contextmanager
def serve_http(*bodies, status=b"200 OK"):
    """Yield a loopback port that answers each connection with the next of `bodies`, and then refuses."""
    with socket.create_server((HOST, 0)) as server:

        def serve_connections():
            for body in bodies:
                with server.accept()[0] as client:
                    client.recv(4096)
                    client.sendall(b"HTTP/1.0 " + status + b"\r\n\r\n" + body)
            # The socket stays bound, so that no other process gets the port.
            server.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=serve_connections, daemon=True).start()
        yield server.getsockname()[1]


def create_pipe(directory, content):
    os.mkfifo(directory / "pipe")
    threading.Thread(target=(directory / "pipe").write_bytes, args=[content], daemon=True).start()
    return directory / "pipe"


def read_indices(source, count=None):
    with closing(source.read_frames()) as frames:
        return [read_frame_index(image) for _, image in islice(frames, count)]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.ts", "libx264"), ("a.h264", "libx264"), ("a.mjpeg", "mjpeg")]
)
def test_slow_consumer_gets_the_newest_frame(tmp_path, name, codec):
    source = LiveSource(create_pipe(tmp_path, create_video(tmp_path / name, 40, codec=codec).read_bytes()))
    frames = source.read_frames()
    received = [next(frames)]
    source.receiver_thread.join()
    received += frames
    assert len(received) <= 2 and read_frame_index(received[-1].image) == 39
    assert source.dropped_frame_count == 40 - len(received)
    assert source.lost_frame_count == 0 and source.corruption_warning is None


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.flv", "a.h264"])
def test_frames_lost_in_a_corrupt_pipe_are_counted(tmp_path, name):
    path = create_video(tmp_path / name, 20, options=NO_B_FRAMES)
    content = bytearray(path.read_bytes())
    with av.open(path) as container:
        start, end = [packet.pos for packet in container.demux() if packet.size][10:12]
    start, end = start + (end - start) // 2, end - 8
    content[start:end] = bytes(end - start)
    messages = []
    source = LiveSource(create_pipe(tmp_path, content), messages.append)
    decoded_count = len(read_indices(source)) + source.dropped_frame_count
    assert source.lost_frame_count == 20 - decoded_count > 0
    assert f"{source.lost_frame_count} of its frames" in (source.corruption_warning or messages[0])


def test_frames_missing_from_a_pipe_are_counted(tmp_path):
    path = create_video(tmp_path / "a.ts", 20, options=NO_B_FRAMES)
    with av.open(path) as container:
        positions = [packet.pos for packet in container.demux() if packet.size]
    content, messages = path.read_bytes(), []
    source = LiveSource(
        create_pipe(tmp_path, content[: positions[5]] + content[positions[10] :]), messages.append
    )
    decoded_count = len(read_indices(source)) + source.dropped_frame_count
    assert source.lost_frame_count == 20 - decoded_count >= 5
    assert source.corruption_warning or messages


def test_lost_connection_is_retried_without_exposing_the_password(tmp_path, monkeypatch):
    monkeypatch.setattr(live_source, "RETRY_INTERVAL_SECONDS", 0.01)
    bodies = [create_video(tmp_path / "a.ts", 10, first_index=index).read_bytes() for index in (0, 10)]
    messages = []

    def record_status(message):
        messages.append(message)
        if len(messages) == 2:
            monkeypatch.setattr(live_source, "RECONNECT_TIMEOUT_SECONDS", 0)

    with serve_http(bodies[0], b"", bodies[1]) as port:
        source = LiveSource(f"http://me:s3cret@{HOST}:{port}/s3cret/video?password=s3cret", record_status)
        times, images = zip(*source.read_frames(), strict=True)
    assert read_frame_index(images[-1]) == 19 and list(times) == sorted(set(times))
    assert ["was lost" in message for message in messages] == [True, False, True]
    assert "did not reconnect" in source.corruption_warning
    with (
        serve_http(b"no video", status=b"200 OK\r\nContent-Length: 8") as port,
        pytest.raises(DataError, match="gave no frame") as raised,
    ):
        read_indices(LiveSource(f"http://me:s3cret@{HOST}:{port}/"))
    assert "s3cret" not in repr([messages, source.corruption_warning, source.name, source.stem, raised.value])
    assert raised.value.__context__ is None


def test_denied_access_is_not_retried():
    with serve_http(b"", status=b"403 Forbidden") as port, pytest.raises(DataError, match="403"):
        read_indices(LiveSource(f"http://{HOST}:{port}/", pytest.fail))


@pytest.mark.parametrize(
    "url",
    ["rtsp://me:1/s3cret@cam/", "rtsp://me:s3cret#@cam", "rtsp://cam/?password=x@s3cret", "rtsp://me:s3cret"],
)
def test_password_with_delimiters_is_not_shown_as_the_host(url):
    source = LiveSource(url)
    assert "s3cret" not in source.name + source.stem and "me" not in source.name.replace("camera", "")


def test_file_at_a_url_is_read_once(tmp_path):
    with serve_http(create_video(tmp_path / "a.mkv", 5).read_bytes()) as port:
        source = LiveSource(f"http://{HOST}:{port}/a.mkv", lambda _: source.stop())
        assert read_indices(source)[-1] == 4 and source.corruption_warning is None


def test_pipe_without_a_writer_and_non_camera_device_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(live_source, "CONNECT_TIMEOUT_SECONDS", 0.1)
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", os.devnull):
        assert is_live_address(path)
        with pytest.raises(DataError, match=f"{path} gave no frame"):
            read_indices(LiveSource(path))


@pytest.mark.parametrize("frame_count", [0, 10])
def test_camera_gets_its_options_and_times_out_in_a_blocking_read(tmp_path, monkeypatch, frame_count):
    content = create_video(tmp_path / "a.ts", 10, options=NO_B_FRAMES).read_bytes() if frame_count else b""
    calls, is_released, open_container = [], threading.Event(), av.open

    class BlockingCamera:
        def __init__(self):
            self.chunks = [content] if content and len(calls) == 1 else []

        def read(self, size):
            if self.chunks:
                return self.chunks.pop()
            is_released.wait()
            return b""

    def open_camera(address, mode, format_name, container_options, timeout):
        calls.append((address, format_name, container_options))
        options = {"analyzeduration": "100000", "fpsprobesize": "0"}
        return open_container(BlockingCamera(), mode, "mpegts", options, buffer_size=1 << 20)

    monkeypatch.setattr(av, "open", open_camera)
    for name in ("CONNECT_TIMEOUT_SECONDS", "READ_TIMEOUT_SECONDS", "RECONNECT_TIMEOUT_SECONDS"):
        monkeypatch.setattr(live_source, name, 1)
    options, messages = {"video_size": "1280x720", "input_format": "mjpeg"}, []
    source = LiveSource(os.devnull, messages.append, options)
    try:
        if frame_count:
            assert read_indices(source) and "timeout" in messages[0]
            assert "did not reconnect" in source.corruption_warning
        else:
            with pytest.raises(DataError, match="timeout"):
                read_indices(source)
    finally:
        is_released.set()
    assert calls[0] == (os.devnull, "v4l2", options)


@pytest.mark.slow
def test_rtsp_stream_is_awaited_and_a_stall_is_detected_once_the_timeout_expires(media_server, monkeypatch):
    timeout = 2
    monkeypatch.setattr(live_source, "READ_TIMEOUT_SECONDS", timeout)
    url, messages, frame_times = f"rtsp://{HOST}:{media_server[0].rtsp}/late", [], []
    source = LiveSource(url, lambda message: messages.append((message, time.monotonic())))
    consumer = threading.Thread(
        target=lambda: frame_times.extend(time.monotonic() for _ in source.read_frames())
    )
    consumer.start()
    try:
        wait_until(lambda: messages)
        with publish_stream(url) as is_stalled:
            wait_until(lambda: len(frame_times) > 3)
            is_stalled.set()
            wait_until(lambda: len(messages) == 2)
            detection_delay = messages[1][1] - frame_times[-1]
            is_stalled.clear()
            wait_until(lambda: len(messages) >= 3)
            source.stop()
    finally:
        source.stop()
        consumer.join()
    for (message, _), expected in zip(messages, ["404", "timeout", "reconnected"], strict=False):
        assert expected in message
    # FFmpeg's own timeout takes twice as long.
    assert detection_delay < 2 * timeout


@pytest.mark.slow
@pytest.mark.parametrize(
    "url_template", ["rtsps://{0}:{1.rtsps}/tls", "https://{0}:{1.https}/tls/index.m3u8"]
)
def test_tls_uses_the_system_certificates_and_names_an_untrusted_one(media_server, monkeypatch, url_template):
    ports, certificate = media_server
    url = url_template.format(HOST, ports)
    with publish_stream(f"rtsp://{HOST}:{ports.rtsp}/tls"):
        with pytest.raises(DataError, match=r"certificate is not trusted \(self.signed"):
            read_indices(LiveSource(url))
        for options in ({"ca_file": str(certificate)}, {"tls_verify": "0"}):
            assert len(read_indices(LiveSource(url, input_options=options), 1)) == 1
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        source = LiveSource(url)
        indices = read_indices(source, 4)
        assert len(indices) == 4 and indices == sorted(set(indices)) and source.corruption_warning is None
