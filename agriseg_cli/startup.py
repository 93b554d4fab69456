"""Importing the library without TensorFlow, and TensorFlow without its start-up messages."""

import argparse
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agriseg_tf.models import SegmentationModel


def import_library() -> None:
    """Import `agriseg_tf` without TensorFlow."""
    os.environ["AGRISEG_LAZY_IMPORT"] = "1"
    try:
        importlib.import_module("agriseg_tf")
    finally:
        del os.environ["AGRISEG_LAZY_IMPORT"]


def start_tensorflow() -> None:
    """Import TensorFlow silently, and register the models. Call it before importing any model."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # The first lines come from C++ before any log level applies, so only redirecting the descriptor hides them.
    sys.stderr.flush()
    stderr_copy = os.dup(2)
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), 2)
        try:
            import tensorflow as tf

            tf.config.list_physical_devices()
            tf.get_logger().setLevel("ERROR")
        finally:
            os.dup2(stderr_copy, 2)
            os.close(stderr_copy)
    importlib.import_module("agriseg_tf.models")


def open_model(args: argparse.Namespace) -> SegmentationModel:
    """Load the command's MODEL, print its licence notice, and apply `--bias`."""
    start_tensorflow()
    from agriseg_tf import models

    model = models.load(args.model)
    if model.notice:
        # The notice is untrusted text, and a terminal interprets control characters.
        print("".join(c for c in str(model.notice) if c.isprintable() or c == "\n"), file=sys.stderr)
    if getattr(args, "bias", None):
        model.set_class_bias(dict(args.bias))
    return model
