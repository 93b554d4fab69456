"""A LiteRT file for one frame size, with built-in ops only."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from agriseg_tf.concurrency import get_cpu_count
from agriseg_tf.export.serving_graph import ServingGraph
from agriseg_tf.export.verification import LabelFunction
from agriseg_tf.io.atomic_write import open_temporary_directory

FILE = "model.tflite"
REQUIRED_MODULES = ("ai_edge_litert",)


def write_model(path: Path, graph: ServingGraph, frames: Sequence[np.ndarray]) -> None:
    """Write `graph` for frames of the size of `frames`."""
    spec = graph.get_frame_spec((1, *frames[0].shape[:2]))
    function = tf.function(
        lambda images: graph.predict_frame(graph.run_network, images), [spec], autograph=False
    )
    graph.check_ops(function)
    with open_temporary_directory(path.parent) as directory:
        tf.saved_model.save(graph.module, str(directory), function)
        path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(directory)).convert())


def load_label_function(path: Path) -> LabelFunction:
    """Open the file in LiteRT, and return a function from a frame to its labels."""
    from ai_edge_litert.interpreter import Interpreter

    run_signature = Interpreter(str(path), num_threads=get_cpu_count()).get_signature_runner()
    return lambda frame: run_signature(images=frame[None])["labels"][0]
