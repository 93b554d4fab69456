"""An ONNX file for one frame size."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from agriseg_tf.concurrency import get_cpu_count
from agriseg_tf.export.serving_graph import ServingGraph
from agriseg_tf.export.verification import LabelFunction
from agriseg_tf.runtime.sessions import open_session

FILE = "model.onnx"
REQUIRED_MODULES = "onnx", "onnxruntime", "tf2onnx"


def write_model(path: Path, graph: ServingGraph, frames: Sequence[np.ndarray]) -> None:
    """Write `graph` for frames of the size of `frames`, which also calibrate int8."""
    from agriseg_tf.export.onnx_conversion import save_model
    from agriseg_tf.export.onnx_network import OnnxNetwork

    network = OnnxNetwork(graph, [graph.get_frame_spec((1, *frames[0].shape[:2]))], graph.predict_frame)
    if graph.precision == "int8":
        save_model(network.build_int8_model([{"images": frame[None]} for frame in frames]), path)
    else:
        save_model(network.build_float_model(), path)


def load_label_function(path: Path) -> LabelFunction:
    """Open the file in ONNX Runtime, and return a function from a frame to its labels."""
    session = open_session(path, get_cpu_count())
    return lambda frame: session.run(["labels"], {"images": frame[None]})[0][0]
