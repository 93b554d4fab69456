"""Lazy loading of the compiled op library."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from agriseg_tf.ops.argument_conversion import create_argument_error

LIBRARY_PATH = Path(__file__).with_name("_agriseg_ops.so")


@functools.cache
def load_op_library() -> ModuleType:
    """Register the compiled ops with TensorFlow.

    Returns:
        The module of raw op wrappers.

    Raises:
        ImportError: If the library is missing or fails to load.
    """
    try:
        return tf.load_op_library(str(LIBRARY_PATH))
    except tf.errors.NotFoundError as error:
        cause = f"does not load ({error.message})" if LIBRARY_PATH.exists() else "is missing"
        raise ImportError(
            f"The library of compiled ops, {LIBRARY_PATH}, {cause}. To rebuild it, install a C++17 compiler, then "
            "run `python setup.py build_ext --inplace` in a checkout, or install the package again with "
            "`pip install --force-reinstall --no-deps --no-cache-dir`."
        ) from error


@contextlib.contextmanager
def clean_op_errors(unbatched_arguments: Collection[str] = ()) -> Iterator[None]:
    """Remove TensorFlow's wrapping from a compiled op's errors, and the batch index of `unbatched_arguments`."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        message = re.sub(r"^\{\{function_node .*?\}\} | ?\[Op:\w+\].*$", "", error.message, flags=re.DOTALL)
        if message.partition("[")[0] in unbatched_arguments:
            message = message.replace("[0, ", "[", 1)
        raise create_argument_error(message) from None


def get_thread_limit() -> int:
    """Return TensorFlow's intra-op thread limit, where 0 means every core."""
    return tf.config.threading.get_intra_op_parallelism_threads()
