"""Options shared by the commands that read videos, bags or live sources."""

import argparse
from collections.abc import Sequence
from typing import Any


def add_topic_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--topic`."""
    parser.add_argument("--topic", metavar="NAME", help="the camera topic, for a ROS bag that has several")


def add_bit_depth_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--bit-depth`."""
    parser.add_argument(
        "--bit-depth",
        metavar="BITS",
        type=int,
        help="the significant bits in a ROS bag's 16-bit images, such as 12",
    )


def add_input_option_argument(parser: argparse.ArgumentParser) -> None:
    """Add the repeatable `--input-option`, which sets `input_options` to a dict, or to None if it is absent."""
    parser.add_argument(
        "--input-option",
        dest="input_options",
        metavar="KEY=VALUE",
        action=_StoreKeyValue,
        help="an FFmpeg option of the live source, such as video_size=1280x720, framerate=30 or input_format=mjpeg",
    )


def add_corrected_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--corrected` and `--raw`, which set `corrected` to True or False. It defaults to None."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--corrected", action="store_true", default=None, help="the inputs are already undistorted"
    )
    group.add_argument(
        "--raw",
        dest="corrected",
        action="store_false",
        default=None,
        help="inputs without metadata are not undistorted yet",
    )


class _StoreKeyValue(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        key, separator, value = str(values).partition("=")
        if not key or not separator:
            raise argparse.ArgumentError(self, f"expected KEY=VALUE, not {values!r}")
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | {key: value})
