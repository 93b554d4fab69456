"""TLS for live sources, verified against the system's certificates.

PyAV's wheels bundle a GnuTLS that looks for certificates only at Red Hat's path, so FFmpeg is given Python's.
"""

import socket
import ssl
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

#: The FFmpeg options that `create_ssl_context` applies.
TLS_OPTION_NAMES = "ca_file", "tls_verify"

_DEFAULT_PORTS = {"https": 443, "rtsps": 322, "rtmps": 443}
_HANDSHAKE_TIMEOUT_SECONDS = 2


def get_default_tls_options() -> dict[str, str]:
    """Return the FFmpeg options that select the system's CA bundle, or the one that `SSL_CERT_FILE` names."""
    ca_file = ssl.get_default_verify_paths().cafile
    return {"ca_file": ca_file} if ca_file else {}


def create_ssl_context(options: Mapping[str, str]) -> ssl.SSLContext:
    """Return a context that verifies certificates as FFmpeg does under `options`."""
    context = ssl.create_default_context(cafile=options.get("ca_file"))
    # GnuTLS accepts certificates that lack optional extensions, as those of cameras often do.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if options.get("tls_verify", "1").lower() in ("0", "false", "no", "off"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def find_certificate_error(url: str, options: Mapping[str, str]) -> str | None:
    """Repeat the handshake with `url`, and return why its certificate is invalid. FFmpeg reports only EIO."""
    try:
        parts = urlsplit(url)
        if parts.scheme in _DEFAULT_PORTS and parts.hostname:
            address = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
            with socket.create_connection(address, _HANDSHAKE_TIMEOUT_SECONDS) as connection:
                create_ssl_context(options).wrap_socket(connection, server_hostname=parts.hostname).close()
    except ssl.SSLCertVerificationError as error:
        return error.verify_message.rstrip(".")
    except OSError, ValueError:
        pass
    return None


class HlsFetcher:
    """An `io_open` callback that fetches an HTTPS playlist and its segments.

    FFmpeg's HLS demuxer does not pass `ca_file` on to the connections that it opens.

    Args:
        url: The playlist, with any credentials.
        options: FFmpeg's TLS options.
        timeout: The socket timeout in seconds.

    Attributes:
        playlist_url: `url` after redirects and without credentials, which is the base of relative segment URLs.
    """

    def __init__(self, url: str, options: Mapping[str, str], timeout: float) -> None:
        parts = urlsplit(url)
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        if parts.username:
            passwords.add_password(
                None, urljoin(url, "/"), unquote(parts.username), unquote(parts.password or "")
            )
        self._timeout = timeout
        self._opener = urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=create_ssl_context(options)),
            urllib.request.HTTPCookieProcessor(),
            urllib.request.HTTPBasicAuthHandler(passwords),
        )
        with self(url, 0, {}) as response:
            self.playlist_url: str = response.url

    def __call__(self, url: str, flags: int, options: dict[str, str]) -> Any:
        if not url.lower().startswith(("https://", "http://")):
            raise OSError("the playlist refers to an encrypted segment or to a URL that is not HTTP")
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options.get('offset', 0)}-{int(options['end_offset']) - 1}"
        try:
            return self._opener.open(urllib.request.Request(url, headers=headers), timeout=self._timeout)
        except HTTPException:
            # The original message may contain the URL.
            raise OSError("the URL or the server's response is invalid") from None
