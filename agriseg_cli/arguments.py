"""Argument types and options that several commands share."""

import argparse
import logging
import math
import re
from pathlib import Path

# Large enough for a class to win or lose every pixel, and small enough to keep a float32 logit's precision.
MAX_BIAS = 10_000


def parse_positive_int(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer above 0, not '{text}'")
    return int(text)


def parse_positive_float(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not '{text}'")


def parse_size(text: str) -> tuple[int, int]:
    """Parse two integers such as `320x640`."""
    if not (match := re.fullmatch(r"([1-9][0-9]*)[xX×]([1-9][0-9]*)", text)):
        raise argparse.ArgumentTypeError(f"must be two integers joined by x, not '{text}'")
    return int(match[1]), int(match[2])


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run directory, a .keras file or a bundled model: farm, offroad or plants",
    )


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help="a dataset directory")


def add_output(
    parser: argparse.ArgumentParser,
    metavar: str,
    help_text: str,
    *,
    required: bool = True,
    default: str | None = None,
) -> None:
    parser.add_argument(
        "-o", "--output", metavar=metavar, type=Path, required=required, default=default, help=help_text
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace what this command wrote there before"
    )


def parse_seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 999999999, not '{text}'")
    return int(text)


def add_bias(parser: argparse.ArgumentParser) -> None:
    def parse_class_bias(text: str) -> tuple[str, float]:
        name, _, amount = text.rpartition("=")
        try:
            if name and abs(float(amount)) <= MAX_BIAS:
                return name, float(amount)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"must be like person=1.5, with a number from -{MAX_BIAS} to {MAX_BIAS}, not '{text}'"
        )

    parser.add_argument(
        "--bias",
        metavar="CLASS=X",
        type=parse_class_bias,
        action="append",
        help="add X to a class's logit: above 0 raises recall and lowers precision; may be repeated",
    )


def print_warning(message: str) -> None:
    """Print a warning to standard error, with any parameter names translated to flags."""
    logging.getLogger("agriseg_tf").warning("%s", message)
