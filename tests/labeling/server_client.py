"""A labeling server in a thread, with an HTTP client for it."""

import http.client
import json
import socket
import threading
import time
from contextlib import suppress

import numpy as np

from agriseg_tf.labeling import LabelServer
from agriseg_tf.labeling.annotation_store import UNLABELED

FRAME_SIZE = 120, 160


def wait_until(condition, timeout=120, interval=0.03):
    """Poll `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(interval)
    return result


class ServerClient:
    """Frames are addressed by their index in the store."""

    def __init__(self, store, **options):
        self.store, self.server = store, LabelServer(store, **options)
        self.url, self.port, self.frame_keys = (
            self.server.url,
            self.server.server_address[1],
            list(store.frames),
        )
        self._connections = []
        self.server.verify_request = lambda connection, _: self._connections.append(connection) or True
        threading.Thread(target=self.server.serve_forever, args=(0.02,)).start()

    def stop_server(self):
        """Also drops the open connections, as the end of the process would."""
        self.server.shutdown()
        self.server.server_close()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def send_request(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        default_headers = {"Content-Type": "application/octet-stream"}
        connection.request("GET" if body is None else "POST", path, body, default_headers | (headers or {}))
        response = connection.getresponse()
        result = response.status, response.read()
        connection.close()
        return result

    def call_api(self, path, body=None, headers=None):
        return self.send_request(f"/{self.server.access_token}/api/{path}", body, headers)

    def fetch_json(self, path, body=None):
        status, content = self.call_api(path, body)
        assert status == 200, content
        return json.loads(content)

    def call_frame_api(self, frame_index, resource, body=None, headers=None):
        return self.call_api(f"frames/{self.frame_keys[frame_index]}/{resource}", body, headers)

    def send_edit(self, frame_index, runs, resource="paint", headers=None):
        return self.call_frame_api(frame_index, resource, np.array(runs, "<u4").tobytes(), headers)

    def send_answers(self, frame_index, answers):
        """`answers` maps (y, x) to a label."""
        runs = [[y * FRAME_SIZE[1] + x, 1, UNLABELED, label] for (y, x), label in answers.items()]
        assert self.send_edit(frame_index, runs)[0] == 200

    def fetch_map(self, frame_index, resource="labels"):
        status, body = self.call_frame_api(frame_index, resource)
        assert status == 200, body
        return np.repeat(*np.frombuffer(body, "<u4").reshape(-1, 2).T).reshape(FRAME_SIZE)

    def fetch_all_labels(self):
        return np.array([self.fetch_map(index) for index in range(len(self.frame_keys))])
