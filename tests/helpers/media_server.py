"""A real RTSP and HLS server (mediamtx) on loopback, and a camera that publishes to it."""

import json
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import NamedTuple

import av

from tests.helpers.video_factory import create_indexed_image

HOST = "127.0.0.1"


class ServerPorts(NamedTuple):
    rtsp: int
    rtsps: int
    https: int


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def create_certificate(directory):
    """Write a self-signed certificate for HOST, and return the paths of the certificate and its key."""
    certificate, key = directory / "server.crt", directory / "server.key"
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=test camera"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-addext", f"subjectAltName=IP:{HOST}", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@contextmanager
def run_media_server(directory, certificate, key):
    """Run mediamtx with every listener on HOST, and yield its ports."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in ServerPorts._fields]
        ports = ServerPorts(*(each.getsockname()[1] for each in sockets))
    config = dict.fromkeys(("rtmp", "webrtc", "srt"), False) | {
        "rtspTransports": ["tcp"],
        "rtspEncryption": "optional",
        "rtspAddress": f"{HOST}:{ports.rtsp}",
        "rtspsAddress": f"{HOST}:{ports.rtsps}",
        "rtspServerCert": str(certificate),
        "rtspServerKey": str(key),
        "hlsAddress": f"{HOST}:{ports.https}",
        "hlsEncryption": True,
        "hlsServerCert": str(certificate),
        "hlsServerKey": str(key),
        "hlsVariant": "mpegts",
        "hlsSegmentDuration": "500ms",
        "readTimeout": "60s",
        "paths": {"all_others": {}},
    }
    config_path, log_path = directory / "mediamtx.yml", directory / "mediamtx.log"
    config_path.write_text(json.dumps(config))
    with (
        log_path.open("wb") as log,
        subprocess.Popen(["mediamtx", config_path], cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(
                lambda: (
                    process.poll() is not None or all(f":{port}" in log_path.read_text() for port in ports)
                )
            )
            assert process.poll() is None, log_path.read_text()
            yield ports
        finally:
            process.terminate()


@contextmanager
def publish_stream(url, fps=20):
    """Publish indexed frames in real time. Yields an event that stalls the stream while it is set."""
    is_stalled, is_stopped = threading.Event(), threading.Event()

    def publish_frames():
        with av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as container:
            stream = container.add_stream(
                "libx264", fps, {"g": "5", "tune": "zerolatency", "preset": "ultrafast"}
            )
            stream.codec_context.height, stream.codec_context.width = 72, 128
            for index in count():
                if is_stopped.wait(1 / fps):
                    return
                if not is_stalled.is_set():
                    frame = av.VideoFrame.from_ndarray(create_indexed_image(index))
                    frame.pts = index
                    container.mux(stream.encode(frame))

    thread = threading.Thread(target=publish_frames, daemon=True)
    thread.start()
    try:
        yield is_stalled
    finally:
        is_stopped.set()
        thread.join()
