"""The HTTP server. It listens on 127.0.0.1 only, and serves same-origin requests that carry the access token."""

import hmac
import json
import re
import socketserver
import sys
from contextlib import ExitStack
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl, quote

from agriseg_tf.data.bands import find_band_indices
from agriseg_tf.data.unlabelled_index import UNLABELLED_INDEX_FILE
from agriseg_tf.errors import UsageError
from agriseg_tf.io.locks import lock_directory
from agriseg_tf.labeling.access_token import derive_access_token
from agriseg_tf.labeling.annotation_store import AnnotationStore
from agriseg_tf.labeling.frame_records import FrameRecord
from agriseg_tf.labeling.model_prior import ModelPrior
from agriseg_tf.labeling.routes import BINARY_CONTENT_TYPE, ApiRequest, ApiResponse, handle_api_request
from agriseg_tf.labeling.session import LabelingSession
from agriseg_tf.mapping import MappingLike
from agriseg_tf.models import SegmentationModel
from agriseg_tf.ops import library

MAX_BODY_BYTES = 64 << 20

# Any port is accepted, because an SSH tunnel may expose the server on another one.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")
_STATIC_CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_COMMON_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class LabelServer(socketserver.ThreadingTCPServer):
    """Serves the labeling pages for one dataset.

    Args:
        store: The dataset.
        model: The model whose predictions are the initial proposals.
        port: The TCP port, or 0 for any free one.
        mapping: The dataset class for each class of `model`. Classes that it omits are matched by name.
        corrected: Whether the frames are undistorted, for frames that have lost their metadata.

    Raises:
        UsageError: If `port` is in use, the dataset is already being served, or no class of `model` matches.

    Example:
        with LabelServer(AnnotationStore("frames/")) as server:
            print(server.url)
            server.serve_forever()
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(
        self,
        store: AnnotationStore,
        model: SegmentationModel | None = None,
        port: int = 0,
        *,
        mapping: MappingLike | None = None,
        corrected: bool | None = None,
    ) -> None:
        library.load_op_library()
        if prior := None if model is None else ModelPrior(model, mapping, corrected):
            prior.validate_classes(store.classes)
            if prior.model.bands:
                find_band_indices(store.bands, prior.model.bands, store.root)
        self.access_token = derive_access_token(store.key)
        self.static_files = _read_static_files()
        super().__init__(("127.0.0.1", port), _LabelRequestHandler, bind_and_activate=False)
        with ExitStack() as exit_stack:
            exit_stack.enter_context(self.socket)
            _lock_dataset(store, exit_stack)
            self._bind_and_listen(port)
            # Images added since the last run would otherwise be reported as missing masks until the next edit.
            if (store.root / UNLABELLED_INDEX_FILE).exists():
                store.update_unlabeled_index()
            self.session = LabelingSession(store, prior)
            exit_stack.callback(self.session.close)
            self._exit_stack = exit_stack.pop_all()

    @property
    def url(self) -> str:
        """The URL of the painting page, including the access token."""
        return f"http://127.0.0.1:{self.server_address[1]}/{self.access_token}/"

    @property
    def query_url(self) -> str:
        """The URL of the question page."""
        return f"{self.url}ask.html"

    def get_frame_url(self, frame: FrameRecord) -> str:
        """Return the URL that opens `frame` in the painting page."""
        return f"{self.url}#{quote(frame.name, errors='replace')}"

    def server_close(self) -> None:
        self._exit_stack.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def _bind_and_listen(self, port: int) -> None:
        try:
            self.server_bind()
            self.server_activate()
        except OSError as error:
            raise UsageError(
                f"Port {port} cannot be used: {error.strerror}. Choose another with `port`."
            ) from error


def _read_static_files() -> dict[str, ApiResponse]:
    files = {
        file.name: ApiResponse(file.read_bytes(), _STATIC_CONTENT_TYPES[suffix])
        for file in resources.files(__package__).joinpath("static").iterdir()
        if (suffix := file.name.rpartition(".")[2]) in _STATIC_CONTENT_TYPES
    }
    return files | {"": files["index.html"]}


def _lock_dataset(store: AnnotationStore, exit_stack: ExitStack) -> None:
    """Exclude a second server, which would overwrite this one's edits."""
    try:
        exit_stack.enter_context(lock_directory(store.root, "label", wait=False))
    except UsageError as error:
        raise UsageError(
            f"{store.root} is being labelled already. Open that page in another tab, or stop its server."
        ) from error


class _LabelRequestHandler(BaseHTTPRequestHandler):
    server: LabelServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        response = self._create_response()
        headers = _COMMON_HEADERS | {
            "Content-Type": response.content_type,
            "Content-Length": str(len(response.body)),
        }
        if response.metadata:
            headers["Agriseg-Metadata"] = json.dumps(response.metadata)
        if response.status != HTTPStatus.OK:
            # The body of a rejected request may be unread, so the connection cannot be reused.
            headers["Connection"] = "close"
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _is_same_origin(self) -> bool:
        """Return whether the request comes from our pages or is a navigation, such as a link in a report."""
        host = self.headers.get("Host", "")
        is_navigation = self.command == "GET" and self.headers.get("Sec-Fetch-Dest") == "document"
        return (
            _LOOPBACK_HOST.fullmatch(host) is not None
            and self.headers.get("Origin") in (None, f"http://{host}")
            and (self.headers.get("Sec-Fetch-Site") in (None, "none", "same-origin") or is_navigation)
        )

    def _create_response(self) -> ApiResponse:
        if not self._is_same_origin():
            return ApiResponse.from_error(
                HTTPStatus.FORBIDDEN, "Only the labelling pages may use this server."
            )
        static_files = self.server.static_files
        path, _, query = self.path.partition("?")
        token, separator, path = path.removeprefix("/").partition("/")
        if not separator or not hmac.compare_digest(token.encode(), self.server.access_token.encode()):
            if (self.command, self.path) == ("GET", "/token_redirect.js"):
                return static_files["token_redirect.js"]
            return static_files["unauthorized.html"]._replace(status=HTTPStatus.FORBIDDEN)
        if self.command == "GET" and path in static_files:
            return static_files[path]
        request = ApiRequest(self.command, path, dict(parse_qsl(query)), self._read_body)
        return handle_api_request(self.server.session, request)

    def _read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "")
        # A cross-origin form cannot send this content type, and a cross-origin script would need a CORS preflight.
        if self.headers.get("Content-Type") != BINARY_CONTENT_TYPE or not re.fullmatch("[0-9]{1,12}", length):
            raise UsageError(f"A request body must be {BINARY_CONTENT_TYPE}, with a Content-Length.")
        if int(length) > MAX_BODY_BYTES:
            raise UsageError(f"The request body has {length} bytes, but the limit is {MAX_BODY_BYTES}.")
        body = self.rfile.read(int(length))
        if len(body) < int(length):
            raise UsageError(f"The request body ended after {len(body)} of {length} bytes.")
        return body
