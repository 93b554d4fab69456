"""The handler of the `agriseg_tf` logger, which prints progress and warnings to standard error."""

import logging
import sys


class StderrHandler(logging.Handler):
    """Prints to the current `sys.stderr`, which notebooks and tests replace after import."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


HANDLER = StderrHandler()


def configure_logger() -> None:
    """Print the package's records of level INFO and above, once each whatever the root logger does."""
    logger = logging.getLogger("agriseg_tf")
    logger.addHandler(HANDLER)
    logger.setLevel(logger.level or logging.INFO)
    logger.propagate = False
