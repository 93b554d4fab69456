"""The access token in the page's URL, which keeps other accounts on the same computer out."""

import hmac
import os
import secrets
from contextlib import suppress

from agriseg_tf.pipeline.cache import get_cache_directory

_KEY_BYTES = 32


def derive_access_token(dataset_key: str) -> str:
    """Return the token for this account and `dataset_key`. It is stable, so open tabs work after a restart."""
    return hmac.new(_load_account_key(), dataset_key.encode(), "sha256").hexdigest()[:32]


def _load_account_key() -> bytes:
    """Read or create the key file. If it cannot be private to this account, return a key for this process only."""
    path, new_key = get_cache_directory() / f"labelling-{os.getuid()}.key", secrets.token_bytes(_KEY_BYTES)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:
                if status.st_size == _KEY_BYTES:
                    return file.read()
                file.write(new_key)
                file.truncate()
    return new_key
