"""A mock of the model hub on loopback, whose downloads can stall or be cut off."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

NEWEST_COMMIT = "f" * 40


class MockHub(ThreadingHTTPServer):
    """Serves `content` as every file of every model.

    Attributes:
        failure_mode: None, "stall" (sends half the file, then waits for `release`) or "break" (half, then disconnects).
        requested_paths: The path of each request.
        downloading: Set once a download has begun.
    """

    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.content, self.failure_mode, self.requested_paths = content, None, []
        self.downloading, self.release = threading.Event(), threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        revision = self.path.split("/")[-2]
        self.send_response(200)
        self.send_header("X-Repo-Commit", NEWEST_COMMIT if revision == "main" else revision)
        self.send_header("ETag", hashlib.sha256(self.server.content).hexdigest())
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()

    def do_GET(self):
        hub, failure_mode = self.server, self.server.failure_mode
        self.do_HEAD()
        half = len(hub.content) // 2
        with suppress(ConnectionError):
            self.wfile.write(hub.content[:half])
            hub.downloading.set()
            if failure_mode == "stall":
                hub.release.wait()
            if failure_mode != "break":
                self.wfile.write(hub.content[half:])

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub(cache, content=b"weights", *, timeout=60):
    """Yield a `MockHub` that this process's hub client uses, with `cache` as its cache directory.

    The client times out after `timeout` seconds without data, and does not sleep between retries.
    """
    with MockHub(content) as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        download = partial(file_download.hf_hub_download, endpoint=f"http://127.0.0.1:{hub.server_port}")
        patch.setattr(huggingface_hub, "hf_hub_download", partial(download, token=False))
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", timeout)
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
        patch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield hub
        finally:
            hub.release.set()
            hub.shutdown()
