"""Load pretrained weights from the Hugging Face hub or a local directory."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import tensorflow as tf
from safetensors import SafetensorError
from safetensors.numpy import load_file

from agriseg_tf.errors import DataError
from agriseg_tf.io.paths import PathLike

_WEIGHTS_FILE = "model.safetensors"
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255


class DownloadError(DataError):
    """Pretrained weights are not in the cache and cannot be downloaded. The cause is the hub client's error."""


def standardize_images(images: tf.Tensor) -> tf.Tensor:
    """Standardise float RGB from 0 to 255 with ImageNet's channel means and standard deviations."""
    return tf.nn.bias_add(images, -_IMAGENET_MEAN) * (1 / _IMAGENET_STD)


@contextmanager
def open_checkpoint(
    source: PathLike, architecture: str, revision: str | None = None
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the arrays of a weights file by name, for the block to assign.

    Args:
        source, revision: As for `fetch_weights_file`.
        architecture: The expected architecture's name, for error messages.

    Raises:
        DataError: If the file cannot be fetched or read, or the block finds an array missing or of the wrong shape.
    """
    path = fetch_weights_file(os.fspath(source), revision)
    try:
        yield load_file(path)
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        is_corrupt_download = isinstance(error, SafetensorError) and not Path(source).exists()
        advice = f". Remove {path.resolve()} to download it again." if is_corrupt_download else ""
        raise DataError(f"{path} does not hold the weights of {architecture}: {error}{advice}") from error


def fetch_weights_file(source: str, revision: str | None = None) -> Path:
    """Return the path of a weights file, downloading it if it is not in the hub's cache.

    Args:
        source: A local file, a directory with `model.safetensors`, or a hub model's name.
        revision: The hub commit, or None for the main branch. No other commit is ever substituted.

    Raises:
        DataError: If a directory has no weights file, or the download fails.
    """
    if Path(source).exists():
        path = Path(source) / _WEIGHTS_FILE if Path(source).is_dir() else Path(source)
        if not path.is_file():
            raise DataError(
                f"{source} holds no {_WEIGHTS_FILE}. Copy that file from the model's page on the hub."
            )
        return path
    if cached_path := find_cached_weights(source, revision):
        return cached_path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, _WEIGHTS_FILE, revision=revision))
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library it uses.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise DataError(
                f"The pretrained weights '{source}' cannot be saved in the hub's cache: {error}. "
                "Fix that, or set HF_HOME to another directory."
            ) from error
        raise DownloadError(
            f"The pretrained weights '{source}' are not a local directory, are not in the cache, and could not be "
            f"downloaded ({type(error).__name__}). Connect and try again, or copy https://huggingface.co/"
            f"{source}/resolve/{revision or 'main'}/{_WEIGHTS_FILE} into a directory and pass that as `weights`. "
            '`backbone="paper"` needs no download.'
        ) from error


def find_cached_weights(source: str, revision: str | None = None) -> Path | None:
    """Return the path of a hub model's weights file at `revision` in the hub's cache, or None if it is absent."""
    # Imported here because the import is slow, and loading a saved model does not need it.
    from huggingface_hub import try_to_load_from_cache

    # A mistyped path is not a valid hub name.
    with suppress(ValueError):
        if isinstance(path := try_to_load_from_cache(source, _WEIGHTS_FILE, revision=revision), str):
            return Path(path)
    return None
