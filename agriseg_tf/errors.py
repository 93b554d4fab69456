"""The errors that a user can correct. Each message names the file or parameter, the rule and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class DataError(ValueError):
    """A file or dataset is invalid. The command line exits with status 1."""


class UsageError(ValueError):
    """An argument, or a combination of arguments, is invalid. The command line exits with status 2."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of any `DataError` from the block with `source`, such as a file name."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{source}: {error}") from error
