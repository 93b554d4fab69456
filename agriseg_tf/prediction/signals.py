"""Graceful shutdown on SIGINT and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on the first SIGINT or SIGTERM within the block. A second one goes to the previous handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle_signal(*_: object) -> None:
        restore_handlers()
        stop()

    for number in signal_numbers:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
