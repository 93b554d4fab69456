"""The runner of an ONNX export: `segmenter.py`, a copy of `runtime/`, and graphs for frames of any size.

The network and the solver are separate graphs, so that temporal smoothing can run between them.
"""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

from agriseg_tf import runtime
from agriseg_tf.concurrency import get_cpu_count
from agriseg_tf.export.serving_graph import ENCODER_PIXELS, GraphFunction, NetworkFunction, ServingGraph
from agriseg_tf.export.verification import measure_milliseconds
from agriseg_tf.inference.graph import VISIBILITY, Tensors
from agriseg_tf.io.json_files import write_json
from agriseg_tf.runtime.measurement import FrameMeasurer
from agriseg_tf.runtime.metadata import DECODER_FILE, FORMAT_VERSION, NETWORK_FILE, SETTINGS_FILE
from agriseg_tf.runtime.network_inputs import INPUT_DIMENSIONS, get_input_dimensions, prepare_network_inputs
from agriseg_tf.runtime.sessions import open_session, run_session

ENTRY_POINT_FILE = "segmenter.py"
PACKAGE_DIRECTORY = "agriseg_runtime"

_MIN_USEFUL_SPEEDUP = 1.1

_logger = logging.getLogger(__name__)

_RUNTIME_DIRECTORY = Path(runtime.__file__).parent
_SOURCE_FILES = {
    f"{PACKAGE_DIRECTORY}/{path.relative_to(_RUNTIME_DIRECTORY).as_posix()}": path
    for path in sorted(_RUNTIME_DIRECTORY.rglob("*.py"))
}
#: Every file that `write_bundle` writes. The sources are listed singly, since Python adds a `__pycache__` there.
FILES = ENTRY_POINT_FILE, SETTINGS_FILE, NETWORK_FILE, DECODER_FILE, *_SOURCE_FILES

_ENTRY_POINT = f'''"""Labels a camera's frames with this ONNX export. It needs only NumPy, OpenCV and ONNX Runtime.

    from segmenter import Segmenter

    segmenter = Segmenter("vehicle/", channel_order="bgr")
    result = segmenter(frame, time)  # result.labels and result.confidence have the frame's size

The implementation is in the directory {PACKAGE_DIRECTORY}.
"""

import importlib.util
import logging
import sys
from pathlib import Path

# Loaded by path, so that this file also works when its directory is not on sys.path.
_spec = importlib.util.spec_from_file_location(
    "{PACKAGE_DIRECTORY}", Path(__file__).resolve().parent / "{PACKAGE_DIRECTORY}" / "__init__.py"
)
if _spec.name not in sys.modules:
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])
    # Reports the execution provider on standard error.
    _logger = logging.getLogger(_spec.name)
    _logger.addHandler(logging.StreamHandler())
    _logger.setLevel(logging.INFO)
    _logger.propagate = False

from {PACKAGE_DIRECTORY} import *  # noqa: E402, F403
'''


def write_bundle(
    directory: Path, graph: ServingGraph, frames: Sequence[np.ndarray], measurer: FrameMeasurer
) -> None:
    """Write `FILES` into `directory`. `frames` calibrate int8, and the runner gets `measurer`'s camera and mount."""
    from agriseg_tf.export.onnx_conversion import convert_function, save_model
    from agriseg_tf.export.onnx_network import OnnxNetwork

    (directory / ENTRY_POINT_FILE).write_text(_ENTRY_POINT, "utf-8")
    for name, source in _SOURCE_FILES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, directory / name)

    # OpenCV resizes several times faster than ONNX Runtime, so it does that wherever the preprocessing allows.
    size, resizes_in_opencv = graph.model.data_loader.size, bool(graph.only_resizes or graph.encoder)
    settings = {
        "camera": graph.camera and graph.camera.get_lens_parameters(),
        "frame_camera": measurer.lens,
        "mount": measurer.mount,
        "precision": graph.precision,
        "working_size": asdict(size) if resizes_in_opencv else None,
        "encoder_size": asdict(replace(size, cell=None)) if graph.encoder else None,
    }
    if bands := graph.model.bands:
        settings["bands"] = bands.get_config()
    write_json(directory / SETTINGS_FILE, settings, version=FORMAT_VERSION)

    sample_entries = {"planes": "pixels" if resizes_in_opencv else "images", "encoder_planes": ENCODER_PIXELS}

    def compute_energy(run_network: NetworkFunction, *planes: tf.Tensor) -> Tensors:
        channels_last = (tf.transpose(tensor, (0, 2, 3, 1)) for tensor in planes)
        outputs = run_network(dict(zip(sample_entries.values(), channels_last, strict=False)))
        return {**graph.model.get_energies(outputs).terms, VISIBILITY: outputs[VISIBILITY]}

    images = [graph.camera.undistort_image(frame) if graph.camera else frame for frame in frames]
    inputs = [prepare_network_inputs(settings, image, bands) for image in images]
    # A fixed working size gives static shapes, with which the converter folds the position embeddings.
    specs = [
        tf.TensorSpec(
            planes.shape if resizes_in_opencv and size.fixed else (*planes.shape[:2], None, None), name=name
        )
        for name, planes in inputs[0].items()
    ]
    network = OnnxNetwork(graph, specs, compute_energy, INPUT_DIMENSIONS)
    network_model = network.build_float_model(use_contrib_ops=True)
    if graph.precision == "int8":
        float_model, network_model = network_model, network.build_int8_model(inputs)
        _report_speedup(float_model.SerializeToString(), network_model.SerializeToString(), inputs[0])
    save_model(network_model, directory / NETWORK_FILE)

    decoder = _build_decoder_function(graph, network.output_shapes)
    dimension_names = {spec.name: ("rows", "columns") for spec in decoder.input_signature}
    dimension_names["frame"] = "height", "width"
    save_model(convert_function(decoder, dimension_names), directory / DECODER_FILE)


def _report_speedup(float_model: bytes, int8_model: bytes, inputs: dict[str, np.ndarray]) -> None:
    sessions = (
        open_session(model, get_cpu_count(), dimensions=get_input_dimensions(inputs))
        for model in (float_model, int8_model)
    )
    float_time, int8_time = (
        measure_milliseconds(partial(run_session, session, inputs)) for session in sessions
    )
    timing = (
        f"On this machine the network takes {int8_time:.1f} ms in int8 and {float_time:.1f} ms in float32."
    )
    if float_time < _MIN_USEFUL_SPEEDUP * int8_time:
        _logger.warning("%s int8 is not faster for this model, so prefer `precision='float32'`.", timing)
    else:
        _logger.info("%s", timing)


def _build_decoder_function(
    graph: ServingGraph, network_shapes: Mapping[str, tf.TensorShape]
) -> GraphFunction:
    # The grid's dimensions stay symbolic even where the working size fixes them, since the runner always sets them.
    shapes = {
        name: (1, None, None, *shape[3:]) if shape.rank > 3 else shape
        for name, shape in network_shapes.items()
    }
    # "carried" is the smoothed unary. "frame" has no elements, and its shape is the frame size.
    shapes |= {VISIBILITY: (1,), "carried": shapes["unary"], "frame": (None, None, 0)}

    @tf.function(
        input_signature=[tf.TensorSpec(shape, name=name) for name, shape in shapes.items()], autograph=False
    )
    def decode_outputs(*tensors: tf.Tensor) -> Tensors:
        inputs = dict(zip(shapes, tensors, strict=True))
        size = tf.shape(inputs["frame"])[:2]
        prediction = graph.build_prediction(
            inputs, size, ("boundary_labels", "grid_confidence"), smoothed_unary=inputs["carried"]
        )
        # OpenCV enlarges both to the frame size.
        return {"labels": prediction["boundary_labels"], "confidence": prediction["grid_confidence"]}

    return decode_outputs
