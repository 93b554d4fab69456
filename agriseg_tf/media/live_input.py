"""Opening a URL, a camera device or a pipe with FFmpeg, and explaining failures without exposing credentials."""

import errno
import math
import os
import re
import select
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

import av

from agriseg_tf.errors import UsageError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.tls import TLS_OPTION_NAMES, HlsFetcher, find_certificate_error, get_default_tls_options
from agriseg_tf.media.video.reader import ALLOWED_DEMUXERS

POLL_INTERVAL_SECONDS = 0.1

URL_PATTERN = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_HLS_PATTERN = re.compile(r"https?://[^?#]*\.m3u8($|[?#])", re.IGNORECASE)
# By default FFmpeg probes 5 s of a stream before it returns the first frame.
_LOW_LATENCY_OPTIONS = {"analyzeduration": "300000", "fpsprobesize": "0"}
_PERMANENT_ERRORS = (
    av.HTTPUnauthorizedError,
    av.HTTPForbiddenError,
    av.ProtocolNotFoundError,
    av.OptionNotFoundError,
    PermissionError,
    ValueError,
)


class ConnectionFailure(NamedTuple):
    """Why a connection ended, as a clause for messages, and whether retrying it is pointless."""

    reason: str
    is_permanent: bool = False


TIMEOUT_FAILURE = ConnectionFailure("no data arrived before the timeout")


class LiveInput:
    """The address of a live source, which can be opened repeatedly.

    Args:
        address: A URL, a camera device, a named pipe, or "-" for standard input.
        options: FFmpeg demuxer and protocol options, which override the defaults.

    Attributes:
        name: Identifies the source in messages. Of a URL it has only the scheme, host and port.
        stem: The base name of output files.
    """

    def __init__(self, address: PathLike, options: Mapping[str, str]) -> None:
        self._address, self._options = os.fspath(address), {key: str(value) for key, value in options.items()}
        self.is_url, self.is_hls = (
            bool(URL_PATTERN.match(self._address)),
            bool(_HLS_PATTERN.match(self._address)),
        )
        self.is_pipe = self._address == "-" or (not self.is_url and Path(address).is_fifo())
        if self.is_url:
            self.name, self.stem = _get_redacted_names(self._address)
        elif self._address == "-":
            self.name, self.stem = "Standard input", "stdin"
        else:
            self.name, self.stem = self._address, Path(address).stem
        if "ca_file" in self._options and not Path(self._options["ca_file"]).is_file():
            raise UsageError(f"The `input_options` entry ca_file={self._options['ca_file']} is not a file.")

    @contextmanager
    def open_container(
        self, open_timeout: float, read_timeout: float, is_stopping: Callable[[], bool]
    ) -> Iterator[av.container.InputContainer]:
        """Open the source. The timeouts are in seconds, and `is_stopping` ends a read from a pipe."""
        with ExitStack() as stack:
            if self.is_pipe:
                descriptor = (
                    os.dup(0) if self._address == "-" else os.open(self._address, os.O_RDONLY | os.O_NONBLOCK)
                )
                stack.callback(os.close, descriptor)
                reader = _InterruptiblePipeReader(descriptor, is_stopping)
                if not reader.wait_until_readable(open_timeout):
                    raise TimeoutError
                defaults = _LOW_LATENCY_OPTIONS | {"format_whitelist": ALLOWED_DEMUXERS}
                container = av.open(reader, "r", options=defaults, container_options=self._options)
            elif self.is_url:
                container = self._open_url(open_timeout, read_timeout)
            elif sys.platform == "linux":
                container = av.open(
                    self._address,
                    "r",
                    "v4l2",
                    container_options=self._options,
                    timeout=(open_timeout, read_timeout),
                )
            else:
                raise UsageError(
                    f"{self.name} is a device, which can be read only on Linux. Pipe it in through FFmpeg."
                )
            with container:
                yield container

    def describe_error(self, error: av.FFmpegError | OSError) -> ConnectionFailure:
        """Classify an error of `open_container`. FFmpeg's full message is not used, since it contains the URL."""
        if isinstance(error, HTTPError):
            is_denied = error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            return ConnectionFailure(f"server returned {error.code}", is_denied)
        if isinstance(error, av.ExitError | TimeoutError):
            return TIMEOUT_FAILURE
        may_be_tls_error = self.is_url and (error.errno == errno.EIO or isinstance(error, URLError))
        if may_be_tls_error and (cause := find_certificate_error(self._address, self._options)):
            return ConnectionFailure(
                f"its TLS certificate is not trusted ({cause}). To trust a camera's self-signed certificate, "
                "pass ca_file=CERTIFICATE.pem in `input_options`",
                is_permanent=True,
            )
        if isinstance(error, URLError) and isinstance(error.reason, OSError):
            error = error.reason
        # An RTSP server that is starting or stopping may close the connection in the middle of a response.
        is_interrupted_rtsp = isinstance(error, av.InvalidDataError) and self._is_rtsp()
        is_permanent = isinstance(error, _PERMANENT_ERRORS) or error.errno in (errno.ENOTTY, errno.ENODEV)
        return ConnectionFailure(
            (error.strerror or str(error)).lower(), is_permanent and not is_interrupted_rtsp
        )

    def _is_rtsp(self) -> bool:
        return self._address.lower().startswith("rtsp")

    def _open_url(self, open_timeout: float, read_timeout: float) -> av.container.InputContainer:
        defaults = _LOW_LATENCY_OPTIONS | get_default_tls_options()
        timeout = open_timeout, read_timeout
        if self.is_hls and self._address.lower().startswith("https"):
            fetcher = HlsFetcher(self._address, self._options, read_timeout)
            options = {key: value for key, value in self._options.items() if key not in TLS_OPTION_NAMES}
            # FFmpeg can reuse only the connections that it opened itself.
            defaults |= {"http_persistent": "0", "http_multiple": "0"}
            return av.open(
                fetcher.playlist_url, "r", "hls", defaults, options, timeout=timeout, io_open=fetcher
            )
        if self._is_rtsp():
            # Over UDP, a busy computer drops parts of frames.
            defaults |= {"rtsp_flags": "prefer_tcp"}
        return av.open(self._address, "r", options=defaults, container_options=self._options, timeout=timeout)


class _InterruptiblePipeReader:
    """A file object for FFmpeg, whose own reads from a pipe cannot be interrupted."""

    def __init__(self, descriptor: int, is_stopping: Callable[[], bool]) -> None:
        self._descriptor, self._is_stopping = descriptor, is_stopping

    def read(self, size: int) -> bytes:
        return os.read(self._descriptor, size) if self.wait_until_readable(math.inf) else b""

    def wait_until_readable(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self._is_stopping() and time.monotonic() < deadline:
            if select.select([self._descriptor], [], [], POLL_INTERVAL_SECONDS)[0]:
                return True
        return False


def _get_redacted_names(url: str) -> tuple[str, str]:
    """Return a name and a file stem from the host alone. Cameras also take passwords in the path and query."""
    scheme = url.partition(":")[0]
    with suppress(ValueError):
        parts = urlsplit(url)
        # An @ after the netloc suggests a password with a delimiter in it, part of which was parsed as the host.
        if parts.hostname and url.count("@") == parts.netloc.count("@"):
            host = parts.hostname + (f":{parts.port}" if parts.port else "")
            return f"{scheme}://{host}", re.sub(r"[^\w.-]+", "_", host).strip("._") or "camera"
    return f"The {scheme} source", "camera"
